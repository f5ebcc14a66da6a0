# Test each way of routing a stream's changes, and masks, with PostgreSQL 12 or 13 as the source.

use strict;
use warnings;

use TandemTest;
use TandemTest::Compare qw(verdict);
use TandemTest::Jobs    qw(new_target);
use TandemTest::Peer    qw(skip_without_old_peer new_peer);
use TandemTest::Streams qw(new_host catch_up);
use Test::More;

skip_without_old_peer();

my $new = new_cluster('new');
my $host = new_host($new, 'host');
my $source = new_target($host, new_peer('old'), 'source', <<'SQL');
CREATE TABLE customer (id int PRIMARY KEY, region text, email text);
CREATE TABLE sale (id int PRIMARY KEY, customer int REFERENCES customer) PARTITION BY HASH (id);
CREATE TABLE sale_0 PARTITION OF sale FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE sale_1 PARTITION OF sale FOR VALUES WITH (MODULUS 2, REMAINDER 1);
CREATE TABLE notice (id int PRIMARY KEY, region text);
CREATE TABLE offer (id int PRIMARY KEY, regions text);
CREATE TABLE visit (id int PRIMARY KEY, customer int);
CREATE FUNCTION regions_of(o offer) RETURNS text[] IMMUTABLE LANGUAGE sql
  AS $$SELECT string_to_array(o.regions, ',')$$;
INSERT INTO customer SELECT n, (ARRAY['north', 'south'])[n % 2 + 1], n FROM generate_series(1, 9) n;
INSERT INTO sale SELECT id, id FROM customer;
INSERT INTO visit TABLE sale;
INSERT INTO notice SELECT id, region FROM customer;
INSERT INTO offer TABLE notice
SQL
my $north = new_target($host, $new, 'north');
my $from = q{source => 'source'};
my $OURS = q{SELECT id FROM customer WHERE region = 'north'};
my %routed = (
	customer => q{SELECT id, region, md5(email) FROM customer WHERE region = 'north'},
	sale => "SELECT * FROM sale WHERE customer IN ($OURS)",
	visit => "SELECT * FROM visit WHERE customer IN ($OURS)",
	notice => q{SELECT * FROM notice WHERE region = 'north'},
	offer => q{SELECT * FROM offer WHERE regions ~ 'north'});

sub has_its_rows
{
	my ($name) = @_;

	catch_up($host);
	return is_deeply({ map { $_ => $north->query("TABLE $_ ORDER BY 1") } keys %routed },
		{ map { $_ => $source->query("$routed{$_} ORDER BY 1") } keys %routed }, $name);
}

$host->query(<<"SQL");
SELECT tandem.alter_node('north', node_group => 'stores');
SELECT tandem.route_by_filter('stores', '{customer}', 'region = :name', $from);
SELECT tandem.map_table('stores', 'customer', expressions => '{"email": "md5(email)"}', $from);
SELECT tandem.route_by_parent('stores', '{sale}', 'customer', $from);
SELECT tandem.route_by_lookup('stores', '{visit}', 'customer', 'customer', 'id', 'region', $from);
SELECT tandem.route_by_column('stores', '{notice}', 'region', $from);
SELECT tandem.route_by_function('stores', '{offer}', 'regions_of', $from);
SELECT tandem.create_stream('s', $from, full_identity => true);
SELECT tandem.add_destination('s', 'north')
SQL
has_its_rows('a load brings the rows of the node');

$source->query(<<'SQL');
UPDATE customer SET region = CASE region WHEN 'north' THEN 'south' ELSE 'north' END WHERE id < 5;
UPDATE customer SET email = 'new' WHERE id = 6;
UPDATE notice SET region = 'north' WHERE id = 1;
UPDATE offer SET regions = 'south,north' WHERE id = 3;
INSERT INTO sale VALUES (20, 1), (21, 2);
DELETE FROM visit WHERE id = 8
SQL
has_its_rows('rows come and go as their routes change');

$source->query(q{ALTER TABLE notice RENAME id TO number; INSERT INTO notice VALUES (20, 'north')});
has_its_rows('a schema change is followed');
is(verdict($host, $north, $from), 't|0|0|0|0', 'a compare reads through the routers');

done_testing();

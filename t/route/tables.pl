# Test routed tables whose partitions are attached and detached, unusual keys and names, and the
# foreign keys that a subset of the rows breaks.

use strict;
use warnings;

use TandemTest;
use TandemTest::Compare qw(verdict);
use TandemTest::Streams qw(catch_up new_host);
use TandemTest::Routes  qw(routing_cluster new_store stream_to has_rows);
use Test::More;

plan skip_all => 'citext is not installed' if !has_extension('citext');

my $ID = q{o'k\\"); DROP TABLE shop; -- :name $1 {a,b} current_setting('tandem.name'::text)};
my $id = literal($ID);
my $odd = identifier(q{a "b".c'; --*});
my $owner = identifier(q{who's "r.*"});

my $source = new_host(routing_cluster(), 'source', <<"SQL");
CREATE EXTENSION citext;
CREATE TABLE shop (code citext PRIMARY KEY, store text);
CREATE TABLE sale (id int PRIMARY KEY, shop citext CONSTRAINT sold_in REFERENCES shop, buyer text)
  PARTITION BY RANGE (id);
CREATE TABLE sale_0 PARTITION OF sale FOR VALUES FROM (0) TO (100);
CREATE TABLE sale_2 (LIKE sale INCLUDING INDEXES);
CREATE TABLE review (id int PRIMARY KEY, shop citext CONSTRAINT is_about REFERENCES shop)
  PARTITION BY RANGE (id);
CREATE TABLE badge (id int PRIMARY KEY, shop citext REFERENCES shop, number int UNIQUE);
CREATE TABLE review_0 PARTITION OF review DEFAULT;
CREATE TABLE $odd (id int PRIMARY KEY, $owner text);
CREATE TABLE filtered (LIKE $odd INCLUDING INDEXES);
CREATE TABLE queried (LIKE $odd INCLUDING INDEXES);
CREATE TABLE computed (LIKE $odd INCLUDING INDEXES) PARTITION BY RANGE (id);
CREATE TABLE computed_0 PARTITION OF computed DEFAULT;
CREATE FUNCTION owners(c computed) RETURNS text[] LANGUAGE sql RETURN ARRAY[c.$owner];
INSERT INTO shop VALUES ('Alpha', $id), ('Beta', 'other');
INSERT INTO sale VALUES (1, 'ALPHA', 'ann'), (2, 'beta', 'bob');
INSERT INTO sale_2 VALUES (201, 'Alpha', 'cy'), (202, 'Beta', 'di');
INSERT INTO badge SELECT n, CASE WHEN n < 5 THEN 'Alpha'
  ELSE 'Beta' END, nullif(n % 4, 0) + n / 4 * 10 FROM generate_series(1, 8) n;
INSERT INTO review VALUES (1, 'Alpha'), (2, 'Beta');
SELECT tandem.route_by_column('stores', '{shop}', 'store');
SELECT tandem.route_by_parent('stores', '{sale,badge}', 'shop');
SELECT tandem.map_table('stores', 'sale', expressions => '{"buyer": "md5(buyer)"}');
SELECT tandem.route_by_column('stores', ARRAY[@{[ literal($odd) ]}], \$\$who's "r.*"\$\$);
SELECT tandem.route_by_filter('stores', '{filtered}', \$\$$owner = :external_id\$\$);
SELECT tandem.route_by_query('stores', '{queried}', \$\$SELECT r.$owner\$\$, reload => true);
SELECT tandem.route_by_function('stores', '{computed}', 'owners');
SQL
my $store = new_store($source, 'store', $ID);
my @owned = ($odd, qw(filtered queried computed));

sub sales_in
{
	my ($table) = @_;

	return "SELECT id, shop, md5(buyer) FROM $table JOIN shop ON code = shop WHERE store = $id";
}

my %queries = (
	sale => sales_in('sale'),
	review => 'TABLE review',
	map { $_ => "SELECT * FROM $_ WHERE $owner = $id" } @owned);

sub check_rows
{
	my ($name) = @_;

	catch_up($source);
	return has_rows($source, $store, \%queries, $name);
}

sub swap_shops
{
	return $source->query(
		"UPDATE shop SET store = CASE store WHEN 'other' THEN $id ELSE 'other' END");
}

$source->query("INSERT INTO $_ VALUES (1, $id), (2, 'other'), (3, NULL), (4, $id)") for @owned;

like(
	$source->query(
		q{SELECT level, problem FROM tandem.preflight('store') WHERE problem LIKE 'foreign key%'}),
	qr/\Awarning\|foreign key is_about of table public.review may not hold[^\n]*public.shop\z/,
	'preflight names the foreign key that the subset breaks');
like(
	$source->query(q{SELECT level, problem FROM tandem.preflight('store', purpose => 'stream')}),
	qr/^error\|the replica identity of table public.shop is too narrow/m,
	'and a replica identity that is too narrow');
is( $source->query($source->query(q{SELECT tandem.explain_route('sale_0', 'store')})),
	$source->query(sales_in('sale')),
	'explain_route gives a query for the rows');

stream_to($source, 'full_identity => true', $store);
check_rows('names and ids stay data, and a citext key matches in any case');
is( $store->query(
		q{SELECT conrelid::regclass, conname, convalidated FROM pg_constraint WHERE contype = 'f'
		    AND conname !~ '^badge' ORDER BY conrelid::regclass::text COLLATE "C"}
	),
	"review_0|is_about|f\nsale|sold_in|t\nsale_0|sold_in|t",
	'only the broken foreign key is NOT VALID, and on the leaf');

$source->query(<<'SQL');
BEGIN;
UPDATE badge SET number = -number WHERE id IN (1, 2);
UPDATE badge SET number = 3 + number WHERE id IN (1, 2);
UPDATE badge SET shop = shop WHERE id = 4;
COMMIT;
SQL
$queries{badge} = "SELECT badge.* FROM badge JOIN shop ON code = shop WHERE store = $id";
check_rows('rows that are read from the present can swap unique values');

swap_shops();
$source->query(
	"UPDATE $_ SET $owner = CASE id WHEN 1 THEN 'other' ELSE $id END WHERE id < 4;
	 DELETE FROM $_ WHERE id = 4"
) for @owned;
check_rows('in the stream too');

$_->query('CREATE TABLE sale_1 PARTITION OF sale FOR VALUES FROM (100) TO (200)')
  for $store, $source;
$source->query(q{INSERT INTO sale VALUES (101, 'alpha', 'ed'), (102, 'beta', 'flo')});
check_rows('a new partition is routed and masked');
swap_shops();
check_rows('and follows its parent rows');

$store->query('DELETE FROM sale_2 WHERE id = 202');
$_->query('ALTER TABLE sale ATTACH PARTITION sale_2 FOR VALUES FROM (200) TO (300)')
  for $store, $source;
$source->query(q{INSERT INTO sale VALUES (203, 'alpha', 'gus'), (204, 'beta', 'hal')});
check_rows('so is a table that is attached');

$_->query('ALTER TABLE sale DETACH PARTITION sale_1; ALTER TABLE sale_1 RENAME TO archive')
  for $store, $source;
$source->query(q{INSERT INTO archive VALUES (103, 'alpha', 'ida'), (104, 'beta', 'jo')});
$queries{archive} = sales_in('archive');
check_rows('a partition that is detached and renamed keeps its router and its mask');
swap_shops();
check_rows('and goes on following its parent rows');

$source->query(<<"SQL");
SELECT tandem.pause_stream('s');
BEGIN;
ALTER TABLE filtered RENAME TO for_a_moment;
INSERT INTO for_a_moment VALUES (5, $id), (6, 'other');
ALTER TABLE for_a_moment RENAME TO filtered;
COMMIT;
SELECT tandem.resume_stream('s');
SQL
check_rows('changes that are made under another name are routed too');
is(verdict($source, $store), 't|0|0|0|0', 'compare agrees');

done_testing();

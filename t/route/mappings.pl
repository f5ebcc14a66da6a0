# Test mappings and groups, and changes to routers and mappings while a destination is streaming.

use strict;
use warnings;

use TandemTest;
use TandemTest::Compare qw(verdict);
use TandemTest::Streams qw(catch_up new_host);
use TandemTest::Routes  qw(routing_cluster new_store stream_to has_rows);
use Test::More;

my $source = new_host(routing_cluster(), 'source', <<'SQL');
CREATE DOMAIN address AS text NOT NULL CHECK (VALUE LIKE '%@%');
CREATE TABLE person (id int PRIMARY KEY, store int, email address, password text NOT NULL);
CREATE TABLE account (id int PRIMARY KEY, login text NOT NULL UNIQUE, balance int);
ALTER TABLE account REPLICA IDENTITY USING INDEX account_login_key;
CREATE TABLE reading (sensor int NOT NULL, value int);
CREATE TABLE card (number text PRIMARY KEY, holder int);
INSERT INTO person SELECT n, n % 2, n || '@example.org', 'secret' FROM generate_series(1, 10) n;
INSERT INTO account SELECT n, 'user' || n, n FROM generate_series(1, 10) n;
INSERT INTO reading SELECT n, n FROM generate_series(1, 10) n;
INSERT INTO card SELECT n * 1111, n FROM generate_series(1, 10) n;
SELECT tandem.map_table('stores', 'person', exclude_columns => '{password}',
  expressions => $${"email": "md5(email) || '@hidden'"}$$);
SELECT tandem.map_table('stores', 'account', exclude_columns => '{login}');
SELECT tandem.map_table('stores', 'reading', target_table => '"Old data".measure',
  key_columns => '{sensor}');
SELECT tandem.map_table('stores', 'card', expressions => '{"number": "md5(number)"}');
SQL
my $store = new_store($source, 'store', 1, 'stores');
my $mirror = new_store($source, 'mirror', undef, 'everything');
my $astray = new_store($source, 'astray', 1, 'stors');
my %queries = (
	person => q{SELECT id, store, md5(email) || '@hidden', NULL FROM person},
	account => 'SELECT id, NULL, balance FROM account',
	'"Old data".measure' => 'TABLE reading',
	card => 'SELECT md5(number), holder FROM card');

sub check_rows
{
	my ($name) = @_;

	catch_up($source);
	return has_rows($source, $store, \%queries, $name);
}

$source->add_node(ungrouped => $astray);
$source->fails(
	"SELECT tandem.$_",
	'55000',
	qr/is in no group that has routers or mappings/,
	"$_ is refused")
  for q{copy('astray')}, q{copy('ungrouped')}, q{compare('ungrouped')},
  q{explain_route('person', 'astray')};

$store->query(<<'SQL');
CREATE SCHEMA "Old data";
CREATE TABLE "Old data".measure (sensor int PRIMARY KEY, value int);
CREATE TABLE account (id int PRIMARY KEY, login text, balance int);
SQL
stream_to($source, 'full_identity => true', $store, $mirror);
$source->fails(
	q{SELECT tandem.add_destination('s', 'ungrouped')},
	'55000',
	qr/is in no group/,
	'and so is a destination');
is($astray->query(q{SELECT count(*) FROM pg_tables WHERE schemaname = 'public'}),
	0, 'they got nothing');
check_rows('the copy renames, masks and leaves out');

$source->query(<<'SQL');
INSERT INTO person VALUES (11, 1, 'new@example.org', 'secret');
UPDATE person SET email = 'other@example.org', password = 'changed' WHERE id = 1;
UPDATE person SET id = 20 WHERE id = 2;
DELETE FROM person WHERE id = 3;
UPDATE account SET balance = 0 WHERE id = 1;
UPDATE account SET id = 20 WHERE id = 2;
DELETE FROM account WHERE id = 3;
UPDATE reading SET value = 0 WHERE sensor = 1;
UPDATE reading SET sensor = 20 WHERE sensor = 2;
DELETE FROM reading WHERE sensor = 3;
UPDATE card SET holder = 0 WHERE holder = 1;
UPDATE card SET number = '42' WHERE holder = 2;
DELETE FROM card WHERE holder = 3;
SQL
check_rows('so does the stream');
is(verdict($source, $store), 't|0|0|0|0', 'and so does compare');
same_data($source, $mirror, rows_only => 1, name => 'the group "everything" gets all, unmasked');

$_->query('ALTER TABLE person ADD phone text') for $store, $mirror, $source;
$source->query(
	q{UPDATE person SET phone = '555'; INSERT INTO person VALUES (12, 1, 'a@b', 'secret', '556')});
$queries{person} = q{SELECT id, store, md5(email) || '@hidden', NULL, NULL FROM person};
check_rows('a column that is added to a masked table is not sent');

$source->query(
	q{SELECT tandem.map_table('stores', 'person', exclude_columns => '{password}',
	    expressions => $${"email": "id || '@x'"}$$)}
);
$queries{person} = q{SELECT id, store, id || '@x', NULL, phone FROM person};
check_rows('until the mapping is made again, which masks the old rows anew');

my $router = $source->query(q{SELECT tandem.route_by_column('stores', '{person}', 'store')});
$source->query('UPDATE person SET store = 1 - store WHERE id IN (4, 5)');
$queries{person} .= ' WHERE store = 1';
check_rows('a new router takes rows away');

$source->query(q{SELECT tandem.alter_node('store', external_id => '0')});
$queries{person} =~ s/store = 1/store = 0/;
check_rows('another external id gets other rows');

$source->query("SELECT tandem.drop_router($router), tandem.unmap_table('stores', 'card')");
check_rows('dropping a router or a mapping leaves the rows as they are');

$source->query(q{SELECT tandem.approve('stores', '{person, card}')});
$queries{person} =~ s/ WHERE.*//;
$queries{card} = 'TABLE card';
check_rows('until approving the tables brings back what was hidden');

$source->fails(
	qq{BEGIN; SELECT tandem.route_by_filter('stores', '{card}', 'false'); SELECT tandem.$_},
	'25001', qr/router/, "$_ does not run past an uncommitted router")
  for q{copy('store', if_exists => 'truncate')}, q{catch_up('s')};
check_rows('a router that was rolled back changes nothing');

done_testing();

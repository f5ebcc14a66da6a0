# Test that a stream withholds the tables and columns that nobody has approved, and goes on with
# the rest.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Streams qw(catch_up new_host);
use TandemTest::Routes  qw(routing_cluster stream_to has_rows withheld arrived);

my $ROUTE = q{SELECT tandem.route_by_column('stores', '{client}', 'store');};
my $MASK =
  q{SELECT tandem.map_table('stores', 'client', expressions => '{"card": "left(card, 1)"}');};
my $source = new_host(routing_cluster(), 'source', <<'SQL' . $ROUTE . $MASK);
CREATE TABLE client (id int PRIMARY KEY, store int, card text, note text);
CREATE TABLE visit (id int PRIMARY KEY, client int REFERENCES client, note text);
CREATE TABLE film (id int PRIMARY KEY, title text);
CREATE TABLE price (id int PRIMARY KEY, note text) PARTITION BY RANGE (id);
CREATE TABLE price_0 PARTITION OF price FOR VALUES FROM (0) TO (10);
ALTER TABLE client REPLICA IDENTITY FULL;
CREATE TABLE shift (id int, note text, PRIMARY KEY (id)) PARTITION BY RANGE (id);
CREATE TABLE shift_0 PARTITION OF shift FOR VALUES FROM (0) TO (10);
CREATE TABLE genre (id int PRIMARY KEY, name text NOT NULL UNIQUE);
ALTER TABLE genre REPLICA IDENTITY USING INDEX genre_name_key;
INSERT INTO genre VALUES (1, 'ours'), (2, 'other');
SELECT tandem.route_by_filter('stores', '{shift_0}', 'id = 1');
INSERT INTO client VALUES (1, 1, 'LEAK1', 'ours'), (2, 2, 'LEAK2', 'LEAK3');
INSERT INTO visit VALUES (1, 1, 'ours'), (2, 2, 'LEAK4');
INSERT INTO film VALUES (1, 'first');
SELECT tandem.route_by_parent('stores', '{visit}', 'client');
SQL
my $store = new_database(new_cluster('away', wal_keep_size => '1GB'), 'store');
my %queries = (
	client => 'SELECT id, store, left(card, 1), note FROM client WHERE store = 1',
	visit => 'SELECT visit.* FROM visit JOIN client c ON c.id = client WHERE store = 1',
	film => 'TABLE film');

sub check_rows
{
	my ($withheld, $name) = @_;

	catch_up($source);
	is(withheld($source), $withheld, "$name: the view");
	return has_rows($source, $store, \%queries, $name);
}

$source->query(
	q{SELECT tandem.add_node('store', } . literal($store->conninfo) . q{, '1', 'stores')});
stream_to($source, 'full_identity => false', $store);

$source->query(<<'SQL');
CREATE TABLE backup AS TABLE client;
CREATE TABLE keyed (id int PRIMARY KEY, note text);
CREATE TABLE routed (id int PRIMARY KEY, store int, note text);
CREATE TABLE heir (PRIMARY KEY (id)) INHERITS (film);
CREATE TABLE price_1 PARTITION OF price FOR VALUES FROM (10) TO (20);
CREATE TABLE shift_1 PARTITION OF shift DEFAULT;
INSERT INTO shift VALUES (11, 'LEAK0');
INSERT INTO keyed VALUES (1, 'ours');
INSERT INTO routed VALUES (1, 1, 'ours'), (2, 2, 'LEAK5');
INSERT INTO heir VALUES (2, 'LEAK6');
INSERT INTO price VALUES (11, 'ours');
INSERT INTO client VALUES (3, 1, 'LEAK7', 'ours');
SQL
$queries{film} = 'TABLE ONLY film';
$queries{price} = 'TABLE price';
check_rows('backup heir keyed routed shift_1',
	'new tables are withheld, even one without a key, but not a new partition');
is( $store->query(
		q{SELECT tablename FROM pg_tables WHERE tablename IN ('backup', 'heir', 'keyed', 'routed')}
	),
	'',
	'they are not created');
like(
	$source->attempt(q{SELECT tandem.catch_up('s')})->{err},
	qr/WARNING: .* table public.backup is withheld from group "stores": it is new/,
	'catch_up warns');
$source->fails(
	q{SELECT tandem.cutover('s', 'store', verify => false)},
	'55000',
	qr/cannot cut over: table public.backup is withheld/,
	'a cutover refuses');
$source->query(q{SELECT tandem.resync('s', 'store'); SELECT tandem.resync('s', 'store', '{key*}')});
check_rows('backup heir keyed routed shift_1', 'a resync approves nothing, nor does a wildcard');

$source->query(<<'SQL');
DROP TABLE backup, heir, shift_1;
ALTER TABLE routed REPLICA IDENTITY FULL;
SELECT tandem.route_by_column('stores', '{routed}', 'store');
SELECT tandem.alter_stream('s', add_tables => '{keyed}');
SQL
$queries{keyed} = 'TABLE keyed';
$queries{routed} = 'SELECT * FROM routed WHERE store = 1';
check_rows('', 'a router lets a table go, and so does naming it');

$store->query('ALTER TABLE keyed RENAME TO former');
$source->query(<<'SQL');
BEGIN;
CREATE TABLE secret (id int PRIMARY KEY, note text);
INSERT INTO secret VALUES (1, 'LEAK8');
ALTER TABLE keyed RENAME TO former;
ALTER TABLE secret RENAME TO keyed;
COMMIT;
INSERT INTO keyed VALUES (2, 'LEAK9');
SQL
delete $queries{keyed};
$queries{former} = 'TABLE former';
check_rows('keyed', 'an approval stays with its table, and not with its name');
$source->query('DROP TABLE keyed');

$_->query('ALTER TABLE film ADD cost text; ALTER TABLE price ADD margin text') for $store, $source;
$source->query(<<'SQL');
ALTER TABLE genre ADD secret text;
DELETE FROM genre WHERE id = 2;
UPDATE genre SET name = 'new', secret = 'LEAK17';
UPDATE film SET cost = 'high';
INSERT INTO film VALUES (3, 'third', 'low');
CREATE TABLE price_2 PARTITION OF price FOR VALUES FROM (20) TO (30);
INSERT INTO price VALUES (12, 'ours', 'LEAK10'), (21, 'ours', 'LEAK11');
SQL
$queries{film} = 'SELECT id, title, NULL FROM film';
$queries{price} = 'SELECT id, note, NULL FROM price';
$queries{genre} = 'SELECT id, name, NULL FROM genre';
check_rows('film.cost genre.secret price.margin price_0.margin price_1.margin price_2.margin',
	'new columns are withheld, in a new partition too');
$source->fails(
	q{SELECT tandem.cutover('s', 'store')},
	'55000',
	qr/column "cost" of table public.film is withheld/,
	'a cutover refuses for a column');

$source->query('ALTER TABLE genre DROP secret');
$queries{genre} = 'TABLE genre';
$source->query(
	q{SELECT tandem.approve('stores', '{film}');
	  SELECT tandem.map_table('stores', 'price', exclude_columns => '{margin}')}
);
$queries{film} = 'TABLE film';
check_rows('', 'an approved column is loaded, and an excluded one is decided');

$source->query(
	q{ALTER TABLE film ADD shelf varchar(5) COLLATE "C" NOT NULL DEFAULT 'top';
	  ALTER TABLE price ADD code text DEFAULT 'LEAK19'}
);
catch_up($source);
$source->query(<<'SQL');
SELECT tandem.approve('stores', '{film}');
SELECT tandem.map_table('stores', 'price', exclude_columns => '{margin}',
  expressions => '{"code": "left(code, 1)"}');
SQL
$source->fails(
	q{SELECT tandem.set_group('storse', 'send')},
	'42704',
	qr/group "storse" has no nodes/,
	'a misspelt group is refused');
$queries{price} = 'SELECT id, note, NULL, left(code, 1) FROM price';
check_rows('', 'a node that lacks an approved or masked column is given it');
is( $store->query(q{SELECT pg_typeof(shelf), pg_collation_for(shelf) FROM film LIMIT 1}),
	'character varying|"C"',
	'with its type and collation');

# While they are withheld, these tables keep the rows up to 3.
$source->query(
	q{SELECT tandem.drop_router(router_id) FROM tandem.routers WHERE tables = '{public.client}'});
$source->query(
	q{INSERT INTO client VALUES (4, 1, 'LEAK12', 'ours'), (5, 2, 'LEAK13', 'LEAK14');
	  INSERT INTO visit VALUES (4, 4, 'ours'), (5, 5, 'LEAK15')}
);
{
	local @queries{qw(client visit)} =
	  ("$queries{client} AND id < 4", "$queries{visit} AND visit.id < 4");
	check_rows('client visit',
		'a table without its last router keeps its rows, and so does its child');
}
$source->query($ROUTE);
check_rows('', 'both go again under a new router');

$source->query(q{SELECT tandem.map_table('stores', 'client', key_columns => '{id}')});
$source->query(q{INSERT INTO client VALUES (6, 1, 'LEAK16', 'ours')});
{
	local $queries{client} = "$queries{client} AND id < 6";
	check_rows('client', 'a mapping that is replaced by one without masks withholds its table');
}
$source->query($MASK
	  . q{SELECT tandem.set_group('stores', 'send');
	      CREATE TABLE news (id int PRIMARY KEY); INSERT INTO news VALUES (1)}
);
$queries{news} = 'TABLE news';
check_rows('', 'a group can be sent new tables');

$source->query(
	q{SELECT tandem.drop_router(router_id) FROM tandem.routers WHERE tables = '{public.visit}'});
catch_up($source);

my $visits = $store->query('TABLE visit ORDER BY 1');

$source->query(q{TRUNCATE client, visit; INSERT INTO client VALUES (7, 1, 'LEAK18', 'ours')});
delete $queries{visit};
check_rows('visit', 'a table is truncated though a withheld one refers to it');
is($store->query('TABLE visit ORDER BY 1'), $visits, 'and that keeps its rows');

is(arrived($store, 'LEAK\d+|first'), 'first', 'nothing undecided was ever written on the node');

done_testing();

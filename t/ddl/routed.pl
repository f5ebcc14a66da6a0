# Test how a destination that is routed, masked or mapped follows schema changes.  No change may
# stop it, none may need DDL on the target, and no secret or other node's row may ever get there.
# Every secret has the text SECRET, and every such row the store ELSEWHERE.

use strict;
use warnings;

use Carp qw(croak);
use Test::More;

use TandemTest;
use TandemTest::RandomDdl qw(stream_faults stream_history);
use TandemTest::Routes    qw(routing_cluster has_rows withheld arrived);
use TandemTest::Streams   qw(new_host);

my $source = new_host(routing_cluster(), 'shop', <<'SQL');
CREATE TABLE person (id int PRIMARY KEY, spare int, store text, nick text, email text, card text);
CREATE TABLE sale (id int PRIMARY KEY, store text, total numeric(8,1));
CREATE TABLE line (id int PRIMARY KEY, sale int REFERENCES sale, note text);
CREATE TABLE region (code int, store text, PRIMARY KEY (code, store));
CREATE TABLE visit (id int PRIMARY KEY, code int, note text);
CREATE TABLE event (id int PRIMARY KEY, store text, nick text, ip text) PARTITION BY RANGE (id);
CREATE TABLE event_1 PARTITION OF event FOR VALUES FROM (0) TO (100);
CREATE TABLE item (id int PRIMARY KEY, name text);
CREATE TABLE tag (id int PRIMARY KEY, name text);
INSERT INTO person VALUES (1, 0, 'north', 'ann', 'SECRET 1', 'SECRET'),
	(2, 0, 'ELSEWHERE', 'bob', 'SECRET 2', 'SECRET');
INSERT INTO sale VALUES (1, 'north', 1), (2, 'ELSEWHERE', 2);
INSERT INTO line VALUES (1, 1, 'ours'), (2, 2, 'ELSEWHERE');
INSERT INTO region VALUES (1, 'north'), (2, 'ELSEWHERE');
INSERT INTO visit VALUES (1, 1, 'ours'), (2, 2, 'ELSEWHERE');
INSERT INTO event VALUES (1, 'north', 'ann', 'SECRET'), (2, 'ELSEWHERE', 'bob', 'SECRET');
INSERT INTO item VALUES (1, 'pen');
INSERT INTO tag VALUES (1, 'red');
ALTER TABLE person ADD old text DEFAULT 'SECRET';
ALTER TABLE person ALTER old DROP DEFAULT;
SQL
my $north = new_database(new_cluster('far'), 'north');

$north->query('CREATE TABLE product (id int PRIMARY KEY, name text)');
$source->query(sprintf <<'SQL', $north->conninfo);
SELECT tandem.add_node('north', '%s', 'north', 'stores');
SELECT tandem.route_by_column('stores', '{person, sale, event, region}', 'store');
SELECT tandem.route_by_parent('stores', '{line}', 'sale');
SELECT tandem.route_by_lookup('stores', '{visit}', 'code', 'region', 'code', 'store');
SELECT tandem.map_table('stores', 'person', exclude_columns => '{card, old}',
	expressions => '{"email": "md5(email)"}');
SELECT tandem.map_table('stores', 'event', expressions => '{"ip": "md5(ip)"}');
SELECT tandem.map_table('stores', 'item', target_table => 'product');
SELECT tandem.create_stream('s', full_identity => true);
SELECT tandem.add_destination('s', 'north', workers => 1, if_exists => 'append');
SQL

my $OURS = q{WHERE store = 'north'};

# Runs statements on the source, each in a transaction of its own, and has the stream catch up.
sub deploy
{
	my ($sql) = @_;

	$source->query("$sql;");

	my $faults = stream_faults($source);

	croak($faults, stream_history($source)) if $faults;
	return;
}

# The same, but the stream sees none of them before the last has run.
sub backlog
{
	my ($sql) = @_;

	return deploy("SELECT tandem.pause_stream('s'); $sql; SELECT tandem.resume_stream('s')");
}

sub trade
{
	my ($table, $one, $other) = @_;

	return "ALTER TABLE $table RENAME $one TO t; ALTER TABLE $table RENAME $other TO $one;"
	  . "ALTER TABLE $table RENAME t TO $other;";
}

# Tests that a table of the target has the rows of a query in some columns.
sub holds
{
	my ($table, $columns, $query, $name) = @_;

	local $Test::Builder::Level = $Test::Builder::Level + 1;    ## no critic (ProhibitPackageVars)
	return has_rows($source, $north, { "(SELECT $columns FROM $table) t" => $query }, $name);
}

sub columns_of
{
	my ($table) = @_;

	return $north->query(
		qq{SELECT string_agg(attname, ' ' ORDER BY attnum) FROM pg_attribute
		   WHERE attrelid = to_regclass('$table') AND attnum > 0 AND NOT attisdropped});
}

# Returns how many jobs there have been.  Each resync is one.
sub jobs
{
	return $source->query('SELECT count(*) FROM tandem.jobs');
}

# Changes that no router or mask cares about
my $jobs = jobs();

deploy(<<'SQL');
ALTER TABLE person RENAME nick TO alias;
INSERT INTO person VALUES (3, 0, 'north', 'cy', 'SECRET 3'), (4, 0, 'ELSEWHERE', 'di', 'SECRET');
ALTER TABLE event RENAME nick TO alias;
UPDATE event SET alias = 'renamed';
ALTER TABLE sale ALTER total TYPE numeric(12,1);
UPDATE sale SET total = 1000000000;
CREATE INDEX ON person (alias);
ALTER TABLE person DROP spare;
UPDATE person SET alias = upper(alias)
SQL
holds(
	'person',
	'id, alias, email',
	"SELECT id, alias, md5(email) FROM person $OURS",
	'a masked table follows a renamed and a dropped column');
holds('event', 'id, alias', "SELECT id, alias FROM event $OURS", '... as does a partitioned one');
holds('sale', '*', "SELECT * FROM sale $OURS", 'a routed table follows a widening');
is(withheld($source), '', 'none of that is withheld');
is(jobs(), $jobs, '... or needs a resync');

# Names that are traded, and traded back
backlog(trade(qw(person alias email))
	  . q{INSERT INTO person (id, store, email, alias) VALUES (5, 'north', 'eve 5', 'SECRET 5');}
	  . trade(qw(person alias email))
	  . trade(qw(person alias store))
	  . q{INSERT INTO person (id, alias, store) VALUES (6, 'ELSEWHERE', 'north');}
	  . trade(qw(person alias store)));
holds(
	'person',
	'id, store, alias, email',
	"SELECT id, store, alias, md5(email) FROM person $OURS",
	'a mask and a router hold on to their columns through a backlog of traded names');

deploy(q{ALTER TABLE person RENAME email TO mail; UPDATE person SET alias = 'later'});
is(withheld($source), 'person person.mail', 'a renamed masked column withholds its table');
is($north->query(q{SELECT count(*) FROM person WHERE alias = 'later'}), 0, '... and its changes');
deploy(
	q{SELECT tandem.map_table('stores', 'person', exclude_columns => '{card, old}',
	  expressions => '{"mail": "md5(mail)"}')});
holds(
	'person',
	'id, alias, mail',
	"SELECT id, alias, md5(mail) FROM person $OURS",
	'a mapping for the new name releases it');

# Added columns
deploy(<<'SQL');
ALTER TABLE person ADD pin text DEFAULT 'SECRET';
ALTER TABLE sale ADD state text NOT NULL DEFAULT 'open' CHECK (state <> '');
CREATE INDEX sale_state ON sale (state);
ALTER TABLE item ADD price int DEFAULT 5;
INSERT INTO person (id, store) VALUES (7, 'north');
INSERT INTO sale VALUES (3, 'north', 3, 'paid')
SQL
is(withheld($source), 'item.price person.pin sale.state', 'new columns are withheld');
holds('sale', '*', "SELECT id, store, total, NULL FROM sale $OURS", '... and are null meanwhile');
deploy(<<'SQL');
ALTER TABLE person ALTER pin DROP DEFAULT;
SELECT tandem.approve('stores', '{sale, item}');
SELECT tandem.map_table('stores', 'person', exclude_columns => '{card, old}',
	expressions => '{"mail": "md5(mail)", "pin": "md5(pin)"}')
SQL
holds('sale', '*', "SELECT * FROM sale $OURS", 'an approved column arrives with its values');
is( $source->query(
		q{SELECT * FROM tandem.compare_schema('north', '{sale}') WHERE kind <> 'behind'}),
	'',
	'... and with its default, constraints and index');
holds('product', '*', 'TABLE item', '... also in a table of another name');
holds('person', 'id, pin', "SELECT id, md5(pin) FROM person $OURS", 'a masked one arrives masked');

# Dropped columns that a definition names
deploy(q{ALTER TABLE person DROP pin, DROP card; UPDATE person SET alias = 'still'});
is(columns_of('person'), 'id store alias mail old', 'masked and excluded columns are dropped');
holds('person', 'id, alias', "SELECT id, alias FROM person $OURS", '... and the table goes on');

deploy(q{ALTER TABLE visit DROP code; INSERT INTO visit VALUES (3, 'ELSEWHERE')});
is(withheld($source), 'visit', 'a dropped column that a router reads withholds its table');
deploy(<<'SQL');
ALTER TABLE visit ADD code int;
UPDATE visit SET code = least(id, 2);
BEGIN;
SELECT tandem.drop_router(router_id) FROM tandem.routers WHERE kind = 'lookup';
SELECT tandem.route_by_lookup('stores', '{visit}', 'code', 'region', 'code', 'store');
SELECT tandem.approve('stores', '{visit}');
COMMIT
SQL
holds('visit', '*', 'SELECT * FROM visit WHERE code = 1', 'a new router releases it');

# Parent and lookup tables
deploy(<<'SQL');
ALTER TABLE sale RENAME TO purchase;
ALTER TABLE region RENAME TO area;
INSERT INTO purchase VALUES (4, 'north', 4), (5, 'ELSEWHERE', 5);
INSERT INTO line VALUES (4, 4, 'ours'), (5, 5, 'ELSEWHERE');
INSERT INTO visit VALUES (4, 'ours', 1), (5, 'ELSEWHERE', 2)
SQL
holds('purchase', '*', "SELECT * FROM purchase $OURS", 'a renamed table keeps its router');
is(withheld($source), 'line visit', 'tables whose routers read a renamed one are withheld');

deploy(q{ALTER TABLE line RENAME TO detail; ALTER TABLE tag RENAME TO line});
is(columns_of('detail'), 'id sale note', 'a withheld table takes its new name');
deploy(<<'SQL');
ALTER TABLE line RENAME TO tag;
ALTER TABLE detail RENAME TO line;
ALTER TABLE purchase RENAME TO sale;
ALTER TABLE area RENAME TO region
SQL
has_rows(
	$source, $north,
	{
		line => q{SELECT * FROM line WHERE note = 'ours'},
		visit => q{SELECT * FROM visit WHERE note = 'ours'}
	},
	'their old names release them');

# Partitions, with a column that is withheld
deploy(q{ALTER TABLE event ADD token text NOT NULL DEFAULT 'SECRET'});
backlog(<<'SQL');
CREATE TABLE event_2 PARTITION OF event FOR VALUES FROM (100) TO (200);
CREATE TABLE event_3 (LIKE event INCLUDING ALL);
INSERT INTO event_3 VALUES (201, 'north', 'a', 'SECRET'), (202, 'ELSEWHERE', 'b', 'SECRET');
ALTER TABLE event ATTACH PARTITION event_3 FOR VALUES FROM (200) TO (300);
INSERT INTO event VALUES (101, 'north', 'a', 'SECRET'), (102, 'ELSEWHERE', 'b', 'SECRET');
DROP TABLE event_1
SQL
holds(
	'event', '*',
	"SELECT id, store, alias, md5(ip), NULL FROM event $OURS",
	'new partitions are routed and masked, and an old one goes');

# A table is rebuilt beside the old one, and takes its place.
deploy(<<'SQL');
CREATE TABLE person_new (LIKE person INCLUDING ALL);
INSERT INTO person_new TABLE person;
UPDATE person_new SET alias = 'rebuilt';
BEGIN;
SELECT tandem.map_table('stores', 'person', exclude_columns => '{old}',
	expressions => '{"mail": "md5(mail)"}');
ALTER TABLE person RENAME TO person_old;
COMMIT
SQL
deploy('ALTER TABLE person_new RENAME TO person');
holds(
	$_,
	'id, alias, mail, old',
	"SELECT id, alias, md5(mail), NULL FROM $_ $OURS",
	"after a swap, $_ has the router and the masks") for qw(person person_old);

# What a withheld table has on the target is dropped if it is in the way.
deploy(<<'SQL');
CREATE TYPE size AS ENUM ('big');
ALTER TABLE person_old ADD size size, ADD tag int REFERENCES tag;
SELECT tandem.approve('stores', '{person_old}')
SQL
deploy('ALTER TABLE person_old DROP store');
deploy('DROP TYPE size CASCADE; DROP TABLE tag CASCADE');
is($north->query(q{SELECT to_regtype('size'), to_regclass('tag')}),
	'|', 'a withheld table holds on to no type or table');

# Tables with a mapping
deploy(q{ALTER TABLE item RENAME TO article; INSERT INTO article VALUES (2, 'ink', 7)});
holds('product', '*', 'TABLE article', 'a renamed table keeps the name that it is mapped to');
is(columns_of('article'), '', '... and is not created under its own');

deploy(<<'SQL');
CREATE TABLE item (LIKE article INCLUDING ALL);
INSERT INTO item VALUES (2, 'new ink', 8), (3, 'pad', 9)
SQL
has_rows(
	$source, $north,
	{ product => 'TABLE item', article => 'TABLE article' },
	'until another table takes its old name');

deploy(<<'SQL');
BEGIN;
DROP TABLE item;
CREATE TABLE item (LIKE article INCLUDING ALL);
INSERT INTO item VALUES (4, 'clip', 1), (5, 'tape', 2);
COMMIT
SQL
holds('product', '*', 'TABLE item', 'a mapped table can be dropped and made again');

deploy(q{DROP TABLE item, person; INSERT INTO sale VALUES (6, 'north', 6)});
is($north->query('SELECT count(*) FROM product'), 2, 'the target of a mapping outlives its table');
is(columns_of('person'), '', 'a masked table goes the way of any other');
holds('sale', '*', "SELECT * FROM sale $OURS", '... and the destination goes on');

deploy(<<'SQL');
CREATE TABLE member (id int PRIMARY KEY, store text, mail text);
INSERT INTO member VALUES (1, 'north', 'SECRET'), (2, 'ELSEWHERE', 'SECRET')
SQL
like(withheld($source), qr/\bmember\b/, 'a new table is withheld');
deploy(<<'SQL');
BEGIN;
SELECT tandem.route_by_column('stores', '{member}', 'store');
SELECT tandem.map_table('stores', 'member', expressions => '{"mail": "md5(mail)"}');
COMMIT
SQL
holds(
	'member', '*',
	"SELECT id, store, md5(mail) FROM member $OURS",
	'a router and a mask release it');

is($source->query(q{SELECT * FROM tandem.schema_changes WHERE status <> 'done'}),
	'', 'no change is left');
is(arrived($north, qr/SECRET|ELSEWHERE|eve 5/),
	'eve 5', 'no secret or foreign row has ever arrived');

done_testing();

# Test copies with if_exists => 'replace': each kind of change on the source, what the target keeps
# of its own, and the calls that are refused.

use strict;
use warnings;

use TandemTest;
use TandemTest::Jobs qw(new_target copy_to tables_of);
use Test::More;

my $cluster = new_cluster('main');
my $source = new_database($cluster, 'source');
my $host = new_database($cluster, 'host');
my $replace = q{source => 'source', if_exists => 'replace'};

$host->query('CREATE EXTENSION pg_tandem; CREATE ROLE reader');
$host->add_node(source => $source);
$source->query(<<'SQL');
CREATE TYPE mood AS ENUM ('sad', 'glad');
CREATE DOMAIN amount AS int CONSTRAINT small CHECK (VALUE < 1000);
CREATE TABLE people (id serial PRIMARY KEY, name varchar(10), fax text, mood mood, age text);
CREATE TABLE orders (id int PRIMARY KEY, person int REFERENCES people, total amount, old int);
CREATE TABLE "Odd ""Name""; --" ("a b" int, "it's" text);
CREATE TABLE log (id int, day int NOT NULL);
CREATE TABLE events (id int, day int, note text, PRIMARY KEY (id, day)) PARTITION BY RANGE (day);
CREATE TABLE events_1 PARTITION OF events FOR VALUES FROM (0) TO (10);
CREATE TABLE events_2 PARTITION OF events FOR VALUES FROM (10) TO (20);
CREATE TABLE events_3 PARTITION OF events FOR VALUES FROM (20) TO (30);
CREATE INDEX orders_old ON orders (old);
CREATE FUNCTION twice(int) RETURNS int LANGUAGE sql IMMUTABLE AS 'SELECT $1 * 2';
CREATE VIEW names AS SELECT id, name FROM people;
CREATE MATERIALIZED VIEW counts AS SELECT name, count(*) FROM names GROUP BY 1;
INSERT INTO people (name, mood, age) SELECT 'p' || n, 'sad', n FROM generate_series(1, 20) n;
INSERT INTO orders SELECT n, n, n, n FROM generate_series(1, 20) n;
INSERT INTO "Odd ""Name""; --" VALUES (1, 'one');
INSERT INTO log SELECT n, n FROM generate_series(0, 29) n;
INSERT INTO events SELECT n, n, 'n' || n FROM generate_series(0, 29) n;
REFRESH MATERIALIZED VIEW counts;
SQL

my $target = new_target($host, $cluster, 'target');

# Changes the source, replaces the target, and returns the copy's notices.
sub follows
{
	my ($name, $sql) = @_;

	$source->query($sql);
	my $notices = copy_to($host, $target, $replace);
	same_data($source, $target, definitions => 1, name => $name);
	return $notices;
}

# Returns the target's columns, and the files and sizes of its tables.
sub state_of_target
{
	return $target->query(<<'SQL');
SELECT relname, relfilenode, pg_relation_size(c.oid), attname, atttypid, atttypmod
  FROM pg_class c JOIN pg_attribute ON attrelid = c.oid
 WHERE c.oid >= 16384 AND attnum > 0 ORDER BY c.oid, attnum;
SELECT enumlabel FROM pg_enum ORDER BY oid
SQL
}

# Tests that preflight reports an error, and that the copy fails with it and changes nothing.
sub is_refused
{
	my ($arguments, $sqlstate, $pattern, $name) = @_;
	my $before = state_of_target();

	like($host->query("SELECT * FROM tandem.preflight('target', $arguments)"),
		qr/^error.*$pattern/, "preflight: $name");
	$host->fails("SELECT tandem.copy('target', $arguments)", $sqlstate, $pattern, $name);
	is(state_of_target(), $before, '... and nothing has changed');
	return;
}

follows('an empty target gets everything', 'SELECT');
follows('rows alone are replaced', 'DELETE FROM log WHERE id = 3');

$source->query(<<'SQL');
DROP MATERIALIZED VIEW counts;
DROP VIEW names;
ALTER TABLE people DROP fax, ADD born date NOT NULL DEFAULT '2000-01-01', ALTER name TYPE text,
  ALTER age TYPE int USING age::int, ADD shout text GENERATED ALWAYS AS (upper(name)) STORED;
ALTER TABLE people ALTER born DROP DEFAULT;
ALTER TABLE "Odd ""Name""; --" DROP "a b", ADD "a b" bigint;
UPDATE people SET name = repeat(name, 9);
CREATE VIEW names AS SELECT name, id, born FROM people;
CREATE MATERIALIZED VIEW counts AS SELECT name, count(*) FROM names GROUP BY 1;
CREATE OR REPLACE FUNCTION twice(int) RETURNS int LANGUAGE sql IMMUTABLE AS 'SELECT $1 + $1';
SQL
my $before = state_of_target();
is($host->query("SELECT * FROM tandem.preflight('target', $replace)"),
	'', 'preflight finds nothing wrong with columns that are going to change');
is(state_of_target(), $before, '... and changes nothing');
$host->fails(
	q{SELECT tandem.copy('target', source => 'source', if_exists => 'truncate')},
	'42703',
	qr/no column.*'replace'/s,
	'truncate points to replace');
follows('columns are added, dropped, retyped and reordered under views', 'SELECT');

follows('constraints, indexes, triggers, policies and grants', <<'SQL');
DROP INDEX orders_old;
CREATE INDEX ON orders (twice(person));
ALTER TABLE orders ADD UNIQUE (old) DEFERRABLE, DROP CONSTRAINT orders_person_fkey,
  ADD FOREIGN KEY (person) REFERENCES people ON DELETE CASCADE, ENABLE ROW LEVEL SECURITY;
CREATE FUNCTION spoil() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.old = 0; RETURN NEW; END';
CREATE TRIGGER spoil BEFORE INSERT ON orders FOR EACH ROW EXECUTE FUNCTION spoil();
CREATE POLICY few ON orders TO reader USING (id < 5);
GRANT SELECT ON orders TO reader;
SQL

follows('new tables that old ones refer to, and the reverse', <<'SQL');
CREATE SCHEMA geo;
CREATE TABLE geo.cities (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, name text);
INSERT INTO geo.cities (name) VALUES ('Leeds');
ALTER TABLE people ADD city int DEFAULT 1 REFERENCES geo.cities, ADD nick text UNIQUE;
CREATE TABLE pets (owner text REFERENCES people (nick));
CREATE VIEW nicks AS SELECT nick FROM people;
SQL

follows('a new label in rows, and a looser domain', <<'SQL');
ALTER TYPE mood ADD VALUE 'calm' BEFORE 'glad';
UPDATE people SET mood = 'calm' WHERE id < 5;
ALTER DOMAIN amount DROP CONSTRAINT small;
UPDATE orders SET total = 5000 WHERE id = 1;
SQL
follows('a new label in a default', <<'SQL');
ALTER TYPE mood ADD VALUE 'new';
ALTER TABLE people ALTER mood SET DEFAULT 'new';
SQL
follows('a renamed label', q{ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'});

follows('constraints that are NOT VALID, and that the rows violate', <<'SQL');
ALTER TABLE orders ADD CONSTRAINT late CHECK (id > 10) NOT VALID;
COMMENT ON CONSTRAINT late ON orders IS 'it''s new';
ALTER TABLE events ADD CONSTRAINT late CHECK (id > 10) NOT VALID;
ALTER DOMAIN amount ADD CONSTRAINT tiny CHECK (VALUE < 3) NOT VALID;
SQL
follows('... also once the target has them', 'SELECT');

my $notices = follows('partitions are added, dropped and given other bounds', <<'SQL');
DROP TABLE events_1;
ALTER TABLE events DROP CONSTRAINT late, ADD kind int DEFAULT 1;
ALTER TABLE events DETACH PARTITION events_3;
ALTER TABLE events ATTACH PARTITION events_3 FOR VALUES FROM (20) TO (50);
CREATE TABLE events_0 PARTITION OF events FOR VALUES FROM (-10) TO (10);
INSERT INTO events VALUES (1, 5), (2, 45);
SQL
like(
	$notices,
	qr/table public\.events_1, which only node "target" has, is dropped/,
	'... with a warning');

follows('a table becomes partitioned', <<'SQL');
CREATE TABLE flat AS TABLE log;
DROP TABLE log;
CREATE TABLE log (id int, day int NOT NULL, mood mood) PARTITION BY HASH (day);
CREATE TABLE log_0 PARTITION OF log FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE log_1 PARTITION OF log FOR VALUES WITH (MODULUS 2, REMAINDER 1);
CREATE INDEX ON log (day);
INSERT INTO log SELECT *, 'calm' FROM flat;
DROP TABLE flat;
SQL

# The hash of an enum differs between databases, so the rows are in other partitions there.
$source->query(<<'SQL');
DROP TABLE log;
CREATE TABLE log (id int, day int NOT NULL, mood mood) PARTITION BY HASH (mood);
CREATE TABLE log_0 PARTITION OF log FOR VALUES WITH (MODULUS 3, REMAINDER 0);
CREATE TABLE log_1 PARTITION OF log FOR VALUES WITH (MODULUS 3, REMAINDER 1);
CREATE TABLE log_2 PARTITION OF log FOR VALUES WITH (MODULUS 3, REMAINDER 2);
INSERT INTO log SELECT 1, 2, unnest(enum_range(NULL::mood));
SQL
copy_to($host, $target, $replace);
is( $target->query('TABLE log ORDER BY mood'),
	$source->query('TABLE log ORDER BY mood'),
	'... is partitioned by an enum');
follows('... and is plain again', <<'SQL');
DROP TABLE log;
CREATE TABLE log AS SELECT 1 AS id, 2 AS day;
SQL

# What only the target has
$target->query(<<'SQL');
CREATE TABLE own AS SELECT 'calm'::mood AS mood;
CREATE VIEW own_days AS SELECT day FROM log;
CREATE MATERIALIZED VIEW own_sum AS SELECT sum(day) FROM own_days;
CREATE INDEX own_index ON log (id);
SQL
$source->query(<<'SQL');
ALTER TABLE log ALTER day TYPE bigint USING 7;
ALTER TYPE mood ADD VALUE 'newer';
ALTER TABLE people ALTER mood SET DEFAULT 'newer';
SQL
copy_to($host, $target, $replace);
is( $target->query(
		q{SELECT mood, pg_typeof(day), day, sum, to_regclass('own_index')
		  FROM own, own_days, own_sum}
	),
	'calm|bigint|7|7|',
	"the target's own tables and views stay, and its own indexes go");

$source->query(q{ALTER TABLE log DROP day; ALTER TYPE mood ADD VALUE 'newest'});
is_refused($replace, '2BP01', qr/own_days/, 'a view of its own that needs a dropped column');
is_refused("'{log}', $replace", '2BP01', qr/own_days/, '... also if only the table is copied');
$source->query(q{ALTER TABLE log ADD day text});
is_refused($replace, '42883', qr/own_sum/, 'one that cannot take the new type');
$target->query('DROP VIEW own_days CASCADE; DROP TABLE own');

# The values in a table of the target's own are not the copy's to change.
$source->query(<<'SQL');
CREATE DOMAIN price AS numeric(5,2);
CREATE TYPE spot AS (x int, y text);
CREATE TABLE goods (id serial, price price, spot spot);
SQL
copy_to($host, $target, $replace);
$target->query(<<'SQL');
CREATE TABLE own (id int DEFAULT nextval('goods_id_seq'), price price, spots spot[]);
INSERT INTO own VALUES (1, 1.25, ARRAY[(1, 'precious')::spot]);
SQL
for my $case (
	[ spots => '2BP01', 'ALTER TYPE spot DROP ATTRIBUTE y' ],
	[
		price => '23514',
		'ALTER TABLE goods DROP price; DROP DOMAIN price; CREATE DOMAIN price AS numeric(5,1)'
	],
	[ id => '2BP01', 'DROP SEQUENCE goods_id_seq CASCADE' ])
{
	my ($column, $sqlstate, $sql) = @$case;

	$source->query($sql);
	is_refused($replace, $sqlstate, qr/own\.$column/, "a change that would harm own.$column");
	$target->query("ALTER TABLE own DROP $column");
}
$target->query('DROP TABLE own');

follows('a trigger that always fires does not see the load', <<'SQL');
INSERT INTO goods VALUES (1);
CREATE FUNCTION falsify() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.id := 99; RETURN NEW; END';
CREATE TRIGGER always BEFORE INSERT ON goods FOR EACH ROW EXECUTE FUNCTION falsify();
CREATE TRIGGER replica BEFORE INSERT ON goods FOR EACH ROW EXECUTE FUNCTION falsify();
CREATE TRIGGER cloned BEFORE INSERT ON events FOR EACH ROW EXECUTE FUNCTION falsify();
ALTER TABLE goods ENABLE ALWAYS TRIGGER always, ENABLE REPLICA TRIGGER replica;
ALTER TABLE events ENABLE ALWAYS TRIGGER cloned;
SQL
$source->query('DROP FUNCTION falsify CASCADE');
copy_to($host, $target, $replace);
$target->query('DROP FUNCTION falsify');

$source->query('ALTER TABLE goods RENAME TO wares; CREATE VIEW goods AS TABLE wares');
is_refused($replace, '42710', qr/view public\.goods/, 'a table that has become a view');
$target->query('DROP TABLE goods');
follows('... until it is dropped', 'SELECT');

# Some of the tables
$source->query('ALTER TABLE people ADD extra int; ALTER TABLE events DROP note');
copy_to($host, $target, "'{log}'", $replace);
is( $target->query(
		q{SELECT attrelid::regclass FROM pg_attribute WHERE attname IN ('extra', 'note')
	AND attrelid IN ('people'::regclass, 'events'::regclass)}),
	'events',
	'tables that are not selected keep their definitions');
is($target->query('SELECT pg_typeof(day) FROM log'), 'text', '... and the selected one does not');
is_refused("'{people}', $replace", '2BP01', qr/refers to it/, 'a foreign key from another table');
is_refused(
	"'{events_0}', $replace",
	'2BP01',
	qr/events_2.*would lose the values of its column note/,
	'a change of the parent that reaches other partitions');

$source->query(<<'SQL');
DROP TABLE log;
CREATE TABLE log (id int) PARTITION BY LIST (id);
CREATE TABLE log_1 PARTITION OF log FOR VALUES IN (1);
CREATE TABLE log_2 PARTITION OF log FOR VALUES IN (2);
SQL
is_refused(
	"'{log_2}', $replace",
	'2BP01',
	qr/log.*would lose its rows/,
	'one partition of a table that is still plain on the target');

# Roles
$source->query('GRANT SELECT ON log TO reader');
copy_to($host, $target, $replace, 'owners => false');
is( $target->query(
		q{SELECT has_table_privilege('reader', 'log', 'SELECT'), count(extra) FROM people}),
	'f|0',
	'owners => false leaves the grants');
follows('... and the default does not', 'SELECT');
unlike(tables_of($target), qr/tandem_meta/, 'no markers are left');

done_testing();

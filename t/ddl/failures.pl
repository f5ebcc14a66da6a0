# Test the schema changes that a target refuses or has already, and that its own objects are left
# alone.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Streams qw(new_host catch_up);

my $source = new_host(new_cluster('source', wal_level => 'logical'), 'shop', <<'SQL');
CREATE TABLE t (id int PRIMARY KEY, a text, b text, n smallint);
CREATE TABLE other (id int PRIMARY KEY);
CREATE TABLE x (id int PRIMARY KEY);
CREATE TABLE y (id int PRIMARY KEY);
INSERT INTO t VALUES (1, 'a', 'b', 1);
INSERT INTO x VALUES (1);
INSERT INTO y VALUES (2);
SQL
my $target = new_database(new_cluster('target'), 'shop');

# An extension that is not trusted is beyond this user.
$target->query(<<'SQL');
CREATE ROLE mover LOGIN;
CREATE ROLE reader;
ALTER ROLE mover SET session_replication_role = replica;
ALTER DATABASE shop OWNER TO mover;
ALTER SCHEMA public OWNER TO mover;
SQL
$source->query(<<'SQL');
CREATE ROLE mover;
ALTER SCHEMA public OWNER TO mover;
SELECT format('ALTER TABLE %s OWNER TO mover', unnest('{t,other,x,y}'::text[])) \gexec
SQL
$source->add_node('mirror', $target->with(user => 'mover'));
$source->query(q{SELECT tandem.create_stream('s')});
$source->query(q{SELECT tandem.add_destination('s', 'mirror', workers => 1)});

my $OPEN = q{SELECT object, method, status FROM tandem.schema_changes WHERE status <> 'done'};
my $CATCH_UP = q{SELECT tandem.catch_up('s')};

# A change that no row needs.
$source->query(<<'SQL');
CREATE ROLE clerk;
GRANT SELECT ON other TO clerk;
CREATE INDEX by_a ON t (a);
INSERT INTO other VALUES (1);
SQL
$source->fails(
	$CATCH_UP, '42704',
	qr/table public\.other.*role "clerk" does not exist/s,
	'catch_up raises the error for a role that the target lacks');
$source->wait_for($OPEN, 'table public.other|background|failed');
is($target->query(q{SELECT to_regclass('by_a')}), 'by_a', 'only that change is left, and is shown');
$source->query('INSERT INTO other VALUES (2)');
$source->query(q{SELECT tandem.catch_up('s', definitions => false)});
is($target->query('SELECT count(*) FROM other'), 2, 'the rows go on, and can be waited for');
is($source->query('SELECT state FROM tandem.destinations'), 'streaming', '... in state streaming');
$target->query('CREATE ROLE clerk');
$target->wait_for(q{SELECT has_table_privilege('clerk', 'other', 'SELECT')});
$source->wait_for($OPEN, '');
pass('the change is made by itself, once it can be');

# A change that the rows need.
$source->query(<<'SQL');
CREATE EXTENSION dblink;
ALTER TABLE t ADD keys dblink_pkey_results;
INSERT INTO other VALUES (3);
SQL
$source->fails($CATCH_UP, '42501', qr/extension "dblink"/, 'so it does for an extension');
$source->query('INSERT INTO other VALUES (4)');
$target->wait_for('SELECT count(*) FROM other', 4);
pass('rows that do not need it go on');
$source->query(q{INSERT INTO t VALUES (2, 'a', 'b', 2, '(1,id)')});
$source->wait_for(q{SELECT error ~ 'dblink' FROM tandem.destinations});
is($target->query('SELECT count(*) FROM t'), 1,
	'a row that needs it waits, and the error is shown');
$target->query('CREATE EXTENSION dblink');
$target->wait_for('SELECT keys FROM t WHERE id = 2', '(1,id)');
catch_up($source);
is($source->query("$OPEN; SELECT state, error FROM tandem.destinations"),
	'streaming|', 'the destination recovers by itself');

# A lock on the target.
my $reader = $target->session;

$reader->query('BEGIN; SELECT FROM t');
$source->query('ALTER TABLE t ADD locked int');
$source->wait_for($OPEN, 'column public.t.locked|in_order|waiting');
$source->query('INSERT INTO other VALUES (5)');
$target->wait_for('SELECT count(*) FROM other', 5);
is($target->query('SELECT count(*) FROM t'), 2, 'a change that waits for a lock holds up nobody');
$reader->query('COMMIT');
$reader->finish;
catch_up($source);
is($target->query('SELECT count(locked) FROM t'), 0, '... and is made when it is released');

# The same migration is run on the target first.
my $MIGRATION = <<'SQL';
BEGIN;
SET LOCAL ROLE mover;
ALTER TABLE t ADD both_have int DEFAULT 3, DROP locked, DROP keys;
CREATE INDEX by_both ON t (both_have);
CREATE TABLE made (id int PRIMARY KEY);
ALTER TABLE t RENAME a TO c;
ALTER TABLE t RENAME b TO a;
ALTER TABLE t RENAME c TO b;
ALTER TABLE x RENAME TO z;
ALTER TABLE y RENAME TO x;
ALTER TABLE z RENAME TO y;
COMMIT;
SQL

$target->query($MIGRATION);
$source->query($MIGRATION . <<'SQL');
INSERT INTO t (id, a, b) VALUES (3, 'new a', 'new b');
INSERT INTO x VALUES (3);
INSERT INTO made VALUES (1);
SQL
catch_up($source);
same_data($source, $target, rows_only => 1, name => 'a change that the target has already is done');
is($source->query(q{SELECT count(*) FROM tandem.compare_schema('mirror')}), 0, '... in full');

# The target's own objects.
$target->query(<<'SQL');
SET ROLE mover;
ALTER TABLE t ADD own text DEFAULT 'own';
CREATE INDEX own_index ON t (n);
CREATE VIEW own_view AS SELECT id, n FROM t;
CREATE VIEW needs_a AS SELECT a FROM t;
CREATE TABLE own_table AS SELECT 1 AS id;
GRANT SELECT ON t, own_view TO reader;
DROP INDEX by_both;
SQL
$source->query(<<'SQL');
ALTER TABLE t ALTER n TYPE bigint, ADD later int;
GRANT INSERT ON t TO clerk;
INSERT INTO t (id, n) VALUES (4, 10000000000);
SQL
catch_up($source);
is( $target->query(
		<<'SQL'), "own|own_index||t|t\n10000000000\n1", 'the target keeps what is its own');
SELECT own, to_regclass('own_index'), to_regclass('by_both'),
  has_table_privilege('reader', 't', 'SELECT'), has_table_privilege('clerk', 't', 'INSERT')
  FROM t WHERE id = 4;
SET ROLE reader; SELECT max(n) FROM own_view; RESET ROLE;
TABLE own_table;
SQL
$source->query('ALTER TABLE t DROP a');
$source->fails(
	$CATCH_UP, '2BP01',
	qr/own view public\.needs_a depends on it/,
	'its view is not dropped with a column');
$target->query('DROP VIEW needs_a');
catch_up($source);
is( $target->query(
		q{SELECT count(*) FROM pg_attribute WHERE (attrelid, attname) = ('t'::regclass, 'a')}),
	0,
	'... which goes once the view has');

done_testing();

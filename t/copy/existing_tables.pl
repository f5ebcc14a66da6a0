# Test copies into tables that the target already has, with each value of if_exists, and with
# columns, triggers and partitions that differ from the source's.

use strict;
use warnings;

use TandemTest;
use TandemTest::Jobs qw(new_target copy_to tables_of);
use Test::More;

my $cluster = new_cluster('main');
my $source = new_database($cluster, 'source');
my $tables = <<'SQL';
CREATE TABLE parents (id serial PRIMARY KEY, name text, size int);
CREATE TABLE children (id int PRIMARY KEY, parent int REFERENCES parents ON DELETE CASCADE);
SQL
my $old_rows =
  q{INSERT INTO parents VALUES (900, 'old', 0); INSERT INTO children VALUES (900, 900);};
my $counts = 'SELECT (SELECT count(*) FROM parents), (SELECT count(*) FROM children)';

$source->query(<<"SQL");
CREATE EXTENSION pg_tandem;
$tables
INSERT INTO parents (name, size) SELECT 'parent ' || n, -n FROM generate_series(1, 10) n;
INSERT INTO children SELECT n, 1 + n % 10 FROM generate_series(1, 300) n;
CREATE TABLE fresh AS SELECT 1 AS id;
SQL

my $target = new_target($source, $cluster, 'filled', $tables . $old_rows);
$source->fails(
	q{SELECT tandem.copy('filled')}, '55000',
	qr/public\.children.*public\.parents.*truncate/s, 'rows are an error');
is( tables_of($target) . ' ' . $target->query($counts),
	'public.children public.parents 1|1',
	'... and nothing is written');

$source->fails(q{SELECT tandem.copy('filled', '{parents}', if_exists => 'truncate')},
	'2BP01', qr/children/, 'truncate does not reach a table that was not selected');
is($target->query($counts), '1|1', '... and both keep their rows');

unlike(copy_to($source, $target, q{if_exists => 'TRUNCATE'}),
	qr/WARNING/, 'equal tables are worth no warning');
same_data($source, $target, definitions => 1, name => 'truncate replaces the rows');

$target = new_target($source, $cluster, 'appended',
	$tables . $old_rows . q{SELECT setval('parents_id_seq', 900)});
copy_to($source, $target, q{if_exists => 'append'});
is($target->query($counts), '11|301', 'append keeps the rows');
is($target->query(q{SELECT nextval('parents_id_seq')}),
	901, '... and does not wind a sequence back into them');
$source->fails(
	q{SELECT tandem.copy('appended', '{parents}', if_exists => 'append')},
	'23505',
	qr/job \d+ failed: table public\.parents: node "appended": duplicate key/,
	'a collision names the job, the table, the node and the cause');
is($target->query($counts), '11|301', '... and adds nothing');

$target = new_target($source, $cluster, 'reordered', <<'SQL');
CREATE TABLE parents (size int, gone int, name text, id int PRIMARY KEY);
ALTER TABLE parents DROP gone;
CREATE TABLE children (parent int REFERENCES parents, id int);
CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''fired''; END';
CREATE TRIGGER refuse BEFORE INSERT ON parents FOR EACH ROW EXECUTE FUNCTION refuse();
SQL
my $shape = <<'SQL';
SELECT indexrelid::regclass FROM pg_index
  WHERE indrelid >= 16384 AND indrelid::regclass::text !~ '^pg_toast' ORDER BY 1;
SELECT oid, conname, convalidated FROM pg_constraint WHERE conrelid >= 16384 ORDER BY 1;
SELECT oid, tgenabled FROM pg_trigger ORDER BY 1
SQL
my $shape_before = $target->query($shape);
copy_to($source, $target);
same_data(
	$source, $target,
	rows_only => 1,
	name => 'columns are matched by name, past triggers and foreign keys');
is($target->query($shape), $shape_before, '... which stay as they were');

new_target($source, $cluster, 'skipping', $tables . <<'SQL');
CREATE FUNCTION skip() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
CREATE TRIGGER skip BEFORE INSERT ON parents FOR EACH ROW WHEN (NEW.id = 3) EXECUTE FUNCTION skip();
ALTER TABLE parents ENABLE ALWAYS TRIGGER skip;
SQL
$source->fails(
	q{SELECT tandem.copy('skipping')},
	'09000',
	qr/took 9 of 10 rows/,
	'a trigger cannot drop a row in silence');

$target = new_target($source, $cluster, 'wider', <<'SQL');
CREATE TABLE parents (id bigint, name varchar(20), size numeric, added text DEFAULT 'default');
SQL
copy_to($source, $target, q{'{parents}'});
is( $target->query('SELECT * FROM parents WHERE id = 3'),
	'3|parent 3|-3|default',
	'other types and more columns are filled');

$source->query(<<'SQL');
CREATE INDEX by_name ON parents (name);
CREATE INDEX by_size ON parents (size);
CREATE TRIGGER quiet BEFORE UPDATE ON parents FOR EACH ROW
  EXECUTE FUNCTION suppress_redundant_updates_trigger();
SQL
$target = new_target($source, $cluster, 'bare', <<'SQL');
CREATE TABLE parents (id serial CONSTRAINT renamed PRIMARY KEY, name text, size int);
CREATE INDEX renamed_too ON parents (size);
CREATE TABLE children (id int, parent int);
SQL
is_deeply(
	[ copy_to($source, $target) =~ /WARNING: .* table (\S+) .* lacks (.*)/g ],
	[
		'public.children' => 'constraint children_parent_fkey, constraint children_pkey',
		'public.parents' => 'index by_name, trigger quiet'
	],
	'one warning for each table names what it lacks');

$target =
  new_target($source, $cluster, 'lookalike', 'CREATE TABLE parents (id int, name text, size real)');
copy_to($source, $target, q{'{parents}'});
is($target->query('SELECT sum(size) FROM parents'),
	-55, 'a type of the same width gets the value, and not the bits');

$target = new_target($source, $cluster, 'divided', <<'SQL');
CREATE TABLE parents (id int, name text, size int) PARTITION BY RANGE (id);
CREATE TABLE low PARTITION OF parents FOR VALUES FROM (1) TO (4);
CREATE TABLE high PARTITION OF parents DEFAULT;
INSERT INTO parents VALUES (900);
SQL
$source->fails(
	q{SELECT tandem.copy('divided', '{parents}')}, '55000',
	qr/public\.parents/, 'rows in a partition count');
copy_to($source, $target, q{'{parents}', if_exists => 'truncate'});
is($target->query('SELECT count(*) FROM low; SELECT count(*) FROM high'),
	"3\n7", 'a plain table fills a partitioned one');

$target = new_target($source, $cluster, 'inherited', <<'SQL');
CREATE TABLE parents (id int, name text, size int);
CREATE TABLE heirs () INHERITS (parents);
INSERT INTO parents VALUES (900);
INSERT INTO heirs VALUES (901);
SQL
like(
	copy_to($source, $target, q{'{parents}', if_exists => 'truncate'}),
	qr/WARNING: .*public\.heirs, which only node "inherited" has, is emptied/,
	'truncate names a child that only the target has');
is($target->query('SELECT count(*) FROM parents'), 10, '... and leaves none of its rows');

done_testing();

# Test that rows and definitions that an existing target would reject are found before the first
# write, and that those that it accepts are copied.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Backups qw(new_standby wait_for_replay on_cluster);
use TandemTest::Jobs    qw(new_target copy_to);
use TandemTest::Streams qw(new_host);

my $cluster = new_cluster('main');
my $source = new_host($cluster, 'source', <<'SQL');
CREATE TYPE mood AS ENUM ('fine', 'grim');
CREATE DOMAIN moods AS mood[];
CREATE TYPE pair AS (a int, b int);
CREATE TABLE plain AS SELECT 'grim'::mood AS v;
CREATE TABLE listed AS SELECT '{fine,grim}'::moods AS v;
CREATE TABLE paired AS SELECT '(1,2)'::pair AS v;
CREATE TABLE optional AS SELECT NULL::int AS v;
CREATE TABLE keyed (id int PRIMARY KEY);
CREATE TABLE tree (id int) PARTITION BY RANGE (id);
CREATE TABLE low PARTITION OF tree FOR VALUES FROM (0) TO (10);
INSERT INTO tree VALUES (1);
SQL
my $target = new_target($source, $cluster, 'target', <<'SQL');
CREATE TYPE mood AS ENUM ('fine');
CREATE TYPE pair AS (b int, a int);
CREATE TABLE plain AS SELECT 'fine'::mood AS v;
CREATE TABLE optional (v int NOT NULL);
INSERT INTO optional VALUES (7);
CREATE TABLE keyed (id int PRIMARY KEY);
ALTER TABLE keyed RENAME TO former;
CREATE TABLE tree (id int) PARTITION BY RANGE (id);
CREATE TABLE middle PARTITION OF tree FOR VALUES FROM (5) TO (20);
SQL
my $STATE = 'SELECT count(*) FROM pg_class; TABLE plain; TABLE optional';
my $before = $target->query($STATE);

for my $case (
	[ plain => '22P02', qr/type public\.mood .* lacks the label 'grim'/ ],
	[ listed => '22P02', qr/lacks the label 'grim'/ ],
	[ paired => '42804', qr/type public\.pair .* is not made as/ ],
	[ optional => '23502', qr/column "v" .* the source has a NULL/ ],
	[ keyed => '42P07', qr/keyed_pkey .* has a relation of that name/ ],
	[ tree => '42P17', qr/would overlap partition "middle"/ ])
{
	my ($table, $sqlstate, $pattern) = @$case;

	$source->fails("SELECT tandem.copy('target', '{$table}', if_exists => 'truncate')",
		$sqlstate, $pattern, "$table is refused");
	is($target->query($STATE), $before, '... and the target is as it was');
}

$source->query(<<'SQL');
UPDATE plain SET v = 'fine';
UPDATE listed SET v = '{fine}';
UPDATE paired SET v = NULL;
UPDATE optional SET v = 1;
SQL
$target->query(<<'SQL');
ALTER INDEX keyed_pkey RENAME TO former_pkey;
DROP TABLE middle;
CREATE TABLE other PARTITION OF tree DEFAULT;
INSERT INTO other VALUES (2);
SQL
copy_to($source, $target, q{if_exists => 'truncate'});
is($target->query('TABLE plain; TABLE listed; TABLE optional; TABLE tree'),
	"fine\n{fine}\n1\n1", 'the definitions may differ where no row minds');

# No catalog shows that these two draw on the sequences.
my $NUMBERED = 'CREATE TABLE numbered (a serial, b serial, c serial);';

$source->query("$NUMBERED INSERT INTO numbered DEFAULT VALUES");
$target->query($NUMBERED . <<'SQL');
CREATE FUNCTION draw() RETURNS int
  LANGUAGE plpgsql AS $$BEGIN RETURN nextval('numbered_a_seq'); END$$;
CREATE TABLE own (a int DEFAULT draw(), b int DEFAULT nextval('numbered_b_seq'::text));
INSERT INTO own SELECT FROM generate_series(1, 50);
SELECT setval('numbered_c_seq', 50);
SQL
copy_to($source, $target, q{'{numbered}'});
is($target->query('INSERT INTO numbered DEFAULT VALUES RETURNING *'),
	'51|51|2', 'a sequence that is drawn on by its name does not move back');

$source = new_host($cluster, 'objects', <<'SQL');
CREATE ROLE mover LOGIN;
CREATE TABLE item AS SELECT lo_from_bytea(5000, 'new') AS content;
SQL
$target = new_database($cluster, 'guarded', 'OWNER mover');
$target->query('SELECT lo_create(5000)');
$source->add_node(guarded => $target->with(user => 'mover'));
$source->fails(
	q{SELECT tandem.copy('guarded', if_exists => 'truncate', owners => false)},
	'42501',
	qr/large object 5000 .* may not be replaced/,
	'another role\'s large object is refused');
is($target->query(q{SELECT to_regclass('item')}), '', '... before any table is made');

my $bare = new_host($cluster, 'bare', 'CREATE TABLE item (id int)');

$target = new_database($cluster, 'lent');
$target->query('GRANT CREATE ON DATABASE lent TO mover; GRANT CREATE ON SCHEMA public TO mover');
$bare->add_node(lent => $target->with(user => 'mover'));
unlike(copy_to($bare, $target, 'owners => false'),
	qr/WARNING/, 'the usual comment on "public" is not copied');
SKIP:
{
	skip 'pg_dump keeps that comment before 15', 1 if $cluster->pg_version->major < 15;
	$bare->query('COMMENT ON SCHEMA public IS NULL');
	$target = new_target($bare, $cluster, 'uncommented');
	copy_to($bare, $target);
	is($target->query(q{SELECT obj_description(2200, 'pg_namespace')}),
		'', '... but its absence is');
}

$source->query(<<'SQL');
CREATE UNLOGGED TABLE scratch (id serial PRIMARY KEY);
INSERT INTO scratch DEFAULT VALUES;
CREATE VIEW seen AS TABLE scratch;
SQL
my $standby = new_standby($cluster, 'standby');

wait_for_replay($source, $standby);
$source->add_node(standby => on_cluster($source, $standby));
$target = new_target($source, $cluster, 'from_standby');
like(
	copy_to($source, $target, q{source => 'standby'}),
	qr/table public\.scratch is created without its rows/,
	'a standby has no rows of an unlogged table');
is( $target->query(
		'TABLE item; INSERT INTO scratch VALUES (9) ON CONFLICT (id) DO NOTHING; TABLE seen'),
	"5000\n9",
	'... but its definition is copied with the rest');
$source->fails(
	q{SELECT tandem.copy('from_standby', source => 'standby', if_exists => 'truncate')},
	'0A000',
	qr/unlogged table public\.scratch cannot be read/,
	'one that the target has is refused');
is($target->query('TABLE scratch'), 9, '... and keeps its rows');

done_testing();

# Test that a repair respects the target's constraints, advances its sequences, and goes on after
# a table that it cannot repair.

use strict;
use warnings;

use TandemTest;
use TandemTest::Compare qw(verdict repair run_script table_counts);
use TandemTest::Jobs    qw(new_target last_job);
use TandemTest::Streams qw(new_host);
use Test::More;

my $cluster = new_cluster('main');
my $source = new_host($cluster, 'source');
my $target = new_target($source, $cluster, 'target');

# Runs SQL on both nodes, and then some on each, in a new schema.  Compares it, and returns the job.
sub compare_case
{
	my ($schema, $both, $ours, $theirs, $tables) = @_;
	my $start = "CREATE SCHEMA $schema; SET search_path = $schema; $both;";

	$source->query("$start $ours");
	$target->query("$start $theirs");
	verdict($source, $target, "tables => '{$schema." . ($tables // '*') . "}'", 'rechecks => 0');
	return last_job($source);
}

# Tables that fail alone.
my $job = compare_case('alone', <<'SQL', <<'SQL', <<'SQL');
CREATE TABLE makers (id int PRIMARY KEY);
CREATE TABLE stock (id int PRIMARY KEY, maker int REFERENCES makers, n int);
CREATE TABLE moves (id int PRIMARY KEY, stock int REFERENCES stock);
CREATE TABLE sales (id int PRIMARY KEY, maker int REFERENCES makers);
CREATE TABLE altered (id int PRIMARY KEY, n int);
CREATE TABLE dropped (id int PRIMARY KEY)
SQL
INSERT INTO makers VALUES (1); INSERT INTO stock VALUES (1, 1, -5); INSERT INTO moves VALUES (1, 1);
INSERT INTO sales VALUES (1, 1); INSERT INTO altered VALUES (1); INSERT INTO dropped VALUES (1)
SQL
ALTER TABLE stock ADD CONSTRAINT in_stock CHECK (n >= 0) NOT VALID;
INSERT INTO makers VALUES (2); INSERT INTO sales VALUES (2, 2)
SQL
$source->query('DROP TABLE alone.dropped');
$target->query('ALTER TABLE alone.altered DROP n');
my $unrepaired = 'alone.stock, alone.altered, alone.dropped, alone.moves';
like(
	$source->attempt("SELECT tandem.repair($job)")->{err},
	qr/ERROR:  23514: .*alone.stock.*in_stock.*repaired but $unrepaired/s,
	'a repair names the tables that it cannot repair');
is($target->query('TABLE alone.makers; TABLE alone.sales; TABLE alone.stock; TABLE alone.moves'),
	"1\n1|1", '... and repairs those that are tied to them, but do not need them');
is(table_counts($source)->{'alone.sales'}, 'done|1|1|0', '... which it counts');
$target->query(
	'ALTER TABLE alone.stock DROP CONSTRAINT in_stock; ALTER TABLE alone.altered ADD n int');
$source->fails(
	'SELECT tandem.resume(' . last_job($source) . ')',
	'55000',
	qr/repaired but alone.dropped[.]/,
	'it can be resumed');
is($target->query('TABLE alone.moves; TABLE alone.altered'), "1|1\n1|", '... for those tables');

# Constraints that the replica role switches off: [name, SQLSTATE, both, source, target, table].
my $plain = 'CREATE TABLE parent (a int PRIMARY KEY)';
my $split = 'PARTITION BY LIST (a); CREATE TABLE part PARTITION OF %s DEFAULT';
my @cases = (
	[
		'match_full',
		'23503',
		'CREATE TABLE parent (a int, b int, PRIMARY KEY (a, b)); CREATE TABLE child (a int, b int)',
		'INSERT INTO child VALUES (1, NULL)',
		'ALTER TABLE child ADD FOREIGN KEY (a, b) REFERENCES parent MATCH FULL',
		'child'
	],
	[
		'from_partition',
		'23503',
		$plain,
		'CREATE TABLE child (a int); INSERT INTO child VALUES (1)',
		'CREATE TABLE child (a int) '
		  . sprintf($split, 'child')
		  . '; ALTER TABLE part ADD FOREIGN KEY (a) REFERENCES parent',
		'child'
	],
	[
		'to_partition',
		'23503',
		'CREATE TABLE child (a int)',
		$plain,
		"$plain "
		  . sprintf($split, 'parent')
		  . '; INSERT INTO parent VALUES (1); INSERT INTO child VALUES (1); '
		  . 'ALTER TABLE child ADD FOREIGN KEY (a) REFERENCES part',
		'parent'
	],
	[
		'own_default',
		'23503',
		"$plain; CREATE TABLE child (n int, a int)",
		'INSERT INTO parent VALUES (1); INSERT INTO child VALUES (1, 1)',
		'INSERT INTO parent VALUES (1);
		 ALTER TABLE child DROP a, ADD a int GENERATED ALWAYS AS (n + 1) STORED REFERENCES parent',
		'child'
	],
	[
		'deferrable_key', '23505',
		'CREATE TABLE seats (id int PRIMARY KEY, n int)',
		'INSERT INTO seats VALUES (1, 1), (2, 1)',
		'ALTER TABLE seats ADD UNIQUE (n) DEFERRABLE', 'seats'
	]);
my $loose =
  q{CREATE COLLATION loose (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
  CREATE TABLE parent (a text COLLATE loose PRIMARY KEY);
  CREATE TABLE child (a text COLLATE "C" REFERENCES parent)};
my $has_icu =
  $source->query(q{SELECT count(*) > 0 FROM pg_collation WHERE collprovider = 'i'}) eq 't';
my $version = $cluster->pg_version->major;

push @cases,
  [
	'collations', '23503', $loose, '',
	q{INSERT INTO parent VALUES ('x'); INSERT INTO child VALUES ('X')}, 'parent'
  ]
  if $has_icu && $version < 18;
if ($version >= 18)
{
	my $temporal = <<'SQL';
CREATE TABLE parent (id int4range, at int4range, PRIMARY KEY (id, at WITHOUT OVERLAPS));
CREATE TABLE child (id int4range, at int4range, FOREIGN KEY (id, PERIOD at) REFERENCES parent);
INSERT INTO parent VALUES ('[1,2)', '[0,10)')
SQL
	my $rest = q{INSERT INTO parent VALUES ('[1,2)', '[10,20)');
	    INSERT INTO child VALUES ('[1,2)', '[5,15)')};

	push @cases, [ 'period_child', '23503', $temporal, $rest, '', 'child' ],
	  [ 'period_parent', '23503', $temporal, '', $rest, 'parent' ];
}
for my $case (@cases)
{
	my ($name, $sqlstate, @sql) = @$case;
	my $contents = "SELECT t::text FROM $name.$sql[-1] t";

	$job = compare_case($name, @sql);

	my $before = $target->query($contents);
	$source->fails("SELECT tandem.repair($job)", $sqlstate, qr/violate/, "$name: the repair fails");
	is(run_script($source, $target, $job)->{sqlstate}, $sqlstate, '... and so does its script');
	is($target->query($contents), $before, '... and the table is as it was');
}

compare_case(
	'sound',
	<<'SQL', <<'SQL', q{INSERT INTO seats VALUES (1, 2), (2, 1);
CREATE TABLE parent (a char(3), b bigint, PRIMARY KEY (a, b));
CREATE TABLE child (a varchar COLLATE "C", b int, FOREIGN KEY (a, b) REFERENCES parent MATCH FULL);
CREATE TABLE seats (id int PRIMARY KEY, n int UNIQUE DEFERRABLE)
SQL
INSERT INTO parent VALUES ('a', 1);
INSERT INTO child VALUES ('a ', 1), (NULL, NULL); INSERT INTO seats VALUES (1, 1), (2, 2)
SQL
	                    INSERT INTO parent VALUES ('a', 1)});
is(repair($source), '2|0|2', 'rows that keep their constraints are repaired');

# Sequences.
my $numbered = <<'SQL';
CREATE SEQUENCE down INCREMENT -1; CREATE SEQUENCE invoice; CREATE SEQUENCE of_domain;
CREATE DOMAIN number AS int DEFAULT nextval('of_domain');
CREATE TABLE t (id serial PRIMARY KEY, far bigint GENERATED ALWAYS AS IDENTITY,
  ahead serial, first serial,
  tenth int GENERATED BY DEFAULT AS IDENTITY (START 3 INCREMENT 10),
    low int GENERATED BY DEFAULT AS IDENTITY (MAXVALUE 500),
  d int DEFAULT nextval('down'), label text DEFAULT 'INV-' || nextval('invoice'), n number);
CREATE TABLE parted (id serial) PARTITION BY RANGE (id);
CREATE TABLE part (id int NOT NULL); ALTER TABLE parted ATTACH PARTITION part DEFAULT
SQL
my $rows = <<'SQL';
INSERT INTO t (far, first, tenth, low) OVERRIDING SYSTEM VALUE
  SELECT 1000000 * n, 1, 20 + n, 200 * n FROM generate_series(1, 3) n;
INSERT INTO parted SELECT FROM generate_series(1, 7)
SQL
my $next = 'INSERT INTO %1$s.t DEFAULT VALUES RETURNING *;
   INSERT INTO %1$s.parted DEFAULT VALUES RETURNING *';
my $past = "4|3000001|5001|2|33|401|-4|INV-4|4\n8";

compare_case('by_job', $numbered, $rows, q{SELECT setval('t_ahead_seq', 5000)});
repair($source);
is($target->query(sprintf $next, 'by_job'),
	$past, 'a repair moves sequences past its rows, by their steps, and never back');
compare_case('by_script', $numbered, $rows, q{SELECT setval('t_ahead_seq', 5000)});
is(run_script($source, $target)->{err}, '', 'a script runs');
is($target->query(sprintf $next, 'by_script'), $past, '... and moves them too');

$job = compare_case(
	'twice',
	'CREATE TABLE log (n int); INSERT INTO log VALUES (1)',
	'INSERT INTO log VALUES (1), (2)', '');
my $script = $source->query("SELECT tandem.repair_script($job)");
is($target->attempt($script)->{err}, '', 'a script inserts rows without a key');
is($target->attempt($script)->{sqlstate}, '55000', '... but not twice');

# The user's SQL runs under the target's own settings, and the user's casts have no say.
$target->query(q{ALTER DATABASE target SET TimeZone = 'Asia/Tokyo'});
compare_case('zoned', <<'SQL', <<'SQL', q{INSERT INTO log VALUES ('2001-01-01 00:00+00', 0.5)});
CREATE TABLE log (at timestamptz, x float8);
CREATE FUNCTION public.same_uuid(text) RETURNS uuid
  LANGUAGE sql AS 'SELECT ''00000000000000000000000000000000''::uuid';
CREATE CAST (text AS uuid) WITH FUNCTION public.same_uuid(text);
CREATE FUNCTION public.same_text(float8) RETURNS text LANGUAGE sql AS 'SELECT ''x''::text';
CREATE CAST (float8 AS text) WITH FUNCTION public.same_text(float8);
CREATE FUNCTION public.hour_of(timestamptz) RETURNS int
  LANGUAGE sql AS 'SELECT extract(hour FROM $1)';
CREATE FUNCTION public.is_morning(timestamptz) RETURNS bool LANGUAGE plpgsql
  AS 'BEGIN RETURN current_database() = ''source'' OR hour_of($1) = 9; END';
CREATE DOMAIN morning AS timestamptz CHECK (public.is_morning(VALUE));
CREATE TABLE days (id uuid PRIMARY KEY, at timestamptz CHECK (public.is_morning(at)), m morning)
SQL
SET search_path = zoned, public;
INSERT INTO log VALUES ('2001-01-01 00:00+00', 1.5);
INSERT INTO days VALUES (gen_random_uuid(), '2001-01-01 00:00+00', '2001-01-01 00:00+00')
SQL
is(repair($source), '2|1|0',
	'checks run in the target\'s time zone and search path, and casts hide nothing');
same_data($source, $target, schema => 'zoned', rows_only => 1);

done_testing();

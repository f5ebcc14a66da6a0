# Test a stream of some tables only, whose source renames tables out of that selection and into it.
# A table that leaves has its copy stay on the target, until another one needs the name.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs          qw(new_target);
use TandemTest::SchemaChanges qw(wait_for_target);
use TandemTest::Streams       qw(new_host);

my $cluster = new_cluster('main', wal_level => 'logical');

# Each case has a schema with a table t.  The stream selects that schema, but not "away".
my %CASES = (
	swapped => [ <<'SQL' ],
CREATE TABLE away.new (LIKE t INCLUDING ALL);
ALTER TABLE away.new ADD w int DEFAULT 3, ALTER v TYPE bigint;
INSERT INTO away.new TABLE t;
BEGIN;
ALTER TABLE t RENAME TO old_swapped;
ALTER TABLE old_swapped SET SCHEMA away;
ALTER TABLE away.new SET SCHEMA swapped;
ALTER TABLE new RENAME TO t;
COMMIT;
UPDATE away.old_swapped SET v = 0;
SQL
	succeeded => [
		'CREATE TABLE next (id int PRIMARY KEY, w text); INSERT INTO next VALUES (7)',
		'ALTER TABLE t RENAME TO old_succeeded; ALTER TABLE old_succeeded SET SCHEMA away',
		'ALTER TABLE next RENAME TO t'
	],
	returned => [
		'ALTER TABLE t SET SCHEMA away',
		'ALTER TABLE away.t RENAME v TO w; CREATE INDEX ON away.t (w)',
		'ALTER TABLE away.t SET SCHEMA returned'
	]);

sub describe_table
{
	my ($database, $table) = @_;

	return $database->query(<<"SQL");
SELECT attname, atttypid::regtype FROM pg_attribute
  WHERE attrelid = '$table'::regclass AND attnum > 0 ORDER BY attnum;
SELECT indexdef FROM pg_indexes WHERE schemaname || '.' || tablename = '$table' ORDER BY 1;
SELECT * FROM $table ORDER BY id;
SQL
}

for my $mode (qw(live backlog))
{
	my @names = sort keys %CASES;
	my $source = new_host($cluster, $mode, join '', 'CREATE SCHEMA away;', map { <<"SQL" } @names);
CREATE SCHEMA $_;
CREATE TABLE $_.t (id int CONSTRAINT ${_}_key PRIMARY KEY, v int);
INSERT INTO $_.t VALUES (1, 1), (2, 2);
SQL
	my $target = new_target($source, $cluster, "${mode}_target");
	my $tables = literal('{' . join(',', map { "$_.*" } @names) . '}');

	$source->query(qq{SELECT tandem.create_stream('s', tables => $tables)});
	$source->query(qq{SELECT tandem.add_destination('s', '${mode}_target')});
	$source->query(q{SELECT tandem.pause_stream('s')}) if $mode eq 'backlog';
	for my $step (0 .. 2)
	{
		$source->query("SET search_path = $_; $CASES{$_}[$step]")
		  for grep { defined $CASES{$_}[$step] } @names;
		is_deeply([ wait_for_target($source, $target) ], [], "step $step is followed")
		  if $mode eq 'live';
	}
	$source->query("INSERT INTO $_.t VALUES (9)") for @names;
	$source->query(q{SELECT tandem.resume_stream('s')}) if $mode eq 'backlog';
	is_deeply([ wait_for_target($source, $target) ], [], "$mode: the destination catches up");

	is(describe_table($target, "$_.t"), describe_table($source, "$_.t"), "$mode: $_") for @names;
	is( $target->query(
			q{SELECT count(*) FROM pg_tables WHERE schemaname = 'tandem_dropped'}),
		$mode eq 'live' ? 3 : 2,
		"$mode: the copies that had to make way are kept");

	$source->query('ALTER TABLE returned.t RENAME TO u; ALTER TABLE returned.u SET SCHEMA away');
	like(
		$source->attempt(q{SELECT tandem.catch_up('s')})->{err},
		qr/WARNING: .*table returned\.t has left stream "s".*now away\.u,/s,
		"$mode: catch_up warns of a table that has left");
	$source->query(q{SELECT tandem.alter_stream('s', add_tables => '{away.u}')});
	is_deeply([ wait_for_target($source, $target) ], [], '... which can be added again');
	is(describe_table($target, 'away.u'), describe_table($source, 'away.u'), '... as it is now');
	$source->query(q{SELECT tandem.drop_stream('s')});
}

done_testing();

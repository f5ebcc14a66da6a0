# Test that each usual kind of drift in an application's schema is found, and that a repair removes
# it, as does the script of a dry run.  A line of data/app_drift.tsv has the statements that cause
# the drift, the kind of difference, and a part of the object's name.

use strict;
use warnings;

use PostgreSQL::Test::Utils qw(slurp_file);
use Test::More;

use TandemTest;
use TandemTest::Definitions qw(schema_rows no_difference repair_schema run_script);
use TandemTest::Jobs        qw(new_target);

my $cluster = new_cluster('main', autovacuum => 'off');
my $host = new_database($cluster, 'postgres');

$host->query(<<'SQL');
CREATE EXTENSION pg_tandem;
CREATE ROLE app_owner; CREATE ROLE app_user; CREATE ROLE app_reader;
SQL

my $source = new_target($host, $cluster, 'source')->run_files('t/schema/data/app.sql');
my $target = new_target($host, $cluster, 'target');
my $from = q{source => 'source'};
my $dump = TandemTest::SameData::definitions($source);

# Makes the target a clone of the source again.
sub reset_target
{
	return $host->query(
		'DROP DATABASE target WITH (FORCE); CREATE DATABASE target TEMPLATE source');
}

# Returns how the target's dump differs from the source's, which is made only once.
sub faults
{
	return join '',
	  TandemTest::SameData::compare_lines('definitions', $dump,
		TandemTest::SameData::definitions($target));
}

# A table or a column that was dropped comes back empty, and a repair of the rows fills it.
sub restore_rows
{
	return $host->query(
			"SELECT tandem.compare('target', '{accounts, feature_flags}', $from, rechecks => 0);"
		  . 'SELECT tandem.repair(max(job_id)) FROM tandem.jobs');
}

reset_target();
no_difference($host, $target, 'a clone has no difference', $from);
is(repair_schema($host, $target, $from, 'drop_extra => true'), '', '... and needs no repair');

# A repair that works leaves the target fit for the next line.  Rows that one has lost stay lost,
# so those are checked at the end.
my @drifts = map { [ split /\t/ ] } split /\n/, slurp_file('t/schema/data/app_drift.tsv');
for my $drift (@drifts)
{
	my ($sql, $kind, $name) = @$drift;

	for my $dry_run (qw(false true))
	{
		$target->query($sql);
		like(schema_rows($host, $target, $from), qr/^$kind .*\Q$name\E/m, "$kind: $sql")
		  if $dry_run eq 'false';

		my $script =
		  repair_schema($host, $target, $from, 'drop_extra => true', "dry_run => $dry_run");

		run_script($target, $script) if $dry_run eq 'true';
		restore_rows() if $sql =~ /DROP (?:TABLE|COLUMN)/;
		same_data($source, $target, name => '... the sequence is moved') if $kind eq 'behind';
		is(faults(), '', $dry_run eq 'true' ? '... and so does its script' : '... a repair ends it')
		  or reset_target();
	}
}
no_difference($host, $target, 'no difference is left', $from);
same_data($source, $target, definitions => 1);

# All at once, but for those that undo one another's objects.
$target->query($_->[0]) for grep { $_->[0] !~ /ALTER TABLE feature_flags|DISABLE TRIG/ } @drifts;
repair_schema($host, $target, $from, 'drop_extra => true');
restore_rows();
same_data($source, $target, definitions => 1, name => 'one repair ends all the drifts together');

done_testing();

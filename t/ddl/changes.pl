# Test that a plain destination follows each kind of schema change, both as it happens and after a
# pause.  In a backlog, the older changes of rows have to be translated to the newest shape.
#
# The cases are in t/ddl/data/changes.sql.  All run side by side, each in a schema of its own.

use strict;
use warnings;

use List::Util              qw(max);
use PostgreSQL::Test::Utils qw(slurp_file);
use Test::More;

use TandemTest;
use TandemTest::Jobs          qw(new_target last_job);
use TandemTest::SchemaChanges qw(wait_for_target unfollowed is_followed);
use TandemTest::Streams       qw(new_host);

# Returns a case as { name, methods, what, steps }.  The first step comes before the stream.
sub parse_case
{
	my ($text) = @_;
	my %case;

	@case{qw(name methods what sql)} = $text =~ /\A(\w+) \(([\w ]+)\): (.*?)\n(.*)/s
	  or BAIL_OUT("a case has no heading: $text");
	$case{steps} = [ split /^-- then\n/m, $case{sql} ];
	$case{steps}[0] = <<"SQL" . $case{steps}[0];
CREATE SCHEMA $case{name};
CREATE TABLE t (id int PRIMARY KEY, a int, b int);
INSERT INTO t SELECT n, 10 * n, 100 * n FROM generate_series(1, 5) n;
SQL
	return \%case;
}

my (undef, @texts) = split /^-- case /m, slurp_file('t/ddl/data/changes.sql');
my @CASES = map { parse_case($_) } @texts;
my $LAST_STEP = max map { $#{ $_->{steps} } } @CASES;
my $cluster = new_cluster('main', wal_level => 'logical');

# Runs one step of all cases.  The lines that start with "target:" are run there, and first.
sub run_step
{
	my ($source, $target, $step) = @_;
	my ($on_source, $on_target) = ('', '');

	for my $case (grep { defined $_->{steps}[$step] } @CASES)
	{
		my $sql = $case->{steps}[$step];

		$on_target .= "SET search_path = $case->{name}; $_\n" for $sql =~ /^-- target: (.*)/mg;
		$on_source .= "SET search_path = $case->{name};\n$sql";
	}
	$target->query($on_target) if $on_target;
	return $source->query($on_source);
}

sub test_cases
{
	my ($host, $source, $target, $mode) = @_;

	$host->query(q{SELECT tandem.pause_stream('s')}) if $mode eq 'backlog';
	for my $step (1 .. $LAST_STEP)
	{
		run_step($source, $target, $step);
		is_followed($host, $source, $target, "live: step $step of all cases") if $mode eq 'live';
	}
	$host->query(q{SELECT tandem.resume_stream('s')}) if $mode eq 'backlog';

	my @faults = unfollowed($host, $source, $target);
	my @resynced =
	  split /\n/,
	  $host->query(q{SELECT object FROM tandem.schema_changes WHERE method = 'resync'});

	is(join("\n", @faults), '', "$mode: rows and definitions are the source's");
	for my $case (@CASES)
	{
		my $is_cheap = $case->{methods} eq 'cheap' || $case->{methods} eq "cheap if $mode";

		is(join("\n", grep { /\b$case->{name}\./ } @faults, $is_cheap ? @resynced : ()),
			'', "$mode: $case->{what}" . ($is_cheap ? ', without a resync' : ''));
	}
	return;
}

# The worker keeps 4 MB of changes, so each half of the transaction is more than that.  The table
# has no key, so that a change which is applied twice would show.
sub test_large_transaction
{
	my ($host, $source, $target, $mode, $split) = @_;
	my $rows = q{SELECT n, repeat('x', 5000) FROM generate_series(1, 1000) n};
	my $job = last_job($host);

	$host->query(
		"SELECT tandem.set_batching('s', max_bytes => '1 MB', split_transactions => $split)");
	$host->query(q{SELECT tandem.pause_stream('s')}) if $mode eq 'backlog';
	$source->query(<<"SQL");
BEGIN;
INSERT INTO big (id, body) $rows;
ALTER TABLE big ADD split_$split int DEFAULT 7;
ALTER TABLE big RENAME body TO text;
INSERT INTO big (id, text) $rows;
UPDATE big SET split_$split = 8, text = '' WHERE id = 1;
COMMIT;
ALTER TABLE big RENAME text TO body
SQL
	$host->query(q{SELECT tandem.resume_stream('s')}) if $mode eq 'backlog';
	is_followed($host, $source, $target,
		"$mode: DDL in the middle of a large transaction, with split_transactions => $split");
	is(last_job($host), $job, '... needs no resync');
	$source->query('TRUNCATE big');
	return wait_for_target($host, $target);
}

for my $mode (qw(live backlog))
{
	my $host = new_host($cluster, "host_$mode");
	my $source =
	  new_target($host, $cluster, "source_$mode", 'CREATE TABLE big (id int, body text)');
	my $target = new_target($host, $cluster, $mode);

	run_step($source, $target, 0);
	$host->query(
		"SELECT tandem.create_stream('s', source => 'source_$mode', full_identity => true);
		 SELECT tandem.add_destination('s', '$mode')"
	);
	test_large_transaction($host, $source, $target, $mode, $_) for qw(false true);
	$host->query(q{SELECT tandem.set_batching('s', split_transactions => false)});
	test_cases($host, $source, $target, $mode);
	is($host->query('SELECT count(*) FROM tandem.exceptions'), 0, "$mode: no row has been blamed");
	$host->query(q{SELECT tandem.drop_stream('s')});
}

done_testing();

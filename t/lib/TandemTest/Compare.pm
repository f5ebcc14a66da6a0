# Helpers for the tests of compare and repair.

package TandemTest::Compare;

use strict;
use warnings;

use Carp     qw(croak);
use Exporter qw(import);

use TandemTest::Jobs qw(new_target last_job);
use TandemTest::Psql qw(literal);

our @EXPORT_OK = qw(new_targets compare_call verdict repair run_script digest_of table_counts);

# Makes a target for each digest, and names it after that: "c" has the extension, and "sql" does
# not.
sub new_targets
{
	my ($host, $cluster, $sql) = @_;

	return (new_target($host, $cluster, 'c', "CREATE EXTENSION pg_tandem; $sql"),
		new_target($host, $cluster, 'sql', $sql));
}

# Returns the text of a call of tandem.compare(), with no delay before rechecks unless one is
# given.
sub compare_call
{
	my ($target, @arguments) = @_;

	push @arguments, q{recheck_delay => '0'} if !grep { /^recheck_delay/ } @arguments;
	return
	  'tandem.compare('
	  . join(', ', literal(ref $target ? $target->name : $target), @arguments) . ')';
}

# Runs a compare, and returns its result as equal|missing|extra|changed|unsettled.
sub verdict
{
	my ($host, @call) = @_;

	return $host->query(
		'SELECT equal, missing, extra, changed, unsettled FROM ' . compare_call(@call));
}

# Repairs the differences of a compare job, by default the last job.  Returns
# inserted|deleted|updated, which corresponds to the order of verdict().
sub repair
{
	my ($host, $job) = @_;

	return $host->query(
		'SELECT inserted, deleted, updated FROM tandem.repair(' . ($job // last_job($host)) . ')');
}

# Runs the repair script of a compare job, by default the last job, with psql.  Returns what
# attempt() does.
sub run_script
{
	my ($host, $target, $job) = @_;

	return $target->attempt(
		$host->query('SELECT tandem.repair_script(' . ($job // last_job($host)) . ')'));
}

# Returns the name of the digest that the last job used.
sub digest_of
{
	my ($host) = @_;

	return $host->query(
		q{SELECT options ->> 'digest' FROM tandem.job ORDER BY job_id DESC LIMIT 1});
}

# Returns { table_name => 'state|missing|extra|changed' } for the last job.
sub table_counts
{
	my ($host) = @_;
	my $rows =
	  $host->query('SELECT table_name, state, missing, extra, changed FROM tandem.job_tables'
		  . ' WHERE job_id = (SELECT max(job_id) FROM tandem.jobs)');

	croak 'the last job has no tables' if $rows eq '';
	return { map { split /[|]/, $_, 2 } split /\n/, $rows };
}

1;

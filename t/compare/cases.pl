# Test compare and repair on the drift scripts of t/cases.  Each script must give the counts on
# its first line, with both the C digest and the SQL digest, and must then be repaired.

use strict;
use warnings;

use PostgreSQL::Test::Utils qw(slurp_file);
use TandemTest;
use TandemTest::Compare qw(verdict repair run_script digest_of);
use TandemTest::Jobs    qw(last_job);
use Test::More;

my @cases = case_names('drift');
my %expected = map {
	$_ => join '|',
	  slurp_file("t/cases/$_.drift.sql") =~ /\A.*missing=(\d+) extra=(\d+) changed=(\d+)/
} @cases;
my @totals = (0, 0, 0);

for my $counts (values %expected)
{
	$totals[$_] += (split /[|]/, $counts)[$_] for 0 .. 2;
}

my $cluster = new_cluster('main');
new_database($cluster, 'cases')->load_cases(@cases);

my $source = new_database($cluster, 'source', 'TEMPLATE cases');
$source->query('CREATE EXTENSION pg_tandem');

sub new_clone
{
	my ($name, $digest) = @_;
	my $target = new_database($cluster, $name, 'TEMPLATE cases');

	$target->query('CREATE EXTENSION pg_tandem') if $digest eq 'c';
	$source->add_node($name => $target);
	return $target;
}

sub drift
{
	my ($target, @names) = @_;

	return $target->query(join "\n", map { "\\include t/cases/$_.drift.sql" } @names);
}

# { schema => 'missing|extra|changed' } of the last job, by an aggregate over a view.
sub by_schema
{
	my ($host, $counts, $view) = @_;
	my $job = last_job($host);

	return {
		map { split /[|]/, $_, 2 } split /\n/,
		$host->query(
			"SELECT (parse_ident(table_name))[1], $counts FROM tandem.$view
			   WHERE job_id = $job GROUP BY 1"
		)
	};
}

my $sums = 'sum(missing), sum(extra), sum(changed)';
my $kinds = join ', ', map { "count(*) FILTER (WHERE kind = '$_')" } qw(missing extra changed);

for my $digest (qw(c sql))
{
	for my $way (qw(repair script))
	{
		my $target = new_clone("${digest}_$way", $digest);

		is(verdict($source, $target), 't|0|0|0|0', "$digest: a clone is equal") if $way eq 'repair';
		drift($target, @cases);
		is( verdict($source, $target, $way eq 'script' ? 'rechecks => 0' : ()),
			join('|', 'f', @totals, 0),
			"$digest: the totals");
		is(digest_of($source), $digest, '... by that digest');
		is_deeply(by_schema($source, $sums, 'job_tables'),
			\%expected, '... the counts of each case');
		is_deeply(by_schema($source, $kinds, 'differences'), \%expected, '... and its differences');

		if ($way eq 'repair')
		{
			is(repair($source), join('|', @totals), 'the repair changes as many rows');
		}
		else
		{
			is(run_script($source, $target)->{err}, '', 'psql runs the script');
		}
		same_data($source, $target, rows_only => 1);
	}
}

# A role that may not set session_replication_role is subject to foreign keys, triggers and rules.
my $target = new_clone('ordinary', 'sql');
my @plain = grep { $_ ne 'triggers_and_rules' } @cases;

drift($target, @cases);
$source->query('CREATE ROLE writer LOGIN BYPASSRLS IN ROLE pg_read_all_data, pg_write_all_data');
$source->add_node(as_writer => $target->with(user => 'writer'));
verdict($source, 'as_writer', q{exclude => '{triggers_and_rules.*}'});
is_deeply(
	by_schema($source, $sums, 'job_tables'),
	{ %expected{@plain} },
	'an ordinary role finds the same');

my $job = last_job($source);
my $script = $source->query("SELECT tandem.repair_script($job)");
unlike($script, qr/set_config\('session_replication_role'/, 'its script sets no replica role');
is($target->with(user => 'writer')->attempt($script =~ s/COMMIT;\z/ROLLBACK;/r)->{err},
	'', '... and runs');
repair($source, $job);
is_deeply([ grep { !/^triggers_and_rules\./ } differences($source, $target, rows_only => 1) ],
	[], 'its repair makes them equal');

verdict($source, 'as_writer', q{tables => '{triggers_and_rules.sealed}'});
my $result = $source->attempt('SELECT tandem.repair(' . last_job($source) . ')');
like(
	$result->{err},
	qr/WARNING.*trigger sealed .* fires for repaired rows.*must not fire/s,
	'it warns of a trigger that it cannot avoid');

done_testing();

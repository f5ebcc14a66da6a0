# Test jobs over many tables.  Patterns must find each table, and the cost of reading the job's
# views must be proportional to the number of tables.

use strict;
use warnings;

use TandemTest;
use TandemTest::Jobs qw(new_target copy_to);
use Test::More;

my $TABLES = 240;

my $cluster = new_cluster('main', autovacuum => 'off');
my $source = new_database($cluster, 'source');
my $target;

# Two schemas have the same names.
my @names = map { ("public.t$_", "other.t$_") } 1 .. $TABLES / 2;

$source->query(
	'CREATE EXTENSION pg_tandem; CREATE SCHEMA other;' . join '',
	map { "CREATE TABLE $_ AS SELECT 1 AS n;" } @names);
$target = new_target($source, $cluster, 'target');

sub selected
{
	my (@patterns) = @_;

	return $source->query(
		"SELECT string_agg(table_name, ' ' ORDER BY table_name)
		   FROM tandem.plan('{@{[ join ',', @patterns ]}}')"
	);
}

is(selected('t1'), 'public.t1', 'a bare name finds the table in the search path');
is(selected('other.t1'), 'other.t1', 'a qualified name finds its own');
is(selected('*.t12'), 'other.t12 public.t12', 'a plain name is found in every schema');
is(selected(reverse @names), join(' ', sort @names), 'every table can be named');

# The statistics know only of a small job.
copy_to($source, $target, q{'{t1}'});
$source->query('VACUUM ANALYZE tandem.job, tandem.job_table, tandem.job_task');
copy_to($source, $target, q{if_exists => 'truncate'}, 'workers => 2');
same_data($source, $target, rows_only => 1);

my $job = $source->query('SELECT max(job_id) FROM tandem.jobs');

for my $view (qw(job_tasks job_tables))
{
	my $plan = $source->query(
		"EXPLAIN (ANALYZE, BUFFERS, TIMING off) SELECT * FROM tandem.$view WHERE job_id = $job");
	my ($pages) = $plan =~ /Buffers: shared hit=(\d+)/;

	ok($pages && $pages < 10 * $TABLES, "view $view reads a few pages for each table")
	  or diag $plan;
}

done_testing();

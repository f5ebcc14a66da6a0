# Test that a job runs with however many background worker slots are free.

use strict;
use warnings;

use TandemTest;
use TandemTest::Jobs
  qw(new_target copy_to start_copy last_job messages_of block_inserts
  wait_until_blocked unblock wait_for_no_processes);
use Test::More;

# Without logical replication's launcher, all the slots are ours.
my $cluster = new_cluster('main', max_worker_processes => 3, max_logical_replication_workers => 0);
my $source = new_database($cluster, 'source');

$source->query(<<'SQL');
CREATE EXTENSION pg_tandem;
SELECT
  format('CREATE TABLE t%s (id int PRIMARY KEY); INSERT INTO t%1$s SELECT generate_series(1, 2000)',
  n)
  FROM generate_series(1, 8) n
\gexec
SQL

sub highest_worker
{
	return $source->query(
		'SELECT max(worker) FROM tandem.job_tasks WHERE job_id = ' . last_job($source));
}

my $target = new_target($source, $cluster, 'single');
$source->query(q{SET tandem.workers = 1; SELECT tandem.copy('single')});
is(highest_worker(), 1, 'tandem.workers is the default');

$target = new_target($source, $cluster, 'fewer');
like(
	copy_to($source, $target, 'workers => 8'),
	qr/NOTICE: .*using 2 of \d workers.*max_worker_processes/s,
	'fewer slots are a notice');
cmp_ok(highest_worker(), '<=', 2, '... and fewer workers');
same_data($source, $target, definitions => 1);

# This job takes two of the three slots.
my $held = new_target($source, $cluster, 'held', 'CREATE TABLE t1 (id int)');
my $blocker = block_inserts($held, 't1', 'true');
start_copy($source, $held, q{'{t1}', workers => 1});
wait_until_blocked($held);

$target = new_target($source, $cluster, 'alone');
like(
	copy_to($source, $target),
	qr/NOTICE: .*the coordinator works alone/,
	'no spare slot is a notice');
is(highest_worker(), 0, '... and the coordinator does every task');
same_data($source, $target, definitions => 1);

my $last = new_target($source, $cluster, 'last', 'CREATE TABLE t1 (id int)');
my $last_blocker = block_inserts($last, 't1', 'true');
my $job = start_copy($source, $last, q{'{t1}'});
wait_until_blocked($last);
new_target($source, $cluster, 'none');
$source->fails(
	q{SELECT tandem.copy('none')},
	'53400',
	qr/All 3 .* slots.*max_worker_processes/s,
	'no slot at all is an error');
my $ddl = $source->background('TRUNCATE t1');
ok(wait_until('a warning', sub { messages_of($source, $job) =~ /^warning\|the job holds up/m }),
	'a coordinator that works alone says whom it holds up');
is($source->query("SELECT state FROM tandem.cancel($job)"), 'cancelled',
	'... and can be cancelled');

unblock($_) for $blocker, $last_blocker;
$ddl->finish;
ok(wait_for_no_processes($source), 'every slot comes free again');

done_testing();

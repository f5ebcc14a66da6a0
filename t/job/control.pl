# Test the views and functions that watch a job, wait for it, cancel it, resume it and purge it.

use strict;
use warnings;

use TandemTest;
use TandemTest::Jobs
  qw(new_target start_copy last_job job_state block_inserts wait_until_blocked
  unblock wait_for_no_processes);
use Test::More;

my $cluster = new_cluster('main');
my $source = new_database($cluster, 'source');
my $items = 'CREATE TABLE items (id int, note text);';

$source->query(<<"SQL");
CREATE EXTENSION pg_tandem;
$items
INSERT INTO items SELECT n, md5(n::text) FROM generate_series(1, 1000) n;
CREATE TABLE others AS SELECT n FROM generate_series(1, 500) n;
SQL

my $listener = $source->session;
$listener->query('LISTEN tandem');

my $target = new_target($source, $cluster, 'target', $items);
my $blocker = block_inserts($target, 'items', 'NEW.id = 500');
my $job = start_copy($source, $target);
wait_until_blocked($target);
$source->wait_for(q{SELECT rows FROM tandem.job_tables WHERE table_name = 'public.others'}, 500);

is( $source->query(
		<<'SQL'), 'copy|local|target|running|t|t|t|t|t', 'jobs shows a running job\'s progress');
SELECT kind, source, target, state, percent > 0 AND percent < 100,
  rows >= 500, bytes_per_second > 0, eta > '0',
       finished_at IS NULL FROM tandem.jobs
SQL
is($source->query(q{SELECT state FROM tandem.job_tables WHERE table_name = 'public.items'}),
	'running', '... and job_tables');
is( $source->query(
		q{SELECT worker > 0, bucket > 0 FROM tandem.job_tasks
		    WHERE state = 'running' AND table_name = 'public.items'}
	),
	't|t',
	'... and job_tasks');

is($source->query("SELECT state FROM tandem.wait($job, '50 ms')"),
	'running', 'wait returns at its timeout');
$source->fails("SELECT tandem.wait($job, '-1 s')",
	'22023', qr/"timeout"/, '... which is not negative');

my $waiter = $source->background("SELECT tandem.wait($job)");
ok($waiter->wait_for_message(qr/NOTICE: .*job $job: [\d.]+% done .* rows, .*\/s, .* to go/),
	'wait prints the progress');
is($waiter->signal('INT')->finish->{sqlstate}, '57014', 'wait can be interrupted');
is(job_state($source, $job), 'running', '... and the job goes on');

$source->fails(
	q{SELECT tandem.drop_node('target')},
	'55006',
	qr/in use by job $job/,
	'a node in use cannot be dropped');
$source->fails(
	"SELECT tandem.resume($job)",
	'55000',
	qr/It is running/,
	'a running job cannot be resumed');
is($source->query(q{SELECT tandem.purge('0')}), 0, '... or purged');

is($source->query("BEGIN; SELECT state FROM tandem.cancel($job); ROLLBACK"),
	'cancelled', 'cancel stops the job');
is(job_state($source, $job), 'cancelled', '... whatever becomes of the caller\'s transaction');
ok(wait_for_no_processes($source), '... and its processes');
is($target->query('SELECT count(*) FROM items'), 0, '... and the unfinished task leaves no rows');
like(
	$source->attempt("SELECT tandem.cancel($job)")->{err},
	qr/NOTICE: .*not running/,
	'cancelling again is harmless');

is($source->query("SELECT state FROM tandem.resume($job, wait => false)"),
	'running', 'resume goes on with the job');
wait_until_blocked($target);
unblock($blocker);
is( $source->query(
		"SELECT state, percent, rows, eta, error, finished_at > started_at FROM tandem.wait($job)"),
	'done|100.0|1500|||t',
	'wait returns the finished job');
same_data($source, $target);
is( $source->query('SELECT table_name, state, rows, bytes > 0 FROM tandem.job_tables ORDER BY 1'),
	"public.items|done|1000|t\npublic.others|done|500|t",
	'each table is counted once');
is($source->query('SELECT DISTINCT state, finished_at >= started_at FROM tandem.job_tasks'),
	'done|t', 'every task is done');
$source->fails("SELECT tandem.resume($job)",
	'55000', qr/It is done/, 'a finished job cannot be resumed');

is_deeply(
	[
		$listener->query('SELECT') =~
		  /notification "tandem" with payload ".*"state": "(\w+)", "job_id": $job\b/g
	],
	[qw(cancelled done)],
	'each end is announced');
$listener->finish;

my $strict = new_target($source, $cluster, 'strict',
	'CREATE TABLE items (id int CONSTRAINT small CHECK (id < 900), note text)');
$source->fails(
	q{BEGIN; SELECT tandem.copy('strict')},
	'23514',
	qr/job \d+ failed: table public\.items: node "strict": .*"small".*tandem\.resume/s,
	'a failure reaches the caller');
$job = last_job($source);
is($source->query("SELECT state, error ~ 'small' FROM tandem.jobs WHERE job_id = $job"),
	'failed|t', '... and its record outlives that');
is( $source->query(
		"SELECT table_name FROM tandem.job_tables
		   WHERE job_id = $job AND state = 'failed' AND error ~ 'small'"
	),
	'public.items',
	'... with the table');
cmp_ok($source->query("SELECT percent FROM tandem.jobs WHERE job_id = $job"),
	'<', 80, '... whose work does not count as done');
$source->fails("SELECT tandem.wait($job)", '23514', qr/"small"/, 'wait raises it again');
$strict->query('ALTER TABLE items DROP CONSTRAINT small');
is($source->query("SELECT state, error FROM tandem.resume($job)"),
	'done|', 'a failed job can be resumed');
same_data($source, $strict);

my $kept = new_target($source, $cluster, 'kept');
is($source->query(<<'SQL'), "done\n3", 'later statements of the transaction see a job');
BEGIN;
SELECT state FROM tandem.copy('kept');
SELECT count(*) FROM tandem.jobs WHERE state = 'done';
ROLLBACK
SQL
same_data($source, $kept, name => 'ROLLBACK does not undo it');

new_target($source, $cluster, 'isolated');
is( $source->query(
		q{BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;
		  SELECT state, rows FROM tandem.copy('isolated')}
	),
	'done|1500',
	'a caller with an older snapshot gets the result');

is($source->query('SELECT tandem.purge()'), 0, 'purge keeps recent jobs');
is($source->query(q{SELECT tandem.purge('0')}), 4, '... and forgets older ones');
is($source->query("SELECT count(*) FROM tandem.$_"), 0, "... in $_")
  for qw(jobs job_tables job_tasks job_messages);
is($source->query('SELECT count(DISTINCT table_name) FROM tandem.durations'),
	2, '... but keeps the durations');
is( $source->query(
		q{SELECT tandem.drop_node('target');
		  SELECT count(*) FROM tandem.nodes WHERE name = 'target'}
	),
	"\n0",
	'a node that is not in use can be dropped');

done_testing();

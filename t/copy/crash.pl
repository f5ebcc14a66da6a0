# Test a parallel copy whose processes are killed, or whose target runs out of disk space.  Each
# row must still arrive once.  The table has no key, so nothing else would reject a duplicate.

use strict;
use warnings;

use IPC::Run;
use TandemTest;
use TandemTest::Jobs
  qw(new_target start_copy last_job block_inserts wait_until_blocked unblock wait_for_no_processes);
use Test::More;

my $home = new_cluster('home', restart_after_crash => 'on');
my $away = new_cluster('away', restart_after_crash => 'on');
my $source = new_database($home, 'source');
my $items = 'CREATE TABLE items (id int, note text)';

# With one row on each page the table has 26 MB, but little to send.  Every row has a duplicate.
$source->query(<<"SQL");
CREATE EXTENSION pg_tandem;
$items WITH (fillfactor = 10, autovacuum_enabled = off);
INSERT INTO items SELECT n / 2, repeat('x', 500) FROM generate_series(0, 3299) n;
SQL

# Returns a target, its blocker, a job that has loaded all segments but the last, and the pid of
# the backend that is writing that one.
sub blocked_job
{
	my ($name) = @_;
	my $target = new_target($source, $away, $name, $items);
	my $blocker = block_inserts($target, 'items', 'NEW.id = 1649');

	$source->query('DELETE FROM tandem.durations');

	my $job = start_copy($source, $target, 'workers => 3');
	my $writer = wait_until_blocked($target);

	$source->wait_for(<<"SQL");
SELECT count(*) > 1 AND count(*) FILTER (WHERE state <> 'done') = 1
  FROM tandem.job_tasks WHERE job_id = $job AND phase = 'rows'
SQL
	return ($target, $blocker, $job, $writer);
}

sub ends_in_sync
{
	my ($target, $call, $name) = @_;

	local $Test::Builder::Level = $Test::Builder::Level + 1;
	is($source->query("SELECT state, rows FROM tandem.$call"), 'done|3300', $name);
	same_data($source, $target, name => '... and each row is there once');
	return;
}

my %pid_of = (
	worker =>
	  q{SELECT pid FROM pg_stat_activity
	      WHERE backend_type = 'pg_tandem worker' AND state = 'active' AND query ~ '^rows'},
	coordinator => q{SELECT pid FROM pg_stat_activity WHERE backend_type = 'pg_tandem coordinator'}
);

my ($target, $blocker, $job, $writer) = blocked_job('terminated');
$source->wait_for("SELECT count(*) FROM ($pid_of{worker}) w", 1);
kill 'TERM', $source->query($pid_of{worker});
wait_until_blocked($target, $writer);
unblock($blocker);
ends_in_sync($target, "wait($job)", 'after SIGTERM to a worker, only its segment is repeated');

# SIGKILL makes the server restart all its processes.
for my $case ([ coordinator => 'TERM' ], [ coordinator => 'KILL' ], [ worker => 'KILL' ])
{
	my ($process, $signal) = @$case;

	($target, $blocker, $job) = blocked_job(lc "${process}_$signal");
	$source->wait_for("SELECT count(*) FROM ($pid_of{$process}) p", 1);
	kill $signal, $source->query($pid_of{$process});
	$source->wait_for("SELECT state FROM tandem.jobs WHERE job_id = $job", 'interrupted');
	ok(wait_for_no_processes($source, $target),
		"SIG$signal to a $process interrupts the job, and leaves no session");
	unblock($blocker);
	ends_in_sync($target, "resume($job)", '... and it resumes');
}

($target, $blocker, $job, $writer) = blocked_job('writer_kill');
kill 'KILL', $writer;
ends_in_sync($target, "wait($job)", 'a job outlives SIGKILL to its backend on the target');
unblock($blocker);

# A limit on the size of files is a full disk to the table, and lets the WAL's segments of 16 MB be.
SKIP:
{
	skip 'prlimit is not installed', 4 if !grep { -x "$_/prlimit" } split /:/, $ENV{PATH};

	$target = new_target($source, $away, 'no_room');

	my ($postmaster) = $target->query(q{SELECT pg_read_file('postmaster.pid')}) =~ /(\d+)/;
	my $limit_files = sub {
		IPC::Run::run([ 'prlimit', "--pid=$postmaster", "--fsize=$_[0]:" ])
		  or BAIL_OUT('prlimit failed');
	};

	$source->query('DELETE FROM tandem.durations');
	$limit_files->(20 * 1024 * 1024 + 1000);
	like(
		$source->attempt(q{SELECT tandem.copy('no_room', workers => 1)})->{err},
		qr/ERROR: .*table public\.items: node "no_room": could not extend file/,
		'a write that the target\'s disk refuses fails the job, by name');
	$job = last_job($source);
	is( $target->query('SELECT count(*) FROM items'),
		$source->query(
			"SELECT sum(rows) FROM tandem.job_tasks WHERE job_id = $job AND state = 'done'"),
		'... and only whole segments have arrived');
	$limit_files->('unlimited');
	ends_in_sync($target, "resume($job)", 'with room again, it resumes');
}

done_testing();

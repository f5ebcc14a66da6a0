# Test that a compare that is interrupted in any phase never reports equality, and that it gives
# the right counts when it is resumed.

use strict;
use warnings;

use TandemTest;
use TandemTest::Compare qw(compare_call);
use TandemTest::Jobs    qw(new_target wait_for_no_processes);
use TandemTest::Streams qw(new_host);
use Test::More;

my $tables = <<'SQL';
CREATE TABLE same (id int PRIMARY KEY);
CREATE TABLE keyed (id int PRIMARY KEY, note text);
CREATE TABLE keyless (id int);
INSERT INTO same SELECT generate_series(1, 50);
INSERT INTO keyed SELECT id, 'note' FROM same;
INSERT INTO keyless TABLE same;
SQL
my $cluster = new_cluster('main');
my $source = new_host($cluster, 'source', $tables);
my $target = new_target($source, $cluster, 'target', $tables);

$target->query(
	q{UPDATE keyed SET note = 'wrong' WHERE id = 1;
	  DELETE FROM keyed WHERE id = 2; INSERT INTO keyless VALUES (3)}
);

# Whoever records that a task of the chosen phase and state has come waits for an advisory lock.
$source->query(<<'SQL');
CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql AS
  'BEGIN PERFORM pg_advisory_xact_lock_shared(hashtext(NEW.phase || NEW.state)); RETURN NEW; END';
CREATE TRIGGER hold BEFORE UPDATE ON tandem.job_task FOR EACH ROW
  WHEN (NEW.state IN ('running', 'done')) EXECUTE FUNCTION hold();
SQL

my $waiting = q{FROM pg_locks WHERE locktype = 'advisory' AND NOT granted};

# Starts a compare, and waits until it is blocked at that point.  Returns the job and the session
# that holds the lock.
sub blocked_at
{
	my ($phase, $state) = @_;
	my $lock_holder = $source->session;

	$lock_holder->query("SELECT pg_advisory_lock(hashtext('$phase$state'))");

	my $job = $source->query(
		'SELECT job_id FROM ' . compare_call($target, 'wait => false', 'workers => 2'));
	$source->wait_for("SELECT count(*) > 0 $waiting");
	return ($job, $lock_holder);
}

sub outcome
{
	my ($job, $columns) = @_;

	return $source->query('SELECT '
		  . ($columns // 'state, equal, missing, extra, changed, rows')
		  . " FROM tandem.comparisons WHERE job_id = $job");
}

for my $phase (qw(digest narrow examine recheck))
{
	for my $state (qw(running done))
	{
		my ($job, $lock_holder) = blocked_at($phase, $state);

		$source->query("SELECT tandem.cancel($job)");
		$lock_holder->finish;
		is(outcome($job, 'state, equal'),
			'cancelled|', "cancelled as a task of $phase is $state, it has no verdict");
		$source->query("SELECT tandem.resume($job)");
		is(outcome($job), 'done|f|1|1|1|150', '... and resumes to the right one');
		is($source->query("SELECT count(*) FROM tandem.differences WHERE job_id = $job"),
			3, '... with each difference once');
	}

	my ($job, $lock_holder) = blocked_at($phase, 'done');
	$source->query("SELECT pg_terminate_backend(min(pid), 60000) $waiting");
	$lock_holder->finish;
	$source->query("SELECT tandem.resume($job)")
	  if $source->query("SELECT state FROM tandem.wait($job)") ne 'done';
	is(outcome($job), 'done|f|1|1|1|150', "a process that is lost in $phase changes no count");
}

my ($job, $lock_holder) = blocked_at('narrow', 'running');
$source->query("SELECT pg_terminate_backend(pid, 60000) FROM tandem.job WHERE job_id = $job");
$lock_holder->finish;
wait_for_no_processes($source);
is(outcome($job, 'state, equal'), 'interrupted|', 'without its coordinator it has no verdict');
$source->fails(
	"SELECT tandem.repair($job)",
	'55000',
	qr/It is interrupted/,
	'... and cannot be repaired from');
like(
	$source->query("SELECT tandem.report($job)"),
	qr/There is no verdict/,
	'... as its report says');
$_->query('ALTER TABLE keyless SET SCHEMA information_schema') for $source, $target;
$source->query("SELECT tandem.resume($job)");
like(
	$source->query("SELECT error FROM tandem.job_tables WHERE job_id = $job"),
	qr/keyless no longer exists/,
	'a table that went meanwhile fails');
$_->query('ALTER TABLE information_schema.keyless SET SCHEMA public') for $source, $target;

($job, $lock_holder) = blocked_at('narrow', 'running');
$source->query(
	q{SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity
	    WHERE datname = 'target' AND state = 'idle in transaction'}
);
$lock_holder->finish;
$source->fails(
	"SELECT tandem.wait($job)",
	'08006',
	qr/lost the snapshot on node "target"/,
	'a lost snapshot fails the job');
$source->query("SELECT tandem.resume($job)");
is(outcome($job), 'done|f|1|1|1|150', '... which resumes');

($job, $lock_holder) = blocked_at('recheck', 'running');
$target->query('ALTER TABLE keyed DROP note; ALTER TABLE keyless RENAME id TO other');
$lock_holder->finish;
$source->query("SELECT tandem.wait($job)");
is(outcome($job), 'done|f|0|0|0|150', 'tables that turn unreadable on the way are not equal');

done_testing();

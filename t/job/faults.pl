# Test that each task takes effect once when workers, connections, snapshots or whole servers are
# lost.  The tables have no key, so nothing else would reject a duplicate.

use strict;
use warnings;

use TandemTest;
use TandemTest::Jobs
  qw(new_target start_copy job_state messages_of block_inserts wait_until_blocked
  unblock wait_for_no_processes);
use Test::More;

my $home = new_cluster('home');
my $away = new_cluster('away');
my $source = new_database($home, 'source');
my $tables = 'CREATE TABLE items (id int, note text); CREATE TABLE others (id int);';

$source->query(<<"SQL");
CREATE EXTENSION pg_tandem;
$tables
INSERT INTO items SELECT n, repeat(md5(n::text), 30) FROM generate_series(1, 2000) n;
INSERT INTO others SELECT n % 10 FROM generate_series(1, 100) n;
SQL

# Returns a target, its blocker, and a job that has loaded "others" and is blocked in the middle
# of "items".
sub blocked_job
{
	my ($name, @arguments) = @_;
	my $target = new_target($source, $away, $name, $tables);
	my $blocker = block_inserts($target, 'items', 'NEW.id = 100');
	my $job = start_copy($source, $target, 'workers => 2', @arguments);

	wait_until_blocked($target);
	$source->wait_for(
		"SELECT rows FROM tandem.job_tables WHERE job_id = $job AND table_name = 'public.others'",
		100);
	return ($target, $blocker, $job);
}

sub ends_in_sync
{
	my ($target, $call, $name) = @_;

	local $Test::Builder::Level = $Test::Builder::Level + 1;
	is($source->query("SELECT state, rows FROM tandem.$call"), 'done|2100', $name);
	same_data($source, $target, name => '... and each row is there once');
	is($target->query(q{SELECT to_regnamespace('tandem_meta')}), '', '... and no markers remain');
	return;
}

my ($target, $blocker, $job) = blocked_job('worker_lost');
my $backend = wait_until_blocked($target);
$source->query(
	q{SELECT pg_terminate_backend(pid) FROM pg_stat_activity
	    WHERE backend_type = 'pg_tandem worker'}
);
wait_until_blocked($target, $backend);
unblock($blocker);
ends_in_sync($target, "wait($job)", 'a terminated worker is replaced');
like(messages_of($source, $job), qr/worker \d was lost/, '... which the job records');

($target, $blocker, $job) = blocked_job('writer_lost');
$backend = wait_until_blocked($target);
$target->query("SELECT pg_terminate_backend($backend)");
wait_until_blocked($target, $backend);
unblock($blocker);
ends_in_sync($target, "wait($job)", 'a terminated backend of the target is replaced');

($target, $blocker, $job) = blocked_job('reader_lost');
is( $source->query(
		q{SELECT pg_terminate_backend(pid) FROM pg_stat_activity
		    WHERE state = 'active' AND query ~ '^BEGIN.*; COPY .*items'}
	),
	't',
	'the source is still sending');
unblock($blocker);
ends_in_sync($target, "wait($job)", 'a terminated backend of the source is replaced');

($target, $blocker, $job) = blocked_job('target_crashed');
$away->stop('immediate');
unblock($blocker);
$away->start;
ends_in_sync($target, "wait($job)", 'a job outlives a crash of the target');

# A crash empties unlogged tables, but not the markers that say they are loaded.
$source->query('ALTER TABLE others SET UNLOGGED; CREATE INDEX ON others (id)');
$target = new_target($source, $away, 'unlogged_lost', 'CREATE TABLE items (id int, note text)');
$blocker = block_inserts($target, 'items', 'NEW.id = 100');
$job = start_copy($source, $target, 'workers => 2');
wait_until_blocked($target);
$target->wait_for('SELECT count(*) FROM others', 100);
$away->stop('immediate');
unblock($blocker);
$away->start;
$source->fails(
	"SELECT tandem.wait($job)",
	'57P02',
	qr/emptied its unlogged tables/,
	'a crash that empties a table fails the job');
ends_in_sync($target, "resume($job)", 'resuming loads the table again');
$source->query('ALTER TABLE others SET LOGGED');

# A commit that waits for a synchronous standby has happened, but its worker has not heard so.
$target = new_target($source, $away, 'answer_lost',
	$tables . 'ALTER DATABASE answer_lost SET synchronous_commit = local;');
$target->query(<<'SQL');
CREATE FUNCTION stall() RETURNS trigger
  LANGUAGE plpgsql AS 'BEGIN SET LOCAL synchronous_commit = on; RETURN NEW; END';
CREATE TRIGGER stall BEFORE INSERT ON items FOR EACH ROW WHEN (NEW.id = 1) EXECUTE FUNCTION stall();
ALTER TABLE items ENABLE ALWAYS TRIGGER stall;
ALTER SYSTEM SET synchronous_standby_names = 'absent';
SQL
$away->restart;
$job = start_copy($source, $target, q{if_exists => 'append'});
$target->wait_for(
	q{SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'});
ends_in_sync($target, "wait($job)", 'a commit whose answer was lost is not repeated');
$target->query('ALTER SYSTEM RESET synchronous_standby_names');
$away->restart;

($target, $blocker, $job) = blocked_job('coordinator_lost');
$source->query(
	q{SELECT pg_terminate_backend(pid) FROM pg_stat_activity
	    WHERE backend_type = 'pg_tandem coordinator'}
);
ok(wait_for_no_processes($source, $target), 'the workers go with their coordinator');
is($source->query("SELECT state FROM tandem.wait($job)"),
	'interrupted', '... and the job is interrupted');
unblock($blocker);
$source->query('UPDATE items SET note = NULL WHERE id % 2 = 0');
ends_in_sync($target, "resume($job)", 'an unfinished table starts again under a new snapshot');

($target, $blocker, $job) = blocked_job('host_crashed');
$home->stop('immediate');
ok(wait_for_no_processes($target), 'the target notices a crash of the job\'s server');
unblock($blocker);
$home->start;
is(job_state($source, $job), 'interrupted', '... which interrupts the job');
ends_in_sync($target, "resume($job)", 'it is resumed after the crash');

($target, $blocker, $job) = blocked_job('snapshot_lost');
$source->query(<<'SQL');
SELECT pg_terminate_backend(pid) FROM pg_locks
  WHERE relation = 'others'::regclass AND mode = 'AccessShareLock'
SQL
$source->fails(
	"SELECT tandem.wait($job)",
	'08006',
	qr/lost the snapshot on node "local"/,
	'a lost snapshot fails the job');
unblock($blocker);
ends_in_sync($target, "resume($job)", 'it is resumed with another');

($target, $blocker, $job) = blocked_job('appended', q{if_exists => 'append'});
$source->query("SELECT tandem.cancel($job)");
unblock($blocker);
$source->fails(
	"SELECT tandem.resume($job)", '0A000',
	qr/append/, 'a job that appends cannot take a new snapshot');
is($target->query('SELECT count(*) FROM others'), 100, '... and leaves what it had loaded');

# These tables are finished when the job stops, and then change on the source.
$source->query(<<'SQL');
CREATE TABLE keyed (id int PRIMARY KEY, note text);
INSERT INTO keyed SELECT n, 'first' FROM generate_series(1, 100) n;
CREATE TABLE referring (id int REFERENCES keyed);
INSERT INTO referring SELECT generate_series(1, 50);
SQL
$target = new_target($source, $away, 'resynced', 'CREATE TABLE items (id int, note text)');
$blocker = block_inserts($target, 'items', 'NEW.id = 100');
$job = start_copy($source, $target, 'workers => 4');
wait_until_blocked($target);
$source->wait_for("SELECT count(*) FROM tandem.job_tables WHERE job_id = $job AND state = 'done'",
	3);
$source->query("SELECT tandem.cancel($job)");
unblock($blocker);
$source->query(<<'SQL');
UPDATE keyed SET note = 'second' WHERE id % 10 = 0;
DELETE FROM keyed WHERE id > 90;
INSERT INTO keyed VALUES (101, 'new');
INSERT INTO referring VALUES (101);
UPDATE others SET id = -1 WHERE id = 1;
DELETE FROM others WHERE ctid IN (SELECT ctid FROM others WHERE id = 2 LIMIT 3);
INSERT INTO others VALUES (3), (NULL);
DELETE FROM items WHERE id > 1500;
SQL
is($source->query("SELECT state FROM tandem.resume($job)"),
	'done', 'a job is resumed after its finished tables changed');
same_data($source, $target, name => '... and ends as one snapshot, with a key or without');

done_testing();

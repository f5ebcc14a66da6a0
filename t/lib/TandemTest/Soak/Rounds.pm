# The rounds of the soak test.  Each does something to a stream under load, and has faults
# injected while it does so.

package TandemTest::Soak::Rounds;

use strict;
use warnings;

use Carp        qw(croak);
use Exporter    qw(import);
use Time::HiRes qw(sleep);

use TandemTest qw(wait_until);
use TandemTest::Soak::Checks
  qw(expect watch_checksums wait_for_streaming catch_up check_destinations);
use TandemTest::Soak::Faults qw(inject_fault);
use TandemTest::Soak::Load   qw(start_load stop_load);
use TandemTest::Soak::Schema qw(change_schema);
use TandemTest::Soak::Setup
  qw(database renew_database pick one_of next_in_turn count start_call retry_call @DESTINATIONS);

our @EXPORT_OK = qw(start_stream play_round);

# What a call may say when a fault has cut it short: a node or a process was lost, or its job was
# ended.
my $FAULT_ERROR = qr/(?:ERROR|FATAL):  (?:08|57|40001|53000: the job's coordinator ended)/;
my $CUT_SHORT = qr/$FAULT_ERROR|connection to server (?:was lost|on socket)/;

# The worker may have made the move itself, and a destination may be retrying for a moment.
my $MOVE_REFUSED = qr/ERROR:  55000: cannot (?:split|merge)/;

# A cutover gives way to autovacuum, and to a writer's backend that has not ended yet.
my $CUTOVER_REFUSED = qr/ERROR:  55006/;

# Tables with rows that the writers leave alone, and a change to one of those.
my %DRIFT = (
	account => 'balance = 1',
	document => q{body = body || '!'},
	customer => q{email = 'x'},
	sale => q{receipt = NULL},
	product => q{name = ''});

sub host
{
	my ($sql) = @_;

	return database('host')->query($sql);
}

sub last_job
{
	return host('SELECT coalesce(max(job_id), 0) FROM tandem.jobs');
}

# Injects some faults.  Between them, the destination "whole" must show only whole transactions.
sub several_faults
{
	for (0 .. pick(3))
	{
		inject_fault();
		watch_checksums(whole => 1 + pick(6));
	}
	return;
}

# Starts a call, and injects a fault within "lasts" seconds.  "by" is a function to run instead of
# the fault, and "or" matches further errors to accept.  Returns the call's messages.
sub call_with_fault
{
	my ($sql, %given) = @_;
	my $call = start_call(host => $sql);

	sleep rand($given{lasts} // 1);
	($given{by} // \&inject_fault)->();

	my $result = $call->finish;

	count(outcomes => $result->{ok} ? 'call outlived a fault' : 'call failed');
	croak "$result->{err}\nwhile running: $sql"
	  if !$result->{ok}
	  && $result->{err} !~ $CUT_SHORT
	  && !($given{or} && $result->{err} =~ $given{or});
	return $result->{err};
}

# Starts a job, injects a fault, and resumes the job if that has ended it.  Returns its id.
sub job_with_fault
{
	my ($call, %given) = @_;
	my $job = last_job() + 1;
	my $sql = "SELECT state FROM tandem.$call";

	call_with_fault($sql, %given);
	host($sql) if last_job() < $job;

	# A crash of the host may skip numbers.
	$job = last_job();
	database('host')->wait_for("SELECT state <> 'running' FROM tandem.jobs WHERE job_id = $job");
	if (host("SELECT state FROM tandem.jobs WHERE job_id = $job") ne 'done')
	{
		count(outcomes => 'job resumed');
		expect('a resumed job ends', host("SELECT state FROM tandem.resume($job)"), 'done');
	}
	return $job;
}

sub cancel_jobs
{
	my $states = host(
		q{SELECT c.state FROM (SELECT job_id FROM tandem.jobs WHERE state = 'running' OFFSET 0) j,
		    tandem.cancel(j.job_id) c}
	);

	return $states =~ /cancelled/ && count(faults => 'cancel');
}

sub copy
{
	my (%given) = @_;

	renew_database('copied');
	job_with_fault(q{copy('copied', source => 'source', workers => 2)}, lasts => 1.5, %given);
	watch_checksums(copied => 1);

	my $shape = q{SELECT (SELECT count(*) FROM archive), count(*) FROM pg_index
	      JOIN pg_class ON oid = indrelid WHERE relnamespace = 'public'::regnamespace};

	return expect(
		'a copy is complete',
		database('copied')->query($shape),
		database('source')->query($shape));
}

# Changes some rows of a destination.  Returns how many are then missing, extra and changed.
sub plant_drift
{
	my ($target) = @_;
	my $table = one_of(sort keys %DRIFT);
	my ($missing, $extra, $changed, $doubled) = map { 1 + pick(5) } 1 .. 4;

	database($target)->query(<<"SQL");
SET session_replication_role = replica;
INSERT INTO account SELECT -100 - n, 0 FROM generate_series(1, $extra) n;
DELETE FROM $table WHERE id BETWEEN -$missing AND -1;
UPDATE $table SET $DRIFT{$table} WHERE id BETWEEN -10 - $changed AND -11;
INSERT INTO entry SELECT DISTINCT * FROM entry WHERE id BETWEEN -$doubled AND -1
SQL
	return join '|', $missing, $extra + $doubled, $changed;
}

sub compare_and_repair
{
	my ($target) = @_;
	my $planted = plant_drift($target);
	my $job = job_with_fault(
		"compare('$target', source => 'source', workers => 2, recheck_delay => '100 ms')",
		lasts => 0.5);

	expect('compare counts the drift',
		host("SELECT missing, extra, changed, equal FROM tandem.comparisons WHERE job_id = $job"),
		"$planted|f");
	catch_up();
	return job_with_fault("repair($job)", lasts => 0.5);
}

# Starts a load and injects a fault.  The stream goes on with a recorded load by itself, unless
# the end of the calling session has cancelled it.
sub load_with_fault
{
	my ($sql) = @_;

	host(
		q{SELECT tandem.resume_stream('s', target) FROM tandem.destinations
		    WHERE state = 'stopped' AND error ~ 'was cancelled'}
	) if call_with_fault($sql, lasts => 1.5) =~ /FATAL:  57P01/;
	inject_fault() if pick(2);
	return wait_for_streaming();
}

sub resync
{
	my ($target) = @_;
	my $before = last_job();
	my $sql = "SELECT tandem.resync('s', '$target')";

	plant_drift($target);
	load_with_fault($sql);
	return host("SELECT count(*) FROM tandem.jobs WHERE job_id > $before AND state = 'done'")
	  || host($sql);
}

sub add_destination
{
	my ($target) = @_;

	return "SELECT tandem.add_destination('s', '$target', workers => 2)";
}

sub is_destination
{
	my ($target) = @_;

	return host("SELECT count(*) FROM tandem.destinations WHERE target = '$target'");
}

sub add_anew
{
	my ($target) = @_;

	renew_database($target);
	load_with_fault(add_destination($target));
	return is_destination($target) || host(add_destination($target));
}

sub add_again
{
	my ($target) = @_;

	host("SELECT tandem.drop_destination('s', '$target')");
	return add_anew($target);
}

# Stops the writers right after some DDL, cuts over, and adds the destination again.
sub cut_over
{
	my ($target) = @_;
	my $sql =
		"SELECT tandem.cutover('s', target, fence => false)"
	  . " FROM tandem.destinations WHERE target = '$target'";

	change_schema(1 + pick(3));
	stop_load();
	call_with_fault($sql, lasts => 2, or => $CUTOVER_REFUSED);
	wait_for_streaming();
	retry_call($sql, $CUTOVER_REFUSED);
	expect('a cutover drops its destination', is_destination($target), 0);
	check_destinations();
	start_load();
	return add_anew($target);
}

# Drops the stream's slots, until all destinations have noticed.  One may be in use again too soon.
sub drop_slots
{
	return wait_until(
		'all destinations to need a resync',
		sub {
			database('source')->attempt(<<'SQL');
SELECT pg_terminate_backend(active_pid, 10000), pg_drop_replication_slot(slot_name)
  FROM pg_replication_slots WHERE NOT temporary
SQL
			return host(q{SELECT bool_and(state = 'needs_resync') FROM tandem.destinations}) eq 't';
		});
}

# Loses the slot, changes the schema while no stream sees that, and resyncs all destinations.
sub lose_slot
{
	my ($first) = @_;

	drop_slots();
	count(faults => 'lost slot');
	change_schema(pick(6));
	call_with_fault("SELECT tandem.resync('s', '$first')", lasts => 1.5);
	for my $target ($first, grep { $_ ne $first } @DESTINATIONS)
	{
		my $row = "FROM tandem.destinations WHERE target = '$target'";

		database('host')->wait_for("SELECT state IN ('streaming', 'needs_resync', 'stopped') $row");
		host("SELECT tandem.resync('s', target) $row AND state IN ('needs_resync', 'stopped')");
	}
	return;
}

# Has a fault arrive while the destinations follow each of several migrations.
sub migrate
{
	for (0 .. 1 + pick(3))
	{
		change_schema(1 + pick(4));
		sleep rand 1.5;
		inject_fault();
		watch_checksums(whole => 1 + pick(3));
	}
	return;
}

# Waits until the destination is split off, or is the last one on the first slot, which is never
# split off.
sub wait_for_split
{
	my ($target) = @_;

	return database('host')->wait_for(
		"SELECT bool_or(is_split AND target = '$target') OR bool_and(is_split OR target = '$target')
		   FROM tandem.destinations"
	);
}

sub block_destination
{
	my ($target) = @_;
	my $locker = database($target)->session;

	$locker->query('BEGIN; LOCK checksum IN SHARE MODE');
	wait_for_split($target);
	several_faults();
	return $locker->submit('\quit')->finish;
}

sub pause
{
	my ($target) = @_;

	host("SELECT tandem.pause_stream('s', '$target')");
	wait_for_split($target) if pick(2);
	change_schema(pick(8));
	several_faults();
	expect('a pause lasts',
		host("SELECT state FROM tandem.destinations WHERE target = '$target'"), 'paused');
	return host("SELECT tandem.resume_stream('s', '$target')");
}

sub split_and_merge
{
	my ($target) = @_;

	call_with_fault(
		"SELECT tandem.split('s', '$target', merge_within => '0')",
		lasts => 0.1,
		or => $MOVE_REFUSED);
	watch_checksums(whole => 3);
	catch_up();
	call_with_fault("SELECT tandem.merge('s', '$target')", lasts => 0.1, or => $MOVE_REFUSED);
	return;
}

# Adds a partition, which the stream must create and load on every destination.
sub partition
{
	my $month = database('source')
	  ->query(q{SELECT count(*) + 1 FROM pg_inherits WHERE inhparent = 'bulletin'::regclass});

	database('source')->query(<<"SQL");
TRUNCATE bulletin;
CREATE TABLE bulletin_$month PARTITION OF bulletin FOR VALUES IN ($month);
INSERT INTO bulletin SELECT month, id, prose()
  FROM generate_series(greatest(1, $month - 2), $month) month, generate_series(1, 20) id
SQL
	sleep rand 2;
	inject_fault();
	return database('source')->query(q{UPDATE bulletin SET id = -id WHERE id % 3 = 0});
}

my %ROUNDS = (
	'migrations' => \&migrate,
	'lost slot' => \&lose_slot,
	'cutover' => \&cut_over,
	'new partition' => \&partition,
	'stream under faults' => \&several_faults,
	'copy' => sub { copy() },
	'cancelled copy' => sub { copy(by => \&cancel_jobs) },
	'compare and repair' => \&compare_and_repair,
	'resync' => \&resync,
	'add again' => \&add_again,
	'lock' => \&block_destination,
	'pause' => \&pause,
	'split and merge' => \&split_and_merge);

# Merges the destinations that the worker has not merged by the end of a round.
sub merge_all
{
	my $split = 'SELECT target FROM tandem.destinations WHERE is_split';

	return retry_call("SELECT tandem.merge('s', target) FROM ($split) split", $MOVE_REFUSED);
}

sub start_stream
{
	start_load();
	retry_call(
		q{SELECT tandem.create_stream('s', source => 'source', split_after => '1 s',
		    merge_within => '500 ms', full_identity => true)},
		qr/ERROR:  55P03/);
	host(add_destination($_)) for @DESTINATIONS;
	stop_load();
	return check_destinations();
}

sub play_round
{
	my $round = next_in_turn(\%ROUNDS);
	my $target = one_of(@DESTINATIONS);

	count(rounds => $round);
	host(
		sprintf q{SELECT tandem.set_batching('s', '%s', mode => '%s',
		      max_changes => %d, max_bytes => '%s')},
		$target,
		one_of(qw(set set row)),
		one_of(30, 300, 5000),
		one_of('64 kB', '32 MB'));
	start_load();
	$ROUNDS{$round}->($target);
	wait_for_streaming();
	change_schema(1 + pick(3));
	several_faults() if pick(2);
	watch_checksums(whole => 1 + pick(10));
	stop_load();
	check_destinations();
	return merge_all();
}

1;

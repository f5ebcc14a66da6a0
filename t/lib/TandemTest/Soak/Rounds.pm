# What the soak test does to a stream under load.  Each round is struck by faults in its course.

package TandemTest::Soak::Rounds;

use strict;
use warnings;

use Carp        qw(croak);
use Exporter    qw(import);
use Time::HiRes qw(sleep);

use TandemTest::Soak::Checks qw(expect watch_seal await_streaming catch_up judge_rows);
use TandemTest::Soak::Faults qw(strike);
use TandemTest::Soak::Load   qw(start_load stop_load);
use TandemTest::Soak::Rig    qw(database renew_database pick one_of deal count start_call insist @DESTINATIONS);

our @EXPORT_OK = qw(start_stream play_round);

# What a call may say when a fault has cut it short: a node or a process was lost, or its job was ended.
my $CUT_SHORT = qr/(?:ERROR|FATAL):  (?:08|57|40001|53000: the job's coordinator ended)|connection to server (?:was lost|on socket)/;

# The worker may have made the move itself, and a destination may be retrying for a moment.
my $MOVE_REFUSED = qr/ERROR:  55000: cannot (?:split|merge)/;

# Tables with rows that the writers leave alone, and a change to one of those.
my %DRIFT = (account => 'balance = 1', document => q{body = body || '!'}, customer => q{email = 'x'}, sale => q{receipt = NULL}, product => q{name = ''});

sub host
{
	my ($sql) = @_;

	return database('host')->query($sql);
}

sub last_job
{
	return host('SELECT coalesce(max(job_id), 0) FROM tandem.jobs');
}

# Some faults, between which "whole" must show only whole transactions.
sub storm
{
	for (0 .. pick(3))
	{
		strike();
		watch_seal(whole => 1 + pick(6));
	}
	return;
}

# Makes a call, and has something happen to it at some point of its course.  Returns its messages.
sub struck_call
{
	my ($sql, %given) = @_;
	my $call = start_call(host => $sql);

	sleep rand($given{lasts} // 1);
	($given{by} // \&strike)->();

	my $result = $call->finish;

	count(outcomes => $result->{ok} ? 'call outlived a fault' : 'call failed');
	croak "$result->{err}\nwhile running: $sql" if !$result->{ok} && $result->{err} !~ $CUT_SHORT && !($given{or} && $result->{err} =~ $given{or});
	return $result->{err};
}

# Has a job struck, and sees it to its end.  Returns its id.
sub struck_job
{
	my ($call, %given) = @_;
	my $job = last_job() + 1;
	my $sql = "SELECT state FROM tandem.$call";

	struck_call($sql, %given);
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
	my $states = host(q{SELECT c.state FROM (SELECT job_id FROM tandem.jobs WHERE state = 'running' OFFSET 0) j, tandem.cancel(j.job_id) c});

	return $states =~ /cancelled/ && count(faults => 'cancel');
}

sub copy
{
	my (%given) = @_;

	renew_database('copied');
	struck_job(q{copy('copied', source => 'source', workers => 2)}, lasts => 1.5, %given);
	watch_seal(copied => 1);

	my $shape = q{SELECT (SELECT count(*) FROM archive), count(*) FROM pg_index JOIN pg_class ON oid = indrelid WHERE relnamespace = 'public'::regnamespace};

	return expect('a copy is complete', database('copied')->query($shape), database('source')->query($shape));
}

# Returns how many rows are then missing, extra and changed.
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
	my $planted  = plant_drift($target);
	my $job      = struck_job("compare('$target', source => 'source', workers => 2, recheck_delay => '100 ms')", lasts => 0.5);

	expect('compare counts the drift', host("SELECT missing, extra, changed, equal FROM tandem.comparisons WHERE job_id = $job"), "$planted|f");
	catch_up();
	return struck_job("repair($job)", lasts => 0.5);
}

# The stream itself goes on with a load that was recorded, unless the end of the calling session has cancelled it.
sub struck_load
{
	my ($sql) = @_;

	host(q{SELECT tandem.resume_stream('s', target) FROM tandem.destinations WHERE state = 'stopped' AND error ~ 'was cancelled'})
	  if struck_call($sql, lasts => 1.5) =~ /FATAL:  57P01/;
	strike() if pick(2);
	return await_streaming();
}

sub resync
{
	my ($target) = @_;
	my $before   = last_job();
	my $sql      = "SELECT tandem.resync('s', '$target')";

	plant_drift($target);
	struck_load($sql);
	return host("SELECT count(*) FROM tandem.jobs WHERE job_id > $before AND state = 'done'") || host($sql);
}

sub add_destination
{
	my ($target) = @_;

	return "SELECT tandem.add_destination('s', '$target', workers => 2)";
}

sub add_again
{
	my ($target) = @_;

	host("SELECT tandem.drop_destination('s', '$target')");
	renew_database($target);
	struck_load(add_destination($target));
	return host("SELECT count(*) FROM tandem.destinations WHERE target = '$target'") || host(add_destination($target));
}

# Any destination can be the last on the first capture, which is never split off.
sub await_split
{
	my ($target) = @_;

	return database('host')->wait_for("SELECT bool_or(is_split AND target = '$target') OR bool_and(is_split OR target = '$target') FROM tandem.destinations");
}

sub freeze
{
	my ($target) = @_;
	my $locker = database($target)->session;

	$locker->query('BEGIN; LOCK seal IN SHARE MODE');
	await_split($target);
	storm();
	return $locker->submit('\quit')->finish;
}

sub pause
{
	my ($target) = @_;

	host("SELECT tandem.pause_stream('s', '$target')");
	await_split($target) if pick(2);
	storm();
	expect('a pause lasts', host("SELECT state FROM tandem.destinations WHERE target = '$target'"), 'paused');
	return host("SELECT tandem.resume_stream('s', '$target')");
}

sub split_and_merge
{
	my ($target) = @_;

	struck_call("SELECT tandem.split('s', '$target', merge_within => '0')", lasts => 0.1, or => $MOVE_REFUSED);
	watch_seal(whole => 3);
	catch_up();
	struck_call("SELECT tandem.merge('s', '$target')", lasts => 0.1, or => $MOVE_REFUSED);
	return;
}

# The stream must create the new partition everywhere, and load it.
sub partition
{
	my $month = database('source')->query(q{SELECT count(*) + 1 FROM pg_inherits WHERE inhparent = 'bulletin'::regclass});

	database('source')->query(<<"SQL");
TRUNCATE bulletin;
CREATE TABLE bulletin_$month PARTITION OF bulletin FOR VALUES IN ($month);
INSERT INTO bulletin SELECT month, id, prose() FROM generate_series(greatest(1, $month - 2), $month) month, generate_series(1, 20) id
SQL
	sleep rand 2;
	strike();
	return database('source')->query(q{UPDATE bulletin SET id = -id WHERE id % 3 = 0});
}

my %ROUNDS = (
	'new partition'      => \&partition,
	'storm'              => \&storm,
	'copy'               => sub { copy() },
	'cancelled copy'     => sub { copy(by => \&cancel_jobs) },
	'compare and repair' => \&compare_and_repair,
	'resync'             => \&resync,
	'add again'          => \&add_again,
	'freeze'             => \&freeze,
	'pause'              => \&pause,
	'split and merge'    => \&split_and_merge);

# Those that the worker has not merged by the end of a round.
sub merge_all
{
	my $split = 'SELECT target FROM tandem.destinations WHERE is_split';

	return insist("SELECT tandem.merge('s', target) FROM ($split) split", $MOVE_REFUSED);
}

sub start_stream
{
	start_load();
	insist(q{SELECT tandem.create_stream('s', source => 'source', split_after => '1 s', merge_within => '500 ms', full_identity => true)},
		qr/ERROR:  55P03/);
	host(add_destination($_)) for @DESTINATIONS;
	stop_load();
	return judge_rows();
}

sub play_round
{
	my $round  = deal(\%ROUNDS);
	my $target = one_of(@DESTINATIONS);

	count(rounds => $round);
	host(
		sprintf q{SELECT tandem.set_batching('s', '%s', mode => '%s', max_changes => %d, max_bytes => '%s')},
		$target,
		one_of(qw(set set row)),
		one_of(30, 300, 5000),
		one_of('64 kB', '32 MB'));
	start_load();
	$ROUNDS{$round}->($target);
	await_streaming();
	storm() if pick(2);
	watch_seal(whole => 1 + pick(10));
	stop_load();
	judge_rows();
	return merge_all();
}

1;

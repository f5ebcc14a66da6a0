# Injects faults into switchovers, at chosen steps and under load.
#
# A test file names some faults, each of which can come at any step.  By default each is tried at a
# few.  FAULTS=all tries every pair, and any other value is a pattern for pairs such as
# "target_crash at draining".

package TandemTest::Switchover::Faults;

use strict;
use warnings;

use Carp                    qw(croak);
use Exporter                qw(import);
use List::Util              qw(any pairkeys);
use PostgreSQL::Test::Utils qw(slurp_file);
use Test::More;

use TandemTest::Jobs qw(unblock);
use TandemTest::Psql qw(wait_until);

our @EXPORT_OK = qw(try_faults);

# The steps, each with the node that it is the first to need.
my @STEPS = (
	preparing => 'target',
	pausing => 'pooler',
	closing => 'source',
	draining => 'target',
	reloading => 'pooler',
	opening => 'target',
	resuming => 'pooler',
	finishing => 'target',
	deleting => 'source',
	undoing => 'source',
	removing => 'target');
my %NEEDS = @STEPS;
my $BEFORE_RELOAD = qr/\A(?:preparing|pausing|closing|draining)\z/;
my $AFTER_OPENING = qr/\A(?:resuming|finishing|deleting)\z/;
my $UNDO = qr/\A(?:undoing|removing)\z/;
my $CALLER = q{application_name = 'calling'};
my $CALL = q{backend_type = 'pg_tandem call'};
my @frozen;

END
{
	thaw();
}

# Stops every process of a cluster or a pooler, so that it keeps its connections and answers none.
sub freeze
{
	my ($server) = @_;
	my $pid = $server->isa('TandemTest::PgBouncer') ? $server->pid : $server->{_pid};

	kill 'STOP', $pid;
	wait_until('the server to stop', sub { slurp_file("/proc/$pid/stat") =~ /\) T / });
	push @frozen, $pid, split ' ', slurp_file("/proc/$pid/task/$pid/children");
	kill 'STOP', @frozen;
	return;
}

sub thaw
{
	kill 'CONT', splice @frozen;
	return;
}

sub server_of
{
	my ($move, $part) = @_;

	return $part eq 'pooler' ? $move->pooler : $move->$part->cluster;
}

# Waits until the application's writes go through, if they can without this part.
sub wait_for_service
{
	my ($move, $step, $part) = @_;

	$move->writer('pool')->wait_for('done')
	  if ($part eq 'target' && $step =~ $BEFORE_RELOAD)
	  || ($part eq 'source' && $step =~ $AFTER_OPENING);
	$move->writer('target')->wait_for('done') if $part eq 'pooler' && $step =~ $AFTER_OPENING;
	$move->writer('source')->wait_for('done')
	  if $part eq 'pooler' && ($step =~ /\A(?:preparing|pausing|reloading|undoing|removing)\z/);
	return;
}

# Waits until the step has been recorded, or the call has gone past it.
sub wait_for_record
{
	my ($move, $step) = @_;
	my @steps = pairkeys @STEPS;

	shift @steps while $steps[0] ne $step;

	my $later = join ',', @steps;

	return $move->host->wait_for(
		"SELECT EXISTS (SELECT FROM tandem.switchovers WHERE step = ANY ('{$later}'))
		   OR NOT EXISTS (SELECT FROM pg_stat_activity WHERE $CALLER)");
}

# A fault is a function that gets a held call.  It releases the call, brings back whatever it has
# taken away, and returns the call's result.

sub crash
{
	my ($part, $move, $step, $call, $blocker) = @_;
	my $server = server_of($move, $part);

	$part eq 'pooler' ? $server->crash : $server->stop('immediate');
	unblock($blocker);

	my $result = $call->finish;

	wait_for_service($move, $step, $part) if $server != $move->host->cluster;
	$server->start;
	return $result;
}

sub frozen
{
	my ($part, $move, $step, $call, $blocker) = @_;

	freeze(server_of($move, $part));
	unblock($blocker);
	wait_for_record($move, $step);
	wait_for_record($move, 'opening') if $step =~ /\A(?:pausing|closing|draining|reloading)\z/;
	wait_for_service($move, $step, $part);
	thaw();
	return $call->finish;
}

# The host crashes once the step is recorded, and its request reaches the node only when the host
# has started again.
sub crash_in_step
{
	my ($move, $step, $call, $blocker) = @_;

	freeze(server_of($move, $NEEDS{$step}));
	unblock($blocker);
	wait_for_record($move, $step);
	$move->host->cluster->stop('immediate');

	my $result = $call->finish;

	$move->host->cluster->start;
	thaw();
	return $result;
}

# The host restarts by itself, and starts again the background workers that it had.
sub kill_call
{
	my ($move, $step, $call, $blocker) = @_;

	kill 'KILL', $move->host->query("SELECT pid FROM pg_stat_activity WHERE $CALL");
	eval { $blocker->query('SELECT pg_sleep(3600)'); 1 } and croak 'the host has not crashed';
	$move->host->wait_for('SELECT true');
	return $call->finish;
}

# Applies a function such as pg_terminate_backend to the host's processes that meet the condition.
sub interrupt
{
	my ($function, $condition, $move, $step, $call, $blocker) = @_;

	$move->host->query("SELECT $function(pid) FROM pg_stat_activity WHERE $condition") =~ /t/
	  or note("no process has $condition at $step");
	unblock($blocker);
	return $call->finish;
}

my %FAULTS = (
	(   map {
			my $part = $_;
			("${part}_crash" => sub { crash($part, @_) })
		} qw(host source target pooler)),
	(   map {
			my $part = $_;
			("frozen_$part" => sub { frozen($part, @_) })
		} qw(source target pooler)),
	host_crash_in_step => \&crash_in_step,
	call_killed => \&kill_call,
	cancel => sub { interrupt('pg_cancel_backend', $CALLER, @_) },
	caller_ended => sub { interrupt('pg_terminate_backend', $CALLER, @_) },
	call_ended => sub { interrupt('pg_terminate_backend', $CALL, @_) },
	stream_ended =>
	  sub { interrupt('pg_terminate_backend', 'pid IN (SELECT pid FROM tandem.streams)', @_) },
	all_ended => sub { interrupt('pg_terminate_backend', q{backend_type ~ '^pg_tandem'}, @_) });

# Holds a call at the step.  If the fault makes the call wait, max_pause is the shortest with which
# this machine gets there.
sub hold
{
	my ($move, $fault, $step) = @_;

	for (my $seconds = $fault =~ /frozen|target_crash/ ? 1 : 150; $seconds <= 150; $seconds *= 2)
	{
		# Nothing is undone unless something fails, so here the pooler's file stays as it is.
		$move->point_pooler($step =~ $UNDO ? $move->source : $move->target);

		my @held = $move->start_until($step, verify => 'false', max_pause => "'$seconds s'");

		return @held if @held;
		$move->wait_until_settled;
		$move->point_pooler($move->source)->pooler->console->query('RELOAD');
	}
	croak "no call came to the step $step";
}

sub try_fault
{
	my ($move, $fault, $step) = @_;
	my $name = "$fault at $step";
	my $host = $move->host->cluster;
	my $log_start = -s $host->logfile;

	note($name);
	$move->start_writers;

	my $result = $FAULTS{$fault}->($move, $step, hold($move, $fault, $step));

	note($result->{err});
	$move->wait_until_settled;

	my $has_moved = $move->probe($move->target) eq 'writable';

	ok($has_moved, "$name: there is no way back past the commit point")
	  if $step =~ $AFTER_OPENING || $result->{ok};
	ok(!$has_moved, "$name: an undo is not given up") if $step =~ $UNDO;
	$move->writer($has_moved ? 'target' : 'source')->wait_for('done');
	$move->turn if $has_moved;
	if (!$has_moved && $move->pooler_leads_to($move->target))
	{
		like(
			$result->{err} . slurp_file($host->logfile, $log_start),
			qr/now leads to the fenced target/,
			"$name: we are told that the pooler leads to the fenced side");
		$move->point_pooler($move->source)->pooler->console->query('RELOAD');
	}
	$move->writer('pool')->wait_for('done');
	return $move->is_at_rest("$name: all is " . ($has_moved ? 'finished' : 'undone'));
}

# Tries faults on a TandemTest::Switchover that has a pooler.  $plan maps each fault to the steps at
# which it is tried by default.  If the host is one of the sides, $host_is says whether it is to be
# the "source" or the "target".
sub try_faults
{
	my ($move, $plan, $host_is) = @_;
	my $wanted = $ENV{FAULTS} // '';

	# The writers expect a fence on the target, and until the first switchover there is none.
	if ($move->probe($move->target) eq 'writable')
	{
		$move->switch_over;
		$move->is_at_rest('a switchover without a fault');
	}
	for my $fault (sort keys %$plan)
	{
		for my $step (pairkeys @STEPS)
		{
			next if $wanted eq '' && !any { $_ eq $step } @{ $plan->{$fault} };
			next if $wanted !~ /\A(?:all)?\z/ && "$fault at $step" !~ $wanted;
			$move->switch_over(verify => 'false') if $host_is && $move->node($host_is) ne 'local';
			try_fault($move, $fault, $step);
		}
	}
	return;
}

1;

# Test the manual's cure for a host that is lost during a switchover, and that a host which comes
# back after the cure leaves the application where it is.

use strict;
use warnings;

use PostgreSQL::Test::Utils qw(slurp_file);
use Test::More;

use TandemTest::Jobs       qw(unblock);
use TandemTest::PgBouncer  qw(skip_without_pgbouncer);
use TandemTest::Switchover qw(new_server);

skip_without_pgbouncer();

my $cluster = new_server('host');
my $move = TandemTest::Switchover->new(
	'shop', new_server('old'), new_server('new'),
	host => $cluster,
	pooler => {});
my $FLAGS = q{FROM pg_class WHERE relname ~ '^pg_tandem_fence_'};
my $OURS = q{FROM pg_stat_activity WHERE application_name ~ '^pg_tandem'};

sub lose_host
{
	my @sessions = @_;

	$cluster->stop('immediate');
	$_->finish for @sessions;
	return;
}

sub hold_at
{
	my ($step) = @_;

	return $move->start_writers->point_pooler($move->target)->start_until($step, verify => 'false');
}

# Sends the application to the "source" or the "target", and waits for its writes there.
sub go_on_at
{
	my ($side) = @_;

	$move->point_pooler($move->$side)->pooler->console->query('RELOAD');
	$move->pooler->console->query('RESUME app') if $move->pooler_is_paused;
	$move->writer($_)->wait_for('done') for $side, 'pool';
	$move->turn if $side eq 'target';
	return $side;
}

# Returns the side on which the application belongs.
sub cure
{
	my $closed = "SELECT count(*) $FLAGS AND pg_sequence_last_value(oid) = 2";

	$_->wait_for("SELECT count(pg_terminate_backend(pid)) $OURS", 0)
	  for $move->source, $move->target;
	return go_on_at('source') if !$move->source->query($closed);
	return go_on_at('target') if !$move->target->query($closed);
	$move->source->query("SELECT setval(oid, 3) $FLAGS");
	return go_on_at('source');
}

sub comes_back
{
	$cluster->start;
	$move->wait_until_settled;
	$move->writer('pool')->wait_for('done');
	local $Test::Builder::Level = $Test::Builder::Level + 1;
	return $move->is_at_rest('... and the host agrees when it is back');
}

$move->switch_over;
for my $case ([ closing => 'source' ], [ opening => 'source' ], [ resuming => 'target' ])
{
	my ($step, $side) = @$case;

	lose_host(hold_at($step));
	is(cure(), $side, "before the step $step, the application belongs on the $side");
	comes_back();
}

# The host has recorded that it opens the target, but its request is held up there.
my ($call, $blocker) = hold_at('opening');
my $obstacle = $move->target->session;

$obstacle->query(
	"SELECT pg_advisory_lock(hashtext('pg_tandem fence'), hashtext(right(relname, 32))) $FLAGS");
unblock($blocker);
$move->target->wait_for("SELECT count(*) > 0 $OURS AND wait_event = 'advisory'");
lose_host($call);
is(cure(), 'source', 'while the target is still closed, the application belongs on the source');
$obstacle->finish;
comes_back();

# Without preloading, nothing runs on the host until it is called.
$move->host->query(q{ALTER SYSTEM SET shared_preload_libraries = 'plpgsql'});
lose_host(hold_at('draining'));
$cluster->start;
ok($move->pooler_is_paused, 'without preloading, a restart leaves the pooler paused');
is($move->host->query('SELECT step FROM tandem.switchovers'), 'closing', '... as a view shows');
$move->host->query(q{SELECT tandem.resume_stream('} . $move->stream . q{')});
$move->wait_until_settled;
$move->writer('pool')->wait_for('done');
$move->is_at_rest('... until resume_stream is called');

# Somebody opens the target, though the cure says otherwise.  It has all rows by now.
$move->host->query('ALTER SYSTEM RESET shared_preload_libraries');
lose_host(hold_at('opening'));
$move->target->query("SELECT setval(oid, 3) $FLAGS");
go_on_at('target');
$cluster->start;
$move->wait_until_settled;
is($move->probe($move->target), '25006', 'a target that was opened by hand is the only open side');
is(join("\n", $move->stop_writers), '', '... and has every write');
like(slurp_file($cluster->logfile), qr/WARNING: .*no way back/, '... but no way back');

done_testing();

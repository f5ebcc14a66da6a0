# Test that a switchover is undone once max_pause has passed, whatever it was waiting for, and that
# it goes through if the wait ends in time.

use strict;
use warnings;

use Test::More;

use TandemTest::Jobs       qw(block_steps unblock);
use TandemTest::PgBouncer  qw(skip_without_pgbouncer);
use TandemTest::Switchover qw(new_server);
use TandemTest::Writer;

skip_without_pgbouncer();

my $move = TandemTest::Switchover->new(
	'shop', new_server('old'), new_server('new'),
	host => new_server('host'),
	pooler => {});
my $WRITE = q{INSERT INTO ledger (entry) VALUES ('slow')};

# Returns a session that has run $sql in a transaction that is still open.
sub holding
{
	my ($database, $sql) = @_;
	my $session = $database->session;

	$session->query("BEGIN; $sql");
	return $session;
}

# Each has a name, what the error says, and a function that causes the wait.
# That returns a session, and the SQL that ends the wait if it is not COMMIT.
my @waits = (
	[
		'a client of the pooler in a transaction',
		qr/Pooler "pooler" was waiting/,
		sub { holding($move->pool, $WRITE) }
	],
	[
		'a writer that bypasses the pooler',
		qr/process \d+.*straggler/s,
		sub { holding($move->source->with(application_name => 'straggler'), $WRITE) }
	],
	[
		'a prepared transaction',
		qr/prepared transaction.*forgotten/s,
		sub {
			(   holding($move->source, "$WRITE; PREPARE TRANSACTION 'forgotten'"),
				q{COMMIT PREPARED 'forgotten'});
		}
	],
	[
		'a lock on a table of the target',
		qr/was applying the last changes/,
		sub {
			my $session = holding($move->target, 'LOCK journal IN SHARE MODE');

			$move->writer('source')->wait_for('done');
			return $session;
		}
	],
	[
		'a lock on a sequence of the target',
		qr/sequence/,
		sub { (holding($move->target, 'ALTER SEQUENCE ledger_id_seq CACHE 2'), 'ROLLBACK') }
	]);

# Causes a wait just before the pause.  Returns the call, and a function that ends the wait.
sub start_with
{
	my ($cause, $seconds) = @_;
	my ($call, $blocker) = $move->point_pooler($move->target)
	  ->start_until('pausing', verify => 'false', max_pause => "'$seconds s'");
	my ($session, $end) = $cause->();

	unblock($blocker);
	return ($call, sub { $session->query($end // 'COMMIT'); $session->finish });
}

# Lets a call run out of time, and returns its error.  The wait is ended once the application is
# writing again, so that no lock is in the way of the cleanup.
sub expire
{
	my ($cause, $seconds) = @_;
	my $blocker = block_steps($move->host, 'removing');
	my ($call, $end) = start_with($cause, $seconds);

	$move->host->wait_for('SELECT step FROM tandem.switchovers', 'undoing');
	$move->writer($_)->wait_for('done') for qw(pool source);
	$end->();
	unblock($blocker);
	return $call->finish->{err};
}

$move->switch_over;
for my $wait (@waits)
{
	my ($name, $message, $cause) = @$wait;
	my $error;

	$move->start_writers;

	# On a busy machine, the time may be up before the call comes to this wait.
	for my $seconds (0.5, 2, 8, 32)
	{
		last if ($error = expire($cause, $seconds)) =~ $message;
	}
	like($error, qr/ERROR:  55006: .*max_pause.*$message.*is undone/s, "$name ends the call");
	ok(!grep({ $_->{outcome} ne 'done' } $move->writer('pool')->writes),
		'... with no error for the clients of the pooler');
	$move->is_at_rest('... and all is undone');
}

# A transaction that outlasts the call keeps it from dropping its triggers.
my ($call, $end) = start_with($waits[1][2], 0.5);

like($call->finish->{err}, qr/WARNING: .*lifted, but some.*unfence/s, 'what is left is reported');
is($move->probe($move->source), 'writable', '... and lets writes through');
$end->();

# All at once, and each ends in time.
my ($held, $blocker) = $move->start_writers->start_until('pausing', verify => 'false');
my @sessions = map { holding($_, $WRITE) } $move->pool, $move->source;

push @sessions, holding($move->target, 'LOCK journal IN SHARE MODE');
$move->writer('source')->wait_for('done');
unblock($blocker);
for my $step (qw(pausing closing draining))
{
	$move->host->wait_for('SELECT step FROM tandem.switchovers', $step);
	shift(@sessions)->query('COMMIT');
}
ok($held->finish->{ok}, 'a call outlasts waits that end in time');
$move->turn->writer('target')->wait_for('done');
$move->is_at_rest('... and removes what the one before it had left');

# The call is slow, with nothing to wait for on the nodes.
my $seconds = 1;

$move->start_writers->point_pooler($move->target);
$seconds *= 2
  until ($call, $blocker) = $move->start_until('reloading', max_pause => "'$seconds s'");
like($call->finish->{err}, qr/ERROR:  55006: .*max_pause/s, 'a slow host ends the call too');
unblock($blocker);
$move->is_at_rest('... and all is undone');
is($move->source->query(q{SELECT count(*) >= 6 FROM ledger WHERE entry = 'slow'}),
	't', 'the writes that were waited for are there');

done_testing();

# Test what pause_stream() and resume_stream() do to a destination in each of its states.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(new_target block_inserts wait_until_blocked unblock);
use TandemTest::Split   qw(take_down bring_up);
use TandemTest::Streams qw(new_host state_of wait_for_state is_in_sync);

my $cluster = new_cluster('main', wal_level => 'logical');
my $TABLE = 'CREATE TABLE item (id serial PRIMARY KEY)';
my $ADD_ROW = 'INSERT INTO item DEFAULT VALUES';
my $source = new_host($cluster, 'source', "$TABLE; $ADD_ROW");
my $target = new_target($source, $cluster, 'target', $TABLE);

# For each state and function: the state after the call, and the call's error or warning.
my %OUTCOMES = (
	copying => {
		pause_stream => [ 'copying', qr/ERROR:  55006: cannot pause/ ],
		resume_stream => ['copying']
	},
	streaming => { pause_stream => ['paused'], resume_stream => ['streaming'] },
	paused => { pause_stream => ['paused'], resume_stream => ['streaming'] },
	retrying => { pause_stream => ['paused'], resume_stream => ['retrying'] },
	stopped => { pause_stream => ['stopped'], resume_stream => ['streaming'] },
	needs_resync => {
		pause_stream => ['needs_resync'],
		resume_stream => [ 'needs_resync', qr/WARNING: .*cannot go on.*tandem\.resync/s ]
	});

# Waits for the destination to be in $state, and tests each function in turn against %OUTCOMES.
sub check_calls
{
	my ($state, @functions) = @_;

	local $Test::Builder::Level = $Test::Builder::Level + 1;
	for my $function (@functions)
	{
		my ($next, $message) = @{ delete $OUTCOMES{$state}{$function} };

		wait_for_state($source, $target, $state);
		like(
			$source->attempt("SELECT tandem.$function('s', 'target')")->{err},
			$message // qr/\A\z/,
			"$function in state $state " . ($message ? 'complains' : 'succeeds'));

		# A destination that is resumed is retrying again only after its next attempt has failed.
		wait_for_state($source, $target, $next) if $next eq 'retrying';
		is(state_of($source, $target), $next, "... and leaves it $next");
	}
	return;
}

my $blocker = block_inserts($target, 'item', 'true');
$source->query(<<'SQL');
SELECT tandem.create_stream('s', split_after => '0');
SELECT tandem.add_destination('s', 'target', workers => 1, wait => false)
SQL
wait_until_blocked($target);
check_calls(copying => qw(pause_stream resume_stream));
unblock($blocker);

check_calls(streaming => qw(resume_stream pause_stream));
check_calls(paused => qw(pause_stream resume_stream));

take_down($target);
$source->query($ADD_ROW);
check_calls(retrying => qw(resume_stream pause_stream));
bring_up($target);
$source->query(q{SELECT tandem.resume_stream('s')});
is_in_sync($source, $source, $target, 'a destination that was paused while retrying goes on');

$target->query('ALTER TABLE item ADD CONSTRAINT refuse CHECK (false) NOT VALID');
$source->query($ADD_ROW);
check_calls(stopped => 'pause_stream');
$target->query('ALTER TABLE item DROP CONSTRAINT refuse');
check_calls(stopped => 'resume_stream');
is_in_sync($source, $source, $target, 'a stopped destination goes on once the cause is gone');

$source->query('DROP PUBLICATION ' . $source->query('SELECT publication FROM tandem.streams'));
$source->query($ADD_ROW);
check_calls(needs_resync => qw(pause_stream resume_stream));

is_deeply([ grep { %{ $OUTCOMES{$_} } } keys %OUTCOMES ], [], 'every outcome has been tested');

done_testing();

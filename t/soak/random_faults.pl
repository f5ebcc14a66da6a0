# Test copies, routed streams, splits, compares and cutovers under random load, DDL and faults.
# "make soak" sets the duration and the seed.  The parts are in t/lib/TandemTest/Soak.

use strict;
use warnings;

use List::Util qw(sum0);
use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(wait_for_no_processes);
use TandemTest::Streams qw(leftovers);
use TandemTest::Soak::Setup
  qw(set_up_clusters database cluster_names server count tally @DESTINATIONS);
use TandemTest::Soak::Rounds qw(start_stream play_round);

my $MINUTES = $ENV{TANDEM_SOAK_MINUTES} // 1;
my $SEED = $ENV{TANDEM_SOAK_SEED} // 1;
my $COMMAND = "make soak MINUTES=$MINUTES SEED=$SEED";
my $start = time;
my $rounds = 0;

# A busy machine must not make a short run check less.
my $MIN_ROUNDS = 4;

sub soak
{
	my $reported = 0;

	start_stream();
	do
	{
		my $minute = int((time - $start) / 60);

		diag("minute $minute: $rounds rounds") if $minute > $reported;
		$reported = $minute;
		$rounds++;
		play_round();
	} while (time - $start < 60 * $MINUTES || $rounds < $MIN_ROUNDS);
	return 1;
}

sub show_tally
{
	for my $heading ('rounds', 'schema changes', 'faults', 'checks', 'outcomes')
	{
		my $counts = tally()->{$heading} // {};
		my $total = $heading eq 'outcomes' ? '' : sum0(values %$counts) . ' ';

		diag("$total$heading: " . join ', ', map { "$_ $counts->{$_}" } sort keys %$counts);
	}
	return;
}

diag($COMMAND);
set_up_clusters();
srand $SEED;

my ($host, $source) = map { database($_) } qw(host source);
my $lasted = eval { soak() };

if (!ok($lasted, 'every round passes its checks'))
{
	diag("round $rounds: $@");
	diag(
		$host->attempt(
			'TABLE tandem.destinations; SELECT * FROM tandem.jobs ORDER BY job_id DESC LIMIT 3')
		  ->{out});
}

if ($lasted)
{
	my $moves = $host->query(
		q{SELECT action || CASE WHEN automatic THEN ' by itself' ELSE ' by hand' END
		    FROM tandem.split_merge WHERE status = 'done'}
	);

	count(outcomes => $_) for split /\n/, $moves;
	count(outcomes => 'rows written', $source->query('SELECT sum(changes) FROM checksum'));
	same_data($source, database('whole'), rows_only => 1);

	$host->query(q{SELECT tandem.drop_stream('s')});
	wait_for_no_processes(map { server($_) } cluster_names());
	is(join('', map { leftovers(database($_)) } 'source', 'copied', @DESTINATIONS),
		'', 'no process, slot, publication or position is left');
}

show_tally();
diag("To repeat it: $COMMAND") if !Test::More->builder->is_passing;
done_testing();

# Test that a stream follows random DDL on every kind of object, statement by statement and in
# backlogs.  After each catch_up the dumps and the rows must be equal.  SEED chooses the DDL, and
# ROUNDS says how many streams are tried.

use strict;
use warnings;

use TandemTest;
use TandemTest::RandomDdl
  qw(new_playground new_round mutate stream_faults follower_faults stream_history);
use Test::More;

my $first = $ENV{SEED} // 1;
my $rounds = $ENV{ROUNDS} // 2;
my $playground = new_playground(wal_level => 'logical');
my ($host, $source, $target) = @$playground{qw(host source target)};

for my $seed ($first .. $first + $rounds - 1)
{
	my ($faults, @ddl) = ('');

	new_round($playground);
	$host->query(q{SELECT tandem.create_stream('s', source => 'source', full_identity => true)});
	$host->query(q{SELECT tandem.add_destination('s', 'target', copy => false)});

	# Each step has some transactions, with so many statements.  The even ones are backlogs.
	my @steps = ([ 4, 4, 4, 4 ], [1], [ 12, 1, 12 ], [ (1) x 8 ]);

	for my $step (0 .. $#steps)
	{
		push @ddl, "-- step $step";
		$host->query(q{SELECT tandem.pause_stream('s')}) if $step % 2 == 0;
		push @ddl, mutate($source, 1000 * $seed + @ddl, $_) for @{ $steps[$step] };
		$host->query(q{SELECT tandem.resume_stream('s')}) if $step % 2 == 0;
		last if $faults = stream_faults($host) || follower_faults($source, $target);
	}
	is($faults, '', "seed $seed: the target follows")
	  or note(join "\n", @ddl, stream_history($host));
	$host->query(q{SELECT tandem.drop_stream('s')});
}

done_testing();

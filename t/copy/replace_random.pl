# Test if_exists => 'replace' after random DDL on the source.  A call that is refused must change
# nothing.  After any other, the target must lack nothing.  SEED chooses the DDL, and ROUNDS says
# how often.

use strict;
use warnings;

use TandemTest;
use TandemTest::RandomDdl qw(new_playground new_round mutate contents);
use Test::More;

my $first = $ENV{SEED} // 1;
my $rounds = $ENV{ROUNDS} // 6;
my $playground = new_playground();
my ($host, $source, $target) = @$playground{qw(host source target)};
my $replaced = 0;

for my $seed ($first .. $first + $rounds - 1)
{
	new_round($playground);
	my $ddl = mutate($source, $seed, 4 + $seed % 17);
	my $before = contents($target, 'true');
	my $result =
	  $host->attempt(q{SELECT tandem.copy('target', source => 'source', if_exists => 'replace')});

	if (!$result->{ok})
	{
		note $result->{err};
		is_deeply(contents($target, 'true'), $before, "seed $seed: a refusal changes nothing")
		  or diag("$ddl\n$result->{err}");
		next;
	}
	$replaced++;

	# What the source has dropped or renamed stays, as the target's own.
	my $faults = $host->query(<<'SQL');
SELECT * FROM tandem.compare_schema('target', source => 'source') WHERE kind <> 'extra'
SQL
	my ($ours, $theirs) = map { contents($_, 'true') } $source, $target;

	$faults .= "$_ has other values\n"
	  for grep { $ours->{$_} ne ($theirs->{$_} // '') } keys %$ours;
	is($faults, '', "seed $seed: the target has the source's definitions and rows") or diag($ddl);
}
cmp_ok($replaced, '>', $rounds / 3, 'many calls are not refused');

done_testing();

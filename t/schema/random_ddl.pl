# Test that after random DDL on either node, or on both, a repair makes their dumps equal and keeps
# the target's values.  Half of the rounds begin with a repair that drops nothing extra.  Every
# other round runs a dry run's script instead.  If the target's rows do not fit the source's
# definitions, the repair must fail and change nothing; it must then succeed on empty tables.  SEED
# chooses the DDL, and ROUNDS says how often.

use strict;
use warnings;

use TandemTest;
use TandemTest::RandomDdl qw(new_playground new_round mutate definition_faults contents run_script);
use Test::More;

my $first = $ENV{SEED} // 1;
my $rounds = $ENV{ROUNDS} // 24;
my $playground = new_playground();
my ($host, $source, $target) = @$playground{qw(host source target)};
my $repaired_with_rows = 0;

sub repair
{
	my ($as_script) = @_;
	my $call = q{SELECT tandem.repair_schema('target', source => 'source', drop_extra => true};

	return $as_script
	  ? run_script($playground, "$call, dry_run => true)")
	  : $host->attempt("$call)");
}

# Returns what is wrong after a repair that may drop nothing extra.  It can fail on the rows, or
# because an extra object is in its way.
sub faults_without_drops
{
	my $columns = q{SELECT name, attname
		FROM fuzz.relation r JOIN pg_attribute ON attrelid = r.oid
		WHERE relkind IN ('r', 'p') AND attnum > 0 AND NOT attisdropped};
	my $before = $target->query($columns);
	my $result = $host->attempt(q{SELECT tandem.repair_schema('target', source => 'source')});
	my %after = map { $_ => 1 } split /\n/, $target->query($columns);

	return if $result->{sqlstate} =~ /^(?:2[23]|42P17)/ || $result->{err} =~ /HINT:.*drop_extra/;
	return $result->{err} if !$result->{ok};
	return if $result->{err} =~ /WARNING:.*cannot be reordered/;
	return (map { "$_ is gone" } grep { !$after{$_} } split /\n/, $before), $host->query(
		q{SELECT * FROM tandem.compare_schema('target', source => 'source')
		  WHERE kind <> 'extra' AND object_type <> 'type'});
}

sub empty_target
{
	return $target->query(
		q{SELECT 'TRUNCATE ' || string_agg(name::text, ', ') FROM fuzz.relation
		  WHERE relkind IN ('r', 'p') \gexec});
}

for my $seed ($first .. $first + $rounds - 1)
{
	my @sides = ([$source], [$target], [ $source, $target ])[ $seed % 3 ]->@*;
	my $as_script = $seed % 2;

	new_round($playground);
	my $ddl = join "\n", map {
		'-- on the ' . $sides[$_]->name . "\n" . mutate($sides[$_], 2 * $seed + $_, 4 + $seed % 17)
	} 0 .. $#sides;
	my @faults = $seed % 4 < 2 ? faults_without_drops() : ();
	my $before = contents($target, 'true');
	my $result = repair($as_script);
	my $after = contents($target, 'true');

	push @faults, map { "the values of $_ have changed" }
	  grep { exists $after->{$_} && $after->{$_} ne $before->{$_} } keys %$before;

	if ($result->{sqlstate} =~ /^2[23]/)
	{
		push @faults, 'a failed repair has changed the columns' if !eq_hash($before, $after);
		empty_target();
		$result = repair($as_script);
	}
	else
	{
		$repaired_with_rows++;
	}
	push @faults, $result->{ok} ? definition_faults($playground) : $result->{err};
	push @faults, $host->query(q{SELECT * FROM tandem.compare_schema('target', source => 'source')})
	  if $result->{ok};
	is(join('', @faults), '', "seed $seed: the dumps are equal after the repair")
	  or diag("$ddl\n-- the repair\n$result->{out}");
}
cmp_ok($repaired_with_rows, '>', $rounds / 3, 'many repairs have had rows to keep');

done_testing();

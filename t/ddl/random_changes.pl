# Test that a stream follows random changes of tables amid writes, while it or one of its two
# destinations is paused at random.  The plain destination must end with the source's rows and dump.
# The other is routed and masked.  It must end with its own rows, and neither its audit triggers nor
# its WAL may ever see a secret or another node's row.  SEED chooses the changes, and ROUNDS says
# how many streams are tried.

use strict;
use warnings;

use TandemTest;
use TandemTest::RandomDdl qw(stream_faults follower_faults stream_history);
use TandemTest::Routes    qw(routing_cluster arrived);
use TandemTest::Streams   qw(new_host);
use Test::More;

my $first = $ENV{SEED} // 1;
my $rounds = $ENV{ROUNDS} // 1;
my $cluster = routing_cluster();
my $far_cluster = new_cluster('far');
my ($source, $plain, $routed, $generator);
my $judged_rows = 0;

sub start_stream
{
	my ($seed) = @_;

	$source = new_host($cluster, "source_$seed");
	$plain = new_database($cluster, "plain_$seed");
	$routed =
	  new_database($far_cluster, "routed_$seed")->run_files('t/lib/TandemTest/RandomDdl/audit.sql');
	$generator = $source->session;
	$generator->query('\include t/lib/TandemTest/RandomDdl/churn.sql');
	$generator->query(
		sprintf <<'SQL', map { TandemTest::Psql::literal($_->conninfo) } $plain, $routed);
SELECT tandem.add_node('plain', %s, node_group => 'everything');
SELECT tandem.add_node('routed', %s, 'north', 'stores');
SELECT pg_temp.guard(t) FROM unnest('{account, journal, event, base}'::regclass[]) t;
SELECT tandem.create_stream('s', full_identity => true);
SELECT tandem.add_destination('s', 'plain', workers => 1);
SELECT tandem.add_destination('s', 'routed', workers => 1);
SQL
	return;
}

# Calls a function of the stream, and notes that among the generator's statements.
sub call
{
	my ($sql) = @_;

	return $generator->query("$sql; INSERT INTO done (sql) VALUES (\$call\$$sql\$call\$)");
}

# Returns what is wrong with the routed destination, or an empty string.
sub routed_faults
{
	my @tables = map { [ split /[|]/ ] } split /\n/,
	  $generator->query('SELECT * FROM pg_temp.expectations()');
	my $rows_of = sub {
		my ($side) = @_;

		return join '', map { "SELECT '$_->[0]', q FROM ($_->[$side]) q;" } @tables;
	};
	my @expected = split /\n/, $source->query($rows_of->(1));
	my $found = $routed->attempt($rows_of->(2));

	$judged_rows += @expected;
	return $found->{err} if !$found->{ok};
	return join '', $routed->query('TABLE audit.arrival'),
	  TandemTest::SameData::compare_lines('routed', \@expected, [ split /\n/, $found->{out} ]);
}

sub faults
{
	return stream_faults($source) || follower_faults($source, $plain) || routed_faults();
}

# Makes some changes, perhaps during a pause, and returns the faults that they lead to.
sub run_step
{
	my ($seed) = @_;
	my $paused = (undef, 'NULL', 'NULL', q{'plain'}, q{'routed'})[ rand 5 ];

	call("SELECT tandem.pause_stream('s', $paused)") if defined $paused;
	$generator->query(sprintf 'CALL pg_temp.churn(%d, %d)', 10 * $seed + $_, 1 + rand 5) for 1 .. 3;
	$generator->query('SELECT pg_temp.restore_names()') if rand() < 0.7;
	call("SELECT tandem.resume_stream('s', $paused)") if defined $paused;
	return faults();
}

# Releases the new tables and columns, as a user would.
sub release
{
	$generator->query('SELECT pg_temp.restore_names()');
	call("BEGIN; $_ COMMIT") for split /\n/, $generator->query('SELECT pg_temp.releases()');
	return;
}

for my $seed ($first .. $first + $rounds - 1)
{
	my $faults = '';

	srand $seed;
	start_stream($seed);
	for my $step (1 .. 3)
	{
		call("SELECT 'step $step'");
		last if $faults = run_step(10 * $seed + $step);
		next if $step < 3 && rand() < 0.5;
		release();
		last if $faults = stream_faults($source);
	}
	is($faults || faults(), '', "seed $seed: both destinations follow")
	  or note($generator->query('SELECT sql FROM done ORDER BY number; TABLE tandem.withheld'),
		"\n", stream_history($source));
	$generator->query(q{SELECT tandem.drop_stream('s')});
	$generator->finish;
}
is(arrived($routed, qr/SECRET|ELSEWHERE/), '', 'no secret and no foreign row has ever arrived');
cmp_ok($judged_rows, '>', 10 * $rounds, 'the routed destination has had rows to judge');

$routed->query('CREATE TABLE probe (v text); INSERT INTO probe VALUES ($$SECRET$$)');
is($routed->query(q{SELECT * FROM audit.arrival WHERE name = 'probe'}),
	'probe|(SECRET)', 'the audit would have noticed one');

done_testing();

# Test fifty destinations on a server with default limits.  Twenty of them go down and come back
# at random.

use strict;
use warnings;

use List::Util qw(shuffle);
use Test::More;

use TandemTest;
use TandemTest::Streams qw(new_host);
use TandemTest::Split   qw(slots_of wait_for_one_slot take_down bring_up);

my $seed = $ENV{SEED} // 6;

note "seed $seed";
srand $seed;

my $home = new_cluster('home', wal_level => 'logical');
my $away = new_cluster('away');
my $tables =
  'CREATE TABLE total (id int PRIMARY KEY, n int);
   INSERT INTO total VALUES (1, 0); CREATE TABLE entry (n int)';
my $source = new_host($home, 'source', $tables);

new_database($away, 'store')->query($tables);

my @targets = map { new_database($away, "store$_", 'TEMPLATE store') } 1 .. 50;

$source->query(
	q{SELECT tandem.create_stream('s', split_after => '2 s',
	    merge_within => '1 s', full_identity => true)}
);
$source->query(
	join '',
	map {
		sprintf
		  q{SELECT tandem.add_node('%1$s', %2$s);
		    SELECT tandem.add_destination('s', '%1$s', copy => false);},
		  $_->name,
		  literal($_->conninfo)
	} @targets);

sub write_rows
{
	return $source->query('UPDATE total SET n = n + 1; INSERT INTO entry SELECT n FROM total;' x 3);
}

my @flaky = (shuffle @targets)[ 0 .. 19 ];
my %down;

# In the first round all twenty go down.
for my $round (1 .. 4)
{
	my @flipped = grep { $round == 1 || rand() < 0.5 } @flaky;
	my @coming = grep { $down{ $_->name } } @flipped;
	my @going = grep { !$down{ $_->name } } @flipped;

	write_rows();
	take_down(@going) if @going;
	bring_up(@coming) if @coming;
	delete $down{ $_->name } for @coming;
	$down{ $_->name } = 1 for @going;
	write_rows();

	my $names = literal('{' . join(',', keys %down) . '}');
	my $mark = $source->query(q{SELECT pg_logical_emit_message(true, 'test', '')});

	$source->wait_for(<<"SQL");
SELECT bool_and(CASE WHEN target = ANY ($names) THEN is_split
  OR error ~ 'waiting for a replication slot' ELSE applied_lsn >= '$mark' END)
  FROM tandem.destinations
SQL
	cmp_ok(slots_of($source), '<=', 8,
		"round $round: those that are up are current, and two slots are spare");
}
is( $source->query(
		q{SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'pg_tandem capture'}),
	1,
	'one process feeds them all');

bring_up(@flaky);
write_rows();
$source->query(
	q{SELECT tandem.catch_up('s', timeout => '150 s');
	  SELECT tandem.alter_stream('s', split_after => '0', merge_within => '5 s')}
);
wait_for_one_slot($source);
write_rows();
$source->query(q{SELECT tandem.catch_up('s', timeout => '150 s')});

my $ROWS = 'SELECT (SELECT array_agg(t) FROM total t), (SELECT array_agg(n ORDER BY n) FROM entry)';
my $expected = $source->query($ROWS);

is_deeply([ map { $_->name } grep { $_->query($ROWS) ne $expected } @targets ],
	[], 'all end equal, on one slot');
is($source->query(q{SELECT count(*) FROM tandem.split_merge WHERE status = 'failed'}),
	0, 'no split has failed');

done_testing();

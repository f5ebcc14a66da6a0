# Test that a destination that is split off repeatedly must stay caught up for longer each time
# before it is merged.  Only lower bounds on the times are tested, so a slow machine cannot fail
# the test.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(new_target);
use TandemTest::Streams qw(new_host is_in_sync);
use TandemTest::Split   qw(wait_for_split);

my $cluster = new_cluster('main', wal_level => 'logical');
my $table = 'CREATE TABLE item (id serial PRIMARY KEY)';
my $source = new_host($cluster, 'source', $table);
my ($flapping, $steady) = map { new_target($source, $cluster, $_, $table) } qw(flapping steady);

$source->query(<<'SQL');
SELECT tandem.create_stream('s', split_after => '0', merge_within => '0');
SELECT tandem.add_destination('s', 'flapping', copy => false),
  tandem.add_destination('s', 'steady', copy => false)
SQL

# Has the destination split off and merged back.  Returns for how many seconds it could have been
# merged and was not, and whether it was split off within a minute of its previous merge.
sub flap
{
	my $locker = $flapping->session;

	$locker->query('BEGIN; LOCK item');
	$source->query(
		q{INSERT INTO item DEFAULT VALUES; SELECT tandem.catch_up('s', 'steady', '150 s')});
	$flapping->wait_for(
		q{SELECT count(*) > 0 FROM pg_locks WHERE relation = 'item'::regclass AND NOT granted});
	$source->query(
		q{SELECT tandem.alter_stream('s', split_after => '100 ms', merge_within => '0')});
	$source->wait_for(q{SELECT is_split FROM tandem.destinations WHERE target = 'flapping'});
	$locker->finish;

	my $since = $source->query(<<'SQL');
SELECT tandem.catch_up('s', timeout => '150 s') \gset
SELECT clock_timestamp();
SELECT tandem.alter_stream('s', split_after => '0', merge_within => '1 min') \gset
SQL

	wait_for_split($source);
	return split /[|]/, $source->query(<<"SQL");
SELECT extract(epoch FROM happened_at - '$since'),
  lag(happened_at) OVER w - lag(happened_at, 2) OVER w < '50 s'
  FROM tandem.split_merge
    WHERE target = 'flapping' WINDOW w AS (ORDER BY happened_at) ORDER BY happened_at DESC LIMIT 1
SQL
}

my $least = 1;

for my $merge (qw(first second third))
{
	my ($seconds, $relapsed) = flap();

	$least = ($relapsed // '') eq 't' ? 2 * $least : 1;
	cmp_ok($seconds, '>=', $least, "its $merge merge waits for $least s");
}
is_in_sync($source, $source, $flapping, 'it has missed nothing');

done_testing();

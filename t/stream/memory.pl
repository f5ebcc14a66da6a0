# Test that a stream's worker and a repair hold only a small part of the data that passes through
# them.  t/copy/memory.pl tests the same for a copy.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(block_inserts wait_until_blocked unblock);
use TandemTest::Streams qw(catch_up new_host);
use TandemTest::Memory  qw(memory_is_unmeasurable private_memory);
use TandemTest::Routes  qw(routing_cluster new_store);

plan skip_all => memory_is_unmeasurable() if memory_is_unmeasurable();

my $ROWS = 2000;
my $TABLES =
  'CREATE TABLE shelf (id int PRIMARY KEY, store text);
   CREATE TABLE item (id int PRIMARY KEY, shelf int, body text);';
my $source = new_host(routing_cluster(), 'source', $TABLES . <<'SQL');
INSERT INTO shelf VALUES (1, 'south');
SELECT tandem.route_by_column('stores', '{shelf}', 'store'),
  tandem.route_by_parent('stores', '{item}', 'shelf', '{shelf}');
SQL
use_fast_compression($source->cluster);

my $whole = new_store($source, 'whole', 'whole', 'everything');
my $north = new_store($source, 'north', 'north');

$_->query($TABLES) for $whole, $north;
$source->query(<<'SQL');
SELECT tandem.create_stream('s', full_identity => true, split_after => '0'),
  tandem.set_batching('s', max_bytes => '1 MB');
SELECT tandem.add_destination('s', name, workers => 1) FROM unnest('{whole,north}'::text[]) name
SQL

# Tests that when the last of 100 MB of rows reaches the target, no process has 48 MB of its own.
sub stays_small
{
	my ($target, $sql, $name) = @_;
	my $blocker = block_inserts($target, 'item', "NEW.id = $ROWS");
	my $call = $source->background($sql);

	wait_until_blocked($target);

	my @pids = split /\n/,
	  $source->query(
		q{SELECT pid FROM pg_stat_activity WHERE backend_type IN ('pg_tandem capture',
		    'pg_tandem coordinator', 'pg_tandem worker')}
	  );
	my $memory = private_memory(@pids);

	unblock($blocker);
	$call->finish;
	catch_up($source);
	note "$name: $memory kB";
	cmp_ok($memory, '<', 48 * 1024, $name);
	is( $target->query('DROP TRIGGER blocker ON item; SELECT sum(octet_length(body)) FROM item'),
		50_000 * $ROWS,
		'... and all arrives');
	return;
}

stays_small(
	$whole,
	"INSERT INTO item SELECT n, 1, repeat('x', 50000) FROM generate_series(1, $ROWS) n",
	'one transaction is streamed');
stays_small($north, q{UPDATE shelf SET store = 'north'}, 'one change moves all the rows');
$whole->query('TRUNCATE item');
stays_small(
	$whole,
	q{SELECT tandem.repair(job_id)
	    FROM tandem.compare('whole', max_differences => 1, rechecks => 0, workers => 1)},
	'all are repaired');

done_testing();

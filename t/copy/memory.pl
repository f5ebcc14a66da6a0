# Test that the memory of a copy's processes does not grow with the amount of data, even when the
# target is slower than the source.

use strict;
use warnings;

use TandemTest;
use TandemTest::Jobs   qw(new_target start_copy block_inserts wait_until_blocked unblock);
use TandemTest::Memory qw(memory_is_unmeasurable private_memory);
use Test::More;

plan skip_all => memory_is_unmeasurable() if memory_is_unmeasurable();

my $cluster = new_cluster('main');
my $source = new_database($cluster, 'source');
my $items = 'CREATE UNLOGGED TABLE items (id int, note text);';

$source->query("CREATE EXTENSION pg_tandem; $items");

# The largest private memory among the job's processes, in kB, when the target has come to a row.
sub memory_at
{
	my ($name, $row, $settled) = @_;
	my $target = new_target($source, $cluster, $name, $items);
	my $blocker = block_inserts($target, 'items', "NEW.id = $row");
	my $job = start_copy($source, $target, 'workers => 1');

	wait_until_blocked($target);
	$source->wait_for($settled) if $settled;

	my @pids = split /\n/,
	  $source->query(q{SELECT pid FROM pg_stat_activity WHERE backend_type LIKE 'pg\_tandem%'});
	my $memory = private_memory(@pids);

	unblock($blocker);
	$source->query("SELECT tandem.wait($job)");
	return $memory;
}

$source->query(q{INSERT INTO items SELECT n, repeat('x', 100) FROM generate_series(1, 10000) n});
my $small = memory_at('small', 10_000);
cmp_ok($small, '>', 0, 'the memory can be read');

$source->query(
	q{INSERT INTO items SELECT n, repeat('x', 100) FROM generate_series(10001, 600000) n});
cmp_ok(memory_at('large', 600_000), '<', $small + 8192, 'sixty times the rows take no more memory');
cmp_ok(
	memory_at(
		'stalled', 1, q{SELECT count(*) > 0 FROM pg_stat_activity WHERE wait_event = 'ClientWrite'}
	),
	'<',
	$small + 8192,
	'a target that stalls makes the source wait');

done_testing();

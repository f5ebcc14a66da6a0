# Test that a smart shutdown of the source, which terminates no session, completes while the
# destinations are blocked.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(new_target block_inserts wait_until_blocked unblock);
use TandemTest::Streams qw(new_host is_in_sync);

my $home = new_cluster('home', max_worker_processes => 16);
my $shop = new_cluster('shop', wal_level => 'logical');
my $host = new_host($home, 'host', '');
my $source =
  new_target($host, $shop, 'shop', 'CREATE TABLE item (id serial PRIMARY KEY, note text)');
my @targets = map { new_target($host, $home, $_) } qw(whole routed);

# A router's queries have a session of their own.
$host->query(<<'SQL');
SELECT tandem.alter_node('whole', node_group => 'everything'),
  tandem.alter_node('routed', external_id => '1', node_group => 'stores');
SELECT tandem.route_by_filter('stores', '{item}', 'id > 0', source => 'shop');
SELECT tandem.create_stream('s', source => 'shop', split_after => '0');
SELECT tandem.set_batching('s', max_bytes => '1 MB');
SELECT tandem.add_destination('s', 'whole');
SELECT tandem.add_destination('s', 'routed')
SQL

my @blockers = map { block_inserts($_, 'item', 'true') } @targets;

$source->query('INSERT INTO item DEFAULT VALUES');
wait_until_blocked($_) for @targets;

# This is more than the worker keeps, so that it stops reading.
$source->query(q{INSERT INTO item (note) SELECT repeat('x', 10000) FROM generate_series(1, 1000)});
ok($shop->stop('smart'), 'the source shuts down');
unblock($_) for @blockers;
$shop->start;
$source->query('DELETE FROM item WHERE id > 10');
is_in_sync($host, $source, $_, 'destination ' . $_->name . ' loses nothing') for @targets;

done_testing();

# Test a crash after a merge is committed and before the clone's slot is dropped.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(new_target);
use TandemTest::Streams qw(new_host is_in_sync);
use TandemTest::Split   qw(wait_for_one_slot);

my $cluster = new_cluster('main', wal_level => 'logical', shared_preload_libraries => 'pg_tandem');
my $source = new_host($cluster, 'source', 'CREATE TABLE entry (n serial)');
my $target = new_target($source, $cluster, 'moved');
my $ADD_ROW = 'INSERT INTO entry DEFAULT VALUES';

$source->query(<<'SQL');
SELECT tandem.create_stream('s', split_after => '0', merge_within => '0', full_identity => true);
SELECT tandem.add_destination('s', 'moved');
SELECT tandem.split('s', 'moved')
SQL
$source->query($ADD_ROW);

# Whoever drops a slot by SQL waits for the locker.
my $locker = $source->session;

$locker->query(<<'SQL');
ALTER FUNCTION pg_drop_replication_slot RENAME TO plain_drop_slot;
CREATE FUNCTION pg_catalog.pg_drop_replication_slot(name) RETURNS void LANGUAGE sql
  AS 'SELECT pg_advisory_xact_lock_shared(1); SELECT plain_drop_slot($1)';
SELECT pg_advisory_lock(1)
SQL

my $call = $source->background(q{SELECT tandem.merge('s', 'moved')});

$source->wait_for('SELECT NOT is_split FROM tandem.destinations');
$source->query($ADD_ROW);
is($source->query('SELECT count(*) FROM pg_get_replication_slots()'),
	2, q{the merge is committed, and the clone's slot is still there});

$cluster->stop('immediate');
$_->finish for $locker, $call;
$cluster->start;
ok(wait_for_one_slot($source), 'the next worker drops it');
$source->query($ADD_ROW);
is_in_sync($source, $source, $target, 'and each row arrives once');

done_testing();

# Test that a stream's functions name the session that blocks their destination, and do not hang
# on a lock of their own caller.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(new_target);
use TandemTest::Streams qw(new_host is_in_sync);

my $cluster = new_cluster('main', wal_level => 'logical');
my $TABLE = 'CREATE TABLE item (id serial PRIMARY KEY)';
my $host = new_host($cluster, 'host', $TABLE);
my ($source, $other) = map { new_target($host, $cluster, $_, $TABLE) } qw(shop other);

$host->query(<<'SQL');
SELECT tandem.create_stream('s', source => 'shop', split_after => '0', merge_within => '0');
SELECT tandem.add_destination('s', target, copy => false)
  FROM unnest('{local,other}'::text[]) target
SQL

# Returns a session whose lock keeps a change from the host's own table.
sub block
{
	my $locker = $host->session;

	$host->query(q{SELECT tandem.catch_up('s')});
	$locker->query('BEGIN; LOCK item IN SHARE MODE');
	$source->query('INSERT INTO item DEFAULT VALUES');
	$host->wait_for(
		q{SELECT count(*) FROM pg_locks WHERE relation = 'item'::regclass AND NOT granted}, 1);
	return $locker;
}

# Does the same with that destination split off and behind the first capture's slot.
sub block_merge
{
	$host->query(q{SELECT tandem.split('s', 'local')});

	my $locker = block();
	my $lsn = $source->query(q{SELECT pg_logical_emit_message(true, 'test', '')});

	$host->wait_for(<<"SQL");
SELECT tandem.catch_up('s', 'other') IS NOT NULL AND confirmed_flush_lsn > '$lsn'
  FROM tandem.destinations JOIN pg_replication_slots ON slot_name = capture WHERE target = 'other'
SQL
	return $locker;
}

sub refuses_own
{
	my ($locker, $call) = @_;

	like($locker->submit("SELECT tandem.$call")->finish->{err},
		qr/40P01.*COMMIT/s, "$call does not wait for its caller");
	return $host->wait_for(q{SELECT count(*) FROM tandem.jobs WHERE state = 'running'}, 0);
}

refuses_own(block(), $_)
  for q{catch_up('s')}, q{cutover('s', 'local')}, q{compare('local', source => 'shop')};

my $locker = block_merge();
my $pid = $locker->query('SELECT pg_backend_pid()');
my $merge = $host->background(q{SELECT tandem.merge('s', 'local')});

ok($merge->wait_for_message(qr/NOTICE.*merge is waiting for destination "local".*process $pid /s),
	'a merge names anybody else');
is($host->query(q{SELECT is_split FROM tandem.destinations WHERE target = 'local'}),
	't', '... and waits');
$locker->finish;
ok($merge->finish->{ok}, '... until the lock is gone');
$host->query(q{SELECT tandem.catch_up('s')});
ok($source->wait_for('SELECT count(*) FROM pg_stat_replication', 1),
	'then one WAL sender serves both destinations');
refuses_own(block_merge(), q{merge('s', 'local')});
$host->query(q{SELECT tandem.catch_up('s')});
is($host->query('SELECT count(*) FROM item'), 5, 'nothing was lost');

ok( block()->submit(
		q{SELECT tandem.pause_stream('s'), tandem.resume_stream('s'),
		    tandem.drop_destination('s', 'local')}
	)->finish->{ok},
	'the caller can pause, resume and drop the destination that it blocks');
is_in_sync($host, $source, $other, 'the other goes on');

# The load of one new table waits for a type of its name, and that of another for the first.
$locker = $other->session;
$locker->query('BEGIN; CREATE TYPE first AS ENUM ()');
$source->query('CREATE TABLE first (id int PRIMARY KEY)');
$other->wait_for(q{SELECT count(*) FROM pg_locks WHERE locktype = 'transactionid' AND NOT granted},
	1);
$source->query('CREATE TABLE second (id int PRIMARY KEY)');

# The call's session rests between its looks at the tables, and not within one.
my $LOOKED =
  q{FROM pg_stat_activity WHERE datname = 'shop' AND state = 'idle'
      AND query ~ 'pg_publication_rel' AND now() - state_change > '1.2 s'};
my $since = $host->query('SELECT now()');
my $call = $host->background(q{SELECT tandem.catch_up('s', timeout => '150 s')});

$source->wait_for("SELECT count(*) > 0 $LOOKED AND backend_start > '$since'");
$source->query('DROP TABLE second');
$locker->finish;
is($call->finish->{err}, '', 'catch_up does not wait for a table that is dropped meanwhile');

done_testing();

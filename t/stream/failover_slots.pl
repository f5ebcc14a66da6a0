# Test that a stream goes on without a resync when a standby of its source is promoted.
# failover_losses.pl has the cases in which it must not.

use strict;
use warnings;

use IPC::Run;
use Test::More;

use TandemTest;
use TandemTest::Alerts  qw(alert_queries);
use TandemTest::Backups qw(on_cluster wait_for_replay);
use TandemTest::FailoverSlots
  qw(skip_all_before_17 configure follow new_syncing_standby list_hosts hurry_until readiness);
use TandemTest::Jobs qw(new_target last_job block_inserts block_tasks wait_until_blocked unblock);
use TandemTest::Streams qw(new_host catch_up wait_for_state is_in_sync leftovers);

skip_all_before_17();

my $LEDGER = 'CREATE TABLE ledger (n serial, amount int);';
my $SLOTS = q{FROM pg_replication_slots WHERE slot_type = 'logical'};
my $LOADS = q{SELECT count(*) FROM tandem.jobs WHERE kind = 'copy' AND target = };

# One stream is run by a third server, and another by the source's own.
my $third = new_cluster('third', max_worker_processes => 24);
my $host = new_host($third, 'host', '');
my $source = new_target(
	$host, new_cluster('first', wal_level => 'logical'), 'shop', "$LEDGER
	CREATE TABLE account (id int PRIMARY KEY, balance int);
	INSERT INTO account SELECT n, 0 FROM generate_series(1, 100) n;
	CREATE TABLE price (id int PRIMARY KEY, cents int);
	INSERT INTO price VALUES (1, 5);
	CREATE TABLE memo (id int PRIMARY KEY, note text);
	INSERT INTO memo VALUES (1, 'kept')");
my ($live, $parked) = map { new_target($host, $third, $_) } qw(live parked);
my $own_host = new_host($source->cluster, 'own', $LEDGER);
my $own_target = new_target($own_host, $third, 'adopted');

$host->query(
	q{SELECT tandem.create_stream('s', source => 'shop', full_identity => true, split_after => '0');
	  SELECT tandem.add_destination('s', 'live', workers => 1);
	  SELECT tandem.add_destination('s', 'parked', workers => 1)}
);
$own_host->query(
	q{SELECT tandem.create_stream('s', full_identity => true);
	  SELECT tandem.add_destination('s', 'adopted', workers => 1)}
);

my $SCRIPT = PostgreSQL::Test::Utils::tempdir() . '/transfer.sql';
PostgreSQL::Test::Utils::append_to_file($SCRIPT, <<'SQL');
\set id random(1, 100)
BEGIN;
UPDATE account SET balance = balance + 1 WHERE id = :id;
INSERT INTO ledger (amount) VALUES (:id);
END;
SQL

my $load;

# Starts to write to the source, and waits until that arrives.
sub start_load
{
	my $rows = $source->query('SELECT count(*) FROM ledger');

	$load = IPC::Run::start([ qw(pgbench -n -c 2 -R 200 -T 900 -f), $SCRIPT, $source->conninfo ],
		'>&', \my $said);
	return $live->wait_for("SELECT count(*) > $rows + 50 FROM ledger");
}

END { $load->kill_kill if $load }

sub wait_for_readiness
{
	my ($expected, $name, @standbys) = @_;

	hurry_until(
		sub { "$expected, not " . readiness($host) },
		sub { readiness($host) eq $expected },
		$source, @standbys);
	return pass($name);
}

# The flag.
is($source->query("SELECT count(*), bool_and(failover) $SLOTS"),
	'2|t', q{a stream's slot is a failover slot});
wait_for_readiness('live=f parked=f', 'which is not ready without a standby');

my $slot = $source->query("SELECT slot_name $SLOTS AND database = 'shop'");

$host->query(q{SELECT tandem.pause_stream('s')});
$source->with(replication => 'database')->query("ALTER_REPLICATION_SLOT $slot (FAILOVER false)");
$source->wait_for("SELECT bool_and(failover) $SLOTS");
pass('one that is not, as of version 0.1, becomes one even while the stream is paused');
$host->query(q{SELECT tandem.resume_stream('s')});

# Readiness.
my @standbys = map { new_syncing_standby($source, $_) } qw(second third_standby);

for my $standby (@standbys)
{
	hurry_until(
		'the slots to be synchronized',
		sub { $standby->query("SELECT count(*) $SLOTS AND NOT temporary") == 2 },
		$source, @standbys);
}
is( readiness($host),
	'live=f parked=f',
	'nor is it ready on a standby that the source does not list');
configure($source, synchronized_standby_slots => 'second, third_standby');
wait_for_readiness('live=? parked=?', 'that is unknown if the node does not name the standbys');
list_hosts($host, $source, @standbys);
wait_for_readiness('live=t parked=t', 'and known if it does');

my %alerts = alert_queries();

$host->wait_for($alerts{'A failover would need a resync'}, '');
pass(q{the manual's alert is silent then});

# A split, of which the standbys learn only when the others have got much further.
my @syncers =
  map { $_->query(q{SELECT pid FROM pg_stat_activity WHERE backend_type = 'slotsync worker'}) }
  @standbys;

END { kill 'CONT', @syncers }

$host->query(q{SELECT tandem.pause_stream('s', 'parked')});
kill 'STOP', @syncers;
$host->query(q{SELECT tandem.split('s', 'parked', merge_within => '0')});
$source->wait_for("SELECT count(*), bool_and(failover) $SLOTS", '3|t');
pass('the slot of a destination that is split off is a failover slot too');
wait_for_readiness('live=t parked=f', 'which is not ready until a standby has it');
$source->query(
	'ALTER TABLE price ALTER cents TYPE bigint USING cents * 100;
	 ALTER TABLE memo RENAME TO note; ALTER TABLE note RENAME note TO words');
for (1 .. 4)
{
	$source->query(q{INSERT INTO ledger (amount) VALUES (0); SELECT pg_log_standby_snapshot()});
	$host->query(q{SELECT tandem.catch_up('s', 'live')});
}
kill 'CONT', splice @syncers;
wait_for_readiness('live=t parked=t', 'the standbys get it although it is paused', @standbys);
hurry_until(
	'the first slot to be advanced',
	sub { $source->query("SELECT count(DISTINCT restart_lsn) $SLOTS AND database = 'shop'") == 2 },
	$source);
$_->wait_for("SELECT count(*) $SLOTS AND NOT temporary", 3) for @standbys;

# A load and a compare that are under way at the failover.
my $late = new_target($host, $third, 'late', $LEDGER);
my $blocker = block_inserts($late, 'ledger', 'true');
my $writer = $source->session;

$writer->query('BEGIN; SELECT pg_current_xact_id()');

my $adding = $host->background(
	q{SELECT tandem.add_destination('s', 'late', if_exists => 'truncate', workers => 1,
	    wait => false)}
);
$source->wait_for("SELECT count(*) $SLOTS AND temporary", 1);
is($source->query("SELECT failover $SLOTS AND temporary"),
	'f', q{a load's temporary slot is not a failover slot});
$writer->finish;
$adding->finish;
wait_until_blocked($late);

my $task_blocker = block_tasks($host, 'NEW.job_id > ' . last_job($host));
my $compare = $host->query(
	q{SELECT job_id FROM tandem.compare('live', source => 'shop', tables => '{price}',
	    wait => false)}
);

wait_until_blocked($host);

# The failover.  The standby that has received more is promoted, so that the other can follow it.
my $live_loads = $host->query("$LOADS 'live'");

start_load();
$own_host->query('INSERT INTO ledger (amount) VALUES (1)');
catch_up($own_host);
$own_host->query('INSERT INTO ledger (amount) VALUES (2)');
$source->cluster->stop('immediate');
$load->kill_kill;
$_->wait_for(q{SELECT count(*) FROM pg_stat_wal_receiver WHERE status = 'streaming'}, 0)
  for @standbys;

my %received = map { $_ => $_->query(q{SELECT pg_last_wal_receive_lsn() - '0/0'}) } @standbys;

($source, my $standby) = sort { $received{$b} <=> $received{$a} } @standbys;
configure($source, synchronized_standby_slots => $standby->cluster->name);
$source->cluster->promote;
unblock($_) for $blocker, $task_blocker;

my $absent = $standby->cluster->name;

$host->wait_for(
	qq{SELECT state, error ~ 'until a standby uses slot "$absent".*synchronized_standby_slots'
	     FROM tandem.destinations WHERE target = 'live'}, 'retrying|t');
pass('the stream says when it is waiting for a standby');
wait_for_readiness('late=f live=f parked=f', 'and is not ready then');
follow($standby, $source);
start_load();
$load->kill_kill;
$source->wait_for(q{SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pgbench'}, 0);
is_in_sync($host, $source, $live, 'it goes on from the promoted standby, with each row once');
wait_for_state($host, $live, 'streaming');
$host->wait_for("SELECT state FROM tandem.jobs WHERE job_id = $compare", 'failed');
pass('a compare that was under way fails');
wait_for_state($host, $late, 'streaming');
is_in_sync($host, $source, $late, 'a load that was under way is finished by itself');

$own_host = on_cluster($own_host, $source->cluster);
$own_host->query(q{INSERT INTO ledger (amount) VALUES (3); SELECT tandem.adopt_stream('s')});
is_in_sync($own_host, $own_host, $own_target, q{a stream of the source's own goes on once adopted});
is($own_host->query("$LOADS 'adopted'"), 1, 'with no resync');

$own_host->query(q{SELECT tandem.drop_stream('s')});
hurry_until(
	'the standby to drop the slot',
	sub { $standby->query("SELECT count(*) $SLOTS AND database = 'own'") == 0 },
	$source, $standby);
is(leftovers(on_cluster($own_host, $standby->cluster)),
	'', 'a stream that is dropped leaves nothing on the standby');

# A second failover, while the former primary is still running.
wait_for_readiness('late=t live=t parked=t', 'the stream is ready for another failover', $standby);
wait_for_replay($source, $standby->cluster);
configure($standby, synchronized_standby_slots => '');
$standby->cluster->promote;
$source = $standby;
list_hosts($host, $source);
$host->query(q{SELECT tandem.resume_stream('s', 'parked')});
$source->query(q{INSERT INTO note VALUES (2, 'new'); INSERT INTO ledger (amount) VALUES (7)});
$live->wait_for('SELECT count(*) FROM note', 2);
is_in_sync($host, $source, $live, 'it leaves a former source that is still running');
is($host->query("$LOADS 'live'"), $live_loads, 'neither failover has taken a resync');
is_in_sync($host, $source, $parked, 'a split destination that was paused through both goes on');
is( $host->query(
		q{SELECT string_agg(object, ' ') FROM tandem.schema_changes
                   WHERE target = 'parked' AND method = 'resync' AND statement IS NULL}),
	'table public.price',
	'it resyncs only the table whose values a schema change in its backlog has converted');
is($parked->query(q{SELECT to_regclass('memo') IS NULL}), 't', 'and follows a rename there');

done_testing();

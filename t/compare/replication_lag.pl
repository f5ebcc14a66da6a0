# Test that replication lag and rows that keep changing are not reported as differences, and that
# a repair does not break a subscription.

use strict;
use warnings;

use TandemTest;
use TandemTest::Compare qw(compare_call verdict repair);
use TandemTest::Jobs qw(new_target last_job messages_of block_inserts wait_until_blocked unblock);
use TandemTest::Streams qw(new_host);
use Test::More;

my $tables = <<'SQL';
CREATE TABLE items (id int PRIMARY KEY, n int);
CREATE TABLE log (id int);
CREATE TABLE brake (id int PRIMARY KEY);
ALTER TABLE log REPLICA IDENTITY FULL;
SQL
my $rows =
  'INSERT INTO items SELECT generate_series(1, 100), 0;
   INSERT INTO log SELECT generate_series(1, 10);';
my $cluster = new_cluster(
	'main',
	wal_level => 'logical',
	wal_writer_delay => '10ms',
	wal_retrieve_retry_interval => '100ms');
my $source = new_host($cluster, 'source',
	"$tables $rows CREATE PUBLICATION everything FOR TABLE items, log, brake");
my $target = new_target($source, $cluster, 'target', $tables);

$source->query(q{SELECT pg_create_logical_replication_slot('follower', 'pgoutput')});
$target->query('CREATE SUBSCRIPTION follower CONNECTION '
	  . literal($source->conninfo)
	  . ' PUBLICATION everything WITH (create_slot = false)');
$target->wait_for(q{SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel});

my $serial = 1000;

sub write_source
{
	$serial++;
	return $source->query(
		"INSERT INTO items VALUES ($serial, 0);
		 UPDATE items SET n = n + 1 WHERE id = 50; INSERT INTO log VALUES ($serial)"
	);
}

# Blocks the subscription, and returns the blocker.
sub brake
{
	$target->query('DROP TRIGGER IF EXISTS blocker ON brake');

	my $blocker = block_inserts($target, 'brake', 'true');
	$source->query('INSERT INTO brake VALUES (' . ++$serial . ')');
	wait_until_blocked($target);
	return $blocker;
}

sub still_follows
{
	my ($name) = @_;

	write_source();
	$target->wait_for("SELECT count(*) FROM log WHERE id = $serial", 1);
	return same_data($source, $target, name => $name);
}

sub start
{
	my ($call) = @_;

	return $source->query("SELECT job_id FROM $call");
}

# Waits until the job asks a node how far it has come.
sub wait_for_polling
{
	my ($database) = @_;

	return $database->wait_for(
			q{SELECT count(*) > 0 FROM pg_stat_activity WHERE application_name LIKE 'pg\_tandem%'}
		  . q{ AND query ~ 'confirmed_flush_lsn|^SELECT pg_last_wal_replay_lsn'});
}

sub outcome
{
	my ($job) = @_;

	$source->query("SELECT tandem.wait($job)");
	return $source->query(
		"SELECT equal, missing, extra, changed, unsettled FROM tandem.comparisons
		   WHERE job_id = $job"
	);
}

my $blocker = brake();
write_source();
is(verdict($source, $target, 'rechecks => 0'), 'f|3|0|1|0', 'without rechecks, lag shows');
my $job = start(compare_call($target, 'wait => false'));
wait_for_polling($source);
unblock($blocker);
is(outcome($job), 't|0|0|0|0', 'with them, the compare waits for the subscription');

$target->query('DELETE FROM items WHERE id <= 3; DELETE FROM log WHERE id = 1');
$blocker = brake();
write_source();
$job = start(compare_call($target, 'wait => false'));
wait_for_polling($source);
unblock($blocker);
is(outcome($job), 'f|4|0|0|0', 'drift is told from lag');

# This compare takes rows that are on their way for missing.
$blocker = brake();
write_source();
is(verdict($source, $target, 'rechecks => 0'), 'f|7|0|1|0', 'drift and lag together');
$job = start('tandem.repair(' . last_job($source) . ', wait => false)');
wait_for_polling($source);
$source->query('DELETE FROM items WHERE id = 1; INSERT INTO items VALUES (1, 7)');
unblock($blocker);
is($source->query("SELECT state FROM tandem.wait($job)"),
	'done', 'a repair waits for the subscription');
is($source->query("SELECT inserted, updated, deleted FROM tandem.repairs WHERE job_id = $job"),
	'3|0|0', '... and writes only the drift');
still_follows('... so that the subscription goes on');

# The source inserts a row anew while the repair stands between two: one that it has inserted, or is
# about to.
for my $case ([ 10, 10 ], [ 20, 21 ])
{
	my ($first, $anew) = @$case;

	$target->query(
		"DROP TRIGGER IF EXISTS blocker ON items;
		 DELETE FROM items WHERE id IN ($first, $first + 1)"
	);
	verdict($source, $target);
	$blocker = block_inserts($target, 'items', "NEW.id = $first + 1 AND NEW.n = 0");
	$job = start('tandem.repair(' . last_job($source) . ', wait => false)');
	wait_until_blocked($target);
	$source->query("DELETE FROM items WHERE id = $anew; INSERT INTO items VALUES ($anew, 9)");
	$target->wait_for("SELECT n FROM items WHERE id = $anew", 9) if $anew != $first;
	unblock($blocker);
	is($source->query("SELECT state FROM tandem.wait($job)"),
		'done', "row $anew changes under the repair");
	like(messages_of($source, $job), qr/while they were being repaired/, '... which tries again');
	still_follows('... and jams nothing');
}

$target->query('DELETE FROM items WHERE id = 6');
verdict($source, 'local', q{source => 'target'});
$source->fails(
	'SELECT tandem.repair(' . last_job($source) . ')',
	'55000',
	qr/source "target" subscribes to table public\.items/,
	'a publisher is not repaired from its subscriber');
verdict($source, $target);
repair($source);

$target->query('ALTER SUBSCRIPTION follower DISABLE');
$source->wait_for('SELECT NOT active FROM pg_replication_slots');
write_source();
$source->fails(
	'SELECT ' . compare_call($target, 'fail_on_difference => true'),
	'22000',
	qr/may differ.*Rows unsettled: 3, in 2 of 3 tables/s,
	'fail_on_difference raises without a verdict');
my $result =
  $source->attempt('SELECT equal, missing, changed, unsettled FROM ' . compare_call($target));
is($result->{out}, '|0|0|3', 'behind a disabled subscription, rows are unsettled');
like($result->{err}, qr/WARNING.*not catching up/, '... with a warning');
is(repair($source), '0|0|0', '... and a repair leaves them alone');
verdict($source, $target, 'rechecks => 0');
$job = last_job($source);
$source->fails(
	"SELECT tandem.$_($job)",
	'55000',
	qr/subscription .* is not catching up/,
	"$_ does not run ahead of it") for qw(repair repair_script);
$target->query('ALTER SUBSCRIPTION follower ENABLE');
still_follows('once enabled, it goes on');

# The row changes before each look at it.
my $apart = new_target($source, $cluster, 'apart',
	'CREATE TABLE counters (id int PRIMARY KEY, n int); INSERT INTO counters VALUES (1, 0), (2, 0)'
);
$source->query(<<'SQL');
CREATE TABLE counters (id int PRIMARY KEY, n int);
INSERT INTO counters VALUES (1, 1), (2, 0);
CREATE FUNCTION count_up() RETURNS trigger
  LANGUAGE plpgsql AS 'BEGIN UPDATE public.counters SET n = n + 1 WHERE id = 1; RETURN NEW; END';
CREATE TRIGGER count_up BEFORE INSERT ON tandem.job_task FOR EACH ROW EXECUTE FUNCTION count_up();
SQL
is(verdict($source, $apart, q{tables => '{counters}'}, "rechecks => $_"),
	'|0|0|0|1', "a row under constant update is unsettled after $_ rechecks")
  for 1 .. 3;
$apart->query('UPDATE counters SET n = 5 WHERE id = 2');
is(verdict($source, $apart, q{tables => '{counters}'}), 'f|0|0|1|1', 'drift beside it is found');
repair($source);
is($apart->query('SELECT n FROM counters ORDER BY id'), "0\n0", '... and repaired alone');
$source->query('DROP FUNCTION count_up CASCADE');
$target->query('DROP SUBSCRIPTION follower');

$cluster->backup('base');
my $replica = PostgreSQL::Test::Cluster->new('replica');
$replica->init_from_backup($cluster, 'base', has_streaming => 1);
$replica->start;

my $standby = TandemTest::Database->new($replica, dbname => 'source');
$source->add_node(standby => $standby);
$standby->query('SELECT pg_wal_replay_pause()');
$standby->wait_for('SELECT pg_get_wal_replay_pause_state()', 'paused');
write_source();
is(verdict($source, 'standby', 'rechecks => 0'), 'f|2|0|1|0', 'a standby lags');
$source->fails(
	'SELECT tandem.repair(' . last_job($source) . ')', '25006',
	qr/read-only/, '... and cannot be repaired');
$job = start(compare_call('standby', 'wait => false'));
wait_for_polling($standby);
$standby->query('SELECT pg_wal_replay_resume()');
is(outcome($job), 't|0|0|0|0', 'a compare waits for it');

done_testing();

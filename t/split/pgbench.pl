# Test that, under pgbench, a blocked destination and one whose server is down are split off
# automatically, and merged back later.

use strict;
use warnings;

use IPC::Run;
use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(new_target);
use TandemTest::Streams qw(new_host is_in_sync);
use TandemTest::Split   qw(slots_of wait_for_one_slot);

my $home = new_cluster('home', wal_level => 'logical');
my $away = new_cluster('away');
my $tables = <<'SQL';
CREATE TABLE account (id int PRIMARY KEY, balance int NOT NULL);
INSERT INTO account SELECT n, 0 FROM generate_series(1, 100) n;
CREATE TABLE history (id int, delta int);
SQL
my $source = new_host($home, 'bank', $tables);
my ($blocked, $current) = map { new_target($source, $home, $_, $tables) } qw(blocked current);
my $down = new_target($source, $away, 'down', $tables);

$source->query(<<'SQL');
SELECT tandem.create_stream('s', split_after => '0', merge_within => '5 s', full_identity => true);
SELECT tandem.add_destination('s', target, copy => false)
  FROM unnest('{blocked,current,down}'::text[]) target;
SELECT tandem.catch_up('s')
SQL

my $script = PostgreSQL::Test::Utils::tempdir() . '/transfer.sql';
PostgreSQL::Test::Utils::append_to_file($script, <<'SQL');
\set id random(1, 100)
\set delta random(1, 5)
BEGIN;
UPDATE account SET balance = balance + :delta WHERE id = :id;
INSERT INTO history VALUES (:id, :delta);
END;
SQL
my $load =
  IPC::Run::start([ qw(pgbench -n -R 50 -T 900 -f), $script, $source->conninfo ], '>&', \my $said);

END
{
	local $? = $?;
	$load->kill_kill if $load;
}

my $listener = $source->session;
my $locker = $blocked->session;

$listener->query('LISTEN tandem');
$locker->query('BEGIN; LOCK account');
$away->stop;

$current->wait_for(
	'SELECT count(*) > ' . $source->query('SELECT count(*) + 20 FROM history') . ' FROM history');
$source->query(q{SELECT tandem.alter_stream('s', split_after => '2 s')});
$source->wait_for(
	q{SELECT string_agg(target, ' ' ORDER BY target) FROM tandem.destinations WHERE is_split},
	'blocked down');
pass('the blocked destination and the one that is down are split off');

my $mark = $source->query('SELECT pg_current_wal_lsn()');
my $first = $source->query(q{SELECT capture FROM tandem.destinations WHERE target = 'current'});

$source->wait_for(
	"SELECT confirmed_flush_lsn > '$mark' FROM pg_replication_slots WHERE slot_name = '$first'");
$current->wait_for(
	'SELECT count(*) > ' . $source->query('SELECT count(*) FROM history') . ' FROM history');
pass('the third stays current, and its slot moves on');
is($source->query(<<'SQL'), "blocked|t\ndown|t", 'each has a slot that keeps what it needs');
SELECT target, confirmed_flush_lsn <= applied_lsn
  FROM tandem.destinations JOIN pg_replication_slots ON slot_name = capture
 WHERE is_split ORDER BY 1
SQL
my $history = $source->query(<<"SQL");
SELECT target, action, automatic, original_capture = '$first' AND cloned_capture = capture,
  h.lag >= threshold, threshold, status
  FROM tandem.split_merge h JOIN tandem.destinations USING (target) ORDER BY 1
SQL
is( $history,
	"blocked|split|t|t|t|00:00:02|done\ndown|split|t|t|t|00:00:02|done",
	'the history has both splits, and no more');

# From here on, a slow machine is not to split anybody.
$source->query(q{SELECT tandem.alter_stream('s', split_after => '0')});
$locker->finish;
$away->start;
wait_for_one_slot($source);
is($source->query(<<'SQL'), "blocked|t|t|done\ndown|t|t|done", 'both are merged back under load');
SELECT target, automatic, lag <= threshold, status FROM tandem.split_merge
  WHERE action = 'merge' ORDER BY 1
SQL

my $heard = $listener->query('SELECT');

for my $target (qw(blocked down))
{
	like(
		$heard,
		qr/"target" : "$target", "action" : "$_", "status" : "done"/,
		"the $_ of \"$target\" is announced") for qw(split merge);
}

# The server that was started since keeps the session's input open.
$listener->submit('\q')->finish;

$load->kill_kill;
undef $load;
$source->wait_for(q{SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pgbench'}, 0);
is_in_sync($source, $source, $_, '"' . $_->name . '" equals the source')
  for $blocked, $current, $down;
is(slots_of($source), 1, 'one slot remains');

done_testing();

# Test a stream under pgbench while its worker and its servers crash, with a compare, a repair and
# a resync running beside it.

use strict;
use warnings;

use IPC::Run;
use PostgreSQL::Test::Utils qw(system_or_bail);
use Test::More;

use TandemTest;
use TandemTest::Compare qw(verdict repair);
use TandemTest::Jobs    qw(new_target);
use TandemTest::Streams qw(new_host state_of wait_for_state is_in_sync);

my $home = new_cluster(
	'home',
	wal_level => 'logical',
	shared_preload_libraries => 'pg_tandem',
	restart_after_crash => 'on');
my $away = new_cluster('away');
my $source = new_host($home, 'bank', '');
my $target = new_target($source, $away, 'mirror');

system_or_bail(qw(pgbench -iq -I dtp), $source->conninfo);
$source->query(<<'SQL');
INSERT INTO pgbench_branches VALUES (1, 0);
INSERT INTO pgbench_tellers SELECT n, 1, 0 FROM generate_series(1, 10) n;
INSERT INTO pgbench_accounts SELECT n, 1, 0 FROM generate_series(1, 2000) n;
CREATE TABLE still (id int PRIMARY KEY, note text);
INSERT INTO still SELECT n, 'as it was' FROM generate_series(1, 100) n;
SQL

my $SCRIPT = PostgreSQL::Test::Utils::tempdir() . '/transfer.sql';
PostgreSQL::Test::Utils::append_to_file($SCRIPT, <<'SQL');
\set aid random(1, 2000)
\set tid random(1, 10)
\set delta random(1, 5000)
BEGIN;
UPDATE pgbench_accounts SET abalance = abalance + :delta WHERE aid = :aid;
UPDATE pgbench_tellers SET tbalance = tbalance + :delta WHERE tid = :tid;
UPDATE pgbench_branches SET bbalance = bbalance + :delta;
INSERT INTO pgbench_history VALUES (:tid, 1, :aid, :delta, now());
END;
SQL

my $BALANCED = <<'SQL';
SELECT (SELECT sum(abalance) FROM pgbench_accounts) = total
  AND (SELECT sum(tbalance) FROM pgbench_tellers) = total
   AND (SELECT sum(bbalance) FROM pgbench_branches) = total
  FROM (SELECT coalesce(sum(delta), 0) FROM pgbench_history) h(total)
SQL
my $load;

sub start_load
{
	$load = IPC::Run::start([ qw(pgbench -n -c 2 -R 150 -T 900 -f), $SCRIPT, $source->conninfo ],
		'>&', \my $said);
	return;
}

sub stop_load
{
	$load->kill_kill if $load;
	undef $load;
	$source->wait_for(q{SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pgbench'},
		0);
	return;
}

END
{
	local $? = $?;
	$load->kill_kill if $load;
}

# Tests that the target gets well past the source's present state, and that its balances add up
# every time they are read.
sub flows
{
	my ($name) = @_;
	my $goal = $source->query('SELECT count(*) + 100 FROM pgbench_history');
	my $watcher = $target->session;
	my $faults = 0;

	wait_until(
		sub {
			"changes to flow $name: "
			  . $source->query('SELECT state, error FROM tandem.destinations');
		},
		sub {
			$faults++ if $watcher->query($BALANCED) ne 't';
			$watcher->query('SELECT count(*) FROM pgbench_history') >= $goal;
		});
	$watcher->finish;
	return is($faults, 0, "the balances add up $name");
}

$source->query('ALTER TABLE pgbench_history REPLICA IDENTITY FULL');
start_load();
$source->query(q{SELECT tandem.create_stream('s')});
$source->wait_for('SELECT count(*) > 50 FROM pgbench_history');

my $added = $source->attempt(q{SELECT tandem.add_destination('s', 'mirror')});
ok($added->{ok}, 'a destination is added under load') or diag($added->{err});
unlike($added->{err}, qr/publication/, q{with no word of the stream's own publication});
flows('after the copy');

$away->stop('immediate');
wait_for_state($source, $target, 'retrying');
$away->start;
flows('after a crash of the target');

my $pid = $source->query('SELECT pid FROM tandem.streams');
$source->query("SELECT pg_terminate_backend($pid)");
flows('after the worker was ended');

$source->wait_for("SELECT pid <> $pid FROM tandem.streams");
$pid = $source->query('SELECT pid FROM tandem.streams');
kill 'KILL', $pid;
$source->wait_for("SELECT pid <> $pid FROM tandem.streams");
stop_load();
start_load();
flows('after the worker was killed, and its server with it');

for my $mode (qw(fast immediate))
{
	$home->stop($mode);
	$home->start;
	stop_load();
	start_load();
	flows("after the source's $mode shutdown");
}

is(verdict($source, $target), 't|0|0|0|0', 'a compare under load says equal');

$target->query(
	q{DELETE FROM still WHERE id = 1;
	  UPDATE still SET note = 'drift' WHERE id = 2; INSERT INTO still VALUES (0)}
);
$target->query(
	q{UPDATE pgbench_tellers SET filler = 'drift'; INSERT INTO pgbench_history (delta) VALUES (0)});
$target->query(q{INSERT INTO pgbench_accounts VALUES (0, 1, 0)});
like(verdict($source, $target), qr/^f\|1\|3\|/, 'it finds planted drift');
like(repair($source), qr/^1\|3\|/, 'which a repair under load removes');
flows('after the repair');
is(state_of($source, $target), 'streaming', 'without stopping the stream');

$source->query(q{SELECT tandem.resync('s', 'mirror', '{pgbench_history}')});
flows('after a resync of one table');

stop_load();
is_in_sync($source, $source, $target, 'every row is there once, in the keyless history too');

done_testing();

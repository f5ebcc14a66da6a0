# Test that a destination's initial load is finished even if it loses pg_dump, its snapshot, its
# WAL or its source.

use strict;
use warnings;

use Cwd                     qw(abs_path);
use PostgreSQL::Test::Utils qw(append_to_file run_command slurp_file);
use Test::More;

use TandemTest;
use TandemTest::Backups qw(new_standby on_cluster);
use TandemTest::Jobs    qw(new_target block_inserts wait_until_blocked unblock);
use TandemTest::Streams qw(new_host wait_for_state is_in_sync);
use TandemTest::Split   qw(bring_up);

# This pg_dump waits while the file "hold" is there, and leaves its process id in it.
my $bindir = abs_path(PostgreSQL::Test::Utils::tempdir());
my ($real) = run_command([qw(pg_config --bindir)]);

symlink "$real/pg_restore", "$bindir/pg_restore";
append_to_file("$bindir/pg_dump", <<"SH");
#!/bin/sh
if [ "\$1" != --version ] && [ -e '$bindir/hold' ]; then
	echo \$\$ >>'$bindir/hold'
	while [ -e '$bindir/hold' ]; do sleep 0.1; done
fi
exec '$real/pg_dump' "\$@"
SH
chmod 0755, "$bindir/pg_dump";

my $home = new_cluster('home', 'tandem.bindir' => $bindir, max_worker_processes => 16);
my $shop = new_cluster('shop', wal_level => 'logical');
my $host = new_host($home, 'host', '');
my $target = new_target($host, $home, 'mirror');
my $source = new_target($host, $shop, 'shop', <<'SQL');
CREATE TABLE item (id serial PRIMARY KEY, note text UNIQUE);
CREATE TABLE part (id serial PRIMARY KEY, item_id int REFERENCES item);
CREATE INDEX ON part (item_id);
INSERT INTO item (note) SELECT generate_series(1, 100);
INSERT INTO part (item_id) SELECT id FROM item
SQL
my $ADD_ROW = 'INSERT INTO item DEFAULT VALUES';
my $NOISE = q{SELECT pg_logical_emit_message(true, 'test', repeat('x', 20000000))};

# Starts something that runs pg_dump, and returns its result and the process id of that.
sub hold_dump
{
	my ($start) = @_;

	append_to_file("$bindir/hold", '');

	my $started = $start->();

	wait_until('pg_dump to start', sub { -s "$bindir/hold" });
	return ($started, 0 + slurp_file("$bindir/hold"));
}

# From now on, a statement of the target that has these words waits for unblock().
sub block_ddl
{
	my ($database, $words) = @_;
	my $lock_holder = $database->session;

	$lock_holder->query(<<"SQL");
CREATE SCHEMA test;
CREATE FUNCTION test.blocker() RETURNS event_trigger LANGUAGE plpgsql
  AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(4711) WHERE current_query() ~ ''$words''; END';
CREATE EVENT TRIGGER blocker ON ddl_command_start EXECUTE FUNCTION test.blocker();
ALTER EVENT TRIGGER blocker ENABLE ALWAYS;
SELECT pg_advisory_lock(4711)
SQL
	return $lock_holder;
}

# Only with ddl => 'stop' is a new table created by its load, from a dump.
$host->query(
	q{SELECT tandem.create_stream('s', source => 'shop', split_after => '0', ddl => 'stop')});

my ($call, $dump) =
  hold_dump(sub { $host->background(q{SELECT tandem.add_destination('s', 'mirror')}) });

unlink "$bindir/hold" if kill 'KILL', $dump;
is($call->finish->{sqlstate}, '', 'a load outlasts a pg_dump that is killed');

hold_dump(
	sub { $source->query('CREATE TABLE late (id int PRIMARY KEY); INSERT INTO late VALUES (1)') });
$shop->restart;
unlink "$bindir/hold";
is_in_sync($host, $source, $target, 'and a source that restarts under pg_dump');
$host->query(q{SELECT tandem.alter_stream('s', ddl => 'follow')});

# The job waits for the destination, while the session of its temporary slot holds the snapshot.
my $blocker = block_inserts($target, 'item', 'true');

$source->query($ADD_ROW);
wait_until_blocked($target);
$call = $host->background(q{SELECT tandem.resync('s', 'mirror', '{part}')});
$host->wait_for('SELECT gate IS NOT NULL FROM tandem.destination');
$source->query(
	'SELECT pg_terminate_backend(active_pid, 150000) FROM pg_replication_slots WHERE temporary');
unblock($blocker);
like(
	$call->finish->{err},
	qr/08006: .*lost the snapshot on node "shop"/,
	'a snapshot that is gone before it is used counts as a lost connection');
is_in_sync($host, $source, $target, 'so the stream goes on with that load');

# The snapshot waits for a writer, and the stream's worker for the job that it has started again.
my $writer = $source->session;
my $RUNNING = q{FROM tandem.job JOIN tandem.destination d USING (job_id)
      WHERE d.state = 'resyncing' AND pid IN (SELECT pid FROM pg_stat_activity)};

$writer->query("BEGIN; $ADD_ROW");
$call = $host->background(q{SELECT tandem.resync('s', 'mirror')});
$host->wait_for("SELECT pg_terminate_backend(pid, 150000) $RUNNING");
$call->finish;
$host->wait_for("SELECT true $RUNNING");
$host->query('SELECT pg_terminate_backend(pid, 150000) FROM tandem.streams');
$writer->query('COMMIT');
$writer->finish;
is_in_sync($host, $source, $target,
	'a worker that is ended does not cancel the load that it has started');
$host->query(q{SELECT tandem.drop_destination('s', 'mirror')});

for my $way (qw(by_itself by_hand))
{
	my $far = new_target($host, $home, $way);

	$blocker = block_ddl($far, 'FOREIGN KEY');
	$host->query(
		"SELECT tandem.alter_stream('s', max_retained => '0');
		 SELECT tandem.add_destination('s', '$way', wait => false)"
	);
	wait_until_blocked($far);
	if ($way eq 'by_hand')
	{
		$host->query('SELECT tandem.cancel(job_id) FROM tandem.destinations');
		wait_for_state($host, $far, 'stopped');
	}

	# The job's sessions must end before the blocker's, or the job would go on.
	$host->query(
			"ALTER DATABASE $way ALLOW_CONNECTIONS false;"
		  . "SELECT pg_terminate_backend(pid, 150000) FROM pg_stat_activity
		       WHERE datname = '$way' AND application_name ~ '^pg_tandem'"
	);
	unblock($blocker);
	$source->query("$ADD_ROW; $NOISE");
	$host->query(q{SELECT tandem.alter_stream('s', max_retained => '16 MB')});
	wait_for_state($host, $far, 'needs_resync');
	bring_up($far);
	$host->query("SELECT tandem.resync('s', '$way')") if $way eq 'by_hand';
	wait_for_state($host, $far, 'streaming');
	$source->query($ADD_ROW);
	is_in_sync($host, $source, $far, "a first copy that passed max_retained comes back $way");

	my $KEYS = q{SELECT pg_get_constraintdef(oid) FROM pg_constraint
	      WHERE connamespace = 'public'::regnamespace ORDER BY 1;}
	  . q{SELECT indexdef FROM pg_indexes WHERE schemaname = 'public' ORDER BY 1};

	is($far->query($KEYS), $source->query($KEYS), 'with all its keys and indexes');
	$host->query("SELECT tandem.drop_destination('s', '$way')");
}

# The unfinished load is that of a new table, and all the others have a gap too.
my $grown = new_target($host, $home, 'grown');

$blocker = block_ddl($grown, 'extra_n');
$host->query(
	q{SELECT tandem.alter_stream('s', max_retained => '0', ddl => 'stop');
	  SELECT tandem.add_destination('s', 'grown')}
);
$source->query('BEGIN; CREATE TABLE extra (id int PRIMARY KEY, n int); '
	  . 'CREATE INDEX extra_n ON extra (n); COMMIT');
wait_until_blocked($grown);
$host->query('SELECT tandem.cancel(job_id) FROM tandem.destinations');
wait_for_state($host, $grown, 'stopped');
unblock($blocker);
$source->query("$ADD_ROW; $NOISE");
$host->query(q{SELECT tandem.alter_stream('s', max_retained => '16 MB')});
wait_for_state($host, $grown, 'needs_resync');
$host->query(q{SELECT tandem.alter_stream('s', max_retained => '0')});
is( $host->query(
		q{SELECT FROM tandem.resync('s', 'grown');
		  SELECT bool_and(joined) FROM tandem.destination_table}
	),
	't',
	'a resync that finishes a new table waits for the others');
same_data($source, $grown, rows_only => 1, name => 'which are in sync');
$host->query(q{SELECT tandem.drop_destination('s', 'grown')});

# The promoted standby lacks a row that the copy has, and writes another before the snapshot's
# position.
my $standby = new_standby($shop, 'heir');
my $late = new_target($host, $home, 'late');

$standby->stop;
$source->query("$ADD_ROW; SELECT pg_switch_wal()");
$blocker = block_ddl($late, 'FOREIGN KEY');
$host->query(
	q{SELECT tandem.alter_stream('s', max_retained => '0', ddl => 'follow');
	  SELECT tandem.add_destination('s', 'late', wait => false)}
);
wait_until_blocked($late);
$shop->stop('immediate');
$standby->start;
$standby->promote;
$source = on_cluster($source, $standby);
$host->query(q{SELECT tandem.alter_node('shop', } . literal($source->conninfo) . ')');
$source->wait_for('SELECT count(confirmed_flush_lsn) FROM pg_replication_slots', 1);
$source->query("INSERT INTO item VALUES (0); $NOISE; $NOISE");

# The standby has inherited the blocker's pipe, so closing that does not end it.
unblock($blocker->submit('\q'));
is_in_sync($host, $source, $late,
	'a load whose source fails over after its rows are copied is resynced');

done_testing();

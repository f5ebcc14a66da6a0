# Test that the jobs of a stream are right, and do not stop their destination, whenever DDL comes:
# before a job's snapshot, between that and its locks, or between two of its runs.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs
  qw(new_target last_job messages_of block_inserts block_tasks wait_until_blocked unblock);
use TandemTest::Streams qw(new_host catch_up wait_for_state);

# A snapshot waits for all writers of its cluster, and so would wait for a blocked target.
my $home = new_cluster('home', max_worker_processes => 16);
my $shop = new_cluster('shop', wal_level => 'logical');
my $host = new_host($home, 'host');
my $source = new_target($host, $shop, 'shop', <<'SQL');
CREATE TABLE gate (id serial PRIMARY KEY);
CREATE TABLE item (id serial PRIMARY KEY, a text UNIQUE, b text);
CREATE TABLE part (id serial PRIMARY KEY, item_id int REFERENCES item, n int);
CREATE INDEX ON part (n);
CREATE TABLE one (id int PRIMARY KEY, v text);
CREATE TABLE two (id int PRIMARY KEY, v text);
CREATE TABLE doomed (id int PRIMARY KEY);
CREATE VIEW items AS SELECT id FROM item;
INSERT INTO item (a, b) SELECT 'a' || n, 'b' || n FROM generate_series(1, 50) n;
INSERT INTO part (item_id, n) SELECT id, id FROM item;
INSERT INTO one VALUES (1, 'one');
INSERT INTO two VALUES (1, 'two'), (2, 'two');
SQL
my $target = new_target($host, $home, 'mirror');

my $TRADE_COLUMNS = 'BEGIN; ALTER TABLE item RENAME a TO c; ALTER TABLE item RENAME b TO a;'
  . 'ALTER TABLE item RENAME c TO b; COMMIT;';
my $TRADE_TABLES = 'BEGIN; ALTER TABLE one RENAME TO three; ALTER TABLE two RENAME TO one;'
  . 'ALTER TABLE three RENAME TO two; COMMIT;';
my $WRITES =
	q{INSERT INTO item (a, b) VALUES (random(), random()); INSERT INTO part (item_id, n)}
  . q{ SELECT max(id), 1 FROM item; UPDATE one SET v = v || '1'; UPDATE two SET v = v || '2';};
my $RESYNC = q{SELECT tandem.resync('s', 'mirror', %s)};

# Tests that the target goes on with all rows and definitions, and that no job has left anything.
sub follows
{
	my ($name) = @_;

	local $Test::Builder::Level = $Test::Builder::Level + 1;
	$source->query($WRITES);
	catch_up($host);
	same_data($source, $target, rows_only => 1, definitions => 1, name => $name);
	return $target->wait_for(
		q{SELECT count(*) FROM pg_tables WHERE schemaname = 'tandem_meta' AND tablename ~ '^copy'},
		0);
}

# Starts a load, and cancels it when it is about to copy the rows of a table.
sub interrupt_load
{
	my ($start, $table) = @_;

	$host->query(<<"SQL");
CREATE OR REPLACE FUNCTION public.is_awaited(tandem.job_task) RETURNS bool LANGUAGE sql AS
  'SELECT count(*) > 0 FROM tandem.job_table
    WHERE (job_id, table_no, table_name) = (\$1.job_id, \$1.table_no, ''public.$table'')'
SQL
	my $blocker = block_tasks($host, q{NEW.state = 'running' AND public.is_awaited(NEW)});

	$start->();
	wait_until_blocked($host);
	$host->query('SELECT tandem.cancel(job_id) FROM tandem.destinations');
	wait_for_state($host, $target, 'stopped');
	unblock($blocker);
	return;
}

# Runs DDL when a call's job has its snapshot and no locks yet.  Returns the result of the call.
sub after_snapshot
{
	my ($sql, $ddl) = @_;
	my $blocker = block_inserts($target, 'gate', 'true');

	$source->query('INSERT INTO gate DEFAULT VALUES');
	wait_until_blocked($target);

	my $call = $host->background($sql);

	$host->wait_for('SELECT gate IS NOT NULL FROM tandem.destination');
	$source->query($ddl);
	unblock($blocker);

	my $result = $call->finish;

	$target->query('DROP FUNCTION blocker CASCADE');
	return $result;
}

sub add_destination
{
	return $host->query(
		q{SELECT tandem.add_destination('s', 'mirror', workers => 1, wait => false)});
}

sub resume
{
	return $host->query(q{SELECT tandem.resume_stream('s')});
}

$host->query(q{SELECT tandem.create_stream('s', source => 'shop', keep_dropped => '0')});

interrupt_load(\&add_destination, 'part');
$source->query(
		"$TRADE_COLUMNS $TRADE_TABLES DROP TABLE doomed; ALTER TABLE part ADD m int DEFAULT 7;"
	  . 'CREATE TABLE fresh (id int PRIMARY KEY); INSERT INTO fresh VALUES (1)');
resume();
follows('a first load is resumed after names were traded, and tables dropped and made');

my $NEW_TABLE = 'BEGIN; CREATE TABLE work (id serial PRIMARY KEY, a text, b text UNIQUE);'
  . q{INSERT INTO work (a, b) VALUES ('a', 'b'); COMMIT};

interrupt_load(sub { $source->query($NEW_TABLE) }, 'work');

my $job = last_job($host);

resume();
follows('the load of a new table is resumed');
is(messages_of($host, $job), '', '... with its plan, and with no warning');

for my $ddl (
	  'ALTER TABLE work RENAME a TO c; ALTER TABLE work RENAME b TO a;'
	. ' ALTER TABLE work RENAME TO job',
	'DROP TABLE work')
{
	$source->query('DROP TABLE IF EXISTS work, job');
	catch_up($host);
	interrupt_load(sub { $source->query($NEW_TABLE) }, 'work');
	$source->query($ddl);
	resume();
	follows("between two runs: $ddl");
}

for
  my $ddl ($TRADE_COLUMNS, $TRADE_TABLES, 'ALTER TABLE one ALTER id TYPE bigint; DROP TABLE fresh')
{
	is(after_snapshot(sprintf($RESYNC, q{'{item, one, fresh}'}), $ddl)->{sqlstate},
		'', "a resync outlasts DDL after its snapshot: $ddl");
	follows('... and is right');
}

# A table's row type cannot change while another table stores it.
$target->query('CREATE TABLE in_the_way (stored two)');
$source->query('ALTER TABLE two ALTER id TYPE numeric');
like(
	$host->attempt(sprintf $RESYNC, q{'{one, two}'})->{err},
	qr/\A(?!.*ERROR).*WARNING.*table public\.two is left out/s,
	'a resync goes on without a table whose change the target refuses');
$target->query('DROP TABLE in_the_way');
follows('... which is loaded once the target takes it');

my $COMPARE = q{SELECT equal FROM tandem.compare('mirror', source => 'shop', definitions => false)};

$source->query('CREATE TABLE fresh (id int PRIMARY KEY); INSERT INTO fresh VALUES (1)');
is($host->query($COMPARE), 't', 'a compare waits for the load of a new table');
is(after_snapshot($COMPARE, 'DROP TABLE fresh')->{out},
	't', '... and starts over if one is dropped after its snapshot');
$source->query($TRADE_COLUMNS . $TRADE_TABLES);
is($host->query($COMPARE), 't', '... and is not misled by names that have just been traded');

$target->query(q{UPDATE item SET a = 'wrong' WHERE id = 1});
is($host->query($COMPARE), 'f', '... but finds a difference');
$job = last_job($host);
$source->query($TRADE_COLUMNS);
$host->query("SELECT tandem.repair($job)");
follows('a repair writes to the columns that have traded their names');

$host->query(q{SELECT tandem.on_error('s', 'skip_change')});
$target->query('ALTER TABLE one ADD CONSTRAINT small CHECK (id < 9)');
$source->query(q{INSERT INTO one VALUES (9, 'skipped')});
catch_up($host);
$target->query('ALTER TABLE one DROP CONSTRAINT small');
$source->query($TRADE_TABLES);
is($host->query(q{SELECT tandem.replay_exceptions('s', 'mirror')}), 1, 'an exception is replayed');
follows('... on its table, which has another name by then');

$source->query(<<'SQL');
BEGIN;
ALTER TABLE part DROP CONSTRAINT part_pkey, ADD uid int GENERATED ALWAYS AS IDENTITY PRIMARY KEY;
ALTER TABLE part ALTER item_id TYPE bigint;
COMMIT
SQL
follows('a table is resynced whose key and sequence only the source has yet');

$host->query(q{SELECT tandem.pause_stream('s')});
$source->wait_for(<<'SQL', 0);
SELECT pg_terminate_backend(active_pid, 10000) FROM pg_replication_slots WHERE active \g /dev/null
SELECT count(pg_drop_replication_slot(slot_name)) - 1 FROM pg_replication_slots
SQL
$source->query($TRADE_COLUMNS . $TRADE_TABLES . $WRITES . <<"SQL");
ALTER TABLE part RENAME m TO k;
ALTER TABLE gate RENAME TO door;
$NEW_TABLE
SQL
wait_for_state($host, $target, 'needs_resync');
$host->query(sprintf $RESYNC, 'NULL');
follows('a resync after a lost slot follows the DDL of the gap');

# With ddl => 'stop', the load itself creates a new table.
$source->query('DROP TABLE work');
catch_up($host);
$host->query(q{SELECT tandem.alter_stream('s', ddl => 'stop')});
interrupt_load(sub { $source->query($NEW_TABLE) }, 'work');
$source->query('DROP TABLE work');
resume();
catch_up($host);
$target->query('DROP TABLE work');
follows(q{with ddl => 'stop', a table is dropped between two runs of its load});
$host->query(q{SELECT tandem.drop_stream('s')});

# Once the rows are in, a first load has only its keys and views left to create.
$target = new_target($host, $home, 'late');
$host->query(q{SELECT tandem.create_stream('s', source => 'shop', keep_dropped => '0')});

my $blocker = block_tasks($host, q{NEW.state = 'running' AND NEW.phase = 'constraints'});

$host->query(q{SELECT tandem.add_destination('s', 'late', wait => false)});
wait_until_blocked($host);
$source->query($TRADE_COLUMNS . $WRITES);
$host->query(q{SELECT pg_terminate_backend(pid, 150000) FROM tandem.job WHERE state = 'running'});
unblock($blocker);
follows('a first load that has all its rows crashes, and columns trade their names');
$host->query(q{SELECT tandem.drop_stream('s')});

# This user has no replica role, so the target checks the foreign key for the stream's rows.
$host->query('CREATE ROLE mover LOGIN');
$target = new_database($home, 'plain', 'OWNER mover');
$host->add_node(plain => $target->with(user => 'mover'));
$host->query(<<'SQL');
SELECT tandem.create_stream('s', '{item, part}', source => 'shop');
SELECT tandem.add_destination('s', 'plain', owners => false);
SELECT tandem.pause_stream('s');
SQL
$source->query(q{ALTER TABLE item ALTER a TYPE varchar USING a || '!';} . $WRITES);
resume();
catch_up($host);

my $ROWS = 'SELECT * FROM item JOIN part ON item_id = item.id ORDER BY uid';

is( $target->query($ROWS),
	$source->query($ROWS),
	'without the replica role, the tables that a key ties are resynced together');
is($host->query('SELECT count(*) FROM tandem.job_tables WHERE job_id = ' . last_job($host)),
	2, '... by one job');

done_testing();

# Test that a call never hangs on a lock of its own caller, and that it names any other session
# that it waits for or blocks.

use strict;
use warnings;

use TandemTest;
use TandemTest::Jobs
  qw(new_target start_copy messages_of block_inserts wait_until_blocked unblock
  wait_for_no_processes);
use Test::More;

my $cluster = new_cluster('main');
my $source = new_database($cluster, 'source');
my $target = new_database($cluster, 'target');
my $items = 'CREATE TABLE items (id int PRIMARY KEY);';

$_->query("CREATE EXTENSION pg_tandem; $items") for $source, $target;
$source->query('INSERT INTO items SELECT generate_series(1, 100)');
$source->add_node(target => $target);
$target->add_node(source => $source);

my $push = q{tandem.copy('target')};
my $pull = q{tandem.copy('local', source => 'source', if_exists => 'truncate')};
my $own = qr/lock that the calling transaction holds.*COMMIT/s;

$source->fails(
	"BEGIN; TRUNCATE items; SELECT $push", '55P03',
	qr/items.*COMMIT/s, 'the caller has locked a source table');
$source->query('CREATE MATERIALIZED VIEW summary AS SELECT 1');
$source->fails("BEGIN; REFRESH MATERIALIZED VIEW summary; SELECT $push",
	'40P01', $own, '... or a view that pg_dump reads');
like(
	$source->query(
		q{BEGIN; REFRESH MATERIALIZED VIEW summary; SELECT problem FROM tandem.preflight('target')}
	),
	qr/calling transaction/,
	'... which preflight finds too');
$source->query('DROP MATERIALIZED VIEW summary');
$target->fails("BEGIN; LOCK items; SELECT $pull",
	'40P01', $own, 'the caller has locked a target table');
$target->query('INSERT INTO items VALUES (0)');
$target->fails("BEGIN; TABLE items; SELECT $pull",
	'40P01', $own, '... or read one that is to be truncated');
$target->query('TRUNCATE items');
$target->fails(
	q{BEGIN; INSERT INTO items VALUES (50); }
	  . q{SELECT tandem.copy('local', source => 'source', if_exists => 'append')},
	'40P01', $own, '... or written a key that the job needs');
like(
	$target->query(
		q{BEGIN; LOCK items; SELECT problem FROM tandem.preflight('local', source => 'source')}),
	qr/calling transaction/,
	'preflight does not hang either');
ok(wait_for_no_processes($source), 'none of these leaves a process');

is($source->query("BEGIN; INSERT INTO items VALUES (101); SELECT rows FROM $push; ROLLBACK"),
	100, 'the caller\'s uncommitted rows are neither waited for nor copied');
$target->query('TRUNCATE items');

my $holder = $source->session;
my $pid = $holder->query('SELECT pg_backend_pid()');
$holder->query('BEGIN; LOCK items');
$source->fails(
	"SELECT $push",
	'55P03',
	qr/public\.items is held by process $pid /,
	'a lock on the source names its holder');
$holder->finish;

$holder = $target->session;
$pid = $holder->query('SELECT pg_backend_pid()');
$holder->query('BEGIN; LOCK items IN SHARE MODE');
my $call = $source->background("SELECT state FROM $push");
ok($call->wait_for_message(qr/waiting on node "target" for process $pid \(role postgres/),
	'a wait on the target names the holder');
$holder->finish;
is($call->finish->{out}, 'done', '... and ends when that lets go');
same_data($source, $target);

# The job was started by somebody else, and this session only comes to wait.
$target->query('TRUNCATE items');
$holder = $target->session;
$holder->query('BEGIN; INSERT INTO items VALUES (50)');
my $job = $target->query(
	q{SELECT job_id
	    FROM tandem.copy('local', source => 'source', if_exists => 'append', wait => false)}
);
is($holder->submit("SELECT tandem.wait($job)")->finish->{sqlstate},
	'40P01', 'wait does not hang on its caller');
is($target->query("SELECT state, rows FROM tandem.wait($job)"),
	'done|100', '... and the job then ends');

# A statement that queues behind the snapshot's locks keeps out the readers that come later.
$source->query('CREATE TABLE later AS SELECT 1 AS id');
my $queued = new_target($source, $cluster, 'queued',
	'CREATE TABLE items (id int); CREATE TABLE later (id int)');
my $blocker = block_inserts($queued, 'items', 'true');
$job = start_copy($source, $queued, 'workers => 1');
wait_until_blocked($queued);
$source->fails(
	q{SELECT tandem.copy('queued')},
	'55006',
	qr/another copy is loading/,
	'two copies do not fill one table');
my $ddl = $source->background('ALTER TABLE later ALTER id TYPE bigint');
$source->wait_for(
	q{SELECT count(*) FROM pg_locks WHERE relation = 'later'::regclass AND NOT granted}, 1);
$pid =
  $source->query(q{SELECT pid FROM pg_locks WHERE relation = 'later'::regclass AND NOT granted});
wait_until('a warning',
	sub { messages_of($source, $job) =~ /^warning\|.*process $pid .*public\.later/m });
pass('a job says whom it holds up on the source');
unblock($blocker);
my $end = $source->attempt("SELECT tandem.wait($job)");
ok(   $end->{ok}
	? $queued->query('TABLE later') eq '1'
	: $end->{err} =~ /55P03.*awaited by process $pid /s,
	'... and either has read the table, or fails and names them') or diag($end->{err});
ok($ddl->finish->{ok}, '... whose statement then runs');

# A copy reserves its tables with advisory locks of the coordinator's session on the target.
my $reserved = new_target($source, $cluster, 'reserved', 'CREATE TABLE items (id int)');
my $locks =
  q{FROM pg_locks WHERE locktype = 'advisory' AND classid = hashtext('pg_tandem copy')::oid
      AND mode = 'ExclusiveLock'};
$blocker = block_inserts($reserved, 'items', 'true');
$job = start_copy($source, $reserved, q{'{items}'});
wait_until_blocked($reserved);
$pid = $reserved->query("SELECT pid $locks");
$reserved->query("SELECT pg_terminate_backend($pid)");
$reserved->wait_for("SELECT count(*) $locks AND pid <> $pid", 1);
$source->fails(
	q{SELECT tandem.copy('reserved', '{items}')},
	'55006',
	qr/another copy/,
	'a job that loses its locks takes them again');
unblock($blocker);
is($source->query("SELECT state, rows FROM tandem.wait($job)"), 'done|100', '... and ends');

# The coordinator creates the schema itself, and here waits for the type of the same name.
my $slow = new_target($source, $cluster, 'slow');
$holder = $slow->session;
$holder->query('BEGIN; CREATE TYPE later AS ENUM ()');
$job = start_copy($source, $slow);
$ddl = $source->background('TRUNCATE later');
ok( wait_until(
		'a warning',
		sub { messages_of($source, $job) =~ /^warning\|the job holds up .*public\.later/m }),
	'a job says whom it holds up while it creates the schema');
$source->query("SELECT tandem.cancel($job)");
$_->finish for $holder, $ddl;

# The index's function waits wherever somebody holds its lock.
$source->query(<<'SQL');
CREATE FUNCTION slowly(id int) RETURNS int IMMUTABLE LANGUAGE plpgsql
  AS 'BEGIN IF id = 1 THEN PERFORM pg_advisory_xact_lock_shared(1); END IF; RETURN id; END';
CREATE TABLE big (id serial, note text);
INSERT INTO big (note) SELECT repeat('x', 1000) FROM generate_series(1, 9000);
CREATE INDEX ON big (slowly(id));
SQL
my $indexing = new_target($source, $cluster, 'indexing');
$holder = $indexing->session;
$holder->query('SELECT pg_advisory_lock(1)');
$job = start_copy($source, $indexing, q{'{big}'});
$indexing->wait_for(q{SELECT count(*) FROM pg_stat_progress_create_index}, 1);
$source->query('TRUNCATE big RESTART IDENTITY');
ok( $source->wait_for(
		q{SELECT count(*) FROM pg_stat_activity
		    WHERE datname = 'source' AND state = 'idle in transaction'},
		0),
	'the source is free of locks and snapshot while indexes are built');
$holder->finish;
is($source->query("SELECT state, rows FROM tandem.wait($job)"), 'done|9000',
	'... and the job ends');
is($indexing->query(q{SELECT nextval('big_id_seq')}),
	9001, '... with a sequence that fits its rows');

done_testing();

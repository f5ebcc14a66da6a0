# Test adding, pausing, resyncing and dropping destinations.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs
  qw(new_target last_job block_inserts wait_until_blocked unblock wait_for_no_processes);
use TandemTest::Streams qw(new_host state_of wait_for_state is_in_sync leftovers);

my $TABLES =
  'CREATE TABLE a (id int PRIMARY KEY, n int); CREATE TABLE b (id int PRIMARY KEY, n int);';
my $ROWS = 'INSERT INTO a SELECT n, 0 FROM generate_series(1, 100) n; INSERT INTO b TABLE a;';
my $cluster = new_cluster('main', wal_level => 'logical', max_worker_processes => 16);
my $source = new_host($cluster, 'shop', $TABLES . $ROWS);
my $one = new_target($source, $cluster, 'one', $TABLES);
my $two = new_target($source, $cluster, 'two', $TABLES . $ROWS);

sub change
{
	return $source->query('UPDATE a SET n = n + 1; INSERT INTO b SELECT max(id) + 1, 0 FROM b');
}

$source->query(q{SELECT tandem.create_stream('s', split_after => '0')});

$source->fails(
	q{SELECT tandem.add_destination('s', 'two')}, '55000',
	qr/public\.a/, 'preflight refuses a target with rows');
is(state_of($source, $two) . leftovers($two), '', 'which leaves nothing');

$source->query(q{SELECT tandem.add_destination('s', 'two', copy => false)});
change();
is_in_sync($source, $source, $two, 'copy => false follows from now');
$source->fails(
	q{SELECT tandem.add_destination('s', 'two')},
	'42710',
	qr/already a destination/,
	'a node is added once');

my $blocker = block_inserts($one, 'b', 'NEW.id = 50');
$source->query(q{SELECT tandem.add_destination('s', 'one', wait => false)});
wait_until_blocked($one);
is(state_of($source, $one), 'copying', 'a destination shows that it is being copied');
$source->fails(q{SELECT tandem.pause_stream('s', 'one')},
	'55006', qr/while job/, 'and cannot be paused then');
change();
is_in_sync($source, $source, $two, 'the other goes on meanwhile');
$source->query('SELECT tandem.cancel(' . last_job($source) . ')');
is(state_of($source, $one), 'stopped', 'cancelling the copy stops it');
unblock($blocker);
change();
$source->query(q{SELECT tandem.resume_stream('s', 'one')});
is_in_sync($source, $source, $one, 'resumed, it has what changed since');
is($source->query('SELECT count(*) FROM pg_replication_slots WHERE NOT temporary'),
	1, 'two destinations share a slot');

my $UPDATES = q{SELECT updates FROM tandem.destinations WHERE target = 'one'};
my $counted = $source->query($UPDATES);
my $n =
  $source->query('WITH changed AS (UPDATE a SET n = n + 1 RETURNING n) SELECT max(n) FROM changed');
$one->wait_for('SELECT max(n) FROM a', $n);
$source->query(q{SELECT tandem.pause_stream('s', 'one')});
is($source->query($UPDATES) - $counted, 100, 'what was applied just before a pause is counted');
change();
is_in_sync($source, $source, $two, 'a paused destination does not hold up the other');
isnt(
	$one->query('SELECT max(n) FROM a'),
	$source->query('SELECT max(n) FROM a'),
	'and gets nothing itself');
is( $source->query(
		q{SELECT confirmed_flush_lsn <= applied_lsn FROM tandem.destinations
		    JOIN pg_replication_slots ON slot_name = capture WHERE target = 'one'}
	),
	't',
	'the slot waits for it');
$source->fails(
	q{SELECT tandem.catch_up('s')}, '55000',
	qr/"one".*"paused"/, 'catch_up says that it is paused');
$source->fails(q{SELECT tandem.compare('one')}, '55000', qr/"paused"/, 'and so does compare');
$source->query(q{SELECT tandem.resume_stream('s')});
is_in_sync($source, $source, $one, 'it goes on from where it was');

$one->query('DELETE FROM a WHERE id = 1; DELETE FROM b WHERE id = 1');
$source->query(q{SELECT tandem.resync('s', 'one', '{b}')});
is($one->query('SELECT (SELECT min(id) FROM a), min(id) FROM b'),
	'2|1', 'a resync of one table changes only that');
change();
wait_for_state($source, $one, 'stopped');
$source->query(q{SELECT tandem.resync('s', 'one')});
change();
is_in_sync($source, $source, $one, 'a resync of all repairs a stopped destination');

# An index is being built, and waits for an old snapshot until the destination has been dropped.
my $reader = $one->session;

$reader->query('BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1');
$source->query('CREATE UNIQUE INDEX unfinished ON a (n, id)');
$one->wait_for('SELECT count(*) FROM pg_index WHERE indisready AND NOT indisvalid', 1);
$source->query(q{SELECT tandem.drop_destination('s', 'one')});
$reader->finish;
is(leftovers($one), '', 'a dropped destination keeps nothing of ours');
is($one->query(q{SELECT indexname FROM pg_indexes WHERE tablename = 'a'}),
	'a_pkey', 'not even an index that it was building');
is($one->query('SELECT count(*) FROM a'), 100, 'but its rows');

$one->query('TRUNCATE a, b; DROP TRIGGER blocker ON b');
$blocker = block_inserts($one, 'b', 'NEW.id = 50');
$source->query(q{SELECT tandem.add_destination('s', 'one', wait => false)});
wait_until_blocked($one);
$source->query(q{SELECT tandem.drop_destination('s', 'one')});
is(leftovers($one), '', 'nor does one that is dropped during its copy');
unblock($blocker);

my $three = new_target($source, $cluster, 'three', 'CREATE TABLE b (id int PRIMARY KEY, n int)');
$blocker = block_inserts($three, 'b', 'NEW.id = 50');
$source->query(q{SELECT tandem.add_destination('s', 'three', wait => false)});
wait_until_blocked($three);
$source->query('SELECT tandem.cancel(' . last_job($source) . ')');
unblock($blocker);
$source->fails(q{SELECT tandem.resync('s', 'three')},
	'55006', qr/resume_stream/, 'a resync does not displace a copy that has tables to finish');
$source->query(q{SELECT tandem.resume_stream('s', 'three')});
is_in_sync($source, $source, $three, 'which can still go on');

for my $setting ('origin', 'replica')
{
	$source->fails(
		"SET session_replication_role = $setting; DROP EXTENSION pg_tandem CASCADE",
		'2BP01',
		qr/stream "s".*drop_stream/s,
		"the extension cannot be dropped while it has a stream, as $setting");
}
ok($source->attempt('DROP EXTENSION IF EXISTS another')->{ok}, 'others can');

$source->query(q{SELECT tandem.drop_stream('s')});
is(leftovers($source) . leftovers($two),
	'', 'a dropped stream leaves no slot, publication or schema');
ok(wait_for_no_processes($source), 'and no process');
ok($source->attempt('DROP EXTENSION pg_tandem CASCADE')->{ok}, 'then the extension can be dropped');

done_testing();

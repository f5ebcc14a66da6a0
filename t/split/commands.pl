# Test tandem.split() and tandem.merge(), a source with no slot to spare, and max_retained.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(new_target);
use TandemTest::Streams qw(new_host wait_for_state is_in_sync leftovers);
use TandemTest::Split   qw(wait_for_split wait_for_one_slot take_down bring_up);

my $cluster = new_cluster('main', wal_level => 'logical');
my $tables =
  q{CREATE TABLE item (id int PRIMARY KEY, note text);
    INSERT INTO item SELECT n, 'old' FROM generate_series(1, 200) n};
my $source = new_host($cluster, 'source', $tables);
my ($near, $far) = map { new_target($source, $cluster, $_, $tables) } qw(near far);

$source->query(<<'SQL');
SELECT tandem.create_stream('s', split_after => '0', merge_within => '0');
SELECT tandem.add_destination('s', 'near', copy => false),
  tandem.add_destination('s', 'far', copy => false)
SQL

my $STATE =
  q{SELECT is_split, (SELECT count(*) FROM tandem.split_merge),
      (SELECT count(*) FROM pg_replication_slots WHERE NOT temporary)}
  . q{ FROM tandem.destinations WHERE target = 'far'};

sub far_shows
{
	my ($condition) = @_;

	return $source->wait_for("SELECT $condition FROM tandem.destinations WHERE target = 'far'");
}

$source->fails(
	q{SELECT tandem.split('t', 'far')},
	'42704',
	qr/stream "t" does not exist/,
	'an unknown stream is refused');
$source->fails(
	q{SELECT tandem.merge('s', 'nobody')},
	'42704',
	qr/not a destination/,
	'and an unknown destination');
$source->fails(q{SELECT tandem.split('s', NULL)}, '22004', qr/target/, 'and none');
$source->fails(
	q{SELECT tandem.split('s', 'far', '-1 s')}, '22023',
	qr/merge_within/, 'and a negative threshold');
$source->fails(
	q{SELECT tandem.merge('s', 'far')},
	'55000',
	qr/not split off/,
	'and a merge without a split');

my $script = $source->query(q{SELECT tandem.split('s', 'far', dry_run => true)});
is($source->query($STATE), 'f|0|1', 'a dry run of a split changes nothing');
like($source->query($script), qr/^-- 1\. Copy slot \w+ to \w+\.$/m, 'its rows are a script');
is($source->query($STATE), 't|1|2', 'which splits');
$source->fails(
	q{SELECT tandem.split('s', 'far')},
	'55000',
	qr/of its own already/,
	'a second split is refused');
$source->query(q{UPDATE item SET note = 'split' WHERE id = 1});
is_in_sync($source, $source, $far, 'the clone feeds its destination');

$script = $source->query(q{SELECT tandem.merge('s', 'far', dry_run => true)});
is($source->query($STATE), 't|1|2', 'a dry run of a merge changes nothing');
$source->query($script);
is($source->query($STATE), 'f|2|1', 'its rows merge');
is( $source->query('SELECT action, automatic, status FROM tandem.split_merge ORDER BY happened_at'),
	"split|f|done\nmerge|f|done", 'the history has both');

$source->query(q{SELECT tandem.split('s', 'far', merge_within => '1 s')});
wait_for_one_slot($source);
is( $source->query(
		'SELECT action, automatic, threshold
		   FROM tandem.split_merge ORDER BY happened_at DESC LIMIT 1'
	),
	'merge|t|00:00:01',
	'a split with a threshold of its own ends by itself');

$source->query(
	q{SELECT tandem.split('s', 'far');
	  SELECT tandem.pause_stream('s', 'far'); UPDATE item SET note = 'paused' WHERE id = 2}
);
$source->wait_for(q{SELECT confirmed_flush_lsn > '}
	  . $source->query(q{SELECT pg_logical_emit_message(true, 'test', '')})
	  . q{' FROM tandem.destinations JOIN pg_replication_slots ON slot_name = capture WHERE }
	  . q{target = 'near'});
$source->fails(
	q{SELECT tandem.merge('s', 'far')},
	'55000',
	qr/It is paused/,
	'one that is paused behind the first slot is not merged');
$source->query(q{SELECT tandem.resume_stream('s'); SELECT tandem.merge('s', 'far')});
is_in_sync($source, $source, $far, 'once resumed it is, and has missed nothing');

# Of ten slots, the stream has one and two are kept spare.
$source->query(
	q{SELECT pg_create_physical_replication_slot('other_' || n) FROM generate_series(1, 7) n});
$source->fails(
	q{SELECT tandem.split('s', 'far', '0')}, '55000',
	qr/max_replication_slots/, 'a split needs a slot to spare');

my $REWRITTEN =
  'SELECT string_agg(id::text, \' \' ORDER BY id) FROM item JOIN private.before b USING (id)
     WHERE item.ctid <> b.place';

$far->query(
	'CREATE SCHEMA private; CREATE TABLE private.before AS SELECT id, ctid AS place FROM item');
take_down($far);
$source->query(<<'SQL');
UPDATE item SET note = 'new' WHERE id IN (7, 70);
DELETE FROM item WHERE id = 8;
INSERT INTO item VALUES (0);
SELECT tandem.alter_stream('s', split_after => '1 s', merge_within => '1 min')
SQL
far_shows(q{error ~ 'waiting for a replication slot'});
is( $source->query(
		q{SELECT automatic, cloned_capture FROM tandem.split_merge WHERE status = 'waiting'}),
	't|',
	'with no slot to spare, both views say who is waiting for what');

# Only a destination that holds WAL from before this is past the limit.
my $mark = $source->query(q{SELECT pg_logical_emit_message(true, 'test', repeat('x', 20000000))});

$source->query(
	q{SELECT tandem.catch_up('s', 'near'); SELECT tandem.alter_stream('s', max_retained => '16 MB')}
);
wait_for_state($source, $far, 'needs_resync');
far_shows(q{error ~ 'max_retained' AND error !~ 'waiting'});
$source->wait_for(
		"CHECKPOINT; SELECT bool_and(restart_lsn > '$mark') FROM pg_replication_slots "
	  . "WHERE slot_type = 'logical'");
pass('past max_retained it frees the WAL, though it was waiting for a slot');
$source->fails(
	q{SELECT tandem.split('s', 'far')},
	'55000',
	qr/needs a resync/,
	'and cannot be split');

bring_up($far);
wait_for_state($source, $far, 'streaming');
is($far->query($REWRITTEN),
	'7 70', 'it comes back by itself, and only the rows that differ are written');
$far->query('DROP SCHEMA private CASCADE');
is_in_sync($source, $source, $far, 'it equals the source');

$source->query(q{SELECT tandem.pause_stream('s', 'far')});
far_shows(q{error ~ 'waiting for a replication slot'});
$source->query(q{SELECT pg_drop_replication_slot('other_' || n) FROM generate_series(1, 7) n});
wait_for_split($source, 'far');
far_shows('error IS NULL');
pass('one that is waiting is split off when a slot is free');
$source->query(
	q{SELECT tandem.alter_stream('s', split_after => '0'); SELECT tandem.resume_stream('s')});
wait_for_one_slot($source);
pass('and merged back, whatever threshold a failed split had named');

$source->query(q{SELECT tandem.split('s', 'far', '0')});
take_down($far);
$source->query(q{SELECT tandem.alter_stream('s', max_retained => '0')});
$source->query(q{SELECT pg_logical_emit_message(true, 'test', repeat('x', 20000000))});
$source->query(
	q{SELECT tandem.catch_up('s', 'near'); SELECT tandem.alter_stream('s', max_retained => '16 MB')}
);
wait_for_state($source, $far, 'needs_resync');
wait_for_one_slot($source);
pass('one that is split off gives up its clone past max_retained');
$source->query(q{UPDATE item SET note = 'newer' WHERE id = 9});
bring_up($far);
wait_for_state($source, $far, 'streaming');
is_in_sync($source, $source, $far, 'and comes back equal');

my $locker = $far->session;

$locker->query('BEGIN; LOCK item IN SHARE MODE');
$source->query(
	q{SELECT tandem.alter_stream('s', max_retained => '0');
	  SELECT tandem.pause_stream('s', 'far'); UPDATE item SET note = 'newest' WHERE id = 10}
);
$source->query(q{SELECT tandem.resync('s', 'far', wait => false)});
$far->wait_for(
	q{SELECT count(*) > 0 FROM pg_locks WHERE relation = 'item'::regclass AND NOT granted});
take_down($far);
$locker->finish;
$source->query(q{SELECT pg_logical_emit_message(true, 'test', repeat('x', 20000000))});
$source->query(
	q{SELECT tandem.catch_up('s', 'near'); SELECT tandem.alter_stream('s', max_retained => '16 MB')}
);
wait_for_state($source, $far, 'needs_resync');
pass('so does one that goes down while it is being resynced');
bring_up($far);
wait_for_state($source, $far, 'streaming');
is_in_sync($source, $source, $far, 'which comes back equal too');

$source->query(q{SELECT tandem.split('s', 'far', '0'); SELECT tandem.drop_destination('s', 'far')});
wait_for_one_slot($source);
pass('a clone goes with its destination');
$source->query(q{SELECT tandem.split('s', 'near', '0'); SELECT tandem.drop_stream('s')});
is(leftovers($source), '', 'and with its stream');

done_testing();

# Test a stream's replication slot.  Lost changes must always be reported, an idle stream must not
# hold back WAL, and the source must be able to shut down.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(new_target block_inserts wait_until_blocked unblock);
use TandemTest::Streams qw(new_host state_of wait_for_state is_in_sync leftovers);

my $home = new_cluster('home');
my $away = new_cluster('away');
my $host = new_host($home, 'host', '');
my $source =
  new_target($host, $away, 'shop', 'CREATE TABLE item (id serial PRIMARY KEY, note text)');
my $target = new_target($host, $home, 'mirror');
my $CREATE = q{SELECT tandem.create_stream('s', source => 'shop')};
my $RESYNC = q{SELECT tandem.resync('s', 'mirror')};
my $ADD_ROW = 'INSERT INTO item DEFAULT VALUES';

is( $host->query(
		q{SELECT object FROM tandem.preflight('mirror', source => 'shop', purpose => 'stream')
		    WHERE level = 'error'}
	),
	'wal_level',
	'preflight names a missing setting');
$host->fails($CREATE, '55000', qr/wal_level = logical/, 'and so does create_stream');
$away->append_conf('postgresql.conf', 'wal_level = logical');
$away->restart;
$host->query($CREATE);
$host->query(q{SELECT tandem.add_destination('s', 'mirror')});
my $name = $host->query('SELECT publication FROM tandem.streams');

new_database($away, 'postgres')->query('CREATE TABLE noise AS SELECT generate_series(1, 20000)');
my $passed = $source->query('SELECT pg_current_wal_lsn()');
ok( $source->wait_for(
		"CHECKPOINT; SELECT bool_and(restart_lsn >= '$passed') FROM pg_replication_slots"),
	'an idle stream does not hold WAL back');

$host->query(q{SELECT tandem.pause_stream('s')});
$source->query($ADD_ROW);
ok($away->stop('fast'), 'the source shuts down under a paused destination');
$away->start;
$host->query(q{SELECT tandem.resume_stream('s')});
is_in_sync($host, $source, $target, 'which loses nothing');

# The second is more than the worker keeps, so that it stops reading.
$host->query(q{SELECT tandem.set_batching('s', max_bytes => '1 MB')});
for my $rows (1, 3000)
{
	my $blocker = block_inserts($target, 'item', 'true');

	$source->query($ADD_ROW);
	wait_until_blocked($target);
	$source->query(
		"INSERT INTO item (note) SELECT repeat('x', 10000) FROM generate_series(1, $rows)");
	ok($away->stop('fast'), "the source shuts down under a blocked destination, $rows rows behind");
	unblock($blocker);
	$away->start;
	$source->query('DELETE FROM item WHERE id > 10');
	is_in_sync($host, $source, $target, 'which loses nothing');
	$target->query('DROP TRIGGER blocker ON item');
}

$source->query(q{ALTER SYSTEM SET synchronous_standby_names = '*'; SELECT pg_reload_conf()});
$host->wait_for(q{SELECT error ~ 'synchronous standby' FROM tandem.destinations});
ok($source->wait_for('SELECT count(*) FROM pg_stat_replication', 0),
	'it refuses to become a synchronous standby');
$source->query(q{ALTER SYSTEM RESET synchronous_standby_names; SELECT pg_reload_conf()});
wait_for_state($host, $target, 'streaming');

sub while_paused
{
	my ($sql) = @_;

	$host->query(q{SELECT tandem.pause_stream('s')});
	$source->query($ADD_ROW);
	$source->wait_for("$sql; SELECT true");
	return;
}

while_paused("DO 'BEGIN PERFORM pg_drop_replication_slot(''$name''); END'");
ok( wait_for_state($host, $target, 'needs_resync'),
	'a dropped slot is noticed, even while nothing reads it');
$host->fails(
	q{SELECT tandem.catch_up('s')},
	'55000',
	qr/was dropped.*resync/s,
	'catch_up gives the cause and the cure');
like(
	$host->attempt(q{SELECT tandem.resume_stream('s')})->{err},
	qr/cannot go on/,
	'it cannot be resumed');
$host->query($RESYNC);
$source->query($ADD_ROW);
is_in_sync($host, $source, $target, 'resync repairs it');

while_paused(
	"DO 'BEGIN PERFORM pg_replication_slot_advance(''$name'', pg_current_wal_flush_lsn()); END'");
$host->query(q{SELECT tandem.resume_stream('s')});
ok(wait_for_state($host, $target, 'needs_resync'), 'so is a slot that was moved on');
$host->query($RESYNC);

$source->query("DROP PUBLICATION $name; $ADD_ROW");
ok(wait_for_state($host, $target, 'needs_resync'), 'and a dropped publication');
$host->query($RESYNC);
$source->query($ADD_ROW);
is_in_sync($host, $source, $target, 'resync repairs those too');

$away->stop;
$host->fails(
	q{SELECT tandem.drop_stream('s')},
	'08001',
	qr/force => true/,
	'a stream is not dropped without its source');
$away->start;
$source->query($ADD_ROW);
is_in_sync($host, $source, $target, 'and goes on');
$host->query(q{SELECT tandem.drop_stream('s')});
is(leftovers($source) . leftovers($target), '', 'nothing is left on either node');

my $FORCE = q{SELECT tandem.drop_stream('s', force => true)};

$host->query("$CREATE; $FORCE");
is(leftovers($source), '', 'force too clears a source that can be reached');
$host->query($CREATE);
$away->stop;
like(
	$host->attempt($FORCE)->{err},
	qr/WARNING: .*may stay on node "shop"/,
	'... and warns of one that cannot');
is($host->query('SELECT count(*) FROM tandem.streams'), 0, '... whose stream is forgotten');

done_testing();

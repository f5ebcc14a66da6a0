# Test a source and a target that are restored from a backup of their files, and a slot that loses
# its WAL.  A destination must need a resync exactly when it may have missed changes.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Backups qw(save_files restore_files);
use TandemTest::Jobs    qw(new_target);
use TandemTest::Streams qw(new_host is_in_sync);

# The source feeds one target by a stream of another host, and one by its own, which is restored
# with it.  The latter is routed, so it follows schema changes without waiting for their rows.
my $home = new_cluster('home');
my $shop = new_cluster('shop', wal_level => 'logical', autovacuum => 'off');
my $away = new_cluster('away');
my $source = new_host($shop, 'shop',
	'CREATE TABLE item (id serial PRIMARY KEY); CREATE TABLE entry (at timestamptz)');
my $host = new_host($home, 'host', '')->add_node(shop => $source);
my @streams = (
	[ $host, new_target($host, $away, 'mirror'), 'another host' ],
	[ $source, new_target($source, $away, 'own'), 'its own host' ]);
my $WRITE = 'INSERT INTO item DEFAULT VALUES; INSERT INTO entry VALUES (now())';

sub call
{
	my ($function) = @_;

	$_->[0]->query("SELECT tandem.$function('s')") for @streams;
	return;
}

sub all_in_sync
{
	my ($name) = @_;

	is_in_sync($_->[0], $source, $_->[1], "$name ($_->[2])") for @streams;
	return;
}

# Tests that each destination says why it needs a resync, and follows the source after one.
sub all_need_resync
{
	my ($why, $name) = @_;

	for my $stream (@streams)
	{
		my ($its_host, $target, $which) = @$stream;

		$its_host->wait_for('SELECT state FROM tandem.destinations', 'needs_resync');
		like($its_host->query('SELECT error FROM tandem.destinations'), $why, "$name ($which)");
		$its_host->query(q{SELECT tandem.resync('s', } . literal($target->name) . ')');
	}
	$source->query($WRITE);
	return all_in_sync('a resync repairs it');
}

# Tests what each target has when its destination has found that it needs a resync.
sub all_keep
{
	my ($sql, $expected, $name) = @_;

	for my $stream (@streams)
	{
		my ($its_host, $target, $which) = @$stream;

		$its_host->wait_for('SELECT state FROM tandem.destinations', 'needs_resync');
		is($target->query($sql), $expected, "$name ($which)");
	}
	return;
}

# WAL that no stream carries.
sub noise
{
	my ($bytes) = @_;

	return "SELECT pg_logical_emit_message(true, 'test', repeat('x', $bytes))";
}

# The source does one thing after its backup, and another after the restore, before any worker looks
# at it.
sub restore_source
{
	my ($before, $after) = @_;
	my $worker = $host->query('SELECT pid FROM tandem.streams');

	save_files($shop);
	call('resume_stream');
	$source->query("$before;" . noise(200_000));
	call('catch_up');

	kill 'STOP', $worker;
	restore_files($shop);
	$source->query($after);
	kill 'CONT', $worker;
	call('resume_stream');
	return;
}

$host->query(
	q{SELECT tandem.create_stream('s', source => 'shop', full_identity => true);
	  SELECT tandem.add_destination('s', 'mirror')}
);
$source->query(<<'SQL');
SELECT tandem.alter_node('own', node_group => 'all_rows');
SELECT tandem.route_by_filter('all_rows', '{entry}', 'true'), tandem.set_group('all_rows', 'send');
SELECT tandem.create_stream('s');
SELECT tandem.add_destination('s', 'own')
SQL
$source->query($WRITE);
call('catch_up');

restore_source('', noise(1_000_000) . ";$WRITE");
all_in_sync('a restored source that differs in no row needs no resync');

restore_source("$WRITE; ALTER TABLE item ADD gone int DEFAULT 1", noise(1_000_000));
all_keep('SELECT DISTINCT gone FROM item', 1, 'a target keeps a column that the source has lost');
all_need_resync(qr/put back/,
	'one that has lost a transaction is noticed, though its WAL has passed the position');

restore_source('', "$WRITE;" . noise(1_000_000));
all_need_resync(qr/put back/, 'so is one that has a transaction where a destination has passed');

restore_source(
	"$WRITE; ALTER TABLE item ADD lost int DEFAULT 1;"
	  . 'CREATE TABLE invoice (id int PRIMARY KEY, total int); INSERT INTO invoice VALUES (1, 9);'
	  . noise(5_000_000),
	"$WRITE; ALTER TABLE item ADD note text DEFAULT 'new';"
	  . q{CREATE TABLE memo (title text PRIMARY KEY); INSERT INTO memo VALUES ('a')});
all_keep('TABLE invoice', '1|9', 'a target keeps a table that the source has lost');
all_need_resync(qr/put back/, 'a source whose WAL ends before the position is noticed');
is($_->[1]->query('TABLE tandem_dropped.invoice'),
	'1|9', "the lost table is kept, and is not taken for the one that has its OID now ($_->[2])")
  for @streams;

$source->query('CREATE INDEX by_note ON item (note); COMMENT ON TABLE memo IS $$later$$');
call('catch_up');
is($_->[1]->query(q{SELECT to_regclass('by_note'), obj_description('memo'::regclass)}),
	'by_note|later', "catch_up waits for DDL at LSNs that the lost WAL had passed ($_->[2])")
  for @streams;

$source->query($WRITE);
call('catch_up');
$shop->stop('immediate');
$shop->start;
$source->query($WRITE);
call('resume_stream');
all_in_sync('a crash, which moves only the slots back, is not taken for a restore');

save_files($away);
$source->query($WRITE);

my $passed = $source->query('SELECT pg_current_wal_lsn()');

$source->wait_for("SELECT bool_and(confirmed_flush_lsn >= '$passed') FROM pg_replication_slots");
restore_files($away);
all_need_resync(qr/slot has moved on/, 'a restored target is noticed');

call('pause_stream');
$source->query("$WRITE; ALTER SYSTEM SET max_slot_wal_keep_size = 0; SELECT pg_reload_conf()");
$source->wait_for(
	q{SELECT FROM pg_switch_wal();
	  CHECKPOINT;
	  SELECT count(*) FROM pg_replication_slots WHERE restart_lsn <= '}
	  . $source->query('SELECT pg_current_wal_lsn()') . q{'},
	0);
$source->query('ALTER SYSTEM RESET max_slot_wal_keep_size; SELECT pg_reload_conf()');
all_need_resync(qr/lost its WAL/, 'and so is a slot that the source has invalidated');

done_testing();

# Test a stream whose target or source has a standby that stalls and is then promoted.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Backups qw(new_standby wait_for_replay on_cluster);
use TandemTest::Jobs    qw(new_target block_inserts wait_until_blocked unblock);
use TandemTest::Streams qw(new_host catch_up state_of wait_for_state is_in_sync);

my $host = new_host(new_cluster('home'), 'host', '');
my $source = new_target($host, new_cluster('shop', wal_level => 'logical'),
	'shop', 'CREATE TABLE entry (n int)');
my $target = new_target($host, new_cluster('away'), 'mirror');
my $WAITING = q{SELECT pid FROM pg_stat_activity
      WHERE wait_event = 'SyncRep' AND backend_type = 'client backend'};

sub make_synchronous
{
	my ($database, $standby) = @_;

	$database->query('ALTER SYSTEM SET synchronous_standby_names = '
		  . $standby->name
		  . '; SELECT pg_reload_conf()');
	$database->wait_for(q{SELECT count(*) FROM pg_stat_replication WHERE sync_state = 'sync'}, 1);

	# It is the checkpointer that tells commits to wait.
	$database->query('CHECKPOINT');
	return wait_for_replay($database, $standby);
}

# The standby, which is stopped, takes the place of the database's cluster.  Returns the database
# there.
sub fail_over
{
	my ($database, $standby) = @_;
	my $promoted = on_cluster($database, $standby);

	$database->cluster->stop('immediate');
	$standby->start;
	$standby->promote;
	$host->query('SELECT tandem.alter_node('
		  . literal($database->name) . ', '
		  . literal($promoted->conninfo)
		  . ')');
	return $promoted;
}

sub write_row
{
	my ($n) = @_;

	return $source->query("INSERT INTO entry VALUES ($n); SELECT pg_current_wal_lsn()");
}

$host->query(
	q{SELECT tandem.create_stream('s', source => 'shop', full_identity => true);
	  SELECT tandem.add_destination('s', 'mirror')}
);

my $standby = new_standby($target->cluster, 'away_sync');

make_synchronous($target, $standby);

my $blocker = block_inserts($target, 'entry', 'NEW.n = 1');
my $written = write_row(1);

wait_until_blocked($target);
$standby->stop;
unblock($blocker);
$target->wait_for("SELECT count(*) FROM ($WAITING) w", 1);
$host->fails(q{SELECT tandem.catch_up('s', timeout => '1 s')},
	'57014', qr/timed out/,
	q{a change is not applied until the target's synchronous standby has it});

my $first = $target->query($WAITING);

$host->query('SELECT pg_terminate_backend(pid) FROM tandem.streams');
$target->wait_for("SELECT count(*) FROM ($WAITING) w WHERE pid <> $first", 1);
is($target->query('TABLE entry'), 1, 'though the target shows it once the worker is ended');
is($host->query("SELECT applied_lsn < '$written' FROM tandem.destinations"),
	't', 'the next worker waits for the standby too');
$target = fail_over($target, $standby);
write_row(2);
is_in_sync($host, $source, $target,
	'so when that is promoted, it gets each row once, with no resync');

$standby = new_standby($target->cluster, 'away_async');
$standby->stop;
$written = write_row(3);
$source->wait_for(
	"SELECT confirmed_flush_lsn >= '$written' FROM pg_replication_slots WHERE slot_type = 'logical'"
);
$target = fail_over($target, $standby);
write_row(4);
wait_for_state($host, $target, 'needs_resync');
like(
	$host->query('SELECT error FROM tandem.destinations'),
	qr/slot has moved on/,
	'a promoted standby of the target that was behind needs a resync');
$host->query(q{SELECT tandem.resync('s', 'mirror')});
write_row(5);
is_in_sync($host, $source, $target, 'which repairs it');

$standby = new_standby($source->cluster, 'shop_sync');
make_synchronous($source, $standby);
$standby->stop;

# The standby has none of this.
$source->query(
	q{SET synchronous_commit = local; ALTER TABLE entry ADD lost int;
	  CREATE INDEX lost ON entry (lost)}
);
catch_up($host);

# The first change after DDL describes its table, and the stream waits until that one is visible.
$source->query('SET synchronous_commit = local; INSERT INTO entry VALUES (0)');
catch_up($host);

my $writer = $source->background('INSERT INTO entry VALUES (6)');

$source->wait_for("SELECT count(*) FROM ($WAITING AND query ~ '^INSERT') w", 1);
$host->query(q{SELECT tandem.catch_up('s', timeout => '150 s')});
is(state_of($host, $target),
	'streaming', q{a stream does not wait for the source's synchronous standby});
cmp_ok(
	$target->query('SELECT count(*) FROM entry'),
	'>',
	$source->query('SELECT count(*) FROM entry'),
	'so it can be ahead of what the source shows');

$source = fail_over($source, $standby);
$writer->finish;
wait_for_state($host, $target, 'needs_resync');
like(
	$host->query('SELECT error FROM tandem.destinations'),
	qr/another timeline/,
	'a promoted standby of the source is noticed');
write_row(7);
$source->query('CREATE TABLE memo (id int PRIMARY KEY); INSERT INTO memo VALUES (1)');
$host->query(q{SELECT tandem.resync('s', 'mirror')});
write_row(8);
is_in_sync($host, $source, $target,
	'a resync takes back what it never had, and the stream goes on from it');

$source->query(
	'ALTER TABLE entry RENAME n TO number; CREATE INDEX ON entry (number);
	 INSERT INTO entry VALUES (9)'
);
catch_up($host);
$target->query('DROP FUNCTION blocker CASCADE');
same_data($source, $target, definitions => 1, name => 'and so do its schema changes');

done_testing();

# Test pg_upgrade of a server that both runs a stream and is its source.

use strict;
use warnings;

use Cwd                     qw(abs_path getcwd);
use PostgreSQL::Test::Utils qw(command_ok run_command system_or_bail);
use Test::More;

use TandemTest;
use TandemTest::Backups qw(on_cluster);
use TandemTest::Jobs    qw(new_target);
use TandemTest::Streams qw(new_host catch_up wait_for_state is_in_sync leftovers);
use TandemTest::Peer    qw(peer_is_old);

my %settings = (
	wal_level => 'logical',
	shared_preload_libraries => 'pg_tandem',
	initdb => ['--data-checksums']);
my @clusters = (
	new_cluster('own', %settings),
	new_cluster('peer', %settings, install_path => peer_is_old() ? undef : $ENV{TANDEM_PEER}));
my ($old, $new) = sort { $a->pg_version->major <=> $b->pg_version->major } @clusters;
my $host = new_host($old, 'shop', <<'SQL');
CREATE TABLE item (n int, twice int GENERATED ALWAYS AS (2 * n) STORED);
INSERT INTO item VALUES (1);
CREATE VIEW items AS SELECT n FROM item;
CREATE INDEX by_n ON item (n);
CREATE ROLE planner;
INSERT INTO tandem.durations (source, table_name, seconds, owner)
  VALUES ('local', 'item', 1, 'planner');
SQL
my $target = new_target(
	$host, new_cluster('away'), 'mirror',
	'CREATE TABLE item (n int, twice int GENERATED ALWAYS AS (2 * n) STORED);
	 CREATE INDEX by_n ON item (n)');
my @bindirs = map {
	new_database($_, 'postgres')->query(q{SELECT setting FROM pg_config WHERE name = 'BINDIR'})
} $old, $new;

$host->query(
	q{SELECT tandem.create_stream('s', full_identity => true);
	  SELECT tandem.add_destination('s', 'mirror', workers => 1)}
);

# From version 17, pg_upgrade refuses a slot that has changes left, so it is dropped while no worker
# runs.
$old->append_conf('postgresql.conf', q{shared_preload_libraries = ''});
$old->restart;
$host->query(
	'UPDATE item SET n = 2; SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots');
$old->append_conf('postgresql.conf', 'shared_preload_libraries = pg_tandem');
$_->stop for $old, $new;

sub next_xid
{
	my ($control) = run_command([ "$bindirs[0]/pg_controldata", $old->data_dir ]);

	return ($control =~ /NextXID:\s*(\S+)/)[0];
}

my $before = next_xid();
my $top = getcwd();
my @paths = map { abs_path($_->data_dir) } $old, $new;

chdir PostgreSQL::Test::Utils::tempdir();
command_ok(
	[
		"$bindirs[1]/pg_upgrade", '-b',
		$bindirs[0], '-B',
		$bindirs[1], '-d',
		$paths[0], '-D',
		$paths[1], '-s',
		$new->host, '-p',
		$old->port, '-P',
		$new->port, $new->pg_version->major >= 15 ? '--no-sync' : ()
	],
	'pg_upgrade succeeds');
chdir $top;
is(next_xid(), $before, 'the old server has committed nothing meanwhile');

$new->start;
$host = on_cluster($host, $new);
is($host->attempt('UPDATE item SET n = 3')->{err}, '', 'the application can update at once');
$host->wait_for(q{SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'pg_tandem launcher'},
	0);
$host->fails(
	'DROP ROLE planner', '2BP01',
	qr/tandem\.durations/, 'a role that has rows still cannot be dropped');

$host->query(q{SELECT tandem.adopt_stream('s')});
wait_for_state($host, $target, 'needs_resync');
$host->query(q{SELECT tandem.resync('s', 'mirror'); UPDATE item SET n = 4});
is_in_sync($host, $host, $target, 'the stream goes on after adopt_stream and a resync');

# The upgrade has given other OIDs to all but the tables and their types.
$host->query(
	'ALTER INDEX by_n RENAME TO renamed; ALTER TABLE item ADD extra int DEFAULT 1; DROP VIEW items'
);
catch_up($host);
is( $target->query(
		q{SELECT to_regclass('by_n'), to_regclass('renamed'), to_regclass('items'), extra FROM item}
	),
	'|renamed||1',
	'... and follows changes of the objects from before the upgrade');

# This is how pg_upgrade starts a server.
$target->cluster->stop;
$host->query('UPDATE item SET n = 5');
system_or_bail(
	'pg_ctl', '-D', $target->cluster->data_dir,
	'-l', $target->cluster->logfile,
	'-o', '-b -c unix_socket_permissions=0700', 'start');
ok($host->wait_for(q{SELECT error ~ 'being upgraded' FROM tandem.destinations}),
	'nothing is written to a node inside pg_upgrade');
is($target->query('SELECT n FROM item'), 4, '... so its rows are as they were');
system_or_bail('pg_ctl', '-D', $target->cluster->data_dir, 'stop');
$target->cluster->start;
is_in_sync($host, $host, $target, 'it follows again after a normal start');

$host->query(q{SELECT tandem.drop_stream('s')});
is(leftovers($host), '', 'nothing is left');

done_testing();

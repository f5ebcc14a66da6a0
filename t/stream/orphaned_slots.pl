# Test that nothing leaves a slot on the source that no stream owns, and that a physical copy of
# the extension's server leaves the original's slot alone.

use strict;
use warnings;

use PostgreSQL::Test::Cluster;
use Test::More;

use TandemTest;
use TandemTest::Backups qw(on_cluster);
use TandemTest::Jobs    qw(new_target);
use TandemTest::Streams qw(new_host is_in_sync leftovers);

my $nodes = new_cluster('nodes', wal_level => 'logical');
my $home = new_cluster('home');
my $admin = new_database($home, 'postgres');
my $host = new_host($home, 'host');
my $source = new_target($host, $nodes, 'shop', 'CREATE TABLE item (id serial PRIMARY KEY)');
my $target = new_target($host, $nodes, 'mirror');
my $CREATE = q{SELECT tandem.create_stream('s', source => 'shop')};
my $WRITE = 'INSERT INTO item DEFAULT VALUES';
my $DROP = 'DROP DATABASE host WITH (FORCE)';

# The making of a slot waits for this writer.
my $writer = $source->session;

$writer->query("BEGIN; $WRITE");

my $call = $host->background($CREATE);

$source->wait_for('SELECT count(*) FROM pg_replication_slots', 1);
$host->query(
	q{SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE backend_type = 'pg_tandem call'}
);
$writer->query('COMMIT');
$writer->finish;
ok(!$call->finish->{ok}, 'a creation is cut short');
$host->wait_for('SELECT count(*) FROM tandem.streams', 0);
is(leftovers($source), '', 'its worker drops what it had made');

$host->query($CREATE);
$source->query($WRITE);
$host->query(q{SELECT tandem.add_destination('s', 'mirror', workers => 1)});

$host->fails("DROP SERVER $_ CASCADE", '2BP01', qr/"$_".*stream "s"/s, "server $_ is not dropped")
  for qw(shop mirror);
$host->fails('ALTER SERVER shop RENAME TO other', '2BP01', qr/rename.*stream "s"/s, 'nor renamed');
$host->fails(
	'DROP SCHEMA tandem CASCADE',
	'2BP01',
	qr/extension pg_tandem/,
	'nor is the schema dropped');
$admin->fails(
	$DROP, '55006',
	qr/being accessed/,
	'without preloading, the worker keeps its database from being dropped');
$admin->fails($DROP, '55006', qr/being accessed/, '... also at once again');
is_in_sync($host, $source, $target, 'and goes on');

$home->append_conf('postgresql.conf', 'shared_preload_libraries = pg_tandem');
$home->restart;
is_in_sync($host, $source, $target, 'a restart is not taken for a copy');
$admin->fails($DROP, '2BP01', qr/stream "s".*drop_stream/s,
	'with preloading, the refusal says why');

my $duplicate = PostgreSQL::Test::Cluster->new('twin');

$home->backup('twin');
$duplicate->init_from_backup($home, 'twin');

my $copy = on_cluster($host, $duplicate);
my $SENDER = 'SELECT active_pid FROM pg_replication_slots';
my $sender = $source->query($SENDER);

$duplicate->start;
ok( $copy->wait_for(q{SELECT error ~ 'adopt_stream' FROM tandem.streams}),
	'a copy of the files finds that the stream runs elsewhere');
like(
	$copy->attempt(q{SELECT tandem.drop_stream('s')})->{err},
	qr/only forgotten/,
	'and only forgets it');
is($source->query($SENDER), $sender, 'the original has kept its slot');
is(new_database($duplicate, 'postgres')->attempt($DROP)->{err},
	'', 'a database without streams can be dropped');
$duplicate->stop;
$source->query($WRITE);
is_in_sync($host, $source, $target, 'and goes on');

$host->query(q{SELECT tandem.drop_stream('s')});
is(leftovers($source), '', 'nothing is left');

done_testing();

# Test a stream whose connections stay open but stop carrying data.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(block_inserts wait_until_blocked unblock);
use TandemTest::Streams qw(new_host wait_for_state);
use TandemTest::Proxy;

my $cluster = new_cluster('main', wal_level => 'logical');
my $host = new_host($cluster, 'host', '');
my $source = new_database($cluster, 'shop');
my $target = new_database($cluster, 'mirror');
my $proxy = TandemTest::Proxy->new($cluster);
my $ADD_ROW = 'INSERT INTO entry DEFAULT VALUES';
my $OURS =
  q{FROM pg_stat_activity
      WHERE application_name ~ '^pg_tandem stream' AND datname = current_database()};

# Silences those of the stream's sessions in a database that meet a condition, writes, and returns
# their pids.
sub silence
{
	my ($database, $condition) = @_;
	my @pids;

	wait_until("a session with $condition",
		sub { @pids = split /\n/, $database->query("SELECT pid $OURS AND $condition") });
	$proxy->silence(@pids);
	$source->query($ADD_ROW);
	return join ', ', @pids;
}

$source->query('CREATE TABLE entry (n serial)');
$host->add_node($_->name => $_) for $source, $target;
$host->query(
	q{SELECT tandem.create_stream('s', source => 'shop', full_identity => true);
	  SELECT tandem.add_destination('s', 'mirror')}
);

# From here on only the worker connects, which gives a connection up after three seconds.
for my $node (
	map {
		$_->with(
			host => $proxy->host,
			keepalives_idle => 2,
			keepalives_interval => 1,
			keepalives_count => 1)
	} $source,
	$target)
{
	$host->query(
		'SELECT tandem.alter_node(' . literal($node->name) . ', ' . literal($node->conninfo) . ')');
}

my $direct = $host->query(
	q{SELECT string_agg(pid::text, ', ') FROM pg_stat_activity
	    WHERE application_name ~ '^pg_tandem stream'}
);

$host->query('SELECT pg_terminate_backend(pid) FROM tandem.streams');
$host->wait_for("SELECT count(*) FROM pg_stat_activity WHERE pid IN ($direct)", 0);

# Tests that the rows arrive, each once, and the silent sessions are gone from their node.
sub recovers
{
	my ($database, $pids, $name) = @_;
	my $ROWS = 'SELECT array_agg(n ORDER BY n) FROM entry';

	$database->wait_for("SELECT count(*) FROM pg_stat_activity WHERE pid IN ($pids)", 0);
	$source->query($ADD_ROW);
	$target->wait_for('SELECT max(n) FROM entry', $source->query('SELECT max(n) FROM entry'));
	return is($target->query($ROWS), $source->query($ROWS), $name);
}

recovers(
	$source,
	silence($source, q{backend_type = 'walsender' AND query ~ '^START_REPLICATION'}),
	'a silent WAL sender is replaced');
recovers(
	$target,
	silence($target, q{pid IN (SELECT pid FROM pg_locks WHERE locktype = 'advisory')}),
	'so is a silent session of the target');

my $blocker = block_inserts($target, 'entry', 'true');

$source->query($ADD_ROW);

my $writer = wait_until_blocked($target);

$proxy->silence($writer);
unblock($blocker);
recovers($target, $writer, 'also in the middle of a transaction');

$proxy->silence_all;
$source->query($ADD_ROW);
ok(wait_for_state($host, $target, 'retrying'), 'when nothing answers at all, the view says so');
$proxy->restore;
recovers($source, 0, 'and the stream goes on when the nodes are back');

silence($source, q{backend_type = 'client backend'});
$source->query('CREATE TABLE late (id int PRIMARY KEY); INSERT INTO late VALUES (1)');
ok($source->wait_for(q{SELECT count(*) FROM pg_publication_tables WHERE tablename = 'late'}, 1),
	'a silent session does not hide a new table');

done_testing();

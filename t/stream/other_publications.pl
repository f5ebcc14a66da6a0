# Test that a stream does not break the user's own publications, either by setting a replica
# identity or by writing to the extension's tables.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(new_target is_untouched);
use TandemTest::Streams qw(new_host wait_for_state is_in_sync leftovers);

my $cluster = new_cluster('main', wal_level => 'logical', max_worker_processes => 16);
my $host = new_host($cluster, 'host', 'CREATE TABLE item (id serial PRIMARY KEY)');
my $mirror = new_target($host, $cluster, 'mirror');
my $spare = new_target($host, $cluster, 'spare');
my $version = $host->query('SHOW server_version_num');

$spare->fails(
	'BEGIN; CREATE PUBLICATION everything FOR ALL TABLES; CREATE EXTENSION pg_tandem',
	'55000',
	qr/"everything".*another database/s,
	'the extension is not installed under FOR ALL TABLES');

$host->query(
	q{SELECT tandem.create_stream('s'); SELECT tandem.add_destination('s', 'mirror', workers => 1)}
);
like(
	$host->attempt('CREATE PUBLICATION everything FOR ALL TABLES')->{err},
	qr/WARNING.*"everything" includes the tables of pg_tandem/,
	'such a publication that comes later gets a warning');
$host->fails(
	q{SELECT tandem.copy('spare')},
	'55000',
	qr/"everything".*another database/s,
	'a job is then refused');
ok(is_untouched($spare), '... before it writes');
$host->query('INSERT INTO item DEFAULT VALUES');
is_in_sync($host, $host, $mirror, 'a stream goes on while nobody reads the publication');

$host->query(q{SELECT pg_create_logical_replication_slot('follower', 'pgoutput')});
wait_for_state($host, $mirror, 'stopped');
$host->fails(
	q{SELECT tandem.catch_up('s')}, '55000',
	qr/"everything"/, 'with a subscriber it stops, and says why');
$host->query(q{DROP PUBLICATION everything; INSERT INTO item DEFAULT VALUES});
wait_for_state($host, $mirror, 'streaming');
is_in_sync($host, $host, $mirror, 'and goes on by itself afterwards');

$host->fails(
	'BEGIN; CREATE PUBLICATION theirs; ALTER PUBLICATION theirs ADD TABLE tandem.stream',
	'55000',
	qr/"theirs" includes/,
	'a publication that may have a subscriber is not given those tables');

$host->query('CREATE PUBLICATION everything FOR '
	  . ($version >= 150000 ? 'TABLES IN SCHEMA tandem' : 'ALL TABLES'));
wait_for_state($host, $mirror, 'stopped');
$host->query(q{SELECT tandem.drop_stream('s')});
is($host->query('SELECT slot_name FROM pg_replication_slots; TABLE tandem.streams'),
	'follower', 'it can always be dropped');
$host->query(q{DROP PUBLICATION everything; SELECT pg_drop_replication_slot('follower')});

if ($version < 150000)
{
	done_testing();
	exit;
}

# The router needs the old value of "store", which the key lacks.
my $SALE =
  'CREATE TABLE sale (id int PRIMARY KEY, store text, n int,
     twice int GENERATED ALWAYS AS (2 * n) STORED);';
my $remote = new_target($host, $cluster, 'remote', $SALE);
my %THEIRS = ('a column list' => 'TABLE sale (id, store)');
my $UPDATE =
  'UPDATE sale SET n = 1; SELECT relreplident FROM pg_class WHERE oid = \'sale\'::regclass';

$THEIRS{'a generated column'} = 'TABLES IN SCHEMA public' if $version >= 180000;
$host->query($SALE);
for my $case ([ $host, 'local' ], [ $remote, 'remote' ])
{
	my ($source, $node) = @$case;
	my $CREATE =
	  "SELECT tandem.create_stream('s', '{sale}', source => '$node', full_identity => true)";

	$host->query("SELECT tandem.route_by_column('stores', '{sale}', 'store', source => '$node')");
	for my $what (sort keys %THEIRS)
	{
		my $PUBLISH = "CREATE PUBLICATION theirs FOR $THEIRS{$what}";

		$source->query($PUBLISH);
		$host->fails($CREATE, '55000', qr/public\.sale.*"theirs"/s,
			"$node: no full identity is set against $what");
		is($source->query("$UPDATE; DROP PUBLICATION theirs") . leftovers($source),
			'd', '... and nothing has changed');

		$host->query($CREATE);
		is($source->query($UPDATE), 'f', 'without that publication it is');

		# With the extension, within the transaction, so that the worker cannot have helped.
		$source->query($node eq 'local' ? "BEGIN; $PUBLISH; $UPDATE; COMMIT" : $PUBLISH);
		ok($source->wait_for($UPDATE, 'd'),
			'if the publication comes later, the key is the identity again');
		$host->fails(
			q{SELECT tandem.catch_up('s')}, '55000',
			qr/public\.sale.*"theirs"/s, '... and the stream names the table');
		$host->query(q{SELECT tandem.drop_stream('s')});
		$source->query('DROP PUBLICATION theirs');
	}
}

done_testing();

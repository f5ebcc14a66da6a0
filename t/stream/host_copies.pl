# Test copies of the extension's database on other servers, made by a dump and by a standby.  They
# must leave the original's stream alone while it runs, and be able to adopt it once it is gone.

use strict;
use warnings;

use PostgreSQL::Test::Utils qw(system_or_bail);
use Test::More;

use TandemTest;
use TandemTest::Backups qw(new_standby wait_for_replay on_cluster);
use TandemTest::Jobs    qw(new_target);
use TandemTest::Streams qw(new_host);

my $nodes = new_cluster('nodes', wal_level => 'logical');
my $home = new_cluster('home', shared_preload_libraries => 'pg_tandem');
my $host = new_host($home, 'host', '');
my $source = new_target($host, $nodes, 'shop',
	'CREATE TABLE sale (store int, n serial, note text, PRIMARY KEY (store, n))');
my $store = new_target($host, $nodes, 'north');
my $ROWS = 'SELECT store, n FROM sale WHERE store = 1 ORDER BY n';

$host->query(<<'SQL');
SELECT tandem.alter_node('north', external_id => '1', node_group => 'stores');
SELECT tandem.route_by_column('stores', '{sale}', 'store', source => 'shop');
SELECT tandem.create_stream('s', source => 'shop');
SELECT tandem.add_destination('s', 'north')
SQL

# Tests that the store gets its rows, and only those, by this host's stream.
sub flows
{
	my ($from, $name) = @_;

	$source->query('INSERT INTO sale (store) VALUES (1), (2)');
	$from->query(q{SELECT tandem.catch_up('s', timeout => '150 s')});
	return is($store->query('SELECT store, n FROM sale ORDER BY n'), $source->query($ROWS), $name);
}

# Whoever touched the stream would end one of these processes, or drop one of these objects.
sub production
{
	return $source->query(
		'SELECT slot_name, active_pid FROM pg_replication_slots;
		 SELECT oid FROM pg_publication ORDER BY 1'
	  )
	  . $store->query(
		q{SELECT pid FROM pg_locks WHERE locktype = 'advisory';
		  SELECT count(*) FROM pg_tables WHERE schemaname = 'tandem_meta'}
	  );
}

sub is_inert
{
	my ($copy, $what) = @_;

	$copy->wait_for(
		q{SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'pg_tandem launcher'}, 0);
	like($copy->query('SELECT pid, error FROM tandem.streams'),
		qr/^\|.*adopt_stream/, "in $what the stream does not start, and says why");
	$copy->fails(q{SELECT tandem.resume_stream('s')},
		'55000', qr/adopt_stream/, 'it cannot be resumed');
	$copy->fails(
		q{SELECT tandem.adopt_stream('s')},
		'55006',
		qr/running elsewhere.*node "\w+"/s,
		'nor adopted while the original runs');
	return;
}

flows($host, 'the original streams');

my $dump = PostgreSQL::Test::Utils::tempdir() . '/dump';
my $other = new_cluster('other', initdb => [], shared_preload_libraries => 'pg_tandem');
my @restored = map { new_database($other, $_) } qw(trial spare);
my $standby = new_standby($home, 'standby');
my $promoted = on_cluster($host, $standby);
my $before = production();

system_or_bail(qw(pg_dump -Fc -f), $dump, $host->conninfo);
system_or_bail(qw(pg_restore --exit-on-error -d), $_->conninfo, $dump) for @restored;
$other->restart;
wait_for_replay($host, $standby);
$standby->promote;

my $DEFINITIONS =
  q{SELECT * FROM tandem.nodes WHERE name <> 'local' ORDER BY 1; TABLE tandem.routers};

is( $restored[0]->query($DEFINITIONS),
	$host->query($DEFINITIONS),
	'a dump brings back the nodes and routers');

my $fresh = new_database($other, 'fresh');

$restored[0]->query('SELECT tandem.add_node('
	  . join(', ', map { literal($_) } 'fresh', $fresh->conninfo, 1, 'stores')
	  . ')');
$restored[0]->query(q{SELECT tandem.copy('fresh', source => 'shop')});
is($fresh->query('SELECT store, n FROM sale ORDER BY n'), $source->query($ROWS), 'which work');

is_inert($restored[0], 'a restored dump');
is_inert($promoted, 'a promoted standby');
like(
	$restored[0]->attempt(q{SELECT tandem.drop_stream('s')})->{err},
	qr/WARNING.*only forgotten/,
	'drop_stream says that it only forgets it');
is($restored[0]->query('TABLE tandem.streams'), '', 'and does');
flows($host, 'the original goes on');
is(production(), $before, 'with the sessions, the slot and the tables that it had');

for my $successor ([ $promoted, 'the promoted standby' ], [ $restored[1], 'a restored dump' ])
{
	my $application =
	  q{SELECT count(*) FROM pg_stat_activity WHERE application_name ~ '^pg_tandem stream'};

	$host->cluster->stop('immediate');
	$source->query('INSERT INTO sale (store) VALUES (1)');
	$source->wait_for($application, 0);
	$host = $successor->[0];
	$host->query(q{SELECT tandem.adopt_stream('s')});
	flows($host, "with its host gone, $successor->[1] adopts the stream, and needs no resync");
}

done_testing();

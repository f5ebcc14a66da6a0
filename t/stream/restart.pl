# Test a stream's functions inside their caller's transaction, and the stream after a server
# restart and in a restored dump.

use strict;
use warnings;

use PostgreSQL::Test::Utils qw(system_or_bail);
use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(new_target);
use TandemTest::Streams qw(new_host state_of is_in_sync leftovers);

my $cluster = new_cluster('main', wal_level => 'logical');
my $source = new_host($cluster, 'shop', 'CREATE TABLE item (id serial PRIMARY KEY)');
my $target = new_target($source, $cluster, 'mirror');
my $ADD_ROW = 'INSERT INTO item DEFAULT VALUES';
my $CREATE = q{SELECT tandem.create_stream('s')};
my $ADD = q{SELECT tandem.add_destination('s', 'mirror')};

$source->fails(
	"BEGIN; $ADD_ROW; $CREATE", '40P01',
	qr/COMMIT/, q{create_stream does not wait for its caller's write});
like($source->attempt("BEGIN; LOCK item IN SHARE MODE; $CREATE")->{err},
	qr/(?:55P03|40P01).*COMMIT/s, 'nor for its lock');
is(leftovers($source) . $source->query('TABLE tandem.streams'), '', 'and leaves nothing then');

$source->query("BEGIN; $CREATE; ROLLBACK");
is($source->query('SELECT stream FROM tandem.streams'),
	's', 'a stream outlasts a rollback, as its slot does');
$source->fails($CREATE, '42710', qr/already exists/, 'its name is taken');

$source->fails(
	"BEGIN; $ADD_ROW; $ADD", '40P01',
	qr/COMMIT/, q{add_destination does not wait for its caller's write});
$source->wait_for('SELECT count(*) FROM tandem.destinations', 0);
$source->query($ADD);
$source->fails(
	"BEGIN; $ADD_ROW; SELECT tandem.compare('mirror')", '40P01',
	qr/COMMIT/, 'nor does a compare');
$source->query($ADD_ROW);
is_in_sync($source, $source, $target, 'the stream is none the worse');

$cluster->set_standby_mode;
$cluster->restart;
$source->fails(
	q{SELECT tandem.pause_stream('s')},
	'25006',
	qr/on a standby/,
	'a standby refuses the calls');
$cluster->stop;
unlink $cluster->data_dir . '/standby.signal';

$cluster->start;
$source->query($ADD_ROW);
like(
	$source->query('SELECT state, error FROM tandem.destinations'),
	qr/^stopped\|.*shared_preload_libraries.*resume_stream/,
	'without preloading, the view says what to do after a restart');
$source->fails(
	q{SELECT tandem.catch_up('s')}, '55000',
	qr/shared_preload_libraries/, 'and so does catch_up');
$source->query(q{SELECT tandem.resume_stream('s')});
is_in_sync($source, $source, $target, 'resume_stream starts it');

my $dump = PostgreSQL::Test::Utils::tempdir() . '/dump';
my $restored = new_database($cluster, 'restored');
system_or_bail(qw(pg_dump -Fc --no-publications -f), $dump, $source->conninfo);
system_or_bail(qw(pg_restore --exit-on-error -d), $restored->conninfo, $dump);

$cluster->append_conf('postgresql.conf', q{shared_preload_libraries = 'pg_tandem'});
$cluster->restart;
$source->query($ADD_ROW);
is_in_sync($source, $source, $target, 'preloaded, it comes back by itself');

$source->wait_for(
	q{SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'pg_tandem launcher'}, 0);
like(
	$restored->query('SELECT pid, error FROM tandem.streams'),
	qr/^\|.*restored from/,
	'in a restored dump it does not');
$restored->fails("SELECT tandem.$_", '55000', qr/restored from/, "$_ is refused there")
  for q{resume_stream('s')}, q{resync('s', 'mirror')}, q{drop_destination('s', 'mirror')};
ok($restored->attempt('BEGIN; DROP EXTENSION pg_tandem CASCADE; ROLLBACK')->{ok},
	'it does not keep the extension');
$restored->query(q{SELECT tandem.drop_stream('s')});
$source->query($ADD_ROW);
is_in_sync($source, $source, $target, 'dropping it there leaves the original alone');

done_testing();

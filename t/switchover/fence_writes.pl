# Test which writes a fence stops and which it lets through, and how it is lifted and removed.  The
# fenced node has the version of PEER_CONFIG, if that is set, and never the extension.

use strict;
use warnings;

use IPC::Run;
use TandemTest;
use TandemTest::Fence   qw(is_fenced is_writable fence_objects);
use TandemTest::Peer    qw(peer_major new_peer);
use TandemTest::Streams qw(new_host leftovers);
use Test::More;

my $cluster = new_cluster('main', wal_level => 'logical');
my $uses_peer = peer_major() && peer_major() <= $cluster->pg_version->major;
my $old_cluster = $uses_peer ? new_peer('old') : $cluster;
my $host = new_host($cluster, 'host');
my $old = new_database($old_cluster, 'old');
my $new = new_database($cluster, 'new');
my $app = $old->with(user => 'app');

$_->query('CREATE ROLE app LOGIN') for $old, $uses_peer ? $new : ();
$old->query(<<'SQL');
GRANT CREATE ON DATABASE old TO app;
GRANT CREATE ON SCHEMA public TO app;
ALTER DEFAULT PRIVILEGES GRANT ALL ON SEQUENCES TO app;
SET ROLE app;
CREATE TABLE k (id int PRIMARY KEY);
INSERT INTO k VALUES (1), (2);
CREATE TABLE "Odd %s '$$""Name" (id int PRIMARY KEY);
CREATE UNLOGGED TABLE scratch (id int PRIMARY KEY);
CREATE TABLE tree (id int PRIMARY KEY) PARTITION BY RANGE (id);
CREATE TABLE branch PARTITION OF tree FOR VALUES FROM (0) TO (100) PARTITION BY RANGE (id);
CREATE TABLE leaf PARTITION OF branch FOR VALUES FROM (0) TO (50);
CREATE VIEW k_view AS TABLE k;
CREATE TABLE free_rule (id int);
CREATE RULE forward AS ON INSERT TO free_rule DO INSTEAD INSERT INTO k VALUES (new.id);

CREATE TABLE part (id int PRIMARY KEY) PARTITION BY RANGE (id);
CREATE TABLE part_moved PARTITION OF part FOR VALUES FROM (0) TO (10);
CREATE TABLE free_part PARTITION OF part FOR VALUES FROM (10) TO (20);
INSERT INTO part VALUES (1), (11);
CREATE TABLE parent (id int PRIMARY KEY);
CREATE TABLE free_child (PRIMARY KEY (id)) INHERITS (parent);
INSERT INTO parent VALUES (1);
INSERT INTO free_child VALUES (11);
CREATE TABLE free_owner (id int PRIMARY KEY);
CREATE TABLE owned (id int PRIMARY KEY REFERENCES free_owner ON DELETE CASCADE);
INSERT INTO free_owner VALUES (1);
INSERT INTO owned VALUES (1);
SQL
$new->query('CREATE TABLE free_owner (id int PRIMARY KEY); INSERT INTO free_owner VALUES (1)');
$host->add_node(old => $old)->add_node(new => $new);
$host->query(
	q{SELECT tandem.create_stream('s', source => 'old', exclude => '{free_*}');
	  SELECT tandem.add_destination('s', 'new')});

my $cached = $app->session;
my $snapshot = $app->session;
my $creator = $app->session;

$cached->query('PREPARE w AS DELETE FROM k WHERE id = 9;' . 'EXECUTE w;' x 7);
$_->query('BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1') for $snapshot, $creator;
$host->query(q{SELECT tandem.cutover('s', 'new', accept_definitions => true)});
is( $host->query(
		q{SELECT node, stream, moved_to, since > now() - '1 h'::interval FROM tandem.fences}),
	'old|s|new|t',
	'the view shows the fence');

is($cached->submit('EXECUTE w')->finish->{sqlstate}, '25006', 'it stops a cached plan');
is($snapshot->submit('INSERT INTO k VALUES (3)')->finish->{sqlstate},
	'25006', 'it stops an old snapshot');
$creator->query('CREATE TABLE under_snapshot (id int); ALTER TABLE k SET (fillfactor = 90)');
is($creator->submit('INSERT INTO under_snapshot VALUES (3)')->finish->{sqlstate},
	'25006', '... even in a table that it has made');

is_fenced($app, $_, 'new', "it stops $_")
  for 'INSERT INTO k VALUES (3)', 'UPDATE k SET id = id + 5', 'DELETE FROM k', 'TRUNCATE k',
  q{INSERT INTO "Odd %s '$$""Name" VALUES (1)},
  'INSERT INTO k VALUES (1) ON CONFLICT (id) DO UPDATE SET id = 7',
  'INSERT INTO k_view VALUES (3)', 'INSERT INTO free_rule VALUES (3)',
  'WITH gone AS (DELETE FROM k RETURNING id) SELECT count(*) FROM gone',
  'DELETE FROM free_owner', 'TRUNCATE free_owner CASCADE',
  (map { "INSERT INTO $_ VALUES (2)" } qw(tree branch leaf part part_moved parent)),
  'DELETE FROM part', 'TRUNCATE part', 'UPDATE part SET id = 2 WHERE id = 11',
  'UPDATE part SET id = 12 WHERE id = 1', 'DELETE FROM parent', 'TRUNCATE ONLY parent',
  $old->query('SHOW server_version_num') >= 150000
  ? 'MERGE INTO k USING (SELECT 3) s(id) ON false WHEN NOT MATCHED THEN INSERT VALUES (s.id)'
  : ();
is_fenced($app, "COPY $_ FROM STDIN;\n2\n\\.\n", 'new', "it stops COPY into $_") for qw(tree part);
is_fenced(
	$old, 'SET session_replication_role = replica; DELETE FROM k',
	'new', q{it stops the node's own role, which is a superuser, under the replica role});
is_fenced(
	$app, 'SET pg_tandem.writer = on; DELETE FROM k',
	'new', q{it stops another role that has pg_tandem's setting});
is_fenced(
	$app, 'ALTER TABLE k DISABLE TRIGGER USER; DELETE FROM k',
	'new', 'it stops a script that disables triggers');
$app->fails(
	q{SELECT nextval(oid) FROM pg_class WHERE relname ~ '^pg_tandem_fence_'},
	'42501',
	qr/permission denied/,
	'default privileges do not let a role move the flag');

is_writable($app, $_, "it lets through $_")
  for 'SELECT * FROM k FOR UPDATE', 'INSERT INTO free_owner VALUES (2)',
  'INSERT INTO scratch VALUES (1)', 'INSERT INTO part VALUES (12)',
  'DELETE FROM part WHERE id = 11', 'UPDATE parent SET id = 12 WHERE id = 11',
  'TRUNCATE free_part, free_child', 'CREATE TEMP TABLE mine AS TABLE k; DELETE FROM mine',
  'CREATE TABLE free_later AS TABLE k; DELETE FROM free_later',
  'CREATE TABLE empty AS TABLE k WITH NO DATA';

is_fenced($app, "BEGIN; $_; INSERT INTO later VALUES (60)", 'new', "it covers $_")
  for 'CREATE TABLE later (id int)',
  'CREATE TABLE later PARTITION OF branch FOR VALUES FROM (50) TO (100)',
  'CREATE SCHEMA app CREATE TABLE later (id int)',
  'CREATE TABLE free_later (id int); ALTER TABLE free_later RENAME TO later',
  'CREATE UNLOGGED TABLE later (id int); ALTER TABLE later SET LOGGED';
is_fenced($app, 'CREATE TABLE later AS TABLE k', 'new', 'it stops CREATE TABLE AS');
is_fenced(
	$app, 'BEGIN; ALTER TABLE k RENAME TO free_k; DELETE FROM free_k',
	'new', 'a table keeps its fence under another name');
is($app->query('TABLE k ORDER BY 1'), "1\n2", 'the old side has its rows');

# A dump has the fence.  One without data has it lifted.
sub restored
{
	my ($name, @options) = @_;
	my $copy = new_database($old_cluster, $name);
	my $dump = ($uses_peer ? "$ENV{TANDEM_PEER}/bin/" : '') . 'pg_dump';

	IPC::Run::run([ $dump, '--no-publications', @options, $old->conninfo ], '>', \my $script)
	  or BAIL_OUT('pg_dump failed');
	$copy->attempt($script)->{ok} or BAIL_OUT('the restore failed');
	return $copy->with(user => 'app');
}

is_fenced(restored('whole'), 'DELETE FROM k', 'new', 'a restored dump is fenced');
is_writable(restored('bare', '--schema-only'), 'DELETE FROM k', '... unless it has no data');

$host->query(q{SELECT tandem.drop_stream('s')});
is_fenced($app, 'DELETE FROM k', 'new', 'the fence outlasts its stream');
like(
	$host->attempt(q{SELECT tandem.drop_node('old')})->{err},
	qr/node "old" stays fenced/,
	'... and its node');
is($host->query('TABLE tandem.fences'), '', '... which leaves the view');

$host->add_node(old => $old);
$old->query(q{SELECT setval(oid, 3) FROM pg_class WHERE relname ~ '^pg_tandem_fence_'});
is_writable(
	$app,
	'DELETE FROM k; DELETE FROM part; CREATE TABLE later AS TABLE k',
	'one statement lifts it');
$old->query(q{SELECT setval(oid, 2) FROM pg_class WHERE relname ~ '^pg_tandem_fence_'});

is(fence_objects($old), 'event flag function trigger', 'the node has all of the fence');
like($host->attempt(q{SELECT tandem.unfence('old')})->{err},
	qr/\A\z/, 'unfence() needs no record of it');
is(fence_objects($old) . leftovers($old), '', '... and leaves nothing');
is_writable($app, 'DELETE FROM k', '... so the node takes writes');
is($host->attempt(q{SELECT tandem.unfence('old')})->{err}, '', 'it can be repeated');
$host->fails(q{SELECT tandem.unfence('nobody')}, '42704', qr/nobody/, 'it needs a node');

done_testing();

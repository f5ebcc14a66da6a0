# Test DDL that takes away a streamed table's replica identity.  Updates and deletes on the source
# must keep working, and no change may be lost.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(new_target);
use TandemTest::Streams qw(new_host is_in_sync);

my $cluster = new_cluster('main', wal_level => 'logical');
my $TABLES = <<'SQL';
CREATE DOMAIN code AS int;
CREATE TABLE keyed (id int PRIMARY KEY, n int);
CREATE TABLE rekeyed (LIKE keyed INCLUDING ALL);
CREATE TABLE nothing (LIKE keyed INCLUDING ALL);
CREATE TABLE indexed (id int NOT NULL, n int);
CREATE UNIQUE INDEX indexed_id ON indexed (id);
ALTER TABLE indexed REPLICA IDENTITY USING INDEX indexed_id;
CREATE TABLE typed (id code PRIMARY KEY, n int);
CREATE TYPE pair AS (id int, n int);
CREATE TABLE paired OF pair (PRIMARY KEY (id));
CREATE TABLE parted (id int PRIMARY KEY, n int) PARTITION BY RANGE (id);
CREATE TABLE parted_0 PARTITION OF parted DEFAULT;
SQL
my $source = new_host($cluster, 'shop', $TABLES . join '',
	map { "INSERT INTO $_ VALUES (1, 0), (2, 0);" }
	  qw(keyed rekeyed nothing indexed typed paired parted));
my $target = new_target($source, $cluster, 'mirror');

$source->query(q{SELECT tandem.create_stream('s'); SELECT tandem.add_destination('s', 'mirror')});

# Within one transaction, so that the stream's worker cannot have helped.
sub writes_after
{
	my ($ddl, $table, $end) = @_;
	my $result = $source->attempt(
		"BEGIN; $ddl; UPDATE $table SET n = n + 1; DELETE FROM $table WHERE n < 0; $end");

	return like(
		$result->{ok} ? $result->{err} : "failed: $result->{err}",
		qr/\Apsql.*WARNING.*table public\.$table\w* is no longer streamed/s,
		"writes go on after $ddl" =~ s/\s+/ /gr);
}

my $ENTRIES = 'SELECT string_agg(oid::text, \' \' ORDER BY oid) FROM pg_publication_rel';
my $entries = $source->query($ENTRIES);

writes_after('DROP DOMAIN code CASCADE', 'typed', 'ROLLBACK');
writes_after('ALTER TYPE pair DROP ATTRIBUTE id CASCADE', 'paired', 'ROLLBACK');
writes_after('ALTER TABLE keyed DROP id', 'keyed', 'ROLLBACK');
writes_after('ALTER TABLE keyed DROP CONSTRAINT keyed_pkey, ADD PRIMARY KEY (id) DEFERRABLE',
	'keyed', 'ROLLBACK');
$source->query(
	'ALTER TABLE rekeyed DROP CONSTRAINT rekeyed_pkey, ADD PRIMARY KEY (id);
	 ALTER TABLE indexed ALTER id TYPE int USING id + 0'
);
$source->fails(
	'DROP INDEX CONCURRENTLY indexed_id',
	'2BP01',
	qr/public\.indexed.*replica identity/s,
	'an identity is not dropped concurrently');
is( $source->attempt(
		'CREATE INDEX spare ON indexed (n);
		 DROP INDEX CONCURRENTLY spare; DROP INDEX CONCURRENTLY IF EXISTS spare'
	)->{sqlstate},
	'',
	'another index is');
$source->query('ALTER TABLE IF EXISTS absent DROP id');
is($source->query($ENTRIES),
	$entries, 'all that, and a key that is replaced at once, leave the publication alone');

writes_after('ALTER TABLE keyed DROP CONSTRAINT keyed_pkey', 'keyed', 'COMMIT');
writes_after('ALTER TABLE parted DROP CONSTRAINT parted_pkey', 'parted', 'COMMIT');
writes_after('DROP INDEX indexed_id', 'indexed', 'COMMIT');
$source->query('CREATE ROLE clerk; ALTER TABLE nothing OWNER TO clerk');
writes_after(
	'SET session_replication_role = replica;
	 SET ROLE clerk;
	 ALTER TABLE nothing REPLICA IDENTITY NOTHING',
	'nothing', 'COMMIT');
$source->fails(
	q{SELECT tandem.catch_up('s')}, '55000',
	qr/indexed.*keyed.*nothing.*parted_0/s, 'catch_up names the tables');

$source->query(<<'SQL');
ALTER TABLE keyed ADD PRIMARY KEY (id);
ALTER TABLE parted ADD PRIMARY KEY (id);
ALTER TABLE nothing REPLICA IDENTITY DEFAULT;
SELECT tandem.alter_stream('s', full_identity => true)
SQL
is_in_sync($source, $source, $target, 'with an identity again, they get what they have missed');

SKIP:
{
	skip 'virtual columns came with version 18', 4
	  if $source->query('SHOW server_version_num') < 180000;

	writes_after('ALTER TABLE indexed ADD twice int GENERATED ALWAYS AS (2 * n) VIRTUAL',
		'indexed', 'ROLLBACK');
	$source->query(
		'CREATE TABLE computed (n int, twice int GENERATED ALWAYS AS (2 * n) VIRTUAL);
		 INSERT INTO computed VALUES (1)'
	);
	$source->fails(
		q{SELECT tandem.catch_up('s')},
		'55000',
		qr/public\.computed.*virtual/s,
		'a table with a virtual column is not given a full identity');
	is($source->attempt('UPDATE computed SET n = 2')->{err}, '', '... and can be updated');
	$source->query('ALTER TABLE computed ADD PRIMARY KEY (n)');
	is_in_sync($source, $source, $target, '... and is streamed by a key');
}

# A source without the extension.
my $remote = new_target($source, $cluster, 'remote',
	'CREATE TABLE item (id int PRIMARY KEY, n int); INSERT INTO item VALUES (1, 0)');
my $ddl = $remote->session;

$ddl->query('BEGIN; LOCK item IN SHARE MODE');

my $create = $source->background(q{SELECT tandem.create_stream('r', source => 'remote')});

# The call waits only briefly for the lock, and on a busy machine may have given up by now.
my $log = $cluster->logfile;
wait_until(
	'the call to reach the table',
	sub {
		$remote->query(
			q{SELECT count(*) FROM pg_locks WHERE relation = 'item'::regclass AND NOT granted})
		  || PostgreSQL::Test::Utils::slurp_file($log) =~
		  /could not publish the tables of stream "r"/;
	});
$ddl->query('ALTER TABLE item DROP CONSTRAINT item_pkey; COMMIT');
like($create->finish->{err},
	qr/(?:40001|55P03).*item/s, 'a table that loses its key while it is being published is not');
is($remote->attempt('UPDATE item SET n = 1')->{err}, '', '... and can be updated');

$ddl->query(
	'ALTER TABLE item ADD twice int GENERATED ALWAYS AS (2 * n) STORED,
	   ADD PRIMARY KEY (id) INCLUDE (twice)'
);
$source->query(q{SELECT tandem.create_stream('r', source => 'remote')});
$ddl->query('ALTER TABLE item DROP CONSTRAINT item_pkey');
$ddl->finish;
ok( $remote->wait_for('UPDATE item SET n = 2 RETURNING n', 2),
	'where the extension is not, the worker unpublishes the table');

my $PUBLISHED = q{SELECT count(*) FROM pg_publication_tables WHERE tablename = $$%s$$};
my %LOSSES = (
	deferred => [ '', 'DROP CONSTRAINT deferred_pkey, ADD PRIMARY KEY (id) DEFERRABLE' ],
	replaced => [
		'REPLICA IDENTITY USING INDEX replaced_pkey',
		'DROP CONSTRAINT replaced_pkey, ADD PRIMARY KEY (id)'
	]);

$LOSSES{computed} = [ 'REPLICA IDENTITY FULL', 'ADD twice int GENERATED ALWAYS AS (2 * n) VIRTUAL' ]
  if $source->query('SHOW server_version_num') >= 180000;
for my $table (sort keys %LOSSES)
{
	my ($identity, $loss) = @{ $LOSSES{$table} };

	$remote->query(
		"BEGIN; CREATE TABLE $table (id int PRIMARY KEY, n int); INSERT INTO $table VALUES (1, 0);"
		  . ($identity && "ALTER TABLE $table $identity;")
		  . 'COMMIT');
	$remote->wait_for(sprintf($PUBLISHED, $table), 1);

	# Publishing is a change of the catalog too, for which the worker looks once more.
	for my $look (1 .. 2)
	{
		my $lsn = $remote->query('SELECT pg_current_wal_insert_lsn()');

		$remote->query(q{SELECT pg_logical_emit_message(true, 'test', repeat('x', 10000))});
		$source->wait_for("SELECT source_lsn > '$lsn' FROM tandem.stream WHERE name = 'r'");
	}
	$remote->query("ALTER TABLE $table $loss");
	$remote->wait_for(sprintf($PUBLISHED, $table), 0);
	is($remote->attempt("UPDATE $table SET n = 1")->{err}, '', "... also after $loss");
}

$source->query(
	'CREATE SCHEMA spare; ALTER SCHEMA spare RENAME TO other; ALTER SCHEMA other OWNER TO clerk');
$source->fails(
	'ALTER SCHEMA tandem RENAME TO aside',
	'2BP01',
	qr/cannot rename schema tandem/,
	'the schema that the event triggers need keeps its name');

done_testing();

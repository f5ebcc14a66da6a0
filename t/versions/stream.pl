# Test a stream from PostgreSQL 12 or 13, where it works in another way than from later versions.

use strict;
use warnings;

use TandemTest;
use TandemTest::Backups       qw(save_files restore_files);
use TandemTest::Compare       qw(verdict);
use TandemTest::Jobs          qw(new_target);
use TandemTest::Peer          qw(skip_without_old_peer new_peer);
use TandemTest::SchemaChanges qw(is_followed);
use TandemTest::Streams       qw(new_host catch_up state_of wait_for_state is_in_sync leftovers);
use Test::More;

skip_without_old_peer();

my $old = new_peer('old', autovacuum => 'off');
my $new = new_cluster('new');
my $host = new_host($new, 'host');
my $source = new_target($host, $old, 'source', <<'SQL');
CREATE TABLE item (id serial PRIMARY KEY);
CREATE TABLE busy (id serial PRIMARY KEY);
CREATE TABLE other (id serial PRIMARY KEY)
SQL
my ($target, $second) = map { new_target($host, $new, $_) } qw(target second);
my $WRITE = 'INSERT INTO item DEFAULT VALUES';

sub has_rows
{
	my ($database, $table, $name) = @_;
	my $rows = "SELECT * FROM $table ORDER BY 1";

	catch_up($host);
	return is($database->query($rows), $source->query($rows), $name);
}

# Returns a session that has written to a table, and was doing so when the table was published.
sub publish_under_writer
{
	my ($table) = @_;
	my $writer = $source->session;

	$writer->query("BEGIN; INSERT INTO $table DEFAULT VALUES");
	$host->query("SELECT tandem.alter_stream('s', add_tables => '{$table}')");
	$source->wait_for("SELECT count(*) FROM pg_publication_tables WHERE tablename = '$table'", 1);
	return $writer;
}

is( $host->query(
		q{SELECT count(*) FROM tandem.preflight('target', source => 'source', purpose => 'stream')
		   WHERE level = 'warning' AND problem ~ 'stored out of line'}
	),
	$source->query(q{SELECT (current_setting('server_version_num')::int < 120010)::int}),
	'preflight warns of a release that leaves out long keys, and of no other');

$host->query(
	q{SELECT tandem.create_stream('s', '{item}', source => 'source', split_after => '0');
	  SELECT tandem.add_destination('s', 'target')}
);

# The WAL sender of some releases would go on taking such a table for unpublished.
my $writer = publish_under_writer('busy');

$source->wait_for(q{SELECT count(*) > 0 FROM pg_locks WHERE NOT granted});
$writer->query('COMMIT');
$writer->finish;
catch_up($host);
$source->query('INSERT INTO busy DEFAULT VALUES');
has_rows($target, 'busy', 'a table that was being written when it was published gets its changes');

# The source sends the transactions on other tables too, as empty ones.
$host->query(q{SELECT tandem.pause_stream('s')});
$source->query(<<"SQL");
DO \$\$ BEGIN
  FOR i IN 1 .. 300 LOOP $WRITE; COMMIT; INSERT INTO other DEFAULT VALUES; COMMIT; END LOOP;
END \$\$
SQL
$host->query(q{SELECT tandem.resume_stream('s')});
has_rows($target, 'item', 'changes arrive between empty transactions');
cmp_ok($target->query('SELECT count(DISTINCT xmin::text) FROM item'),
	'<', 250, '... which do not end a batch');

# The source does not say which transaction is a marker, so catch_up tells the worker by a lock.
my $worker = $host->query('SELECT pid FROM tandem.streams');

kill 'STOP', $worker;
my $waiter = $host->background(q{SELECT tandem.catch_up('s')});
ok( $host->wait_for(
		q{SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND mode = 'RowExclusiveLock'},
		1),
	'catch_up announces its marker');
kill 'CONT', $worker;
ok($waiter->finish->{ok}, '... and ends');

# A position is verified by its last commit, which here is an empty transaction.
for my $mode (qw(fast immediate))
{
	$source->query("$WRITE; INSERT INTO other DEFAULT VALUES");
	$source->query('INSERT INTO other DEFAULT VALUES');
	catch_up($host);
	$old->stop($mode);
	$old->start;
	$source->query($WRITE);
	has_rows($target, 'item', "the stream goes on after a shutdown in mode $mode");
}

$host->query(q{SELECT tandem.pause_stream('s')});
save_files($old);
$host->query(q{SELECT tandem.resume_stream('s')});
$source->query($WRITE);
catch_up($host);
kill 'STOP', $worker;
restore_files($old);
$source->query(q{SELECT pg_logical_emit_message(false, 'test', repeat('x', 1000000))});
$source->query('INSERT INTO other DEFAULT VALUES');
kill 'CONT', $worker;
wait_for_state($host, $target, 'needs_resync');
like($host->query('SELECT error FROM tandem.destinations'),
	qr/put back/, 'a source that is restored from a backup is noticed');
$host->query(q{SELECT tandem.resync('s', 'target')});
has_rows($target, 'item', '... and a resync repairs the target');

$host->query(q{SELECT tandem.alter_stream('s', add_tables => '{other}')});
$host->query(q{SELECT tandem.add_destination('s', 'second')});
$host->query(q{SELECT tandem.split('s', 'second', merge_within => '0')});
$source->query(
	"$WRITE; ALTER TABLE item ADD note text DEFAULT 'none'; CREATE INDEX ON item (note)");
is_followed($host, $source, $second, 'a destination that is split off follows rows and DDL');
$host->query(q{SELECT tandem.merge('s', 'second')});
$source->query($WRITE);
is_in_sync($host, $source, $second, '... and is merged back');
is(verdict($host, $target, q{source => 'source'}), 't|0|0|0|0', 'a destination compares equal');

$host->query(q{SELECT tandem.drop_stream('s')});

# Without a load, it is up to the caller to wait for the writer.
$host->query(q{SELECT tandem.create_stream('s', '{item}', source => 'source')});
$writer = publish_under_writer('busy');
$writer->query('COMMIT');
$writer->finish;
$target->query('INSERT INTO busy VALUES (' . $source->query('SELECT max(id) FROM busy') . ')');
$host->query(q{SELECT tandem.add_destination('s', 'target', copy => false)});
$source->query('INSERT INTO busy DEFAULT VALUES');
has_rows($target, 'busy', 'a destination that is added without a copy gets such a table too');

$host->query(q{SELECT tandem.drop_stream('s')});
is(leftovers($source), '', 'nothing is left on the source');

# A cutover that waits to refresh a view has the source's tables locked.
my $SHARE_LOCKS = q{SELECT count(*) FROM pg_locks WHERE mode = 'ShareLock' AND relation > 0};
my $reader = $target->session;

$_->query('CREATE MATERIALIZED VIEW total AS SELECT count(*) FROM busy') for $source, $target;
$host->query(q{SELECT tandem.create_stream('s', '{busy}', source => 'source')});
$host->query(q{SELECT tandem.add_destination('s', 'target', copy => false)});
$reader->query('BEGIN; TABLE total');

my $cutover = $host->background(q{SELECT tandem.cutover('s', 'target', false, true, false)});

$target->wait_for(q{SELECT count(*) FROM pg_locks WHERE NOT granted}, 1);
is($source->query($SHARE_LOCKS), 1, 'a cutover locks the source');
$new->stop('immediate');
$_->finish for $cutover, $reader;
$source->wait_for($SHARE_LOCKS, 0);
pass('... but not beyond a crash of its host');

done_testing();

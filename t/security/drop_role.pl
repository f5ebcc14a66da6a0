# Test that a role cannot be dropped while it owns streams, jobs, routers or mappings.

use strict;
use warnings;

use PostgreSQL::Test::Utils qw(system_or_bail);
use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(start_copy block_inserts wait_until_blocked unblock);
use TandemTest::Streams qw(new_host is_in_sync leftovers);

my $cluster = new_cluster('main', wal_level => 'logical');
my $admin = new_database($cluster, 'postgres');
my $TABLE = 'CREATE TABLE item (id int PRIMARY KEY, note text)';
my $host = new_host($cluster, 'host', "$TABLE; INSERT INTO item VALUES (1)");
my ($mirror, $slow) = map { new_database($cluster, $_) } qw(mirror slow);

# Superusers have no grants, and these have no nodes, so nothing else holds them back.
$admin->query('CREATE ROLE leaver SUPERUSER LOGIN; CREATE ROLE stayer SUPERUSER LOGIN');
for my $node ($mirror, $slow)
{
	$host->add_node($node->name => $node);
	$host->query(
		'CREATE USER MAPPING FOR PUBLIC SERVER ' . $node->name . q{ OPTIONS (user 'postgres')});
}
my ($leaver, $stayer) = map { $host->with(user => $_) } qw(leaver stayer);

my @tables = split /\n/, $host->query(<<'SQL');
SELECT relname FROM pg_class c JOIN pg_attribute ON attrelid = c.oid
WHERE relnamespace = 'tandem'::regnamespace AND relkind = 'r' AND atttypid = 'regrole'::regtype
  ORDER BY 1
SQL

# The tables in which a role has rows.
sub tables_of
{
	my ($database, $role) = @_;

	return join ' ', split /\n/,
	  $database->query(join '',
		map { "SELECT DISTINCT '$_' FROM tandem.$_ WHERE owner::text = '$role';" } @tables);
}

# The tables that DROP ROLE names when it refuses.
sub tables_that_hold
{
	my ($database, $role) = @_;

	return join ' ',
	  sort $database->attempt("BEGIN; DROP ROLE $role")->{err} =~
	  /column owner of table tandem\.(\w+)/g;
}

my $ROUTING = <<'SQL';
SELECT tandem.create_boundaries('item');
SELECT tandem.route_by_filter('stores', '{item}', 'id > 0');
SELECT tandem.map_table('stores', 'item', exclude_columns => '{note}');
SQL
$host->query(q{SELECT tandem.alter_node(name, node_group => 'everything') FROM tandem.nodes});
$_->query($ROUTING) for $leaver, $stayer;
$leaver->query(q{SELECT tandem.create_stream('s'); SELECT tandem.add_destination('s', 'mirror')});
$host->query(q{INSERT INTO tandem.fence VALUES ('0', 'slow', 'leaver', 'gone', 'mirror', now())});
my $kept = tables_of($host, 'stayer');

is(tables_of($host, 'leaver'), "@tables", 'the role has a row in every table that names owners');
is(tables_that_hold($host, 'leaver'), "@tables", 'each of them stops DROP ROLE');
$admin->fails(
	'DROP ROLE leaver',
	'2BP01',
	qr/objects in database host/,
	'... also in another database');
$host->fails(
	'REASSIGN OWNED BY leaver TO stayer; DROP OWNED BY stayer, leaver',
	'2BP01',
	qr/"leaver".*stream "s".*drop_stream/s,
	'DROP OWNED refuses while it has a stream');
is(tables_of($host, 'stayer'), $kept, '... and drops nothing');
$host->query('INSERT INTO item VALUES (2)');
is_in_sync($leaver, $host, $mirror, 'the stream goes on');

my $restored = new_database($cluster, 'restored');
my $dump = $cluster->backup_dir . '/host.sql';
system_or_bail('pg_dump', '--no-publications', '-f', $dump, '-d', $host->conninfo);
$restored->run_files($dump);
is( tables_that_hold($restored, 'leaver'),
	tables_of($restored, 'leaver'),
	'the rows of a restored dump hold the role too');
$restored->query('DROP OWNED BY leaver');
is(tables_of($restored, 'leaver'), '', '... until DROP OWNED, which takes its inert stream along');

$host->query(
	'ALTER ROLE leaver NOLOGIN; SELECT pg_terminate_backend(pid, 60000) FROM tandem.streams');
like(
	$host->query('SELECT error FROM tandem.streams'),
	qr/owner may not log in/,
	'a stream says so if its owner is locked out');
$host->query('ALTER ROLE leaver LOGIN');
$host->query(q{SET ROLE leaver; SELECT tandem.drop_stream('s')});
$slow->query($TABLE);
my $blocker = block_inserts($slow, 'item', 'true');
my $job = start_copy($leaver, $slow);
wait_until_blocked($slow);
$host->fails(
	'DROP OWNED BY leaver',
	'55006',
	qr/job $job is running/,
	'DROP OWNED refuses while a job runs');
unblock($blocker);
$host->query("SELECT tandem.wait($job)");

my $writer = $leaver->session;
$writer->query(
	q{BEGIN; INSERT INTO tandem.durations (source, table_name, seconds) VALUES ('local', 'late', 1)}
);
my $drop = $host->background('DROP OWNED BY leaver');
$host->wait_for(q{SELECT count(*) FROM pg_locks WHERE NOT granted}, 1);
$writer->query('COMMIT');
$writer->finish;
ok($drop->finish->{ok}, 'it waits for a row that is being added, and then works');
is(tables_of($host, 'leaver'), '', 'no row of the role is left');
is(tables_of($host, 'stayer'), $kept, 'those of another stay');
ok($admin->attempt('DROP ROLE leaver')->{ok}, 'the role can go');
is(leftovers($host) . leftovers($mirror), '', '... and leaves no slot');

$host->fails(
	q{CREATE TRIGGER t AFTER INSERT ON item FOR EACH ROW EXECUTE FUNCTION tandem.note_owner();
	  INSERT INTO item VALUES (3)},
	'39P01',
	qr/only for the tables of pg_tandem/,
	'the trigger serves no other table');

# pg_upgrade keeps the rows, but not what ties them to their roles.
$host->query('CREATE ROLE ghost SUPERUSER LOGIN');
$host->with(user => 'ghost')->query($ROUTING);
$host->query(q{DELETE FROM pg_shdepend WHERE refobjid = 'ghost'::regrole; DROP ROLE ghost});
is( $host->attempt('CREATE TABLE child () INHERITS (item); ALTER TABLE child RENAME TO heir')
	  ->{err},
	'', 'the routers of a role that is gone break no DDL');

$_->query('DROP EXTENSION pg_tandem CASCADE') for $host, $restored;
ok($admin->attempt('DROP ROLE stayer')->{ok}, 'without the extension, nothing holds a role');

done_testing();

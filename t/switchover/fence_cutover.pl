# Test that a cutover which fails, is cancelled or is killed leaves the right fence, that no write
# slips in before its fence closes, and what becomes of a fence's record on the host.

use strict;
use warnings;

use IPC::Run;
use TandemTest;
use TandemTest::Fence   qw(is_fenced is_writable fence_objects);
use TandemTest::Roles   qw(create_roles admit as_role set_hba);
use TandemTest::Streams qw(new_host leftovers);
use Test::More;

my $cluster = new_cluster('main', wal_level => 'logical', wal_writer_delay => '10s');
my $old = new_host($cluster, 'old', 'CREATE TABLE k (id serial PRIMARY KEY)');
my $new = new_database($cluster, 'new');
my $CUTOVER = q{SELECT tandem.cutover('s', 'new', verify => false)};
my $CALLER = q{FROM pg_stat_activity WHERE application_name = 'caller'};
my $WRITE = 'INSERT INTO k DEFAULT VALUES';

$old->add_node(new => $new)
  ->query(q{SELECT tandem.create_stream('s'); SELECT tandem.add_destination('s', 'new')});

# A trigger holds the cutover just before it closes the fence, or just before its last step.
$old->query(<<'SQL');
BEGIN;
CREATE FUNCTION tandem.hold() RETURNS trigger LANGUAGE plpgsql
  AS 'BEGIN PERFORM pg_advisory_xact_lock(TG_ARGV[0]::int); RETURN NULL; END';
CREATE TRIGGER hold AFTER UPDATE ON tandem.fence FOR EACH ROW WHEN (new.closed_at IS NOT NULL)
  EXECUTE FUNCTION tandem.hold(1);
CREATE TRIGGER hold AFTER DELETE ON tandem.destination FOR EACH ROW EXECUTE FUNCTION tandem.hold(2);
ALTER EXTENSION pg_tandem ADD FUNCTION tandem.hold;
COMMIT;
SQL

sub held_cutover
{
	my ($step) = @_;
	my $key = $step eq 'closing' ? 1 : 2;
	my $holder = $old->session;

	$holder->query("SELECT pg_advisory_lock($key)");

	my $call = $old->with(application_name => 'caller')->background($CUTOVER);

	$old->wait_for(
		"SELECT count(*) FROM pg_locks WHERE (classid, objid, objsubid) = (0, $key, 1)
		   AND NOT granted", 1);
	return ($call, $holder);
}

sub wait_for_no_call
{
	return $old->wait_for(
		q{SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'pg_tandem call'}, 0);
}

my ($call, $holder) = held_cutover('closing');

is(fence_objects($old), 'event flag function trigger', 'the fence is there before it is closed');
$old->query($WRITE);
$holder->finish;
like($call->finish->{err}, qr/ERROR: +55006/, 'a write just before it closes fails the cutover');
is(fence_objects($old) . $old->query('TABLE tandem.fence'), '', '... which removes the fence');

($call, $holder) = held_cutover('closing');
$old->query("SELECT pg_cancel_backend(pid) $CALLER");
is($call->finish->{sqlstate}, '57014', 'a cutover is cancelled');
is(fence_objects($old), '', '... and removes the fence');
$holder->finish;

($call, $holder) = held_cutover('closing');
$old->query("SELECT pg_terminate_backend(pid) $CALLER");
$call->finish;
wait_for_no_call();
$holder->finish;
is_writable($old, $WRITE, 'one that is killed leaves the source open');
is($old->query('TABLE tandem.fences'), '', '... as the view says');

($call, $holder) = held_cutover('dropping');
is_fenced($old, $WRITE, 'new', 'the source is closed before the destination is dropped');
$old->query("SELECT pg_cancel_backend(pid) $CALLER");
like($call->finish->{err}, qr/"local" stays fenced.*57014/s, '... and stays so after an error');
wait_for_no_call();
$holder->finish;

$new->query('INSERT INTO k VALUES (100)');
$old->fails(q{SELECT tandem.cutover('s', 'new')}, '22000', qr/1 extra/, 'another attempt fails');
is_fenced($old, $WRITE, 'new', '... and does not open it');
$new->query('DELETE FROM k WHERE id = 100');
$old->query("$CUTOVER; SELECT tandem.drop_stream('s')");
same_data($old, $new, name => 'a third one finishes');

$cluster->stop('immediate');
$cluster->start;
is_fenced($old, $WRITE, 'new', 'the fence survives a crash');

like(
	$old->attempt(q{BEGIN; TABLE k; SELECT tandem.unfence('local'); COMMIT})->{err},
	qr/WARNING: .*is lifted, but.*public\.k is locked by the calling transaction/s,
	'unfence() says if it cannot drop a trigger');
is_writable($old, $WRITE, '... but has lifted the fence');
$old->query(q{SELECT tandem.unfence('local')});
is(fence_objects($old) . leftovers($old), '', '... and can be repeated');

# An ordinary role, whose source is read-only by default and publishes all of its tables.
create_roles($old, 'mover');
$old->query('ALTER ROLE mover REPLICATION');

my $host = new_host($cluster, 'host');
my ($source, $target) = map { new_database($cluster, $_, 'OWNER mover') } qw(source target);
my $mover = as_role('mover', $host);

set_hba($cluster, 'local all mover scram-sha-256');
admit($host, 'mover');
$_->query('GRANT CREATE ON SCHEMA public TO mover') for $source, $target;
as_role('mover', $source)->query('CREATE TABLE k (id serial PRIMARY KEY)');
$mover->add_node($_->name => as_role('mover', $_)) for $source, $target;
$mover->query(
	q{SELECT tandem.create_stream('s', source => 'source');
	  SELECT tandem.add_destination('s', 'target')});

$source->query('REVOKE USAGE ON LANGUAGE plpgsql FROM PUBLIC');
$mover->fails(q{SELECT tandem.cutover('s', 'target', fence => true)},
	'42501', qr/plpgsql/, 'fence => true fails if there can be none');
$source->query('GRANT USAGE ON LANGUAGE plpgsql TO PUBLIC; CREATE SCHEMA tandem_meta');
like(
	$mover->attempt(q{SELECT tandem.cutover('s', 'target')})->{err},
	qr/\A[^\n]*WARNING: .*is not fenced.*may not create a fence.*Grant it/s,
	'by default that is a warning');

$source->query(
	q{DROP SCHEMA tandem_meta; CREATE PUBLICATION everything FOR ALL TABLES;
	  ALTER DATABASE source SET default_transaction_read_only = on});
$mover->query(
	q{SELECT tandem.add_destination('s', 'target', copy => false);
	  SELECT tandem.cutover('s', 'target', fence => true); SELECT tandem.drop_stream('s')});
is_fenced($source, "BEGIN READ WRITE; $WRITE", 'target', 'a read-only, published source is fenced');

create_roles($host, 'other');
admit($host, 'other');
is(as_role('other', $host)->query('TABLE tandem.fences'), '', 'another role does not see the row');

my $restored = new_database($cluster, 'restored');

IPC::Run::run([ 'pg_dump', $host->conninfo ], '>', \my $script) or BAIL_OUT('pg_dump failed');
$restored->attempt($script);
is(as_role('mover', $restored)->query('SELECT node, stream, moved_to FROM tandem.fences'),
	'source|s|target', 'a dump of the host has it');
$restored->query('DROP EXTENSION pg_tandem CASCADE');
$host->query('DROP OWNED BY mover CASCADE');
is($host->query('TABLE tandem.fence'), '', 'DROP OWNED on the host deletes it');
is_fenced($source, "BEGIN READ WRITE; $WRITE",
	'target', 'neither that nor DROP EXTENSION lifts the fence');

$host->add_node(source => $source)->query(q{SELECT tandem.unfence('source')});
is(fence_objects($source) . leftovers($source), 'publication', q{a superuser removes another's});

done_testing();

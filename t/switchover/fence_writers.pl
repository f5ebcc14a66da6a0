# Test that a fence is installed around the application's locks, and that a switchover waits for
# every transaction that was writing when the fence closed.

use strict;
use warnings;

use TandemTest;
use TandemTest::Fence   qw(is_fenced is_writable fence_objects);
use TandemTest::Streams qw(new_host);
use Test::More;

my $cluster = new_cluster(
	'main',
	wal_level => 'logical',
	max_prepared_transactions => 1,
	autovacuum_naptime => 1);
my ($old, $new) = map { new_database($cluster, $_) } qw(old new);

# A trigger holds the switchover at the step whose name somebody has locked.
my $host = new_host($cluster, 'host', <<'SQL');
CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql
  AS 'BEGIN PERFORM pg_advisory_xact_lock(hashtext(new.step)); RETURN new; END';
CREATE TRIGGER hold BEFORE UPDATE OF step ON tandem.switchover_state
  FOR EACH ROW EXECUTE FUNCTION hold();
SQL

$old->query(<<'SQL');
CREATE TABLE k (id int PRIMARY KEY);
CREATE TABLE other (id int PRIMARY KEY);
CREATE TABLE vacuumed (id int PRIMARY KEY, filler text) WITH (autovacuum_enabled = off,
  autovacuum_vacuum_cost_delay = 100, autovacuum_vacuum_cost_limit = 1, fillfactor = 10);
INSERT INTO vacuumed SELECT generate_series(1, 5000), repeat('x', 400);
SQL
$host->add_node(old => $old)->add_node(new => $new);
$host->query(
	q{SELECT tandem.create_stream('s', source => 'old');
	  SELECT tandem.add_destination('s', 'new')});

my $SWITCHOVER =
  q{SELECT tandem.switchover('s', 'new', reverse => false, verify => false, max_pause => '3 min')};

# The locks of pg_tandem itself have keys of two parts.
my $WAITING = <<'SQL';
SELECT count(*) FROM pg_locks JOIN pg_database d ON d.oid = database
 WHERE datname = current_database() AND locktype = 'advisory' AND objsubid = 1 AND NOT granted
SQL

sub hold_at
{
	my ($step) = @_;
	my $holder = $host->session;

	$holder->query("SELECT pg_advisory_lock(hashtext('$step'))");
	return $holder;
}

# Waits until the switchover has begun a query that matches, twice over.
sub wait_for_polls
{
	my ($pattern) = @_;

	for (1, 2)
	{
		my $now = $old->query('SELECT clock_timestamp()');

		$old->wait_for(
			"SELECT count(*) > 0 FROM pg_stat_activity WHERE datname = 'old'
			   AND pid <> pg_backend_pid() AND query ~ '$pattern' AND query_start > '$now'");
	}
	return;
}

sub is_still_closing
{
	my ($name) = @_;

	wait_for_polls('^SELECT relation::regclass');
	return is($host->query('SELECT step FROM tandem.switchovers'), 'closing', $name);
}

my $holder = hold_at('closing');
my $slow = $old->session;

$old->query('ALTER TABLE vacuumed SET (autovacuum_enabled = on)');
$old->wait_for(
	q{SELECT count(*) FROM pg_stat_progress_vacuum WHERE datname = 'old'
	    AND relid = 'vacuumed'::regclass}, 1);
$slow->query('BEGIN; LOCK k IN ROW EXCLUSIVE MODE');

my $call = $host->background($SWITCHOVER);

ok( $old->wait_for(
		q{SELECT string_agg(tgrelid::regclass::text, ' ' ORDER BY tgrelid) FROM pg_trigger},
		'other vacuumed'),
	'tables get their triggers past autovacuum, while one has a long transaction');
wait_for_polls('^WITH work');
is($old->attempt('SET lock_timeout = 1;' . 'DELETE FROM k; SELECT pg_sleep(0.01);' x 50)->{err},
	'', '... behind which nobody has to queue');
$host->fails(
	q{SELECT tandem.unfence('old')},
	'55006',
	qr/switchover of stream "s"/,
	'unfence() refuses during a switchover');
$slow->finish;

$host->wait_for($WAITING, 1);
$old->query(
	q{SELECT format('DROP TRIGGER %I ON other', tgname) FROM pg_trigger
	  WHERE tgrelid = 'other'::regclass \gexec});
$slow = $old->session;
$slow->query('BEGIN; DELETE FROM k WHERE false');
$holder->finish;
is_still_closing('a switchover waits for a writer that has only a lock');
$slow->finish;
like(
	$call->finish->{err},
	qr/55000.*public\.other is new, or its trigger was dropped/s,
	'a switchover fails if a trigger has been dropped');
$host->wait_for('SELECT count(*) FROM tandem.switchovers', 0);
is(fence_objects($old), '', '... and removes the fence');
$old->query('ALTER TABLE vacuumed SET (autovacuum_enabled = off)');

$holder = hold_at('closing');
$call = $host->background($SWITCHOVER);
$host->wait_for($WAITING, 1);

my ($gate, $preparing, $reader) = map { $old->session } 1 .. 3;

$gate->query('SELECT pg_advisory_lock(1)');
$reader->query('BEGIN; SELECT count(*) FROM k');
$preparing->query('BEGIN; INSERT INTO other VALUES (1)');

my $without_xid = $old->with(application_name => 'without_xid')
  ->background('INSERT INTO k SELECT 1 FROM pg_advisory_xact_lock(1)');

$old->wait_for($WAITING, 1);
is( $old->query(
		q{SELECT backend_xid IS NULL FROM pg_stat_activity WHERE application_name = 'without_xid'}),
	't',
	'a writer has passed the open fence, and has no transaction ID');
$holder->finish;

is_still_closing('the switchover waits for writers');
is_fenced($old, 'INSERT INTO k VALUES (2)', 'new', '... while new ones fail');
$preparing->query(q{PREPARE TRANSACTION 'late'});
$gate->finish;
ok($without_xid->finish->{ok}, 'the writer that had no ID commits');
is_still_closing('one that has been prepared since is still waited for');
$old->query(q{COMMIT PREPARED 'late'});
ok($call->finish->{ok}, 'a reader is not');
is($new->query('SELECT min(k.id), min(other.id) FROM k, other'), '1|1', 'both writes have arrived');
is_writable($new, 'DELETE FROM k', 'the new side takes writes');
$_->finish for $preparing, $reader;

done_testing();

# Test that no change is lost or repeated when a stream's worker dies while its COMMIT is in
# flight on the target.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(new_target wait_until_blocked);
use TandemTest::Streams qw(new_host is_in_sync);

my $home = new_cluster('home', wal_level => 'logical', restart_after_crash => 'on');
my $away =
  new_cluster('away', synchronous_standby_names => 'absent', synchronous_commit => 'local');
my $source = new_host($home, 'shop',
	'CREATE TABLE item (id serial PRIMARY KEY); CREATE TABLE entry (fate text)');
my $target = new_target($source, $away, 'mirror');
my $rows = 0;

$source->query(
	q{SELECT tandem.create_stream('s', full_identity => true);
	  SELECT tandem.add_destination('s', 'mirror')}
);

# A commit waits in a deferred trigger, where it can still fail, or for a standby, when it no longer
# can.
$target->query(<<'SQL');
CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
	IF NEW.fate = 'fails' THEN
		PERFORM pg_advisory_xact_lock_shared(4711);
	ELSE
		SET LOCAL synchronous_commit = on;
	END IF;
	RETURN NULL;
END $$;
CREATE CONSTRAINT TRIGGER hold AFTER INSERT ON entry INITIALLY DEFERRED
  FOR EACH ROW EXECUTE FUNCTION hold();
ALTER TABLE entry ENABLE ALWAYS TRIGGER hold
SQL

sub write_rows
{
	my ($fate) = @_;

	$rows += 3;
	return $source->query("BEGIN; INSERT INTO item DEFAULT VALUES; "
		  . "INSERT INTO entry VALUES ('$fate'), ('$fate'); COMMIT");
}

sub replace_worker
{
	my ($signal) = @_;
	my $pid = $source->query('SELECT pid FROM tandem.streams');

	kill $signal, $pid;
	return $source->wait_for("SELECT pid <> $pid FROM tandem.streams");
}

for my $signal (qw(TERM KILL))
{
	my $lock_holder = $target->session;

	$lock_holder->query('SELECT pg_advisory_lock(4711)');
	write_rows('fails');

	my $first = wait_until_blocked($target);

	replace_worker($signal);
	wait_until_blocked($target, $first);
	$lock_holder->finish;
	is_in_sync($source, $source, $target, "after SIG$signal, a commit that failed is made again");

	write_rows('succeeds');
	$target->wait_for(q{SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'}, 1);
	replace_worker($signal);
	is_in_sync($source, $source, $target, "after SIG$signal, one that succeeded unheard is not");
}
is($source->query('SELECT inserts, collisions FROM tandem.destinations'),
	"$rows|0", 'and each change is counted once');

done_testing();

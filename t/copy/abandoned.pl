# Test that purging an unfinished copy, or dropping its target node, removes the job's markers
# from the target.

use strict;
use warnings;

use PostgreSQL::Test::Utils qw(slurp_file system_or_bail);
use TandemTest;
use TandemTest::Jobs
  qw(new_target copy_to start_copy last_job block_inserts wait_until_blocked unblock);
use TandemTest::Streams qw(new_host leftovers);
use Test::More;

my $cluster = new_cluster('main', wal_level => 'logical');
my $source = new_host($cluster, 'source', <<'SQL');
CREATE TABLE items AS SELECT 1 AS id;
CREATE UNLOGGED TABLE others AS SELECT 1 AS id;
CREATE TABLE streamed (id int PRIMARY KEY);
SQL
my $purge = q{SELECT tandem.purge('0')};

# Returns a target on which a copy of these tables has failed.
sub failed_copy
{
	my ($name, $tables) = @_;
	my $target = new_target($source, $cluster, $name,
		'CREATE TABLE items (id int CHECK (id < 0)); CREATE UNLOGGED TABLE others (id int)');

	$source->attempt("SELECT tandem.copy('$name', '$tables')");
	leftovers($target) eq 'tandem_meta' or BAIL_OUT('the copy has left nothing');
	return $target;
}

my $target = failed_copy('purged', '{items, others}');
$source->query('SELECT tandem.purge()');
is(leftovers($target), 'tandem_meta', 'a job that is not purged keeps its markers');
is_deeply(
	[ @{ $source->attempt($purge) }{qw(out err)} ],
	[ 1, '' ],
	'purge forgets it without a word');
is(leftovers($target), '', '... and clears its target');

$target = failed_copy('dropped', '{items}');
$source->query(q{SELECT tandem.drop_node('dropped')});
is(leftovers($target), '', 'so does drop_node');
is($source->attempt($purge)->{err}, '', '... after which purge does not look for the node');

$target = failed_copy('guarded', '{items, streamed}');
like(
	$source->attempt($purge)->{err},
	qr/WARNING: .*tandem_meta\.copy_\w+ is left on node "guarded".*public\.streamed/s,
	'markers stay while a table of the job\'s is unfinished');
$source->fails(
	q{SELECT tandem.copy('guarded', '{streamed}')},
	'55000',
	qr/has not finished it/,
	'... so that a new copy still refuses it');

$target = failed_copy('emptied', '{items, streamed}');
$target->query('DROP TABLE streamed');
$source->query($purge);
is(leftovers($target), '', '... and go once that is dropped');

$target = failed_copy('closed', '{items}');
my $job = last_job($source);
$source->query('ALTER DATABASE closed ALLOW_CONNECTIONS off');
my $said = $source->attempt(q{SELECT tandem.drop_node('closed')});
is($source->query(q{SELECT count(*) FROM tandem.nodes WHERE name = 'closed'}),
	0, 'a node that cannot be reached is dropped all the same');
like(
	$said->{err},
	qr/WARNING: .*jobs \{$job\} may have left tables .* node "closed"/,
	'... with a warning');

# The job never hears of its commit, which waits for a standby.
my $away =
  new_cluster('away', synchronous_standby_names => 'absent', synchronous_commit => 'local');
$target = new_target($source, $away, 'appended', <<'SQL');
CREATE TABLE items (id int);
CREATE FUNCTION linger() RETURNS trigger
  LANGUAGE plpgsql AS 'BEGIN SET LOCAL synchronous_commit = on; RETURN NEW; END';
CREATE TRIGGER linger BEFORE INSERT ON items FOR EACH ROW EXECUTE FUNCTION linger();
ALTER TABLE items ENABLE ALWAYS TRIGGER linger
SQL
$job = start_copy($source, $target, q{'{items}'}, q{if_exists => 'append'});
$target->wait_for(q{SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'}, 1);
$source->query("SELECT tandem.cancel($job)");
$target->query(
	q{SELECT pg_terminate_backend(pid, 150000) FROM pg_stat_activity
	    WHERE application_name ~ '^pg_tandem'; DROP TRIGGER linger ON items}
);
$source->query(q{SELECT tandem.drop_node('appended')});
$source->add_node(appended => $target);
$source->fails(
	"SELECT tandem.resume($job)",
	'55000',
	qr/has no record of the job/,
	'an append that was given up is not resumed');
is($target->query('TABLE items'), 1, '... which would double its rows');

$target = new_target($source, $cluster, 'busy', 'CREATE TABLE items (id int)');
my $blocker = block_inserts($target, 'items', 'true');
my $restored = new_database($cluster, 'restored');
my $dump = $cluster->backup_dir . '/host.sql';
$job = start_copy($source, $target, q{'{items}'});
wait_until_blocked($target);
system_or_bail('pg_dump', '-f', $dump, '-d', $source->conninfo);
$restored->run_files($dump);
like(
	$restored->attempt(q{SELECT tandem.drop_node('busy')})->{err},
	qr/WARNING: .*Job $job still has sessions/s,
	'a restored dump leaves the markers of a job that runs on');
unblock($blocker);
is($source->query("SELECT state FROM tandem.wait($job)"), 'done', '... which ends');

$target = new_target($source, $cluster, 'shared');
$source->query(
	q{SELECT tandem.create_stream('s', tables => '{streamed}');
	  SELECT tandem.add_destination('s', 'shared')}
);
copy_to($source, $target, q{'{items}'});
is(leftovers($target), 'tandem_meta', 'a job leaves the schema to a stream');
$source->query(q{SELECT tandem.drop_stream('s')});
is(leftovers($target), '', '... which drops it');
unlike(slurp_file($cluster->logfile), qr/cannot drop schema/, '... and neither logs an error');

done_testing();

# Test compare(definitions => true): its verdict, views, hints and report, and what becomes of
# them when the job is interrupted or the nodes are busy.

use strict;
use warnings;

use TandemTest;
use TandemTest::Backups qw(new_standby wait_for_replay on_cluster);
use TandemTest::Compare qw(compare_call);
use TandemTest::Jobs    qw(new_target last_job);
use TandemTest::Manual  qw(statements);
use TandemTest::Roles   qw(create_roles admit as_role);
use TandemTest::Streams qw(new_host catch_up);
use Test::More;

my $cluster = new_cluster('main', wal_level => 'logical');
my $source = new_host($cluster, 'source', <<'SQL');
CREATE TABLE items (id serial PRIMARY KEY, n int);
CREATE INDEX items_n ON items (n);
CREATE TABLE notes (id int PRIMARY KEY);
INSERT INTO items (n) VALUES (0);
SQL
my $replica = new_target($source, $cluster, 'replica');
my ($ALERT) = grep { /healthy/ } statements('docs/nightly-check.md');
my $WITH = 'definitions => true';
my $COLUMNS = 'kind, object_type, object, source_definition, target_definition';
my $RESTORE = 'CREATE INDEX items_n ON items (n)';

# Runs a compare, and returns its result as equal|differing_definitions.
sub outcome
{
	my (@call) = @_;

	return $source->query('SELECT equal, differing_definitions FROM ' . compare_call(@call));
}

sub outcome_of
{
	my ($job) = @_;

	return $source->query(
		"SELECT state, equal, differing_definitions FROM tandem.comparisons WHERE job_id = $job");
}

# Returns the error of a compare with fail_on_difference.
sub failure
{
	my (@arguments) = @_;

	return $source->attempt(
		'SELECT ' . compare_call($replica, 'fail_on_difference => true', @arguments))->{err};
}

sub report
{
	return $source->query('SELECT tandem.report(' . last_job($source) . ')');
}

$source->query(q{SELECT tandem.copy('replica')});
is(outcome($replica, $WITH), 't|0', 'a fresh copy is equal');
like(report(), qr/state done.*The definitions are equal/s, '... as its report says');
$source->fails(
	'SELECT ' . compare_call($replica, 'definitions => NULL'), '22004',
	qr/definitions/, 'the argument must not be null');

$replica->query('DROP INDEX items_n');
is(outcome($replica), 't|', 'by default an index does not count');
is(outcome($replica, $WITH), 'f|1', 'with definitions it does');

my $job = last_job($source);

is( $source->query("SELECT $COLUMNS FROM tandem.definition_differences WHERE job_id = $job"),
	$source->query(q{SELECT * FROM tandem.compare_schema('replica')}),
	'... and the view has the rows of compare_schema');
like(report(), qr/state differs.*Definitions that differ: 1 .*items_n/s, '... as has the report');
is(outcome($replica, $WITH, $_), 't|0', "it does not count with $_")
  for q{tables => '{notes}'}, q{exclude => '{items}'};
is(outcome($replica, $WITH, q{mode => 'count'}), 'f|1', 'it counts in any mode');

outcome($replica);
is($source->query($ALERT), 'f', 'equal rows do not quiet the alert');
outcome($replica, $WITH, q{tables => '{notes}'});
outcome($replica);
is($source->query($ALERT), 'f', '... nor do the equal definitions of another table');
$replica->query($RESTORE);
outcome($replica, $WITH);
is($source->query($ALERT), 't', 'equal definitions do');
outcome($replica);
is($source->query('SELECT job_id FROM tandem.last_comparisons'),
	last_job($source), '... and then rows alone count again');

# The hints.
$replica->query('DROP INDEX items_n');

my $error = failure($WITH, q{exclude => '{notes}'});
my ($call) = $error =~ /(tandem\.repair_schema\(.*?\))/;

like($error, qr/22000.*differ: 1 \(missing index public.items_n\)/s, 'the error names an object');
unlike($error, qr/tandem\.repair\(|drop_extra/, '... and only the cure that is needed');
$source->query("SELECT $call");
same_data($source, $replica, schema => 'public', definitions => 1, name => '... which works');

$replica->query('CREATE INDEX surplus ON notes (id); UPDATE items SET n = 1');
like(
	failure($WITH),
	qr/tandem\.repair\(\d+\).*repair_schema\('replica'\).*drop_extra => true/,
	'rows and extra objects each have their cure');
like(
	$source->attempt('SELECT tandem.repair(' . last_job($source) . ')')->{err},
	qr/only rows are repaired.*repair_schema/s,
	'a repair says that it leaves the definitions');
is($replica->query(q{SELECT n, to_regclass('surplus') FROM items}), '0|surplus', '... and does');
$replica->query('DROP INDEX surplus; CREATE TABLE stray ()');
like(
	failure(),
	qr/HINT:  The view tandem.job_tables says why[^()]*$/,
	'no repair is advised for a table that only one node has');
$replica->query('DROP TABLE stray; INSERT INTO notes VALUES (1)');
like(failure(q{mode => 'count'}), qr/HINT: [^()]*mode => 'rows'[^()]*$/, '... nor for a count');
$replica->query('DELETE FROM notes');

# Owners and sequences.
create_roles($source, qw(mover));
admit($source, 'mover');
$replica->query('ALTER TABLE notes OWNER TO mover');
is(outcome($replica, $WITH), 'f|1', 'an owner counts');
is(outcome($replica, $WITH, 'owners => false'), 't|0', '... unless owners are left out');
$replica->query('ALTER TABLE notes OWNER TO CURRENT_USER');
$source->query(q{SELECT nextval('items_id_seq')});
is(outcome($replica, $WITH), 'f|1', 'a sequence that is behind counts');
is(outcome($replica, $WITH, 'sequences => false'), 't|0', '... unless sequences are left out');
$replica->query(q{SELECT nextval('items_id_seq')});
is(as_role('mover', $source)->query('SELECT count(*) FROM tandem.definition_differences'),
	0, 'another role sees none of the rows');

$replica->query(<<'SQL');
SELECT format('CREATE VIEW %I AS SELECT %L::text AS a', '<script>' || n, repeat('<b>', 5000))
  FROM generate_series(1, 120) n \gexec
SQL
is(outcome($replica, $WITH), 'f|120', 'many differences are all counted');

my $page = report();

unlike($page, qr/<script|<b><b>/, 'the report escapes them');
like($page, qr/100 of 120 are shown.*definition_differences/, '... shows only some');
cmp_ok(length $page, '<', 500_000, '... and cuts those short');
$replica->query(
	q{SELECT format('DROP VIEW %I', viewname) FROM pg_views WHERE schemaname = 'public' \gexec});

# A job waits for an advisory lock before it stores the outcome for the definitions.
$source->query(<<'SQL');
CREATE FUNCTION information_schema.hold() RETURNS trigger LANGUAGE plpgsql AS
  'BEGIN PERFORM pg_advisory_xact_lock_shared(7); RETURN NULL; END';
CREATE TRIGGER hold BEFORE DELETE ON tandem.definition_difference
  EXECUTE FUNCTION information_schema.hold();
SQL

# Starts a compare, and waits until it is there.  Returns the job and the session with the lock.
sub blocked_compare
{
	my ($target) = @_;
	my $holder = $source->session;

	$holder->query('SELECT pg_advisory_lock(7)');

	my $id = $source->query('SELECT job_id FROM ' . compare_call($target, $WITH, 'wait => false'));

	$source->wait_for(q{SELECT count(*) > 0 FROM pg_locks WHERE objid = 7 AND NOT granted});
	return ($id, $holder);
}

($job, my $holder) = blocked_compare($replica);
is(outcome_of($job), 'running||', 'equal rows are no verdict while the definitions are compared');
is($source->attempt('BEGIN; LOCK items NOWAIT; COMMIT')->{err}, '', '... and no table is locked');
$source->query("SELECT tandem.cancel($job)");
$holder->finish;
is(outcome_of($job), 'cancelled||', 'a job that is cancelled there has no verdict');
$replica->query('DROP INDEX items_n');
$source->query("SELECT tandem.resume($job)");
is(outcome_of($job), 'done|f|1', '... and reads the definitions anew when it is resumed');
$replica->query($RESTORE);
$source->query(
	"UPDATE tandem.job SET state = 'failed' WHERE job_id = $job; SELECT tandem.resume($job)");
is( outcome_of($job)
	  . $source->query("SELECT object FROM tandem.definition_differences WHERE job_id = $job"),
	'done|t|0',
	'... in place of what an earlier run has stored');

$_->query('CREATE VIEW busy AS SELECT * FROM notes') for $source, $replica;
$holder = $source->session;
$holder->query('BEGIN; CREATE OR REPLACE VIEW busy AS SELECT * FROM notes WHERE false');
is(outcome($replica, $WITH), 'f|1', 'an object that DDL keeps locked is not taken for equal');
$holder->finish;
$_->query('DROP VIEW busy') for $source, $replica;

$source->query(q{SELECT tandem.purge(older_than => '0')});
is($source->query('SELECT count(*) FROM tandem.definition_difference'), 0, 'purge removes them');

# A stream's destination.
my $live = new_target($source, $cluster, 'live');

$source->query(
	q{SELECT tandem.create_stream('s'); SELECT tandem.add_destination('s', 'live');
	  INSERT INTO items (n) VALUES (1)}
);
($job, $holder) = blocked_compare($live);
$source->query('INSERT INTO items (n) VALUES (2)');
catch_up($source);
is($live->query('SELECT max(n) FROM items'), 2, 'a destination goes on during the definitions');
$holder->finish;
$source->query("SELECT tandem.wait($job)");
is(outcome_of($job), 'done|t|0', '... and is equal, although its sequence is behind');
$source->query(q{SELECT tandem.drop_stream('s')});

# A standby that replays DDL only after the job has first read its definitions.
my $standby = on_cluster($source, new_standby($cluster, 'standby'));

$source->add_node(standby => $standby);
wait_for_replay($source, $standby->cluster);
$standby->query('SELECT pg_wal_replay_pause()');
$standby->wait_for('SELECT pg_get_wal_replay_pause_state()', 'paused');
$source->query('CREATE INDEX late ON notes (id)');
is(outcome('standby', $WITH, 'rechecks => 0'), 'f|1', 'without rechecks, a standby\'s lag counts');
$job = $source->query('SELECT job_id FROM ' . compare_call('standby', $WITH, 'wait => false'));
$standby->wait_for(
	q{SELECT count(*) > 0 FROM pg_stat_activity WHERE query ~ '^SELECT pg_last_wal_replay_lsn'});
$standby->query('SELECT pg_wal_replay_resume()');
$source->query("SELECT tandem.wait($job)");
is(outcome_of($job), 'done|t|0', 'with them, the job waits for the standby');

done_testing();

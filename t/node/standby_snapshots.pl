# Test that jobs that read a standby see one snapshot of it, and do not affect which rows it shows
# afterwards.

use strict;
use warnings;

use TandemTest;
use TandemTest::Backups qw(new_standby wait_for_replay on_cluster);
use TandemTest::Compare qw(verdict repair);
use TandemTest::Jobs    qw(new_target copy_to start_copy block_tasks wait_until_blocked unblock);
use TandemTest::Streams qw(new_host);
use Test::More;

my $cluster = new_cluster('primary', autovacuum => 'off', hot_standby_feedback => 'on');
my $other = new_cluster('other', initdb => [], max_worker_processes => 16);
my $primary = new_database($cluster, 'shop');
my $host = new_host($other, 'host');

$primary->query(<<'SQL');
CREATE TYPE mood AS ENUM ('fine');
CREATE TABLE a (id int PRIMARY KEY, mood mood DEFAULT 'fine');
CREATE TABLE b (LIKE a INCLUDING ALL);
CREATE TABLE keyless (LIKE a);
INSERT INTO a SELECT generate_series(-50, 0);
INSERT INTO b TABLE a;
INSERT INTO keyless TABLE a;
SELECT lo_from_bytea(4711, 'large');
SQL
my $replica = new_standby($cluster, 'standby');
my $standby = on_cluster($primary, $replica);
my $from = q{source => 'standby'};
$host->add_node(standby => $standby);

# So many subtransactions overflow the standby's snapshots.  A later commit makes it replay them.
my $writer = $primary->session;
$writer->query(<<'SQL');
BEGIN;
DO 'BEGIN FOR i IN 1..200 LOOP BEGIN
  INSERT INTO a VALUES (i); INSERT INTO b VALUES (i); INSERT INTO keyless VALUES (i);
  EXCEPTION WHEN division_by_zero THEN END; END LOOP; END'
SQL
$primary->query('INSERT INTO keyless VALUES (-51)');
wait_for_replay($primary, $replica);

my $target = new_target($host, $other, 'target');
copy_to($host, $target, $from);
same_data($standby, $target, definitions => 1, name => 'a standby is copied');

$target->query(
	'DELETE FROM a WHERE id = 0; DELETE FROM keyless WHERE id = 0; INSERT INTO b VALUES (-99)');
is(verdict($host, 'standby', q{source => 'target'}),
	'f|1|2|0|0', 'it can be the target of a compare');
is(verdict($host, $target, $from), 'f|2|1|0|0', '... or the source');
is(repair($host), '2|1|0', '... also of a repair');

# The target of this copy refuses a row, and is then given the rest by a resumed job.
my $strict = new_target($host, $other, 'strict',
	q{CREATE TYPE mood AS ENUM ('fine');
	  CREATE TABLE b (id int PRIMARY KEY CONSTRAINT low CHECK (id < 0), mood mood)}
);
$host->fails("SELECT tandem.copy('strict', $from)",
	'23514', qr/"low"/, q{a task's error is the job's});
$strict->query('ALTER TABLE b DROP CONSTRAINT low');
$host->query('SELECT tandem.resume(max(job_id)) FROM tandem.jobs');
same_data($standby, $strict, rows_only => 1, name => 'the job is resumed');

# Rows are committed, and the first attempt at a table is cut off, between the start and the
# reading.
my $later = new_target($host, $other, 'later');
my $blocker = block_tasks($host, q{NEW.state = 'running' AND NEW.phase = 'rows'});
my $job = start_copy($host, $later, $from, 'workers => 1');
wait_until_blocked($host);
$writer->query('COMMIT');
wait_for_replay($primary, $replica);
$later->query(
	q{SELECT pg_terminate_backend(pid) FROM pg_stat_activity
	    WHERE datname = 'later' AND application_name ~ '^pg_tandem'}
);
unblock($blocker);
$host->query("SELECT tandem.wait($job)");

my $counts =
  'SELECT (SELECT count(*) FROM a), (SELECT count(*) FROM b), (SELECT count(*) FROM keyless)';
is($later->query($counts), '51|51|52', 'a copy is of one snapshot');
is($standby->query($counts),
	'251|251|252', 'the standby has every row of the transaction that was open');

done_testing();

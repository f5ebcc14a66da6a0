# Test that a compare reports equality only when the tables are equal: in its result, in its HTML
# report, and in the alert query of docs/nightly-check.md.

use strict;
use warnings;

use TandemTest;
use TandemTest::Compare qw(compare_call verdict);
use TandemTest::Jobs
  qw(new_target last_job block_tasks wait_until_blocked unblock wait_for_no_processes);
use TandemTest::Streams qw(new_host);
use TandemTest::Manual  qw(statements);
use Test::More;

my $tables = <<'SQL';
CREATE TABLE items (id int PRIMARY KEY, n int);
CREATE TABLE notes (id int PRIMARY KEY);
CREATE TABLE counters (n int);
INSERT INTO items VALUES (1, 0);
SQL
my $cluster = new_cluster('main');
my $source = new_host($cluster, 'source', $tables);
my $replica = new_target($source, $cluster, 'replica', $tables);
my ($alert) = grep { /healthy/ } statements('docs/nightly-check.md');

sub report
{
	return $source->query('SELECT tandem.report(' . last_job($source) . ')');
}

sub badge
{
	return report() =~ /<span class="state (\w+)">/ ? $1 : 'none';
}

sub pass_check
{
	verdict($source, $replica);
	return is($source->query($alert), 't', 'an equal compare quiets the alert');
}

is($source->query($alert), 'f', 'the alert fires before any check has run');
pass_check();
is(badge(), 'done', '... and has a green badge');
$source->query(q{UPDATE tandem.job SET started_at = started_at - interval '26 hours'});
is($source->query($alert), 'f', 'it fires when a check did not run');
verdict($source, $replica, $_) for q{tables => '{notes}'}, q{mode => 'count'};
is($source->query($alert), 'f', '... whatever lesser compare did');

pass_check();
$replica->query('UPDATE items SET n = 1');
$source->fails(
	'SELECT ' . compare_call($replica, 'rechecks => 0', 'fail_on_difference => true'),
	'22000',
	qr/changed: 1, in 1 of 3 tables/,
	'one changed table reads as one');
is(badge(), 'differs', '... its badge is not green');
like(
	report(),
	qr/The nodes differ.{0,60}changed: 1, in 1 of 3 tables/,
	'... and the report says the same');
verdict($source, $replica, q{tables => '{notes}'});
is($source->query($alert), 'f', 'the alert fires, and another table does not quiet it');
$replica->query('UPDATE items SET n = 0; CREATE TABLE stray ()');
verdict($source, $replica);
is(badge(), 'differs', 'a failed table is not green');
$replica->query('DROP TABLE stray');

pass_check();
$source->query('ALTER DATABASE replica ALLOW_CONNECTIONS false');
$source->attempt('SELECT ' . compare_call($replica));
is($source->query($alert), 'f', 'it fires when the job failed');
$source->query('ALTER DATABASE replica ALLOW_CONNECTIONS true');

pass_check();
my $lock_holder = block_tasks($source, q{NEW.state = 'running'});
my $job = $source->query('SELECT job_id FROM ' . compare_call($replica, 'wait => false'));
wait_until_blocked($source);
is($source->query($alert), 't', 'it stays quiet while the next check runs');
$source->query("SELECT pg_terminate_backend(pid) FROM tandem.job WHERE job_id = $job");
$source->wait_for("SELECT state FROM tandem.jobs WHERE job_id = $job", 'interrupted');
unblock($lock_holder);
wait_for_no_processes($source);
is($source->query($alert), 'f', '... and fires when that is interrupted');

# The target lacks a row without a key, which changes before each look at it.
$source->query(<<'SQL');
INSERT INTO counters VALUES (0);
CREATE FUNCTION count_up() RETURNS trigger
  LANGUAGE plpgsql AS 'BEGIN UPDATE public.counters SET n = n + 1; RETURN NEW; END';
CREATE TRIGGER count_up BEFORE INSERT ON tandem.job_task FOR EACH ROW EXECUTE FUNCTION count_up();
SQL
is(verdict($source, $replica),
	'|0|0|0|1', 'a missing row without a key does not get away by changing');
is(badge(), 'unsettled', '... and a compare without a verdict is not green');
$source->query(
	q{CREATE OR REPLACE FUNCTION count_up() RETURNS trigger LANGUAGE plpgsql
  AS 'BEGIN DELETE FROM public.counters WHERE NEW.phase = ''recheck''; RETURN NEW; END'});
is(verdict($source, $replica), 't|0|0|0|0', 'one that is deleted is no difference');
$source->query('DROP FUNCTION count_up CASCADE');

# The target has an extra row that its index does not know.
$replica->query(<<'SQL');
INSERT INTO notes SELECT generate_series(1, 5000);
UPDATE pg_index SET indisready = false WHERE indexrelid = 'notes_pkey'::regclass;
\connect
INSERT INTO notes VALUES (0);
UPDATE pg_index SET indisready = true WHERE indexrelid = 'notes_pkey'::regclass;
SQL
$source->query('INSERT INTO notes SELECT generate_series(1, 5000)');
$source->fails(
	'SELECT ' . compare_call($replica, 'fail_on_difference => true'),
	'22000',
	qr/index is corrupt/,
	'a row that its index cannot find is not taken for deleted');

# A table that is mapped to one partition of a central table.
my $central = new_database($cluster, 'central');
my $store = new_host($cluster, 'store',
	'CREATE TABLE sale (store int, id int); INSERT INTO sale VALUES (1, 1)');

$central->query(<<'SQL');
CREATE TABLE sale (store int, id int) PARTITION BY LIST (store);
CREATE TABLE sale_1 PARTITION OF sale FOR VALUES IN (1);
CREATE TABLE sale_2 PARTITION OF sale FOR VALUES IN (2);
INSERT INTO sale VALUES (1, 1), (2, 1)
SQL
$store->query(
		'SELECT tandem.add_node(\'central\', '
	  . literal($central->conninfo)
	  . q{, node_group => 'central');
  SELECT tandem.map_table('central', 'sale', target_table => 'sale_1')});
is(verdict($store, $central, q{tables => '{sale}'}),
	't|0|0|0|0', 'the partitions of other stores are no difference');
$central->query('ALTER TABLE sale RENAME TO all_sales');
is(verdict($store, $central), 't|0|0|0|0', '... whatever their parent is called');
$central->query('CREATE TABLE stray (); INSERT INTO sale_1 VALUES (1, 2)');
is( verdict($store, $central, 'rechecks => 0')
	  . $store->query('SELECT table_name FROM tandem.job_tables WHERE error IS NOT NULL'),
	'f|0|1|0|0public.stray',
	'an extra row and another table still are');

done_testing();

# Test a copy whose source table is truncated, rewritten or altered between two segments.  The job
# must either give the right result or fail with an error that names the table.

use strict;
use warnings;

use TandemTest;
use TandemTest::Jobs
  qw(new_target start_copy block_tasks wait_until_blocked unblock wait_for_no_processes);
use Test::More;

my $cluster = new_cluster('main', autovacuum => 'off');
my $host = new_database($cluster, 'host');
my $source = new_database($cluster, 'source');

# With one row on each page, "many" has 26 MB.  The enum is only reached through other types.
my $fill = <<'SQL';
INSERT INTO many SELECT n / 2, n / 100.0, ARRAY[(n, 'calm')::part], repeat('x', 500)
  FROM generate_series(0, 3299) n;
INSERT INTO few SELECT n, n / 100.0, 'calm' FROM generate_series(1, 20) n;
SQL
$source->query(<<"SQL");
CREATE TYPE mood AS ENUM ('calm', 'cross');
CREATE DOMAIN temper AS mood;
CREATE TYPE part AS (size int, temper temper);
CREATE TABLE many (id int, price numeric(10, 2), parts part[], note text) WITH (fillfactor = 10);
CREATE TABLE few (id int PRIMARY KEY, price numeric(10, 2), mood mood);
$fill
SQL
$host->query('CREATE EXTENSION pg_tandem');
$host->add_node(source => $source);

my $targets = 0;

# Returns a new target, a blocker, and a job that has loaded all segments of "many" but the last,
# which it has not begun.
sub blocked_job
{
	$host->query('DELETE FROM tandem.durations');

	my $target = new_target($host, $cluster, 'target' . ++$targets);
	my $blocker = block_tasks($host, q{NEW.state = 'running' AND NEW.predicate ~ '^ctid >[^<]*$'});
	my $job = start_copy($host, $target, q{source => 'source'}, 'workers => 4');

	wait_until_blocked($host);
	$host->wait_for(<<"SQL");
SELECT count(*) > 2 AND count(*) FILTER (WHERE state <> 'done') = 1
  FROM tandem.job_tasks WHERE job_id = $job AND phase = 'rows'
SQL
	return ($target, $blocker, $job);
}

sub resumes
{
	my ($target, $job) = @_;

	local $Test::Builder::Level = $Test::Builder::Level + 1;
	is($host->query("SELECT state FROM tandem.resume($job)"), 'done', '... and the job resumes');
	same_data($source, $target, name => '... to the source as it is now');
	return;
}

# Each of these queues for the snapshot's locks, and so gets to run between the job's failure and
# its resumption.
sub queued
{
	my ($what, $sql) = @_;
	my ($target, $blocker, $job) = blocked_job();
	my $ddl = $source->background($sql);
	my $waiting = q{FROM pg_locks WHERE relation = 'many'::regclass AND NOT granted};

	$source->wait_for("SELECT count(*) $waiting", 1);

	my $pid = $source->query("SELECT pid $waiting");
	unblock($blocker);
	local $Test::Builder::Level = $Test::Builder::Level + 1;
	$host->fails(
		"SELECT tandem.wait($job)",
		'55P03',
		qr/table public\.many: .*awaited by process $pid /s,
		"$what fails the job, by name");
	ok($ddl->finish->{ok}, '... and then runs');
	return ($target, $job);
}

resumes(queued('TRUNCATE', "TRUNCATE many, few; $fill UPDATE few SET id = -id WHERE id > 10"));
resumes(queued('VACUUM FULL', 'DELETE FROM many WHERE id % 100 = 0; VACUUM FULL many, few'));

my $retype = 'ALTER TABLE many ALTER price TYPE numeric(10, 3) USING price + 0.001';
my ($target, $job) = queued('ALTER COLUMN TYPE', "$retype; ALTER TABLE few DROP price");
$host->fails(
	"SELECT tandem.resume($job)",
	'42804',
	qr/"price" of table public\.few was created as numeric\(10,2\), and is now gone/,
	'... after which a dropped column is refused');
$target->query('ALTER TABLE few DROP price');
$host->fails(
	"SELECT tandem.resume($job)",
	'42804',
	qr/table public\.many was created as numeric\(10,2\), and is now numeric\(10,3\)/,
	'... and so is one that would be rounded');
$target->query($retype);
resumes($target, $job);

# These wait for no lock, and the target would take the values that they change.
my $swap = join '', map { "ALTER TYPE mood RENAME VALUE $_;" } q{'calm' TO 'x'},
  q{'cross' TO 'calm'}, q{'x' TO 'cross'};
my $blocker;
for my $case ([ mood => $swap ],
	[ part => 'ALTER TYPE part DROP ATTRIBUTE temper, ADD ATTRIBUTE temper temper' ])
{
	my ($type, $sql) = @$case;

	($target, $blocker, $job) = blocked_job();
	$source->query($sql);
	unblock($blocker);
	$host->fails(
		"SELECT tandem.wait($job)",
		'55000',
		qr/table public\.many: type public\.$type on node "source" was altered/,
		"a change to type $type fails the job, by name");
	resumes($target, $job);
}

($target, $blocker, $job) = blocked_job();
$source->query(q{ALTER TYPE mood ADD VALUE 'glad'});
unblock($blocker);
is($host->query("SELECT state FROM tandem.wait($job)"), 'done', 'a new label does no harm');
same_data($source, $target);

($target, $blocker, $job) = blocked_job();
$host->query("SELECT tandem.cancel($job)");
unblock($blocker);
my $rename = q{ALTER TYPE mood RENAME VALUE 'cross' TO 'vexed'};
$source->query($rename);
like(
	$host->attempt("SELECT tandem.resume($job)")->{err},
	qr/ERROR: .*public\.few.*"vexed"/s,
	'a label that was renamed since a job stopped is named');
$target->query($rename);
resumes($target, $job);
ok(wait_for_no_processes($host), 'no process is left');

done_testing();

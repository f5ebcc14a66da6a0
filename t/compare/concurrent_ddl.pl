# Test a compare whose table is truncated, rewritten or altered between two phases.  The job must
# either give the right counts or fail that table with an error.

use strict;
use warnings;

use TandemTest;
use TandemTest::Compare qw(compare_call);
use TandemTest::Jobs    qw(new_target block_tasks wait_until_blocked unblock);
use TandemTest::Streams qw(new_host);
use Test::More;

my $tables = <<'SQL';
CREATE TYPE mood AS ENUM ('calm', 'cross');
CREATE TYPE part AS (size int, spare int);
CREATE TABLE items (id int PRIMARY KEY, size int, mood mood, part part);
SQL
my $fill =
  q{TRUNCATE items;
    INSERT INTO items SELECT n, n, 'calm', (n, n)::part FROM generate_series(1, 2000) n;};
my $cluster = new_cluster('main', autovacuum => 'off');
my $source = new_host($cluster, 'source', $tables . $fill);
my $target = new_target($source, $cluster, 'target',
	$tables . $fill . 'UPDATE items SET size = 0 WHERE id = 7');

sub blocked_at
{
	my ($phase) = @_;
	my $blocker = block_tasks($source, "NEW.state = 'running' AND NEW.phase = '$phase'");
	my $job = $source->query('SELECT job_id FROM ' . compare_call($target, 'wait => false'));

	wait_until_blocked($source);
	return ($job, $blocker);
}

# Returns equal|missing|extra|changed|the table's error, once the call has ended.
sub outcome
{
	my ($call, $job) = @_;

	$source->query("SELECT tandem.$call($job)");
	return $source->query(<<"SQL");
SELECT equal, c.missing, c.extra, c.changed, t.error
  FROM tandem.comparisons c JOIN tandem.job_tables t USING (job_id) WHERE job_id = $job
SQL
}

my %rewrites = (
	'TRUNCATE' => "BEGIN; $fill COMMIT",
	'VACUUM FULL' => 'VACUUM FULL items',
	'ALTER COLUMN TYPE' => 'ALTER TABLE items ALTER size TYPE bigint USING size + 0');
for my $what (sort keys %rewrites)
{
	my ($job, $blocker) = blocked_at('narrow');
	my $ddl = $source->background($rewrites{$what});

	$source->wait_for(
		q{SELECT count(*) FROM pg_locks WHERE relation = 'items'::regclass AND NOT granted}, 1);
	unblock($blocker);
	like(
		outcome(wait => $job),
		qr/^f[|].*could not obtain lock on relation "public\.items"/,
		"$what under the snapshot fails the table");
	ok($ddl->finish->{ok}, '... and then runs');

	($job, $blocker) = blocked_at('recheck');
	$source->query($rewrites{$what});
	unblock($blocker);
	is(outcome(wait => $job), 'f|0|0|1|', '... before a recheck, it changes no count');

	($job, $blocker) = blocked_at('narrow');
	$source->query("SELECT tandem.cancel($job)");
	unblock($blocker);
	$source->query($rewrites{$what});
	is(outcome(resume => $job), 'f|0|0|1|', '... nor before a resumption');
}

# With the change on both nodes, no row has the hash that the first round saw.
for my $case ([ mood => q{RENAME VALUE 'calm' TO 'still'} ], [ part => 'DROP ATTRIBUTE spare' ])
{
	my ($type, $change) = @$case;
	my ($job, $blocker) = blocked_at('narrow');

	$_->query("ALTER TYPE $type $change") for $source, $target;
	unblock($blocker);
	like(
		outcome(wait => $job),
		qr/^f[|].*type public\.$type on node "local" was altered/,
		"a change to type $type fails the table");
}

my ($job, $blocker) = blocked_at('examine');
$target->query(q{ALTER TYPE mood RENAME VALUE 'still' TO 'calm'});
unblock($blocker);
like(
	outcome(wait => $job),
	qr/^f[|].*type public\.mood on node "target" was altered/,
	'... also on the target alone');

($job, $blocker) = blocked_at('narrow');
$source->query("SELECT tandem.cancel($job)");
unblock($blocker);
$source->query(q{ALTER TYPE mood RENAME VALUE 'still' TO 'calm'});
is(outcome(resume => $job), 'f|0|0|1|', 'a resumed compare reads by the new labels');

done_testing();

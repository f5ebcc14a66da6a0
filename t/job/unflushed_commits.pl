# Test that a job counts only flushed commits, on servers that have synchronous_commit off and
# then crash.

use strict;
use warnings;

use TandemTest;
use TandemTest::Compare qw(verdict repair);
use TandemTest::Jobs
  qw(new_target copy_to start_copy last_job job_state block_inserts
  wait_until_blocked unblock wait_for_no_processes);
use Test::More;

my %lazy = (
	synchronous_commit => 'off',
	autovacuum => 'off',
	bgwriter_lru_maxpages => 0,
	restart_after_crash => 'on');
my $home = new_cluster('home', %lazy);
my $away = new_cluster('away', %lazy);
my $source = new_database($home, 'source');
my $tables = 'CREATE TABLE items (id int); CREATE TABLE others (id int);';
my %admin = map { $_->name => new_database($_, 'postgres') } $home, $away;

$source->query(<<"SQL");
CREATE EXTENSION pg_tandem;
$tables
INSERT INTO items SELECT generate_series(1, 20000);
INSERT INTO others SELECT n % 10 FROM generate_series(1, 100) n;
SQL
$_->query('CREATE TABLE canary ()') for values %admin;

# Stops the WAL writer in its sleep.  From now on a commit that does not flush its WAL stays in
# memory.
sub stop_flushing
{
	my ($cluster) = @_;
	my $admin = $admin{ $cluster->name };
	my $walwriter = q{FROM pg_stat_activity WHERE backend_type = 'walwriter'};

	$admin->query('CHECKPOINT');
	$admin->wait_for("SELECT count(*) $walwriter", 1);

	my $pid = $admin->query("SELECT pid $walwriter");
	wait_until(
		'the WAL writer to sleep',
		sub {
			kill 'CONT', $pid;
			$admin->wait_for("SELECT wait_event ILIKE 'WalWriterMain' $walwriter");
			kill 'STOP', $pid;
			$admin->query("SELECT wait_event ILIKE 'WalWriterMain' $walwriter") eq 't';
		});
	return $pid;
}

# Crashes the cluster, and tests that this loses an unflushed commit of an ordinary session.
sub crash
{
	my ($cluster, $walwriter) = @_;
	my $admin = $admin{ $cluster->name };

	$admin->query('INSERT INTO canary DEFAULT VALUES');
	kill 'KILL', $walwriter;
	$admin->wait_for(
		"SELECT pid <> $walwriter FROM pg_stat_activity WHERE backend_type = 'walwriter'");
	local $Test::Builder::Level = $Test::Builder::Level + 1;
	return is($admin->query('SELECT count(*) FROM canary'),
		0, 'a crash of ' . $cluster->name . ' loses what was not flushed');
}

# The target crashes when "others" is loaded and "items" is not.
sub crash_halfway
{
	my ($target) = @_;
	my $blocker = block_inserts($target, 'items', 'NEW.id = 1');
	my $walwriter = stop_flushing($away);
	my $job = start_copy($source, $target, 'workers => 2');

	wait_until_blocked($target);
	$source->wait_for(
		"SELECT state FROM tandem.job_tables WHERE job_id = $job AND table_name = 'public.others'",
		'done');
	crash($away, $walwriter);
	unblock($blocker);
	return $job;
}

my $target = new_target($source, $away, 'flushed', $tables);
my $job = crash_halfway($target);
is($source->query("SELECT state FROM tandem.wait($job)"), 'done',
	'... but none of a copy\'s tasks');
same_data($source, $target);

$target->query('DELETE FROM others WHERE id = 1');
verdict($source, $target);
my $walwriter = stop_flushing($away);
is(repair($source), '10|0|0', 'a repair ends');

# A session that drops its temporary tables as it goes would flush the canary.
wait_for_no_processes($target);
crash($away, $walwriter);
same_data($source, $target, name => '... but not the repair');

# The trigger overrules the job.  What is lost then would be lost by a failover to a standby that
# lags.
$target = new_target($source, $away, 'forgetful', $tables . <<'SQL');
CREATE FUNCTION hurry() RETURNS trigger
  LANGUAGE plpgsql AS 'BEGIN SET LOCAL synchronous_commit = off; RETURN NEW; END';
CREATE TRIGGER hurry BEFORE INSERT ON others FOR EACH ROW EXECUTE FUNCTION hurry();
ALTER TABLE others ENABLE ALWAYS TRIGGER hurry;
SQL
$job = crash_halfway($target);
$source->fails(
	"SELECT tandem.wait($job)",
	'55000',
	qr/node "forgetful" has lost 1 of the job's commits/,
	'a confirmed commit that is lost fails the job');
is($source->query("SELECT state FROM tandem.resume($job)"), 'done', '... which resumes');
same_data($source, $target);

$target = new_target($source, $away, 'recorded', $tables);
$walwriter = stop_flushing($home);
copy_to($source, $target);
$job = last_job($source);
wait_for_no_processes($source);
crash($home, $walwriter);
is(job_state($source, $job), 'done', '... but not the end of a job');

done_testing();

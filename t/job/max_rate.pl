# Test max_rate and tandem.alter_job().
#
# At the lowest rate these jobs would take many minutes, so they are unfinished until it is lifted.
# How closely a job keeps to its rate is left to the benchmark.

use strict;
use warnings;

use TandemTest;
use TandemTest::Jobs qw(
  new_target start_copy last_job block_inserts block_tasks wait_until_blocked unblock
  wait_for_no_processes
);
use TandemTest::Psql    qw(literal);
use TandemTest::Roles   qw(create_roles admit);
use TandemTest::Streams qw(new_host is_in_sync wait_for_state);
use Test::More;

my $cluster = new_cluster('main', wal_level => 'logical', autovacuum => 'off');
my $items = 'CREATE TABLE items (id int PRIMARY KEY, note text);';
my $source = new_host($cluster, 'source', <<"SQL");
$items
INSERT INTO items SELECT n, repeat(md5(n::text), 8) FROM generate_series(1, 10000) n;
SQL
my $slowly = q{max_rate => '1 kB'};

sub column_of
{
	my ($job, $expression) = @_;

	return $source->query("SELECT $expression FROM tandem.jobs WHERE job_id = $job");
}

# Tests that a job is held back in a phase, and that it ends once its rate is lifted.
sub is_held_until_lifted
{
	my ($job, $phase, $name) = @_;
	my $in_phase = "SELECT count(*) > 0 FROM tandem.job_tasks
	    WHERE job_id = $job AND state = 'running' AND phase = '$phase'";

	local $Test::Builder::Level = $Test::Builder::Level + 1;
	$source->wait_for($in_phase);
	$source->query("SELECT tandem.wait($job, '500 ms')");
	is($source->query($in_phase), 't', "$name is held back");
	$source->query("SELECT tandem.alter_job($job, '0')");
	return is($source->query("SELECT state FROM tandem.wait($job)"), 'done', '... until lifted');
}

# Lowers the rate of a job that is blocked, and lets it go on once it must notice the change.
sub slow_down_and_unblock
{
	my ($job, $blocker) = @_;
	my $altered = $source->query("SELECT clock_timestamp() FROM tandem.alter_job($job, '1 kB')");

	$source->wait_for("SELECT clock_timestamp() > '$altered'::timestamptz + '300 ms'");
	return unblock($blocker);
}

# A copy, with timeouts of the nodes and for silent connections that are shorter than its waits.
my $target = new_database($cluster, 'target');
my %timeouts = (
	options => '-c idle_in_transaction_session_timeout=100 -c statement_timeout=2000',
	map { ("keepalives_$_" => 1) } qw(idle interval count));
$source->add_node(target => $target->with(%timeouts));
$source->add_node(impatient => $source->with(%timeouts));
my $job = start_copy($source, $target, q{source => 'impatient'}, $slowly);

is(column_of($job, 'max_rate'), 1024, 'jobs shows the rate');
$source->wait_for(
	q{SELECT clock_timestamp() - started_at > '3 s' FROM tandem.job_tasks
                     WHERE phase = 'rows'});
$source->query("SELECT tandem.alter_job($job, '8 kB')");
$source->wait_for("SELECT rows > 0 FROM tandem.jobs WHERE job_id = $job");
is(column_of($job, 'state, max_rate'), 'running|8192', '... and a change of it');
is(column_of($job, 'bytes < 65536 + 8192 * extract(epoch FROM elapsed)'),
	't', '... which the job has not exceeded');
is(column_of($job, q{eta > '4 min'}), 't', '... and a time to go that allows for it');
is($source->query(q{SELECT count(*) FROM tandem.job_messages WHERE message ~ 'again'}),
	0, 'no timeout has ended a session');

$source->query("SELECT tandem.alter_job($job, '1 kB')");
is($source->query("SELECT state FROM tandem.cancel($job)"), 'cancelled', 'it can be cancelled');
wait_for_no_processes($source);

my %rates = (
	'20 MB' => 20 << 20,
	'20mb' => 20 << 20,
	'21MB/s' => 21 << 20,
	' 500 kB /S ' => 500 << 10,
	'1.5 GB' => 3 << 29,
	'4096' => 4096,
	'2e3 bytes' => 2000,
	'8000000 TB' => 8_000_000 << 40,
	'0' => '',
	'0 MB/s' => '');
is($source->query("SELECT max_rate FROM tandem.alter_job($job, '$_')"),
	$rates{$_}, "'$_' is a rate")
  for sort keys %rates;

for my $bad ('', '/s', 'fast', '20 Mbps', '20 MB/min', '1,5 GB', 'NaN', '1e30 TB', "1'; --")
{
	$source->fails(
		"SELECT tandem.alter_job($job, " . literal($bad) . ')',
		'22023',
		qr/invalid value for argument "max_rate": "\Q$bad\E".*such as '20 MB'/s,
		"'$bad' is not");
}
$source->fails(
	"SELECT tandem.alter_job($job, '$_')",
	'22023',
	qr/"max_rate" is out of range: \Q$_\E.*lowest rate is 1 kB/s,
	"'$_' is too low") for '-1', '-20 MB', '20', '1023', '0.4', '-0.1';
$source->fails("SELECT tandem.alter_job($job, NULL)", '22004', qr/"max_rate"/, 'so is null');
$source->fails(q{SELECT tandem.alter_job(99, '0')}, '42704', qr/job 99/, 'the job must exist');
$source->fails(
	"SELECT tandem.$_('target', max_rate => '-1')", '22023',
	qr/"max_rate"/, "$_ checks the rate") for qw(copy compare);

create_roles($source, qw(stranger));
admit($source, 'stranger');
$source->query('GRANT pg_monitor TO stranger; CREATE ROLE admins SUPERUSER NOLOGIN');
$source->fails("SET ROLE stranger; SELECT tandem.alter_job($job, '1 MB')",
	'42704', qr/job $job/, 'a role that may only watch a job cannot alter it');
is($source->query("SET ROLE admins; SELECT max_rate FROM tandem.alter_job($job, '2 kB')"),
	2048, '... but one with the privileges of its owner can');

is($source->query("SELECT state, max_rate FROM tandem.resume($job, wait => false)"),
	'running|2048', 'a job is resumed at its rate');
is($source->query("SELECT state FROM tandem.wait($job, '500 ms')"),
	'running', '... and keeps to that');
is( $source->query(
		"BEGIN; SELECT FROM tandem.alter_job($job, '0');
		 SELECT state, max_rate FROM tandem.wait($job); ROLLBACK") =~ s/^\n//r,
	'done|',
	'the transaction that lifts the rate can wait for the job');
same_data($source, $target);
is($source->query('SELECT count(*) FROM tandem.durations'), 0, 'no later plan goes by its times');

my $result = $source->attempt("SELECT state, max_rate FROM tandem.alter_job($job, '1 MB')");
like("$result->{out} $result->{err}", qr/^done\| .*NOTICE: .*is done/s, 'a done job is left alone');

# A job that began without a rate is slowed in the middle of its only task.
my $other = new_target($source, $cluster, 'other', $items);
my $blocker = block_inserts($other, 'items', 'NEW.id = 1');
$job = start_copy($source, $other, 'workers => 1');
wait_until_blocked($other);
slow_down_and_unblock($job, $blocker);
is_held_until_lifted($job, 'rows', 'a copy that is under way');
same_data($source, $other, rows_only => 1);

# Each round of a compare, and a repair.
$target->query(q{UPDATE items SET note = 'changed' WHERE id % 500 = 0});
$job = $source->query("SELECT job_id FROM tandem.compare('target', $slowly, wait => false)");
is_held_until_lifted($job, 'digest', 'a compare');

for my $phase (qw(narrow examine recheck repair))
{
	my $call = $phase eq 'repair' ? "repair($job" : q{compare('target', recheck_delay => '0'};

	$blocker = block_tasks($source, "NEW.phase = '$phase'");
	$job = $source->query("SELECT job_id FROM tandem.$call, wait => false)");
	wait_until_blocked($source);
	slow_down_and_unblock($job, $blocker);
	is_held_until_lifted($job, $phase, "the round \"$phase\"");
}
same_data($source, $target);

# A table without a key is read whole for each recheck.
$_->query('CREATE TABLE keyless AS TABLE items') for $source, $target;
$target->query('DELETE FROM keyless WHERE id = 1');
$blocker = block_tasks($source, q{NEW.phase = 'recheck'});
$job = $source->query(q{SELECT job_id FROM tandem.compare('target', rechecks => 1, wait => false)});
wait_until_blocked($source);
slow_down_and_unblock($job, $blocker);
is_held_until_lifted($job, 'recheck', 'a recheck without a key');
$source->query('DROP TABLE keyless');

# A destination's load and its resync.
my $follower = new_target($source, $cluster, 'follower');
$source->query(q{SELECT tandem.create_stream('s')});
$source->query("SELECT tandem.add_destination('s', 'follower', $slowly, wait => false)");
$job = last_job($source);
$source->query("SELECT tandem.cancel($job)");
$source->query(q{SELECT tandem.resume_stream('s')});
$source->wait_for("SELECT state FROM tandem.jobs WHERE job_id = $job", 'running');
is(column_of($job, 'max_rate'), 1024, 'a stream resumes a load at its rate');

$source->query("SELECT tandem.cancel($job)");
$source->query(q{SELECT pg_logical_emit_message(true, 'test', repeat('x', 20000000))});
$source->query(q{SELECT tandem.alter_stream('s', max_retained => '16 MB')});
wait_for_state($source, $follower, 'needs_resync');
$source->query(q{SELECT tandem.alter_stream('s', max_retained => '0')});
$source->query(q{SELECT tandem.resync('s', 'follower', max_rate => '2 kB', wait => false)});
is(column_of($job, 'state, max_rate'), 'running|2048', '... and a resync at the given one');
$source->query('DELETE FROM items WHERE id = 7');
is_held_until_lifted($job, 'rows', 'a load');
is_in_sync($source, $source, $follower, '... and the destination streams on');

$follower->query('DELETE FROM items WHERE id < 100');
$source->query("SELECT tandem.resync('s', 'follower', $slowly, wait => false)");
is_held_until_lifted(last_job($source), 'digest', 'a resync');
is_in_sync($source, $source, $follower, '... and repairs the destination');
$source->query(q{SELECT tandem.drop_stream('s')});

# Large objects.
$source->query(q{TRUNCATE items; SELECT lo_from_bytea(0, repeat('x', 1000000)::bytea)});
$job = start_copy($source, new_target($source, $cluster, 'objects'), $slowly);
is_held_until_lifted($job, 'large objects', 'a copy of large objects');

# A job that uses the server's last background worker can still be altered.
$source->query("CREATE TABLE t$_ AS SELECT generate_series(1, 5000) n") for 1 .. 12;
my $wide = new_target($source, $cluster, 'wide');
$job = start_copy($source, $wide, 'workers => 12', $slowly);
$source->wait_for(
	"SELECT count(*) > 0 FROM tandem.job_tasks
	  WHERE job_id = $job AND state = 'running' AND phase = 'rows'");
like(
	$source->attempt("BEGIN; SELECT tandem.alter_job($job, '0'); COMMIT")->{err},
	qr/NOTICE: .*when this transaction commits/,
	'without a free worker, the change is part of the transaction');
is($source->query("SELECT state FROM tandem.wait($job)"), 'done', '... and takes effect');
same_data($source, $wide);

done_testing();

# Test a copy whose connections stay open but stop carrying data.  The job must replace them and
# leave none of their sessions behind.  The table has no key, so nothing else would reject a
# duplicate.

use strict;
use warnings;

use TandemTest;
use TandemTest::Jobs
  qw(start_copy messages_of block_inserts wait_until_blocked unblock wait_for_no_processes);
use TandemTest::Proxy;
use Test::More;

my $cluster = new_cluster('main');
my $host = new_database($cluster, 'host');
my $source = new_database($cluster, 'source');
my %proxies = map { $_ => TandemTest::Proxy->new($cluster) } qw(source target);
my $items = 'CREATE TABLE items (id int, note text);';

# The limit is two seconds.
my %impatient =
  (keepalives_idle => 1, keepalives_interval => 1, keepalives_count => 1, connect_timeout => 5);

# More than the sockets hold, so that the source is still sending when the target stops.
$source->query(
	"$items INSERT INTO items SELECT n, repeat(md5(n::text), 30) FROM generate_series(1, 3000) n");
$host->query('CREATE EXTENSION pg_tandem');
$host->add_node(source => $source->with(host => $proxies{source}->host, %impatient));

# Returns a target, its blocker, a job, and the pid of the blocked backend.
sub blocked_job
{
	my ($name) = @_;
	my $target = new_database($cluster, $name);

	$target->query($items);
	$host->add_node($name => $target->with(host => $proxies{target}->host, %impatient));

	my $blocker = block_inserts($target, 'items', 'NEW.id = 100');

	# A session that is at work is spared under any name.
	$target->query(q{ALTER FUNCTION blocker() SET application_name = 'audit'});

	my $job = start_copy($host, $target, q{source => 'source'});
	return ($target, $blocker, $job, wait_until_blocked($target));
}

sub ends_in_sync
{
	my ($target, $call, $name) = @_;

	local $Test::Builder::Level = $Test::Builder::Level + 1;
	is($host->query("SELECT state, rows FROM tandem.$call"), 'done|3000', $name);
	same_data($source, $target, name => '... and each row is there once');
	ok(wait_for_no_processes($source), '... and no session is left');
	return;
}

my ($target, $blocker, $job, $writer) = blocked_job('writer');
$target->wait_for("SELECT now() - query_start > '5 s' FROM pg_stat_activity WHERE pid = $writer");
unlike(messages_of($host, $job), qr/trying again/, 'a wait for a lock may outlast the limit');
$proxies{target}->silence($writer);
unblock($blocker);
ends_in_sync($target, "wait($job)", 'a silent connection to the target is replaced');
like(
	messages_of($host, $job),
	qr/trying again after an error: node "writer": connection lost/,
	'... which the job records');

($target, $blocker, $job) = blocked_job('reader');
$proxies{source}->silence(
	$source->query(
		q{SELECT pid FROM pg_stat_activity WHERE datname = 'source' AND query ~ '^BEGIN.*; COPY '})
);
unblock($blocker);
ends_in_sync($target, "wait($job)", 'so is one to the source');
like(messages_of($host, $job), qr/node "source": connection lost/, '... which the job records');

($target, $blocker, $job) = blocked_job('holder');
$proxies{source}->silence(
	$source->query(
		q{SELECT pid FROM pg_stat_activity WHERE datname = 'source' AND query !~ '^BEGIN.*; COPY '})
	  =~ /\d+/g);
$host->fails(
	"SELECT tandem.wait($job)",
	'08006',
	qr/node "source": connection lost.*silent for more than 2 seconds/s,
	'silence of the connection that holds the snapshot fails the job');
ok($source->wait_for(q{SELECT count(*) FROM pg_locks WHERE relation = 'items'::regclass}, 0),
	'... and frees the source of its locks');
unblock($blocker);
ends_in_sync($target, "resume($job)", '... and the job resumes');

# Nobody can end the silent session until the node is back.
($target, $blocker, $job, $writer) = blocked_job('everything');
$proxies{target}->silence_all;
unblock($blocker);
wait_until('the job to give up the connection',
	sub { messages_of($host, $job) =~ /connection lost/ });

# The silence may have caught a probe, whose session holds no lock and is left to TCP.
$target->query(<<"SQL");
SELECT pg_terminate_backend(pid) FROM pg_stat_activity
  WHERE datname = 'everything' AND application_name ~ '^pg_tandem'
  AND pid <> $writer AND pid NOT IN (SELECT pid FROM pg_locks WHERE locktype = 'advisory')
SQL
$proxies{target}->restore;
ends_in_sync($target, "wait($job)", 'a job outlives a time in which its target answers nobody');

done_testing();

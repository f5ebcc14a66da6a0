# Test that a host that does not answer is skipped in a list of hosts, and that a compare keeps
# the right counts when its connections stop carrying data.

use strict;
use warnings;

use TandemTest;
use TandemTest::Compare qw(compare_call);
use TandemTest::Jobs
  qw(start_copy messages_of block_inserts wait_until_blocked unblock block_tasks
  wait_for_no_processes);
use TandemTest::Streams qw(new_host);
use TandemTest::Proxy;
use Test::More;

my $cluster = new_cluster('main');
my $other = new_cluster('other');
my $tables = 'CREATE TABLE items (id int PRIMARY KEY); CREATE TABLE others (id int);';
my $source = new_host($cluster, 'source',
	"$tables INSERT INTO items SELECT generate_series(1, 50); INSERT INTO others TABLE items");
my ($first, $second) = map { TandemTest::Proxy->new($_)->silence_all } $other, $cluster;
my ($first_host, $second_host) = map { $_->host } $first, $second;
my $ports = join ',', $other->port, $cluster->port;

$source->add_node(
	mute => $source->with(host => "$first_host,$second_host", port => $ports, connect_timeout => 1)
);
$source->fails(
	q{SELECT tandem.copy('mute')},
	'08001',
	qr/\Q$first_host\E" did not answer.*\Q$second_host\E" did not answer/s,
	'if all hosts are silent, each is named');

# The first host is another server, with a database of the same name.
my $target = new_database($cluster, 'target');
my $decoy = new_database($other, 'target');
$_->query($tables) for $target, $decoy;
$source->add_node(
	target => $target->with(
		host => "$first_host/absent,$first_host," . $cluster->host,
		port => $other->port . ",$ports",
		connect_timeout => 5));
my $blocker = block_inserts($target, 'items', 'true');
my $job = start_copy($source, $target);
my $writer = wait_until_blocked($target);
pass('a host that refuses and one that is silent are passed over');
$first->restore;
$target->query("SELECT pg_terminate_backend($writer)");
wait_until_blocked($target, $writer);
unblock($blocker);
is($source->query("SELECT state FROM tandem.wait($job)"),
	'done', 'a job stays with its host when an earlier one comes back');
same_data($source, $target);

$second->restore;
$target->query('DELETE FROM items WHERE id = 1; INSERT INTO others VALUES (2)');
$source->add_node(far =>
	  $target->with(host => $second_host, map { ("keepalives_$_" => 1) } qw(idle interval count)));

# The one worker stops after its first task.  Then its connection goes silent, and the coordinator's
# too.
$blocker = block_tasks($source, q{NEW.state = 'done' AND NEW.phase = 'digest'});
$job = $source->query('SELECT job_id FROM ' . compare_call('far', 'workers => 1', 'wait => false'));
wait_until_blocked($source);
$second->silence(
	$source->query(q{SELECT pid FROM pg_stat_activity WHERE datname = 'target'}) =~ /\d+/g);
unblock($blocker);
$source->query("SELECT tandem.wait($job)");
is( $source->query(
		"SELECT state, equal, missing, extra, changed FROM tandem.comparisons WHERE job_id = $job"),
	'done|f|1|1|0',
	'a compare whose connections go silent has the right counts');
like(messages_of($source, $job), qr/node "far": connection lost/, '... and records the loss');
ok(wait_for_no_processes($source), '... and leaves no session');

done_testing();

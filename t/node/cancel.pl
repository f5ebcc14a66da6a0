# Test that cancelling a call cancels its statement on the node.  The cancel request must be sent
# without a child process, and must not hold up the call even if the node does not answer.

use strict;
use warnings;

use IPC::Run                ();
use PostgreSQL::Test::Utils qw(append_to_file slurp_file);
use Test::More;
use Time::HiRes qw(time);

use TandemTest;
use TandemTest::Streams qw(new_host);
use TandemTest::Proxy;

plan skip_all => 'this needs /proc' if !-e '/proc/self/stat';

my $cluster = new_cluster('main');
my $host = new_host($cluster, 'host', '');
my $source = new_database($cluster, 'source');
my $proxy = TandemTest::Proxy->new($cluster);
my $BLOCKED = q{FROM pg_stat_activity WHERE datname = 'source' AND wait_event_type = 'Lock'};

$source->query('CREATE TABLE items (id int)');
$host->add_node(direct => $source);
$host->add_node(proxied => $source->with(host => $proxy->host));

# A plan reads this system catalog, and logging in does not.
my $locker = $source->session;
$locker->query('BEGIN; LOCK pg_extension');

# Returns a session that outlives a cancel, and its pid, once its plan waits on the node.
sub blocked_call
{
	my ($node) = @_;
	my $session = $host->session;

	$host->wait_for("SELECT count(*) $BLOCKED", 0);
	$session->query("SELECT FROM tandem.nodes");

	my $pid = $session->query('SELECT pg_backend_pid()');

	$session->submit("DO \$\$BEGIN PERFORM tandem.plan(source => '$node');"
		  . q{ EXCEPTION WHEN query_canceled THEN RAISE NOTICE 'stopped'; END$$;});
	$host->wait_for("SELECT count(*) $BLOCKED", 1);
	return ($session, $pid);
}

# Tests that the node receives a cancel request after $function has been called on the session's
# process.
sub cancels
{
	my ($node, $function, $name) = @_;
	my ($session, $pid) = blocked_call($node);
	my $waiter = $host->query("SELECT pid $BLOCKED");
	my $offset = -s $cluster->logfile;

	$host->query("SELECT $function($pid)");
	$host->wait_for("SELECT count(*) $BLOCKED", 0);
	like(slurp_file($cluster->logfile, $offset),
		qr/\[$waiter\].*canceling statement due to user request/, $name);
	return ($session, $pid);
}

sub sockets_of
{
	my ($pid) = @_;

	return scalar grep { (readlink($_) // '') =~ /^socket:/ } glob "/proc/$pid/fd/*";
}

my ($session, $pid) =
  cancels('direct', 'pg_cancel_backend', 'a cancelled call cancels its statement on the node');
$session->wait_for_message(qr/stopped/);

# The eleventh field counts the page faults of the children that a process has waited for.
is((split ' ', slurp_file("/proc/$pid/stat") =~ s/\(.*\)/name/r)[10],
	0, '... without a child process');
my $idle_sockets = sockets_of($pid);
$session->finish;

($session) = cancels('direct', 'pg_terminate_backend', 'so does a session that is terminated');
$session->finish;

($session, $pid) = blocked_call('proxied');
$proxy->silence_all;
my $start = time;
$host->query("SELECT pg_cancel_backend($pid)");
$session->wait_for_message(qr/stopped/);
cmp_ok(time - $start, '<', 5, 'a silent node does not hold up the cancel');
is(sockets_of($pid), $idle_sockets, '... no socket is left open');
like($session->query(q{SET statement_timeout = '1 min'; SELECT count(*) FROM tandem.nodes}),
	qr/2/, '... and the session goes on');
$session->finish;
$host->query("SELECT pg_terminate_backend(pid) $BLOCKED");

SKIP:
{
	my ($program) = grep { -x } map { "$_/pgbouncer" } split(/:/, $ENV{PATH}), '/usr/sbin';
	skip 'PgBouncer is not installed', 1 if !$program;

	my $folder = PostgreSQL::Test::Utils::tempdir();
	my $port = PostgreSQL::Test::Cluster::get_free_port();

	append_to_file("$folder/users", qq{"postgres" ""\n});
	append_to_file("$folder/pooler.ini", <<"INI");
[databases]
source = host=@{[ $cluster->host ]} port=@{[ $cluster->port ]}
[pgbouncer]
listen_addr =
listen_port = $port
unix_socket_dir = @{[ $cluster->host ]}
auth_type = trust
auth_file = $folder/users
INI
	my $pooler = IPC::Run::start([ $program, '-q', "$folder/pooler.ini" ]);

	wait_until('the pooler', sub { $source->with(port => $port)->attempt('SELECT')->{ok} });
	$host->add_node(pooled => $source->with(port => $port));
	($session) = cancels('pooled', 'pg_cancel_backend', 'the request passes through PgBouncer');
	$session->finish;
	$pooler->kill_kill;
}
$locker->finish;

done_testing();

# Test nodes behind PgBouncer.  Session mode must work, the other modes must be refused, and no
# setting may be left on a pooled connection.

use strict;
use warnings;

use IPC::Run                ();
use PostgreSQL::Test::Utils ();
use TandemTest;
use TandemTest::Compare qw(verdict);
use TandemTest::Jobs    qw(is_untouched);
use TandemTest::Streams qw(new_host);
use TandemTest::Psql    qw(wait_until);
use Test::More;

my ($program) = grep { -x } map { "$_/pgbouncer" } split(/:/, $ENV{PATH}), '/usr/sbin';
plan skip_all => 'PgBouncer is not installed' if !$program;

my $cluster = new_cluster('main', wal_level => 'logical', max_worker_processes => 16);
my $source =
  new_host($cluster, 'source', 'CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)');
my $target = new_database($cluster, 'target');
my $folder = PostgreSQL::Test::Utils::tempdir();
my $port = PostgreSQL::Test::Cluster::get_free_port();
my $server = 'host=' . $cluster->host . ' port=' . $cluster->port . ' dbname=target';

# Returns what start() of IPC::Run does.  No pool has a reset query.
sub start_pooler
{
	my ($round_robin) = @_;
	my $file = "$folder/$round_robin.ini";

	PostgreSQL::Test::Utils::append_to_file("$folder/users", qq{"postgres" ""\n});
	PostgreSQL::Test::Utils::append_to_file($file, <<"INI");
[databases]
transaction = $server pool_mode=transaction
statement = $server pool_mode=statement
session = $server pool_mode=session
single = $server pool_mode=session pool_size=1
[pgbouncer]
listen_addr =
listen_port = $port
unix_socket_dir = @{[ $cluster->host ]}
auth_type = trust
auth_file = $folder/users
server_reset_query =
server_round_robin = $round_robin
INI
	my $pooler = IPC::Run::start([ $program, '-q', $file ]);
	wait_until('the pooler', sub { pool('transaction')->attempt('SELECT')->{ok} });
	return $pooler;
}

sub pool
{
	my ($mode) = @_;

	return $target->with(port => $port, dbname => $mode);
}

my $settings = q{SELECT string_agg(name || '=' || setting, ' ' ORDER BY name) FROM pg_settings}
  . q{ WHERE source = 'session' AND name NOT IN ('application_name', 'transaction_isolation')};

# What has been set on any of the pool's connections.  Each open transaction takes another one.
sub settings_left
{
	my ($mode, $count) = @_;
	my @clients = map { pool($mode)->session } 1 .. $count;
	my $found = join '',
	  map { $_->query(($mode eq 'statement' ? '' : 'BEGIN;') . $settings) } @clients;

	$_->query($mode eq 'statement' ? 'SELECT' : 'COMMIT') for @clients;
	$_->finish for @clients;
	return $found;
}

my $pooler;
END { local $? = $?; $pooler->kill_kill if $pooler }

$source->add_node($_ => pool($_)) for qw(transaction statement session single);
for my $round_robin (1, 0)
{
	$pooler->kill_kill if $pooler;
	$pooler = start_pooler($round_robin);
	my $before = settings_left('transaction', 2);

	for my $mode (qw(transaction statement))
	{
		$source->fails(
			"SELECT tandem.$_",
			'0A000',
			qr/"$mode" leads to a pooler .*session mode/s,
			"round robin $round_robin: $_ is refused"
		) for "copy('$mode')", "compare('local', source => '$mode')";
		is(settings_left($mode, 3), $before, "... and leaves nothing in $mode mode");
	}
}
ok(is_untouched($target), 'nothing was written');

is($source->query(q{SELECT count(*) FROM tandem.preflight('single')}),
	0, 'a full pool in session mode is not refused');

my $before = settings_left('session', 1);
$source->query(q{SELECT tandem.create_stream('s')});
$source->query(q{SELECT tandem.add_destination('s', 'session')});
$source->query('INSERT INTO t VALUES (2), (3)');
$source->query(q{SELECT tandem.catch_up('s', timeout => '150 s')});
same_data($source, $target, rows_only => 1, name => 'a copy and a stream work in session mode');
is(verdict($source, 'session'), 't|0|0|0|0', '... and a compare');
$source->query(q{SELECT tandem.drop_stream('s')});
is(settings_left('session', 8),
	$before, '... and leave nothing, though the pool has no reset query');

done_testing();

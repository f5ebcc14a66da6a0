# Test a switchover with a pooler that is set up wrongly, or whose file was edited wrongly.

use strict;
use warnings;

use PostgreSQL::Test::Utils qw(append_to_file);
use Test::More;

use TandemTest;
use TandemTest::PgBouncer  qw(skip_without_pgbouncer);
use TandemTest::Switchover qw(new_server);

skip_without_pgbouncer();

my $move = TandemTest::Switchover->new('shop', new_server('old'), new_server('new'),
	pooler => { users => ['watcher'], stats_users => 'watcher' });
my ($host, $pooler) = ($move->host, $move->pooler);

$host->add_node(watcher => $pooler->console->with(user => 'watcher', password => 'sesame-watcher'));
$host->add_node(pool => $move->pool);
$host->add_node(absent => $pooler->console->with(port => $pooler->port + 1));

sub is_refused
{
	my ($arguments, @expected) = @_;

	$host->fails($move->call(%$arguments), @expected);
	$move->wait_until_settled;
	return;
}

$move->point_pooler($move->target);
is_refused({ pooler => q{'nobody'} }, '42704', qr/"nobody"/, 'an unknown node is refused');
is_refused({ pooler => q{'absent'} }, '08001', qr/"absent"/, '... and one that does not answer');
is_refused({ pooler => "'$_'" },
	'55000', qr/"$_".*admin_users/s, "... and the node $_, which is no console")
  for qw(new pool);
is_refused({ pooler => q{'watcher'} }, '42501', qr/admin_users/,
	'... and a user that cannot pause');
is_refused({ pooler_database => literal($_) }, '3D000', qr/no database/, "... and the pool $_")
  for 'other', 'app; SHUTDOWN', '';
is_refused({ pooler_database => undef }, '3D000', qr/"shop"/, "the default is the source's name");
is_refused({ pooler => undef }, '22023', qr/pooler_database/, 'a pool needs a pooler');
is($move->probe($move->target), 'writable', 'none of that has fenced the target');

$move->point_pooler(new_database($move->source->cluster, 'other'))
  ->pooler->console->query('RELOAD');
is_refused({}, '55000', qr/does not lead to node "local"/,
	'a pool that leads elsewhere is refused');
$move->point_pooler($move->source)->pooler->console->query('RELOAD');

$pooler->console->query('PAUSE app');
is_refused({}, '55006', qr/paused/, '... and one that somebody else has paused');
ok($move->pooler_is_paused, '... which it stays');
$pooler->console->query('RESUME app');

# Another database on the right server, and the right name on a server with the same identifier.
my $neighbour = new_database($move->target->cluster, 'neighbour');
my $clone = new_database(new_cluster('clone'), 'shop');

$move->switch_over;
$move->switch_over;
for my $case (
	[ 'was not edited', sub { $move->point_pooler($move->source) } ],
	[ 'names another database', sub { $move->point_pooler($neighbour) } ],
	[ 'names another server', sub { $move->point_pooler($clone) } ],
	[ 'has lost the pool', sub { $move->point_pooler(undef) } ],
	[
		'cannot be parsed',
		sub {
			$move->point_pooler($move->source);
			append_to_file($pooler->file, "[databases\n");
		}
	])
{
	my ($name, $edit) = @$case;

	$edit->();
	is_refused({ verify => 'false' }, '55000', qr/pooler/, "a file that $name fails the call");
	$move->point_pooler($move->source)->pooler->console->query('RELOAD');
	$move->start_writers->is_at_rest('... and all is undone');
}

# A name that must be quoted, and a pool that the switchover must leave alone.
my $ODD = 'Odd-Name.1';

$pooler->set_database($ODD, $move->source);
$pooler->console->query('RELOAD');
$pooler->set_database($ODD, $move->target);

my $bystander = $move->pool->session;

$bystander->query('BEGIN; SELECT');
$host->query($move->call(pooler_database => literal($ODD)));
$move->turn;
is( $pooler->pool($ODD)->query(q{SELECT current_setting('port')}),
	$move->source->cluster->port,
	'a pool\'s name is quoted');
is( $bystander->query(q{SELECT current_setting('port')}),
	$move->target->cluster->port,
	'... and other pools are not paused');
$bystander->finish;

# Both sides on one server, in session mode, where a pause waits for the clients to leave.
my $cluster = $move->source->cluster;
my $twin = new_database($cluster, 'twin');
my $near = TandemTest::Switchover->attach(
	host => $host,
	old => new_database($cluster, 'near'),
	new => $twin,
	pooler => $pooler);

$move->drop_streams;
$near->source->query($TandemTest::Writer::TABLES);
$host->query(q{SELECT tandem.unfence('local'); SELECT tandem.drop_node('new')});
$host->add_node(old => $near->source)->add_node(new => $twin);
$host->query(
	q{SELECT tandem.create_stream('s', source => 'old'); SELECT tandem.add_destination('s', 'new')}
);
$pooler->set_database(app => $near->source, 'pool_mode=session')->console->query('RELOAD');
$pooler->set_database(app => $twin, 'pool_mode=session');

my $client = $near->pool->session;

$client->query('SELECT');
$host->fails($near->call(max_pause => q{'300 ms'}),
	'55006', qr/pooler/, 'in session mode, an idle client prevents the pause');
is($client->query('SELECT current_database()'), 'near', '... and keeps its session');
$client->finish;
$near->wait_until_settled;
$near->switch_over;
is($near->pool->query('SELECT current_database()'), 'twin', 'both sides may be on one server');
$near->start_writers->is_at_rest('... with a way back');

done_testing();

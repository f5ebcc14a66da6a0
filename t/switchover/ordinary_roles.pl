# Test a switchover there and back with no superuser on the host, the nodes or the pooler.  The role
# "mover" has only the grants that docs/nodes.md lists.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs       qw(block_steps wait_until_blocked);
use TandemTest::PgBouncer  qw(skip_without_pgbouncer);
use TandemTest::Roles      qw(manual_grants create_roles admit as_role set_hba);
use TandemTest::Switchover qw(new_server);
use TandemTest::Writer;

skip_without_pgbouncer();

my $host = new_database(new_server('host'), 'postgres');
my $has_set_grant = $host->cluster->pg_version->major >= 15;
my @grants = map { manual_grants($_) } 'On a source', 'On the source of a stream, or of routers',
  'On a target', 'On a target whose rows are changed';

if (!$has_set_grant)
{
	s/.*ON PARAMETER.*/ALTER ROLE mover SET session_replication_role = replica/ for @grants;
}

sub new_side
{
	my ($name) = @_;
	my $cluster = new_server($name, shared_preload_libraries => '');
	my $side = new_database($cluster, 'shop');

	create_roles($side, qw(mover app));
	$side->query(
		'REVOKE ALL ON DATABASE shop FROM PUBLIC; REVOKE CREATE ON SCHEMA public FROM PUBLIC;
	              GRANT CONNECT ON DATABASE shop TO app');
	$side->query(join ';', grep { !/ sales / } @grants);
	set_hba($cluster, 'local all mover scram-sha-256');
	return $side;
}

my ($old, $new) = map { new_side($_) } qw(old new);
my $pooler = TandemTest::PgBouncer->new(
	databases => { app => [$old] },
	users => ['app'],
	auth_type => 'scram-sha-256',
	pool_mode => 'transaction');
my $mover = $host->with(user => 'mover');
my $move =
  TandemTest::Switchover->attach(host => $mover, old => $old, new => $new, pooler => $pooler);
my $app = as_role(app => $move->pool);
my $WRITE = q{INSERT INTO ledger (entry) VALUES ('more') RETURNING id};

$old->with(user => 'app')->query($TandemTest::Writer::TABLES . <<'SQL');
CREATE MATERIALIZED VIEW total AS SELECT count(*) FROM ledger;
CREATE TABLE audit (id serial PRIMARY KEY, ledger int REFERENCES ledger);
CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql
  AS 'BEGIN INSERT INTO audit (ledger) VALUES (NEW.id); RETURN NULL; END';
CREATE TRIGGER audit AFTER INSERT ON ledger FOR EACH ROW EXECUTE FUNCTION audit();
SQL
$host->query('CREATE EXTENSION pg_tandem; CREATE ROLE mover LOGIN; CREATE ROLE other LOGIN');
admit($host, qw(mover other));
$mover->add_node(old => as_role(mover => $old))->add_node(new => as_role(mover => $new));
$mover->add_node(pooler => $pooler->console);
$mover->query(
	q{SELECT tandem.create_stream('s', source => 'old'); SELECT tandem.add_destination('s', 'new')}
);

$host->with(user => 'other')
  ->fails($move->call, '42704', qr/stream "s"/, "another role cannot switch the stream");

$new->query('ALTER ROLE mover NOREPLICATION');
$mover->fails(
	$move->call, '42501',
	qr/REPLICATION.*way back/s,
	'the target needs the grants of a source');
$new->query('ALTER ROLE mover REPLICATION');

my ($set_grant) = grep { /session_replication_role/ } @grants;

$old->query(
	$has_set_grant
	? 'REVOKE SET ON PARAMETER session_replication_role FROM mover'
	: 'ALTER ROLE mover RESET session_replication_role');
$mover->fails(
	$move->call, '42501',
	qr/ledger.*would act again/s,
	'... and the source those of a target');
$old->query($set_grant);

for my $round (1 .. 2)
{
	my $side = $move->source;

	is($app->query($WRITE), 2 * $round - 1, 'the application writes through the pooler');
	unlike($move->switch_over->{err}, qr/WARNING/, "switchover $round works");
	is($app->query($WRITE), 2 * $round, '... and the application goes on');
	$side->with(user => 'app')
	  ->fails($WRITE, '25006', qr/"\w+"/, '... but not on the side that it has left');
	$side->with(user => 'mover', password => 'sesame-mover')
	  ->fails($WRITE, '25006', qr/"\w+"/, "... where the node's user is fenced out too");
	$app->query(
		"CREATE TABLE made_$round (id serial PRIMARY KEY); INSERT INTO made_$round DEFAULT VALUES");
	$move->is_at_rest('... and its migration is carried back');
}

# The worker that settles a switchover acts as the role too.
my $blocker = block_steps($host, 'finishing');

$move->point_pooler($move->target);

my $call = $mover->background($move->call);

wait_until_blocked($host);
is( $host->with(user => 'other')
	  ->query('SELECT count(*) FROM tandem.switchovers; SELECT count(*) FROM tandem.fences'),
	"0\n0",
	'another role sees neither the switchover nor the fences');
$host->cluster->stop('immediate');
$_->finish for $call, $blocker;
$host->cluster->start;
$move->turn->wait_until_settled;
is($app->query($WRITE), 5, 'a crash of the host is settled');
$move->is_at_rest('... to the end');
is($_->query(q{SELECT string_agg(ledger::text, ' ' ORDER BY id) FROM audit}),
	'1 2 3 4 5', 'the trigger has fired once for each write')
  for $old, $new;

done_testing();

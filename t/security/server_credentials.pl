# Test that an ordinary role cannot use the credentials of the server's operating system account
# in any connection that the extension makes.  sql/nodes.sql tests the options that it may not
# set.

use strict;
use warnings;

use PostgreSQL::Test::Utils qw(append_to_file slurp_file);
use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(is_untouched);
use TandemTest::Streams qw(is_in_sync);
use TandemTest::Roles   qw(create_roles admit as_role set_hba make_certificate);

my $home = PostgreSQL::Test::Utils::tempdir_short();
make_certificate("$home/$_", $_) for qw(server by_cert);
append_to_file("$home/pgpass", "*:*:*:by_file:sesame-by_file\n");
append_to_file("$home/services", "[usual]\nuser=postgres\n");
chmod 0600, "$home/pgpass";

my $cluster = new_cluster(
	'main',
	wal_level => 'logical',
	log_connections => 'on',
	listen_addresses => '127.0.0.1',
	ssl => 'on',
	ssl_cert_file => "$home/server.crt",
	ssl_key_file => "$home/server.key",
	ssl_ca_file => "$home/by_cert.crt");
my $admin = new_database($cluster, 'postgres');

create_roles($admin, qw(alice by_file by_cert by_peer two_factors));
$admin->query(
	'ALTER ROLE alice REPLICATION; GRANT alice TO by_file, by_cert, by_peer, two_factors');
$cluster->append_conf('pg_ident.conf', 'account ' . getpwuid($>) . ' by_peer');
{
	local @ENV{qw(PGPASSFILE PGSSLCERT PGSSLKEY PGSERVICEFILE PGSERVICE)} =
	  ((map { "$home/$_" } qw(pgpass by_cert.crt by_cert.key services)), 'usual');

	set_hba(
		$cluster,
		'local all alice,by_file scram-sha-256',
		'local all by_peer peer map=account',
		'hostssl all by_cert 127.0.0.1/32 cert',
		'hostssl all two_factors 127.0.0.1/32 scram-sha-256 clientcert=verify-ca');
}

my ($host, $source, $target) =
  map { new_database($cluster, $_, 'OWNER alice') } qw(host source target);
my $TABLE = 'CREATE TABLE item (id int PRIMARY KEY); INSERT INTO item VALUES (1)';
my $alice = as_role(alice => $host);

$host->query('CREATE EXTENSION pg_tandem');
admit($host, 'alice');
as_role(alice => $source)->query($TABLE);
$alice->add_node($_->name => as_role(alice => $_)) for $source, $target;

for my $case (
	[ trust => '2F003', qr/did not ask/, user => 'postgres', password => 'any' ],
	[ peer => '2F003', qr/did not ask/, user => 'by_peer', password => 'any' ],
	[ passfile => '2F003', qr/must give/, user => 'by_file' ],
	[ empty => '2F003', qr/must give/, user => 'by_file', password => '' ],
	[
		certificate => '08001',
		qr/valid client certificate/,
		user => 'by_cert',
		password => 'any',
		host => '127.0.0.1'
	],
	[
		second => '08001',
		qr/valid client certificate/,
		user => 'two_factors',
		password => 'sesame-two_factors',
		host => '127.0.0.1'
	])
{
	my ($name, $sqlstate, $why, %keywords) = @$case;

	$host->add_node("our_$name" => $source->with(%keywords));
	$alice->add_node($name => $source->with(%keywords));
	is($host->query("SELECT table_name FROM tandem.plan(source => 'our_$name')"),
		'public.item', "a superuser gets in: $name");
	$alice->fails("SELECT tandem.plan(source => '$name')",
		$sqlstate, $why, '... and an ordinary role does not');
}

for my $call (
	q{copy('target', source => 'trust')},
	q{copy('trust', source => 'target')},
	q{compare('target', source => 'trust')},
	q{create_stream('s', source => 'trust')},
	q{create_boundaries('item', source => 'trust')},
	q{route_by_filter('g', '{item}', 'true', source => 'trust')},
	q{explain_route('item', 'target', source => 'trust')})
{
	$alice->fails("SELECT tandem.$call", '2F003', qr/node "trust".*did not ask/s, "refused: $call");
}
ok(is_untouched($target), 'none of these wrote anything');

my ($socket, $port) = ($cluster->host, $cluster->port);
$host->query(<<"SQL");
CREATE EXTENSION postgres_fdw;
CREATE SERVER lent FOREIGN DATA WRAPPER postgres_fdw OPTIONS (host '$socket',
  port '$port', dbname 'source');
CREATE USER MAPPING FOR PUBLIC SERVER lent OPTIONS (user 'postgres', password 'any');
GRANT USAGE ON FOREIGN SERVER lent TO alice;
SQL
$alice->fails(
	q{SELECT tandem.plan(source => 'lent')},
	'2F003',
	qr/did not ask/,
	'a superuser\'s server and mapping lend no trust');
$host->query(q{ALTER USER MAPPING FOR PUBLIC SERVER lent OPTIONS (ADD password_required 'false')});
is($alice->query(q{SELECT table_name FROM tandem.plan(source => 'lent')}),
	'public.item', '... unless the mapping says so');

# pg_dump would take this name for a connection string.
my $odd = new_database($cluster, 'user=postgres dbname=source', 'OWNER alice');
my $own = new_database($cluster, 'own', 'OWNER alice');
as_role(alice => $odd)->query('CREATE TABLE odd ()');
$alice->add_node(odd => as_role(alice => $odd))->add_node(own => as_role(alice => $own));
$alice->query(q{SELECT tandem.copy('own', source => 'odd')});
is( join('|',
		slurp_file($cluster->logfile) =~
		  /connection authorized: (.*) application_name=pg_tandem dump/g),
	'user=alice database=user=postgres dbname=source',
	'pg_dump connects as the node\'s user, to its database');

# A stream looks its nodes up again for each connection.
$alice->query(
	q{SELECT tandem.create_stream('s', source => 'source');
	  SELECT tandem.add_destination('s', 'target', workers => 1)}
);
for my $node (qw(source target))
{
	$alice->query("SELECT tandem.alter_node('$node', 'user=postgres password=any')");
	$admin->query(
		"SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE datname = '$node'");
	$source->query('INSERT INTO item SELECT max(id) + 1 FROM item');
	$alice->wait_for(
		qq{SELECT error ~ 'password is required to connect to node "$node"'
		     FROM tandem.destinations}
	);
	cmp_ok(
		$target->query('SELECT count(*) FROM item'),
		'<',
		$source->query('SELECT count(*) FROM item'),
		"a stream whose $node turns trusted halts");
	$alice->query(
		"SELECT tandem.alter_node('$node', 'user=alice password=sesame-alice');
		 SELECT tandem.resume_stream('s')"
	);
	is_in_sync($alice, $source, $target, '... until it has a password again');
}
$alice->query(q{SELECT tandem.drop_stream('s')});

# A session of this role starts as another, but the role itself is calling.
$admin->query(
	'CREATE ROLE team; GRANT team TO alice; ALTER ROLE alice IN DATABASE host SET role = team');
is( $alice->query(
		q{SET ROLE NONE;
		  SELECT equal FROM tandem.compare('target', source => 'source', workers => 2)}
	),
	't',
	'workers run as the calling role, whatever its default');

done_testing();

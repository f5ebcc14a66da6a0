# Test every feature as on a managed service: with no superuser on the source or the target, over
# TLS, with passwords, and with only the grants that docs/nodes.md lists.  If any of those is
# revoked, a call must say which privilege it lacks.

use strict;
use warnings;

use PostgreSQL::Test::Utils ();
use Test::More;

use TandemTest;
use TandemTest::Streams qw(catch_up leftovers);
use TandemTest::Roles   qw(manual_grants create_roles admit as_role set_hba make_certificate);
use TandemTest::Routes  qw(has_rows);
use TandemTest::Split   qw(wait_for_split);

my $keys = PostgreSQL::Test::Utils::tempdir_short();
make_certificate("$keys/server", '127.0.0.1');

sub new_service
{
	my ($name, @databases) = @_;
	my $cluster = new_cluster(
		$name,
		wal_level => 'logical',
		listen_addresses => '127.0.0.1',
		ssl => 'on',
		ssl_cert_file => "$keys/server.crt",
		ssl_key_file => "$keys/server.key");
	my $admin = new_database($cluster, 'postgres');

	create_roles($admin, 'mover');
	$admin->query('CREATE ROLE app');
	set_hba($cluster, 'hostssl all mover 127.0.0.1/32 scram-sha-256', 'local all mover reject');
	@databases = map { new_database($cluster, $_) } @databases;
	$_->query('REVOKE ALL ON DATABASE '
		  . $_->name
		  . ' FROM PUBLIC; REVOKE CREATE ON SCHEMA public FROM PUBLIC')
	  for @databases;
	return @databases;
}

my ($source) = new_service('old', 'shop');
my ($target, $store) = new_service('new', 'shop', 'store');
my $host = new_database(new_cluster('host'), 'postgres');
my $mover = $host->with(user => 'mover');
my $has_set_grant =
  $host->query(q{SELECT current_setting('server_version_num')::int / 10000}) >= 15;

$source->query(<<'SQL');
CREATE SCHEMA sales AUTHORIZATION app;
GRANT CREATE ON SCHEMA public TO app;
SET ROLE app;
CREATE TABLE sales.customer (id serial PRIMARY KEY, store text, email text);
CREATE TABLE sales.sale (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  customer int REFERENCES sales.customer);
CREATE MATERIALIZED VIEW sales.total AS SELECT count(*) FROM sales.sale;
CREATE TYPE public.mood AS ENUM ('calm');
INSERT INTO sales.customer (store, email) SELECT CASE n % 2
  WHEN 0 THEN 'store' END, n || '@example.org' FROM generate_series(1, 20) n;
INSERT INTO sales.sale (customer) SELECT 1 + n % 20 FROM generate_series(1, 100) n;
REFRESH MATERIALIZED VIEW sales.total;
RESET ROLE;
REVOKE CREATE ON SCHEMA public FROM app;
SQL

$host->query('CREATE EXTENSION pg_tandem; CREATE ROLE mover LOGIN');
admit($host, 'mover');
my %nodes = (old => $source, new => $target, store => $store);
for my $name (sort keys %nodes)
{
	$mover->add_node($name => as_role(mover => $nodes{$name})
		  ->with(host => '127.0.0.1', sslmode => 'verify-full', channel_binding => 'require'));
	$host->query("ALTER SERVER $name OPTIONS (ADD sslrootcert '$keys/server.crt')");
}

# Gives a block of the manual's grants.  Then takes each away in turn, and sees a call
# fail.  A need is [ what matches the grant, the call, what matches its error ].
sub grant_and_try
{
	my ($database, $comment, @needs) = @_;
	my @grants = grep { $has_set_grant || !/ON PARAMETER/ } manual_grants($comment);

	$database->query(join ';', @grants);
	return sub {
		for my $grant (@grants)
		{
			my ($need) = grep { $grant =~ $_->[0] } @needs
			  or BAIL_OUT("nothing shows the need for: $grant");

			$database->query(
				$grant =~ s/^GRANT (.*) TO /REVOKE $1 FROM /r =~ s/ REPLICATION$/ NOREPLICATION/r);
			like(
				$mover->attempt("SELECT tandem.$need->[1]")->{err},
				qr/ERROR: (?=.*\nHINT: ).*$need->[2]/s,
				"needed: $grant");
			$database->query($grant);
		}
	};
}

my $COPY = q{copy('new', source => 'old', workers => 1)};
my @tries = (
	grant_and_try(
		$source,
		'On a source',
		[ qr/CONNECT/, $COPY, qr/node "old".*CONNECT privilege/s ],
		[ qr/USAGE/, $COPY, qr/sales.*USAGE on the schema/s ],
		[ qr/TABLES/, $COPY, qr/lacks the SELECT privilege on table sales/ ],
		[ qr/SEQUENCES/, $COPY, qr/sequence sales\.\w+ on node "old"/ ]),
	grant_and_try(
		$target,
		'On a target',
		[ qr/CONNECT/, $COPY, qr/node "new".*CONNECT privilege/s ],
		[ qr/CREATE ON DATABASE/, $COPY, qr/CREATE on the database/ ],
		[ qr/GRANT app/, $COPY, qr/cannot give objects to role app/ ],
		[
			qr/CREATE ON SCHEMA/,
			$COPY, qr/role app may not create objects in schema public on node "new"/
		]));
$_->() for @tries;
is( $target->query(q{SELECT count(*) FROM pg_namespace WHERE nspname IN ('sales', 'tandem_meta')}),
	0, 'each refusal came before any write');

$mover->query("SELECT tandem.$COPY");
same_data($source, $target, definitions => 1, schema => 'sales', name => 'a copy works');

$target->query(
	q{UPDATE sales.customer SET email = NULL WHERE id = 1; DELETE FROM sales.sale WHERE id < 3});
my ($job, $found) = split /[|]/,
  $mover->query(
	q{SELECT job_id, missing || ' ' || changed
	    FROM tandem.compare('new', source => 'old', rechecks => 0)}
  );
is($found, '2 1', 'a compare works');

my $try_writing = grant_and_try(
	$target,
	'On a target whose rows are changed',
	[ qr/TEMPORARY/, "repair($job)", qr/TEMPORARY/ ],
	[
		qr/PARAMETER/, q{copy('new', source => 'old', if_exists => 'truncate')},
		qr/session_replication_role/
	]);
$try_writing->();
$mover->query("SELECT tandem.repair($job)");
same_data($source, $target, name => 'a repair works');

my $CREATE = q{create_stream('s', source => 'old', split_after => '0', full_identity => true)};
my $ROUTE = q{route_by_column('stores', '{sales.customer}', 'store', source => 'old')};
my $try_streaming = grant_and_try(
	$source,
	'On the source of a stream, or of routers',
	[ qr/REPLICATION/, $CREATE, qr/without REPLICATION/ ],
	[ qr/CREATE/, $CREATE, qr/may not create a publication/ ],
	[ qr/GRANT app/, $CREATE, qr/does not own table sales/ ],
	[ qr/TEMPORARY/, $ROUTE, qr/TEMPORARY/ ]);
$try_streaming->();

$store->query(
	join ';',
	map { s/\bshop\b/store/r } grep { !/ON PARAMETER/ } map { manual_grants($_) } 'On a target',
	'On a target whose rows are changed');
$host->query(
	q{ALTER SERVER new OPTIONS (ADD node_group 'everything');
	  ALTER SERVER store OPTIONS (ADD node_group 'stores')}
);
$mover->query(<<"SQL");
SELECT tandem.$ROUTE;
SELECT tandem.route_by_parent('stores', '{sales.sale}', 'sales.customer', source => 'old');
SELECT tandem.map_table('stores', 'sales.customer',
  expressions => '{"email": "md5(email)"}', source => 'old');
SELECT tandem.$CREATE;
SELECT tandem.add_destination('s', 'new', copy => false);
SELECT tandem.add_destination('s', 'store', workers => 1);
SQL
is( $mover->query(
		q{SELECT count(*) FROM tandem.job_messages
		    WHERE message ~ 'foreign key of table sales.sale can stop'}
	),
	$has_set_grant ? 0 : 1,
	'a warning comes if foreign keys will be in the way of routed rows');

# As the manual advises where foreign keys cannot be suspended.
$store->query('ALTER TABLE sales.sale DROP CONSTRAINT sale_customer_fkey') if !$has_set_grant;

sub change_and_check
{
	my ($n, $name) = @_;

	$source->query(<<"SQL");
INSERT INTO sales.customer (store, email) VALUES ('store', 'new$n');
INSERT INTO sales.sale (customer) SELECT max(id) FROM sales.customer;
UPDATE sales.customer SET store = nullif('store', store) WHERE id IN (2 * $n, 2 * $n + 1);
DELETE FROM sales.sale WHERE id = 10 + $n;
SQL
	catch_up($mover);
	same_data($source, $target, rows_only => 1, name => $name);
	return has_rows(
		$source, $store,
		{
			'sales.customer' =>
			  q{SELECT id, store, md5(email) FROM sales.customer WHERE store = 'store'},
			'sales.sale' =>
			  q{SELECT s.* FROM sales.sale s JOIN sales.customer c ON c.id = customer
			      WHERE store = 'store'}
		},
		'... and through routers and masks');
}

change_and_check(1, 'a stream works');
is( $_->query(
		q{SELECT DISTINCT usename, ssl FROM pg_stat_activity JOIN pg_stat_ssl USING (pid)
		    WHERE application_name ~ '^pg_tandem'}
	),
	'mover|t',
	'its connections are the role\'s, and encrypted') for $source, $target;

$mover->query(q{SELECT tandem.split('s', 'store', merge_within => '0')});
wait_for_split($mover, 'store');
change_and_check(2, 'a split works');
$mover->query(q{SELECT tandem.merge('s', 'store')});
$source->wait_for('SELECT count(*) FROM pg_replication_slots', 1);

$_->query('DELETE FROM sales.sale WHERE id > 50') for $target, $store;
$mover->query(q{SELECT tandem.resync('s', 'new'); SELECT tandem.resync('s', 'store')});
change_and_check(3, 'a merge and a resync work');

$source->query('REFRESH MATERIALIZED VIEW sales.total');
$mover->query(q{SELECT tandem.cutover('s', 'new')});
same_data($source, $target, name => 'a cutover works');
$mover->query(q{SELECT tandem.drop_stream('s'); SELECT tandem.unfence('old')});
is(join('', map { leftovers($_) } $source, $target, $store), '', 'the stream goes without a trace');

make_certificate("$keys/server-of-another", '127.0.0.1');
$host->query("ALTER SERVER new OPTIONS (SET sslrootcert '$keys/server-of-another.crt')");
$mover->fails(
	"SELECT tandem.$COPY",
	'08001',
	qr/certificate verify failed/,
	'a server with another certificate is refused');

done_testing();

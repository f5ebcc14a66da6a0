# An application with its migrations and its load, which are read from ../shared/migrations.
#
# No superuser takes part once the clusters are set up.  The role "deployer" owns the application,
# and "mover" runs the stream, with the grants that docs/nodes.md lists.

package TandemTest::Migrations;

use strict;
use warnings;
use feature qw(state);

use Carp     qw(croak);
use Exporter qw(import);
use IPC::Run;
use PostgreSQL::Test::Utils qw(append_to_file slurp_file);
use Test::More;

use TandemTest        qw(new_cluster new_database has_extension wait_until);
use TandemTest::Peer  qw(peer_major);
use TandemTest::Roles qw(create_roles admit as_role set_hba);

our @EXPORT_OK = qw(
  skip_without_migrations migration_files marked_method new_server older_peer new_source
  start_stream under_load
);

my $FOLDER = '../shared/migrations';

sub skip_without_migrations
{
	plan skip_all => "$FOLDER is absent" if !-e "$FOLDER/base.sql";
	plan skip_all => 'an extension is absent' if grep { !has_extension($_) } qw(pgcrypto hstore);
	return;
}

sub migration_files
{
	return glob "$FOLDER/[0-9][0-9]_*.sql";
}

# Returns the dearest method that a migration allows: in_order, background, load or resync.
sub marked_method
{
	my ($file) = @_;
	my ($method) = slurp_file($file) =~ /\A-- (in_order|background|load|resync): /
	  or croak "$file does not begin with its method";

	return $method;
}

# Returns the arguments of new_server() for the version of PEER_CONFIG, if that is the older one.
sub older_peer
{
	my ($cluster) = @_;

	return if !peer_major() || peer_major() >= $cluster->pg_version->major;
	return (initdb => [], install_path => $ENV{TANDEM_PEER});
}

# Returns a cluster that has the roles.
sub new_server
{
	my ($name, %settings) = @_;
	my $cluster = new_cluster($name, wal_level => 'logical', %settings);
	my $admin = new_database($cluster, 'postgres');

	create_roles($admin, 'mover');
	$admin->query(<<'SQL');
CREATE ROLE app_owner; CREATE ROLE app_user; CREATE ROLE app_reader; CREATE ROLE "Support Desk";
CREATE ROLE deployer LOGIN IN ROLE app_owner;
GRANT deployer TO mover;
ALTER ROLE mover REPLICATION
SQL
	set_hba($cluster, 'local all mover scram-sha-256');
	return $cluster;
}

sub new_application_database
{
	my ($cluster, $name) = @_;
	my $database = new_database($cluster, $name);

	$database->query(
		"GRANT CREATE ON DATABASE $name TO deployer; GRANT CREATE ON SCHEMA public TO app_owner");
	return $database;
}

# Returns a database that has the application as it was before the migrations.
sub new_source
{
	my ($cluster, $name) = @_;
	my $source = new_application_database($cluster, $name);

	$source->with(user => 'deployer')->run_files("$FOLDER/base.sql");
	return $source;
}

# Streams a source to a new database of a cluster.  $host gets the extension, and may be the
# source.  Returns the host as the role "mover" connects to it, and the target.
sub start_stream
{
	my ($host, $source, $cluster, $name) = @_;
	my $target = new_application_database($cluster, $name);
	my $mover = as_role(mover => $host);
	my $from = $host == $source ? 'local' : 'source';

	$target->query(
		$cluster->pg_version->major >= 15
		? 'GRANT SET ON PARAMETER session_replication_role TO mover'
		: "ALTER ROLE mover IN DATABASE $name SET session_replication_role = replica");
	$host->query('CREATE EXTENSION pg_tandem');
	admit($host, 'mover');
	$mover->add_node($name => as_role(mover => $target));
	if ($from eq 'local')
	{
		$mover->query(q{SELECT tandem.alter_node('local', 'password=sesame-mover')});
	}
	else
	{
		$mover->add_node(source => as_role(mover => $source));
	}
	$mover->query(
		"SELECT tandem.create_stream('s', source => '$from', full_identity => true);
		 SELECT tandem.add_destination('s', '$name')"
	);
	return ($mover, $target);
}

# Returns the path of the load's script.  Two migrations update the first accounts and projects
# before they lock those tables.  That deadlocks with an update of those rows, stream or not.
sub load_script
{
	state $path = PostgreSQL::Test::Utils::tempdir() . '/load.sql';

	append_to_file($path,
		slurp_file("$FOLDER/load.sql") =~ s/^\\set (?:account|project) random\(\K1,/13,/mgr)
	  if !-e $path;
	return $path;
}

# Waits until the load has begun two more rounds, so that at least one whole round lies between.
sub wait_for_rounds
{
	my ($source, $pgbench) = @_;
	my $rounds = q{SELECT count(*) FROM accounts WHERE slug LIKE 'load-%'};
	my $wanted = $source->query($rounds) + 2;

	return wait_until(
		'the load to go on',
		sub {
			$pgbench->pump_nb;
			return !$pgbench->pumpable || $source->query($rounds) >= $wanted;
		});
}

# Returns the text of a migration, without the syntax that the source's version lacks.
sub migration_for
{
	my ($source, $file) = @_;
	my $sql = slurp_file($file);

	return $sql if $source->cluster->pg_version->major >= 14;
	$sql =~ s/DETACH PARTITION \S+\K CONCURRENTLY//;
	$sql =~ s/LANGUAGE sql IMMUTABLE\s+\KRETURN (.*);/AS \$\$SELECT $1\$\$;/g;
	return $sql;
}

# Runs some migrations, with rounds of the load before, during and after each.  Returns the errors
# of the statements that have failed on the source.
sub under_load
{
	my ($source, @files) = @_;
	my $deployer = $source->with(user => 'deployer');
	my @command = (qw(pgbench -n -R 20 -T 3600 -f), load_script(), $deployer->conninfo);
	my ($said, @errors);
	my $pgbench = IPC::Run::start(\@command, '>&', \$said);

	wait_for_rounds($source, $pgbench);
	for my $file (@files)
	{
		my $result = $deployer->attempt(migration_for($source, $file));

		push @errors, $result->{err} if !$result->{ok};
		wait_for_rounds($source, $pgbench);
	}

	# To pgbench, this signal says that its time is up.
	$pgbench->signal('ALRM');
	push @errors, $said if !$pgbench->finish || $said =~ /number of failed transactions: [1-9]/;
	return @errors;
}

1;

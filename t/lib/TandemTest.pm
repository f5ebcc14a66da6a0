# The functions that every TAP test uses to make clusters and databases, and to compare their
# data.  docs/testing.md describes the interface.

package TandemTest;

use strict;
use warnings;

use Carp     qw(croak);
use Exporter qw(import);
use PostgreSQL::Test::Cluster;
use PostgreSQL::Test::Utils;
use Test::More;

use TandemTest::Database;
use TandemTest::SameData qw(differences same_data);
use TandemTest::Psql     qw(literal identifier timeout wait_until);

## no critic (ProhibitAutomaticExportation)
our @EXPORT = qw(
  new_cluster new_database use_fast_compression has_extension case_names skip_without_pagila
  differences same_data literal identifier wait_until
);
## use critic

# PostgreSQL::Test::Utils has cleared the variable by the time this runs.
INIT
{
	$ENV{PGUSER} = 'postgres';    ## no critic (RequireLocalizedPunctuationVars)
}

# pg_ctl waits as long as the tests do.
$ENV{PGCTLTIMEOUT} = timeout();    ## no critic (RequireLocalizedPunctuationVars)

# Returns a running PostgreSQL::Test::Cluster with the given settings.  Unlike the clusters of
# that module, it keeps the default limits and wal_level.  It also does not log statements,
# because the test's own passwords would hide one that the extension had logged.
#
# A cluster is a copy of one template, so all share a system identifier, as physical clones do.
# "initdb => [options]" runs initdb instead, and "install_path => DIR" uses another installation.
sub new_cluster
{
	my ($name, %given) = @_;
	my $initdb = delete $given{initdb};
	my $cluster =
	  PostgreSQL::Test::Cluster->new($name, install_path => delete $given{install_path});
	my %settings = (
		fsync => 'off',
		restart_after_crash => 'off',
		log_line_prefix => '%m [%p] %b %q%a ',
		listen_addresses => '',
		unix_socket_directories => $cluster->host,
		port => $cluster->port,
		%given);

	if ($initdb)
	{
		system_or_bail(
			$cluster->installed_command('initdb'),
			qw(-U postgres -A trust -E UTF8 --locale=C --no-sync -D),
			$cluster->data_dir, @$initdb);
	}
	else
	{
		my $template = $ENV{TANDEM_TEMPLATE} or croak 'run the tests with "make test"';

		system_or_bail('cp', '-a', $template, $cluster->data_dir);
	}
	mkdir $_ for $cluster->backup_dir, $cluster->archive_dir;
	$cluster->append_conf('postgresql.conf', "$_ = " . literal($settings{$_}))
	  for sort keys %settings;
	$cluster->start;
	return $cluster;
}

# Creates a database, unless it is "postgres", and returns its
# TandemTest::Database.  $options is the rest of CREATE DATABASE.
sub new_database
{
	my ($cluster, $name, $options) = @_;

	if ($name ne 'postgres')
	{
		TandemTest::Database->new($cluster, dbname => 'postgres')
		  ->query('CREATE DATABASE ' . identifier($name) . ' ' . ($options // ''));
	}
	return TandemTest::Database->new($cluster, dbname => $name);
}

# Makes new sessions of the cluster compress with lz4, if the server has it.  A test that moves
# hundreds of megabytes of large values would otherwise spend most of its time in pglz.
sub use_fast_compression
{
	my ($cluster) = @_;

	return new_database($cluster, 'postgres')->query(<<'SQL');
SELECT 'ALTER ROLE ALL SET default_toast_compression = lz4'
  FROM pg_settings WHERE name = 'default_toast_compression' AND 'lz4' = ANY (enumvals) \gexec
SQL
}

# Returns true if the extension is installed.  This uses no cluster, because a cluster cannot
# start with a missing library in shared_preload_libraries.
sub has_extension
{
	my ($name) = @_;
	my ($sharedir) = run_command([ 'pg_config', '--sharedir' ]);

	return -f "$sharedir/extension/$name.control";
}

# Returns the names of all schemas in t/cases, or of those that have a "changes" or a "drift"
# script.
sub case_names
{
	my ($script) = @_;
	my $suffix = defined $script ? ".$script.sql" : '.sql';

	return map { m{^t/cases/(\w+)\Q$suffix\E$} } sort glob 't/cases/*.sql';
}

# Leaves the enclosing SKIP block if Pagila is absent.
sub skip_without_pagila
{
	my $directory = TandemTest::Database::pagila_directory();

	skip("Pagila is not in $directory", 1) if !-d $directory;
	return;
}

1;

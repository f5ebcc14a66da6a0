# Helpers for the tests of failover slots.  The stream is always named "s".

package TandemTest::FailoverSlots;

use strict;
use warnings;

use Exporter qw(import);
use PostgreSQL::Test::Cluster;
use PostgreSQL::Test::Utils qw(run_command);
use Test::More;

use TandemTest          qw(literal wait_until);
use TandemTest::Backups qw(new_standby on_cluster);

our @EXPORT_OK = qw(
  skip_all_before_17 configure follow new_syncing_standby list_hosts hurry_until readiness
);

sub skip_all_before_17
{
	my ($version) = run_command([qw(pg_config --version)]);
	my ($major) = $version =~ /(\d+)/;

	plan skip_all => 'failover slots need PostgreSQL 17' if $major < 17;
	return;
}

# Changes settings of the database's cluster, and waits until new sessions have them.
sub configure
{
	my ($database, %settings) = @_;

	$database->query("ALTER SYSTEM SET $_ = " . literal($settings{$_})) for sort keys %settings;
	$database->query('SELECT pg_reload_conf()');
	$database->wait_for("SHOW $_", $settings{$_}) for sort keys %settings;
	return;
}

# Has a standby stream from a primary through a slot that has the standby's name, and synchronize
# the primary's failover slots.  Both arguments are databases.
sub follow
{
	my ($standby, $primary) = @_;
	my $name = $standby->cluster->name;

	$primary->query("SELECT pg_create_physical_replication_slot('$name', true)");
	configure(
		$standby,
		primary_conninfo => $primary->conninfo,
		primary_slot_name => $name,
		hot_standby_feedback => 'on',
		sync_replication_slots => 'on');
	return $primary->wait_for(
		"SELECT active AND xmin IS NOT NULL FROM pg_replication_slots WHERE slot_name = '$name'");
}

# Makes such a standby, and returns the primary's database there.
sub new_syncing_standby
{
	my ($primary, $name) = @_;
	my $standby = on_cluster($primary, new_standby($primary->cluster, $name));

	follow($standby, $primary);
	return $standby;
}

# Points a node at whichever of some copies of its database is the primary.
sub list_hosts
{
	my ($host, @databases) = @_;
	my $conninfo = $databases[0]->with(
		host => join(',', map { $_->cluster->host } @databases),
		port => join(',', map { $_->cluster->port } @databases),
		target_session_attrs => 'primary')->conninfo;

	return $host->query('SELECT tandem.alter_node('
		  . literal($databases[0]->name) . ', '
		  . literal($conninfo)
		  . ')');
}

# Waits for a condition that depends on synchronized slots.  Left alone, a quiet primary moves the
# start of a slot every 15 seconds, and a standby looks for changes every 30.
sub hurry_until
{
	my ($what, $condition, $primary, @standbys) = @_;

	return wait_until(
		$what,
		sub {
			$primary->query('SELECT pg_log_standby_snapshot(), pg_logical_emit_message(false, '
				  . q{'filler', repeat('x', 5000), true)});
			$_->query('SELECT pg_reload_conf()') for @standbys;
			return $condition->();
		});
}

# Returns failover_ready for each destination, as "target=t", "target=f" or "target=?".
sub readiness
{
	my ($host) = @_;

	return $host->query(<<'SQL');
SELECT string_agg(target || '=' || coalesce(left(failover_ready::text, 1), '?'), ' '
                  ORDER BY target)
  FROM tandem.destination JOIN tandem.capture USING (capture_id)
SQL
}

1;

# Physical copies of a cluster: backups of its files, and standbys.

package TandemTest::Backups;

use strict;
use warnings;

use Exporter qw(import);
use PostgreSQL::Test::Cluster;
use PostgreSQL::Test::Utils qw(system_or_bail);

use TandemTest::Database;
use TandemTest::Psql qw(literal);

our @EXPORT_OK = qw(save_files restore_files new_standby await_standby on_cluster);

# Stops the cluster for a moment.  The backup has its slots.
sub save_files
{
	my ($cluster) = @_;

	$cluster->stop;
	$cluster->backup_fs_cold('files');
	$cluster->start;
	return;
}

# Puts that backup in the cluster's place, and uses it up.  The timeline stays.
sub restore_files
{
	my ($cluster) = @_;

	$cluster->stop('immediate');
	system_or_bail('rm', '-r',                            $cluster->data_dir);
	system_or_bail('mv', $cluster->backup_dir . '/files', $cluster->data_dir);
	chmod 0700, $cluster->data_dir;
	$cluster->start;
	return;
}

# Returns a running standby, which its primary knows by $name.
sub new_standby
{
	my ($primary, $name) = @_;
	my $standby = PostgreSQL::Test::Cluster->new($name);

	$primary->backup($name);
	$standby->init_from_backup($primary, $name, has_streaming => 1);
	$standby->start;
	return $standby;
}

# Waits until the standby has replayed all that the database's cluster has flushed.
sub await_standby
{
	my ($database, $standby) = @_;
	my $flushed = $database->query('SELECT pg_current_wal_flush_lsn()');

	return on_cluster($database, $standby)->wait_for('SELECT pg_last_wal_replay_lsn() >= ' . literal($flushed));
}

# The database's namesake on another cluster.
sub on_cluster
{
	my ($database, $cluster) = @_;

	return TandemTest::Database->new($cluster, dbname => $database->name);
}

1;

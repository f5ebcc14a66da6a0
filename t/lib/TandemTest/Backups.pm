# Make physical copies of a cluster: backups of its files, and standbys.

package TandemTest::Backups;

use strict;
use warnings;

use Exporter qw(import);
use PostgreSQL::Test::Cluster;
use PostgreSQL::Test::Utils qw(system_or_bail);

use TandemTest::Database;
use TandemTest::Psql qw(literal);

our @EXPORT_OK = qw(save_files restore_files new_standby wait_for_replay on_cluster);

# Takes a backup of the cluster's files, including its replication slots.  The cluster is stopped
# meanwhile.
sub save_files
{
	my ($cluster) = @_;

	$cluster->stop;
	$cluster->backup_fs_cold('files');
	$cluster->start;
	return;
}

# Replaces the cluster's files with that backup, which is used up.  The timeline does not change.
sub restore_files
{
	my ($cluster) = @_;

	$cluster->stop('immediate');
	system_or_bail('rm', '-r', $cluster->data_dir);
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
sub wait_for_replay
{
	my ($database, $standby) = @_;
	my $flushed = $database->query('SELECT pg_current_wal_flush_lsn()');

	return on_cluster($database, $standby)
	  ->wait_for('SELECT pg_last_wal_replay_lsn() >= ' . literal($flushed));
}

# Returns the database of the same name on another cluster.
sub on_cluster
{
	my ($database, $cluster) = @_;

	return TandemTest::Database->new($cluster, dbname => $database->name);
}

1;

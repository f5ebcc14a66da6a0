# Helpers for the tests of split and merge.  The stream is always named "s".

package TandemTest::Split;

use strict;
use warnings;

use Exporter qw(import);

use TandemTest       qw(new_database);
use TandemTest::Psql qw(literal);

our @EXPORT_OK = qw(slots_of wait_for_split wait_for_one_slot take_down bring_up);

my $SLOTS =
  'SELECT count(*) FROM pg_replication_slots WHERE database = current_database() AND NOT temporary';

# Returns the number of permanent replication slots in the source database.
sub slots_of
{
	my ($source) = @_;

	return $source->query($SLOTS);
}

# Waits until exactly these destinations are split off.
sub wait_for_split
{
	my ($host, @names) = @_;

	return $host->wait_for(
		q{SELECT string_agg(target, ' ' ORDER BY target) FROM tandem.destinations WHERE is_split},
		join ' ', sort @names);
}

# Waits until no cloned slot is left, either on the source or in the extension's catalog.
sub wait_for_one_slot
{
	my ($source) = @_;

	return $source->wait_for("SELECT ($SLOTS), (SELECT count(*) FROM tandem.capture)", '1|1');
}

# Makes databases of one cluster refuse connections, and terminates their sessions.
sub take_down
{
	my @targets = @_;
	my $names = join ', ', map { literal($_->name) } @targets;

	return new_database($targets[0]->cluster, 'postgres')
	  ->query(allow('false', @targets)
		  . "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity
		       WHERE datname IN ($names)"
	  );
}

# Makes them accept connections again.
sub bring_up
{
	my @targets = @_;

	return new_database($targets[0]->cluster, 'postgres')->query(allow('true', @targets));
}

sub allow
{
	my ($value, @targets) = @_;

	return join '', map { 'ALTER DATABASE ' . $_->name . " ALLOW_CONNECTIONS $value;" } @targets;
}

1;

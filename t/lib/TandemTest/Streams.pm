# Helpers for the tests of streams.  The stream is always named "s".  The database that has the
# extension is called the host.

package TandemTest::Streams;

use strict;
use warnings;

use Exporter qw(import);
use Test::More;

use TandemTest       qw(new_database same_data);
use TandemTest::Psql qw(literal);

our @EXPORT_OK = qw(new_host catch_up state_of wait_for_state is_in_sync leftovers);

# Makes a database with the extension, and runs $sql in it.
sub new_host
{
	my ($cluster, $name, $sql) = @_;
	my $host = new_database($cluster, $name);

	$host->query('CREATE EXTENSION pg_tandem;' . ($sql // ''));
	return $host;
}

# Waits until every destination has applied what the source has committed.
sub catch_up
{
	my ($host) = @_;

	return $host->query(q{SELECT tandem.catch_up('s', timeout => '150 s')});
}

sub state_query
{
	my ($target) = @_;

	return 'SELECT state FROM tandem.destinations WHERE target = ' . literal($target->name);
}

sub state_of
{
	my ($host, $target) = @_;

	return $host->query(state_query($target));
}

sub wait_for_state
{
	my ($host, $target, $state) = @_;

	return $host->wait_for(state_query($target), $state);
}

# Tests that the target has the source's rows once it has caught up.
sub is_in_sync
{
	my ($host, $source, $target, $name) = @_;

	$host->query(q{SELECT tandem.catch_up('s', } . literal($target->name) . q{, '150 s')});
	local $Test::Builder::Level = $Test::Builder::Level + 1;
	return same_data($source, $target, rows_only => 1, name => $name);
}

# Returns what streams have left in a database, as some of the words "publication", "slot" and
# "tandem_meta".
sub leftovers
{
	my ($database) = @_;

	return $database->query(<<'SQL');
SELECT string_agg(DISTINCT what, ' ' ORDER BY what) FROM (
  SELECT 'slot' FROM pg_replication_slots WHERE database = current_database() AND NOT temporary
  UNION ALL SELECT 'publication' FROM pg_publication
  UNION ALL SELECT 'tandem_meta' FROM pg_namespace WHERE nspname = 'tandem_meta') kept(what)
SQL
}

1;

# The second version of PostgreSQL that PEER_CONFIG names.  If it is 12 or 13, it is called old, and
# does not have the extension.

package TandemTest::Peer;

use strict;
use warnings;

use Exporter                qw(import);
use PostgreSQL::Test::Utils qw(run_command);
use Test::More;

use TandemTest qw(new_cluster);

our @EXPORT_OK = qw(peer_major peer_is_old skip_without_old_peer new_peer);

# Returns the peer's major version, or zero if there is no peer.
sub peer_major
{
	return 0 if !$ENV{TANDEM_PEER};

	my ($said) = run_command([ "$ENV{TANDEM_PEER}/bin/postgres", '-V' ]);

	return ($said =~ /(\d+)/)[0];
}

sub peer_is_old
{
	return $ENV{TANDEM_PEER} && peer_major() < 14;
}

sub skip_without_old_peer
{
	plan skip_all => 'PEER_CONFIG does not name PostgreSQL 12 or 13' if !peer_is_old();
	return;
}

# Returns a running cluster of the peer's version, which can be the source of a stream.
sub new_peer
{
	my ($name, %settings) = @_;

	return new_cluster(
		$name,
		wal_level => 'logical',
		initdb => [],
		install_path => $ENV{TANDEM_PEER},
		%settings);
}

1;

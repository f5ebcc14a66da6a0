# The two sessions that write to the soak test's source.  They may fail only when their server
# goes down.

package TandemTest::Soak::Load;

use strict;
use warnings;

use Carp     qw(croak);
use Exporter qw(import);

use TandemTest::Soak::Setup qw(database count start_call);

our @EXPORT_OK = qw(start_load stop_load restart_load);

# What psql says when the server shuts down or crashes.
my $SERVER_GONE =
  qr/FATAL:  57P0[13]|WARNING:  57P0[12]|connection to server (?:was lost|on socket)/;

my @writers;

# Starts the writers.  One that waits for a lock for two minutes counts as failed.
sub start_load
{
	my $seed = rand;

	database('source')->query(q{SELECT setval('running', 1)});
	@writers = map {
		start_call(source => "SET lock_timeout = '2 min'; CALL write($_, " . $seed / ($_ + 1) . ')')
	} 0, 1;
	return;
}

# Stops the writers, and dies if a write has failed.
sub stop_load
{
	my (%given) = @_;

	database('source')->query(q{SELECT setval('running', 0)});
	for my $result (map { $_->finish } splice @writers)
	{
		next
		  if $result->{ok}
		  || ( $given{server_was_down}
			&& $result->{err} =~ $SERVER_GONE
			&& $result->{err} !~ /ERROR: /);
		croak "a write on the source failed: $result->{err}";
	}
	count(checks => 'no write failed');
	return;
}

# Starts new writers after a fault that may have taken the source's server down, if there were any.
sub restart_load
{
	return if !@writers;
	stop_load(server_was_down => 1);
	return start_load();
}

1;

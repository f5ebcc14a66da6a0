# A relay in front of a cluster, on a Unix socket.  Its connections can be made silent, which
# means that they stay open at both ends but carry no more data.  The benchmarks also use it as a
# link with a delay.

package TandemTest::Proxy;

use strict;
use warnings;

use Carp qw(croak);
use IO::Select;
use IO::Socket::UNIX;
use IPC::Run;
use List::Util  qw(max min);
use Time::HiRes qw(time);

my $CHUNK = 65_536;

# With a delay, this many bytes may be under way in each direction.
my $WINDOW = 4 * 1024 * 1024;

sub new
{
	my ($class, $cluster) = @_;
	my $self = bless { host => PostgreSQL::Test::Utils::tempdir_short(), in => '', out => '' },
	  $class;
	my @sockets = map { "$_/.s.PGSQL." . $cluster->port } $self->{host}, $cluster->host;

	$self->{run} = IPC::Run::start([ $^X, "-M$class", '-e', "${class}::serve(\@ARGV)", @sockets ],
		'<', \$self->{in}, '>', \$self->{out});
	return $self->_order('restore');
}

# Returns the directory to give libpq instead of the cluster's host.
sub host
{
	my ($self) = @_;

	return $self->{host};
}

# Silences the connections of these server processes, for good.
sub silence
{
	my ($self, @pids) = @_;

	return $self->_order("silence @pids");
}

# Silences all connections, and new ones too until restore().
sub silence_all
{
	my ($self) = @_;

	return $self->_order('silence_all');
}

# Lets new connections through again.  Those that were silenced stay silent.
sub restore
{
	my ($self) = @_;

	return $self->_order('restore');
}

# Sends the relay's process a command, and waits until it has been carried out.
sub _order
{
	my ($self, $order) = @_;

	@{$self}{qw(in out)} = ("$order\n", '');
	$self->{run}->pump while $self->{out} eq '';
	return $self;
}

# The rest of this file runs in the relay's own process.  Each end of a connection is a hash of
# { socket, peer, coming, held, pending }.  Data on its way to that end is first in "coming", as
# [ time of arrival, bytes ], and then in "pending" until it is written.  "held" counts the bytes
# of both.  An entry with no bytes means that the peer has closed its socket.

sub _connect_ends
{
	my ($client, $path) = @_;
	my $server = IO::Socket::UNIX->new(Peer => $path) or return;
	my @ends = map { { socket => $_, coming => [], held => 0, pending => '' } } $client, $server;

	$_->{socket}->blocking(0) for @ends;
	($ends[0]{peer}, $ends[1]{peer}) = reverse @ends;
	$ends[1]{greeting} = '';
	return @ends;
}

# Reads from an end, and queues the bytes for its peer.  The backend's pid is taken from its
# BackendKeyData message.
sub _receive
{
	my ($end, $arrival) = @_;
	my $bytes = '';

	$end->{closed} = !sysread $end->{socket}, $bytes, $CHUNK;
	push @{ $end->{peer}{coming} }, [ $arrival, $bytes ];
	$end->{peer}{held} += length $bytes;
	if (defined $end->{greeting} && ($end->{greeting} .= $bytes) =~ /K\0\0\0\x0c(.{4})/s)
	{
		$end->{pid} = $end->{peer}{pid} = unpack 'N', $1;
		delete $end->{greeting};
	}
	return;
}

# Returns when the next bytes arrive at an end, or nothing if there are none or it is still
# writing earlier ones.
sub _next_arrival
{
	my ($end) = @_;

	return $end->{pending} eq '' && @{ $end->{coming} } ? $end->{coming}[0][0] : ();
}

# Moves the bytes that have arrived to "pending", and closes the connections that have ended.
sub _deliver
{
	my ($ends) = @_;
	my @due = grep { (_next_arrival($_) // 'inf') <= time } values %$ends;

	for my $end (@due)
	{
		$end->{pending} = shift(@{ $end->{coming} })->[1];
		next if $end->{pending} ne '' || !$ends->{ $end->{socket} };
		close delete($ends->{ $_->{socket} })->{socket} for $end, $end->{peer};
	}
	return;
}

sub _send
{
	my ($end) = @_;
	my $sent = syswrite $end->{socket}, $end->{pending};

	return if !defined $sent && $!{EAGAIN};
	$end->{held} -= length substr $end->{pending}, 0, $sent // length $end->{pending}, '';
	return;
}

# Relays connections until its standard input, on which it takes commands, is closed.  Each round
# trip takes $delay_ms longer.
sub serve
{
	my ($own_path, $server_path, $delay_ms) = @_;
	my $room = $delay_ms ? $WINDOW : 1;
	my $listener = IO::Socket::UNIX->new(Local => $own_path, Listen => 64)
	  or croak "cannot listen: $!";
	my (%ends, @silenced, $deaf);

	local $SIG{PIPE} = 'IGNORE';
	STDOUT->autoflush;
	while (1)
	{
		_deliver(\%ends);

		my $arrival = min map { _next_arrival($_) } values %ends;
		my ($readable, $writable) = IO::Select->select(
			IO::Select->new(
				\*STDIN,
				$listener,
				map    { $_->{socket} }
				  grep { !$_->{closed} && $_->{peer}{held} < $room } values %ends),
			IO::Select->new(map { $_->{socket} } grep { $_->{pending} ne '' } values %ends),
			undef,
			$arrival && max($arrival - time, 0));
		my %ready = map { $_ => 1 } @$readable;
		my @heard = grep { $ready{ $_->{socket} } } values %ends;

		_send($ends{$_}) for @$writable;
		_receive($_, time + ($delay_ms // 0) / 2000) for @heard;
		if ($ready{$listener})
		{
			my $client = $listener->accept;

			push @silenced, $client if $deaf;
			$ends{ $_->{socket} } = $_ for $deaf ? () : _connect_ends($client, $server_path);
		}
		if ($ready{ \*STDIN })
		{
			sysread STDIN, my $line, $CHUNK or last;

			my ($order, @pids) = split ' ', $line;
			my %chosen = map { $_ => 1 } @pids;

			$deaf = $order eq 'silence_all' if $order ne 'silence';
			push @silenced,
			  delete @ends{ grep { $deaf || $chosen{ $ends{$_}{pid} // 0 } } keys %ends };
			print "done\n";
		}
	}
	return;
}

1;

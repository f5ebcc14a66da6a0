# A relay in front of a cluster, on a Unix socket, whose connections can go
# silent: they stay open at both ends, and carry nothing any more.

package TandemTest::Proxy;

use strict;
use warnings;

use Carp qw(croak);
use IO::Select;
use IO::Socket::UNIX;
use IPC::Run;

my $CHUNK = 65_536;

sub new
{
	my ($class, $cluster) = @_;
	my $self = bless { host => PostgreSQL::Test::Utils::tempdir_short(), in => '', out => '' }, $class;
	my @sockets = map { "$_/.s.PGSQL." . $cluster->port } $self->{host}, $cluster->host;

	$self->{run} = IPC::Run::start([ $^X, "-M$class", '-e', "${class}::serve(\@ARGV)", @sockets ], '<', \$self->{in}, '>', \$self->{out});
	return $self->_order('restore');
}

# What to give libpq instead of the cluster's host.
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

sub restore
{
	my ($self) = @_;

	return $self->_order('restore');
}

sub _order
{
	my ($self, $order) = @_;

	@{$self}{qw(in out)} = ("$order\n", '');
	$self->{run}->pump while $self->{out} eq '';
	return $self;
}

# The rest runs in the relay's own process.  Each end of a connection is
# { socket, peer, pending }, with what is pending yet to be written to it.

sub _connect_ends
{
	my ($client, $path) = @_;
	my $server = IO::Socket::UNIX->new(Peer => $path) or return;
	my @ends   = map { { socket => $_, pending => '' } } $client, $server;

	$_->{socket}->blocking(0) for @ends;
	($ends[0]{peer}, $ends[1]{peer}) = reverse @ends;
	$ends[1]{greeting} = '';
	return @ends;
}

# Returns false once the end has closed.  The server's greeting has its pid.
sub _receive
{
	my ($end) = @_;

	sysread $end->{socket}, $end->{peer}{pending}, $CHUNK or return 0;
	if (defined $end->{greeting} && ($end->{greeting} .= $end->{peer}{pending}) =~ /K\0\0\0\x0c(.{4})/s)
	{
		$end->{pid} = $end->{peer}{pid} = unpack 'N', $1;
		delete $end->{greeting};
	}
	return 1;
}

sub _send
{
	my ($end) = @_;
	my $sent = syswrite $end->{socket}, $end->{pending};

	substr $end->{pending}, 0, $sent // length $end->{pending}, '' if defined $sent || !$!{EAGAIN};
	return;
}

# Serves until its standard input, from which it takes orders, is closed.
sub serve
{
	my ($own_path, $server_path) = @_;
	my $listener = IO::Socket::UNIX->new(Local => $own_path, Listen => 64) or croak "cannot listen: $!";
	my (%ends, @silenced, $deaf);

	local $SIG{PIPE} = 'IGNORE';
	STDOUT->autoflush;
	while (1)
	{
		my ($readable, $writable) = IO::Select->select(
			IO::Select->new(\*STDIN, $listener, map { $_->{socket} } grep { $_->{peer}{pending} eq '' } values %ends),
			IO::Select->new(map { $_->{socket} } grep { $_->{pending} ne '' } values %ends));
		my %ready = map { $_ => 1 } @$readable;
		my @heard = grep { $ready{ $_->{socket} } } values %ends;

		_send($ends{$_}) for @$writable;
		for my $end (@heard)
		{
			next if !$ends{ $end->{socket} } || _receive($end);
			close delete($ends{ $_->{socket} })->{socket} for $end, $end->{peer};
		}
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
			push @silenced, delete @ends{ grep { $deaf || $chosen{ $ends{$_}{pid} // 0 } } keys %ends };
			print "done\n";
		}
	}
	return;
}

1;

# A connection that runs single statements without starting psql.
#
# The suite sends some twenty thousand small queries, and starting psql costs more than most of
# them do.  This client speaks just enough of the protocol for that case: a Unix socket, no
# password, and the simple query cycle.  Everything else goes through TandemTest::Psql.

package TandemTest::Connection;

use strict;
use warnings;

use Carp qw(croak);
use IO::Select;
use IO::Socket::UNIX;

use TandemTest::Psql qw(timeout);

my $PROTOCOL_3_0 = 3 << 16;

# Returns true if this client can stand in for psql, given these libpq keywords and this SQL.
# psql would divide several statements, run meta-commands and handle COPY by itself.
sub can_run
{
	my ($class, $keywords, $sql) = @_;

	return
		 join(' ', sort keys %$keywords) eq 'dbname host port user'
	  && $keywords->{host} =~ m{\A/[^,]*\z}
	  && $sql !~ /;\s*\S|\\[a-z]|\bCOPY\s/;
}

# The connection is made by the first call of attempt(), and made again after it is lost.
sub new
{
	my ($class, $keywords) = @_;

	return bless { keywords => $keywords }, $class;
}

# Runs one statement.  Returns { ok, out, err }, where out has the rows as "psql -At" prints them.
sub attempt
{
	my ($self, $sql) = @_;

	if (!$self->{socket})
	{
		my $result = $self->_connect;

		return $result if !$result->{ok};
	}
	return $self->_exchange('Q', "$sql\0", $sql);
}

# Ends the session, and waits until its backend has exited.
sub finish
{
	my ($self) = @_;

	$self->_exchange('X', '', 'the session to end') if $self->{socket};
	return;
}

sub _connect
{
	my ($self) = @_;
	my $keywords = $self->{keywords};
	my $path = "$keywords->{host}/.s.PGSQL.$keywords->{port}";
	my @parameters = (
		user => $keywords->{user},
		database => $keywords->{dbname},
		application_name => $ENV{PGAPPNAME} // 'psql',
		client_encoding => 'UTF8');

	$self->{input} = '';
	$self->{socket} = IO::Socket::UNIX->new(Peer => $path)
	  or return { ok => 0, out => '', err => "could not connect to $path: $!" };
	return $self->_exchange('', pack('N (Z*)*', $PROTOCOL_3_0, @parameters, ''), 'a connection');
}

# Sends a message, and reads the answers until the server is ready again or closes the socket.
sub _exchange
{
	my ($self, $request, $payload, $what) = @_;
	my (@rows, @errors);

	$self->{socket}->print($request, pack('N', 4 + length $payload), $payload);
	while (my ($type, $body) = $self->_receive($what))
	{
		return { ok => !@errors, out => join("\n", @rows), err => join("\n", @errors) }
		  if $type eq 'Z';
		croak 'the server asks for a password' if $type eq 'R' && unpack('N', $body) != 0;
		push @rows, _format_row($body) if $type eq 'D';
		push @errors, _format_error($body) if $type eq 'E';
	}
	delete $self->{socket};
	return { ok => 0, out => '', err => join("\n", @errors, 'the connection was closed') };
}

# Returns the type and the body of the next message, or nothing once the socket is closed.
sub _receive
{
	my ($self, $what) = @_;
	my $input = \$self->{input};

	while (length $$input < 5 || length $$input <= unpack 'x N', $$input)
	{
		IO::Select->new($self->{socket})->can_read(timeout()) or croak "gave up waiting for $what";
		sysread $self->{socket}, $$input, 65_536, length $$input or return;
	}
	return unpack 'a x4 a*', substr($$input, 0, 1 + unpack('x N', $$input), '');
}

# A NULL has the length -1, and is printed as nothing.  So is a row without columns.
sub _format_row
{
	my ($body) = @_;
	my @values;

	for (1 .. unpack 'n', substr($body, 0, 2, ''))
	{
		my $length = unpack 'l>', substr($body, 0, 4, '');

		push @values, $length < 0 ? '' : substr($body, 0, $length, '');
	}
	return @values ? join('|', @values) : ();
}

sub _format_error
{
	my ($body) = @_;
	my %field = $body =~ /([^\0])([^\0]*)\0/g;
	my %label = (D => 'DETAIL', H => 'HINT', W => 'CONTEXT');

	return join "\n", "$field{S}:  $field{C}: $field{M}",
	  map { "$label{$_}:  $field{$_}" } grep { defined $field{$_} } sort keys %label;
}

1;

# A connection that runs plain SQL without starting psql.
#
# The suite sends thousands of small queries, and starting psql costs more than most of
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

# A statement ends at a semicolon outside of quotes, unless the SQL has something that only psql's
# own lexer can divide.  Meta-commands and COPY always need psql.
my $STATEMENT = qr/(?:[^;'"]++|'[^']*+'|"[^"]*+")++/;
my $HARD_TO_DIVIDE = qr/[\$\\]|--|\/\*|\bATOMIC\b|\bRULE\b/;
my $NEEDS_PSQL = qr/\\[a-z]|\bCOPY\s/;

# Returns true if this client can stand in for psql, given these libpq keywords and this SQL.
sub can_run
{
	my ($class, $keywords, $sql) = @_;

	return 0 if join(' ', sort keys %$keywords) ne 'dbname host port user';
	return 0 if $keywords->{host} !~ m{\A/[^,]*\z} || $sql =~ $NEEDS_PSQL;
	return $sql !~ /;\s*\S/ || ($sql !~ $HARD_TO_DIVIDE && ($sql =~ s/$STATEMENT//gr) !~ /[^;]/);
}

# The connection is made by the first call of attempt(), and made again after it is lost.
sub new
{
	my ($class, $keywords) = @_;

	return bless { keywords => $keywords }, $class;
}

# Sends the statements one by one, as psql does, until one fails.  Returns { ok, out, err }, where
# out has the rows as "psql -At" prints them.
sub attempt
{
	my ($self, $sql) = @_;
	my @statements = $sql =~ /;\s*\S/ ? grep { /\S/ } $sql =~ /$STATEMENT/g : $sql;

	@{$self}{qw(rows errors)} = ([], []);
	$self->_connect if !$self->{socket};
	for my $statement (@statements)
	{
		last if @{ $self->{errors} };
		$self->_exchange('Q', ($statement =~ s/\A\s+//r) . "\0", $statement);
	}
	return {
		ok => !@{ $self->{errors} },
		out => join("\n", @{ $self->{rows} }),
		err => join("\n", @{ $self->{errors} })
	};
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
	  or return push @{ $self->{errors} }, "could not connect to $path: $!";
	return $self->_exchange('', pack('N (Z*)*', $PROTOCOL_3_0, @parameters, ''), 'a connection');
}

# Sends a message, and collects rows and errors until the server is ready again or has closed the
# socket.
sub _exchange
{
	my ($self, $request, $payload, $what) = @_;

	$self->{socket}->print($request . pack('N', 4 + length $payload) . $payload);
	while (my ($type, $body) = $self->_receive($what))
	{
		return if $type eq 'Z';
		croak 'the server asks for a password' if $type eq 'R' && unpack('N', $body) != 0;
		push @{ $self->{rows} }, _format_row($body) if $type eq 'D';
		push @{ $self->{errors} }, _format_error($body) if $type eq 'E';
	}
	delete $self->{socket};
	push @{ $self->{errors} }, 'the connection was closed';
	return;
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

# A psql that runs beside the test, and the quoting and waiting that go with it.

package TandemTest::Psql;

use strict;
use warnings;

use Carp     qw(croak);
use Exporter qw(import);
use IPC::Run;
use Time::HiRes qw(sleep time);

our @EXPORT_OK = qw(literal identifier timeout wait_until);

my $TIMEOUT = $ENV{PG_TEST_TIMEOUT_DEFAULT} || 180;

# How many seconds a test waits for anything.
sub timeout
{
	return $TIMEOUT;
}

sub literal
{
	my ($value) = @_;

	return defined $value ? q{'} . ($value =~ s/'/''/gr) . q{'} : 'NULL';
}

sub identifier
{
	my ($name) = @_;

	return q{"} . ($name =~ s/"/""/gr) . q{"};
}

# Calls $condition until it is true.  Dies if it never is; $what, a string or a
# function that returns one, says what for.
sub wait_until
{
	my ($what, $condition) = @_;
	my $deadline = time + $TIMEOUT;
	my $pause    = 0.02;

	while (!$condition->())
	{
		croak 'timed out waiting for ' . (ref $what ? $what->() : $what) if time > $deadline;
		sleep $pause;
		$pause *= 1.25 if $pause < 0.2;
	}
	return 1;
}

# Starts psql, which ends at its first error.  Errors show their SQLSTATE.
sub new
{
	my ($class, $conninfo) = @_;
	my $self = bless { in => '', out => '', err => '', queries => 0 }, $class;

	local $ENV{PGCLIENTENCODING} = 'UTF8';
	$self->{timer} = IPC::Run::timeout($TIMEOUT);
	$self->{run}   = IPC::Run::start(
		[ qw(psql -XAtq -v ON_ERROR_STOP=1 -v VERBOSITY=verbose -f - -d), $conninfo ],
		'<', \$self->{in}, '>', \$self->{out}, '2>', \$self->{err}, $self->{timer});
	return $self;
}

# Calls a method of the harness, and says what we were waiting for if it hangs.
#
# psql may end before it has all of its input, as when its connection is refused.  IPC::Run then dies of the broken pipe,
# ahead of reading the reason, and has no public way to give up on that pipe alone.
sub _drive
{
	my ($self, $method, $what) = @_;
	my $run = $self->{run};
	my $result;

	return $result if eval { $result = $run->$method; 1 };

	my $error = $@;
	my ($input) = grep { $_->{TYPE} eq '<' } @{ $run->{PIPES} };

	croak "gave up waiting for $what: ${error}psql said: $self->{err}" if !$input || $error !~ /\Aack .*?: write\(/;
	$run->_clobber($input);
	$self->{in} = '';
	return $run->finish;
}

# Moves psql's input and output until $condition holds or psql has ended.
sub _pump_until
{
	my ($self, $what, $condition) = @_;

	$self->{timer}->start($TIMEOUT);
	$self->_drive('pump', $what) while !$condition->() && $self->{run}->pumpable;
	return $condition->();
}

# Sends SQL, and does not wait for its result.
sub submit
{
	my ($self, $sql) = @_;

	$self->{in} .= "$sql\n;\n";
	$self->_pump_until('psql to read its input', sub { $self->{in} eq '' });
	return $self;
}

# Runs SQL and returns its output; the session stays open.  Dies on an error.
sub query
{
	my ($self, $sql) = @_;
	my $marker = 'end of query ' . ++$self->{queries};

	$self->{in} .= "$sql\n;\n\\echo $marker\n";
	$self->_pump_until($sql, sub { $self->{out} =~ /$marker\n\z/ }) or croak "$self->{err}while running: $sql";

	my $out = $self->{out} =~ s/\n?$marker\n\z//r;
	$self->{out} = '';
	return $out;
}

# Waits for a notice or an error that matches.
sub wait_for_message
{
	my ($self, $pattern) = @_;

	$self->_pump_until($pattern, sub { $self->{err} =~ $pattern })
	  or croak "psql ended without a message like $pattern; it said: $self->{err}";
	return 1;
}

# signal('INT') is Ctrl-C.
sub signal
{
	my ($self, $name) = @_;

	$self->{run}->signal($name);
	return $self;
}

# Lets psql end.  Returns { ok, out, err, sqlstate }.
sub finish
{
	my ($self) = @_;

	$self->{timer}->start($TIMEOUT);

	my $ok = $self->_drive('finish', 'psql to end');
	my ($sqlstate) = $self->{err} =~ /^psql:.*?: (?:ERROR|FATAL):  ([0-9A-Z]{5}): /m;

	chomp @{$self}{qw(out err)};
	return { ok => $ok, out => $self->{out}, err => $self->{err}, sqlstate => $sqlstate // '' };
}

1;

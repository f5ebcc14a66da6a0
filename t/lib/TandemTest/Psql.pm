# A psql process that runs beside the test, and the functions for quoting and waiting.

package TandemTest::Psql;

use strict;
use warnings;

use Carp     qw(croak);
use Exporter qw(import);
use IPC::Run;
use Time::HiRes qw(sleep time);

our @EXPORT_OK = qw(literal identifier timeout wait_until);

my $TIMEOUT = $ENV{PG_TEST_TIMEOUT_DEFAULT} || 180;

# Returns how many seconds a test waits for anything.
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

# Calls $condition until it returns true, and dies on timeout.  $what describes the condition for
# the error message, and is a string or a function that returns one.
sub wait_until
{
	my ($what, $condition) = @_;
	my $deadline = time + $TIMEOUT;
	my $pause = 0.02;

	while (!$condition->())
	{
		croak 'timed out waiting for ' . (ref $what ? $what->() : $what) if time > $deadline;
		sleep $pause;
		$pause *= 1.25 if $pause < 0.2;
	}
	return 1;
}

# Starts psql, which exits at its first error.  Errors show their SQLSTATE.
sub new
{
	my ($class, $conninfo) = @_;
	my $self = bless { in => '', out => '', err => '', queries => 0 }, $class;

	local $ENV{PGCLIENTENCODING} = 'UTF8';
	$self->{timer} = IPC::Run::timeout($TIMEOUT);
	$self->{run} =
	  IPC::Run::start([ qw(psql -XAtq -v ON_ERROR_STOP=1 -v VERBOSITY=verbose -f - -d), $conninfo ],
		'<', \$self->{in}, '>', \$self->{out}, '2>', \$self->{err}, $self->{timer});
	return $self;
}

# Calls a method of the IPC::Run harness.  If that times out, the error says what we were waiting
# for.
#
# psql may exit before it has read all of its input, as when its connection is refused.  IPC::Run
# then dies of the broken pipe before it has read the reason, and it has no public way to close
# that pipe alone.
sub _drive
{
	my ($self, $method, $what) = @_;
	my $run = $self->{run};
	my $result;

	return $result if eval { $result = $run->$method; 1 };

	my $error = $@;
	my ($input) = grep { $_->{TYPE} eq '<' } @{ $run->{PIPES} };

	croak "gave up waiting for $what: ${error}psql said: $self->{err}"
	  if !$input || $error !~ /\Aack .*?: write\(/;
	$run->_clobber($input);
	$self->{in} = '';
	return $run->finish;
}

# Passes input to psql and collects its output until $condition is true or psql has exited.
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
	$self->_pump_until($sql, sub { $self->{out} =~ /$marker\n\z/ })
	  or croak "$self->{err}while running: $sql";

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

# Sends psql a signal.  signal('INT') acts as Ctrl-C does.
sub signal
{
	my ($self, $name) = @_;

	$self->{run}->signal($name);
	return $self;
}

# Closes psql's input and waits for it to exit.  Returns { ok, out, err, sqlstate }.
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

# A client that writes all the time, connects again after any failure, and keeps its own record of
# what became of each write.  It is a process of its own, so it also runs while the test waits.

package TandemTest::Writer;

use strict;
use warnings;

use Carp qw(croak);
use IPC::Run;
use Time::HiRes qw(clock_gettime sleep CLOCK_MONOTONIC);

use TandemTest::Connection;
use TandemTest::Psql qw(wait_until);

# The tables that a writer needs.  Each write puts one row into both.
our $TABLES = <<'SQL';
CREATE TABLE ledger (id serial PRIMARY KEY, entry text NOT NULL);
CREATE TABLE journal (id int, entry text);
ALTER TABLE journal REPLICA IDENTITY FULL;
SQL

my $PAUSE = 0.02;
my @writers;

END
{
	local $? = 0;
	$_->{run}->kill_kill(grace => 0) for grep { $_->{run} } @writers;
}

sub statement
{
	my ($entry) = @_;

	return "WITH made AS (INSERT INTO ledger (entry) VALUES ('$entry') RETURNING *)"
	  . ' INSERT INTO journal TABLE made RETURNING id';
}

# The main function of the writer's process.
sub write_until_stopped
{
	my ($name, $stop_file, %keywords) = @_;
	my $connection = TandemTest::Connection->new(\%keywords);
	my $count = 0;

	local $SIG{PIPE} = 'IGNORE';
	STDOUT->autoflush(1);
	while (!-e $stop_file)
	{
		my $entry = "$name-" . ++$count;
		my $began = clock_gettime(CLOCK_MONOTONIC);
		my $result = $connection->attempt(statement($entry));
		my ($sqlstate) = $result->{err} =~ /\A\w+:  (\w{5}): /;

		print join(' ',
			$entry, $began,
			clock_gettime(CLOCK_MONOTONIC),
			$result->{ok} ? ('done', $result->{out}) : $sqlstate // '08006'),
		  "\n";
		sleep $PAUSE;
	}
	return;
}

# Starts a writer for a TandemTest::Database that asks for no password.
sub new
{
	my ($class, $database) = @_;
	my $name = 'w' . @writers;
	my $self = bless { file => PostgreSQL::Test::Utils::tempdir() . "/$name" }, $class;
	my @command = ($^X, "-M$class", '-e', "${class}::write_until_stopped(\@ARGV)", $name);

	$self->{run} =
	  IPC::Run::start([ @command, "$self->{file}.stop", split /[ =]/, $database->conninfo ],
		'<', '/dev/null', '>', $self->{file});
	push @writers, $self;
	return $self;
}

# Returns { entry, began, ended, outcome, id } for each write so far.  The outcome is "done" if the
# write was acknowledged, and otherwise an SQLSTATE.
sub writes
{
	my ($self) = @_;
	my @writes;

	for my $line (PostgreSQL::Test::Utils::slurp_file($self->{file}) =~ /^(.*)\n/mg)
	{
		push @writes, {};
		@{ $writes[-1] }{qw(entry began ended outcome id)} = split / /, $line;
	}
	return @writes;
}

sub acknowledged
{
	my ($self) = @_;

	return grep { $_->{outcome} eq 'done' } $self->writes;
}

# Waits until a write that begins from now on has this outcome.
sub wait_for
{
	my ($self, $outcome) = @_;
	my $now = clock_gettime(CLOCK_MONOTONIC);

	return wait_until(
		sub { "a write that is $outcome, not " . (($self->writes)[-1]{outcome} // 'none') },
		sub {
			grep { $_->{began} > $now && $_->{outcome} eq $outcome } $self->writes;
		});
}

# Lets the writer finish its present write, and ends it.
sub stop
{
	my ($self) = @_;

	PostgreSQL::Test::Utils::append_to_file("$self->{file}.stop", '');
	(delete $self->{run})->finish or croak 'a writer has failed';
	return;
}

1;

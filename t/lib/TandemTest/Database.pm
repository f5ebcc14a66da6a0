# One database of a test cluster, together with the libpq keywords by which it is reached.

package TandemTest::Database;

use strict;
use warnings;

use Carp qw(croak);
use Test::More;

use TandemTest::Connection;
use TandemTest::Psql qw(literal wait_until);

our @CARP_NOT = qw(TandemTest TandemTest::Connection TandemTest::Psql);

sub pagila_directory
{
	return '../shared/data/pagila';
}

sub new
{
	my ($class, $cluster, %keywords) = @_;

	return bless {
		cluster => $cluster,
		keywords =>
		  { host => $cluster->host, port => $cluster->port, user => 'postgres', %keywords },
	}, $class;
}

sub cluster
{
	my ($self) = @_;

	return $self->{cluster};
}

sub name
{
	my ($self) = @_;

	return $self->{keywords}{dbname};
}

# Returns the same database with other libpq keywords, such as user and password.
sub with
{
	my ($self, %keywords) = @_;

	return ref($self)->new($self->{cluster}, %{ $self->{keywords} }, %keywords);
}

# Returns the connection string.  Values are quoted only if they must be, so that a simple one can
# stand between single quotes in SQL.
sub conninfo
{
	my ($self) = @_;
	my @pairs;

	for my $keyword (sort keys %{ $self->{keywords} })
	{
		my $value = $self->{keywords}{$keyword};

		$value = q{'} . ($value =~ s/(['\\])/\\$1/gr) . q{'} if $value !~ m{\A[\w./-]+\z};
		push @pairs, "$keyword=$value";
	}
	return join ' ', @pairs;
}

# Returns an open session, as a TandemTest::Psql.
sub session
{
	my ($self) = @_;

	return TandemTest::Psql->new($self->conninfo);
}

# Returns a session that has started to run $sql.
sub background
{
	my ($self, $sql) = @_;

	return $self->session->submit($sql);
}

# Runs SQL that may fail.  Returns { ok, out, err, sqlstate }.
sub attempt
{
	my ($self, $sql) = @_;

	return $self->background($sql)->finish;
}

# Returns a TandemTest::Connection if the SQL does not need psql, and otherwise undef.
sub _connection_for
{
	my ($self, $sql) = @_;

	return TandemTest::Connection->can_run($self->{keywords}, $sql)
	  ? TandemTest::Connection->new($self->{keywords})
	  : undef;
}

# Runs SQL in a new session and returns its rows, one to a line, with | between the columns.  Dies
# on an error.
sub query
{
	my ($self, $sql) = @_;
	my $connection = $self->_connection_for($sql);
	my $result = ($connection // $self)->attempt($sql);

	$connection->finish if $connection;
	croak "$result->{err}\nwhile running: $sql" if !$result->{ok};
	return $result->{out};
}

# Tests that the SQL fails with this SQLSTATE, and that the error, with its detail and hint,
# matches the pattern.  Returns the text of the error.
sub fails
{
	my ($self, $sql, $sqlstate, $pattern, $name) = @_;
	my $result = $self->attempt($sql);
	my ($error) = $result->{err} =~ /^psql:[^\n]*?: ((?:ERROR|FATAL):  .*)/ms;

	local $Test::Builder::Level = $Test::Builder::Level + 1;
	ok($result->{sqlstate} eq $sqlstate && ($error // '') =~ $pattern, $name)
	  or diag(
		"expected SQLSTATE $sqlstate and $pattern, but got:\n",
		$result->{ok} ? 'no error' : $result->{err});
	return $error;
}

# Waits until the query returns $expected, or true.  An error counts as "not yet", so that a test
# can wait across a restart.  Dies on timeout.
sub wait_for
{
	my ($self, $sql, $expected) = @_;
	my $connection = $self->_connection_for($sql);
	my $result;

	$expected //= 't';
	wait_until(
		sub { "\"$expected\" from: $sql\nlast result: $result->{out}$result->{err}" },
		sub {
			$result = ($connection // $self)->attempt($sql);
			$result->{ok} && $result->{out} eq $expected;
		});
	$connection->finish if $connection;
	return 1;
}

# Registers another TandemTest::Database with the extension in this one.
sub add_node
{
	my ($self, $name, $database) = @_;

	$self->query(
		'SELECT tandem.add_node(' . literal($name) . ', ' . literal($database->conninfo) . ')');
	return $self;
}

# Runs each SQL script in a session of its own, and returns the database.
sub run_files
{
	my ($self, @paths) = @_;

	$self->query('\include ' . literal($_)) for @paths;
	return $self;
}

# Loads the named schemas of t/cases, or all of them, and returns the database.
sub load_cases
{
	my ($self, @names) = @_;

	return $self->run_files(map { "t/cases/$_.sql" } @names ? @names : TandemTest::case_names());
}

sub load_pagila
{
	my ($self) = @_;

	return $self->run_files(map { pagila_directory() . "/pagila-$_.sql" } qw(schema data));
}

1;

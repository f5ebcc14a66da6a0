# A PgBouncer that runs beside the test, on a socket of its own.

package TandemTest::PgBouncer;

use strict;
use warnings;

use Carp     qw(croak);
use Exporter qw(import);
use IPC::Run;
use PostgreSQL::Test::Utils qw(append_to_file);
use Test::More;

use TandemTest::Database;
use TandemTest::Psql qw(wait_until);

our @EXPORT_OK = qw(skip_without_pgbouncer);

my ($PROGRAM) = grep { -x } map { "$_/pgbouncer" } split(/:/, $ENV{PATH}), '/usr/sbin';
my $PORT = 6432;
my @poolers;

END
{
	local $? = 0;
	$_->crash for @poolers;
}

sub skip_without_pgbouncer
{
	plan skip_all => 'PgBouncer is not installed' if !defined $PROGRAM;
	return;
}

# Returns a running pooler.  "databases" maps the name of each pool to what set_database() takes,
# and "users" lists the roles other than postgres that may connect.  The other arguments are
# settings of PgBouncer.  Passwords are those of TandemTest::Roles.
sub new
{
	my ($class, %settings) = @_;
	my $databases = delete $settings{databases};
	my $users = delete $settings{users} // [];
	my $folder = PostgreSQL::Test::Utils::tempdir_short();
	my $self = bless { folder => $folder, databases => {} }, $class;

	$self->{settings} = {
		listen_addr => '',
		listen_port => $PORT,
		unix_socket_dir => $folder,
		logfile => "$PostgreSQL::Test::Utils::log_path/pgbouncer_" . @poolers . '.log',
		log_connections => 0,
		log_disconnections => 0,
		auth_type => 'trust',
		auth_file => "$folder/users",
		admin_users => 'operator',
		server_login_retry => 0.2,
		%settings
	};
	append_to_file("$folder/users", qq{"$_" "sesame-$_"\n}) for qw(postgres operator), @$users;
	$self->set_database($_, @{ $databases->{$_} }) for keys %$databases;
	push @poolers, $self;
	return $self->start;
}

sub file
{
	my ($self) = @_;

	return "$self->{folder}/pgbouncer.ini";
}

# Edits the file so that a pool leads to this TandemTest::Database, with options such as
# "pool_size=1".  Without a database, the pool is removed.  The pooler is not told.
sub set_database
{
	my ($self, $name, $database, @options) = @_;
	my $text = '';

	delete $self->{databases}{$name};
	if ($database)
	{
		$self->{databases}{$name} = join ' ', 'host=' . $database->cluster->host,
		  'port=' . $database->cluster->port, 'dbname=' . $database->name, @options;
	}
	for my $section ([ databases => $self->{databases} ], [ pgbouncer => $self->{settings} ])
	{
		my ($heading, $values) = @$section;

		$text .= join '', "[$heading]\n", map { "$_ = $values->{$_}\n" } sort keys %$values;
	}
	unlink $self->file;
	append_to_file($self->file, $text);
	return $self;
}

sub start
{
	my ($self) = @_;

	$self->{run} = IPC::Run::start([ $PROGRAM, '-q', $self->file ], '<', '/dev/null');
	wait_until('the pooler to start', sub { $self->console->attempt('SHOW VERSION')->{ok} });
	return $self;
}

sub pid
{
	my ($self) = @_;

	return $self->{run}{KIDS}[0]{PID};
}

sub crash
{
	my ($self) = @_;

	return if !$self->{run};
	$self->{run}->signal('KILL');
	return (delete $self->{run})->finish;
}

# Returns a pool as a TandemTest::Database.
sub pool
{
	my ($self, $name) = @_;

	return TandemTest::Database->new($self, dbname => $name);
}

# These two let a pooler stand for a cluster in a TandemTest::Database.
sub host
{
	my ($self) = @_;

	return $self->{folder};
}

sub port
{
	return $PORT;
}

# Returns the admin console, as its administrator connects to it.
sub console
{
	my ($self) = @_;

	return $self->pool('pgbouncer')->with(user => 'operator', password => 'sesame-operator');
}

# Returns a pool's row of SHOW DATABASES, whose columns depend on the version, as a hash.
sub status
{
	my ($self, $name) = @_;
	my @rows = map { +{/^(\w+)\|(.*)$/mg} } split /\n\n/,
	  $self->console->query("\\x on\nSHOW DATABASES");
	my ($row) = grep { $_->{name} eq $name } @rows or croak "the pooler has no database $name";

	return $row;
}

1;

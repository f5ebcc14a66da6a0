# Run the SQL of one page of the manual as a reader would: in psql, in the database "shop" on the
# host db1.  Each host that the page names becomes a new cluster, or a PgBouncer if it is "pool".
# Nothing else in the SQL is changed.

package TandemTest::Manual::Reader;

use strict;
use warnings;

use Carp           qw(croak);
use File::Basename qw(basename);
use IPC::Run       ();
use Test::More;

use TandemTest;
use TandemTest::Manual     qw(code_blocks statements);
use TandemTest::Migrations qw(older_peer);
use TandemTest::PgBouncer;

my $HAS_CRON = has_extension('pg_cron');

# With "control => HOST", the SQL runs in the database "control" of that host, which preloads the
# extension.  With "old_source" as well, db1 has the version of PEER_CONFIG if that is older.
sub new
{
	my ($class, $page, %options) = @_;
	my $self = bless { page => $page, left => [ statements($page) ], hosts => {} }, $class;
	my $sql = join '', @{ $self->{left} };

	if ($options{control})
	{
		my $cluster =
		  $self->host($options{control}, shared_preload_libraries => 'pg_tandem')->cluster;

		$self->{home} = new_database($cluster, 'control');
		$self->host('db1', older_peer($cluster)) if $options{old_source};
	}

	my $home = $self->{home} //= $self->host('db1');

	$self->host('db1')->query('CREATE ROLE app LOGIN');
	$self->host('db1')->run_files('t/lib/TandemTest/Manual/shop.sql');
	$home->query('CREATE EXTENSION pg_tandem') if $sql !~ /CREATE EXTENSION pg_tandem/;
	$self->_preload_cron if $HAS_CRON && $sql =~ /pg_cron/;

	# A cluster that started after psql would inherit its input, and keep it open.
	$_ = $self->_with_real_hosts($_) for @{ $self->{left} };
	return $self;
}

# Restarts db1 with pg_cron.  cron.max_running_jobs is zero, so that no job runs before
# run_cron_job(), whatever the time of day.
sub _preload_cron
{
	my ($self) = @_;
	my $cluster = $self->host('db1')->cluster;

	$cluster->append_conf('postgresql.conf', <<"END");
shared_preload_libraries = 'pg_cron'
cron.database_name = 'shop'
cron.host = @{[ literal($cluster->host) ]}
cron.max_running_jobs = 0
END
	return $cluster->restart;
}

# Returns the database "shop" of a host, and starts its cluster if necessary.  The database is
# empty, except on db1.
sub host
{
	my ($self, $name, %settings) = @_;

	return $self->{hosts}{$name} //= do
	{
		my $cluster =
		  new_cluster(basename($self->{page}, '.md') . "-$name", wal_level => 'logical', %settings);
		my $database = new_database($cluster, 'shop');

		$database->query('CREATE ROLE admin LOGIN SUPERUSER');
		$database;
	};
}

# Returns the database in which the page's SQL runs.
sub home
{
	my ($self) = @_;

	return $self->{home};
}

# Returns the PgBouncer of the host "pool", and starts it if necessary.  It first leads to db1.
sub pooler
{
	my ($self) = @_;

	return $self->{pooler} //= TandemTest::PgBouncer->new(
		databases => { shop => [ $self->host('db1') ] },
		users => ['app'],
		pool_mode => 'transaction');
}

# Gives the pooler's file the page's entry for a host, and does not reload it.
sub edit_pooler
{
	my ($self, $host) = @_;

	croak "$self->{page} has no entry for $host"
	  if !grep { $_->[1] =~ /^shop = host=$host dbname=shop$/m } code_blocks($self->{page});
	return $self->pooler->set_database(shop => $self->host($host));
}

# Replaces the host names in SQL with the sockets of their clusters.
sub _with_real_hosts
{
	my ($self, $sql) = @_;
	my $server = sub { return $_[0] eq 'pool' ? $self->pooler : $self->host($_[0])->cluster };
	my $as_keywords = sub { return 'host=' . $_[0]->host . ' port=' . $_[0]->port };
	my $as_uri = sub { return ($_[0]->host =~ s{/}{%2F}gr) . ':' . $_[0]->port };

	croak "an example must name its host: $sql" if $sql =~ /\b(?:hostaddr|service)=/;
	$sql =~ s{\bhost=([\w.-]+)}{$as_keywords->($server->("$1"))}ge;
	$sql =~ s{postgres(?:ql)?://(?:[^@/']*@)?\K([\w.-]+)}{$as_uri->($self->host("$1")->cluster)}ge;
	return $sql;
}

# Runs the next statement and returns its output.  Dies on an error.
sub _step
{
	my ($self) = @_;
	my $sql = shift @{ $self->{left} };

	return '' if !$HAS_CRON && $sql =~ /\bpg_cron\b|\bcron\./;
	return '' if $self->host('db1')->cluster->pg_version < 15 && $sql =~ /^GRANT SET ON PARAMETER/;
	$self->{psql} //= $self->home->session;
	return $self->{psql}->query($sql);
}

# Runs the statements before the next one that matches, and returns the text of that one.
sub run_up_to
{
	my ($self, $pattern) = @_;

	croak "$self->{page} has no further statement like $pattern"
	  if !grep { $_ =~ $pattern } @{ $self->{left} };
	$self->_step while $self->{left}[0] !~ $pattern;
	return $self->{left}[0];
}

# Runs the statements up to and including the next one that matches, and returns its output.
sub run_through
{
	my ($self, $pattern) = @_;

	$self->run_up_to($pattern);
	return $self->_step;
}

# Returns the next statement that matches, for the caller to run on another node.  Those before it
# are run.
sub take
{
	my ($self, $pattern) = @_;

	$self->run_up_to($pattern);
	return shift @{ $self->{left} };
}

# Runs the page's first sh block that matches, and returns its output.  Dies on an error.
sub run_shell
{
	my ($self, $pattern) = @_;
	my ($block) = grep { $_->[0] eq 'sh' && $_->[1] =~ $pattern } code_blocks($self->{page});
	my $as_options = sub { return '-X -U admin -h ' . $_[0]->host . ' -p ' . $_[0]->port };

	croak "$self->{page} has no sh block like $pattern" if !$block;
	my $script =
	  $block->[1] =~ s{(?<=psql )-h ([\w.-]+)}{$as_options->($self->host("$1")->cluster)}ger;
	my ($output, $errors);

	IPC::Run::run([ qw(bash -e -o pipefail -c), $script ], \undef, \$output, \$errors)
	  or croak "the sh block of $self->{page} has failed: $errors";
	return $output;
}

# Ends psql, and returns true unless it has failed.  The next statement starts it again.
sub quit
{
	my ($self) = @_;
	my $psql = delete $self->{psql};

	return !$psql || $psql->finish->{ok};
}

# Has pg_cron run a job now, by restarting db1.  Returns the run's status and message.
sub run_cron_job
{
	my ($self, $name) = @_;
	my $home = $self->host('db1');

	$self->quit;
	$home->query('SELECT DISTINCT nodename FROM cron.job') eq $home->cluster->host
	  or croak 'pg_cron would connect elsewhere';
	$home->query(
		"TRUNCATE cron.job_run_details;
		 UPDATE cron.job SET schedule = '\@reboot', active = (jobname = @{[ literal($name) ]})"
	);
	$home->cluster->append_conf('postgresql.conf', 'cron.max_running_jobs = 1');
	$home->cluster->restart;
	$home->wait_for(
		q{SELECT count(*) FROM cron.job_run_details WHERE status IN ('succeeded', 'failed')}, 1);
	return $home->query('SELECT status, return_message FROM cron.job_run_details');
}

# Tests that the rest of the page runs, and then stops the clusters.
sub finish
{
	my ($self) = @_;

	$self->_step while @{ $self->{left} };
	ok($self->quit, "the SQL of $self->{page} runs");
	$self->{pooler}->crash if $self->{pooler};
	$self->host($_)->cluster->stop for 'db1', grep { $_ ne 'db1' } keys %{ $self->{hosts} };
	return;
}

1;

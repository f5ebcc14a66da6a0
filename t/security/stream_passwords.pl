# Test that compares, repairs and streams show a node's passwords in nothing that they report,
# store or run.  t/security/copy_passwords.pl tests the same for a copy.

use strict;
use warnings;

use IPC::Run;
use PostgreSQL::Test::Utils qw(append_to_file slurp_file);
use Test::More;

use TandemTest;
use TandemTest::Streams qw(new_host);
use TandemTest::Roles   qw(create_roles as_role set_hba);

my $cluster = new_cluster('main', wal_level => 'logical');
my $host = new_host($cluster, 'host', '');
my ($source, $target) = map { new_database($cluster, $_) } qw(source target);

create_roles($host, 'admin');
$host->query('ALTER ROLE admin SUPERUSER');
$source->query('CREATE TABLE item (id int PRIMARY KEY); INSERT INTO item VALUES (1)');
$host->add_node($_->name => as_role(admin => $_)->with(sslpassword => 'sesame-key'))
  for $source, $target;
$cluster->append_conf('postgresql.conf',
	"log_statement = all\nlog_connections = on\nlog_min_messages = debug1");
set_hba($cluster, 'local all admin scram-sha-256');

# Stand-ins for the client programs note their command lines and environments.
my $bindir = PostgreSQL::Test::Utils::tempdir_short();
for my $program (qw(pg_dump pg_restore))
{
	my ($real) = grep { -x } map { "$_/$program" } split /:/, $ENV{PATH};

	append_to_file("$bindir/$program",
			qq{#!/bin/sh\necho "\$@" >>'$bindir/lines'\nenv >>'$bindir/$program.env'\nexec }
		  . qq{'$real' "\$@"\n});
	chmod 0755, "$bindir/$program";
}
$host->query("ALTER DATABASE host SET tandem.bindir = '$bindir'");

# Tests that the text has no secret.  It must match $sign, which shows that it is the right text.
sub is_clean
{
	my ($text, $sign, $name) = @_;

	local $Test::Builder::Level = $Test::Builder::Level + 1;    ## no critic (ProhibitPackageVars)
	return is($text =~ $sign ? join("\n", $text =~ /^.*sesame.*$/mg) : "no $sign in: $text",
		'', "no secret in $name");
}

sub said
{
	my ($sql) = @_;
	my $result = $host->attempt($sql);

	return "$result->{out}\n$result->{err}";
}

is_clean(said(<<'SQL'), qr/streaming/, 'the messages of a new stream');
SELECT tandem.create_stream('s', source => 'source');
SELECT tandem.add_destination('s', 'target');
SELECT tandem.catch_up('s', timeout => '150 s');
SELECT state FROM tandem.destinations;
SQL
is_clean(slurp_file("$bindir/lines"), qr/user=admin/, 'command lines');
is_clean(slurp_file("$bindir/pg_restore.env"), qr/^PATH=/m, 'the environment of pg_restore');

# Only the account itself can read the environment of its process.
is(join(' ', slurp_file("$bindir/pg_dump.env") =~ /^(\w+)=.*sesame/mg),
	'PGPASSWORD', 'that of pg_dump has the password, and no other secret');
is_clean(said('TABLE pg_stat_activity'), qr/START_REPLICATION/, 'pg_stat_activity');
is_clean(
	said(
		q{SELECT tandem.split('s', 'target', dry_run => true);
		  SELECT tandem.split('s', 'target', merge_within => '0');}
		  . q{SELECT tandem.merge('s', 'target', dry_run => true)}),
	qr/merge/,
	'the scripts of split and merge');

# The node keeps a password that is no longer right.
$host->query(
	q{ALTER ROLE admin PASSWORD 'changed';
	  SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE usename = 'admin'}
);
$source->query('INSERT INTO item VALUES (2)');
$host->wait_for(q{SELECT error ~ 'password authentication failed' FROM tandem.destinations});
is_clean(
	said(q{SELECT tandem.compare('target', source => 'source')}),
	qr/password authentication failed/,
	'the error of a compare');
is_clean(said(<<'SQL'), qr/password authentication failed/, 'any view or table');
SELECT 'TABLE ' || oid::regclass FROM pg_class
  WHERE relnamespace = 'tandem'::regnamespace AND relkind IN ('r', 'v')
\gexec
SQL

for my $node ($source, $target)
{
	IPC::Run::run([ 'pg_dump', '-d', $node->conninfo ], '>', \my $dump);
	is_clean($dump, qr/pg_tandem_|tandem_meta/, 'a dump of the ' . $node->name);
}

$host->query(
	q{SET log_statement = none;
	  ALTER ROLE admin PASSWORD 'sesame-admin'; SELECT tandem.drop_stream('s')}
);
$target->query('DELETE FROM item');
my $job =
  $host->query(q{SELECT job_id FROM tandem.compare('target', source => 'source', rechecks => 0)});
is_clean(said("SELECT tandem.repair_script($job); SELECT tandem.repair($job)"),
	qr/INSERT/, 'a repair or its script');
is_clean(
	said('SELECT tandem.report(job_id) FROM tandem.jobs'),
	qr/password authentication failed/,
	'the reports');
is_clean(slurp_file($cluster->logfile), qr/START_REPLICATION/, 'the server log');

done_testing();

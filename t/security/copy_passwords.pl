# Test that a copy shows a node's password in no view, message, log line, command line or copied
# database.

use strict;
use warnings;

use IPC::Run;
use PostgreSQL::Test::Utils qw(append_to_file slurp_file);
use TandemTest;
use TandemTest::Jobs qw(copy_to is_untouched);
use Test::More;

my $password = q{sesame'\\ :x};
my $cluster = new_cluster('main');
my $control = new_database($cluster, 'control');
my ($source, $target) = map { new_database($cluster, $_) } qw(source target);
my $said = '';

$source->query(
	'CREATE TABLE items (id int PRIMARY KEY); INSERT INTO items VALUES (1); SELECT lo_create(0)');
$control->query(
	'CREATE EXTENSION pg_tandem; CREATE ROLE admin SUPERUSER LOGIN PASSWORD ' . literal($password));
$control->add_node($_->name => $_->with(user => 'admin', password => $password))
  for $source, $target;
$control->add_node(wrong => $target->with(user => 'admin', password => 'sesame but wrong'));

unlink $cluster->data_dir . '/pg_hba.conf';
$cluster->append_conf('pg_hba.conf', "local all admin scram-sha-256\nlocal all all trust");
$cluster->append_conf('postgresql.conf',
	"log_statement = all\nlog_connections = on\nlog_min_messages = debug1");
$cluster->restart;

# Stand-ins for the client programs note their command lines.
my $bindir = PostgreSQL::Test::Utils::tempdir();
$bindir = "$ENV{TESTDIR}/$bindir" if $bindir !~ m{^/};
for my $program (qw(pg_dump pg_restore))
{
	my ($real) = grep { -x } map { "$_/$program" } split /:/, $ENV{PATH};

	append_to_file("$bindir/$program",
		qq{#!/bin/sh\necho $program "\$@" >>'$bindir/calls'\nexec '$real' "\$@"\n});
	chmod 0755, "$bindir/$program";
}
$control->query("ALTER DATABASE control SET tandem.bindir = '$bindir'");

$said .= $control->fails(
	q{SELECT tandem.copy('wrong', source => 'source')},
	'08001',
	qr/node "wrong".*password authentication failed.*alter_node/s,
	'a wrong password');
ok(is_untouched($target), '... writes nothing');
$said .= $control->query(q{SELECT * FROM tandem.preflight('wrong', source => 'source')});
$said .= copy_to($control, $target, q{source => 'source'});
same_data($source, $target, definitions => 1, name => 'the right password opens both nodes');
unlike($said, qr/sesame/, 'no message has a password');

my $calls = slurp_file("$bindir/calls");
like($calls, qr/^pg_dump .*^pg_restore /ms, 'tandem.bindir picks the programs');
unlike($calls, qr/sesame/, 'no command line has one');

my $stored = $control->query(<<'SQL');
SELECT 'TABLE ' || oid::regclass FROM pg_class
  WHERE relnamespace = 'tandem'::regnamespace AND relkind IN ('r', 'v')
\gexec
TABLE pg_foreign_server
SQL
like($stored, qr/user=admin/, 'the views show the nodes');
unlike($stored, qr/sesame/, 'no view or table has one');

my $log = slurp_file($cluster->logfile);
like($log, qr/COPY .*items/, 'the log has the statements on the nodes');
unlike($log, qr/sesame/, 'no log line has one');

my $duplicate = new_database($cluster, 'twin');
$control->query('CREATE TABLE own ()');
$control->add_node(twin => $duplicate);
copy_to($control, $duplicate);
IPC::Run::run([ 'pg_dump', '-d', $duplicate->conninfo ], '>', \my $dump);
like($dump, qr/CREATE TABLE public\.own/, 'the database that holds the nodes can be copied');
unlike($dump, qr/sesame/, 'its copy has none');

done_testing();

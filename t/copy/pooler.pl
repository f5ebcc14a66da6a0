# Test that the schema can be dumped through PgBouncer in session mode, which accepts no startup
# options.

use strict;
use warnings;

use IPC::Run;
use PostgreSQL::Test::Utils qw(append_to_file);
use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(new_target copy_to);
use TandemTest::Streams qw(new_host);

my ($program) = grep { -x } map { "$_/pgbouncer" } split(/:/, $ENV{PATH}), '/usr/sbin';

plan skip_all => 'PgBouncer is not installed' if !defined $program;

my $cluster = new_cluster('main');
my $host = new_host($cluster, 'host');
my $source = new_database($cluster, 'source');
my $folder = PostgreSQL::Test::Utils::tempdir_short();
my $place = 'host=' . $cluster->host . ' port=' . $cluster->port;

$source->query(<<'SQL');
CREATE TABLE paths (id serial PRIMARY KEY, path text DEFAULT 'C:\new''s\' CHECK (path <> 'a\b'),
  raw bytea DEFAULT '\x005c',
  since timestamptz DEFAULT '2024-01-01 00:00+00');
COMMENT ON TABLE paths IS 'ends in \';
CREATE FUNCTION slash() RETURNS text LANGUAGE sql AS $$SELECT E'\\'$$;
INSERT INTO paths DEFAULT VALUES;
CREATE ROLE awkward SUPERUSER LOGIN;
ALTER ROLE awkward SET standard_conforming_strings = off;
ALTER ROLE awkward SET bytea_output = escape;
ALTER ROLE awkward SET TimeZone = 'Asia/Kolkata';
SQL
append_to_file("$folder/users", qq{"awkward" ""\n});
append_to_file("$folder/pooler.ini", <<"INI");
[databases]
source = $place
[pgbouncer]
pool_mode = session
listen_addr =
listen_port = 6432
unix_socket_dir = $folder
auth_type = trust
auth_file = $folder/users
INI

my $pooler = IPC::Run::start([ $program, "$folder/pooler.ini" ], '>&', "$folder/log");

END
{
	local $?;    ## no critic (RequireInitializationForLocalVars)
	$pooler->kill_kill if defined $pooler;
}

my $pooled = $source->with(host => $folder, port => 6432, user => 'awkward');
my $target = new_target($host, $cluster, 'target');

$pooled->wait_for('SELECT true');
$host->add_node(pooled => $pooled);
copy_to($host, $target, q{source => 'pooled'});
same_data(
	$source, $target,
	definitions => 1,
	name => 'the definitions arrive, whatever the settings of the pooled sessions');

done_testing();

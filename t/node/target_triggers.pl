# Test that the extension's sessions on a target fire none of the event triggers that were copied
# there, and that a repair script can set session_replication_role on a managed service.

use strict;
use warnings;

use TandemTest;
use TandemTest::Compare qw(verdict repair run_script);
use TandemTest::Streams qw(new_host catch_up);
use Test::More;

my $cluster = new_cluster('main', wal_level => 'logical', max_worker_processes => 16);
my $host = new_host($cluster, 'host');
my $version = $host->query('SHOW server_version_num');

# The test's own connections fire no event trigger.
my %quiet = (options => '-c session_replication_role=replica');
my $source = new_database($cluster, 'source');
my $target = new_database($cluster, 'target');

$host->add_node(source => $source);
$host->add_node(target => $target->with(options => '-c work_mem=5MB'));
$source->query(
	<<'SQL' . ($version >= 170_000 ? 'CREATE EVENT TRIGGER login ON login
CREATE TABLE t (id int PRIMARY KEY,
  memory text CHECK (current_database() = 'source' OR current_setting('work_mem') = '5MB'));
CREATE TABLE events (id serial PRIMARY KEY, place name DEFAULT current_database());
CREATE FUNCTION note() RETURNS event_trigger
  LANGUAGE plpgsql AS 'BEGIN INSERT INTO public.events DEFAULT VALUES; END';
CREATE EVENT TRIGGER ddl ON ddl_command_end EXECUTE FUNCTION note();
INSERT INTO t VALUES (1);
SQL
		  EXECUTE FUNCTION note()' : ''));
my @call = ('target', q{tables => '{t}'}, q{source => 'source'});
$host->query(q{SELECT tandem.create_stream('s', source => 'source')});
$host->query(q{SELECT tandem.add_destination('s', 'target')});
$source->query('INSERT INTO t VALUES (2)');
catch_up($host);
$target->with(%quiet)->query('DELETE FROM t WHERE id = 2');
is(verdict($host, @call), 'f|1|0|0|0', q{a stream and a compare work, with the node's own options});
is(repair($host), '1|0|0', '... and a repair');
$host->query(q{SELECT tandem.drop_stream('s')});
is( $target->with(%quiet)
	  ->query(q{SELECT count(*) FILTER (WHERE place = 'target'), count(*) > 0 FROM events}),
	'0|t', 'no event trigger has fired on the target');

SKIP:
{
	skip 'a parameter can be granted from PostgreSQL 15 on', 3 if $version < 150_000;

	# As on some hosted services, the role is had by a SET statement, and not by set_config().
	my $hosted = new_database($cluster, 'hosted');
	$hosted->query(<<'SQL');
CREATE ROLE admin LOGIN;
GRANT SET ON PARAMETER session_replication_role TO admin;
ALTER DATABASE hosted OWNER TO admin;
ALTER FUNCTION pg_catalog.set_config RENAME TO plain_set_config;
CREATE FUNCTION pg_catalog.set_config(text, text, boolean) RETURNS text LANGUAGE plpgsql AS $$ BEGIN
  IF $1 = 'session_replication_role' THEN RAISE insufficient_privilege; END IF;
  RETURN pg_catalog.plain_set_config($1, $2, $3); END $$;
SET ROLE admin;
CREATE TABLE t (id int PRIMARY KEY, memory text);
CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''fired''; END';
CREATE TRIGGER refuse BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION refuse();
SQL
	$hosted = $hosted->with(user => 'admin');
	$host->add_node(hosted => $hosted);
	$call[0] = 'hosted';
	is(verdict($host, @call), 'f|2|0|0|0', 'a hosted target lacks rows');
	is(run_script($host, $hosted)->{err}, '', q{a repair's script gets the replica role there});
	is($hosted->query('SELECT count(*) FROM t'), 2, '... and inserts them');
}

done_testing();

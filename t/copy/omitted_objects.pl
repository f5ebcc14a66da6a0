# Test the objects that a copy leaves out because they must not run twice or hold a password:
# subscriptions, publications, user mappings, nodes and pg_cron's jobs.  The job must report each
# of them.

use strict;
use warnings;

use TandemTest;
use TandemTest::Jobs qw(new_target copy_to last_job messages_of tables_of);
use Test::More;

my $has_cron = has_extension('pg_cron');
my $cluster = new_cluster('main', $has_cron ? (shared_preload_libraries => 'pg_cron') : ());
my $source = new_database($cluster, 'postgres');

$source->query(<<'SQL');
CREATE EXTENSION pg_tandem;
CREATE EXTENSION postgres_fdw;
CREATE TABLE items AS SELECT 1 AS id;
CREATE SERVER warehouse FOREIGN DATA WRAPPER postgres_fdw OPTIONS (host '/nowhere');
CREATE USER MAPPING FOR postgres SERVER warehouse OPTIONS (password 'opensesame');
CREATE FOREIGN TABLE far_items (id int) SERVER warehouse;
CREATE PUBLICATION outgoing FOR TABLE items;
COMMENT ON PUBLICATION outgoing IS 'goes with it';
CREATE SUBSCRIPTION incoming CONNECTION 'host=/nowhere password=opensesame' PUBLICATION theirs
  WITH (connect = false);
CREATE SCHEMA tandem_meta;
CREATE TABLE tandem_meta.of_another_job AS SELECT 1 AS id;
SELECT tandem.add_node('spare', 'host=/nowhere password=opensesame');
COMMENT ON SERVER spare IS 'goes with it';
GRANT USAGE ON FOREIGN SERVER spare TO pg_monitor;
GRANT USAGE ON FOREIGN DATA WRAPPER tandem TO pg_monitor;
GRANT USAGE ON SCHEMA tandem TO pg_monitor;
GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA tandem TO pg_monitor;
SQL
$source->query(<<'SQL') if $has_cron;
CREATE EXTENSION pg_cron;
GRANT USAGE ON SCHEMA cron TO pg_monitor;
SELECT cron.schedule('0 0 31 2 *', 'SELECT 1');
SQL

my $target = new_target($source, $cluster, 'target');
my $notices = copy_to($source, $target);
my $recorded = messages_of($source, last_job($source));

same_data($source, $target, definitions => 1, schema => 'public');
is(tables_of($target), 'public.items', 'only the user\'s table arrives');
is($target->query('SELECT extname FROM pg_extension ORDER BY 1'),
	"plpgsql\npostgres_fdw", 'pg_tandem and pg_cron stay behind');
is($target->query(q{SELECT nspname FROM pg_namespace WHERE nspname ~ 'tandem|cron'}),
	'', '... with their schemas');
is($target->query('SELECT srvname FROM pg_foreign_server'),
	'warehouse', 'nodes stay behind, and other servers do not');
is($target->query("SELECT count(*) FROM $_"), 0, "$_ stays empty")
  for qw(pg_user_mapping pg_publication);
is($source->query('SELECT count(*) FROM pg_subscription'), 1, 'the subscription is not made again');

for my $name (qw(pg_tandem nodes warehouse outgoing incoming), $has_cron ? 'pg_cron' : ())
{
	like($notices, qr/\b$name\b.* left out/, "the caller is told about $name");
	like($recorded, qr/\b$name\b.* left out/, '... and so is the job\'s record');
}
unlike("$notices$recorded", qr/opensesame/, 'no report holds a password');

SKIP: { skip('pg_cron is not installed', 1) if !$has_cron }

done_testing();

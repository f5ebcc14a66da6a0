# Test that workers create the tables of a large schema in parallel, except for those that depend
# on other tables, and that such a copy can be cancelled and resumed.

use strict;
use warnings;

use TandemTest;
use TandemTest::Jobs
  qw(new_target copy_to start_copy block_tasks wait_until_blocked unblock wait_for_no_processes);
use Test::More;

my $cluster = new_cluster('main', autovacuum => 'off');
my $host = new_database($cluster, 'host');
my $source = new_database($cluster, 'source');
my $long = 'l' x 62;

# By their names, pg_dump puts the tables with needs among the others.
$source->query(
	<<'SQL' . join '', map { "CREATE TABLE other.t$_ AS SELECT $_ AS n, 'calm'::mood;" } 10 .. 69);
CREATE SCHEMA other;
CREATE TYPE mood AS ENUM ('calm');
SQL
$source->query(<<"SQL");
CREATE SEQUENCE other.t20_tickets;
CREATE TABLE other.t21_ticket (id bigint DEFAULT nextval('other.t20_tickets'));
CREATE TABLE other.t22_serial (id serial PRIMARY KEY, twin int GENERATED ALWAYS AS IDENTITY);
CREATE TABLE other.t23_child () INHERITS (other.t60, other.t11);
CREATE TABLE other.t24_nested (one other.t61, many other.t62[]);
CREATE VIEW other.t25_view AS TABLE other.t63;
CREATE DOMAIN other.wrapped AS other.t64;
CREATE TABLE other.t26_wrapped (one other.wrapped);
CREATE FUNCTION other.highest() RETURNS int LANGUAGE sql RETURN (SELECT max(n) FROM other.t65);
CREATE TABLE other.t27_default (n int DEFAULT other.highest());
CREATE TABLE other.t28_parted (n int) PARTITION BY LIST (n);
CREATE TABLE other.t29_part PARTITION OF other.t28_parted DEFAULT;
CREATE TABLE other._t30 (); CREATE TABLE other.${long}a (); CREATE TABLE other.${long}b ();
COMMENT ON TABLE other.t31 IS 'one of many';
GRANT SELECT ON other.t32 TO PUBLIC;
INSERT INTO other.t22_serial DEFAULT VALUES;
SQL
$host->query('CREATE EXTENSION pg_tandem');
$host->add_node(source => $source);

my $target = new_target($host, $cluster, 'target');

copy_to($host, $target, q{source => 'source'}, 'workers => 3');
same_data($source, $target, definitions => 1);
cmp_ok($host->query(q{SELECT count(*) FROM tandem.job_tasks WHERE phase = 'schema' AND worker > 0}),
	'>', 1, 'workers have shared the tables');

my $final =
  $host->query(q{SELECT max(task_no) FROM tandem.job_task WHERE phase = 'schema' AND worker > 0});
my $blocker = block_tasks($host, "NEW.state = 'running' AND NEW.task_no = $final");

$target = new_target($host, $cluster, 'resumed');
my $job = start_copy($host, $target, q{source => 'source'}, 'workers => 3');
wait_until_blocked($host);
$host->wait_for(
	"SELECT bool_and(state = 'done') FROM tandem.job_task WHERE job_id = $job AND task_no < $final"
);
$host->query("SELECT tandem.cancel($job)");
unblock($blocker);
wait_for_no_processes($host);
$host->fails(
	q{SELECT tandem.copy('resumed', source => 'source')},
	'55000',
	qr/has not finished it/,
	'the unfinished tables are known as such');
is($host->query("SELECT state FROM tandem.resume($job)"),
	'done', 'a copy that was cancelled among its tables resumes');
same_data($source, $target, definitions => 1);

done_testing();

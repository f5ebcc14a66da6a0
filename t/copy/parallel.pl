# Test a copy of a table that is divided among several workers.  The table must arrive as of one
# snapshot, with its indexes, constraints and statistics, also under writes and after a cancel.

use strict;
use warnings;

use TandemTest;
use TandemTest::Jobs
  qw(new_target copy_to start_copy last_job block_inserts wait_until_blocked unblock);
use Test::More;

my $cluster = new_cluster('main', autovacuum => 'off');
my $source = new_database($cluster, 'source');

$source->query(<<'SQL');
CREATE TABLE customers (id int PRIMARY KEY, name text UNIQUE);
CREATE TABLE orders (id int NOT NULL, code text NOT NULL, customer int,
  amount int CHECK (amount >= 0), note text)
  WITH (fillfactor = 50);
INSERT INTO customers SELECT n, 'customer ' || n FROM generate_series(0, 99) n;
INSERT INTO orders SELECT n, 'code ' || n, n % 100, 10, repeat(md5(n::text), 15)
  FROM generate_series(1, 35000) n;
ALTER TABLE orders ADD PRIMARY KEY (id), ADD UNIQUE (customer, id) DEFERRABLE INITIALLY DEFERRED,
  ADD EXCLUDE USING btree (code WITH =), ADD FOREIGN KEY (customer)
    REFERENCES customers ON DELETE CASCADE,
  ADD CONSTRAINT broken_by_old_rows CHECK (id > 5) NOT VALID;
CREATE UNIQUE INDEX orders_code ON orders (code) INCLUDE (amount);
CREATE INDEX orders_customer ON orders (customer) WITH (fillfactor = 70);
CREATE INDEX orders_lower ON orders (lower(code)) WHERE amount > 0;
ALTER INDEX orders_lower ALTER COLUMN 1 SET STATISTICS 50;
ALTER TABLE orders CLUSTER ON orders_customer, REPLICA IDENTITY USING INDEX orders_code;
COMMENT ON INDEX orders_customer IS 'an index';
COMMENT ON CONSTRAINT orders_pkey ON orders IS 'a constraint';
CREATE STATISTICS orders_both ON customer, amount FROM orders;
CREATE TABLE lines (code text REFERENCES orders (code), quantity int);
INSERT INTO lines SELECT 'code ' || n, n FROM generate_series(1, 500) n;
CREATE VIEW needs_the_key AS SELECT id, note FROM orders GROUP BY id;
SQL
my $before = new_database($cluster, 'before', 'TEMPLATE source');
$source->query('CREATE EXTENSION pg_tandem');

my $target = new_target($source, $cluster, 'target');
copy_to($source, $target, 'workers => 3');
my $job = last_job($source);
same_data($source, $target, definitions => 1);

my $segments =
  q{FROM tandem.job_tasks WHERE table_name = 'public.orders' AND predicate LIKE '%ctid%'};
is($source->query("SELECT count(*) > 1, sum(rows) $segments AND job_id = $job"),
	't|35000', 'the table goes in page ranges');
my $indexes = $target->query(<<'SQL');
SELECT indexrelid::regclass::text, indisclustered, indisreplident FROM pg_index
 WHERE indisclustered OR indisreplident ORDER BY 1
SQL
is($indexes, "orders_code|f|t\norders_customer|t|f",
	'CLUSTER ON and the replica identity are kept');
is($target->query('SELECT conname FROM pg_constraint WHERE NOT convalidated'),
	'broken_by_old_rows', 'constraints are as valid as on the source');
is( $target->query(
		q{SELECT string_agg(DISTINCT tablename, ' ') FROM pg_stats WHERE schemaname = 'public'}),
	'customers lines orders orders_lower',
	'tables and expression indexes have statistics');
is($target->query('SELECT count(*) FROM pg_stats_ext WHERE n_distinct IS NOT NULL'),
	1, '... extended ones too');
is( $source->query('SELECT table_name FROM tandem.durations ORDER BY 1'),
	"public.customers\npublic.lines\npublic.orders",
	'the durations are kept for later plans');

$source->query('UPDATE tandem.durations SET seconds = 1000');
my $planned = $source->query(<<'SQL');
SELECT table_name, count(*) > 1, min(bytes) >= 8 * 1024 * 1024
  FROM tandem.plan(workers => 16) GROUP BY 1 ORDER BY 1
SQL
is( $planned,
	"public.customers|f|f\npublic.lines|f|f\npublic.orders|t|t",
	'no duration makes a segment of under 8 MB');
$source->query('DELETE FROM tandem.durations');

my $tables = <<'SQL';
CREATE TABLE customers (id int, name text);
CREATE TABLE orders (id int PRIMARY KEY, code text, customer int, amount int, note text);
CREATE TABLE lines (code text, quantity int);
SQL

# Every worker stops at its first row, so the later segments are read after the writes.
my $busy = new_target($source, $cluster, 'busy', $tables);
my $blocker = block_inserts($busy, 'orders', 'true');
my $open = $source->session;
$open->query('BEGIN; UPDATE lines SET quantity = -1');
$job = start_copy($source, $busy, 'workers => 2');
wait_until_blocked($busy);
ok($source->query("SELECT count(*) $segments AND job_id = $job AND state = 'pending'"),
	'some segments have not begun');
$open->query('COMMIT');
$open->finish;
$source->query(<<'SQL');
UPDATE orders SET amount = amount + 1 WHERE id % 7 = 6;
DELETE FROM orders WHERE id > 30000;
INSERT INTO customers VALUES (100, 'late');
INSERT INTO orders SELECT n, 'late ' || n, 100, 1 FROM generate_series(40001, 41000) n;
VACUUM orders;
SQL
unblock($blocker);
is($source->query("SELECT state FROM tandem.wait($job)"), 'done', 'a copy ends under writes');
same_data($before, $busy, name => 'the target is the source as it was at the start');

# The second worker finishes the other segments, and then sleeps until the table can be analyzed.
$source->query('DROP STATISTICS orders_both');
my $halted = new_target($source, $cluster, 'halted', $tables);
$blocker = block_inserts($halted, 'orders', 'NEW.id = 1');
$job = start_copy($source, $halted, q{'{orders}', workers => 2});
wait_until_blocked($halted);
$source->wait_for("SELECT count(*) $segments AND job_id = $job AND state <> 'done'", 1);
$source->wait_for(
	q{SELECT count(*) FROM pg_stat_activity
	    WHERE backend_type = 'pg_tandem worker' AND wait_event = 'Extension'},
	2);
is($source->query("SELECT state FROM tandem.cancel($job)"),
	'cancelled', 'a job stops while a worker waits for another');
cmp_ok($halted->query('SELECT count(*) FROM orders'), '>', 0, '... with some segments loaded');
unblock($blocker);
$source->query('DELETE FROM orders WHERE id > 500 AND id % 3 = 0; CLUSTER orders');
$source->query("SELECT tandem.resume($job)");
my $digest = q{SELECT count(*), md5(string_agg(o::text, '' ORDER BY id)) FROM orders o};
is( $halted->query($digest),
	$source->query($digest),
	'resumed after the rows have moved, the table starts again');

done_testing();

# Test that the slow changes of the background do not hold up the rows, nor the changes that rows
# need.  Each is stalled on the target until the test releases it.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs          qw(last_job wait_until_blocked);
use TandemTest::SchemaChanges qw(new_stalling_stream stall_at release wait_for_target is_followed);
use TandemTest::Streams       qw(new_host);

my $cluster = new_cluster('main', wal_level => 'logical');
my $host = new_host($cluster, 'host');
my ($source, $target) = new_stalling_stream($host, $cluster, $cluster, <<'SQL');
CREATE TABLE item (id serial PRIMARY KEY, n int, code int, kind int);
CREATE TABLE kind (id serial PRIMARY KEY);
INSERT INTO kind VALUES (DEFAULT);
INSERT INTO item (n, code, kind) SELECT n, n, 1 FROM generate_series(-1, 20) n
SQL
my $first_job = last_job($host);
my $columns = 0;

# Runs SQL on the source, and tests that the target gets its rows while a change is stalled.
sub rows_arrive
{
	my ($sql, $name) = @_;
	my $rows = 'SELECT i::text FROM item i UNION ALL SELECT k::text FROM kind k ORDER BY 1';

	$source->query($sql);

	local $Test::Builder::Level = $Test::Builder::Level + 1;    ## no critic (ProhibitPackageVars)
	return is(
		join('', wait_for_target($host, $target, 'definitions => false')) || $target->query($rows),
		$source->query($rows), $name);
}

# Each has a name, the DDL, the statement that the view shows, the table to alter meanwhile, and
# where it is stalled if not in stall_on().
my @SLOW_CHANGES = (
	[
		'an index build',
		'CREATE INDEX slow ON item (stall_on(n))',
		'CREATE INDEX CONCURRENTLY slow',
		'item'
	],
	[
		'the validation of a check',
		'ALTER TABLE item ADD CONSTRAINT sane CHECK (stall_on(n) >= -1)',
		'VALIDATE CONSTRAINT sane', 'item'
	],
	[
		'the validation of a foreign key',
		'ALTER TABLE item ADD CONSTRAINT known FOREIGN KEY (kind) REFERENCES kind',
		'VALIDATE CONSTRAINT known',
		'kind', end => 'VALIDATE'
	],
	[
		'a refresh',
		'CREATE MATERIALIZED VIEW total AS SELECT sum(stall_on(n)) FROM item',
		'REFRESH MATERIALIZED VIEW public.total', 'item'
	]);

for my $change (@SLOW_CHANGES)
{
	my ($name, $ddl, $statement, $table, @point) = @$change;
	my $shown = "SELECT method, status FROM tandem.schema_changes WHERE statement ~ '$statement'";
	my $holder = stall_at($target, @point);

	$source->query($ddl);
	wait_until_blocked($target);
	is($host->query($shown), 'background|waiting', "$name shows as waiting");
	rows_arrive(
		'INSERT INTO item (n) VALUES (100); UPDATE item SET n = n + 1 WHERE n > 10;
		 DELETE FROM item WHERE n = 15; INSERT INTO kind VALUES (DEFAULT)',
		'... and rows arrive meanwhile');
	$host->fails(q{SELECT tandem.catch_up('s', timeout => '300 ms')},
		'57014', qr/timed out/, '... though catch_up waits for it by default');

	$columns++;
	rows_arrive(
		"ALTER TABLE $table ADD c$columns int DEFAULT 5; INSERT INTO $table VALUES (DEFAULT)",
		"... and an ALTER TABLE of $table gets through");
	wait_until_blocked($target);
	release($holder);
	is_followed($host, $source, $target, '... and it is done in the end');
	ok($host->wait_for($shown, 'background|done'), '... which the view shows once');
}
$source->query(
	'DROP MATERIALIZED VIEW total; DROP INDEX slow; ALTER TABLE item DROP CONSTRAINT sane');

# An index refuses rows from its second phase on, under a name that the source does not know.
for my $point ([ 'is being built', 'code, stall_on(n)' ],
	[ 'is yet to be renamed', 'code, n', start => 'ALTER INDEX' ])
{
	my ($when, $key, @point) = @$point;
	my $holder = stall_at($target, @point);

	$source->query("CREATE UNIQUE INDEX fleeting ON item ($key)");
	wait_until_blocked($target);
	rows_arrive(
		'DROP INDEX fleeting; INSERT INTO item (n, code) VALUES (2, 2)',
		"a unique index that the source drops while it $when refuses no row");
	release($holder);
	is_followed($host, $source, $target, '... and is not left on the target');
	$source->query('DELETE FROM item WHERE n = 2 AND kind IS NULL');
}

my $holder = stall_at($target);

$source->query('CREATE INDEX slow ON item (stall_on(n))');
wait_until_blocked($target);
rows_arrive(
	'TRUNCATE item; INSERT INTO item (n) VALUES (1)',
	'a TRUNCATE does not wait for an index build');
release($holder);
is_followed($host, $source, $target, '... and the index is built all the same');

is($host->query('SELECT count(*) FROM tandem.exceptions'), 0, 'no row has been blamed');
is(last_job($host), $first_job, 'no table has been resynced');

# The background reads a table whose check was suspended, while the rows of that time are waiting.
my $row_blocker = $target->session;

$source->query('ALTER TABLE item ADD CONSTRAINT plus CHECK (code > 0)');
wait_for_target($host, $target);
$holder = stall_at($target, start => 'VALIDATE');
$source->query('ALTER TABLE item ADD CONSTRAINT small CHECK (n < 9)');
wait_until_blocked($target);
$row_blocker->query('BEGIN; LOCK kind IN SHARE MODE');
$source->query('INSERT INTO kind VALUES (DEFAULT)');
$target->wait_for(q{SELECT count(*) > 0 FROM pg_locks WHERE locktype = 'relation' AND NOT granted});
$source->query(<<'SQL');
BEGIN;
ALTER TABLE item DROP CONSTRAINT plus;
UPDATE item SET code = -1;
COMMIT;
UPDATE item SET code = 1;
ALTER TABLE item ADD CONSTRAINT plus CHECK (code > 0)
SQL
release($holder);
$host->wait_for(q{SELECT count(*) = 0 FROM tandem.schema_changes WHERE status <> 'done'});
release($row_blocker);
is_followed($host, $source, $target, 'the background does not hide that a check was suspended');

# The pass for a new table waits for its lock while the table is altered, and so has to put it off.
my $PASS_LOCK = q{hashtext('pg_tandem definitions'), 0};

$holder = stall_at($target);
$holder->query("SELECT pg_advisory_lock($PASS_LOCK)");

my $created = $source->query(<<'SQL');
BEGIN;
CREATE TABLE late (n int PRIMARY KEY);
INSERT INTO late VALUES (-1);
CREATE INDEX ON late (stall_on(n));
SELECT pg_current_wal_insert_lsn();
COMMIT;
SQL
$target->wait_for(q{SELECT count(*) > 0 FROM pg_locks WHERE locktype = 'advisory' AND NOT granted});
$source->query(q{COMMENT ON TABLE late IS 'altered'});
$holder->query("SELECT pg_advisory_unlock($PASS_LOCK)");
wait_until_blocked($target);
is($host->query("SELECT definitions_lsn < '$created' FROM tandem.destination"),
	't', 'catch_up would wait for the index of a new table that a pass has put off');
release($holder);
is_followed($host, $source, $target, '... which is built');

done_testing();

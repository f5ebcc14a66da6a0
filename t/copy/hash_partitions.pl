# Test hash partitions whose hash differs between databases, as that of an enum does, so that a
# row belongs to another partition on the target.  This covers copy, compare, repair and streams.

use strict;
use warnings;

use TandemTest;
use TandemTest::Compare qw(verdict repair run_script table_counts);
use TandemTest::Jobs
  qw(new_target copy_to start_copy last_job is_untouched block_tasks wait_until_blocked unblock);
use TandemTest::Streams qw(new_host catch_up);
use Test::More;

sub halves
{
	my ($parent, $more) = @_;

	$more //= '';
	return join '', map {
		"CREATE TABLE ${parent}_$_ PARTITION OF $parent FOR VALUES
		   WITH (MODULUS 2, REMAINDER $_) $more;"
	} 0, 1;
}

my $labels = join ', ', map { "'k$_'" } 1 .. 40;
my $types = <<"SQL";
CREATE TYPE kind AS ENUM ($labels);
CREATE DOMAIN sort AS kind;
CREATE TYPE pair AS (n int, k sort);
SQL
my $kinds = 'unnest(enum_range(NULL::kind)) WITH ORDINALITY u(k, n)';
my $tables = <<"SQL";
CREATE TABLE plain (k kind, n int, v text, PRIMARY KEY (k, n)) PARTITION BY HASH (k);
@{[ halves('plain') ]}
CREATE INDEX ON plain (v);
CREATE TABLE arrays (k kind[] PRIMARY KEY) PARTITION BY HASH (k); @{[ halves('arrays') ]}
CREATE TABLE pairs (k pair PRIMARY KEY) PARTITION BY HASH (k); @{[ halves('pairs') ]}
CREATE TABLE computed (k sort, n int) PARTITION BY HASH ((ARRAY[k])); @{[ halves('computed') ]}
CREATE TABLE above (k kind, n int, PRIMARY KEY (k, n)) PARTITION BY HASH (k);
@{[ halves('above', 'PARTITION BY RANGE (n)') ]}
CREATE TABLE above_0_a PARTITION OF above_0 FOR VALUES FROM (0) TO (100);
CREATE TABLE above_1_a PARTITION OF above_1 FOR VALUES FROM (0) TO (100);
CREATE TABLE below (k kind, n int, PRIMARY KEY (k, n)) PARTITION BY RANGE (n);
CREATE TABLE below_a PARTITION OF below FOR VALUES FROM (0) TO (100) PARTITION BY HASH (k);
@{[ halves('below_a') ]}
CREATE TABLE numbers (n int PRIMARY KEY) PARTITION BY HASH (n); @{[ halves('numbers') ]}
INSERT INTO plain SELECT k, n, 'v' FROM $kinds;
INSERT INTO arrays SELECT ARRAY[k] FROM $kinds;
INSERT INTO pairs SELECT ROW(n, k)::pair FROM $kinds;
INSERT INTO computed SELECT k, n FROM $kinds;
INSERT INTO above SELECT k, n FROM $kinds;
INSERT INTO below SELECT k, n FROM $kinds;
INSERT INTO numbers SELECT n FROM $kinds;
SQL
my @parents = qw(plain arrays pairs computed above below numbers);

my $cluster = new_cluster('main', wal_level => 'logical', max_worker_processes => 16);
my $source = new_host($cluster, 'source', "$types $tables");

sub rows_of
{
	my ($database, @names) = @_;

	return $database->query(join ';', map { "SELECT t::text FROM $_ t ORDER BY 1" } @names);
}

sub same_rows
{
	my ($target, $name) = @_;

	local $Test::Builder::Level = $Test::Builder::Level + 1;
	return is(rows_of($target, @parents), rows_of($source, @parents), $name);
}

sub same_indexes
{
	my ($target, $name) = @_;
	my $sql =
	  q{SELECT indexrelid::regclass::text, indisvalid, relispartition
	      FROM pg_index JOIN pg_class c ON c.oid = indexrelid
	  WHERE relnamespace = 'public'::regnamespace ORDER BY 1};

	return is($target->query($sql), $source->query($sql), $name);
}

# Copy, compare and repair.
my $copy = new_target($source, $cluster, 'copy');

$source->fails(
	q{SELECT tandem.copy('copy', '{plain_0}')},
	'0A000',
	qr/Select all of table public.plain/,
	'a copy of one partition is refused');
ok(is_untouched($copy), '... before the first write');

copy_to($source, $copy);
same_rows($copy, 'a copy brings every row');
isnt(rows_of($copy, 'plain_0'), rows_of($source, 'plain_0'), '... into other partitions');
same_indexes($copy, '... and every index');
is(verdict($source, $copy), 't|0|0|0|0', 'it is equal');
is( join(' ', sort keys %{ table_counts($source) }),
	join(
		' ', map { "public.$_" } qw(above arrays below_a computed numbers_0 numbers_1 pairs plain)),
	'... by the tables that are hashed differently, and by partition where they are not');

my $drift = <<'SQL';
DELETE FROM plain WHERE n = 1;
UPDATE plain SET v = 'w' WHERE n = 2; INSERT INTO plain VALUES ('k1', 99);
DELETE FROM arrays WHERE k = '{k3}';
UPDATE computed SET k = 'k5' WHERE n = 4; DELETE FROM above WHERE n = 6
SQL
$copy->query($drift);
is(verdict($source, $copy, 'rechecks => 1'), 'f|4|2|1|0', 'drift is counted exactly');
is(repair($source), '4|2|1', '... and repaired');
same_rows($copy, '... rightly');
$copy->query($drift);
verdict($source, $copy, 'rechecks => 0');
is(run_script($source, $copy)->{err}, '', 'a script repairs it too');
same_rows($copy, '... rightly');

is(verdict($source, $copy, q{tables => '{plain_0}'}),
	'f|0|0|0|0', 'one partition cannot be compared');

$copy->query($drift);
copy_to($source, $copy, q{if_exists => 'truncate'});
same_rows($copy, 'a copy replaces the rows');

# A copy that stops between two partitions.
my $resumed = new_target($source, $cluster, 'resumed');
my $lock_holder =
  block_tasks($source, q{NEW.state = 'running' AND NEW.phase = 'rows' AND NEW.table_no = 2});
my $job = start_copy($source, $resumed, q{tables => '{plain}'}, 'workers => 2');

wait_until_blocked($source);
$resumed->wait_for('SELECT count(*) > 0 FROM plain');
$source->query("SELECT tandem.cancel($job)");
unblock($lock_holder);
$source->query("DELETE FROM plain WHERE n % 7 = 0; SELECT tandem.resume($job)");
is(rows_of($resumed, 'plain'), rows_of($source, 'plain'), 'a copy is resumed');

# A stream.
my $target = new_target($source, $cluster, 'target');

$source->query(
	q{SELECT tandem.create_stream('s', full_identity => true);
	  SELECT tandem.add_destination('s', 'target')}
);
$source->query(<<"SQL");
INSERT INTO plain SELECT k, n + 100 FROM $kinds;
UPDATE plain SET v = 'changed' WHERE n % 2 = 0;
UPDATE plain SET k = 'k1' WHERE n % 3 = 0;
DELETE FROM plain WHERE n % 5 = 0;
UPDATE computed SET k = 'k2' WHERE n < 20;
DELETE FROM arrays WHERE k < '{k9}';
DELETE FROM pairs WHERE (k).n < 9;
UPDATE above SET n = n + 50;
UPDATE below SET k = 'k3'
SQL
catch_up($source);
same_rows($target, 'a stream carries inserts, updates and deletes');

$job = last_job($source);
$source->query("TRUNCATE below, computed; INSERT INTO below SELECT k, n FROM $kinds");
catch_up($source);
same_rows($target, '... and the truncation of a whole table');
is(last_job($source), $job, '... by itself');

$source->query("TRUNCATE plain_0, above_1_a; INSERT INTO plain SELECT k, n + 200 FROM $kinds");
catch_up($source);
same_rows($target, '... and that of one partition');

$source->query(<<"SQL");
BEGIN;
CREATE TABLE above_0_b PARTITION OF above_0 FOR VALUES FROM (100) TO (200);
CREATE TABLE above_1_b PARTITION OF above_1 FOR VALUES FROM (100) TO (200);
CREATE TABLE below_b PARTITION OF below FOR VALUES FROM (100) TO (200) PARTITION BY HASH (k);
@{[ halves('below_b') ]}
INSERT INTO above SELECT k, n + 100 FROM $kinds;
INSERT INTO below SELECT k, n + 100 FROM $kinds;
COMMIT
SQL
catch_up($source);
$source->query('DELETE FROM above WHERE n % 2 = 0; DELETE FROM below WHERE n % 2 = 0');
catch_up($source);
same_rows($target, '... and new partitions');
same_indexes($target, '... with their indexes');

$target->query('DELETE FROM plain WHERE n % 2 = 0');
$source->query(q{SELECT tandem.resync('s', 'target', '{plain_1}')});
same_rows($target, 'a resync of one partition resyncs them all');

$target->query('ALTER TABLE plain ADD CONSTRAINT low CHECK (n < 900)');
$source->query(
	q{SELECT tandem.on_error('s', 'skip_change'); INSERT INTO plain VALUES ('k1', 901), ('k1', 902)}
);
catch_up($source);
$target->query('ALTER TABLE plain DROP CONSTRAINT low');
is($source->query(q{SELECT tandem.replay_exceptions('s', 'target')}),
	2, 'skipped changes are replayed');
same_rows($target, '... rightly');
is(verdict($source, $target), 't|0|0|0|0', 'the destination is equal');
ok($source->attempt(q{SELECT tandem.cutover('s', 'target', fence => false)})->{ok},
	'... and can be cut over to');
$source->query(q{SELECT tandem.drop_stream('s')});

# The hash of a text depends on the encoding.
my $latin = new_database($cluster, 'latin', q{TEMPLATE template0 ENCODING 'LATIN1' LOCALE 'C'});

$source->add_node(latin => $latin)->query(<<"SQL");
CREATE TABLE words (w text PRIMARY KEY) PARTITION BY HASH (w); @{[ halves('words') ]}
INSERT INTO words SELECT chr(233) || n FROM generate_series(1, 40) n;
SELECT tandem.create_stream('s', '{words}');
SELECT tandem.add_destination('s', 'latin');
DELETE FROM words WHERE length(w) = 2
SQL
catch_up($source);
is($latin->query('SELECT count(*), min(length(w)) FROM words'),
	'31|3', 'text is copied and streamed to another encoding');
is(verdict($source, $latin, q{tables => '{words}'}), 't|0|0|0|0', '... and is equal');
$source->query(q{SELECT tandem.drop_stream('s')});

# What cannot be right is refused.
my $refused = new_target($source, $cluster, 'refused');

$source->query(<<"SQL");
CREATE TABLE gaps (k kind) PARTITION BY HASH (k);
CREATE TABLE gaps_0 PARTITION OF gaps FOR VALUES WITH (MODULUS 2, REMAINDER 0);
INSERT INTO gaps SELECT k FROM $kinds WHERE satisfies_hash_partition('gaps'::regclass, 2, 0, k);
CREATE TABLE local_keys (k kind, n int) PARTITION BY HASH (k); @{[ halves('local_keys') ]}
ALTER TABLE local_keys_0 ADD PRIMARY KEY (n);
ALTER TABLE local_keys_1 ADD PRIMARY KEY (n);
SELECT tandem.create_stream('s', '{local_keys}')
SQL
$source->fails(
	q{SELECT tandem.copy('refused', '{gaps}')},
	'55000',
	qr/lacks the partition for a remainder/,
	'a table without all its remainders is refused');
$source->fails(
	q{SELECT tandem.add_destination('s', 'refused')},
	'55000',
	qr/REPLICA IDENTITY FULL/,
	'... and so is a stream of keys that are unique in one partition only');
ok(is_untouched($refused), '... before the first write');
$source->query(q{SELECT tandem.drop_stream('s')});

# Routers and masks are by partition.
my $routed = new_database($cluster, 'routed');

$source->query(<<"SQL");
SELECT tandem.add_node('routed', @{[ literal($routed->conninfo) ]}, node_group => 'some');
SELECT tandem.route_by_filter('some', '{plain}', 'n > 220')
SQL
copy_to($source, $routed, q{tables => '{plain}'});
$routed->query('DELETE FROM plain WHERE n = 230');
is(verdict($source, $routed, q{tables => '{plain}'}, 'rechecks => 1'),
	'f|1|0|0|0', 'a routed table is compared');
repair($source);
is( rows_of($routed, 'plain'),
	rows_of($source, '(SELECT * FROM plain WHERE n > 220)'),
	'... and repaired');

done_testing();

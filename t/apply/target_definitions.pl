# Test that a stream follows the target's current definitions: triggers and constraints that were
# just added, deferrable keys and user-defined casts.  Concurrent DDL must not crash it.

use strict;
use warnings;

use TandemTest;
use TandemTest::Jobs    qw(new_target);
use TandemTest::Streams qw(new_host catch_up is_in_sync wait_for_state);
use Test::More;

my $cluster = new_cluster('main', wal_level => 'logical', max_worker_processes => 16);
my $source = new_host($cluster, 'source', <<'SQL');
CREATE TABLE k (id int PRIMARY KEY, a int);
CREATE TABLE cast_to (id uuid PRIMARY KEY, raw bytea, relation regclass);
CREATE TABLE checked
  (id int PRIMARY KEY CONSTRAINT low CHECK (id > 0) CONSTRAINT high CHECK (id < 9));
CREATE TABLE seats (id int PRIMARY KEY, seat int UNIQUE DEFERRABLE, during int4range, label text);
CREATE TABLE parted (id int PRIMARY KEY, seat int, UNIQUE (id, seat) DEFERRABLE)
  PARTITION BY RANGE (id);
CREATE TABLE parted_all PARTITION OF parted DEFAULT;
INSERT INTO k VALUES (1, 0), (2, 100);
SQL
my $target = new_target($source, $cluster, 'target');
my $error = 'SELECT error FROM tandem.destinations';

$source->query(q{SELECT tandem.create_stream('s')});
$source->query(q{SELECT tandem.add_destination('s', 'target')});

# The stream has described the table, when the target's is altered and then a transaction arrives.
sub change_after
{
	my ($ddl, $changes) = @_;

	$source->query('UPDATE k SET a = 0 WHERE id = 1');
	catch_up($source);
	$target->query($ddl);
	return $source->query("BEGIN; $changes; COMMIT");
}

sub stops_until
{
	my ($pattern, $cure, $name) = @_;

	wait_for_state($source, $target, 'stopped');
	like($source->query($error), $pattern, $name);
	$target->query($cure);
	return $source->query(q{SELECT tandem.resume_stream('s')});
}

my $passing = join ';', map { "UPDATE k SET a = $_ WHERE id = 1" } 100, 3, 4;
my $audit =
  'WITH gone AS (DELETE FROM audit RETURNING *) SELECT string_agg(a::text, $$ $$ ORDER BY n)
     FROM gone';
$target->query(<<'SQL');
CREATE TABLE audit (n serial, a int);
CREATE FUNCTION note() RETURNS trigger
  LANGUAGE plpgsql AS 'BEGIN INSERT INTO audit (a) VALUES (NEW.a); RETURN NULL; END';
CREATE TRIGGER note AFTER UPDATE ON k FOR EACH ROW EXECUTE FUNCTION note();
SQL

change_after('ALTER TABLE k ENABLE ALWAYS TRIGGER note', $passing);
catch_up($source);
is($target->query($audit), '100 3 4', 'a trigger that was just enabled sees every change');
$target->query('DROP TRIGGER note ON k');

change_after(
	'CREATE RULE note AS ON UPDATE TO k DO ALSO INSERT INTO audit (a) VALUES (NEW.a);
	 ALTER TABLE k ENABLE REPLICA RULE note',
	$passing);
catch_up($source);
is($target->query($audit), '100 3 4', '... and so does a new rule');
$target->query('DROP RULE note ON k; DROP TABLE audit');

change_after('CREATE UNIQUE INDEX one_a ON k (a)', $passing);
stops_until(qr/"one_a"/, 'DROP INDEX one_a', '... a new unique index');
change_after('ALTER TABLE k ADD CONSTRAINT not_3 CHECK (a <> 3)', $passing);
stops_until(qr/"not_3"/, 'ALTER TABLE k DROP CONSTRAINT not_3', '... and a new check');

$source->query(
	'INSERT INTO cast_to SELECT gen_random_uuid(), int4send(n), n FROM generate_series(1, 3) n');
is_in_sync($source, $source, $target, 'a regclass of no relation arrives in a set');
$target->query(<<'SQL');
CREATE CAST (text AS bytea) WITHOUT FUNCTION;
CREATE CAST (varchar AS bytea) WITHOUT FUNCTION;
CREATE FUNCTION nil(text) RETURNS uuid LANGUAGE sql AS 'SELECT NULL::uuid';
CREATE CAST (text AS uuid) WITH FUNCTION nil(text);
SQL
$source->query(q{UPDATE cast_to SET raw = raw || '\x01'});
is_in_sync($source, $source, $target, q{a user's casts change neither a value nor a key});
$target->query('CREATE CAST (bpchar AS bytea) WITHOUT FUNCTION');
$source->query(q{UPDATE cast_to SET raw = raw || '\x02'});
is_in_sync($source, $source, $target, '... even from every string type');

$source->query(
	q{INSERT INTO seats SELECT n, n, int4range(n, n + 1), n FROM generate_series(1, 4) n;
	  INSERT INTO parted VALUES (1, 1), (2, 1)}
);
$source->query('UPDATE seats SET seat = seat + 1');
is_in_sync($source, $source, $target, 'a deferrable key may be violated within a transaction');

my $nulls_conflict = $source->query('SHOW server_version_num') >= 150_000;
$target->query(<<"SQL");
ALTER TABLE seats ADD CONSTRAINT apart EXCLUDE USING gist (during WITH &&)
  WHERE (id > 0) DEFERRABLE INITIALLY DEFERRED,
  ADD CONSTRAINT labelled UNIQUE @{[ $nulls_conflict ? 'NULLS NOT DISTINCT' : '' ]}
    (label) DEFERRABLE;
INSERT INTO seats VALUES (-1, -1, '[1,99)', 'outside the predicate');
SQL
for my $case (
	[
		q{77, 'empty', 'x'},
		q{INSERT INTO seats VALUES (5, 77, 'empty', '5')},
		qr/"seats_seat_key".*\(77\).*23505/
	],
	[
		q{78, '[50,60)', 'x'},
		q{UPDATE seats SET during = '[55,56)' WHERE id = 1},
		qr/"apart".*23P01/
	],
	$nulls_conflict
	? [ q{79, 'empty', NULL}, 'UPDATE seats SET label = NULL WHERE id = 2', qr/"labelled"/ ]
	: ())
{
	my ($own_row, $change, $pattern) = @$case;

	catch_up($source);
	$target->query("INSERT INTO seats VALUES (100, $own_row)");
	$source->query($change);
	stops_until($pattern, 'DELETE FROM seats WHERE id = 100', "but not at its end: $change");
}
$target->query('DELETE FROM seats WHERE id = -1');
is_in_sync($source, $source, $target, 'nothing is lost by it');

# The stream reads the checks of a table while a transaction that drops them holds its lock.
my $waiting =
  q{SELECT count(*) > 0 FROM pg_stat_activity
      WHERE datname = current_database() AND wait_event = 'relation'};
$source->query(q{SELECT tandem.pause_stream('s')});
$source->query('INSERT INTO checked VALUES (1)');
my @migrations = map { $_->session } $source, $target;
$_->query('BEGIN; ALTER TABLE checked DROP CONSTRAINT low, DROP CONSTRAINT high') for @migrations;
$source->query(q{SELECT tandem.resume_stream('s')});
for my $database ($source, $target)
{
	$database->wait_for($waiting);
	(shift @migrations)->query('COMMIT');
}
is_in_sync($source, $source, $target, 'checks may be dropped on either node while they are read');

done_testing();

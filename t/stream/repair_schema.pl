# Test that a destination goes on, with the right rows, when repair_schema() changes its tables
# while the source is being written to.  The stream leaves all DDL to it.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(new_target);
use TandemTest::Streams qw(new_host catch_up state_of wait_for_state);

my $cluster = new_cluster('main', wal_level => 'logical');
my $source = new_host($cluster, 'source', <<'SQL');
CREATE TYPE mood AS ENUM ('fine');
CREATE TABLE item (id serial PRIMARY KEY, old text DEFAULT 'x', n int, ratio real,
  mood mood DEFAULT 'fine');
CREATE TABLE event (id serial, kind int, PRIMARY KEY (id, kind)) PARTITION BY LIST (kind);
CREATE TABLE event_0 PARTITION OF event FOR VALUES IN (0);
CREATE TABLE event_1 PARTITION OF event FOR VALUES IN (1);
CREATE SEQUENCE stop;
SQL
my $target = new_target($source, $cluster, 'target');
my $REPAIR = q{SELECT tandem.repair_schema('target', drop_extra => true)};

$source->query(
	q{SELECT tandem.create_stream('s', ddl => 'stop'); SELECT tandem.add_destination('s', 'target')}
);

my $writer = $source->background(<<'SQL');
DO $$
BEGIN
  WHILE NOT (SELECT is_called FROM stop) LOOP
    INSERT INTO item (n, ratio) VALUES (0, 0.5);
    UPDATE item SET n = n + 1 WHERE id > currval('item_id_seq') - 3;
    COMMIT;
    INSERT INTO event (kind) VALUES (0);
    COMMIT;
    PERFORM pg_sleep(0.01);
  END LOOP;
END $$
SQL

# Waits until the target has a row that the source has yet to write.
sub wait_for_new_rows
{
	my $last = $source->query('SELECT coalesce(max(id), 0) FROM item');

	return $target->wait_for("SELECT max(id) > $last FROM item");
}

wait_for_new_rows();
$source->query('ALTER TABLE item ADD a int DEFAULT 7, ADD b text');
wait_for_state($source, $target, 'stopped');
$target->query('ALTER TABLE item ADD b text');
like(
	$source->attempt($REPAIR)->{err},
	qr/NOTICE: .* had stopped, and is resumed/,
	'a repair that adds and moves columns resumes the destination');
wait_for_new_rows();
catch_up($source);
is($source->query('SELECT count(*) FROM tandem.jobs'), 1, '... and needs no resync');

$source->query('ALTER TABLE item ALTER n TYPE bigint, ALTER ratio TYPE float8');
$source->query("$REPAIR; UPDATE item SET n = 1e12, ratio = 0.1234567890123 WHERE id = 1");
wait_for_new_rows();

$source->query(q{ALTER TYPE mood ADD VALUE 'sad'; ALTER TABLE item ALTER mood SET DEFAULT 'sad'});
wait_for_state($source, $target, 'stopped');
$source->query($REPAIR);
wait_for_new_rows();
catch_up($source);
is( $source->query(q{SELECT object FROM tandem.schema_changes WHERE method = 'resync'}),
	'table public.item',
	'only the rewrite needs one, as it may have changed the values');

# The backlog has changes of a column and of a partition that the repair drops.
$source->query(<<'SQL');
SELECT tandem.pause_stream('s');
INSERT INTO event (kind) VALUES (1);
INSERT INTO item (n) VALUES (0);
ALTER TABLE item DROP old;
DROP TABLE event_1;
CREATE TABLE fresh (id int PRIMARY KEY);
INSERT INTO fresh VALUES (1);
SQL
$source->query($REPAIR);
is(state_of($source, $target), 'paused', 'a paused destination stays so');
$source->query(q{SELECT tandem.resume_stream('s')});
wait_for_new_rows();

$source->query(q{SELECT nextval('stop')});
ok($writer->finish->{ok}, 'the application has not noticed');
$source->query(q{SELECT tandem.cutover('s', 'target', verify => false, fence => false)});
same_data($source, $target, definitions => 1, name => 'the target has the source\'s rows');

done_testing();

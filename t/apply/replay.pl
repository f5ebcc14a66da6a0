# Test that tandem.replay_exceptions() resyncs the rows of skipped changes, and no other rows.

use strict;
use warnings;

use TandemTest;
use TandemTest::Streams    qw(catch_up);
use TandemTest::BatchModes qw(new_stream on_each write_backlog);
use Test::More;

my ($source, @targets) = new_stream(<<'SQL');
CREATE TABLE items (id numeric, "the ""tag""" text, v int, PRIMARY KEY ("the ""tag""", id));
CREATE TABLE many (id int PRIMARY KEY, v int);
CREATE TABLE keyless (v int);
CREATE TABLE emptied (id int PRIMARY KEY, v int);
INSERT INTO items SELECT generate_series(1, 4), E'{a",\\''', 1;
INSERT INTO emptied VALUES (1, 1), (2, 2);
SQL
my ($replayed, $other) = @targets;
my @tables = qw(items many keyless);
my $replay = q{SELECT tandem.replay_exceptions('s', 'set')};
my $kept = 'SELECT target, count(*) FROM tandem.exceptions GROUP BY 1 ORDER BY 1';

is($source->query($replay), 0, 'there is nothing to replay at first');

on_each(\@targets, join '',
	map { "ALTER TABLE $_ ADD CONSTRAINT positive CHECK (v > 0);" } @tables);
on_each(\@targets, 'UPDATE items SET v = 99 WHERE id = 4');
write_backlog($source, <<'SQL');
SELECT tandem.on_error('s', 'skip_change'),
  tandem.on_error('s', 'skip_transaction', tables => '{many}');
UPDATE items SET v = -1 WHERE id = 1;
UPDATE items SET id = 12, v = -1 WHERE id = 2;
UPDATE items SET id = 12.0 WHERE id = 12;
INSERT INTO items VALUES (5, 'NULL', -1), (6, '', -1);
DELETE FROM items WHERE id = 6;
INSERT INTO keyless VALUES (1), (-1), (-1);
BEGIN;
INSERT INTO many SELECT n, n FROM generate_series(0, 2099) n;
TRUNCATE emptied;
COMMIT
SQL
catch_up($source);
is($source->query($kept), "row|2109\nset|2109", 'the changes are skipped');

$source->fails($replay, '23514', qr/positive/, 'a replay fails while the cause remains');
is($source->query($kept), "row|2109\nset|2109", '... and removes no exception');

$replayed->query(join '', map { "ALTER TABLE $_ DROP CONSTRAINT positive;" } @tables);
$source->query(q{SELECT tandem.pause_stream('s', 'set')});
$source->fails($replay, '55000', qr/paused/, 'a paused destination is refused');

# The row has moved on since its change was skipped.
$source->query(q{UPDATE items SET v = 5 WHERE id = 5; SELECT tandem.resume_stream('s')});
is($source->query($replay), 2110, 'the replay says how many changes it has replayed');
catch_up($source);
is($source->query($kept), 'row|2110', "... and removes them, but not another destination's");
is( $replayed->query('SELECT id, v FROM items ORDER BY 1'),
	"1|-1\n3|1\n4|99\n5|5\n12.0|-1",
	'old and new keys are in sync, and other rows untouched');
is($other->query('SELECT count(*) FROM many'), 0, 'so is the other destination');

$source->query(
	'UPDATE items SET v = v + 1;
	 DELETE FROM keyless WHERE v < 0; UPDATE many SET v = 7 WHERE id = 1'
);
catch_up($source);
same_data(
	$source, $replayed,
	rows_only => 1,
	name => 'keyless and truncated tables are in sync, and the stream goes on');
is($source->query($replay), 0, 'nothing is left to replay');

# The rows of the other destination change all the while, and each change before the snapshot is one
# more exception.
$other->query(join '', map { "ALTER TABLE $_ DROP CONSTRAINT positive;" } @tables);
my $writer = $source->background(<<'SQL');
DO $$ BEGIN
  WHILE EXISTS (SELECT FROM items WHERE id = 3) LOOP
    UPDATE many SET v = v + 1 WHERE id = 5;
    INSERT INTO keyless VALUES (1);
    COMMIT;
    PERFORM pg_sleep(0.02);
  END LOOP;
END $$
SQL
$source->wait_for('SELECT v > 6 FROM many WHERE id = 5');
cmp_ok($source->query(q{SELECT tandem.replay_exceptions('s', 'row')}),
	'>', 2110, 'a replay runs under writes');
my $seen = $source->query('SELECT v FROM many WHERE id = 5');
$source->wait_for("SELECT v > $seen FROM many WHERE id = 5");
$source->query('DELETE FROM items WHERE id = 3');
$writer->finish;
catch_up($source);
is($source->query($kept), '', '... after which nothing collides');
is($other->query($_), $source->query($_), '... and no change is lost or doubled')
  for 'TABLE many ORDER BY 1', 'TABLE keyless ORDER BY 1';

$source->fails(
	q{SELECT tandem.replay_exceptions('s', 'nobody')},
	'42704',
	qr/not a destination/,
	'an unknown target is refused');

done_testing();

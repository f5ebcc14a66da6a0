# Test that a backlog does not read a whole table for each of its changes while the table's key is
# being replaced, and that the index which prevents this is gone afterwards.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(new_target);
use TandemTest::Streams qw(new_host is_in_sync);

my $ROWS = 30_000;

my $cluster = new_cluster('main', wal_level => 'logical');
my $source = new_host($cluster, 'shop', <<"SQL");
CREATE TABLE item (id int PRIMARY KEY, code int NOT NULL, n int);
CREATE TABLE other (id int PRIMARY KEY);
INSERT INTO item SELECT g, -g, 0 FROM generate_series(1, $ROWS) g;
SQL
my $target = new_target($source, $cluster, 'mirror');

$source->query(q{SELECT tandem.create_stream('s')});
$source->query(q{SELECT tandem.add_destination('s', 'mirror')});

# The first change makes the target take the present shapes, so it has neither key for the others.
$source->query($_)
  for (
	q{SELECT tandem.pause_stream('s')},
	'ALTER TABLE other ADD n int; INSERT INTO other VALUES (1, 1)',
	'UPDATE item SET n = 1 WHERE id <= 200',
	'ALTER TABLE item DROP CONSTRAINT item_pkey, ADD PRIMARY KEY (code)',
	'UPDATE item SET n = 2 WHERE id BETWEEN 100 AND 300',
	'DELETE FROM item WHERE id BETWEEN 290 AND 400',
	q{SELECT tandem.resume_stream('s')});
is_in_sync($source, $source, $target, 'the rows have arrived');
is($source->query('SELECT count(*) FROM tandem.jobs'), 1, 'without a resync');
is($target->query(q{SELECT indexname FROM pg_indexes WHERE tablename = 'item'}),
	'item_pkey', 'the table has only its new key');

# A session reports its statistics when it ends.
$source->query(q{SELECT tandem.drop_stream('s')});
$target->wait_for(q{SELECT n_tup_del FROM pg_stat_user_tables WHERE relname = 'item'}, 111);
cmp_ok($target->query(q{SELECT seq_tup_read FROM pg_stat_user_tables WHERE relname = 'item'}),
	'<', 20 * $ROWS, 'the table was read a few times, and not once for each change');

done_testing();

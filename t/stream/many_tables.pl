# Test that a stream of many tables limits the number of tables, and thus of locks, in a batch,
# and that it can be dropped without locking all of them at once.

use strict;
use warnings;

use TandemTest;
use TandemTest::Streams qw(new_host leftovers);
use Test::More;

my $TABLES = 350;

my $cluster =
  new_cluster('main', wal_level => 'logical', autovacuum => 'off', log_statement => 'ddl');
my $tables = join '', map { "CREATE TABLE t$_ (id int PRIMARY KEY, n int);" } 1 .. $TABLES;
my $source = new_host($cluster, 'source', $tables);
my $target = new_database($cluster, 'target');

$target->query($tables);
$source->add_node(target => $target);
$source->query(
	q{SELECT tandem.create_stream('s'); SELECT tandem.add_destination('s', 'target', copy => false)}
);

# Tests that the target has the source's rows, with one query for all tables.
sub is_in_sync
{
	my ($name) = @_;
	my $rows = join(' UNION ALL ', map { "SELECT $_, * FROM t$_" } 1 .. $TABLES) . ' ORDER BY 1, 2';

	$source->query(q{SELECT tandem.catch_up('s')});
	return is($target->query($rows), $source->query($rows), $name);
}

# Has the statements applied as one backlog.  Returns the most tables that one transaction of the
# target wrote.
sub widest_batch
{
	my ($sql, $name) = @_;
	my $writers = join ' UNION ALL ', map { "SELECT DISTINCT xmin::text FROM t$_" } 1 .. $TABLES;

	$source->query("SELECT tandem.pause_stream('s'); $sql; SELECT tandem.resume_stream('s')");
	is_in_sync($name);
	return $target->query(
		"SELECT max(count) FROM (SELECT count(*) FROM ($writers) w GROUP BY xmin) batches");
}

cmp_ok(
	widest_batch(
		join(';', map { "INSERT INTO t$_ VALUES (1)" } 1 .. $TABLES),
		'a transaction for each table'),
	'<=', 200,
	'a batch has at most 200 tables');

# A table has seven statements for these, which makes more than the target is left to keep.
my $changes =
  'INSERT INTO # VALUES (2), (3), (4), (5);
   UPDATE # SET n = 1 WHERE id < 3; UPDATE # SET id = 6 WHERE id = 3;'
  . 'DELETE FROM # WHERE id IN (4, 5);
     UPDATE # SET id = 7 WHERE id = 2;
     INSERT INTO # VALUES (8); UPDATE # SET id = 9 WHERE id = 7;'
  . 'DELETE FROM # WHERE id = 6; UPDATE # SET n = 2 WHERE id = 1;';

is( widest_batch(
		'BEGIN;' . join('', map { $changes =~ s/#/t$_/gr } 1 .. $TABLES) . 'COMMIT',
		'one transaction over all tables'),
	$TABLES,
	'which stays whole');

$source->query(join '', map { "INSERT INTO t$_ VALUES (10);" } 1 .. 10);
is_in_sync('statements are prepared again after the target has let go of them');

$source->query(q{SELECT tandem.drop_stream('s')});
is(leftovers($source), '', 'the stream is gone');
like(
	PostgreSQL::Test::Utils::slurp_file($cluster->logfile),
	qr/ALTER PUBLICATION \w+ DROP TABLE/,
	'its publication was emptied in parts');

done_testing();

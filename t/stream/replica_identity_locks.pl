# Test that setting REPLICA IDENTITY FULL never holds the lock on one table while it waits for
# another, so that no writer can deadlock with it.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(new_target);
use TandemTest::Streams qw(new_host is_in_sync leftovers);

my $cluster = new_cluster('main', wal_level => 'logical');
my $source = new_host($cluster, 'source', <<'SQL');
CREATE TABLE a (n int);
CREATE TABLE b (n int);
CREATE SCHEMA probe;
CREATE SEQUENCE probe.most_held MINVALUE 0;
CREATE FUNCTION probe.count_locks() RETURNS event_trigger LANGUAGE plpgsql AS $$
BEGIN
  PERFORM setval('probe.most_held',
    greatest(count(*), (SELECT last_value FROM probe.most_held WHERE is_called)))
     FROM pg_locks JOIN pg_class c ON c.oid = relation
       WHERE pid = pg_backend_pid() AND mode = 'AccessExclusiveLock' AND relkind = 'r';
END $$;
CREATE EVENT TRIGGER count_locks ON ddl_command_end WHEN TAG IN ('ALTER TABLE')
  EXECUTE FUNCTION probe.count_locks();
ALTER EVENT TRIGGER count_locks ENABLE ALWAYS
SQL
my $target = new_target($source, $cluster, 'target');
my $writer = $source->session;
my $CREATE = q{SELECT tandem.create_stream('s', '{public.*}', full_identity => true)};
my $HELD = q{SELECT last_value, is_called, setval('probe.most_held', 0) FROM probe.most_held};
my $pid = $writer->query('BEGIN; INSERT INTO b VALUES (1); SELECT pg_backend_pid()');

$source->fails(
	$CREATE, '55P03',
	qr/Table public\.b is locked by process $pid/,
	'a table that is being written is given up, and its writer named');
is(leftovers($source), '', 'no slot or publication stays');
$writer->query('INSERT INTO a VALUES (1); COMMIT; ALTER TABLE a REPLICA IDENTITY DEFAULT');
$writer->finish;

$source->query($CREATE);
is($source->query($HELD), '1|t|0', 'a new stream locks one table at a time');
$source->query(q{SELECT tandem.add_destination('s', 'target', workers => 1)});
$source->query(
		q{BEGIN; CREATE TABLE c (n int); CREATE TABLE d (n int); INSERT INTO c VALUES (1); COMMIT; }
	  . q{SELECT tandem.catch_up('s', timeout => '150 s')});
is($source->query($HELD), '1|t|0', 'as does one that finds new tables');
$source->query('UPDATE a SET n = 2; DELETE FROM b; UPDATE c SET n = 2');
is_in_sync($source, $source, $target, 'which it follows');

done_testing();

# Test that a compare is exact under writes when the destination's routers read other tables of
# the source.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(new_target);
use TandemTest::Streams qw(catch_up new_host);
use TandemTest::Routes  qw(routing_cluster stream_to has_rows);

my $source = new_host(routing_cluster(), 'source', <<'SQL');
CREATE TABLE customer (id int PRIMARY KEY, store int);
CREATE TABLE sale (id int PRIMARY KEY, customer int REFERENCES customer, amount int);
CREATE TABLE notice (id int PRIMARY KEY);
CREATE SEQUENCE running MINVALUE 0 START 1;
INSERT INTO customer VALUES (1, 1), (2, 1);
INSERT INTO sale VALUES (1, 1, 0), (2, 2, 0), (3, 1, 0);
SELECT tandem.route_by_column('stores', '{customer}', 'store');
SELECT tandem.route_by_parent('stores', '{sale}', 'customer')
SQL

# A snapshot waits for the transactions that write on its server, so the store has another.
my $store = new_target($source, new_cluster('away'), 'store');
my %SALES = (sale => 'SELECT s.* FROM sale s JOIN customer c ON c.id = customer WHERE store = 1');

$source->query(q{SELECT tandem.alter_node('store', external_id => '1', node_group => 'stores')});
stream_to($source, 'full_identity => true', $store);

# Sale 1 keeps changing, and sale 2 keeps coming and going.
my $writer = $source->background(<<'SQL');
DO $$ BEGIN
  WHILE (SELECT last_value = 1 FROM running) LOOP
    UPDATE sale SET amount = amount + 1 WHERE id = 1;
    UPDATE customer SET store = 3 - store WHERE id = 2;
    COMMIT;
    PERFORM pg_sleep(0.005);
  END LOOP;
END $$
SQL
my $COMPARE =
  q{SELECT equal, missing, extra, changed, unsettled FROM tandem.compare('store', workers => 1)};

$store->wait_for('SELECT amount > 0 FROM sale WHERE id = 1');
is($source->query($COMPARE), 't|0|0|0|0', 'rows that change and move are not taken for drift');
$store->query('UPDATE sale SET amount = -1 WHERE id = 3');
is($source->query($COMPARE), 'f|0|0|1|0', 'and drift among them is counted exactly');
$source->query(q{SELECT setval('running', 0); UPDATE sale SET amount = 3 WHERE id = 3});
ok($writer->finish->{ok}, 'the writer was at work throughout');

# Runs $sql while a change of a sale is queued behind another change, and a compare waits for
# both.
sub while_compare_waits
{
	my ($sql) = @_;
	my $locker = $store->session;

	catch_up($source);
	$locker->query('BEGIN; LOCK notice');
	$source->query('INSERT INTO notice SELECT count(*) FROM notice');
	$store->wait_for(
		q{SELECT count(*) > 0 FROM pg_locks WHERE relation = 'notice'::regclass AND NOT granted});
	$source->query('UPDATE sale SET amount = amount + 1');

	my $call = $source->background($COMPARE);

	$source->wait_for('SELECT gate IS NOT NULL FROM tandem.destination');
	$source->query($sql);
	$locker->finish;
	$call->finish;
	return catch_up($source);
}

while_compare_waits('ALTER TABLE customer ALTER store TYPE int USING store + 0');
has_rows($source, $store, \%SALES,
	'a table that is rewritten after the snapshot does not read as empty');
while_compare_waits(
	q{SELECT pg_terminate_backend(active_pid, 60000) FROM pg_replication_slots WHERE temporary});
has_rows($source, $store, \%SALES, 'and the stream does without a snapshot that is lost');

done_testing();

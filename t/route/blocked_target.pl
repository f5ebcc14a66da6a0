# Test that a target that is blocked while a parent's rows move does not hold locks on the source.

use strict;
use warnings;

use TandemTest;
use TandemTest::Streams qw(catch_up new_host);
use TandemTest::Routes  qw(routing_cluster new_store stream_to has_rows);
use Test::More;

my $source = new_host(routing_cluster(), 'source', <<'SQL');
CREATE TABLE customer (id int PRIMARY KEY, store text NOT NULL);
CREATE TABLE rental (id int PRIMARY KEY, customer_id int NOT NULL REFERENCES customer);
INSERT INTO customer VALUES (1, 'south');
INSERT INTO rental SELECT n, 1 FROM generate_series(1, 1000) n;
SQL
my $store = new_store($source, 'north', 'north');

$source->query(
	q{SELECT tandem.route_by_column('stores', '{customer}', 'store'),
	    tandem.route_by_parent('stores', '{rental}', 'customer')}
);
stream_to($source, 'full_identity => true', $store);

my $blocker = $store->session;
$blocker->query('BEGIN; LOCK rental IN SHARE MODE');
$source->query(q{UPDATE customer SET store = 'north'});
$store->wait_for(
	q{SELECT count(*) > 0 FROM pg_locks WHERE relation = 'rental'::regclass AND NOT granted});
ok($source->attempt(q{SET lock_timeout = '60 s'; BEGIN; LOCK rental; COMMIT})->{ok},
	q{the source's table can be locked meanwhile});

$blocker->query('COMMIT');
catch_up($source);
has_rows($source, $store, { rental => 'TABLE rental' }, 'the rows arrive afterwards');

done_testing();

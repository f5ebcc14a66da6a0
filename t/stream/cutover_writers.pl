# Test that a cutover loses no commit, even one that is late or not yet flushed, and that a
# cutover and a replay send a routed node only its own rows.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(new_target);
use TandemTest::Streams qw(catch_up new_host leftovers);
use TandemTest::Routes  qw(new_store stream_to has_rows);

my $cluster = new_cluster(
	'main',
	wal_level => 'logical',
	max_prepared_transactions => 1,
	wal_writer_delay => '10s',
	autovacuum => 'off');
my $TABLES = 'CREATE TABLE item (id int PRIMARY KEY); CREATE TABLE late (id int PRIMARY KEY);';
my $source = new_host($cluster, 'shop', $TABLES);
my $target = new_target($source, $cluster, 'new', $TABLES);
my $ADD = q{SELECT tandem.add_destination('s', 'new', copy => false)};
my $ROWS = 'SELECT ARRAY(TABLE item ORDER BY 1), ARRAY(TABLE late ORDER BY 1)';

# A compare would catch up for it.  The source is written to again afterwards.
my $CUTOVER = q{SELECT tandem.cutover('s', 'new', verify => false, fence => false)};

$source->query("SELECT tandem.create_stream('s'); $ADD");
$source->query("SET synchronous_commit = off; INSERT INTO item VALUES (1); $CUTOVER");
is($target->query($ROWS), '{1}|{}', 'a commit that was not flushed arrives');

my $writer = $source->session;

$source->query($ADD);
$writer->query(q{BEGIN; INSERT INTO item VALUES (2); PREPARE TRANSACTION 'slow'; BEGIN; }
	  . q{INSERT INTO late VALUES (2)});
$source->fails(
	$CUTOVER, '55006',
	qr/being written/,
	'open and prepared transactions are not overtaken');
$writer->query('SET LOCAL synchronous_commit = off; COMMIT');
$source->fails(
	$CUTOVER, '55006',
	qr/prepared transaction 'slow'/,
	'... nor is the prepared one alone');
$writer->query(q{COMMIT PREPARED 'slow'});
$source->query($CUTOVER);
is($target->query($ROWS), '{1,2}|{2}', '... and both arrive once they commit');

# A catch-up ends by reading the target's list of fed tables, where the first is held.  The worker
# must be past it.
$source->query("$ADD; SELECT tandem.catch_up('s')");

my ($lock_holder, $locker) = map { $target->session } 1, 2;
my $fed =
  $target->query(q{SELECT 'tandem_meta.' || tablename FROM pg_tables WHERE tablename ~ '_fed$'});

$lock_holder->query("BEGIN; LOCK $fed");
$locker->query('BEGIN; LOCK late IN SHARE MODE');

my $call = $source->background($CUTOVER);

$target->wait_for("SELECT count(*) FROM pg_locks WHERE relation = '$fed'::regclass AND NOT granted",
	1);
$writer->query('SET synchronous_commit = off; INSERT INTO late VALUES (3)');
$lock_holder->finish;
$source->wait_for(
	q{SELECT count(*) FROM pg_locks
	    WHERE mode = 'ShareLock' AND relation = 'late'::regclass AND granted}
	  . q{ AND database = (SELECT oid FROM pg_database WHERE datname = 'shop')},
	1);
$source->wait_for(q{SELECT error ~ 'waiting on node' FROM tandem.destinations});
$locker->finish;
ok($call->finish->{ok},
	'a cutover goes on after a commit between its first catch-up and its locks');
is($target->query($ROWS), '{1,2}|{2,3}', '... and has waited for it');
$writer->finish;

# Routed nodes.
my $office = new_host($cluster, 'office', <<'SQL');
CREATE TABLE customer (id serial PRIMARY KEY, store text, email text, card text, debt int);
CREATE TABLE rental (id int PRIMARY KEY, customer_id int REFERENCES customer, days int);
CREATE TABLE voucher (code text PRIMARY KEY, store text, worth int);
CREATE MATERIALIZED VIEW tally AS SELECT count(*) FROM customer;
INSERT INTO customer (store, email, card, debt) SELECT (ARRAY['north', 'south'])[1 + n % 2],
  'mail' || n, 'card' || n, 0 FROM generate_series(1, 6) n;
INSERT INTO rental SELECT id, id, 1 FROM customer;
INSERT INTO voucher SELECT email, store, 1 FROM customer;
SELECT lo_from_bytea(700001, 'of the office');
SELECT tandem.route_by_column('stores', '{customer,voucher}', 'store'),
  tandem.route_by_parent('stores', '{rental}', 'customer');
SELECT tandem.map_table('stores', 'customer', exclude_columns => '{card}',
  expressions => '{"email": "md5(email)"}');
SELECT tandem.map_table('stores', 'voucher', target_table => 'coupon',
  expressions => '{"code": "md5(code)"}');
SQL
my $north = new_store($office, 'north', 'north');
my %NORTH = (
	customer =>
	  q{SELECT id, store, md5(email), NULL::text, debt FROM customer WHERE store = 'north'},
	rental =>
	  q{SELECT r.* FROM rental r JOIN customer c ON c.id = customer_id WHERE store = 'north'},
	coupon => q{SELECT md5(code), store, worth FROM voucher WHERE store = 'north'});
my %CHECKED = (customer => 'debt', rental => 'days', coupon => 'worth');

$north->query('CREATE TABLE coupon (code text PRIMARY KEY, store text, worth int)');
stream_to($office, 'full_identity => true', $north);
$north->query(join '',
	map { "ALTER TABLE $_ ADD CONSTRAINT modest CHECK ($CHECKED{$_} < 10);" } sort keys %CHECKED);
$office->query(<<'SQL');
SELECT tandem.on_error('s', 'skip_change');
UPDATE customer SET debt = 10 WHERE id <= 4;
UPDATE rental SET days = 10 WHERE id <= 4;
UPDATE voucher SET worth = 10 WHERE code <= 'mail4';
SQL
catch_up($office);
is( $office->query(
		q{SELECT count(*),
		    count(*) FILTER (WHERE concat(old_row, new_row, message) ~ 'mail\d|card\d|south')
		    FROM tandem.exceptions}
	),
	'6|0',
	q{a routed node's exceptions are its own rows, masked});

# Two of the rows have left the node by the time of the replay.
$office->query(
	q{UPDATE customer SET store = 'south' WHERE id = 2;
	  UPDATE voucher SET store = 'south' WHERE code = 'mail2'}
);
catch_up($office);
$north->query(join '', map { "ALTER TABLE $_ DROP CONSTRAINT modest;" } sort keys %CHECKED);
is($office->query(q{SELECT tandem.replay_exceptions('s', 'north')}), 6, 'they are replayed');
has_rows($office, $north, \%NORTH, '... through the routers and the masks, of a key too');

$north->query('UPDATE coupon SET worth = 0');
$office->fails(
	q{SELECT tandem.cutover('s', 'north')},
	'22000',
	qr/0 rows missing, 0 extra and 2 changed/,
	'a cutover compares a routed node with its own rows');
$office->query(
	q{SELECT tandem.resync('s', 'north');
	  INSERT INTO customer (store, email) VALUES ('north', 'new'), ('south', 'new')}
);
$office->query(q{SELECT tandem.cutover('s', 'north')});
has_rows($office, $north, \%NORTH, '... and leaves it with those');
is( $north->query(
		q{SELECT count, nextval('customer_id_seq'), (SELECT count(*) FROM pg_largeobject_metadata)
		    FROM tally}
	),
	'3|9|0',
	q{... with a view of its own rows, the source's sequences, and no large object});
is(leftovers($north), '', '... and nothing of the stream');

# A table that fails says nothing of how the nodes' rows differ.
$source = new_host($cluster, 'kept', 'CREATE TABLE item (id int PRIMARY KEY)');
$target = new_target($source, $cluster, 'lacking');
$source->query(q{SELECT tandem.create_stream('s'); SELECT tandem.add_destination('s', 'lacking')});
$target->query('DROP TABLE item');
$source->fails(
	q{SELECT tandem.cutover('s', 'lacking', accept_definitions => true)},
	'22000',
	qr/could not be compared with.*Remove the cause/s,
	'a table that fails is not said to differ');

done_testing();

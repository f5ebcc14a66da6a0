# Test a stream that belongs to a role that is not a superuser.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Streams qw(new_host state_of is_in_sync leftovers);

my $cluster = new_cluster('main', wal_level => 'logical');
my $TABLE = 'CREATE TABLE item (id int PRIMARY KEY); ALTER TABLE item OWNER TO mover';
my $host = new_host($cluster, 'host', <<'SQL');
CREATE ROLE mover LOGIN PASSWORD 'secret';
CREATE ROLE other LOGIN;
GRANT USAGE ON SCHEMA tandem TO mover, other;
GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA tandem TO mover, other;
GRANT USAGE ON FOREIGN DATA WRAPPER tandem TO mover;
SQL
my $source = new_database($cluster, 'shop', 'OWNER mover');
my $target = new_database($cluster, 'mirror');
$_->query($TABLE) for $source, $target;

# An ordinary role's nodes must ask for its password.
unlink $cluster->data_dir . '/pg_hba.conf';
$cluster->append_conf('pg_hba.conf', "local shop,mirror mover scram-sha-256\nlocal all all trust");
$cluster->restart;

my $mover = $host->with(user => 'mover');
$mover->add_node($_->name => $_->with(user => 'mover', password => 'secret')) for $source, $target;

my $CREATE = q{SELECT tandem.create_stream('s', source => 'shop')};
$mover->fails($CREATE, '42501', qr/REPLICATION/, 'the role needs REPLICATION');
$host->query('ALTER ROLE mover REPLICATION');
$mover->query($CREATE);

my $ATTACH = q{SELECT tandem.add_destination('s', 'mirror', copy => false)};
$mover->fails($ATTACH, '42501', qr/mirror/, 'and CREATE on the target');
is(state_of($mover, $target), '', 'a destination that could not be added does not hold the slot');
$host->query('GRANT CREATE ON DATABASE mirror TO mover');
$target->query('GRANT CREATE ON SCHEMA public TO mover');
$mover->query($ATTACH);

$source->query('INSERT INTO item VALUES (1)');
$source->query(
	'SET ROLE mover; CREATE TABLE late AS TABLE item; ALTER TABLE late ADD PRIMARY KEY (id)');
is_in_sync($mover, $source, $target, 'then its stream works');
is($mover->query(q{SELECT equal FROM tandem.compare('mirror', source => 'shop')}),
	't', 'and so does a compare');

my $other = $host->with(user => 'other');
is($other->query('SELECT count(*) FROM tandem.destinations'), 0, 'another role does not see it');
$other->fails(q{SELECT tandem.drop_stream('s')}, '42704', qr/does not exist/, 'and cannot drop it');

my $elsewhere = new_database($cluster, 'elsewhere');
$elsewhere->query('CREATE ROLE installer SUPERUSER LOGIN; CREATE TABLE item (id int PRIMARY KEY)');
$elsewhere->with(user => 'installer')
  ->query(q{CREATE EXTENSION pg_tandem; SELECT tandem.create_stream('s')});
$elsewhere->fails(
	'DROP OWNED BY installer CASCADE',
	'2BP01',
	qr/has streams/,
	'DROP OWNED does not take the extension from under a stream');
ok($elsewhere->attempt('DROP OWNED BY other')->{ok}, 'it works for other roles');

$mover->query(q{SELECT tandem.drop_stream('s')});
is(leftovers($source) . leftovers($target), '', 'its owner drops it without a trace');

done_testing();

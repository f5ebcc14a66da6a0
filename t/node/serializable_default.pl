# Test that a default isolation level of SERIALIZABLE makes no connection wait for a safe
# snapshot, and makes none fail on a standby.

use strict;
use warnings;

use TandemTest;
use TandemTest::Compare qw(verdict);
use TandemTest::Jobs    qw(new_target copy_to);
use Test::More;

my $primary = new_cluster('primary');
my $other = new_cluster('other', initdb => []);
my $host = new_database($other, 'host');
my $source = new_database($primary, 'source');

$source->query(<<'SQL');
CREATE TABLE items AS SELECT generate_series(1, 10) AS id;
CREATE ROLE careful SUPERUSER LOGIN;
ALTER ROLE careful SET default_transaction_isolation = serializable;
ALTER ROLE careful SET default_transaction_read_only = on;
ALTER ROLE careful SET default_transaction_deferrable = on;
SQL
$host->query('CREATE EXTENSION pg_tandem');
$host->add_node(primary => $source->with(user => 'careful'));

my $writer = $source->session;
$writer->query('BEGIN ISOLATION LEVEL SERIALIZABLE; INSERT INTO items VALUES (11)');
my $target = new_target($host, $other, 'deferred');
copy_to($host, $target, q{source => 'primary'});
same_data($source, $target, name => 'a copy does not wait for a serializable writer');

my $pid =
  $writer->query('CREATE MATERIALIZED VIEW summary AS SELECT 1; COMMIT;'
	  . 'BEGIN ISOLATION LEVEL SERIALIZABLE;
	     REFRESH MATERIALIZED VIEW summary; SELECT pg_backend_pid()'
  );
$target = new_target($host, $other, 'blocked');
my $call = $host->background(q{SELECT tandem.copy('blocked', source => 'primary')});
ok($call->wait_for_message(qr/waiting on node "primary" for process $pid /),
	'... nor does the connection that names a blocker');
$writer->finish;
$call->finish;

$primary->backup('base');
my $standby = PostgreSQL::Test::Cluster->new('standby');
$standby->init_from_backup($primary, 'base', has_streaming => 1);
$standby->start;
$host->add_node(
	standby => $source->with(user => 'careful', host => $standby->host, port => $standby->port));
$target = new_target($host, $other, 'offloaded');
copy_to($host, $target, q{source => 'standby'});
same_data($source, $target, definitions => 1, name => 'a standby is copied');
is(verdict($host, $target, q{source => 'standby'}), 't|0|0|0|0', '... and compared');

done_testing();

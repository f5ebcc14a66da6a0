# Test that user-defined casts from text in the extension's database do not change the values that
# the extension stores in its catalog.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(new_target);
use TandemTest::Streams qw(new_host is_in_sync);

my $cluster = new_cluster('main', wal_level => 'logical');
my $host =
  new_host($cluster, 'host', join '', map { <<"SQL" } qw(int4 int8 bool uuid pg_lsn jsonb));
CREATE FUNCTION to_$_(text) RETURNS $_ LANGUAGE sql AS 'SELECT NULL::$_';
CREATE CAST (text AS $_) WITH FUNCTION to_$_(text) AS ASSIGNMENT;
SQL
my $source = new_target($host, $cluster, 'source',
	'CREATE TABLE item (id int PRIMARY KEY); INSERT INTO item VALUES (1)');
my $target = new_target($host, $cluster, 'target');

$host->query(
	q{SELECT tandem.create_stream('s', source => 'source');
	  SELECT tandem.add_destination('s', 'target')}
);
$source->query('INSERT INTO item VALUES (2)');
is_in_sync($host, $source, $target, 'a destination is loaded and follows');
$target->query('DELETE FROM item WHERE id = 1');
is( $host->query(
		q{SELECT inserted FROM tandem.compare('target', source => 'source', rechecks => 0) c,
		    tandem.repair(c.job_id)}
	),
	1,
	'a lost row is repaired');

done_testing();

# Test that no manual change to a stream's publication loses a change unnoticed, and that tables
# whose rows are stored elsewhere, as those of Citus are, are refused.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(new_target);
use TandemTest::Streams qw(new_host wait_for_state is_in_sync leftovers);

my $cluster = new_cluster('main', wal_level => 'logical');
my $host = new_host($cluster, 'host');
my $OTHERS =
  'CREATE SCHEMA other;
   CREATE TABLE other.keyless (n int); CREATE TABLE other.sharded (id int PRIMARY KEY);';
my $source = new_target($host, $cluster, 'shop', $OTHERS . <<'SQL');
CREATE TABLE item (id int PRIMARY KEY, n int);
INSERT INTO item SELECT generate_series(1, 50), 0;
SQL
my $target = new_target($host, $cluster, 'mirror', $OTHERS);
my $WRITE = 'UPDATE item SET n = n + 1; DELETE FROM item WHERE id = (SELECT min(id) FROM item)';

$host->query(<<'SQL');
SELECT tandem.create_stream('s', '{public.*}', source => 'shop');
SELECT tandem.add_destination('s', 'mirror', workers => 1)
SQL

my $name = $host->query('SELECT publication FROM tandem.streams');
my $ALTER = "ALTER PUBLICATION $name";

# Each is one transaction, so the worker sees only its outcome.
my %GAPS = (
	'an option that is changed and changed back' =>
	  "$ALTER SET (publish = 'insert');
	   $WRITE;
	   $ALTER SET (publish = 'insert, update, delete, truncate')",
	'a publication that is made anew' =>
	  "DROP PUBLICATION $name; $WRITE; CREATE PUBLICATION $name FOR TABLE item",
	'an option of the second publication' =>
	  "${ALTER}_inputs SET (publish_via_partition_root = true)");

for my $edit (sort keys %GAPS)
{
	$source->query("BEGIN; $GAPS{$edit}; COMMIT");
	$host->fails(
		q{SELECT tandem.catch_up('s')},
		'55000',
		qr/altered or made anew.*resync/s,
		"catch_up refuses after $edit");
	wait_for_state($host, $target, 'needs_resync');
	$host->query(q{SELECT tandem.resync('s', 'mirror')});
	$source->query($WRITE);
	is_in_sync($host, $source, $target, '... and a resync repairs it');
}

my %REPAIRED = ('a table that is dropped and added again' =>
	  "$ALTER DROP TABLE item; $WRITE; $ALTER ADD TABLE item");

$source->query('CREATE ROLE heir');
$REPAIRED{'an edit behind a new owner'} =
  "$GAPS{'an option that is changed and changed back'}; $ALTER OWNER TO heir";

if ($source->query('SHOW server_version_num') >= 150000)
{
	$REPAIRED{'a row filter'} = "$ALTER SET TABLE item WHERE (id < 0); $WRITE";
	$REPAIRED{'a column list'} = "$ALTER SET TABLE item (id); $WRITE";
	$REPAIRED{'a schema'} = "$ALTER SET TABLES IN SCHEMA other; $WRITE";
}
for my $edit (sort keys %REPAIRED)
{
	$source->query("BEGIN; $REPAIRED{$edit}; COMMIT");
	$host->query(q{SELECT tandem.catch_up('s')});
	$source->query($WRITE);
	is_in_sync($host, $source, $target, "the stream repairs $edit");
}
$source->query("$ALTER ADD TABLE other.keyless");
ok($source->wait_for('UPDATE other.keyless SET n = 1; SELECT true'),
	'a table that was added by hand is taken out');

$source->query('VACUUM (FULL, FREEZE) pg_publication');
is_in_sync($host, $source, $target, 'a vacuum of the catalog is no edit');

# Citus lists its tables in this catalog.
$source->query(<<'SQL');
CREATE TABLE other.pg_dist_partition (logicalrelid regclass, partmethod "char");
ALTER TABLE other.pg_dist_partition SET SCHEMA pg_catalog;
INSERT INTO pg_dist_partition VALUES ('other.sharded', 'h')
SQL
$host->fails(q{SELECT tandem.create_stream('c', '{other.sharded}', source => 'shop')},
	'0A000', qr/other\.sharded.*Citus/s, 'a table of Citus is refused');
is_in_sync($host, $source, $target, 'a plain table beside it is streamed');
$source->query(q{INSERT INTO pg_dist_partition VALUES ('item', 'n')});
ok($host->wait_for(q{SELECT error ~ 'public.item.*Citus' FROM tandem.destinations}),
	'one that Citus takes over later is named');
$host->fails(q{SELECT tandem.catch_up('s')},
	'0A000', qr/public\.item.*Citus/s, '... and fails catch_up');
$host->query(q{SELECT tandem.drop_stream('s')});
is(leftovers($source), '', 'nothing is left');

# A lookup table's changes move the rows of other tables.
my $routed = new_host($cluster, 'routed', <<'SQL');
CREATE TABLE shelf (id int PRIMARY KEY, store text);
CREATE TABLE box (id int PRIMARY KEY, shelf int);
INSERT INTO shelf VALUES (1, 'south');
INSERT INTO box VALUES (1, 1);
SQL
my $north = new_target($routed, $cluster, 'north');

$routed->query(<<'SQL');
SELECT tandem.alter_node('north', node_group => 'stores');
SELECT tandem.route_by_column('stores', '{shelf}', 'store'),
  tandem.route_by_parent('stores', '{box}', 'shelf', '{shelf}');
SELECT tandem.create_stream('s', '{box}', full_identity => true);
SELECT tandem.add_destination('s', 'north', workers => 1);
SELECT tandem.catch_up('s')
SQL
$ALTER =
  'ALTER PUBLICATION ' . $routed->query('SELECT publication FROM tandem.streams') . '_inputs';
$routed->query("BEGIN; $ALTER DROP TABLE shelf; UPDATE shelf SET store = 'north'; "
	  . "$ALTER ADD TABLE shelf; COMMIT");
$routed->query(q{SELECT tandem.catch_up('s')});
is($north->query('TABLE box'), '1|1', 'rows follow a parent that was unpublished for a moment');

done_testing();

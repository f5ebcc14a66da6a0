# Test how tables join and leave a stream, and that the source's tables can always be updated
# meanwhile.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(new_target);
use TandemTest::Streams qw(new_host is_in_sync leftovers);

my $cluster = new_cluster('main', wal_level => 'logical');
my $source = new_host($cluster, 'shop', <<'SQL');
CREATE TABLE item (id int PRIMARY KEY, n int);
CREATE TABLE sale (id int PRIMARY KEY, n int) PARTITION BY RANGE (id);
CREATE TABLE sale_1 PARTITION OF sale FOR VALUES FROM (0) TO (100);
CREATE TABLE keyless (n int);
CREATE TABLE deferred (n int PRIMARY KEY DEFERRABLE);
INSERT INTO item VALUES (1, 0);
INSERT INTO sale VALUES (1, 0);
INSERT INTO keyless VALUES (1); INSERT INTO deferred VALUES (1);
SQL
my $target = new_target($source, $cluster, 'mirror');

sub can_update
{
	my ($table, $name) = @_;

	return is($source->attempt("UPDATE $table SET n = n + 1")->{err}, '', $name);
}

like(
	$source->query(
		q{SELECT object FROM tandem.preflight('mirror', purpose => 'stream')
		    WHERE level = 'error' ORDER BY 1}
	),
	qr/\Apublic\.deferred\npublic\.keyless\z/,
	'preflight names the tables without an identity');
for my $table (qw(keyless deferred))
{
	$source->fails(
		"SELECT tandem.create_stream('s', '{item, $table}')",
		'55000',
		qr/public\.$table has no usable replica identity/,
		"table $table is refused");
	can_update($table, 'and can still be updated');
}
is(leftovers($source), '', 'a refused stream leaves nothing');

$source->query(q{SELECT tandem.create_stream('s', exclude => '{keyless, deferred}')});
$source->query(q{SELECT tandem.add_destination('s', 'mirror')});
$source->fails(
	q{SELECT tandem.alter_stream('s', add_tables => '{keyless}')},
	'55000',
	qr/replica identity/,
	'alter_stream refuses it too');
can_update('keyless', 'which does no harm either');
$source->query(
	q{SELECT tandem.alter_stream('s', add_tables => '{keyless, deferred}', full_identity => true)});
can_update($_, "with full_identity, table $_ can be updated") for qw(keyless deferred);
is_in_sync($source, $source, $target, 'added tables are copied, and followed');
$source->query(q{SELECT tandem.alter_stream('s', full_identity => false)});

$source->query(
	'CREATE TABLE sale_2 PARTITION OF sale FOR VALUES FROM (100) TO (200);
	 INSERT INTO sale VALUES (100, 0)'
);
$target->wait_for('SELECT count(*) FROM sale', 2);
$source->query('UPDATE sale SET id = id + 150 WHERE id = 1');
is_in_sync($source, $source, $target, 'a new partition arrives by itself');

$source->query('CREATE TABLE late (id int PRIMARY KEY, n int); INSERT INTO late VALUES (1, 0)');
is_in_sync($source, $source, $target, 'catch_up waits for a new table');

$source->query(
	'DROP TABLE late; CREATE TABLE late (id int PRIMARY KEY, n int); INSERT INTO late VALUES (2, 0)'
);
is_in_sync($source, $source, $target, 'a table that is made again is resynced');

$source->query(q{SELECT tandem.alter_stream('s', drop_tables => '{item}')});
$source->query(q{INSERT INTO item VALUES (2, 0); SELECT tandem.catch_up('s')});
is($target->query('SELECT count(*) FROM item'), 1, 'a dropped table is no longer followed');

# The update is of a row that the target has missed, and reaches it before any job can.
$source->query(
	q{SELECT tandem.pause_stream('s'); SELECT tandem.alter_stream('s', add_tables => '{item}')});
$source->query(q{UPDATE item SET n = 7 WHERE id = 2; SELECT tandem.resume_stream('s')});
is_in_sync($source, $source, $target, 'added again, it is resynced before it is followed');

$source->query('CREATE TABLE loose (n int); INSERT INTO loose VALUES (1)');
$source->fails(q{SELECT tandem.catch_up('s')},
	'55000', qr/public\.loose/, 'a new table without an identity is not passed over in silence');
ok($source->wait_for(q{SELECT error ~ 'left behind.*public.loose' FROM tandem.streams}),
	'the view names it too');
can_update('loose', 'it can be updated');
$source->query('ALTER TABLE loose ADD PRIMARY KEY (n)');
is_in_sync($source, $source, $target, 'and arrives once it has a key');

done_testing();

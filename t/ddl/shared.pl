# Test that a table which also holds other rows than the stream's follows only changes that add.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Routes  qw(routing_cluster new_store);
use TandemTest::Streams qw(new_host catch_up);

my $TABLES = <<'SQL';
CREATE TABLE t (id int PRIMARY KEY, s varchar(10), old int, n int CONSTRAINT small CHECK (n < 100));
CREATE INDEX by_s ON t (s);
CREATE TABLE doomed (id int PRIMARY KEY);
CREATE TABLE ours (id int PRIMARY KEY, old int);
SQL
my $source = new_host(routing_cluster(), 'shop', $TABLES . <<'SQL');
INSERT INTO t VALUES (1, 'ours', 1, 1);
INSERT INTO doomed VALUES (1);
SQL
my $target = new_store($source, 'office', 'office');

$target->query(
	$TABLES . q{INSERT INTO t VALUES (100, 'theirs', 7, 7); INSERT INTO doomed VALUES (100)});
$source->query(q{SELECT tandem.create_stream('s')});
$source->query(
	q{SELECT tandem.add_destination('s', 'office', if_exists => 'append', workers => 1)});

$source->query(<<'SQL');
ALTER TABLE t ADD added int DEFAULT 5;
CREATE INDEX by_added ON t (added);
INSERT INTO t VALUES (2, 'ours', 2, 2, 6);
SQL
catch_up($source);
is($target->query(q{SELECT id, added FROM t ORDER BY 1; SELECT to_regclass('by_added')}),
	"1|5\n2|6\n100|5\nby_added", 'a new column and a new index are followed');

$source->query(<<'SQL');
ALTER TABLE t DROP old, DROP CONSTRAINT small, ALTER s SET NOT NULL;
ALTER TABLE ours DROP old;
DROP INDEX by_s;
DROP TABLE doomed;
INSERT INTO t VALUES (3, 'ours');
SQL
catch_up($source);
is($target->query('SELECT id, old FROM t ORDER BY 1; TABLE doomed ORDER BY 1'),
	"1|1\n2|2\n3|\n100|7\n1\n100", 'a dropped column and a dropped table stay, and the rows go on');
is($target->query(<<'SQL'), "by_s|1\nt", 'so does all else that the other writers rely on');
SELECT to_regclass('by_s'), count(*) FROM pg_constraint WHERE conname = 'small';
BEGIN; INSERT INTO t (id) VALUES (101) RETURNING s IS NULL; ROLLBACK;
SQL
is( $target->query(
		q{SELECT count(*) FROM pg_attribute WHERE (attrelid, attname) = ('ours'::regclass, 'old')}),
	0,
	'a table that was empty is not shared');

my $id = 3;

for my $change ('t RENAME s TO label', 't ALTER label TYPE varchar(20)', 't RENAME TO u')
{
	my $table = $change =~ /TO u/ ? 'u' : 't';

	$id++;
	$source->query("ALTER TABLE $change; INSERT INTO $table VALUES ($id, 'ours')");
	$source->fails(
		q{SELECT tandem.catch_up('s')},
		'2BP01',
		qr/follows only changes that add.*Make the same change on the target/s,
		"ALTER TABLE $change is left to the user");
	$target->query("ALTER TABLE $change");
	catch_up($source);
	is($target->query("SELECT id, label FROM $table WHERE id >= $id ORDER BY 1"),
		"$id|ours\n100|theirs", '... and then the rows go on');
}

# Only a resync could give our rows their values, and that would delete the others.
$source->query('ALTER TABLE u ADD lot float8 DEFAULT random()');
$source->fails(
	q{SELECT tandem.catch_up('s', timeout => '20 s')}, '55000',
	qr/public\.u.*drop_tables/s, 'a change that needs a resync is refused');
is($target->query('SELECT label FROM u WHERE id = 100'), 'theirs', '... and the other rows stay');
$source->query(q{SELECT tandem.alter_stream('s', drop_tables => '{u}')});
$source->query(q{SELECT tandem.resume_stream('s')});
$source->query('INSERT INTO ours VALUES (1)');
catch_up($source);
is($target->query('TABLE ours'), 1, '... and its hint works');

done_testing();

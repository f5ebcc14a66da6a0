# Test ddl => 'stop'.  It notices every change of shape, makes none, and carries new tables.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Routes  qw(routing_cluster new_store stream_to);
use TandemTest::Streams qw(new_host catch_up wait_for_state is_in_sync);

my $source = new_host(routing_cluster(), 'shop', <<'SQL');
CREATE SCHEMA other;
CREATE TYPE mood AS ENUM ('sad', 'glad');
CREATE TABLE t (id serial PRIMARY KEY, a text DEFAULT 'a', b text DEFAULT 'b',
  price numeric(10, 2) DEFAULT 1.2345, mood mood DEFAULT 'sad',
  n int NOT NULL DEFAULT 1 CONSTRAINT small CHECK (n < 1000), last int DEFAULT 1);
CREATE TABLE events (id int PRIMARY KEY) PARTITION BY RANGE (id);
CREATE TABLE events_1 PARTITION OF events FOR VALUES FROM (0) TO (10);
CREATE TABLE events_2 (id int PRIMARY KEY);
CREATE TABLE named (id int PRIMARY KEY);
CREATE TABLE doomed (id int PRIMARY KEY);
INSERT INTO t DEFAULT VALUES;
INSERT INTO events VALUES (1);
INSERT INTO events_2 VALUES (11);
INSERT INTO named VALUES (1);
INSERT INTO doomed VALUES (7);
SQL
my $target = new_store($source, 'mirror', 'mirror');

stream_to($source, q{ddl => 'stop'}, $target);

my $ROW = 'INSERT INTO t DEFAULT VALUES';
my $WAITING =
  q{SELECT string_agg(statement, E';\n') FROM tandem.schema_changes WHERE status = 'waiting'};
my $STOPPED = qr/lacks a schema change.*Make the change there.*resume_stream/s;

# Each has a name, a change, and what is written after it.
my @changes = (
	[ 'a new column', 'ALTER TABLE t ADD added int DEFAULT 4', $ROW ],
	[ 'a dropped column', 'ALTER TABLE t DROP added' ],
	[ 'a last column that is made anew', 'ALTER TABLE t DROP last, ADD last int', $ROW ],
	[
		'columns that trade names',
		'ALTER TABLE t RENAME a TO c; ALTER TABLE t RENAME b TO a; ALTER TABLE t RENAME c TO b',
		$ROW
	],
	[ 'a wider type', 'ALTER TABLE t ALTER price TYPE numeric(12, 4)', $ROW ],
	[
		'a new label', q{ALTER TYPE mood ADD VALUE 'mad'},
		q{UPDATE t SET mood = 'mad' WHERE id = 1}
	],
	[ 'a renamed label', q{ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'} ],
	[
		'loosened constraints',
		'ALTER TABLE t DROP CONSTRAINT small, ALTER n DROP NOT NULL',
		'INSERT INTO t (n) VALUES (1000), (NULL)'
	],
	[ 'a new name', 'ALTER TABLE named SET SCHEMA other', 'INSERT INTO other.named VALUES (2)' ],
	[
		'an attached partition',
		'ALTER TABLE events ATTACH PARTITION events_2 FOR VALUES FROM (10) TO (20)'
	],
	[
		'a partition that is made anew',
		'DROP TABLE events_2;'
		  . 'CREATE TABLE events_2 PARTITION OF events FOR VALUES FROM (10) TO (30)',
		'INSERT INTO events VALUES (25)'
	],
	[ 'a dropped partition', 'DROP TABLE events_1' ]);

for my $i (0 .. $#changes)
{
	my ($name, $change, $write) = @{ $changes[$i] };

	$source->query("BEGIN; $change; COMMIT;" . ($write // ''));
	$source->fails(q{SELECT tandem.catch_up('s')},
		'55000', $STOPPED, "$name: the destination stops");

	# Either the migration itself or the statements that are shown will do.
	$target->query($i % 2 ? $source->query($WAITING) : $change);
	$source->query(q{SELECT tandem.resume_stream('s')});
	is_in_sync($source, $source, $target, '... and goes on once the target has the change');
}

$source->query(<<'SQL');
CREATE INDEX unfollowed ON t (a);
CREATE TABLE fresh (id int PRIMARY KEY, n int CONSTRAINT positive CHECK (n > 0));
CREATE TABLE events_3 PARTITION OF events DEFAULT;
INSERT INTO fresh VALUES (1, 1);
INSERT INTO events VALUES (100);
ALTER TABLE t ALTER n TYPE int USING n * 100;
SQL
is_in_sync($source, $source, $target, 'new tables and rewritten values are carried');
is( $target->query(
		q{SELECT to_regclass('unfollowed'), count(*) FROM pg_constraint WHERE conname = 'positive'}
	),
	'|1',
	'... the tables in full, and nothing else');
$source->query('DROP TABLE doomed');
catch_up($source);
is($target->query(q{SELECT to_regclass('doomed')}), 'doomed', 'a dropped table stays');
$source->query('CREATE TABLE doomed (id int PRIMARY KEY); INSERT INTO doomed VALUES (1)');
is_in_sync($source, $source, $target, '... and takes the rows of a new one of its name');

$source->query("ALTER TABLE t RENAME a TO renamed; $ROW");
wait_for_state($source, $target, 'stopped');
$source->query(q{SELECT tandem.resume_stream('s')});
$source->fails(q{SELECT tandem.catch_up('s')}, '55000', $STOPPED, 'to resume is not enough');
$source->query(q{SELECT tandem.alter_stream('s', ddl => 'follow')});
$source->query(q{SELECT tandem.resume_stream('s')});
is_in_sync($source, $source, $target, 'the other way out is to follow');
is($source->query(q{SELECT * FROM tandem.compare_schema('mirror')}) . $source->query($WAITING),
	'', '... which also makes up for what was not followed');

$source->query(q{SELECT tandem.alter_stream('s', ddl => 'stop')});
$source->query('ALTER TABLE t ADD again int');
$source->fails(q{SELECT tandem.catch_up('s')}, '55000', $STOPPED, 'a stream can stop following');

done_testing();

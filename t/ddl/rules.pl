# Test that the rules for collisions and errors stay with their tables when those are renamed.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Routes  qw(routing_cluster new_store stream_to);
use TandemTest::Streams qw(new_host catch_up);

my $source = new_host(routing_cluster(), 'shop', <<'SQL');
CREATE TABLE a (id int PRIMARY KEY, s text);
CREATE TABLE b (LIKE a INCLUDING ALL);
CREATE TABLE checked (LIKE a INCLUDING ALL);
CREATE TABLE parted (LIKE a INCLUDING ALL) PARTITION BY RANGE (id);
CREATE TABLE part PARTITION OF parted DEFAULT;
SQL
my @targets = map { new_store($source, $_, $_) } qw(early late);

stream_to($source, 'tables => NULL', @targets);
$source->query($_) for split /\n/, <<'SQL';
SELECT tandem.on_collision('s', tables => '{a,parted}', duplicate_insert => 'overwrite')
SELECT tandem.on_collision('s', tables => '{b}', duplicate_insert => 'skip')
SELECT tandem.on_error('s', 'skip_change', '23514', tables => '{checked}')
SQL
$_->query(<<'SQL') for @targets;
INSERT INTO a SELECT generate_series(1, 3), 'theirs';
INSERT INTO b TABLE a;
INSERT INTO parted TABLE a;
ALTER TABLE checked ADD CHECK (id > 1);
SQL

my $RULES = q{SELECT table_name, action FROM tandem.rules ORDER BY table_name COLLATE "C"};

# One destination comes to the renames long after the other.
$source->query(q{SELECT tandem.pause_stream('s', 'late')});
$source->query(<<'SQL');
BEGIN;
ALTER TABLE a RENAME TO c;
ALTER TABLE b RENAME TO a;
ALTER TABLE c RENAME TO b;
CREATE SCHEMA "Else";
ALTER TABLE checked SET SCHEMA "Else";
ALTER TABLE parted RENAME TO tree;
COMMIT;
SQL
$source->query(q{SELECT tandem.catch_up('s', 'early')});
$source->query(<<'SQL');
INSERT INTO a VALUES (1, 'ours');
INSERT INTO b VALUES (1, 'ours');
INSERT INTO tree VALUES (1, 'ours');
INSERT INTO "Else".checked VALUES (1, 'ours'), (2, 'ours');
SQL
$source->query(q{SELECT tandem.resume_stream('s')});
catch_up($source);
is( $source->query($RULES),
	qq{"Else".checked|skip_change\npublic.a|skip\npublic.b|overwrite\npublic.tree|overwrite},
	'the rules have the new names');
is( $_->query(
			'SELECT a.s, b.s, tree.s, ARRAY(SELECT id FROM "Else".checked)'
		  . ' FROM a JOIN b USING (id) JOIN tree USING (id) WHERE id = 1'),
	'theirs|ours|ours|{2}',
	'each has applied to its own table on ' . $_->name) for @targets;

# Rows from before a rename may be applied after it.
$source->query(q{SELECT tandem.pause_stream('s')});
$source->query(<<'SQL');
INSERT INTO a VALUES (2, 'ours');
INSERT INTO b VALUES (2, 'ours');
INSERT INTO tree VALUES (2, 'ours');
ALTER TABLE a RENAME TO c;
ALTER TABLE b RENAME TO a;
ALTER TABLE c RENAME TO b;
ALTER TABLE tree RENAME TO parted;
INSERT INTO a VALUES (3, 'ours');
INSERT INTO b VALUES (3, 'ours');
INSERT INTO parted VALUES (3, 'ours');
SQL
$source->query(q{SELECT tandem.resume_stream('s')});
catch_up($source);
is( $targets[0]->query(
		'SELECT a.s, b.s, p.s FROM a JOIN b USING (id) JOIN parted p USING (id) WHERE id > 1'),
	"ours|theirs|ours\nours|theirs|ours",
	'so it has on both sides of a rename in a backlog');

$source->query('DROP TABLE b; CREATE TABLE b (id int PRIMARY KEY, s text)');
catch_up($source);
$source->query('ALTER TABLE b RENAME TO d');
catch_up($source);
like($source->query($RULES),
	qr/^public\.d[|]skip$/m, 'a table that takes a dropped one\'s name gets its rule');

done_testing();

# Test that a load leaves no constraint marked valid that its rows violate, and that excluded
# columns do not keep a NOT NULL constraint.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(new_target copy_to);
use TandemTest::Streams qw(new_host);

my $cluster = new_cluster('main', wal_level => 'logical');
my $TABLES = <<'SQL';
CREATE TABLE parent (id int PRIMARY KEY, code varchar(5) COLLATE "C", UNIQUE (id, code));
CREATE TABLE child (id int PRIMARY KEY, parent int REFERENCES parent, code text COLLATE "POSIX");
CREATE TABLE tree (id int PRIMARY KEY, parent int REFERENCES parent) PARTITION BY RANGE (id);
CREATE TABLE leaf PARTITION OF tree DEFAULT;
SQL
my $source = new_host($cluster, 'source', $TABLES . <<'SQL');
INSERT INTO parent VALUES (1, 'a'), (2, 'b');
INSERT INTO child VALUES (1, 1, 'a'), (2, NULL, NULL);
INSERT INTO tree VALUES (1, 1);
SQL
my $INVALID =
  q{SELECT string_agg(DISTINCT conname, ' ' ORDER BY conname)
      FROM pg_constraint WHERE NOT convalidated};

my $target = new_target($source, $cluster, 'partial', $TABLES . <<'SQL');
INSERT INTO parent VALUES (1, 'a');
ALTER TABLE child ADD CONSTRAINT entire FOREIGN KEY (parent, code)
  REFERENCES parent (id, code) MATCH FULL;
COMMENT ON CONSTRAINT entire ON child IS 'stays';
SQL
copy_to($source, $target, q{'{child, tree}'});
is($target->query($INVALID), '', 'keys that the rows satisfy stay valid');

$source->query('INSERT INTO child VALUES (3, 1, NULL)');
like(
	copy_to($source, $target, q{'{child, tree}', if_exists => 'truncate'}),
	qr/WARNING: .*key entire .* is now NOT VALID/,
	'one that they break is named');
is( $target->query(
		"$INVALID; SELECT obj_description(oid) FROM pg_constraint WHERE conname = 'entire'"),
	"entire\nstays",
	'... and is NOT VALID, with its comment');

$source->query('INSERT INTO child VALUES (4, 2, NULL); INSERT INTO tree VALUES (2, 2)');
copy_to($source, $target, q{'{child, tree}', if_exists => 'truncate'});
is( $target->query($INVALID),
	'child_parent_fkey entire tree_parent_fkey',
	'so is one to a table that is not copied, of a partitioned table too');
$target->fails(
	'INSERT INTO tree VALUES (9, 9)', '23503',
	qr/tree_parent_fkey/, '... and it still checks new rows');

$target = new_target($source, $cluster, 'keyless', 'CREATE TABLE parent (id int, code text)');
$source->fails(
	q{SELECT tandem.copy('keyless', '{child}')},
	'42830',
	qr/lacks the key/,
	'a new foreign key needs a key to refer to');

$source->query(
	'CREATE ROLE loader LOGIN; ALTER ROLE loader SET session_replication_role = replica');
$target = new_database($cluster, 'borrowed', 'OWNER loader');
$target->query($TABLES . 'GRANT ALL ON parent, child TO loader');
$source->add_node(borrowed => $target->with(user => 'loader'));
$source->fails(
	q{SELECT tandem.copy('borrowed', '{child}')},
	'42501',
	qr/cannot make it NOT VALID/,
	'a role that could not own up to orphans is refused');
copy_to($source, $target, q{'{parent, child}'});
is($target->query('SELECT count(*) FROM child'), 4, '... unless the key is sure to hold');

SKIP:
{
	skip 'there are no temporal keys before 18', 2 if $cluster->pg_version < 18;

	my $periods = <<'SQL';
CREATE TABLE lease (id int4range, during int4range, PRIMARY KEY (id, during WITHOUT OVERLAPS));
CREATE TABLE stay (id int4range, during int4range);
INSERT INTO lease VALUES ('[1,2)', '[0,5)'), ('[1,2)', '[5,10)');
SQL
	$source->query($periods . q{INSERT INTO stay VALUES ('[1,2)', '[3,8)')});
	$target = new_target($source, $cluster, 'temporal',
		$periods
		  . 'ALTER TABLE stay ADD CONSTRAINT within FOREIGN KEY (id, PERIOD during)
		       REFERENCES lease'
	);
	copy_to($source, $target, q{'{stay}'});
	is($target->query($INVALID), '', 'a period may be covered by several rows');
	$source->query(q{UPDATE stay SET during = '[3,12)'});
	copy_to($source, $target, q{'{stay}', if_exists => 'truncate'});
	is($target->query($INVALID), 'within', '... but must be covered whole');
	$source->query('DROP TABLE stay, lease');
}

# Large enough to be cut into ranges, with the two rows that conflict at its ends.
$source->query(
	q{CREATE TABLE seat AS SELECT n % 40000 AS place, repeat('x', 500) AS note
	    FROM generate_series(0, 40000) n}
);
$target = new_target($source, $cluster, 'deferred',
	'CREATE TABLE seat (place int UNIQUE DEFERRABLE, note text)');
$source->fails(
	q{SELECT tandem.copy('deferred', '{seat}', workers => 4)}, '23505',
	qr/seat_place_key/, 'a deferrable key is enforced');
is($target->query('SELECT count(*) FROM seat'), 0, '... before any of the rows is committed');
$source->query('DELETE FROM seat WHERE place = 0 OR place > 10');
copy_to($source, $target, q{'{seat}', if_exists => 'truncate'});
is($target->query('SELECT count(*) FROM seat'), 10, '... and takes rows that do not conflict');

$target = new_target($source, $cluster, 'demanding',
	q{CREATE TABLE seat (place int, note text, added int NOT NULL);
	  INSERT INTO seat VALUES (0, '', 0)}
);
$source->fails(
	q{SELECT tandem.copy('demanding', '{seat}', if_exists => 'truncate')},
	'23502',
	qr/"added" .* gets no values/,
	'a column that must have a value is refused');
is($target->query('SELECT count(*) FROM seat'), 1, '... before the table is emptied');

# The one worker loads the larger table first, and fails on the other.
$source->query('CREATE TABLE refused AS SELECT 1 AS id');
$target = new_target($source, $cluster, 'appended',
	'CREATE TABLE seat (place int, note text); CREATE TABLE refused (id int CHECK (id < 0))');

my $APPEND =
  q{SELECT tandem.copy('appended', '{seat, refused}', if_exists => 'append', workers => 1)};

$source->query('DELETE FROM tandem.durations');
$source->fails($APPEND, '23514', qr/refused/, 'an append fails part of the way');
$target->query('ALTER TABLE refused DROP CONSTRAINT refused_id_check');
$source->fails(
	$APPEND, '55000',
	qr/public\.seat .* would get rows twice/,
	'... and cannot be repeated where no key would stop it');
copy_to($source, $target, q{'{refused}', if_exists => 'append'});
is($target->query('SELECT count(*) FROM seat; TABLE refused'),
	"10\n1", '... but the rest can be appended');

# The other end: a resync deletes a row that only a table of the target's own refers to.
$target = new_target($source, $cluster, 'followed');
$source->query(
	q{SELECT tandem.create_stream('s', '{parent}'); SELECT tandem.add_destination('s', 'followed')}
);
$target->query(
	q{INSERT INTO parent VALUES (3, 'c');
	  CREATE TABLE own (parent int REFERENCES parent); INSERT INTO own VALUES (3)}
);
$source->query(q{SELECT tandem.resync('s', 'followed')});
is($target->query("$INVALID; TABLE own"),
	"own_parent_fkey\n3", 'a key whose parent row a resync deletes is NOT VALID');
$source->query(q{SELECT tandem.drop_stream('s')});

my $people = new_host($cluster, 'people', <<'SQL');
CREATE TABLE person (id int PRIMARY KEY, ssn text NOT NULL,
  number int GENERATED BY DEFAULT AS IDENTITY, late text);
CREATE TABLE employee (PRIMARY KEY (id)) INHERITS (person);
CREATE TABLE vehicle (id int PRIMARY KEY, plate text NOT NULL);
CREATE TABLE car (PRIMARY KEY (id)) INHERITS (vehicle);
CREATE TABLE lorry (PRIMARY KEY (id)) INHERITS (vehicle);
CREATE TABLE visit (id int PRIMARY KEY, note text NOT NULL) PARTITION BY RANGE (id);
CREATE TABLE any_visit PARTITION OF visit DEFAULT;
CREATE TABLE card (pan text PRIMARY KEY, id int NOT NULL UNIQUE);
INSERT INTO employee VALUES (1, 'secret', 1, 'secret');
INSERT INTO car VALUES (1, 'secret');
INSERT INTO visit VALUES (1, 'secret');
INSERT INTO card VALUES ('secret', 1);
SELECT tandem.map_table('g', 'person', exclude_columns => '{ssn, late, number}'),
  tandem.map_table('g', 'car', exclude_columns => '{plate}'),
  tandem.map_table('g', 'visit', exclude_columns => '{note}'),
    tandem.map_table('g', 'card', exclude_columns => '{pan}', key_columns => '{id}');
SQL
$people->query('ALTER TABLE person ADD NOT NULL late NOT VALID') if $cluster->pg_version >= 18;
$target = new_target($people, $cluster, 'masked');
$people->query(q{SELECT tandem.alter_node('masked', node_group => 'g')});
like(
	copy_to($people, $target),
	qr/card_pkey .* is left out: one of its columns/,
	'a primary key on an excluded column is left out');
is($target->query('SELECT id, ssn, late FROM employee; TABLE car; TABLE visit; TABLE card'),
	"1||\n1|\n1|\n|1", 'excluded columns are null, whatever made them NOT NULL');
is($target->query('INSERT INTO person (id) VALUES (2) RETURNING id'), 2, '... in later rows too');
$target->fails(
	'INSERT INTO lorry VALUES (2)', '23502',
	qr/plate/, 'a sibling that gets the column still insists on it');

$people->query(<<'SQL');
ALTER TABLE lorry ADD axles int NOT NULL DEFAULT 2, ADD number int GENERATED ALWAYS AS IDENTITY;
INSERT INTO lorry VALUES (3, 'public', 5);
SQL
$target = new_target($people, $cluster, 'later');
$people->query(q{SELECT tandem.alter_node('later', node_group => 'g')});
copy_to($people, $target);
is($target->query('TABLE lorry'),
	'3|public||', 'a withheld column gets no value from a default or an identity');

done_testing();

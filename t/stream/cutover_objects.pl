# Test that a cutover brings what a stream does not carry (large objects, unlogged tables,
# materialized views and extensions' configuration), keeps the target's own objects, and changes
# nothing if it is refused.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(new_target);
use TandemTest::Streams qw(new_host);

my $cluster = new_cluster('main', wal_level => 'logical', timezone => 'America/New_York');

# No extension of contrib has a configuration table, so one is given what its script would have
# made.
my $EXTENSION = <<'SQL';
CREATE EXTENSION tcn;
CREATE TABLE settings (name text PRIMARY KEY, value text, built_in bool DEFAULT false);
INSERT INTO settings VALUES ('stock', current_database(), true);
ALTER EXTENSION tcn ADD TABLE settings;
UPDATE pg_extension SET extconfig = ARRAY['settings'::regclass::oid],
  extcondition = '{WHERE NOT built_in}' WHERE extname = 'tcn';
SQL
my $source = new_host($cluster, 'source', $EXTENSION . <<'SQL');
CREATE ROLE analyst;
CREATE ROLE reader;
INSERT INTO settings VALUES ('kept', 'a'), ('changed', 'b'), ('gone', 'c');
CREATE UNLOGGED TABLE cache (id serial PRIMARY KEY);
CREATE TABLE sale (id serial PRIMARY KEY, at timestamptz);
INSERT INTO sale (at) VALUES ('2024-01-01 21:00'), ('2024-01-01 22:00');
GRANT SELECT ON sale TO analyst;
ALTER TABLE sale ENABLE ROW LEVEL SECURITY;
CREATE POLICY odd ON sale USING (id % 2 = 1);
CREATE MATERIALIZED VIEW daily AS SELECT at::date AS day, count(*) FROM sale GROUP BY 1;
ALTER MATERIALIZED VIEW daily OWNER TO analyst;
SELECT lo_from_bytea(7001, 'goes'), lo_from_bytea(7002, 'old');
SQL
my $target = new_target($source, $cluster, 'target', $EXTENSION);
my $CUTOVER = q{SELECT tandem.cutover('s', 'target')};
my $OBJECTS = q{SELECT string_agg(oid || ':' || encode(lo_get(oid), 'escape'), ' ' ORDER BY oid)
      FROM pg_largeobject_metadata};
my $STATE = "$OBJECTS;
   TABLE daily;
   TABLE cache;
   TABLE settings ORDER BY 1; SELECT last_value FROM sale_id_seq";

$source->query('ALTER DEFAULT PRIVILEGES GRANT SELECT ON LARGE OBJECTS TO reader')
  if $cluster->pg_version >= 18;
$source->query(q{SELECT tandem.create_stream('s'); SELECT tandem.add_destination('s', 'target')});
is($target->query('TABLE daily'),
	'2024-01-01|1',
	'a copy refreshes a view in the node\'s time zone, and under its owner\'s policy');

$source->query(<<'SQL');
UPDATE settings SET value = 'new' WHERE name = 'changed';
DELETE FROM settings WHERE name = 'gone';
INSERT INTO settings VALUES ('added', 'd');
INSERT INTO cache DEFAULT VALUES;
INSERT INTO sale (at) VALUES ('2024-01-01 23:00');
SELECT lo_unlink(7001), lo_put(7002, 0, 'new'), lo_from_bytea(7003, 'secret'),
  lo_from_bytea(7004, 'passed on');
REVOKE ALL ON LARGE OBJECT 7003, 7004 FROM reader;
GRANT SELECT ON LARGE OBJECT 7004 TO analyst WITH GRANT OPTION;
SET ROLE analyst;
GRANT SELECT ON LARGE OBJECT 7004 TO reader;
SQL
$target->query(
	q{SELECT lo_from_bytea(7003, 'mine'), lo_from_bytea(8000, 'own');
	  UPDATE sale SET at = NULL WHERE id = 2}
);

my $before = $target->query($STATE);

$source->fails(
	$CUTOVER, '22000',
	qr/1 changed in 1 of 1 tables/,
	'rows that differ refuse a cutover');
$target->query(q{UPDATE sale SET at = '2024-01-01 22:00' WHERE id = 2});
$source->fails(
	$CUTOVER, '42710',
	qr/large object 7003 .* not the source's/,
	'so does an object of the target\'s own under an OID of the source\'s');
is($target->query($STATE), $before, '... and neither has changed anything');

$target->query('SELECT lo_unlink(7003); REVOKE SELECT ON sale FROM analyst');
$source->fails(q{SELECT tandem.cutover('s', 'target', accept_definitions => true)},
	'42501', qr/table sale/, 'a view that cannot be refreshed fails it');
is( $target->query($OBJECTS),
	'7001:goes 7002:old 8000:own',
	'... and the large objects are as they were');
$target->query('GRANT SELECT ON sale TO analyst');

my $result = $source->attempt($CUTOVER);

ok($result->{ok}, 'then it works') or diag($result->{err});
is( $target->query($OBJECTS),
	'7002:new 7003:secret 7004:passed on 8000:own',
	'our large objects follow the source, and the target keeps its own');
like($result->{err}, qr/keeps the large objects that only it has: 1/, '... with a warning');

my $GRANTS = <<'SQL';
SELECT oid, grantor::regrole, grantee::regrole, privilege_type, is_grantable
  FROM pg_largeobject_metadata, aclexplode(coalesce(lomacl, acldefault('L', lomowner)))
    WHERE oid < 8000 ORDER BY 1, 2, 3, 4
SQL
is( $target->query($GRANTS),
	$source->query($GRANTS),
	'... and they have the source\'s grants and grantors, and no others');
is( $target->query('SELECT name, value FROM settings ORDER BY 1'),
	"added|d\nchanged|new\nkept|a\nstock|target",
	'the extension has the source\'s configuration, and its own built-in rows');
is($target->query('INSERT INTO cache DEFAULT VALUES; TABLE cache ORDER BY 1'),
	"1\n2", 'an unlogged table has its rows, and its sequence');
is($target->query('TABLE daily'), '2024-01-01|2', 'the view is refreshed as the copy did it');

# Configuration rows that were there before an append are somebody else's.
my $shared = new_target($source, $cluster, 'shared',
	$EXTENSION . q{INSERT INTO settings VALUES ('theirs', 'x')});

$source->query(
	q{SELECT tandem.add_destination('s', 'shared', if_exists => 'append');
	  INSERT INTO cache VALUES (5)}
);
$source->fails(
	q{SELECT tandem.cutover('s', 'shared')},
	'22000',
	qr/public\.settings also holds/,
	'a shared configuration table cannot be verified');
like(
	$source->attempt(q{SELECT tandem.cutover('s', 'shared', verify => false)})->{err},
	qr/WARNING: .*changes of table public\.settings are left out/,
	'... and is named if that is not asked for');
is( $shared->query(q{SELECT value FROM settings WHERE name = 'theirs'; SELECT max(id) FROM cache}),
	"x\n5", '... and keeps its rows, while the others are repaired');

# More objects than one transaction takes.
my $many = new_target($source, $cluster, 'many', $EXTENSION);

$source->query(<<'SQL');
SELECT count(lo_from_bytea(n, 'a')) FROM generate_series(10000, 10600) n;
SELECT tandem.add_destination('s', 'many');
SELECT count(lo_unlink(n)), count(lo_from_bytea(n + 1000, 'b'))
  FROM generate_series(10000, 10600) n;
SELECT tandem.cutover('s', 'many');
SQL
is($many->query($OBJECTS), $source->query($OBJECTS), 'hundreds of large objects come and go');

done_testing();

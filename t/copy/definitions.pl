# Test the definitions that take more than running the statements of pg_dump: existing schemas,
# default privileges, missing collations and libraries, partition trees and foreign tables.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(new_target copy_to is_untouched);
use TandemTest::Streams qw(new_host);

my $cluster = new_cluster('main');
my $source = new_host($cluster, 'source', <<'SQL');
CREATE ROLE keeper;
CREATE ROLE reader;
CREATE SCHEMA sales AUTHORIZATION keeper;
COMMENT ON SCHEMA sales IS 'of the shop';
CREATE TABLE sales.sale AS SELECT 1 AS id;
CREATE FUNCTION sales.total() RETURNS int RETURN 1;
GRANT USAGE ON SCHEMA sales TO reader;
REVOKE EXECUTE ON FUNCTION sales.total FROM PUBLIC;
SQL

my $target = new_target($source, $cluster, 'prepared', 'CREATE SCHEMA sales');
unlike(copy_to($source, $target), qr/WARNING/, 'an empty schema is worth no warning');
same_data(
	$source, $target,
	definitions => 1,
	name => '... and gets the source\'s owner, grants and comment');

$target = new_target($source, $cluster, 'inhabited',
	'CREATE SCHEMA sales; CREATE FUNCTION sales.total() RETURNS int RETURN 1');

my $said = copy_to($source, $target);

like(
	$said,
	qr/schema sales .* lack USAGE for reader, ownership by keeper$/m,
	'one that is in use is told what it lacks');
like(
	$said,
	qr/function sales\.total\(\) .* lack the revocation of EXECUTE from PUBLIC/,
	'... and so is any other object');
is($target->query(q{SELECT nspowner::regrole, nspacl FROM pg_namespace WHERE nspname = 'sales'}),
	'postgres|', '... and stays as it was');
like(
	copy_to($source, $target, q{'{sales.sale}', if_exists => 'truncate'}),
	qr/schema sales .* lack USAGE for reader/,
	'... also when no schema is dumped');

$source->query(<<'SQL');
ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO reader;
ALTER DEFAULT PRIVILEGES IN SCHEMA sales GRANT USAGE ON SEQUENCES TO reader;
ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC;
SQL
$target = new_target($source, $cluster, 'defaults');
copy_to($source, $target);
$target->query('ALTER DEFAULT PRIVILEGES GRANT INSERT ON TABLES TO keeper');
$source->query(<<'SQL');
CREATE TABLE sales.secret (id serial, number int GENERATED ALWAYS AS IDENTITY);
CREATE FUNCTION sales.open() RETURNS int RETURN 1;
CREATE FUNCTION sales.closed() RETURNS int RETURN 1;
GRANT EXECUTE ON FUNCTION sales.open TO PUBLIC;
CREATE TABLE sales.shown (id int DEFAULT sales.open() + sales.closed());
REVOKE ALL ON sales.secret, sales.secret_id_seq, sales.secret_number_seq FROM reader;
SQL
copy_to($source, $target, q{'{sales.secret, sales.shown}'});
is( $target->query(
		q{SELECT relname FROM pg_class, aclexplode(relacl) WHERE grantee = 'reader'::regrole}),
	'shown',
	'default privileges that were copied give back nothing that was revoked');
is( $target->query(
		q{SELECT has_function_privilege('reader', 'sales.open()', 'EXECUTE'),
		    has_function_privilege('reader', 'sales.closed()', 'EXECUTE')}
	),
	't|f',
	'... and take away nothing that was granted');
is($target->query(q{SELECT has_table_privilege('keeper', 'sales.secret', 'INSERT')}),
	't', '... while the target\'s own apply');

$target =
  new_target($source, $cluster, 'typed', 'CREATE SCHEMA sales; CREATE DOMAIN sales.sale AS int');
$source->fails(
	q{SELECT tandem.copy('typed')},
	'42710',
	qr/sales\.sale .* a type of that name/,
	'a type in a table\'s place is refused');

# Both databases are on one machine, so the source is given what that lacks.
$target = new_target($source, $cluster, 'lacking');
$source->query(<<'SQL');
CREATE COLLATION pg_catalog.rare (locale = 'C');
CREATE TABLE sorted (name text COLLATE rare);
SQL
$source->fails(
	q{SELECT tandem.copy('lacking')},
	'42704',
	qr/collation rare does not exist/,
	'so is a missing collation');
$source->query(<<'SQL');
DROP TABLE sorted;
DROP COLLATION rare;
CREATE FUNCTION native() RETURNS trigger
  LANGUAGE c AS '$libdir/tcn', 'triggered_change_notification';
UPDATE pg_proc SET probin = '$libdir/rare' WHERE proname = 'native';
SQL
$source->fails(
	q{SELECT tandem.copy('lacking')},
	'58P01',
	qr/function public\.native\(\) cannot be created/,
	'... and a missing library');
ok(is_untouched($target), '... before anything is written');

my $ROOT =
  'CREATE TABLE root (a int, b int, PRIMARY KEY (a, b)) PARTITION BY LIST (a);
   CREATE INDEX by_b ON root (b);';
my $trees = new_host($cluster, 'trees', $ROOT . <<'SQL');
CREATE TABLE branch PARTITION OF root FOR VALUES IN (1) PARTITION BY LIST (b);
CREATE TABLE twig PARTITION OF branch DEFAULT;
INSERT INTO root VALUES (1, 1);
SQL
$target = new_target($trees, $cluster, 'rooted', $ROOT);
copy_to($trees, $target);
same_data(
	$trees, $target,
	definitions => 1,
	name => 'a partitioned partition joins a parent that is there');

# The wrapper has no handler, so nothing can read its tables.
$trees->query(<<'SQL');
CREATE FOREIGN DATA WRAPPER nowhere;
CREATE SERVER far FOREIGN DATA WRAPPER nowhere;
CREATE TABLE event (id int) PARTITION BY RANGE (id);
CREATE TABLE recent PARTITION OF event FOR VALUES FROM (100) TO (200);
CREATE FOREIGN TABLE archived PARTITION OF event FOR VALUES FROM (0) TO (100) SERVER far;
CREATE TABLE elder AS SELECT 1 AS id;
CREATE FOREIGN TABLE heir () INHERITS (elder) SERVER far;
INSERT INTO recent VALUES (101);
SQL
$target = new_target($trees, $cluster, 'federated');
copy_to($trees, $target);
is( $target->query(
		q{TABLE recent;
		  TABLE ONLY elder;
		  SELECT count(*) FROM pg_inherits JOIN pg_foreign_table ON ftrelid = inhrelid}
	),
	"101\n1\n2",
	'a copy reads no foreign partition or child');
is($target->query(q{SELECT count(*) FROM pg_stats WHERE tablename = 'recent'}),
	1, '... and the other partitions have their statistics');
$target = new_target($trees, $cluster, 'local_only');
like(
	copy_to($trees, $target, q{'{event}'}),
	qr/foreign table public\.archived is left out/,
	'one that is left out of a selected table is named');

$source = new_host($cluster, 'late', 'CREATE TABLE document AS SELECT 0::oid AS content');
$target = new_target($source, $cluster, 'resumed',
	'CREATE TABLE document (content oid CHECK (content <> 0)); SELECT lo_create(6000)');
$source->fails(
	q{SELECT tandem.copy('resumed')}, '23514',
	qr/document/, 'a copy of a database without large objects fails');
$source->query(q{UPDATE document SET content = lo_from_bytea(5000, 'first')});
$source->query('SELECT tandem.resume(1)');
is($target->query(q{SELECT encode(lo_get(content) || lo_get(6000), 'escape') FROM document}),
	'first', '... and is resumed with the first that came since, beside the target\'s own');

done_testing();

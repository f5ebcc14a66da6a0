# Test a copy whose role on the target is not a superuser.  An object that the role may not create
# must be found before the first write.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(copy_to is_untouched);
use TandemTest::Streams qw(new_host);

my $cluster = new_cluster('main');
my $source = new_host($cluster, 'source', <<'SQL');
CREATE ROLE app;
CREATE ROLE lead;
CREATE ROLE reader;
CREATE ROLE mover LOGIN IN ROLE app;
GRANT CREATE ON DATABASE source TO app;
CREATE SCHEMA shop AUTHORIZATION app;
GRANT USAGE ON SCHEMA shop TO lead;
CREATE TABLE shop.item AS SELECT 1 AS id;
ALTER TABLE shop.item OWNER TO app;
SQL
my $target = new_database($cluster, 'target', 'OWNER app');

$source->add_node(target => $target->with(user => 'mover'));

# Each is made in a schema of its own, which is dropped again.
my @cases = (
	[
		'a function in C',
		q{CREATE FUNCTION odd.f() RETURNS trigger
		    LANGUAGE c AS '$libdir/tcn', 'triggered_change_notification'},
		qr/function odd\.f\(\)/
	],
	[
		'a leakproof function',
		'CREATE FUNCTION odd.f() RETURNS int LEAKPROOF RETURN 1',
		qr/leakproof/
	],
	[
		'a superuser\'s setting',
		'CREATE FUNCTION odd.f() RETURNS int SET log_statement = none RETURN 1',
		qr/log_statement/
	],
	[
		'an internal aggregate',
		'CREATE AGGREGATE odd.a(bigint) (sfunc = int8_avg_accum, stype = internal,
		   finalfunc = numeric_poly_avg)',
		qr/aggregate odd\.a/
	],
	[
		'an operator family',
		'CREATE OPERATOR FAMILY odd.few USING btree',
		qr/operator family odd\.few/
	],
	[
		'an untrusted extension',
		'CREATE EXTENSION pg_buffercache SCHEMA odd',
		qr/extension pg_buffercache/
	],
	[
		'a cast of built-in types',
		'CREATE FUNCTION odd.f(point) RETURNS bool RETURN true;
		 CREATE CAST (point AS bool) WITH FUNCTION odd.f',
		qr/cast/
	]);

for my $case (@cases)
{
	my ($name, $sql, $pattern) = @$case;

	$source->query("CREATE SCHEMA odd; $sql");
	$source->fails(
		q{SELECT tandem.copy('target', owners => false)},
		'42501',
		qr/$pattern.*Have a superuser/s,
		"$name is refused");
	$source->query('DROP SCHEMA odd CASCADE');
}

$source->query('ALTER DEFAULT PRIVILEGES FOR ROLE lead GRANT SELECT ON TABLES TO reader');
$source->fails(
	q{SELECT tandem.copy('target')},
	'42501',
	qr/cannot set default privileges for role lead/,
	'so are a stranger\'s default privileges');
$source->query(<<'SQL');
ALTER DEFAULT PRIVILEGES FOR ROLE lead REVOKE SELECT ON TABLES FROM reader;
GRANT SELECT ON shop.item TO lead WITH GRANT OPTION;
SET ROLE lead;
GRANT SELECT ON shop.item TO reader;
SQL
$source->fails(
	q{SELECT tandem.copy('target')},
	'42501',
	qr/cannot pass grants on as role lead/,
	'... and a grant that a stranger passed on');
$source->query('GRANT lead TO mover');

SKIP:
{
	skip 'memberships have no SET option before 16', 1 if $cluster->pg_version < 16;
	$source->query('GRANT app TO mover WITH SET FALSE');
	$source->fails(
		q{SELECT tandem.copy('target')},
		'42501',
		qr/cannot give objects to role app.*SET/s,
		'an owner that the role cannot become is refused');
	$source->query('GRANT app TO mover WITH SET TRUE');
}
ok(is_untouched($target), 'none of that has left anything');

$source->query(<<'SQL');
ALTER ROLE app SUPERUSER;
SET ROLE app;
CREATE EXTENSION tcn SCHEMA shop;
CREATE FUNCTION shop.watch() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN END';
CREATE EVENT TRIGGER watch ON sql_drop EXECUTE FUNCTION shop.watch();
COMMENT ON EVENT TRIGGER watch IS 'goes with it';
RESET ROLE;
ALTER ROLE app NOSUPERUSER;
SQL
like(
	copy_to($source, $target),
	qr/WARNING: .*event trigger watch is left out/,
	'a copy goes on without an event trigger, and says so');

my $GRANTS = q{SELECT relacl FROM pg_class WHERE oid = 'shop.item'::regclass};

is($target->query($GRANTS), $source->query($GRANTS), '... and passes the grant on as its grantor');

my $full = new_database($cluster, 'entire');

$source->add_node(entire => $full);
like(
	copy_to($source, $full),
	qr/WARNING: .*owner of event trigger watch is left out/,
	'a superuser keeps one whose owner is none');
is($full->query('SELECT evtowner::regrole FROM pg_event_trigger'), 'postgres', '... for itself');

# New tables beside one that is not the role's.
$source->query(<<'SQL');
CREATE TABLE shop.tree (id int PRIMARY KEY) PARTITION BY RANGE (id);
CREATE TABLE shop.leaf PARTITION OF shop.tree DEFAULT;
CREATE TABLE shop.topic (id int PRIMARY KEY);
CREATE TABLE shop.note (topic int REFERENCES shop.topic);
SQL
$target->query(
	'CREATE TABLE shop.tree (id int PRIMARY KEY) PARTITION BY RANGE (id);
	 CREATE TABLE shop.topic (id int PRIMARY KEY)'
);
$source->fails(
	q{SELECT tandem.copy('target', '{shop.leaf}', owners => false)},
	'42501',
	qr/cannot add a partition or child to table shop\.tree/,
	'a partition needs its parent\'s owner');
$source->fails(
	q{SELECT tandem.copy('target', '{shop.note}', owners => false)},
	'42501',
	qr/Grant it REFERENCES/,
	'a foreign key needs its privilege');
is($target->query(q{SELECT to_regclass('shop.leaf'), to_regclass('shop.note')}),
	'|', '... and neither table is created');

done_testing();

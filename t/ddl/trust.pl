# Test that following gives a source's role no new power on a target whose user is a superuser, and
# that nothing new fires for the writes of a user without the replica role.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Routes  qw(routing_cluster new_store);
use TandemTest::Streams qw(new_host catch_up is_in_sync);

my $cluster = routing_cluster();
my $source = new_host($cluster, 'shop', <<'SQL');
CREATE ROLE app;
CREATE ROLE mover LOGIN;
GRANT CREATE ON SCHEMA public TO app;
CREATE FUNCTION admins(int) RETURNS int LANGUAGE sql IMMUTABLE RETURN $1;
CREATE FUNCTION given(int) RETURNS int LANGUAGE sql IMMUTABLE RETURN $1;
CREATE FUNCTION by_name(int) RETURNS int LANGUAGE plpgsql IMMUTABLE
  AS 'BEGIN RETURN public.apps($1); END';
CREATE FUNCTION closed(int) RETURNS int LANGUAGE sql IMMUTABLE RETURN $1;
REVOKE ALL ON FUNCTION closed FROM PUBLIC;
CREATE SEQUENCE admins_sequence;
SET ROLE app;
CREATE FUNCTION apps(int) RETURNS int LANGUAGE plpgsql IMMUTABLE AS 'BEGIN RETURN $1; END';
CREATE FUNCTION old(int) RETURNS int LANGUAGE sql IMMUTABLE RETURN $1;
CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
CREATE TABLE t (id int PRIMARY KEY, n int CHECK (old(n) + given(n) >= 0));
CREATE TABLE grown (id int PRIMARY KEY);
CREATE TABLE idle (id int PRIMARY KEY);
CREATE TABLE parted (id int PRIMARY KEY CHECK (old(id) > 0)) PARTITION BY RANGE (id);
CREATE TRIGGER enabled BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION stamp();
CREATE DOMAIN d AS int;
CREATE TYPE e AS ENUM ('a');
INSERT INTO t VALUES (1, 1);
SQL
my $target = new_store($source, 'mirror', 'mirror');

$source->query(q{SELECT tandem.create_stream('s')});
$source->query(q{SELECT tandem.add_destination('s', 'mirror', workers => 1)});

# Waits until exactly these objects are waiting for the user, and tests that.
sub are_waiting
{
	my ($objects, $name) = @_;

	$source->wait_for(
		q{SELECT replace(object, 'public.', '') COLLATE "C" FROM tandem.schema_changes
		  WHERE status = 'waiting' AND error ~ 'Or make the change on the target'
		  GROUP BY 1 ORDER BY 1}, join "\n", sort @$objects);
	return pass($name);
}

$source->query(<<'SQL');
SET ROLE app;
CREATE TRIGGER ordinary BEFORE UPDATE ON t FOR EACH ROW EXECUTE FUNCTION stamp();
CREATE RULE ordinary AS ON DELETE TO t DO ALSO SELECT apps(1);
CREATE POLICY ordinary ON t USING (apps(n) > 0);
CREATE VIEW ordinary AS SELECT apps(n) FROM t;
CREATE MATERIALIZED VIEW summary AS SELECT apps(1);
CREATE FUNCTION definer() RETURNS int LANGUAGE sql SECURITY DEFINER RETURN apps(1);
CREATE OR REPLACE FUNCTION apps(int) RETURNS int LANGUAGE plpgsql IMMUTABLE
  AS 'BEGIN RETURN $1 + 0; END';
ALTER TABLE t ALTER n SET DEFAULT apps(1), ADD c int DEFAULT apps(2), ADD CHECK (admins(n) < 100),
  ADD CHECK (length(n::text) < 9 AND clock_timestamp() > '2000-01-01');
CREATE TABLE part PARTITION OF parted FOR VALUES FROM (1) TO (10);
INSERT INTO part VALUES (1);
SQL
is_in_sync($source, $source, $target, 'what we never run, or run already, is followed');

$source->query(<<'SQL');
BEGIN;
CREATE FUNCTION native(int) RETURNS int LANGUAGE internal STRICT AS 'int4abs';
ALTER FUNCTION native OWNER TO app;
ALTER FUNCTION given OWNER TO app;
CREATE FUNCTION wrapper(int) RETURNS int LANGUAGE sql IMMUTABLE RETURN apps($1);
ALTER TABLE idle ADD CONSTRAINT not_public CHECK (closed(id) > 0);
SET ROLE app;
ALTER TABLE t ADD CONSTRAINT direct CHECK (apps(n) >= 0),
  ADD CONSTRAINT wrapped CHECK (wrapper(n) >= 0), ADD CONSTRAINT named CHECK (by_name(n) >= 0),
  ADD CONSTRAINT excluding EXCLUDE (apps(id) WITH =), ENABLE ALWAYS TRIGGER enabled;
ALTER TABLE idle ADD CONSTRAINT runs_sql CHECK (query_to_xml('SELECT 1', true, true, '') IS NULL),
  ADD CONSTRAINT has_effect CHECK (set_config('work_mem', '1MB', true) <> ''),
  ADD CONSTRAINT counts CHECK (nextval('admins_sequence') > 0);
CREATE RULE always AS ON DELETE TO idle DO ALSO NOTIFY idle;
ALTER TABLE idle ENABLE REPLICA RULE always;
CREATE INDEX expression ON t (apps(n));
CREATE INDEX predicate ON t (n) WHERE apps(n) > 0;
CREATE STATISTICS stats ON (apps(n)) FROM t;
ALTER TABLE grown ADD g int GENERATED ALWAYS AS (apps(id)) STORED;
CREATE TABLE keyed (id int) PARTITION BY RANGE (apps(id));
CREATE TABLE keyed_part PARTITION OF keyed (PRIMARY KEY (id)) DEFAULT;
CREATE TABLE born (id int PRIMARY KEY, g int GENERATED ALWAYS AS (apps(id)) STORED);
CREATE TABLE fresh (id int PRIMARY KEY CONSTRAINT checked CHECK (apps(id) > 0));
ALTER DOMAIN d ADD CONSTRAINT checked CHECK (apps(VALUE) > 0);
ALTER DOMAIN d SET DEFAULT apps(1);
CREATE FUNCTION e_text(e) RETURNS text LANGUAGE sql RETURN 'a';
CREATE CAST (e AS text) WITH FUNCTION e_text;
CREATE OPERATOR !!! (FUNCTION = apps, RIGHTARG = int);
CREATE FUNCTION gap(int, int) RETURNS float8 LANGUAGE sql IMMUTABLE RETURN $1 - $2;
CREATE TYPE span AS RANGE (SUBTYPE = int, SUBTYPE_DIFF = gap);
CREATE OR REPLACE FUNCTION old(int) RETURNS int LANGUAGE sql IMMUTABLE RETURN $1 + 0;
CREATE FUNCTION on_ddl() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN END';
RESET ROLE;
CREATE EVENT TRIGGER on_ddl ON sql_drop EXECUTE FUNCTION on_ddl();
ALTER TABLE t ADD harmless int DEFAULT 7;
CREATE INDEX harmless ON t (harmless);
INSERT INTO t VALUES (2, 2);
INSERT INTO fresh VALUES (1);
INSERT INTO born VALUES (1);
COMMIT;
SQL

my @waiting = (
	(map { "constraint t.$_" } qw(direct wrapped named excluding)),
	(map { "constraint idle.$_" } qw(not_public runs_sql has_effect counts)),
	(map { "index $_" } qw(expression predicate)),
	(map { "function $_(integer)" } qw(native given old)),
	'constraint fresh.checked',
	'constraint d.checked',
	'domain d',
	'trigger t.enabled',
	'rule idle.always',
	'statistics stats',
	'column grown.g',
	'column born.g',
	'table keyed',
	'cast (e AS text)',
	'operator !!!(NONE, integer)',
	'type span',
	'event trigger on_ddl');

are_waiting(\@waiting, 'all that would run as the superuser waits');
$source->fails(
	q{SELECT tandem.catch_up('s')},
	'42501',
	qr/alter_stream\(trust_owners => true\)/,
	'catch_up says how to allow it');
$source->query('INSERT INTO t VALUES (3, 3); INSERT INTO fresh VALUES (2)');
$target->wait_for(
	q{SELECT to_regclass('harmless') IS NOT NULL AND sum(harmless) = 21
	  AND (SELECT count(*) FROM fresh) = 2 FROM t});
pass('rows and other changes go on');
is($target->query(<<'SQL'), '|O|postgres|f', 'the target has none of it');
SELECT (SELECT array_agg(pg_describe_object(classid, objid, objsubid)) FROM pg_depend
  WHERE refobjid = 'apps'::regproc
    AND classid NOT IN ('pg_proc'::regclass, 'pg_rewrite'::regclass, 'pg_policy'::regclass)
    AND objid NOT IN (SELECT oid FROM pg_attrdef WHERE adrelid = 't'::regclass)),
  (SELECT tgenabled FROM pg_trigger WHERE tgname = 'enabled'),
  (SELECT proowner::regrole FROM pg_proc WHERE proname = 'given'),
  pg_get_functiondef('old'::regproc) ~ '\+ 0'
SQL

# On the target, this function is still the superuser's.
$source->query(<<'SQL');
SET ROLE app;
CREATE OR REPLACE FUNCTION given(int) RETURNS int LANGUAGE sql IMMUTABLE RETURN $1 + 0;
ALTER TABLE t ADD marker int;
SQL
$target->wait_for(q{SELECT count(*) FROM pg_attribute WHERE attname = 'marker'}, 1);
unlike($target->query(q{SELECT pg_get_functiondef('given'::regproc)}),
	qr/\+ 0/, 'a function that has been given away cannot be replaced');

$target->query('ALTER TABLE t ADD CONSTRAINT direct CHECK (apps(n) >= 0)');
are_waiting(
	[ grep { $_ ne 'constraint t.direct' } @waiting ],
	'a change that the user has made on the target is done');
$source->query(q{SELECT tandem.alter_stream('s', trust_owners => true)});
is_in_sync($source, $source, $target, 'with trust_owners, all is followed');
is($source->query(q{SELECT count(*) FROM tandem.compare_schema('mirror')}), 0, '... in full');
$source->query(q{SELECT tandem.drop_stream('s')});

# Without owners, all belongs to the target's user.
$source = new_host($cluster, 'office', <<'SQL');
GRANT CREATE ON SCHEMA public TO app;
SET ROLE app;
CREATE TABLE t (id int PRIMARY KEY, unsent int, counted int);
SQL
$target = new_store($source, 'branch', 'branch');
$source->query(<<'SQL');
SELECT tandem.map_table('stores', 't', exclude_columns => '{unsent,counted}');
SELECT tandem.create_stream('s');
SQL
$source->query(q{SELECT tandem.add_destination('s', 'branch', owners => false, workers => 1)});
$source->query(<<'SQL');
BEGIN;
CREATE VIEW admins AS SELECT 1;
SET ROLE app;
CREATE FUNCTION invoker() RETURNS int LANGUAGE sql IMMUTABLE RETURN 1;
CREATE FUNCTION definer() RETURNS int LANGUAGE sql SECURITY DEFINER RETURN 1;
CREATE VIEW v AS SELECT 1;
CREATE MATERIALIZED VIEW m AS SELECT 1;
CREATE RULE r AS ON DELETE TO t DO ALSO NOTIFY t;
ALTER TABLE t ADD CONSTRAINT checked CHECK (id >= invoker()), ALTER unsent SET DEFAULT invoker();
CREATE SEQUENCE apps_sequence;
ALTER TABLE t ALTER counted SET DEFAULT nextval('apps_sequence');
COMMIT;
SQL
are_waiting(
	[
		'function definer()',
		'view v',
		'materialized view m',
		'rule t.r',
		'constraint t.checked',
		'column t.unsent'
	],
	'what would become the superuser\'s waits, and so does the default of an unsent column');
$target->wait_for('SELECT invoker() = 1 AND EXISTS (TABLE pg_attrdef) FROM admins');
pass('the rest is followed');
$source->query(q{SELECT tandem.drop_stream('s')});

# A user who is no superuser needs no trust, but may lack the replica role.
$source = new_host($cluster, 'depot', <<'SQL');
CREATE TABLE t (id int PRIMARY KEY);
CREATE TABLE line (id int PRIMARY KEY, t int);
CREATE TABLE log (id serial PRIMARY KEY);
SQL
$target = new_database($cluster, 'store', 'OWNER mover');
$source->add_node('store', $target->with(user => 'mover'));
$source->query(q{SELECT tandem.create_stream('s')});
$source->query(q{SELECT tandem.add_destination('s', 'store', owners => false, workers => 1)});
$source->query(<<'SQL');
BEGIN;
CREATE FUNCTION log() RETURNS trigger LANGUAGE plpgsql
  AS 'BEGIN INSERT INTO public.log VALUES (DEFAULT); RETURN NULL; END';
CREATE TRIGGER log AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION log();
CREATE RULE log AS ON UPDATE TO t DO ALSO INSERT INTO log VALUES (DEFAULT);
ALTER TABLE line ADD CONSTRAINT cascading FOREIGN KEY (t) REFERENCES t ON DELETE CASCADE,
  ADD CONSTRAINT plain FOREIGN KEY (id) REFERENCES t;
COMMIT;
SQL
are_waiting([ 'trigger t.log', 'rule t.log', 'constraint line.cascading' ],
	'what would fire for our own writes waits');
$source->query('INSERT INTO t VALUES (1)');
$source->fails(
	q{SELECT tandem.catch_up('s')},
	'42501',
	qr/set session_replication_role/,
	'catch_up says how to allow it');
$target->query('ALTER ROLE mover SET session_replication_role = replica');
catch_up($source);
$source->query('INSERT INTO t VALUES (2); UPDATE t SET id = 3 WHERE id = 2');
is_in_sync($source, $source, $target, 'with the replica role, their effects arrive once');

$source->query('ALTER TABLE t ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY');
$source->fails(
	q{SELECT tandem.catch_up('s')},
	'42501',
	qr/BYPASSRLS/,
	'row security that would bind our user waits');
$source->query('INSERT INTO t VALUES (4)');
$target->wait_for('SELECT count(*) = 1 FROM t WHERE id = 4');
$target->query('ALTER ROLE mover BYPASSRLS');
catch_up($source);
is($target->query(q{SELECT relforcerowsecurity FROM pg_class WHERE oid = 't'::regclass}),
	't', '... until that user may bypass it, and rows arrive meanwhile');

done_testing();

# Test that a difference in every kind of object and in every property is found and repaired, in
# both directions.  All the drifts are made in one database, each in an object of its own.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Definitions qw(schema_call schema_rows no_difference repair_schema run_script
  dump_differences);
use TandemTest::Jobs qw(new_target);

# A paragraph has the rows that its statements cause on a target, and perhaps the first version that
# can run them.  Names are in the schema "public".
my $DRIFTS = <<'TEXT';
changed extension tsm_system_rows
ALTER EXTENSION tsm_system_rows SET SCHEMA other

changed extension pg_buffercache
COMMENT ON EXTENSION pg_buffercache IS 'ours'

extra grant pg_buffercache to ann
GRANT SELECT ON pg_buffercache TO ann

missing grant citext_hash(citext) to PUBLIC
REVOKE EXECUTE ON FUNCTION citext_hash FROM PUBLIC

changed schema other
extra grant other to bob
ALTER SCHEMA other OWNER TO ann; GRANT USAGE ON SCHEMA other TO bob

changed schema public
COMMENT ON SCHEMA public IS 'ours'

changed function f_config()
ALTER FUNCTION f_config SET work_mem = '1MB'

changed function f_cost()
ALTER FUNCTION f_cost COST 5

changed function f_owner()
ALTER FUNCTION f_owner OWNER TO "odd ""role"

missing grant f_public() to PUBLIC
REVOKE ALL ON FUNCTION f_public FROM PUBLIC

changed function f_blank()
CREATE OR REPLACE FUNCTION f_blank() RETURNS text LANGUAGE sql AS $$SELECT 'a  b'$$

changed function f_default(integer)
CREATE OR REPLACE FUNCTION f_default(a int DEFAULT 2) RETURNS int RETURN a

changed function f_result()
DROP FUNCTION f_result; CREATE FUNCTION f_result() RETURNS bigint RETURN 1

changed procedure p_body()
CREATE OR REPLACE PROCEDURE p_body() BEGIN ATOMIC SELECT 2; END

changed aggregate total(integer)
CREATE OR REPLACE AGGREGATE total(int) (SFUNC = plus, STYPE = int, INITCOND = '1')

extra aggregate ranked("any")
CREATE AGGREGATE ranked(VARIADIC "any" ORDER BY VARIADIC "any") (STYPE = internal, HYPOTHETICAL,
  SFUNC = ordered_set_transition_multi, FINALFUNC = rank_final, FINALFUNC_EXTRA)

changed operator ===(integer, integer)
ALTER OPERATOR === (int, int) SET (RESTRICT = eqsel)

changed type e_order
DROP TYPE e_order; CREATE TYPE e_order AS ENUM ('b', 'a')

changed type e_label
ALTER TYPE e_label RENAME VALUE 'b' TO 'c'

extra grant mood to ann
GRANT USAGE ON TYPE mood TO ann

changed type c_type
ALTER TYPE c_type ALTER ATTRIBUTE b TYPE text COLLATE "C"

changed column c_comment.a
COMMENT ON COLUMN c_comment.a IS 'first'

changed type span
DROP TYPE span; CREATE TYPE span AS RANGE (SUBTYPE = float8, SUBTYPE_DIFF = float8mi)

extra type shell
CREATE TYPE shell

changed domain d_default
ALTER DOMAIN d_default SET DEFAULT 2

changed constraint d_check.positive
ALTER DOMAIN d_check DROP CONSTRAINT positive;
ALTER DOMAIN d_check ADD CONSTRAINT positive CHECK (VALUE > 0) NOT VALID

changed domain d_type
DROP DOMAIN d_type; CREATE DOMAIN d_type AS varchar(6)

changed domain d_collation
DROP DOMAIN d_collation; CREATE DOMAIN d_collation AS text COLLATE "C"

changed cast (mood AS integer)
DROP CAST (mood AS int); CREATE CAST (mood AS int) WITH INOUT AS ASSIGNMENT

changed collation plain
DROP COLLATION plain; CREATE COLLATION plain (LOCALE = 'POSIX')

changed conversion latin
DROP CONVERSION latin; CREATE DEFAULT CONVERSION latin FOR 'LATIN1' TO 'UTF8' FROM iso8859_1_to_utf8

extra access method bush
CREATE ACCESS METHOD bush TYPE INDEX HANDLER bthandler

missing grant lingo to PUBLIC
REVOKE USAGE ON LANGUAGE lingo FROM PUBLIC

extra transform FOR integer LANGUAGE lingo
CREATE TRANSFORM FOR int LANGUAGE lingo (TO SQL WITH FUNCTION int4recv(internal))

changed text search dictionary words
ALTER TEXT SEARCH DICTIONARY words (ACCEPT = false)

changed text search configuration search
ALTER TEXT SEARCH CONFIGURATION search DROP MAPPING FOR email

extra text search template shape
CREATE TEXT SEARCH TEMPLATE shape (LEXIZE = dsimple_lexize)

extra text search parser splitter
CREATE TEXT SEARCH PARSER splitter
  (START = prsd_start, GETTOKEN = prsd_nexttoken, END = prsd_end, LEXTYPES = prsd_lextype)

changed foreign data wrapper wrapper
ALTER FOREIGN DATA WRAPPER wrapper OPTIONS (debug 'on')

changed server far
extra grant far to ann
ALTER SERVER far OPTIONS (SET place 'the=re'); GRANT USAGE ON FOREIGN SERVER far TO ann

changed server versioned
ALTER SERVER versioned VERSION '2'

changed foreign table remote
changed column remote.a
ALTER FOREIGN TABLE remote OPTIONS (DROP name), ALTER a OPTIONS (ADD other 'z')

changed event trigger watcher
ALTER EVENT TRIGGER watcher DISABLE

changed column wide.storage
changed column wide.compression
changed column wide.statistics
changed column wide.options
ALTER TABLE wide ALTER storage SET STORAGE EXTERNAL, ALTER compression SET COMPRESSION pglz,
  ALTER statistics SET STATISTICS 0, ALTER options SET (n_distinct = 5)

extra grant wide.granted to "odd ""role"
changed column wide.commented
GRANT UPDATE (granted) ON wide TO "odd ""role"; COMMENT ON COLUMN wide.commented IS 'it''s \'

changed column wide.defaulted
changed sequence wide_counted_seq
ALTER TABLE wide ALTER defaulted DROP DEFAULT, ALTER counted SET CACHE 5

changed column wide.doubled
ALTER TABLE wide DROP doubled, ADD doubled int GENERATED ALWAYS AS (plain * 3) STORED

changed table t_order
ALTER TABLE t_order DROP a, ADD a int

changed table t_unlogged
ALTER TABLE t_unlogged SET UNLOGGED

changed table t_options
ALTER TABLE t_options SET (fillfactor = 50)

changed table t_toast
ALTER TABLE t_toast SET (toast.autovacuum_enabled = off)

from 15
changed table t_method
DROP TABLE t_method; CREATE TABLE t_method (a int) USING pile

changed table t_forced
ALTER TABLE t_forced FORCE ROW LEVEL SECURITY

changed table t_full
ALTER TABLE t_full REPLICA IDENTITY FULL

changed table t_identity
changed index identifying
ALTER TABLE t_identity REPLICA IDENTITY USING INDEX identifying

changed table t_typed
ALTER TABLE t_typed OF pair

extra grant t_grants to ann
GRANT SELECT ON t_grants TO ann WITH GRANT OPTION

extra grant t_passed to bob
SET ROLE ann; GRANT SELECT ON t_passed TO bob

missing grant t_revoked to postgres
REVOKE DELETE ON t_revoked FROM postgres

changed table t_key
DROP TABLE t_key; CREATE TABLE t_key (a int) PARTITION BY HASH (a)

changed column "odd ""table"."odd 'column"
ALTER TABLE "odd ""table" ALTER "odd 'column" SET NOT NULL

changed table child
DROP TABLE child; CREATE TABLE child () INHERITS (father, mother)

changed column younger.a
changed constraint younger.k_local
ALTER TABLE younger NO INHERIT elder; ALTER TABLE younger INHERIT elder

changed function f_depends()
ALTER FUNCTION f_depends DEPENDS ON EXTENSION citext

changed trigger leaf.cloned
ALTER TABLE leaf DISABLE TRIGGER cloned

extra index tree_b
CREATE INDEX tree_b ON tree (b)

changed constraint keyed.k_deferred
ALTER TABLE keyed DROP CONSTRAINT k_deferred, ADD CONSTRAINT k_deferred UNIQUE (a) DEFERRABLE

changed index k_options
ALTER INDEX k_options SET (fillfactor = 50)

changed constraint keyed.k_foreign
ALTER TABLE keyed ALTER CONSTRAINT k_foreign DEFERRABLE INITIALLY DEFERRED

changed constraint keyed.k_inherit
ALTER TABLE keyed DROP CONSTRAINT k_inherit, ADD CONSTRAINT k_inherit CHECK (d > 0) NO INHERIT

changed constraint keyed.k_comment
COMMENT ON CONSTRAINT k_comment ON keyed IS 'positive'

changed constraint keyed.k_exclusion
ALTER INDEX k_exclusion SET (fillfactor = 50)

changed index i_cluster
ALTER TABLE keyed CLUSTER ON i_cluster

changed index i_options
ALTER INDEX i_options SET (deduplicate_items = off)

changed index i_order
DROP INDEX i_order; CREATE INDEX i_order ON keyed (c DESC)

changed index i_predicate
DROP INDEX i_predicate; CREATE INDEX i_predicate ON keyed (d) WHERE d > 2

changed index i_statistics
ALTER INDEX i_statistics ALTER 1 SET STATISTICS 5

changed index i_depends
ALTER INDEX i_depends DEPENDS ON EXTENSION citext

changed index i_class
DROP INDEX i_class; CREATE INDEX i_class ON keyed (t text_pattern_ops)

changed statistics s_target
ALTER STATISTICS s_target SET STATISTICS 5

changed statistics s_kinds
DROP STATISTICS s_kinds; CREATE STATISTICS s_kinds (mcv) ON c, d FROM keyed

changed trigger keyed.g_always
ALTER TABLE keyed ENABLE ALWAYS TRIGGER g_always

changed trigger keyed.g_when
CREATE OR REPLACE TRIGGER g_when BEFORE INSERT ON keyed FOR EACH ROW WHEN (new.b > 1)
  EXECUTE FUNCTION fire()

changed trigger keyed.g_argument
CREATE OR REPLACE TRIGGER g_argument BEFORE INSERT ON keyed FOR EACH ROW EXECUTE FUNCTION fire('b')

extra trigger keyed.g_constraint
CREATE CONSTRAINT TRIGGER g_constraint AFTER INSERT ON keyed DEFERRABLE FOR EACH ROW
  EXECUTE FUNCTION fire()

changed rule keyed.r_enabled
ALTER TABLE keyed DISABLE RULE r_enabled

changed rule keyed.r_action
CREATE OR REPLACE RULE r_action AS ON UPDATE TO keyed DO ALSO NOTIFY b

changed policy keyed.p_roles
ALTER POLICY p_roles ON keyed TO ann, bob

changed policy keyed.p_check
ALTER POLICY p_check ON keyed WITH CHECK (a > 2)

changed policy keyed.p_kind
DROP POLICY p_kind ON keyed; CREATE POLICY p_kind ON keyed AS RESTRICTIVE USING (true)

changed sequence q_type
ALTER SEQUENCE q_type AS int

changed sequence q_cycle
ALTER SEQUENCE q_cycle CYCLE

changed sequence q_owned
ALTER SEQUENCE q_owned OWNED BY t_full.a

extra grant q_granted to ann
GRANT USAGE ON q_granted TO ann

changed view v_barrier
ALTER VIEW v_barrier SET (security_barrier)

changed view v_column
ALTER VIEW v_column RENAME column1 TO one

changed column v_default.a
ALTER VIEW v_default ALTER a SET DEFAULT 1

missing view v_kind
extra materialized view v_kind
DROP VIEW v_kind; CREATE MATERIALIZED VIEW v_kind AS SELECT 1 AS a

changed materialized view m_options
changed column m_options.a
ALTER MATERIALIZED VIEW m_options SET (fillfactor = 50), ALTER a SET STORAGE MAIN

missing default privileges functions of ann to PUBLIC
ALTER DEFAULT PRIVILEGES FOR ROLE ann REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC

extra default privileges other.sequences of ann to bob
ALTER DEFAULT PRIVILEGES FOR ROLE ann IN SCHEMA other GRANT USAGE ON SEQUENCES TO bob

from 15
changed sequence q_granted
ALTER SEQUENCE q_granted SET UNLOGGED

from 17
extra grant t_options to ann
GRANT MAINTAIN ON t_options TO ann

from 18
changed column wide.plain
ALTER TABLE wide RENAME CONSTRAINT wide_plain_not_null TO needed

from 18
changed column t_unlogged.a
ALTER TABLE t_unlogged ADD NOT NULL a NOT VALID

from 18
changed column t_forced.a
ALTER TABLE t_forced ADD NOT NULL a NO INHERIT

from 18
extra column t_options.b
ALTER TABLE t_options ADD b int GENERATED ALWAYS AS (a + 1) VIRTUAL

from 18
extra constraint t_full.lax
ALTER TABLE t_full ADD CONSTRAINT lax CHECK (a > 0) NOT ENFORCED
TEXT

my $cluster = new_cluster('main', autovacuum => 'off');
my $host = new_database($cluster, 'postgres');

$host->query(
	'CREATE EXTENSION pg_tandem; CREATE ROLE ann; CREATE ROLE bob; CREATE ROLE "odd ""role"');

my $plain = new_target($host, $cluster, 'plain')->run_files('t/schema/data/kinds.sql');

sub clone
{
	my ($name, $template) = @_;
	my $clone = new_database($cluster, $name, 'TEMPLATE ' . $template->name);

	$host->add_node($name => $clone);
	return $clone;
}

# Returns the sorted rows of a compare, with the names in schema "public" left unqualified.
sub rows_between
{
	my ($source, $target, @arguments) = @_;

	return join "\n", sort split /\n/,
	  schema_rows($host, $target, 'source => ' . literal($source->name), @arguments) =~
	  s/\bpublic\.//gr;
}

my $drifted = clone('drifted', $plain);
my (@rows, $statements);

for my $drift (split /\n\n/, $DRIFTS)
{
	next if $drift =~ s/\Afrom (\d+)\n// && $cluster->pg_version->major < $1;
	push @rows, $1 while $drift =~ s/\A((?:missing|extra|changed) .*)\n//;
	$statements .= "$drift; RESET ROLE;\n";
}
$drifted->query($statements);

my %opposite = (missing => 'extra', extra => 'missing', changed => 'changed');
for my $direction ([ $plain, $drifted, @rows ],
	[ $drifted, $plain, map { s/^(\w+)/$opposite{$1}/r } @rows ])
{
	my ($source, $pattern, @expected) = @$direction;
	my $from = 'source => ' . literal($source->name);
	my %surplus;

	$surplus{$_}++ for split /\n/, rows_between($source, $pattern);
	$surplus{$_}-- for @expected;
	is(join("\n", map { "$surplus{$_}: $_" } grep { $surplus{$_} } sort keys %surplus),
		'', 'each drift has its rows, and there are no others, from ' . $source->name);
	is( $host->query(
				'SELECT object FROM '
			  . schema_call('compare_schema', $pattern, $from)
			  . ' WHERE source_definition IS NOT DISTINCT FROM target_definition'),
		'',
		'... whose definitions show the difference');
	unlike(
		rows_between($source, $pattern, 'owners => false'),
		qr/ grant |privileges|f_owner|schema other/,
		'... and owners => false leaves out owners and privileges');

	for my $dry_run (qw(false true))
	{
		my $target = clone($pattern->name . "_$dry_run", $pattern);
		my $script =
		  repair_schema($host, $target, $from, 'drop_extra => true', "dry_run => $dry_run");

		run_script($target, $script) if $dry_run eq 'true';
		is(dump_differences($source, $target), '', "a repair with dry_run => $dry_run ends them");
		no_difference($host, $target, '... as a compare confirms', $from);
	}
}

my $empty = new_target($host, $cluster, 'empty');
repair_schema($host, $empty, q{source => 'drifted'});
is(dump_differences($drifted, $empty), '', 'a repair can create every kind');

# These are found, whether or not a repair can do anything about them.
my $rare = clone('rare', $plain);
$rare->query(<<'SQL');
CREATE OPERATOR CLASS equality FOR TYPE int USING hash AS OPERATOR 1 ===, FUNCTION 1 hashint4(int);
CREATE FUNCTION blob_in(cstring) RETURNS blob LANGUAGE internal STRICT IMMUTABLE AS 'textin';
CREATE FUNCTION blob_out(blob) RETURNS cstring LANGUAGE internal STRICT IMMUTABLE AS 'textout';
CREATE TYPE blob (INPUT = blob_in, OUTPUT = blob_out, LIKE = text);
SQL

my $rarer = clone('rarer', $rare);
$rarer->query(<<'SQL');
ALTER OPERATOR FAMILY equality USING hash ADD FUNCTION 1 hashint8(bigint);
ALTER TYPE blob SET (STORAGE = main);
ALTER TABLE keyed DISABLE TRIGGER ALL, ENABLE TRIGGER USER;
ALTER EXTENSION citext UPDATE TO '1.5';
ALTER SCHEMA other RENAME TO another;
INSERT INTO pg_seclabel VALUES ('mother'::regclass, 'pg_class'::regclass, 0, 'guard', 'secret');
SQL
is(rows_between($rare, $rarer), <<'ROWS' =~ s/\n\z//r, 'the rarest differences are found');
changed constraint keyed.k_foreign
changed extension citext
changed operator family equality USING hash
changed type blob
extra schema another
extra security label mother
missing schema other
ROWS
like(rows_between($rare, $plain), qr/^missing operator class equality USING hash$/m, '... too');

my $bare = new_target($host, $cluster, 'bare', 'DROP EXTENSION plpgsql; DROP SCHEMA public');
my $fresh = new_target($host, $cluster, 'fresh');
is( rows_between($fresh, $bare),
	"missing extension plpgsql\nmissing schema public",
	'what a new database has can be missing');
is(rows_between($bare, $fresh), '', '... but is not extra, since no dump drops it');
$fresh->query('ALTER SCHEMA public RENAME TO private');
is(rows_between($bare, $fresh), 'extra schema private', '... unless it has been renamed');

done_testing();

-- One or more of every kind of object.  It needs the roles ann, bob and "odd ""role".
CREATE EXTENSION citext VERSION '1.4';
CREATE EXTENSION tsm_system_rows;
CREATE EXTENSION pg_buffercache;
CREATE SCHEMA other;

CREATE FUNCTION plus(int, int) RETURNS int LANGUAGE sql IMMUTABLE AS 'SELECT $1 + $2';
CREATE FUNCTION same(int, int) RETURNS bool LANGUAGE sql IMMUTABLE AS 'SELECT $1 = $2';
CREATE FUNCTION fire() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
CREATE FUNCTION on_ddl() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN END';
CREATE FUNCTION f_config() RETURNS int LANGUAGE sql AS 'SELECT 1';
CREATE FUNCTION f_cost() RETURNS int LANGUAGE sql AS 'SELECT 1';
CREATE FUNCTION f_owner() RETURNS int LANGUAGE sql AS 'SELECT 1';
CREATE FUNCTION f_public() RETURNS int LANGUAGE sql AS 'SELECT 1';
CREATE FUNCTION f_blank() RETURNS text LANGUAGE sql AS $$SELECT 'a b'$$;
CREATE FUNCTION f_default(a int DEFAULT 1) RETURNS int RETURN a;
CREATE FUNCTION f_result() RETURNS int RETURN 1;
CREATE PROCEDURE p_body() BEGIN ATOMIC SELECT 1; END;
CREATE AGGREGATE total(int) (SFUNC = plus, STYPE = int, INITCOND = '0');
CREATE OPERATOR === (FUNCTION = same, LEFTARG = int, RIGHTARG = int);

CREATE TYPE mood AS ENUM ('low', 'high');
CREATE TYPE e_order AS ENUM ('a', 'b');
CREATE TYPE e_label AS ENUM ('a', 'b');
CREATE TYPE pair AS (a int, b text);
CREATE TYPE c_type AS (a int, b text);
CREATE TYPE c_comment AS (a int);
CREATE TYPE span AS RANGE (SUBTYPE = float8);
CREATE DOMAIN d_default AS int DEFAULT 1;
CREATE DOMAIN d_check AS int CONSTRAINT positive CHECK (VALUE > 0);
CREATE DOMAIN d_type AS varchar(5);
CREATE DOMAIN d_collation AS text;
CREATE CAST (mood AS int) WITH INOUT;
CREATE COLLATION plain (LOCALE = 'C');
CREATE CONVERSION latin FOR 'LATIN1' TO 'UTF8' FROM iso8859_1_to_utf8;
CREATE ACCESS METHOD pile TYPE TABLE HANDLER heap_tableam_handler;
CREATE FUNCTION speak() RETURNS language_handler LANGUAGE c AS 'plpgsql', 'plpgsql_call_handler';
CREATE TRUSTED LANGUAGE lingo HANDLER speak;
CREATE TEXT SEARCH DICTIONARY words (TEMPLATE = simple);
CREATE TEXT SEARCH CONFIGURATION search (COPY = simple);
CREATE FOREIGN DATA WRAPPER wrapper;
CREATE SERVER far FOREIGN DATA WRAPPER wrapper OPTIONS (place 'here');
CREATE SERVER versioned VERSION '1' FOREIGN DATA WRAPPER wrapper;
CREATE FOREIGN TABLE remote (a int OPTIONS (name 'x')) SERVER far OPTIONS (name 'y');
CREATE EVENT TRIGGER watcher ON ddl_command_end WHEN TAG IN ('CREATE PUBLICATION')
  EXECUTE FUNCTION on_ddl();

CREATE TABLE wide (
  storage text, compression text, statistics int, options int, granted int, commented int,
  plain int NOT NULL, defaulted int DEFAULT 1, counted int GENERATED ALWAYS AS IDENTITY,
  doubled int GENERATED ALWAYS AS (plain * 2) STORED);
CREATE TABLE t_order (a int, b int);
CREATE TABLE t_unlogged (a int);
CREATE TABLE t_options (a int);
CREATE TABLE t_toast (a text);
CREATE TABLE t_method (a int);
CREATE TABLE t_forced (a int);
CREATE TABLE t_full (a int);
CREATE TABLE t_identity (a int NOT NULL CONSTRAINT identifying UNIQUE);
CREATE TABLE t_typed (a int, b text);
CREATE TABLE t_grants (a int);
GRANT SELECT ON t_grants TO ann;
CREATE TABLE t_passed (a int);
GRANT SELECT ON t_passed TO ann WITH GRANT OPTION;
CREATE TABLE t_revoked (a int);
CREATE TABLE t_key (a int) PARTITION BY RANGE (a);
CREATE TABLE "odd ""table" ("odd 'column" int);

CREATE TABLE mother (a int);
CREATE TABLE father (a int);
CREATE TABLE child () INHERITS (mother, father);
CREATE TABLE elder (a int CONSTRAINT k_local CHECK (a > 0));
CREATE TABLE younger () INHERITS (elder);
CREATE FUNCTION f_depends() RETURNS int RETURN 1;
CREATE TABLE tree (a int, b int) PARTITION BY LIST (a);
CREATE TABLE leaf PARTITION OF tree DEFAULT;
CREATE INDEX tree_a ON tree (a);
CREATE TRIGGER cloned AFTER INSERT ON tree FOR EACH ROW EXECUTE FUNCTION fire();

CREATE TABLE keyed (
  id int PRIMARY KEY, a int CONSTRAINT k_deferred UNIQUE, b int CONSTRAINT k_options UNIQUE,
  c int CONSTRAINT k_foreign REFERENCES keyed, d int CONSTRAINT k_inherit CHECK (d > 0),
  e int CONSTRAINT k_comment CHECK (e > 0), r int4range, t text,
  CONSTRAINT k_exclusion EXCLUDE USING gist (r WITH &&));
CREATE INDEX i_cluster ON keyed (a);
CREATE INDEX i_options ON keyed (b);
CREATE INDEX i_order ON keyed (c);
CREATE INDEX i_predicate ON keyed (d) WHERE d > 1;
CREATE INDEX i_statistics ON keyed ((e + 1));
CREATE INDEX i_depends ON keyed (id);
CREATE INDEX i_class ON keyed (t);
CREATE STATISTICS s_target ON a, b FROM keyed;
CREATE STATISTICS s_kinds (ndistinct) ON c, d FROM keyed;
CREATE TRIGGER g_always BEFORE INSERT ON keyed FOR EACH ROW EXECUTE FUNCTION fire();
CREATE TRIGGER g_when BEFORE INSERT ON keyed FOR EACH ROW WHEN (new.a > 1) EXECUTE FUNCTION fire();
CREATE TRIGGER g_argument BEFORE INSERT ON keyed FOR EACH ROW EXECUTE FUNCTION fire('a');
CREATE RULE r_enabled AS ON DELETE TO keyed DO ALSO NOTIFY a;
CREATE RULE r_action AS ON UPDATE TO keyed DO ALSO NOTIFY a;
CREATE POLICY p_roles ON keyed TO ann USING (true);
CREATE POLICY p_check ON keyed WITH CHECK (a > 1);
CREATE POLICY p_kind ON keyed USING (true);

CREATE SEQUENCE q_type;
CREATE SEQUENCE q_cycle;
CREATE SEQUENCE q_owned;
CREATE SEQUENCE q_granted;
CREATE VIEW v_barrier AS SELECT 1 AS a;
CREATE VIEW v_column AS SELECT 1 AS column1;
CREATE VIEW v_default AS SELECT a FROM mother;
CREATE VIEW v_kind AS SELECT 1 AS a;
CREATE MATERIALIZED VIEW m_options AS SELECT 'a'::text AS a;

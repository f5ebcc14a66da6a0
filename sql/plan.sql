-- Test tandem.plan() and tandem.explain_plan() on real tables, with and without measured durations.
CREATE EXTENSION pg_tandem;
CREATE SCHEMA planned;
SET search_path = planned;

CREATE TABLE big (id int, filler text) WITH (fillfactor = 10, autovacuum_enabled = false);
INSERT INTO big SELECT n, repeat('x', 700) FROM generate_series(1, 4500) n;
CREATE TABLE toasted (id int, body text) WITH (autovacuum_enabled = false);
ALTER TABLE toasted ALTER body SET STORAGE EXTERNAL;
INSERT INTO toasted SELECT n, repeat('x', 900000) FROM generate_series(1, 30) n;
ANALYZE toasted;
CREATE TABLE "Small" (id int) WITH (autovacuum_enabled = false);
INSERT INTO "Small" SELECT generate_series(1, 1000);
CREATE TABLE empty (id int);

CREATE FUNCTION rows_where(table_name text, predicate text) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
	found_rows bigint;
BEGIN
	EXECUTE format('SELECT count(*) FROM %s WHERE %s', table_name,
		coalesce(predicate, 'true')) INTO found_rows;
	RETURN found_rows;
END $$;

-- A table with its bulk in TOAST is cut within its one page.
CREATE TEMP TABLE pieces AS SELECT * FROM tandem.plan('{planned.*}', workers => 4);
SELECT bucket, slot, table_name, segment, segments, bytes / 1000000 AS mb, predicate,
	rows_where(table_name, predicate) AS rows
FROM pieces;
SELECT tandem.explain_plan('{planned.*}', workers => 4);

-- The last range is open.
INSERT INTO big SELECT n, repeat('x', 700) FROM generate_series(1, 100) n;
SELECT sum(rows_where(table_name, predicate)) FROM pieces WHERE table_name = 'planned.big';

SELECT DISTINCT table_name
	FROM tandem.plan('{planned.*}', exclude => '{planned.big,planned.t*}') ORDER BY 1;

-- A measured duration replaces a size, even if it is the only one.
CREATE VIEW first_table AS
SELECT use_history, piece.*
FROM unnest('{false,true}'::bool[]) use_history,
	LATERAL (SELECT table_name, segments > 1 AS split
		FROM tandem.plan('{planned.*}', 'local', NULL, 4, use_history) LIMIT 1) piece;
INSERT INTO tandem.durations
	VALUES ('local', 'planned."Small"', 12.5), ('elsewhere', 'planned.toasted', 1000);
TABLE first_table;
SELECT sum(rows_where(table_name, predicate)),
	sum(bytes) = pg_relation_size('"Small"') AS bytes_are_real
FROM tandem.plan('{planned.*}', workers => 4) WHERE table_name = 'planned."Small"';
SELECT line FROM tandem.explain_plan('{planned.*}') line WHERE line LIKE 'Measured%';

-- The newest row counts.
INSERT INTO tandem.durations VALUES ('local', 'planned."Small"', 0);
TABLE first_table;

-- A table without pages cannot be cut, however long it is said to take.
INSERT INTO tandem.durations VALUES ('local', 'planned.empty', 1e9);
TABLE first_table;

\set VERBOSITY terse
UPDATE tandem.durations SET seconds = -1;
UPDATE tandem.durations SET seconds = 'NaN';
UPDATE tandem.durations SET seconds = 'Infinity';
UPDATE tandem.durations SET seconds = NULL;

-- Each role has durations of its own.
CREATE ROLE "regress_Planner";
GRANT USAGE ON SCHEMA tandem TO "regress_Planner";
DELETE FROM tandem.durations WHERE source = 'local';
SET ROLE "regress_Planner";
INSERT INTO tandem.durations VALUES ('local', 'planned.empty', 1000);
SELECT source, table_name, seconds, owner FROM tandem.durations;
UPDATE tandem.durations SET owner = quote_ident(session_user)::regrole;
RESET ROLE;
TABLE first_table;
DELETE FROM tandem.durations;
DROP OWNED BY "regress_Planner";
DROP ROLE "regress_Planner";

-- Costly indexes put a table ahead of larger ones, so that they overlap their load.
CREATE TABLE indexed (id int) WITH (autovacuum_enabled = false);
INSERT INTO indexed SELECT generate_series(1, 40000);
CREATE INDEX ON indexed (id) WITH (fillfactor = 10);
TABLE first_table;
SELECT line FROM tandem.explain_plan('{planned.*}', workers => 2) line WHERE line ~ '^(worker|Use)';

SELECT tandem.plan('{planned.absent}');
SELECT tandem.plan(source => 'absent');
SELECT tandem.plan(workers => 0);
SELECT tandem.explain_plan(use_history => NULL);
SELECT tandem.explain_plan('{planned.empty}', exclude => '{planned.empty}');

RESET search_path;
SET client_min_messages = warning;
DROP SCHEMA planned CASCADE;
DROP EXTENSION pg_tandem;

-- Test boundary keys, and the predicates that divide a table between them.
CREATE EXTENSION pg_tandem;
CREATE SCHEMA cut;
SET search_path = cut;

CREATE FUNCTION parts(table_name text, partitions int) RETURNS TABLE (predicate text, rows bigint)
LANGUAGE plpgsql AS $$
BEGIN
	FOR predicate IN SELECT p.predicate FROM tandem.predicates(table_name, partitions) p LOOP
		EXECUTE format('SELECT count(*) FROM %s WHERE %s', table_name, predicate) INTO rows;
		RETURN NEXT;
	END LOOP;
END $$;

-- The example in the manual.
CREATE TABLE t (k int PRIMARY KEY);
INSERT INTO t SELECT generate_series(1, 100);
SELECT * FROM tandem.create_boundaries('cut.t', keys => 7);
SELECT * FROM tandem.predicates('cut.t', 4);
DELETE FROM t WHERE k BETWEEN 11 AND 20 OR k BETWEEN 31 AND 35;
INSERT INTO t SELECT generate_series(101, 115);
SELECT * FROM parts('cut.t', 4);
SELECT array_agg(key[1]) FROM tandem.create_boundaries('cut.t', keys => 7);
SELECT * FROM parts('cut.t', 4);
SELECT source, table_name, key_columns, ordinal, key FROM tandem.boundaries;

-- Any number of parts.
SELECT * FROM parts('cut.t', 1);
SELECT * FROM parts('cut.t', 3);
SELECT count(*), sum(rows) FROM parts('cut.t', 50);

-- Keys are sampled when there are none, and enough of them.
CREATE TABLE growing (k bigint PRIMARY KEY);
SELECT * FROM parts('cut.growing', 4);
INSERT INTO growing SELECT generate_series(1, 1000);
BEGIN READ ONLY;
SELECT count(*) FROM tandem.predicates('cut.growing', 4);
SELECT count(*) AS stored FROM tandem.boundaries WHERE table_name = 'cut.growing';
SELECT tandem.create_boundaries('cut.growing');
ROLLBACK;
SELECT count(*), min(rows), max(rows) FROM parts('cut.growing', 100);

CREATE TABLE extremes (k bigint PRIMARY KEY);
INSERT INTO extremes VALUES (-9223372036854775808), (9223372036854775807);
SELECT * FROM parts('cut.extremes', 3);

-- Composite keys, names that need quotes, collations.
CREATE TABLE pairs ("Day" date, "order" text COLLATE "C", PRIMARY KEY ("order", "Day"));
INSERT INTO pairs SELECT date '2020-01-01' + d, o
	FROM generate_series(0, 2) d, unnest(ARRAY['it''s', E'a\\b']) o;
SELECT * FROM parts('cut.pairs', 4);

-- Columns that are neither unique nor NOT NULL.
CREATE TABLE loose (a int, b text);
INSERT INTO loose SELECT a, b FROM unnest('{1,1,NULL}'::int[]) a, unnest('{NULL,"NULL"}'::text[]) b;
SELECT * FROM tandem.create_boundaries('cut.loose', key_columns => '{a,b}');
SELECT * FROM parts('cut.loose', 5);

-- Every possible row is in exactly one part, wherever the keys fall.  All rows
-- of a grid are tried, on keys from seeded thirds of it.
CREATE TYPE pair AS (x int, y int);
CREATE TYPE level AS ENUM ('low', 'high');
CREATE DOMAIN ranking AS level;
CREATE DOMAIN point_of_grid AS pair;
CREATE TABLE grid AS
SELECT row_number() OVER () AS id, n, p::point_of_grid, r::ranking, m
FROM unnest('{1,2,NULL}'::int[]) n,
	(VALUES ((1, 1)::pair), ((1, NULL)::pair), ((NULL, NULL)::pair), (NULL)) pairs (p),
	unnest('{low,high,NULL}'::level[]) r, unnest('{1.0,1.00,NaN,NULL}'::numeric[]) m;
CREATE TABLE third (LIKE grid);
CREATE PROCEDURE try_grid(columns text[]) LANGUAGE plpgsql AS $$
DECLARE
	hits text;
	misplaced bigint;
BEGIN
	FOR seed IN 1..5 LOOP
		DELETE FROM third;
		INSERT INTO third SELECT * FROM grid ORDER BY md5(seed || '/' || id) LIMIT 48;
		COMMIT;
		SELECT string_agg(format('((%s) IS TRUE)::int', predicate), ' + ') INTO hits
		FROM tandem.predicates('cut.third',
			(SELECT count(*)::int + 1 FROM tandem.create_boundaries('cut.third', 63, columns)));
		EXECUTE format('SELECT count(*) FROM grid WHERE %s <> 1', hits) INTO misplaced;
		ASSERT misplaced = 0, format('%s rows are misplaced with seed %s', misplaced, seed);
	END LOOP;
END $$;
CALL try_grid('{p}');
CALL try_grid('{m}');
CALL try_grid('{n,p,r,m}');
CALL try_grid('{m,r,p,n}');
CALL try_grid('{r,n}');

-- Stored keys that have lost their order, their type or their column are replaced.
CREATE TABLE changing (id int PRIMARY KEY, k int NOT NULL);
INSERT INTO changing SELECT n, 2 * n FROM generate_series(1, 8) n;
SELECT array_agg(key[1]) FROM tandem.create_boundaries('cut.changing', 3, '{k}');
ALTER TABLE changing ALTER k TYPE text COLLATE "C";
SELECT * FROM parts('cut.changing', 3);
ALTER TABLE changing ALTER k TYPE date USING date '2020-01-01' + id;
SELECT * FROM parts('cut.changing', 3);
ALTER TABLE changing DROP k;
SELECT * FROM parts('cut.changing', 3);

-- Large tables are sampled.  Each key follows the heap's order, which is the
-- hard case for a sample of pages, and none of the tables has statistics.
CREATE UNLOGGED TABLE skewed (tenant int NOT NULL, seq bigint NOT NULL)
	WITH (autovacuum_enabled = false);
INSERT INTO skewed SELECT CASE WHEN n < 270000 THEN 1 ELSE n END, n::bigint * n * n
	FROM generate_series(1, 300000) n;
CREATE TABLE tree (k int NOT NULL) PARTITION BY RANGE (k);
CREATE UNLOGGED TABLE tree_small PARTITION OF tree FOR VALUES FROM (0) TO (1000)
	WITH (autovacuum_enabled = false);
CREATE UNLOGGED TABLE tree_large PARTITION OF tree DEFAULT
	WITH (fillfactor = 10, autovacuum_enabled = false);
INSERT INTO tree SELECT generate_series(1, 150000);
CREATE FUNCTION eighths(name text, columns text[], OUT parts bigint,
	OUT total numeric, OUT within_15_percent bool)
LANGUAGE sql AS $$
	SELECT count(*) FROM tandem.create_boundaries(name, key_columns => columns);
	SELECT count(*), sum(rows), min(rows) > 0.85 * avg(rows) AND max(rows) < 1.15 * avg(rows)
		FROM parts(name, 8);
$$;
SELECT * FROM eighths('cut.skewed', '{seq}');
SELECT * FROM eighths('cut.skewed', '{tenant,seq}');
SELECT * FROM eighths('cut.tree', '{k}');

-- A role sees only its own keys.
CREATE ROLE regress_cutter;
GRANT USAGE ON SCHEMA tandem TO regress_cutter;
SET ROLE regress_cutter;
SELECT count(*) FROM tandem.boundaries;
SELECT count(*) FROM tandem.boundary_sets;
RESET ROLE;
DROP OWNED BY regress_cutter;
DROP ROLE regress_cutter;

-- Bad input, which leaves the stored keys alone.
CREATE TABLE keyless (doc json);
SELECT tandem.predicates('cut.keyless', 2);
SELECT tandem.create_boundaries('cut.keyless', key_columns => '{doc}');
SELECT tandem.create_boundaries('cut.absent');
SELECT tandem.create_boundaries(NULL);
SELECT tandem.create_boundaries('cut.t', 0);
SELECT tandem.create_boundaries('cut.t', 10001);
SELECT tandem.create_boundaries('cut.t', key_columns => '{}');
SELECT tandem.create_boundaries('cut.t', key_columns => '{K}');
SELECT tandem.create_boundaries('cut.t', key_columns => '{k,k}');
SELECT tandem.create_boundaries('cut.t', key_columns => array_fill('k'::text, '{33}'));
SELECT tandem.predicates('cut.t', 0);
SELECT count(*) FROM tandem.boundaries WHERE table_name = 'cut.t';

RESET search_path;
SET client_min_messages = warning;
DROP SCHEMA cut CASCADE;
DROP EXTENSION pg_tandem;

-- Test the planner by itself, through tandem.simulate(), on given table sizes.
CREATE EXTENSION pg_tandem;
\set gb 1073741824::bigint

SELECT * FROM tandem.simulate('{big,middle,small,empty}', ARRAY[8 * :gb, 2 * :gb, 1000, 0], 2);

-- Big and small alternate, and one worker needs no cuts.
SELECT string_agg(table_name, ' ') AS tables, max(segments) AS segments
FROM tandem.simulate('{a,b,c,d,e}', ARRAY[:gb, 2 * :gb, 3 * :gb, 4 * :gb, 5 * :gb], 1);

-- No segment is below 8 MB.
SELECT size, count(*), min(bytes)
FROM unnest('{16777215,16777216,25165825}'::bigint[]) size, tandem.simulate('{t}', ARRAY[size], 64)
GROUP BY size ORDER BY size;

-- Empty tables are work too.
SELECT slot, count(*) BETWEEN 950 AND 1050 AS has_its_share, sum(bytes)
FROM tandem.simulate(array_fill('t'::text, '{4000}'), array_fill(0, '{4000}'), 4)
GROUP BY slot ORDER BY slot;

-- A bucket is closed at 10 GB, however large the database.
SELECT max(bytes) / :gb AS largest_bucket_gb
FROM (SELECT sum(bytes)::bigint AS bytes
	FROM tandem.simulate(array_fill('t'::text, '{4000}'), array_fill(:gb, '{4000}'), 2)
	GROUP BY bucket) buckets;

-- The extremes.
SELECT count(*) FROM tandem.simulate('{}', '{}', 4);
SELECT sum(bytes), min(bytes) > 0 FROM tandem.simulate('{t}', '{9223372036854775807}', 1024);
SELECT count(DISTINCT table_name), sum(bytes) = min(total) AS adds_up
FROM (SELECT array_agg(n::text) AS names, array_agg(100 * :gb / n) AS sizes,
	sum(100 * :gb / n) AS total
	FROM generate_series(1, 100000) n) given, tandem.simulate(names, sizes, 32);

SET tandem.workers = 3;
SELECT max(slot) FROM tandem.simulate('{t}', ARRAY[:gb]);
RESET tandem.workers;

-- Seeded databases: 1 to 400 tables of log-normal sizes, 2 to 64 workers, 20 GB
-- to 8 TB.  "error" is how far each size is from the truth.
CREATE FUNCTION pg_temp.uniform(seed text) RETURNS float8 LANGUAGE sql
RETURN (('x' || left(md5(seed), 8))::bit(32)::bigint + 0.5) / 2 ^ 32;

CREATE TEMP TABLE databases AS
SELECT id, 1 + floor(400 * pg_temp.uniform('tables' || id) ^ 2)::int AS tables,
	2 + floor(63 * pg_temp.uniform('workers' || id))::int AS workers,
	20e9 * 400 ^ pg_temp.uniform('total' || id) AS total,
	0.5 + 3 * pg_temp.uniform('skew' || id) AS skew
FROM generate_series(1, 200) id;

CREATE TEMP TABLE sizes AS
SELECT id, n::text AS table_name,
	(total * weight / sum(weight) OVER (PARTITION BY id))::bigint AS size,
	2 ^ (2 * pg_temp.uniform(seed || 'error') - 1) AS error
FROM databases, generate_series(1, tables) n, concat(id, '/', n) seed,
	exp(skew * sqrt(-2 * ln(pg_temp.uniform(seed))) * cosd(360 * pg_temp.uniform(seed || 'angle')))
		weight;

CREATE TEMP TABLE pieces AS
SELECT id, piece.*
FROM databases
JOIN (SELECT id, array_agg(table_name ORDER BY table_name) AS names,
	array_agg(size ORDER BY table_name) AS sizes
	FROM sizes GROUP BY id) given USING (id),
	tandem.simulate(names, sizes, workers) piece;
ANALYZE databases, sizes, pieces;

SELECT bool_and(planned.bytes IS NOT DISTINCT FROM size) AS sizes_add_up,
	bool_and(numbers = ARRAY(SELECT generate_series(1, segments))) AS segments_in_order,
	bool_and(buckets = segments) AS segments_in_separate_buckets,
	bool_and(segments = 1 OR smallest >= 8 * 1024 * 1024) AS no_segment_below_8_mb
FROM sizes
LEFT JOIN (SELECT id, table_name, segments, sum(bytes) AS bytes, min(bytes) AS smallest,
		array_agg(segment ORDER BY bucket) AS numbers, count(DISTINCT bucket) AS buckets
	FROM pieces GROUP BY id, table_name, segments) planned USING (id, table_name);

SELECT bool_and(starts_at = previous AND ends_at = starts_at + bytes) AS slots_work_without_gaps
FROM (SELECT *, lag(ends_at, 1, 0::bigint) OVER (PARTITION BY id, slot ORDER BY starts_at, ends_at)
	AS previous
	FROM pieces) run;

-- How long the buckets take if an idle worker takes the next, against the ideal.
CREATE FUNCTION pg_temp.overrun(buckets float8[], workers int) RETURNS float8 LANGUAGE plpgsql AS $$
DECLARE
	slots float8[] := array_fill(0, ARRAY[workers]);
	work float8;
BEGIN
	FOREACH work IN ARRAY buckets LOOP
		slots := ARRAY(SELECT unnest((slots[1] + work) || slots[2:]) ORDER BY 1);
	END LOOP;
	RETURN (SELECT max(slot) / avg(slot) FROM unnest(slots) slot);
END $$;

CREATE TEMP TABLE figures AS
SELECT max(ends_at) / (sum(bytes) / workers) AS planned,
	pg_temp.overrun(array_agg(true_bytes ORDER BY bucket), workers) AS misjudged,
	(sum(pieces) - tables) / workers AS cuts
FROM (SELECT id, bucket, count(*) AS pieces, max(ends_at) AS ends_at, sum(bytes) AS bytes,
		sum(bytes * error) AS true_bytes
	FROM pieces JOIN sizes USING (id, table_name) GROUP BY id, bucket) buckets
JOIN databases USING (id)
GROUP BY id, workers, tables;

SELECT count(*) AS databases, max(planned) <= 1.05 AS within_5_percent,
	percentile_cont(0.95) WITHIN GROUP (ORDER BY misjudged) <= 1.10 AS misjudged_within_10_percent,
	max(cuts) <= 10 AS few_cuts
FROM figures;

-- Bad arguments.
SELECT tandem.simulate(NULL, '{1}');
SELECT tandem.simulate('{a}', NULL);
SELECT tandem.simulate('{a,b}', '{1}');
SELECT tandem.simulate('{a,NULL}', '{1,2}');
SELECT tandem.simulate('{a,b}', '{1,NULL}');
SELECT tandem.simulate('{a,b}', '{1,-1}');
SELECT tandem.simulate('{a,b}', '{9223372036854775807,1}');
SELECT tandem.simulate('{a}', '{1}', 0);
SELECT tandem.simulate('{a}', array_fill(1, '{1000001}'));

DROP EXTENSION pg_tandem;

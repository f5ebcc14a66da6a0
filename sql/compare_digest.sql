-- Test that the C digest distinguishes rows exactly when their text differs.
CREATE EXTENSION pg_tandem;

CREATE FUNCTION pg_temp.digest(query text) RETURNS bytea RETURN tandem.digest_sums(query, 0);

SELECT what, pg_temp.digest(a) = pg_temp.digest(b) AS same FROM (VALUES
	('column boundaries', $$SELECT 'ab'::text, 'c'::text$$, $$SELECT 'a'::text, 'bc'::text$$),
	('null and empty', $$SELECT NULL::text$$, $$SELECT ''::text$$),
	('the place of a null', $$SELECT NULL::int, 1$$, $$SELECT 1, NULL::int$$),
	('scale', $$SELECT 1.0$$, $$SELECT 1.00$$),
	('sign', $$SELECT 1.5$$, $$SELECT -1.5$$),
	('negative zero', $$SELECT '0'::float8$$, $$SELECT '-0'::float8$$),
	('pairs of duplicates', $$VALUES (1), (1)$$, $$VALUES (2), (2)$$),
	('values that trade rows', $$VALUES (1, 1), (2, 2)$$, $$VALUES (1, 2), (2, 1)$$),
	('the end of a long value', $$SELECT repeat('x', 999) || 'a'$$,
		$$SELECT repeat('x', 999) || 'b'$$),
	('order of rows', $$VALUES (1), (2)$$, $$VALUES (2), (1)$$),
	('width of integers', $$SELECT (-1)::int2$$, $$SELECT (-1)::int8$$),
	('kinds of NaN', $$SELECT 'NaN'::float8$$, $$SELECT -'NaN'::float8$$)) pairs(what, a, b);

-- The listed hashes are those that were summed.
CREATE TABLE numbers AS SELECT generate_series(1, 100) AS n;
SELECT count(*), count(DISTINCT place) AS places,
	bool_and(relation = 'numbers'::regclass) AS relation,
	(sum(hash) - ('x' || encode(substr(pg_temp.digest('TABLE numbers'), 9),
		'hex'))::bit(64)::bigint) % 18446744073709551616 AS rest
FROM tandem.digest_rows('SELECT n, tableoid, ctid FROM numbers', '\xff');
SELECT array_agg(DISTINCT hash & 7) AS groups
	FROM tandem.digest_rows('SELECT n, tableoid, ctid FROM numbers', '\x82');

\set VERBOSITY terse
SELECT tandem.digest_sums('DELETE FROM numbers RETURNING n', 0);
SELECT tandem.digest_sums('', 0);
SELECT tandem.digest_sums('SELECT 1', 17);
SELECT tandem.digest_sums($$SELECT textout('a')$$, 0);
SELECT tandem.digest_rows('SELECT 1', '\xff');
SELECT tandem.digest_rows($$SELECT NULL::oid, NULL::tid$$, '\xff');
SELECT tandem.digest_rows('SELECT tableoid, ctid FROM numbers', '\xffffff');

DROP TABLE numbers;
DROP FUNCTION pg_temp.digest;
DROP EXTENSION pg_tandem;

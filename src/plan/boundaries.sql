
--
-- Boundary keys, which cut a table into runs of rows; see plan.h.
--

-- There is no unique index, so that no writer ever waits for another.  Of the rows for one owner,
-- source and table, only the newest counts.
CREATE TABLE tandem.boundary_sets (
	source text COLLATE "C" NOT NULL,
	table_name text COLLATE "C" NOT NULL,
	key_columns text[] NOT NULL,
	keys jsonb NOT NULL,
	-- This is how many keys were asked for.  A small table has fewer, until it grows.
	wanted integer NOT NULL,
	sampled_at timestamptz NOT NULL DEFAULT clock_timestamp(),
	owner regrole NOT NULL
);
CREATE INDEX ON tandem.boundary_sets (source, table_name);
SELECT pg_extension_config_dump('tandem.boundary_sets', '');
COMMENT ON TABLE tandem.boundary_sets IS
	'internal: each table''s boundary keys, as an array of arrays of strings';

CREATE VIEW tandem.boundaries WITH (security_barrier) AS
SELECT source, table_name, key_columns, ordinal::integer,
	ARRAY(SELECT jsonb_array_elements_text(key)) AS key, sampled_at, owner
FROM (SELECT DISTINCT ON (source, table_name, owner) *
	FROM tandem.boundary_sets
	WHERE pg_has_role(owner, 'USAGE')
	ORDER BY source, table_name, owner, sampled_at DESC) newest,
	jsonb_array_elements(keys) WITH ORDINALITY stored (key, ordinal);
COMMENT ON VIEW tandem.boundaries IS 'the stored keys that cut tables into runs of equal row count';
COMMENT ON COLUMN tandem.boundaries.source IS 'the node that was sampled';
COMMENT ON COLUMN tandem.boundaries.table_name IS
	'the table, qualified and quoted, as the source names it';
COMMENT ON COLUMN tandem.boundaries.key_columns IS 'the columns that the keys are of';
COMMENT ON COLUMN tandem.boundaries.ordinal IS 'the key''s place in ascending order, from 1';
COMMENT ON COLUMN tandem.boundaries.key IS 'a value for each key column, as text';
COMMENT ON COLUMN tandem.boundaries.sampled_at IS 'when the keys were taken';
COMMENT ON COLUMN tandem.boundaries.owner IS 'the role whose calls use them';

CREATE FUNCTION tandem.create_boundaries(table_name text, keys integer DEFAULT 63,
	key_columns text[] DEFAULT NULL, source text DEFAULT 'local')
RETURNS TABLE (ordinal integer, key text[])
LANGUAGE c AS 'MODULE_PATHNAME', 'tandem_create_boundaries';
COMMENT ON FUNCTION tandem.create_boundaries IS
	'samples and stores keys that cut a table into runs of equal row count';

CREATE FUNCTION tandem.predicates(table_name text, partitions integer, source text DEFAULT 'local')
RETURNS TABLE (part integer, predicate text)
LANGUAGE c AS 'MODULE_PATHNAME', 'tandem_predicates';
COMMENT ON FUNCTION tandem.predicates IS
	'gives disjoint conditions that together cover every possible row of a table';

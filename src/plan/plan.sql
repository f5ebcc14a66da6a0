
--
-- The planner: the durations that it learns from, and the functions that show its plans.
--

-- Users may read and write this table directly, and row-level security keeps each to its own rows.
-- There is no unique index, so that no writer ever waits for another.
CREATE TABLE tandem.durations (
	source text COLLATE "C" NOT NULL,
	table_name text COLLATE "C" NOT NULL,
	seconds double precision NOT NULL
		CONSTRAINT seconds_between_zero_and_a_billion CHECK (seconds BETWEEN 0 AND 1e9),
	recorded_at timestamptz NOT NULL DEFAULT clock_timestamp(),
	owner regrole NOT NULL DEFAULT quote_ident(current_user)::regrole
);
CREATE INDEX ON tandem.durations (source, table_name);
ALTER TABLE tandem.durations ENABLE ROW LEVEL SECURITY;
CREATE POLICY own_rows ON tandem.durations USING (pg_has_role(owner, 'USAGE'));
SELECT pg_extension_config_dump('tandem.durations', '');
COMMENT ON TABLE tandem.durations IS
	'how long each table took to copy; a plan uses the calling role''s newest row for a table';
COMMENT ON COLUMN tandem.durations.source IS 'the node that was copied from';
COMMENT ON COLUMN tandem.durations.table_name IS
	'the table, qualified and quoted, as the source names it';
COMMENT ON COLUMN tandem.durations.seconds IS 'the time of all workers on its rows and indexes';
COMMENT ON COLUMN tandem.durations.recorded_at IS 'when the row was written';
COMMENT ON COLUMN tandem.durations.owner IS 'the role whose plans use it';
COMMENT ON POLICY own_rows ON tandem.durations IS 'a role reads and writes its own durations';

CREATE FUNCTION tandem.simulate(names text[], sizes bigint[], workers integer DEFAULT NULL)
RETURNS TABLE (bucket integer, slot integer, table_name text, segment integer, segments integer,
	bytes bigint, starts_at bigint, ends_at bigint)
LANGUAGE c STABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'tandem_simulate';
COMMENT ON FUNCTION tandem.simulate IS
	'plans the work on tables of the given sizes, without reading any';

CREATE FUNCTION tandem.plan(tables text[] DEFAULT NULL, source text DEFAULT 'local',
	exclude text[] DEFAULT NULL, workers integer DEFAULT NULL, use_history boolean DEFAULT true)
RETURNS TABLE (bucket integer, slot integer, table_name text, segment integer, segments integer,
	bytes bigint, starts_at bigint, ends_at bigint, predicate text)
LANGUAGE c AS 'MODULE_PATHNAME', 'tandem_plan';
COMMENT ON FUNCTION tandem.plan IS 'lists the pieces in which a node''s tables would be copied';

CREATE FUNCTION tandem.explain_plan(tables text[] DEFAULT NULL, source text DEFAULT 'local',
	exclude text[] DEFAULT NULL, workers integer DEFAULT NULL, use_history boolean DEFAULT true)
RETURNS SETOF text
LANGUAGE c AS 'MODULE_PATHNAME', 'tandem_explain_plan';
COMMENT ON FUNCTION tandem.explain_plan IS
	'summarizes the plan for a node''s tables, with a timeline';

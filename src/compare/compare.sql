
-- Compares and repairs: their tables, views and functions.  compare.h defines the terms.

-- What one round of a compare leaves for the next, in chunks; see scratch_catalog.c.
CREATE TABLE tandem.compare_scratch (
	job_id bigint NOT NULL REFERENCES tandem.job ON DELETE CASCADE,
	table_no integer NOT NULL,
	task_no integer NOT NULL,
	-- NULL for the sums of a range, -1 for a match checksum, else the part of some listed hashes
	part integer,
	data bytea NOT NULL,
	chunk_id uuid PRIMARY KEY DEFAULT gen_random_uuid()
);
-- Hashes do not compress.
ALTER TABLE tandem.compare_scratch ALTER data SET STORAGE EXTERNAL;
CREATE INDEX ON tandem.compare_scratch (job_id, table_no, part);
COMMENT ON TABLE tandem.compare_scratch IS 'internal: sums and row hashes of running compares';

-- The candidates of a compare, which are the rows that may differ, in batches.  After the last
-- round these are all the rows that do differ.  A row of this table is a CandidateBatch.
CREATE TABLE tandem.suspect_batch (
	job_id bigint REFERENCES tandem.job ON DELETE CASCADE,
	table_no integer,
	part integer,
	batch_no integer,
	-- the last recheck that looked at the batch, or 0
	round integer NOT NULL,
	-- a hash of whatever gives "identities" their meaning; see digest_shape()
	shape bigint NOT NULL,
	-- for each candidate, its key as an array literal, or its hash if the table has no key
	identities text[] NOT NULL,
	-- four numbers for each candidate, as in struct Candidate
	history bigint[] NOT NULL,
	-- the verdict on the batch; zero until the last round
	missing bigint NOT NULL,
	extra bigint NOT NULL,
	changed bigint NOT NULL,
	unsettled bigint NOT NULL,
	PRIMARY KEY (job_id, table_no, part, batch_no)
);
COMMENT ON TABLE tandem.suspect_batch IS
	'internal: all the differences of a compare, for its repair';

-- The values of up to max_differences differing rows of each table, for users to read.
CREATE TABLE tandem.difference (
	job_id bigint NOT NULL REFERENCES tandem.job ON DELETE CASCADE,
	table_no integer NOT NULL,
	part integer NOT NULL,
	batch_no integer NOT NULL,
	kind text NOT NULL CHECK (kind IN ('missing', 'extra', 'changed')),
	key jsonb,
	columns text[],
	source_row jsonb,
	target_row jsonb
);
CREATE INDEX ON tandem.difference (job_id, table_no, part, batch_no);
COMMENT ON TABLE tandem.difference IS 'internal: see the view differences';

-- What tandem.compare_schema() would have returned, for a compare with definitions => true.
CREATE TABLE tandem.definition_difference (
	job_id bigint REFERENCES tandem.job ON DELETE CASCADE,
	difference_no integer,
	kind text NOT NULL,
	object_type text NOT NULL,
	object text NOT NULL,
	source_definition text,
	target_definition text,
	PRIMARY KEY (job_id, difference_no)
);
COMMENT ON TABLE tandem.definition_difference IS 'internal: see the view definition_differences';

SELECT pg_extension_config_dump('tandem.compare_scratch', '');
SELECT pg_extension_config_dump('tandem.suspect_batch', '');
SELECT pg_extension_config_dump('tandem.difference', '');
SELECT pg_extension_config_dump('tandem.definition_difference', '');

CREATE VIEW tandem.differences WITH (security_barrier) AS
SELECT d.job_id, t.table_name, d.kind, d.key, d.columns, d.source_row, d.target_row
FROM tandem.job j
	JOIN tandem.job_table t USING (job_id)
	JOIN tandem.difference d USING (job_id, table_no)
WHERE pg_has_role(j.owner, 'USAGE');
COMMENT ON VIEW tandem.differences IS
	'the rows that a compare found to differ, up to max_differences a table';
COMMENT ON COLUMN tandem.differences.job_id IS 'the compare';
COMMENT ON COLUMN tandem.differences.table_name IS
	'the table, qualified and quoted, as the source names it';
COMMENT ON COLUMN tandem.differences.kind IS
	'missing (on the source only), extra (on the target only) or changed';
COMMENT ON COLUMN tandem.differences.key IS 'the row''s key; null in a table without one';
COMMENT ON COLUMN tandem.differences.columns IS 'the columns in which a changed row differs';
COMMENT ON COLUMN tandem.differences.source_row IS 'the row on the source';
COMMENT ON COLUMN tandem.differences.target_row IS 'the row on the target';

CREATE VIEW tandem.definition_differences WITH (security_barrier) AS
SELECT d.job_id, d.kind, d.object_type, d.object, d.source_definition, d.target_definition
FROM tandem.job j JOIN tandem.definition_difference d USING (job_id)
WHERE pg_has_role(j.owner, 'USAGE');
COMMENT ON VIEW tandem.definition_differences IS 'the definitions that a compare found to differ';
COMMENT ON COLUMN tandem.definition_differences.job_id IS 'the compare';
COMMENT ON COLUMN tandem.definition_differences.kind IS
	'missing (on the source only), extra (on the target only), changed, behind or unreadable';
COMMENT ON COLUMN tandem.definition_differences.object_type IS
	'such as table, column, index or grant';
COMMENT ON COLUMN tandem.definition_differences.object IS 'its name, qualified and quoted';
COMMENT ON COLUMN tandem.definition_differences.source_definition IS 'what it is on the source';
COMMENT ON COLUMN tandem.definition_differences.target_definition IS 'what it is on the target';

-- This view is the one place where a verdict is reached.  A compare says "equal" only if it has
-- finished, has closed all its tables, and has left no row unsettled.  One that is to compare
-- definitions cannot finish before it has counted those that differ.
CREATE VIEW tandem.comparisons WITH (security_barrier) AS
SELECT j.job_id, j.state,
	CASE WHEN t.failed OR t.missing + t.extra + t.changed > 0 OR r.differing_definitions > 0
			THEN false
		WHEN j.state = 'done' AND NOT t.open AND t.unsettled = 0 THEN true END AS equal,
	t.tables, j.rows, t.missing, t.extra, t.changed, t.unsettled, j.elapsed,
	r.differing_definitions
FROM tandem.jobs j JOIN tandem.job r USING (job_id),
	LATERAL (SELECT count(*) AS tables,
			count(error) > 0 AS failed,
			count(*) FILTER (WHERE open) > 0 AS open,
			coalesce(sum(missing), 0)::bigint AS missing,
			coalesce(sum(extra), 0)::bigint AS extra,
			coalesce(sum(changed), 0)::bigint AS changed,
			coalesce(sum(unsettled), 0)::bigint AS unsettled
		FROM tandem.job_table t WHERE t.job_id = j.job_id) t
WHERE j.kind = 'compare' AND pg_has_role(r.owner, 'USAGE');
COMMENT ON VIEW tandem.comparisons IS 'the verdict of each compare, as tandem.compare() returns it';
COMMENT ON COLUMN tandem.comparisons.job_id IS 'what tandem.repair() takes';
COMMENT ON COLUMN tandem.comparisons.state IS 'running, done, failed, cancelled or interrupted';
COMMENT ON COLUMN tandem.comparisons.equal IS
	'false if a row or a definition differs, or a table failed;'
	' else null while unfinished, or if rows are unsettled';
COMMENT ON COLUMN tandem.comparisons.tables IS 'how many tables it covers';
COMMENT ON COLUMN tandem.comparisons.rows IS 'rows read on the source';
COMMENT ON COLUMN tandem.comparisons.missing IS 'rows on the source only';
COMMENT ON COLUMN tandem.comparisons.extra IS 'rows on the target only';
COMMENT ON COLUMN tandem.comparisons.changed IS 'rows with the same key and another value';
COMMENT ON COLUMN tandem.comparisons.unsettled IS
	'rows that kept changing, and could not be judged';
COMMENT ON COLUMN tandem.comparisons.elapsed IS
	'how long it has run, without the time between runs';
COMMENT ON COLUMN tandem.comparisons.differing_definitions IS
	'its rows in the view definition_differences; null unless it has compared definitions';

-- An equal compare is left out if it would hide differences that it did not look for.  So it must
-- cover all tables and all columns.  And if a compare has found definitions that differ, then this
-- one, or one in between, must have found those of the whole database equal.
CREATE VIEW tandem.last_comparisons WITH (security_barrier) AS
SELECT DISTINCT ON (source, target) source, target, job_id, state, equal, started_at
FROM (SELECT j.source, j.target, j.job_id, c.state, c.equal, j.started_at, j.options,
		max(j.job_id) FILTER (WHERE j.differing_definitions > 0) OVER so_far AS found_by,
		max(j.job_id) FILTER (WHERE j.differing_definitions = 0 AND j.options ->> 'tables' IS NULL)
			OVER so_far AS cleared_by
	FROM tandem.comparisons c JOIN tandem.job j USING (job_id)
	WHERE c.state <> 'running'
	WINDOW so_far AS (PARTITION BY j.source, j.target ORDER BY j.job_id)) c
WHERE equal IS NOT TRUE OR (options ->> 'mode' = 'rows' AND options ->> 'tables' IS NULL
	AND (found_by IS NULL OR cleared_by > found_by))
ORDER BY source, target, job_id DESC;
COMMENT ON VIEW tandem.last_comparisons IS
	'for each two nodes, the last compare that found all rows equal, or that did not end as equal';
COMMENT ON COLUMN tandem.last_comparisons.source IS 'the node that it took for right';
COMMENT ON COLUMN tandem.last_comparisons.target IS 'the node that it compared with that one';
COMMENT ON COLUMN tandem.last_comparisons.job_id IS 'the compare';
COMMENT ON COLUMN tandem.last_comparisons.state IS 'done, failed, cancelled or interrupted';
COMMENT ON COLUMN tandem.last_comparisons.equal IS 'its verdict, as in the view comparisons';
COMMENT ON COLUMN tandem.last_comparisons.started_at IS 'when it began';

-- A repair keeps its counts in the columns of job_table that a compare uses for what it found.
CREATE VIEW tandem.repairs WITH (security_barrier) AS
SELECT j.job_id, j.state, t.inserted, t.updated, t.deleted, j.elapsed
FROM tandem.jobs j JOIN tandem.job r USING (job_id),
	LATERAL (SELECT coalesce(sum(missing), 0)::bigint AS inserted,
			coalesce(sum(changed), 0)::bigint AS updated,
			coalesce(sum(extra), 0)::bigint AS deleted
		FROM tandem.job_table t WHERE t.job_id = j.job_id) t
WHERE j.kind = 'repair' AND pg_has_role(r.owner, 'USAGE');
COMMENT ON VIEW tandem.repairs IS 'the outcome of each repair, as tandem.repair() returns it';
COMMENT ON COLUMN tandem.repairs.job_id IS 'the job';
COMMENT ON COLUMN tandem.repairs.state IS 'running, done, failed, cancelled or interrupted';
COMMENT ON COLUMN tandem.repairs.inserted IS 'rows that were missing on the target';
COMMENT ON COLUMN tandem.repairs.updated IS 'rows that were changed there';
COMMENT ON COLUMN tandem.repairs.deleted IS 'rows that were extra there';
COMMENT ON COLUMN tandem.repairs.elapsed IS 'how long it has run, without the time between runs';

CREATE FUNCTION tandem.compare(
	target text,
	tables text[] DEFAULT NULL,
	source text DEFAULT 'local',
	exclude text[] DEFAULT NULL,
	workers integer DEFAULT NULL,
	mode text DEFAULT 'rows',
	max_differences integer DEFAULT 1000,
	rechecks integer DEFAULT 3,
	recheck_delay interval DEFAULT '1 s',
	fail_on_difference boolean DEFAULT false,
	wait boolean DEFAULT true,
	definitions boolean DEFAULT false,
	owners boolean DEFAULT true,
	sequences boolean DEFAULT true,
	max_rate text DEFAULT NULL)
RETURNS SETOF tandem.comparisons AS 'MODULE_PATHNAME', 'tandem_compare' LANGUAGE C ROWS 1;
COMMENT ON FUNCTION tandem.compare IS
	'finds the rows, and if asked the definitions, in which two databases differ';

CREATE FUNCTION tandem.repair(job_id bigint, wait boolean DEFAULT true)
RETURNS SETOF tandem.repairs AS 'MODULE_PATHNAME', 'tandem_repair' LANGUAGE C ROWS 1;
COMMENT ON FUNCTION tandem.repair IS 'makes the target match wherever a compare found differences';

CREATE FUNCTION tandem.repair_script(job_id bigint)
RETURNS SETOF text AS 'MODULE_PATHNAME', 'tandem_repair_script' LANGUAGE C;
COMMENT ON FUNCTION tandem.repair_script IS
	'the same repair as lines of SQL for psql on the target; changes nothing';

-- A compare calls the next two functions on the nodes, whose version of the extension may not be
-- its own.  Their results must therefore not change.
CREATE FUNCTION tandem.digest_sums(query text, bits integer)
RETURNS bytea AS 'MODULE_PATHNAME', 'tandem_digest_sums' LANGUAGE C STRICT STABLE;
COMMENT ON FUNCTION tandem.digest_sums IS
	'internal: the count of a query''s rows, and the sums of their hashes by group';

CREATE FUNCTION tandem.digest_rows(query text, groups bytea)
RETURNS TABLE (hash bigint, relation oid, place tid)
AS 'MODULE_PATHNAME', 'tandem_digest_rows' LANGUAGE C STRICT STABLE;
COMMENT ON FUNCTION tandem.digest_rows IS
	'internal: the hashes of those rows of a query that are in some groups';

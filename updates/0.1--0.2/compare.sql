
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

SELECT pg_extension_config_dump('tandem.definition_difference', '');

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

-- Definitions now count in the verdict.
CREATE OR REPLACE VIEW tandem.comparisons WITH (security_barrier) AS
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
COMMENT ON COLUMN tandem.comparisons.equal IS
	'false if a row or a definition differs, or a table failed;'
	' else null while unfinished, or if rows are unsettled';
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

-- grants.sql gives the new function the grants of the old one.
DROP FUNCTION tandem.compare;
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

-- The view jobs shows pg_monitor the jobs of all roles, and this one must not.
CREATE OR REPLACE VIEW tandem.repairs WITH (security_barrier) AS
SELECT j.job_id, j.state, t.inserted, t.updated, t.deleted, j.elapsed
FROM tandem.jobs j JOIN tandem.job r USING (job_id),
	LATERAL (SELECT coalesce(sum(missing), 0)::bigint AS inserted,
			coalesce(sum(changed), 0)::bigint AS updated,
			coalesce(sum(extra), 0)::bigint AS deleted
		FROM tandem.job_table t WHERE t.job_id = j.job_id) t
WHERE j.kind = 'repair' AND pg_has_role(r.owner, 'USAGE');

/*-------------------------------------------------------------------------
 * metrics.sql
 *	  The view that monitoring systems read.
 *
 * It reads only the extension's tables, and none whose size grows with a stream's
 * tables or with the jobs.  A series keeps its row when its value is unknown.
 * Beware that greatest() ignores a null, and so would turn that into zero.
 *-------------------------------------------------------------------------
 */

-- A stream without destinations still has a slot, whose metrics are then shown with no target.
CREATE VIEW tandem.metrics WITH (security_barrier) AS
WITH streams AS (
	SELECT s.stream_id, s.name, s.owner, s.source_lsn, s.reported_at, t.running, t.halt
	FROM tandem.stream s JOIN tandem.stream_status t USING (stream_id)
	WHERE pg_has_role(s.owner, 'USAGE') OR pg_has_role('pg_monitor', 'USAGE')
), slots AS (
	SELECT s.*, c.capture_id, c.is_clone, c.error, k.is_current,
		CASE WHEN k.is_current AND c.restart_lsn IS NOT NULL
			THEN greatest(s.source_lsn - c.restart_lsn, 0) END AS retained_bytes,
		CASE WHEN k.is_current THEN c.failover_ready::integer END AS failover_ready,
		extract(epoch FROM clock_timestamp() - s.reported_at) AS seconds_since_report
	FROM streams s JOIN tandem.capture c USING (stream_id)
		JOIN tandem.capture_status k USING (capture_id)
), exceptions AS MATERIALIZED (
	-- If one destination has most rows, a count for each would scan the whole table each time.
	SELECT destination_id, count(*) FROM tandem.exception GROUP BY 1
), failures AS MATERIALIZED (
	SELECT destination_id, count(*) FROM tandem.schema_change WHERE status = 'failed' GROUP BY 1
)
SELECT m.metric, c.name AS stream, NULL::text AS target, m.value, c.owner
FROM slots c, LATERAL (VALUES
	('stream_up', CASE WHEN pg_is_in_recovery() THEN NULL
		WHEN NOT c.running OR c.halt IS NOT NULL OR c.error IS NOT NULL THEN 0
		WHEN c.is_current THEN 1 END::float8),
	('retained_bytes', c.retained_bytes),
	('seconds_since_report', c.seconds_since_report),
	('failover_ready', c.failover_ready)) m(metric, value)
WHERE NOT c.is_clone AND (m.metric = 'stream_up'
	OR c.stream_id NOT IN (SELECT stream_id FROM tandem.destination))
UNION ALL
SELECT m.metric, c.name, d.target, m.value, c.owner
FROM slots c JOIN tandem.destination d USING (capture_id)
	JOIN tandem.destination_status t USING (destination_id)
	LEFT JOIN exceptions e USING (destination_id) LEFT JOIN failures f USING (destination_id),
	-- A position says nothing of tables that are being loaded, or that have missed changes.
	LATERAL (SELECT c.is_current AND d.position IS NOT NULL AND d.job_id IS NULL
		AND d.state <> 'needs_resync') l(lag_is_known),
	LATERAL (VALUES
	('destination_up', CASE WHEN pg_is_in_recovery() THEN NULL WHEN t.state <> 'streaming' THEN 0
		WHEN c.is_current THEN 1 END::float8),
	('has_error', CASE WHEN NOT pg_is_in_recovery() THEN (t.error IS NOT NULL)::integer END),
	('seconds_in_state', CASE WHEN NOT pg_is_in_recovery()
		THEN extract(epoch FROM clock_timestamp() - t.state_since) END),
	('lag_seconds', CASE WHEN l.lag_is_known
		THEN greatest(extract(epoch FROM clock_timestamp() - d.behind_since), 0) END),
	('lag_bytes', CASE WHEN l.lag_is_known THEN greatest(c.source_lsn - d.position, 0) END),
	('retained_bytes',
		CASE WHEN c.is_current AND d.state = 'needs_resync' THEN 0 ELSE c.retained_bytes END),
	('exceptions', coalesce(e.count, 0)),
	('failed_schema_changes', coalesce(f.count, 0)),
	('seconds_since_report', c.seconds_since_report),
	('seconds_since_verified', extract(epoch FROM clock_timestamp() - d.verified_at)),
	('failover_ready', c.failover_ready)) m(metric, value);
COMMENT ON VIEW tandem.metrics IS
	'the health of the current role''s streams, as numbers; for pg_monitor, of all roles';
COMMENT ON COLUMN tandem.metrics.metric IS 'what is measured';
COMMENT ON COLUMN tandem.metrics.stream IS 'the stream''s name';
COMMENT ON COLUMN tandem.metrics.target IS 'the destination''s node; null for the stream itself';
COMMENT ON COLUMN tandem.metrics.value IS 'null if it is not known';
COMMENT ON COLUMN tandem.metrics.owner IS
	'the role that owns the stream, which tells apart streams of the same name';

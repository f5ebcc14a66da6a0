
ALTER TABLE tandem.job ADD differing_definitions bigint,
	ADD altered_after interval NOT NULL DEFAULT '0', ADD altered_share numeric NOT NULL DEFAULT 0;
ALTER TABLE tandem.job_task ADD share numeric NOT NULL DEFAULT 0;

-- Members of pg_monitor now see the jobs of all roles.
CREATE OR REPLACE VIEW tandem.jobs WITH (security_barrier) AS
SELECT j.job_id, j.kind, j.source, j.target, s.state, j.phase,
	CASE WHEN s.state = 'done' THEN 100.0 ELSE least(round(100 * t.share, 1), 99.9) END AS percent,
	t.rows, t.bytes,
	(t.bytes / nullif(extract(epoch FROM e.elapsed), 0))::bigint AS bytes_per_second,
	CASE WHEN s.state = 'running' THEN make_interval(secs => ceil(greatest(
		CASE WHEN t.share > j.altered_share + 0.001
			THEN extract(epoch FROM e.elapsed - j.altered_after)
				* (1 - t.share) / (t.share - j.altered_share) END,
		nullif(t.bytes_left, 0) / r.max_rate)))
	END AS eta,
	j.started_at, j.finished_at,
	CASE WHEN pg_has_role(j.owner, 'USAGE') THEN j.error ELSE j.error_code END AS error,
	e.elapsed, r.max_rate
FROM tandem.job j,
	LATERAL (SELECT nullif((j.options ->> 'max_rate')::bigint, 0) AS max_rate) r,
	LATERAL (SELECT tandem.job_state(j.job_id, j.state) AS state) s,
	LATERAL (
		SELECT coalesce(sum(k.rows), 0)::bigint AS rows, coalesce(sum(k.bytes), 0)::bigint AS bytes,
			max(greatest(k.started_at, k.finished_at)) AS last_sign,
			sum(k.expected_bytes * (1 - p.share)) AS bytes_left,
			coalesce(sum(k.work * p.share) / nullif(sum(k.work), 0), 0) AS share
		FROM tandem.job_task k,
			LATERAL (SELECT CASE k.state
				WHEN 'done' THEN 1
				WHEN 'running' THEN least(0.95,
					greatest(k.share, k.bytes::numeric / greatest(k.expected_bytes, 1)))
				ELSE 0 END AS share) p
		WHERE k.job_id = j.job_id) t,
	LATERAL (
		SELECT greatest(CASE s.state WHEN 'running' THEN clock_timestamp()
			ELSE coalesce(j.finished_at, t.last_sign) END - j.started_at - j.paused, '0') AS elapsed
	) e
WHERE pg_has_role(j.owner, 'USAGE') OR pg_has_role('pg_monitor', 'USAGE');
COMMENT ON VIEW tandem.jobs IS
	'the jobs of the current role, with their progress; for pg_monitor, of all roles';
COMMENT ON COLUMN tandem.jobs.error IS 'why it failed; of another role''s, the SQLSTATE';
COMMENT ON COLUMN tandem.jobs.max_rate IS 'bytes that it may read a second; null if unlimited';

CREATE FUNCTION tandem.alter_job(job_id bigint, max_rate text)
RETURNS SETOF tandem.jobs
AS 'MODULE_PATHNAME', 'tandem_alter_job' LANGUAGE C ROWS 1;
COMMENT ON FUNCTION tandem.alter_job IS
	'changes how many bytes of the source a job may read a second; ''0'' lifts the limit';

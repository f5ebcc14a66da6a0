
ALTER TABLE tandem.job ADD differing_definitions bigint;

-- Members of pg_monitor now see the jobs of all roles.
CREATE OR REPLACE VIEW tandem.jobs WITH (security_barrier) AS
SELECT j.job_id, j.kind, j.source, j.target, s.state, j.phase,
	CASE WHEN s.state = 'done' THEN 100.0 ELSE least(round(100 * t.share, 1), 99.9) END AS percent,
	t.rows, t.bytes,
	(t.bytes / nullif(extract(epoch FROM e.elapsed), 0))::bigint AS bytes_per_second,
	CASE WHEN s.state = 'running' AND t.share > 0.001
		THEN make_interval(secs => ceil(extract(epoch FROM e.elapsed) * (1 - t.share) / t.share))
	END AS eta,
	j.started_at, j.finished_at,
	CASE WHEN pg_has_role(j.owner, 'USAGE') THEN j.error ELSE j.error_code END AS error,
	e.elapsed
FROM tandem.job j,
	LATERAL (SELECT tandem.job_state(j.job_id, j.state) AS state) s,
	LATERAL (
		SELECT coalesce(sum(k.rows), 0)::bigint AS rows, coalesce(sum(k.bytes), 0)::bigint AS bytes,
			max(greatest(k.started_at, k.finished_at)) AS last_sign,
			coalesce(sum(k.work * CASE k.state
					WHEN 'done' THEN 1
					WHEN 'running'
						THEN least(k.bytes::numeric / greatest(k.expected_bytes, 1), 0.95)
					ELSE 0 END)
				/ nullif(sum(k.work), 0), 0) AS share
		FROM tandem.job_task k WHERE k.job_id = j.job_id) t,
	LATERAL (
		SELECT greatest(CASE s.state WHEN 'running' THEN clock_timestamp()
			ELSE coalesce(j.finished_at, t.last_sign) END - j.started_at - j.paused, '0') AS elapsed
	) e
WHERE pg_has_role(j.owner, 'USAGE') OR pg_has_role('pg_monitor', 'USAGE');
COMMENT ON VIEW tandem.jobs IS
	'the jobs of the current role, with their progress; for pg_monitor, of all roles';
COMMENT ON COLUMN tandem.jobs.error IS 'why it failed; of another role''s, the SQLSTATE';

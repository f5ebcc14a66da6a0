
-- A compare that finds only some tables equal, or only the keys or the counts, is left out, so
-- that it does not hide an earlier one that found differences.
CREATE VIEW tandem.last_comparisons WITH (security_barrier) AS
SELECT DISTINCT ON (j.source, j.target) j.source, j.target, j.job_id, c.state, c.equal, j.started_at
FROM tandem.comparisons c JOIN tandem.job j USING (job_id)
WHERE c.state <> 'running' AND (c.equal IS NOT TRUE
	OR (j.options ->> 'mode' = 'rows' AND j.options ->> 'tables' IS NULL))
ORDER BY j.source, j.target, j.job_id DESC;
COMMENT ON VIEW tandem.last_comparisons IS
	'for each two nodes, the last compare that found all rows equal, or that did not end as equal';
COMMENT ON COLUMN tandem.last_comparisons.source IS 'the node that it took for right';
COMMENT ON COLUMN tandem.last_comparisons.target IS 'the node that it compared with that one';
COMMENT ON COLUMN tandem.last_comparisons.job_id IS 'the compare';
COMMENT ON COLUMN tandem.last_comparisons.state IS 'done, failed, cancelled or interrupted';
COMMENT ON COLUMN tandem.last_comparisons.equal IS 'its verdict, as in the view comparisons';
COMMENT ON COLUMN tandem.last_comparisons.started_at IS 'when it began';


/*
 * The SQL interface of the copy job.  tandem.copy() is implemented in copy.c.
 */

CREATE TYPE tandem.copy_result AS (
	job_id bigint, state text, tables bigint, rows bigint, bytes bigint, elapsed interval);
COMMENT ON TYPE tandem.copy_result IS 'what tandem.copy() returns';
COMMENT ON COLUMN tandem.copy_result.job_id IS 'the job';
COMMENT ON COLUMN tandem.copy_result.state IS 'running, done, failed, cancelled or interrupted';
COMMENT ON COLUMN tandem.copy_result.tables IS 'how many tables it covers';
COMMENT ON COLUMN tandem.copy_result.rows IS 'rows copied so far';
COMMENT ON COLUMN tandem.copy_result.bytes IS 'bytes copied so far';
COMMENT ON COLUMN tandem.copy_result.elapsed
	IS 'how long it has run, without the time between runs';

CREATE FUNCTION tandem.copy(
	target text, tables text[] DEFAULT NULL, source text DEFAULT 'local',
	exclude text[] DEFAULT NULL, workers integer DEFAULT NULL, if_exists text DEFAULT 'error',
	owners boolean DEFAULT true, wait boolean DEFAULT true, max_rate text DEFAULT NULL)
RETURNS SETOF tandem.copy_result AS 'MODULE_PATHNAME', 'tandem_copy' LANGUAGE C ROWS 1;
COMMENT ON FUNCTION tandem.copy IS 'copies a database, or some of its tables, in parallel';


CREATE TYPE tandem.copy_result AS (
	job_id bigint, state text, tables bigint, rows bigint, bytes bigint, elapsed interval);
COMMENT ON TYPE tandem.copy_result IS 'what tandem.copy() returns';

CREATE FUNCTION tandem.copy(
	target text, tables text[] DEFAULT NULL, source text DEFAULT 'local', exclude text[] DEFAULT NULL,
	workers integer DEFAULT NULL, if_exists text DEFAULT 'error', owners boolean DEFAULT true,
	wait boolean DEFAULT true)
RETURNS SETOF tandem.copy_result AS 'MODULE_PATHNAME', 'tandem_copy' LANGUAGE C ROWS 1;
COMMENT ON FUNCTION tandem.copy IS 'copies a database, or some of its tables, in parallel';

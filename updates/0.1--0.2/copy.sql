
DROP FUNCTION tandem.copy;
CREATE FUNCTION tandem.copy(
	target text, tables text[] DEFAULT NULL, source text DEFAULT 'local',
	exclude text[] DEFAULT NULL, workers integer DEFAULT NULL, if_exists text DEFAULT 'error',
	owners boolean DEFAULT true, wait boolean DEFAULT true, max_rate text DEFAULT NULL)
RETURNS SETOF tandem.copy_result AS 'MODULE_PATHNAME', 'tandem_copy' LANGUAGE C ROWS 1;
COMMENT ON FUNCTION tandem.copy IS 'copies a database, or some of its tables, in parallel';


--
-- The HTML report of a job; see report.c.
--

CREATE FUNCTION tandem.report(job_id bigint) RETURNS text
AS 'MODULE_PATHNAME', 'tandem_report' LANGUAGE C;
COMMENT ON FUNCTION tandem.report IS
	'a job''s timeline, rates and tables, as one self-contained HTML page';

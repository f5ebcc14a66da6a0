
--
-- What members of pg_monitor may do.  This ends the install script.
--

-- They may read the views metrics, jobs, streams and destinations.  A view's functions are called
-- with the privileges of its reader.  These three tell no more than the views do.
GRANT USAGE ON SCHEMA tandem TO pg_monitor;
GRANT EXECUTE ON FUNCTION tandem.job_state, tandem.stream_is_running, tandem.is_preloaded
TO pg_monitor;

-- USAGE on the schema would also let pg_monitor add durations.  Allow that only to those of its
-- members that may use the extension anyway.
CREATE POLICY admitted ON tandem.durations AS RESTRICTIVE FOR INSERT
WITH CHECK (NOT pg_has_role('pg_monitor', 'USAGE')
	OR has_function_privilege('tandem.library_version'::regproc::oid, 'EXECUTE'));
COMMENT ON POLICY admitted ON tandem.durations IS
	'membership of pg_monitor is not enough to add rows';


-- Members of pg_monitor may read the views jobs, streams and destinations, which call these.
GRANT USAGE ON SCHEMA tandem TO pg_monitor;
GRANT EXECUTE ON FUNCTION tandem.job_state, tandem.stream_is_running, tandem.is_preloaded TO pg_monitor;

CREATE POLICY admitted ON tandem.durations AS RESTRICTIVE FOR INSERT
WITH CHECK (NOT pg_has_role('pg_monitor', 'USAGE') OR has_function_privilege('tandem.library_version'::regproc::oid, 'EXECUTE'));
COMMENT ON POLICY admitted ON tandem.durations IS 'membership of pg_monitor is not enough to add rows';

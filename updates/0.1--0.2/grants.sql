
-- A GRANT in an extension's script records the object's whole ACL as its initial one, which pg_dump
-- then leaves out.  The grants below belong to the users of this database, or are on objects that
-- have some of theirs.  They must not be recorded, so they are run as if outside the script.
CREATE FUNCTION tandem.run_outside_script(statement text) RETURNS void
AS 'MODULE_PATHNAME', 'tandem_run_outside_script' LANGUAGE C STRICT;

-- A role that could use the extension before the update may execute the new functions too.
SELECT tandem.run_outside_script(
	format('GRANT EXECUTE ON FUNCTION %s TO %s', oid::regprocedure, grantee))
FROM pg_proc, unnest(current_setting('pg_tandem_script.admitted')::text[]) grantee
WHERE pronamespace = 'tandem'::regnamespace AND proname <> 'run_outside_script'
	AND tableoid || '/' || oid <> ALL (current_setting('pg_tandem_script.earlier_objects')::text[]);

SELECT tandem.run_outside_script(format('GRANT EXECUTE ON FUNCTION %s TO %s%s', oid::regprocedure,
	grantee, CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END))
FROM pg_proc, jsonb_to_recordset(current_setting('pg_tandem_script.grants')::jsonb)
	AS g(name name, grantee text, is_grantable boolean)
WHERE pronamespace = 'tandem'::regnamespace AND proname = name
	AND tableoid || '/' || oid <> ALL (current_setting('pg_tandem_script.earlier_objects')::text[]);

SELECT tandem.run_outside_script('GRANT USAGE ON SCHEMA tandem TO pg_monitor;'
	'GRANT EXECUTE ON FUNCTION tandem.job_state, tandem.stream_is_running, tandem.is_preloaded '
	'TO pg_monitor');

DROP FUNCTION tandem.run_outside_script;

-- USAGE on the schema would also let pg_monitor add durations.  Allow that only to those of its
-- members that may use the extension anyway.
CREATE POLICY admitted ON tandem.durations AS RESTRICTIVE FOR INSERT
WITH CHECK (NOT pg_has_role('pg_monitor', 'USAGE')
	OR has_function_privilege('tandem.library_version'::regproc::oid, 'EXECUTE'));
COMMENT ON POLICY admitted ON tandem.durations IS
	'membership of pg_monitor is not enough to add rows';

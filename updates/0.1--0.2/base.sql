\echo Use "ALTER EXTENSION pg_tandem UPDATE" to load this file. \quit

-- This fails if the session, or the postmaster, loaded the library before the new one was
-- installed.
DO $$
BEGIN
	CREATE FUNCTION tandem.library_version() RETURNS text
	AS 'MODULE_PATHNAME', 'tandem_library_version' LANGUAGE C STABLE;
EXCEPTION WHEN undefined_function THEN
	RAISE object_not_in_prerequisite_state USING
		MESSAGE = 'cannot update pg_tandem while its library of version 0.1 is loaded',
		HINT = 'Run the command in a new session.'
			' If the library is preloaded, restart the server first.';
END $$;
COMMENT ON FUNCTION tandem.library_version IS
	'internal: the version of the library that this session has loaded';

-- Processes that were started with the old library must not go on with the new tables.  The
-- postmaster starts a stream's worker again, with the new library, and that waits for this update.
DO $$
DECLARE
	running record;
BEGIN
	PERFORM pg_terminate_backend(pid, 60000) FROM tandem.stream
	WHERE tandem.stream_is_running(stream_id);
	FOR running IN SELECT job_id, pid FROM tandem.job
		WHERE tandem.job_state(job_id, state) = 'running'
	LOOP
		RAISE object_in_use USING
			MESSAGE = format('cannot update pg_tandem while job %s is running', running.job_id),
			HINT = format('Wait for it, or stop it with pg_cancel_backend(%s)'
				' and resume it after the update.', running.pid);
	END LOOP;
END $$;

-- For privileges.sql and grants.sql: the objects that were there, and the roles that may execute
-- all of the functions.
SELECT set_config('pg_tandem_script.earlier_objects',
	array_agg(classid || '/' || objid)::text, true)
FROM pg_depend
WHERE refclassid = 'pg_extension'::regclass
	AND refobjid = (SELECT oid FROM pg_extension WHERE extname = 'pg_tandem')
	AND objid <> 'tandem.library_version'::regproc;
WITH earlier AS (SELECT * FROM pg_proc
	WHERE pronamespace = 'tandem'::regnamespace AND proname <> 'library_version')
SELECT set_config('pg_tandem_script.admitted', ARRAY(
	SELECT coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC')
	FROM earlier, aclexplode(proacl) WHERE grantee <> proowner
	GROUP BY grantee HAVING count(DISTINCT oid) = (SELECT count(*) FROM earlier))::text, true);

-- A function that gains an argument is dropped and created again, and gets its grants back.
SELECT set_config('pg_tandem_script.grants', coalesce(jsonb_agg(jsonb_build_object(
	'name', proname, 'grantee', coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC'),
	'is_grantable', is_grantable)), '[]')::text, true)
FROM pg_proc, aclexplode(proacl)
WHERE pronamespace = 'tandem'::regnamespace AND proname <> 'library_version'
	AND grantee <> proowner;


-- A role is admitted by USAGE on the schema and the wrapper, and EXECUTE on the
-- functions.  The installer's default privileges must admit nobody, least of all
-- to the tables.
REVOKE ALL ON ALL FUNCTIONS IN SCHEMA tandem FROM PUBLIC;
DO $$
DECLARE
	grantee text;
BEGIN
	FOR grantee IN SELECT DISTINCT coalesce(nullif(a.grantee, 0)::regrole::text, 'PUBLIC')
		FROM pg_default_acl, aclexplode(defaclacl) a WHERE a.grantee <> quote_ident(current_user)::regrole
	LOOP
		EXECUTE format('REVOKE ALL ON SCHEMA tandem FROM %1$s; REVOKE ALL ON ALL FUNCTIONS IN SCHEMA tandem FROM %1$s;'
			'REVOKE ALL ON ALL TABLES IN SCHEMA tandem FROM %1$s; REVOKE ALL ON ALL SEQUENCES IN SCHEMA tandem FROM %1$s', grantee);
	END LOOP;
END $$;

-- What keeps each role to its own rows is open to whoever may use the schema.
GRANT SELECT, INSERT, UPDATE, DELETE ON tandem.durations TO PUBLIC;
DO $$
DECLARE
	barrier regclass;
BEGIN
	FOR barrier IN SELECT oid FROM pg_class WHERE relnamespace = 'tandem'::regnamespace AND 'security_barrier=true' = ANY (reloptions)
	LOOP
		EXECUTE format('GRANT SELECT ON %s TO PUBLIC', barrier);
	END LOOP;
END $$;

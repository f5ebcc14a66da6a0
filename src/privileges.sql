
CREATE FUNCTION tandem.note_owner() RETURNS trigger
AS 'MODULE_PATHNAME', 'tandem_note_owner' LANGUAGE C;
COMMENT ON FUNCTION tandem.note_owner IS 'internal: makes a table depend on the owner of a row';

DO $$
DECLARE
	owned regclass;
BEGIN
	FOR owned IN SELECT attrelid FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
		WHERE relnamespace = 'tandem'::regnamespace AND relkind = 'r' AND attname = 'owner'
	LOOP
		EXECUTE format('CREATE TRIGGER note_owner AFTER INSERT OR UPDATE OF owner ON %1$s FOR EACH ROW EXECUTE FUNCTION tandem.note_owner();'
			'ALTER TABLE %1$s ENABLE ALWAYS TRIGGER note_owner;'
			'COMMENT ON TRIGGER note_owner ON %1$s IS ''keeps DROP ROLE from leaving rows without an owner''', owned);
	END LOOP;
END $$;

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


--
-- Privileges, triggers and replica identities for the objects that a script has made.  This runs
-- near the end of the install script and of every update script.  It leaves the grants on older
-- objects as they are.
--

-- A role may use the extension once it has been granted USAGE on the schema and on the foreign-data
-- wrapper, and EXECUTE on the functions.  The installer's default privileges must not let anybody
-- in, least of all to the tables, so revoke whatever those have granted.  The security-barrier
-- views show each role only its own rows, and are open to whoever may use the schema.
DO $$
DECLARE
	grantees text := concat_ws(', ', 'PUBLIC', (
		SELECT string_agg(DISTINCT a.grantee::regrole::text, ', ')
		FROM pg_default_acl, aclexplode(defaclacl) a
		WHERE a.grantee NOT IN (0, quote_ident(current_user)::regrole)));
	made record;
BEGIN
	FOR made IN SELECT kind, identity, is_open FROM (
			SELECT 'SCHEMA', tableoid, oid, false FROM pg_namespace WHERE nspname = 'tandem'
			UNION ALL
			SELECT 'FUNCTION', tableoid, oid, false FROM pg_proc
			WHERE pronamespace = 'tandem'::regnamespace
			UNION ALL
			SELECT 'TABLE', tableoid, oid, 'security_barrier=true' = ANY (reloptions) FROM pg_class
			WHERE relnamespace = 'tandem'::regnamespace AND relkind IN ('r', 'v', 'S')
		) o(kind, classid, objid, is_open),
		pg_identify_object(classid, objid, 0)
		WHERE classid || '/' || objid
			<> ALL (current_setting('pg_tandem_script.earlier_objects')::text[])
	LOOP
		EXECUTE format('REVOKE ALL ON %s %s FROM %s', made.kind, made.identity, grantees);
		IF made.is_open THEN
			EXECUTE format('GRANT SELECT ON %s TO PUBLIC', made.identity);
		ELSIF made.identity = 'tandem.durations' THEN
			GRANT SELECT, INSERT, UPDATE, DELETE ON tandem.durations TO PUBLIC;
		END IF;
	END LOOP;
END $$;

-- Give each table with an "owner" column the trigger that keeps DROP ROLE from leaving its rows
-- behind; see guard/owners.c.
DO $$
DECLARE
	owned regclass;
BEGIN
	FOR owned IN SELECT attrelid FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
		WHERE relnamespace = 'tandem'::regnamespace AND relkind = 'r' AND attname = 'owner'
			AND NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND tgname = 'note_owner')
	LOOP
		EXECUTE format(
			'CREATE TRIGGER note_owner AFTER INSERT OR UPDATE OF owner ON %1$s '
			'FOR EACH ROW EXECUTE FUNCTION tandem.note_owner();'
			'ALTER TABLE %1$s ENABLE ALWAYS TRIGGER note_owner;'
			'COMMENT ON TRIGGER note_owner ON %1$s IS '
			'''keeps DROP ROLE from leaving rows without an owner''',
			owned);
	END LOOP;
END $$;

-- Give each table without a primary key a replica identity.  If a publication ever includes our
-- tables, dropping a stream must still be able to delete its rows.
DO $$
DECLARE
	keyless regclass;
BEGIN
	FOR keyless IN SELECT oid FROM pg_class c
		WHERE relnamespace = 'tandem'::regnamespace AND relkind = 'r' AND relreplident = 'd'
			AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary)
	LOOP
		EXECUTE format('ALTER TABLE %s REPLICA IDENTITY FULL', keyless);
	END LOOP;
END $$;

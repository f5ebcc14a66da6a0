
--
-- The triggers that keep DDL from leaving replication slots or rows behind; see guard.h.
--

CREATE FUNCTION tandem.guard_streams() RETURNS event_trigger
AS 'MODULE_PATHNAME', 'tandem_guard_streams' LANGUAGE C;
COMMENT ON FUNCTION tandem.guard_streams IS
	'internal: refuses to drop or rename what a stream needs';

-- Both event triggers are enabled ALWAYS, so that they also fire under session_replication_role =
-- replica.
CREATE EVENT TRIGGER tandem_guard_streams ON ddl_command_start
WHEN TAG IN ('DROP EXTENSION', 'DROP OWNED', 'ALTER SCHEMA', 'ALTER SERVER')
EXECUTE FUNCTION tandem.guard_streams();
ALTER EVENT TRIGGER tandem_guard_streams ENABLE ALWAYS;
COMMENT ON EVENT TRIGGER tandem_guard_streams IS 'keeps a stream''s slot from being forgotten';

CREATE EVENT TRIGGER tandem_guard_nodes ON sql_drop WHEN TAG IN ('DROP SERVER', 'DROP OWNED')
EXECUTE FUNCTION tandem.guard_streams();
ALTER EVENT TRIGGER tandem_guard_nodes ENABLE ALWAYS;
COMMENT ON EVENT TRIGGER tandem_guard_nodes IS 'keeps a stream''s nodes from being dropped';

-- privileges.sql puts this trigger function on each table that has an "owner" column.
CREATE FUNCTION tandem.note_owner() RETURNS trigger
AS 'MODULE_PATHNAME', 'tandem_note_owner' LANGUAGE C;
COMMENT ON FUNCTION tandem.note_owner IS 'internal: makes a table depend on the owner of a row';

-- Refuse to be installed beside a publication FOR ALL TABLES.  Its subscribers lack our tables, so
-- even while those are empty, no subscription could be created or refreshed.
DO $$
DECLARE
	publication name := (SELECT min(pubname::text) FROM pg_publication WHERE puballtables);
BEGIN
	IF publication IS NOT NULL THEN
		RAISE object_not_in_prerequisite_state USING
			MESSAGE = format('publication "%s" would include the tables of pg_tandem', publication),
			DETAIL = 'It is FOR ALL TABLES, and writing to them would stop its subscribers.',
			HINT = 'Install pg_tandem in another database of this server and add this one as a '
				'node, or have the publication list its tables or schemas.';
	END IF;
END $$;

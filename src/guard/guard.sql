
CREATE FUNCTION tandem.guard_streams() RETURNS event_trigger
AS 'MODULE_PATHNAME', 'tandem_guard_streams' LANGUAGE C;
COMMENT ON FUNCTION tandem.guard_streams IS 'internal: refuses to drop the extension while it has streams, or to rename its schema';

CREATE EVENT TRIGGER tandem_guard_streams ON ddl_command_start WHEN TAG IN ('DROP EXTENSION', 'DROP OWNED', 'ALTER SCHEMA')
EXECUTE FUNCTION tandem.guard_streams();
ALTER EVENT TRIGGER tandem_guard_streams ENABLE ALWAYS;
COMMENT ON EVENT TRIGGER tandem_guard_streams IS 'keeps a stream''s slot from being forgotten';

CREATE FUNCTION tandem.note_owner() RETURNS trigger
AS 'MODULE_PATHNAME', 'tandem_note_owner' LANGUAGE C;
COMMENT ON FUNCTION tandem.note_owner IS 'internal: makes a table depend on the owner of a row';

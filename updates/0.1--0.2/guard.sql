
COMMENT ON FUNCTION tandem.guard_streams IS
	'internal: refuses to drop or rename what a stream needs';

DROP EVENT TRIGGER tandem_guard_streams;
CREATE EVENT TRIGGER tandem_guard_streams ON ddl_command_start
WHEN TAG IN ('DROP EXTENSION', 'DROP OWNED', 'ALTER SCHEMA', 'ALTER SERVER')
EXECUTE FUNCTION tandem.guard_streams();
ALTER EVENT TRIGGER tandem_guard_streams ENABLE ALWAYS;
COMMENT ON EVENT TRIGGER tandem_guard_streams IS 'keeps a stream''s slot from being forgotten';

CREATE EVENT TRIGGER tandem_guard_nodes ON sql_drop WHEN TAG IN ('DROP SERVER', 'DROP OWNED')
EXECUTE FUNCTION tandem.guard_streams();
ALTER EVENT TRIGGER tandem_guard_nodes ENABLE ALWAYS;
COMMENT ON EVENT TRIGGER tandem_guard_nodes IS 'keeps a stream''s nodes from being dropped';

CREATE EVENT TRIGGER tandem_guard_unlogged ON ddl_command_start
WHEN TAG IN ('ALTER TABLE') EXECUTE FUNCTION tandem.guard_identities();
ALTER EVENT TRIGGER tandem_guard_unlogged ENABLE ALWAYS;
COMMENT ON EVENT TRIGGER tandem_guard_unlogged IS
	'unpublishes a streamed table, so that it can be made unlogged';

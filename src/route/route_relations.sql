
-- Before a table can be detached or renamed, record which routers and mappings cover it.  See
-- route/covered_tables.c.
CREATE FUNCTION tandem.keep_routed() RETURNS event_trigger
AS 'MODULE_PATHNAME', 'tandem_keep_routed' LANGUAGE C;
COMMENT ON FUNCTION tandem.keep_routed IS
	'internal: notes the tables that are under a router or a mapping';

CREATE EVENT TRIGGER tandem_keep_routed ON ddl_command_start
WHEN TAG IN ('ALTER TABLE', 'ALTER INDEX', 'ALTER SCHEMA')
EXECUTE FUNCTION tandem.keep_routed();
ALTER EVENT TRIGGER tandem_keep_routed ENABLE ALWAYS;
COMMENT ON EVENT TRIGGER tandem_keep_routed IS
	'lets a table that is detached or renamed keep its routers and masks';

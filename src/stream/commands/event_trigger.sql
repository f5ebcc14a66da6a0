/*-------------------------------------------------------------------------
 * event_trigger.sql
 *	  Keep the user's DDL from making the writes to a streamed table fail.
 *
 * The triggers are enabled ALWAYS, so that they fire under any
 * session_replication_role.  event_trigger.c has the details.
 *-------------------------------------------------------------------------
 */

CREATE FUNCTION tandem.guard_identities() RETURNS event_trigger
AS 'MODULE_PATHNAME', 'tandem_guard_identities' LANGUAGE C;
COMMENT ON FUNCTION tandem.guard_identities IS
	'internal: keeps a table without a replica identity out of every stream''s publication';

CREATE EVENT TRIGGER tandem_guard_identities ON ddl_command_end
EXECUTE FUNCTION tandem.guard_identities();
ALTER EVENT TRIGGER tandem_guard_identities ENABLE ALWAYS;
COMMENT ON EVENT TRIGGER tandem_guard_identities IS
	'unpublishes a table that loses its replica identity, so that its updates do not fail';

CREATE EVENT TRIGGER tandem_guard_identity_indexes ON ddl_command_start
WHEN TAG IN ('DROP INDEX') EXECUTE FUNCTION tandem.guard_identities();
ALTER EVENT TRIGGER tandem_guard_identity_indexes ENABLE ALWAYS;
COMMENT ON EVENT TRIGGER tandem_guard_identity_indexes IS
	'refuses to drop a streamed table''s replica identity concurrently';

CREATE EVENT TRIGGER tandem_guard_unlogged ON ddl_command_start
WHEN TAG IN ('ALTER TABLE') EXECUTE FUNCTION tandem.guard_identities();
ALTER EVENT TRIGGER tandem_guard_unlogged ENABLE ALWAYS;
COMMENT ON EVENT TRIGGER tandem_guard_unlogged IS
	'unpublishes a streamed table, so that it can be made unlogged';

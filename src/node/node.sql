
-- A node is a foreign server of the wrapper "tandem", with a user mapping for each role that uses
-- it.  The wrapper has no handler, so no foreign table can be read through it.
CREATE FUNCTION tandem.validate_options(options text[], catalog oid) RETURNS void
AS 'MODULE_PATHNAME', 'tandem_validate_options' LANGUAGE C STRICT;
COMMENT ON FUNCTION tandem.validate_options IS 'internal: checks the options of a node';

CREATE FOREIGN DATA WRAPPER tandem VALIDATOR tandem.validate_options;
COMMENT ON FOREIGN DATA WRAPPER tandem IS 'its servers are the nodes of pg_tandem';

CREATE FUNCTION tandem.add_node(
	name text, conninfo text, external_id text DEFAULT NULL, node_group text DEFAULT NULL)
RETURNS void AS 'MODULE_PATHNAME', 'tandem_add_node' LANGUAGE C;
COMMENT ON FUNCTION tandem.add_node IS 'registers a database, without connecting to it';

CREATE FUNCTION tandem.alter_node(
	name text, conninfo text DEFAULT NULL, external_id text DEFAULT NULL,
	node_group text DEFAULT NULL)
RETURNS void AS 'MODULE_PATHNAME', 'tandem_alter_node' LANGUAGE C;
COMMENT ON FUNCTION tandem.alter_node IS 'changes what is given of a node';

CREATE FUNCTION tandem.drop_node(name text) RETURNS void
AS 'MODULE_PATHNAME', 'tandem_drop_node' LANGUAGE C;
COMMENT ON FUNCTION tandem.drop_node IS 'forgets a node that nothing is using';

CREATE FUNCTION tandem.list_nodes()
RETURNS TABLE (name text, conninfo text, external_id text, node_group text)
AS 'MODULE_PATHNAME', 'tandem_list_nodes' LANGUAGE C STABLE ROWS 10;
COMMENT ON FUNCTION tandem.list_nodes IS 'internal: the rows of the view nodes';

CREATE VIEW tandem.nodes WITH (security_barrier) AS SELECT * FROM tandem.list_nodes();
COMMENT ON VIEW tandem.nodes IS 'the nodes that the current role may use, without passwords';
COMMENT ON COLUMN tandem.nodes.name IS 'what calls know it by';
COMMENT ON COLUMN tandem.nodes.conninfo IS 'its connection string, without secrets';
COMMENT ON COLUMN tandem.nodes.external_id IS
	'what routers know it by; the name, unless one was given';
COMMENT ON COLUMN tandem.nodes.node_group IS 'the group whose routers and mappings it obeys';

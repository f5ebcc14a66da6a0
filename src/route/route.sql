
-- Routers, mappings and approvals; route/route.h has an overview.

CREATE TABLE tandem.router (
	router_id bigserial PRIMARY KEY,
	owner regrole NOT NULL,
	source text NOT NULL,
	node_group text NOT NULL,
	-- a name from the table in route/router_kinds.c
	kind text NOT NULL,
	-- the call's other arguments, as they were given
	definition jsonb NOT NULL
);
COMMENT ON TABLE tandem.router IS 'internal: see the view routers';

-- A row for each topmost table of a router, which holds for that table's descendants too.  The
-- columns are described at struct Route in route/routing.h.
CREATE TABLE tandem.router_table (
	router_id bigint REFERENCES tandem.router ON DELETE CASCADE,
	table_name text,
	condition text,
	reads text[] NOT NULL,
	row_only boolean NOT NULL,
	plain_column text,
	input_table text,
	own_columns text[],
	input_columns text[],
	enforced boolean NOT NULL,
	operators text[],
	ignores_settings boolean NOT NULL DEFAULT false,
	PRIMARY KEY (router_id, table_name)
);
COMMENT ON TABLE tandem.router_table IS 'internal: what each router means for each of its tables';

CREATE TABLE tandem.mapping (
	mapping_id bigserial PRIMARY KEY,
	owner regrole NOT NULL,
	source text NOT NULL,
	node_group text NOT NULL,
	table_name text NOT NULL,
	target_schema text,
	target_name text,
	key_columns text[],
	exclude_columns text[],
	expressions jsonb,
	-- if the mapping masks or excludes anything, only these columns are sent; otherwise NULL
	sent_columns text[],
	-- for each masked column: {"sql": ..., "reads": [...], "ignores_settings": ...}
	masks jsonb NOT NULL,
	UNIQUE (owner, source, node_group, table_name)
);
COMMENT ON TABLE tandem.mapping IS 'internal: see the view mappings';

-- This lets a table that is detached or renamed keep the routers and masks that it had; see
-- route/covered_tables.c.  It is not dumped, because its OIDs would mean nothing after a restore.
CREATE TABLE tandem.routed_relation (
	owner regrole NOT NULL,
	source text NOT NULL,
	table_name text NOT NULL,
	relid oid NOT NULL
);
COMMENT ON TABLE tandem.routed_relation IS
	'internal: the tables that have been seen under each name that has a router or a mapping';

CREATE VIEW tandem.routed_name AS
SELECT owner, source, table_name FROM tandem.router JOIN tandem.router_table USING (router_id)
UNION SELECT owner, source, table_name FROM tandem.mapping;
COMMENT ON VIEW tandem.routed_name IS 'internal: the names that have a router or a mapping';

SELECT pg_extension_config_dump('tandem.router', '');
SELECT pg_extension_config_dump('tandem.router_router_id_seq', '');
SELECT pg_extension_config_dump('tandem.router_table', '');
SELECT pg_extension_config_dump('tandem.mapping', '');
SELECT pg_extension_config_dump('tandem.mapping_mapping_id_seq', '');

CREATE TABLE tandem.route_group (
	group_id bigserial PRIMARY KEY,
	owner regrole NOT NULL,
	source text NOT NULL,
	node_group text NOT NULL,
	new_tables text NOT NULL DEFAULT 'withhold',
	-- has the group been sent anything?  Until then, nothing is new to it.
	sent boolean NOT NULL DEFAULT false,
	-- are new columns withheld?
	guards_columns boolean NOT NULL DEFAULT false,
	-- identifies the database whose OIDs known_table has; NULL if no records have been saved
	lineage text,
	-- raised by each call that changes what the group gets
	version bigint NOT NULL DEFAULT 1,
	UNIQUE (owner, source, node_group)
);
COMMENT ON TABLE tandem.route_group IS
	'internal: the state of each group that has had routers or mappings';

-- The columns are described at struct KnownTable in route/withheld.h.
CREATE TABLE tandem.known_table (
	known_id bigserial PRIMARY KEY,
	group_id bigint NOT NULL REFERENCES tandem.route_group ON DELETE CASCADE,
	definition bigint NOT NULL DEFAULT 0,
	relid oid NOT NULL DEFAULT 0,
	table_name text NOT NULL,
	columns text[] NOT NULL DEFAULT '{}',
	inputs text[] NOT NULL DEFAULT '{}',
	had_router boolean NOT NULL DEFAULT false,
	had_mask boolean NOT NULL DEFAULT false,
	revision integer NOT NULL DEFAULT 0,
	gone_at timestamptz
);
CREATE INDEX ON tandem.known_table (group_id);
COMMENT ON TABLE tandem.known_table IS
	'internal: the tables and columns that a group may have, and that its routers '
	'and mappings were made for';

SELECT pg_extension_config_dump('tandem.route_group', '');
SELECT pg_extension_config_dump('tandem.route_group_group_id_seq', '');
SELECT pg_extension_config_dump('tandem.known_table', '');
SELECT pg_extension_config_dump('tandem.known_table_known_id_seq', '');

CREATE VIEW tandem.routed_group AS
SELECT owner, source, node_group, bool_or(defined) AS has_definitions
FROM (SELECT owner, source, node_group, true AS defined FROM tandem.router
	UNION ALL SELECT owner, source, node_group, true FROM tandem.mapping
	UNION ALL SELECT owner, source, node_group, false FROM tandem.route_group WHERE sent) g
GROUP BY owner, source, node_group;
COMMENT ON VIEW tandem.routed_group IS
	'internal: the groups that have routers or mappings, or have been sent rows under some';

-- Hashing the ids is enough, because a router or a mapping that is replaced gets a new one.
CREATE VIEW tandem.routing_version AS
SELECT owner, source, md5(string_agg(id, ',' ORDER BY id)) AS version
FROM (SELECT owner, source, router_id::text AS id FROM tandem.router
	UNION ALL SELECT owner, source, (-mapping_id)::text FROM tandem.mapping
	UNION ALL SELECT owner, source, group_id || ':' || version FROM tandem.route_group WHERE sent) r
GROUP BY owner, source;
COMMENT ON VIEW tandem.routing_version IS
	'internal: changes with the routers, mappings and approvals of a source';

CREATE VIEW tandem.routers WITH (security_barrier) AS
SELECT router_id, source, node_group, kind,
	ARRAY(SELECT table_name FROM tandem.router_table t WHERE t.router_id = r.router_id ORDER BY 1)
		AS tables,
	definition
FROM tandem.router r
WHERE pg_has_role(owner, 'USAGE');
COMMENT ON VIEW tandem.routers IS 'the routers of the current role';
COMMENT ON COLUMN tandem.routers.router_id IS 'what tandem.drop_router() takes';
COMMENT ON COLUMN tandem.routers.source IS 'the node whose rows it routes';
COMMENT ON COLUMN tandem.routers.node_group IS 'the group among whose nodes it chooses';
COMMENT ON COLUMN tandem.routers.kind IS 'column, filter, lookup, parent, query or function';
COMMENT ON COLUMN tandem.routers.tables IS 'its topmost tables; each stands for its whole tree';
COMMENT ON COLUMN tandem.routers.definition IS 'the other arguments of the call that made it';

CREATE VIEW tandem.mappings WITH (security_barrier) AS
SELECT source, node_group, table_name,
	quote_ident(target_schema) || '.' || quote_ident(target_name) AS target_table,
	key_columns, exclude_columns, expressions
FROM tandem.mapping
WHERE pg_has_role(owner, 'USAGE');
COMMENT ON VIEW tandem.mappings IS 'the mappings of the current role';
COMMENT ON COLUMN tandem.mappings.source IS 'the node that has the table';
COMMENT ON COLUMN tandem.mappings.node_group IS 'the group whose nodes get it this way';
COMMENT ON COLUMN tandem.mappings.table_name IS
	'the table, qualified and quoted, as the source names it';
COMMENT ON COLUMN tandem.mappings.target_table IS 'its name on those nodes, if that is another';
COMMENT ON COLUMN tandem.mappings.key_columns IS
	'the columns that serve as its key, if they were named';
COMMENT ON COLUMN tandem.mappings.exclude_columns IS 'the columns that are left out';
COMMENT ON COLUMN tandem.mappings.expressions IS 'the mask of each masked column';

-- There is a function for each kind of router.  route/route.h has the steps for adding one.
CREATE FUNCTION tandem.route_by_column(node_group text, tables text[], column_name text,
	matches text DEFAULT 'external_id', all_value text DEFAULT NULL, source text DEFAULT 'local')
RETURNS bigint AS 'MODULE_PATHNAME', 'tandem_route_by_column' LANGUAGE C;
COMMENT ON FUNCTION tandem.route_by_column IS
	'sends a row to the node that one of its columns names';

CREATE FUNCTION tandem.route_by_filter(node_group text, tables text[], condition text,
	source text DEFAULT 'local')
RETURNS bigint AS 'MODULE_PATHNAME', 'tandem_route_by_filter' LANGUAGE C;
COMMENT ON FUNCTION tandem.route_by_filter IS
	'sends a row to every node for which a condition holds';

CREATE FUNCTION tandem.route_by_lookup(node_group text, tables text[], column_name text,
	lookup_table text, lookup_key text, lookup_node text, all_value text DEFAULT NULL,
	source text DEFAULT 'local')
RETURNS bigint AS 'MODULE_PATHNAME', 'tandem_route_by_lookup' LANGUAGE C;
COMMENT ON FUNCTION tandem.route_by_lookup IS
	'sends a row to the nodes that a table lists for one of its values';

CREATE FUNCTION tandem.route_by_parent(node_group text, tables text[], parent text,
	columns text[] DEFAULT NULL, source text DEFAULT 'local')
RETURNS bigint AS 'MODULE_PATHNAME', 'tandem_route_by_parent' LANGUAGE C;
COMMENT ON FUNCTION tandem.route_by_parent IS 'sends a row wherever its parent row goes';

CREATE FUNCTION tandem.route_by_query(node_group text, tables text[], query text,
	reload boolean DEFAULT false, source text DEFAULT 'local')
RETURNS bigint AS 'MODULE_PATHNAME', 'tandem_route_by_query' LANGUAGE C;
COMMENT ON FUNCTION tandem.route_by_query IS
	'sends a row, which is r, to the ids that a query returns';

CREATE FUNCTION tandem.route_by_function(node_group text, tables text[], function_name text,
	source text DEFAULT 'local')
RETURNS bigint AS 'MODULE_PATHNAME', 'tandem_route_by_function' LANGUAGE C;
COMMENT ON FUNCTION tandem.route_by_function IS
	'sends a row to the ids that a function of the source returns for it';

CREATE FUNCTION tandem.drop_router(router_id bigint)
RETURNS void AS 'MODULE_PATHNAME', 'tandem_drop_router' LANGUAGE C;
COMMENT ON FUNCTION tandem.drop_router IS 'removes a router';

CREATE FUNCTION tandem.map_table(node_group text, table_name text, target_table text DEFAULT NULL,
	key_columns text[] DEFAULT NULL, exclude_columns text[] DEFAULT NULL,
	expressions jsonb DEFAULT NULL, source text DEFAULT 'local')
RETURNS void AS 'MODULE_PATHNAME', 'tandem_map_table' LANGUAGE C;
COMMENT ON FUNCTION tandem.map_table IS
	'renames a table for a group of nodes, names its key, or leaves out or masks columns';

CREATE FUNCTION tandem.unmap_table(node_group text, table_name text, source text DEFAULT 'local')
RETURNS void AS 'MODULE_PATHNAME', 'tandem_unmap_table' LANGUAGE C;
COMMENT ON FUNCTION tandem.unmap_table IS 'removes a mapping';

CREATE FUNCTION tandem.explain_route(table_name text, target text, source text DEFAULT 'local')
RETURNS text AS 'MODULE_PATHNAME', 'tandem_explain_route' LANGUAGE C;
COMMENT ON FUNCTION tandem.explain_route IS 'the SELECT that yields a node''s rows of a table';

CREATE FUNCTION tandem.list_withheld()
RETURNS TABLE (source text, node_group text, table_name text, column_name text, reason text)
AS 'MODULE_PATHNAME', 'tandem_list_withheld' LANGUAGE C ROWS 10;
COMMENT ON FUNCTION tandem.list_withheld IS 'internal: the rows of the view withheld';

CREATE VIEW tandem.withheld WITH (security_barrier) AS SELECT * FROM tandem.list_withheld();
COMMENT ON VIEW tandem.withheld IS
	'what the current role''s groups are not sent until somebody decides';
COMMENT ON COLUMN tandem.withheld.source IS 'the node that has the table';
COMMENT ON COLUMN tandem.withheld.node_group IS 'the group that it is withheld from';
COMMENT ON COLUMN tandem.withheld.table_name IS
	'the table, qualified and quoted; NULL if the source could not be asked';
COMMENT ON COLUMN tandem.withheld.column_name IS 'the column; NULL for the whole table';
COMMENT ON COLUMN tandem.withheld.reason IS 'why it is withheld';

CREATE FUNCTION tandem.approve(node_group text, tables text[], source text DEFAULT 'local')
RETURNS void AS 'MODULE_PATHNAME', 'tandem_approve' LANGUAGE C;
COMMENT ON FUNCTION tandem.approve IS
	'lets withheld tables and their withheld columns go to a group';

CREATE FUNCTION tandem.set_group(node_group text, new_tables text DEFAULT 'withhold',
	source text DEFAULT 'local')
RETURNS void AS 'MODULE_PATHNAME', 'tandem_set_group' LANGUAGE C;
COMMENT ON FUNCTION tandem.set_group IS
	'says whether new tables are withheld from a group or sent to it';

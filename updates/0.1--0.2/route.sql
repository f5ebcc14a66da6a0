
ALTER TABLE tandem.router_table ADD ignores_settings boolean NOT NULL DEFAULT false;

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
CREATE OR REPLACE VIEW tandem.routing_version AS
SELECT owner, source, md5(string_agg(id, ',' ORDER BY id)) AS version
FROM (SELECT owner, source, router_id::text AS id FROM tandem.router
	UNION ALL SELECT owner, source, (-mapping_id)::text FROM tandem.mapping
	UNION ALL SELECT owner, source, group_id || ':' || version FROM tandem.route_group WHERE sent) r
GROUP BY owner, source;
COMMENT ON VIEW tandem.routing_version IS
	'internal: changes with the routers, mappings and approvals of a source';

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

-- Approve the tables and columns that the sources have now, so that the update withholds nothing.
CREATE FUNCTION tandem.approve_existing() RETURNS void
AS 'MODULE_PATHNAME', 'tandem_approve_existing' LANGUAGE C;
SELECT tandem.approve_existing();
DROP FUNCTION tandem.approve_existing;

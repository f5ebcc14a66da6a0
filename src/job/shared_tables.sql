
--
-- The tables of each target that also hold rows which are not from the source; see shared_tables.c.
--

CREATE TABLE tandem.shared_table (
	-- These two identify the table even after the target has been restored from a dump.  "target"
	-- becomes NULL when its node is dropped.
	target text,
	table_name text NOT NULL,
	-- These two identify it even after it has been renamed, and under another node's name.  They
	-- are NULL in rows that were derived from version 0.1.
	database text,
	relid oid,
	UNIQUE (target, table_name)
);
COMMENT ON TABLE tandem.shared_table IS
	'internal: the tables of each target that held other rows when ours were added';
SELECT pg_extension_config_dump('tandem.shared_table', '');

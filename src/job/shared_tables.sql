
CREATE TABLE tandem.shared_table (
	-- A table is found by these two after a restore of the target.  The node is NULL once it is dropped.
	target text,
	table_name text NOT NULL,
	-- It is found by these after a renaming, and under another node's name.  Version 0.1 noted neither.
	database text,
	relid oid,
	UNIQUE (target, table_name)
);
COMMENT ON TABLE tandem.shared_table IS 'internal: the tables of each target that held other rows when ours were added';
SELECT pg_extension_config_dump('tandem.shared_table', '');

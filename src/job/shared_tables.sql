
CREATE TABLE tandem.shared_table (
	target text,
	-- as the target names it; with the OID there, so that it is found after either a restore or a renaming
	table_name text,
	relid oid,
	PRIMARY KEY (target, table_name)
);
COMMENT ON TABLE tandem.shared_table IS 'internal: the tables of each target that held other rows when ours were added';
SELECT pg_extension_config_dump('tandem.shared_table', '');

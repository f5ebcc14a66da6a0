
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

-- Version 0.1 did not record whether a table had rows before an append.  So a table counts as
-- shared if the last copy into it was an append that did not create it.
INSERT INTO tandem.shared_table (target, table_name)
SELECT target, name FROM (
	SELECT DISTINCT ON (1, 2) j.target,
		coalesce(quote_ident(m.target_schema) || '.' || quote_ident(m.target_name), t.table_name)
			AS name,
		j.options ->> 'if_exists' = 'append' AND NOT t.created AS appended
	FROM tandem.job j JOIN tandem.job_table t USING (job_id)
		LEFT JOIN tandem.mapping m
			ON (m.owner, m.source, m.table_name) = (j.owner, j.source, t.table_name)
			AND EXISTS (SELECT FROM pg_foreign_server
				WHERE srvname = j.target AND 'node_group=' || m.node_group = ANY (srvoptions))
	WHERE j.kind = 'copy'
		AND (j.options ->> 'if_exists' = 'append' OR (j.state = 'done' AND NOT j.options ? 'level'))
	ORDER BY 1, 2, j.job_id DESC) last_copy
WHERE appended;

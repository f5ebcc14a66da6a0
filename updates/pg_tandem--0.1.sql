\echo Use "CREATE EXTENSION pg_tandem" to load this file. \quit

-- Created here rather than by the control file, so that a schema of this name
-- that somebody else prepared is refused instead of adopted.
CREATE SCHEMA tandem;
COMMENT ON SCHEMA tandem IS 'pg_tandem: keeps databases in step';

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
	name text, conninfo text DEFAULT NULL, external_id text DEFAULT NULL, node_group text DEFAULT NULL)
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
COMMENT ON COLUMN tandem.nodes.external_id IS 'what routers know it by; the name, unless one was given';
COMMENT ON COLUMN tandem.nodes.node_group IS 'the group whose routers and mappings it obeys';

-- There is no unique index, so that no writer ever waits for another.  Of the
-- rows for one owner, source and table, the newest counts.
CREATE TABLE tandem.boundary_sets (
	source text COLLATE "C" NOT NULL,
	table_name text COLLATE "C" NOT NULL,
	key_columns text[] NOT NULL,
	keys jsonb NOT NULL,
	-- how many were asked for; a small table has fewer, until it grows
	wanted integer NOT NULL,
	sampled_at timestamptz NOT NULL DEFAULT clock_timestamp(),
	owner regrole NOT NULL
);
CREATE INDEX ON tandem.boundary_sets (source, table_name);
SELECT pg_extension_config_dump('tandem.boundary_sets', '');
COMMENT ON TABLE tandem.boundary_sets IS 'internal: each table''s boundary keys, as an array of arrays of strings';

CREATE VIEW tandem.boundaries WITH (security_barrier) AS
SELECT source, table_name, key_columns, ordinal::integer,
	ARRAY(SELECT jsonb_array_elements_text(key)) AS key, sampled_at, owner
FROM (SELECT DISTINCT ON (source, table_name, owner) *
	FROM tandem.boundary_sets
	WHERE pg_has_role(owner, 'USAGE')
	ORDER BY source, table_name, owner, sampled_at DESC) newest,
	jsonb_array_elements(keys) WITH ORDINALITY stored (key, ordinal);
COMMENT ON VIEW tandem.boundaries IS 'the stored keys that cut tables into runs of equal row count';
COMMENT ON COLUMN tandem.boundaries.source IS 'the node that was sampled';
COMMENT ON COLUMN tandem.boundaries.table_name IS 'the table, qualified and quoted, as the source names it';
COMMENT ON COLUMN tandem.boundaries.key_columns IS 'the columns that the keys are of';
COMMENT ON COLUMN tandem.boundaries.ordinal IS 'the key''s place in ascending order, from 1';
COMMENT ON COLUMN tandem.boundaries.key IS 'a value for each key column, as text';
COMMENT ON COLUMN tandem.boundaries.sampled_at IS 'when the keys were taken';
COMMENT ON COLUMN tandem.boundaries.owner IS 'the role whose calls use them';

CREATE FUNCTION tandem.create_boundaries(table_name text, keys integer DEFAULT 63,
	key_columns text[] DEFAULT NULL, source text DEFAULT 'local')
RETURNS TABLE (ordinal integer, key text[])
LANGUAGE c AS 'MODULE_PATHNAME', 'tandem_create_boundaries';
COMMENT ON FUNCTION tandem.create_boundaries IS 'samples and stores keys that cut a table into runs of equal row count';

CREATE FUNCTION tandem.predicates(table_name text, partitions integer, source text DEFAULT 'local')
RETURNS TABLE (part integer, predicate text)
LANGUAGE c AS 'MODULE_PATHNAME', 'tandem_predicates';
COMMENT ON FUNCTION tandem.predicates IS 'gives disjoint conditions that together cover every possible row of a table';

-- There is no unique index, so that no writer ever waits for another.
CREATE TABLE tandem.durations (
	source text COLLATE "C" NOT NULL,
	table_name text COLLATE "C" NOT NULL,
	seconds double precision NOT NULL
		CONSTRAINT seconds_between_zero_and_a_billion CHECK (seconds BETWEEN 0 AND 1e9),
	recorded_at timestamptz NOT NULL DEFAULT clock_timestamp(),
	owner regrole NOT NULL DEFAULT quote_ident(current_user)::regrole
);
CREATE INDEX ON tandem.durations (source, table_name);
ALTER TABLE tandem.durations ENABLE ROW LEVEL SECURITY;
CREATE POLICY own_rows ON tandem.durations USING (pg_has_role(owner, 'USAGE'));
SELECT pg_extension_config_dump('tandem.durations', '');
COMMENT ON TABLE tandem.durations IS
	'how long each table took to copy; a plan uses the calling role''s newest row for a table';
COMMENT ON COLUMN tandem.durations.source IS 'the node that was copied from';
COMMENT ON COLUMN tandem.durations.table_name IS 'the table, qualified and quoted, as the source names it';
COMMENT ON COLUMN tandem.durations.seconds IS 'the time of all workers on its rows and indexes';
COMMENT ON COLUMN tandem.durations.recorded_at IS 'when the row was written';
COMMENT ON COLUMN tandem.durations.owner IS 'the role whose plans use it';
COMMENT ON POLICY own_rows ON tandem.durations IS 'a role reads and writes its own durations';

CREATE FUNCTION tandem.simulate(names text[], sizes bigint[], workers integer DEFAULT NULL)
RETURNS TABLE (bucket integer, slot integer, table_name text, segment integer, segments integer,
	bytes bigint, starts_at bigint, ends_at bigint)
LANGUAGE c STABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'tandem_simulate';
COMMENT ON FUNCTION tandem.simulate IS 'plans the work on tables of the given sizes, without reading any';

CREATE FUNCTION tandem.plan(tables text[] DEFAULT NULL, source text DEFAULT 'local',
	exclude text[] DEFAULT NULL, workers integer DEFAULT NULL, use_history boolean DEFAULT true)
RETURNS TABLE (bucket integer, slot integer, table_name text, segment integer, segments integer,
	bytes bigint, starts_at bigint, ends_at bigint, predicate text)
LANGUAGE c AS 'MODULE_PATHNAME', 'tandem_plan';
COMMENT ON FUNCTION tandem.plan IS 'lists the pieces in which a node''s tables would be copied';

CREATE FUNCTION tandem.explain_plan(tables text[] DEFAULT NULL, source text DEFAULT 'local',
	exclude text[] DEFAULT NULL, workers integer DEFAULT NULL, use_history boolean DEFAULT true)
RETURNS SETOF text
LANGUAGE c AS 'MODULE_PATHNAME', 'tandem_explain_plan';
COMMENT ON FUNCTION tandem.explain_plan IS 'summarizes the plan for a node''s tables, with a timeline';

CREATE TABLE tandem.router (
	router_id bigserial PRIMARY KEY,
	owner regrole NOT NULL,
	source text NOT NULL,
	node_group text NOT NULL,
	kind text NOT NULL,
	-- the call's other arguments, as they were given
	definition jsonb NOT NULL
);
COMMENT ON TABLE tandem.router IS 'internal: see the view routers';

-- A router's topmost tables; each row holds for its whole tree.  The columns are those of struct Route.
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
	-- if it masks or leaves out anything, no other column is sent
	sent_columns text[],
	-- for each masked column: {"sql": ..., "reads": [...]}
	masks jsonb NOT NULL,
	UNIQUE (owner, source, node_group, table_name)
);
COMMENT ON TABLE tandem.mapping IS 'internal: see the view mappings';

-- A table that is detached or renamed keeps the routers and masks that it had.  OIDs would not survive a dump.
CREATE TABLE tandem.routed_relation (
	owner regrole NOT NULL,
	source text NOT NULL,
	table_name text NOT NULL,
	relid oid NOT NULL
);
COMMENT ON TABLE tandem.routed_relation IS 'internal: the tables that have been seen under each name that has a router or a mapping';

CREATE VIEW tandem.routed_name AS
SELECT owner, source, table_name FROM tandem.router JOIN tandem.router_table USING (router_id)
UNION SELECT owner, source, table_name FROM tandem.mapping;
COMMENT ON VIEW tandem.routed_name IS 'internal: the names that have a router or a mapping';

SELECT pg_extension_config_dump('tandem.router', '');
SELECT pg_extension_config_dump('tandem.router_router_id_seq', '');
SELECT pg_extension_config_dump('tandem.router_table', '');
SELECT pg_extension_config_dump('tandem.mapping', '');
SELECT pg_extension_config_dump('tandem.mapping_mapping_id_seq', '');

-- Rows are never updated, so the ids tell whether anything has changed.
CREATE VIEW tandem.routing_version AS
SELECT owner, source, md5(string_agg(id::text, ',' ORDER BY id)) AS version
FROM (SELECT owner, source, router_id AS id FROM tandem.router UNION ALL SELECT owner, source, -mapping_id FROM tandem.mapping) r
GROUP BY owner, source;
COMMENT ON VIEW tandem.routing_version IS 'internal: changes with the routers and mappings of a source';

CREATE VIEW tandem.routers WITH (security_barrier) AS
SELECT router_id, source, node_group, kind,
	ARRAY(SELECT table_name FROM tandem.router_table t WHERE t.router_id = r.router_id ORDER BY 1) AS tables, definition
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
SELECT source, node_group, table_name, quote_ident(target_schema) || '.' || quote_ident(target_name) AS target_table,
	key_columns, exclude_columns, expressions
FROM tandem.mapping
WHERE pg_has_role(owner, 'USAGE');
COMMENT ON VIEW tandem.mappings IS 'the mappings of the current role';
COMMENT ON COLUMN tandem.mappings.source IS 'the node that has the table';
COMMENT ON COLUMN tandem.mappings.node_group IS 'the group whose nodes get it this way';
COMMENT ON COLUMN tandem.mappings.table_name IS 'the table, qualified and quoted, as the source names it';
COMMENT ON COLUMN tandem.mappings.target_table IS 'its name on those nodes, if that is another';
COMMENT ON COLUMN tandem.mappings.key_columns IS 'the columns that serve as its key, if they were named';
COMMENT ON COLUMN tandem.mappings.exclude_columns IS 'the columns that are left out';
COMMENT ON COLUMN tandem.mappings.expressions IS 'the mask of each masked column';

CREATE FUNCTION tandem.route_by_column(node_group text, tables text[], column_name text,
	matches text DEFAULT 'external_id', all_value text DEFAULT NULL, source text DEFAULT 'local')
RETURNS bigint AS 'MODULE_PATHNAME', 'tandem_route_by_column' LANGUAGE C;
COMMENT ON FUNCTION tandem.route_by_column IS 'sends a row to the node that one of its columns names';

CREATE FUNCTION tandem.route_by_filter(node_group text, tables text[], condition text, source text DEFAULT 'local')
RETURNS bigint AS 'MODULE_PATHNAME', 'tandem_route_by_filter' LANGUAGE C;
COMMENT ON FUNCTION tandem.route_by_filter IS 'sends a row to every node for which a condition holds';

CREATE FUNCTION tandem.route_by_lookup(node_group text, tables text[], column_name text,
	lookup_table text, lookup_key text, lookup_node text, all_value text DEFAULT NULL, source text DEFAULT 'local')
RETURNS bigint AS 'MODULE_PATHNAME', 'tandem_route_by_lookup' LANGUAGE C;
COMMENT ON FUNCTION tandem.route_by_lookup IS 'sends a row to the nodes that a table lists for one of its values';

CREATE FUNCTION tandem.route_by_parent(node_group text, tables text[], parent text, columns text[] DEFAULT NULL,
	source text DEFAULT 'local')
RETURNS bigint AS 'MODULE_PATHNAME', 'tandem_route_by_parent' LANGUAGE C;
COMMENT ON FUNCTION tandem.route_by_parent IS 'sends a row wherever its parent row goes';

CREATE FUNCTION tandem.route_by_query(node_group text, tables text[], query text, reload boolean DEFAULT false,
	source text DEFAULT 'local')
RETURNS bigint AS 'MODULE_PATHNAME', 'tandem_route_by_query' LANGUAGE C;
COMMENT ON FUNCTION tandem.route_by_query IS 'sends a row, which is r, to the ids that a query returns';

CREATE FUNCTION tandem.route_by_function(node_group text, tables text[], function_name text, source text DEFAULT 'local')
RETURNS bigint AS 'MODULE_PATHNAME', 'tandem_route_by_function' LANGUAGE C;
COMMENT ON FUNCTION tandem.route_by_function IS 'sends a row to the ids that a function of the source returns for it';

CREATE FUNCTION tandem.drop_router(router_id bigint)
RETURNS void AS 'MODULE_PATHNAME', 'tandem_drop_router' LANGUAGE C;
COMMENT ON FUNCTION tandem.drop_router IS 'removes a router';

CREATE FUNCTION tandem.map_table(node_group text, table_name text, target_table text DEFAULT NULL,
	key_columns text[] DEFAULT NULL, exclude_columns text[] DEFAULT NULL, expressions jsonb DEFAULT NULL,
	source text DEFAULT 'local')
RETURNS void AS 'MODULE_PATHNAME', 'tandem_map_table' LANGUAGE C;
COMMENT ON FUNCTION tandem.map_table IS 'renames a table for a group of nodes, names its key, or leaves out or masks columns';

CREATE FUNCTION tandem.unmap_table(node_group text, table_name text, source text DEFAULT 'local')
RETURNS void AS 'MODULE_PATHNAME', 'tandem_unmap_table' LANGUAGE C;
COMMENT ON FUNCTION tandem.unmap_table IS 'removes a mapping';

CREATE FUNCTION tandem.explain_route(table_name text, target text, source text DEFAULT 'local')
RETURNS text AS 'MODULE_PATHNAME', 'tandem_explain_route' LANGUAGE C;
COMMENT ON FUNCTION tandem.explain_route IS 'the SELECT that yields a node''s rows of a table';

CREATE FUNCTION tandem.keep_routed() RETURNS event_trigger
AS 'MODULE_PATHNAME', 'tandem_keep_routed' LANGUAGE C;
COMMENT ON FUNCTION tandem.keep_routed IS 'internal: notes the tables that are under a router or a mapping';

CREATE EVENT TRIGGER tandem_keep_routed ON ddl_command_start WHEN TAG IN ('ALTER TABLE', 'ALTER INDEX', 'ALTER SCHEMA')
EXECUTE FUNCTION tandem.keep_routed();
ALTER EVENT TRIGGER tandem_keep_routed ENABLE ALWAYS;
COMMENT ON EVENT TRIGGER tandem_keep_routed IS 'lets a table that is detached or renamed keep its routers and masks';

CREATE TABLE tandem.job (
	job_id bigserial PRIMARY KEY,
	owner regrole NOT NULL,
	kind text NOT NULL,
	source text NOT NULL,
	target text NOT NULL,
	options jsonb NOT NULL,
	-- names what the job keeps on the target, where other hosts' jobs may be too
	token text NOT NULL DEFAULT replace(gen_random_uuid()::text, '-', ''),
	-- stays "running" if the coordinator dies; tandem.job_state() tells
	state text NOT NULL DEFAULT 'running' CHECK (state IN ('running', 'done', 'failed', 'cancelled')),
	phase text,
	planned boolean NOT NULL DEFAULT false,
	pid integer,
	started_at timestamptz NOT NULL DEFAULT clock_timestamp(),
	finished_at timestamptz,
	-- the time between runs, if it was resumed
	paused interval NOT NULL DEFAULT '0',
	error text,
	error_code text,
	error_detail text,
	error_hint text,
	-- the processes of this server that the job was last seen waiting for
	blocker_pids integer[],
	blocked_at timestamptz
);
COMMENT ON TABLE tandem.job IS 'internal: see the view jobs';

CREATE TABLE tandem.job_table (
	job_id bigint REFERENCES tandem.job ON DELETE CASCADE,
	table_no integer,
	table_name text NOT NULL,
	created boolean NOT NULL DEFAULT false,
	-- its tasks so far may be done, and more still to come
	open boolean NOT NULL DEFAULT false,
	missing bigint,
	extra bigint,
	changed bigint,
	unsettled bigint,
	error text,
	PRIMARY KEY (job_id, table_no)
);
COMMENT ON TABLE tandem.job_table IS 'internal: see the view job_tables';

-- The columns up to "expected_bytes" are those of struct Task.
CREATE TABLE tandem.job_task (
	job_id bigint REFERENCES tandem.job ON DELETE CASCADE,
	task_no integer,
	stage integer NOT NULL,
	step integer NOT NULL,
	chained boolean NOT NULL,
	phase text NOT NULL,
	bucket integer,
	table_no integer,
	predicate text,
	sql text,
	label text,
	flag boolean NOT NULL,
	work bigint NOT NULL,
	expected_bytes bigint NOT NULL,
	state text NOT NULL DEFAULT 'pending' CHECK (state IN ('pending', 'running', 'done', 'failed')),
	worker integer,
	rows bigint NOT NULL DEFAULT 0,
	bytes bigint NOT NULL DEFAULT 0,
	started_at timestamptz,
	finished_at timestamptz,
	PRIMARY KEY (job_id, task_no)
);
COMMENT ON TABLE tandem.job_task IS 'internal: see the view job_tasks';

CREATE TABLE tandem.job_message (
	job_id bigint REFERENCES tandem.job ON DELETE CASCADE,
	message_no bigserial,
	level text NOT NULL CHECK (level IN ('notice', 'warning')),
	message text NOT NULL,
	hint text,
	happened_at timestamptz NOT NULL DEFAULT clock_timestamp(),
	PRIMARY KEY (job_id, message_no)
);
COMMENT ON TABLE tandem.job_message IS 'internal: see the view job_messages';

SELECT pg_extension_config_dump('tandem.job', '');
SELECT pg_extension_config_dump('tandem.job_job_id_seq', '');
SELECT pg_extension_config_dump('tandem.job_table', '');
SELECT pg_extension_config_dump('tandem.job_task', '');
SELECT pg_extension_config_dump('tandem.job_message', '');
SELECT pg_extension_config_dump('tandem.job_message_message_no_seq', '');

CREATE FUNCTION tandem.job_state(job_id bigint, recorded text) RETURNS text
AS 'MODULE_PATHNAME', 'tandem_job_state' LANGUAGE C STRICT;
COMMENT ON FUNCTION tandem.job_state IS 'internal: the recorded state, or "interrupted" if the job''s processes died';

-- A job's "elapsed" is the time that it ran; that of an interrupted one ends with its last task.
CREATE VIEW tandem.jobs WITH (security_barrier) AS
SELECT j.job_id, j.kind, j.source, j.target, s.state, j.phase,
	CASE WHEN s.state = 'done' THEN 100.0 ELSE least(round(100 * t.share, 1), 99.9) END AS percent,
	t.rows, t.bytes,
	(t.bytes / nullif(extract(epoch FROM e.elapsed), 0))::bigint AS bytes_per_second,
	CASE WHEN s.state = 'running' AND t.share > 0.001
		THEN make_interval(secs => ceil(extract(epoch FROM e.elapsed) * (1 - t.share) / t.share)) END AS eta,
	j.started_at, j.finished_at, j.error, e.elapsed
FROM tandem.job j,
	LATERAL (SELECT tandem.job_state(j.job_id, j.state) AS state) s,
	LATERAL (SELECT coalesce(sum(k.rows), 0)::bigint AS rows, coalesce(sum(k.bytes), 0)::bigint AS bytes,
			max(greatest(k.started_at, k.finished_at)) AS last_sign,
			coalesce(sum(k.work * CASE k.state WHEN 'done' THEN 1
				WHEN 'running' THEN least(k.bytes::numeric / greatest(k.expected_bytes, 1), 0.95) ELSE 0 END)
				/ nullif(sum(k.work), 0), 0) AS share
		FROM tandem.job_task k WHERE k.job_id = j.job_id) t,
	LATERAL (SELECT greatest(CASE s.state WHEN 'running' THEN clock_timestamp()
			ELSE coalesce(j.finished_at, t.last_sign) END - j.started_at - j.paused, '0') AS elapsed) e
WHERE pg_has_role(j.owner, 'USAGE');
COMMENT ON VIEW tandem.jobs IS 'the jobs of the current role, with their progress';
COMMENT ON COLUMN tandem.jobs.job_id IS 'what tandem.wait(), cancel(), resume() and report() take';
COMMENT ON COLUMN tandem.jobs.kind IS 'copy, compare, repair or replay';
COMMENT ON COLUMN tandem.jobs.source IS 'the node that it reads';
COMMENT ON COLUMN tandem.jobs.target IS 'the node that it writes to, or compares with';
COMMENT ON COLUMN tandem.jobs.state IS 'running, done, failed, cancelled or interrupted';
COMMENT ON COLUMN tandem.jobs.phase IS 'what it is doing, or was when it ended early';
COMMENT ON COLUMN tandem.jobs.percent IS 'how much of its planned work is done';
COMMENT ON COLUMN tandem.jobs.rows IS 'rows copied, compared or repaired so far';
COMMENT ON COLUMN tandem.jobs.bytes IS 'bytes copied or compared so far';
COMMENT ON COLUMN tandem.jobs.bytes_per_second IS 'bytes, divided by elapsed';
COMMENT ON COLUMN tandem.jobs.eta IS 'an estimate of the time to go, while it runs';
COMMENT ON COLUMN tandem.jobs.started_at IS 'when its first run began';
COMMENT ON COLUMN tandem.jobs.finished_at IS 'when it ended, if it could record that';
COMMENT ON COLUMN tandem.jobs.error IS 'why it failed';
COMMENT ON COLUMN tandem.jobs.elapsed IS 'how long it has run, without the time between runs';

CREATE VIEW tandem.job_tables WITH (security_barrier) AS
SELECT t.job_id, t.table_name,
	CASE WHEN t.error IS NOT NULL THEN 'failed'
		WHEN coalesce(k.done, j.state = 'done' OR t.missing IS NOT NULL) AND NOT t.open THEN 'done'
		WHEN k.elapsed IS NULL THEN 'pending'
		ELSE replace(tandem.job_state(j.job_id, j.state), 'failed', 'cancelled') END AS state,
	coalesce(k.rows, 0) AS rows, coalesce(k.bytes, 0) AS bytes, k.elapsed,
	t.missing, t.extra, t.changed, t.error, t.unsettled
FROM tandem.job j JOIN tandem.job_table t USING (job_id)
	LEFT JOIN (SELECT job_id, table_no, bool_and(state = 'done') AS done,
			sum(rows)::bigint AS rows, sum(bytes)::bigint AS bytes,
			max(coalesce(finished_at, started_at)) - min(started_at) AS elapsed
		FROM tandem.job_task GROUP BY job_id, table_no) k USING (job_id, table_no)
WHERE pg_has_role(j.owner, 'USAGE');
COMMENT ON VIEW tandem.job_tables IS 'what each job did with each of its tables';
COMMENT ON COLUMN tandem.job_tables.job_id IS 'the job';
COMMENT ON COLUMN tandem.job_tables.table_name IS 'the table, qualified and quoted, as the source names it';
COMMENT ON COLUMN tandem.job_tables.state IS 'pending, running, done, failed, cancelled or interrupted';
COMMENT ON COLUMN tandem.job_tables.rows IS 'rows copied, compared or repaired so far';
COMMENT ON COLUMN tandem.job_tables.bytes IS 'bytes copied or compared so far';
COMMENT ON COLUMN tandem.job_tables.elapsed IS 'from the start of its first task to the end of its last';
COMMENT ON COLUMN tandem.job_tables.missing IS 'rows on the source only; of a repair, rows inserted';
COMMENT ON COLUMN tandem.job_tables.extra IS 'rows on the target only; of a repair, rows deleted';
COMMENT ON COLUMN tandem.job_tables.changed IS 'rows with the same key and another value; of a repair, rows updated';
COMMENT ON COLUMN tandem.job_tables.error IS 'why it failed';
COMMENT ON COLUMN tandem.job_tables.unsettled IS 'rows that kept changing, and were left alone';

CREATE VIEW tandem.job_tasks WITH (security_barrier) AS
SELECT k.job_id, k.worker, k.phase, k.bucket, t.table_name, k.predicate,
	CASE k.state WHEN 'running' THEN tandem.job_state(j.job_id, j.state) ELSE k.state END AS state,
	k.rows, k.bytes, k.started_at, k.finished_at
FROM tandem.job j JOIN tandem.job_task k USING (job_id) LEFT JOIN tandem.job_table t USING (job_id, table_no)
WHERE pg_has_role(j.owner, 'USAGE');
COMMENT ON VIEW tandem.job_tasks IS 'the units of work of each job; worker 0 is the coordinator';
COMMENT ON COLUMN tandem.job_tasks.job_id IS 'the job';
COMMENT ON COLUMN tandem.job_tasks.worker IS 'who took it, from 1; 0 is the coordinator';
COMMENT ON COLUMN tandem.job_tasks.phase IS 'the kind of work';
COMMENT ON COLUMN tandem.job_tasks.bucket IS 'its bucket in the plan';
COMMENT ON COLUMN tandem.job_tasks.table_name IS 'its table, if it has one';
COMMENT ON COLUMN tandem.job_tasks.predicate IS 'the part of the table that it covers';
COMMENT ON COLUMN tandem.job_tasks.state IS 'pending, running, done, failed or interrupted';
COMMENT ON COLUMN tandem.job_tasks.rows IS 'rows handled so far';
COMMENT ON COLUMN tandem.job_tasks.bytes IS 'bytes handled so far';
COMMENT ON COLUMN tandem.job_tasks.started_at IS 'when a worker last took it';
COMMENT ON COLUMN tandem.job_tasks.finished_at IS 'when it ended';

CREATE VIEW tandem.job_messages WITH (security_barrier) AS
SELECT m.job_id, m.level, m.message, m.hint, m.happened_at
FROM tandem.job j JOIN tandem.job_message m USING (job_id)
WHERE pg_has_role(j.owner, 'USAGE');
COMMENT ON VIEW tandem.job_messages IS 'what each job left out, waited for or had to repeat';
COMMENT ON COLUMN tandem.job_messages.job_id IS 'the job';
COMMENT ON COLUMN tandem.job_messages.level IS 'notice or warning';
COMMENT ON COLUMN tandem.job_messages.message IS 'what happened';
COMMENT ON COLUMN tandem.job_messages.hint IS 'what to do about it';
COMMENT ON COLUMN tandem.job_messages.happened_at IS 'when';

CREATE FUNCTION tandem.preflight(
	target text, tables text[] DEFAULT NULL, source text DEFAULT 'local', exclude text[] DEFAULT NULL,
	purpose text DEFAULT 'copy', if_exists text DEFAULT 'error', owners boolean DEFAULT true)
RETURNS TABLE (level text, object text, problem text, hint text)
AS 'MODULE_PATHNAME', 'tandem_preflight' LANGUAGE C;
COMMENT ON FUNCTION tandem.preflight IS 'lists what would stop a job or surprise its user; writes nothing';

CREATE FUNCTION tandem.wait(job_id bigint, timeout interval DEFAULT NULL) RETURNS SETOF tandem.jobs
AS 'MODULE_PATHNAME', 'tandem_wait' LANGUAGE C ROWS 1;
COMMENT ON FUNCTION tandem.wait IS 'waits for a job to end, or for the timeout';

CREATE FUNCTION tandem.cancel(job_id bigint) RETURNS SETOF tandem.jobs
AS 'MODULE_PATHNAME', 'tandem_cancel' LANGUAGE C ROWS 1;
COMMENT ON FUNCTION tandem.cancel IS 'stops a running job, which can then be resumed';

CREATE FUNCTION tandem.resume(job_id bigint, wait boolean DEFAULT true) RETURNS SETOF tandem.jobs
AS 'MODULE_PATHNAME', 'tandem_resume' LANGUAGE C ROWS 1;
COMMENT ON FUNCTION tandem.resume IS 'goes on with a failed, cancelled or interrupted job';

CREATE FUNCTION tandem.purge(older_than interval DEFAULT '30 days') RETURNS bigint
AS 'MODULE_PATHNAME', 'tandem_purge' LANGUAGE C;
COMMENT ON FUNCTION tandem.purge IS 'forgets old jobs, and returns how many';

CREATE FUNCTION tandem.report(job_id bigint) RETURNS text
AS 'MODULE_PATHNAME', 'tandem_report' LANGUAGE C;
COMMENT ON FUNCTION tandem.report IS 'a job''s timeline, rates and tables, as one self-contained HTML page';

-- What one round of a compare leaves for the next.
CREATE TABLE tandem.compare_scratch (
	job_id bigint NOT NULL REFERENCES tandem.job ON DELETE CASCADE,
	table_no integer NOT NULL,
	task_no integer NOT NULL,
	-- NULL for the sums of a range, -1 for a balance, else the part that the listed rows belong to
	part integer,
	data bytea NOT NULL,
	chunk_id uuid PRIMARY KEY DEFAULT gen_random_uuid()
);
ALTER TABLE tandem.compare_scratch ALTER data SET STORAGE EXTERNAL;
CREATE INDEX ON tandem.compare_scratch (job_id, table_no, part);
COMMENT ON TABLE tandem.compare_scratch IS 'internal: sums and row hashes of running compares';

-- Every row that may differ, in batches.  After the last round: every row that does.
CREATE TABLE tandem.suspect_batch (
	job_id bigint REFERENCES tandem.job ON DELETE CASCADE,
	table_no integer,
	part integer,
	batch_no integer,
	round integer NOT NULL,
	-- changes with whatever gives "identities" their meaning
	shape bigint NOT NULL,
	-- a key as an array literal, or the hash of a row without one
	identities text[] NOT NULL,
	-- four numbers for each, as in struct Suspect
	history bigint[] NOT NULL,
	missing bigint NOT NULL,
	extra bigint NOT NULL,
	changed bigint NOT NULL,
	unsettled bigint NOT NULL,
	PRIMARY KEY (job_id, table_no, part, batch_no)
);
COMMENT ON TABLE tandem.suspect_batch IS 'internal: all the differences of a compare, for its repair';

CREATE TABLE tandem.difference (
	job_id bigint NOT NULL REFERENCES tandem.job ON DELETE CASCADE,
	table_no integer NOT NULL,
	part integer NOT NULL,
	batch_no integer NOT NULL,
	kind text NOT NULL CHECK (kind IN ('missing', 'extra', 'changed')),
	key jsonb,
	columns text[],
	source_row jsonb,
	target_row jsonb
);
CREATE INDEX ON tandem.difference (job_id, table_no, part, batch_no);
COMMENT ON TABLE tandem.difference IS 'internal: see the view differences';

SELECT pg_extension_config_dump('tandem.compare_scratch', '');
SELECT pg_extension_config_dump('tandem.suspect_batch', '');
SELECT pg_extension_config_dump('tandem.difference', '');

CREATE VIEW tandem.differences WITH (security_barrier) AS
SELECT d.job_id, t.table_name, d.kind, d.key, d.columns, d.source_row, d.target_row
FROM tandem.job j JOIN tandem.job_table t USING (job_id) JOIN tandem.difference d USING (job_id, table_no)
WHERE pg_has_role(j.owner, 'USAGE');
COMMENT ON VIEW tandem.differences IS 'the rows that a compare found to differ, up to max_differences a table';
COMMENT ON COLUMN tandem.differences.job_id IS 'the compare';
COMMENT ON COLUMN tandem.differences.table_name IS 'the table, qualified and quoted, as the source names it';
COMMENT ON COLUMN tandem.differences.kind IS 'missing (on the source only), extra (on the target only) or changed';
COMMENT ON COLUMN tandem.differences.key IS 'the row''s key; null in a table without one';
COMMENT ON COLUMN tandem.differences.columns IS 'the columns in which a changed row differs';
COMMENT ON COLUMN tandem.differences.source_row IS 'the row on the source';
COMMENT ON COLUMN tandem.differences.target_row IS 'the row on the target';

-- Only a finished compare of readable tables can say "equal".
CREATE VIEW tandem.comparisons WITH (security_barrier) AS
SELECT j.job_id, j.state,
	CASE WHEN t.failed OR t.missing + t.extra + t.changed > 0 THEN false
		WHEN j.state = 'done' AND NOT t.open AND t.unsettled = 0 THEN true END AS equal,
	t.tables, j.rows, t.missing, t.extra, t.changed, t.unsettled, j.elapsed
FROM tandem.jobs j,
	LATERAL (SELECT count(*) AS tables, count(error) > 0 AS failed, count(*) FILTER (WHERE open) > 0 AS open,
			coalesce(sum(missing), 0)::bigint AS missing, coalesce(sum(extra), 0)::bigint AS extra,
			coalesce(sum(changed), 0)::bigint AS changed, coalesce(sum(unsettled), 0)::bigint AS unsettled
		FROM tandem.job_table t WHERE t.job_id = j.job_id) t
WHERE j.kind = 'compare';
COMMENT ON VIEW tandem.comparisons IS 'the verdict of each compare, as tandem.compare() returns it';
COMMENT ON COLUMN tandem.comparisons.job_id IS 'what tandem.repair() takes';
COMMENT ON COLUMN tandem.comparisons.state IS 'running, done, failed, cancelled or interrupted';
COMMENT ON COLUMN tandem.comparisons.equal IS 'false if a row differs or a table failed; else null while unfinished, or if rows are unsettled';
COMMENT ON COLUMN tandem.comparisons.tables IS 'how many tables it covers';
COMMENT ON COLUMN tandem.comparisons.rows IS 'rows read on the source';
COMMENT ON COLUMN tandem.comparisons.missing IS 'rows on the source only';
COMMENT ON COLUMN tandem.comparisons.extra IS 'rows on the target only';
COMMENT ON COLUMN tandem.comparisons.changed IS 'rows with the same key and another value';
COMMENT ON COLUMN tandem.comparisons.unsettled IS 'rows that kept changing, and could not be judged';
COMMENT ON COLUMN tandem.comparisons.elapsed IS 'how long it has run, without the time between runs';

CREATE VIEW tandem.repairs WITH (security_barrier) AS
SELECT j.job_id, j.state, t.inserted, t.updated, t.deleted, j.elapsed
FROM tandem.jobs j,
	LATERAL (SELECT coalesce(sum(missing), 0)::bigint AS inserted, coalesce(sum(changed), 0)::bigint AS updated,
			coalesce(sum(extra), 0)::bigint AS deleted
		FROM tandem.job_table t WHERE t.job_id = j.job_id) t
WHERE j.kind = 'repair';
COMMENT ON VIEW tandem.repairs IS 'the outcome of each repair, as tandem.repair() returns it';
COMMENT ON COLUMN tandem.repairs.job_id IS 'the job';
COMMENT ON COLUMN tandem.repairs.state IS 'running, done, failed, cancelled or interrupted';
COMMENT ON COLUMN tandem.repairs.inserted IS 'rows that were missing on the target';
COMMENT ON COLUMN tandem.repairs.updated IS 'rows that were changed there';
COMMENT ON COLUMN tandem.repairs.deleted IS 'rows that were extra there';
COMMENT ON COLUMN tandem.repairs.elapsed IS 'how long it has run, without the time between runs';

CREATE FUNCTION tandem.compare(
	target text, tables text[] DEFAULT NULL, source text DEFAULT 'local', exclude text[] DEFAULT NULL,
	workers integer DEFAULT NULL, mode text DEFAULT 'rows', max_differences integer DEFAULT 1000,
	rechecks integer DEFAULT 3, recheck_delay interval DEFAULT '1 s',
	fail_on_difference boolean DEFAULT false, wait boolean DEFAULT true)
RETURNS SETOF tandem.comparisons AS 'MODULE_PATHNAME', 'tandem_compare' LANGUAGE C ROWS 1;
COMMENT ON FUNCTION tandem.compare IS 'finds the rows in which two databases differ';

CREATE FUNCTION tandem.repair(job_id bigint, wait boolean DEFAULT true)
RETURNS SETOF tandem.repairs AS 'MODULE_PATHNAME', 'tandem_repair' LANGUAGE C ROWS 1;
COMMENT ON FUNCTION tandem.repair IS 'makes the target match wherever a compare found differences';

CREATE FUNCTION tandem.repair_script(job_id bigint)
RETURNS SETOF text AS 'MODULE_PATHNAME', 'tandem_repair_script' LANGUAGE C;
COMMENT ON FUNCTION tandem.repair_script IS 'the same repair as lines of SQL for psql on the target; changes nothing';

-- Another database's compare calls these two, so their results are a contract.
CREATE FUNCTION tandem.digest_sums(query text, bits integer)
RETURNS bytea AS 'MODULE_PATHNAME', 'tandem_digest_sums' LANGUAGE C STRICT STABLE;
COMMENT ON FUNCTION tandem.digest_sums IS 'internal: the count of a query''s rows, and the sums of their hashes by group';

CREATE FUNCTION tandem.digest_rows(query text, groups bytea)
RETURNS TABLE (hash bigint, relation oid, place tid)
AS 'MODULE_PATHNAME', 'tandem_digest_rows' LANGUAGE C STRICT STABLE;
COMMENT ON FUNCTION tandem.digest_rows IS 'internal: the hashes of those rows of a query that are in some groups';

CREATE TYPE tandem.copy_result AS (
	job_id bigint, state text, tables bigint, rows bigint, bytes bigint, elapsed interval);
COMMENT ON TYPE tandem.copy_result IS 'what tandem.copy() returns';
COMMENT ON COLUMN tandem.copy_result.job_id IS 'the job';
COMMENT ON COLUMN tandem.copy_result.state IS 'running, done, failed, cancelled or interrupted';
COMMENT ON COLUMN tandem.copy_result.tables IS 'how many tables it covers';
COMMENT ON COLUMN tandem.copy_result.rows IS 'rows copied so far';
COMMENT ON COLUMN tandem.copy_result.bytes IS 'bytes copied so far';
COMMENT ON COLUMN tandem.copy_result.elapsed IS 'how long it has run, without the time between runs';

CREATE FUNCTION tandem.copy(
	target text, tables text[] DEFAULT NULL, source text DEFAULT 'local', exclude text[] DEFAULT NULL,
	workers integer DEFAULT NULL, if_exists text DEFAULT 'error', owners boolean DEFAULT true,
	wait boolean DEFAULT true)
RETURNS SETOF tandem.copy_result AS 'MODULE_PATHNAME', 'tandem_copy' LANGUAGE C ROWS 1;
COMMENT ON FUNCTION tandem.copy IS 'copies a database, or some of its tables, in parallel';

CREATE FUNCTION tandem.guard_identities() RETURNS event_trigger
AS 'MODULE_PATHNAME', 'tandem_guard_identities' LANGUAGE C;
COMMENT ON FUNCTION tandem.guard_identities IS 'internal: keeps a table without a replica identity out of every stream''s publication';

CREATE EVENT TRIGGER tandem_guard_identities ON ddl_command_end EXECUTE FUNCTION tandem.guard_identities();
ALTER EVENT TRIGGER tandem_guard_identities ENABLE ALWAYS;
COMMENT ON EVENT TRIGGER tandem_guard_identities IS 'unpublishes a table that loses its replica identity, so that its updates do not fail';

CREATE EVENT TRIGGER tandem_guard_identity_indexes ON ddl_command_start WHEN TAG IN ('DROP INDEX')
EXECUTE FUNCTION tandem.guard_identities();
ALTER EVENT TRIGGER tandem_guard_identity_indexes ENABLE ALWAYS;
COMMENT ON EVENT TRIGGER tandem_guard_identity_indexes IS 'refuses to drop a streamed table''s replica identity concurrently';

CREATE FUNCTION tandem.replay_exceptions(stream text, target text)
RETURNS bigint AS 'MODULE_PATHNAME', 'tandem_replay_exceptions' LANGUAGE C;
COMMENT ON FUNCTION tandem.replay_exceptions IS 'brings the rows of skipped changes to their present source state; returns how many changes';

-- Where a stream belongs.  A restored dump gives another answer, and so does a standby once it is promoted.
-- The last checkpoint may still be of the old timeline then.
CREATE VIEW tandem.home AS
SELECT concat_ws('/', system_identifier, d.oid,
	CASE WHEN pg_is_in_recovery() THEN (SELECT timeline_id FROM pg_control_checkpoint())
		ELSE ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::integer END) AS home
FROM pg_control_system(), pg_database d WHERE datname = current_database();
COMMENT ON VIEW tandem.home IS 'internal: identifies this database, its cluster and their timeline';

CREATE TABLE tandem.stream (
	stream_id bigserial PRIMARY KEY,
	owner regrole NOT NULL,
	name text NOT NULL,
	source text NOT NULL,
	home text NOT NULL,
	-- names its publication and its slots
	token text NOT NULL DEFAULT left(replace(gen_random_uuid()::text, '-', ''), 16),
	tables text[],
	exclude text[],
	split_after interval,
	merge_within interval,
	max_retained bigint,
	full_identity boolean NOT NULL,
	mode text NOT NULL DEFAULT 'set',
	max_changes integer NOT NULL DEFAULT 5000,
	max_bytes bigint NOT NULL DEFAULT 33554432,
	split_transactions boolean NOT NULL DEFAULT false,
	-- false while it is being created or dropped
	ready boolean NOT NULL DEFAULT false,
	-- a call raises "version", and waits for the worker to have seen it
	version bigint NOT NULL DEFAULT 1,
	seen_version bigint NOT NULL DEFAULT 0,
	pid integer,
	started_at timestamptz,
	source_lsn pg_lsn,
	-- why some table that it should have is not published
	problem text,
	UNIQUE (owner, name)
);
COMMENT ON TABLE tandem.stream IS 'internal: see the view streams';

CREATE TABLE tandem.capture (
	capture_id bigserial PRIMARY KEY,
	stream_id bigint NOT NULL REFERENCES tandem.stream ON DELETE CASCADE,
	slot text NOT NULL,
	is_clone boolean NOT NULL,
	-- the system identifier and timeline that its positions are of
	history text,
	restart_lsn pg_lsn,
	error text
);
COMMENT ON TABLE tandem.capture IS 'internal: the replication slots of each stream';

CREATE TABLE tandem.destination (
	destination_id bigserial PRIMARY KEY,
	stream_id bigint NOT NULL REFERENCES tandem.stream ON DELETE CASCADE,
	target text NOT NULL,
	capture_id bigint NOT NULL REFERENCES tandem.capture,
	-- names its tables in tandem_meta
	token text NOT NULL DEFAULT replace(gen_random_uuid()::text, '-', ''),
	owners boolean NOT NULL,
	workers integer NOT NULL,
	-- NULL for the stream's
	mode text,
	max_changes integer,
	max_bytes bigint,
	split_transactions boolean,
	state text NOT NULL
		CHECK (state IN ('copying', 'streaming', 'retrying', 'paused', 'stopped', 'needs_resync', 'resyncing')),
	error text,
	-- raised by whoever changes it; the worker then begins afresh, and writes only under the number it knows
	generation bigint NOT NULL DEFAULT 1,
	-- at most the target's own; NULL while it has none, which holds the slot where it is
	position pg_lsn,
	behind_since timestamptz,
	-- the routing that its tables were last checked against
	routing_version text NOT NULL DEFAULT '',
	-- the job that is loading some of its tables
	job_id bigint REFERENCES tandem.job ON DELETE SET NULL,
	-- while this job lives, nothing is applied beyond "gate", or at all if that is NULL
	gate_job bigint,
	gate pg_lsn,
	-- the source as of the gate, for routers to read
	gate_snapshot text,
	-- a split or a merge that a call has asked the worker for
	request text CHECK (request IN ('split', 'merge')),
	-- why it is not split off although it should be
	waiting text,
	-- while it is split off; NULL for the stream's, zero for never
	merge_within interval,
	-- it passed max_retained, and is resynced when it is back
	resyncs_itself boolean NOT NULL DEFAULT false,
	blocker_pids integer[],
	blocked_at timestamptz,
	UNIQUE (stream_id, target)
);
COMMENT ON TABLE tandem.destination IS 'internal: see the view destinations';

-- A copy of what the target keeps with its rows.
CREATE TABLE tandem.destination_table (
	destination_id bigint REFERENCES tandem.destination ON DELETE CASCADE,
	table_name text,
	epoch oid NOT NULL,
	joined boolean NOT NULL,
	counts bigint[] NOT NULL,
	PRIMARY KEY (destination_id, table_name)
);
COMMENT ON TABLE tandem.destination_table IS 'internal: see the view stream_tables';

CREATE TABLE tandem.stream_rule (
	stream_id bigint NOT NULL REFERENCES tandem.stream ON DELETE CASCADE,
	destination_id bigint REFERENCES tandem.destination ON DELETE CASCADE,
	table_name text,
	-- of two tables in one tree, the deeper one is the more specific
	table_depth integer NOT NULL,
	event text NOT NULL,
	action text NOT NULL,
	max_retries integer,
	delay interval
);
COMMENT ON TABLE tandem.stream_rule IS 'internal: see the view rules';

CREATE TABLE tandem.exception (
	exception_id bigserial PRIMARY KEY,
	destination_id bigint NOT NULL REFERENCES tandem.destination ON DELETE CASCADE,
	-- with "ordinal", tells whether the target has committed the skip
	commit_lsn pg_lsn NOT NULL,
	ordinal bigint NOT NULL,
	table_name text NOT NULL,
	operation text NOT NULL,
	lsn pg_lsn NOT NULL,
	old_row jsonb,
	new_row jsonb,
	sqlstate text NOT NULL,
	message text NOT NULL,
	happened_at timestamptz NOT NULL DEFAULT clock_timestamp()
);
CREATE INDEX ON tandem.exception (destination_id, commit_lsn);
COMMENT ON TABLE tandem.exception IS 'internal: see the view exceptions';

SELECT pg_extension_config_dump('tandem.stream', '');
SELECT pg_extension_config_dump('tandem.stream_stream_id_seq', '');
SELECT pg_extension_config_dump('tandem.capture', '');
SELECT pg_extension_config_dump('tandem.capture_capture_id_seq', '');
SELECT pg_extension_config_dump('tandem.destination', '');
SELECT pg_extension_config_dump('tandem.destination_destination_id_seq', '');
SELECT pg_extension_config_dump('tandem.destination_table', '');
SELECT pg_extension_config_dump('tandem.stream_rule', '');
SELECT pg_extension_config_dump('tandem.exception', '');
SELECT pg_extension_config_dump('tandem.exception_exception_id_seq', '');

CREATE FUNCTION tandem.create_stream(
	stream text, tables text[] DEFAULT NULL, source text DEFAULT 'local', exclude text[] DEFAULT NULL,
	split_after interval DEFAULT '30 s', merge_within interval DEFAULT '6 s', max_retained text DEFAULT '50 GB',
	full_identity boolean DEFAULT false)
RETURNS void AS 'MODULE_PATHNAME', 'tandem_create_stream' LANGUAGE C;
COMMENT ON FUNCTION tandem.create_stream IS 'starts to capture the changes of a source';

CREATE FUNCTION tandem.alter_stream(
	stream text, add_tables text[] DEFAULT NULL, drop_tables text[] DEFAULT NULL,
	split_after interval DEFAULT NULL, merge_within interval DEFAULT NULL, max_retained text DEFAULT NULL,
	full_identity boolean DEFAULT NULL)
RETURNS void AS 'MODULE_PATHNAME', 'tandem_alter_stream' LANGUAGE C;
COMMENT ON FUNCTION tandem.alter_stream IS 'changes what is given of a stream; added tables are copied first';

CREATE FUNCTION tandem.drop_stream(stream text, force boolean DEFAULT false)
RETURNS void AS 'MODULE_PATHNAME', 'tandem_drop_stream' LANGUAGE C;
COMMENT ON FUNCTION tandem.drop_stream IS 'removes a stream with its slots, publication and worker; "force" does without the source';

CREATE FUNCTION tandem.add_destination(
	stream text, target text, copy boolean DEFAULT true, if_exists text DEFAULT 'error', owners boolean DEFAULT true,
	workers integer DEFAULT NULL, wait boolean DEFAULT true)
RETURNS void AS 'MODULE_PATHNAME', 'tandem_add_destination' LANGUAGE C;
COMMENT ON FUNCTION tandem.add_destination IS 'copies a stream''s tables to a node, which then follows from exactly that point';

CREATE FUNCTION tandem.drop_destination(stream text, target text)
RETURNS void AS 'MODULE_PATHNAME', 'tandem_drop_destination' LANGUAGE C;
COMMENT ON FUNCTION tandem.drop_destination IS 'stops feeding a node for good; its rows stay';

CREATE FUNCTION tandem.pause_stream(stream text, target text DEFAULT NULL)
RETURNS void AS 'MODULE_PATHNAME', 'tandem_pause_stream' LANGUAGE C;
COMMENT ON FUNCTION tandem.pause_stream IS 'stops applying changes to one destination, or to all';

CREATE FUNCTION tandem.resume_stream(stream text, target text DEFAULT NULL)
RETURNS void AS 'MODULE_PATHNAME', 'tandem_resume_stream' LANGUAGE C;
COMMENT ON FUNCTION tandem.resume_stream IS 'goes on with paused and stopped destinations, and starts the stream''s worker';

CREATE FUNCTION tandem.adopt_stream(stream text)
RETURNS void AS 'MODULE_PATHNAME', 'tandem_adopt_stream' LANGUAGE C;
COMMENT ON FUNCTION tandem.adopt_stream IS 'takes a stream over on a promoted standby or in a restored dump, once its original is gone';

CREATE FUNCTION tandem.resync(stream text, target text, tables text[] DEFAULT NULL, wait boolean DEFAULT true)
RETURNS void AS 'MODULE_PATHNAME', 'tandem_resync' LANGUAGE C;
COMMENT ON FUNCTION tandem.resync IS 'levels a destination by compare and repair, and streams on';

CREATE FUNCTION tandem.catch_up(stream text, target text DEFAULT NULL, timeout interval DEFAULT '5 min')
RETURNS void AS 'MODULE_PATHNAME', 'tandem_catch_up' LANGUAGE C;
COMMENT ON FUNCTION tandem.catch_up IS 'returns once everything committed before the call is applied';

CREATE FUNCTION tandem.on_collision(
	stream text, target text DEFAULT NULL, tables text[] DEFAULT NULL,
	duplicate_insert text DEFAULT NULL, missing_update text DEFAULT NULL, missing_delete text DEFAULT NULL)
RETURNS void AS 'MODULE_PATHNAME', 'tandem_on_collision' LANGUAGE C;
COMMENT ON FUNCTION tandem.on_collision IS 'says what to do when a change finds the target''s row there, or not there';

CREATE FUNCTION tandem.on_error(
	stream text, action text, sqlstate text DEFAULT NULL, target text DEFAULT NULL, tables text[] DEFAULT NULL,
	max_retries integer DEFAULT 5, delay interval DEFAULT '1 s')
RETURNS void AS 'MODULE_PATHNAME', 'tandem_on_error' LANGUAGE C;
COMMENT ON FUNCTION tandem.on_error IS 'says what to do when a target refuses a change';

CREATE FUNCTION tandem.set_batching(
	stream text, target text DEFAULT NULL, mode text DEFAULT NULL, max_changes integer DEFAULT NULL,
	max_bytes text DEFAULT NULL, split_transactions boolean DEFAULT NULL)
RETURNS void AS 'MODULE_PATHNAME', 'tandem_set_batching' LANGUAGE C;
COMMENT ON FUNCTION tandem.set_batching IS 'changes how changes are grouped into the target''s transactions';

CREATE FUNCTION tandem.cutover(stream text, target text, verify boolean DEFAULT true)
RETURNS void AS 'MODULE_PATHNAME', 'tandem_cutover' LANGUAGE C;
COMMENT ON FUNCTION tandem.cutover IS 'brings a destination level with a source that has no writers left, compares them, and detaches it';

CREATE TABLE tandem.split_event (
	event_id bigserial PRIMARY KEY,
	stream_id bigint NOT NULL REFERENCES tandem.stream ON DELETE CASCADE,
	target text NOT NULL,
	action text NOT NULL CHECK (action IN ('split', 'merge')),
	automatic boolean NOT NULL,
	original_capture text NOT NULL,
	cloned_capture text,
	lag interval NOT NULL,
	threshold interval,
	status text NOT NULL CHECK (status IN ('done', 'waiting', 'failed')),
	error text,
	happened_at timestamptz NOT NULL DEFAULT clock_timestamp()
);
CREATE INDEX ON tandem.split_event (stream_id, target, event_id);
COMMENT ON TABLE tandem.split_event IS 'internal: see the view split_merge';
SELECT pg_extension_config_dump('tandem.split_event', '');
SELECT pg_extension_config_dump('tandem.split_event_event_id_seq', '');

CREATE VIEW tandem.split_merge WITH (security_barrier) AS
SELECT s.name AS stream, e.target, e.action, e.automatic, e.original_capture, e.cloned_capture, e.lag, e.threshold,
	e.status, e.error, e.happened_at
FROM tandem.stream s JOIN tandem.split_event e USING (stream_id)
WHERE pg_has_role(s.owner, 'USAGE');
COMMENT ON VIEW tandem.split_merge IS 'when and why destinations were split off and merged back';
COMMENT ON COLUMN tandem.split_merge.stream IS 'the stream''s name';
COMMENT ON COLUMN tandem.split_merge.target IS 'the destination''s node';
COMMENT ON COLUMN tandem.split_merge.action IS 'split or merge';
COMMENT ON COLUMN tandem.split_merge.automatic IS 'false if a call asked for it';
COMMENT ON COLUMN tandem.split_merge.original_capture IS 'the stream''s first slot';
COMMENT ON COLUMN tandem.split_merge.cloned_capture IS 'the slot that the destination moved to, or left';
COMMENT ON COLUMN tandem.split_merge.lag IS 'how far it was behind the others';
COMMENT ON COLUMN tandem.split_merge.threshold IS 'the split_after or merge_within that applied';
COMMENT ON COLUMN tandem.split_merge.status IS 'done, waiting or failed';
COMMENT ON COLUMN tandem.split_merge.error IS 'why it waits, or has failed';
COMMENT ON COLUMN tandem.split_merge.happened_at IS 'when';

CREATE FUNCTION tandem.split(stream text, target text, merge_within interval DEFAULT NULL, dry_run boolean DEFAULT false)
RETURNS SETOF text AS 'MODULE_PATHNAME', 'tandem_split' LANGUAGE C ROWS 5;
COMMENT ON FUNCTION tandem.split IS 'moves a destination to a capture of its own';

CREATE FUNCTION tandem.merge(stream text, target text, dry_run boolean DEFAULT false)
RETURNS SETOF text AS 'MODULE_PATHNAME', 'tandem_merge' LANGUAGE C ROWS 5;
COMMENT ON FUNCTION tandem.merge IS 'moves a destination back to its stream''s first capture';

CREATE FUNCTION tandem.stream_is_running(stream_id bigint) RETURNS boolean
AS 'MODULE_PATHNAME', 'tandem_stream_is_running' LANGUAGE C STRICT;
COMMENT ON FUNCTION tandem.stream_is_running IS 'internal: whether a stream''s worker is alive';

CREATE FUNCTION tandem.is_preloaded() RETURNS boolean
AS 'MODULE_PATHNAME', 'tandem_is_preloaded' LANGUAGE C STABLE;
COMMENT ON FUNCTION tandem.is_preloaded IS 'internal: whether streams start by themselves with the server';

-- "halt" says why a stream does nothing, and will not unless somebody acts.
CREATE VIEW tandem.stream_status AS
SELECT s.stream_id, r.running,
	CASE WHEN s.home <> h.home THEN 'The stream belongs to the database that this one was restored from, or was a standby of.'
			' If that is gone, tandem.adopt_stream() takes it over. tandem.drop_stream() forgets it here.'
		WHEN NOT s.ready THEN 'The stream is being created or dropped. If that was cut short, call tandem.drop_stream().'
		WHEN NOT r.running AND NOT (SELECT rolcanlogin FROM pg_roles WHERE oid = s.owner)
			THEN 'The stream''s owner may not log in, and its slot keeps WAL. Give it LOGIN, and call tandem.resume_stream() or tandem.drop_stream().'
		WHEN NOT r.running AND s.started_at < pg_postmaster_start_time() AND NOT tandem.is_preloaded()
			THEN 'The server was restarted without pg_tandem in shared_preload_libraries. Call tandem.resume_stream().' END AS halt
FROM tandem.stream s, tandem.home h, LATERAL tandem.stream_is_running(s.stream_id) r(running);
COMMENT ON VIEW tandem.stream_status IS 'internal: whether each stream can work';

CREATE VIEW tandem.streams WITH (security_barrier) AS
SELECT s.name AS stream, s.source, s.tables, s.exclude, s.split_after, s.merge_within, s.max_retained, s.full_identity,
	'pg_tandem_' || s.token AS publication, CASE WHEN t.running THEN s.pid END AS pid,
	coalesce(t.halt, (SELECT min(error) FROM tandem.capture c WHERE c.stream_id = s.stream_id), s.problem) AS error
FROM tandem.stream s JOIN tandem.stream_status t USING (stream_id)
WHERE pg_has_role(s.owner, 'USAGE');
COMMENT ON VIEW tandem.streams IS 'the streams of the current role';
COMMENT ON COLUMN tandem.streams.stream IS 'the stream''s name';
COMMENT ON COLUMN tandem.streams.source IS 'the node whose changes it captures';
COMMENT ON COLUMN tandem.streams.tables IS 'the patterns that select its tables; null for all';
COMMENT ON COLUMN tandem.streams.exclude IS 'the patterns that take tables out';
COMMENT ON COLUMN tandem.streams.split_after IS 'how far a destination may fall behind the others before it is split off; null for off';
COMMENT ON COLUMN tandem.streams.merge_within IS 'how near it must come to be merged back; null for off';
COMMENT ON COLUMN tandem.streams.max_retained IS 'bytes of WAL past which a stalled destination gives up its claim; null for off';
COMMENT ON COLUMN tandem.streams.full_identity IS 'whether it may set REPLICA IDENTITY FULL on the source';
COMMENT ON COLUMN tandem.streams.publication IS 'the name of its publication and its first slot on the source';
COMMENT ON COLUMN tandem.streams.pid IS 'its worker''s process, while that runs';
COMMENT ON COLUMN tandem.streams.error IS 'why it cannot work, or leaves a table behind';

CREATE VIEW tandem.destination_routing AS
SELECT d.destination_id, coalesce(md5(v.version || ARRAY(SELECT o FROM pg_foreign_server, unnest(srvoptions) o
	WHERE srvname = d.target AND o ~ '^(external_id|node_group)=' ORDER BY o)::text), '') AS version
FROM tandem.destination d JOIN tandem.stream s USING (stream_id) LEFT JOIN tandem.routing_version v USING (owner, source);
COMMENT ON VIEW tandem.destination_routing IS 'internal: changes with whatever decides which rows a destination gets';

-- What keeps a stream or its capture from working shows in the destinations that would.
CREATE VIEW tandem.destination_status AS
SELECT d.destination_id,
	CASE WHEN d.state NOT IN ('streaming', 'retrying') THEN d.state
		WHEN t.halt IS NOT NULL THEN 'stopped'
		WHEN NOT t.running OR c.error IS NOT NULL THEN 'retrying' ELSE d.state END AS state,
	coalesce(t.halt, nullif(concat_ws(' ', d.error, d.waiting), ''), CASE WHEN NOT t.running THEN 'The stream''s worker is not running; it is started again when a slot is free.' END,
		c.error, s.problem) AS error
FROM tandem.destination d JOIN tandem.stream s USING (stream_id) JOIN tandem.stream_status t USING (stream_id)
	JOIN tandem.capture c USING (capture_id);
COMMENT ON VIEW tandem.destination_status IS 'internal: the state of each destination, all things considered';

CREATE VIEW tandem.destinations WITH (security_barrier) AS
SELECT s.name AS stream, d.target, t.state, c.slot AS capture, c.is_clone AS is_split,
	CASE WHEN d.position IS NOT NULL THEN greatest(s.source_lsn - d.position, 0)::bigint END AS lag_bytes,
	greatest(clock_timestamp() - d.behind_since, '0') AS lag,
	CASE WHEN d.state = 'needs_resync' THEN 0 ELSE greatest(s.source_lsn - c.restart_lsn, 0)::bigint END AS retained_bytes,
	d.position AS applied_lsn, n.inserts, n.updates, n.deletes, n.collisions, n.skipped, t.error, d.job_id
FROM tandem.stream s JOIN tandem.destination d USING (stream_id) JOIN tandem.capture c USING (capture_id)
	JOIN tandem.destination_status t USING (destination_id),
	LATERAL (SELECT coalesce(sum(counts[1]), 0)::bigint AS inserts, coalesce(sum(counts[2]), 0)::bigint AS updates,
			coalesce(sum(counts[3]), 0)::bigint AS deletes, coalesce(sum(counts[4] + counts[5] + counts[6]), 0)::bigint AS collisions,
			coalesce(sum(counts[7]), 0)::bigint AS skipped
		FROM tandem.destination_table m WHERE m.destination_id = d.destination_id) n
WHERE pg_has_role(s.owner, 'USAGE');
COMMENT ON VIEW tandem.destinations IS 'the state, lag and counters of each destination';
COMMENT ON COLUMN tandem.destinations.stream IS 'the stream''s name';
COMMENT ON COLUMN tandem.destinations.target IS 'the destination''s node';
COMMENT ON COLUMN tandem.destinations.state IS 'copying, streaming, retrying, paused, stopped, needs_resync or resyncing';
COMMENT ON COLUMN tandem.destinations.capture IS 'the replication slot that it follows';
COMMENT ON COLUMN tandem.destinations.is_split IS 'whether that is a clone of the stream''s first slot';
COMMENT ON COLUMN tandem.destinations.lag_bytes IS 'bytes of the source''s WAL beyond applied_lsn';
COMMENT ON COLUMN tandem.destinations.lag IS 'for how long it has been behind; zero when it has applied all that has arrived';
COMMENT ON COLUMN tandem.destinations.retained_bytes IS 'bytes of WAL that its slot keeps on the source';
COMMENT ON COLUMN tandem.destinations.applied_lsn IS 'every commit up to here is applied';
COMMENT ON COLUMN tandem.destinations.inserts IS 'inserts applied';
COMMENT ON COLUMN tandem.destinations.updates IS 'updates applied';
COMMENT ON COLUMN tandem.destinations.deletes IS 'deletes applied';
COMMENT ON COLUMN tandem.destinations.collisions IS 'collisions that a rule has resolved';
COMMENT ON COLUMN tandem.destinations.skipped IS 'changes that a rule has skipped';
COMMENT ON COLUMN tandem.destinations.error IS 'what holds it up, and what to do about it';
COMMENT ON COLUMN tandem.destinations.job_id IS 'the job that is loading its tables';

CREATE VIEW tandem.stream_tables WITH (security_barrier) AS
SELECT s.name AS stream, d.target, m.table_name, counts[1] AS inserts, counts[2] AS updates, counts[3] AS deletes,
	counts[4] + counts[5] + counts[6] AS collisions, counts[7] AS skipped,
	counts[4] AS duplicate_inserts, counts[5] AS missing_updates, counts[6] AS missing_deletes
FROM tandem.stream s JOIN tandem.destination d USING (stream_id) JOIN tandem.destination_table m USING (destination_id)
WHERE pg_has_role(s.owner, 'USAGE') AND m.joined;
COMMENT ON VIEW tandem.stream_tables IS 'the committed changes and collisions of each table of each destination';
COMMENT ON COLUMN tandem.stream_tables.stream IS 'the stream''s name';
COMMENT ON COLUMN tandem.stream_tables.target IS 'the destination''s node';
COMMENT ON COLUMN tandem.stream_tables.table_name IS 'the table, qualified and quoted, as the source names it';
COMMENT ON COLUMN tandem.stream_tables.inserts IS 'inserts applied';
COMMENT ON COLUMN tandem.stream_tables.updates IS 'updates applied';
COMMENT ON COLUMN tandem.stream_tables.deletes IS 'deletes applied';
COMMENT ON COLUMN tandem.stream_tables.collisions IS 'collisions that a rule has resolved';
COMMENT ON COLUMN tandem.stream_tables.skipped IS 'changes that a rule has skipped';
COMMENT ON COLUMN tandem.stream_tables.duplicate_inserts IS 'collisions with a row that had the key already';
COMMENT ON COLUMN tandem.stream_tables.missing_updates IS 'updates whose row was not there';
COMMENT ON COLUMN tandem.stream_tables.missing_deletes IS 'deletes whose row was not there';

CREATE VIEW tandem.rules WITH (security_barrier) AS
SELECT s.name AS stream, d.target, r.table_name, nullif(r.event, '') AS event, r.action, r.max_retries, r.delay
FROM tandem.stream s JOIN tandem.stream_rule r USING (stream_id) LEFT JOIN tandem.destination d USING (destination_id)
WHERE pg_has_role(s.owner, 'USAGE');
COMMENT ON VIEW tandem.rules IS 'the rules for collisions and errors';
COMMENT ON COLUMN tandem.rules.stream IS 'the stream''s name';
COMMENT ON COLUMN tandem.rules.target IS 'the destination that it is for; null for all';
COMMENT ON COLUMN tandem.rules.table_name IS 'the table that it is for, with its tree; null for all';
COMMENT ON COLUMN tandem.rules.event IS 'a kind of collision, an SQLSTATE or its class; null for any error';
COMMENT ON COLUMN tandem.rules.action IS 'what is done then';
COMMENT ON COLUMN tandem.rules.max_retries IS 'how often the action retry tries again before it stops';
COMMENT ON COLUMN tandem.rules.delay IS 'how long it waits before each try';

CREATE VIEW tandem.exceptions WITH (security_barrier) AS
SELECT s.name AS stream, d.target, e.table_name, e.operation, e.lsn, e.old_row, e.new_row, e.sqlstate, e.message, e.happened_at
FROM tandem.stream s JOIN tandem.destination d USING (stream_id) JOIN tandem.exception e USING (destination_id)
WHERE pg_has_role(s.owner, 'USAGE');
COMMENT ON VIEW tandem.exceptions IS 'the changes that a rule has skipped';
COMMENT ON COLUMN tandem.exceptions.stream IS 'the stream''s name';
COMMENT ON COLUMN tandem.exceptions.target IS 'the destination''s node';
COMMENT ON COLUMN tandem.exceptions.table_name IS 'the table, qualified and quoted, as the source names it';
COMMENT ON COLUMN tandem.exceptions.operation IS 'insert, update, delete or truncate';
COMMENT ON COLUMN tandem.exceptions.lsn IS 'where the change is in the source''s WAL';
COMMENT ON COLUMN tandem.exceptions.old_row IS 'what the change has of the row before it';
COMMENT ON COLUMN tandem.exceptions.new_row IS 'what it has of the row after it';
COMMENT ON COLUMN tandem.exceptions.sqlstate IS 'the code of the error or collision';
COMMENT ON COLUMN tandem.exceptions.message IS 'why it was skipped';
COMMENT ON COLUMN tandem.exceptions.happened_at IS 'when it was skipped';

CREATE FUNCTION tandem.guard_streams() RETURNS event_trigger
AS 'MODULE_PATHNAME', 'tandem_guard_streams' LANGUAGE C;
COMMENT ON FUNCTION tandem.guard_streams IS 'internal: refuses to drop the extension while it has streams, or to rename its schema';

CREATE EVENT TRIGGER tandem_guard_streams ON ddl_command_start WHEN TAG IN ('DROP EXTENSION', 'DROP OWNED', 'ALTER SCHEMA')
EXECUTE FUNCTION tandem.guard_streams();
ALTER EVENT TRIGGER tandem_guard_streams ENABLE ALWAYS;
COMMENT ON EVENT TRIGGER tandem_guard_streams IS 'keeps a stream''s slot from being forgotten';

CREATE FUNCTION tandem.note_owner() RETURNS trigger
AS 'MODULE_PATHNAME', 'tandem_note_owner' LANGUAGE C;
COMMENT ON FUNCTION tandem.note_owner IS 'internal: makes a table depend on the owner of a row';

DO $$
DECLARE
	owned regclass;
BEGIN
	FOR owned IN SELECT attrelid FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
		WHERE relnamespace = 'tandem'::regnamespace AND relkind = 'r' AND attname = 'owner'
	LOOP
		EXECUTE format('CREATE TRIGGER note_owner AFTER INSERT OR UPDATE OF owner ON %1$s FOR EACH ROW EXECUTE FUNCTION tandem.note_owner();'
			'ALTER TABLE %1$s ENABLE ALWAYS TRIGGER note_owner;'
			'COMMENT ON TRIGGER note_owner ON %1$s IS ''keeps DROP ROLE from leaving rows without an owner''', owned);
	END LOOP;
END $$;

-- A role is admitted by USAGE on the schema and the wrapper, and EXECUTE on the
-- functions.  The installer's default privileges must admit nobody, least of all
-- to the tables.
REVOKE ALL ON ALL FUNCTIONS IN SCHEMA tandem FROM PUBLIC;
DO $$
DECLARE
	grantee text;
BEGIN
	FOR grantee IN SELECT DISTINCT coalesce(nullif(a.grantee, 0)::regrole::text, 'PUBLIC')
		FROM pg_default_acl, aclexplode(defaclacl) a WHERE a.grantee <> quote_ident(current_user)::regrole
	LOOP
		EXECUTE format('REVOKE ALL ON SCHEMA tandem FROM %1$s; REVOKE ALL ON ALL FUNCTIONS IN SCHEMA tandem FROM %1$s;'
			'REVOKE ALL ON ALL TABLES IN SCHEMA tandem FROM %1$s; REVOKE ALL ON ALL SEQUENCES IN SCHEMA tandem FROM %1$s', grantee);
	END LOOP;
END $$;

-- What keeps each role to its own rows is open to whoever may use the schema.
GRANT SELECT, INSERT, UPDATE, DELETE ON tandem.durations TO PUBLIC;
DO $$
DECLARE
	barrier regclass;
BEGIN
	FOR barrier IN SELECT oid FROM pg_class WHERE relnamespace = 'tandem'::regnamespace AND 'security_barrier=true' = ANY (reloptions)
	LOOP
		EXECUTE format('GRANT SELECT ON %s TO PUBLIC', barrier);
	END LOOP;
END $$;

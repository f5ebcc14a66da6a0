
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
	error_code text,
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

CREATE VIEW tandem.stream_tables WITH (security_barrier) AS
SELECT s.name AS stream, d.target, m.table_name, counts[1] AS inserts, counts[2] AS updates, counts[3] AS deletes,
	counts[4] + counts[5] + counts[6] AS collisions, counts[7] AS skipped,
	counts[4] AS duplicate_inserts, counts[5] AS missing_updates, counts[6] AS missing_deletes
FROM tandem.stream s JOIN tandem.destination d USING (stream_id) JOIN tandem.destination_table m USING (destination_id)
WHERE pg_has_role(s.owner, 'USAGE') AND m.joined;
COMMENT ON VIEW tandem.stream_tables IS 'the committed changes and collisions of each table of each destination';

CREATE VIEW tandem.rules WITH (security_barrier) AS
SELECT s.name AS stream, d.target, r.table_name, nullif(r.event, '') AS event, r.action, r.max_retries, r.delay
FROM tandem.stream s JOIN tandem.stream_rule r USING (stream_id) LEFT JOIN tandem.destination d USING (destination_id)
WHERE pg_has_role(s.owner, 'USAGE');
COMMENT ON VIEW tandem.rules IS 'the rules for collisions and errors';

CREATE VIEW tandem.exceptions WITH (security_barrier) AS
SELECT s.name AS stream, d.target, e.table_name, e.operation, e.lsn, e.old_row, e.new_row, e.sqlstate, e.message, e.happened_at
FROM tandem.stream s JOIN tandem.destination d USING (stream_id) JOIN tandem.exception e USING (destination_id)
WHERE pg_has_role(s.owner, 'USAGE');
COMMENT ON VIEW tandem.exceptions IS 'the changes that a rule has skipped';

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

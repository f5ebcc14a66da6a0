
ALTER TABLE tandem.stream ADD problem_code text, ADD publication_version text,
	ADD ddl text NOT NULL DEFAULT 'stop' CHECK (ddl IN ('follow', 'stop')),
	ADD keep_dropped interval NOT NULL DEFAULT '7 days',
	ADD trust_owners boolean NOT NULL DEFAULT false,
	ADD reported_at timestamptz, ADD own_tables text[];
ALTER TABLE tandem.capture ADD error_code text, ADD failover_ready boolean,
	ADD error_at timestamptz;
ALTER TABLE tandem.stream_rule ADD source_oid oid;
ALTER TABLE tandem.destination ADD error_code text, ADD shapes_lsn pg_lsn,
	ADD definitions_lsn pg_lsn, ADD restored_at timestamptz,
	ADD state_since timestamptz NOT NULL DEFAULT now(), ADD verified_at timestamptz;

CREATE OR REPLACE VIEW tandem.stream_status AS
SELECT s.stream_id, r.running,
	CASE WHEN s.home <> h.home
			THEN 'The stream belongs to the database that this one was restored from,'
				' or was a standby of. If that is gone, tandem.adopt_stream() takes it over.'
				' tandem.drop_stream() forgets it here.'
		WHEN pg_is_in_recovery()
			THEN 'This server is a standby, and streams run only on the primary.'
				' Read their state there.'
		WHEN NOT s.ready
			THEN 'The stream is being created or dropped.'
				' If that was cut short, call tandem.drop_stream().'
		WHEN NOT r.running
			AND EXISTS (SELECT FROM pg_replication_slots WHERE database = current_database()
				AND plugin = 'pgoutput' AND slot_name !~ '^pg_tandem_')
			AND EXISTS (SELECT FROM pg_publication_tables WHERE schemaname = 'tandem')
			THEN 'A publication includes the tables of pg_tandem,'
				' and the stream would stop its subscribers.'
				' Have it list its tables or schemas, or call tandem.drop_stream().'
		WHEN NOT r.running AND NOT (SELECT rolcanlogin FROM pg_roles WHERE oid = s.owner)
			THEN 'The stream''s owner may not log in, and its slot keeps WAL.'
				' Give it LOGIN, and call tandem.resume_stream() or tandem.drop_stream().'
		WHEN NOT r.running AND s.started_at < pg_postmaster_start_time()
			AND NOT tandem.is_preloaded()
			THEN 'The server was restarted without pg_tandem in shared_preload_libraries.'
				' Call tandem.resume_stream().'
	END AS halt
FROM tandem.stream s, tandem.home h, LATERAL tandem.stream_is_running(s.stream_id) r(running);

CREATE OR REPLACE VIEW tandem.streams WITH (security_barrier) AS
SELECT s.name AS stream, s.source, s.tables, s.exclude, s.split_after, s.merge_within,
	s.max_retained, s.full_identity, 'pg_tandem_' || s.token AS publication,
	CASE WHEN t.running THEN s.pid END AS pid,
	CASE WHEN pg_has_role(s.owner, 'USAGE') THEN coalesce(t.halt, c.error, s.problem)
		WHEN t.halt IS NOT NULL THEN '55000'
		WHEN c.error IS NOT NULL THEN coalesce(c.error_code, '55000')
		WHEN s.problem IS NOT NULL THEN coalesce(s.problem_code, '55000') END AS error,
	s.ddl, s.keep_dropped, s.trust_owners, s.owner
FROM tandem.stream s JOIN tandem.stream_status t USING (stream_id)
	LEFT JOIN LATERAL (SELECT error, error_code FROM tandem.capture
		WHERE stream_id = s.stream_id ORDER BY error LIMIT 1) c ON true
WHERE pg_has_role(s.owner, 'USAGE') OR pg_has_role('pg_monitor', 'USAGE');
COMMENT ON VIEW tandem.streams IS 'the streams of the current role; for pg_monitor, of all roles';
COMMENT ON COLUMN tandem.streams.max_retained IS
	'bytes of WAL past which a stalled destination stops retaining it; null for off';
COMMENT ON COLUMN tandem.streams.error IS
	'why it cannot work, or leaves a table behind; of another role''s, the SQLSTATE';
COMMENT ON COLUMN tandem.streams.ddl IS
	'whether its destinations follow schema changes (follow), or stop at them (stop)';
COMMENT ON COLUMN tandem.streams.keep_dropped IS
	'for how long a target keeps a table that the source has dropped';
COMMENT ON COLUMN tandem.streams.trust_owners IS
	'whether a schema change may make a superuser on a target run a lesser role''s function';
COMMENT ON COLUMN tandem.streams.owner IS 'the role that it runs as; each role has its own names';

-- What a worker has recorded of the source is current only while it keeps reporting, which it does
-- every few seconds.  An error on the slot may mean that the source is gone, so it takes a later
-- report to show otherwise.
CREATE VIEW tandem.capture_status AS
SELECT c.capture_id,
	coalesce(r.running AND s.reported_at > greatest(s.started_at,
		clock_timestamp() - interval '15 s', CASE WHEN c.error IS NOT NULL THEN c.error_at END),
		false) AS is_current
FROM tandem.stream s JOIN tandem.capture c USING (stream_id),
	LATERAL tandem.stream_is_running(s.stream_id) r(running);
COMMENT ON VIEW tandem.capture_status IS
	'internal: whether the positions that are recorded for each slot can be trusted';

CREATE OR REPLACE VIEW tandem.destination_status AS
SELECT d.destination_id,
	CASE WHEN d.state IN ('streaming', 'retrying') AND h.health <> 'ok' THEN h.health
		ELSE d.state END AS state,
	coalesce(t.halt, nullif(concat_ws(' ', d.error, d.waiting), ''),
		CASE WHEN NOT t.running THEN 'The stream''s worker is not running;'
			' if it does not come back, call tandem.resume_stream().' END,
		c.error, s.problem) AS error,
	coalesce(CASE WHEN t.halt IS NOT NULL THEN NULL WHEN d.error IS NOT NULL THEN d.error_code
		WHEN d.waiting IS NOT NULL THEN '53400' WHEN NOT t.running THEN NULL
		WHEN c.error IS NOT NULL THEN c.error_code ELSE s.problem_code END, '55000') AS error_code,
	CASE WHEN d.state IN ('streaming', 'retrying') AND t.halt IS NOT NULL
			THEN greatest(d.state_since, s.reported_at, pg_postmaster_start_time())
		WHEN d.state = 'streaming' AND c.error IS NULL AND NOT t.running
			THEN greatest(d.state_since, s.reported_at)
		ELSE d.state_since END AS state_since
FROM tandem.destination d JOIN tandem.stream s USING (stream_id)
	JOIN tandem.stream_status t USING (stream_id) JOIN tandem.capture c USING (capture_id),
	LATERAL (SELECT CASE WHEN t.halt IS NOT NULL THEN 'stopped'
		WHEN NOT t.running OR c.error IS NOT NULL THEN 'retrying' ELSE 'ok' END AS health) h;

CREATE OR REPLACE VIEW tandem.destinations WITH (security_barrier) AS
SELECT s.name AS stream, d.target, t.state, c.slot AS capture, c.is_clone AS is_split,
	CASE WHEN d.position IS NOT NULL
		THEN greatest(s.source_lsn - d.position, 0)::bigint END AS lag_bytes,
	CASE WHEN d.behind_since IS NOT NULL OR k.is_current
		THEN greatest(clock_timestamp() - d.behind_since, '0') END AS lag,
	CASE WHEN d.state = 'needs_resync' THEN 0
		ELSE greatest(s.source_lsn - c.restart_lsn, 0)::bigint END AS retained_bytes,
	d.position AS applied_lsn, n.inserts, n.updates, n.deletes, n.collisions, n.skipped,
	CASE WHEN pg_has_role(s.owner, 'USAGE') THEN t.error
		WHEN t.error IS NOT NULL THEN t.error_code END AS error,
	d.job_id, t.state_since, s.owner
FROM tandem.stream s JOIN tandem.destination d USING (stream_id)
	JOIN tandem.capture c USING (capture_id) JOIN tandem.capture_status k USING (capture_id)
	JOIN tandem.destination_status t USING (destination_id),
	LATERAL (SELECT coalesce(sum(counts[1]), 0)::bigint AS inserts,
			coalesce(sum(counts[2]), 0)::bigint AS updates,
			coalesce(sum(counts[3]), 0)::bigint AS deletes,
			coalesce(sum(counts[4] + counts[5] + counts[6]), 0)::bigint AS collisions,
			coalesce(sum(counts[7]), 0)::bigint AS skipped
		FROM tandem.destination_table m WHERE m.destination_id = d.destination_id) n
WHERE pg_has_role(s.owner, 'USAGE') OR pg_has_role('pg_monitor', 'USAGE');
COMMENT ON COLUMN tandem.destinations.lag IS
	'for how long it has been behind; zero if it is not, and null if that is not known';
COMMENT ON COLUMN tandem.destinations.state_since IS 'when the present state began';
COMMENT ON COLUMN tandem.destinations.owner IS 'the role that owns the stream';
COMMENT ON COLUMN tandem.destinations.error IS
	'what holds it up, and what to do about it; of another role''s, the SQLSTATE';

DROP FUNCTION tandem.add_destination;
CREATE FUNCTION tandem.add_destination(
	stream text, target text, copy boolean DEFAULT true, if_exists text DEFAULT 'error',
	owners boolean DEFAULT true, workers integer DEFAULT NULL, wait boolean DEFAULT true,
	max_rate text DEFAULT NULL)
RETURNS void AS 'MODULE_PATHNAME', 'tandem_add_destination' LANGUAGE C;
COMMENT ON FUNCTION tandem.add_destination IS
	'copies a stream''s tables to a node, which then follows from exactly that point';

DROP FUNCTION tandem.resync;
CREATE FUNCTION tandem.resync(
	stream text, target text, tables text[] DEFAULT NULL, wait boolean DEFAULT true,
	max_rate text DEFAULT NULL)
RETURNS void AS 'MODULE_PATHNAME', 'tandem_resync' LANGUAGE C;
COMMENT ON FUNCTION tandem.resync IS 'compares and repairs a destination, which then streams on';

DROP FUNCTION tandem.create_stream;
CREATE FUNCTION tandem.create_stream(
	stream text, tables text[] DEFAULT NULL, source text DEFAULT 'local',
	exclude text[] DEFAULT NULL, split_after interval DEFAULT '30 s',
	merge_within interval DEFAULT '6 s', max_retained text DEFAULT '50 GB',
	full_identity boolean DEFAULT false, ddl text DEFAULT 'follow',
	keep_dropped interval DEFAULT '7 days', trust_owners boolean DEFAULT false)
RETURNS void AS 'MODULE_PATHNAME', 'tandem_create_stream' LANGUAGE C;
COMMENT ON FUNCTION tandem.create_stream IS 'starts to capture the changes of a source';

DROP FUNCTION tandem.alter_stream;
CREATE FUNCTION tandem.alter_stream(
	stream text, add_tables text[] DEFAULT NULL, drop_tables text[] DEFAULT NULL,
	split_after interval DEFAULT NULL, merge_within interval DEFAULT NULL,
	max_retained text DEFAULT NULL, full_identity boolean DEFAULT NULL, ddl text DEFAULT NULL,
	keep_dropped interval DEFAULT NULL, trust_owners boolean DEFAULT NULL)
RETURNS void AS 'MODULE_PATHNAME', 'tandem_alter_stream' LANGUAGE C;
COMMENT ON FUNCTION tandem.alter_stream IS
	'changes what is given of a stream; added tables are copied first';

DROP FUNCTION tandem.catch_up;
CREATE FUNCTION tandem.catch_up(
	stream text, target text DEFAULT NULL, timeout interval DEFAULT '5 min',
	definitions boolean DEFAULT true)
RETURNS void AS 'MODULE_PATHNAME', 'tandem_catch_up' LANGUAGE C;
COMMENT ON FUNCTION tandem.catch_up IS
	'returns once everything committed before the call is applied';

DROP FUNCTION tandem.cutover;
CREATE FUNCTION tandem.cutover(
	stream text, target text, verify boolean DEFAULT true,
	accept_definitions boolean DEFAULT false, fence boolean DEFAULT NULL)
RETURNS void AS 'MODULE_PATHNAME', 'tandem_cutover' LANGUAGE C;
COMMENT ON FUNCTION tandem.cutover IS
	'makes a destination equal to a source that has no writers left, verifies it, and detaches it';

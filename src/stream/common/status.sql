
CREATE FUNCTION tandem.stream_is_running(stream_id bigint) RETURNS boolean
AS 'MODULE_PATHNAME', 'tandem_stream_is_running' LANGUAGE C STRICT;
COMMENT ON FUNCTION tandem.stream_is_running IS 'internal: whether a stream''s worker is alive';

CREATE FUNCTION tandem.is_preloaded() RETURNS boolean
AS 'MODULE_PATHNAME', 'tandem_is_preloaded' LANGUAGE C STABLE;
COMMENT ON FUNCTION tandem.is_preloaded IS
	'internal: whether streams start by themselves with the server';

-- The health of each stream as a whole.  "halt" is null unless the stream is doing nothing, and
-- will not until somebody acts.  It then has the cause and the cure.
CREATE VIEW tandem.stream_status AS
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
COMMENT ON VIEW tandem.stream_status IS 'internal: whether each stream can work';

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

-- The state that users see.  state.c decides a destination's own state.  Here the health of its
-- stream is added, which cannot be stored with it because a dead worker reports nothing.  That
-- matters only to a destination that would be applying changes, and then the worse health shows.
--
-- Nobody has recorded when such a state began.  It counts from the worker's last report, and a halt
-- from no earlier than the start of this server.
CREATE VIEW tandem.destination_status AS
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
COMMENT ON VIEW tandem.destination_status IS
	'internal: the state of each destination, all things considered';

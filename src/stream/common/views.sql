/*-------------------------------------------------------------------------
 * views.sql
 *	  The views through which users see their streams.
 *
 * Each view shows the streams of the roles that the user is a member of.  A member
 * of pg_monitor also sees all other streams and destinations, but of their errors
 * only the SQLSTATE, because a message may quote a row.
 *
 * The array "counts" is in the order of the C type ApplyCounter.
 *-------------------------------------------------------------------------
 */

CREATE VIEW tandem.streams WITH (security_barrier) AS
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
COMMENT ON COLUMN tandem.streams.stream IS 'the stream''s name';
COMMENT ON COLUMN tandem.streams.source IS 'the node whose changes it captures';
COMMENT ON COLUMN tandem.streams.tables IS 'the patterns that select its tables; null for all';
COMMENT ON COLUMN tandem.streams.exclude IS 'the patterns that take tables out';
COMMENT ON COLUMN tandem.streams.split_after IS
	'how far a destination may fall behind the others before it is split off; null for off';
COMMENT ON COLUMN tandem.streams.merge_within IS
	'how near it must come to be merged back; null for off';
COMMENT ON COLUMN tandem.streams.max_retained IS
	'bytes of WAL past which a stalled destination stops retaining it; null for off';
COMMENT ON COLUMN tandem.streams.full_identity IS
	'whether it may set REPLICA IDENTITY FULL on the source';
COMMENT ON COLUMN tandem.streams.publication IS
	'the name of its publication and its first slot on the source';
COMMENT ON COLUMN tandem.streams.pid IS 'its worker''s process, while that runs';
COMMENT ON COLUMN tandem.streams.error IS
	'why it cannot work, or leaves a table behind; of another role''s, the SQLSTATE';
COMMENT ON COLUMN tandem.streams.ddl IS
	'whether its destinations follow schema changes (follow), or stop at them (stop)';
COMMENT ON COLUMN tandem.streams.keep_dropped IS
	'for how long a target keeps a table that the source has dropped';
COMMENT ON COLUMN tandem.streams.trust_owners IS
	'whether a schema change may make a superuser on a target run a lesser role''s function';
COMMENT ON COLUMN tandem.streams.owner IS 'the role that it runs as; each role has its own names';

-- A destination's rows depend on the routers of its source, and on its node's group and external
-- id.  The worker checks the destination's tables again whenever this hash of those changes.
CREATE VIEW tandem.destination_routing AS
SELECT d.destination_id,
	coalesce(md5(v.version || ARRAY(SELECT o FROM pg_foreign_server, unnest(srvoptions) o
		WHERE srvname = d.target AND o ~ '^(external_id|node_group)=' ORDER BY o)::text), '')
		AS version
FROM tandem.destination d JOIN tandem.stream s USING (stream_id)
	LEFT JOIN tandem.routing_version v USING (owner, source);
COMMENT ON VIEW tandem.destination_routing IS
	'internal: changes with whatever decides which rows a destination gets';

CREATE VIEW tandem.destinations WITH (security_barrier) AS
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
COMMENT ON VIEW tandem.destinations IS 'the state, lag and counters of each destination';
COMMENT ON COLUMN tandem.destinations.stream IS 'the stream''s name';
COMMENT ON COLUMN tandem.destinations.target IS 'the destination''s node';
COMMENT ON COLUMN tandem.destinations.state IS
	'copying, streaming, retrying, paused, stopped, needs_resync or resyncing';
COMMENT ON COLUMN tandem.destinations.capture IS 'the replication slot that it follows';
COMMENT ON COLUMN tandem.destinations.is_split IS
	'whether that is a clone of the stream''s first slot';
COMMENT ON COLUMN tandem.destinations.lag_bytes IS 'bytes of the source''s WAL beyond applied_lsn';
COMMENT ON COLUMN tandem.destinations.lag IS
	'for how long it has been behind; zero if it is not, and null if that is not known';
COMMENT ON COLUMN tandem.destinations.retained_bytes IS
	'bytes of WAL that its slot keeps on the source';
COMMENT ON COLUMN tandem.destinations.applied_lsn IS 'every commit up to here is applied';
COMMENT ON COLUMN tandem.destinations.inserts IS 'inserts applied';
COMMENT ON COLUMN tandem.destinations.updates IS 'updates applied';
COMMENT ON COLUMN tandem.destinations.deletes IS 'deletes applied';
COMMENT ON COLUMN tandem.destinations.collisions IS 'collisions that a rule has resolved';
COMMENT ON COLUMN tandem.destinations.skipped IS 'changes that a rule has skipped';
COMMENT ON COLUMN tandem.destinations.error IS
	'what holds it up, and what to do about it; of another role''s, the SQLSTATE';
COMMENT ON COLUMN tandem.destinations.job_id IS 'the job that is loading its tables';
COMMENT ON COLUMN tandem.destinations.state_since IS 'when the present state began';
COMMENT ON COLUMN tandem.destinations.owner IS 'the role that owns the stream';

CREATE VIEW tandem.stream_tables WITH (security_barrier) AS
SELECT s.name AS stream, d.target, m.table_name,
	counts[1] AS inserts, counts[2] AS updates, counts[3] AS deletes,
	counts[4] + counts[5] + counts[6] AS collisions, counts[7] AS skipped,
	counts[4] AS duplicate_inserts, counts[5] AS missing_updates, counts[6] AS missing_deletes
FROM tandem.stream s JOIN tandem.destination d USING (stream_id)
	JOIN tandem.destination_table m USING (destination_id)
WHERE pg_has_role(s.owner, 'USAGE') AND m.joined;
COMMENT ON VIEW tandem.stream_tables IS
	'the committed changes and collisions of each table of each destination';
COMMENT ON COLUMN tandem.stream_tables.stream IS 'the stream''s name';
COMMENT ON COLUMN tandem.stream_tables.target IS 'the destination''s node';
COMMENT ON COLUMN tandem.stream_tables.table_name IS
	'the table, qualified and quoted, as the source names it';
COMMENT ON COLUMN tandem.stream_tables.inserts IS 'inserts applied';
COMMENT ON COLUMN tandem.stream_tables.updates IS 'updates applied';
COMMENT ON COLUMN tandem.stream_tables.deletes IS 'deletes applied';
COMMENT ON COLUMN tandem.stream_tables.collisions IS 'collisions that a rule has resolved';
COMMENT ON COLUMN tandem.stream_tables.skipped IS 'changes that a rule has skipped';
COMMENT ON COLUMN tandem.stream_tables.duplicate_inserts IS
	'collisions with a row that had the key already';
COMMENT ON COLUMN tandem.stream_tables.missing_updates IS 'updates whose row was not there';
COMMENT ON COLUMN tandem.stream_tables.missing_deletes IS 'deletes whose row was not there';

CREATE VIEW tandem.rules WITH (security_barrier) AS
SELECT s.name AS stream, d.target, r.table_name, nullif(r.event, '') AS event,
	r.action, r.max_retries, r.delay
FROM tandem.stream s JOIN tandem.stream_rule r USING (stream_id)
	LEFT JOIN tandem.destination d USING (destination_id)
WHERE pg_has_role(s.owner, 'USAGE');
COMMENT ON VIEW tandem.rules IS 'the rules for collisions and errors';
COMMENT ON COLUMN tandem.rules.stream IS 'the stream''s name';
COMMENT ON COLUMN tandem.rules.target IS 'the destination that it is for; null for all';
COMMENT ON COLUMN tandem.rules.table_name IS
	'the table that it is for, with its tree; null for all';
COMMENT ON COLUMN tandem.rules.event IS
	'a kind of collision, an SQLSTATE or its class; null for any error';
COMMENT ON COLUMN tandem.rules.action IS 'what is done then';
COMMENT ON COLUMN tandem.rules.max_retries IS
	'how often the action retry tries again before it stops';
COMMENT ON COLUMN tandem.rules.delay IS 'how long it waits before each try';

CREATE VIEW tandem.exceptions WITH (security_barrier) AS
SELECT s.name AS stream, d.target, e.table_name, e.operation, e.lsn, e.old_row, e.new_row,
	e.sqlstate, e.message, e.happened_at
FROM tandem.stream s JOIN tandem.destination d USING (stream_id)
	JOIN tandem.exception e USING (destination_id)
WHERE pg_has_role(s.owner, 'USAGE');
COMMENT ON VIEW tandem.exceptions IS 'the changes that a rule has skipped';
COMMENT ON COLUMN tandem.exceptions.stream IS 'the stream''s name';
COMMENT ON COLUMN tandem.exceptions.target IS 'the destination''s node';
COMMENT ON COLUMN tandem.exceptions.table_name IS
	'the table, qualified and quoted, as the source names it';
COMMENT ON COLUMN tandem.exceptions.operation IS 'insert, update, delete or truncate';
COMMENT ON COLUMN tandem.exceptions.lsn IS 'where the change is in the source''s WAL';
COMMENT ON COLUMN tandem.exceptions.old_row IS 'what the change has of the row before it';
COMMENT ON COLUMN tandem.exceptions.new_row IS 'what it has of the row after it';
COMMENT ON COLUMN tandem.exceptions.sqlstate IS 'the code of the error or collision';
COMMENT ON COLUMN tandem.exceptions.message IS 'why it was skipped';
COMMENT ON COLUMN tandem.exceptions.happened_at IS 'when it was skipped';


--
-- Jobs: their tables, the views that show those to users, and the functions that control them.
-- Users have no privileges on the tables.  Each view shows a role only the jobs whose owner it has
-- the privileges of.
--

-- A row for each job, which stays until tandem.purge() deletes it.
CREATE TABLE tandem.job (
	job_id bigserial PRIMARY KEY,
	owner regrole NOT NULL,
	kind text NOT NULL,
	source text NOT NULL,
	target text NOT NULL,
	options jsonb NOT NULL,
	-- The token names what the job keeps on the target, where jobs of other databases may have the
	-- same id.
	token text NOT NULL DEFAULT replace(gen_random_uuid()::text, '-', ''),
	-- This stays "running" if the coordinator dies, so read it through tandem.job_state().
	state text NOT NULL DEFAULT 'running'
		CHECK (state IN ('running', 'done', 'failed', 'cancelled')),
	phase text,
	-- Are its tables and tasks stored?
	planned boolean NOT NULL DEFAULT false,
	-- This is the PID of its latest coordinator.
	pid integer,
	started_at timestamptz NOT NULL DEFAULT clock_timestamp(),
	finished_at timestamptz,
	-- This is the total time between its runs, if it has been resumed.
	paused interval NOT NULL DEFAULT '0',
	error text,
	error_code text,
	error_detail text,
	error_hint text,
	-- These are the processes of this server that the job was last seen waiting for, and when.
	blocker_pids integer[],
	blocked_at timestamptz,
	-- A compare sets this once it has compared definitions; see the view comparisons.
	differing_definitions bigint,
	-- These are its elapsed time, and the share of its work that was done, when
	-- max_rate last changed.
	altered_after interval NOT NULL DEFAULT '0',
	altered_share numeric NOT NULL DEFAULT 0
);
COMMENT ON TABLE tandem.job IS 'internal: see the view jobs';

-- A row for each table of a job, under its name on the source.
CREATE TABLE tandem.job_table (
	job_id bigint REFERENCES tandem.job ON DELETE CASCADE,
	table_no integer,
	table_name text NOT NULL,
	-- Does the job create the table on the target?
	created boolean NOT NULL DEFAULT false,
	-- May more tasks follow?  If so, the table is not done even if its present tasks are.
	open boolean NOT NULL DEFAULT false,
	-- A compare or a repair counts rows in these four; see the view job_tables.
	missing bigint,
	extra bigint,
	changed bigint,
	unsettled bigint,
	error text,
	PRIMARY KEY (job_id, table_no)
);
COMMENT ON TABLE tandem.job_table IS 'internal: see the view job_tables';

-- A row for each task of a job.  The columns up to "expected_bytes" are described with struct Task
-- in job.h.  The others show its progress.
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
	state text NOT NULL DEFAULT 'pending'
		CHECK (state IN ('pending', 'running', 'done', 'failed')),
	worker integer,
	rows bigint NOT NULL DEFAULT 0,
	bytes bigint NOT NULL DEFAULT 0,
	started_at timestamptz,
	finished_at timestamptz,
	share numeric NOT NULL DEFAULT 0,
	PRIMARY KEY (job_id, task_no)
);
COMMENT ON TABLE tandem.job_task IS 'internal: see the view job_tasks';

-- A job's notices and warnings.  A session that waits for the job relays them to its client.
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

-- Jobs are dumped with their database.
SELECT pg_extension_config_dump('tandem.job', '');
SELECT pg_extension_config_dump('tandem.job_job_id_seq', '');
SELECT pg_extension_config_dump('tandem.job_table', '');
SELECT pg_extension_config_dump('tandem.job_task', '');
SELECT pg_extension_config_dump('tandem.job_message', '');
SELECT pg_extension_config_dump('tandem.job_message_message_no_seq', '');

CREATE FUNCTION tandem.job_state(job_id bigint, recorded text) RETURNS text
AS 'MODULE_PATHNAME', 'tandem_job_state' LANGUAGE C STRICT;
COMMENT ON FUNCTION tandem.job_state IS
	'internal: the recorded state, or "interrupted" if the job''s processes died';

-- "share" is the fraction of the planned work that is done.  A running task counts by its bytes or
-- by the part of its range that it has read, but never as complete.  "elapsed" is the time that the
-- job has run.  An interrupted job has recorded no end, so the last start or end of a task
-- ("last_sign") stands in for it.  "eta" goes by the speed since max_rate last changed, but is no
-- less than "bytes_left" takes at that rate.
--
-- Members of pg_monitor see every job, but only the SQLSTATE of another role's error, because a
-- message may quote data.
CREATE VIEW tandem.jobs WITH (security_barrier) AS
SELECT j.job_id, j.kind, j.source, j.target, s.state, j.phase,
	CASE WHEN s.state = 'done' THEN 100.0 ELSE least(round(100 * t.share, 1), 99.9) END AS percent,
	t.rows, t.bytes,
	(t.bytes / nullif(extract(epoch FROM e.elapsed), 0))::bigint AS bytes_per_second,
	CASE WHEN s.state = 'running' THEN make_interval(secs => ceil(greatest(
		CASE WHEN t.share > j.altered_share + 0.001
			THEN extract(epoch FROM e.elapsed - j.altered_after)
				* (1 - t.share) / (t.share - j.altered_share) END,
		nullif(t.bytes_left, 0) / r.max_rate)))
	END AS eta,
	j.started_at, j.finished_at,
	CASE WHEN pg_has_role(j.owner, 'USAGE') THEN j.error ELSE j.error_code END AS error,
	e.elapsed, r.max_rate
FROM tandem.job j,
	LATERAL (SELECT nullif((j.options ->> 'max_rate')::bigint, 0) AS max_rate) r,
	LATERAL (SELECT tandem.job_state(j.job_id, j.state) AS state) s,
	LATERAL (
		SELECT coalesce(sum(k.rows), 0)::bigint AS rows, coalesce(sum(k.bytes), 0)::bigint AS bytes,
			max(greatest(k.started_at, k.finished_at)) AS last_sign,
			sum(k.expected_bytes * (1 - p.share)) AS bytes_left,
			coalesce(sum(k.work * p.share) / nullif(sum(k.work), 0), 0) AS share
		FROM tandem.job_task k,
			LATERAL (SELECT CASE k.state
				WHEN 'done' THEN 1
				WHEN 'running' THEN least(0.95,
					greatest(k.share, k.bytes::numeric / greatest(k.expected_bytes, 1)))
				ELSE 0 END AS share) p
		WHERE k.job_id = j.job_id) t,
	LATERAL (
		SELECT greatest(CASE s.state WHEN 'running' THEN clock_timestamp()
			ELSE coalesce(j.finished_at, t.last_sign) END - j.started_at - j.paused, '0') AS elapsed
	) e
WHERE pg_has_role(j.owner, 'USAGE') OR pg_has_role('pg_monitor', 'USAGE');
COMMENT ON VIEW tandem.jobs IS
	'the jobs of the current role, with their progress; for pg_monitor, of all roles';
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
COMMENT ON COLUMN tandem.jobs.error IS 'why it failed; of another role''s, the SQLSTATE';
COMMENT ON COLUMN tandem.jobs.elapsed IS 'how long it has run, without the time between runs';
COMMENT ON COLUMN tandem.jobs.max_rate IS 'bytes that it may read a second; null if unlimited';

-- A table that was begun and is unfinished has the state of its job.  If the job failed because of
-- another table, this one counts as cancelled.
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
COMMENT ON COLUMN tandem.job_tables.table_name IS
	'the table, qualified and quoted, as the source names it';
COMMENT ON COLUMN tandem.job_tables.state IS
	'pending, running, done, failed, cancelled or interrupted';
COMMENT ON COLUMN tandem.job_tables.rows IS 'rows copied, compared or repaired so far';
COMMENT ON COLUMN tandem.job_tables.bytes IS 'bytes copied or compared so far';
COMMENT ON COLUMN tandem.job_tables.elapsed IS
	'from the start of its first task to the end of its last';
COMMENT ON COLUMN tandem.job_tables.missing IS
	'rows on the source only; of a repair, rows inserted';
COMMENT ON COLUMN tandem.job_tables.extra IS 'rows on the target only; of a repair, rows deleted';
COMMENT ON COLUMN tandem.job_tables.changed IS
	'rows with the same key and another value; of a repair, rows updated';
COMMENT ON COLUMN tandem.job_tables.error IS 'why it failed';
COMMENT ON COLUMN tandem.job_tables.unsettled IS 'rows that kept changing, and were left alone';

CREATE VIEW tandem.job_tasks WITH (security_barrier) AS
SELECT k.job_id, k.worker, k.phase, k.bucket, t.table_name, k.predicate,
	CASE k.state WHEN 'running' THEN tandem.job_state(j.job_id, j.state) ELSE k.state END AS state,
	k.rows, k.bytes, k.started_at, k.finished_at
FROM tandem.job j JOIN tandem.job_task k USING (job_id)
	LEFT JOIN tandem.job_table t USING (job_id, table_no)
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
	target text, tables text[] DEFAULT NULL, source text DEFAULT 'local',
	exclude text[] DEFAULT NULL, purpose text DEFAULT 'copy', if_exists text DEFAULT 'error',
	owners boolean DEFAULT true)
RETURNS TABLE (level text, object text, problem text, hint text)
AS 'MODULE_PATHNAME', 'tandem_preflight' LANGUAGE C;
COMMENT ON FUNCTION tandem.preflight IS
	'lists what would stop a job or surprise its user; writes nothing';

CREATE FUNCTION tandem.wait(job_id bigint, timeout interval DEFAULT NULL)
RETURNS SETOF tandem.jobs
AS 'MODULE_PATHNAME', 'tandem_wait' LANGUAGE C ROWS 1;
COMMENT ON FUNCTION tandem.wait IS 'waits for a job to end, or for the timeout';

CREATE FUNCTION tandem.cancel(job_id bigint)
RETURNS SETOF tandem.jobs
AS 'MODULE_PATHNAME', 'tandem_cancel' LANGUAGE C ROWS 1;
COMMENT ON FUNCTION tandem.cancel IS 'stops a running job, which can then be resumed';

CREATE FUNCTION tandem.resume(job_id bigint, wait boolean DEFAULT true)
RETURNS SETOF tandem.jobs
AS 'MODULE_PATHNAME', 'tandem_resume' LANGUAGE C ROWS 1;
COMMENT ON FUNCTION tandem.resume IS 'goes on with a failed, cancelled or interrupted job';

CREATE FUNCTION tandem.alter_job(job_id bigint, max_rate text)
RETURNS SETOF tandem.jobs
AS 'MODULE_PATHNAME', 'tandem_alter_job' LANGUAGE C ROWS 1;
COMMENT ON FUNCTION tandem.alter_job IS
	'changes how many bytes of the source a job may read a second; ''0'' lifts the limit';

CREATE FUNCTION tandem.purge(older_than interval DEFAULT '30 days') RETURNS bigint
AS 'MODULE_PATHNAME', 'tandem_purge' LANGUAGE C;
COMMENT ON FUNCTION tandem.purge IS 'forgets old jobs, and returns how many';

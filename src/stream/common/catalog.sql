/*-------------------------------------------------------------------------
 * catalog.sql
 *	  The tables in which streams and their destinations are recorded.
 *
 * Users have no privileges on these, and read the views in views.sql instead.
 * common.h defines the terms.
 *-------------------------------------------------------------------------
 */

-- This identifies the current database by its cluster, its OID and its timeline.  A stream runs
-- only where the answer is the one that it has recorded.  A restored dump gives another answer, and
-- so does a standby once it is promoted.  The last checkpoint may still be of the old timeline at
-- that point, so on a primary we take the timeline from the name of the current WAL file.
CREATE VIEW tandem.home AS
SELECT concat_ws('/', system_identifier, d.oid,
	CASE WHEN pg_is_in_recovery() THEN (SELECT timeline_id FROM pg_control_checkpoint())
		ELSE ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::integer END) AS home
FROM pg_control_system(), pg_database d WHERE datname = current_database();
COMMENT ON VIEW tandem.home IS 'internal: identifies this database, its cluster and their timeline';

-- There is one row for each stream.
CREATE TABLE tandem.stream (
	stream_id bigserial PRIMARY KEY,
	owner regrole NOT NULL,
	name text NOT NULL,
	source text NOT NULL,
	-- The value of tandem.home where the stream was created or last adopted.
	home text NOT NULL,
	-- This is part of the names of its publications and its slots.
	token text NOT NULL DEFAULT left(replace(gen_random_uuid()::text, '-', ''), 16),
	-- The arguments of create_stream().  Null means all tables, no exclusions, or off.
	tables text[],
	exclude text[],
	split_after interval,
	merge_within interval,
	max_retained bigint,
	full_identity boolean NOT NULL,
	-- The arguments of set_batching(), for the destinations that have none of their own.
	mode text NOT NULL DEFAULT 'set',
	max_changes integer NOT NULL DEFAULT 5000,
	max_bytes bigint NOT NULL DEFAULT 33554432,
	split_transactions boolean NOT NULL DEFAULT false,
	-- This is false while the stream is being created or dropped.
	ready boolean NOT NULL DEFAULT false,
	-- A command increments "version", and waits until the worker has copied it to "seen_version".
	version bigint NOT NULL DEFAULT 1,
	seen_version bigint NOT NULL DEFAULT 0,
	-- The latest worker, which may have exited, and the end of WAL that it last saw on the source.
	pid integer,
	started_at timestamptz,
	source_lsn pg_lsn,
	-- Why the worker cannot keep the publication up to date, and the SQLSTATE for that.
	problem text,
	problem_code text,
	-- This identifies its rows in pg_publication as it created them; see publication.c.  It is null
	-- for a stream of version 0.1 until a later worker has seen those rows.
	publication_version text,
	-- More arguments of create_stream().  A stream in a dump of version 0.1 gets these defaults.
	ddl text NOT NULL DEFAULT 'stop' CHECK (ddl IN ('follow', 'stop')),
	keep_dropped interval NOT NULL DEFAULT '7 days',
	trust_owners boolean NOT NULL DEFAULT false,
	-- When a worker last recorded what it had read of the source's WAL, whether or not that moved.
	reported_at timestamptz,
	-- Those of "exclude" that a switchover has added, because only the source had these tables.
	own_tables text[],
	UNIQUE (owner, name)
);
COMMENT ON TABLE tandem.stream IS 'internal: see the view streams';

-- There is one row for each replication slot that a stream reads.  A stream has a first slot, and
-- may have clones of that for destinations that are split off.
CREATE TABLE tandem.capture (
	capture_id bigserial PRIMARY KEY,
	stream_id bigint NOT NULL REFERENCES tandem.stream ON DELETE CASCADE,
	slot text NOT NULL,
	is_clone boolean NOT NULL,
	-- The source's system identifier and timeline, to which the slot's LSNs belong.
	history text,
	restart_lsn pg_lsn,
	-- Why the worker cannot read the slot, and the SQLSTATE for that.
	error text,
	error_code text,
	-- Would the slot survive a failover of the source?  Null if the worker cannot tell.
	failover_ready boolean,
	-- When "error" last changed.
	error_at timestamptz
);
COMMENT ON TABLE tandem.capture IS 'internal: the replication slots of each stream';

-- There is one row for each node that a stream feeds.
CREATE TABLE tandem.destination (
	destination_id bigserial PRIMARY KEY,
	stream_id bigint NOT NULL REFERENCES tandem.stream ON DELETE CASCADE,
	target text NOT NULL,
	capture_id bigint NOT NULL REFERENCES tandem.capture,
	-- This is part of the names of its tables in the target's schema tandem_meta.
	token text NOT NULL DEFAULT replace(gen_random_uuid()::text, '-', ''),
	-- The arguments of add_destination() that later loads use too.
	owners boolean NOT NULL,
	workers integer NOT NULL,
	-- The arguments of set_batching().  Null means the stream's setting.
	mode text,
	max_changes integer,
	max_bytes bigint,
	split_transactions boolean,
	-- Only destination_transition() changes the state; see state.h.  "error" gives the cause.
	state text NOT NULL CHECK (state IN
		('copying', 'streaming', 'retrying', 'paused', 'stopped', 'needs_resync', 'resyncing')),
	error text,
	-- A command or a job increments this when it changes the destination.  The worker then starts a
	-- new session for it.  The worker writes to the row only if this is the number that it knows.
	generation bigint NOT NULL DEFAULT 1,
	-- Every commit up to here is applied; the target's own record may be further.  While this is
	-- null, the destination's slot is not advanced.
	position pg_lsn,
	-- Since when it has been behind the source, or null if it is not.
	behind_since timestamptz,
	-- The version in tandem.destination_routing that its tables were last checked against.
	routing_version text NOT NULL DEFAULT '',
	-- The job that is loading some or all of its tables.
	job_id bigint REFERENCES tandem.job ON DELETE SET NULL,
	-- The job that holds the destination, and its stop LSN.  While that job is alive, nothing is
	-- applied beyond the stop LSN, or at all if that is null.
	gate_job bigint,
	gate pg_lsn,
	-- An exported snapshot of the source as of the stop LSN, under which routers read.
	gate_snapshot text,
	-- A split or a merge that a command has asked the worker for.
	request text CHECK (request IN ('split', 'merge')),
	-- Why it has not been split off although it should be.
	waiting text,
	-- This applies while it is split off.  Null means the stream's setting, and zero means never.
	merge_within interval,
	-- It has passed max_retained, and the worker will resync it when its target answers again.
	resyncs_itself boolean NOT NULL DEFAULT false,
	-- The processes of this server whose locks it last waited for, and when that was.
	blocker_pids integer[],
	blocked_at timestamptz,
	-- The SQLSTATE for "error".
	error_code text,
	-- Every change of a table's shape that the source committed before this LSN has been carried to
	-- the target.
	shapes_lsn pg_lsn,
	-- The same, for a change of any definition.
	definitions_lsn pg_lsn,
	-- When it last found that the source had been put back to an earlier state.
	restored_at timestamptz,
	-- When the state that users see last changed; see state_catalog.c.  Version 0.1 did not record
	-- that, so its rows count from the update or the restore.
	state_since timestamptz NOT NULL DEFAULT now(),
	-- The start of the last compare that found all of its tables equal.
	verified_at timestamptz,
	UNIQUE (stream_id, target)
);
COMMENT ON TABLE tandem.destination IS 'internal: see the view destinations';

-- This is a copy of the table states that a destination commits on its target together with the
-- rows.  The copy may lag behind.
CREATE TABLE tandem.destination_table (
	destination_id bigint REFERENCES tandem.destination ON DELETE CASCADE,
	table_name text,
	-- The OID of the publication entry under which the table was loaded.
	epoch oid NOT NULL,
	-- Does the destination follow the table at present?
	joined boolean NOT NULL,
	-- The counters, in the order of the C type ApplyCounter.
	counts bigint[] NOT NULL,
	PRIMARY KEY (destination_id, table_name)
);
COMMENT ON TABLE tandem.destination_table IS 'internal: see the view stream_tables';

-- There is one row for each rule of on_collision() and on_error().  A null destination or table
-- means all of them.
CREATE TABLE tandem.stream_rule (
	stream_id bigint NOT NULL REFERENCES tandem.stream ON DELETE CASCADE,
	destination_id bigint REFERENCES tandem.destination ON DELETE CASCADE,
	table_name text,
	-- Of two tables in one inheritance tree, the rule for the deeper one wins.
	table_depth integer NOT NULL,
	-- A kind of collision, an SQLSTATE or its class, or an empty string for any error.
	event text NOT NULL,
	action text NOT NULL,
	max_retries integer,
	delay interval,
	-- The source's table, so that the rule follows it to a new name.  While this is null, the rule
	-- follows whichever table has its name.
	source_oid oid
);
COMMENT ON TABLE tandem.stream_rule IS 'internal: see the view rules';

-- There is one row for each change that a rule has skipped.
CREATE TABLE tandem.exception (
	exception_id bigserial PRIMARY KEY,
	destination_id bigint NOT NULL REFERENCES tandem.destination ON DELETE CASCADE,
	-- The change's transaction, and its place in that.  A row is written before the target commits,
	-- so the worker compares these with the target's position to find those that did not count.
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

-- pg_dump includes the rows of these tables, so that a stream can be adopted after a restore.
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

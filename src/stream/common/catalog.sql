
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
	problem_code text,
	-- identifies its rows in pg_publication as it made them; NULL until version 0.2 has seen them
	publication_version text,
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
	error text,
	error_code text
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
	error_code text,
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

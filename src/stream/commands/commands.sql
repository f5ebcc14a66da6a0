/*-------------------------------------------------------------------------
 * commands.sql
 *	  The functions that create, change and wait for streams.
 *
 * commands.h says which C file has each.
 *-------------------------------------------------------------------------
 */

CREATE FUNCTION tandem.create_stream(
	stream text, tables text[] DEFAULT NULL, source text DEFAULT 'local',
	exclude text[] DEFAULT NULL, split_after interval DEFAULT '30 s',
	merge_within interval DEFAULT '6 s', max_retained text DEFAULT '50 GB',
	full_identity boolean DEFAULT false, ddl text DEFAULT 'follow',
	keep_dropped interval DEFAULT '7 days', trust_owners boolean DEFAULT false)
RETURNS void AS 'MODULE_PATHNAME', 'tandem_create_stream' LANGUAGE C;
COMMENT ON FUNCTION tandem.create_stream IS 'starts to capture the changes of a source';

CREATE FUNCTION tandem.alter_stream(
	stream text, add_tables text[] DEFAULT NULL, drop_tables text[] DEFAULT NULL,
	split_after interval DEFAULT NULL, merge_within interval DEFAULT NULL,
	max_retained text DEFAULT NULL, full_identity boolean DEFAULT NULL, ddl text DEFAULT NULL,
	keep_dropped interval DEFAULT NULL, trust_owners boolean DEFAULT NULL)
RETURNS void AS 'MODULE_PATHNAME', 'tandem_alter_stream' LANGUAGE C;
COMMENT ON FUNCTION tandem.alter_stream IS
	'changes what is given of a stream; added tables are copied first';

CREATE FUNCTION tandem.drop_stream(stream text, force boolean DEFAULT false)
RETURNS void AS 'MODULE_PATHNAME', 'tandem_drop_stream' LANGUAGE C;
COMMENT ON FUNCTION tandem.drop_stream IS
	'removes a stream with its slots, publication and worker; "force" does without the source';

CREATE FUNCTION tandem.add_destination(
	stream text, target text, copy boolean DEFAULT true, if_exists text DEFAULT 'error',
	owners boolean DEFAULT true, workers integer DEFAULT NULL, wait boolean DEFAULT true,
	max_rate text DEFAULT NULL)
RETURNS void AS 'MODULE_PATHNAME', 'tandem_add_destination' LANGUAGE C;
COMMENT ON FUNCTION tandem.add_destination IS
	'copies a stream''s tables to a node, which then follows from exactly that point';

CREATE FUNCTION tandem.drop_destination(stream text, target text)
RETURNS void AS 'MODULE_PATHNAME', 'tandem_drop_destination' LANGUAGE C;
COMMENT ON FUNCTION tandem.drop_destination IS 'stops feeding a node for good; its rows stay';

CREATE FUNCTION tandem.pause_stream(stream text, target text DEFAULT NULL)
RETURNS void AS 'MODULE_PATHNAME', 'tandem_pause_stream' LANGUAGE C;
COMMENT ON FUNCTION tandem.pause_stream IS 'stops applying changes to one destination, or to all';

CREATE FUNCTION tandem.resume_stream(stream text, target text DEFAULT NULL)
RETURNS void AS 'MODULE_PATHNAME', 'tandem_resume_stream' LANGUAGE C;
COMMENT ON FUNCTION tandem.resume_stream IS
	'goes on with paused and stopped destinations, and starts the stream''s worker';

CREATE FUNCTION tandem.adopt_stream(stream text)
RETURNS void AS 'MODULE_PATHNAME', 'tandem_adopt_stream' LANGUAGE C;
COMMENT ON FUNCTION tandem.adopt_stream IS
	'takes a stream over on a promoted standby or in a restored dump, once its original is gone';

CREATE FUNCTION tandem.resync(
	stream text, target text, tables text[] DEFAULT NULL, wait boolean DEFAULT true,
	max_rate text DEFAULT NULL)
RETURNS void AS 'MODULE_PATHNAME', 'tandem_resync' LANGUAGE C;
COMMENT ON FUNCTION tandem.resync IS 'compares and repairs a destination, which then streams on';

CREATE FUNCTION tandem.catch_up(
	stream text, target text DEFAULT NULL, timeout interval DEFAULT '5 min',
	definitions boolean DEFAULT true)
RETURNS void AS 'MODULE_PATHNAME', 'tandem_catch_up' LANGUAGE C;
COMMENT ON FUNCTION tandem.catch_up IS
	'returns once everything committed before the call is applied';

CREATE FUNCTION tandem.on_collision(
	stream text, target text DEFAULT NULL, tables text[] DEFAULT NULL,
	duplicate_insert text DEFAULT NULL, missing_update text DEFAULT NULL,
	missing_delete text DEFAULT NULL)
RETURNS void AS 'MODULE_PATHNAME', 'tandem_on_collision' LANGUAGE C;
COMMENT ON FUNCTION tandem.on_collision IS
	'says what to do when a change finds the target''s row there, or not there';

CREATE FUNCTION tandem.on_error(
	stream text, action text, sqlstate text DEFAULT NULL, target text DEFAULT NULL,
	tables text[] DEFAULT NULL, max_retries integer DEFAULT 5, delay interval DEFAULT '1 s')
RETURNS void AS 'MODULE_PATHNAME', 'tandem_on_error' LANGUAGE C;
COMMENT ON FUNCTION tandem.on_error IS 'says what to do when a target refuses a change';

CREATE FUNCTION tandem.set_batching(
	stream text, target text DEFAULT NULL, mode text DEFAULT NULL, max_changes integer DEFAULT NULL,
	max_bytes text DEFAULT NULL, split_transactions boolean DEFAULT NULL)
RETURNS void AS 'MODULE_PATHNAME', 'tandem_set_batching' LANGUAGE C;
COMMENT ON FUNCTION tandem.set_batching IS
	'changes how changes are grouped into the target''s transactions';

CREATE FUNCTION tandem.replay_exceptions(stream text, target text)
RETURNS bigint AS 'MODULE_PATHNAME', 'tandem_replay_exceptions' LANGUAGE C;
COMMENT ON FUNCTION tandem.replay_exceptions IS
	'brings the rows of skipped changes to their present source state; returns how many changes';

CREATE FUNCTION tandem.split(
	stream text, target text, merge_within interval DEFAULT NULL, dry_run boolean DEFAULT false)
RETURNS SETOF text AS 'MODULE_PATHNAME', 'tandem_split' LANGUAGE C ROWS 5;
COMMENT ON FUNCTION tandem.split IS 'moves a destination to a capture of its own';

CREATE FUNCTION tandem.merge(stream text, target text, dry_run boolean DEFAULT false)
RETURNS SETOF text AS 'MODULE_PATHNAME', 'tandem_merge' LANGUAGE C ROWS 5;
COMMENT ON FUNCTION tandem.merge IS 'moves a destination back to its stream''s first capture';

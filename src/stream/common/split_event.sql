/*-------------------------------------------------------------------------
 * split_event.sql
 *	  The history of splits and merges, which the stream's worker writes.
 *-------------------------------------------------------------------------
 */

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
SELECT s.name AS stream, e.target, e.action, e.automatic, e.original_capture, e.cloned_capture,
	e.lag, e.threshold, e.status, e.error, e.happened_at
FROM tandem.stream s JOIN tandem.split_event e USING (stream_id)
WHERE pg_has_role(s.owner, 'USAGE');
COMMENT ON VIEW tandem.split_merge IS 'when and why destinations were split off and merged back';
COMMENT ON COLUMN tandem.split_merge.stream IS 'the stream''s name';
COMMENT ON COLUMN tandem.split_merge.target IS 'the destination''s node';
COMMENT ON COLUMN tandem.split_merge.action IS 'split or merge';
COMMENT ON COLUMN tandem.split_merge.automatic IS 'false if a call asked for it';
COMMENT ON COLUMN tandem.split_merge.original_capture IS 'the stream''s first slot';
COMMENT ON COLUMN tandem.split_merge.cloned_capture IS
	'the slot that the destination moved to, or left';
COMMENT ON COLUMN tandem.split_merge.lag IS 'how far it was behind the others';
COMMENT ON COLUMN tandem.split_merge.threshold IS 'the split_after or merge_within that applied';
COMMENT ON COLUMN tandem.split_merge.status IS 'done, waiting or failed';
COMMENT ON COLUMN tandem.split_merge.error IS 'why it waits, or has failed';
COMMENT ON COLUMN tandem.split_merge.happened_at IS 'when';

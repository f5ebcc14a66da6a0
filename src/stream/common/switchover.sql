/*-------------------------------------------------------------------------
 * switchover.sql
 *	  The record of a switchover that is not settled yet.
 *
 * stream/cutover/switchover.h describes the steps.
 *-------------------------------------------------------------------------
 */

-- There is a row from before a switchover first changes its source, until it has been finished or
-- undone.  pg_dump leaves it out, as it says nothing of the nodes at the time of a restore.
CREATE TABLE tandem.switchover_state (
	stream_id bigint PRIMARY KEY REFERENCES tandem.stream ON DELETE CASCADE,
	target text NOT NULL,
	-- The tokens of the two fences.  Each is also that of the destination on the same node.
	target_token text NOT NULL,
	source_token text NOT NULL DEFAULT replace(gen_random_uuid()::text, '-', ''),
	-- The arguments of switchover().
	pooler text,
	pooler_database text,
	-- The step that has begun.  All before it are done.
	step text NOT NULL CHECK (step IN ('preparing', 'pausing', 'closing', 'draining', 'reloading',
		'opening', 'resuming', 'finishing', 'undoing', 'removing')),
	step_since timestamptz NOT NULL DEFAULT clock_timestamp(),
	-- The stream that leads back, and the LSN on the target from which it is to be applied.
	reverse_id bigint REFERENCES tandem.stream ON DELETE SET NULL,
	reverse_lsn pg_lsn,
	-- Why the last attempt at the step has failed.
	error text
);
COMMENT ON TABLE tandem.switchover_state IS 'internal: see the view switchovers';

-- Members of pg_monitor see every switchover, but not another role's error, which may quote a row.
CREATE VIEW tandem.switchovers WITH (security_barrier) AS
SELECT s.name AS stream, w.target, w.step, w.step_since,
	CASE WHEN pg_has_role(s.owner, 'USAGE') THEN w.error END AS error, s.owner
FROM tandem.stream s JOIN tandem.switchover_state w USING (stream_id)
WHERE pg_has_role(s.owner, 'USAGE') OR pg_has_role('pg_monitor', 'USAGE');
COMMENT ON VIEW tandem.switchovers IS
	'the current role''s switchovers that are not settled yet; for pg_monitor, those of all roles';
COMMENT ON COLUMN tandem.switchovers.stream IS 'the stream''s name';
COMMENT ON COLUMN tandem.switchovers.target IS 'the node that the application is moving to';
COMMENT ON COLUMN tandem.switchovers.step IS 'the step that has begun';
COMMENT ON COLUMN tandem.switchovers.step_since IS 'when it began';
COMMENT ON COLUMN tandem.switchovers.error IS
	'why the last attempt at it has failed; of another role''s, null';
COMMENT ON COLUMN tandem.switchovers.owner IS 'the role that owns the stream';

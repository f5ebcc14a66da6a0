/*-------------------------------------------------------------------------
 * fence.sql
 *	  The host's record of the fences that it has put on nodes.
 *-------------------------------------------------------------------------
 */

-- There is one row for each fence.  It outlasts the stream that it was made for.
CREATE TABLE tandem.fence (
	-- This is part of the names of its objects on the node.
	token text,
	node text,
	owner regrole NOT NULL,
	stream text NOT NULL,
	moved_to text NOT NULL,
	-- This is null until the fence is closed, and again once it is lifted.
	closed_at timestamptz,
	PRIMARY KEY (token, node)
);
COMMENT ON TABLE tandem.fence IS 'internal: see the view fences';
SELECT pg_extension_config_dump('tandem.fence', '');

CREATE VIEW tandem.fences WITH (security_barrier) AS
SELECT node, stream, moved_to, closed_at AS since FROM tandem.fence
WHERE closed_at IS NOT NULL AND (pg_has_role(owner, 'USAGE') OR pg_has_role('pg_monitor', 'USAGE'));
COMMENT ON VIEW tandem.fences IS
	'the nodes on which the current role has made writes fail; for pg_monitor, any role';
COMMENT ON COLUMN tandem.fences.node IS 'the node that refuses writes';
COMMENT ON COLUMN tandem.fences.stream IS 'the stream whose tables are fenced, which may be gone';
COMMENT ON COLUMN tandem.fences.moved_to IS 'the node on which the writes belong';
COMMENT ON COLUMN tandem.fences.since IS 'when the fence was closed';

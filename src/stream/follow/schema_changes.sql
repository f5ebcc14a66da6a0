/*-------------------------------------------------------------------------
 * schema_changes.sql
 *	  What streams have done, and have yet to do, to follow their sources' schema changes.
 *-------------------------------------------------------------------------
 */

-- There is one row for each statement on a target, and one for each table that needs a resync.
CREATE TABLE tandem.schema_change (
	change_id bigserial,
	destination_id bigint REFERENCES tandem.destination ON DELETE CASCADE,
	object text NOT NULL,
	statement text,
	method text NOT NULL,
	status text NOT NULL,
	error text,
	error_code text,
	-- The source's table that the object belongs to, or zero.
	source_oid oid NOT NULL,
	happened_at timestamptz NOT NULL DEFAULT clock_timestamp(),
	PRIMARY KEY (destination_id, change_id)
);
CREATE INDEX ON tandem.schema_change (destination_id) WHERE status <> 'done';
COMMENT ON TABLE tandem.schema_change IS 'internal: see the view schema_changes';

SELECT pg_extension_config_dump('tandem.schema_change', '');
SELECT pg_extension_config_dump('tandem.schema_change_change_id_seq', '');

CREATE VIEW tandem.schema_changes WITH (security_barrier) AS
SELECT s.name AS stream, d.target, c.object, c.statement, c.method, c.status, c.error, c.happened_at
FROM tandem.stream s JOIN tandem.destination d USING (stream_id)
	JOIN tandem.schema_change c USING (destination_id)
WHERE pg_has_role(s.owner, 'USAGE')
ORDER BY c.change_id;

COMMENT ON VIEW tandem.schema_changes IS
	'the schema changes that each destination has followed, or has yet to follow';
COMMENT ON COLUMN tandem.schema_changes.stream IS 'the stream''s name';
COMMENT ON COLUMN tandem.schema_changes.target IS 'the destination''s node';
COMMENT ON COLUMN tandem.schema_changes.object IS 'the kind and the name of what has changed';
COMMENT ON COLUMN tandem.schema_changes.statement IS
	'the statement for the target; null for the resync of a table''s rows';
COMMENT ON COLUMN tandem.schema_changes.method IS 'in_order, background or resync';
COMMENT ON COLUMN tandem.schema_changes.status IS 'done, waiting or failed';
COMMENT ON COLUMN tandem.schema_changes.error IS 'why it is not done, and what to do about that';
COMMENT ON COLUMN tandem.schema_changes.happened_at IS 'when it was done, or last tried';

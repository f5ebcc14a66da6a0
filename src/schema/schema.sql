
-- Comparing and repairing definitions; schema.h has an overview.  All of this is new in 0.2, so the
-- update script from 0.1 includes this file as it is.

CREATE TYPE tandem.schema_difference AS (
	kind text, object_type text, object text, source_definition text, target_definition text);
COMMENT ON TYPE tandem.schema_difference IS 'what tandem.compare_schema() returns';
COMMENT ON COLUMN tandem.schema_difference.kind IS
	'missing (on the source only), extra (on the target only), changed, behind or unreadable';
COMMENT ON COLUMN tandem.schema_difference.object_type IS 'such as table, column, index or grant';
COMMENT ON COLUMN tandem.schema_difference.object IS 'its name, qualified and quoted';
COMMENT ON COLUMN tandem.schema_difference.source_definition IS 'what it is on the source';
COMMENT ON COLUMN tandem.schema_difference.target_definition IS 'what it is on the target';

CREATE FUNCTION tandem.compare_schema(
	target text, tables text[] DEFAULT NULL, source text DEFAULT 'local',
	exclude text[] DEFAULT NULL, owners boolean DEFAULT true)
RETURNS SETOF tandem.schema_difference
AS 'MODULE_PATHNAME', 'tandem_compare_schema' LANGUAGE C ROWS 10;
COMMENT ON FUNCTION tandem.compare_schema IS 'finds the definitions in which two databases differ';

CREATE FUNCTION tandem.repair_schema(
	target text, tables text[] DEFAULT NULL, source text DEFAULT 'local',
	exclude text[] DEFAULT NULL, owners boolean DEFAULT true, drop_extra boolean DEFAULT false,
	dry_run boolean DEFAULT false)
RETURNS SETOF text AS 'MODULE_PATHNAME', 'tandem_repair_schema' LANGUAGE C ROWS 10;
COMMENT ON FUNCTION tandem.repair_schema IS
	'gives the target the source''s definitions, and returns the statements';

-- The node "past" must be a physical copy of "present", such as a backup or a database that was
-- created with it as the template.  Objects are matched by OID and attnum.
CREATE FUNCTION tandem.schema_history(past text, present text DEFAULT 'local')
RETURNS SETOF tandem.schema_difference
AS 'MODULE_PATHNAME', 'tandem_schema_history' LANGUAGE C ROWS 10;
COMMENT ON FUNCTION tandem.schema_history IS
	'internal: how the definitions have changed since a physical copy was made';

CREATE FUNCTION tandem.schema_history_script(past text, present text DEFAULT 'local')
RETURNS SETOF text AS 'MODULE_PATHNAME', 'tandem_schema_history_script' LANGUAGE C ROWS 10;
COMMENT ON FUNCTION tandem.schema_history_script IS
	'internal: a script for psql that makes those changes in that copy';

-- Test the objects that the install script creates.  Each must have a comment, none may be open to
-- PUBLIC, and the names that users rely on must not change.
CREATE EXTENSION pg_tandem;

CREATE TEMPORARY VIEW members AS
SELECT classid, objid, o.type, o.schema, o.identity
FROM pg_depend, pg_identify_object(classid, objid, 0) o
WHERE deptype = 'e' AND refobjid = (SELECT oid FROM pg_extension WHERE extname = 'pg_tandem');

-- The checks below have something to look at.
SELECT type, count(*) > 0 AS found FROM members
WHERE type IN ('foreign-data wrapper', 'function', 'schema', 'table', 'view')
	GROUP BY type ORDER BY type;

-- Objects without a comment.  Row types, array types and serial columns' sequences come with their
-- owners.
SELECT type, identity FROM members m
WHERE NOT EXISTS (SELECT FROM pg_description
	WHERE (classoid, objoid, objsubid) = (classid, objid, 0))
	AND NOT EXISTS (SELECT FROM pg_depend d
		WHERE (d.classid, d.objid) = (m.classid, m.objid) AND deptype IN ('i', 'a'));

-- Functions, relations and types that are for users.
CREATE TEMPORARY VIEW interface AS
SELECT classid, objid, coalesce(nullif(t.typrelid, 0), c.oid) AS relid
FROM members JOIN pg_description ON (classoid, objoid, objsubid) = (classid, objid, 0)
LEFT JOIN pg_class c ON (c.tableoid, c.oid) = (classid, objid)
LEFT JOIN pg_type t ON (t.tableoid, t.oid) = (classid, objid)
WHERE description NOT LIKE 'internal: %';

-- Their columns without a comment.
SELECT attrelid::regclass, attname FROM interface JOIN pg_attribute ON attrelid = relid
WHERE attnum > 0 AND col_description(attrelid, attnum) IS NULL;

-- Objects outside the schema.
SELECT type, identity FROM members
	WHERE schema IS DISTINCT FROM 'tandem' ORDER BY type, identity COLLATE "C";

-- Functions that everybody may call.
SELECT identity FROM members
	WHERE classid = 'pg_proc'::regclass AND has_function_privilege('public', objid, 'EXECUTE');

-- Functions that a member of pg_monitor may call.
SELECT identity FROM members
	WHERE classid = 'pg_proc'::regclass AND has_function_privilege('pg_monitor', objid, 'EXECUTE')
ORDER BY identity COLLATE "C";

-- Functions that run as their owner under the caller's search path.
SELECT oid::regprocedure FROM pg_proc
WHERE pronamespace = 'tandem'::regnamespace AND prosecdef
	AND coalesce(proconfig::text, '') !~ 'search_path=';

SELECT has_schema_privilege('public', 'tandem', 'USAGE, CREATE') AS schema_is_open,
	has_foreign_data_wrapper_privilege('public', 'tandem', 'USAGE') AS wrapper_is_open;

-- Tables that an admitted role reaches directly, with no policy to keep it to its own rows.
SELECT oid::regclass FROM pg_class
WHERE relnamespace = 'tandem'::regnamespace AND relkind = 'r' AND NOT relrowsecurity
	AND has_table_privilege('public', oid, 'SELECT, INSERT, UPDATE, DELETE, TRUNCATE');

-- Tables whose rows pg_dump would lose.  routed_relation holds only OIDs, which mean nothing after
-- a restore, and an unsettled switchover says nothing of the nodes at that time.
SELECT c.oid::regclass FROM pg_class c, pg_extension
WHERE extname = 'pg_tandem' AND relnamespace = 'tandem'::regnamespace
	AND relkind = 'r' AND c.oid <> ALL (extconfig)
	AND relname NOT IN ('routed_relation', 'switchover_state');

-- Users' scripts rely on these names, and other databases' compares on the two for digests.
\pset format unaligned
SELECT proname, pg_get_function_arguments(oid), pg_get_function_result(oid) FROM pg_proc
WHERE (tableoid, oid) IN (SELECT classid, objid FROM interface)
	OR oid IN ('tandem.digest_sums'::regproc, 'tandem.digest_rows'::regproc)
ORDER BY proname;
SELECT relname, string_agg(attname || ' ' || atttypid::regtype, ', ' ORDER BY attnum) AS columns
FROM interface JOIN pg_class c ON c.oid = relid JOIN pg_attribute ON attrelid = relid AND attnum > 0
GROUP BY 1 ORDER BY 1;

-- The words that the views take from tables.  A running job whose processes died reads as
-- "interrupted".
SELECT conname, ARRAY(SELECT (regexp_matches(pg_get_constraintdef(oid), $$'(\w+)'$$, 'g'))[1])
	AS words FROM pg_constraint
WHERE connamespace = 'tandem'::regnamespace AND pg_get_constraintdef(oid) LIKE 'CHECK % = ANY %'
ORDER BY 1;
INSERT INTO tandem.job (owner, kind, source, target, options)
	VALUES (quote_ident(current_user)::regrole, 'copy', 'local', 'new', '{}');
SELECT state FROM tandem.jobs;

SELECT name, vartype, boot_val, context, short_desc FROM pg_settings
	WHERE name LIKE 'tandem.%' ORDER BY name COLLATE "C";
\pset format aligned

DROP VIEW interface, members;
DROP EXTENSION pg_tandem;
SELECT to_regnamespace('tandem') IS NULL AS schema_is_gone;

-- A schema that somebody else prepared is not adopted.
CREATE SCHEMA tandem;
\set VERBOSITY sqlstate
CREATE EXTENSION pg_tandem;
DROP SCHEMA tandem;

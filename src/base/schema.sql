\echo Use "CREATE EXTENSION pg_tandem" to load this file. \quit

-- Created here rather than by the control file, so that a schema of this name
-- that somebody else prepared is refused instead of adopted.
CREATE SCHEMA tandem;
COMMENT ON SCHEMA tandem IS 'pg_tandem: keeps databases in step';

-- For privileges.sql: every object is new.
SET LOCAL pg_tandem_script.earlier_objects = '{}';

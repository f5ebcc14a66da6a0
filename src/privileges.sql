
-- A role is admitted by USAGE on the schema and the wrapper, and EXECUTE on the
-- functions.  The views filter by owner and are guarded by the schema.
REVOKE ALL ON ALL FUNCTIONS IN SCHEMA tandem FROM PUBLIC;

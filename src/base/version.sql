
CREATE FUNCTION tandem.library_version() RETURNS text
AS 'MODULE_PATHNAME', 'tandem_library_version' LANGUAGE C STABLE;
COMMENT ON FUNCTION tandem.library_version IS
	'internal: the version of the library that this session has loaded';

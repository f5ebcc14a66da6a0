
CREATE FUNCTION tandem.replay_exceptions(stream text, target text)
RETURNS bigint AS 'MODULE_PATHNAME', 'tandem_replay_exceptions' LANGUAGE C;
COMMENT ON FUNCTION tandem.replay_exceptions IS 'brings the rows of skipped changes to their present source state; returns how many changes';


CREATE FUNCTION tandem.cutover(stream text, target text, verify boolean DEFAULT true)
RETURNS void AS 'MODULE_PATHNAME', 'tandem_cutover' LANGUAGE C;
COMMENT ON FUNCTION tandem.cutover IS 'brings a destination level with a source that has no writers left, compares them, and detaches it';

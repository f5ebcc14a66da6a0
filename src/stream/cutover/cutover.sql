/*-------------------------------------------------------------------------
 * cutover.sql
 *	  The function that moves an application that has been stopped.
 *-------------------------------------------------------------------------
 */

CREATE FUNCTION tandem.cutover(
	stream text, target text, verify boolean DEFAULT true,
	accept_definitions boolean DEFAULT false, fence boolean DEFAULT NULL)
RETURNS void AS 'MODULE_PATHNAME', 'tandem_cutover' LANGUAGE C;
COMMENT ON FUNCTION tandem.cutover IS
	'makes a destination equal to a source that has no writers left, verifies it, and detaches it';

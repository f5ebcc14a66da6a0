/*-------------------------------------------------------------------------
 * unfence.sql
 *	  The function that removes the fences from a node.
 *-------------------------------------------------------------------------
 */

CREATE FUNCTION tandem.unfence(node text)
RETURNS void AS 'MODULE_PATHNAME', 'tandem_unfence' LANGUAGE C;
COMMENT ON FUNCTION tandem.unfence IS 'lets a node that no stream writes to take writes again';

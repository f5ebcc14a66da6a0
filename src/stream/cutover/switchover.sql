/*-------------------------------------------------------------------------
 * switchover.sql
 *	  The function that moves a running application.
 *-------------------------------------------------------------------------
 */

CREATE FUNCTION tandem.switchover(
	stream text, target text, pooler text DEFAULT NULL, pooler_database text DEFAULT NULL,
	reverse boolean DEFAULT true, max_pause interval DEFAULT '5 s', verify boolean DEFAULT true,
	accept text[] DEFAULT NULL, dry_run boolean DEFAULT false)
RETURNS TABLE (pause interval, reverse_stream text)
AS 'MODULE_PATHNAME', 'tandem_switchover' LANGUAGE C ROWS 1;
COMMENT ON FUNCTION tandem.switchover IS
	'moves a running application to a destination, and streams its changes back';

/*-------------------------------------------------------------------------
 * fence_catalog.c
 *	  Read and write tandem.fence.
 *
 * A row only tells the user, and the workers of streams, that a node has a fence.  What a fence
 * does is decided on its node.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/catalog.h"
#include "base/text.h"
#include "stream/fence/internal.h"

/* Record a fence of the calling role's.  One that is recorded already keeps its state. */
void
fence_record_insert(const char *node, const Fence *fence)
{
	(void) catalog_query("INSERT INTO tandem.fence (token, node, owner, stream, moved_to)"
						 " VALUES ($1, $2, $3::oid, $4, $5) ON CONFLICT (token, node)"
						 " DO UPDATE SET stream = $4, moved_to = $5",
						 5, fence->token, node, catalog_owner(), fence->stream, fence->moved_to);
}

/* Record whether a fence is closed. */
void
fence_record_closed(const char *token, const char *node, bool closed)
{
	(void) catalog_query(
		"UPDATE tandem.fence SET closed_at = CASE WHEN $3::bool THEN clock_timestamp() END"
		" WHERE token = $1 AND node = $2 AND (closed_at IS NOT NULL) <> $3::bool",
		3, token, node, bool_text(closed));
}

/* Delete the record of a fence, or those of all the role's fences on a node if "token" is NULL. */
void
fence_record_delete(const char *token, const char *node)
{
	(void) catalog_query("DELETE FROM tandem.fence WHERE node = $2"
						 " AND coalesce(token = $1, owner = $3::oid)",
						 3, token, node, catalog_owner());
}

/* Return the names of a stream's targets that have a fence. */
List *
fence_list_fed_nodes(int64 stream_id)
{
	CatalogResult *result = catalog_query(
		"SELECT ARRAY(SELECT target FROM tandem.destination WHERE stream_id = $1::bigint"
		" AND target IN (SELECT node FROM tandem.fence)) AS nodes",
		1, int_text(stream_id));

	return row_text_list(catalog_first_row(result), "nodes");
}

/* Return the name of a stream of any role's that writes to a node, or NULL. */
char *
fence_find_feeding_stream(const char *node)
{
	const CatalogRow *row = catalog_first_row(catalog_query(
		"SELECT name FROM tandem.stream JOIN tandem.destination USING (stream_id)"
		" WHERE target = $1 ORDER BY 1",
		1, node));

	return row != NULL ? row_text(row, "name") : NULL;
}

/* For drop_node(): forget a node's fences, which stay on it, and say so. */
void
fence_forget_node(const char *node)
{
	CatalogResult *closed;

	/* Dropping this node only forgets its options. */
	if (strcmp(node, LOCAL_NODE) == 0)
		return;
	closed = catalog_query("WITH gone AS (DELETE FROM tandem.fence WHERE node = $1 RETURNING *)"
						   " SELECT FROM gone WHERE closed_at IS NOT NULL",
						   1, node);
	if (closed->count > 0)
		ereport(NOTICE,
				(errmsg("node \"%s\" stays fenced", node),
				 errhint("To let it take writes again, add it again and use tandem.unfence().")));
}

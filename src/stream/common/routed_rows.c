/*-------------------------------------------------------------------------
 * routed_rows.c
 *	  Find out whether a target's table holds only the rows that its routers select.
 *
 * Rows outside the routers cannot have come from the stream, so they are a sign
 * that the table is shared.  ownership.c and upgrade.c draw the conclusions.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "stream/common/internal.h"

/*
 * Have the target test its table against the condition that the source's rows must meet.  "name" is
 * the table's canonical name on the target.  The connection must not be in a transaction.
 *
 * The target may be unable to evaluate the condition, for example for want of a function.  That
 * gives OUTSIDE_UNKNOWN, and only an error that is worth retrying is raised.
 */
RowsOutside
routed_rows_find_outside(Remote *target, const char *name, const TableRouting *routing)
{
	const Mapping *mapping = routing->mapping;
	PGresult *result;
	ListCell *cell;

	if (routing->condition == NULL)
		return OUTSIDE_NONE;

	/* The target does not have the source's values of a column that is masked or not sent. */
	foreach(cell, mapping != NULL ? routing->reads : NIL)
		if (mapping_find_mask(mapping, lfirst(cell)) != NULL ||
			(mapping->limits_columns && !list_has_text(mapping->sent_columns, lfirst(cell))))
			return OUTSIDE_UNKNOWN;

	/* The rows of partitions count, but those of inheritance children do not. */
	(void) remote_exec(target, "BEGIN READ ONLY");
	result = remote_try(
		target, psprintf("SELECT FROM %s r WHERE (%s) IS NOT TRUE AND (tableoid = %s::regclass"
						 " OR pg_partition_root(tableoid) IS NOT NULL) LIMIT 1",
						 name, routing->condition, sql_literal(name)));
	if (remote_failed(result) && sqlstate_is_retryable(remote_sqlstate(result)))
		remote_raise(target, result);
	(void) remote_exec(target, "ROLLBACK");
	if (remote_failed(result))
		return OUTSIDE_UNKNOWN;
	return PQntuples(result) > 0 ? OUTSIDE_SOME : OUTSIDE_NONE;
}

/* Return the number of a table's rows and the sum of the hashes of their keys, as one string. */
static char *
summarize_keys(Remote *remote, const TableInfo *table, const char *key)
{
	PGresult *result = remote_exec(
		remote, psprintf("SELECT count(*) || ' ' || coalesce(sum(('x' ||"
						 " left(md5(ROW(%s)::text), 15))::bit(60)::bigint), 0) FROM %s%s",
						 key, table_from_sql(table), table_where_sql(table, NULL)));

	return remote_text(result, 0, 0);
}

/*
 * Does the target's table have exactly the keys that the routers select on the source?  For a table
 * without a key, all written columns are used.  This reads both tables in full.
 */
bool
routed_rows_have_same_keys(Preflight *preflight, const TablePair *pair)
{
	char *key = column_list_sql(pair->source->nkeys > 0 ? table_key_columns(pair->source)
														: pair_written_columns(pair));

	return strcmp(summarize_keys(preflight->source, pair->source, key),
				  summarize_keys(preflight->target, pair->target, key)) == 0;
}

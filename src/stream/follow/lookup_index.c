/*-------------------------------------------------------------------------
 * lookup_index.c
 *	  Give a table an index by which its rows are found while its key is being replaced.
 *
 * An in-order pass drops the old key, and the new one can be built only once the destination has
 * passed the change.  Until then each update and delete would read the whole table, and in a large
 * one the destination would never get there.  So such a table gets a plain index for the time
 * being.  The background pass that finishes the table drops it.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "common/hashfn.h"

#include "base/sorted.h"
#include "base/text.h"
#include "stream/follow/internal.h"

/* A table of up to this many bytes is cheap enough to read for each change. */
#define SMALL_TABLE_BYTES "524288"

/*
 * Return the statement that creates the index for the changes of a table, which have been
 * translated to its shape; or NULL if they need none.  The target may be in a batch's transaction.
 */
char *
lookup_index_sql(Remote *target, const char *token, const Shape *shape, const ChangeTable *table)
{
	List *names = NIL;
	List *quoted = NIL;
	PGresult *lacking;
	char *columns;

	for (int i = 0; i < table->ncolumns && !table->full_identity; i++)
		if (table->in_identity[i])
		{
			names = lappend(names, table->columns[i]);
			quoted = lappend(quoted, sql_name(table->columns[i]));
		}
	if (names == NIL)
		return NULL;
	lacking = remote_query(
		target,
		psprintf("SELECT target_table FROM " FED_TABLE ", pg_catalog.pg_class c"
				 " WHERE source_table = $1 AND c.oid = pg_catalog.to_regclass(target_table)"
				 "  AND pg_catalog.pg_relation_size(c.oid) > " SMALL_TABLE_BYTES
				 "  AND $2::pg_catalog.name[] <@ ARRAY(SELECT attname FROM pg_catalog.pg_attribute"
				 "   WHERE attrelid = c.oid)"
				 "  AND NOT EXISTS (SELECT FROM pg_catalog.pg_index"
				 "   WHERE indrelid = c.oid AND indisvalid AND indpred IS NULL"
				 "    AND ARRAY(SELECT attnum FROM pg_catalog.pg_attribute"
				 "     WHERE attrelid = c.oid AND attname = ANY ($2)) @>"
				 "     CASE WHEN indisunique THEN indkey[0:indnkeyatts - 1]"
				 "      WHEN indnkeyatts >= pg_catalog.cardinality($2)"
				 "      THEN indkey[0:pg_catalog.cardinality($2) - 1] END)",
				 token),
		2, shape_name(shape), array_of_texts(names));
	if (PQntuples(lacking) == 0)
		return NULL;

	columns = join_text(quoted, ", ");
	return psprintf("CREATE INDEX " LOOKUP_INDEX_PREFIX "%u_%x ON %s (%s)", token, shape->oid,
					hash_bytes((const unsigned char *) columns, (int) strlen(columns)),
					PQgetvalue(lacking, 0, 0), columns);
}

/*
 * Run a statement of lookup_index_sql(), and leave the table to the background.  The caller must
 * hold record_lock().  If the target refuses, the changes have to do without.
 */
void
lookup_index_create(Follower *follower, Oid table, char *sql, XLogRecPtr carried_lsn)
{
	const char *token = follower->destination->token;
	Shape *shape = shape_find(record_read_shapes(follower->target, token), table);
	SchemaStep step = {
		.sql = sql, .object = psprintf("table %s", shape_name(shape)), .table = table};

	if (follower_run_steps(follower, list_make1(&step), NIL) != NULL)
		return;
	if (XLogRecPtrIsInvalid(shape->owed_since))
		shape->owed_since = Max(carried_lsn, 1);
	record_write_shapes(follower->target, token, list_make1(shape), NIL);
	(void) remote_exec(follower->target, "COMMIT");
	schema_changes_add(follower->destination->id,
					   list_make1(change_from_step(&step, METHOD_IN_ORDER)));
}

/* Return the steps that drop the indexes of all tables but those with some sorted OIDs. */
List *
lookup_index_drop_steps(const Follower *follower, List *unfinished)
{
	PGresult *indexes = remote_query(
		follower->target,
		"SELECT oid::regclass, split_part(substr(relname, length($1) + 1), '_', 1) FROM pg_class"
		" WHERE relname >= $1::name AND relname < ($1 || 'a')::name AND relkind = 'i'",
		1, psprintf(LOOKUP_INDEX_PREFIX, follower->destination->token));
	List *steps = NIL;

	for (int row = 0; row < PQntuples(indexes); row++)
	{
		SchemaStep *step = palloc0(sizeof(SchemaStep));

		step->sql = psprintf("DROP INDEX %s", PQgetvalue(indexes, row, 0));
		step->object = psprintf("index %s", PQgetvalue(indexes, row, 0));
		step->table = remote_int(indexes, row, 1);
		if (!sorted_has_oid(unfinished, step->table))
			steps = lappend(steps, step);
	}
	return steps;
}

/*-------------------------------------------------------------------------
 * replay_catalog.c
 *	  Read and delete the rows of tandem.exception that a replay deals with.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/catalog.h"
#include "base/text.h"
#include "stream/job/internal.h"

/* The condition for an ExceptionRange, whose fields are the first two parameters. */
#define IN_RANGE_SQL "destination_id = $1::bigint AND commit_lsn < $2::pg_lsn"

/* Return the source's names of the tables that a destination follows. */
List *
destination_list_followed_tables(int64 id)
{
	CatalogResult *result = catalog_query(
		"SELECT array_agg(table_name) AS names FROM tandem.destination_table"
		" WHERE destination_id = $1::bigint AND joined",
		1, int_text(id));

	return row_text_list(catalog_first_row(result), "names");
}

/* Return the source's names of the tables that a destination follows and has exceptions for. */
List *
exceptions_list_tables(int64 destination_id)
{
	CatalogResult *result = catalog_query(
		"SELECT ARRAY(SELECT table_name FROM tandem.destination_table"
		"  WHERE destination_id = $1::bigint AND joined"
		" INTERSECT SELECT table_name FROM tandem.exception WHERE destination_id = $1::bigint)"
		" AS names",
		1, int_text(destination_id));

	return row_text_list(catalog_first_row(result), "names");
}

/*
 * Does each exception of a source table have a value for every key column, in both its old and its
 * new row?  A skipped TRUNCATE names no row, and so has not.  Nor has one that is older than a
 * change of the table's shape, since the columns may have had other names or values then.
 */
bool
exceptions_all_have_keys(const ExceptionRange *range, const TableInfo *table)
{
	CatalogResult *without = catalog_query(
		"SELECT FROM tandem.exception WHERE " IN_RANGE_SQL " AND table_name = $3"
		" AND (operation = 'truncate'"
		"  OR EXISTS (SELECT FROM (VALUES (old_row), (new_row)) v(r), unnest($4::text[]) c"
		"   WHERE r IS NOT NULL AND r ->> c IS NULL)"
		"  OR happened_at < (SELECT max(happened_at) FROM tandem.schema_change"
		"   WHERE destination_id = $1::bigint AND source_oid = $5::oid AND method <> 'background'))"
		" LIMIT 1",
		5, int_text(range->destination_id), lsn_text(range->before_lsn), table->name,
		array_of_texts(table_key_names(table)), int_text(table->oid));

	return without->count == 0;
}

/*
 * Return the keys of the old and new rows of a source table's next "limit" exceptions, or NIL if
 * there are no more.  Each key is an array literal with an element for each key column.  *last_id
 * says how far we have read, and must be zero for the first call.
 */
List *
exceptions_next_keys(const ExceptionRange *range, const TableInfo *table, int limit, int64 *last_id)
{
	const CatalogRow *row = catalog_first_row(catalog_query(
		"SELECT max(exception_id) AS last_id, array_agg(ARRAY(SELECT r ->> c"
		"   FROM unnest($4::text[]) WITH ORDINALITY k(c, n) ORDER BY n)::text) AS keys"
		" FROM (SELECT * FROM tandem.exception"
		"   WHERE " IN_RANGE_SQL " AND table_name = $3 AND exception_id > $5::bigint"
		"   ORDER BY exception_id LIMIT $6::int) e,"
		"  LATERAL (VALUES (old_row), (new_row)) v(r) WHERE r IS NOT NULL",
		6, int_text(range->destination_id), lsn_text(range->before_lsn), table->name,
		array_of_texts(table_key_names(table)), int_text(*last_id), int_text(limit)));

	*last_id = row_int64(row, "last_id");
	return row_text_list(row, "keys");
}

/* Delete the exceptions of a replay job's tables, and return how many there were. */
int64
exceptions_delete_replayed(const ExceptionRange *range, int64 job_id)
{
	CatalogResult *result = catalog_query(
		"DELETE FROM tandem.exception WHERE " IN_RANGE_SQL
		" AND table_name IN (SELECT table_name FROM tandem.job_table WHERE job_id = $3::bigint)",
		3, int_text(range->destination_id), lsn_text(range->before_lsn), int_text(job_id));

	return (int64) result->processed;
}

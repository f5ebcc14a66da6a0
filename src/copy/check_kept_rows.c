/*-------------------------------------------------------------------------
 * check_kept_rows.c
 *	  Check that if_exists => 'replace' takes no values from the tables that it does not load.
 *
 * The new definitions are planned for tables that are empty.  But a statement on a parent reaches
 * all its children, and the copy may be of only some, and not of the parent itself.  So we note the
 * columns of the other tables, and look at them again in the rehearsal.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "copy/check.h"

/*
 * A text that changes if the column "a" is dropped or converted.  A table by itself also keeps its
 * values if its type is created anew under the same name.
 */
#define COLUMN_STATE_SQL                                                                  \
	"concat_ws(' ', a.attname, format_type(a.atttypid, a.atttypmod), CASE WHEN w.related" \
	" THEN a.atttypid END)"

/*
 * The columns of the tables other than $1 that are among the tables $2, or have a parent or a
 * child, as six parallel arrays.
 */
static const char kept_columns_sql[] =
	"SELECT array_agg(attrelid), array_agg(attnum), array_agg(related),"
	"  array_agg(" COLUMN_STATE_SQL "), array_agg(attrelid::regclass), array_agg(attname)"
	" FROM (SELECT oid, relhassubclass OR oid IN (SELECT inhrelid FROM pg_inherits) AS related"
	"   FROM pg_class WHERE relkind = 'r' AND relpersistence <> 't'"
	"    AND oid NOT IN (SELECT unnest($1::oid[]))) w"
	"  JOIN pg_attribute a ON attrelid = w.oid"
	" WHERE attnum > 0 AND NOT attisdropped AND attgenerated = ''"
	"  AND (related OR w.oid IN (SELECT unnest($2::oid[])))";

/*
 * The tables in which one of those columns has changed: the OID, which is null if the whole table
 * has been dropped, the name, and the first such column.
 */
static const char changed_columns_sql[] =
	"SELECT DISTINCT ON (w.oid) attrelid, table_name, quote_ident(column_name)"
	" FROM unnest($1::oid[], $2::int2[], $3::bool[], $4::text[], $5::text[], $6::name[])"
	"   w(oid, attnum, related, state, table_name, column_name)"
	"  LEFT JOIN pg_attribute a ON (attrelid, a.attnum) = (w.oid, w.attnum)"
	" WHERE state <> " COLUMN_STATE_SQL " ORDER BY w.oid, w.attnum";

/* Note the columns of the tables that keep their rows.  Call this before the rehearsal. */
PGresult *
copy_list_kept_columns(const CopyPlan *plan)
{
	return remote_query(plan->preflight->target, kept_columns_sql, 2,
						tables_oid_array(plan->emptied),
						array_of_oids(plan->definitions->locked_tables));
}

/* Might the target's table with this OID have rows? */
static bool
may_have_rows(Remote *target, Oid oid)
{
	TablePair pair = {.target = linitial(tables_describe(target, list_make1_oid(oid)))};

	return copy_pairs_maybe_with_rows(target, list_make1(&pair)) != NIL;
}

/* Add an error for each of the noted tables that has been dropped since, or has lost values. */
void
copy_check_kept_columns(CopyPlan *plan, const PGresult *noted)
{
	Remote *target = plan->preflight->target;
	const char *arrays[6];
	PGresult *changed;

	for (int i = 0; i < (int) lengthof(arrays); i++)
		arrays[i] = remote_text(noted, 0, i);
	changed = remote_query_array(target, changed_columns_sql, lengthof(arrays), arrays);
	for (int row = 0; row < PQntuples(changed); row++)
	{
		char *table = remote_text(changed, row, 1);
		const char *loss;

		if (PQgetisnull(changed, row, 0))
			loss = "its rows";
		else if (may_have_rows(target, remote_int(changed, row, 0)))
			loss = psprintf("the values of its column %s", PQgetvalue(changed, row, 2));
		else
			continue;
		preflight_add_error(plan->preflight, ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST, table,
							psprintf("table %s on node \"%s\" is not copied, and would lose %s",
									 table, target->node->name, loss),
							"Copy it too.");
	}
}

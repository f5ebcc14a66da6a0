/*-------------------------------------------------------------------------
 * check_kept_rows.c
 *	  Check that if_exists => 'replace' takes no values from the tables that it does not load.
 *
 * The new definitions are planned for tables that are empty.  But a statement on a parent reaches
 * all its children, and the copy may be of only some.  So we note the columns of the other tables,
 * and look at them again in the rehearsal.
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
 * child, as five parallel arrays.
 */
static const char kept_columns_sql[] =
	"SELECT array_agg(attrelid), array_agg(attnum), array_agg(related),"
	"  array_agg(" COLUMN_STATE_SQL "), array_agg(attname)"
	" FROM (SELECT oid, relhassubclass OR oid IN (SELECT inhrelid FROM pg_inherits) AS related"
	"   FROM pg_class WHERE relkind = 'r' AND relpersistence <> 't'"
	"    AND oid NOT IN (SELECT unnest($1::oid[]))) w"
	"  JOIN pg_attribute a ON attrelid = w.oid"
	" WHERE attnum > 0 AND NOT attisdropped AND attgenerated = ''"
	"  AND (related OR w.oid IN (SELECT unnest($2::oid[])))";

/* The tables in which one of those columns has changed, each with the first such. */
static const char changed_columns_sql[] =
	"SELECT DISTINCT ON (w.oid) w.oid, quote_ident(name)"
	" FROM unnest($1::oid[], $2::int2[], $3::bool[], $4::text[], $5::name[])"
	"   w(oid, attnum, related, state, name)"
	"  JOIN pg_attribute a ON (attrelid, a.attnum) = (w.oid, w.attnum)"
	" WHERE state <> " COLUMN_STATE_SQL " ORDER BY w.oid, w.attnum";

/* Note the columns of the tables that keep their rows.  Call this before the rehearsal. */
PGresult *
copy_list_kept_columns(const CopyPlan *plan)
{
	return remote_query(plan->preflight->target, kept_columns_sql, 2,
						tables_oid_array(plan->emptied),
						array_of_oids(plan->definitions->locked_tables));
}

/* Add an error for each table that keeps rows, and has lost one of the noted columns since. */
void
copy_check_kept_columns(CopyPlan *plan, const PGresult *noted)
{
	Remote *target = plan->preflight->target;
	PGresult *changed = remote_query(target, changed_columns_sql, 5, remote_text(noted, 0, 0),
									 remote_text(noted, 0, 1), remote_text(noted, 0, 2),
									 remote_text(noted, 0, 3), remote_text(noted, 0, 4));

	for (int row = 0; row < PQntuples(changed); row++)
	{
		TablePair pair = {.target = linitial(tables_describe(
							  target, list_make1_oid(remote_int(changed, row, 0))))};

		if (copy_pairs_maybe_with_rows(target, list_make1(&pair)) != NIL)
			preflight_add_error(
				plan->preflight, ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST, pair.target->name,
				psprintf("table %s on node \"%s\" is not copied, "
						 "and would lose the values of its column %s",
						 pair.target->name, target->node->name, PQgetvalue(changed, row, 1)),
				"Copy it too, or detach it from the tables that are copied.");
	}
}

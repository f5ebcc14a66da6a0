/*-------------------------------------------------------------------------
 * plan_excluded_columns.c
 *	  Plan new tables so that they can do without the columns that they are not sent.
 *
 * A column that a mapping excludes, or that is withheld, is still created.  It holds nulls unless
 * it has a default, so it loses its NOT NULL and the constraints that nulls would break.  A
 * withheld column loses its default too, whose values would be mistaken for the source's.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_class.h"
#include "catalog/pg_constraint.h"

#include "base/text.h"
#include "copy/plan.h"
#include "route/route.h"

/*
 * The columns $2 of the tables $1, each of which is withheld if $3, except those that an identity
 * is to fill.  With them come the same columns of the ancestors whose NOT NULL a table cannot be
 * without: those of a partition or, from 18 on ($4), any, since it is then an inherited constraint.
 */
#define COLUMNS_SQL                                                                     \
	"WITH RECURSIVE tree(oid, attname, withheld, height) AS (SELECT w.*, 0"             \
	"  FROM unnest($1::oid[], $2::name[], $3::bool[]) w(attrelid, attname, withheld)"   \
	"   JOIN pg_attribute USING (attrelid, attname) WHERE withheld OR attidentity = ''" \
	"  UNION SELECT inhparent, attname, withheld, height + 1 FROM tree"                 \
	"   JOIN pg_inherits ON inhrelid = oid JOIN pg_class c USING (oid)"                 \
	"  WHERE relispartition OR $4)"                                                     \
	" SELECT attrelid, attnum, a.attname, attnotnull, atthasdef, height, withheld,"     \
	"  withheld AND atthasdef AND attgenerated = '' AS loses_default"                   \
	" FROM tree t JOIN pg_attribute a ON (attrelid, a.attname) = (t.oid, t.attname)"

/*
 * Each of those columns: its table, its name, whether it is NOT NULL, and whether it is to lose its
 * default.  Ancestors come first.
 */
static const char columns_sql[] =
	"SELECT attrelid, attname, bool_or(attnotnull), bool_or(loses_default)"
	" FROM (" COLUMNS_SQL ") columns GROUP BY 1, 2 ORDER BY max(height) DESC, 1, 2";

/*
 * The objects that need those columns to have values, by system catalog and OID, and whether
 * leaving each out is worth a warning.
 */
static const char obstacles_sql[] =
	"WITH columns AS (" COLUMNS_SQL ")"
	" SELECT k.tableoid, k.oid, contype = 'p' FROM columns JOIN pg_constraint k"
	"  ON conrelid = attrelid AND attnum = ANY (conkey)"
	"  WHERE contype = 'n' OR (contype = 'p' AND (loses_default OR NOT atthasdef))"
	" UNION SELECT classid, objid, false FROM columns JOIN pg_depend"
	"  ON (refclassid, refobjid, refobjsubid) = ('pg_class'::regclass, attrelid, attnum)"
	"  WHERE classid = refclassid AND deptype = 'i' AND objid <> attrelid"
	" UNION SELECT coalesce(k.tableoid, 'pg_class'::regclass::oid),"
	"   coalesce(k.oid, indexrelid), true"
	"  FROM columns JOIN pg_index i ON indrelid = attrelid AND attnum = ANY (indkey)"
	"  LEFT JOIN pg_constraint k ON conindid = indexrelid AND contype = 'u'"
	"  WHERE withheld AND to_jsonb(i) ->> 'indnullsnotdistinct' = 'true'";

/*
 * The check constraints on withheld columns that a null may fail: table, name and OID.  A check
 * that has only strict operators and functions accepts a null.
 */
static const char checks_sql[] =
	"WITH columns AS (" COLUMNS_SQL ")"
	" SELECT DISTINCT conrelid, conname, k.oid FROM columns JOIN pg_constraint k"
	"  ON conrelid = attrelid AND attnum = ANY (conkey)"
	" WHERE withheld AND contype = 'c' AND coninhcount = 0"
	"  AND (conbin::text ~ '\\{(NULLTEST|BOOLEANTEST|COALESCE|DISTINCTEXPR|CASE|MINMAX)'"
	"   OR EXISTS (SELECT FROM regexp_matches(conbin::text, ':(?:op)?funcid (\\d+)', 'g') m"
	"    JOIN pg_proc p ON p.oid = m[1]::oid WHERE NOT proisstrict)) ORDER BY 1, 2";

/*
 * Add an error if an ancestor that the target has already would force NOT NULL on the column of a
 * new child.  The copy does not alter existing tables.
 */
static void
check_existing_ancestor(Preflight *preflight, const DumpEntry *table, const char *column)
{
	if (PQntuples(remote_query(preflight->target,
							   "SELECT FROM pg_attribute"
							   " WHERE attrelid = $1::oid AND attname = $2 AND attnotnull"
							   "  AND NOT atthasdef",
							   2, int_text(table->target_oid), column)) > 0)
		preflight_add_error(
			preflight, ERRCODE_NOT_NULL_VIOLATION, table->identity,
			psprintf("column %s of table %s on node \"%s\" is NOT NULL, "
					 "and a new child gets no values",
					 sql_name(column), table->identity, preflight->target->node->name),
			"Drop its NOT NULL there.");
}

/*
 * Leave an entry out with all that depends on it, such as a comment or a foreign key.  If "why" is
 * NULL, there is no warning for the entry itself.
 */
static void
leave_out(CopyPlan *plan, DumpEntry *entry, const char *why)
{
	ListCell *cell;

	entry->create = false;
	if (why != NULL && OidIsValid(entry->catalog))
		preflight_add_warning(plan->preflight, entry_label(entry),
							  psprintf("%s is left out: %s", entry_label(entry), why), NULL);
	foreach(cell, plan->entries)
	{
		DumpEntry *other = lfirst(cell);

		if (other->create && list_member_ptr(other->dependencies, entry))
			leave_out(plan, other, "it depends on something that is not copied");
	}
}

/* Plan to drop the NOT NULL or the default of the column in a row of columns_sql. */
static void
relax_column(CopyPlan *plan, const PGresult *columns, int row)
{
	DumpEntry *table = copy_plan_entry(plan, RelationRelationId, remote_int(columns, row, 0));
	const char *column = PQgetvalue(columns, row, 1);
	char *alter;

	if (table != NULL && table->exists && remote_bool(columns, row, 2))
		check_existing_ancestor(plan->preflight, table, column);
	if (table == NULL || !table->create)
		return;

	/* ONLY lets the other children keep the constraint, which partitions cannot do. */
	alter = psprintf("ALTER TABLE %s%s ALTER %s", table->kind == RELKIND_RELATION ? "ONLY " : "",
					 table->sql, sql_name(column));
	if (remote_bool(columns, row, 2))
		plan->relaxing = lappend(plan->relaxing, psprintf("%s DROP NOT NULL", alter));
	if (remote_bool(columns, row, 3))
		plan->relaxing = lappend(plan->relaxing, psprintf("%s DROP DEFAULT", alter));
}

/*
 * Plan to do without the check constraint in a row of checks_sql.  A valid check is part of its
 * table's CREATE TABLE, so it is created and then dropped.
 */
static void
relax_check(CopyPlan *plan, const PGresult *checks, int row)
{
	DumpEntry *table = copy_plan_entry(plan, RelationRelationId, remote_int(checks, row, 0));
	DumpEntry *separate = copy_plan_entry(plan, ConstraintRelationId, remote_int(checks, row, 2));
	char *name = sql_name(PQgetvalue(checks, row, 1));

	if (separate != NULL && separate->create)
		leave_out(plan, separate, "one of its columns is not sent");
	else if (separate == NULL && table != NULL && table->create)
	{
		plan->relaxing = lappend(plan->relaxing,
								 psprintf("ALTER TABLE %s DROP CONSTRAINT %s", table->sql, name));
		preflight_add_warning(plan->preflight, table->identity,
							  psprintf("check constraint %s of table %s is left out: "
									   "one of its columns is not sent",
									   name, table->identity),
							  NULL);
	}
}

/* Fill in plan->relaxing, and leave out the constraints that the missing values would break. */
void
copy_plan_excluded_columns(CopyPlan *plan)
{
	Preflight *preflight = plan->preflight;
	const char *params[4];
	List *oids = NIL;
	List *names = NIL;
	List *withheld = NIL;
	PGresult *result;
	ListCell *cell;
	ListCell *name;

	foreach(cell, preflight->pairs)
	{
		TablePair *pair = lfirst(cell);
		DumpEntry *entry = copy_plan_entry(plan, RelationRelationId, pair->source->oid);
		List *withheld_names;

		if (entry == NULL || !entry->create || pair->left_out == NIL)
			continue;
		withheld_names =
			routing_for_table(preflight->routing, pair->source->name)->withheld_columns;
		foreach(name, pair->left_out)
		{
			oids = lappend_oid(oids, entry->oid);
			names = lappend(names, lfirst(name));
			withheld = lappend(withheld, bool_text(list_has_text(withheld_names, lfirst(name))));
		}
	}
	if (oids == NIL)
		return;
	params[0] = array_of_oids(oids);
	params[1] = array_of_texts(names);
	params[2] = array_of_texts(withheld);
	params[3] = bool_text(preflight->target->version >= 180000);

	result = remote_query_array(preflight->source, columns_sql, lengthof(params), params);
	for (int row = 0; row < PQntuples(result); row++)
		relax_column(plan, result, row);

	result = remote_query_array(preflight->source, checks_sql, lengthof(params), params);
	for (int row = 0; row < PQntuples(result); row++)
		relax_check(plan, result, row);

	result = remote_query_array(preflight->source, obstacles_sql, lengthof(params), params);
	for (int row = 0; row < PQntuples(result); row++)
	{
		DumpEntry *entry = copy_plan_entry(plan, remote_int(result, row, 0),
										   remote_int(result, row, 1));

		if (entry != NULL && entry->create)
			leave_out(plan, entry,
					  remote_bool(result, row, 2) ? "one of its columns is not sent" : NULL);
	}
}

/*-------------------------------------------------------------------------
 * excluded.c
 *	  Let the tables that a copy creates do without the columns that they are not sent.
 *
 * Such a column is created, and holds nulls unless it has a default.  So it must not be NOT NULL.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_class.h"
#include "catalog/pg_constraint.h"

#include "base/text.h"
#include "copy/copy.h"

/*
 * The columns $2 of the tables $1, and the same columns of those ancestors whose NOT NULL a table
 * cannot be without: a partition's, or any from 18 on ($3), where it is an inherited constraint.
 */
#define WITH_COLUMNS                                                                             \
	"WITH RECURSIVE tree(oid, attname, height) AS ("                                             \
	"  SELECT *, 0 FROM unnest($1::oid[], $2::name[])"                                           \
	"  UNION SELECT inhparent, attname, height + 1 FROM tree JOIN pg_inherits ON inhrelid = oid" \
	"   JOIN pg_class c USING (oid) WHERE relispartition OR $3),"                                \
	" columns AS (SELECT a.*, height FROM tree t JOIN pg_attribute a"                            \
	"  ON (attrelid, a.attname) = (t.oid, t.attname) WHERE attidentity = '' AND attgenerated = '')"

/* Those that are NOT NULL, ancestors first. */
static const char not_null_sql[] =
	WITH_COLUMNS " SELECT attrelid, attname FROM columns WHERE attnotnull"
				 " GROUP BY 1, 2 ORDER BY max(height) DESC, 1, 2";

/* The constraints that would make them NOT NULL again after the rows, and whether each is a key. */
static const char constraints_sql[] =
	WITH_COLUMNS " SELECT DISTINCT k.oid, contype = 'p' FROM columns JOIN pg_constraint k"
				 "  ON conrelid = attrelid AND attnum = ANY (conkey)"
				 " WHERE contype = 'n' OR (contype = 'p' AND NOT atthasdef)";

static void
check_existing_ancestor(Preflight *preflight, const DumpEntry *table, const char *column)
{
	if (PQntuples(remote_query(preflight->target,
							   "SELECT FROM pg_attribute"
							   " WHERE attrelid = $1::oid AND attname = $2 AND attnotnull AND NOT atthasdef",
							   2, int_text(table->target_oid), column)) > 0)
		preflight_error(preflight, ERRCODE_NOT_NULL_VIOLATION, table->identity,
						psprintf("column %s of table %s on node \"%s\" is NOT NULL, and a new child gets no values",
								 sql_name(column), table->identity, preflight->target->node->name),
						"Drop its NOT NULL there.");
}

/* Leave an entry out with all that depends on it, such as a comment or a foreign key. */
static void
leave_out(CopyPlan *plan, DumpEntry *entry, const char *why)
{
	ListCell *cell;

	entry->create = false;
	if (why != NULL && OidIsValid(entry->catalog))
		preflight_warning(plan->preflight, entry_label(entry),
						  psprintf("%s is left out: %s", entry_label(entry), why), NULL);
	foreach(cell, plan->entries)
	{
		DumpEntry *other = lfirst(cell);

		if (other->create && list_member_ptr(other->dependencies, entry))
			leave_out(plan, other, "it depends on something that is not copied");
	}
}

/* Fill in plan->relaxing, and leave out the constraints that the missing values would break. */
void
excluded_columns_relax(CopyPlan *plan)
{
	Preflight *preflight = plan->preflight;
	const char *params[3];
	List *oids = NIL;
	List *names = NIL;
	PGresult *result;
	ListCell *cell;
	ListCell *name;

	foreach(cell, preflight->pairs)
	{
		TablePair *pair = lfirst(cell);
		DumpEntry *entry = schema_entry(plan, RelationRelationId, pair->source->oid);

		foreach(name, entry != NULL && entry->create ? pair->left_out : NIL)
		{
			oids = lappend_oid(oids, entry->oid);
			names = lappend(names, lfirst(name));
		}
	}
	if (oids == NIL)
		return;
	params[0] = array_of_oids(oids);
	params[1] = array_text(names);
	params[2] = bool_text(preflight->target->version >= 180000);

	result = remote_query_array(preflight->source, not_null_sql, lengthof(params), params);
	for (int row = 0; row < PQntuples(result); row++)
	{
		DumpEntry *table = schema_entry(plan, RelationRelationId, remote_int(result, row, 0));
		const char *column = PQgetvalue(result, row, 1);

		/* ONLY keeps the constraint on the other children, which partitions do not allow. */
		if (table != NULL && table->create)
			plan->relaxing = lappend(plan->relaxing,
									 psprintf("ALTER TABLE %s%s ALTER %s DROP NOT NULL",
											  table->kind == RELKIND_RELATION ? "ONLY " : "", table->sql,
											  sql_name(column)));
		else if (table != NULL && table->exists)
			check_existing_ancestor(preflight, table, column);
	}

	result = remote_query_array(preflight->source, constraints_sql, lengthof(params), params);
	for (int row = 0; row < PQntuples(result); row++)
	{
		DumpEntry *entry = schema_entry(plan, ConstraintRelationId, remote_int(result, row, 0));

		if (entry != NULL && entry->create)
			leave_out(plan, entry, remote_bool(result, row, 1) ? "one of its columns is not sent" : NULL);
	}
}

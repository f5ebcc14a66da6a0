/*-------------------------------------------------------------------------
 * plan_broken_keys.c
 *	  Plan to create NOT VALID the foreign keys that a routed node's rows need not satisfy.
 *
 * The routing finds these keys, and lists them in preflight->broken_keys.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_constraint.h"

#include "base/text.h"
#include "copy/plan.h"

/*
 * Return the statements that add one of the source's foreign keys as NOT VALID.  A partitioned
 * table gets it leaf by leaf.
 */
static List *
not_valid_statements(Remote *source, Oid constraint)
{
	PGresult *result = copy_query_quoting_all(
		source,
		"SELECT format('ALTER TABLE ONLY %s ADD CONSTRAINT %I %s NOT VALID',"
		"  c.oid::regclass, conname, pg_get_constraintdef(k.oid))"
		" FROM pg_constraint k JOIN pg_class c"
		"  ON c.oid IN (SELECT conrelid UNION SELECT relid FROM pg_partition_tree(conrelid))"
		" WHERE k.oid = $1::oid AND relkind = 'r'",
		1, (const char *[]) {int_text(constraint)});
	List *statements = NIL;

	for (int row = 0; row < PQntuples(result); row++)
		statements = lappend(statements, remote_text(result, row, 0));
	return statements;
}

/*
 * Add a warning for each broken key, and replace the statements of those that the copy creates.
 * Keys that the target has already are left to copy_verify_foreign_keys().
 */
void
copy_plan_broken_keys(CopyPlan *plan)
{
	ListCell *cell;

	foreach(cell, plan->preflight->broken_keys)
	{
		BrokenKey *key = lfirst(cell);
		DumpEntry *entry = copy_plan_entry(plan, ConstraintRelationId, key->constraint);
		bool created = entry != NULL && entry->create;

		if (created)
		{
			entry->statements = not_valid_statements(plan->preflight->source, key->constraint);
			entry->validation = NULL;
		}
		preflight_add_warning(plan->preflight, key->table_name, key->problem,
							  created ? "It is created NOT VALID."
									  : "It is made NOT VALID there if the copied rows break it.");
	}
}

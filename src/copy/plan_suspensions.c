/*-------------------------------------------------------------------------
 * plan_suspensions.c
 *	  Plan to suspend, for if_exists => 'replace', what would refuse or change the source's rows.
 *
 * A table that a copy creates gets its triggers, its foreign keys and its NOT VALID checks after
 * its rows.  A table that is replaced has them before.  The source's rows need not satisfy such a
 * check, so it is dropped for the time of the load.  Without the replica role, so are the foreign
 * keys between the loaded tables.  The insert triggers that would fire are disabled.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "copy/plan.h"
#include "node/fence_objects.h"

/*
 * What must be suspended while the tables $1 and $2 are loaded, as far as the role owns it: its
 * name, and the statements that suspend it and that restore it.  $2 has names.  $3 says that the
 * session has the replica role, and $4 that the rows satisfy the source's valid foreign keys.
 *
 * On 14, a partition's share of its parent's trigger is internal, and only a superuser may alter
 * it.
 */
static const char suspensions_sql[] =
	"WITH RECURSIVE tables(oid) AS (SELECT unnest($1::oid[])"
	"  UNION SELECT c.oid FROM unnest($2::text[]) name," TABLE_BY_NAME_SQL
	"  UNION SELECT inhparent FROM tables JOIN pg_inherits ON inhrelid = oid),"
	" types(oid) AS (SELECT atttypid FROM pg_attribute WHERE attrelid IN (TABLE tables)"
	"  UNION SELECT unnest(ARRAY[typbasetype, typelem]"
	"   || ARRAY(SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid))"
	"  FROM types JOIN pg_type USING (oid)),"
	" constraints(oid, kind, holder, owner) AS ("
	"  SELECT k.oid, 'TABLE', conrelid::regclass::text, relowner"
	"   FROM pg_constraint k JOIN pg_class c ON c.oid = conrelid"
	"   WHERE conrelid IN (TABLE tables) AND coninhcount = 0 AND conparentid = 0 AND CASE"
	"    WHEN contype IN ('c', 'n') THEN NOT convalidated"
	"    WHEN contype = 'f' AND NOT $3 AND has_any_column_privilege(confrelid, 'REFERENCES')"
	"     THEN NOT convalidated OR ($4 AND confrelid IN (TABLE tables)) END"
	"  UNION ALL SELECT k.oid, 'DOMAIN', contypid::regtype::text, typowner"
	"   FROM pg_constraint k JOIN pg_type t ON t.oid = contypid"
	"   WHERE contypid IN (TABLE types) AND NOT convalidated)"
	" SELECT format('constraint %I of %s', conname, holder),"
	"  format('ALTER %s %s DROP CONSTRAINT %I', kind, holder, conname),"
	"  format('ALTER %1$s %2$s ADD CONSTRAINT %3$I %4$s;"
	" COMMENT ON CONSTRAINT %3$I ON %5$s %2$s IS %6$L', kind, holder, conname,"
	"   pg_get_constraintdef(oid), nullif(kind, 'TABLE'), obj_description(oid, 'pg_constraint'))"
	"  FROM constraints JOIN pg_constraint USING (oid) WHERE pg_has_role(owner, 'USAGE')"
	" UNION ALL SELECT format('trigger %I of %s', tgname, tgrelid::regclass),"
	"  format('ALTER TABLE ONLY %s DISABLE TRIGGER %I', tgrelid::regclass, tgname),"
	"  format('ALTER TABLE ONLY %s ENABLE %sTRIGGER %I', tgrelid::regclass,"
	"   CASE tgenabled WHEN 'A' THEN 'ALWAYS ' WHEN 'R' THEN 'REPLICA ' END, tgname)"
	"  FROM pg_trigger JOIN pg_class c ON c.oid = tgrelid"
	"  WHERE tgrelid = ANY ($1::oid[]) AND tgtype & 4 <> 0 AND pg_has_role(relowner, 'USAGE')"
	"   AND tgenabled::text IN ('A', CASE WHEN $3 THEN 'R' ELSE 'O' END)"
	"   AND (NOT tgisinternal OR (tgconstraint = 0 AND current_setting('is_superuser')::bool))"
	"   AND NOT " IS_FENCE_TRIGGER_SQL " ORDER BY 1";

/*
 * Return a SchemaStep for each thing that must be suspended on the target as it is now, and set
 * plan->restoring.  A table that a mapping names is the user's, and is left alone.
 */
List *
copy_plan_suspensions(CopyPlan *plan)
{
	Preflight *preflight = plan->preflight;
	List *parents = tables_describe(preflight->source, preflight->selection->parents);
	List *tables = NIL;
	List *steps = NIL;
	PGresult *result;
	ListCell *cell;

	foreach(cell, preflight->pairs)
	{
		TablePair *pair = lfirst(cell);

		if (pair->target != NULL && pair->target_name == NULL)
			tables = lappend(tables, pair->target);
	}
	result = remote_query(preflight->target, suspensions_sql, 4, tables_oid_array(tables),
						  array_of_texts(tables_names(parents)),
						  bool_text(preflight->target->replica_role),
						  bool_text(preflight->broken_keys == NIL));
	plan->restoring = NIL;
	for (int row = 0; row < PQntuples(result); row++)
	{
		SchemaStep *step = palloc0(sizeof(SchemaStep));

		step->object = remote_text(result, row, 0);
		step->sql = remote_text(result, row, 1);
		steps = lappend(steps, step);
		plan->restoring = lappend(plan->restoring, remote_text(result, row, 2));
	}
	return steps;
}

/*-------------------------------------------------------------------------
 * existing.c
 *	  Preflight of the tables that the target of a copy has already.
 *
 * Such a table keeps its definition, triggers and keys. Its rows are refused, emptied
 * or added to, as "if_exists" says.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_class.h"

#include "base/text.h"
#include "copy/copy.h"
#include "job/job.h"
#include "route/route.h"

/* Each table looked into stays locked to the end of its statement. */
#define TABLES_PER_QUERY 100

/* Those of the pairs whose target table has a row. */
List *
pairs_with_rows(Remote *target, List *pairs)
{
	List *occupied = NIL;

	for (int first = 0; first < list_length(pairs); first += TABLES_PER_QUERY)
	{
		List *probes = NIL;
		PGresult *result;

		for (int i = first; i < Min(first + TABLES_PER_QUERY, list_length(pairs)); i++)
		{
			TableInfo *table = ((TablePair *) list_nth(pairs, i))->target;

			probes = lappend(probes, psprintf("EXISTS (SELECT FROM %s%s)", table->only, table_where_sql(table, NULL)));
		}
		result = remote_exec(target, psprintf("SELECT %s", join_text(probes, ", ")));
		for (int i = 0; i < list_length(probes); i++)
			if (remote_bool(result, 0, i))
				occupied = lappend(occupied, list_nth(pairs, first + i));
	}
	return occupied;
}

/*
 * Has the target a table outside the pairs, or one that is shared?  Its rows may use any sequence
 * or large object, in ways that no catalog shows.
 */
bool
target_has_other_rows(Preflight *preflight)
{
	return shared_tables_filter_pairs(preflight->target, preflight->pairs) != NIL ||
		   PQntuples(remote_query(
			   preflight->target,
			   "SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace"
			   "  WHERE relkind = 'r' AND nspname !~ '^(pg_|information_schema$|tandem_meta$)'"
			   " EXCEPT SELECT objid FROM pg_depend WHERE classid = 'pg_class'::regclass"
			   "  AND deptype = 'e'"
			   " EXCEPT SELECT coalesce(relid, oid) FROM unnest($1::oid[]) oid"
			   "  LEFT JOIN pg_partition_tree(oid) ON true LIMIT 1",
			   1, tables_oid_array(pairs_tables(preflight->pairs, true)))) > 0;
}

/* Does a table that is withheld from the target refer, there, to one of these? */
static bool
withheld_table_refers(Preflight *preflight, List *tables)
{
	List *withheld = preflight->routing != NULL ? preflight->routing->withheld_pairs : NIL;

	if (withheld == NIL)
		return false;
	withheld = tables_describe_by_name(preflight->target, pairs_tables(withheld, false));
	return PQntuples(remote_query(preflight->target,
								  "SELECT FROM pg_constraint WHERE contype = 'f'"
								  " AND conrelid = ANY ($1::oid[]) AND confrelid = ANY ($2::oid[])",
								  2, tables_oid_array(withheld), tables_oid_array(tables))) > 0;
}

/*
 * TRUNCATE wants every table that refers to one of its tables.  A partitioned
 * one can be named if all its leaves are ours; any other stops the copy.
 */
static void
plan_emptying(CopyPlan *plan, List *existing)
{
	Preflight *preflight = plan->preflight;
	StringInfoData sql;
	List *tables = NIL;
	List *names = NIL;
	PGresult *result;
	ListCell *cell;

	/* A withheld table keeps its rows, and must not stop the copy. */
	bool deletes = preflight->target->replica_role &&
				   withheld_table_refers(preflight, pairs_tables(existing, true));

	initStringInfo(&sql);
	foreach(cell, existing)
	{
		TableInfo *table = ((TablePair *) lfirst(cell))->target;

		if (table->predicate != NULL || deletes)
			appendStringInfo(&sql, "DELETE FROM %s%s;", table->only, table_where_sql(table, NULL));
		else
		{
			tables = lappend(tables, table);
			names = lappend(names, table->only);
		}
	}

	room_for_truncation(preflight, tables);
	result = remote_query(
		preflight->target,
		"WITH RECURSIVE ours AS (SELECT coalesce(t.relid, w.oid) AS oid"
		"   FROM unnest($1::oid[]) w(oid) LEFT JOIN LATERAL pg_partition_tree(w.oid) t ON true),"
		" reached(oid, referenced, allowed) AS (SELECT oid, oid, true FROM ours UNION"
		"  SELECT k.conrelid, k.confrelid, c.relkind = 'p' AND NOT EXISTS (SELECT FROM pg_partition_tree(c.oid)"
		"    WHERE isleaf AND relid NOT IN (TABLE ours))"
		"  FROM reached r JOIN pg_constraint k ON k.confrelid = r.oid AND k.contype = 'f'"
		"   JOIN pg_class c ON c.oid = k.conrelid WHERE r.allowed AND c.oid NOT IN (TABLE ours))"
		" SELECT DISTINCT ON (oid) oid::regclass, referenced::regclass, allowed FROM reached"
		" WHERE oid NOT IN (TABLE ours)",
		1, tables_oid_array(tables));
	for (int row = 0; row < PQntuples(result); row++)
	{
		if (remote_bool(result, row, 2))
			names = lappend(names, remote_text(result, row, 0));
		else
			preflight_add_error(preflight, ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST, remote_text(result, row, 1),
								psprintf("table %s on node \"%s\" cannot be truncated: table %s refers to it, and is not copied",
										 PQgetvalue(result, row, 1), preflight->target->node->name, PQgetvalue(result, row, 0)),
								"Copy that table too, or drop its foreign key.");
	}
	if (names != NIL)
		appendStringInfo(&sql, "TRUNCATE %s;", join_text(names, ", "));
	plan->empty_sql = sql.data;
}

/* Without session_replication_role, tables that are there keep their triggers and foreign keys in force. */
static void
check_triggers(Preflight *preflight, List *existing)
{
	static const char hint[] = "Let the role set session_replication_role, or drop the tables so that the copy creates them.";
	PGresult *result = remote_query(
		preflight->target,
		"SELECT conrelid::regclass, quote_ident(conname), true FROM pg_constraint"
		"  WHERE contype = 'f' AND conrelid = ANY ($1::oid[]) AND confrelid = ANY ($1::oid[]) AND NOT $2::bool"
		" UNION ALL SELECT tgrelid::regclass, quote_ident(tgname), false FROM pg_trigger"
		"  WHERE tgrelid = ANY ($1::oid[]) AND NOT tgisinternal AND tgtype & 4 <> 0"
		"   AND tgenabled IN ('A', CASE WHEN $2::bool THEN 'R' ELSE 'O' END::\"char\")",
		2, tables_oid_array(pairs_tables(existing, true)), bool_text(preflight->target->replica_role));

	for (int row = 0; row < PQntuples(result); row++)
	{
		char *table = remote_text(result, row, 0);

		if (remote_bool(result, row, 2))
			preflight_add_error(preflight, ERRCODE_INSUFFICIENT_PRIVILEGE, table,
								psprintf("foreign key %s of table %s on node \"%s\" would refuse rows that are loaded in parallel",
										 PQgetvalue(result, row, 1), table, preflight->target->node->name),
								hint);
		else
			preflight_add_warning(preflight, table,
								  psprintf("trigger %s of table %s on node \"%s\" will fire for the copied rows",
										   PQgetvalue(result, row, 1), table, preflight->target->node->name),
								  preflight->target->replica_role ? "It is enabled for replicas too." : hint);
	}
}

/* The columns of the tables $1 that refuse a null, and fill in nothing. */
static const char required_columns_sql[] =
	"SELECT position, attname FROM unnest($1::oid[]) WITH ORDINALITY w(oid, position)"
	" JOIN pg_attribute ON attrelid = w.oid JOIN pg_type t ON t.oid = atttypid"
	" WHERE attnum > 0 AND (attnotnull OR typnotnull) AND NOT atthasdef AND attidentity = ''"
	"  AND typdefaultbin IS NULL ORDER BY position, attnum";

/* The BEFORE INSERT row triggers of table $1 that fire, for a replica if $2. */
static const char filling_triggers_sql[] =
	"SELECT FROM pg_trigger WHERE tgtype & 7 = 7"
	" AND tgrelid IN (SELECT $1::oid UNION SELECT relid FROM pg_partition_tree($1::oid))"
	" AND tgenabled IN ('A', CASE WHEN $2::bool THEN 'R' ELSE 'O' END::\"char\")";

/* Could a trigger give a column of the target's table a value as its rows are loaded? */
bool
trigger_may_fill(Remote *target, const TableInfo *table)
{
	return PQntuples(remote_query(target, filling_triggers_sql, 2, int_text(table->oid),
								  bool_text(target->replica_role))) > 0;
}

/* A column that the source does not send must be able to do without a value. */
static void
check_required_columns(Preflight *preflight, List *existing)
{
	PGresult *result = remote_query(preflight->target, required_columns_sql, 1,
									tables_oid_array(pairs_tables(existing, true)));

	for (int row = 0; row < PQntuples(result); row++)
	{
		const TablePair *pair = list_nth(existing, remote_int(result, row, 0) - 1);
		const char *column = PQgetvalue(result, row, 1);

		if (table_column(pair->source, column) != NULL ||
			trigger_may_fill(preflight->target, pair->target) ||
			PQntuples(remote_exec(preflight->source,
								  psprintf("SELECT FROM %s%s LIMIT 1", table_from_sql(pair->source),
										   table_where_sql(pair->source, NULL)))) == 0)
			continue;
		preflight_add_error(
			preflight, ERRCODE_NOT_NULL_VIOLATION, pair->target->name,
			psprintf("column %s of table %s on node \"%s\" is NOT NULL, and gets no values",
					 sql_name(column), pair->target->name, preflight->target->node->name),
			"Give it a default there, or drop its NOT NULL.");
	}
}

/* The parts of the tables $1, with their grants if $2.  A definition leaves out the name. */
#define PARTS_SQL                                                                                                                 \
	"SELECT position, label, definition FROM unnest($1::oid[]) WITH ORDINALITY w(relid, position), LATERAL ("                     \
	" SELECT format('constraint %I', conname), pg_get_constraintdef(oid) FROM pg_constraint"                                      \
	"  WHERE conrelid = relid AND contype IN ('p', 'u', 'x', 'f', 'c')"                                                           \
	" UNION ALL SELECT format('index %I', relname), indisunique || substring(pg_get_indexdef(indexrelid) FROM ' USING .*')"       \
	"  FROM pg_index JOIN pg_class c ON c.oid = indexrelid WHERE indrelid = relid AND NOT EXISTS ("                               \
	"   SELECT FROM pg_constraint WHERE conrelid = relid AND conindid = indexrelid AND contype <> 'f')"                           \
	" UNION ALL SELECT format('trigger %I', tgname), NULL FROM pg_trigger WHERE tgrelid = relid AND NOT tgisinternal"             \
	" UNION ALL SELECT format('policy %I', polname), NULL FROM pg_policy WHERE polrelid = relid"                                  \
	" UNION ALL SELECT format('rule %I', rulename), NULL FROM pg_rewrite WHERE ev_class = relid"                                  \
	" UNION ALL SELECT format('statistics %I', stxname), NULL FROM pg_statistic_ext WHERE stxrelid = relid"                       \
	" UNION ALL SELECT format('the default of %I', attname), NULL FROM pg_attribute"                                              \
	"  WHERE attrelid = relid AND (atthasdef OR attidentity <> '') AND NOT attisdropped"                                          \
	" UNION ALL SELECT 'row security', NULL FROM pg_class WHERE oid = relid AND relrowsecurity"                                   \
	" UNION ALL SELECT 'forced row security', NULL FROM pg_class WHERE oid = relid AND relforcerowsecurity"                       \
	" UNION ALL SELECT DISTINCT format('%s for %s', privilege_type, coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC')), NULL" \
	"  FROM pg_class, aclexplode(relacl) WHERE oid = relid AND grantee <> relowner AND $2"                                        \
	" UNION ALL SELECT DISTINCT format('%s (%I) for %s', privilege_type, attname,"                                                \
	"   coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC')), NULL"                                                             \
	"  FROM pg_attribute, aclexplode(attacl) WHERE attrelid = relid AND NOT attisdropped AND $2"                                  \
	") p(label, definition)"

/* Is a label or a definition among those of the other node?  Versions quote different names. */
bool
labels_include(const List *labels, const char *label)
{
	ListCell *cell;

	foreach(cell, labels)
	{
		const char *ours = label;
		const char *theirs = lfirst(cell);

		do
		{
			ours += strspn(ours, "\"");
			theirs += strspn(theirs, "\"");
			if (*ours == '\0' && *theirs == '\0')
				return true;
		} while (*ours++ == *theirs++);
	}
	return false;
}

/* A table that is there keeps its definition, so say what it will go without. */
static void
check_lacking_parts(Preflight *preflight, List *existing, bool grants)
{
	PGresult *ours = remote_query(preflight->source, PARTS_SQL " ORDER BY 1, 2", 2, tables_oid_array(pairs_tables(existing, false)), bool_text(grants));
	PGresult *theirs = remote_query(preflight->target, PARTS_SQL " ORDER BY 1", 2, tables_oid_array(pairs_tables(existing, true)), bool_text(grants));
	int row = 0;
	int other = 0;

	for (int position = 1; position <= list_length(existing); position++)
	{
		const char *name = ((TablePair *) list_nth(existing, position - 1))->target->name;
		List *known = NIL;
		List *lacking = NIL;

		/* A part counts as there under its own name, or with its definition under any. */
		for (; other < PQntuples(theirs) && remote_int(theirs, other, 0) == position; other++)
			known = lappend(lappend(known, PQgetvalue(theirs, other, 1)), PQgetvalue(theirs, other, 2));
		for (; row < PQntuples(ours) && remote_int(ours, row, 0) == position; row++)
			if (!labels_include(known, PQgetvalue(ours, row, 1)) &&
				(PQgetisnull(ours, row, 2) || !labels_include(known, PQgetvalue(ours, row, 2))))
				lacking = lappend(lacking, PQgetvalue(ours, row, 1));
		if (lacking != NIL)
			preflight_add_warning(preflight, name,
								  psprintf("table %s on node \"%s\" keeps its definition, which lacks %s", name,
										   preflight->target->node->name, join_text(lacking, ", ")),
								  "Add them there, or drop the table so that the copy creates it.");
	}
}

/* The OIDs of the target's tables whose children are read with them, and are not emptied with them. */
static List *
target_parents(Preflight *preflight, List *existing)
{
	List *parents = tables_describe_by_name(preflight->target, tables_describe(preflight->source, preflight->selection->parents));
	List *oids = NIL;
	ListCell *cell;

	foreach(cell, parents)
		if (lfirst(cell) != NULL)
			oids = lappend_oid(oids, ((TableInfo *) lfirst(cell))->oid);
	foreach(cell, pairs_tables(existing, true))
		if (((TableInfo *) lfirst(cell))->relkind == RELKIND_RELATION)
			oids = lappend_oid(oids, ((TableInfo *) lfirst(cell))->oid);
	return oids;
}

/*
 * The partitions and children that only the target has under the selected tables,
 * each as a pair with itself.  Their rows would pass for the source's.
 */
static List *
find_strays(Preflight *preflight, List *existing)
{
	List *parents = target_parents(preflight, existing);
	List *seen = list_copy(parents);
	List *strays = NIL;

	while (parents != NIL)
	{
		PGresult *result = remote_query(preflight->target,
										"SELECT ARRAY(SELECT inhrelid FROM pg_inherits JOIN pg_class c ON c.oid = inhrelid"
										" WHERE inhparent IN (SELECT unnest($1::oid[])) AND relpersistence <> 't'"
										" EXCEPT SELECT unnest($2::oid[]) ORDER BY 1)",
										2, array_of_oids(parents), array_of_oids(seen));
		List *oids = NIL;
		List *children;
		List *namesakes;
		ListCell *cell;

		foreach(cell, array_parse(remote_text(result, 0, 0)))
			oids = lappend_oid(oids, text_to_int(lfirst(cell)));
		seen = list_concat(seen, oids);
		children = tables_describe(preflight->target, oids);
		namesakes = tables_describe_by_name(preflight->source, children);
		parents = NIL;
		foreach(cell, children)
		{
			TableInfo *child = lfirst(cell);
			TablePair *pair;

			if (child == NULL || list_nth(namesakes, foreach_current_index(cell)) != NULL)
				continue;
			parents = lappend_oid(parents, child->oid);
			if (child->relkind == RELKIND_FOREIGN_TABLE)
				preflight_add_warning(preflight, child->name,
									  psprintf("foreign table %s on node \"%s\" keeps its rows, which show in a copied table",
											   child->name, preflight->target->node->name),
									  "Detach it, if they are not wanted there.");
			if (child->relkind != RELKIND_RELATION)
				continue;
			pair = palloc0(sizeof(TablePair));
			pair->source = pair->target = child;
			strays = lappend(strays, pair);
		}
	}
	return strays;
}

/* The strays that the role may look into, or empty.  Any other is an error. */
static List *
check_strays(CopyPlan *plan, List *existing)
{
	Preflight *preflight = plan->preflight;
	Preflight strays = {.target = preflight->target, .pairs = find_strays(preflight, existing)};
	bool truncate = plan->if_exists == IF_EXISTS_TRUNCATE;
	List *usable = NIL;
	ListCell *cell;

	preflight_check_target_privilege(&strays, truncate ? "TRUNCATE" : "SELECT");
	foreach(cell, strays.pairs)
	{
		TablePair *pair = lfirst(cell);

		if (pair->error != NULL)
			preflight->findings = lappend(preflight->findings, pair->error);
		else
			usable = lappend(usable, pair);
		if (truncate)
			preflight_add_warning(preflight, pair->target->name,
								  psprintf("table %s, which only node \"%s\" has, is emptied with its parent",
										   pair->target->name, preflight->target->node->name),
								  "Detach it from its parent to keep its rows.");
	}
	return usable;
}

void
existing_check(CopyPlan *plan)
{
	Preflight *preflight = plan->preflight;
	List *existing = NIL;
	ListCell *cell;

	preflight_check_target_privilege(preflight, "INSERT");
	if (plan->if_exists != IF_EXISTS_APPEND)
		preflight_check_target_privilege(preflight, plan->if_exists == IF_EXISTS_ERROR ? "SELECT" : "TRUNCATE");
	foreach(cell, preflight->pairs)
	{
		TablePair *pair = lfirst(cell);

		if (pair->target != NULL && pair->error == NULL && !pair->resync)
			existing = lappend(existing, pair);
	}
	if (existing != NIL)
	{
		check_triggers(preflight, existing);
		check_lacking_parts(preflight, existing, plan->owners);
		check_required_columns(preflight, existing);
	}
	if (plan->if_exists != IF_EXISTS_APPEND)
		existing = list_concat(existing, check_strays(plan, existing));
	if (existing == NIL)
		return;

	if (plan->if_exists == IF_EXISTS_TRUNCATE)
		plan_emptying(plan, existing);
	else if (plan->if_exists == IF_EXISTS_ERROR)
		foreach(cell, pairs_with_rows(preflight->target, existing))
		{
			const char *name = ((TablePair *) lfirst(cell))->target->name;

			preflight_add_error(preflight, ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, name,
								psprintf("table %s on node \"%s\" already has rows", name, preflight->target->node->name),
								"Pass if_exists => 'truncate' to replace them, or 'append' to add to them.");
		}
}

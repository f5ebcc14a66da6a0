/*-------------------------------------------------------------------------
 * check.c
 *	  Preflight of a copy: all that can be known to go wrong, before anything is written.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_class.h"

#include "base/call.h"
#include "base/text.h"
#include "copy/copy.h"

/* Each table looked into stays locked to the end of its statement. */
#define TABLES_PER_QUERY 100

static void
check_columns(Preflight *preflight, const TablePair *pair)
{
	const char *name = pair->source->name;
	const char *node = preflight->target->node->name;

	for (int i = 0; i < pair->source->ncolumns; i++)
	{
		const TableColumn *ours = &pair->source->columns[i];
		const TableColumn *theirs = table_column(pair->target, ours->name);

		if (theirs == NULL)
			preflight_error(preflight, ERRCODE_UNDEFINED_COLUMN, name,
							psprintf("table %s on node \"%s\" has no column %s", name, node, ours->sql),
							"Add the column there, or drop the table so that the copy creates it.");
		else if (strcmp(ours->type, theirs->type) != 0)
			preflight_warning(preflight, name,
							  psprintf("column %s of table %s is %s on the source but %s on node \"%s\"",
									   ours->sql, name, ours->type, theirs->type, node),
							  "Its values are converted through text, and may be rounded.");
		else if (theirs->generated && !ours->generated)
			preflight_warning(preflight, name,
							  psprintf("column %s of table %s is left out: node \"%s\" generates it", ours->sql, name, node),
							  NULL);
	}
}

/* Check pairs that must have their target table by now. */
void
copy_check_pairs(Preflight *preflight, List *pairs)
{
	ListCell *cell;

	foreach(cell, pairs)
	{
		TablePair *pair = lfirst(cell);

		if (pair->fault != NULL)
			preflight->findings = lappend(preflight->findings, pair->fault);
		else if (pair->target == NULL)
			preflight_error(preflight, ERRCODE_UNDEFINED_TABLE, pair->source->name,
							psprintf("table %s does not exist on node \"%s\", and the copy cannot create it",
									 pair->source->name, preflight->target->node->name),
							"Create it there, or exclude it.");
		else
			check_columns(preflight, pair);
	}
}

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

			probes = lappend(probes, psprintf("EXISTS (SELECT FROM %s%s)", table->only, table_where(table, NULL)));
		}
		result = remote_exec(target, psprintf("SELECT %s", join_text(probes, ", ")));
		for (int i = 0; i < list_length(probes); i++)
			if (remote_bool(result, 0, i))
				occupied = lappend(occupied, list_nth(pairs, first + i));
	}
	return occupied;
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

	initStringInfo(&sql);
	foreach(cell, existing)
	{
		TableInfo *table = ((TablePair *) lfirst(cell))->target;

		if (table->predicate != NULL)
			appendStringInfo(&sql, "DELETE FROM %s%s;", table->only, table_where(table, NULL));
		else
		{
			tables = lappend(tables, table);
			names = lappend(names, table->only);
		}
	}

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
			preflight_error(preflight, ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST, remote_text(result, row, 1),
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
		2, tables_oid_array(pairs_side(existing, true)), bool_text(preflight->target->replica_role));

	for (int row = 0; row < PQntuples(result); row++)
	{
		char *table = remote_text(result, row, 0);

		if (remote_bool(result, row, 2))
			preflight_error(preflight, ERRCODE_INSUFFICIENT_PRIVILEGE, table,
							psprintf("foreign key %s of table %s on node \"%s\" would refuse rows that are loaded in parallel",
									 PQgetvalue(result, row, 1), table, preflight->target->node->name),
							hint);
		else
			preflight_warning(preflight, table,
							  psprintf("trigger %s of table %s on node \"%s\" will fire for the copied rows",
									   PQgetvalue(result, row, 1), table, preflight->target->node->name),
							  preflight->target->replica_role ? "It is enabled for replicas too." : hint);
	}
}

/* The indexes, constraints and triggers of the tables $1.  A definition leaves out the name. */
#define PARTS_SQL                                                                                                           \
	"SELECT position, label, definition FROM unnest($1::oid[]) WITH ORDINALITY w(relid, position), LATERAL ("               \
	" SELECT format('constraint %I', conname), pg_get_constraintdef(oid) FROM pg_constraint"                                \
	"  WHERE conrelid = relid AND contype IN ('p', 'u', 'x', 'f', 'c')"                                                     \
	" UNION ALL SELECT format('index %I', relname), indisunique || substring(pg_get_indexdef(indexrelid) FROM ' USING .*')" \
	"  FROM pg_index JOIN pg_class c ON c.oid = indexrelid WHERE indrelid = relid AND NOT EXISTS ("                         \
	"   SELECT FROM pg_constraint WHERE conrelid = relid AND conindid = indexrelid AND contype <> 'f')"                     \
	" UNION ALL SELECT format('trigger %I', tgname), NULL FROM pg_trigger WHERE tgrelid = relid AND NOT tgisinternal"       \
	") p(label, definition)"

/* A table that is there keeps its definition, so say what it will go without. */
static void
check_lacking_parts(Preflight *preflight, List *existing)
{
	PGresult *ours = remote_query(preflight->source, PARTS_SQL " ORDER BY 1, 2", 1, tables_oid_array(pairs_side(existing, false)));
	PGresult *theirs = remote_query(preflight->target, PARTS_SQL " ORDER BY 1", 1, tables_oid_array(pairs_side(existing, true)));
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
			if (!list_has_text(known, PQgetvalue(ours, row, 1)) &&
				(PQgetisnull(ours, row, 2) || !list_has_text(known, PQgetvalue(ours, row, 2))))
				lacking = lappend(lacking, PQgetvalue(ours, row, 1));
		if (lacking != NIL)
			preflight_warning(preflight, name,
							  psprintf("table %s on node \"%s\" keeps its definition, which lacks %s", name,
									   preflight->target->node->name, join_text(lacking, ", ")),
							  "Add them there, or drop the table so that the copy creates it.");
	}
}

static void
check_existing_tables(CopyPlan *plan)
{
	Preflight *preflight = plan->preflight;
	List *existing = NIL;
	ListCell *cell;

	preflight_check_target_tables(preflight, "INSERT");
	if (plan->if_exists != IF_EXISTS_APPEND)
		preflight_check_target_tables(preflight, plan->if_exists == IF_EXISTS_ERROR ? "SELECT" : "TRUNCATE");
	foreach(cell, preflight->pairs)
	{
		TablePair *pair = lfirst(cell);

		if (pair->target != NULL && pair->fault == NULL)
			existing = lappend(existing, pair);
	}
	if (existing == NIL)
		return;

	check_triggers(preflight, existing);
	check_lacking_parts(preflight, existing);
	if (plan->if_exists == IF_EXISTS_TRUNCATE)
		plan_emptying(plan, existing);
	else if (plan->if_exists == IF_EXISTS_ERROR)
		foreach(cell, pairs_with_rows(preflight->target, existing))
		{
			const char *name = ((TablePair *) lfirst(cell))->target->name;

			preflight_error(preflight, ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, name,
							psprintf("table %s on node \"%s\" already has rows", name, preflight->target->node->name),
							"Pass if_exists => 'truncate' to replace them, or 'append' to add to them.");
		}
}

static void
check_may_create(CopyPlan *plan)
{
	Remote *target = plan->preflight->target;
	PGresult *result = remote_exec(target,
								   "SELECT coalesce(has_schema_privilege(to_regnamespace('tandem_meta')::oid, 'CREATE'),"
								   " has_database_privilege(current_database(), 'CREATE')), current_user");

	if (!remote_bool(result, 0, 0))
		preflight_error(plan->preflight, ERRCODE_INSUFFICIENT_PRIVILEGE, "tandem_meta",
						psprintf("role \"%s\" may not create a table in schema tandem_meta on node \"%s\"",
								 PQgetvalue(result, 0, 1), target->node->name),
						"A copy records its progress there. Grant CREATE on the database, or USAGE and CREATE on that schema if it exists.");
}

static void
check_schema(CopyPlan *plan)
{
	Preflight *preflight = plan->preflight;
	bool lacks_tables = list_member_ptr(pairs_side(preflight->pairs, true), NULL);
	char *obstacle;

	if (!preflight->selection->whole && !lacks_tables && preflight->selection->parents == NIL)
		return;

	obstacle = dump_obstacle(preflight->source, preflight->target);
	if (obstacle == NULL)
	{
		schema_read(plan);
		schema_choose(plan);
	}
	else if (lacks_tables)
		preflight_error(preflight, ERRCODE_FEATURE_NOT_SUPPORTED, "pg_dump", obstacle,
						"Set tandem.bindir to programs of a version between the source's and the target's, or create the tables on the target.");
	else if (preflight->selection->whole)
		preflight_warning(preflight, "pg_dump", psprintf("the schema is left out: %s", obstacle),
						  "Only rows, sequences and large objects are copied.");
}

CopyPlan *
copy_check(Preflight *preflight, List *options)
{
	CopyPlan *plan = palloc0(sizeof(CopyPlan));
	List *uncreated = NIL;
	ListCell *cell;

	plan->preflight = preflight;
	plan->if_exists = word_index(option_value(options, "if_exists"), if_exists_words);
	plan->owners = option_bool(options, "owners");

	/* pg_dump would only stumble over a table that we cannot read. */
	foreach(cell, preflight->pairs)
		if (((TablePair *) lfirst(cell))->fault != NULL)
			preflight->findings = lappend(preflight->findings, ((TablePair *) lfirst(cell))->fault);
	if (preflight->findings != NIL)
		return plan;

	check_existing_tables(plan);
	check_may_create(plan);
	sequences_check(preflight, plan->if_exists == IF_EXISTS_APPEND);
	large_objects_check(plan);
	check_schema(plan);
	schema_check_needs(plan);

	foreach(cell, preflight->pairs)
	{
		TablePair *pair = lfirst(cell);
		DumpEntry *entry = schema_entry(plan, RelationRelationId, pair->source->oid);
		bool with_extension = pair->source->of_extension && preflight->selection->whole && plan->entries != NIL;

		if (pair->target != NULL || !(with_extension || (entry != NULL && entry->create)))
			uncreated = lappend(uncreated, pair);
	}
	copy_check_pairs(preflight, uncreated);
	return plan;
}

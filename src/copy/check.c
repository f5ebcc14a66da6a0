/*-------------------------------------------------------------------------
 * check.c
 *	  Preflight of a copy: all that can be known to go wrong, before anything is written.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_class.h"
#include "catalog/pg_constraint.h"

#include "apply/apply.h"
#include "base/call.h"
#include "base/settings.h"
#include "base/text.h"
#include "copy/copy.h"
#include "copy/hash_trees.h"

static bool
is_refused(const Preflight *preflight)
{
	ListCell *cell;

	foreach(cell, preflight->findings)
		if (((Finding *) lfirst(cell))->is_error)
			return true;
	return false;
}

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
			preflight_add_error(preflight, ERRCODE_UNDEFINED_COLUMN, name,
								psprintf("table %s on node \"%s\" has no column %s", name, node, ours->sql),
								"Add the column there, or drop the table so that the copy creates it.");
		else if (strcmp(ours->type, theirs->type) != 0)
			preflight_add_warning(preflight, name,
								  psprintf("column %s of table %s is %s on the source but %s on node \"%s\"",
										   ours->sql, name, ours->type, theirs->type, node),
								  "Its values are converted through text, and may be rounded.");
		else if (theirs->generated && !ours->generated)
			preflight_add_warning(preflight, name,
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

		if (pair->error != NULL)
			preflight->findings = lappend(preflight->findings, pair->error);
		else if (pair->target == NULL)
			preflight_add_error(preflight, ERRCODE_UNDEFINED_TABLE, pair->source->name,
								psprintf("table %s does not exist on node \"%s\", and the copy cannot create it",
										 pair->source->name, preflight->target->node->name),
								"Create it there, or exclude it.");
		else
			check_columns(preflight, pair);
	}
}

static void
check_may_create(CopyPlan *plan)
{
	Remote *target = plan->preflight->target;
	PGresult *result = remote_exec(target,
								   "SELECT coalesce(has_schema_privilege(to_regnamespace('" META_SCHEMA "')::oid, 'CREATE'),"
								   " has_database_privilege(current_database(), 'CREATE')), current_user");

	if (!remote_bool(result, 0, 0))
		preflight_add_error(plan->preflight, ERRCODE_INSUFFICIENT_PRIVILEGE, META_SCHEMA,
							psprintf("role \"%s\" may not create a table in schema tandem_meta on node \"%s\"",
									 PQgetvalue(result, 0, 1), target->node->name),
							"A copy records its progress there. Grant CREATE on the database, or USAGE and CREATE on that schema if it exists.");
}

static void
check_schema(CopyPlan *plan)
{
	Preflight *preflight = plan->preflight;
	bool lacks_tables = list_member_ptr(pairs_tables(preflight->pairs, true), NULL);
	char *obstacle;

	if (!preflight->selection->whole && !lacks_tables && preflight->selection->parents == NIL)
		return;

	obstacle = dump_obstacle(preflight->source, preflight->target);
	if (obstacle == NULL)
	{
		room_for_dump(preflight);
		schema_read(plan);
		schema_choose(plan);
	}
	else if (lacks_tables)
		preflight_add_error(preflight, ERRCODE_FEATURE_NOT_SUPPORTED, "pg_dump", obstacle,
							"Set tandem.bindir to programs of a version between the source's and the target's, or create the tables on the target.");
	else if (preflight->selection->whole)
		preflight_add_warning(preflight, "pg_dump", psprintf("the schema is left out: %s", obstacle),
							  "Only rows, sequences and large objects are copied.");
}

/* The statements that add a foreign key NOT VALID, which a partitioned table takes leaf by leaf. */
static List *
not_valid_statements(Remote *source, Oid constraint)
{
	PGresult *result = query_quoting_all(
		source,
		"SELECT format('ALTER TABLE ONLY %s ADD CONSTRAINT %I %s NOT VALID', "
		"c.oid::regclass, conname,"
		"  pg_get_constraintdef(k.oid))"
		" FROM pg_constraint k JOIN pg_class c"
		"  ON c.oid IN (SELECT conrelid UNION SELECT relid FROM pg_partition_tree(conrelid))"
		" WHERE k.oid = $1::oid AND relkind = 'r'",
		1, (const char *[]) {int_text(constraint)});
	List *statements = NIL;

	for (int row = 0; row < PQntuples(result); row++)
		statements = lappend(statements, remote_text(result, row, 0));
	return statements;
}

/* The keys that the target has already are left to keys_verify(). */
static void
relax_broken_keys(CopyPlan *plan)
{
	ListCell *cell;

	foreach(cell, plan->preflight->broken_keys)
	{
		BrokenKey *key = lfirst(cell);
		DumpEntry *entry = schema_entry(plan, ConstraintRelationId, key->constraint);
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

/* A stream moves routed rows a table at a time, in no order that foreign keys would accept. */
static void
warn_of_enforced_keys(Preflight *preflight)
{
	PGresult *keys = remote_query(preflight->source,
								  "SELECT DISTINCT conrelid::regclass::text FROM pg_constraint WHERE contype = 'f'"
								  " AND conrelid IN (SELECT unnest($1::oid[])) ORDER BY 1",
								  1, tables_oid_array(preflight->selection->tables));

	for (int row = 0; row < PQntuples(keys); row++)
		preflight_add_warning(preflight, remote_text(keys, row, 0),
							  psprintf("a foreign key of table %s can stop destination \"%s\" when routers move rows",
									   PQgetvalue(keys, row, 0), preflight->target->node->name),
							  "Let the role set session_replication_role, or drop the key there.");
}

/*
 * A standby has no rows of an unlogged table.  One that the copy creates stays empty, as after a
 * restore, and is no table of the job.  Any other would lose its rows, or pass for a copy.
 */
static void
leave_out_unlogged_rows(CopyPlan *plan)
{
	Preflight *preflight = plan->preflight;
	const char *node = preflight->source->node->name;
	ListCell *cell;

	foreach(cell, preflight->pairs)
	{
		const TablePair *pair = lfirst(cell);
		const char *name = pair->source->name;
		const DumpEntry *entry = schema_entry(plan, RelationRelationId, pair->source->oid);

		if (!pair->source->unlogged)
			continue;
		if (entry != NULL && entry->create && pair->tree == NULL)
		{
			preflight_add_warning(preflight, name,
								  psprintf("unlogged table %s is created without its rows: node \"%s\" "
										   "is a standby",
										   name, node),
								  "Copy it from the primary, if they matter.");
			preflight->pairs = foreach_delete_current(preflight->pairs, cell);
		}
		else
			preflight_add_error(
				preflight, ERRCODE_FEATURE_NOT_SUPPORTED, name,
				psprintf("unlogged table %s cannot be read: node \"%s\" is a standby", name, node),
				"Exclude it, or copy it from the primary.");
	}
	preflight->selection->tables = pairs_tables(preflight->pairs, false);
}

/* Do a copy's options have it remove rows from the target? */
bool
copy_may_delete(List *options)
{
	return word_index(option_value(options, "if_exists"), if_exists_words) == IF_EXISTS_TRUNCATE ||
		   option_value(options, "level") != NULL;
}

CopyPlan *
copy_check(Preflight *preflight, List *options)
{
	CopyPlan *plan = palloc0(sizeof(CopyPlan));
	const char *workers = option_value(options, "workers");
	List *uncreated = NIL;
	ListCell *cell;

	plan->preflight = preflight;
	plan->if_exists = word_index(option_value(options, "if_exists"), if_exists_words);
	plan->owners = option_bool(options, "owners");

	plan->without_large_objects = large_objects_are_skipped(preflight, options);

	/* pg_dump would only stumble over a table that we cannot read. */
	preflight_add_pair_errors(preflight);
	if (is_refused(preflight))
		return plan;

	if (option_value(options, "level") != NULL)
		preflight_require_temporary(preflight->target, "repair rows");
	hash_trees_check(preflight, option_value(options, "stream") != NULL);
	meta_check_owner(preflight->target);
	meta_check_publications(preflight);
	markers_check_unfinished(preflight);
	existing_check(plan);
	if (plan->if_exists == IF_EXISTS_APPEND)
		copy_check_repeated_append(preflight);
	database_check(preflight);
	check_may_create(plan);
	copy_check_sequences(preflight);
	large_objects_check(plan);
	check_schema(plan);
	excluded_columns_relax(plan);
	schema_check_needs(plan);
	keys_check(plan, options);
	if (plan->owners)
	{
		grants_check_existing(plan);
		grants_undo_defaults(plan);
	}
	room_for_partitions(plan, workers != NULL ? text_to_int(workers) : tandem_workers);
	relax_broken_keys(plan);
	if (option_value(options, "stream") != NULL && preflight->routing != NULL && !preflight->target->replica_role)
		warn_of_enforced_keys(preflight);

	foreach(cell, preflight->pairs)
	{
		TablePair *pair = lfirst(cell);
		DumpEntry *entry = schema_entry(plan, RelationRelationId, pair->source->oid);
		bool with_extension = pair->source->of_extension && preflight->selection->whole && plan->entries != NIL;

		if (pair->target != NULL || !(with_extension || (entry != NULL && entry->create)))
			uncreated = lappend(uncreated, pair);
	}
	copy_check_pairs(preflight, uncreated);
	if (preflight->source->is_standby)
		leave_out_unlogged_rows(plan);
	if (!is_refused(preflight))
		values_check(preflight);
	if (!is_refused(preflight))
		schema_rehearse(plan);
	return plan;
}

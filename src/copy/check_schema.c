/*-------------------------------------------------------------------------
 * check_schema.c
 *	  Check that the target can take the entries that the copy is going to create.
 *
 * The entries may need things that no dump brings, such as extension packages, locales and
 * tablespaces, and may collide with objects of another kind.  Roles and privileges are left to
 * check_privileges.c, and what no system catalog can tell to check_by_trial.c.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_class.h"
#include "catalog/pg_constraint.h"
#include "catalog/pg_extension.h"

#include "base/text.h"
#include "copy/check.h"

/* Add an error for each extension to be created that is not installed on the target's server. */
static void
check_extensions(CopyPlan *plan)
{
	Preflight *preflight = plan->preflight;
	List *extensions = NIL;
	PGresult *result;
	ListCell *cell;

	foreach(cell, plan->entries)
	{
		DumpEntry *entry = lfirst(cell);

		if (entry->create && entry->catalog == ExtensionRelationId && entry->identity != NULL)
			extensions = lappend(extensions, entry->identity);
	}
	if (extensions == NIL)
		return;

	result = remote_query(preflight->target,
						  "SELECT unnest($1::text[])"
						  " EXCEPT SELECT quote_ident(name) FROM pg_available_extensions"
						  "  ORDER BY 1",
						  1, array_of_texts(extensions));
	for (int row = 0; row < PQntuples(result); row++)
		preflight_add_error(preflight, ERRCODE_FEATURE_NOT_SUPPORTED, remote_text(result, row, 0),
							psprintf("extension %s is not available on node \"%s\"",
									 PQgetvalue(result, row, 0), preflight->target->node->name),
							"Install its package on that server, or select tables that "
							"do not need it.");
}

/*
 * Add an error for each collation of pg_catalog that a new object uses and the target lacks.
 * initdb makes one for each locale of its machine, and no dump contains those.
 */
static void
check_collations(CopyPlan *plan)
{
	Preflight *preflight = plan->preflight;
	PGresult *result;
	char *catalogs;
	char *oids;

	copy_plan_created_objects(plan, &catalogs, &oids);
	result = remote_query(preflight->source,
						  "SELECT array_agg(DISTINCT quote_ident(collname)) FROM pg_collation c"
						  " JOIN pg_depend ON (refclassid, refobjid) = (c.tableoid, c.oid)"
						  " WHERE collnamespace = 'pg_catalog'::regnamespace"
						  "  AND (classid, objid) IN (SELECT * FROM unnest($1::oid[], $2::oid[]))",
						  2, catalogs, oids);
	if (PQgetisnull(result, 0, 0))
		return;
	result = remote_query(preflight->target,
						  "SELECT name FROM unnest($1::text[]) name"
						  " WHERE NOT EXISTS (SELECT FROM pg_collation"
						  "  WHERE quote_ident(collname) = name AND pg_collation_is_visible(oid))",
						  1, PQgetvalue(result, 0, 0));
	for (int row = 0; row < PQntuples(result); row++)
		preflight_add_error(preflight, ERRCODE_UNDEFINED_OBJECT, remote_text(result, row, 0),
							psprintf("collation %s does not exist on node \"%s\"",
									 PQgetvalue(result, row, 0), preflight->target->node->name),
							"Install its locale on that server, and run "
							"pg_import_system_collations('pg_catalog').");
}

/*
 * Add an error for each new table or view whose row type would collide with a type on the target.
 * An array type is no obstacle, because PostgreSQL renames it.
 */
static void
check_type_names(CopyPlan *plan)
{
	Preflight *preflight = plan->preflight;
	List *names = NIL;
	PGresult *result;
	ListCell *cell;

	foreach(cell, plan->entries)
	{
		DumpEntry *entry = lfirst(cell);

		if (entry->create && entry->catalog == RelationRelationId && entry->owner == NULL &&
			entry->kind != RELKIND_SEQUENCE &&
			remote_can_encode(preflight->target, entry->identity))
			names = lappend(names, entry->identity);
	}
	result = remote_query(preflight->target,
						  "SELECT name FROM unnest($1::text[]) name," TYPE_BY_NAME_SQL
						  "  AND typisdefined AND typelem = 0",
						  1, array_of_texts(names));
	for (int row = 0; row < PQntuples(result); row++)
		preflight_add_error(
			preflight, ERRCODE_DUPLICATE_OBJECT, remote_text(result, row, 0),
			psprintf("%s cannot be created on node \"%s\", which has a type of that name",
					 PQgetvalue(result, row, 0), preflight->target->node->name),
			"Drop or rename that type.");
}

/*
 * Add an error for each new key whose index would collide with a relation on the target.  A table
 * that was renamed there may have kept an index of that name.
 */
static void
check_key_names(CopyPlan *plan)
{
	Preflight *preflight = plan->preflight;
	List *keys = NIL;
	PGresult *result;
	ListCell *cell;

	foreach(cell, plan->entries)
	{
		DumpEntry *entry = lfirst(cell);

		if (entry->create && entry->catalog == ConstraintRelationId && entry_is_index(entry) &&
			remote_can_encode(preflight->target, entry->identity))
			keys = lappend_oid(keys, entry->oid);
	}
	if (keys == NIL)
		return;
	result = remote_query(preflight->source,
						  "SELECT array_agg(nspname), array_agg(conname) FROM pg_constraint k"
						  " JOIN pg_namespace n ON n.oid = connamespace"
						  " WHERE k.oid IN (SELECT unnest($1::oid[]))",
						  1, array_of_oids(keys));
	result = remote_query(preflight->target,
						  "SELECT c.oid::regclass FROM pg_class c"
						  " JOIN pg_namespace n ON n.oid = relnamespace"
						  " WHERE (nspname, relname) IN"
						  "  (SELECT * FROM unnest($1::name[], $2::name[]))",
						  2, remote_text(result, 0, 0), remote_text(result, 0, 1));
	for (int row = 0; row < PQntuples(result); row++)
		preflight_add_error(
			preflight, ERRCODE_DUPLICATE_TABLE, remote_text(result, row, 0),
			psprintf("index %s cannot be created on node \"%s\", which has a relation of that name",
					 PQgetvalue(result, row, 0), preflight->target->node->name),
			"Drop or rename that relation.");
}

/* The names of the columns that the foreign key $1 refers to, if they are in table $2. */
static const char referenced_columns_sql[] =
	"SELECT array_agg(attname) FROM pg_constraint k"
	"  JOIN pg_attribute ON attrelid = confrelid AND attnum = ANY (confkey)"
	" WHERE k.oid = $1::oid AND confrelid = $2::oid";

/* Does table $1 have a unique index on just the columns $2, and may the role refer to them? */
static const char can_refer_sql[] =
	"SELECT EXISTS (SELECT FROM pg_index WHERE indrelid = $1::oid"
	"  AND indisunique AND indisvalid AND indpred IS NULL"
	"  AND indnkeyatts = cardinality($2::name[]) AND indkey[0:indnkeyatts - 1] <@ numbers), allowed"
	" FROM (SELECT array_agg(attnum),"
	"   bool_and(has_column_privilege(attrelid, attnum, 'REFERENCES'))"
	"  FROM pg_attribute WHERE attrelid = $1::oid AND attname = ANY ($2::name[]))"
	"  a(numbers, allowed)";

/*
 * Check that a new foreign key can refer to a table that the target has already.  That takes a
 * unique index on the referenced columns, and the REFERENCES privilege.  Nothing is checked if
 * "table" is not the one that the key refers to.
 */
static void
check_referenced_table(Preflight *preflight, const DumpEntry *key, const DumpEntry *table)
{
	PGresult *result = remote_query(preflight->source, referenced_columns_sql, 2,
									int_text(key->oid), int_text(table->oid));

	if (PQgetisnull(result, 0, 0))
		return;
	result = remote_query(preflight->target, can_refer_sql, 2, int_text(table->target_oid),
						  PQgetvalue(result, 0, 0));
	if (!remote_bool(result, 0, 0))
		preflight_add_error(
			preflight, ERRCODE_INVALID_FOREIGN_KEY, entry_label(key),
			psprintf("%s cannot be created: table %s on node \"%s\" "
					 "lacks the key that it refers to",
					 entry_label(key), table->identity, preflight->target->node->name),
			"Add that primary key or unique constraint there, "
			"or copy that table too with if_exists => 'replace'.");
	else if (!remote_bool(result, 0, 1))
		preflight_add_error(
			preflight, ERRCODE_INSUFFICIENT_PRIVILEGE, entry_label(key),
			psprintf("%s cannot be created: the role may not refer to table %s on node \"%s\"",
					 entry_label(key), table->identity, preflight->target->node->name),
			"Grant it REFERENCES on that table.");
}

/*
 * Check what new objects need of the target's existing tables: a foreign key must be able to refer
 * to one, and the role must own one to give it a partition or an inheritance child.
 */
static void
check_existing_dependencies(CopyPlan *plan)
{
	Preflight *preflight = plan->preflight;
	List *parents = NIL;
	PGresult *result;
	ListCell *cell;
	ListCell *dependency;

	foreach(cell, plan->entries)
	{
		DumpEntry *entry = lfirst(cell);

		foreach(dependency, entry->create ? entry->dependencies : NIL)
		{
			DumpEntry *table = lfirst(dependency);

			if (!table->exists || !entry_is_table(table))
				continue;
			if (entry_is_foreign_key(entry))
				check_referenced_table(preflight, entry, table);
			else if (entry_attaches_partition(entry) ||
					 (entry_starts_with(entry, "CREATE ") &&
					  strstr(linitial(entry->statements), "\nINHERITS (") != NULL))
				parents = list_append_unique_oid(parents, table->target_oid);
		}
	}
	if (parents == NIL)
		return;
	result = remote_query(preflight->target,
						  "SELECT oid::regclass, current_user FROM pg_class"
						  " WHERE oid = ANY ($1::oid[]) AND NOT pg_has_role(relowner, 'USAGE')",
						  1, array_of_oids(parents));
	for (int row = 0; row < PQntuples(result); row++)
		preflight_add_error(
			preflight, ERRCODE_INSUFFICIENT_PRIVILEGE, remote_text(result, row, 0),
			psprintf("role \"%s\" cannot add a partition or child to table %s on node \"%s\"",
					 PQgetvalue(result, row, 1), PQgetvalue(result, row, 0),
					 preflight->target->node->name),
			"Make it a member of the table's owner.");
}

/*
 * Add an error for each new object with a money constant that the target could misread.  Through a
 * pooler, pg_dump cannot be given lc_monetary, and prints money in the source's locale.
 */
static void
check_money(CopyPlan *plan)
{
	Preflight *preflight = plan->preflight;
	ListCell *cell;

	if (!preflight->source->is_pooled ||
		remote_bool(remote_exec(preflight->source,
								"SELECT reset_val ~ '^(C|POSIX|en_US)([.]|$)' FROM pg_settings"
								" WHERE name = 'lc_monetary'"),
					0, 0))
		return;
	foreach(cell, plan->entries)
	{
		DumpEntry *entry = lfirst(cell);

		if (entry->create && strstr(join_text(entry->statements, ";"), "'::\"money\"") != NULL)
			preflight_add_error(
				preflight, ERRCODE_FEATURE_NOT_SUPPORTED, entry_label(entry),
				psprintf("%s has an amount of money, which cannot be dumped through a pooler",
						 entry_label(entry)),
				"Connect to the source directly, or set lc_monetary to C for the node's role.");
	}
}

/*
 * Return the quoted names of the tablespaces in which the role may create objects.  An empty
 * literal stands for the default one, as in DumpEntry.tablespace.
 */
static List *
usable_tablespaces(Remote *target)
{
	PGresult *result = remote_exec(target,
								   "SELECT quote_ident(spcname) FROM pg_tablespace"
								   " WHERE has_tablespace_privilege(oid, 'CREATE')");
	List *names = list_make1("''");

	for (int row = 0; row < PQntuples(result); row++)
		names = lappend(names, remote_text(result, row, 0));
	return names;
}

/*
 * Move the entries whose tablespace the target lacks, or denies to the role, to the default one.
 * Where an object is stored changes nothing else about it, so this is only worth a warning.
 */
static void
check_tablespaces(CopyPlan *plan)
{
	List *usable = NIL;
	List *missing = NIL;
	ListCell *cell;

	foreach(cell, plan->entries)
	{
		DumpEntry *entry = lfirst(cell);

		if (!entry->create || strcmp(entry->tablespace, "''") == 0)
			continue;
		if (usable == NIL)
			usable = usable_tablespaces(plan->preflight->target);
		if (!list_has_text(usable, entry->tablespace))
		{
			if (!list_has_text(missing, entry->tablespace))
				missing = lappend(missing, entry->tablespace);
			entry->tablespace = "''";
		}
	}
	foreach(cell, missing)
		preflight_add_warning(plan->preflight, lfirst(cell),
							  psprintf("tablespace %s cannot be used on node \"%s\", "
									   "so its objects go to the default one",
									   (char *) lfirst(cell), plan->preflight->target->node->name),
							  "Create it there first, to keep them apart.");
}

/* Add an error for each new object whose statements the target's encoding cannot represent. */
static void
check_encoding(CopyPlan *plan)
{
	ListCell *cell;

	foreach(cell, plan->entries)
	{
		DumpEntry *entry = lfirst(cell);

		if (entry->create)
			(void) preflight_check_encoding(plan->preflight, entry_label(entry),
											join_text(entry->statements, ";"));
	}
}

/*
 * Check all that the entries to be created need of the target.  This also runs for a copy without a
 * dump, because large objects have owners too.
 */
void
copy_check_schema(CopyPlan *plan)
{
	check_encoding(plan);
	copy_check_roles(plan);
	copy_check_schema_privileges(plan);
	check_extensions(plan);
	check_tablespaces(plan);
	if (plan->entries == NIL)
		return;
	copy_check_may_create_schemas(plan);
	check_collations(plan);
	check_type_names(plan);
	check_key_names(plan);
	check_existing_dependencies(plan);
	check_money(plan);
}

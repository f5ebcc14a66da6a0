/*-------------------------------------------------------------------------
 * needs.c
 *	  Check that the target has what the schema needs, and that no dump brings.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_class.h"
#include "catalog/pg_constraint.h"
#include "catalog/pg_default_acl.h"
#include "catalog/pg_extension.h"
#include "catalog/pg_namespace.h"

#include "base/text.h"
#include "copy/copy.h"

#define WITHOUT_OWNERS "or pass owners => false to leave out ownership and grants"

static List *
append_unique_text(List *strings, char *string)
{
	return list_has_text(strings, string) ? strings : lappend(strings, string);
}

static List *
append_column(List *strings, const PGresult *result)
{
	for (int row = 0; row < PQntuples(result); row++)
		strings = append_unique_text(strings, remote_text(result, row, 0));
	return strings;
}

/* The catalogs and the OIDs of the objects that are to be created, as two arrays. */
static void
created_objects(const CopyPlan *plan, char **catalog_array, char **oid_array)
{
	List *catalogs = NIL;
	List *oids = NIL;
	ListCell *cell;

	foreach(cell, plan->entries)
	{
		DumpEntry *entry = lfirst(cell);

		if (entry->create && OidIsValid(entry->catalog) && !entry->adopted)
		{
			catalogs = lappend_oid(catalogs, entry->catalog);
			oids = lappend_oid(oids, entry->oid);
		}
	}
	*catalog_array = array_of_oids(catalogs);
	*oid_array = array_of_oids(oids);
}

/* The roles in the policies and grants of what is to be created. */
static List *
mentioned_roles(CopyPlan *plan)
{
	char *catalogs;
	char *oids;

	created_objects(plan, &catalogs, &oids);
	return append_column(
		NIL, remote_query(plan->preflight->source,
						  "SELECT DISTINCT refobjid::regrole::text FROM pg_shdepend"
						  " WHERE dbid = (SELECT oid FROM pg_database WHERE datname = current_database())"
						  "  AND (deptype = 'r' OR ($3 AND (deptype = 'a' OR classid = 'pg_default_acl'::regclass)))"
						  "  AND ((classid, objid) IN (SELECT * FROM unnest($1::oid[], $2::oid[]))"
						  "   OR ($4 AND classid = 'pg_largeobject'::regclass)"
						  "   OR ($5 AND classid = 'pg_namespace'::regclass AND objid = to_regnamespace('public')))",
						  5, catalogs, oids, bool_text(plan->owners),
						  bool_text(plan->object_ranges != NIL), bool_text(plan->preflight->selection->whole)));
}

/*
 * Those of the roles $1 to $4 that are missing, or that the user cannot give objects to ($1), pass
 * grants on as ($2) or set default privileges for ($3).  $5 is the privilege that SET ROLE takes.
 */
static const char roles_sql[] =
	"SELECT name, use, current_user FROM (SELECT name, CASE WHEN r IS NULL THEN 'missing'"
	"  WHEN name = ANY ($1) AND NOT (pg_has_role(r, 'USAGE') AND pg_has_role(r, $5))"
	"   THEN 'give objects to'"
	"  WHEN name = ANY ($2) AND NOT pg_has_role(session_user, r, $5) THEN 'pass grants on as'"
	"  WHEN name = ANY ($3) AND NOT pg_has_role(r, 'USAGE') THEN 'set default privileges for' END"
	" FROM (SELECT DISTINCT unnest($1::text[] || $2::text[] || $3::text[] || $4::text[])) n(name),"
	"  to_regrole(name) r) u(name, use) WHERE use IS NOT NULL ORDER BY name";

static void
check_roles(CopyPlan *plan)
{
	Preflight *preflight = plan->preflight;
	bool has_set_option = preflight->target->version >= 160000;
	List *owners = NIL;
	List *grantors = NIL;
	List *defaults = NIL;
	PGresult *result;
	ListCell *cell;

	foreach(cell, plan->entries)
	{
		DumpEntry *entry = lfirst(cell);
		char *role;

		if (!entry->create || entry->exists)
			continue;
		if ((role = entry_owner_role(entry)) != NULL)
			owners = append_unique_text(owners, role);
		grantors = list_concat(grantors, entry_grantors(entry));
		if (entry->catalog == DefaultAclRelationId)
			defaults = lappend_oid(defaults, entry->oid);
	}
	if (defaults != NIL)
		defaults = append_column(NIL, remote_query(preflight->source,
												   "SELECT defaclrole::regrole FROM pg_default_acl"
												   " WHERE oid = ANY ($1::oid[])",
												   1, array_of_oids(defaults)));
	if (plan->owners && plan->object_ranges != NIL)
	{
		owners = append_column(owners, remote_exec(preflight->source,
												   "SELECT DISTINCT lomowner::regrole::text FROM pg_largeobject_metadata"));
		grantors = append_column(grantors, remote_exec(preflight->source,
													   "SELECT DISTINCT grantor::regrole"
													   " FROM pg_largeobject_metadata, "
													   "aclexplode(lomacl)"));
	}

	result = remote_query(preflight->target, roles_sql, 5, array_of_texts(owners), array_of_texts(grantors),
						  array_of_texts(defaults), array_of_texts(mentioned_roles(plan)),
						  has_set_option ? "SET" : "MEMBER");
	for (int row = 0; row < PQntuples(result); row++)
	{
		char *role = remote_text(result, row, 0);

		if (strcmp(PQgetvalue(result, row, 1), "missing") == 0)
			preflight_add_error(preflight, ERRCODE_UNDEFINED_OBJECT, role,
								psprintf("role %s does not exist on node \"%s\"", role, preflight->target->node->name),
								plan->owners ? "Create it there, " WITHOUT_OWNERS "." : "Create it there: a policy names it.");
		else
			preflight_add_error(preflight, ERRCODE_INSUFFICIENT_PRIVILEGE, role,
								psprintf("role \"%s\" cannot %s role %s on node \"%s\"",
										 PQgetvalue(result, row, 2), PQgetvalue(result, row, 1), role,
										 preflight->target->node->name),
								psprintf("Make it a member of that role%s, " WITHOUT_OWNERS ".",
										 has_set_option ? " with INHERIT and SET" : ""));
	}
}

/*
 * Only a superuser can create an object, or give one to a role, in a schema where
 * that role may not create it.  A schema's own grants come last, and do not help.
 */
static void
check_schemas(CopyPlan *plan)
{
	Preflight *preflight = plan->preflight;
	List *catalogs = NIL;
	List *oids = NIL;
	StringInfoData owners;
	PGresult *result;
	ListCell *cell;

	initStringInfo(&owners);
	foreach(cell, plan->entries)
	{
		DumpEntry *entry = lfirst(cell);

		if (!entry->create || !OidIsValid(entry->catalog) || entry->owner != NULL || entry->adopted)
			continue;
		catalogs = lappend_oid(catalogs, entry->catalog);
		oids = lappend_oid(oids, entry->oid);
		array_append_text(&owners, entry_owner_role(entry));
	}
	if (oids == NIL)
		return;

	result = remote_query(preflight->source,
						  "WITH made AS (SELECT catalog, owner, o.* FROM unnest($1::oid[], $2::oid[], $3::text[]) w(catalog, oid, owner),"
						  "  pg_identify_object(catalog, oid, 0) o)"
						  " SELECT array_agg(schema), array_agg(role), array_agg(schema_owner) FROM ("
						  "  SELECT DISTINCT m.schema, unnest(ARRAY[m.owner, NULL]), s.owner FROM made m"
						  "   LEFT JOIN made s ON s.catalog = 'pg_namespace'::regclass AND s.identity = m.schema"
						  "  WHERE m.schema IS NOT NULL) p(schema, role, schema_owner)",
						  3, array_of_oids(catalogs), array_of_oids(oids), array_finish(&owners));
	result = remote_query(preflight->target,
						  "SELECT DISTINCT schema, r::regrole::text FROM unnest($1::text[], $2::text[], $3::text[]) p(schema, role, schema_owner),"
						  "  to_regrole(coalesce(role, quote_ident(current_user))) r, to_regnamespace(schema) n"
						  " WHERE NOT current_setting('is_superuser')::bool AND r IS NOT NULL"
						  "  AND NOT coalesce(has_schema_privilege(r, n, 'CREATE'), false)"
						  "  AND NOT coalesce(pg_has_role(r, to_regrole(schema_owner), 'USAGE'), n IS NULL) ORDER BY 1, 2",
						  3, remote_text(result, 0, 0), remote_text(result, 0, 1), remote_text(result, 0, 2));
	for (int row = 0; row < PQntuples(result); row++)
		preflight_add_error(preflight, ERRCODE_INSUFFICIENT_PRIVILEGE, remote_text(result, row, 0),
							psprintf("role %s may not create objects in schema %s on node \"%s\"",
									 PQgetvalue(result, row, 1), PQgetvalue(result, row, 0), preflight->target->node->name),
							plan->owners ? "Grant it CREATE on that schema, which must exist first, " WITHOUT_OWNERS "."
										 : "Grant it CREATE on that schema.");
}

/* A role that was given tandem_meta has got this far without the privilege. */
static void
check_new_schemas(CopyPlan *plan)
{
	Remote *target = plan->preflight->target;
	ListCell *cell;

	foreach(cell, plan->entries)
	{
		DumpEntry *entry = lfirst(cell);

		if (entry->catalog != NamespaceRelationId || !entry->create || entry->exists)
			continue;
		if (!remote_bool(
				remote_exec(target, "SELECT has_database_privilege(current_database(), 'CREATE')"),
				0, 0))
			preflight_add_error(plan->preflight, ERRCODE_INSUFFICIENT_PRIVILEGE, entry_label(entry),
								psprintf("the role may not create %s on node \"%s\"",
										 entry_label(entry), target->node->name),
								"Grant it CREATE on the database.");
		return;
	}
}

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

/* initdb makes a collation for each locale that its machine has, and no dump holds those. */
static void
check_collations(CopyPlan *plan)
{
	Preflight *preflight = plan->preflight;
	PGresult *result;
	char *catalogs;
	char *oids;

	created_objects(plan, &catalogs, &oids);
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
						  "  WHERE to_regcollation(name) IS NULL",
						  1, PQgetvalue(result, 0, 0));
	for (int row = 0; row < PQntuples(result); row++)
		preflight_add_error(preflight, ERRCODE_UNDEFINED_OBJECT, remote_text(result, row, 0),
							psprintf("collation %s does not exist on node \"%s\"",
									 PQgetvalue(result, row, 0), preflight->target->node->name),
							"Install its locale on that server, and run "
							"pg_import_system_collations('pg_catalog').");
}

/* A table or a view comes with a type of its name. */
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
			entry->kind != RELKIND_SEQUENCE && remote_can_encode(preflight->target, entry->identity))
			names = lappend(names, entry->identity);
	}
	result = remote_query(preflight->target,
						  "SELECT name FROM unnest($1::text[]) name, parse_ident(name) "
						  "part, pg_type t"
						  " JOIN pg_namespace n ON n.oid = typnamespace"
						  " WHERE (nspname, typname) = (part[1]::name, part[2]::name)"
						  "  AND typisdefined"
						  "  AND typelem = 0",
						  1, array_of_texts(names));
	for (int row = 0; row < PQntuples(result); row++)
		preflight_add_error(
			preflight, ERRCODE_DUPLICATE_OBJECT, remote_text(result, row, 0),
			psprintf("%s cannot be created on node \"%s\", which has a type of that name",
					 PQgetvalue(result, row, 0), preflight->target->node->name),
			"Drop or rename that type.");
}

/* A key comes with an index of its name.  A table that was renamed on the target may have kept it. */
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
						  " WHERE (nspname, relname) IN (SELECT * FROM unnest($1::name[], $2::name[]))",
						  2, remote_text(result, 0, 0), remote_text(result, 0, 1));
	for (int row = 0; row < PQntuples(result); row++)
		preflight_add_error(
			preflight, ERRCODE_DUPLICATE_TABLE, remote_text(result, row, 0),
			psprintf("index %s cannot be created on node \"%s\", which has a relation of that name",
					 PQgetvalue(result, row, 0), preflight->target->node->name),
			"Drop or rename that relation.");
}

/*
 * A new foreign key needs a unique index on the table that it refers to, and the right to use it.
 */
static void
check_referenced_table(Preflight *preflight, const DumpEntry *key, const DumpEntry *table)
{
	PGresult *result = remote_query(preflight->source,
									"SELECT array_agg(attname) FROM pg_constraint k"
									"  JOIN pg_attribute"
									" ON attrelid = confrelid AND attnum = ANY (confkey)"
									" WHERE k.oid = $1::oid AND confrelid = $2::oid",
									2, int_text(key->oid), int_text(table->oid));

	if (PQgetisnull(result, 0, 0))
		return;
	result = remote_query(preflight->target,
						  "SELECT EXISTS (SELECT FROM pg_index WHERE indrelid = $1::oid"
						  "  AND indisunique"
						  "  AND indisvalid AND indpred IS NULL"
						  "  AND indnkeyatts = cardinality($2::name[])"
						  "  AND indkey[0:indnkeyatts - 1] <@ numbers), allowed"
						  " FROM (SELECT array_agg(attnum),"
						  "   bool_and(has_column_privilege(attrelid, attnum, 'REFERENCES'))"
						  "  FROM pg_attribute WHERE attrelid = $1::oid"
						  "  AND attname = ANY ($2::name[]))"
						  "  a(numbers, allowed)",
						  2, int_text(table->target_oid), PQgetvalue(result, 0, 0));
	if (!remote_bool(result, 0, 0))
		preflight_add_error(
			preflight, ERRCODE_INVALID_FOREIGN_KEY, entry_label(key),
			psprintf(
				"%s cannot be created: table %s on node \"%s\" lacks the key that it refers to",
				entry_label(key), table->identity, preflight->target->node->name),
			"Add that primary key or unique constraint there.");
	else if (!remote_bool(result, 0, 1))
		preflight_add_error(
			preflight, ERRCODE_INSUFFICIENT_PRIVILEGE, entry_label(key),
			psprintf("%s cannot be created: the role may not refer to table %s on node \"%s\"",
					 entry_label(key), table->identity, preflight->target->node->name),
			"Grant it REFERENCES on that table.");
}

/*
 * Check what the new tables need of the tables that are there: to refer to them, or to join them.
 */
static void
check_existing_relatives(CopyPlan *plan)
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

			if (!table->exists || table->catalog != RelationRelationId ||
				(table->kind != RELKIND_RELATION && table->kind != RELKIND_PARTITIONED_TABLE))
				continue;
			if (entry->catalog == ConstraintRelationId && entry->kind == CONSTRAINT_FOREIGN)
				check_referenced_table(preflight, entry, table);
			else if (strstr(entry->heading, "; Type: TABLE ATTACH; ") != NULL ||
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
 * Money is printed in the source's locale when pg_dump goes through a pooler, and would be
 * misread.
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

/* Where an object is stored changes nothing about it, so a missing tablespace is no error. */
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
			usable = append_column(list_make1("''"),
								   remote_exec(plan->preflight->target,
											   "SELECT quote_ident(spcname) FROM pg_tablespace"
											   " WHERE has_tablespace_privilege(oid, 'CREATE')"));
		if (!list_has_text(usable, entry->tablespace))
		{
			missing = append_unique_text(missing, entry->tablespace);
			entry->tablespace = "''";
		}
	}
	foreach(cell, missing)
		preflight_add_warning(plan->preflight, lfirst(cell),
							  psprintf("tablespace %s cannot be used on node \"%s\", so its objects go to the default one",
									   (char *) lfirst(cell), plan->preflight->target->node->name),
							  "Create it there first, to keep them apart.");
}

static void
check_spelling(CopyPlan *plan)
{
	ListCell *cell;

	foreach(cell, plan->entries)
	{
		DumpEntry *entry = lfirst(cell);

		if (entry->create)
			(void) preflight_check_encoding(plan->preflight, entry_label(entry), join_text(entry->statements, ";"));
	}
}

void
schema_check_needs(CopyPlan *plan)
{
	check_spelling(plan);
	check_roles(plan);
	check_schemas(plan);
	check_extensions(plan);
	check_tablespaces(plan);
	if (plan->entries == NIL)
		return;
	check_new_schemas(plan);
	check_collations(plan);
	check_type_names(plan);
	check_key_names(plan);
	check_existing_relatives(plan);
	check_money(plan);
}

/*-------------------------------------------------------------------------
 * needs.c
 *	  Check that the target has what the schema needs from outside the database.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_extension.h"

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

/* The roles in the policies and grants of what is to be created. */
static List *
mentioned_roles(CopyPlan *plan)
{
	List *catalogs = NIL;
	List *oids = NIL;
	ListCell *cell;

	foreach(cell, plan->entries)
	{
		DumpEntry *entry = lfirst(cell);

		if (entry->create && OidIsValid(entry->catalog))
		{
			catalogs = lappend_oid(catalogs, entry->catalog);
			oids = lappend_oid(oids, entry->oid);
		}
	}
	return append_column(
		NIL, remote_query(plan->preflight->source,
						  "SELECT DISTINCT refobjid::regrole::text FROM pg_shdepend"
						  " WHERE dbid = (SELECT oid FROM pg_database WHERE datname = current_database())"
						  "  AND (deptype = 'r' OR ($3 AND (deptype = 'a' OR classid = 'pg_default_acl'::regclass)))"
						  "  AND ((classid, objid) IN (SELECT * FROM unnest($1::oid[], $2::oid[]))"
						  "   OR ($4 AND classid = 'pg_largeobject'::regclass)"
						  "   OR ($5 AND classid = 'pg_namespace'::regclass AND objid = to_regnamespace('public')))",
						  5, array_of_oids(catalogs), array_of_oids(oids), bool_text(plan->owners),
						  bool_text(plan->object_ranges != NIL), bool_text(plan->preflight->selection->whole)));
}

static void
check_roles(CopyPlan *plan)
{
	Preflight *preflight = plan->preflight;
	List *owners = NIL;
	PGresult *result;
	ListCell *cell;

	foreach(cell, plan->entries)
	{
		DumpEntry *entry = lfirst(cell);
		char *role = entry->create && !entry->exists ? entry_owner_role(entry) : NULL;

		if (role != NULL)
			owners = append_unique_text(owners, role);
	}
	if (plan->owners && plan->object_ranges != NIL)
		owners = append_column(owners, remote_exec(preflight->source,
												   "SELECT DISTINCT lomowner::regrole::text FROM pg_largeobject_metadata"));

	result = remote_query(preflight->target,
						  "SELECT name, to_regrole(name) IS NULL, current_user FROM (SELECT DISTINCT unnest($1::text[] || $2::text[])) r(name)"
						  " WHERE to_regrole(name) IS NULL OR (name = ANY ($1) AND NOT pg_has_role(to_regrole(name), 'USAGE'))"
						  " ORDER BY name",
						  2, array_text(owners), array_text(mentioned_roles(plan)));
	for (int row = 0; row < PQntuples(result); row++)
	{
		char *role = remote_text(result, row, 0);

		if (remote_bool(result, row, 1))
			preflight_error(preflight, ERRCODE_UNDEFINED_OBJECT, role,
							psprintf("role %s does not exist on node \"%s\"", role, preflight->target->node->name),
							plan->owners ? "Create it there, " WITHOUT_OWNERS "." : "Create it there: a policy names it.");
		else
			preflight_error(preflight, ERRCODE_INSUFFICIENT_PRIVILEGE, role,
							psprintf("role \"%s\" cannot give objects to role %s on node \"%s\"",
									 PQgetvalue(result, row, 2), role, preflight->target->node->name),
							"Make it a member of that role, " WITHOUT_OWNERS ".");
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

		if (!entry->create || !OidIsValid(entry->catalog) || entry->owner != NULL)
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
		preflight_error(preflight, ERRCODE_INSUFFICIENT_PRIVILEGE, remote_text(result, row, 0),
						psprintf("role %s may not create objects in schema %s on node \"%s\"",
								 PQgetvalue(result, row, 1), PQgetvalue(result, row, 0), preflight->target->node->name),
						plan->owners ? "Grant it CREATE on that schema, which must exist first, " WITHOUT_OWNERS "."
									 : "Grant it CREATE on that schema.");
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

		if (entry->create && entry->catalog == ExtensionRelationId)
			extensions = lappend(extensions, entry->identity);
	}
	if (extensions == NIL)
		return;

	result = remote_query(preflight->target,
						  "SELECT w.name, a.name IS NULL FROM unnest($1::text[]) w(name)"
						  " LEFT JOIN pg_available_extensions a ON quote_ident(a.name) = w.name"
						  " WHERE a.name IS NULL OR CASE WHEN current_setting('is_superuser')::bool THEN false ELSE"
						  "  (SELECT superuser AND NOT trusted FROM pg_available_extension_versions v"
						  "   WHERE (v.name, v.version) = (a.name, a.default_version)) END",
						  1, array_text(extensions));
	for (int row = 0; row < PQntuples(result); row++)
	{
		char *name = remote_text(result, row, 0);

		/* A managed service may let its administrator create what PostgreSQL would not. */
		if (!remote_bool(result, row, 1))
			preflight_warning(preflight, name,
							  psprintf("creating extension %s on node \"%s\" may take a superuser", name, preflight->target->node->name),
							  "Have it created there first.");
		else
			preflight_error(preflight, ERRCODE_FEATURE_NOT_SUPPORTED, name,
							psprintf("extension %s is not available on node \"%s\"", name, preflight->target->node->name),
							"Install its package on that server, or select tables that do not need it.");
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
		preflight_warning(plan->preflight, lfirst(cell),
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
			(void) preflight_check_spelling(plan->preflight, entry_label(entry), join_text(entry->statements, ";"));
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
}

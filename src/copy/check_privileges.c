/*-------------------------------------------------------------------------
 * check_privileges.c
 *	  Check that the target has the roles that the schema names, and that the node's user may create
 *	  the objects and give them away.
 *
 * Roles belong to the server and not to the database, so no dump brings them.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_default_acl.h"
#include "catalog/pg_namespace.h"

#include "apply/apply.h"
#include "base/text.h"
#include "copy/check.h"

#define WITHOUT_OWNERS "or pass owners => false to leave out ownership and grants"

/* May the role create a table in schema tandem_meta or, if that is missing, create the schema? */
static const char may_create_markers_sql[] =
	"SELECT coalesce(has_schema_privilege(to_regnamespace('" META_SCHEMA "')::oid, 'CREATE'),"
	" has_database_privilege(current_database(), 'CREATE')), current_user";

/* Check that the role may create the job's marker table. */
void
copy_check_may_create_markers(CopyPlan *plan)
{
	Remote *target = plan->preflight->target;
	PGresult *result = remote_exec(target, may_create_markers_sql);

	if (!remote_bool(result, 0, 0))
		preflight_add_error(plan->preflight, ERRCODE_INSUFFICIENT_PRIVILEGE, META_SCHEMA,
							psprintf("role \"%s\" may not create a table in schema tandem_meta "
									 "on node \"%s\"",
									 PQgetvalue(result, 0, 1), target->node->name),
							"A copy records its progress there. Grant CREATE on the database, "
							"or USAGE and CREATE on that schema if it exists.");
}

/* Add the first column of a result to a list of strings, skipping those that the list has. */
static List *
append_column(List *strings, const PGresult *result)
{
	for (int row = 0; row < PQntuples(result); row++)
		if (!list_has_text(strings, PQgetvalue(result, row, 0)))
			strings = lappend(strings, remote_text(result, row, 0));
	return strings;
}

/*
 * The roles that the objects $1 and $2 name in their policies and, if $3, in their privileges.
 * Large objects count too if $4, and schema "public" if $5.
 */
static const char mentioned_roles_sql[] =
	"SELECT DISTINCT refobjid::regrole::text FROM pg_shdepend"
	" WHERE dbid = (SELECT oid FROM pg_database WHERE datname = current_database())"
	"  AND (deptype = 'r' OR ($3 AND (deptype = 'a' OR classid = 'pg_default_acl'::regclass)))"
	"  AND ((classid, objid) IN (SELECT * FROM unnest($1::oid[], $2::oid[]))"
	"   OR ($4 AND classid = 'pg_largeobject'::regclass)"
	"   OR ($5 AND classid = 'pg_namespace'::regclass AND objid = to_regnamespace('public')))";

/*
 * Return the roles that are named by the policies of what is to be created and, if owners are
 * copied, by its grants and default privileges.
 */
static List *
mentioned_roles(CopyPlan *plan)
{
	PGresult *result;
	char *catalogs;
	char *oids;

	copy_plan_created_objects(plan, &catalogs, &oids);
	result = remote_query(plan->preflight->source, mentioned_roles_sql, 5, catalogs, oids,
						  bool_text(plan->owners), bool_text(plan->object_ranges != NIL),
						  bool_text(plan->preflight->selection->whole));
	return append_column(NIL, result);
}

/*
 * Those of the roles $1 to $4 that are missing, or that the user cannot give objects to ($1), pass
 * grants on as ($2) or set default privileges for ($3).  The roles $4 only have to exist.  $5 is
 * the privilege that SET ROLE requires.  The column "use" says what is wrong.
 */
static const char roles_sql[] =
	"SELECT name, use, current_user FROM (SELECT name, CASE WHEN r IS NULL THEN 'missing'"
	"  WHEN name = ANY ($1) AND NOT (pg_has_role(r, 'USAGE') AND pg_has_role(r, $5))"
	"   THEN 'give objects to'"
	"  WHEN name = ANY ($2) AND NOT pg_has_role(session_user, r, $5) THEN 'pass grants on as'"
	"  WHEN name = ANY ($3) AND NOT pg_has_role(r, 'USAGE') THEN 'set default privileges for' END"
	" FROM (SELECT DISTINCT unnest($1::text[] || $2::text[] || $3::text[] || $4::text[])) n(name),"
	"  to_regrole(name) r) u(name, use) WHERE use IS NOT NULL ORDER BY name";

/* Add an error for each role that the target lacks, or that the node's user cannot act for. */
void
copy_check_roles(CopyPlan *plan)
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
		if ((role = entry_owner_role(entry)) != NULL && !list_has_text(owners, role))
			owners = lappend(owners, role);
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
												   "SELECT DISTINCT lomowner::regrole::text"
												   " FROM pg_largeobject_metadata"));
		grantors = append_column(grantors, remote_exec(preflight->source,
													   "SELECT DISTINCT grantor::regrole"
													   " FROM pg_largeobject_metadata,"
													   "  aclexplode(lomacl)"));
	}

	result = remote_query(preflight->target, roles_sql, 5, array_of_texts(owners),
						  array_of_texts(grantors), array_of_texts(defaults),
						  array_of_texts(mentioned_roles(plan)), has_set_option ? "SET" : "MEMBER");
	for (int row = 0; row < PQntuples(result); row++)
	{
		char *role = remote_text(result, row, 0);

		if (strcmp(PQgetvalue(result, row, 1), "missing") == 0)
			preflight_add_error(preflight, ERRCODE_UNDEFINED_OBJECT, role,
								psprintf("role %s does not exist on node \"%s\"", role,
										 preflight->target->node->name),
								plan->owners ? "Create it there, " WITHOUT_OWNERS "."
											 : "Create it there: a policy names it.");
		else
			preflight_add_error(preflight, ERRCODE_INSUFFICIENT_PRIVILEGE, role,
								psprintf("role \"%s\" cannot %s role %s on node \"%s\"",
										 PQgetvalue(result, row, 2), PQgetvalue(result, row, 1),
										 role, preflight->target->node->name),
								psprintf("Make it a member of that role%s, " WITHOUT_OWNERS ".",
										 has_set_option ? " with INHERIT and SET" : ""));
	}
}

/*
 * For the new objects $1 and $2 with the owners $3, three parallel arrays: a schema, a role that
 * needs CREATE on it, and the schema's owner if the schema is new too.  A null role stands for the
 * node's user.
 */
static const char schema_users_sql[] =
	"WITH made AS (SELECT catalog, owner, o.*"
	"  FROM unnest($1::oid[], $2::oid[], $3::text[]) w(catalog, oid, owner),"
	"   pg_identify_object(catalog, oid, 0) o)"
	" SELECT array_agg(schema), array_agg(role), array_agg(schema_owner) FROM ("
	"  SELECT DISTINCT m.schema, unnest(ARRAY[m.owner, NULL]), s.owner FROM made m"
	"   LEFT JOIN made s ON s.catalog = 'pg_namespace'::regclass AND s.identity = m.schema"
	"  WHERE m.schema IS NOT NULL) p(schema, role, schema_owner)";

/* Of the arrays from schema_users_sql, the schemas and roles that lack CREATE on the target. */
static const char denied_schemas_sql[] =
	"SELECT DISTINCT schema, r::regrole::text"
	" FROM unnest($1::text[], $2::text[], $3::text[]) p(schema, role, schema_owner),"
	"  to_regrole(coalesce(role, quote_ident(current_user))) r, to_regnamespace(schema) n"
	" WHERE NOT current_setting('is_superuser')::bool AND r IS NOT NULL"
	"  AND NOT coalesce(has_schema_privilege(r, n, 'CREATE'), false)"
	"  AND NOT coalesce(pg_has_role(r, to_regrole(schema_owner), 'USAGE'), n IS NULL)"
	" ORDER BY 1, 2";

/*
 * Check that the node's user, and each new object's owner, may create objects in its schema.
 *
 * Only a superuser can create an object, or give one to a role, in a schema where that role lacks
 * CREATE.  The schema's own grants do not help, because they are copied last.
 */
void
copy_check_schema_privileges(CopyPlan *plan)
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

	result = remote_query(preflight->source, schema_users_sql, 3, array_of_oids(catalogs),
						  array_of_oids(oids), array_finish(&owners));
	result = remote_query(preflight->target, denied_schemas_sql, 3, remote_text(result, 0, 0),
						  remote_text(result, 0, 1), remote_text(result, 0, 2));
	for (int row = 0; row < PQntuples(result); row++)
		preflight_add_error(preflight, ERRCODE_INSUFFICIENT_PRIVILEGE, remote_text(result, row, 0),
							psprintf("role %s may not create objects in schema %s on node \"%s\"",
									 PQgetvalue(result, row, 1), PQgetvalue(result, row, 0),
									 preflight->target->node->name),
							plan->owners ? "Grant it CREATE on that schema, "
										   "which must exist first, " WITHOUT_OWNERS "."
										 : "Grant it CREATE on that schema.");
}

/*
 * If the copy creates a schema, check that the role has CREATE on the database.  A role that was
 * granted schema tandem_meta passes copy_check_may_create_markers() without it.
 */
void
copy_check_may_create_schemas(CopyPlan *plan)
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

/*-------------------------------------------------------------------------
 * grants.c
 *	  Look after the privileges that the statements of a dump would not get right.
 *
 * A dump grants and revokes from what a new object has in a new database.  An object that the
 * target has already gets none of that, and one that is made under default privileges starts
 * otherwise.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_class.h"
#include "catalog/pg_default_acl.h"
#include "catalog/pg_namespace.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_type.h"

#include "base/text.h"
#include "copy/copy.h"

/*
 * For the objects $1 and $2, in order, a label for each thing that decides who may use them.  What
 * versions differ on in the schema "public" is not one.  Plain tables are left to existing.c.
 */
static const char privileges_sql[] =
	"SELECT DISTINCT position, label FROM unnest($1::oid[], $2::oid[]) WITH ORDINALITY"
	"  w(catalog, oid, position) JOIN ("
	"  SELECT tableoid, oid, nspowner, nspacl, 'n'::\"char\", nspname = 'public' FROM pg_namespace"
	"  UNION ALL SELECT tableoid, oid, relowner, relacl,"
	"   CASE relkind WHEN 'S' THEN 's' ELSE 'r' END::\"char\", false FROM pg_class"
	"   WHERE relkind IN ('S', 'v', 'm', 'f', 'p')"
	"  UNION ALL SELECT tableoid, oid, proowner, proacl, 'f', false FROM pg_proc"
	"  UNION ALL SELECT tableoid, oid, typowner, typacl, 'T', false FROM pg_type"
	"  UNION ALL SELECT tableoid, oid, fdwowner, fdwacl, 'F', false FROM pg_foreign_data_wrapper"
	"  UNION ALL SELECT tableoid, oid, srvowner, srvacl, 'S', false FROM pg_foreign_server"
	" ) o(catalog, oid, owner, acl, kind, is_public) USING (catalog, oid), LATERAL ("
	"  SELECT format('%s for %s', privilege_type,"
	"    coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC'))"
	"   FROM aclexplode(coalesce(acl, acldefault(kind, owner)))"
	"   WHERE grantee <> owner AND NOT (is_public AND grantee = 0 AND privilege_type = 'CREATE')"
	"  UNION ALL SELECT format('the revocation of %s from PUBLIC', privilege_type)"
	"   FROM aclexplode(acldefault(kind, owner)) WHERE grantee = 0 AND acl IS NOT NULL"
	"    AND NOT EXISTS (SELECT FROM aclexplode(acl) WHERE grantee = 0)"
	"  UNION ALL SELECT format('ownership by %I', rolname) FROM pg_roles r"
	"   WHERE r.oid = owner AND (NOT $3 OR (NOT rolsuper AND rolname <> 'pg_database_owner'))"
	" ) l(label) ORDER BY 1, 2";

/*
 * How default privileges change a new object: for which role, kind and schema, which privilege of
 * whom, and whether they add it or take it away.
 */
static const char defaults_sql[] =
	"SELECT pg_get_userbyid(defaclrole), defaclobjtype, nspname, privilege_type,"
	"  CASE WHEN grantee <> 0 THEN pg_get_userbyid(grantee) END, adds, current_user"
	" FROM pg_default_acl LEFT JOIN pg_namespace n ON n.oid = defaclnamespace, LATERAL ("
	"  SELECT privilege_type, grantee, true FROM aclexplode(defaclacl)"
	"   WHERE grantee <> defaclrole AND (grantee <> 0 OR defaclobjtype NOT IN ('f', 'T'))"
	"  UNION ALL SELECT CASE defaclobjtype WHEN 'f' THEN 'EXECUTE' ELSE 'USAGE' END, 0, false"
	"   WHERE defaclobjtype IN ('f', 'T') AND defaclnamespace = 0"
	"    AND NOT EXISTS (SELECT FROM aclexplode(defaclacl) WHERE grantee = 0)"
	" ) c(privilege_type, grantee, adds)";

enum
{
	DEFAULT_ROLE,
	DEFAULT_KIND,
	DEFAULT_SCHEMA,
	DEFAULT_PRIVILEGE,
	DEFAULT_GRANTEE,
	DEFAULT_ADDS,
	DEFAULT_CURRENT_USER
};

/* Objects that both nodes have, in lists of one length. */
typedef struct Namesakes
{
	List *labels;
	List *catalogs;
	List *source_oids;
	List *target_oids;
} Namesakes;

static void
add_namesake(Namesakes *namesakes, char *label, Oid catalog, Oid source_oid, Oid target_oid)
{
	namesakes->labels = lappend(namesakes->labels, label);
	namesakes->catalogs = lappend_oid(namesakes->catalogs, catalog);
	namesakes->source_oids = lappend_oid(namesakes->source_oids, source_oid);
	namesakes->target_oids = lappend_oid(namesakes->target_oids, target_oid);
}

/*
 * Without a dump, all tables are there, and their schemas are the only other objects that we know.
 */
static void
add_schemas_of_tables(Preflight *preflight, Namesakes *namesakes)
{
	PGresult *ours = remote_query(preflight->source,
								  "SELECT array_agg(oid), array_agg(nspname) FROM pg_namespace"
								  "  WHERE oid IN"
								  " (SELECT relnamespace FROM unnest($1::oid[]) oid"
								  "  JOIN pg_class USING (oid))",
								  1, tables_oid_array(preflight->selection->tables));
	PGresult *both = remote_query(preflight->target,
								  "SELECT format('schema %I', nspname), ours, oid FROM pg_namespace"
								  " JOIN unnest($1::oid[], $2::name[]) w(ours, nspname) "
								  "USING (nspname)",
								  2, remote_text(ours, 0, 0), remote_text(ours, 0, 1));

	for (int row = 0; row < PQntuples(both); row++)
		add_namesake(namesakes, remote_text(both, row, 0), NamespaceRelationId,
					 remote_int(both, row, 1), remote_int(both, row, 2));
}

/* An object that is there keeps its owner and privileges, so say which it will go without. */
void
grants_check_existing(CopyPlan *plan)
{
	Preflight *preflight = plan->preflight;
	Namesakes namesakes = {NIL};
	PGresult *ours;
	PGresult *theirs;
	ListCell *cell;
	int row = 0;
	int other = 0;

	if (plan->entries == NIL)
		add_schemas_of_tables(preflight, &namesakes);
	foreach(cell, plan->entries)
	{
		DumpEntry *entry = lfirst(cell);

		if (entry->exists && entry->wanted && !entry->left_out && !entry->create &&
			!entry->adopted &&
			!(entry->catalog == NamespaceRelationId && entry->oid == PG_PUBLIC_NAMESPACE &&
			  preflight->selection->whole))
			add_namesake(&namesakes, entry_label(entry), entry->catalog, entry->oid,
						 entry->target_oid);
	}
	if (namesakes.labels == NIL)
		return;

	ours = remote_query(preflight->source, privileges_sql, 3, array_of_oids(namesakes.catalogs),
						array_of_oids(namesakes.source_oids), "true");
	theirs = remote_query(preflight->target, privileges_sql, 3, array_of_oids(namesakes.catalogs),
						  array_of_oids(namesakes.target_oids), "false");
	foreach(cell, namesakes.labels)
	{
		int position = foreach_current_index(cell) + 1;
		List *known = NIL;
		List *lacking = NIL;

		for (; other < PQntuples(theirs) && remote_int(theirs, other, 0) == position; other++)
			known = lappend(known, PQgetvalue(theirs, other, 1));
		for (; row < PQntuples(ours) && remote_int(ours, row, 0) == position; row++)
			if (!labels_include(known, PQgetvalue(ours, row, 1)))
				lacking = lappend(lacking, PQgetvalue(ours, row, 1));
		if (lacking != NIL)
			preflight_add_warning(preflight, lfirst(cell),
								  psprintf("%s on node \"%s\" keeps its privileges, which lack %s",
										   (char *) lfirst(cell), preflight->target->node->name,
										   join_text(lacking, ", ")),
								  "Change them there, or drop the object so that the copy creates it.");
	}
}

/*
 * The kind that pg_default_acl has for an entry's object, or zero; *word is what REVOKE calls it.
 */
static char
default_kind(const DumpEntry *entry, const char **word)
{
	switch (entry->catalog)
	{
		case RelationRelationId:
			if (entry_is_index(entry))
				return '\0';
			*word = entry->kind == RELKIND_SEQUENCE || entry->kind == 'N' ? "SEQUENCE" : "TABLE";
			return **word == 'S' ? DEFACLOBJ_SEQUENCE : DEFACLOBJ_RELATION;
		case ProcedureRelationId:
			*word = "ROUTINE";
			return DEFACLOBJ_FUNCTION;
		case TypeRelationId:
			*word = "TYPE";
			return DEFACLOBJ_TYPE;
		case NamespaceRelationId:
			*word = "SCHEMA";
			return DEFACLOBJ_NAMESPACE;
		default:
			return '\0';
	}
}

static bool
has_same_default(const PGresult *defaults, const PGresult *other, int other_row)
{
	for (int row = 0; row < PQntuples(defaults); row++)
	{
		int field = DEFAULT_ROLE;

		while (field <= DEFAULT_ADDS &&
			   strcmp(PQgetvalue(defaults, row, field), PQgetvalue(other, other_row, field)) == 0)
			field++;
		if (field > DEFAULT_ADDS)
			return true;
	}
	return false;
}

static char *
shown_name(const PGresult *defaults, int row, int field)
{
	if (PQgetisnull(defaults, row, field))
		return NULL;
	return names_for_show(sql_name(PQgetvalue(defaults, row, field)));
}

/* Undo one of the target's default privileges on each new object, as soon as it is made. */
static void
undo_default(CopyPlan *plan, const PGresult *defaults, int row)
{
	const char *role = shown_name(defaults, row, DEFAULT_ROLE);
	const char *user = shown_name(defaults, row, DEFAULT_CURRENT_USER);
	const char *schema = shown_name(defaults, row, DEFAULT_SCHEMA);
	const char *grantee = remote_text(defaults, row, DEFAULT_GRANTEE);
	bool adds = remote_bool(defaults, row, DEFAULT_ADDS);
	ListCell *cell;

	foreach(cell, plan->entries)
	{
		DumpEntry *entry = lfirst(cell);
		const char *creator = NULL;
		const char *word = NULL;

		if (!entry->create || entry->exists || entry->sql == NULL ||
			default_kind(entry, &word) != *PQgetvalue(defaults, row, DEFAULT_KIND) ||
			(schema != NULL && (entry->schema == NULL || strcmp(schema, entry->schema) != 0)))
			continue;

		/* An identity column's sequence is made in the name of its table's owner. */
		if (entry->kind == 'N' && entry->owner != NULL)
			creator = entry_owner_role(entry->owner);
		if (strcmp(role, creator != NULL ? creator : user) != 0)
			continue;

		/* This goes before OWNER TO, as the grantee may be the new owner. */
		entry->statements = list_insert_nth(
			entry->statements, list_length(entry->statements) - (entry_owner_role(entry) != NULL),
			psprintf("%s %s ON %s %s %s %s", adds ? "REVOKE" : "GRANT",
					 PQgetvalue(defaults, row, DEFAULT_PRIVILEGE), word, entry->sql,
					 adds ? "FROM" : "TO", grantee != NULL ? sql_name(grantee) : "PUBLIC"));
	}
}

/*
 * An earlier copy gave the target the source's default privileges.  They would give an object that
 * is copied now what was revoked from it on the source, or never granted.  Those that only the
 * target has are its administrator's choice, and apply as they would to a restored dump.
 */
void
grants_undo_defaults(CopyPlan *plan)
{
	PGresult *theirs;
	PGresult *ours;

	if (plan->entries == NIL)
		return;
	theirs = remote_exec(plan->preflight->target, defaults_sql);
	if (PQntuples(theirs) == 0)
		return;
	ours = remote_exec(plan->preflight->source, defaults_sql);
	for (int row = 0; row < PQntuples(theirs); row++)
		if (has_same_default(ours, theirs, row))
			undo_default(plan, theirs, row);
}

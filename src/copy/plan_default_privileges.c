/*-------------------------------------------------------------------------
 * plan_default_privileges.c
 *	  Keep the target's default privileges from changing the grants of copied objects.
 *
 * A dump grants and revokes relative to what a new object has in a new database.  An object that is
 * created under default privileges starts out differently, so we add statements that take it back
 * to that starting point.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_class.h"
#include "catalog/pg_default_acl.h"
#include "catalog/pg_namespace.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_type.h"

#include "base/text.h"
#include "copy/plan.h"

/* How default privileges change a new object, with the columns that are listed below. */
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
	DEFAULT_ROLE,	/* applies to objects that this role creates */
	DEFAULT_KIND,	/* defaclobjtype */
	DEFAULT_SCHEMA, /* null for any */
	DEFAULT_PRIVILEGE,
	DEFAULT_GRANTEE, /* null for PUBLIC */
	DEFAULT_ADDS,	 /* is the privilege added, and not taken away? */
	DEFAULT_CURRENT_USER
};

/*
 * Return the kind that pg_default_acl uses for an entry's object, and set *word to what GRANT calls
 * it.  Return zero if default privileges do not apply to it.
 */
static char
default_kind(const DumpEntry *entry, const char **word)
{
	switch (entry->catalog)
	{
		case RelationRelationId:
			if (entry_is_index(entry))
				return '\0';
			*word = entry->kind == RELKIND_SEQUENCE || entry->kind == KIND_IDENTITY_SEQUENCE
						? "SEQUENCE"
						: "TABLE";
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

/* Does one result of defaults_sql have the given row of another? */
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

/* Return a name from defaults_sql, quoted as a DumpEntry's names are; NULL if it is null. */
static char *
quoted_name(const PGresult *defaults, int row, int field)
{
	if (PQgetisnull(defaults, row, field))
		return NULL;
	return strip_needless_quotes(sql_name(PQgetvalue(defaults, row, field)));
}

/* Give each new object that a row of defaults_sql applies to a statement that undoes it. */
static void
undo_default(CopyPlan *plan, const PGresult *defaults, int row)
{
	const char *role = quoted_name(defaults, row, DEFAULT_ROLE);
	const char *user = quoted_name(defaults, row, DEFAULT_CURRENT_USER);
	const char *schema = quoted_name(defaults, row, DEFAULT_SCHEMA);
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

		/* An identity column's sequence is created in the name of its table's owner. */
		if (entry->kind == KIND_IDENTITY_SEQUENCE && entry->owner != NULL)
			creator = entry_owner_role(entry->owner);
		if (strcmp(role, creator != NULL ? creator : user) != 0)
			continue;

		/* The statement goes before OWNER TO, because the grantee may be the new owner. */
		entry->statements = list_insert_nth(
			entry->statements, list_length(entry->statements) - (entry_owner_role(entry) != NULL),
			psprintf("%s %s ON %s %s %s %s", adds ? "REVOKE" : "GRANT",
					 PQgetvalue(defaults, row, DEFAULT_PRIVILEGE), word, entry->sql,
					 adds ? "FROM" : "TO", grantee != NULL ? sql_name(grantee) : "PUBLIC"));
	}
}

/*
 * Undo, for the objects that the copy creates, the default privileges that both nodes have.
 *
 * An earlier copy will have brought those from the source.  They would give an object that is
 * copied now what was revoked from it on the source, or never granted.  Default privileges that
 * only the target has are its administrator's choice, and apply as they would to a restored dump.
 */
void
copy_plan_default_privileges(CopyPlan *plan)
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

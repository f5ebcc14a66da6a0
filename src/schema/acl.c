/*-------------------------------------------------------------------------
 * acl.c
 *	  Parse, subtract and print access control lists.
 *
 * The server's own functions would not do, because the roles are another server's, and that may
 * know privileges which this one does not.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "schema/acl.h"
#include "schema/sql_text.h"

/* A privilege's bit in a Grant is its position in these. */
static const char privilege_letters[] = "rawdDxtmXUC";
static const char *const privilege_names[] = {
	"SELECT", "INSERT", "UPDATE", "DELETE", "TRUNCATE", "REFERENCES",
	"TRIGGER", "MAINTAIN", "EXECUTE", "USAGE", "CREATE"};

/* Return the bit for a letter of an ACL. */
static uint32
privilege_bit(char letter)
{
	const char *found = strchr(privilege_letters, letter);

	if (found == NULL)
		elog(ERROR, "unrecognized privilege \"%c\"", letter);
	return 1U << (found - privilege_letters);
}

/* Read a role's name from an item at *c, and advance that.  Returns NULL for the owner. */
static const char *
parse_role(const char **c, const char *owner)
{
	char *role = palloc(strlen(*c) + 1);
	char *out = role;
	bool quoted = false;

	for (; **c != '\0' && (quoted || **c != '='); (*c)++)
	{
		if (**c != '"')
			*out++ = **c;
		else if (quoted && (*c)[1] == '"')
			*out++ = *(*c)++;
		else
			quoted = !quoted;
	}
	*out = '\0';
	return texts_equal(role, owner) ? NULL : role;
}

/* Parse an item of the form grantee=privileges/grantor. */
static Grant
parse_item(const char *c, const char *owner)
{
	Grant grant = {.grantee = parse_role(&c, owner)};

	for (c += *c == '='; *c != '\0' && *c != '/'; c++)
	{
		if (*c == '*')
			grant.options |= privilege_bit(c[-1]);
		else
			grant.privileges |= privilege_bit(*c);
	}
	c += *c == '/';
	grant.grantor = parse_role(&c, owner);
	return grant;
}

/*
 * Return the privileges of an item that the two nodes' versions do not let us compare.  MAINTAIN
 * came with 17, and from 15 on, schema "public" is no longer open to everybody.
 */
static uint32
ignored_privileges(const SchemaDiff *diff, const SchemaObject *object, const Grant *grant)
{
	if (object->kind == KIND_MEMBER && grant->grantee == NULL)
		return PG_UINT32_MAX;
	if (object->kind == KIND_SCHEMA && strcmp(object->name, "public") == 0 &&
		texts_equal(grant->grantee, "") && diff_spans_version(diff, 150000))
		return privilege_bit('C');
	return diff_spans_version(diff, 170000) ? privilege_bit('m') : 0;
}

/* Parse the text of an object's ACL, which may be NULL, given the owner that it was printed for. */
List *
acl_parse(const SchemaDiff *diff, const SchemaObject *object, const char *acl, const char *owner)
{
	List *grants = NIL;
	ListCell *cell;

	foreach(cell, array_parse(acl))
	{
		Grant grant = parse_item(lfirst(cell), owner);

		grant.privileges &= ~ignored_privileges(diff, object, &grant);
		grant.options &= grant.privileges;
		if (grant.privileges != 0)
			grants = acl_add(grants, &grant);
	}
	return grants;
}

/* Return the owner that counts for an object's ACL.  A column's is that of its relation. */
const char *
acl_owner(const SchemaObject *object)
{
	if (object->kind == KIND_COLUMN || object->kind == KIND_ATTRIBUTE)
		object = object->parent;
	return object_get(object, PROP_OWNER);
}

/* Parse an object's PROP_ACL or PROP_INITIAL_ACL. */
List *
acl_of(const SchemaDiff *diff, const SchemaObject *object, Property property)
{
	return acl_parse(diff, object, object_get(object, property), acl_owner(object));
}

/* Is it plain, without parsing, that two objects have the same privileges? */
bool
acl_texts_equal(const SchemaObject *a, const SchemaObject *b)
{
	return texts_equal(object_get(a, PROP_ACL), object_get(b, PROP_ACL)) &&
		   (!object_has(a, PROP_ACL) || texts_equal(acl_owner(a), acl_owner(b)));
}

/* Return the item that has the same grantee and grantor as another, or NULL. */
Grant *
acl_find(List *acl, const Grant *like)
{
	ListCell *cell;

	foreach(cell, acl)
	{
		Grant *grant = lfirst(cell);

		if (texts_equal(grant->grantee, like->grantee) &&
			texts_equal(grant->grantor, like->grantor))
			return grant;
	}
	return NULL;
}

/* Add the privileges of a grant to a list, as GRANT would.  The grant is copied. */
List *
acl_add(List *acl, const Grant *grant)
{
	Grant *item = acl_find(acl, grant);

	if (item == NULL)
	{
		item = palloc(sizeof(Grant));
		*item = *grant;
		return lappend(acl, item);
	}
	item->privileges |= grant->privileges;
	item->options |= grant->options;
	return acl;
}

/* Return what one list has and another lacks.  An item may be left with grant options alone. */
List *
acl_subtract(List *acl, List *other)
{
	List *rest = NIL;
	ListCell *cell;

	foreach(cell, acl)
	{
		Grant grant = *(Grant *) lfirst(cell);
		const Grant *theirs = acl_find(other, &grant);

		if (theirs != NULL)
		{
			grant.privileges &= ~theirs->privileges;
			grant.options &= ~theirs->options;
		}
		if (grant.privileges != 0 || grant.options != 0)
			rest = acl_add(rest, &grant);
	}
	return rest;
}

/* Return a grantee or a grantor as SQL. */
char *
grant_role_sql(const char *role, const char *owner)
{
	return texts_equal(role, "") ? pstrdup("PUBLIC") : sql_quote_name(role != NULL ? role : owner);
}

/* Return a list of privileges for GRANT.  They are for one column, unless that is NULL. */
char *
privileges_sql(uint32 privileges, const char *column)
{
	List *names = NIL;

	for (int i = 0; i < (int) lengthof(privilege_names); i++)
		if (privileges & (1U << i))
			names = lappend(names, column != NULL ? psprintf("%s (%s)", privilege_names[i],
															 sql_quote_name(column))
												  : pstrdup(privilege_names[i]));
	return join_text(names, ", ");
}

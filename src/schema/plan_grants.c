/*-------------------------------------------------------------------------
 * plan_grants.c
 *	  Write the statements that give an object its wanted privileges.
 *
 * A list that has to change is also put in the source's order, so that the two nodes dump alike and
 * a grant that was passed on follows the one that it came from.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "schema/acl.h"
#include "schema/plan.h"
#include "schema/sql_text.h"

/* The state of changing one object's ACL.  The lists hold Grant. */
typedef struct AclChange
{
	Planner *planner;
	Work *work;
	const char *owner; /* as it is by now */
	List *initial;	   /* the items that any new object has */
} AclChange;

static bool
is_column(const SchemaObject *object)
{
	return object->kind == KIND_COLUMN || object->kind == KIND_ATTRIBUTE;
}

/* Return the word by which GRANT knows an object's kind. */
static const char *
grant_keyword(const SchemaObject *object)
{
	if (object->kind == KIND_TABLE || object->kind == KIND_VIEW)
		return "TABLE";
	if (object_is(object, "AGGREGATE"))
		return "ROUTINE";
	return object_is(object, "SERVER") ? "FOREIGN SERVER" : object->keyword;
}

/* Return the word of ALTER DEFAULT PRIVILEGES for an object's kind, or NULL if there is none. */
static const char *
default_privileges_word(const SchemaObject *object)
{
	if (object_is_type(object))
		return "TYPES";
	switch (object->kind)
	{
		case KIND_SCHEMA:
			return "SCHEMAS";
		case KIND_TABLE:
		case KIND_VIEW:
			return "TABLES";
		case KIND_SEQUENCE:
			return "SEQUENCES";
		case KIND_ROUTINE:
			return "FUNCTIONS";
		default:
			return NULL;
	}
}

/* Add a GRANT or a REVOKE for an item.  "verb" and "tail" are the words around the rest. */
static void
add_statement(const AclChange *change, const Grant *grant, const char *verb, uint32 privileges,
			  const char *tail)
{
	const SchemaObject *object = change->work->wanted;
	const SchemaObject *subject = is_column(object) ? object->parent : object;
	const char *column = is_column(object) ? object->name : NULL;
	const char *list = privileges_sql(privileges, column);
	const char *preposition = *verb == 'G' ? "TO" : "FROM";
	char *role = grant_role_sql(grant->grantee, change->owner);

	if (privileges == 0)
		return;
	if (privileges == PG_UINT32_MAX)
		list = column != NULL ? psprintf("ALL (%s)", sql_quote_name(column)) : "ALL";
	if (grant->grantor != NULL)
		plan_add(change->planner, change->work, "SET LOCAL ROLE %s",
				 sql_quote_name(grant->grantor));
	if (object->kind == KIND_DEFAULT_PRIVILEGES)
		plan_add(change->planner, change->work,
				 "ALTER DEFAULT PRIVILEGES FOR ROLE %s%s%s %s %s ON %s %s %s%s",
				 sql_quote_name(object->name), object->schema ? " IN SCHEMA " : "",
				 object->schema ? sql_quote_name(object->schema) : "", verb, list,
				 object->arguments, preposition, role, tail);
	else
		plan_add(change->planner, change->work, "%s %s ON %s %s %s %s%s", verb, list,
				 grant_keyword(subject), object_sql(subject), preposition, role, tail);
	if (grant->grantor != NULL)
		plan_add(change->planner, change->work, "RESET ROLE");
}

/* Revoke some privileges of an item.  On a relation, that revokes them on its columns too. */
static void
revoke(const AclChange *change, const Grant *item, uint32 privileges, uint32 options)
{
	Grant revoked = {item->grantee, item->grantor, privileges, options | privileges};

	add_statement(change, item, "REVOKE GRANT OPTION FOR", options & ~privileges, "");
	add_statement(change, item, "REVOKE", privileges, "");
	change->work->revoked = acl_add(change->work->revoked, &revoked);
}

/* Return a list as it is once the object has its present owner, who may have been a grantee. */
static List *
under_present_owner(const AclChange *change, List *acl)
{
	List *merged = NIL;
	ListCell *cell;

	foreach(cell, acl)
	{
		Grant grant = *(Grant *) lfirst(cell);

		if (texts_equal(grant.grantee, change->owner))
			grant.grantee = NULL;
		if (texts_equal(grant.grantor, change->owner))
			grant.grantor = NULL;
		if (grant.privileges != 0 || grant.options != 0)
			merged = acl_add(merged, &grant);
	}
	return merged;
}

/* Return the privileges that a new object has got, from the default privileges of its maker. */
static List *
privileges_of_new(const AclChange *change)
{
	const Work *work = change->work;
	const char *word = default_privileges_word(work->wanted);
	const char *schema = object_root(work->wanted)->schema;
	List *general = change->initial;
	List *added = NIL;
	ListCell *cell;

	foreach(cell, word != NULL ? change->planner->default_privileges : NIL)
	{
		const SchemaObject *defaults = lfirst(cell);

		if (strcmp(defaults->name, work->maker) != 0 || strcmp(defaults->arguments, word) != 0)
			continue;
		if (defaults->schema == NULL)
			general = acl_of(change->planner->diff, defaults, PROP_ACL);
		else if (texts_equal(defaults->schema, schema))
			added = acl_of(change->planner->diff, defaults, PROP_ACL);
	}
	return list_concat_copy(general, added);
}

/*
 * Return the items of "present" that can stay where they are.  Apart from the initial ones and
 * those of "kept", they must be the first ones of "wanted", in its order.
 */
static List *
items_in_place(const AclChange *change, List *present, List *wanted, List *kept)
{
	List *order = NIL;
	List *staying = NIL;
	ListCell *cell;

	foreach(cell, wanted)
		if (acl_find(change->initial, lfirst(cell)) == NULL)
			order = lappend(order, lfirst(cell));
	foreach(cell, present)
	{
		Grant *item = lfirst(cell);
		const Grant *goal = acl_find(wanted, item);

		/* We cannot tell in which order default privileges have been merged. */
		if (order != NIL && goal == linitial(order) && !change->work->is_new)
			order = list_delete_first(order);
		else if (acl_find(goal != NULL ? change->initial : kept, item) == NULL)
			continue;
		staying = lappend(staying, item);
	}
	return staying;
}

/* Write the statements that turn one list into another, to which the items of "kept" are added. */
static void
change_acl(const AclChange *change, List *present, List *wanted, List *kept)
{
	List *goal = under_present_owner(change, list_concat_copy(wanted, kept));
	List *staying = items_in_place(change, present, wanted, kept);
	ListCell *cell;

	if (acl_subtract(present, goal) == NIL && acl_subtract(goal, present) == NIL &&
		!(change->work->is_new && list_length(present) - list_length(staying) > 1))
		return;
	for (int i = list_length(present) - 1; i >= 0; i--)
	{
		Grant *item = list_nth(present, i);

		if (!list_member_ptr(staying, item))
			revoke(change, item, PG_UINT32_MAX, 0);
		else
			foreach(cell, acl_subtract(list_make1(item), goal))
				revoke(change, item, ((Grant *) lfirst(cell))->privileges,
					   ((Grant *) lfirst(cell))->options);
	}
	foreach(cell, acl_subtract(goal, staying))
	{
		const Grant *grant = lfirst(cell);

		add_statement(change, grant, "GRANT", grant->privileges & ~grant->options, "");
		add_statement(change, grant, "GRANT", grant->options, " WITH GRANT OPTION");
	}
}

/* Are the schema and the extension there that an ACL without an object is about? */
static bool
subject_exists(const SchemaObject *object)
{
	ListCell *cell;

	foreach(cell, object_is_only_privileges(object) ? object->dependencies : NIL)
		if (!((SchemaObject *) lfirst(cell))->work->exists)
			return false;
	return true;
}

/* Write the statements for an object's privileges.  It must have its owner by now. */
void
plan_grants(Planner *planner, Work *work)
{
	const SchemaDiff *diff = planner->diff;
	const SchemaObject *object = work->wanted;
	const Work *holder = is_column(object) ? object->parent->work : work;
	AclChange change = {planner, work, property_get(&holder->state, PROP_OWNER), NIL};
	List *before = NIL;
	List *kept = NIL;
	List *wanted;
	List *present;

	/* A new object has no owner to go by if owners do not count. */
	if (acl_owner(object) == NULL || !subject_exists(object) ||
		(!work->is_new && acl_texts_equal(object, work->before) &&
		 (holder == work || holder->revoked == NIL)))
		return;
	change.initial = acl_of(diff, object, PROP_INITIAL_ACL);
	wanted = under_present_owner(
		&change, acl_of(diff, object, work_stays_private(work) ? PROP_INITIAL_ACL : PROP_ACL));
	if (work->before != NULL)
		before = under_present_owner(&change, acl_of(diff, work->before, PROP_ACL));

	/* Nobody has granted an initial privilege, so one that the source has revoked is no extra. */
	if (planner->options.drop == DROP_NO_EXTRAS || diff->past != NULL)
		kept = acl_subtract(acl_subtract(before, wanted), change.initial);

	/* Nor is one that the source has had. */
	if (object->past != NULL && acl_owner(object->past) != NULL)
		kept =
			acl_subtract(kept, under_present_owner(&change, acl_of(diff, object->past, PROP_ACL)));
	if (work->is_new)
		present = privileges_of_new(&change);
	else
		present = acl_subtract(before, holder != work ? holder->revoked : NIL);
	change_acl(&change, under_present_owner(&change, present), wanted, kept);
}

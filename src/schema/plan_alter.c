/*-------------------------------------------------------------------------
 * plan_alter.c
 *	  Write the statements for the properties that no other object depends on.
 *
 * Every object exists by now.  Whether it is new, replaced or only changed, each of these
 * properties is brought from the state that the object is in to the wanted one.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "schema/plan.h"
#include "schema/sql_text.h"

/* A property whose clause, after these words, is all that ALTER needs. */
typedef struct SimpleProperty
{
	Property property;
	const char *verb;
} SimpleProperty;

static const SimpleProperty simple_properties[] = {
	{PROP_OF_TYPE, ""},
	{PROP_ROW_SECURITY, ""},
	{PROP_FORCE_ROW_SECURITY, ""},
	{PROP_STATISTICS, "SET "},
	{PROP_COMPRESSION, "SET "}};

/* Is a property yet to be changed? */
static bool
is_pending(const Work *work, Property property)
{
	const char *present = property_get(&work->state, property);
	const char *wanted = object_get(work->wanted, property);

	/* The text of an unchanged one differs if it names a type that has been renamed. */
	if (property == PROP_OF_TYPE && present != NULL)
		return false;
	return !property_texts_agree(property, present, wanted);
}

/* Return the names in a list of "name=value". */
static List *
option_names(List *options)
{
	List *names = NIL;
	ListCell *cell;

	foreach(cell, options)
		names = lappend(names, pnstrdup(lfirst(cell), strcspn(lfirst(cell), "=")));
	return names;
}

/* Replace an object's options.  All are set anew, so that they end up in the source's order. */
static void
alter_options(Planner *planner, Work *work)
{
	List *present = array_parse(property_get(&work->state, PROP_OPTIONS));
	List *wanted = array_parse(object_get(work->wanted, PROP_OPTIONS));
	List *clauses = NIL;

	if (present != NIL)
		clauses = list_make1(psprintf("RESET (%s)", option_list_sql(option_names(present), false)));
	if (wanted != NIL)
		clauses = lappend(clauses, psprintf("SET (%s)", option_list_sql(wanted, false)));
	for (int i = 0; i < list_length(clauses); i++)
		plan_add(planner, work, "%s %s", alter_sql(work->wanted), (char *) list_nth(clauses, i));
}

/* Change the options of a foreign object in one statement, for its validator to accept them. */
static void
alter_fdw_options(Planner *planner, Work *work)
{
	List *present = array_parse(property_get(&work->state, PROP_FDW_OPTIONS));
	List *wanted = array_parse(object_get(work->wanted, PROP_FDW_OPTIONS));
	List *clauses = NIL;
	ListCell *cell;

	foreach(cell, option_names(present))
		clauses = lappend(clauses, psprintf("DROP %s", sql_quote_name(lfirst(cell))));
	foreach(cell, wanted)
		clauses = lappend(clauses,
						  psprintf("ADD %s", option_list_sql(list_make1(lfirst(cell)), true)));
	plan_add(planner, work, "%s OPTIONS (%s)", alter_sql(work->wanted), join_text(clauses, ", "));
}

/* Set or clear the marks by which a table knows its replica identity and its clustering index. */
static void
alter_index_roles(Planner *planner, Work *index)
{
	const SchemaObject *object = index->wanted;
	Work *table = object_root(object)->work;
	char *alter = alter_sql(table->wanted);
	char *name = sql_quote_name(object_is_implicit(object) ? object->parent->name : object->name);

	/* The target's own index does not get back a role that the source's table gives to another. */
	if (!object->is_source && work_is_repaired(table) && object->match == NULL)
		return;
	if (object_has(object, PROP_IS_REPLICA_IDENTITY) && is_pending(index, PROP_IS_REPLICA_IDENTITY))
		plan_add(planner, index, "%s REPLICA IDENTITY USING INDEX %s", alter, name);
	if (!is_pending(index, PROP_CLUSTERED) || table->clustered)
		return;
	if ((table->clustered = object_has(object, PROP_CLUSTERED)))
		plan_add(planner, index, "%s CLUSTER ON %s", alter, name);
	else
		plan_add(planner, index, "%s SET WITHOUT CLUSTER", alter);
}

/* Say when a trigger, a rule or an event trigger fires. */
static void
alter_enabled(Planner *planner, Work *work)
{
	const SchemaObject *object = work->wanted;
	char *clause = property_clause(PROP_ENABLED, object_get(object, PROP_ENABLED));

	if (object->kind == KIND_EVENT_TRIGGER)
		plan_add(planner, work, "%s %s", alter_sql(object), clause);
	else
		plan_add(planner, work, "%s %s %s %s", alter_sql(object->parent), clause, object->keyword,
				 sql_quote_name(object->name));
}

/* Does a child's column or check count as declared in the child itself, at this point? */
static bool
is_declared_locally(const Work *work)
{
	const Work *table = work->wanted->parent->work;

	if (table->relinked)
		return true;
	if (!work->is_new)
		return object_has(work->before, PROP_ALSO_LOCAL) ||
			   !object_has(work->before, PROP_INHERITED);
	return object_has(work->wanted, PROP_ALSO_LOCAL) &&
		   (table->is_new || work->wanted->kind == KIND_CONSTRAINT);
}

/*
 * Make a child's column or check count as declared in the child, or not, as on the source.  That
 * decides whether it stays when the parent's is dropped.  No DDL can undo it, so a superuser sets
 * the flag in the system catalog, as pg_dump does for pg_upgrade.
 */
static void
alter_locality(Planner *planner, Work *work)
{
	const SchemaObject *object = work->wanted;
	const Work *table = object->parent->work;
	bool is_column = object->kind == KIND_COLUMN;
	bool is_local = object_has(object, PROP_ALSO_LOCAL);
	bool is_wrong = is_declared_locally(work) != is_local;
	char *table_name = sql_literal(object_sql(table->wanted));
	const char *prefix = is_column ? "att" : "con";

	if (object_has(table->wanted, PROP_BOUND))
		return;
	if (!planner->diff->target->is_superuser)
	{
		if (is_wrong)
			plan_warn(planner, object, "only a superuser can say whether its table declares it",
					  "Repeat the call with a superuser as the node's user.");
		return;
	}
	if (is_wrong)
		plan_add(planner, work,
				 "UPDATE pg_%s SET %sislocal = %s WHERE %srelid = %s::regclass AND %sname = %s"
				 " AND %sinhcount > 0",
				 is_column ? "attribute" : "constraint", prefix, bool_text(is_local), prefix,
				 table_name, prefix, sql_literal(object->name), prefix);

	/* From 18 on, a column's NOT NULL has such a flag of its own. */
	if (planner->version >= 180000 && object_has(object, PROP_NOT_NULL) &&
		(table->relinked || is_wrong))
		plan_add(planner, work,
				 "UPDATE pg_constraint SET conislocal = %s FROM pg_attribute"
				 " WHERE (attrelid, attname) = (%s::regclass, %s)"
				 " AND (conrelid, contype, conkey) = (attrelid, 'n', ARRAY[attnum])"
				 " AND coninhcount > 0",
				 bool_text(object_has(object, PROP_NOT_NULL_IS_LOCAL)), table_name,
				 sql_literal(object->name));
}

/* Give an object its owner.  A sequence that is tied to a column has that of the table. */
static void
alter_owner(Planner *planner, Work *work)
{
	const SchemaObject *object = work->wanted;
	const SchemaObject *column = object->kind != KIND_SEQUENCE ? NULL
								 : object->parent != NULL	   ? object->parent
															   : sequence_owning_column(object);
	const char *owner =
		object->keeps_owner || work_stays_private(work) ? NULL : object_get(object, PROP_OWNER);
	bool follows = object->kind == KIND_SEQUENCE && (object->parent != NULL || work->linked);

	if (column != NULL && column->work->exists)
		owner = property_get(&column->parent->work->state, PROP_OWNER);
	if (owner == NULL || strcmp(owner, property_get(&work->state, PROP_OWNER)) == 0)
		return;
	if (!follows)
		plan_add(planner, work, "ALTER %s OWNER TO %s", object_designation(object),
				 sql_quote_name(owner));
	property_set(&work->state, PROP_OWNER, owner);
}

/* Tie a sequence to its column, and make it logged or unlogged. */
static void
alter_sequence_ties(Planner *planner, Work *sequence)
{
	const SchemaObject *object = sequence->wanted;
	const SchemaObject *column = sequence_owning_column(object);

	if (column != NULL && column->work->exists && !sequence->linked &&
		(sequence->is_new || sequence->unlink))
		plan_add(planner, sequence, "%s OWNED BY %s", alter_sql(object),
				 object_sql(column->work->wanted));
	if (is_pending(sequence, PROP_UNLOGGED) && planner->version >= 150000)
		plan_add(planner, sequence, "%s SET %s", alter_sql(object),
				 property_clause(PROP_UNLOGGED, object_get(object, PROP_UNLOGGED)));
}

/* Write the statements for the properties that only some kinds of object have. */
static void
alter_by_kind(Planner *planner, Work *work)
{
	const SchemaObject *object = work->wanted;
	const char *identity = object_get(object, PROP_REPLICA_IDENTITY);
	const char *storage = object_get(object, PROP_STORAGE);

	if (is_pending(work, PROP_REPLICA_IDENTITY) && !texts_equal(identity, "USING INDEX"))
		plan_add(planner, work, "%s %s", alter_sql(object),
				 property_clause(PROP_REPLICA_IDENTITY, identity));
	if (is_pending(work, PROP_STORAGE))
		plan_add(planner, work, "%s SET STORAGE %s", alter_sql(object),
				 storage != NULL ? storage : property_get(&work->state, PROP_TYPE_STORAGE));
	if (object_has(object, PROP_INHERITED) && object->parent->work->linked)
		alter_locality(planner, work);

	if (object->kind == KIND_INDEX)
		alter_index_roles(planner, work);
	else if (object->kind == KIND_SEQUENCE)
		alter_sequence_ties(planner, work);
	else if (object->kind != KIND_CONSTRAINT && is_pending(work, PROP_ENABLED))
		alter_enabled(planner, work);
	else if (object->kind == KIND_CONSTRAINT && is_pending(work, PROP_INVALID) &&
			 !object_has(object, PROP_INVALID))
		plan_add(planner, work, "ALTER %s %s VALIDATE CONSTRAINT %s",
				 object->parent->kind == KIND_DOMAIN ? "DOMAIN" : "TABLE",
				 object_sql(object->parent), sql_quote_name(object->name));
}

/* Write this phase's statements for one object. */
static void
alter_object(Planner *planner, Work *work)
{
	const SchemaObject *object = work->wanted;

	if (!object_is_only_privileges(object))
	{
		alter_owner(planner, work);
		for (int i = 0; i < (int) lengthof(simple_properties); i++)
		{
			Property property = simple_properties[i].property;

			if (is_pending(work, property))
				plan_add(planner, work, "%s %s%s", alter_sql(object), simple_properties[i].verb,
						 property_clause(property, object_get(object, property)));
		}
		if (is_pending(work, PROP_OPTIONS))
			alter_options(planner, work);
		if (is_pending(work, PROP_FDW_OPTIONS))
			alter_fdw_options(planner, work);
		alter_by_kind(planner, work);
		if (is_pending(work, PROP_COMMENT))
			plan_add(planner, work, "COMMENT ON %s IS %s", object_designation(object),
					 sql_literal(object_get(object, PROP_COMMENT)));
	}
	plan_grants(planner, work);
}

/* Has an earlier phase disturbed an object that is to stay as it was? */
static bool
is_disturbed(const Work *work)
{
	return work->is_new || work->unlink || work->untype || work->conversion != CONVERT_NOT ||
		   (work->wanted->parent != NULL && work->wanted->parent->work->relinked);
}

/*
 * In which of three rounds is an object altered?  Schemas come first, since a role can be given an
 * object only if it may create one there.  Sequences come last, when their tables have their
 * owners.
 */
static int
round_of(const Work *work)
{
	SchemaKind kind = work_object(work)->kind;

	if (kind == KIND_SCHEMA)
		return 0;
	return kind == KIND_SEQUENCE ? 2 : 1;
}

/* Write the statements of the fourth phase. */
void
plan_alterations(Planner *planner)
{
	ListCell *cell;

	for (int round = 0; round < 3; round++)
		foreach(cell, planner->works)
		{
			Work *work = lfirst(cell);

			if (round == round_of(work) && work->exists && work->wanted != NULL &&
				(work_is_repaired(work) || is_disturbed(work)))
				alter_object(planner, work);
		}
}

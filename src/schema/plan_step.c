/*-------------------------------------------------------------------------
 * plan_step.c
 *	  Add statements to a plan, and keep track of their effects.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_class.h"
#include "miscadmin.h"

#include "node/preflight.h"
#include "schema/plan.h"
#include "schema/sql_text.h"

/* Creating or dropping a relation also locks its TOAST table, that one's index, and its types. */
#define LOCKS_PER_RELATION 4

/* Add the locks that the statements on an object take to the plan's count, once. */
static void
count_locks(Planner *planner, Work *work)
{
	const SchemaObject *object = work_object(work);
	bool is_relation = object->kind == KIND_TABLE || object->kind == KIND_VIEW;

	if (work->counted)
		return;
	work->counted = true;
	if (object->parent != NULL)
		count_locks(planner, object->parent->work);
	if (object->kind != KIND_COLUMN && object->kind != KIND_DEFAULT)
		planner->plan->locks += is_relation && (work->create || work->drop) ? LOCKS_PER_RELATION
																			: 1;
	if (work->before != NULL && object->address.classId == RelationRelationId &&
		object->address.objectSubId == 0)
		planner->plan->locked_tables =
			lappend_oid(planner->plan->locked_tables, work->before->address.objectId);
}

/* Does a table, a domain or a part of one have an expression that calls a user's function? */
bool
object_calls_functions(const SchemaObject *object)
{
	ListCell *cell;

	if (object->kind != KIND_TABLE && object->kind != KIND_DOMAIN && object->kind != KIND_COLUMN &&
		object->kind != KIND_DEFAULT && object->kind != KIND_CONSTRAINT &&
		object->kind != KIND_INDEX)
		return false;
	foreach(cell, object->dependencies)
		if (((SchemaObject *) lfirst(cell))->kind == KIND_ROUTINE)
			return true;
	foreach(cell, object->parts)
		if (object_calls_functions(lfirst(cell)))
			return true;
	return false;
}

/* Might a statement on an object run a user's function?  One on a column may rewrite its table. */
static bool
may_call_functions(const Work *work)
{
	const SchemaObject *object = work->wanted;

	return object != NULL && object_root(object)->work->before != NULL &&
		   object_calls_functions(object->kind == KIND_COLUMN ? object->parent : object);
}

/* Return the source's or the remembered object that one of either node stands for, or NULL. */
static const SchemaObject *
source_side(const SchemaObject *object)
{
	if (object->is_source)
		return object;
	return object->match != NULL ? object->match : object->past;
}

/* Return the source's OID of the table that an object of either node belongs to, or InvalidOid. */
Oid
object_source_table(const SchemaObject *object)
{
	const SchemaObject *column = sequence_owning_column(object);
	const SchemaObject *root = object_root(column != NULL ? column : object);

	if (root->kind != KIND_TABLE || !object_is(root, "TABLE") || source_side(root) == NULL)
		return InvalidOid;
	return source_side(root)->address.objectId;
}

/* Make a step for an object. */
SchemaStep *
plan_step_for(const SchemaObject *object, char *sql)
{
	SchemaStep *step = palloc0(sizeof(SchemaStep));

	step->sql = sql;
	step->object = object_label(object);
	step->table = object_source_table(object);
	if (source_side(object) != NULL)
		step->subject = source_side(object)->address;
	if (object_root(object)->work != NULL && object_root(object)->work->before != NULL)
		step->altered = object_root(object)->work->before->address;
	return step;
}

/* Add a statement for an object to the plan's steps, and return it. */
SchemaStep *
plan_add(Planner *planner, Work *work, const char *format, ...)
{
	SchemaStep *step;
	StringInfoData sql;

	CHECK_FOR_INTERRUPTS();
	initStringInfo(&sql);
	for (int needed = 1; needed > 0; enlargeStringInfo(&sql, needed))
	{
		va_list arguments;

		va_start(arguments, format);
		needed = appendStringInfoVA(&sql, format, arguments);
		va_end(arguments);
	}
	step = plan_step_for(work_object(work), pstrdup(sql.data));
	pfree(sql.data);
	step->restores_own = work->create && work->wanted == work->before;
	step->calls_functions = may_call_functions(work);
	planner->plan->steps = lappend(planner->plan->steps, step);
	count_locks(planner, work);
	return step;
}

/* Raise the error for an object that cannot be repaired.  "why" is a sentence. */
void
diff_refuse(SchemaDiff *diff, const SchemaObject *object, int sqlstate, const char *why,
			const char *hint)
{
	diff->refused = object;
	ereport(ERROR,
			(errcode(sqlstate),
			 errmsg("cannot repair %s on node \"%s\"", object_label(object),
					diff->target->remote->node->name),
			 errdetail_internal("%s", why),
			 hint != NULL ? errhint("%s", hint) : 0));
	pg_unreachable();
}

/* The same, for the planner.  Its hints are about calls, so they are of no use in a stream. */
void
plan_refuse(const Planner *planner, const SchemaObject *object, int sqlstate, const char *why,
			const char *hint)
{
	diff_refuse(planner->diff, object, sqlstate, why, planner->diff->past == NULL ? hint : NULL);
}

/* Note a difference that the plan leaves as it is.  "why" is a clause. */
void
plan_warn(Planner *planner, const SchemaObject *object, const char *why, const char *hint)
{
	char *problem = psprintf("%s may still differ on node \"%s\": %s", object_label(object),
							 planner->diff->target->remote->node->name, why);
	Finding *warning = finding_make(ERRCODE_WARNING, object_sql(object), problem, hint);

	warning->is_error = false;
	planner->plan->warnings = lappend(planner->plan->warnings, warning);
}

/* Return a name for an object to have within the transaction.  It needs no quotes. */
char *
plan_temporary_name(Planner *planner)
{
	return psprintf("pg_tandem_old_%d", ++planner->names);
}

/* Return the beginning of an ALTER statement that changes this object, and none of its heirs. */
char *
alter_sql(const SchemaObject *object)
{
	switch (object->kind)
	{
		case KIND_TABLE:
			return psprintf("ALTER TABLE ONLY %s", object_sql(object));
		case KIND_COLUMN:
		case KIND_ATTRIBUTE:
			return psprintf("%s ALTER COLUMN %s", alter_sql(object->parent),
							sql_quote_name(object->name));
		default:
			return psprintf("ALTER %s", object_designation(object));
	}
}

/* Return a property's SQL in the form from which the target will print it as the source does. */
char *
exact_sql(const SchemaObject *object, Property property)
{
	return sql_exact_form(object_get(object, property));
}

/* Return the type of a column, an attribute or a domain, with its collation. */
char *
typed_sql(const SchemaObject *object)
{
	const char *collation = object_get(object, PROP_COLLATION);

	return psprintf("%s%s%s", object_get(object, PROP_TYPE), collation ? " COLLATE " : "",
					collation ? collation : "");
}

/* Note that the last statement has created an object, with its implicit parts. */
void
work_mark_created(const Planner *planner, Work *work)
{
	ListCell *cell;

	work->exists = work->is_new = true;
	work->linked = false;
	work->state = (Properties) {0};
	work->maker = planner->diff->target->user;
	property_set(&work->state, PROP_OWNER, work->maker);
	foreach(cell, work->wanted->parts)
		if (object_is_implicit(lfirst(cell)))
			work_mark_created(planner, ((SchemaObject *) lfirst(cell))->work);
}

/* Note that an object now has a property as it is wanted. */
void
work_mark_done(Work *work, Property property)
{
	property_set(&work->state, property, object_get(work->wanted, property));
}

/* Does the table of a target's object stay tied to its parents throughout? */
bool
work_link_is_kept(const SchemaObject *object)
{
	const Work *table = object_root(object)->work;

	return table->before != NULL && !table->unlink && !table->drop && table->wanted != NULL;
}

/* Will the target have the object in the end? */
bool
work_will_exist(const Work *work)
{
	return work->wanted != NULL && (work->before != NULL || work->create);
}

/*
 * Return the Work of each part of one kind that an object will have.  The target's own come last.
 */
List *
work_parts(const Work *work, SchemaKind kind)
{
	List *parts = object_parts(work->wanted, kind);
	List *works = NIL;
	ListCell *cell;

	if (work->before != NULL && work->before != work->wanted)
		foreach(cell, object_parts(work->before, kind))
			if (((SchemaObject *) lfirst(cell))->match == NULL)
				parts = lappend(parts, lfirst(cell));
	foreach(cell, parts)
		if (work_will_exist(((SchemaObject *) lfirst(cell))->work))
			works = lappend(works, ((SchemaObject *) lfirst(cell))->work);
	return works;
}

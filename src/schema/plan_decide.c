/*-------------------------------------------------------------------------
 * plan_decide.c
 *	  Decide which objects are created, dropped and replaced.
 *
 * All that is dropped for good is settled first, because what happens to a dependent differs with
 * whether the object that it needs comes back.  A plan that cannot be carried out is refused here,
 * before anything is written.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_class.h"
#include "catalog/pg_constraint.h"
#include "miscadmin.h"

#include "base/sorted.h"
#include "schema/plan.h"

/* A name that an object will need. */
typedef struct NameClaim
{
	char *key; /* from name_keys() */
	Work *work;
} NameClaim;

/* Decide to create an object that the target lacks, with the parts that it should have. */
static void
choose_creation(Work *work)
{
	ListCell *cell;

	if (work->before != NULL || work->create)
		return;
	work->create = true;
	foreach(cell, work->wanted->parts)
	{
		SchemaObject *part = lfirst(cell);

		if (part->kind == KIND_COLUMN || object_is_implicit(part) || object_is_one_sided(part))
			choose_creation(part->work);
	}
}

/* Does the policy let us drop an object that only the target has? */
static bool
may_drop(const Planner *planner, const SchemaObject *extra)
{
	const SchemaObject *column = sequence_owning_column(extra);
	const SchemaObject *root = object_root(column != NULL ? column : extra);

	/* These are only aspects of a parent that has changed. */
	if (extra->parent != NULL && extra->parent->match != NULL &&
		(extra->kind == KIND_DEFAULT || extra->kind == KIND_SEQUENCE ||
		 (object_is_implicit(extra) && extra->parent->kind != KIND_COMPOSITE)))
		return true;
	if (planner->options.drop != DROP_EXTRA_PARTS)
		return planner->options.drop == DROP_ALL_EXTRAS;
	while (root->kind == KIND_TABLE && root->match == NULL && root->origins != NIL)
		root = linitial(root->origins);
	return root != extra && root->match != NULL;
}

/*
 * Raise an error if a table that the call leaves out has values of a type that is made, at any
 * depth, of the composite type that is to lose an attribute.
 */
static void
require_no_kept_values(const Planner *planner, const SchemaObject *attribute,
					   const SchemaObject *type)
{
	ListCell *cell;

	check_stack_depth();
	foreach(cell, type->dependents)
	{
		const SchemaObject *user = lfirst(cell);
		const SchemaObject *root = object_root(user);

		if (root->kind == KIND_TABLE &&
			(root->ignored || (planner->options.for_copy && root->match == NULL)) &&
			(user == root || user->kind == KIND_COLUMN))
			plan_refuse(planner, attribute, ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST,
						psprintf("It has to be dropped, but %s has values of it and is left out.",
								 object_label(user)),
						"Select that table too, or drop the attribute on the target first.");
		if (root != type && (object_is_type(root) || user->kind == KIND_COLUMN))
			require_no_kept_values(planner, attribute, root);
	}
}

/* Decide about an object that only one node has. */
static void
decide_one_sided(Planner *planner, Work *work)
{
	const SchemaObject *object = work->wanted;

	if (object == NULL || !object_is_one_sided(object))
		return;
	if (!object->is_source)
	{
		if (!may_drop(planner, object))
			return;
		if (object->kind == KIND_ATTRIBUTE && object->parent->kind == KIND_COMPOSITE)
			require_no_kept_values(planner, object, object->parent);
		work_remove(work);
	}
	else if (object->parent != NULL ? object->parent->match != NULL : !planner->options.for_copy)
		choose_creation(work);
}

/* Decide to create what an object needs and the target lacks, although nobody asked for it. */
static void
choose_dependencies(Planner *planner, const Work *work)
{
	const SchemaObject *object = work->wanted;
	ListCell *cell;

	check_stack_depth();
	foreach(cell, list_concat_copy(object->dependencies, object->origins))
	{
		SchemaObject *needed = lfirst(cell);
		Work *root = object_root(needed)->work;

		if (needed->work->before != NULL || needed->work->create ||
			needed == sequence_owning_column(object))
			continue;
		if (root->before != NULL || needed->held ||
			(needed->ignored && needed->kind == KIND_EXTENSION))
			plan_refuse(planner, object,
						needed->held ? ERRCODE_T_R_SERIALIZATION_FAILURE : ERRCODE_UNDEFINED_OBJECT,
						psprintf("It needs %s, which the target lacks%s.", object_label(needed),
								 planner->diff->past == NULL ? " and this call leaves out" : ""),
						"Create that first, or select its table too.");
		choose_creation(root);
		choose_creation(needed->work);
		choose_dependencies(planner, root);
	}
	foreach(cell, object->parts)
		if (((SchemaObject *) lfirst(cell))->work->create)
			choose_dependencies(planner, ((SchemaObject *) lfirst(cell))->work);
}

/* Return keys for the names that an object occupies.  Tables and views also have a type's. */
static List *
name_keys(const SchemaObject *object)
{
	bool is_relation = object->kind == KIND_TABLE || object->kind == KIND_VIEW ||
					   object->kind == KIND_COMPOSITE;
	List *keys = NIL;

	if (is_relation || object->kind == KIND_SEQUENCE || object->kind == KIND_INDEX)
		keys = lappend(keys, psprintf("relation %s", object_sql(object)));
	if (is_relation || object_is_type(object))
		keys = lappend(keys, psprintf("type %s", object_sql(object)));
	if (keys == NIL && object->parent == NULL)
		keys = lappend(keys, psprintf("%u %s", object->address.classId, object_sql(object)));
	else if (object->kind == KIND_STATISTICS)
		keys = lappend(keys, psprintf("statistics %s", object_sql(object)));
	return keys;
}

static int
claim_cmp(const ListCell *a, const ListCell *b)
{
	return strcmp(((NameClaim *) lfirst(a))->key, ((NameClaim *) lfirst(b))->key);
}

/* Return a NameClaim for each name that an object will get, in the order of claim_cmp(). */
static List *
list_claims(const Planner *planner)
{
	List *claims = NIL;
	ListCell *cell;
	ListCell *key;

	foreach(cell, planner->works)
	{
		Work *work = lfirst(cell);
		bool is_renamed = work_differs(work, PROP_NAME) ||
						  (work_is_repaired(work) && object_is_implicit(work->wanted) &&
						   work_differs(work->wanted->parent->work, PROP_NAME));

		/* A copy creates a missing view itself, and must not take an extra table for that. */
		bool is_copied = planner->options.for_copy && work_is_repaired(work) &&
						 work->wanted->kind == KIND_VIEW && object_is_one_sided(work->wanted);

		foreach(key, work->create || is_renamed || is_copied ? name_keys(work->wanted) : NIL)
		{
			NameClaim *claim = palloc(sizeof(NameClaim));

			*claim = (NameClaim) {lfirst(key), work};
			claims = lappend(claims, claim);
		}
	}
	list_sort(claims, claim_cmp);
	return claims;
}

/*
 * May an extra object that the policy would keep be replaced by one that needs its name?  A copy
 * allows that unless rows or a position would be lost.  A repair allows only what amounts to a
 * change of one table, such as a unique index that becomes a constraint.
 */
static bool
may_replace(const Planner *planner, const SchemaObject *extra, const SchemaObject *claimant)
{
	const SchemaObject *root = object_root(extra);

	if (extra->postponed)
		return true;
	if (root->kind == KIND_TABLE && root->match == NULL)
		return false;
	if (extra->kind == KIND_SEQUENCE)
		return claimant->kind == KIND_SEQUENCE;
	return planner->options.drop != DROP_NO_EXTRAS || root->match == object_root(claimant);
}

/* Have an extra object make way for one that needs its name, or raise an error. */
static void
make_way(Planner *planner, Work *extra, Work *claimant)
{
	const SchemaObject *object = extra->before;
	const SchemaObject *root = object_root(object);

	if (extra->wanted != NULL && !may_replace(planner, object, claimant->wanted))
		plan_refuse(planner, claimant->wanted, ERRCODE_DUPLICATE_OBJECT,
					psprintf("Its name is taken by %s%s%s, which only the target has.",
							 object_label(object), root != object ? " of " : "",
							 root != object ? object_label(root) : ""),
					"Rename or drop that on the target. tandem.repair_schema() drops all that is "
					"extra with drop_extra => true.");
	if (object_is_implicit(object))
		extra = object->parent->work;
	work_remove(extra);
	extra->successor = claimant;
	claimant->predecessor = extra;
}

/* Find the extra objects whose names are needed. */
static void
clear_names(Planner *planner)
{
	List *claims = list_claims(planner);
	ListCell *cell;
	ListCell *key;

	foreach(cell, claims != NIL ? planner->diff->target->objects : NIL)
	{
		const SchemaObject *object = lfirst(cell);

		foreach(key, object_is_one_sided(object) || (object->postponed && !object->ignored)
						 ? name_keys(object)
						 : NIL)
		{
			ListCell wanted = {.ptr_value = &(NameClaim) {lfirst(key), NULL}};
			int at = sorted_position(claims, &wanted, claim_cmp);

			if (at < list_length(claims) && claim_cmp(list_nth_cell(claims, at), &wanted) == 0)
				make_way(planner, object->work, ((NameClaim *) list_nth(claims, at))->work);
		}
	}
}

/* Can CREATE OR REPLACE change a view?  It can add columns, but must leave those that there are. */
static bool
view_can_be_altered(const Work *view)
{
	List *columns = object_parts(view->wanted, KIND_ATTRIBUTE);
	ListCell *cell;

	if (!object_is(view->wanted, "VIEW"))
		return false;
	foreach(cell, object_parts(view->before, KIND_ATTRIBUTE))
	{
		const SchemaObject *column = lfirst(cell);
		int position = foreach_current_index(cell);

		if (position >= list_length(columns) || column->match != list_nth(columns, position) ||
			object_differs(column, PROP_TYPE) || object_differs(column, PROP_COLLATION))
			return false;
	}
	return true;
}

/* Does a pair differ in something that no ALTER can change? */
static bool
needs_replacing(const Planner *planner, const Work *work)
{
	const SchemaObject *wanted = work->wanted;
	bool redefined = work_differs(work, PROP_DEFINITION);

	if (work_differs(work, PROP_CLAUSES))
		return true;
	switch (wanted->kind)
	{
		case KIND_ENUM:
		case KIND_COMPOSITE:
		case KIND_DOMAIN:
			return !type_can_be_altered(planner, work);
		case KIND_ROUTINE:
			return redefined && (object_is(wanted, "AGGREGATE") ||
								 !texts_equal(object_get(wanted, PROP_SIGNATURE),
											  object_get(work->before, PROP_SIGNATURE)));
		case KIND_TABLE:
			return redefined || work_differs(work, PROP_PARTITION_KEY) ||
				   (work_differs(work, PROP_ACCESS_METHOD) && planner->version < 150000);
		case KIND_VIEW:
			return work_differs(work, PROP_ACCESS_METHOD) ||
				   (redefined && !view_can_be_altered(work));
		case KIND_CONSTRAINT:
			return redefined || work_differs(work, PROP_ENABLED) ||
				   (work_differs(work, PROP_INVALID) && object_has(wanted, PROP_INVALID));
		case KIND_INDEX:
			return redefined || work_differs(work, PROP_UNIQUE) ||
				   (work_differs(work, PROP_ORIGINS) && work->before->origins != NIL) ||
				   (work_differs(work, PROP_OPTIONS) && table_is_partitioned(object_root(wanted)));
		case KIND_TRIGGER:
			return redefined || (!wanted->parent->mapped &&
								 (wanted->origins == NIL) != (work->before->origins == NIL));
		case KIND_COLUMN:
		case KIND_SEQUENCE:
		case KIND_DEFAULT:
		case KIND_SECURITY_LABEL:
			return false;
		default:
			return redefined || work_differs(work, PROP_USING) ||
				   work_differs(work, PROP_WITH_CHECK);
	}
}

/* Decide how a column gets another type or another generation expression. */
static void
decide_column(Planner *planner, Work *column)
{
	bool retyped = work_differs(column, PROP_TYPE) || work_differs(column, PROP_COLLATION);
	bool generated = object_has(column->wanted, PROP_GENERATED);

	if (work_differs(column, PROP_GENERATED) || work_differs(column, PROP_GENERATION))
	{
		column->drop_expression =
			!generated && texts_equal(object_get(column->before, PROP_GENERATION), "STORED");
		if (column->drop_expression)
			plan_isolate(planner, column->before->parent->work);
		else
			plan_take_down(planner, column);
	}
	if (retyped)
		plan_convert(planner, column, CONVERT_DIRECTLY);
}

/* Decide about the ties of a table or a sequence that both nodes have. */
static void
decide_links(Planner *planner, Work *work)
{
	const SchemaObject *before = work->before;
	ListCell *cell;

	if (before->kind == KIND_SEQUENCE)
		work->unlink = work_differs(work, PROP_OWNED_BY);
	if (before->kind != KIND_TABLE)
		return;
	if (work_differs(work, PROP_ORIGINS) || work_differs(work, PROP_BOUND))
		plan_unlink(planner, work);

	/* Neither a typed table nor its type can be altered while they are tied. */
	work->untype = work_differs(work, PROP_OF_TYPE);
	foreach(cell, object_has(before, PROP_OF_TYPE) ? before->dependencies : NIL)
		work->untype |= work_differs(((SchemaObject *) lfirst(cell))->work, PROP_PARTS);
}

/* Decide how an object that both nodes have is changed. */
static void
decide_change(Planner *planner, Work *work)
{
	if (needs_replacing(planner, work))
		plan_take_down(planner, work);
	else if (work->wanted->kind == KIND_COLUMN)
		decide_column(planner, work);

	/* A foreign key may not tie a logged table to an unlogged one, even for a moment. */
	if (work->wanted->kind == KIND_TABLE && work_differs(work, PROP_UNLOGGED))
		plan_replace_foreign_keys(planner, work->before, true);
}

/*
 * Return why some columns of a table cannot be added in this order, as a clause; or NULL if they
 * can.  Those that exist would have to be moved.
 */
static const char *
order_obstacle(const Work *table, List *columns)
{
	ListCell *cell;
	ListCell *other;

	/* While it is cut off, a child gets only what the source has for it. */
	foreach(cell, table->before->heirs)
		if (((SchemaObject *) lfirst(cell))->work->wanted == lfirst(cell))
			return psprintf("its child %s is to stay as it is", object_sql(lfirst(cell)));
	foreach(cell, table->before->dependents)
		if (((SchemaObject *) lfirst(cell))->kind == KIND_COLUMN ||
			object_is_type(lfirst(cell)))
			return "other tables or types have columns of its row type";
	foreach(cell, columns)
	{
		const Work *column = lfirst(cell);

		if (column->before != NULL &&
			(column->before->published ||
			 (column->before->in_partition_key && table->before->published)))
			return "a publication names it or its columns";
		foreach(other, column->wanted->dependencies)
			if (((SchemaObject *) lfirst(other))->parent == column->wanted->parent &&
				((SchemaObject *) lfirst(other))->position > column->wanted->position)
				return "a generated column comes before one that it reads";
	}
	return NULL;
}

/*
 * Decide which columns of a table must move to its end, for all to be in the wanted order.  Returns
 * whether there are any.
 */
static bool
decide_order(Planner *planner, Work *table)
{
	List *tail = NIL;
	List *moving = NIL;
	const char *obstacle;
	int position = 0;
	ListCell *cell;

	foreach(cell, work_parts(table, KIND_COLUMN))
	{
		Work *column = lfirst(cell);
		bool stays = column->before != NULL && !column->drop;

		if (column->wanted->parent != table->wanted || column->wanted->optional)
			continue;
		if (tail == NIL && stays && column->before->position > position)
		{
			position = column->before->position;
			continue;
		}
		tail = lappend(tail, column);
		if (stays)
			moving = lappend(moving, column);
	}
	if (moving == NIL)
		return false;
	if ((obstacle = order_obstacle(table, tail)) != NULL)
	{
		table->keeps_order = true;
		plan_warn(planner, table->wanted,
				  psprintf("its columns cannot be reordered, as %s", obstacle),
				  "Create the table anew if their order matters.");
		return false;
	}
	foreach(cell, moving)
		plan_take_down(planner, lfirst(cell));
	return true;
}

/* Decide the order of all tables' columns.  Moving one column can make another table's move. */
static void
decide_orders(Planner *planner)
{
	for (bool moved = true; moved;)
	{
		ListCell *cell;

		moved = false;
		foreach(cell, planner->works)
		{
			Work *table = lfirst(cell);

			if (table->before != NULL && table->before->kind == KIND_TABLE && !table->drop &&
				table->wanted != NULL && !table->keeps_order && table_order_counts(table->wanted))
				moved |= decide_order(planner, table);
		}
	}
}

/* Can the drop of an extra object wait, so that columns need not be converted to be rid of it? */
static bool
can_drop_last(const Work *work)
{
	const SchemaObject *root = object_root(work->before);
	ListCell *cell;

	/* Only taking it down gets rid of what is postponed. */
	foreach(cell, root->dependents)
		if (((SchemaObject *) lfirst(cell))->postponed)
			return false;
	return root->work->wanted == NULL && root->work->successor == NULL &&
		   (object_is_type(root) || root->kind == KIND_SCHEMA || root->kind == KIND_EXTENSION ||
			object_is(root, "COLLATION"));
}

/* Raise an error if we cannot write the statement that creates or redefines an object. */
static void
require_definition(const Planner *planner, const Work *work)
{
	const SchemaObject *object = work->wanted;

	if (object->unreadable || (work_is_repaired(work) && work->before && work->before->unreadable))
		plan_refuse(planner, object, ERRCODE_LOCK_NOT_AVAILABLE,
					"Its definition could not be read, because it is locked or is being dropped.",
					"Try again when that transaction has ended. If it is the calling one, COMMIT "
					"first.");
	if (work->create && object_has(object, PROP_MANUAL))
		plan_refuse(planner, object, ERRCODE_FEATURE_NOT_SUPPORTED,
					"An object of this kind is compared, but not created or changed.",
					"Run its part of pg_dump's output on the target, or select tables that do not "
					"need it.");
}

/* Set the decisions in every Work, or raise an error. */
void
plan_decide(Planner *planner)
{
	ListCell *cell;

	foreach(cell, planner->works)
		decide_one_sided(planner, lfirst(cell));
	foreach(cell, planner->works)
	{
		Work *work = lfirst(cell);

		if (work_is_repaired(work) && work_will_exist(work) &&
			!object_is_only_privileges(work->wanted) && (work->create || work->wanted->differing))
			choose_dependencies(planner, work);
	}
	clear_names(planner);

	foreach(cell, planner->works)
		if (work_is_repaired(lfirst(cell)) && ((Work *) lfirst(cell))->before != NULL)
			decide_links(planner, lfirst(cell));
	foreach(cell, planner->works)
	{
		Work *work = lfirst(cell);

		if (work->wanted == NULL && !can_drop_last(work))
			plan_take_down(planner, work);
		else if (work_is_repaired(work) && work->before != NULL)
			decide_change(planner, work);
	}
	decide_orders(planner);

	/* What is created anew gets the source's definition, which may need something postponed. */
	foreach(cell, planner->diff->past != NULL ? planner->works : NIL)
		if (work_is_repaired(lfirst(cell)) && ((Work *) lfirst(cell))->create)
			choose_dependencies(planner, lfirst(cell));

	foreach(cell, planner->works)
	{
		Work *work = lfirst(cell);

		if (work->wanted == NULL && !work->drop)
			work->drop = work->drop_last = true;
		else if (work->create || (work_is_repaired(work) && work->before != NULL))
			require_definition(planner, work);
	}
}

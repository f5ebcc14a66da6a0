/*-------------------------------------------------------------------------
 * plan_create.c
 *	  Write the statements that create and redefine objects, dependencies first.
 *
 * Objects are visited kind by kind, in much the order of a dump, and each visit begins with what
 * the object depends on.  As in a dump, a partition is made as a table of its own with its checks
 * and indexes, and is then attached.  Its foreign keys and triggers come from its parent.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <limits.h>

#include "catalog/pg_constraint.h"
#include "miscadmin.h"

#include "base/text.h"
#include "schema/plan.h"
#include "schema/sql_text.h"

/*
 * The objects of one round are all visited before those of the next, unless one is needed sooner.
 */
typedef enum Round
{
	ROUND_SCHEMAS,
	ROUND_TYPES,
	ROUND_ROUTINES,
	ROUND_TYPE_PARTS,
	ROUND_TABLES,
	ROUND_TABLE_PARTS,
	ROUND_LINKS,
	ROUND_VIEWS,
	ROUND_REST
} Round;

static void visit(Planner *planner, Work *work);
static void visit_link(Planner *planner, Work *table);

/* Visit an object that another needs, or the one that has taken its place. */
static void
visit_needed(Planner *planner, const SchemaObject *needed)
{
	Work *work = needed->work->successor != NULL ? needed->work->successor : needed->work;

	visit(planner, work);
}

static void
visit_dependencies(Planner *planner, const SchemaObject *object)
{
	ListCell *cell;

	foreach(cell, object->dependencies)
		if (lfirst(cell) != sequence_owning_column(object))
			visit_needed(planner, lfirst(cell));
}

static void
visit_parts(Planner *planner, const Work *work, SchemaKind kind)
{
	ListCell *cell;

	foreach(cell, work_parts(work, kind))
		visit(planner, lfirst(cell));
}

/* Visit a table's checks, and also its keys and indexes if "indexes" is set. */
static void
visit_constraints(Planner *planner, const Work *table, bool indexes)
{
	ListCell *cell;

	foreach(cell, work_parts(table, KIND_CONSTRAINT))
	{
		Work *constraint = lfirst(cell);

		if (indexes ? !object_is_constraint(constraint->wanted, CONSTRAINT_FOREIGN)
					: object_is_constraint(constraint->wanted, CONSTRAINT_CHECK))
			visit(planner, constraint);
	}
	if (indexes)
		visit_parts(planner, table, KIND_INDEX);
}

/*
 * Visit what a column needs.  A new table can get a default later, so it does not wait for the
 * functions in one, which may in turn need the table.
 */
static void
visit_column_needs(Planner *planner, const Work *column, bool in_new_table)
{
	ListCell *default_cell;
	ListCell *cell;

	foreach(cell, column->wanted->dependencies)
	{
		const SchemaObject *needed = lfirst(cell);

		if (needed->kind != KIND_COLUMN)
			visit_needed(planner, needed);
		if (needed->kind == KIND_DOMAIN && needed->work->wanted != NULL)
			visit_parts(planner, needed->work, KIND_CONSTRAINT);
	}
	foreach(default_cell, column->create ? work_parts(column, KIND_DEFAULT) : NIL)
		foreach(cell, ((Work *) lfirst(default_cell))->wanted->dependencies)
			if (!in_new_table || ((SchemaObject *) lfirst(cell))->kind != KIND_ROUTINE)
				visit_needed(planner, lfirst(cell));
}

/* Create a table, or change its columns.  A new inheritance child gets much from its parents. */
static void
make_table(Planner *planner, Work *table)
{
	bool inherits = table->create && !object_has(table->wanted, PROP_BOUND);
	ListCell *cell;
	ListCell *column;

	foreach(cell, table->wanted->origins)
	{
		Work *parent = ((SchemaObject *) lfirst(cell))->work;

		visit(planner, parent);
		if (!inherits || !parent->exists)
			continue;
		visit_constraints(planner, parent, false);
		foreach(column, work_parts(parent, KIND_COLUMN))
			visit_parts(planner, lfirst(column), KIND_DEFAULT);
	}
	foreach(cell, work_parts(table, KIND_COLUMN))
		visit_column_needs(planner, lfirst(cell), table->create);
	if (table->create)
		plan_create_table(planner, table);
	else
		plan_alter_table(planner, table);
}

/* Attach a partition's index to its parent's, unless it is attached or either is not there. */
static void
attach_index(Planner *planner, Work *index)
{
	const SchemaObject *parent = index->wanted->origins ? linitial(index->wanted->origins) : NULL;

	if (parent == NULL || index->linked || !index->exists || !parent->work->exists ||
		!object_root(index->wanted)->work->linked)
		return;
	plan_add(planner, index, "ALTER INDEX %s ATTACH PARTITION %s", object_sql(parent->work->wanted),
			 object_sql(index->wanted));
	index->linked = true;
}

/* Tie a table to its wanted parents, once it has all that they require of it. */
static void
visit_link(Planner *planner, Work *table)
{
	ListCell *cell;

	visit(planner, table);
	if (table->linked || !table->exists || table->wanted == NULL || table->wanted->origins == NIL)
		return;
	foreach(cell, table->wanted->origins)
		if (work_will_exist(((SchemaObject *) lfirst(cell))->work))
			visit_constraints(planner, ((SchemaObject *) lfirst(cell))->work, false);
	visit_constraints(planner, table, true);
	if (!table->linked)
		plan_link_table(planner, table);
}

/* Return the Works of what will inherit from an object.  The target may have heirs of its own. */
static List *
list_heirs(const Work *work)
{
	List *own = work->before != NULL && work->before != work->wanted ? work->before->heirs : NIL;
	List *heirs = NIL;
	ListCell *cell;

	foreach(cell, list_concat_copy(work->wanted->heirs, own))
	{
		SchemaObject *heir = lfirst(cell);

		if (heir->work->wanted == heir && work_will_exist(heir->work))
			heirs = lappend(heirs, heir->work);
	}
	return heirs;
}

/*
 * Get the partitions ready for a new index or key of their parent.  Returns "ONLY " if that is to
 * be made on the parent alone, and else an empty string: PostgreSQL must then build it on those
 * partitions for which we know no definition.
 */
static const char *
prepare_partitions(Planner *planner, const Work *index)
{
	const Work *table = object_root(index->wanted)->work;
	List *partitions = list_heirs(table);
	List *heirs = list_heirs(index);
	ListCell *cell;

	if (!table_is_partitioned(table->wanted))
		return "";
	foreach(cell, heirs)
		visit(planner, lfirst(cell));
	foreach(cell, partitions)
		visit_link(planner, lfirst(cell));
	return list_length(heirs) == list_length(partitions) || object_has(index->wanted, PROP_INVALID)
			   ? "ONLY "
			   : "";
}

/* Finish an object that has just been created: run its further clauses, and attach its heirs. */
static void
finish_creation(Planner *planner, Work *work)
{
	ListCell *cell;

	foreach(cell, array_parse(object_get(work->wanted, PROP_CLAUSES)))
		plan_add(planner, work, "%s %s", alter_sql(work->wanted), (char *) lfirst(cell));
	foreach(cell, work->wanted->kind == KIND_INDEX ? list_heirs(work) : NIL)
		attach_index(planner, lfirst(cell));
}

/* Return the OID of the parent's index that a partition's is to join, or OID_MAX if that is new. */
static Oid
parent_index_oid(const Work *index)
{
	const SchemaObject *parent = index->wanted->origins ? linitial(index->wanted->origins) : NULL;

	return parent != NULL && !parent->work->create && parent->work->before != NULL
			   ? parent->work->before->address.objectId
			   : OID_MAX;
}

/*
 * Create an index.  ATTACH PARTITION pairs indexes that are alike in the order of their OIDs, so a
 * partition's are created in the order of its parent's.
 */
static void
create_index(Planner *planner, Work *index)
{
	const SchemaObject *object = index->wanted;
	const char *only;
	ListCell *cell;

	foreach(cell, work_parts(object_root(object)->work, KIND_INDEX))
		if (parent_index_oid(lfirst(cell)) < parent_index_oid(index))
			visit(planner, lfirst(cell));
	only = prepare_partitions(planner, index);
	plan_add(planner, index, "CREATE %sINDEX %s ON %s%s %s",
			 object_has(object, PROP_UNIQUE) ? "UNIQUE " : "", sql_quote_name(object->name), only,
			 object_sql(object->parent), exact_sql(object, PROP_DEFINITION));
	work_mark_created(planner, index);
	finish_creation(planner, index);
}

/* Return a constraint's definition, with the options of its index. */
static char *
constraint_sql(const SchemaObject *constraint, const SchemaObject *index)
{
	char *sql = exact_sql(constraint, PROP_DEFINITION);
	const char *end = sql_find_keyword(sql, "DEFERRABLE");

	if (index == NULL || !object_has(index, PROP_OPTIONS))
		return psprintf("%s%s", sql, object_has(constraint, PROP_INVALID) ? " NOT VALID" : "");
	end = end != NULL ? end - 1 : sql + strlen(sql);
	return psprintf("%s %s%s", pnstrdup(sql, end - sql),
					property_clause(PROP_OPTIONS, object_get(index, PROP_OPTIONS)), end);
}

static void
create_constraint(Planner *planner, Work *constraint)
{
	const SchemaObject *object = constraint->wanted;
	const SchemaObject *holder = object_root(object);
	const SchemaObject *index = object_part(object, KIND_INDEX);
	const char *only = index != NULL ? prepare_partitions(planner, index->work) : "";

	plan_add(planner, constraint, "ALTER %s %s%s ADD CONSTRAINT %s %s",
			 holder->kind == KIND_DOMAIN ? "DOMAIN" : "TABLE", only,
			 object_sql(holder), sql_quote_name(object->name),
			 constraint_sql(object, index));
	work_mark_created(planner, constraint);
	work_mark_done(constraint, PROP_INVALID);
	if (index != NULL)
	{
		work_mark_done(index->work, PROP_OPTIONS);
		finish_creation(planner, index->work);
	}
}

/*
 * Does a check, a foreign key or a trigger get to its table from a parent, without a statement of
 * its own?  If so, note that it is there.
 */
static bool
arrives_from_parent(Planner *planner, Work *work)
{
	const SchemaObject *object = work->wanted;
	bool is_check = object_is_constraint(object, CONSTRAINT_CHECK);
	Work *origin = object->origins != NIL ? ((SchemaObject *) linitial(object->origins))->work
										  : NULL;

	if (origin == NULL || object_part(object, KIND_INDEX) != NULL || object->kind == KIND_INDEX)
		return false;
	visit(planner, origin);
	if (!origin->exists || (is_check && (!object_root(object)->work->linked ||
										 object_has(object, PROP_ALSO_LOCAL))))
		return false;
	work_mark_created(planner, work);
	work_mark_done(work, PROP_INVALID);
	property_set(&work->state, PROP_ENABLED, property_get(&origin->state, PROP_ENABLED));
	return true;
}

/* Does an object need one whose statement is waiting for it? */
static bool
closes_cycle(const SchemaObject *object)
{
	ListCell *cell;

	foreach(cell, object->dependencies)
	{
		const Work *needed = ((SchemaObject *) lfirst(cell))->work;

		if (needed->creating == VISIT_UNDER_WAY && !needed->exists)
			return true;
	}
	return false;
}

/* Create a view that has the right columns and no rows, for a function that the real one needs. */
static void
create_stand_in(Planner *planner, Work *view)
{
	List *columns = NIL;
	ListCell *cell;

	foreach(cell, object_parts(view->wanted, KIND_ATTRIBUTE))
		columns = lappend(columns, psprintf("NULL::%s AS %s", typed_sql(lfirst(cell)),
											sql_quote_name(((SchemaObject *) lfirst(cell))->name)));
	plan_add(planner, view, "CREATE VIEW %s AS SELECT %s", object_sql(view->wanted),
			 join_text(columns, ", "));
	work_mark_created(planner, view);
}

/* Create a view, or give it another query.  That resets its options. */
static void
define_view(Planner *planner, Work *view)
{
	const SchemaObject *object = view->wanted;
	const char *method = object_get(object, PROP_ACCESS_METHOD);
	bool is_plain = object_is(object, "VIEW");
	ListCell *cell;

	plan_add(planner, view, "CREATE %s%s %s%s%s AS\n%s%s", view->exists ? "OR REPLACE " : "",
			 object->keyword, object_sql(object), method ? " USING " : "", method ? method : "",
			 exact_sql(object, PROP_DEFINITION), is_plain ? "" : "\nWITH NO DATA");
	if (!view->exists)
		work_mark_created(planner, view);
	property_set(&view->state, PROP_OPTIONS, NULL);
	foreach(cell, object_parts(object, KIND_ATTRIBUTE))
		if (!((SchemaObject *) lfirst(cell))->work->exists)
			work_mark_created(planner, ((SchemaObject *) lfirst(cell))->work);
	if (object_has(object, PROP_POPULATED) &&
		!(planner->options.for_copy && object->is_source && !object->ignored))
		planner->refreshes = lappend(planner->refreshes, view);
}

/* Return the one statement that creates an object of a simple kind.  Some also redefine it. */
static char *
definition_sql(const SchemaObject *object)
{
	switch (object->kind)
	{
		case KIND_SCHEMA:
			return psprintf("CREATE SCHEMA %s", object_sql(object));
		case KIND_EXTENSION:
			return psprintf("CREATE EXTENSION %s SCHEMA %s", object_sql(object),
							object_get(object, PROP_EXTENSION_SCHEMA));
		case KIND_DEFAULT:
			return psprintf("%s SET DEFAULT %s", alter_sql(object->parent),
							exact_sql(object, PROP_DEFINITION));
		case KIND_SECURITY_LABEL:
			return psprintf("SECURITY LABEL FOR %s ON %s %s", sql_quote_name(object->name),
							object_designation(object->parent),
							sql_find_keyword(object_get(object, PROP_DEFINITION), "IS"));
		default:
			break;
	}
	return exact_sql(object, PROP_DEFINITION);
}

/* Create or redefine an object of a simple kind. */
static void
define_simple(Planner *planner, Work *work)
{
	static const Property suffixes[] = {PROP_USING, PROP_WITH_CHECK, PROP_FDW_OPTIONS};
	const SchemaObject *object = work->wanted;
	List *clauses = list_make1(definition_sql(object));

	if (object->kind == KIND_POLICY)
		clauses = lcons(psprintf("CREATE %s", object_designation(object)), clauses);
	for (int i = 0; i < (int) lengthof(suffixes); i++)
		if (object_has(object, suffixes[i]))
			clauses = lappend(clauses, sql_exact_form(property_clause(
										   suffixes[i], object_get(object, suffixes[i]))));
	plan_add(planner, work, "%s", join_text(clauses, " "));
	if (work->exists)
		return;
	work_mark_created(planner, work);
	work_mark_done(work, PROP_FDW_OPTIONS);
	work_mark_done(work, PROP_EXTENSION_SCHEMA);
	work_mark_done(work, PROP_EXTENSION_VERSION);
	finish_creation(planner, work);
}

/*
 * Move and update an extension.  Another major version's files may not have the source's version.
 */
static void
alter_extension(Planner *planner, Work *extension)
{
	const SchemaObject *object = extension->wanted;

	if (work_differs(extension, PROP_EXTENSION_SCHEMA))
		plan_add(planner, extension, "%s SET SCHEMA %s", alter_sql(object),
				 object_get(object, PROP_EXTENSION_SCHEMA));
	if (!work_differs(extension, PROP_EXTENSION_VERSION))
		return;
	if (planner->diff->source->remote->version / 10000 == planner->version / 10000)
		plan_add(planner, extension, "%s UPDATE TO %s", alter_sql(object),
				 sql_literal(object_get(object, PROP_EXTENSION_VERSION)));
	else
		plan_add(planner, extension, "%s UPDATE", alter_sql(object));
}

/* Does an object call a function that gets another definition, directly or through others? */
static bool
calls_redefined_function(const SchemaObject *object)
{
	List *callers = list_make1(unconstify(SchemaObject *, object));
	ListCell *cell;

	for (int i = 0; i < list_length(callers); i++)
		foreach(cell, ((SchemaObject *) list_nth(callers, i))->dependencies)
		{
			SchemaObject *needed = lfirst(cell);

			if (needed->kind != KIND_ROUTINE)
				continue;
			if (work_differs(needed->work, PROP_DEFINITION))
				return true;
			callers = list_append_unique_ptr(callers, needed);
		}
	return false;
}

/*
 * Rebuild an index that is invalid, or whose entries a function has computed that has changed.
 * That of a partitioned table has only its heirs.
 */
static void
rebuild_index(Planner *planner, Work *index)
{
	if (!index->is_new && !table_is_partitioned(object_root(index->wanted)) &&
		(work_differs(index, PROP_INVALID) ||
		 (planner->diff->past == NULL && calls_redefined_function(index->wanted))))
		plan_add(planner, index, "REINDEX INDEX %s", object_sql(index->wanted));
}

/* Write the statements for an object whose dependencies are in place. */
static void
make_object(Planner *planner, Work *work)
{
	bool is_absent = !work->exists;

	switch (work->wanted->kind)
	{
		case KIND_TABLE:
			make_table(planner, work);
			break;
		case KIND_ENUM:
		case KIND_DOMAIN:
		case KIND_COMPOSITE:
			(is_absent ? plan_create_type : plan_alter_type)(planner, work);
			break;
		case KIND_SEQUENCE:
			(is_absent ? plan_create_sequence : plan_alter_sequence)(planner, work);
			break;
		case KIND_VIEW:
			if (work->create || work_differs(work, PROP_DEFINITION))
				define_view(planner, work);
			break;
		case KIND_INDEX:
			(is_absent ? create_index : rebuild_index)(planner, work);
			break;
		case KIND_CONSTRAINT:
			if (is_absent && !arrives_from_parent(planner, work))
				create_constraint(planner, work);
			visit_parts(planner, work, KIND_INDEX);
			break;
		case KIND_EXTENSION:
			(is_absent ? define_simple : alter_extension)(planner, work);
			break;
		case KIND_COLUMN:
		case KIND_ATTRIBUTE:
		case KIND_ENUM_LABEL:
		case KIND_MEMBER:
		case KIND_DEFAULT_PRIVILEGES:
			break;
		default:
			if (is_absent ? !arrives_from_parent(planner, work)
						  : !work->is_new && work_differs(work, PROP_DEFINITION))
				define_simple(planner, work);
			break;
	}
}

/* Write the statements for an object, after those for all that it needs. */
static void
visit(Planner *planner, Work *work)
{
	const SchemaObject *object = work->wanted;

	check_stack_depth();
	if (work->creating != VISIT_NOT_BEGUN || !work_will_exist(work))
		return;
	if (object->kind == KIND_VIEW && object_is(object, "VIEW") && closes_cycle(object))
	{
		if (!work->exists)
			create_stand_in(planner, work);
		return;
	}

	/* The parent's visit may come round to this part, and must not then skip it. */
	if (object->parent != NULL)
		visit(planner, object->parent->work);
	if (work->creating != VISIT_NOT_BEGUN)
		return;
	work->creating = VISIT_UNDER_WAY;
	if (object->kind != KIND_COLUMN)
		visit_dependencies(planner, object);
	make_object(planner, work);
	work->creating = VISIT_DONE;
}

/* Return the round in which an object is visited. */
static Round
round_of(const SchemaObject *object)
{
	const SchemaObject *root = object_root(object);

	if (root->kind == KIND_SCHEMA)
		return object == root ? ROUND_SCHEMAS : ROUND_REST;
	if (root->kind == KIND_EXTENSION || object_is_type(root))
		return object == root ? ROUND_TYPES : ROUND_TYPE_PARTS;
	if (root->kind == KIND_ROUTINE || root->kind == KIND_OTHER)
		return ROUND_ROUTINES;
	switch (object->kind)
	{
		case KIND_TABLE:
		case KIND_COLUMN:
		case KIND_SEQUENCE:
			return ROUND_TABLES;
		case KIND_DEFAULT:
		case KIND_INDEX:
		case KIND_CONSTRAINT:
			if (root->kind == KIND_TABLE && !object_is_constraint(object, CONSTRAINT_FOREIGN))
				return ROUND_TABLE_PARTS;
			return ROUND_REST;
		case KIND_VIEW:
			return ROUND_VIEWS;
		default:
			return ROUND_REST;
	}
}

/* Write the statements that create the schemas, or else those for all other objects. */
void
plan_creations(Planner *planner, bool of_schemas)
{
	ListCell *cell;

	for (Round round = ROUND_SCHEMAS; round <= (of_schemas ? ROUND_SCHEMAS : ROUND_REST); round++)
		foreach(cell, planner->works)
		{
			Work *work = lfirst(cell);

			if (!work_will_exist(work))
				continue;
			if (round == round_of(work->wanted))
				visit(planner, work);
			else if (round == ROUND_LINKS && work->wanted->kind == KIND_TABLE)
				visit_link(planner, work);
			else if (round == ROUND_LINKS && work->wanted->kind == KIND_INDEX)
				attach_index(planner, work);
		}
}

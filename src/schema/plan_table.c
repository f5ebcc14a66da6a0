/*-------------------------------------------------------------------------
 * plan_table.c
 *	  Write the statements that create a table, change its columns, and tie it to its parents.
 *
 * A table's parents have had their turn.  What their statements did to its columns is done, and
 * needs no statement here.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_constraint.h"

#include "base/text.h"
#include "schema/plan.h"
#include "schema/sql_text.h"

/* The state of changing one table's columns. */
typedef struct TableChange
{
	Planner *planner;
	Work *table;
	char *alter; /* "ALTER TABLE" and its name */

	/* These wait to be done by one statement, so that the table is rewritten only once. */
	List *conversions; /* "ALTER COLUMN ... TYPE ..." */
	Work *first_converted;
} TableChange;

/* Return the Works of a table's parents that the target will have. */
static List *
list_parents(const Work *table)
{
	List *parents = NIL;
	ListCell *cell;

	foreach(cell, table->wanted->origins)
		if (((SchemaObject *) lfirst(cell))->work->exists)
			parents = lappend(parents, ((SchemaObject *) lfirst(cell))->work);
	return parents;
}

/* Return the column of a parent whose statements reach this one too, or NULL. */
static Work *
tied_origin(const Work *column)
{
	ListCell *cell;

	foreach(cell, column->wanted->parent->work->linked ? column->wanted->origins : NIL)
		if (((SchemaObject *) lfirst(cell))->work->exists)
			return ((SchemaObject *) lfirst(cell))->work;
	return NULL;
}

/* Write CREATE TABLE, with the columns and all that cannot be changed later. */
void
plan_create_table(Planner *planner, Work *table)
{
	static const Property suffixes[] = {PROP_PARTITION_KEY, PROP_DEFINITION, PROP_FDW_OPTIONS};
	const SchemaObject *object = table->wanted;
	const char *method = object_get(object, PROP_ACCESS_METHOD);
	List *works = work_parts(table, KIND_COLUMN);
	List *columns = NIL;
	List *parents = NIL;
	List *clauses = list_make1("");
	ListCell *cell;

	work_mark_created(planner, table);
	foreach(cell, object_has(object, PROP_BOUND) ? NIL : list_parents(table))
		parents = lappend(parents, object_sql(((Work *) lfirst(cell))->wanted));
	if ((table->linked = parents != NIL))
		clauses = lappend(clauses, psprintf("INHERITS (%s)", join_text(parents, ", ")));
	foreach(cell, works)
	{
		Work *column = lfirst(cell);
		const Work *origin = tied_origin(column);

		if (origin == NULL || object_has(column->wanted, PROP_ALSO_LOCAL))
			columns = lappend(columns,
							  psprintf("\n    %s", column_definition_sql(planner, column, true)));
		if (origin != NULL)
			column_mark_inherited(planner, column, origin);
	}
	for (int i = 0; i < (int) lengthof(suffixes); i++)
		if (object_has(object, suffixes[i]))
			clauses = lappend(clauses, sql_exact_form(property_clause(
										   suffixes[i], object_get(object, suffixes[i]))));
	if (method != NULL)
		clauses = lappend(clauses, psprintf("USING %s", method));

	plan_add(planner, table, "CREATE %s%s %s (%s\n)%s",
			 object_has(object, PROP_UNLOGGED) ? "UNLOGGED " : "", object->keyword,
			 object_sql(object), join_text(columns, ","), join_text(clauses, " "));
	work_mark_done(table, PROP_FDW_OPTIONS);
	foreach(cell, works)
		plan_column_constraints(planner, lfirst(cell));
}

/* Write the statement for the conversions that are waiting. */
static void
flush_conversions(TableChange *change)
{
	Planner *planner = change->planner;
	Work *subject = list_length(change->conversions) == 1 ? change->first_converted : change->table;

	if (change->conversions == NIL)
		return;
	plan_add(planner, subject, "%s %s", change->alter, join_text(change->conversions, ",\n    "));
	planner->converted = list_append_unique_ptr(planner->converted, change->table);
	change->conversions = NIL;
}

/* Have a column get its wanted type, and the values of the column that has the quoted name. */
static void
add_conversion(TableChange *change, Work *column, const char *from)
{
	if (change->conversions == NIL)
		change->first_converted = column;
	change->conversions =
		lappend(change->conversions,
				psprintf("ALTER COLUMN %s TYPE %s%s", sql_quote_name(column->wanted->name),
						 typed_sql(column->wanted),
						 column_conversion_sql(change->planner, column, from)));
}

/* Convert the columns that stay in their places.  That resets how their values are stored. */
static void
convert_columns(TableChange *change, List *columns)
{
	ListCell *cell;

	foreach(cell, columns)
	{
		Work *column = lfirst(cell);

		if (column->create || column->conversion == CONVERT_NOT)
			continue;
		if (tied_origin(column) == NULL || tied_origin(column)->conversion == CONVERT_NOT)
			add_conversion(change, column, sql_quote_name(column->wanted->name));
		property_set(&column->state, PROP_STORAGE, NULL);
		property_set(&column->state, PROP_COMPRESSION, NULL);
	}
}

/* Add a column, which may take the place of one that has been set aside. */
static void
add_column(TableChange *change, Work *column)
{
	Planner *planner = change->planner;
	const SchemaObject *object = column->wanted;
	char *name = sql_quote_name(object->name);

	if (column->old_name != NULL && !object_has(object, PROP_GENERATED))
	{
		/* The wanted type may be a domain that refuses nulls.  No trigger fires as it is filled. */
		plan_add(planner, column, "%s ADD COLUMN %s boolean", change->alter, name);
		add_conversion(change, column, column->old_name);
		work_mark_created(planner, column);
		return;
	}

	/* No column can be converted once a generated one reads it. */
	if (object_has(object, PROP_GENERATED))
		flush_conversions(change);
	plan_add(planner, column, "%s ADD COLUMN %s", change->alter,
			 column_definition_sql(planner, column, change->table->before->heirs == NIL));
	if (column->old_name != NULL)
		plan_check_rows(planner, column,
						psprintf("%s IS NULL OR %s::text IS NOT DISTINCT FROM %s::text",
								 column->old_name, column->old_name, name),
						"Some rows have other values in it than its expression gives.");
}

/* Does a generated column read one that is yet to be added? */
static bool
reads_absent_column(const Work *column)
{
	ListCell *cell;

	foreach(cell, column->wanted->dependencies)
		if (((SchemaObject *) lfirst(cell))->kind == KIND_COLUMN &&
			!((SchemaObject *) lfirst(cell))->work->exists)
			return true;
	return false;
}

/* Add the columns that are new or have moved, and then drop those that have been set aside. */
static void
add_columns(TableChange *change, List *columns)
{
	List *postponed = NIL;
	List *drops = NIL;
	ListCell *cell;

	foreach(cell, columns)
	{
		Work *column = lfirst(cell);

		if (!column->create)
			continue;
		if (tied_origin(column) != NULL)
			column_mark_inherited(change->planner, column, tied_origin(column));
		else if (reads_absent_column(column))
			postponed = lappend(postponed, column);
		else
			add_column(change, column);
		if (column->old_name != NULL)
			drops = lcons(psprintf("DROP COLUMN %s", column->old_name), drops);
	}
	foreach(cell, postponed)
		add_column(change, lfirst(cell));
	flush_conversions(change);
	if (drops != NIL)
		plan_add(change->planner, change->table, "%s %s", change->alter, join_text(drops, ", "));
}

/* Change how a table is stored.  From 15 on, its sequences become logged or unlogged with it. */
static void
alter_storage(Planner *planner, Work *table)
{
	const SchemaObject *object = table->wanted;
	ListCell *cell;

	if (work_differs(table, PROP_ACCESS_METHOD))
		plan_add(planner, table, "%s SET %s", alter_sql(object),
				 property_clause(PROP_ACCESS_METHOD, object_get(object, PROP_ACCESS_METHOD)));
	if (!work_differs(table, PROP_UNLOGGED))
		return;
	plan_add(planner, table, "%s SET %s", alter_sql(object),
			 property_clause(PROP_UNLOGGED, object_get(object, PROP_UNLOGGED)));
	foreach(cell, object_parts(table->before, KIND_COLUMN))
	{
		const SchemaObject *sequence = column_owned_sequence(lfirst(cell));

		if (sequence != NULL && (sequence->parent != NULL || sequence->work->linked))
			property_set(&sequence->work->state, PROP_UNLOGGED, object_get(object, PROP_UNLOGGED));
	}
}

/* Write the statements that give a table which the target has its wanted columns. */
void
plan_alter_table(Planner *planner, Work *table)
{
	TableChange change = {planner, table, psprintf("ALTER TABLE %s", object_sql(table->wanted)),
						  NIL, NULL};
	List *columns = work_parts(table, KIND_COLUMN);
	ListCell *cell;

	/* A foreign key keeps a table from being truncated, but does not act under the replica role. */
	if (table->wanted->discards_values && table_holds_rows(table->wanted))
		plan_add(planner, table, "%s ONLY %s",
				 planner->diff->target->remote->replica_role ? "DELETE FROM" : "TRUNCATE",
				 object_sql(table->wanted));
	alter_storage(planner, table);
	plan_free_not_null_names(planner, columns);
	convert_columns(&change, columns);
	add_columns(&change, columns);
	foreach(cell, columns)
		if (work_is_repaired(lfirst(cell)) || ((Work *) lfirst(cell))->create)
			plan_column_constraints(planner, lfirst(cell));
}

/* Will a table have a part of the same kind and name as another table's? */
static bool
has_namesake(const Work *table, const SchemaObject *part)
{
	ListCell *cell;

	foreach(cell, list_concat(work_parts(table, part->kind), table->adopted))
		if (((Work *) lfirst(cell))->wanted->kind == part->kind &&
			strcmp(((Work *) lfirst(cell))->wanted->name, part->name) == 0)
			return true;
	return false;
}

/* Return the clause that gives another table a column or a check of the target's own. */
static char *
adoption_sql(const SchemaObject *part)
{
	const SchemaObject *default_value = object_part(part, KIND_DEFAULT);
	char *name = sql_quote_name(part->name);
	char *value = "";

	if (part->kind == KIND_CONSTRAINT)
		return psprintf("ADD CONSTRAINT %s %s%s", name, exact_sql(part, PROP_DEFINITION),
						object_has(part, PROP_INVALID) ? " NOT VALID" : "");
	if (object_has(part, PROP_GENERATED))
		value = psprintf(" GENERATED ALWAYS AS (%s) %s", exact_sql(part, PROP_GENERATED),
						 object_get(part, PROP_GENERATION));
	else if (default_value != NULL)
		value = psprintf(" DEFAULT %s", exact_sql(default_value, PROP_DEFINITION));
	return psprintf("ADD COLUMN %s %s%s%s", name, typed_sql(part), value,
					object_has(part, PROP_NOT_NULL) ? " NOT NULL" : "");
}

/*
 * Give a table the columns and checks that its parent has on the target alone.  It cannot be tied
 * to the parent without them.
 */
static void
adopt_own_parts(Planner *planner, Work *table, const Work *parent)
{
	List *parts = list_concat(work_parts(parent, KIND_COLUMN), work_parts(parent, KIND_CONSTRAINT));
	ListCell *cell;

	foreach(cell, list_concat(parts, parent->adopted))
	{
		Work *part = lfirst(cell);
		const SchemaObject *object = part->wanted;

		if (object->is_source || !part->exists || has_namesake(table, object) ||
			(object->kind == KIND_CONSTRAINT &&
			 (!object_is_constraint(object, CONSTRAINT_CHECK) ||
			  sql_find_keyword(object_get(object, PROP_DEFINITION), "INHERIT") != NULL)))
			continue;
		plan_add(planner, table, "ALTER TABLE %s %s", object_sql(table->wanted),
				 adoption_sql(object));
		table->adopted = lappend(table->adopted, part);
	}
}

/* Write the statements that make a table a partition or a child of its wanted parents. */
void
plan_link_table(Planner *planner, Work *table)
{
	const SchemaObject *object = table->wanted;
	ListCell *cell;

	foreach(cell, list_parents(table))
	{
		char *parent = object_sql(((Work *) lfirst(cell))->wanted);

		adopt_own_parts(planner, table, lfirst(cell));
		if (object_has(object, PROP_BOUND))
			plan_add(planner, table, "ALTER TABLE %s ATTACH PARTITION %s %s", parent,
					 object_sql(object), object_get(object, PROP_BOUND));
		else
			plan_add(planner, table, "ALTER TABLE %s INHERIT %s", object_sql(object), parent);
		table->linked = table->relinked = true;
	}
}

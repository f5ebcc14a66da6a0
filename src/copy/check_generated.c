/*-------------------------------------------------------------------------
 * check_generated.c
 *	  Check that a stream can keep the source's generated columns up to date on the target.
 *
 * A copy reads a generated column like any other, but a stream's changes usually lack it.  The
 * target must then generate it too.  In a plain column, updated rows would keep the old value and
 * new rows would get none.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "apply/apply.h"
#include "base/text.h"
#include "copy/check.h"
#include "route/route.h"

/* This has a row for each table in $1 and column in $2, in the same order. */
static const char expressions_sql[] =
	"SELECT pg_get_expr(adbin, adrelid), attgenerated = 'v'"
	" FROM unnest($1::oid[], $2::name[]) WITH ORDINALITY w(attrelid, attname, position)"
	"  LEFT JOIN pg_attribute a USING (attrelid, attname)"
	"  LEFT JOIN pg_attrdef ON (adrelid, adnum) = (a.attrelid, attnum) AND attgenerated <> ''"
	" ORDER BY position";

/* The columns of expressions_sql. */
enum
{
	FIELD_EXPRESSION, /* null if the column is not generated, or is gone */
	FIELD_IS_VIRTUAL
};

/* Run expressions_sql on one node, for a list of TablePair and one of as many TableColumn. */
static PGresult *
read_expressions(Preflight *preflight, bool on_target, List *pairs, List *columns)
{
	return remote_query(on_target ? preflight->target : preflight->source, expressions_sql, 2,
						tables_oid_array(pairs_tables(pairs, on_target)),
						array_of_texts(column_names(columns)));
}

/* Return why a stream does not send a generated column, as a clause, or NULL if it does. */
static const char *
why_not_sent(const Preflight *preflight, const TablePair *pair, bool is_virtual)
{
	if (is_virtual)
		return "PostgreSQL does not send virtual columns";
	if (preflight->source->version < 180000)
		return "PostgreSQL does not send generated columns before version 18";
	if (preflight->routing != NULL)
	{
		const TableRouting *routed = routing_for_table(preflight->routing, pair->source->name);

		/* A row that moves is read from the source without them; see route/change_tables.c. */
		if (routed->condition != NULL || routed->mapping != NULL)
			return "the generated columns of a routed or mapped table are not sent";
	}
	return NULL;
}

/* Add an error if a column that only the source generates would go stale. */
static void
check_plain_column(Preflight *preflight, const TablePair *pair, const TableColumn *column,
				   const char *expression, bool is_virtual)
{
	const char *why = why_not_sent(preflight, pair, is_virtual);

	if (why != NULL)
		preflight_add_error(
			preflight, ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, pair->source->name,
			psprintf("column %s of table %s is generated on the source but not on node \"%s\", "
					 "and %s",
					 column->sql, pair->source->name, preflight->target->node->name, why),
			psprintf("Drop the column there, and add it again as %s GENERATED ALWAYS AS (%s) %s. "
					 "A new destination can be added with if_exists => 'replace' instead.",
					 column->type, expression,
					 is_virtual && preflight->target->version >= 180000 ? "VIRTUAL" : "STORED"));
}

/*
 * Add an error for each generated column of a streamed table that would go stale on the target, and
 * a warning for each that the target generates by another expression.  That is no error, because
 * two expressions can read differently and give the same values.
 *
 * Tables and columns that the target lacks are left to copy_check_pairs().
 */
void
copy_check_generated_columns(Preflight *preflight)
{
	List *pairs = NIL;
	List *columns = NIL;
	PGresult *on_source;
	PGresult *on_target;
	ListCell *cell;

	foreach(cell, streamable_pairs(preflight->pairs))
	{
		TablePair *pair = lfirst(cell);

		if (pair->error != NULL || pair->target == NULL)
			continue;
		for (int i = 0; i < pair->source->ncolumns; i++)
		{
			TableColumn *column = &pair->source->columns[i];

			if (column->generated && table_column(pair->target, column->name) != NULL)
			{
				pairs = lappend(pairs, pair);
				columns = lappend(columns, column);
			}
		}
	}
	if (pairs == NIL)
		return;

	on_source = read_expressions(preflight, false, pairs, columns);
	on_target = read_expressions(preflight, true, pairs, columns);
	foreach(cell, pairs)
	{
		const TablePair *pair = lfirst(cell);
		int row = foreach_current_index(cell);
		const TableColumn *column = list_nth(columns, row);
		const char *ours = remote_text(on_source, row, FIELD_EXPRESSION);
		const char *theirs = remote_text(on_target, row, FIELD_EXPRESSION);

		if (ours == NULL)
			continue;
		if (theirs == NULL)
			check_plain_column(preflight, pair, column, ours,
							   remote_bool(on_source, row, FIELD_IS_VIRTUAL));
		else if (strcmp(ours, theirs) != 0)
			preflight_add_warning(
				preflight, pair->source->name,
				psprintf("column %s of table %s is generated as %s on the source but as %s "
						 "on node \"%s\"",
						 column->sql, pair->source->name, ours, theirs,
						 preflight->target->node->name),
				"The node computes its own values. "
				"With if_exists => 'replace', it gets the source's expression.");
	}
}

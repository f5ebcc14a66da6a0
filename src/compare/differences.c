/*-------------------------------------------------------------------------
 * differences.c
 *	  Fetch the rows that differ, and keep some of them for the view tandem.differences.
 *
 * These rows are only for users to read.  The counts of a compare, and its repair, go by the
 * candidates, of which all are kept.
 *
 * Each difference is written as a JSON object, and an array of those is stored by one statement.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/json.h"
#include "utils/memutils.h"

#include "base/json.h"
#include "base/text.h"
#include "compare/catalog.h"

/* The differences are stored whenever their JSON has grown to this size. */
#define FLUSH_BYTES (1024 * 1024)

/*
 * Return the text of one of the source's columns in a fetched row, or NULL for null.  Both nodes'
 * rows are fetched with all the source's columns, in the source's order.
 */
static const char *
column_value(const Comparison *comparison, const PGresult *row, const TableColumn *column)
{
	int field = 1 + (column - comparison->pair->source->columns);

	return PQgetisnull(row, 0, field) ? NULL : PQgetvalue(row, 0, field);
}

/*
 * Append a member "name" that is an object with some of the source's columns of a row.  "table"
 * is the one that the row came from, whose types say how to show the values.
 */
static void
append_row(StringInfo json, const Comparison *comparison, const char *name, const PGresult *row,
		   const TableInfo *table, List *columns)
{
	ListCell *cell;

	appendStringInfo(json, ", \"%s\": {", name);
	foreach(cell, columns)
	{
		const TableColumn *column = lfirst(cell);
		const TableColumn *typed = column;

		if (table != comparison->pair->source)
			typed = table_column(table, column->name);
		if (foreach_current_index(cell) > 0)
			appendStringInfoChar(json, ',');
		escape_json(json, column->name);
		appendStringInfoChar(json, ':');
		json_append_value(json, typed->base_type, column_value(comparison, row, column));
	}
	appendStringInfoChar(json, '}');
}

/* Append the member "columns", with the names of those that print differently in the two rows. */
static void
append_changed_columns(StringInfo json, const Comparison *comparison, const PGresult *source,
					   const PGresult *target)
{
	const char *separator = "";
	ListCell *cell;

	appendStringInfoString(json, ", \"columns\": [");
	foreach(cell, comparison->columns)
	{
		const TableColumn *column = lfirst(cell);
		const char *on_source = column_value(comparison, source, column);
		const char *on_target = column_value(comparison, target, column);

		if (on_source == NULL && on_target == NULL)
			continue;
		if (on_source != NULL && on_target != NULL && strcmp(on_source, on_target) == 0)
			continue;
		appendStringInfoString(json, separator);
		escape_json(json, column->name);
		separator = ",";
	}
	appendStringInfoChar(json, ']');
}

/*
 * Append the object of one difference to an array for differences_insert(), and open the array if
 * "json" is empty.  A node's row is NULL if the difference is that the node lacks it.
 */
static void
append_difference(StringInfo json, const Comparison *comparison, const PGresult *source,
				  const PGresult *target, int64 copies)
{
	const TablePair *pair = comparison->pair;
	List *columns = table_all_columns(pair->source);
	const char *kind = target == NULL ? "missing" : (source == NULL ? "extra" : "changed");

	appendStringInfoChar(json, json->len == 0 ? '[' : ',');
	appendStringInfo(json, "{\"copies\": " INT64_FORMAT ", \"kind\": \"%s\"", copies, kind);
	if (comparison->keyed)
		append_row(json, comparison, "key", source != NULL ? source : target,
				   source != NULL ? pair->source : pair->target, table_key_columns(pair->source));
	if (source != NULL && target != NULL)
		append_changed_columns(json, comparison, source, target);
	if (source != NULL)
		append_row(json, comparison, "source_row", source, pair->source, columns);
	if (target != NULL)
		append_row(json, comparison, "target_row", target, pair->target, columns);
	appendStringInfoChar(json, '}');
}

/* Return how many more copies of the row the source has than the target; 0 for a changed row. */
static int64
surplus_of(const Difference *difference)
{
	return difference->source->copies - difference->target->copies;
}

/*
 * Fetch and store the rows of a batch's List of Difference, as far as the option max_differences
 * leaves room for them.  They replace any that an earlier attempt at the batch has stored.  The
 * observers must be those that found the rows, still in the same transactions.
 */
void
differences_save(const Job *job, const Comparison *comparison, const CandidateBatch *batch,
				 List *differences, Observer *source, Observer *target)
{
	char *values = column_list_sql(table_all_columns(comparison->pair->source));
	MemoryContext row_context = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem difference",
													  ALLOCSET_DEFAULT_SIZES);
	int64 room = text_to_int(option_value(job->options, "max_differences"));
	int64 *copies = palloc(list_length(differences) * sizeof(int64));
	List *on_source = NIL;
	List *on_target = NIL;
	StringInfoData json;
	int count;

	differences_delete_of_batch(batch);
	room -= differences_count(batch->job_id, batch->table_no);

	/* Take as many as fit.  Each surplus copy of a row without a key is a difference of its own. */
	for (count = 0; count < list_length(differences) && room > 0; count++)
	{
		const Difference *difference = list_nth(differences, count);
		int64 surplus = surplus_of(difference);

		copies[count] = Min(Max(Max(surplus, -surplus), 1), room);
		room -= copies[count];
		if (surplus >= 0)
			on_source = lappend(on_source, unconstify(Observation *, difference->source));
		if (surplus <= 0)
			on_target = lappend(on_target, unconstify(Observation *, difference->target));
	}

	initStringInfo(&json);
	observer_begin_fetch(source, on_source, values);
	observer_begin_fetch(target, on_target, values);
	for (int i = 0; i < count; i++)
	{
		MemoryContext caller = MemoryContextSwitchTo(row_context);
		int64 surplus = surplus_of(list_nth(differences, i));
		PGresult *source_row = surplus >= 0 ? observer_next_row(source) : NULL;
		PGresult *target_row = surplus <= 0 ? observer_next_row(target) : NULL;

		append_difference(&json, comparison, source_row, target_row, copies[i]);
		if (json.len >= FLUSH_BYTES || i == count - 1)
		{
			appendStringInfoChar(&json, ']');
			differences_insert(batch, json.data);
			resetStringInfo(&json);
		}
		MemoryContextSwitchTo(caller);
		MemoryContextReset(row_context);
	}
	observer_end_fetch(source);
	observer_end_fetch(target);
}

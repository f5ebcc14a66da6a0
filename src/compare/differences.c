/*-------------------------------------------------------------------------
 * differences.c
 *	  Fetch the rows that differ, and keep some of them for users to read.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/json.h"
#include "utils/memutils.h"

#include "base/json.h"
#include "base/catalog.h"
#include "base/text.h"
#include "compare/compare.h"

/* Rows are stored when this many bytes of them have gathered. */
#define FLUSH_BYTES (1024 * 1024)

/* A column's value in a row that was fetched with all the source's columns. */
static const char *
value_of(const Comparison *comparison, const PGresult *row, const TableColumn *column)
{
	int field = 1 + (column - comparison->pair->source->columns);

	return PQgetisnull(row, 0, field) ? NULL : PQgetvalue(row, 0, field);
}

static void
append_object(StringInfo json, const Comparison *comparison, const char *name, const PGresult *row, bool of_target, List *columns)
{
	ListCell *cell;

	if (row == NULL)
		return;
	appendStringInfo(json, ", \"%s\": {", name);
	foreach(cell, columns)
	{
		const TableColumn *column = lfirst(cell);

		if (foreach_current_index(cell) > 0)
			appendStringInfoChar(json, ',');
		escape_json(json, column->name);
		appendStringInfoChar(json, ':');
		json_append_value(json, (of_target ? table_column(comparison->pair->target, column->name) : column)->base_type, value_of(comparison, row, column));
	}
	appendStringInfoChar(json, '}');
}

static void
append_changed_columns(StringInfo json, const Comparison *comparison, const PGresult *source, const PGresult *target)
{
	const char *separator = "";
	ListCell *cell;

	appendStringInfoString(json, ", \"columns\": [");
	foreach(cell, comparison->columns)
	{
		const char *ours = value_of(comparison, source, lfirst(cell));
		const char *theirs = value_of(comparison, target, lfirst(cell));

		if (ours == NULL || theirs == NULL ? ours == theirs : strcmp(ours, theirs) == 0)
			continue;
		appendStringInfoString(json, separator);
		escape_json(json, ((TableColumn *) lfirst(cell))->name);
		separator = ",";
	}
	appendStringInfoChar(json, ']');
}

static void
append_difference(StringInfo json, const Comparison *comparison, const PGresult *source, const PGresult *target, int64 copies)
{
	List *columns = table_all_columns(comparison->pair->source);

	appendStringInfo(json, "%c{\"copies\": " INT64_FORMAT ", \"kind\": \"%s\"", json->len == 0 ? '[' : ',', copies,
					 target == NULL ? "missing" : (source == NULL ? "extra" : "changed"));
	if (comparison->keyed)
		append_object(json, comparison, "key", source ? source : target, source == NULL, table_key_columns(comparison->pair->source));
	if (source != NULL && target != NULL)
		append_changed_columns(json, comparison, source, target);
	append_object(json, comparison, "source_row", source, false, columns);
	append_object(json, comparison, "target_row", target, true, columns);
	appendStringInfoChar(json, '}');
}

static void
flush(const Batch *batch, StringInfo json)
{
	if (json->len == 0)
		return;
	appendStringInfoChar(json, ']');
	(void) catalog_query("INSERT INTO tandem.difference SELECT $1::bigint, $2::int, $3::int, $4::int, kind, key, columns, source_row, target_row"
						 " FROM jsonb_to_recordset($5::jsonb)"
						 "  d(copies int, kind text, key jsonb, columns text[], source_row jsonb, target_row jsonb),"
						 " generate_series(1, copies)",
						 5, batch->job_id, int_text(batch->table_no), int_text(batch->part), int_text(batch->number), json->data);
	resetStringInfo(json);
}

/* How many more the table may keep, once those of an earlier attempt at the batch are gone. */
static int64
room_left(const Job *job, const Batch *batch)
{
	char *table_no = int_text(batch->table_no);

	(void) catalog_query("DELETE FROM tandem.difference"
						 " WHERE job_id = $1::bigint AND table_no = $2::int AND part = $3::int AND batch_no = $4::int",
						 4, batch->job_id, table_no, int_text(batch->part), int_text(batch->number));
	return text_to_int(option_value(job->options, "max_differences")) -
		   text_to_int(catalog_query("SELECT count(*) FROM tandem.difference WHERE job_id = $1::bigint AND table_no = $2::int",
									 2, batch->job_id, table_no)
						   ->values[0][0]);
}

void
differences_save(const Job *job, const Comparison *comparison, const Batch *batch, List *differences,
				 Observer *source, Observer *target)
{
	char *values = column_list_sql(table_all_columns(comparison->pair->source));
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem difference", ALLOCSET_DEFAULT_SIZES);
	int64 room = room_left(job, batch);
	int64 *copies = palloc(list_length(differences) * sizeof(int64));
	List *on_source = NIL;
	List *on_target = NIL;
	StringInfoData json;
	int count = 0;

	for (; count < list_length(differences) && room > 0; room -= copies[count++])
	{
		Difference *difference = list_nth(differences, count);
		int64 surplus = difference->source->copies - difference->target->copies;

		copies[count] = Min(Max(Max(surplus, -surplus), 1), room);
		if (surplus >= 0)
			on_source = lappend(on_source, unconstify(Sighting *, difference->source));
		if (surplus <= 0)
			on_target = lappend(on_target, unconstify(Sighting *, difference->target));
	}

	initStringInfo(&json);
	observer_fetch(source, on_source, values);
	observer_fetch(target, on_target, values);
	for (int i = 0; i < count; i++)
	{
		Difference *difference = list_nth(differences, i);
		int64 surplus = difference->source->copies - difference->target->copies;
		MemoryContext caller = MemoryContextSwitchTo(scratch);
		PGresult *ours = surplus >= 0 ? observer_next_row(source) : NULL;

		append_difference(&json, comparison, ours, surplus <= 0 ? observer_next_row(target) : NULL, copies[i]);
		if (json.len >= FLUSH_BYTES || i == count - 1)
			flush(batch, &json);
		MemoryContextSwitchTo(caller);
		MemoryContextReset(scratch);
	}
	observer_end_fetch(source);
	observer_end_fetch(target);
}

/* Workers that examine one table side by side may each have filled the room that was left. */
void
differences_trim(const Job *job)
{
	(void) catalog_query("DELETE FROM tandem.difference WHERE ctid = ANY (ARRAY("
						 "  SELECT ctid FROM (SELECT ctid, row_number() OVER (PARTITION BY table_no ORDER BY part, batch_no) AS position"
						 "   FROM tandem.difference WHERE job_id = $1::bigint) d WHERE position > $2::bigint))",
						 2, job->id_text, option_value(job->options, "max_differences"));
}

/*-------------------------------------------------------------------------
 * positions.c
 *	  Read the positions of sequences, and find those that are behind on the target.
 *
 * A sequence that is ahead does no harm, and is no difference.  Nor is one that is behind on a
 * stream's destination, since only the cutover sets those.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "common/int.h"

#include "base/text.h"
#include "schema/diff.h"
#include "schema/sql_text.h"

/* One statement locks this many sequences. */
#define SEQUENCES_PER_QUERY 100

/* A standby's copy of a sequence is ahead by up to this many values, and the cached ones. */
#define VALUES_LOGGED_AHEAD 32

/* Return the number that follows a keyword, such as "BY" or "MINVALUE", in the definition. */
int64
sequence_parameter(const SchemaObject *sequence, const char *keyword)
{
	const char *found = sql_find_keyword(object_get(sequence, PROP_DEFINITION), keyword);

	return found != NULL ? text_to_int(found + strlen(keyword)) : 0;
}

/* Return a node's sequences whose positions are wanted and can be read. */
static List *
list_sequences(const NodeSchema *node)
{
	List *sequences = NIL;
	ListCell *cell;

	foreach(cell, node->objects)
	{
		SchemaObject *object = lfirst(cell);

		if (object->kind == KIND_SEQUENCE && !object->ignored && !object->unreadable &&
			object_has(object, PROP_MAY_READ_POSITION) && !object_has(object, PROP_HAS_NO_POSITION))
			sequences = lappend(sequences, object);
	}
	return sequences;
}

/* Ask for the positions of some sequences.  A rollback after each query releases its locks. */
static void
send_queries(SchemaReader *reader, List *sequences)
{
	StringInfoData sql;
	ListCell *cell;

	initStringInfo(&sql);
	appendStringInfo(&sql, "%s SAVEPOINT batch", reader_begin_sql(reader, "READ ONLY"));
	foreach(cell, sequences)
	{
		int number = foreach_current_index(cell);

		appendStringInfo(&sql, "%s SELECT %d, last_value, is_called FROM %s",
						 number % SEQUENCES_PER_QUERY == 0 ? "; ROLLBACK TO batch;" : " UNION ALL",
						 number, object_get(lfirst(cell), PROP_OWN_NAME));
	}
	remote_send(reader->node->remote, sql.data);
}

/* Give a node's sequences their positions, unless its reader gets a failure. */
static void
read_positions(SchemaReader *reader)
{
	List *sequences = list_sequences(reader->node);
	PGresult *result;

	if (sequences == NIL)
		return;
	send_queries(reader, sequences);
	while ((result = remote_try_next(reader->node->remote)) != NULL &&
		   reader_accepts(reader, result))
		for (int row = 0; row < PQntuples(result); row++)
		{
			SchemaObject *sequence = list_nth(sequences, remote_int(result, row, 0));

			property_set(&sequence->properties, PROP_LAST_VALUE, remote_text(result, row, 1));
			property_set(&sequence->properties, PROP_IS_CALLED,
						 remote_bool(result, row, 2) ? "t" : NULL);
		}
	reader_end(reader);
}

/* Return the value that a sequence would give next, or the furthest there is if that overflows. */
static int64
next_value(const SchemaObject *sequence, int64 increment)
{
	int64 value = text_to_int(object_get(sequence, PROP_LAST_VALUE));

	if (object_has(sequence, PROP_IS_CALLED) && pg_add_s64_overflow(value, increment, &value))
		return increment > 0 ? PG_INT64_MAX : PG_INT64_MIN;
	return value;
}

/*
 * The source is a standby, and the target's sequence is behind by no more than what the primary
 * logs ahead.  Return a query that tells whether a row has one of the values in between, or NULL if
 * the sequence has no column that could tell.
 */
static char *
value_in_use_sql(const SchemaObject *sequence, int64 from, int64 to)
{
	const SchemaObject *column =
		sequence->parent != NULL ? sequence->parent : sequence_owning_column(sequence);

	if (column == NULL || column->parent->mapped ||
		!texts_equal(object_get(column, PROP_TYPE_CATEGORY), "N"))
		return NULL;
	return psprintf("SELECT EXISTS (SELECT FROM %s WHERE %s BETWEEN SYMMETRIC " INT64_FORMAT
					" AND " INT64_FORMAT ")",
					object_sql(column->parent), sql_quote_name(column->name), from, to);
}

/* Set or clear PROP_BEHIND in a pair of sequences. */
static void
set_behind(SchemaObject *sequence, bool behind)
{
	sequence->differing &= ~PROPERTY_BIT(PROP_BEHIND);
	sequence->differing |= behind ? PROPERTY_BIT(PROP_BEHIND) : 0;
	sequence->match->differing = sequence->differing;
}

/*
 * Run a value_in_use_sql() for each of some sequences, and clear PROP_BEHIND where it says no.  If
 * the role may not read a table, that and the rest stay behind.
 */
static void
check_values_in_use(SchemaReader *reader, List *sequences, List *queries)
{
	PGresult *result;
	int answered = 0;

	remote_send(reader->node->remote,
				psprintf("%s SAVEPOINT batch; %s", reader_begin_sql(reader, "READ ONLY"),
						 join_text(queries, "; ROLLBACK TO batch; ")));
	while ((result = remote_try_next(reader->node->remote)) != NULL &&
		   remote_sqlstate(result) != ERRCODE_INSUFFICIENT_PRIVILEGE &&
		   reader_accepts(reader, result))
		if (PQntuples(result) > 0)
			set_behind(list_nth(sequences, answered++), remote_bool(result, 0, 0));
	reader_end(reader);
}

/* Read the positions of both nodes' sequences, and set PROP_BEHIND in the pairs where it holds. */
void
positions_compare(SchemaDiff *diff)
{
	List *doubtful = NIL;
	List *queries = NIL;
	ListCell *cell;

	/* The source comes first, so that a target which follows it has time to catch up. */
	read_positions(&diff->source_reader);
	read_positions(&diff->target_reader);
	if (diff->streaming)
		return;
	foreach(cell, diff->source->objects)
	{
		SchemaObject *sequence = lfirst(cell);
		int64 increment;
		int64 ours;
		int64 theirs;
		char *query;

		if (sequence->kind != KIND_SEQUENCE || sequence->match == NULL ||
			!object_has(sequence, PROP_LAST_VALUE) || !object_has(sequence->match, PROP_LAST_VALUE))
			continue;
		increment = sequence_parameter(sequence, "BY");
		ours = next_value(sequence, increment);
		theirs = next_value(sequence->match, increment);
		if (increment > 0 ? theirs >= ours : theirs <= ours)
			continue;
		set_behind(sequence, true);
		if (diff->source->remote->is_standby &&
			((double) ours - (double) theirs) / (double) increment <=
				VALUES_LOGGED_AHEAD + (double) sequence_parameter(sequence, "CACHE") &&
			(query = value_in_use_sql(sequence, theirs, ours)) != NULL)
		{
			doubtful = lappend(doubtful, sequence);
			queries = lappend(queries, query);
		}
	}
	if (doubtful != NIL)
		check_values_in_use(&diff->source_reader, doubtful, queries);
}

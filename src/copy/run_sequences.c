/*-------------------------------------------------------------------------
 * run_sequences.c
 *	  Give the target's sequences the positions of the source's.
 *
 * Sequences ignore snapshots, so one that is read after the rows is never behind them.  A sequence
 * that is behind on the target moves forward.  One that is ahead moves back only if all that uses
 * it holds the source's rows, and then never past a value that one of those rows has.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "copy/copy.h"
#include "copy/sequences.h"

#define SEQUENCES_PER_QUERY 100

/*
 * Builds a query for the numbers in the columns that use sequence $1, and tells whether the role
 * may run it.
 */
static const char values_sql[] =
	"SELECT string_agg(format('SELECT %I FROM %s', attname, attrelid::regclass), ' UNION ALL '),"
	"  bool_and(has_schema_privilege(relnamespace, 'USAGE') AND NOT row_security_active(attrelid)"
	"   AND has_column_privilege(attrelid, attnum, 'SELECT'))"
	" FROM pg_attribute JOIN pg_class c ON c.oid = attrelid JOIN pg_type t ON t.oid = atttypid"
	" WHERE relkind IN ('r', 'p') AND NOT relispartition"
	"  AND typoutput = ANY ('{int2out,int4out,int8out,numeric_out}'::regproc[])"
	"  AND ((attrelid, attnum) IN ("
	"    SELECT relid, attnum FROM (" LINKS_SQL ") links WHERE seqrelid = $1::oid)"
	"   OR atttypid IN (SELECT objid FROM pg_depend WHERE classid = 'pg_type'::regclass"
	"    AND (refclassid, refobjid) = ('pg_class'::regclass, $1::oid)))";

/* Return the call that sets the target's sequence to the source's position. */
static char *
setval_sql(const SequencePair *sequence)
{
	return psprintf("setval(%s, '" INT64_FORMAT "', %s)", sql_literal(sequence->target),
					sequence->value, bool_text(sequence->called));
}

/*
 * Return a query for the values in the target's columns that use the sequence.  The result is NULL
 * if there is no such column, or if the role may not read one; *readable tells which.
 */
static char *
values_in_use(Remote *target, const SequencePair *sequence, bool *readable)
{
	PGresult *result = remote_query(target, values_sql, 1, int_text(sequence->target_oid));

	*readable = PQgetisnull(result, 0, 0) || remote_bool(result, 0, 1);
	return *readable ? remote_text(result, 0, 0) : NULL;
}

/*
 * Would the target's sequence, on its way back from "last" to the source's position, pass a value
 * that is in use?  If the role cannot look, assume so.
 */
static bool
passes_value_in_use(Remote *target, const SequencePair *sequence, int64 last)
{
	bool readable;
	char *values = values_in_use(target, sequence, &readable);

	if (values == NULL)
		return !readable;
	return PQntuples(remote_exec(target,
								 psprintf("SELECT FROM (%s) v(value) WHERE value %s%s " INT64_FORMAT
										  " AND value %s " INT64_FORMAT " LIMIT 1",
										  values, sequence->direction > 0 ? ">" : "<",
										  sequence->called ? "" : "=", sequence->value,
										  sequence->direction > 0 ? "<=" : ">=", last))) > 0;
}

/*
 * Return an aggregate for how many values a cycling sequence can give from a position, before it
 * meets one in the column "value".
 */
static char *
free_values_sql(const SequencePair *sequence, int64 position, bool called)
{
	char *length = psprintf("('" INT64_FORMAT "'::numeric - '" INT64_FORMAT "' + 1)",
							sequence->target_max, sequence->target_min);

	return psprintf("min(((%d * (value - '" INT64_FORMAT "'::numeric) - %d) %% %s + %s) %% %s)",
					sequence->direction, position, called ? 1 : 0, length, length, length);
}

/*
 * Should a cycling sequence take the source's position?  In a cycle each position is ahead of the
 * other.  So the source's is taken if it has more free values before it than the target's, and
 * "behind" only decides a tie.
 */
static bool
has_more_free_values(Remote *target, const SequencePair *sequence, int64 last, bool called,
					 bool behind)
{
	bool readable;
	char *values = values_in_use(target, sequence, &readable);
	int64 gain = 0;

	if (values != NULL)
		gain = remote_int(
			remote_exec(target,
						psprintf("SELECT sign(%s - %s)::int FROM (%s) v(value)"
								 " WHERE value BETWEEN " INT64_FORMAT " AND " INT64_FORMAT,
								 free_values_sql(sequence, sequence->value, sequence->called),
								 free_values_sql(sequence, last, called), values,
								 sequence->target_min, sequence->target_max)),
			0, 0);
	return gain != 0 ? gain > 0 : behind;
}

/*
 * Should a sequence that is ahead on the target, or that cycles, be set?  The target's position is
 * "last" and "called", and "behind" says whether that is numerically before the source's.
 */
static bool
should_set(Remote *target, const SequencePair *sequence, TargetRows rows, int64 last, bool called,
		   bool behind)
{
	if (sequence->value < sequence->target_min || sequence->value > sequence->target_max)
		return false;

	/* The job created it, and nothing has used it since. */
	if (sequence->created && !called)
		return true;
	if (sequence->cycles && sequence->was_judged)
		return sequence->takes_position;
	if (sequence->cycles)
		return (sequence->exclusive && rows != TARGET_ROWS_APPENDED) ||
			   has_more_free_values(target, sequence, last, called, behind);
	return (sequence->created || (sequence->exclusive && rows == TARGET_ROWS_EQUAL)) &&
		   !passes_value_in_use(target, sequence, last);
}

/*
 * Set a batch of the target's sequences, whose source positions have been read.
 *
 * One statement moves those that are behind, each right after looking at it, because the target's
 * own sessions may be using it.  An exclusive sequence over equal rows is set even if it seems to
 * be in place, since setval() waits for an ALTER SEQUENCE that has not committed.  The few others
 * are then judged one by one.
 */
static void
set_positions(Remote *target, List *sequences, TargetRows rows)
{
	List *moves = NIL;
	List *settings = NIL;
	PGresult *result;
	ListCell *cell;

	foreach(cell, sequences)
	{
		SequencePair *sequence = lfirst(cell);
		char *behind = psprintf("(%d * (last_value - '" INT64_FORMAT "'::numeric),"
								" is_called) %s (0, %s)",
								sequence->direction, sequence->value,
								sequence->exclusive && rows == TARGET_ROWS_EQUAL ? "<=" : "<",
								bool_text(sequence->called));

		moves = lappend(moves, psprintf("SELECT %d, last_value, is_called, %s,"
										" CASE WHEN %s AND NOT %s THEN %s END FROM %s",
										foreach_current_index(cell), behind, behind,
										bool_text(sequence->cycles), setval_sql(sequence),
										sequence->target));
	}
	result = remote_exec(target, join_text(moves, " UNION ALL "));
	for (int row = 0; row < PQntuples(result); row++)
	{
		SequencePair *sequence = list_nth(sequences, remote_int(result, row, 0));
		int64 last = remote_int(result, row, 1);
		bool called = remote_bool(result, row, 2);

		/* The last column is null unless the statement has set the sequence. */
		bool differs =
			PQgetisnull(result, row, 4) && (last != sequence->value || called != sequence->called);

		sequence->takes_position =
			!differs ||
			should_set(target, sequence, rows, last, called, remote_bool(result, row, 3));
		sequence->was_judged = true;
		if (differs && sequence->takes_position)
			settings = lappend(settings, setval_sql(sequence));
	}
	if (settings != NIL)
		(void) remote_exec(target, psprintf("SELECT %s", join_text(settings, ", ")));
}

/*
 * Set the target's sequences from the source's, and add a warning for each that the target lacks.
 * No rollback undoes this.  "sequences" is from sequences_list(), and "rows" says what is known of
 * the target's rows.
 */
void
copy_sequences(Preflight *preflight, List *sequences, TargetRows rows)
{
	List *batch = NIL;
	ListCell *cell;

	foreach(cell, sequences)
	{
		SequencePair *sequence = lfirst(cell);

		if (sequence->target != NULL && !sequence->absent)
			batch = lappend(batch, sequence);
		else if (!sequence->absent)
			preflight_add_warning(preflight, sequence->name,
								  psprintf("the position of sequence %s is left out: "
										   "node \"%s\" has no such sequence",
										   sequence->name, preflight->target->node->name),
								  NULL);
		if (batch != NIL &&
			(list_length(batch) == SEQUENCES_PER_QUERY || lnext(sequences, cell) == NULL))
		{
			sequences_read_positions(preflight->source, batch);
			set_positions(preflight->target, batch, rows);
			batch = NIL;
		}
	}
}

/*-------------------------------------------------------------------------
 * run_rows.c
 *	  Run a task that copies a table, or a range of its pages, from the source to the target.
 *
 * The worker connects a COPY TO on the source with a COPY FROM on the target.  The rows pass
 * through a small buffer, and are never parsed.  The source may send them in several slices
 * (job/slices.c), which the target gets as one COPY.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "base/text.h"
#include "copy/markers.h"
#include "copy/run.h"
#include "copy/stages.h"
#include "node/snapshot.h"
#include "node/types.h"
#include "plan/plan.h"

/* The source sends a message for each row.  The target gets messages of this size. */
#define BUFFER_BYTES (64 * 1024)

/* FREEZE saves the target from writing each page again, but costs a TRUNCATE. */
#define FREEZE_MIN_BYTES (INT64CONST(512) * 1024)

/*
 * libpq shows the target's error only when the COPY is ended.  So a long one is ended and begun
 * again, in the same transaction, after this many bytes.
 */
#define STATEMENT_BYTES (INT64CONST(256) * 1024 * 1024)

/*
 * In binary format, a COPY starts with the signature, no flags and no extension, and ends with a
 * field count of -1.
 */
static const char binary_header[] = "PGCOPY\n\377\r\n\0\0\0\0\0\0\0\0\0";
static const char binary_trailer[] = "\377\377";

#define HEADER_BYTES ((int) sizeof(binary_header) - 1)
#define TRAILER_BYTES ((int) sizeof(binary_trailer) - 1)

/* About so much more does a row take in its page than in a COPY. */
#define ROW_OVERHEAD_BYTES 24

/* The way of a task's rows from the source to the target. */
typedef struct Relay
{
	Worker *worker;
	Task *task;
	List *columns;
	bool binary;
	const char *encoding; /* that of the source */
	const char *copy_in;
	Slicer *slicer;

	char *buffer; /* with room for BUFFER_BYTES */
	int used;
	int64 restart_at; /* the task's bytes at which the target's COPY is begun again */
	int64 written;	  /* the rows that the target took in COPYs that have ended */

	/* These are for the present slice. */
	int64 slice_rows;
	int64 slice_bytes;
	int64 paced_bytes; /* what throttle_wait() has been told */
} Relay;

static const char *
copy_format(const Relay *relay)
{
	return relay->binary ? "binary" : "text";
}

/*
 * Wrap a COPY statement so that its data is in the given encoding.
 *
 * Rows travel in the source's encoding, whatever the local database can hold.  A query string is
 * converted as a whole on arrival, so the setting only affects the data.
 */
static char *
wrap_in_encoding(Remote *remote, const char *encoding, const char *copy)
{
	const char *usual = PQparameterStatus(remote->conn, "client_encoding");

	if (strcmp(usual, encoding) == 0)
		return pstrdup(copy);
	return psprintf("SET LOCAL client_encoding = %s; %s; SET LOCAL client_encoding = %s",
					sql_literal(encoding), copy, sql_literal(usual));
}

/*
 * Return the COPY that reads a slice's rows.  It has a query unless all rows are wanted, and COPY
 * accepts the list of columns, which must not be empty or have a generated one.
 */
static char *
copy_out_sql(const TableInfo *table, const char *slice, List *columns, const char *format)
{
	bool plain =
		columns != NIL && slice == NULL && table->predicate == NULL && table->subset == NULL;
	ListCell *cell;

	foreach(cell, columns)
		plain &= !((TableColumn *) lfirst(cell))->generated;
	if (plain)
		return psprintf("COPY %s (%s) TO STDOUT (FORMAT %s)",
						table->sql, column_list_sql(columns), format);
	return psprintf("COPY (SELECT %s FROM %s%s) TO STDOUT (FORMAT %s)",
					column_list_sql(columns), table_from_sql(table),
					table_where_sql(table, slice), format);
}

/* Move on to the next slice, and return the SQL that sends it.  The last ends the transaction. */
static char *
next_slice_sql(const Relay *relay)
{
	Remote *source = relay->worker->source;
	char *copy_out = copy_out_sql(relay->task->pair->source, slicer_next(relay->slicer),
								  relay->columns, copy_format(relay));

	return psprintf("%s%s%s; %s", throttle_settings_sql(),
					range_settings_sql(source, relay->task->predicate),
					wrap_in_encoding(source, relay->encoding, copy_out),
					relay->slicer->is_last ? snapshot_end_read_sql(source) : "");
}

/*
 * Is the task to use COPY FREEZE?  It must be the only one that writes to a table which the job
 * created, because the table is truncated first.
 */
static bool
should_freeze(const Task *task)
{
	return task->flag && task->expected_bytes >= FREEZE_MIN_BYTES &&
		   task->pair->target->hash_root == NULL;
}

/* Return the COPY that writes the task's rows. */
static char *
copy_in_sql(const Task *task, List *columns, const char *format)
{
	return psprintf("COPY %s%s FROM STDIN (FORMAT %s, FREEZE %s)",
					table_into_sql(task->pair->target),
					columns != NIL ? psprintf(" (%s)", column_list_sql(columns)) : "", format,
					bool_text(should_freeze(task)));
}

/*
 * Wrap the target's COPY so that it runs under the node's default settings and not our pinned ones.
 * The table's checks, defaults and triggers run during it, and may depend on them.
 */
static char *
wrap_in_default_settings(Remote *target, const TableInfo *table, bool binary, const char *copy_in)
{
	int keep = KEEP_INPUT | (binary ? KEEP_NOTHING : table_keeps_money(table));

	return psprintf("%s; %s; %s", default_settings_sql(target, keep), copy_in,
					pinned_settings_sql(target));
}

/*
 * Return the row count of the COPY that has just ended, after waiting for the rest of its query
 * string.  This raises the node's error if there was one.
 */
static int64
finish_copy(Remote *remote)
{
	int64 rows = text_to_int(PQcmdTuples(remote_next(remote)));

	(void) remote_finish_all(remote);
	return rows;
}

/* Wait until the job may have read so many bytes for the present slice. */
static void
pace_slice(Relay *relay, int64 bytes)
{
	worker_report_progress(relay->worker, relay->task);
	(void) throttle_wait(bytes - relay->paced_bytes);
	relay->paced_bytes = bytes;
}

/*
 * A slice counts with the pages that the source reads or with the bytes that it sends, whichever is
 * more.  Return that for what has arrived so far, for which the pages can only be estimated.
 */
static int64
slice_bytes_read(const Relay *relay)
{
	int64 in_pages = relay->slice_bytes + relay->slice_rows * ROW_OVERHEAD_BYTES;

	return Max(relay->slice_bytes, Min(in_pages, relay->slicer->bytes));
}

/* Add data for the target to the buffer, and send that whenever it is full. */
static void
relay_data(Relay *relay, const char *data, int length)
{
	/* A row can be far larger than the buffer. */
	for (int at = 0; at < length;)
	{
		int part = Min(length - at, BUFFER_BYTES - relay->used);

		memcpy(relay->buffer + relay->used, data + at, part);
		at += part;
		relay->used += part;
		relay->slice_bytes += part;
		relay->task->bytes += part;
		if (relay->used < BUFFER_BYTES)
			continue;
		remote_copy_write(relay->worker->target, relay->buffer, relay->used);
		relay->used = 0;
		pace_slice(relay, slice_bytes_read(relay));
	}
}

/* Begin the data of a COPY that the target has started. */
static void
begin_target_copy(Relay *relay)
{
	relay->restart_at = relay->task->bytes + STATEMENT_BYTES;
	if (relay->binary)
		relay_data(relay, binary_header, HEADER_BYTES);
}

/* End the target's COPY, and count the rows that it took. */
static void
end_target_copy(Relay *relay)
{
	Remote *target = relay->worker->target;

	if (relay->binary)
		relay_data(relay, binary_trailer, TRAILER_BYTES);
	remote_copy_write(target, relay->buffer, relay->used);
	relay->used = 0;
	remote_copy_end(target);
	relay->written += finish_copy(target);
}

/*
 * Pass the rows of the slice that the source has been asked for on to the target, whose COPY is
 * left open.  Return how many rows the source says that it has sent.
 */
static int64
relay_slice(Relay *relay)
{
	Remote *source = relay->worker->source;
	int header = relay->binary ? HEADER_BYTES : 0;
	int64 rows;
	char *row;
	int length;

	/* Wait for the source's COPY to start.  Its header arrives together with the first row. */
	(void) remote_finish(source);
	for (; (length = remote_copy_read(source, &row)) >= 0; header = 0)
	{
		if (length < header)
			elog(ERROR, "node \"%s\" has sent an incomplete COPY header", source->node->name);
		if (relay->binary && length - header == TRAILER_BYTES &&
			memcmp(row + header, binary_trailer, TRAILER_BYTES) == 0)
			continue;
		if (relay->task->bytes >= relay->restart_at)
		{
			end_target_copy(relay);
			(void) remote_exec(relay->worker->target, relay->copy_in);
			begin_target_copy(relay);
		}
		relay_data(relay, row + header, length - header);
		relay->slice_rows++;
		relay->task->rows++;
	}

	/* An error also ends the source's rows, so check the source before the target's COPY ends. */
	rows = finish_copy(source);
	pace_slice(relay, Max(relay->slice_bytes, relay->slicer->bytes));
	relay->task->share = relay->slicer->share;
	relay->slice_rows = relay->slice_bytes = relay->paced_bytes = 0;
	return rows;
}

/* Relay the first slice, which the source has been asked for, and the rest.  Return the rows. */
static int64
relay_slices(Relay *relay)
{
	MemoryContext per_slice =
		AllocSetContextCreate(CurrentMemoryContext, "pg_tandem slice", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(per_slice);
	int64 rows = relay_slice(relay);

	while (!relay->slicer->is_last)
	{
		MemoryContextReset(per_slice);
		remote_send(relay->worker->source, next_slice_sql(relay));
		rows += relay_slice(relay);
	}
	MemoryContextSwitchTo(caller);
	return rows;
}

/* Return the Relay for a task.  The worker must have both of its connections. */
static Relay *
relay_create(Worker *worker, Task *task)
{
	Relay *relay = palloc0(sizeof(Relay));
	char *copy_in;

	relay->worker = worker;
	relay->task = task;
	relay->columns = pair_written_columns(task->pair);
	relay->binary = pair_allows_binary(task->pair);
	relay->encoding = pstrdup(PQparameterStatus(worker->source->conn, "server_encoding"));
	copy_in = wrap_in_encoding(worker->target, relay->encoding,
							   copy_in_sql(task, relay->columns, copy_format(relay)));
	relay->copy_in =
		wrap_in_default_settings(worker->target, task->pair->target, relay->binary, copy_in);

	/* What the source reads of TOAST, it also sends. */
	relay->slicer = slicer_create(worker->source, task->pair->source, task->predicate,
								  task->expected_bytes, false);
	relay->buffer = palloc(BUFFER_BYTES);
	return relay;
}

/*
 * Copy the task's rows, run its "sql", and commit both with its marker.
 *
 * This raises an error, and commits nothing, if a column's type was altered after the snapshot or
 * if the target did not take every row.
 */
void
copy_run_rows(Worker *worker, Task *task)
{
	Remote *source = worker_source(worker);
	Remote *target = worker_target(worker);
	Relay *relay = relay_create(worker, task);
	const char *first_slice = next_slice_sql(relay);
	const char *types_sql = types_version_sql(task->pair->source);
	const char *types;
	const char *altered;

	/* Start both nodes before waiting for either, which saves a round trip. */
	marker_begin(worker, task,
				 should_freeze(task)
					 ? psprintf("TRUNCATE %s; %s", task->pair->target->only, relay->copy_in)
					 : relay->copy_in);
	snapshot_await_locks(
		snapshot_send_begin_read(source, worker->job->snapshot, task->pair->source,
								 psprintf("%s; %s", types_sql != NULL ? types_sql : "",
										  first_slice)));
	if (!marker_is_new(worker, task, remote_try_finish(target)))
	{
		/* The task was done before.  The source is sending rows, so drop that connection. */
		worker_close_source(worker);
		return;
	}

	types = types_sql != NULL ? remote_text(remote_next(source), 0, 0) : NULL;
	begin_target_copy(relay);
	task->rows = relay_slices(relay);
	altered = types_find_altered(worker_source_without_snapshot(worker), task->pair->source, types);
	if (altered != NULL)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg_internal("%s", altered),
				 errhint("Make the same change on the target, and resume the job.")));
	end_target_copy(relay);
	if (relay->written != task->rows)
		ereport(ERROR,
				(errcode(ERRCODE_TRIGGERED_ACTION_EXCEPTION),
				 errmsg("node \"%s\" took " INT64_FORMAT " of " INT64_FORMAT " rows",
						target->node->name, relay->written, task->rows),
				 errhint("Disable the trigger that skips rows of the table, and resume the job.")));
	marker_commit(worker, task,
				  psprintf("%s;\n%s", default_settings_sql(target, KEEP_FOR_DUMP), task->sql));
}

/*-------------------------------------------------------------------------
 * run_rows.c
 *	  Run a task that copies a table, or a range of its pages, from the source to the target.
 *
 * The worker connects a COPY TO on the source with a COPY FROM on the target.  The rows pass
 * through a small buffer, and are never parsed.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "copy/markers.h"
#include "copy/run.h"
#include "copy/stages.h"
#include "node/snapshot.h"
#include "node/types.h"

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
 * Return the COPY that reads the task's rows.  It has a query unless all rows are wanted, and COPY
 * accepts the list of columns, which must not be empty or have a generated one.
 */
static char *
copy_out_sql(const Task *task, List *columns, const char *format)
{
	const TableInfo *table = task->pair->source;
	bool plain = columns != NIL && task->predicate == NULL && table->predicate == NULL &&
				 table->subset == NULL;
	ListCell *cell;

	foreach(cell, columns)
		plain &= !((TableColumn *) lfirst(cell))->generated;
	if (plain)
		return psprintf("COPY %s (%s) TO STDOUT (FORMAT %s)",
						table->sql, column_list_sql(columns), format);
	return psprintf("COPY (SELECT %s FROM %s%s) TO STDOUT (FORMAT %s)",
					column_list_sql(columns), table_from_sql(table),
					table_where_sql(table, task->predicate), format);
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

/* End the target's COPY between two rows, and begin another.  Return the row count of the first. */
static int64
restart_copy(Remote *target, const char *copy_in, bool binary)
{
	int64 rows;

	if (binary)
		remote_copy_write(target, binary_trailer, sizeof(binary_trailer) - 1);
	remote_copy_end(target);
	rows = finish_copy(target);
	(void) remote_exec(target, copy_in);
	if (binary)
		remote_copy_write(target, binary_header, sizeof(binary_header) - 1);
	return rows;
}

/*
 * Pass all of the source's rows on to the target, and report progress on the way.
 *
 * The target's last COPY is left open.  The result is the number of rows that it took in earlier
 * ones; see STATEMENT_BYTES.
 */
static int64
relay_rows(Worker *worker, Task *task, const char *copy_in, bool binary)
{
	char *buffer = palloc(BUFFER_BYTES);
	int64 restart_at = STATEMENT_BYTES;
	int64 written = 0;
	int used = 0;
	char *row;
	int length;

	while ((length = remote_copy_read(worker->source, &row)) >= 0)
	{
		if (task->bytes >= restart_at)
		{
			remote_copy_write(worker->target, buffer, used);
			task->bytes += used;
			used = 0;
			written += restart_copy(worker->target, copy_in, binary);
			restart_at = task->bytes + STATEMENT_BYTES;
		}

		/* A row can be far larger than the buffer. */
		for (int at = 0; at < length;)
		{
			int part = Min(length - at, BUFFER_BYTES - used);

			memcpy(buffer + used, row + at, part);
			at += part;
			used += part;
			if (used < BUFFER_BYTES)
				continue;
			remote_copy_write(worker->target, buffer, used);
			task->bytes += used;
			used = 0;
			worker_report_progress(worker, task);
		}
		task->rows++;
	}
	remote_copy_write(worker->target, buffer, used);
	task->bytes += used;
	return written;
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
	List *columns = pair_written_columns(task->pair);
	bool binary = pair_allows_binary(task->pair);
	const char *format = binary ? "binary" : "text";
	const char *encoding = pstrdup(PQparameterStatus(source->conn, "server_encoding"));
	const char *copy_in = wrap_in_default_settings(
		target, task->pair->target, binary,
		wrap_in_encoding(target, encoding, copy_in_sql(task, columns, format)));
	const char *copy_out = wrap_in_encoding(source, encoding, copy_out_sql(task, columns, format));
	const char *types_sql = types_version_sql(task->pair->source);
	const char *types;
	const char *altered;
	int64 written;

	/* Start both nodes before waiting for either, which saves a round trip. */
	marker_begin(worker, task,
				 should_freeze(task)
					 ? psprintf("TRUNCATE %s; %s", task->pair->target->only, copy_in)
					 : copy_in);
	snapshot_await_locks(
		snapshot_send_begin_read(source, worker->job->snapshot, task->pair->source,
								 psprintf("%s; %s; %s", types_sql != NULL ? types_sql : "",
										  copy_out, snapshot_end_read_sql(source))));
	if (!marker_is_new(worker, task, remote_try_finish(target)))
	{
		/* The task was done before.  The source is sending rows, so drop that connection. */
		worker_close_source(worker);
		return;
	}

	types = types_sql != NULL ? remote_text(remote_next(source), 0, 0) : NULL;

	/* Wait for the source's COPY to start. */
	(void) remote_finish(source);
	written = relay_rows(worker, task, copy_in, binary);

	/* An error also ends the source's rows, so check the source before the target's COPY ends. */
	task->rows = finish_copy(source);
	altered = types_find_altered(worker_source_without_snapshot(worker), task->pair->source, types);
	if (altered != NULL)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg_internal("%s", altered),
				 errhint("Make the same change on the target, and resume the job.")));
	remote_copy_end(target);
	written += finish_copy(target);
	if (written != task->rows)
		ereport(ERROR,
				(errcode(ERRCODE_TRIGGERED_ACTION_EXCEPTION),
				 errmsg("node \"%s\" took " INT64_FORMAT " of " INT64_FORMAT " rows",
						target->node->name, written, task->rows),
				 errhint("Disable the trigger that skips rows of the table, and resume the job.")));
	marker_commit(worker, task,
				  psprintf("%s;\n%s", default_settings_sql(target, KEEP_FOR_DUMP), task->sql));
}

/*-------------------------------------------------------------------------
 * rows.c
 *	  Stream a table, or a range of its pages, from the source into the target.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "copy/copy.h"
#include "node/snapshot.h"

/* The source sends a message per row; the target gets them in these. */
#define BUFFER_BYTES (64 * 1024)

/* FREEZE saves the target from writing each page again, but costs a TRUNCATE. */
#define FREEZE_MIN_BYTES (INT64CONST(512) * 1024)

/*
 * Rows travel in the source's encoding, whatever this database can hold.  A
 * query is converted as a whole on arrival, so the setting only affects the data.
 */
static char *
in_encoding(Remote *remote, const char *encoding, const char *copy)
{
	const char *usual = PQparameterStatus(remote->conn, "client_encoding");

	if (strcmp(usual, encoding) == 0)
		return pstrdup(copy);
	return psprintf("SET LOCAL client_encoding = %s; %s; SET LOCAL client_encoding = %s",
					sql_literal(encoding), copy, sql_literal(usual));
}

static char *
copy_out_sql(const Task *task, List *columns, const char *format)
{
	const TableInfo *table = task->pair->source;
	bool plain = columns != NIL && task->predicate == NULL && table->predicate == NULL;
	ListCell *cell;

	foreach(cell, columns)
		plain &= !((TableColumn *) lfirst(cell))->generated;
	if (plain)
		return psprintf("COPY %s (%s) TO STDOUT (FORMAT %s)", table->sql, column_list(columns), format);
	return psprintf("COPY (SELECT %s FROM %s%s) TO STDOUT (FORMAT %s)", column_list(columns), table->only,
					table_where(table, task->predicate), format);
}

static char *
copy_in_sql(const Task *task, List *columns, const char *format)
{
	const TableInfo *table = task->pair->target;
	bool freeze = task->flag && task->expected_bytes >= FREEZE_MIN_BYTES;

	return psprintf("%sCOPY %s%s FROM STDIN (FORMAT %s, FREEZE %s)",
					freeze ? psprintf("TRUNCATE %s; ", table->only) : "", table->sql,
					columns != NIL ? psprintf(" (%s)", column_list(columns)) : "", format, bool_text(freeze));
}

static void
relay(Worker *worker, Task *task)
{
	char *buffer = palloc(BUFFER_BYTES);
	int used = 0;
	char *row;
	int length;

	while ((length = remote_copy_read(worker->source, &row)) >= 0)
	{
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
			task_report_progress(worker, task);
		}
		task->rows++;
	}
	remote_copy_write(worker->target, buffer, used);
	task->bytes += used;
}

/* The count of the COPY that has just ended; then the rest of its query is awaited. */
static int64
finish_copy(Remote *remote)
{
	PGresult *result = remote_next_result(remote);
	int64 rows = text_int(PQcmdTuples(result));

	for (; result != NULL; result = remote_next_result(remote))
		if (remote_failed(result))
			remote_raise(remote, result);
	return rows;
}

void
copy_rows(Worker *worker, Task *task)
{
	Remote *source = worker_source(worker);
	Remote *target = worker_target(worker);
	List *columns = pair_written_columns(task->pair);
	const char *format = pair_allows_binary(task->pair) ? "binary" : "text";
	const char *encoding = pstrdup(PQparameterStatus(source->conn, "server_encoding"));
	int64 written;

	marker_begin(worker, task, in_encoding(target, encoding, copy_in_sql(task, columns, format)));
	snapshot_read_table(source, worker->job->snapshot, task->pair->source);
	if (!marker_is_new(worker, task, remote_try_finish(target)))
	{
		(void) remote_exec(source, "COMMIT");
		return;
	}

	(void) remote_exec(source, psprintf("%s; COMMIT", in_encoding(source, encoding, copy_out_sql(task, columns, format))));
	relay(worker, task);

	/* An error also ends the source's rows, so its verdict comes first. */
	task->rows = finish_copy(source);
	remote_copy_end(target);
	written = finish_copy(target);
	if (written != task->rows)
		ereport(ERROR,
				(errcode(ERRCODE_TRIGGERED_ACTION_EXCEPTION),
				 errmsg("node \"%s\" took " INT64_FORMAT " of " INT64_FORMAT " rows", target->node->name, written, task->rows),
				 errhint("Disable the trigger that skips rows of the table, and resume the job.")));
	marker_commit(worker, task, task->sql);
}

/*-------------------------------------------------------------------------
 * plan_row_tasks.c
 *	  Make the tasks that load rows and large objects, build indexes, and analyze.
 *
 * A small table is one task, which also builds its indexes and analyzes it.  Any other has three
 * steps: a task for each piece of its rows, then one for each index, then one for its constraints
 * and statistics.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_class.h"

#include "base/text.h"
#include "copy/plan_tasks.h"
#include "plan/plan.h"

/*
 * Return those of the planner's pieces that are to be loaded.
 *
 * A table that is only resynced has none.  A table whose deferrable keys we check must be loaded in
 * one transaction, so its pieces are replaced by one for the whole table.
 */
List *
tasks_pieces_to_load(const TaskBuilder *builder, List *planned)
{
	List *pieces = NIL;
	ListCell *cell;

	foreach(cell, planned)
	{
		TablePiece *piece = lfirst(cell);
		bool in_one = builder->tables[piece->table].key_check != NULL;

		if (((TablePair *) list_nth(builder->plan->preflight->pairs, piece->table))->resync ||
			(in_one && piece->segment > 1))
			continue;
		if (in_one)
			*piece = (TablePiece) {piece->table, piece->bucket, .segment = 1, .segments = 1,
								   .share = 1};
		pieces = lappend(pieces, piece);
	}
	return pieces;
}

/* Append the table's ANALYZE, unless that is left to STAGE_STATISTICS or skipped. */
static void
append_analyze(StringInfo sql, const TableWork *work)
{
	if (!work->analyze_last && work->root == NULL && !work->has_foreign)
		appendStringInfo(sql, "ANALYZE %s;\n", work->target_sql);
}

/* If the constraint $1 can adopt an index: the statements that build that, and that adopt it. */
static const char two_steps_sql[] =
	"SELECT pg_get_indexdef(conindid),"
	"  format('ALTER TABLE ONLY %s ADD CONSTRAINT %I %s USING INDEX %I', conrelid::regclass,"
	"   conname, CASE contype WHEN 'p' THEN 'PRIMARY KEY' ELSE 'UNIQUE' END, relname)"
	"  || CASE WHEN condeferred THEN ' INITIALLY DEFERRED'"
	"   WHEN condeferrable THEN ' DEFERRABLE' ELSE '' END"
	" FROM pg_constraint k JOIN pg_class x ON x.oid = conindid JOIN pg_am a ON a.oid = relam"
	" WHERE k.oid = $1::oid AND contype IN ('p', 'u') AND amname = 'btree'";

/*
 * Return the statements of a primary key or unique constraint, with CREATE INDEX as the first, or
 * NIL if the constraint cannot be added in two steps.
 *
 * ADD CONSTRAINT would lock the table against its other index builds.  So the index is built first,
 * and made a constraint when all are there.
 */
static List *
index_then_constraint(TaskBuilder *builder, const DumpEntry *entry)
{
	PGresult *result = copy_query_quoting_all(builder->plan->preflight->source, two_steps_sql, 1,
											  (const char *[]) {int_text(entry->oid)});

	if (PQntuples(result) == 0 || PQgetisnull(result, 0, 0))
		return NIL;
	return list_concat(list_make2(remote_text(result, 0, 0), remote_text(result, 0, 1)),
					   list_copy_tail(entry->statements, 1));
}

/*
 * Add the later steps of a table that is not loaded as a small one: a task for each index, and then
 * one for the statements that need the table to themselves, and for ANALYZE.
 */
static void
add_index_tasks(TaskBuilder *builder, int table_no)
{
	TableWork *work = &builder->tables[table_no - 1];
	Task task = {.stage = STAGE_ROWS, .table_no = table_no};
	StringInfoData rest;
	ListCell *cell;

	initStringInfo(&rest);
	foreach(cell, work->indexes)
	{
		DumpEntry *entry = lfirst(cell);
		List *statements = entry->catalog == RelationRelationId
							   ? entry->statements
							   : index_then_constraint(builder, entry);
		StringInfoData build;

		if (statements == NIL)
		{
			entry_schedule(&rest, entry, entry->statements);
			continue;
		}
		initStringInfo(&build);
		entry_schedule(&build, entry, list_make1(linitial(statements)));
		entry_schedule(&rest, entry, list_copy_tail(statements, 1));
		task.step = 1;
		task.phase = "indexes";
		task.sql = build.data;
		task.work = work->table->index_bytes / list_length(work->indexes);
		job_add_task(builder->job, &task);
	}
	append_analyze(&rest, work);
	task.step = 2;
	task.phase = "statistics";
	task.sql = rest.data;
	task.work = SMALL_TABLE_BYTES;
	if (rest.len > 0)
		job_add_task(builder->job, &task);
}

/*
 * Add the task that loads one piece.  If "chained" is set, it follows the task before it on the
 * same worker.
 */
static void
add_piece_task(TaskBuilder *builder, const TablePiece *piece, bool chained)
{
	TableWork *work = &builder->tables[piece->table];
	int64 table_bytes = work->table->heap_bytes + work->table->toast_bytes;
	int64 bytes = (int64) ((double) table_bytes * piece->share);
	StringInfoData sql;
	ListCell *cell;

	initStringInfo(&sql);
	if (piece->segments == 1 && table_work_is_small(work))
	{
		foreach(cell, work->indexes)
			entry_schedule(&sql, lfirst(cell), ((DumpEntry *) lfirst(cell))->statements);
		append_analyze(&sql, work);
	}
	if (work->key_check != NULL)
		appendStringInfoString(&sql, work->key_check);
	job_add_task(builder->job, &(Task) {.stage = STAGE_ROWS,
										.chained = chained,
										.phase = PHASE_ROWS,
										.bucket = piece->bucket,
										.table_no = piece->table + 1,
										.predicate = piece->predicate,
										.sql = sql.data,
										.flag = work->created && piece->segments == 1,
										.work = bytes + STATEMENT_WORK,
										.expected_bytes = bytes});
}

/*
 * Add the tasks of STAGE_ROWS.  The pieces are in bucket order, and those of one bucket are
 * chained.
 */
void
tasks_add_rows(TaskBuilder *builder, List *pieces)
{
	List *ranges = builder->plan->object_ranges;
	int bucket = 0;
	ListCell *cell;

	foreach(cell, ranges)
	{
		int64 bytes = builder->plan->object_bytes / list_length(ranges);

		job_add_task(builder->job, &(Task) {.stage = STAGE_ROWS,
											.phase = PHASE_LARGE_OBJECTS,
											.predicate = lfirst(cell),
											.work = bytes,
											.expected_bytes = bytes});
	}
	foreach(cell, pieces)
	{
		TablePiece *piece = lfirst(cell);

		add_piece_task(builder, piece, piece->bucket == bucket);
		bucket = piece->bucket;
	}
	foreach(cell, pieces)
	{
		TablePiece *piece = lfirst(cell);

		if (piece->segment == 1 &&
			(piece->segments > 1 || !table_work_is_small(&builder->tables[piece->table])))
			add_index_tasks(builder, piece->table + 1);
	}
}

/*
 * Add the tasks of STAGE_STATISTICS: an ANALYZE for each new partitioned table, and one for each
 * other table whose statistics had to wait.
 */
void
tasks_add_statistics(TaskBuilder *builder)
{
	Task task = {.stage = STAGE_STATISTICS, .phase = "statistics", .work = STATEMENT_WORK};
	List *roots = NIL;

	for (int i = 0; i < builder->ntables; i++)
	{
		TableWork *work = &builder->tables[i];

		if (work->has_foreign ||
			(work->root != NULL ? list_member_ptr(roots, work->root) : !work->analyze_last))
			continue;
		roots = lappend(roots, work->root);
		task.table_no = work->root != NULL ? 0 : i + 1;
		task.sql = psprintf("ANALYZE %s", work->root != NULL ? work->root->sql : work->target_sql);
		job_add_task(builder->job, &task);
	}
}

/*-------------------------------------------------------------------------
 * repair_stage.c
 *	  Find out afresh what the repair of a table must change, and stage it on the target.
 *
 * The compare has left only the identities of the rows that differed.  Each is looked up again on
 * both nodes, so a repair that is run late, or twice, does no harm.  What still differs goes into
 * three temporary tables: the rows to delete, to update and to insert.
 *
 * They are filled by INSERT statements with literals, so that a script can do the same.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "base/text.h"
#include "compare/catalog.h"
#include "compare/repair.h"
#include "node/default_settings.h"

/* An INSERT takes no more rows once it is this long. */
#define STATEMENT_BYTES (512 * 1024)

/* A format for an empty staging table, given its name, a select list and the target's table. */
#define CREATE_STAGING "CREATE TEMPORARY TABLE %s ON COMMIT DROP AS SELECT %s FROM %s LIMIT 0;"

/* Collects rows into INSERT statements for one staging table. */
typedef struct StagingInsert
{
	RepairGroup *group;
	const char *staging; /* the table's name */
	int keep;			 /* KEEP_* flags for the pinned settings that its literals depend on */
	StringInfoData sql;	 /* the statement so far, or empty */
} StagingInsert;

/* The observers of one table. */
typedef struct TableObservers
{
	Observer *source;
	Observer *target;
	Observer *source_now; /* usable only if the group has such a connection */
} TableObservers;

/* Create a table's three staging tables, whose columns have the target's types. */
static void
create_staging_tables(RepairGroup *group, const RepairTable *table)
{
	const char *from = table->target->only;
	const char *columns = repair_all_columns_sql(table);
	const char *identity = table->key != NULL ? repair_key_columns_sql(table)
											  : "''::bytea AS fingerprint, 0::bigint AS copies";

	repair_emit(group, psprintf(CREATE_STAGING "\n" CREATE_STAGING "\n" CREATE_STAGING,
								table->staged_deletes, identity, from,
								table->staged_updates, columns, from,
								table->staged_inserts, columns, from));
}

/* Begin to fill a staging table.  Call insert_row() for each row, and then insert_flush(). */
static StagingInsert *
insert_begin(RepairGroup *group, const RepairTable *table, const char *staging)
{
	StagingInsert *insert = palloc(sizeof(StagingInsert));

	insert->group = group;
	insert->staging = staging;
	insert->keep = KEEP_INPUT | table_keeps_money(table->target);
	initStringInfo(&insert->sql);
	return insert;
}

/*
 * Emit an INSERT under the target's default settings.  A staging table has the domains of the
 * real one, and their checks must mean what they mean to the application.
 */
static void
insert_emit(const StagingInsert *insert, const char *sql)
{
	const Remote *target = insert->group->target;

	repair_emit(insert->group, psprintf("%s;\n%s;\n%s;", default_settings_sql(target, insert->keep),
										sql, pinned_settings_sql(target)));
}

/* Emit the rows that have been collected, if there are any. */
static void
insert_flush(StagingInsert *insert)
{
	if (insert->sql.len == 0)
		return;
	insert_emit(insert, insert->sql.data);
	resetStringInfo(&insert->sql);
}

/* Append a value, which may be NULL, as a literal that stays on one line of a script. */
static void
append_literal(StringInfo sql, const char *value)
{
	if (value == NULL || strpbrk(value, "\\\r\n") == NULL)
	{
		appendStringInfoString(sql, sql_literal(value));
		return;
	}
	appendStringInfoString(sql, "E'");
	for (; *value != '\0'; value++)
	{
		if (*value == '\r' || *value == '\n')
			appendStringInfoString(sql, *value == '\r' ? "\\r" : "\\n");
		else
		{
			if (*value == '\\' || *value == '\'')
				appendStringInfoChar(sql, *value);
			appendStringInfoChar(sql, *value);
		}
	}
	appendStringInfoChar(sql, '\'');
}

/* Stage some copies of a row, given as a List of texts with NULL for null. */
static void
insert_row(StagingInsert *insert, List *values, int64 copies)
{
	StringInfoData row;
	ListCell *cell;

	initStringInfo(&row);
	foreach(cell, values)
	{
		appendStringInfoString(&row, foreach_current_index(cell) > 0 ? ", " : "");
		append_literal(&row, lfirst(cell));
	}

	/* VALUES would have to repeat a row for each copy, and cannot have one without columns. */
	if (copies > 1 || values == NIL)
	{
		insert_emit(insert, psprintf("INSERT INTO %s SELECT %s"
									 " FROM pg_catalog.generate_series(1, " INT64_FORMAT ")",
									 insert->staging, row.data, copies));
		return;
	}
	if (insert->sql.len == 0)
		appendStringInfo(&insert->sql, "INSERT INTO %s VALUES\n  (%s)", insert->staging, row.data);
	else
		appendStringInfo(&insert->sql, ",\n  (%s)", row.data);
	if (insert->sql.len >= STATEMENT_BYTES)
		insert_flush(insert);
}

/* Wait for the next row of a fetch, and return its values as insert_row() takes them. */
static List *
next_row_values(Observer *observer)
{
	PGresult *row = observer_next_row(observer);
	List *values = NIL;

	for (int field = 1; field < PQnfields(row); field++)
		values = lappend(values, PQgetisnull(row, 0, field) ? NULL : PQgetvalue(row, 0, field));
	return values;
}

/* Stage the source's rows that a List of Observation points to, each as often as "copies" says. */
static void
stage_source_rows(RepairGroup *group, const RepairTable *table, const char *staging,
				  Observer *source, List *observations)
{
	MemoryContext row_context = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem row",
													  ALLOCSET_DEFAULT_SIZES);
	StagingInsert *insert = insert_begin(group, table, staging);
	ListCell *cell;

	observer_begin_fetch(source, observations, repair_all_columns_sql(table));
	foreach(cell, observations)
	{
		MemoryContext caller = MemoryContextSwitchTo(row_context);

		insert_row(insert, next_row_values(source), ((Observation *) lfirst(cell))->copies);
		MemoryContextSwitchTo(caller);
		MemoryContextReset(row_context);
	}
	observer_end_fetch(source);
	insert_flush(insert);
}

/*
 * Stage the deletion of the target's rows that a List of Observation points to.  A row is staged
 * as its key or, without one, as its fingerprint and the number of copies to delete.
 */
static void
stage_deletes(RepairGroup *group, const RepairTable *table, Observer *target, List *observations)
{
	StagingInsert *insert = insert_begin(group, table, table->staged_deletes);
	const char *identity = table->key != NULL
							   ? repair_key_columns_sql(table)
							   : psprintf(FINGERPRINT, repair_all_columns_sql(table));
	List *rows = NIL;
	ListCell *cell;

	/* Collect all the rows first, as the target cannot take a statement until it has sent them. */
	observer_begin_fetch(target, observations, identity);
	foreach(cell, observations)
	{
		List *values = next_row_values(target);

		if (table->key == NULL)
			values = lappend(values, int_text(((Observation *) lfirst(cell))->copies));
		rows = lappend(rows, values);
	}
	observer_end_fetch(target);
	foreach(cell, rows)
		insert_row(insert, lfirst(cell), 1);
	insert_flush(insert);
}

/* Look a batch up on one node, and wait for the observations. */
static Observation *
look_up(Observer *observer, const CandidateBatch *batch)
{
	observer_send_lookup(observer, batch);
	return observer_finish_lookup(observer, batch);
}

/*
 * Stage the changes that one batch needs, and count them in the table.  "source" has the source's
 * observations, which are overwritten.  Candidates whose element of "skip" is set are left alone.
 */
static void
stage_batch(RepairGroup *group, RepairTable *table, const CandidateBatch *batch,
			const TableObservers *observers, Observation *source, const bool *skip)
{
	Observation *target = look_up(observers->target, batch);
	bool has_staging_tables = repair_staged_count(table) > 0;
	List *missing = NIL;
	List *changed = NIL;
	List *extra = NIL;

	/* From here on, "copies" says how many copies of a row are to be inserted or deleted. */
	for (int i = 0; i < batch->count; i++)
	{
		int64 surplus = source[i].copies - target[i].copies;

		if (skip[i] || (surplus == 0 && source[i].hash == target[i].hash))
			continue;
		if (surplus > 0)
		{
			source[i].copies = surplus;
			table->inserted += surplus;
			table->existing_copies += target[i].copies;
			missing = lappend(missing, &source[i]);
		}
		else if (surplus < 0)
		{
			target[i].copies = -surplus;
			table->deleted += -surplus;
			extra = lappend(extra, &target[i]);
		}
		else
		{
			table->updated++;
			changed = lappend(changed, &source[i]);
		}
	}
	if (missing == NIL && changed == NIL && extra == NIL)
		return;

	if (!has_staging_tables)
		create_staging_tables(group, table);
	stage_deletes(group, table, observers->target, extra);
	stage_source_rows(group, table, table->staged_updates, observers->source, changed);
	stage_source_rows(group, table, table->staged_inserts, observers->source, missing);
}

/* Raise an error if a batch's keys or hashes would no longer find the rows that they stood for. */
static void
check_shape(const RepairTable *table, const CandidateBatch *batch)
{
	if (batch->shape != digest_shape(table->comparison))
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("the differences that job %s found in table %s no longer apply",
						int_text(batch->job_id), table->source->name),
				 errdetail("The table's key or columns have changed since,"
						   " or the extension has come or gone on a node."),
				 errhint("Compare again.")));
}

/*
 * Look up all the candidates of a table on the source, and stage their changes if "stage" is set.
 *
 * Return how many of them group->source_now sees otherwise than the repair's snapshot does.  Those
 * are not staged.  Without that connection there are none.
 */
static int64
scan_candidates(RepairGroup *group, RepairTable *table, bool stage)
{
	const Comparison *comparison = table->comparison;
	BatchCursor cursor = {.job_id = group->compare_id,
						  .table_no = table->table_no,
						  .only_part = ALL_PARTS};
	GroupSet *hash_groups = NULL;
	TableObservers observers;
	MemoryContext batch_context;
	MemoryContext caller;
	CandidateBatch *batch;
	int64 nchanged = 0;

	if (!comparison->keyed)
		hash_groups = candidates_hash_groups(group->compare_id, table->table_no);
	observers.source = observer_open(comparison, group->source, table->source, hash_groups);
	observers.target = observer_open(comparison, group->target, table->target, hash_groups);
	observers.source_now = observer_open(comparison, group->source_now, table->source, hash_groups);
	if (stage && comparison->keyed)
		table->key = observer_key(observers.target);

	batch_context = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem batch",
										  ALLOCSET_DEFAULT_SIZES);
	caller = MemoryContextSwitchTo(batch_context);
	while ((batch = candidates_next_batch(&cursor)) != NULL)
	{
		bool *changed = palloc0(batch->count * sizeof(bool));
		Observation *source;
		Observation *now;

		check_shape(table, batch);
		source = look_up(observers.source, batch);
		now = group->source_now != NULL ? look_up(observers.source_now, batch) : source;
		for (int i = 0; i < batch->count; i++)
		{
			changed[i] = now[i].version != source[i].version;
			nchanged += changed[i];
		}
		if (stage)
			stage_batch(group, table, batch, &observers, source, changed);
		MemoryContextReset(batch_context);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(batch_context);
	observer_close(observers.source);
	observer_close(observers.target);
	observer_close(observers.source_now);
	return nchanged;
}

/*
 * Stage all the changes that a table needs, and set its key and its counts.  The staging tables
 * are created only if there are changes.  Each of the group's connections must be in a
 * transaction that has locked the table.
 */
void
repair_stage_table(RepairGroup *group, RepairTable *table)
{
	table->skipped = scan_candidates(group, table, true);
}

/*
 * Return how many of a table's candidates have changed on the source between the repair's snapshot
 * and that of group->source_now.  This does not use the target, whose transaction may have failed.
 */
int64
repair_count_rows_changed_since(RepairGroup *group, RepairTable *table)
{
	return scan_candidates(group, table, false);
}

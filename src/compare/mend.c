/*-------------------------------------------------------------------------
 * mend.c
 *	  Find out afresh what a repair must change, and stage it on the target.
 *
 * A target that subscribes to the source needs care: a row that we insert early
 * would jam the subscription when its own insert arrives.  So the source is read
 * as of a snapshot that the subscription has passed, and a row that has changed
 * since is left to the subscription.  That is checked again before the commit;
 * what the subscription applies later has to wait for our locks.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "base/text.h"
#include "compare/lag.h"
#include "compare/mend.h"
#include "node/lock_capacity.h"
#include "node/default_settings.h"
#include "node/snapshot.h"

/* About what a repair locks on the target: the table, its indexes, and three temporary tables with their types. */
#define LOCKS_PER_TABLE 16

#define STATEMENT_BYTES (512 * 1024)

/* An INSERT into a staging table that is being filled. */
typedef struct Insert
{
	Mender *mender;
	const char *table;
	int keep; /* what its values need of the pinned settings */
	StringInfoData sql;
} Insert;

void
mender_emit(Mender *mender, const char *sql)
{
	if (mender->script != NULL)
		mender->script(mender->script_arg, sql);
	else
		(void) remote_exec(mender->target, sql);
}

MendTable *
mend_table_make(int table_no, const TablePair *pair, List *options)
{
	MendTable *table = palloc0(sizeof(MendTable));

	table->table_no = table_no;
	table->comparison = comparison_make(pair, options);
	table->gone = psprintf("pg_temp.tandem_gone_%d", table_no);
	table->changed = psprintf("pg_temp.tandem_changed_%d", table_no);
	table->fresh = psprintf("pg_temp.tandem_fresh_%d", table_no);
	return table;
}

static int
group_leader(int *leaders, int i)
{
	while (leaders[i] != i)
		i = leaders[i] = leaders[leaders[i]];
	return i;
}

/* Divide table numbers into lists that the target's foreign keys tie together. */
List *
mend_groups(Remote *target, List *table_numbers, List *pairs)
{
	int count = list_length(table_numbers);
	int *leaders = palloc(count * sizeof(int));
	List **members = palloc0(count * sizeof(List *));
	List *tables = NIL;
	List *groups = NIL;
	int largest = 0;
	PGresult *ties;

	for (int i = 0; i < count; i++)
	{
		leaders[i] = i;
		tables = lappend(tables, ((TablePair *) list_nth(pairs, list_nth_int(table_numbers, i) - 1))->target);
	}

	/* Each table is tied to the first one that the same foreign key concerns. */
	ties = remote_query(target,
						"SELECT DISTINCT position - 1, min(position) OVER (PARTITION BY k.oid) - 1"
						" FROM unnest($1::oid[]) WITH ORDINALITY w(oid, position),"
						"  LATERAL (SELECT w.oid UNION SELECT relid FROM pg_partition_ancestors(w.oid)"
						"   UNION SELECT relid FROM pg_partition_tree(w.oid)) a(oid)"
						"  JOIN (SELECT oid, unnest(ARRAY[conrelid, confrelid]) AS relid FROM pg_constraint WHERE contype = 'f') k"
						"   ON k.relid = a.oid",
						1, tables_oid_array(tables));
	for (int row = 0; row < PQntuples(ties); row++)
		leaders[group_leader(leaders, remote_int(ties, row, 0))] = group_leader(leaders, remote_int(ties, row, 1));

	for (int i = 0; i < count; i++)
		members[group_leader(leaders, i)] = lappend_int(members[group_leader(leaders, i)], list_nth_int(table_numbers, i));
	for (int i = 0; i < count; i++)
	{
		if (members[i] != NIL)
			groups = lappend(groups, members[i]);
		largest = Max(largest, list_length(members[i]));
	}
	lock_capacity_require(target, NIL, (int64) largest * LOCKS_PER_TABLE, psprintf("repair %d tables that foreign keys tie together", largest));
	return groups;
}

static Insert *
insert_begin(Mender *mender, const MendTable *table, const char *staging)
{
	Insert *insert = palloc(sizeof(Insert));

	insert->mender = mender;
	insert->table = staging;
	insert->keep = KEEP_INPUT | table_keeps_money(mend_target(table));
	initStringInfo(&insert->sql);
	return insert;
}

/* A staging table has the domains of the target's, whose checks need the node's own settings. */
static void
insert_emit(const Insert *insert, const char *sql)
{
	const Remote *target = insert->mender->target;

	mender_emit(insert->mender, psprintf("%s;\n%s;\n%s;", default_settings_sql(target, insert->keep), sql,
										 pinned_settings_sql(target)));
}

static void
insert_flush(Insert *insert)
{
	if (insert->sql.len == 0)
		return;
	insert_emit(insert, insert->sql.data);
	resetStringInfo(&insert->sql);
}

/* A literal that stays on its line of a script, whatever it holds. */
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

static void
insert_row(Insert *insert, List *values, int64 copies)
{
	StringInfoData row;
	ListCell *cell;

	initStringInfo(&row);
	foreach(cell, values)
	{
		appendStringInfoString(&row, foreach_current_index(cell) > 0 ? ", " : "");
		append_literal(&row, lfirst(cell));
	}
	if (copies > 1 || values == NIL)
	{
		insert_emit(insert, psprintf("INSERT INTO %s SELECT %s FROM pg_catalog.generate_series(1, " INT64_FORMAT ")",
									 insert->table, row.data, copies));
		return;
	}
	if (insert->sql.len == 0)
		appendStringInfo(&insert->sql, "INSERT INTO %s VALUES\n  (%s)", insert->table, row.data);
	else
		appendStringInfo(&insert->sql, ",\n  (%s)", row.data);
	if (insert->sql.len >= STATEMENT_BYTES)
		insert_flush(insert);
}

static List *
values_of(const PGresult *row)
{
	List *values = NIL;

	for (int field = 1; field < PQnfields(row); field++)
		values = lappend(values, PQgetisnull(row, 0, field) ? NULL : PQgetvalue(row, 0, field));
	return values;
}

/* Stage rows of the source, each as many times as its sighting has "copies". */
static void
stage_source_rows(Mender *mender, const MendTable *table, const char *staging, Observer *source, List *sightings)
{
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem row", ALLOCSET_DEFAULT_SIZES);
	Insert *insert = insert_begin(mender, table, staging);
	ListCell *cell;

	observer_fetch(source, sightings, column_list_sql(table_all_columns(table->comparison->pair->source)));
	foreach(cell, sightings)
	{
		MemoryContext caller = MemoryContextSwitchTo(scratch);

		insert_row(insert, values_of(observer_next_row(source)), ((Sighting *) lfirst(cell))->copies);
		MemoryContextSwitchTo(caller);
		MemoryContextReset(scratch);
	}
	observer_end_fetch(source);
	insert_flush(insert);
}

/* What the staging table "gone" takes for each of these rows of the target. */
static void
stage_deletions(Mender *mender, const MendTable *table, Observer *target, List *sightings)
{
	const TableInfo *source = table->comparison->pair->source;
	Insert *insert = insert_begin(mender, table, table->gone);
	List *rows = NIL;
	ListCell *cell;

	/* The target cannot take a statement until it has sent them all. */
	observer_fetch(target, sightings,
				   table->key != NULL ? column_list_sql(table_key_columns(source)) : psprintf(FINGERPRINT, column_list_sql(table_all_columns(source))));
	foreach(cell, sightings)
	{
		List *values = values_of(observer_next_row(target));

		rows = lappend(rows, table->key != NULL ? values : lappend(values, int_text(((Sighting *) lfirst(cell))->copies)));
	}
	observer_end_fetch(target);
	foreach(cell, rows)
		insert_row(insert, lfirst(cell), 1);
	insert_flush(insert);
}

static Sighting *
look(Observer *observer, const Batch *batch)
{
	observer_ask(observer, batch);
	return observer_answer(observer, batch);
}

static void
stage_batch(Mender *mender, MendTable *table, const Batch *batch, Observer *source, Observer *target, Sighting *ours, const bool *moved)
{
	Sighting *theirs = look(target, batch);
	List *missing = NIL;
	List *changed = NIL;
	List *extra = NIL;
	bool was_empty = table->inserted + table->updated + table->deleted == 0;

	for (int i = 0; i < batch->count; i++)
	{
		int64 surplus = ours[i].copies - theirs[i].copies;

		if (moved[i] || (surplus == 0 && ours[i].hash == theirs[i].hash))
			continue;
		if (surplus > 0)
		{
			table->present += theirs[i].copies;
			table->inserted += ours[i].copies = surplus;
			missing = lappend(missing, &ours[i]);
		}
		else if (surplus < 0)
		{
			table->deleted += theirs[i].copies = -surplus;
			extra = lappend(extra, &theirs[i]);
		}
		else
		{
			table->updated++;
			changed = lappend(changed, &ours[i]);
		}
	}
	if (missing == NIL && changed == NIL && extra == NIL)
		return;

	if (was_empty)
		mender_emit(mender, mend_staging_sql(table));
	stage_deletions(mender, table, target, extra);
	stage_source_rows(mender, table, table->changed, source, changed);
	stage_source_rows(mender, table, table->fresh, source, missing);
}

/* Go through a table's differences, staging them if asked.  Returns how many have moved on at the source. */
static int64
survey_table(Mender *mender, MendTable *table, bool stage)
{
	const Comparison *comparison = table->comparison;
	GroupSet *groups = comparison->keyed ? NULL : batches_groups(mender->compare_job, table->table_no);
	Observer *source = observer_open(comparison, mender->source, comparison->pair->source, groups);
	Observer *target = observer_open(comparison, mender->target, comparison->pair->target, groups);
	Observer *present = observer_open(comparison, mender->present, comparison->pair->source, groups);
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem batch", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller;
	int64 total_moved = 0;
	int part = 0;
	int number = 0;
	Batch *batch;

	if (stage && comparison->keyed)
		table->key = observer_key(target);
	caller = MemoryContextSwitchTo(scratch);
	for (; (batch = batch_next(mender->compare_job, table->table_no, ANY_PART, &part, &number)) != NULL; MemoryContextReset(scratch))
	{
		bool *moved = palloc0(batch->count * sizeof(bool));
		Sighting *ours;
		Sighting *now;

		if (batch->shape != comparison_shape(comparison))
			ereport(ERROR,
					(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
					 errmsg("the differences that job %s found in table %s no longer apply", mender->compare_job, comparison->pair->source->name),
					 errdetail("The table's key or columns have changed since, or the extension has come or gone on a node."),
					 errhint("Compare again.")));
		ours = look(source, batch);
		now = mender->present != NULL ? look(present, batch) : ours;
		for (int i = 0; i < batch->count; i++)
			total_moved += moved[i] = now[i].version != ours[i].version;
		if (stage)
			stage_batch(mender, table, batch, source, target, ours, moved);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
	observer_close(source);
	observer_close(target);
	observer_close(present);
	return total_moved;
}

/* If the target subscribes to any of the tables, wait until it has passed the source's snapshot. */
static void
await_subscription(Mender *mender)
{
	Remote *present;
	Follower *link;
	bool concerned = false;
	ListCell *cell;

	if (PQntuples(remote_exec(mender->target, "SELECT FROM pg_subscription LIMIT 1")) == 0)
		return;
	present = remote_connect(mender->source->node);
	link = follower_find(present, mender->target);
	foreach(cell, mender->tables)
		concerned |= follower_has_table(link, ((MendTable *) lfirst(cell))->comparison->pair->target->oid);
	if (!concerned)
		return;

	if (!follower_catch_up(link, present, mender->target, LAG_PATIENCE_MS))
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("the subscription on node \"%s\" is not catching up", mender->target->node->name),
				 errdetail("Rows that a repair wrote ahead of it would make it fail."),
				 errhint("Enable it, or remove what stops it, and repair again.")));
	mender->present = present;
}

/* One side of the group's tables. */
static List *
tables_of(const Mender *mender, bool target)
{
	List *pairs = NIL;
	ListCell *cell;

	foreach(cell, mender->tables)
		pairs = lappend(pairs, unconstify(TablePair *, ((MendTable *) lfirst(cell))->comparison->pair));
	return pairs_tables(pairs, target);
}

static void
begin_reading_source(const Mender *mender, Remote *remote, const char *snapshot)
{
	snapshot_begin_read(remote, snapshot, NULL);
	snapshot_lock_tables(remote, tables_of(mender, false));
}

static void
check_nothing_moved(Mender *mender, List *staged)
{
	ListCell *cell;

	(void) remote_exec(mender->present, "COMMIT");
	begin_reading_source(mender, mender->present, NULL);
	foreach(cell, staged)
	{
		MendTable *table = lfirst(cell);

		if (survey_table(mender, table, false) != table->moved)
			ereport(ERROR,
					(errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
					 errmsg("rows of table %s changed on node \"%s\" while they were being repaired",
							table->comparison->pair->source->name, mender->source->node->name)));
	}
}

/* The number of the table that an error of the target names, or 0. */
static int
table_named_in(const Mender *mender, const PGresult *error)
{
	const char *schema = PQresultErrorField(error, PG_DIAG_SCHEMA_NAME);
	const char *name = PQresultErrorField(error, PG_DIAG_TABLE_NAME);
	ListCell *cell;

	foreach(cell, schema != NULL && name != NULL ? mender->tables : NIL)
	{
		const MendTable *table = lfirst(cell);

		if (strcmp(mend_target(table)->schema, schema) == 0 &&
			strcmp(mend_target(table)->relname, name) == 0)
			return table->table_no;
	}
	return 0;
}

static void
apply_changes(Mender *mender, List *staged)
{
	char *sql = mend_prepare_changes(mender, staged);
	PGresult *result;

	if (mender->script != NULL)
	{
		mender_emit(mender, sql);
		return;
	}

	/* If the subscription got to a row first, our failure is only a reason to try again. */
	result = remote_try(mender->target, sql);
	if (mender->present != NULL)
		check_nothing_moved(mender, staged);
	if (remote_failed(result))
	{
		mender->culprit = table_named_in(mender, result);
		remote_raise(mender->target, result);
	}
}

void
mend(Mender *mender)
{
	List *staged = NIL;
	ListCell *cell;

	begin_reading_source(mender, mender->source, mender->snapshot);
	await_subscription(mender);

	/* A row that somebody changes after we saw it then fails our statement, which is tried again. */
	(void) remote_exec(mender->target, "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1");
	snapshot_lock_tables(mender->target, tables_of(mender, true));
	if (mender->present != NULL)
		begin_reading_source(mender, mender->present, NULL);

	foreach(cell, mender->tables)
	{
		MendTable *table = lfirst(cell);

		mender->culprit = table->table_no;
		table->moved = survey_table(mender, table, true);
		if (table->inserted + table->updated + table->deleted > 0)
			staged = lappend(staged, table);
	}
	mender->culprit = 0;
	if (staged != NIL)
		apply_changes(mender, staged);

	(void) remote_exec(mender->target, "COMMIT");
	snapshot_end_read(mender->source);
}

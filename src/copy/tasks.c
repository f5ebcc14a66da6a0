/*-------------------------------------------------------------------------
 * tasks.c
 *	  Turn a copy's plan into tasks.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_class.h"
#include "catalog/pg_constraint.h"
#include "catalog/pg_extension.h"
#include "catalog/pg_namespace.h"
#include "catalog/pg_proc.h"

#include "base/sorted.h"
#include "base/catalog.h"
#include "base/text.h"
#include "copy/copy.h"
#include "copy/hash_trees.h"
#include "plan/plan.h"

/* Fewer are created sooner than workers start. */
#define TABLES_WORTH_WORKERS 50

/* In the job's percentage, a statement weighs as much as this many bytes. */
#define STATEMENT_WORK 100000

/* What follows the rows of one table. */
typedef struct TableWork
{
	TableInfo *table;
	const char *target_sql; /* a mapping may give it another name */
	bool created;
	List *indexes;		   /* DumpEntry: indexes, and the constraints that have one */
	bool analyze_last;	   /* do its statistics cover children or extended statistics? */
	bool has_foreign;	   /* would they cover a foreign table, whose server may be out of reach? */
	DumpEntry *root;	   /* a partitioned table whose ANALYZE covers it */
	const char *key_check; /* see keys_deferrable_checks() */
	List *validations;	   /* statements */
} TableWork;

typedef struct Builder
{
	Job *job;
	CopyPlan *plan;
	int ntables;
	TableWork *tables;

	/* The serial task that is being filled. */
	CopyStage stage;
	StringInfoData sql;
	int entries;
	List *relations; /* the names of those that it creates */
	bool stage_has_task;
} Builder;

static bool
is_small(const TableInfo *table)
{
	return table->heap_bytes + table->toast_bytes < SMALL_TABLE_BYTES;
}

/* Does it only change who may do what?  The owner of a schema that exists is such a change. */
static bool
is_grant(const DumpEntry *entry)
{
	if (entry->adopted)
		return true;
	return !OidIsValid(entry->catalog) &&
		   (entry_starts_with(entry, "GRANT ") || entry_starts_with(entry, "REVOKE ") ||
			entry_starts_with(entry, SET_GRANTOR));
}

/* Does it touch something that we did not create, or cannot own?  Then we may lack the right. */
static bool
is_optional(const DumpEntry *entry)
{
	const DumpEntry *subject = entry->dependencies != NIL ? linitial(entry->dependencies) : NULL;

	if (OidIsValid(entry->catalog))
		return entry->exists;
	return subject == NULL || subject->catalog == ExtensionRelationId ||
		   (subject->catalog == NamespaceRelationId && subject->exists);
}

/* Attached before it has its own indexes, a partition would get the existing parent's under other names. */
static bool
joins_existing_parent(const DumpEntry *entry)
{
	ListCell *cell;

	if (OidIsValid(entry->catalog) || entry->after_data)
		return false;
	foreach(cell, entry->dependencies)
		if (((DumpEntry *) lfirst(cell))->kind == RELKIND_PARTITIONED_TABLE && ((DumpEntry *) lfirst(cell))->exists)
			return true;
	return false;
}

/* Some statements of an entry, under the settings that they expect. */
static void
append_statements(StringInfo sql, DumpEntry *entry, List *statements)
{
	entry->scheduled = true;
	entry_append_sql(sql, entry, statements);
}

static void
add_statement_task(Builder *builder, const char *phase, const char *sql, int statements, const char *optional_label)
{
	job_add_task(builder->job, &(Task) {.stage = builder->stage,
										.chained = builder->stage_has_task && builder->stage != STAGE_TABLES,
										.phase = phase,
										.sql = sql,
										.label = optional_label,
										.work = (int64) statements * STATEMENT_WORK});
	builder->stage_has_task = true;
}

static void
flush_entries(Builder *builder)
{
	if (builder->entries > 0 && builder->stage <= STAGE_SCHEMA)
		appendStringInfoString(&builder->sql, marker_created_sql(builder->job, builder->job->ntasks + 1, builder->relations));
	if (builder->entries > 0)
		add_statement_task(builder, builder->stage <= STAGE_SCHEMA ? "schema" : "constraints",
						   builder->sql.data, builder->entries, NULL);
	resetStringInfo(&builder->sql);
	builder->relations = NIL;
	builder->entries = 0;
}

static void
begin_stage(Builder *builder, CopyStage stage)
{
	flush_entries(builder);
	builder->stage = stage;
	builder->stage_has_task = false;
}

static void
add_entry(Builder *builder, DumpEntry *entry)
{
	if (!entry->create || entry->scheduled)
		return;
	if (is_optional(entry) || builder->entries == ENTRIES_PER_TASK)
		flush_entries(builder);
	append_statements(&builder->sql, entry, entry->statements);
	builder->entries++;
	if (entry->catalog == RelationRelationId && entry->identity != NULL)
		builder->relations = lappend(builder->relations, entry->identity);
	if (is_optional(entry))
	{
		add_statement_task(builder, "schema", builder->sql.data, 1, entry_label(entry));
		builder->entries = 0;
		flush_entries(builder);
	}
}

static bool
precedes_rows(const DumpEntry *entry)
{
	return !entry->after_data && !is_grant(entry) && !joins_existing_parent(entry);
}

/*
 * Is it a table that can be created at the same time as others?  A function may
 * use any of them.  The name of a table's array type is its own with underscores
 * before it, cut to length, and two sessions must not pick the same.
 */
static bool
stands_alone(const DumpEntry *entry)
{
	const char *name = entry->create && entry->work != NULL ? entry->work->table->relname : NULL;
	ListCell *cell;

	if (name == NULL || *name == '_' || strlen(name) >= NAMEDATALEN - 8)
		return false;
	foreach(cell, entry->dependencies)
		if (((DumpEntry *) lfirst(cell))->catalog == RelationRelationId || ((DumpEntry *) lfirst(cell))->catalog == ProcedureRelationId)
			return false;
	return true;
}

static bool
has_what_it_needs(const DumpEntry *entry)
{
	ListCell *cell;

	foreach(cell, entry->dependencies)
	{
		const DumpEntry *dependency = lfirst(cell);

		if (dependency->create && !dependency->scheduled && !dependency->adopted)
			return false;
	}
	return true;
}

/* Creating a small table costs half as much as loading it, so the workers share that too.  Together they hold one task's locks. */
static void
add_table_tasks(Builder *builder, int workers)
{
	List *tables = NIL;
	ListCell *cell;

	foreach(cell, builder->plan->entries)
		if (stands_alone(lfirst(cell)))
			tables = lappend(tables, lfirst(cell));
	if (workers == 1 || list_length(tables) < TABLES_WORTH_WORKERS)
		return;

	begin_stage(builder, STAGE_HEAD);
	for (int i = 0; list_nth(builder->plan->entries, i) != linitial(tables); i++)
		if (precedes_rows(list_nth(builder->plan->entries, i)))
			add_entry(builder, list_nth(builder->plan->entries, i));

	begin_stage(builder, STAGE_TABLES);
	foreach(cell, tables)
	{
		if (has_what_it_needs(lfirst(cell)))
			add_entry(builder, lfirst(cell));
		if (builder->entries * workers >= Min(list_length(tables), ENTRIES_PER_TASK))
			flush_entries(builder);
	}
}

static TableWork *
work_of(const DumpEntry *entry)
{
	return entry->owner != NULL ? entry->owner->work : NULL;
}

static bool
waits_for_later_entry(const DumpEntry *entry)
{
	ListCell *cell;

	foreach(cell, entry->dependencies)
		if (((DumpEntry *) lfirst(cell))->after_data && !entry_is_index(lfirst(cell)))
			return true;
	return false;
}

/*
 * The sorted OIDs of the tables that have a foreign table somewhere below them.  ANALYZE would read
 * that too, and no copy brings the user mapping that this takes.
 */
static List *
ancestors_of_foreign_tables(Remote *remote)
{
	PGresult *result = remote_exec(remote,
								   "WITH RECURSIVE above(oid) AS (SELECT ftrelid"
								   "  FROM pg_foreign_table"
								   " UNION SELECT inhparent FROM pg_inherits JOIN above"
								   "  ON inhrelid = oid)"
								   " TABLE above");
	List *oids = NIL;

	for (int row = 0; row < PQntuples(result); row++)
		oids = lappend_oid(oids, remote_int(result, row, 0));
	return sorted_oids(oids);
}

static void
gather_table_work(Builder *builder)
{
	CopyPlan *plan = builder->plan;
	List *tables = plan->preflight->selection->tables;
	PGresult *result = remote_query(plan->preflight->source,
									"SELECT relhassubclass OR c.oid IN (SELECT stxrelid FROM pg_statistic_ext),"
									"  pg_partition_root(c.oid)::oid"
									" FROM unnest($1::oid[]) WITH ORDINALITY w(oid, position) JOIN pg_class c USING (oid)"
									" ORDER BY position",
									1, tables_oid_array(tables));
	List *key_checks = keys_deferrable_checks(plan->preflight);
	List *foreign_on_source = ancestors_of_foreign_tables(plan->preflight->source);
	List *foreign_on_target = ancestors_of_foreign_tables(plan->preflight->target);
	ListCell *cell;

	builder->ntables = list_length(tables);
	builder->tables = palloc0(builder->ntables * sizeof(TableWork));
	for (int i = 0; i < builder->ntables; i++)
	{
		TableWork *work = &builder->tables[i];
		const TablePair *pair = list_nth(plan->preflight->pairs, i);
		DumpEntry *entry;

		work->table = list_nth(tables, i);
		work->target_sql = pair->target_name != NULL ? sql_qualified_name(pair->target_schema, pair->target_name) : work->table->sql;
		entry = schema_entry(plan, RelationRelationId, work->table->oid);
		work->created = entry != NULL && entry->create;
		work->key_check = list_nth(key_checks, i);
		work->analyze_last = remote_bool(result, i, 0) || pair->tree != NULL;
		work->root = schema_entry(plan, RelationRelationId, remote_int(result, i, 1));
		if (work->root != NULL &&
			(!work->root->create || sorted_has_oid(foreign_on_source, work->root->oid)))
			work->root = NULL;
		work->has_foreign = sorted_has_oid(foreign_on_source, work->table->oid) ||
							(pair->target != NULL &&
							 sorted_has_oid(foreign_on_target, pair->target->oid));

		/* Other tasks write to a partition of a hash tree too, so its indexes wait for them all. */
		if (entry != NULL && pair->tree == NULL)
			entry->work = work;
	}
	foreach(cell, plan->entries)
	{
		DumpEntry *entry = lfirst(cell);

		if (entry->create && entry_is_index(entry) && work_of(entry) != NULL &&
			!waits_for_later_entry(entry))
			work_of(entry)->indexes = lappend(work_of(entry)->indexes, entry);
	}
}

static void
append_analyze(StringInfo sql, const TableWork *work)
{
	if (!work->analyze_last && work->root == NULL && !work->has_foreign)
		appendStringInfo(sql, "ANALYZE %s;\n", work->target_sql);
}

/*
 * ADD CONSTRAINT locks the table against its other index builds.  So the index
 * is built first, and made a constraint when all are there.
 */
static List *
index_then_constraint(Builder *builder, const DumpEntry *entry)
{
	PGresult *result = query_quoting_all(
		builder->plan->preflight->source,
		"SELECT pg_get_indexdef(conindid), format('ALTER TABLE ONLY %s ADD CONSTRAINT %I %s USING INDEX %I',"
		"  conrelid::regclass, conname, CASE contype WHEN 'p' THEN 'PRIMARY KEY' ELSE 'UNIQUE' END, relname)"
		"  || CASE WHEN condeferred THEN ' INITIALLY DEFERRED' WHEN condeferrable THEN ' DEFERRABLE' ELSE '' END"
		" FROM pg_constraint k JOIN pg_class x ON x.oid = conindid JOIN pg_am a ON a.oid = relam"
		" WHERE k.oid = $1::oid AND contype IN ('p', 'u') AND amname = 'btree'",
		1, (const char *[]) {int_text(entry->oid)});

	if (PQntuples(result) == 0 || PQgetisnull(result, 0, 0))
		return NIL;
	return list_concat(list_make2(remote_text(result, 0, 0), remote_text(result, 0, 1)),
					   list_copy_tail(entry->statements, 1));
}

/* A task for each index of a big table, and then one for what needs the table to itself. */
static void
add_index_tasks(Builder *builder, int table_no)
{
	TableWork *work = &builder->tables[table_no - 1];
	Task task = {.stage = STAGE_ROWS, .table_no = table_no};
	StringInfoData rest;
	ListCell *cell;

	initStringInfo(&rest);
	foreach(cell, work->indexes)
	{
		DumpEntry *entry = lfirst(cell);
		List *statements = entry->catalog == RelationRelationId ? entry->statements : index_then_constraint(builder, entry);
		StringInfoData build;

		if (statements == NIL)
		{
			append_statements(&rest, entry, entry->statements);
			continue;
		}
		initStringInfo(&build);
		append_statements(&build, entry, list_make1(linitial(statements)));
		append_statements(&rest, entry, list_copy_tail(statements, 1));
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

static void
add_piece_task(Builder *builder, const TablePiece *piece, bool chained)
{
	TableWork *work = &builder->tables[piece->table];
	int64 bytes = (int64) ((double) (work->table->heap_bytes + work->table->toast_bytes) * piece->share);
	StringInfoData sql;
	ListCell *cell;

	initStringInfo(&sql);
	if (piece->segments == 1 && is_small(work->table))
	{
		foreach(cell, work->indexes)
			append_statements(&sql, lfirst(cell), ((DumpEntry *) lfirst(cell))->statements);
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

static void
add_data_tasks(Builder *builder, List *pieces)
{
	List *ranges = builder->plan->object_ranges;
	int bucket = 0;
	ListCell *cell;

	foreach(cell, ranges)
		job_add_task(builder->job, &(Task) {.stage = STAGE_ROWS,
											.phase = PHASE_LARGE_OBJECTS,
											.predicate = lfirst(cell),
											.work = builder->plan->object_bytes / list_length(ranges),
											.expected_bytes = builder->plan->object_bytes / list_length(ranges)});
	foreach(cell, pieces)
	{
		TablePiece *piece = lfirst(cell);

		add_piece_task(builder, piece, piece->bucket == bucket);
		bucket = piece->bucket;
	}
	foreach(cell, pieces)
	{
		TablePiece *piece = lfirst(cell);

		if (piece->segment == 1 && (piece->segments > 1 || !is_small(builder->tables[piece->table].table)))
			add_index_tasks(builder, piece->table + 1);
	}
}

/* Is it an index of a new table, or does it attach such an index to another? */
static bool
indexes_new_tables(const DumpEntry *entry)
{
	ListCell *cell;

	if (entry_is_index(entry))
		return !waits_for_later_entry(entry);
	if (OidIsValid(entry->catalog) || !entry_starts_with(entry, "ALTER INDEX "))
		return false;
	foreach(cell, entry->dependencies)
	{
		const DumpEntry *dependency = lfirst(cell);

		/* That of a constraint also depends on the constraints further up, which may be there. */
		if (dependency->create ? !dependency->scheduled : !entry_is_index(dependency))
			return false;
	}
	return true;
}

/* A new partition may be partitioned itself, and then has indexes that no task of rows builds. */
static void
add_attachments(Builder *builder)
{
	List *attachments = NIL;
	ListCell *cell;

	foreach(cell, builder->plan->entries)
		if (joins_existing_parent(lfirst(cell)))
			attachments = lappend(attachments, lfirst(cell));
	foreach(cell, attachments != NIL ? builder->plan->entries : NIL)
		if (indexes_new_tables(lfirst(cell)))
			add_entry(builder, lfirst(cell));
	foreach(cell, attachments)
		add_entry(builder, lfirst(cell));
}

/*
 * Adding a foreign key locks both tables, so they are added in order.  Those of
 * big tables are added NOT VALID, and validated side by side.
 */
static void
add_constraint_tasks(Builder *builder)
{
	List *entries = builder->plan->entries;
	int last_key = -1;
	ListCell *cell;

	begin_stage(builder, STAGE_CONSTRAINTS);
	add_attachments(builder);
	foreach(cell, entries)
	{
		DumpEntry *entry = lfirst(cell);
		TableWork *work = work_of(entry);

		if (!entry->create || entry->catalog != ConstraintRelationId || entry->kind != CONSTRAINT_FOREIGN)
			continue;
		last_key = foreach_current_index(cell);
		if (entry->validation != NULL && work != NULL && !is_small(work->table))
		{
			linitial(entry->statements) = psprintf("%s NOT VALID", (char *) linitial(entry->statements));
			work->validations = lappend(work->validations, entry->validation);
		}
	}
	for (int i = 0; i <= last_key; i++)
		if (!is_grant(list_nth(entries, i)))
			add_entry(builder, list_nth(entries, i));

	begin_stage(builder, STAGE_VALIDATE);
	for (int i = 0; i < builder->ntables; i++)
		if (builder->tables[i].validations != NIL)
			job_add_task(builder->job, &(Task) {.stage = STAGE_VALIDATE,
												.phase = "constraints",
												.table_no = i + 1,
												.sql = join_text(builder->tables[i].validations, ";\n"),
												.work = builder->tables[i].table->heap_bytes / 8});
}

/* Grants come late, as one may take away what we need; a refresh needs them. */
static void
add_finishing_tasks(Builder *builder)
{
	ListCell *cell;

	begin_stage(builder, STAGE_FINISH);
	foreach(cell, builder->plan->entries)
		if (!is_grant(lfirst(cell)))
			add_entry(builder, lfirst(cell));
	foreach(cell, builder->plan->entries)
		add_entry(builder, lfirst(cell));
	flush_entries(builder);

	foreach(cell, builder->plan->entries)
	{
		DumpEntry *entry = lfirst(cell);

		if (entry->catalog == RelationRelationId && entry->kind == RELKIND_MATVIEW && entry->populated &&
			(entry->create || (entry->exists && entry->wanted && !entry->left_out)))
			add_statement_task(
				builder, PHASE_VIEWS,
				psprintf("REFRESH MATERIALIZED VIEW %s; ANALYZE %s", entry->sql, entry->sql), 1,
				psprintf("the content of %s", entry_label(entry)));
	}
}

static void
add_statistics_tasks(Builder *builder)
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

/*
 * A table that is only compared and repaired has none.  One whose keys we check is loaded in one.
 */
static List *
pieces_to_load(const Builder *builder, List *planned)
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

void
copy_store_tasks(Job *job, CopyPlan *plan)
{
	Builder builder = {.job = job, .plan = plan};
	PlanOptions options = {.workers = text_to_int(option_value(job->options, "workers")),
						   .build_indexes = true,
						   .history_node = job->source->name};
	List *pieces = plan_tables(plan->preflight->selection->tables, &options);
	ListCell *cell;

	initStringInfo(&builder.sql);
	gather_table_work(&builder);
	pieces = pieces_to_load(&builder, pieces);

	catalog_begin();
	for (int i = 0; i < builder.ntables; i++)
		job_add_table(job, i + 1, builder.tables[i].table->name, builder.tables[i].created, false);

	/* Rows are only thrown away once the schema has proved to fit. */
	add_table_tasks(&builder, options.workers);
	begin_stage(&builder, STAGE_SCHEMA);
	foreach(cell, plan->entries)
		if (precedes_rows(lfirst(cell)))
			add_entry(&builder, lfirst(cell));
	foreach(cell, hash_trees_early_entries(plan))
		add_entry(&builder, lfirst(cell));
	flush_entries(&builder);
	if (plan->relaxing != NIL)
		add_statement_task(&builder, "schema", join_text(plan->relaxing, ";\n"),
						   list_length(plan->relaxing), NULL);
	if (plan->empty_sql != NULL)
		add_statement_task(&builder, "truncate", plan->empty_sql, 1, NULL);

	add_data_tasks(&builder, pieces);
	add_constraint_tasks(&builder);
	add_finishing_tasks(&builder);
	add_statistics_tasks(&builder);
	job_set_planned(job);
	catalog_commit();
}

/*-------------------------------------------------------------------------
 * plan_schema_tasks.c
 *	  Make the tasks that run the statements of the dump.
 *
 * Entries are collected in the builder, in the dump's order, until there are enough for a task.
 * The tasks of a stage are chained, so that one worker runs them in order.  The exceptions are
 * STAGE_TABLES and STAGE_VALIDATE, whose tasks are independent of each other.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_class.h"
#include "catalog/pg_extension.h"
#include "catalog/pg_namespace.h"
#include "catalog/pg_proc.h"

#include "base/text.h"
#include "copy/markers.h"
#include "copy/plan_tasks.h"

/* Fewer tables than this are created sooner than workers would start. */
#define TABLES_WORTH_WORKERS 50

/* Does the entry only change who may do what?  Setting the owner of an adopted schema counts. */
static bool
is_grant(const DumpEntry *entry)
{
	if (entry->adopted)
		return true;
	return !OidIsValid(entry->catalog) &&
		   (entry_starts_with(entry, "GRANT ") || entry_starts_with(entry, "REVOKE ") ||
			entry_starts_with(entry, SET_GRANTOR));
}

/*
 * May the entry fail without failing the job?  That is so if it touches something that we did not
 * create or cannot own, because the role may then lack the privilege.
 */
static bool
is_optional(const DumpEntry *entry)
{
	const DumpEntry *subject = entry->dependencies != NIL ? linitial(entry->dependencies) : NULL;

	if (OidIsValid(entry->catalog))
		return entry->exists;
	return subject == NULL || subject->catalog == ExtensionRelationId ||
		   (subject->catalog == NamespaceRelationId && subject->exists);
}

/*
 * Does the entry attach a partition to a parent that the target has already?  That must wait until
 * the partition has its own indexes, or it would get the parent's under other names.
 */
static bool
attaches_to_existing_parent(const DumpEntry *entry)
{
	ListCell *cell;

	if (OidIsValid(entry->catalog) || entry->after_data)
		return false;
	foreach(cell, entry->dependencies)
		if (((DumpEntry *) lfirst(cell))->kind == RELKIND_PARTITIONED_TABLE &&
			((DumpEntry *) lfirst(cell))->exists)
			return true;
	return false;
}

/*
 * Add a task to the current stage that runs "sql".  "statements" gives its weight.  If
 * "optional_label" is not NULL, the task may fail, and what the label names is then reported as
 * left out.
 */
static void
add_statement_task(TaskBuilder *builder, const char *phase, const char *sql, int statements,
				   const char *optional_label)
{
	job_add_task(builder->job,
				 &(Task) {.stage = builder->stage,
						  .chained = builder->stage_has_task && builder->stage != STAGE_TABLES,
						  .phase = phase,
						  .sql = sql,
						  .label = optional_label,
						  .work = (int64) statements * STATEMENT_WORK});
	builder->stage_has_task = true;
}

/*
 * Make a task of the entries that have been collected, if there are any.  Before the rows, the task
 * also records in its marker which relations it has created.
 */
static void
flush_entries(TaskBuilder *builder)
{
	if (builder->entries > 0 && builder->stage <= STAGE_SCHEMA)
		appendStringInfoString(
			&builder->sql,
			marker_created_sql(builder->job, builder->job->ntasks + 1, builder->relations));
	if (builder->entries > 0)
		add_statement_task(builder, builder->stage <= STAGE_SCHEMA ? "schema" : "constraints",
						   psprintf("%s%s", builder->sql.data, builder->fencing_sql),
						   builder->entries, NULL);
	resetStringInfo(&builder->sql);
	builder->relations = NIL;
	builder->entries = 0;
}

/* Finish the current stage, and send further entries to another. */
static void
begin_stage(TaskBuilder *builder, CopyStage stage)
{
	flush_entries(builder);
	builder->stage = stage;
	builder->stage_has_task = false;
}

/*
 * Add an entry to the task that is being filled, unless it is not to be created or is in a task
 * already.  An optional entry gets a task of its own, so that its failure undoes nothing else.
 */
static void
add_entry(TaskBuilder *builder, DumpEntry *entry)
{
	if (!entry->create || entry->scheduled)
		return;
	if (is_optional(entry) || builder->entries == ENTRIES_PER_TASK)
		flush_entries(builder);
	entry_schedule(&builder->sql, entry, entry->statements);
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

/* Must the entry be there before the rows are loaded? */
static bool
precedes_rows(const DumpEntry *entry)
{
	return !entry->after_data && !is_grant(entry) && !attaches_to_existing_parent(entry);
}

/*
 * Is it a table that can be created at the same time as others?
 *
 * It must depend on no relation, and on no function, since a function may use any of the others.
 * Its name must also be safe: that of a table's array type is the table's with underscores before
 * it, cut to length, and two sessions must not pick the same one.
 */
static bool
is_independent_table(const DumpEntry *entry)
{
	const char *name = entry->create && entry->work != NULL ? entry->work->table->relname : NULL;
	ListCell *cell;

	if (name == NULL || *name == '_' || strlen(name) >= NAMEDATALEN - 8)
		return false;
	foreach(cell, entry->dependencies)
		if (((DumpEntry *) lfirst(cell))->catalog == RelationRelationId ||
			((DumpEntry *) lfirst(cell))->catalog == ProcedureRelationId)
			return false;
	return true;
}

/* Is everything that the entry depends on either on the target or in a task already? */
static bool
dependencies_are_scheduled(const DumpEntry *entry)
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

/*
 * If there are many independent tables, add their tasks to STAGE_HEAD, which must be the current
 * one, and to STAGE_TABLES.  Creating a small table costs half as much as loading it, so the
 * workers share that too.
 */
static void
add_parallel_table_tasks(TaskBuilder *builder, int workers)
{
	List *tables = NIL;
	ListCell *cell;

	foreach(cell, builder->plan->entries)
		if (is_independent_table(lfirst(cell)))
			tables = lappend(tables, lfirst(cell));
	if (workers == 1 || list_length(tables) < TABLES_WORTH_WORKERS)
		return;

	for (int i = 0; list_nth(builder->plan->entries, i) != linitial(tables); i++)
		if (precedes_rows(list_nth(builder->plan->entries, i)))
			add_entry(builder, list_nth(builder->plan->entries, i));

	begin_stage(builder, STAGE_TABLES);
	foreach(cell, tables)
	{
		if (dependencies_are_scheduled(lfirst(cell)))
			add_entry(builder, lfirst(cell));

		/* Keep the tasks so small that all workers together hold no more locks than one task. */
		if (builder->entries * workers >= Min(list_length(tables), ENTRIES_PER_TASK))
			flush_entries(builder);
	}
}

/* Add the tasks of all stages before the rows. */
void
tasks_add_schema(TaskBuilder *builder, int workers)
{
	CopyPlan *plan = builder->plan;
	ListCell *cell;

	/* New objects may need the new definitions of the existing ones, so those come first. */
	begin_stage(builder, STAGE_HEAD);
	if (plan->replacing != NIL)
		add_statement_task(builder, PHASE_TRUNCATE,
						   psprintf("%s\n%s%s", plan->empty_sql != NULL ? plan->empty_sql : "",
									join_text(plan->replacing, "\n"), builder->fencing_sql),
						   list_length(plan->replacing), NULL);
	add_parallel_table_tasks(builder, workers);
	begin_stage(builder, STAGE_SCHEMA);
	foreach(cell, plan->entries)
		if (precedes_rows(lfirst(cell)))
			add_entry(builder, lfirst(cell));
	foreach(cell, copy_plan_early_attachments(plan))
		add_entry(builder, lfirst(cell));
	flush_entries(builder);
	if (plan->relaxing != NIL)
		add_statement_task(builder, "schema", join_text(plan->relaxing, ";\n"),
						   list_length(plan->relaxing), NULL);

	/* This comes last, so that rows are thrown away only once the schema has proved to fit. */
	if (plan->empty_sql != NULL && plan->replacing == NIL)
		add_statement_task(builder, PHASE_TRUNCATE, plan->empty_sql, 1, NULL);
}

/* Is it an index that can be built now, or does it attach an index that is in a task already? */
static bool
is_ready_index(const DumpEntry *entry)
{
	ListCell *cell;

	if (entry_is_index(entry))
		return !entry_needs_post_data(entry);
	if (OidIsValid(entry->catalog) || !entry_starts_with(entry, "ALTER INDEX "))
		return false;
	foreach(cell, entry->dependencies)
	{
		const DumpEntry *dependency = lfirst(cell);

		/* A constraint's attachment also depends on those further up, which may exist. */
		if (dependency->create ? !dependency->scheduled : !entry_is_index(dependency))
			return false;
	}
	return true;
}

/*
 * Add the entries that attach new partitions to existing parents, after the indexes that are still
 * missing.  A new partition may be partitioned itself, and then has indexes that no task of
 * STAGE_ROWS builds.
 */
static void
add_attachments(TaskBuilder *builder)
{
	List *attachments = NIL;
	ListCell *cell;

	foreach(cell, builder->plan->entries)
		if (attaches_to_existing_parent(lfirst(cell)))
			attachments = lappend(attachments, lfirst(cell));
	foreach(cell, attachments != NIL ? builder->plan->entries : NIL)
		if (is_ready_index(lfirst(cell)))
			add_entry(builder, lfirst(cell));
	foreach(cell, attachments)
		add_entry(builder, lfirst(cell));
}

/*
 * Add the tasks of STAGE_CONSTRAINTS and STAGE_VALIDATE.
 *
 * Adding a foreign key locks both its tables, so the keys are added in order.  Those of large
 * tables are added NOT VALID, which is quick, and then validated in parallel.
 */
void
tasks_add_constraints(TaskBuilder *builder)
{
	List *entries = builder->plan->entries;
	int last_key = -1;
	ListCell *cell;

	begin_stage(builder, STAGE_CONSTRAINTS);
	add_attachments(builder);
	foreach(cell, entries)
	{
		DumpEntry *entry = lfirst(cell);
		TableWork *work = table_work_of(entry);

		if (!entry->create || !entry_is_foreign_key(entry))
			continue;
		last_key = foreach_current_index(cell);
		if (entry->validation != NULL && work != NULL && !table_work_is_small(work))
		{
			linitial(entry->statements) = psprintf("%s NOT VALID",
												   (char *) linitial(entry->statements));
			work->validations = lappend(work->validations, entry->validation);
		}
	}
	for (int i = 0; i <= last_key; i++)
		if (!is_grant(list_nth(entries, i)))
			add_entry(builder, list_nth(entries, i));

	begin_stage(builder, STAGE_VALIDATE);
	for (int i = 0; i < builder->ntables; i++)
		if (builder->tables[i].validations != NIL)
			job_add_task(builder->job,
						 &(Task) {.stage = STAGE_VALIDATE,
								  .phase = "constraints",
								  .table_no = i + 1,
								  .sql = join_text(builder->tables[i].validations, ";\n"),
								  .work = builder->tables[i].table->heap_bytes / 8});
}

/*
 * Add the tasks of STAGE_FINISH: what was suspended during the load, the remaining entries, the
 * grants, and then the refreshes of materialized views.  Grants come late because one may take away
 * a privilege that we need, and refreshes later still because they need the grants.
 */
void
tasks_add_finish(TaskBuilder *builder)
{
	ListCell *cell;

	begin_stage(builder, STAGE_FINISH);
	foreach(cell, builder->plan->restoring)
		add_statement_task(builder, "constraints", lfirst(cell), 1, NULL);
	foreach(cell, builder->plan->entries)
		if (!is_grant(lfirst(cell)))
			add_entry(builder, lfirst(cell));
	foreach(cell, builder->plan->entries)
		add_entry(builder, lfirst(cell));
	flush_entries(builder);

	foreach(cell, builder->plan->entries)
	{
		DumpEntry *entry = lfirst(cell);

		if (entry->catalog == RelationRelationId && entry->kind == RELKIND_MATVIEW &&
			entry->populated &&
			(entry->create || (entry->exists && entry->wanted && !entry->left_out)))
			add_statement_task(
				builder, PHASE_VIEWS,
				psprintf("REFRESH MATERIALIZED VIEW %s; ANALYZE %s", entry->sql, entry->sql), 1,
				psprintf("the content of %s", entry_label(entry)));
	}
	foreach(cell, builder->plan->refreshes)
	{
		const SchemaStep *step = lfirst(cell);

		add_statement_task(builder, PHASE_VIEWS, step->sql, 1,
						   psprintf("the content of %s", step->object));
	}
}

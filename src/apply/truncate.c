/*-------------------------------------------------------------------------
 * truncate.c
 *	  Apply a TRUNCATE, unless it would remove rows that the source's did not.
 *
 * That could happen in two ways.  A shared table holds rows that are not the
 * stream's.  And the partitions of a hash tree (node/hash_tree.h) hold other rows
 * on the target than they do on the source.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "apply/apply_internal.h"
#include "base/text.h"

/* Return the ApplyTable of each of a change's tables that the target follows. */
static List *
followed_tables(Applier *applier, const Change *change)
{
	List *tables = NIL;

	for (int i = 0; i < change->ntables; i++)
	{
		ApplyTable *table = applier_table(applier, change->tables[i]);

		if (table->state != NULL)
			tables = lappend(tables, table);
	}
	return tables;
}

/* Return the TableState of each partition that a truncate empties without its whole hash tree. */
static List *
partly_truncated(Applier *applier, const Change *truncate)
{
	List *partitions = NIL;
	List *states = NIL;
	ListCell *cell;
	ListCell *other;

	foreach(cell, followed_tables(applier, truncate))
		if (((ApplyTable *) lfirst(cell))->target->hash_leaves > 0)
			partitions = lappend(partitions, lfirst(cell));
	foreach(cell, partitions)
	{
		const ApplyTable *table = lfirst(cell);
		int leaves = 0;

		/* The target of each such partition is the root of its tree. */
		foreach(other, partitions)
			leaves += ((ApplyTable *) lfirst(other))->target->oid == table->target->oid;
		if (leaves < table->target->hash_leaves)
			states = lappend(states, table->state);
	}
	return states;
}

/*
 * Find the first of some changes that truncates only a part of a hash tree, and return the
 * TableState of each partition in that part; or NIL.  The target cannot tell which rows those had.
 * So the caller must not apply the change, but stop following them, which has the tree resynced.
 */
List *
applier_partly_truncated(Applier *applier, List *changes)
{
	ListCell *cell;

	foreach(cell, changes)
	{
		const Change *change = lfirst(cell);
		List *states = change->kind == CHANGE_TRUNCATE ? partly_truncated(applier, change) : NIL;

		if (states != NIL)
			return states;
	}
	return NIL;
}

/* Return a failure for the first of a truncate's tables that is shared, or NULL if none is. */
ApplyFailure *
truncate_check_not_shared(Applier *applier, const Change *change)
{
	ListCell *cell;

	foreach(cell, followed_tables(applier, change))
	{
		const ApplyTable *table = lfirst(cell);
		ApplyFailure *failure;

		if (!table->state->shared)
			continue;
		failure = apply_failure_make(
			ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST,
			psprintf("truncate of table %s: on the target it also holds rows"
					 " that are not the stream's",
					 table->target->name),
			"Delete the source's rows there yourself. Then skip the change with"
			" tandem.on_error(action => 'skip_change', sqlstate => '2BP01'),"
			" and call tandem.resume_stream().");
		failure->table = table->source;
		return failure;
	}
	return NULL;
}

/* Put a TRUNCATE into the pipeline.  The caller has called truncate_check_not_shared(). */
void
truncate_send(TargetTransaction *xact, const Change *change)
{
	List *tables = followed_tables(xact->applier, change);
	List *names = NIL;
	ListCell *cell;

	foreach(cell, tables)
		names = lappend(names, ((ApplyTable *) lfirst(cell))->target->only);
	(void) transaction_prepare_write(xact, linitial(tables));
	pipeline_send_sql(&xact->applier->pipeline, psprintf("TRUNCATE %s", join_text(names, ", ")));
}

/*
 * Apply a truncate for row apply, under its savepoint.  TRUNCATE refuses a table that any other
 * table has a foreign key to, even an empty or a partitioned one.  Under the replica role no
 * foreign key acts, so DELETE can do the same job then.
 */
ApplyFailure *
truncate_by_row(TargetTransaction *xact, const Change *change)
{
	Applier *applier = xact->applier;
	ApplyFailure *failure;
	ListCell *cell;

	truncate_send(xact, change);
	failure = pipeline_sync(&applier->pipeline);
	if (failure == NULL || failure->sqlstate != ERRCODE_FEATURE_NOT_SUPPORTED ||
		!applier->target->replica_role)
		return failure;

	/* A row-level security policy would hide rows from DELETE. */
	foreach(cell, followed_tables(applier, change))
		if (((ApplyTable *) lfirst(cell))->kept_settings & KEEP_ROW_SECURITY)
			return failure;

	(void) remote_exec(applier->target, "ROLLBACK TO change");
	foreach(cell, followed_tables(applier, change))
		pipeline_send_sql(&applier->pipeline,
						  psprintf("DELETE FROM %s", ((ApplyTable *) lfirst(cell))->target->only));
	return pipeline_sync(&applier->pipeline);
}

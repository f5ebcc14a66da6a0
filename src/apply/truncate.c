/*-------------------------------------------------------------------------
 * truncate.c
 *	  Apply a TRUNCATE, unless it would remove rows that are not ours.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "apply/applier.h"
#include "base/text.h"

/* Those of the change's tables that the target follows, as ApplyTable. */
static List *
followed_tables(Applier *applier, const Change *change)
{
	List *tables = NIL;

	for (int i = 0; i < change->ntables; i++)
		if (applier_follows(applier, change->tables[i]))
			tables = lappend(tables, applier_table(applier, change->tables[i]));
	return tables;
}

/* The failure for the first of the change's tables that is shared; NULL if none is. */
ApplyFailure *
truncate_refusal(Applier *applier, const Change *change)
{
	ListCell *cell;

	foreach(cell, followed_tables(applier, change))
	{
		const ApplyTable *table = lfirst(cell);
		ApplyFailure *failure;

		if (!table->member->shared)
			continue;
		failure = palloc(sizeof(ApplyFailure));
		failure->sqlstate = ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST;
		failure->message = psprintf("truncate of table %s: on the target it also holds rows"
									" that are not the stream's",
									table->target->name);
		failure->hint = "Delete the source's rows there yourself. Then pass over the change with"
						" tandem.on_error(action => 'skip_change', sqlstate => '2BP01'),"
						" and call tandem.resume_stream().";
		failure->table = table->source;
		return failure;
	}
	return NULL;
}

/* The caller has made sure that there is no refusal. */
void
truncate_send(Applier *applier, const Change *change)
{
	List *tables = followed_tables(applier, change);
	List *names = NIL;
	ListCell *cell;

	foreach(cell, tables)
		names = lappend(names, ((ApplyTable *) lfirst(cell))->target->only);
	applier_begin_writing(applier, linitial(tables));
	pipeline_sql(applier, psprintf("TRUNCATE %s", join_text(names, ", ")));
}

/*
 * For the careful way, under its savepoint.  TRUNCATE minds any foreign key from another table,
 * even from an empty or a partitioned one, so DELETE may have to do.
 */
ApplyFailure *
truncate_carefully(Applier *applier, const Change *change)
{
	ApplyFailure *failure;
	ListCell *cell;

	truncate_send(applier, change);
	failure = pipeline_sync(applier);
	if (failure == NULL || failure->sqlstate != ERRCODE_FEATURE_NOT_SUPPORTED ||
		!applier->target->replica_role)
		return failure;

	/* A policy would hide rows from DELETE. */
	foreach(cell, followed_tables(applier, change))
		if (((ApplyTable *) lfirst(cell))->keeps & KEEP_ROW_SECURITY)
			return failure;

	(void) remote_exec(applier->target, "ROLLBACK TO change");
	foreach(cell, followed_tables(applier, change))
		pipeline_sql(applier,
					 psprintf("DELETE FROM %s", ((ApplyTable *) lfirst(cell))->target->only));
	return pipeline_sync(applier);
}

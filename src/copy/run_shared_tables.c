/*-------------------------------------------------------------------------
 * run_shared_tables.c
 *	  Record which of a copy's tables also hold rows that are not the copy's.
 *
 * Such a table is "shared".  The job folder keeps the list, which stops resyncs and repairs from
 * deleting those rows later.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/sorted.h"
#include "copy/copy.h"
#include "copy/options.h"
#include "copy/run.h"

/*
 * For a new copy that appends, record as shared the tables that have rows already, and the others
 * as not shared.  Call this after preflight has passed, and before the tasks are stored.
 *
 * Appends may run side by side, so a table that is empty now is shared too if another running copy
 * is about to fill it.
 */
void
copy_record_shared_tables(Job *job)
{
	Preflight *preflight = job->preflight;
	List *shared;
	List *contested;
	ListCell *cell;

	if (!copy_appends(job->options))
		return;
	contested = sorted_texts(job_list_tables_in_progress("copy", job->target->name));
	shared = copy_pairs_maybe_with_rows(preflight->target, preflight->pairs);
	foreach(cell, preflight->pairs)
		if (sorted_has_text(contested, ((TablePair *) lfirst(cell))->source->name))
			shared = lappend(shared, lfirst(cell));

	shared_tables_remove(preflight->target,
						 pairs_target_names(list_difference_ptr(preflight->pairs, shared)));
	shared_tables_add(preflight->target, pairs_target_names(shared));
}

/*
 * Record as not shared the tables that hold only the job's rows from here on.  Call this once the
 * tables exist and have been emptied.
 *
 * Unless the job appends, these are all its tables, because a stream's load has refused to resync
 * any that has other rows.  If it appends, they are those that it has just created.
 */
void
copy_record_unshared_tables(Job *job)
{
	List *own = NIL;
	List *created = NIL;
	ListCell *cell;

	/* A table that an earlier run created may have been given other rows since. */
	if (!job->planned)
		created = sorted_texts(job_list_table_names(job->id, JOB_TABLES_CREATED));

	foreach(cell, job->preflight->pairs)
		if (!copy_appends(job->options) ||
			sorted_has_text(created, ((TablePair *) lfirst(cell))->source->name))
			own = lappend(own, lfirst(cell));
	shared_tables_remove(job->preflight->target, pairs_target_names(own));
}

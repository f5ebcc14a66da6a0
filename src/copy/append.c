/*-------------------------------------------------------------------------
 * append.c
 *	  Record which tables a copy shares with rows that were there before.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/call.h"
#include "base/sorted.h"
#include "base/catalog.h"
#include "base/text.h"
#include "copy/append.h"
#include "copy/copy.h"
#include "job/job.h"

bool
job_appends(const Job *job)
{
	return word_index(option_value(job->options, "if_exists"), if_exists_words) == IF_EXISTS_APPEND;
}

/* Those of the pairs whose table on the target has rows, or is one that the role may not read. */
List *
copy_pairs_maybe_with_rows(Remote *target, List *pairs)
{
	List *existing = NIL;
	List *readable = NIL;
	List *hidden = NIL;
	PGresult *may_read;
	ListCell *cell;

	foreach(cell, pairs)
		if (((TablePair *) lfirst(cell))->target != NULL)
			existing = lappend(existing, lfirst(cell));
	if (existing == NIL)
		return NIL;

	may_read = remote_query(target,
							"SELECT has_table_privilege(oid, 'SELECT') IS TRUE"
							" FROM unnest($1::oid[]) WITH ORDINALITY t(oid, n) ORDER BY n",
							1, tables_oid_array(pairs_tables(existing, true)));
	foreach(cell, existing)
	{
		if (remote_bool(may_read, foreach_current_index(cell), 0))
			readable = lappend(readable, lfirst(cell));
		else
			hidden = lappend(hidden, lfirst(cell));
	}
	return list_concat(pairs_with_rows(target, readable), hidden);
}

/*
 * For a new copy that has passed its checks, before its plan is stored.  Appends may run side
 * by side, so a table that is empty now is shared too if another of them is about to fill it.
 */
void
append_note_shared(Job *job)
{
	Preflight *preflight = job->preflight;
	List *shared;
	List *contested;
	ListCell *cell;

	if (!job_appends(job))
		return;
	contested = sorted_texts(array_parse(
		catalog_query("SELECT ARRAY(SELECT table_name FROM tandem.job JOIN tandem.job_table USING (job_id)"
					  " WHERE target = $1 AND kind = 'copy' AND tandem.job_state(job_id, state) = 'running')",
					  1, job->target->name)
			->values[0][0]));
	shared = copy_pairs_maybe_with_rows(preflight->target, preflight->pairs);
	foreach(cell, preflight->pairs)
		if (sorted_has_text(contested, ((TablePair *) lfirst(cell))->source->name))
			shared = lappend(shared, lfirst(cell));

	shared_tables_remove(preflight->target,
						 pairs_target_names(list_difference_ptr(preflight->pairs, shared)));
	shared_tables_add(preflight->target, pairs_target_names(shared));
}

/*
 * A copy that is resumed empties and repairs its tables.  Add a finding for each that another
 * job has appended to since this one began to load them.
 */
void
copy_check_not_appended_to(Job *job)
{
	ListCell *cell;

	if (job_appends(job) ||
		catalog_query("SELECT FROM tandem.job_task WHERE job_id = $1::bigint AND stage BETWEEN $2::int AND $3::int"
					  " AND state <> 'done' LIMIT 1",
					  3, job->id_text, int_text(STAGE_HEAD), int_text(STAGE_SCHEMA))
				->count > 0)
		return;
	foreach(cell, shared_tables_filter_pairs(job->preflight->target, job->preflight->pairs))
		shared_tables_add_error(job->preflight, ((TablePair *) lfirst(cell))->target->name, "go on loading",
								"Another copy has appended to it since. Delete this job's rows there, and "
								"copy it with if_exists => 'append'.");
}

/*
 * For any copy, once its tables exist and are emptied.  Those that it does not append to hold
 * only its rows from here on: a stream's load has refused to resync one that has others.
 */
void
append_note_emptied(Job *job)
{
	List *own = NIL;
	List *created = sorted_texts(array_parse(
		catalog_query("SELECT ARRAY(SELECT table_name FROM tandem.job_table"
					  " WHERE job_id = $1::bigint AND created AND NOT $2::bool)",
					  2, job->id_text, bool_text(job->planned))
			->values[0][0]));
	ListCell *cell;

	foreach(cell, job->preflight->pairs)
		if (!job_appends(job) || sorted_has_text(created, ((TablePair *) lfirst(cell))->source->name))
			own = lappend(own, lfirst(cell));
	shared_tables_remove(job->preflight->target, pairs_target_names(own));
}

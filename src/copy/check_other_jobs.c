/*-------------------------------------------------------------------------
 * check_other_jobs.c
 *	  Check that a copy does not collide with what other copy jobs have done to its tables.
 *
 * A job that did not finish leaves its marker table on the target.  That table tells which
 * relations the job created and which of its tasks added rows; see markers.c.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "apply/apply.h"
#include "base/sorted.h"
#include "base/text.h"
#include "copy/check.h"
#include "copy/markers.h"
#include "copy/options.h"
#include "copy/stages.h"

/* The marker tables that the role may read, each with the comment that names its job. */
static const char marker_tables_sql[] =
	"SELECT format('%I.%I', nspname, relname), obj_description(c.oid, 'pg_class')"
	" FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace"
	"  JOIN pg_attribute ON attrelid = c.oid"
	" WHERE nspname = '" META_SCHEMA "' AND relname ~ '^copy_[0-9a-f]+$'"
	"  AND attname = 'created' AND " META_IS_PLAIN_TABLE
	"  AND has_schema_privilege(n.oid, 'USAGE') AND has_column_privilege(c.oid, attnum, 'SELECT')";

/*
 * Add an error if one of the target's tables was created by a copy that has not finished.
 *
 * Keys, triggers, row security and grants come after the rows.  A new copy would take such a table
 * for the user's, keep its definition, and so leave it without them.  The other job may belong to
 * another role or server, so this relies on the target's marker tables alone.
 */
void
copy_check_unfinished_tables(Preflight *preflight)
{
	const char *node = preflight->target->node->name;
	const char *tables = tables_oid_array(pairs_tables(preflight->pairs, true));
	PGresult *jobs = remote_exec(preflight->target, marker_tables_sql);

	for (int row = 0; row < PQntuples(jobs); row++)
	{
		char *markers = remote_text(jobs, row, 0);
		const char *job = PQgetvalue(jobs, row, 1);
		PGresult *made;
		char *table;

		remote_send_query(preflight->target,
						  psprintf("SELECT min(c.oid::regclass::text), count(created) > 0"
								   " FROM %s LEFT JOIN unnest(created) m(oid) ON true"
								   "  LEFT JOIN pg_class c"
								   "  ON c.oid = m.oid AND c.oid IN (SELECT unnest($1::oid[]))",
								   markers),
						  1, &tables);
		made = remote_try_finish(preflight->target);

		/* The job may have finished just now. */
		if (remote_failed(made) && remote_sqlstate(made) == ERRCODE_UNDEFINED_TABLE)
			continue;
		if (remote_failed(made))
			remote_raise(preflight->target, made);
		table = remote_text(made, 0, 0);
		if (table != NULL)
			preflight_add_error(preflight, ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, table,
								psprintf("table %s on node \"%s\" was created by %s, "
										 "which has not finished it",
										 table, node, job),
								psprintf("Go on with that job by tandem.resume(), "
										 "or drop the tables that it created. "
										 "To use them without the keys, triggers and grants "
										 "that they may lack, drop %s.",
										 markers));
		else if (preflight->selection->whole && remote_bool(made, 0, 1))
			preflight_add_warning(preflight, markers,
								  psprintf("%s is unfinished on node \"%s\": "
										   "what remains of its objects may lack their grants",
										   job, node),
								  psprintf("Drop those objects and %s, "
										   "or copy into a new database.",
										   markers));
	}
}

/*
 * Return the sorted names of the tables to which an unfinished job has added rows, or, if it is
 * still running, of all that it has tasks for.  Only the id and token of "job" are used.
 */
static List *
tables_begun(Remote *target, const Job *job, bool running)
{
	List *names = NIL;
	ListCell *cell;

	if (running)
	{
		foreach(cell, job_list_table_progress(job->id, NULL))
			names = lappend(names, ((JobTableProgress *) lfirst(cell))->name);
	}
	else if (markers_exist(job, target))
		names = job_list_tables_of_tasks(job->id, markers_tasks_with_rows(job, target));
	return sorted_texts(names);
}

/*
 * Add an error for each table that an unfinished copy between the same nodes has begun to load.
 *
 * A user who calls an append again, in place of one that failed, would get that one's rows a second
 * time.  A table with a key on both nodes is let through, since the key stops duplicates.
 */
void
copy_check_repeated_append(Preflight *preflight)
{
	const char *node = preflight->target->node->name;
	ListCell *job_cell;

	foreach(job_cell, job_list_unfinished("copy", preflight->source->node->name, node))
	{
		const JobReference *other = lfirst(job_cell);
		Job job = {.id = other->id, .id_text = int_text(other->id), .token = other->token};
		List *names = tables_begun(preflight->target, &job, other->is_running);
		List *begun = NIL;
		const char *hint = "Wait for that job to end.";
		ListCell *cell;

		foreach(cell, preflight->pairs)
		{
			TablePair *pair = lfirst(cell);

			if (pair->target != NULL && !pair_shares_key(pair) &&
				sorted_has_text(names, pair->source->name))
				begun = lappend(begun, pair);
		}

		/* A table that has been emptied since that job ended is safe to load again. */
		if (!other->is_running)
		{
			begun = copy_pairs_maybe_with_rows(preflight->target, begun);
			hint = psprintf("Exclude the table if it is complete. Otherwise delete that job's "
							"rows from it, and drop %s.",
							marker_table_name(&job));
		}
		foreach(cell, begun)
		{
			const char *name = ((TablePair *) lfirst(cell))->target->name;

			preflight_add_error(preflight, ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, name,
								psprintf("table %s on node \"%s\" would get rows twice: "
										 "job %s has begun to load it",
										 name, node, job.id_text),
								hint);
		}
	}
}

/*
 * For a copy that is resumed, add an error for each table that another job has appended to since
 * this one began to load it.  Resuming empties or repairs the tables, which would delete the other
 * job's rows.
 */
void
copy_check_not_appended_to(Job *job)
{
	ListCell *cell;

	if (copy_appends(job->options) ||
		job_count_tasks_in_stages(job->id, STAGE_HEAD, STAGE_SCHEMA).not_done > 0)
		return;
	foreach(cell, shared_tables_filter_pairs(job->preflight->target, job->preflight->pairs))
		shared_tables_add_error(job->preflight, ((TablePair *) lfirst(cell))->target->name,
								"go on loading",
								"Another copy has appended to it since. Delete this job's rows "
								"there, and copy it with if_exists => 'append'.");
}

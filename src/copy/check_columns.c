/*-------------------------------------------------------------------------
 * check_columns.c
 *	  Check that each target table exists and has the columns of its source table.
 *
 * Preflight does this for the tables that the copy will not create.  The job does it again for all
 * tables once the schema is there, because either node may have changed since.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "copy/check.h"
#include "copy/options.h"

/*
 * Add an error for each source column that the target table lacks, and a warning for each whose
 * values the target converts or replaces.
 */
static void
check_columns(Preflight *preflight, const TablePair *pair)
{
	const char *name = pair->source->name;
	const char *node = preflight->target->node->name;

	for (int i = 0; i < pair->source->ncolumns; i++)
	{
		const TableColumn *ours = &pair->source->columns[i];
		const TableColumn *theirs = table_column(pair->target, ours->name);

		if (theirs == NULL)
			preflight_add_error(preflight, ERRCODE_UNDEFINED_COLUMN, name,
								psprintf("table %s on node \"%s\" has no column %s",
										 name, node, ours->sql),
								"Add the column there, or copy with if_exists => 'replace'.");
		else if (theirs->generated && !ours->generated)
			preflight_add_warning(preflight, name,
								  psprintf("column %s of table %s is left out: "
										   "node \"%s\" generates it",
										   ours->sql, name, node),
								  NULL);
		else if (strcmp(ours->type, theirs->type) != 0)
			preflight_add_warning(preflight, name,
								  psprintf("column %s of table %s is %s on the source but %s "
										   "on node \"%s\"",
										   ours->sql, name, ours->type, theirs->type, node),
								  "Its values are converted through text, and may be rounded. A "
								  "copy with if_exists => 'replace' gives it the source's type.");
	}
}

/*
 * Add findings for the pairs whose rows cannot be written as they are.  The caller passes only
 * pairs that must have their target table by now, so a missing one is an error.
 */
void
copy_check_pairs(Preflight *preflight, List *pairs)
{
	ListCell *cell;

	foreach(cell, pairs)
	{
		TablePair *pair = lfirst(cell);

		if (pair->error != NULL)
			preflight->findings = lappend(preflight->findings, pair->error);
		else if (pair->target == NULL)
			preflight_add_error(preflight, ERRCODE_UNDEFINED_TABLE, pair->source->name,
								psprintf("table %s does not exist on node \"%s\", "
										 "and the copy cannot create it",
										 pair->source->name, preflight->target->node->name),
								"Create it there, or exclude it.");
		else
			check_columns(preflight, pair);
	}
}

/*
 * Add an error for each column of a table that the job created or replaced whose source column has
 * since been dropped or given another type.  The table may come from an earlier run, and would
 * round the altered column's values, or keep the dropped one.
 */
void
copy_check_created_tables(Job *job)
{
	bool replaces = copy_if_exists(job->options) == IF_EXISTS_REPLACE;
	ListCell *cell;

	foreach(cell, job_list_tables(job->id, replaces ? JOB_TABLES_ALL : JOB_TABLES_CREATED))
	{
		const JobTable *table = lfirst(cell);
		TablePair *pair = list_nth(job->preflight->pairs, table->table_no - 1);

		/* These may keep a definition of their own. */
		if (!table->created && (pair->target_name != NULL || pair->source->of_extension))
			continue;
		for (int i = 0; pair->target != NULL && i < pair->target->ncolumns; i++)
		{
			const TableColumn *theirs = &pair->target->columns[i];
			const TableColumn *ours = table_column(pair->source, theirs->name);

			if (ours == NULL || strcmp(ours->type, theirs->type) != 0)
				preflight_add_error(job->preflight, ERRCODE_DATATYPE_MISMATCH, pair->source->name,
									psprintf("column %s of table %s was created as %s, "
											 "and is now %s on node \"%s\"",
											 theirs->sql, pair->source->name, theirs->type,
											 ours != NULL ? ours->type : "gone", job->source->name),
									"Make the same change on the target, and resume the job.");
		}
	}
}

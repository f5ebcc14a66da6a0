/*-------------------------------------------------------------------------
 * leftovers.c
 *	  Clear the targets of unfinished jobs that nobody will resume.
 *
 * This is a courtesy.  A target that cannot be cleared gets a warning, and does
 * not keep anybody from forgetting a job or a node.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "base/call.h"
#include "base/catalog.h"
#include "base/text.h"
#include "job/internal.h"
#include "job/shared_tables.h"

#define LOCK_TIMEOUT "5s"

typedef struct Leftovers
{
	const char *node;
	const char *ids; /* an array of the jobs that wrote to it */
} Leftovers;

static void
clear_node(void *arg)
{
	const Leftovers *leftovers = arg;
	Remote *target = remote_connect_writer(node_lookup(leftovers->node));
	CatalogResult *jobs = catalog_query("SELECT job_id, kind, token FROM tandem.job WHERE job_id = ANY ($1::bigint[]) ORDER BY 1", 1, leftovers->ids);
	ListCell *cell;

	(void) remote_exec(target, "SET lock_timeout = '" LOCK_TIMEOUT "'");
	for (int row = 0; row < jobs->count; row++)
		foreach(cell, job_kinds())
			if (strcmp(((JobKind *) lfirst(cell))->name, jobs->values[row][1]) == 0)
				((JobKind *) lfirst(cell))->abandon(&(Job) {.id_text = jobs->values[row][0], .token = jobs->values[row][2]}, target);
}

static void
try_to_clear_node(Leftovers *leftovers)
{
	MemoryContext work = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem leftovers", ALLOCSET_DEFAULT_SIZES);
	ErrorData *error = call_in_subtransaction(clear_node, leftovers, work);

	if (error != NULL)
		ereport(WARNING,
				(errcode(error->sqlerrcode),
				 errmsg("unfinished jobs %s may have left tables in schema tandem_meta on node \"%s\"", leftovers->ids, leftovers->node),
				 errdetail_internal("%s", error->message),
				 errhint("Drop them there. The comment on each names its job.")));
	MemoryContextDelete(work);
}

/* "ids" is an array of jobs that are not running, and whose rows are locked so that they stay so. */
void
leftovers_clear(const char *ids)
{
	List *kinds = NIL;
	CatalogResult *nodes;
	ListCell *cell;

	foreach(cell, job_kinds())
		if (((JobKind *) lfirst(cell))->abandon != NULL)
			kinds = lappend(kinds, pstrdup(((JobKind *) lfirst(cell))->name));

	/* A node that is gone was cleared when it was dropped. */
	nodes = catalog_query("SELECT target, array_agg(job_id ORDER BY job_id) FROM tandem.job"
						  " WHERE job_id = ANY ($1::bigint[]) AND kind = ANY ($2::text[]) AND planned AND state <> 'done'"
						  "  AND (target = '" LOCAL_NODE "' OR target IN (SELECT srvname FROM pg_foreign_server)) GROUP BY 1 ORDER BY 1",
						  2, ids, array_of_texts(kinds));
	for (int row = 0; row < nodes->count; row++)
		try_to_clear_node(&(Leftovers) {nodes->values[row][0], nodes->values[row][1]});
}

/* For node_drop_hook.  "local" is still there afterwards. */
void
job_cleanup_dropped_node(const char *node)
{
	if (strcmp(node, LOCAL_NODE) == 0)
		return;
	leftovers_clear(catalog_query("SELECT ARRAY(SELECT job_id FROM tandem.job WHERE target = $1 AND pg_has_role($2::oid, owner, 'USAGE')"
								  " AND tandem.job_state(job_id, state) <> 'running' FOR UPDATE)",
								  2, node, catalog_owner())
						->values[0][0]);
	shared_tables_forget_node(node);
}

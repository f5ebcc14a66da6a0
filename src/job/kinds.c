/*-------------------------------------------------------------------------
 * kinds.c
 *	  Keep the kinds of job, and the hooks, that later folders register.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "job/internal.h"

/* _PG_init() sets this, so it is never NULL afterwards. */
const JobStreamHooks *job_stream_hooks = NULL;

/* The values of an "if_exists" argument or option, by IfExists. */
const char *const if_exists_words[] = {"error", "truncate", "append", "replace", NULL};

static List *kinds = NIL;

/* Register a kind of job.  Call this from _PG_init(), with a JobKind in static storage. */
void
job_register_kind(const JobKind *kind)
{
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

	kinds = lappend(kinds, unconstify(JobKind *, kind));
	MemoryContextSwitchTo(caller);
}

/* Return every JobKind, in the order of registration.  The caller must not change the list. */
List *
job_kinds(void)
{
	return kinds;
}

/* Return the kind that has a given name, or NULL if there is none. */
const JobKind *
job_find_kind(const char *name)
{
	ListCell *cell;

	foreach(cell, kinds)
	{
		const JobKind *kind = lfirst(cell);

		if (strcmp(kind->name, name) == 0)
			return kind;
	}
	return NULL;
}

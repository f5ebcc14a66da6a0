/*-------------------------------------------------------------------------
 * fence_keeper.c
 *	  The fiber that fences the tables which others make on a fenced target.
 *
 * Only a superuser's fence has an event trigger for that.  No trigger notices that a fence's own
 * have been dropped, so this looks after a superuser's too.  It has a connection of its own to each
 * target that the extension's catalog knows to be fenced, and costs the others nothing.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/text.h"
#include "stream/fence/fence.h"
#include "stream/worker/fibers.h"

#define POLL_INTERVAL_MS 1000

/* A visit is work for the target, so we then wait so many times as long as it took. */
#define PAUSE_FACTOR 50
#define MAX_PAUSE_MS 10000

typedef struct FencedTarget
{
	char *name;
	MemoryContext context;	  /* holds this */
	MemoryContext connection; /* holds "remote" */
	Remote *remote;			  /* NULL unless it is connected */
	TimestampTz due;
} FencedTarget;

static FencedTarget *
create_target(const char *name)
{
	MemoryContext context =
		AllocSetContextCreate(TopMemoryContext, "pg_tandem fenced target", ALLOCSET_SMALL_SIZES);
	FencedTarget *target = MemoryContextAllocZero(context, sizeof(FencedTarget));

	target->name = MemoryContextStrdup(context, name);
	target->context = context;
	target->connection =
		AllocSetContextCreate(context, "pg_tandem connection", ALLOCSET_SMALL_SIZES);
	return target;
}

/* Bring a list of FencedTarget in line with the catalog, under run_guarded(). */
static void
refresh_targets(void *arg)
{
	List **targets = arg;
	List *names = fence_list_fed_nodes(runtime.stream_id);
	List *known = NIL;
	ListCell *cell;

	foreach(cell, *targets)
	{
		FencedTarget *target = lfirst(cell);

		if (list_has_text(names, target->name))
			known = lappend(known, target->name);
		else
		{
			*targets = foreach_delete_current(*targets, cell);
			MemoryContextDelete(target->context);
		}
	}
	foreach(cell, names)
		if (!list_has_text(known, lfirst(cell)))
		{
			MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

			*targets = lappend(*targets, create_target(lfirst(cell)));
			MemoryContextSwitchTo(caller);
		}
}

/* Extend the fences of one target, under run_guarded(). */
static void
visit_target(void *arg)
{
	FencedTarget *target = arg;

	if (target->remote == NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(target->connection);

		target->remote = remote_connect_writer(node_lookup_in_xact(target->name));
		MemoryContextSwitchTo(caller);
	}
	fence_extend_all(target->remote);
}

static void
visit_if_due(FencedTarget *target)
{
	TimestampTz start = GetCurrentTimestamp();
	int64 pause_ms = MAX_PAUSE_MS;
	bool interrupted;
	ErrorData *error;

	if (start < target->due)
		return;
	if ((error = run_guarded(visit_target, target, &interrupted)) == NULL)
		pause_ms = Min(PAUSE_FACTOR * (GetCurrentTimestamp() - start) / 1000, MAX_PAUSE_MS);
	else
	{
		log_recurring_error(error,
							psprintf("stream \"%s\" could not extend the fence on node \"%s\", "
									 "and will retry",
									 runtime.stream->name, target->name));
		target->remote = NULL;
		MemoryContextReset(target->connection);
	}
	target->due = TimestampTzPlusMilliseconds(GetCurrentTimestamp(), pause_ms);
}

void
fence_keeper_main(void *arg)
{
	List *targets = NIL;

	for (;;)
	{
		bool interrupted;
		ErrorData *error = run_guarded(refresh_targets, &targets, &interrupted);
		ListCell *cell;

		if (error != NULL)
			log_recurring_error(error, psprintf("stream \"%s\" could not list its fenced targets",
												runtime.stream->name));
		foreach(cell, targets)
			visit_if_due(lfirst(cell));
		sleep_guarded(POLL_INTERVAL_MS);
		MemoryContextReset(CurrentMemoryContext);
	}
}

/*-------------------------------------------------------------------------
 * unfence.c
 *	  tandem.unfence(), which lets a node take writes again.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/call.h"
#include "stream/commands/internal.h"
#include "stream/fence/fence.h"

PG_FUNCTION_INFO_V1(tandem_unfence);

PGDLLEXPORT void tandem_autonomous_unfence(List *options);

/* tandem.unfence(node) */
Datum
tandem_unfence(PG_FUNCTION_ARGS)
{
	const NodeInfo *node = node_lookup(arg_text(fcinfo, 0, "node"));

	autonomous_run("tandem_autonomous_unfence", options_add(NIL, "node", node->name));
	PG_RETURN_VOID();
}

static void
raise_in_use(const char *node, const char *detail, const char *hint)
{
	ereport(ERROR,
			(errcode(ERRCODE_OBJECT_IN_USE),
			 errmsg("cannot unfence node \"%s\"", node),
			 errdetail_internal("%s", detail),
			 errhint("%s", hint)));
}

/*
 * The second half of unfence().  A stream may also write to the node under another name, or from
 * another host, which only the node's own records tell.
 */
void
tandem_autonomous_unfence(List *options)
{
	const char *name = option_value(options, "node");
	const char *user;
	char *list;
	Remote *node;

	if ((user = switchover_using_node(name)) != NULL)
		raise_in_use(name, psprintf("It is in use by %s.", user),
					 "The view tandem.switchovers shows what that is waiting for.");
	if ((user = fence_find_feeding_stream(name)) != NULL)
		raise_in_use(name, psprintf("Stream \"%s\" writes to it.", user),
					 "Use tandem.switchover() to move the application there, or else "
					 "tandem.drop_destination() first.");

	node = remote_connect_writer(node_lookup_in_xact(name));
	if ((user = fed_tables_find_stream(node, &list)) != NULL)
		raise_in_use(name, psprintf("It is fed by %s.", user),
					 psprintf("Use tandem.drop_destination() where that stream runs. "
							  "If the stream is gone, drop table %s on the node.",
							  list));
	fence_remove_all(node);
}

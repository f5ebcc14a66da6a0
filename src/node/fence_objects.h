/*-------------------------------------------------------------------------
 * fence_objects.h
 *	  What code that reads or writes a node must know of the fences there.
 *
 * A fence (stream/fence/fence.h) has triggers on the user's tables, and may have an event trigger.
 * Those are not the user's definitions, so whatever compares, copies or checks triggers must leave
 * them out.  Whatever creates a table on a target must give it its triggers.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_NODE_FENCE_OBJECTS_H
#define TANDEM_NODE_FENCE_OBJECTS_H

#include "node/remote.h"

/* The name of each object of a fence starts with this, and the fence's token. */
#define FENCE_PREFIX "pg_tandem_fence_"

/* A fence admits a session of the role that made it, if this setting is "on" there. */
#define WRITER_SETTING "pg_tandem.writer"

/* Any table's owner may use such a name, so the function must be in our schema as well. */
#define IS_FENCE_OBJECT_SQL(name, function)                                          \
	"(starts_with(" name ", '" FENCE_PREFIX "') AND (SELECT nspname = 'tandem_meta'" \
	" FROM pg_namespace WHERE oid = (SELECT pronamespace FROM pg_proc WHERE oid = " function ")))"

/* Conditions on a row of pg_trigger, and on one of pg_event_trigger. */
#define IS_FENCE_TRIGGER_SQL IS_FENCE_OBJECT_SQL("tgname", "tgfoid")
#define IS_FENCE_EVENT_TRIGGER_SQL IS_FENCE_OBJECT_SQL("evtname", "evtfoid")

extern const char *fence_new_tables_sql(Remote *target);
extern void fence_allow_own_ddl(Remote *source);

#endif /* TANDEM_NODE_FENCE_OBJECTS_H */

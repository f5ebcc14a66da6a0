/*-------------------------------------------------------------------------
 * preflight.c
 *	  The checks of tandem.preflight(purpose => 'stream').
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "copy/copy.h"
#include "node/dialect.h"
#include "stream/commands/commands.h"
#include "stream/common/common.h"

/* Add what create_stream() and add_destination() would find, without changing either node. */
static void
preflight_stream(Preflight *preflight, List *options)
{
	List *need_full_identity;
	List *inputs;

	/* The stream has no id yet, but the copy must know that it would be a load. */
	copy_kind.preflight(preflight, options_add(list_copy(options), "stream", "0"));
	ownership_check_append(preflight, options);
	fed_tables_check_loop(preflight);
	prerequisites_check_source(preflight);
	prerequisites_warn_of_foreign_tables(preflight, preflight->selection);
	(void) prerequisites_check_tables(preflight, preflight->selection->tables, false,
									  &need_full_identity, &inputs);
	if (!preflight->target->replica_role)
		preflight_add_warning(preflight, "session_replication_role",
							  psprintf("triggers, rules and foreign keys on node \"%s\" will act "
									   "on the stream's changes",
									   preflight->target->node->name),
							  remote_replica_role_hint(preflight->target));
}

/* No job of this kind is ever run.  It is registered only as a purpose of tandem.preflight(). */
const JobKind stream_preflight_kind = {
	.name = "stream",
	.writes = true,
	.preflight = preflight_stream};

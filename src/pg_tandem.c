/*-------------------------------------------------------------------------
 * pg_tandem.c
 *	  Load the library, and connect its layers.
 *
 * A folder of src may call only the folders before it, in the order that the Makefile lists.  Where
 * an earlier one needs a later one, it has a hook or a registry, and all of those are filled in
 * here.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "fmgr.h"

#include "base/settings.h"
#include "compare/compare.h"
#include "copy/copy.h"
#include "guard/guard.h"
#include "job/job.h"
#include "route/route.h"
#include "stream/common/common.h"
#include "stream/commands/commands.h"
#include "stream/cutover/cutover.h"
#include "stream/fence/fence.h"
#include "stream/job/job.h"
#include "stream/launcher/launcher.h"
#include "stream/worker/worker.h"

PG_MODULE_MAGIC;

PGDLLEXPORT void _PG_init(void);

static void
before_node_is_dropped(const char *name)
{
	job_cleanup_dropped_node(name);
	fence_forget_node(name);
}

/* Runs in every process that loads the library, which need not be preloaded. */
void
_PG_init(void)
{
	settings_define();

	/* Jobs and streams keep their nodes from being dropped, and jobs clean up after one. */
	node_register_usage_callback(job_using_node);
	node_register_usage_callback(stream_using_node);
	node_register_usage_callback(switchover_using_node);
	node_drop_hook = before_node_is_dropped;

	/* Routers and mappings apply to every preflight, and need to know what was sent earlier. */
	preflight_routing_hook = routing_apply_to_preflight;
	routing_sent_tables_hook = withholding_list_sent_tables;

	job_register_kind(&copy_kind);
	job_register_kind(&compare_kind);
	job_register_kind(&repair_kind);
	job_register_kind(&stream_preflight_kind);
	job_register_kind(&replay_kind);
	job_stream_hooks = &stream_job_hooks;
	schema_repaired_hook = destinations_after_schema_repair;
	report_register_section(compare_kind.name, compare_report_section);

	/* A database whose streams are being started or adopted may have been through pg_upgrade. */
	database_found_hook = guard_restore_owner_dependencies;

	/* A switchover that the server's stop has cut short goes on when its stream does. */
	stream_worker_started_hook = switchover_launch_settler_if_needed;

	/* These two do nothing unless the library is in shared_preload_libraries. */
	launcher_register();
	guard_install_drop_database_hook();
}

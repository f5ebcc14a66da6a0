/*-------------------------------------------------------------------------
 * pg_tandem.c
 *	  Load the library, and tie its layers together.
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
#include "stream/job/job.h"
#include "stream/launcher/launcher.h"

PG_MODULE_MAGIC;

PGDLLEXPORT void _PG_init(void);

void
_PG_init(void)
{
	settings_define();
	node_register_usage_callback(job_using_node);
	node_drop_hook = job_cleanup_dropped_node;
	job_register_kind(&copy_kind);
	job_register_kind(&compare_kind);
	job_register_kind(&repair_kind);
	job_register_kind(&stream_preflight_kind);
	job_register_kind(&replay_kind);
	preflight_routing_hook = routing_apply_to_preflight;
	routing_sent_tables_hook = withholding_list_sent_tables;
	job_stream_hooks = &stream_aligner;
	node_register_usage_callback(stream_using_node);
	database_found_hook = owners_restore;
	launcher_register();
	databases_install_guard();
	report_register_section(compare_kind.name, compare_report_section);
}

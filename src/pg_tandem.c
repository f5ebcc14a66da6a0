/*-------------------------------------------------------------------------
 * pg_tandem.c
 *	  Load the library, and tie its layers together.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "fmgr.h"

#include "base/settings.h"
#include "compare/mend.h"
#include "copy/copy.h"
#include "guard/databases.h"
#include "guard/owners.h"
#include "job/report.h"
#include "route/route.h"
#include "stream/stream.h"
#include "stream/withholding.h"

PG_MODULE_MAGIC;

PGDLLEXPORT void _PG_init(void);

void
_PG_init(void)
{
	settings_define();
	node_register_user(job_using_node);
	node_drop_hook = job_leave_node;
	job_register_kind(&copy_kind);
	job_register_kind(&compare_kind);
	job_register_kind(&repair_kind);
	job_register_kind(&stream_kind);
	job_register_kind(&replay_kind);
	preflight_narrow_hook = route_narrow;
	group_history_hook = withholding_history;
	job_aligner = &stream_aligner;
	node_register_user(stream_using_node);
	database_found_hook = owners_restore;
	launcher_register();
	databases_install_guard();
	report_register_section(compare_kind.name, compare_report_section);
}

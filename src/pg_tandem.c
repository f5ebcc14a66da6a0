/*-------------------------------------------------------------------------
 * pg_tandem.c
 *	  Load the library, and tie its layers together.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "fmgr.h"

#include "base/settings.h"
#include "copy/copy.h"

PG_MODULE_MAGIC;

PGDLLEXPORT void _PG_init(void);

void
_PG_init(void)
{
	settings_define();
	node_register_user(job_using_node);
	job_register_kind(&copy_kind);
}

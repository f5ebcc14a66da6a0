/*-------------------------------------------------------------------------
 * settings.c
 *	  The extension's configuration parameters.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/compat.h"
#include "base/settings.h"

int tandem_workers = 4;
char *tandem_bindir = NULL;

/* Define the configuration parameters. _PG_init() calls this. */
void
settings_define(void)
{
	DefineCustomIntVariable("tandem.workers",
							"Sets how many workers a job uses by default.",
							NULL,
							&tandem_workers, 4, 1, MAX_WORKERS,
							PGC_USERSET, 0, NULL, NULL, NULL);

	/* This chooses programs that the server will run, so only superusers may set it. */
	DefineCustomStringVariable("tandem.bindir",
							   "Sets the directory that holds pg_dump and pg_restore.",
							   "An empty string means the server's own directory.",
							   &tandem_bindir, "",
							   PGC_SUSET, 0, NULL, NULL, NULL);

	MarkGUCPrefixReserved("tandem");
}

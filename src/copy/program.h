/*-------------------------------------------------------------------------
 * program.h
 *	  Run another program, interruptibly.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_PROGRAM_H
#define TANDEM_PROGRAM_H

#include "lib/stringinfo.h"
#include "nodes/pg_list.h"

typedef struct ProgramResult
{
	bool succeeded;
	StringInfoData output;
	StringInfoData errors;
} ProgramResult;

/* Called every second or two while the program runs.  An error ends the program. */
typedef void (*ProgramWatcher)(void *arg);

/* "arguments" starts with the path; "environment" holds additions, as NAME=value. */
extern ProgramResult *program_run(List *arguments, List *environment, ProgramWatcher watcher, void *arg);

#endif /* TANDEM_PROGRAM_H */

/*-------------------------------------------------------------------------
 * dump_program.h
 *	  Run a program such as pg_dump, interruptibly, and collect its output.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_COPY_DUMP_PROGRAM_H
#define TANDEM_COPY_DUMP_PROGRAM_H

#include "lib/stringinfo.h"
#include "nodes/pg_list.h"

typedef struct ProgramResult
{
	bool succeeded;		   /* did it exit with status zero? */
	StringInfoData output; /* its stdout */
	StringInfoData errors; /* its stderr, or why it could not be started */
} ProgramResult;

/*
 * This is called every second or two while the program runs.  An error that it raises ends the
 * program.
 */
typedef void (*ProgramWatcher)(void *arg);

extern ProgramResult *program_run(List *arguments, List *environment, ProgramWatcher watcher,
								  void *arg);

#endif /* TANDEM_COPY_DUMP_PROGRAM_H */

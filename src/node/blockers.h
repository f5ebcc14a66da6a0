/*-------------------------------------------------------------------------
 * blockers.h
 *	  Name the sessions that a connection is waiting for.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_BLOCKERS_H
#define TANDEM_BLOCKERS_H

#include "node/remote.h"

/*
 * Told who is in the way, and which of them are processes of this server.  By
 * default a wait for our own session is an error, and any other a notice.
 */
typedef void (*BlockersHook)(const Remote *remote, const char *who, List *local_pids);
extern BlockersHook blockers_hook;

/* The session that is waiting for this process, if it is another. */
extern int blockers_caller_pid;

/* If set, called whenever a wait is looked into, whoever is in the way. */
extern void (*long_wait_hook)(void);

extern char *this_server_sql(void);
extern bool blockers_report(Remote *remote);
extern bool blockers_report_for_pid(Remote *remote, const char *pid_sql);
extern char *blockers_describe_exclusive_lock(Remote *remote, const char *oids);
extern char *blockers_describe_waiter(Remote *remote);
extern void blockers_raise_self_deadlock(const char *what) __attribute__((noreturn));

#endif /* TANDEM_BLOCKERS_H */

/*-------------------------------------------------------------------------
 * blockers.h
 *	  Name the sessions that a connection is waiting for, or that are waiting for it.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_BLOCKERS_H
#define TANDEM_BLOCKERS_H

#include "node/remote.h"

/*
 * This hook is called when a connection is found waiting for other sessions.  "who" describes
 * them, and "local_pids" has those that are processes of this server.  By default, a wait for the
 * calling session is an error, and any other is a notice.
 */
typedef void (*BlockersHook)(const Remote *remote, const char *who, List *local_pids);
extern BlockersHook blockers_hook;

/* The user's session that is waiting for this process, or zero if this process is that session. */
extern int blockers_caller_pid;

/* If set, this is called whenever a long wait is looked into, whether or not it is blocked. */
extern void (*long_wait_hook)(void);

/* blockers.c */
extern bool blockers_report(Remote *remote);
extern bool blockers_report_for_pid(Remote *remote, const char *pid_sql);
extern void blockers_raise_self_deadlock(const char *what) __attribute__((noreturn));
extern char *this_server_sql(void);

/* lock_conflicts.c */
extern char *blockers_describe_exclusive_lock(Remote *remote, const char *oids);
extern char *blockers_describe_waiter(Remote *remote);

#endif /* TANDEM_BLOCKERS_H */

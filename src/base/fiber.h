/*-------------------------------------------------------------------------
 * fiber.h
 *	  Let one process wait for many things at once, in straight-line code.
 *
 * A fiber is a function with a stack of its own.  It runs until it calls wait_for_event(), as
 * every function of node/remote.h that waits does, and then another fiber runs.  No fiber is
 * ever preempted, so between two waits it has all of the process's data to itself.
 *
 * The server knows nothing of fibers, and keeps its state in global variables.  Each fiber has
 * its own current memory context, PG_TRY() blocks and error context callbacks.  Everything else
 * is shared, so a fiber that waits or ends must not have:
 *
 * - a local transaction, whether in progress or failed;
 * - an LWLock, interrupts held off, or a critical section;
 * - an active snapshot, or a resource owner of its own;
 * - a changed user ID, security context or GUC nest level;
 * - an error that it has caught and not yet flushed;
 * - an open PG_ENSURE_ERROR_CLEANUP() block, because those must end in reverse order.
 *
 * Every build checks the first four before each switch.  The server does not reveal the last
 * two, so an unflushed error is noticed only while ErrorContext is current.  A fiber must also
 * catch its own errors, since one that it does not catch ends the process.
 *
 * Fibers need makecontext() and swapcontext().  They are tested with glibc on Linux.  The C
 * libraries of FreeBSD and NetBSD have these functions too, macOS has deprecated them, and musl
 * needs libucontext.  OpenBSD and Windows do not have them.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_FIBER_H
#define TANDEM_FIBER_H

typedef struct Fiber Fiber;

extern Fiber *fiber_start(void (*function)(void *arg), void *arg);
extern void fiber_run_scheduler(void);

extern Fiber *fiber_current(void);
extern void *fiber_arg(const Fiber *fiber);

extern void fiber_wake(Fiber *fiber);
extern void fiber_interrupt(Fiber *fiber);
extern bool fiber_consume_interrupt(void);
extern void fibers_signal(void);

/* These work in any process, inside a fiber or not. */
extern int wait_for_event(pgsocket socket, int events, long timeout_ms);
extern void sleep_interruptibly(long milliseconds);

#endif /* TANDEM_FIBER_H */

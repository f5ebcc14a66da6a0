/*-------------------------------------------------------------------------
 * fiber.h
 *	  Let one process wait for many things at once, in straight-line code.
 *
 * A fiber is a function with a stack of its own.  It runs until it waits, which
 * all of node/remote.h does through wait_for_event(); then another one runs.  So
 * no fiber is ever preempted, and between two waits it has all data to itself.
 *
 * A fiber must not wait inside a local transaction, nor between an error and its
 * FlushErrorState(), and it must catch its own errors.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_FIBER_H
#define TANDEM_FIBER_H

typedef struct Fiber Fiber;

extern Fiber *fiber_start(void (*function)(void *arg), void *arg);
extern void fiber_run_scheduler(void);

/* NULL outside fibers. */
extern Fiber *fiber_current(void);
extern void *fiber_arg(const Fiber *fiber);

/* End a fiber's wait, or its next one.  An interrupt makes that wait raise an error. */
extern void fiber_wake(Fiber *fiber);
extern void fiber_interrupt(Fiber *fiber);
extern bool fiber_consume_interrupt(void);

/* For a signal handler: wake the fiber that fiber_run_scheduler() began with. */
extern void fibers_signal(void);

/*
 * Wait until a socket is ready, the time is up, or somebody wakes us; in a fiber
 * or not.  The events are WL_SOCKET_ flags, or zero, and so is the result.
 */
extern int wait_for_event(pgsocket socket, int events, long timeout_ms);

#endif /* TANDEM_FIBER_H */

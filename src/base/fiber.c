/*-------------------------------------------------------------------------
 * fiber.c
 *	  Let one process wait for many things at once, in straight-line code.
 *
 * The scheduler uses poll() and not a WaitEventSet, from which no socket can be
 * removed.  Signals end it, and its short timeout covers one that comes just
 * before it.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <poll.h>
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include "access/xact.h"
#include "miscadmin.h"
#include "postmaster/interrupt.h"
#include "storage/ipc.h"
#include "storage/latch.h"
#include "storage/pmsignal.h"
#include "tcop/tcopprot.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"
#include "utils/wait_event.h"

#include "base/fiber.h"

#define LONGEST_POLL_MS 100

/* Beyond max_stack_depth, as the server itself allows. */
#define STACK_MARGIN (1024 * 1024)

struct Fiber
{
	ucontext_t context;
	char *stack;
	Size stack_size;
	void (*function)(void *arg);
	void *arg;
	bool finished;

	/* What it waits for. */
	struct pollfd socket;
	TimestampTz deadline;
	bool woken;
	bool interrupted;
	bool was_interrupted;
};

static List *fibers = NIL;
static Fiber *current = NULL;
static ucontext_t scheduler;
static volatile sig_atomic_t signalled = false;

/* The server keeps some of a call's state in globals, which each stack must have for itself. */
static void
switch_stacks(ucontext_t *from, ucontext_t *to)
{
	sigjmp_buf *exceptions = PG_exception_stack;
	ErrorContextCallback *error_contexts = error_context_stack;
	MemoryContext memory = CurrentMemoryContext;
	pg_stack_base_t stack_base = set_stack_base();

	if (swapcontext(from, to) != 0)
		elog(FATAL, "could not switch between fibers: %m");
	restore_stack_base(stack_base);
	PG_exception_stack = exceptions;
	error_context_stack = error_contexts;
	MemoryContextSwitchTo(memory);
}

static void
enter_fiber(void)
{
	(void) set_stack_base();
	PG_exception_stack = NULL;
	error_context_stack = NULL;
	MemoryContextSwitchTo(AllocSetContextCreate(GetMemoryChunkContext(current), "pg_tandem fiber", ALLOCSET_SMALL_SIZES));
	current->function(current->arg);
	current->finished = true;
	switch_stacks(&current->context, &scheduler);
}

/* The fiber is gone, with its memory, once its function has returned. */
Fiber *
fiber_start(void (*function)(void *arg), void *arg)
{
	Fiber *fiber = MemoryContextAllocZero(AllocSetContextCreate(TopMemoryContext, "pg_tandem fiber", ALLOCSET_SMALL_SIZES),
										  sizeof(Fiber));
	MemoryContext caller;

	fiber->function = function;
	fiber->arg = arg;
	fiber->socket.fd = -1;

	/* Only the pages that it touches take memory.  The lowest one catches an overflow. */
	fiber->stack_size = (Size) max_stack_depth * 1024 + STACK_MARGIN;
	fiber->stack = mmap(NULL, fiber->stack_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (fiber->stack == MAP_FAILED || mprotect(fiber->stack, sysconf(_SC_PAGESIZE), PROT_NONE) != 0 ||
		getcontext(&fiber->context) != 0)
		ereport(ERROR, (errcode(ERRCODE_OUT_OF_MEMORY), errmsg("could not make a stack: %m")));
	fiber->context.uc_stack.ss_sp = fiber->stack;
	fiber->context.uc_stack.ss_size = fiber->stack_size;
	makecontext(&fiber->context, enter_fiber, 0);

	caller = MemoryContextSwitchTo(TopMemoryContext);
	fibers = lappend(fibers, fiber);
	MemoryContextSwitchTo(caller);
	return fiber;
}

Fiber *
fiber_current(void)
{
	return current;
}

void *
fiber_arg(const Fiber *fiber)
{
	return fiber->arg;
}

void
fiber_wake(Fiber *fiber)
{
	if (fiber != NULL)
		fiber->woken = true;
}

void
fiber_interrupt(Fiber *fiber)
{
	fiber->interrupted = fiber->woken = true;
}

/* Was the error that this fiber has just caught an interrupt?  One that is still due is dropped. */
bool
fiber_consume_interrupt(void)
{
	bool was = current->was_interrupted || current->interrupted;

	current->was_interrupted = current->interrupted = false;
	return was;
}

void
fibers_signal(void)
{
	signalled = true;
}

/* A background process reads its configuration again while it waits.  A session does so between statements. */
static void
reload_if_asked(void)
{
	if (!ConfigReloadPending || IsTransactionState())
		return;
	ConfigReloadPending = false;
	ProcessConfigFile(PGC_SIGHUP);
}

static void
poll_for_fibers(void)
{
	static struct pollfd *sockets = NULL;
	static int room = 0;
	TimestampTz now = GetCurrentTimestamp();
	long timeout = signalled ? 0 : LONGEST_POLL_MS;
	int count = list_length(fibers);

	if (count > room)
	{
		if (sockets != NULL)
			pfree(sockets);
		room = 2 * count;
		sockets = MemoryContextAlloc(TopMemoryContext, room * sizeof(struct pollfd));
	}
	for (int i = 0; i < count; i++)
	{
		Fiber *fiber = list_nth(fibers, i);
		long left = fiber->woken ? 0 : TimestampDifferenceMilliseconds(now, fiber->deadline);

		timeout = Min(timeout, left);
		sockets[i] = fiber->socket;
		sockets[i].revents = 0;
	}

	pgstat_report_wait_start(PG_WAIT_EXTENSION);
	(void) poll(sockets, count, (int) timeout);
	pgstat_report_wait_end();
	for (int i = 0; i < count; i++)
		((Fiber *) list_nth(fibers, i))->socket.revents = sockets[i].revents;

	if (!PostmasterIsAlive())
		proc_exit(1);
	CHECK_FOR_INTERRUPTS();
	reload_if_asked();
	if (signalled)
	{
		signalled = false;
		fiber_wake(linitial(fibers));
	}
}

/* Run the fibers until the first one ends. */
void
fiber_run_scheduler(void)
{
	for (;;)
	{
		TimestampTz now;

		poll_for_fibers();
		now = GetCurrentTimestamp();
		for (int i = 0; i < list_length(fibers); i++)
		{
			Fiber *fiber = list_nth(fibers, i);

			if (!fiber->woken && fiber->socket.revents == 0 && now < fiber->deadline)
				continue;
			current = fiber;
			switch_stacks(&scheduler, &fiber->context);
			current = NULL;
			if (!fiber->finished)
				continue;
			if (i == 0)
				return;
			fibers = list_delete_nth_cell(fibers, i--);
			munmap(fiber->stack, fiber->stack_size);
			MemoryContextDelete(GetMemoryChunkContext(fiber));
		}
	}
}

static int
wait_in_fiber(pgsocket socket, int events, long timeout_ms)
{
	Fiber *fiber = current;
	short ready;

	if (IsTransactionState())
		elog(ERROR, "a fiber cannot wait inside a transaction");
	fiber->socket.fd = events != 0 ? socket : -1;
	fiber->socket.events = (events & WL_SOCKET_READABLE ? POLLIN : 0) | (events & WL_SOCKET_WRITEABLE ? POLLOUT : 0);
	fiber->socket.revents = 0;
	fiber->deadline = TimestampTzPlusMilliseconds(GetCurrentTimestamp(), timeout_ms);
	switch_stacks(&fiber->context, &scheduler);
	ready = fiber->socket.revents;
	fiber->woken = false;

	if (fiber->interrupted)
	{
		fiber->interrupted = false;
		fiber->was_interrupted = true;
		ereport(ERROR, (errcode(ERRCODE_QUERY_CANCELED), errmsg("interrupted")));
	}
	if (ready & (POLLERR | POLLHUP | POLLNVAL))
		return events;
	return (ready & POLLIN ? WL_SOCKET_READABLE : 0) | (ready & POLLOUT ? WL_SOCKET_WRITEABLE : 0);
}

int
wait_for_event(pgsocket socket, int events, long timeout_ms)
{
	int happened;

	if (current != NULL)
		return wait_in_fiber(socket, events, timeout_ms);

	happened = WaitLatchOrSocket(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH | events, socket, timeout_ms,
								 PG_WAIT_EXTENSION);
	if (happened & WL_LATCH_SET)
		ResetLatch(MyLatch);
	CHECK_FOR_INTERRUPTS();
	reload_if_asked();
	return happened & events;
}

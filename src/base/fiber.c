/*-------------------------------------------------------------------------
 * fiber.c
 *	  Let one process wait for many things at once, in straight-line code.
 *
 * The scheduler runs on the process's own stack.  It sleeps until some fiber's wait is over
 * (socket_set.c), and then switches to each such fiber in turn.  A fiber always switches back
 * to the scheduler, and never straight to another fiber.  See fiber.h for the rules that fibers
 * obey.
 *
 * AddressSanitizer is told of every switch when the library is built with it.  Valgrind infers
 * a switch from the jump of the stack pointer, and is told of the stacks if USE_VALGRIND is
 * defined.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#if defined(WIN32) || defined(__OpenBSD__)
#error "pg_tandem needs makecontext() and swapcontext(), which this platform does not have"
#endif

#include <limits.h>
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include "access/xact.h"
#include "miscadmin.h"
#include "postmaster/interrupt.h"
#include "storage/ipc.h"
#include "storage/latch.h"
#include "tcop/tcopprot.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/resowner.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"
#include "utils/wait_event.h"

#include "base/fiber.h"
#include "base/socket_set_internal.h"

/* GCC and Clang announce AddressSanitizer in different ways. */
#if defined(__SANITIZE_ADDRESS__)
#define USE_ASAN
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define USE_ASAN
#endif
#endif

#ifdef USE_ASAN
#include <sanitizer/asan_interface.h>
#else
#define __sanitizer_start_switch_fiber(fake_stack, bottom, size) ((void) (fake_stack))
#define __sanitizer_finish_switch_fiber(fake_stack, bottom, size) ((void) (fake_stack))
#define ASAN_UNPOISON_MEMORY_REGION(address, size) ((void) 0)
#endif

#ifdef USE_VALGRIND
#include <valgrind/valgrind.h>
#else
#define VALGRIND_STACK_REGISTER(start, end) 0
#define VALGRIND_STACK_DEREGISTER(id) ((void) 0)
#endif

/* A stack has this much room beyond max_stack_depth, for code that does not check its depth. */
#define STACK_MARGIN (1024 * 1024)

/* A stack, and the place on it where execution goes on. */
typedef struct Stack
{
	ucontext_t context;
	const void *bottom; /* the lowest address */
	size_t size;
} Stack;

struct Fiber
{
	Stack stack;
	unsigned valgrind_stack_id;
	void (*function)(void *arg);
	void *arg;
	bool finished; /* has the function returned? */

	/* The fiber runs again when its socket is ready, at its deadline, or when it is woken. */
	SocketWait wait; /* "events" is zero if it waits for no socket */
	TimestampTz deadline;
	bool woken;

	bool interrupt_pending; /* is its wait to raise an error? */
	bool interrupt_raised;	/* has a wait done so since fiber_consume_interrupt()? */
};

/* The state of the server that all fibers share, and that each must leave as it found it. */
typedef struct SharedState
{
	Oid user_id;
	int security_context;
	int guc_nest_level;
	ResourceOwner resource_owner;
} SharedState;

/* All fibers, in the order in which they were started.  The first is the main fiber. */
static List *fibers = NIL;

static Fiber *current = NULL;
static Stack scheduler_stack;
static SharedState scheduler_state;

/* Has fibers_signal() asked for the main fiber to be woken? */
static volatile sig_atomic_t signalled = false;

/* Return the present values of the state that fibers share. */
static SharedState
read_shared_state(void)
{
	SharedState state;

	GetUserIdAndSecContext(&state.user_id, &state.security_context);
	state.resource_owner = CurrentResourceOwner;

	/* The only way to learn the nest level is to open another one. */
	state.guc_nest_level = NewGUCNestLevel();
	AtEOXact_GUC(true, state.guc_nest_level);
	return state;
}

/* Name something that the running fiber holds and that may not cross a switch, or return NULL. */
static const char *
find_held_state(void)
{
	SharedState state = read_shared_state();

	if (CritSectionCount > 0)
		return "in a critical section";

	/* LWLockAcquire() holds off interrupts until the lock is released. */
	if (InterruptHoldoffCount > 0 || QueryCancelHoldoffCount > 0)
		return "while it holds an LWLock or holds off interrupts";
	if (CurrentMemoryContext == ErrorContext)
		return "while it handles an error";
	if (ActiveSnapshotSet())
		return "with an active snapshot";
	if (state.resource_owner != scheduler_state.resource_owner)
		return "with a resource owner of its own";
	if (state.user_id != scheduler_state.user_id ||
		state.security_context != scheduler_state.security_context)
		return "with a changed user ID or security context";
	if (state.guc_nest_level != scheduler_state.guc_nest_level)
		return "with a changed GUC nest level";
	return NULL;
}

/*
 * Enforce the rules in fiber.h before the running fiber gives way to the others.  These are not
 * assertions, because packaged servers are built without those.
 *
 * The fiber's error handler aborts a transaction, and with it whatever the transaction holds.
 * Nothing would undo the other kinds of state, so those end the process.
 */
static void
check_can_switch(void)
{
	const char *held;

	if (IsTransactionOrTransactionBlock())
		elog(ERROR, "a fiber cannot wait inside a transaction");
	if ((held = find_held_state()) != NULL)
		elog(FATAL, "a fiber cannot wait %s", held);
}

/*
 * Continue on another stack, and return when something switches back to this one.  The server's
 * globals that belong to a call stack are kept here meanwhile.
 */
static void
switch_stacks(Stack *from, Stack *to)
{
	sigjmp_buf *exceptions = PG_exception_stack;
	ErrorContextCallback *error_contexts = error_context_stack;
	MemoryContext memory = CurrentMemoryContext;
	void *fake_stack = NULL;

	/* Setting the base for check_stack_depth() is the only way to read it. */
	pg_stack_base_t stack_base = set_stack_base();

	/* A null pointer tells AddressSanitizer that the stack that we leave will not run again. */
	__sanitizer_start_switch_fiber(current->finished ? NULL : &fake_stack, to->bottom, to->size);
	if (swapcontext(&from->context, &to->context) != 0)
		elog(FATAL, "could not switch between fibers: %m");
	__sanitizer_finish_switch_fiber(fake_stack, NULL, NULL);

	restore_stack_base(stack_base);
	PG_exception_stack = exceptions;
	error_context_stack = error_contexts;
	MemoryContextSwitchTo(memory);
}

/* The outermost function on every fiber's stack.  It never returns. */
static void
fiber_main(void)
{
	/* This is also how we learn where the scheduler's stack is. */
	__sanitizer_finish_switch_fiber(NULL, &scheduler_stack.bottom, &scheduler_stack.size);

	(void) set_stack_base();
	PG_exception_stack = NULL;
	error_context_stack = NULL;
	MemoryContextSwitchTo(AllocSetContextCreate(GetMemoryChunkContext(current), "pg_tandem fiber",
												ALLOCSET_SMALL_SIZES));
	current->function(current->arg);

	check_can_switch();
	current->finished = true;
	switch_stacks(&current->stack, &scheduler_stack);
}

/*
 * Give a new fiber its stack.  Only the pages that it touches take memory.  The lowest page is
 * made inaccessible, so that an overflow crashes and does not overwrite other data.
 */
static void
create_stack(Fiber *fiber)
{
	size_t size = (size_t) max_stack_depth * 1024 + STACK_MARGIN;
	char *bottom = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (bottom == MAP_FAILED || mprotect(bottom, sysconf(_SC_PAGESIZE), PROT_NONE) != 0 ||
		getcontext(&fiber->stack.context) != 0)
		ereport(ERROR, (errcode(ERRCODE_OUT_OF_MEMORY), errmsg("could not make a stack: %m")));
	fiber->stack.bottom = fiber->stack.context.uc_stack.ss_sp = bottom;
	fiber->stack.size = fiber->stack.context.uc_stack.ss_size = size;
	fiber->valgrind_stack_id = VALGRIND_STACK_REGISTER(bottom, bottom + size);
	makecontext(&fiber->stack.context, fiber_main, 0);
}

/* Free a finished fiber, with its stack and its memory context. */
static void
free_fiber(Fiber *fiber)
{
	/* The last frames never returned, so AddressSanitizer still guards their variables. */
	ASAN_UNPOISON_MEMORY_REGION(fiber->stack.bottom, fiber->stack.size);
	VALGRIND_STACK_DEREGISTER(fiber->valgrind_stack_id);
	munmap(unconstify(void *, fiber->stack.bottom), fiber->stack.size);
	MemoryContextDelete(GetMemoryChunkContext(fiber));
}

/*
 * Create a fiber, which the scheduler will run in a memory context of its own.  Both are freed
 * when the function returns, so the function must first clear every pointer to the fiber.
 *
 * The stack is sized for the present max_stack_depth, which must not be raised afterwards.
 */
Fiber *
fiber_start(void (*function)(void *arg), void *arg)
{
	MemoryContext context = AllocSetContextCreate(TopMemoryContext, "pg_tandem fiber",
												  ALLOCSET_SMALL_SIZES);
	Fiber *fiber = MemoryContextAllocZero(context, sizeof(Fiber));
	MemoryContext caller;

	fiber->function = function;
	fiber->arg = arg;
	create_stack(fiber);

	caller = MemoryContextSwitchTo(TopMemoryContext);
	fibers = lappend(fibers, fiber);
	MemoryContextSwitchTo(caller);
	return fiber;
}

/* Return the fiber that is running, or NULL outside fibers. */
Fiber *
fiber_current(void)
{
	return current;
}

/* Return the argument that the fiber was started with. */
void *
fiber_arg(const Fiber *fiber)
{
	return fiber->arg;
}

/* End a fiber's wait, or its next one if it is running.  NULL is allowed, and does nothing. */
void
fiber_wake(Fiber *fiber)
{
	if (fiber != NULL)
		fiber->woken = true;
}

/* Like fiber_wake(), but the wait raises an error, as if a query had been cancelled. */
void
fiber_interrupt(Fiber *fiber)
{
	fiber->interrupt_pending = fiber->woken = true;
}

/*
 * Return whether the running fiber has been interrupted since it last asked.  A fiber calls this
 * after it has caught an error, to tell an interrupt from a failure.  An interrupt that has not
 * raised its error yet counts too, and is dropped.
 */
bool
fiber_consume_interrupt(void)
{
	bool interrupted = current->interrupt_raised || current->interrupt_pending;

	current->interrupt_raised = current->interrupt_pending = false;
	return interrupted;
}

/* Wake the main fiber.  This is the only function here that a signal handler may call. */
void
fibers_signal(void)
{
	int save_errno = errno;

	signalled = true;
	SetLatch(MyLatch);
	errno = save_errno;
}

/*
 * Read the configuration files again after a SIGHUP.  This is for background workers.  A user's
 * session waits inside a transaction, and its main loop reloads between statements.
 */
static void
reload_config_if_pending(void)
{
	if (!ConfigReloadPending || IsTransactionState())
		return;
	ConfigReloadPending = false;
	ProcessConfigFile(PGC_SIGHUP);
}

/* Sleep until some fiber can run or the latch is set, and then serve the process's interrupts. */
static void
wait_for_any_fiber(void)
{
	TimestampTz now = GetCurrentTimestamp();
	long timeout_ms = INT_MAX;
	List *waits = NIL;
	ListCell *cell;

	foreach(cell, fibers)
	{
		Fiber *fiber = lfirst(cell);
		long left = fiber->woken ? 0 : TimestampDifferenceMilliseconds(now, fiber->deadline);

		timeout_ms = Min(timeout_ms, left);
		if (fiber->wait.events != 0)
			waits = lappend(waits, &fiber->wait);
	}

	/* A fiber may have reset the latch since a signal set it, as a wait for a local lock does. */
	if (signalled || ConfigReloadPending || InterruptPending)
		timeout_ms = 0;

	socket_set_wait(waits, timeout_ms);
	list_free(waits);

	CHECK_FOR_INTERRUPTS();
	reload_config_if_pending();
	if (signalled)
	{
		signalled = false;
		fiber_wake(linitial(fibers));
	}
}

/*
 * Run the fibers in turn until the main fiber, which is the one that was started first, returns.
 * The others are then left where they are, so the process should exit.  The caller must not be
 * in a transaction.
 */
void
fiber_run_scheduler(void)
{
	scheduler_state = read_shared_state();
	for (;;)
	{
		TimestampTz now;

		wait_for_any_fiber();
		now = GetCurrentTimestamp();

		/* A fiber may start others, which are appended and get their turn in this round. */
		for (int i = 0; i < list_length(fibers); i++)
		{
			Fiber *fiber = list_nth(fibers, i);

			if (!fiber->woken && fiber->wait.occurred == 0 && now < fiber->deadline)
				continue;
			current = fiber;
			switch_stacks(&scheduler_stack, &fiber->stack);
			current = NULL;
			if (!fiber->finished)
				continue;
			if (i == 0)
				return;
			fibers = list_delete_nth_cell(fibers, i--);
			free_fiber(fiber);
		}
	}
}

/* Do the work of wait_for_event() in a fiber, by letting the other fibers run. */
static int
wait_in_fiber(pgsocket socket, int events, long timeout_ms)
{
	Fiber *fiber = current;

	check_can_switch();
	fiber->wait = (SocketWait) {.socket = socket,
								.events = socket != PGINVALID_SOCKET ? events : 0,
								.is_new = true};
	fiber->deadline = TimestampTzPlusMilliseconds(GetCurrentTimestamp(), timeout_ms);
	switch_stacks(&fiber->stack, &scheduler_stack);
	fiber->woken = false;

	if (fiber->interrupt_pending)
	{
		fiber->interrupt_pending = false;
		fiber->interrupt_raised = true;
		ereport(ERROR, (errcode(ERRCODE_QUERY_CANCELED), errmsg("interrupted")));
	}
	return fiber->wait.occurred;
}

/*
 * Wait until a socket is ready, the time is up, or somebody wakes us: by fiber_wake() in a
 * fiber, and by setting the latch elsewhere.  "events" has WL_SOCKET_ flags, or is zero to wait
 * for no socket.  Returns those of them that occurred.
 *
 * This serves interrupts, so it may raise an error.  It may also return early, so the caller
 * must check its condition in a loop.
 */
int
wait_for_event(pgsocket socket, int events, long timeout_ms)
{
	int occurred;

	/* No other fiber may run once the process has begun to exit. */
	if (current != NULL && !proc_exit_inprogress)
		return wait_in_fiber(socket, events, timeout_ms);

	occurred = WaitLatchOrSocket(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH | events,
								 socket, timeout_ms, PG_WAIT_EXTENSION);
	if (occurred & WL_LATCH_SET)
		ResetLatch(MyLatch);
	CHECK_FOR_INTERRUPTS();
	reload_config_if_pending();
	return occurred & events;
}

/* Sleep for the whole time, even if we are woken.  Only an interrupt's error cuts it short. */
void
sleep_interruptibly(long milliseconds)
{
	TimestampTz end = TimestampTzPlusMilliseconds(GetCurrentTimestamp(), milliseconds);
	long left;

	while ((left = TimestampDifferenceMilliseconds(GetCurrentTimestamp(), end)) > 0)
		(void) wait_for_event(PGINVALID_SOCKET, 0, left);
}

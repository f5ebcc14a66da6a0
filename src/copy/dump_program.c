/*-------------------------------------------------------------------------
 * dump_program.c
 *	  Run a program such as pg_dump, interruptibly, and collect its output.
 *
 * No shell is involved, so arguments need no quoting.  The program is killed if we are interrupted.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "miscadmin.h"
#include "storage/ipc.h"
#include "storage/pmsignal.h"
#include "utils/timestamp.h"

#include "copy/dump_program.h"

#define POLL_MS 100
#define WATCH_INTERVAL_MS 1500
#define READ_SIZE 65536
#define STOP_TIMEOUT_MS 500

extern char **environ;

/* A running program. */
typedef struct Child
{
	pid_t pid;		 /* zero before it is started, and once it is reaped */
	int pipes[2][2]; /* for its stdout and its stderr; -1 where closed */
} Child;

/* Close one end of a pipe, if it is still open. */
static void
close_end(int *fd)
{
	if (*fd >= 0)
		close(*fd);
	*fd = -1;
}

/*
 * Close the pipes, and end and reap the program if it is still running.  SIGTERM comes first,
 * because pg_dump then cancels its query before it exits.  This is also the error cleanup callback.
 */
static void
stop_child(int code, Datum arg)
{
	Child *child = (Child *) DatumGetPointer(arg);

	for (int i = 0; i < 4; i++)
		close_end(&child->pipes[i / 2][i % 2]);
	if (child->pid == 0)
		return;
	kill(child->pid, SIGTERM);
	for (int waited = 0; waitpid(child->pid, NULL, WNOHANG) == 0; waited++)
	{
		if (waited == STOP_TIMEOUT_MS)
			kill(child->pid, SIGKILL);
		pg_usleep(1000);
	}
	child->pid = 0;
}

/* Return a list of strings as a NULL-terminated array. */
static char **
to_vector(List *strings)
{
	char **vector = palloc0((list_length(strings) + 1) * sizeof(char *));

	for (int i = 0; i < list_length(strings); i++)
		vector[i] = list_nth(strings, i);
	return vector;
}

/* Start the program, with its stdout and stderr going to pipes.  Return zero, or an errno. */
static int
spawn(Child *child, List *arguments, List *environment)
{
	posix_spawn_file_actions_t actions;
	char **argv = to_vector(arguments);
	int status;

	/* Our additions come first, because the first of two equal names counts. */
	environment = list_copy(environment);
	for (char **variable = environ; *variable != NULL; variable++)
		environment = lappend(environment, *variable);

	for (int i = 0; i < 2; i++)
	{
		if (pipe(child->pipes[i]) != 0)
			return errno;
		(void) fcntl(child->pipes[i][0], F_SETFD, FD_CLOEXEC);
	}
	posix_spawn_file_actions_init(&actions);
	posix_spawn_file_actions_adddup2(&actions, child->pipes[0][1], STDOUT_FILENO);
	posix_spawn_file_actions_adddup2(&actions, child->pipes[1][1], STDERR_FILENO);
	status = posix_spawn(&child->pid, argv[0], &actions, NULL, argv, to_vector(environment));
	posix_spawn_file_actions_destroy(&actions);
	if (status != 0)
		child->pid = 0;
	close_end(&child->pipes[0][1]);
	close_end(&child->pipes[1][1]);
	return status;
}

/*
 * Read the program's output until it closes both pipes, and then reap it.
 *
 * We do not wait on the latch, but a signal ends poll(), and the short timeout covers one that
 * arrives just before it.
 */
static void
collect_output(Child *child, ProgramResult *result, ProgramWatcher watcher, void *arg)
{
	StringInfo buffers[] = {&result->output, &result->errors};
	TimestampTz watched_at = GetCurrentTimestamp();
	int status;

	while (child->pipes[0][0] >= 0 || child->pipes[1][0] >= 0)
	{
		struct pollfd fds[] = {{child->pipes[0][0], POLLIN, 0}, {child->pipes[1][0], POLLIN, 0}};

		(void) poll(fds, lengthof(fds), POLL_MS);
		CHECK_FOR_INTERRUPTS();
		if (!PostmasterIsAlive())
			proc_exit(1);
		if (watcher != NULL &&
			TimestampDifferenceExceeds(watched_at, GetCurrentTimestamp(), WATCH_INTERVAL_MS))
		{
			watcher(arg);
			watched_at = GetCurrentTimestamp();
		}
		for (int i = 0; i < (int) lengthof(fds); i++)
		{
			ssize_t length;

			if (fds[i].revents == 0)
				continue;
			enlargeStringInfo(buffers[i], READ_SIZE);
			length = read(fds[i].fd, buffers[i]->data + buffers[i]->len, READ_SIZE);
			if (length > 0)
				buffers[i]->len += length;
			else if (length == 0 || errno != EINTR)
				close_end(&child->pipes[i][0]);
			buffers[i]->data[buffers[i]->len] = '\0';
		}
	}
	while (waitpid(child->pid, &status, 0) < 0)
		if (errno != EINTR)
			elog(ERROR, "could not wait for a child process: %m");
	child->pid = 0;
	result->succeeded = WIFEXITED(status) && WEXITSTATUS(status) == 0;
}

/*
 * Run a program to its end.  That it fails, or cannot be started, is reported in the result and not
 * raised.
 *
 * "arguments" starts with the program's path.  "environment" holds additions to our own, as
 * NAME=value.  "watcher" may be NULL, and is called with "arg".
 */
ProgramResult *
program_run(List *arguments, List *environment, ProgramWatcher watcher, void *arg)
{
	ProgramResult *result = palloc0(sizeof(ProgramResult));
	Child *child = palloc(sizeof(Child));

	*child = (Child) {0, {{-1, -1}, {-1, -1}}};
	initStringInfo(&result->output);
	initStringInfo(&result->errors);

	PG_ENSURE_ERROR_CLEANUP(stop_child, PointerGetDatum(child));
	{
		int failure = spawn(child, arguments, environment);

		if (failure == 0)
			collect_output(child, result, watcher, arg);
		else
			appendStringInfo(&result->errors, "could not run \"%s\": %s",
							 (char *) linitial(arguments), strerror(failure));
	}
	PG_END_ENSURE_ERROR_CLEANUP(stop_child, PointerGetDatum(child));
	stop_child(0, PointerGetDatum(child));
	return result;
}

/*-------------------------------------------------------------------------
 * logging.c
 *	  Report errors that were caught, in the server log and in the extension's views.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "lib/stringinfo.h"
#include "nodes/pg_list.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/logging.h"

/* An error that keeps recurring is logged this often. */
#define REPEAT_INTERVAL_MS 60000

typedef struct RecentLine
{
	uint32 hash;
	TimestampTz logged_at;
} RecentLine;

/* What log_recurring_error() has logged within that interval.  It is in TopMemoryContext. */
static List *recent_lines = NIL;

/* Does the error have a detail, other than a copy of its context that was made for the views? */
static bool
has_own_detail(const ErrorData *error)
{
	if (error->detail == NULL)
		return false;
	return error->context == NULL ||
		   strncmp(error->context, error->detail, strlen(error->detail)) != 0;
}

/* Log an error with all its parts, and "line" in place of its message. */
static void
emit_error(int elevel, const ErrorData *error, const char *line)
{
	ereport(elevel,
			(errcode(error->sqlerrcode),
			 errmsg_internal("%s", line),
			 has_own_detail(error) ? errdetail_internal("%s", error->detail) : 0,
			 error->hint != NULL ? errhint("%s", error->hint) : 0,
			 error->context != NULL ? errcontext("%s", error->context) : 0,
			 errhidestmt(true)));
}

/*
 * Write an error that was caught to the server log, which would otherwise never see it.  The
 * format says what failed and what follows from it, such as: job 7 will retry task 12.  The line
 * reads "pg_tandem job 7 will retry task 12: " and the error's message, and it keeps the error's
 * SQLSTATE, detail, hint and context.  The context has the remote statement, if there was one.
 */
void
log_caught_error(const ErrorData *error, const char *format, ...)
{
	StringInfoData line;
	int needed;

	initStringInfo(&line);
	appendStringInfoString(&line, "pg_tandem ");
	do
	{
		va_list args;

		va_start(args, format);
		needed = appendStringInfoVA(&line, format, args);
		va_end(args);
		enlargeStringInfo(&line, needed);
	} while (needed > 0);

	appendStringInfo(&line, ": %s", error->message);
	emit_error(LOG_SERVER_ONLY, error, line.data);
	pfree(line.data);
}

/* Was a line logged a short while ago?  If not, remember it as logged now. */
static bool
was_logged_recently(const char *line)
{
	RecentLine now = {hash_bytes((const unsigned char *) line, strlen(line)),
					  GetCurrentTimestamp()};
	MemoryContext caller;
	ListCell *cell;

	foreach(cell, recent_lines)
	{
		RecentLine *recent = lfirst(cell);

		if (TimestampDifferenceExceeds(recent->logged_at, now.logged_at, REPEAT_INTERVAL_MS))
		{
			recent_lines = foreach_delete_current(recent_lines, cell);
			pfree(recent);
		}
		else if (recent->hash == now.hash)
			return true;
	}
	caller = MemoryContextSwitchTo(TopMemoryContext);
	recent_lines = lappend(recent_lines, memcpy(palloc(sizeof(now)), &now, sizeof(now)));
	MemoryContextSwitchTo(caller);
	return false;
}

/*
 * Like log_caught_error(), for an attempt that is repeated without limit.  A node can be down for
 * days, so the same line is logged only once a minute, and in between at DEBUG1.
 */
void
log_recurring_error(const ErrorData *error, const char *subject)
{
	char *line = psprintf("pg_tandem %s: %s", subject, error->message);

	emit_error(was_logged_recently(line) ? DEBUG1 : LOG_SERVER_ONLY, error, line);
	pfree(line);
}

/* Join an error's parts into the one text that a view shows.  Detail and hint may be NULL. */
char *
error_sentence(const char *message, const char *detail, const char *hint)
{
	return psprintf("%s.%s%s%s%s", message, detail ? " " : "", detail ? detail : "",
					hint ? " " : "", hint ? hint : "");
}

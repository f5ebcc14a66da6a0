/*-------------------------------------------------------------------------
 * logging.c
 *	  Report errors that were caught, in the server log and in the extension's views.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "lib/stringinfo.h"

#include "base/logging.h"

/* Does the error have a detail, other than a copy of its context that was made for the views? */
static bool
has_own_detail(const ErrorData *error)
{
	if (error->detail == NULL)
		return false;
	return error->context == NULL ||
		   strncmp(error->context, error->detail, strlen(error->detail)) != 0;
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
	StringInfoData subject;
	int needed;

	initStringInfo(&subject);
	do
	{
		va_list args;

		va_start(args, format);
		needed = appendStringInfoVA(&subject, format, args);
		va_end(args);
		enlargeStringInfo(&subject, needed);
	} while (needed > 0);

	ereport(LOG_SERVER_ONLY,
			(errcode(error->sqlerrcode),
			 errmsg_internal("pg_tandem %s: %s", subject.data, error->message),
			 has_own_detail(error) ? errdetail_internal("%s", error->detail) : 0,
			 error->hint != NULL ? errhint("%s", error->hint) : 0,
			 error->context != NULL ? errcontext("%s", error->context) : 0,
			 errhidestmt(true)));
	pfree(subject.data);
}

/* Join an error's parts into the one text that a view shows.  Detail and hint may be NULL. */
char *
error_sentence(const char *message, const char *detail, const char *hint)
{
	return psprintf("%s.%s%s%s%s", message, detail ? " " : "", detail ? detail : "",
					hint ? " " : "", hint ? hint : "");
}

/*-------------------------------------------------------------------------
 * alter.c
 *	  Read an argument "max_rate", and change the rate of a job that exists.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "parser/scansup.h"
#include "utils/builtins.h"

#include "base/call.h"
#include "base/text.h"
#include "job/catalog.h"

PGDLLEXPORT void tandem_autonomous_set_max_rate(List *options);

/* A lower rate is more likely a size that lacks its unit, and the job would never end. */
#define MIN_RATE 1024

#define RATE_HINT "Give the bytes a second as a size, such as '20 MB', or '0' for no limit."

/* Return a copy of a rate as it was typed, without any "/s" at its end. */
static char *
strip_per_second(const char *typed)
{
	char *size = pstrdup(typed);
	size_t length = strlen(size);

	while (length > 0 && scanner_isspace(size[length - 1]))
		size[--length] = '\0';
	if (length >= 2 && pg_strcasecmp(size + length - 2, "/s") == 0)
		size[length - 2] = '\0';
	return size;
}

/* Return argument n, which is a max_rate and must not be null, in bytes a second. */
int64
arg_max_rate(FunctionCallInfo fcinfo, int n)
{
	MemoryContext caller = CurrentMemoryContext;
	char *typed = arg_text(fcinfo, n, "max_rate");
	Datum size = CStringGetTextDatum(strip_per_second(typed));
	volatile int64 rate = 0;

	PG_TRY();
	{
		rate = DatumGetInt64(DirectFunctionCall1(pg_size_bytes, size));
	}
	PG_CATCH();
	{
		/* Its own errors name neither the argument nor what else that accepts. */
		if (ERRCODE_TO_CATEGORY(geterrcode()) != ERRCODE_DATA_EXCEPTION)
			PG_RE_THROW();
		MemoryContextSwitchTo(caller);
		FlushErrorState();
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				 errmsg("invalid value for argument \"max_rate\": \"%s\"", typed),
				 errhint(RATE_HINT)));
	}
	PG_END_TRY();

	/* A fraction of a byte has been rounded to zero, but must not lift the limit. */
	if (rate < MIN_RATE && strtod(typed, NULL) != 0)
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				 errmsg("argument \"max_rate\" is out of range: %s", typed),
				 errdetail("The lowest rate is 1 kB a second."),
				 errhint(RATE_HINT)));
	return rate;
}

/* Append the option for argument n, a max_rate of a new job, unless that is null or zero. */
List *
options_add_max_rate(List *options, FunctionCallInfo fcinfo, int n)
{
	int64 rate = PG_ARGISNULL(n) ? 0 : arg_max_rate(fcinfo, n);

	return rate != 0 ? options_add(options, OPTION_MAX_RATE, int_text(rate)) : options;
}

/* The second half of job_set_max_rate(). */
void
tandem_autonomous_set_max_rate(List *options)
{
	job_record_max_rate(text_to_int(option_value(options, "job")),
						text_to_int(option_value(options, OPTION_MAX_RATE)));
}

/*
 * Change a job's max_rate, from a user's session.  The caller must have checked who owns the job.
 *
 * The change commits on its own, so that the same transaction can go on to wait for the job.  That
 * takes a background worker.  But the job may well be using the last of those, and it must still be
 * possible to slow it down.
 */
void
job_set_max_rate(int64 id, int64 rate)
{
	List *options = options_add(NIL, "job", int_text(id));

	options = options_add(options, OPTION_MAX_RATE, int_text(rate));
	if (role_can_login(GetUserId()) &&
		autonomous_try_run("tandem_autonomous_set_max_rate", options))
		return;
	job_record_max_rate(id, rate);
	if (IsTransactionBlock())
		ereport(NOTICE,
				(errmsg("job %s gets its new max_rate when this transaction commits", int_text(id)),
				 errdetail("No background worker could be started to make the change at once.")));
}

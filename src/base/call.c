/*-------------------------------------------------------------------------
 * call.c
 *	  Help for SQL-callable functions: arguments, result rows, and steps that may fail.
 *
 * Our functions are not declared STRICT, so that a null argument gets an error that names it
 * and not a silent null result.  The arg_*() functions take the argument's position, counted
 * from zero, and its name for that error.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/pg_type.h"
#include "funcapi.h"
#include "miscadmin.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/resowner.h"
#include "utils/timestamp.h"
#include "utils/tuplestore.h"

#include "base/call.h"
#include "base/compat.h"
#include "base/settings.h"
#include "base/text.h"
#include "base/version.h"

/* Raise an error if the argument is null. */
void
arg_require(FunctionCallInfo fcinfo, int n, const char *name)
{
	if (PG_ARGISNULL(n))
		ereport(ERROR,
				(errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED),
				 errmsg("argument \"%s\" must not be null", name),
				 errhint("Give it a value, or leave it out if it has a default.")));
}

/* Return a text argument, which must not be null. */
char *
arg_text(FunctionCallInfo fcinfo, int n, const char *name)
{
	char *value = arg_text_or_null(fcinfo, n);

	arg_require(fcinfo, n, name);
	return value;
}

/*
 * Return a text argument, or NULL if it is null.  This first checks the extension's version,
 * because the SQL declaration of another version may have other arguments, and reading one as
 * text could crash.
 */
char *
arg_text_or_null(FunctionCallInfo fcinfo, int n)
{
	version_require();
	return PG_ARGISNULL(n) ? NULL : text_to_cstring(PG_GETARG_TEXT_PP(n));
}

/* Return a boolean argument, which must not be null. */
bool
arg_bool(FunctionCallInfo fcinfo, int n, const char *name)
{
	arg_require(fcinfo, n, name);
	return PG_GETARG_BOOL(n);
}

/* Return an integer argument, which must not be null and must lie between min and max. */
int
arg_int(FunctionCallInfo fcinfo, int n, const char *name, int min, int max)
{
	int value;

	arg_require(fcinfo, n, name);
	value = PG_GETARG_INT32(n);
	if (value < min || value > max)
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				 errmsg("argument \"%s\" is out of range: %d", name, value),
				 errhint("Give a value between %d and %d.", min, max)));
	return value;
}

/* Return a "workers" argument.  Null stands for the setting tandem.workers. */
int
arg_workers(FunctionCallInfo fcinfo, int n)
{
	return PG_ARGISNULL(n) ? tandem_workers : arg_int(fcinfo, n, "workers", 1, MAX_WORKERS);
}

/* Return the position of a word in a NULL-terminated array, ignoring case, or -1. */
int
word_index(const char *word, const char *const *words)
{
	for (int i = 0; words[i] != NULL; i++)
		if (pg_strcasecmp(word, words[i]) == 0)
			return i;
	return -1;
}

/* Return the position in "words" of a text argument, which must be one of them. */
int
arg_word(FunctionCallInfo fcinfo, int n, const char *name, const char *const *words)
{
	char *word = arg_text(fcinfo, n, name);
	int index = word_index(word, words);

	if (index < 0)
	{
		StringInfoData choices;

		initStringInfo(&choices);
		for (int i = 0; words[i] != NULL; i++)
			appendStringInfo(&choices, "%s\"%s\"", i > 0 ? ", " : "", words[i]);
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				 errmsg("invalid value for argument \"%s\": \"%s\"", name, word),
				 errhint("Valid values are %s.", choices.data)));
	}
	return index;
}

/*
 * Return a text array argument as a list of strings.  Null and an empty array both give NIL.  A
 * null element is an error.
 */
List *
arg_text_list(FunctionCallInfo fcinfo, int n, const char *name)
{
	Datum *elements;
	bool *nulls;
	int count;
	List *list = NIL;

	version_require();
	if (PG_ARGISNULL(n))
		return NIL;

	deconstruct_array(PG_GETARG_ARRAYTYPE_P(n), TEXTOID, -1, false, TYPALIGN_INT,
					  &elements, &nulls, &count);
	for (int i = 0; i < count; i++)
	{
		if (nulls[i])
			ereport(ERROR,
					(errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED),
					 errmsg("argument \"%s\" must not contain nulls", name),
					 errhint("Remove element %d.", i + 1)));
		list = lappend(list, TextDatumGetCString(elements[i]));
	}
	return list;
}

/*
 * Return an interval argument in milliseconds.  It must not be null or negative.  One that is
 * longer than a century counts as a century, so that callers can add it to a timestamp.
 */
int64
arg_milliseconds(FunctionCallInfo fcinfo, int n, const char *name)
{
	const double century = 100.0 * SECS_PER_YEAR * 1000;
	Interval *span;
	double ms;

	arg_require(fcinfo, n, name);
	span = PG_GETARG_INTERVAL_P(n);
	ms = ((double) span->month * DAYS_PER_MONTH + span->day) * SECS_PER_DAY * 1000 +
		 (double) span->time / 1000;
	if (ms < 0)
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				 errmsg("argument \"%s\" must not be negative", name),
				 errhint("Give an interval such as '10 s' or '2 days'.")));
	return (int64) Min(ms, century);
}

/* Return a size argument such as '32 MB' in bytes.  It must lie between min and max. */
int64
arg_size(FunctionCallInfo fcinfo, int n, const char *name, int64 min, int64 max)
{
	char *text = arg_text(fcinfo, n, name);
	int64 size = DatumGetInt64(DirectFunctionCall1(pg_size_bytes, PG_GETARG_DATUM(n)));

	if (size < min || size > max)
		ereport(ERROR, (errcode(ERRCODE_INVALID_PARAMETER_VALUE),
						errmsg("argument \"%s\" is out of range: %s", name, text),
						max == PG_INT64_MAX ? errhint("Give a size of %s or more.", size_text(min))
											: errhint("Give a size between %s and %s.",
													  size_text(min), size_text(max))));
	return size;
}

/*
 * Prepare a set-returning function to return its rows through srf_add_row().  The function then
 * returns (Datum) 0.  Unlike InitMaterializedSRF(), this exists in every version, and serves
 * sets of scalars too.
 */
void
srf_begin(FunctionCallInfo fcinfo)
{
	ReturnSetInfo *rsinfo = (ReturnSetInfo *) fcinfo->resultinfo;
	MemoryContext caller;

	if (rsinfo == NULL || !IsA(rsinfo, ReturnSetInfo) ||
		!(rsinfo->allowedModes & SFRM_Materialize) || rsinfo->expectedDesc == NULL)
		ereport(ERROR,
				(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				 errmsg("set-valued function called in context that cannot accept a set")));

	caller = MemoryContextSwitchTo(rsinfo->econtext->ecxt_per_query_memory);
	rsinfo->returnMode = SFRM_Materialize;
	rsinfo->setDesc = CreateTupleDescCopy(rsinfo->expectedDesc);
	rsinfo->setResult = tuplestore_begin_heap((rsinfo->allowedModes & SFRM_Materialize_Random) != 0,
											  false, work_mem);
	if (fcinfo->flinfo->fn_extra == NULL)
	{
		MemoryContextSwitchTo(fcinfo->flinfo->fn_mcxt);
		fcinfo->flinfo->fn_extra = TupleDescGetAttInMetadata(CreateTupleDescCopy(rsinfo->setDesc));
	}
	MemoryContextSwitchTo(caller);
}

/* Add a row to the result.  "values" has the text of each column, or NULL for a null. */
void
srf_add_row(FunctionCallInfo fcinfo, char **values)
{
	ReturnSetInfo *rsinfo = (ReturnSetInfo *) fcinfo->resultinfo;
	HeapTuple tuple = BuildTupleFromCStrings(fcinfo->flinfo->fn_extra, values);

	tuplestore_puttuple(rsinfo->setResult, tuple);
	heap_freetuple(tuple);
}

/*
 * Run a function in a subtransaction, with "work" as the current memory context.  Returns NULL
 * if it succeeds.  Otherwise the subtransaction is rolled back, and the error is returned in
 * the caller's memory context, for the caller to report.
 */
ErrorData *
catch_in_subtransaction(void (*function)(void *arg), void *arg, MemoryContext work)
{
	MemoryContext caller = CurrentMemoryContext;
	ResourceOwner owner = CurrentResourceOwner;
	ErrorData *volatile error = NULL;

	BeginInternalSubTransaction(NULL);
	PG_TRY();
	{
		MemoryContextSwitchTo(work);
		function(arg);
		ReleaseCurrentSubTransaction();
	}
	PG_CATCH();
	{
		MemoryContextSwitchTo(caller);
		error = CopyErrorData();
		FlushErrorState();
		RollbackAndReleaseCurrentSubTransaction();
	}
	PG_END_TRY();
	MemoryContextSwitchTo(caller);
	CurrentResourceOwner = owner;
	return error;
}

/* Likewise, but a query cancel is not caught. */
ErrorData *
call_in_subtransaction(void (*function)(void *arg), void *arg, MemoryContext work)
{
	ErrorData *error = catch_in_subtransaction(function, arg, work);

	if (error != NULL && error->sqlerrcode == ERRCODE_QUERY_CANCELED)
		ReThrowError(error);
	return error;
}

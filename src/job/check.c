/*-------------------------------------------------------------------------
 * check.c
 *	  tandem.preflight(): a job's checks, without the job.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/memutils.h"
#include "utils/resowner.h"

#include "base/call.h"
#include "base/text.h"
#include "job/job.h"

PG_FUNCTION_INFO_V1(tandem_preflight);

static const JobKind *
arg_purpose(FunctionCallInfo fcinfo, int n)
{
	const char **words = palloc0((list_length(job_kinds()) + 1) * sizeof(char *));
	List *choices = NIL;
	ListCell *cell;

	foreach(cell, job_kinds())
	{
		JobKind *kind = lfirst(cell);

		if (kind->preflight == NULL)
			continue;
		words[list_length(choices)] = kind->name;
		choices = lappend(choices, kind);
	}
	return list_nth(choices, arg_word(fcinfo, n, "purpose", words));
}

static void
add_finding(FunctionCallInfo fcinfo, const Finding *finding)
{
	const char *row[] = {finding->is_error ? "error" : "warning", finding->object, finding->problem, finding->hint};

	result_add(fcinfo, (char **) row);
}

/* The message and its detail as sentences on one line. */
static char *
problem_of_error(const ErrorData *error)
{
	StringInfoData problem;

	initStringInfo(&problem);
	appendStringInfo(&problem, "%s%s", error->message, error->detail ? ". " : "");
	for (const char *c = error->detail; c != NULL && *c != '\0'; c++)
	{
		if (*c != '\n' && *c != '\t')
			appendStringInfoChar(&problem, c == error->detail ? (char) pg_ascii_toupper((unsigned char) *c) : *c);
		else if (problem.data[problem.len - 1] != ' ')
			appendStringInfoChar(&problem, ' ');
	}
	return problem.data;
}

/* An error that ended the checks, such as a node that cannot be reached, as a finding. */
static Finding *
finding_of_error(const ErrorData *error, const NodeInfo *source, const NodeInfo *target)
{
	bool of_source = strstr(error->message, psprintf("node \"%s\"", source->name)) != NULL;

	return finding_make(error->sqlerrcode, of_source ? source->name : target->name, problem_of_error(error), error->hint);
}

Datum
tandem_preflight(PG_FUNCTION_ARGS)
{
	NodeInfo *target = node_lookup(arg_text(fcinfo, 0, "target"));
	List *tables = arg_tables(fcinfo, 1);
	NodeInfo *source = node_lookup(arg_text(fcinfo, 2, "source"));
	List *exclude = arg_text_list(fcinfo, 3, "exclude");
	const JobKind *kind = arg_purpose(fcinfo, 4);
	List *options = options_add(options_add(NIL, "if_exists", if_exists_words[arg_word(fcinfo, 5, "if_exists", if_exists_words)]),
								"owners", bool_text(arg_bool(fcinfo, 6, "owners")));
	MemoryContext caller = CurrentMemoryContext;
	MemoryContext work = AllocSetContextCreate(caller, "pg_tandem preflight", ALLOCSET_DEFAULT_SIZES);
	ResourceOwner owner = CurrentResourceOwner;
	List *volatile findings = NIL;
	ListCell *cell;

	result_begin(fcinfo);
	BeginInternalSubTransaction(NULL);
	PG_TRY();
	{
		Preflight *preflight;

		MemoryContextSwitchTo(work);
		preflight = preflight_begin(source, target, tables, exclude, kind->writes);
		kind->preflight(preflight, options);
		findings = preflight->findings;
		ReleaseCurrentSubTransaction();
	}
	PG_CATCH();
	{
		ErrorData *error;

		MemoryContextSwitchTo(caller);
		error = CopyErrorData();
		FlushErrorState();
		RollbackAndReleaseCurrentSubTransaction();
		MemoryContextSwitchTo(caller);
		CurrentResourceOwner = owner;
		if (error->sqlerrcode == ERRCODE_QUERY_CANCELED)
			ReThrowError(error);
		findings = list_make1(finding_of_error(error, source, target));
	}
	PG_END_TRY();
	MemoryContextSwitchTo(caller);
	CurrentResourceOwner = owner;

	for (int errors = 1; errors >= 0; errors--)
		foreach(cell, findings)
			if (((Finding *) lfirst(cell))->is_error == errors)
				add_finding(fcinfo, lfirst(cell));
	MemoryContextDelete(work);
	return (Datum) 0;
}

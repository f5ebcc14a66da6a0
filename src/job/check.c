/*-------------------------------------------------------------------------
 * check.c
 *	  tandem.preflight(): a job's checks, without the job.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "base/call.h"
#include "base/text.h"
#include "job/job.h"
#include "route/route.h"

PG_FUNCTION_INFO_V1(tandem_preflight);

typedef struct Check
{
	NodeInfo *source;
	NodeInfo *target;
	List *tables;
	List *exclude;
	const JobKind *kind;
	List *options;
	List *findings;
} Check;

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

	srf_add_row(fcinfo, (char **) row);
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

static void
run_checks(void *arg)
{
	Check *check = arg;
	Preflight *preflight = preflight_begin(check->source, check->target, check->tables, check->exclude, check->kind->writes);

	routing_admit_named_tables(preflight, options_add_list(NIL, OPTION_APPROVE, check->tables));
	check->kind->preflight(preflight, check->options);
	check->findings = preflight->findings;
}

Datum
tandem_preflight(PG_FUNCTION_ARGS)
{
	MemoryContext work = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem preflight", ALLOCSET_DEFAULT_SIZES);
	Check check = {0};
	ErrorData *error;
	ListCell *cell;

	check.target = node_lookup(arg_text(fcinfo, 0, "target"));
	check.tables = arg_tables(fcinfo, 1);
	check.source = node_lookup(arg_text(fcinfo, 2, "source"));
	check.exclude = arg_text_list(fcinfo, 3, "exclude");
	check.kind = arg_purpose(fcinfo, 4);
	check.options = options_add(NIL, "if_exists", if_exists_words[arg_word(fcinfo, 5, "if_exists", if_exists_words)]);
	check.options = options_add(check.options, "owners", bool_text(arg_bool(fcinfo, 6, "owners")));

	srf_begin(fcinfo);
	if ((error = call_in_subtransaction(run_checks, &check, work)) != NULL)
		check.findings = list_make1(finding_of_error(error, check.source, check.target));
	for (int errors = 1; errors >= 0; errors--)
		foreach(cell, check.findings)
			if (((Finding *) lfirst(cell))->is_error == errors)
				add_finding(fcinfo, lfirst(cell));
	MemoryContextDelete(work);
	return (Datum) 0;
}

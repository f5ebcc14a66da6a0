/*-------------------------------------------------------------------------
 * preflight_command.c
 *	  tandem.preflight(): run the checks of a kind of job, without starting one.
 *
 * The checks run in the calling session.  Each problem becomes a row of the result, even one that
 * ends the checks with an error.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "base/call.h"
#include "base/text.h"
#include "job/internal.h"
#include "route/route.h"

PG_FUNCTION_INFO_V1(tandem_preflight);

/* The arguments of the call, and its result. */
typedef struct PreflightCall
{
	NodeInfo *source;
	NodeInfo *target;
	List *tables;
	List *exclude;
	const JobKind *kind;
	List *options;
	List *findings; /* Finding */
} PreflightCall;

/* Return the kind of job that argument n names.  Only kinds that have a preflight are accepted. */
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

/* Add a row to the result for each finding that is an error, or for each that is a warning. */
static void
add_finding_rows(FunctionCallInfo fcinfo, List *findings, bool errors)
{
	ListCell *cell;

	foreach(cell, findings)
	{
		const Finding *finding = lfirst(cell);
		const char *row[] = {
			errors ? "error" : "warning", finding->object, finding->problem, finding->hint};

		if (finding->is_error == errors)
			srf_add_row(fcinfo, (char **) row);
	}
}

/* Join an error's message and its detail as sentences on one line. */
static char *
error_as_one_line(const ErrorData *error)
{
	StringInfoData problem;

	initStringInfo(&problem);
	appendStringInfo(&problem, "%s%s", error->message, error->detail ? ". " : "");
	for (const char *c = error->detail; c != NULL && *c != '\0'; c++)
	{
		if (*c != '\n' && *c != '\t')
			appendStringInfoChar(
				&problem, c == error->detail ? (char) pg_ascii_toupper((unsigned char) *c) : *c);
		else if (problem.data[problem.len - 1] != ' ')
			appendStringInfoChar(&problem, ' ');
	}
	return problem.data;
}

/*
 * Turn an error that ended the checks, such as a node that cannot be reached, into a finding.  Its
 * object is the source if the message names that node, and otherwise the target.
 */
static Finding *
finding_from_error(const ErrorData *error, const NodeInfo *source, const NodeInfo *target)
{
	bool of_source = strstr(error->message, psprintf("node \"%s\"", source->name)) != NULL;

	return finding_make(error->sqlerrcode, of_source ? source->name : target->name,
						error_as_one_line(error), error->hint);
}

/* Connect to the nodes and collect the findings.  "arg" is a PreflightCall. */
static void
run_checks(void *arg)
{
	PreflightCall *call = arg;
	Preflight *preflight = preflight_begin(call->source, call->target, call->tables, call->exclude,
										   call->kind->writes);

	routing_admit_named_tables(preflight, options_add_list(NIL, OPTION_APPROVE, call->tables));
	call->kind->preflight(preflight, call->options);
	call->findings = preflight->findings;
}

/* tandem.preflight(): return a row for each finding, with the errors before the warnings. */
Datum
tandem_preflight(PG_FUNCTION_ARGS)
{
	MemoryContext work = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem preflight",
											   ALLOCSET_DEFAULT_SIZES);
	PreflightCall call = {0};
	IfExists if_exists;
	ErrorData *error;

	call.target = node_lookup(arg_text(fcinfo, 0, "target"));
	call.tables = arg_tables(fcinfo, 1);
	call.source = node_lookup(arg_text(fcinfo, 2, "source"));
	call.exclude = arg_text_list(fcinfo, 3, "exclude");
	call.kind = arg_purpose(fcinfo, 4);
	if_exists = arg_word(fcinfo, 5, "if_exists", if_exists_words);
	call.options = options_add(NIL, "if_exists", if_exists_words[if_exists]);
	call.options = options_add_list(call.options, "tables", call.tables);
	call.options = options_add_list(call.options, "exclude", call.exclude);
	call.options = options_add(call.options, "owners", bool_text(arg_bool(fcinfo, 6, "owners")));

	srf_begin(fcinfo);
	if ((error = call_in_subtransaction(run_checks, &call, work)) != NULL)
		call.findings = list_make1(finding_from_error(error, call.source, call.target));
	add_finding_rows(fcinfo, call.findings, true);
	add_finding_rows(fcinfo, call.findings, false);

	/* This closes the connections. */
	MemoryContextDelete(work);
	return (Datum) 0;
}

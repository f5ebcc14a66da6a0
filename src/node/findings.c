/*-------------------------------------------------------------------------
 * findings.c
 *	  Collect the errors and warnings of a preflight, and report them.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "node/preflight.h"

/* An error lists this many of the other problems; tandem.preflight() has them all. */
#define LISTED_PROBLEMS 8

/* Make a finding that is an error.  The strings are not copied. */
Finding *
finding_make(int sqlstate, const char *object, const char *problem, const char *hint)
{
	Finding *finding = palloc(sizeof(Finding));

	*finding = (Finding) {true, sqlstate, object, problem, hint};
	return finding;
}

/* Record an error, for preflight_raise_if_errors() to raise. */
void
preflight_add_error(Preflight *preflight, int sqlstate, const char *object, const char *problem,
					const char *hint)
{
	preflight->findings = lappend(preflight->findings,
								  finding_make(sqlstate, object, problem, hint));
}

/* Record a problem that does not stop the job. */
void
preflight_add_warning(Preflight *preflight, const char *object, const char *problem,
					  const char *hint)
{
	preflight_add_error(preflight, ERRCODE_WARNING, object, problem, hint);
	((Finding *) llast(preflight->findings))->is_error = false;
}

/*
 * Record the error of each pair that has one.  This is for a job that cannot do without any
 * table.
 */
void
preflight_add_pair_errors(Preflight *preflight)
{
	ListCell *cell;

	foreach(cell, preflight->pairs)
		if (((TablePair *) lfirst(cell))->error != NULL)
			preflight->findings = lappend(preflight->findings, ((TablePair *) lfirst(cell))->error);
}

/*
 * Send the warnings to the client.  This is for a call that is not a job; a job stores its
 * warnings.
 */
void
preflight_print_warnings(const Preflight *preflight)
{
	ListCell *cell;

	foreach(cell, preflight->findings)
	{
		const Finding *finding = lfirst(cell);

		if (!finding->is_error)
			ereport(WARNING,
					(errmsg_internal("%s", finding->problem),
					 finding->hint ? errhint("%s", finding->hint) : 0));
	}
}

/* Raise the first error that was recorded, if any, with the others in its detail. */
void
preflight_raise_if_errors(const Preflight *preflight)
{
	const Finding *first = NULL;
	StringInfoData others;
	int count = 0;
	ListCell *cell;

	initStringInfo(&others);
	foreach(cell, preflight->findings)
	{
		const Finding *finding = lfirst(cell);

		if (!finding->is_error)
			continue;
		if (first == NULL)
			first = finding;
		else if (++count <= LISTED_PROBLEMS)
			appendStringInfo(&others, "%s%s", count > 1 ? "; " : "", finding->problem);
	}
	if (count > LISTED_PROBLEMS)
		appendStringInfo(&others, "; and %d more, which tandem.preflight() lists",
						 count - LISTED_PROBLEMS);
	if (first != NULL)
		ereport(ERROR,
				(errcode(first->sqlstate),
				 errmsg_internal("%s", first->problem),
				 count > 0 ? errdetail("Preflight also found that %s.", others.data) : 0,
				 first->hint ? errhint("%s", first->hint) : 0));
}

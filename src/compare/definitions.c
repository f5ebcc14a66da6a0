/*-------------------------------------------------------------------------
 * definitions.c
 *	  The part of a compare job that compares definitions.
 *
 * This comes after the rows, when the job holds no snapshot, lock or destination any more.  So the
 * differ can start again if DDL gets in its way, and a job that fails here keeps its verdicts on
 * the tables.  Each run of a job compares all definitions anew.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/builtins.h"
#include "utils/memutils.h"

#include "base/text.h"
#include "compare/catalog.h"
#include "compare/definitions.h"
#include "compare/follower.h"
#include "schema/schema.h"

#define PHASE_DEFINITIONS "definitions"

/* If "follower" is a standby of "leader", wait for it.  Return whether it is, and has caught up. */
static bool
standby_catches_up(Remote *leader, Remote *follower)
{
	const FollowerLink *link = follower->is_standby ? follower_find_link(leader, follower) : NULL;

	return link != NULL && link->is_standby &&
		   follower_wait_for_catch_up(link, leader, follower, FOLLOWER_TIMEOUT_MS);
}

/* Compare the definitions of the job's nodes, and store the differences and their number. */
void
compare_definitions(Job *job)
{
	Remote *source = job_source_connection(job);
	Remote *target = job_target_connection(job);

	/* The patterns matched when this run began.  Their tables may have been dropped since. */
	SchemaOptions options = {.tables = array_parse(option_value(job->options, "tables")),
							 .exclude = array_parse(option_value(job->options, "exclude")),
							 .missing_ok = true,
							 .owners = option_bool(job->options, "owners"),
							 .without_positions = !option_bool(job->options, "sequences")};
	MemoryContext context = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem differences",
												  ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	List *differences;

	job_set_phase(job, PHASE_DEFINITIONS);
	differences = schema_differences(schema_diff(source, target, &options));

	/*
	 * A standby may only have been lagging, so it gets a recheck.  Once it has caught up, its
	 * sequences can be behind only by what a busy primary has used since.
	 */
	if (differences != NIL && text_to_int(option_value(job->options, "rechecks")) > 0 &&
		(standby_catches_up(source, target) || standby_catches_up(target, source)))
	{
		MemoryContextReset(context);
		options.without_positions = true;
		differences = schema_differences(schema_diff(source, target, &options));
	}
	definitions_save(job->id, differences);
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
}

/* Return the call of tandem.repair_schema() that covers what a compare job has covered. */
char *
compare_repair_schema_call(const Job *job)
{
	const char *tables = option_value(job->options, "tables");
	const char *exclude = option_value(job->options, "exclude");
	List *arguments = list_make1(quote_literal_cstr(job->target->name));

	if (tables != NULL)
		arguments = lappend(arguments, psprintf("tables => %s", quote_literal_cstr(tables)));
	if (strcmp(job->source->name, "local") != 0)
		arguments = lappend(arguments,
							psprintf("source => %s", quote_literal_cstr(job->source->name)));
	if (exclude != NULL)
		arguments = lappend(arguments, psprintf("exclude => %s", quote_literal_cstr(exclude)));
	if (!option_bool(job->options, "owners"))
		arguments = lappend(arguments, "owners => false");
	return psprintf("tandem.repair_schema(%s)", join_text(arguments, ", "));
}

/*-------------------------------------------------------------------------
 * load_baseline.c
 *	  Give a destination its baseline (stream/common/baseline.c) while it is added by a load.
 *
 * The baseline has the differences that the load found and did not remove, and what
 * the load has left out with a warning.  It must not have the DDL that the source
 * commits after the load's snapshot.
 *
 * Most loads fill an empty database and give no warning.  Their baseline is empty,
 * and we read no definitions for them.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "stream/job/internal.h"

/* The job option for the "source_version" of baseline_settle(). */
#define OPTION_SOURCE_VERSION "source_version"

/* Has anything been created in the database since initdb, or granted on schema "public"? */
static const char has_definitions_sql[] =
	"SELECT EXISTS (SELECT FROM pg_depend WHERE objid >= 16384)"
	" OR EXISTS (SELECT FROM pg_namespace n WHERE nspname !~ '^pg_|^information_schema$'"
	"  AND NOT EXISTS (SELECT FROM pg_init_privs"
	"   WHERE (classoid, objoid) = (n.tableoid, n.oid) AND initprivs = nspacl))"
	" OR EXISTS (SELECT FROM pg_extension WHERE oid >= 16384)"
	" OR EXISTS (SELECT FROM pg_foreign_data_wrapper) OR EXISTS (SELECT FROM pg_default_acl)";

/* Find the differences that a new job begins with.  It must have its snapshot. */
void
load_baseline_take(Job *job)
{
	Alignment *alignment = job->alignment;
	Preflight *preflight = job->preflight;

	alignment->has_new_baseline = true;
	if (remote_bool(remote_exec(preflight->target, has_definitions_sql), 0, 0))
		alignment->baseline =
			baseline_take(alignment->stream, alignment->loaded, preflight->snapshot, preflight);
}

/*
 * Store what load_baseline_take() has found, once the job has passed its preflight and before it
 * writes anything.  All findings are warnings by then.
 */
void
load_baseline_store(Job *job)
{
	const Alignment *alignment = job->alignment;
	Preflight *preflight = job->preflight;

	if (!alignment->has_new_baseline)
		return;
	baseline_store(preflight->target, alignment->loaded->token, alignment->baseline, true);
	if (preflight->findings != NIL)
		job_set_option(job, OPTION_SOURCE_VERSION, source_catalog_version(preflight->source));
}

/* Complete the baseline when all tables are loaded, by this run of the job or by earlier ones. */
void
load_baseline_settle(Job *job)
{
	const Alignment *alignment = job->alignment;
	const char *source_version = option_value(job->options, OPTION_SOURCE_VERSION);
	const char *token = alignment->loaded->token;
	bool drops_extras =
		strcmp(option_value(job->options, "if_exists"), if_exists_words[IF_EXISTS_REPLACE]) == 0;
	Remote *target = job_target_connection(job);
	Preflight report = {0};
	Stream *stream;

	if (source_version == NULL && baseline_read(target, token, true) == NIL &&
		!(drops_extras && baseline_read(target, token, false) != NIL))
		return;

	/* The stream may have been changed since the job began.  If it is gone, the job is failing. */
	if ((stream = stream_find_by_id(alignment->stream->id)) == NULL)
		return;
	baseline_settle(stream, alignment->loaded, source_version, &report);
	job_add_preflight_warnings(job, &report);
}

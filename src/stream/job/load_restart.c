/*-------------------------------------------------------------------------
 * load_restart.c
 *	  Plan a load anew if the source's definitions have changed under it.
 *
 * A plan names its tables and columns, and may have statements that create them.  So a load notes
 * the versions (stream/follow/follow.h) under which it is planned, and is resumed only while its
 * tables have those.  Otherwise it gives up its plan, and starts over as a resync.  So does one
 * that has failed, whatever the error, if the versions are no longer the same.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "copy/copy.h"
#include "stream/job/internal.h"

/* The job's options for that.  A job that version 0.1 has planned has none of them. */
#define OPTION_SOURCE_OIDS "source_oids"	   /* of its tables */
#define OPTION_TABLES_VERSION "tables_version" /* the sum of their versions */
#define OPTION_OTHERS_VERSION "others_version" /* of the objects that belong to no table */
#define OPTION_PLAN_IS_OUTDATED "plan_is_outdated"

/* Return what OPTION_TABLES_VERSION would be under a look. */
static char *
tables_version(const Job *job, const Look *look)
{
	uint64 sum = 0;
	ListCell *cell;

	foreach(cell, array_parse(option_value(job->options, OPTION_SOURCE_OIDS)))
		sum += (uint64) look_version(look, text_to_int(lfirst(cell)));
	return int_text((int64) sum);
}

static bool
tables_have_changed(const Job *job, const Look *look)
{
	const char *version = option_value(job->options, OPTION_TABLES_VERSION);

	return version != NULL && strcmp(version, tables_version(job, look)) != 0;
}

/* Note the versions under which a load of some TableInfos is about to be planned. */
void
load_note_versions(Job *job, const Look *look, List *tables)
{
	catalog_begin();
	job_set_option(job, OPTION_SOURCE_OIDS, tables_oid_array(tables));
	job_set_option(job, OPTION_TABLES_VERSION, tables_version(job, look));
	job_set_option(job, OPTION_OTHERS_VERSION, int_text(look_version(look, InvalidOid)));
	job_set_option(job, OPTION_PLAN_IS_OUTDATED, "false");
	catalog_commit();
}

/* Raise an error that makes a resumed load start over, if a look shows other versions. */
void
load_require_versions(Job *job, const Look *look)
{
	if (!tables_have_changed(job, look))
		return;
	job_set_option(job, OPTION_PLAN_IS_OUTDATED, "true");
	ereport(ERROR,
			(errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
			 errmsg("the tables of job %s have changed on node \"%s\"", job->id_text,
					job->source->name)));
}

/*
 * Return the sorted OIDs of those of some TableInfos that a load of all tables is to leave to later
 * ones, since they are newer than its last plan.  They may be work tables, which would be dropped
 * under this plan too.  "source" must be under the job's snapshot.
 */
List *
load_find_newer_tables(const Job *job, Remote *source, List *tables)
{
	const char *earlier = option_value(job->options, OPTION_SOURCE_OIDS);
	List *oids = NIL;
	PGresult *result;

	if (earlier == NULL)
		return NIL;
	result = remote_query(source,
						  "SELECT oid FROM pg_class c"
						  " WHERE oid IN (SELECT unnest($1::oid[]) EXCEPT SELECT unnest($2::oid[]))"
						  "  AND " TABLE_IS_UNNEEDED_SQL " ORDER BY 1",
						  2, tables_oid_array(tables), earlier);
	for (int row = 0; row < PQntuples(result); row++)
		oids = lappend_oid(oids, remote_int(result, row, 0));
	return oids;
}

/*
 * Is a statement on the source waiting for a job's locks?  The job's readers cannot get theirs
 * behind it, so the job has to let it through.
 */
bool
load_holds_up_source(const Job *job)
{
	PGresult *waiting = remote_query(
		remote_connect(job->source),
		"SELECT FROM pg_locks WHERE NOT granted AND pg_blocking_pids(pid) &&"
		" ARRAY(SELECT pid FROM pg_stat_activity WHERE application_name = $1)",
		1, job_application_name(job));

	return PQntuples(waiting) > 0;
}

/* A load has failed.  Return whether DDL may be the cause, and if so mark its plan as outdated. */
bool
load_was_overtaken(Job *job)
{
	const char *others = option_value(job->options, OPTION_OTHERS_VERSION);
	const Look *look;

	if (others == NULL)
		return false;
	look = look_take(remote_connect(job->source));
	if (!tables_have_changed(job, look) && text_to_int(others) == look_version(look, InvalidOid))
		return false;
	job_set_option(job, OPTION_PLAN_IS_OUTDATED, "true");
	return true;
}

/* Make a load one that resyncs whatever its earlier runs have left on the target. */
static void
turn_into_resync(Job *job, const char *purpose)
{
	catalog_begin();
	job_set_option(job, "purpose", purpose);
	job_set_option(job, "if_exists", if_exists_words[IF_EXISTS_ERROR]);

	/* It must not approve what has been withheld since the call that started it. */
	job_set_option(job, OPTION_APPROVE, "{}");
	job_set_option(job, OPTION_APPROVE_NEW, "{}");
	catalog_commit();
}

/*
 * If a load has a plan that it cannot go on with, leave it without one, and give it a "purpose".
 * A load that adds its destination has written no table before that has records, and then keeps
 * its own purpose.
 */
void
load_give_up_outdated_plan(Job *job, const Alignment *alignment, const char *purpose)
{
	const DestinationRow *destination = alignment->loaded;
	bool adds = alignment->adds;
	Preflight *preflight;
	bool has_records;

	if (!job->planned || option_value(job->options, OPTION_TABLES_VERSION) == NULL ||
		!(adds || option_bool(job->options, OPTION_PLAN_IS_OUTDATED)))
		return;
	job->preflight = preflight = palloc0(sizeof(Preflight));
	preflight->selection = palloc0(sizeof(Selection));
	preflight->selection->whole = array_parse(option_value(job->options, "tables")) == NIL;
	preflight->target = remote_connect_writer(job->target);
	has_records = record_read_shapes(preflight->target, destination->token) != NIL;

	if (!has_records || option_bool(job->options, OPTION_PLAN_IS_OUTDATED))
	{
		job_add_message(job, NOTICE,
						psprintf("definitions have changed on node \"%s\", so the job starts over",
								 job->source->name),
						NULL);
		if (has_records && job->ntasks > 0 &&
			(adds || job_list_tables(job->id, JOB_TABLES_CREATED) != NIL))
		{
			copy_wind_up(job, destination->token);
			follower_locate_objects(job_target_connection(job), destination->token);
		}

		/* From here on, a repeat finds nothing to wind up. */
		job_delete_tasks(job);
		job_set_option(job, OPTION_REPLANNED, "true");
		if (has_records)
			turn_into_resync(job, purpose);
		copy_discard_plan(job);
	}
	remote_close(preflight->target);
	job->preflight = NULL;
}

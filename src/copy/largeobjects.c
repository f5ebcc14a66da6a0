/*-------------------------------------------------------------------------
 * largeobjects.c
 *	  Copy large objects, under their own OIDs.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "base/call.h"
#include "base/catalog.h"
#include "base/text.h"
#include "copy/copy.h"
#include "copy/largeobjects.h"
#include "node/snapshot.h"

#define OBJECTS_PER_TASK CppAsString2(OBJECTS_PER_TRANSACTION)
#define CHUNK_BYTES "65536"
#define CHUNKS_PER_FETCH "32"
#define OIDS_PER_FETCH "10000"

/* A role's name, always quoted, as the target may have more keywords. */
#define QUOTED_ROLE(oid)                \
	"CASE " oid " WHEN 0 THEN 'PUBLIC'" \
	" ELSE '\"' || replace(pg_get_userbyid(" oid "), '\"', '\"\"') || '\"' END"
#define OWNER QUOTED_ROLE("lomowner")
#define GRANTOR QUOTED_ROLE("grantor")
#define GRANTEE QUOTED_ROLE("grantee")

/* The statement for a row of aclexplode() of the object "m", by the role that made the grant. */
#define GRANT_STATEMENT                                                                       \
	"format(CASE grantor WHEN lomowner THEN '%%2$s'"                                          \
	"  ELSE '" SET_GRANTOR "%%s; %%s RESET ROLE;' END, " GRANTOR ","                          \
	" format('GRANT %%s ON LARGE OBJECT %%s TO %%s%%s;', privilege_type, m.oid, " GRANTEE "," \
	"  CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END))"

/* The statements that give the object "m" its comment and, if $1, its owner and grants. */
#define ATTRIBUTES                                                                            \
	"concat("                                                                                 \
	"  (SELECT format('COMMENT ON LARGE OBJECT %%s IS %%L;', m.oid, description)"             \
	"   FROM pg_description WHERE classoid = 'pg_largeobject'::regclass AND objoid = m.oid)," \
	"  CASE WHEN $1 THEN format('ALTER LARGE OBJECT %%s OWNER TO %%s;', oid, " OWNER ") END," \
	"  CASE WHEN $1 AND lomacl <> acldefault('L', lomowner) THEN concat("                     \
	"   format('REVOKE ALL ON LARGE OBJECT %%s FROM %%s;', oid, " OWNER "),"                  \
	"   (SELECT string_agg(" GRANT_STATEMENT ", '' ORDER BY grantor <> lomowner, ordinality)" \
	"    FROM aclexplode(lomacl) WITH ORDINALITY)) END)"

#define ATTRIBUTES_SQL "SELECT array_agg(oid), coalesce(string_agg(" ATTRIBUTES ", ''), '') FROM pg_largeobject_metadata m WHERE %s"

/* 262144 is INV_READ, and 2 is SEEK_END. */
#define CHUNKS_SQL                                                                                       \
	"DECLARE chunks NO SCROLL CURSOR FOR SELECT oid, start, lo_get(oid, start, " CHUNK_BYTES ")"         \
	" FROM (SELECT oid, generate_series(0, lo_lseek64(lo_open(oid, 262144), 0, 2) - 1, " CHUNK_BYTES ")" \
	"  FROM pg_largeobject_metadata WHERE %s) c(oid, start)"

/* A digest of the content and attributes of each object. */
#define DIGESTS_SQL                                                                                       \
	"SELECT oid, sha256(convert_to(" ATTRIBUTES ", 'UTF8') || coalesce(("                                 \
	"  SELECT string_agg(sha256(lo_get(oid, start, " CHUNK_BYTES ")), '' ORDER BY start)"                 \
	"  FROM generate_series(0, lo_lseek64(lo_open(oid, 262144), 0, 2) - 1, " CHUNK_BYTES ") start), ''))" \
	" FROM pg_largeobject_metadata m WHERE oid = ANY ($2::oid[]) ORDER BY oid"

/* The statements that take from the new objects $1 whatever default privileges gave them. */
static const char undo_defaults_sql[] =
	"SELECT format('REVOKE ALL ON LARGE OBJECT %s FROM %s;"
	" GRANT ALL ON LARGE OBJECT %1$s TO CURRENT_USER',"
	"  string_agg(DISTINCT oid::text, ', '), string_agg(DISTINCT " GRANTEE ", ', '))"
	" FROM pg_largeobject_metadata, aclexplode(lomacl) WHERE oid = ANY ($1::oid[])"
	" HAVING count(*) > 0";

static char *
column_as_array(const PGresult *result, int column)
{
	StringInfoData array;

	initStringInfo(&array);
	for (int row = 0; row < PQntuples(result); row++)
		array_append_text(&array, PQgetvalue(result, row, column));
	return array_finish(&array);
}

/*
 * How many of its large objects only the target has; or of those that the role may not unlink.
 * "collision" gets an OID of those that both use, or NULL.
 */
static int64
survey_target(Preflight *preflight, bool of_others, char **collision)
{
	MemoryContext caller = CurrentMemoryContext;
	MemoryContext scratch = AllocSetContextCreate(caller, "pg_tandem large objects", ALLOCSET_DEFAULT_SIZES);
	char *after = "0";
	int64 own = 0;

	*collision = NULL;
	while (after != NULL)
	{
		PGresult *theirs;
		PGresult *common;

		MemoryContextSwitchTo(scratch);
		theirs = remote_query(preflight->target,
							  "SELECT array_agg(oid), max(oid), count(*) FROM (SELECT oid FROM pg_largeobject_metadata"
							  " WHERE oid > $1::oid AND (NOT $2 OR NOT (pg_has_role(lomowner, 'USAGE')"
							  "  OR current_setting('lo_compat_privileges')::bool))"
							  " ORDER BY oid LIMIT " OIDS_PER_FETCH ") t",
							  2, after, bool_text(of_others));
		common = remote_query(preflight->source, "SELECT min(oid), count(*) FROM pg_largeobject_metadata WHERE oid = ANY ($1::oid[])",
							  1, remote_text(theirs, 0, 0));
		MemoryContextSwitchTo(caller);
		after = remote_text(theirs, 0, 1);
		own += remote_int(theirs, 0, 2) - remote_int(common, 0, 1);
		if (*collision == NULL)
			*collision = remote_text(common, 0, 0);
		MemoryContextReset(scratch);
	}
	MemoryContextDelete(scratch);
	return own;
}

void
large_objects_warn_of_own(Preflight *preflight, int64 count)
{
	preflight_add_warning(
		preflight, "large objects",
		psprintf("node \"%s\" keeps the large objects that only it has: " INT64_FORMAT,
				 preflight->target->node->name, count),
		"Remove them with lo_unlink() or vacuumlo, if they are not wanted.");
}

/*
 * No router can say whose an object is, and those of a resynced destination wait for its cutover.
 */
bool
large_objects_are_skipped(const Preflight *preflight, List *options)
{
	return preflight->routing != NULL || option_value(options, "level") != NULL;
}

/* Divide the source's large objects into ranges, if they are to be copied. */
void
large_objects_check(CopyPlan *plan)
{
	Preflight *preflight = plan->preflight;
	PGresult *result;
	List *starts;
	int64 own;
	char *oid;

	if (plan->without_large_objects)
		return;
	if (!preflight->selection->whole)
	{
		if (PQntuples(remote_exec(preflight->source, "SELECT FROM pg_largeobject_metadata LIMIT 1")) > 0)
			preflight_add_warning(preflight, "large objects", "large objects are left out: they belong to no table",
								  "They are copied with the whole database.");
		return;
	}

	result = remote_exec(preflight->source,
						 "SELECT array_agg(oid ORDER BY oid) FILTER (WHERE position % " OBJECTS_PER_TASK " = 1),"
						 "  pg_relation_size('pg_largeobject'),"
						 "  min(oid) FILTER (WHERE NOT pg_has_role(lomowner, 'USAGE') AND NOT EXISTS ("
						 "   SELECT FROM aclexplode(lomacl) WHERE privilege_type = 'SELECT'"
						 "    AND (grantee = 0 OR pg_has_role(grantee, 'USAGE'))))"
						 " FROM (SELECT *, row_number() OVER (ORDER BY oid) AS position FROM pg_largeobject_metadata) m");
	starts = array_parse(remote_text(result, 0, 0));
	plan->object_bytes = remote_int(result, 0, 1);
	for (int i = 0; i < list_length(starts); i++)
		plan->object_ranges = lappend(plan->object_ranges,
									  psprintf("oid >= '%s'%s", i == 0 ? "0" : (char *) list_nth(starts, i),
											   i + 1 < list_length(starts) ? psprintf(" AND oid < '%s'", (char *) list_nth(starts, i + 1)) : ""));

	if ((oid = remote_text(result, 0, 2)) != NULL)
		preflight_add_error(preflight, ERRCODE_INSUFFICIENT_PRIVILEGE, psprintf("large object %s", oid),
							psprintf("large object %s on node \"%s\" may not be read", oid, preflight->source->node->name),
							"Grant SELECT on the large objects, or name the tables to copy without them.");

	own = survey_target(preflight, false, &oid);
	if (own > 0 && plan->if_exists != IF_EXISTS_APPEND)
		large_objects_warn_of_own(preflight, own);
	if (oid != NULL && plan->if_exists != IF_EXISTS_TRUNCATE)
		preflight_add_error(preflight, ERRCODE_DUPLICATE_OBJECT, psprintf("large object %s", oid),
							psprintf("large object %s already exists on node \"%s\"", oid, preflight->target->node->name),
							"Pass if_exists => 'truncate' to replace it, or name the tables to copy without large objects.");
	else if (oid != NULL)
	{
		(void) survey_target(preflight, true, &oid);
		if (oid != NULL)
			preflight_add_error(preflight, ERRCODE_INSUFFICIENT_PRIVILEGE,
								psprintf("large object %s", oid),
								psprintf("large object %s on node \"%s\" may not be replaced", oid,
										 preflight->target->node->name),
								"Make the role a member of its owner, or name the tables to copy "
								"without large objects.");
	}
}

/* A query for the OIDs and digests of the objects $2, with their owners and grants if $1. */
char *
large_objects_digest_sql(void)
{
	return psprintf(DIGESTS_SQL);
}

/*
 * Begin to read the objects that meet a condition, in the source's transaction.  Returns one row:
 * the array of their OIDs, and the statements that give them their comments, owners and grants.
 */
PGresult *
large_objects_open(Remote *source, const char *predicate, bool owners)
{
	(void) remote_exec(source, psprintf(CHUNKS_SQL, predicate));
	return remote_query(source, psprintf(ATTRIBUTES_SQL, predicate), 1, bool_text(owners));
}

/*
 * Create empty objects.  Those that get the source's grants must have no others, which 18 can add.
 */
void
large_objects_create(Remote *target, const char *oids, bool owners)
{
	PGresult *undo;

	(void) remote_query(target, "SELECT count(lo_create(oid)) FROM unnest($1::oid[]) oid", 1, oids);
	if (!owners || target->version < 180000)
		return;
	undo = remote_query(target, undo_defaults_sql, 1, oids);
	if (PQntuples(undo) > 0)
		(void) remote_exec(target, PQgetvalue(undo, 0, 0));
}

/* Copy some of what large_objects_open() reads.  Returns how many bytes: zero after the last. */
int64
large_objects_copy_chunks(Remote *source, Remote *target)
{
	PGresult *chunks = remote_exec(source, "FETCH " CHUNKS_PER_FETCH " FROM chunks");

	if (PQntuples(chunks) == 0)
		return 0;
	return remote_int(remote_query(target,
								   "SELECT sum(length(data)), count(lo_put(oid, start, data))"
								   " FROM unnest($1::oid[], $2::bigint[], $3::bytea[]) c(oid, start, data)",
								   3, column_as_array(chunks, 0), column_as_array(chunks, 1), column_as_array(chunks, 2)),
					  0, 0);
}

void
copy_large_objects(Worker *worker, Task *task)
{
	List *options = worker->job->options;
	bool owners = option_bool(options, "owners");
	MemoryContext caller = CurrentMemoryContext;
	MemoryContext scratch = AllocSetContextCreate(caller, "pg_tandem large objects", ALLOCSET_DEFAULT_SIZES);
	PGresult *range;
	char *oids;

	marker_begin(worker, task, "");
	if (!marker_is_new(worker, task, remote_try_finish(worker->target)))
		return;
	snapshot_begin_read(worker_source(worker), worker->job->snapshot, NULL);
	range = large_objects_open(worker->source, task->predicate, owners);
	oids = remote_text(range, 0, 0);

	if (word_index(option_value(options, "if_exists"), if_exists_words) == IF_EXISTS_TRUNCATE)
		(void) remote_query(worker->target, UNLINK_SQL, 1, oids);
	large_objects_create(worker->target, oids, owners);
	(void) remote_query(worker->target,
						psprintf("UPDATE %s SET large_objects = $1::oid[] WHERE task_no = %d",
								 marker_table(worker->job), task->number),
						1, oids);

	MemoryContextSwitchTo(scratch);
	for (int64 bytes; (bytes = large_objects_copy_chunks(worker->source, worker->target)) > 0;
		 MemoryContextReset(scratch))
	{
		task->bytes += bytes;
		worker_report_progress(worker, task);
	}
	MemoryContextSwitchTo(caller);

	snapshot_end_read(worker->source);
	marker_commit(worker, task, PQgetvalue(range, 0, 1));
}

/*
 * A job whose rows are read anew needs a task for large objects if the source has got its first
 * since.
 */
void
large_objects_resume(Job *job)
{
	Preflight *preflight = job->preflight;

	if (preflight->selection->whole && !large_objects_are_skipped(preflight, job->options) &&
		catalog_query("SELECT FROM tandem.job_task WHERE job_id = $1::bigint AND phase = $2 LIMIT 1",
					  2, job->id_text, PHASE_LARGE_OBJECTS)
				->count == 0 &&
		PQntuples(remote_exec(preflight->source, "SELECT FROM pg_largeobject_metadata LIMIT 1")) >
			0)
		job_add_task(
			job, &(Task) {.stage = STAGE_ROWS, .phase = PHASE_LARGE_OBJECTS, .predicate = "true"});
}

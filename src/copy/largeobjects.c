/*-------------------------------------------------------------------------
 * largeobjects.c
 *	  Copy large objects, under their own OIDs.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "base/call.h"
#include "base/text.h"
#include "copy/copy.h"
#include "node/snapshot.h"

#define OBJECTS_PER_TASK "500"
#define CHUNK_BYTES "65536"
#define CHUNKS_PER_FETCH "32"
#define OIDS_PER_FETCH "10000"

/* The statements that give the objects of a range their comments, owners and grants. */
#define ATTRIBUTES_SQL                                                                                 \
	"SELECT array_agg(oid), coalesce(string_agg(concat("                                               \
	"  (SELECT format('COMMENT ON LARGE OBJECT %%s IS %%L;', m.oid, description) FROM pg_description"  \
	"   WHERE classoid = 'pg_largeobject'::regclass AND objoid = m.oid),"                              \
	"  CASE WHEN $1 THEN format('ALTER LARGE OBJECT %%s OWNER TO %%s;', oid, lomowner::regrole) END,"  \
	"  CASE WHEN $1 AND lomacl IS NOT NULL THEN"                                                       \
	"   format('REVOKE ALL ON LARGE OBJECT %%s FROM %%s;', oid, lomowner::regrole) END,"               \
	"  (SELECT string_agg(format('GRANT %%s ON LARGE OBJECT %%s TO %%s%%s;', privilege_type, m.oid,"   \
	"    CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END,"                           \
	"    CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END), '') FROM aclexplode(lomacl) WHERE $1)" \
	" ), ''), '') FROM pg_largeobject_metadata m WHERE %s"

/* 262144 is INV_READ, and 2 is SEEK_END. */
#define CHUNKS_SQL                                                                                       \
	"DECLARE chunks NO SCROLL CURSOR FOR SELECT oid, start, lo_get(oid, start, " CHUNK_BYTES ")"         \
	" FROM (SELECT oid, generate_series(0, lo_lseek64(lo_open(oid, 262144), 0, 2) - 1, " CHUNK_BYTES ")" \
	"  FROM pg_largeobject_metadata WHERE %s) c(oid, start)"

static char *
column_as_array(const PGresult *result, int column)
{
	StringInfoData array;

	initStringInfo(&array);
	for (int row = 0; row < PQntuples(result); row++)
		array_append_text(&array, PQgetvalue(result, row, column));
	return array_finish(&array);
}

/* How many large objects only the target has.  "collision" gets an OID that both use, or NULL. */
static int64
survey_target(Preflight *preflight, char **collision)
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
							  " WHERE oid > $1::oid ORDER BY oid LIMIT " OIDS_PER_FETCH ") t",
							  1, after);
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
			preflight_warning(preflight, "large objects", "large objects are left out: they belong to no table",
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
		preflight_error(preflight, ERRCODE_INSUFFICIENT_PRIVILEGE, psprintf("large object %s", oid),
						psprintf("large object %s on node \"%s\" may not be read", oid, preflight->source->node->name),
						"Grant SELECT on the large objects, or name the tables to copy without them.");

	own = survey_target(preflight, &oid);
	if (own > 0 && plan->if_exists != IF_EXISTS_APPEND)
		preflight_warning(preflight, "large objects",
						  psprintf("node \"%s\" keeps the large objects that only it has: " INT64_FORMAT, preflight->target->node->name, own),
						  "Remove them with lo_unlink() or vacuumlo, if they are not wanted.");
	if (oid != NULL && plan->if_exists != IF_EXISTS_TRUNCATE)
		preflight_error(preflight, ERRCODE_DUPLICATE_OBJECT, psprintf("large object %s", oid),
						psprintf("large object %s already exists on node \"%s\"", oid, preflight->target->node->name),
						"Pass if_exists => 'truncate' to replace it, or name the tables to copy without large objects.");
}

/* Returns false after the last chunk. */
static bool
copy_chunks(Worker *worker, Task *task)
{
	PGresult *chunks = remote_exec(worker->source, "FETCH " CHUNKS_PER_FETCH " FROM chunks");

	if (PQntuples(chunks) == 0)
		return false;
	task->bytes += remote_int(remote_query(worker->target,
										   "SELECT sum(length(data)), count(lo_put(oid, start, data))"
										   " FROM unnest($1::oid[], $2::bigint[], $3::bytea[]) c(oid, start, data)",
										   3, column_as_array(chunks, 0), column_as_array(chunks, 1), column_as_array(chunks, 2)),
							  0, 0);
	task_report_progress(worker, task);
	return true;
}

void
copy_large_objects(Worker *worker, Task *task)
{
	List *options = worker->job->options;
	MemoryContext caller = CurrentMemoryContext;
	MemoryContext scratch = AllocSetContextCreate(caller, "pg_tandem large objects", ALLOCSET_DEFAULT_SIZES);
	PGresult *range;
	char *oids;

	marker_begin(worker, task, "");
	if (!marker_is_new(worker, task, remote_try_finish(worker->target)))
		return;
	snapshot_read_table(worker_source(worker), worker->job->snapshot, NULL);
	range = remote_query(worker->source, psprintf(ATTRIBUTES_SQL, task->predicate), 1, option_value(options, "owners"));
	oids = remote_text(range, 0, 0);

	if (word_index(option_value(options, "if_exists"), if_exists_words) == IF_EXISTS_TRUNCATE)
		(void) remote_query(worker->target, "SELECT count(lo_unlink(oid)) FROM pg_largeobject_metadata WHERE oid = ANY ($1::oid[])", 1, oids);
	(void) remote_query(worker->target,
						psprintf("UPDATE %s SET large_objects = ARRAY(SELECT lo_create(unnest($1::oid[]))) WHERE task_no = %d",
								 marker_table(worker->job), task->number),
						1, oids);

	(void) remote_exec(worker->source, psprintf(CHUNKS_SQL, task->predicate));
	MemoryContextSwitchTo(scratch);
	while (copy_chunks(worker, task))
		MemoryContextReset(scratch);
	MemoryContextSwitchTo(caller);

	(void) remote_exec(worker->source, "COMMIT");
	marker_commit(worker, task, PQgetvalue(range, 0, 1));
}

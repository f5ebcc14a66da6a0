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

/* The statements that give the object "m" its comment and, if $1, its owner and grants. */
#define ATTRIBUTES                                                                                     \
	"concat("                                                                                          \
	"  (SELECT format('COMMENT ON LARGE OBJECT %%s IS %%L;', m.oid, description) FROM pg_description"  \
	"   WHERE classoid = 'pg_largeobject'::regclass AND objoid = m.oid),"                              \
	"  CASE WHEN $1 THEN format('ALTER LARGE OBJECT %%s OWNER TO %%s;', oid, lomowner::regrole) END,"  \
	"  CASE WHEN $1 AND lomacl IS NOT NULL THEN"                                                       \
	"   format('REVOKE ALL ON LARGE OBJECT %%s FROM %%s;', oid, lomowner::regrole) END,"               \
	"  (SELECT string_agg(format('GRANT %%s ON LARGE OBJECT %%s TO %%s%%s;', privilege_type, m.oid,"   \
	"    CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END,"                           \
	"    CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END), '') FROM aclexplode(lomacl) WHERE $1)" \
	" )"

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

#define UNLINK_SQL "SELECT count(lo_unlink(oid)) FROM pg_largeobject_metadata WHERE oid = ANY ($1::oid[])"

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

static void
warn_of_own_objects(Preflight *preflight, int64 own)
{
	preflight_warning(preflight, "large objects",
					  psprintf("node \"%s\" keeps the large objects that only it has: " INT64_FORMAT, preflight->target->node->name, own),
					  "Remove them with lo_unlink() or vacuumlo, if they are not wanted.");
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
		warn_of_own_objects(preflight, own);
	if (oid != NULL && plan->if_exists != IF_EXISTS_TRUNCATE)
		preflight_error(preflight, ERRCODE_DUPLICATE_OBJECT, psprintf("large object %s", oid),
						psprintf("large object %s already exists on node \"%s\"", oid, preflight->target->node->name),
						"Pass if_exists => 'truncate' to replace it, or name the tables to copy without large objects.");
}

/* Copy some of what the cursor of CHUNKS_SQL has.  Returns how many bytes: zero after the last. */
static int64
copy_chunks(Remote *source, Remote *target)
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
		(void) remote_query(worker->target, UNLINK_SQL, 1, oids);
	(void) remote_query(worker->target,
						psprintf("UPDATE %s SET large_objects = ARRAY(SELECT lo_create(unnest($1::oid[]))) WHERE task_no = %d",
								 marker_table(worker->job), task->number),
						1, oids);

	(void) remote_exec(worker->source, psprintf(CHUNKS_SQL, task->predicate));
	MemoryContextSwitchTo(scratch);
	for (int64 bytes; (bytes = copy_chunks(worker->source, worker->target)) > 0; MemoryContextReset(scratch))
	{
		task->bytes += bytes;
		task_report_progress(worker, task);
	}
	MemoryContextSwitchTo(caller);

	snapshot_end(worker->source);
	marker_commit(worker, task, PQgetvalue(range, 0, 1));
}

/* The next OIDs of a node, as an array; NULL if there are no more.  *last is moved on. */
static char *
next_objects(Remote *remote, Oid *last)
{
	PGresult *result = remote_query(remote,
									"SELECT array_agg(oid), max(oid) FROM (SELECT oid FROM pg_largeobject_metadata"
									" WHERE oid > $1::oid ORDER BY oid LIMIT " OBJECTS_PER_TASK ") t",
									1, int_text(*last));

	*last = remote_int(result, 0, 1);
	return remote_text(result, 0, 0);
}

/* Those of some objects that the target lacks or has otherwise.  Both nodes read at once. */
static List *
differing_objects(Preflight *sides, bool owners, const char *oids)
{
	const char *params[] = {bool_text(owners), oids};
	char *sql = psprintf(DIGESTS_SQL);
	List *differing = NIL;
	PGresult *ours;
	PGresult *theirs;
	int match = 0;

	remote_send_query(sides->source, sql, lengthof(params), params);
	theirs = remote_query_array(sides->target, sql, lengthof(params), params);
	ours = remote_finish(sides->source);
	for (int row = 0; row < PQntuples(ours); row++)
	{
		bool on_both = match < PQntuples(theirs) && remote_int(ours, row, 0) == remote_int(theirs, match, 0);

		if (!on_both || strcmp(PQgetvalue(ours, row, 1), PQgetvalue(theirs, match, 1)) != 0)
			differing = lappend_oid(differing, remote_int(ours, row, 0));
		match += on_both;
	}
	return differing;
}

static void
replace_objects(Preflight *sides, bool owners, const char *oids, void (*meanwhile)(void *arg), void *arg)
{
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem large objects", ALLOCSET_DEFAULT_SIZES);
	char *predicate = psprintf("oid = ANY ('%s'::oid[])", oids);
	PGresult *attributes = remote_query(sides->source, psprintf(ATTRIBUTES_SQL, predicate), 1, bool_text(owners));
	MemoryContext caller;

	(void) remote_exec(sides->target, "BEGIN");
	(void) remote_query(sides->target, UNLINK_SQL, 1, oids);
	(void) remote_query(sides->target, "SELECT count(lo_create(oid)) FROM unnest($1::oid[]) oid", 1, oids);
	(void) remote_exec(sides->source, psprintf(CHUNKS_SQL, predicate));
	for (caller = MemoryContextSwitchTo(scratch); copy_chunks(sides->source, sides->target) > 0; MemoryContextReset(scratch))
		meanwhile(arg);
	MemoryContextSwitchTo(caller);
	(void) remote_exec(sides->target, psprintf("%s COMMIT", PQgetvalue(attributes, 0, 1)));
}

/* Has the target a table that the source does not fill?  It may refer to objects of the target's own. */
static bool
target_has_own_tables(Preflight *sides)
{
	return list_length(tables_select_leniently(sides->target, NIL, NIL)->tables) > list_length(sides->selection->tables);
}

/*
 * Make the target's large objects the source's.  Only those that differ travel.
 * "meanwhile" is called between the steps, and may raise an error.
 */
void
large_objects_level(Preflight *sides, bool owners, void (*meanwhile)(void *arg), void *arg)
{
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem large objects", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(scratch);
	bool keep = target_has_own_tables(sides);
	int64 kept = 0;
	Oid last = InvalidOid;
	char *oids;

	do
	{
		List *differing;

		MemoryContextReset(scratch);
		meanwhile(arg);
		snapshot_begin(sides->source);
		if ((oids = next_objects(sides->source, &last)) != NULL && (differing = differing_objects(sides, owners, oids)) != NIL)
			replace_objects(sides, owners, array_of_oids(differing), meanwhile, arg);
		(void) remote_exec(sides->source, "COMMIT");
	} while (oids != NULL);

	for (last = InvalidOid; (oids = next_objects(sides->target, &last)) != NULL; MemoryContextReset(scratch))
	{
		PGresult *gone = remote_query(sides->source,
									  "SELECT array_agg(oid), count(*) FROM unnest($1::oid[]) w(oid)"
									  " WHERE NOT EXISTS (SELECT FROM pg_largeobject_metadata m WHERE m.oid = w.oid)",
									  1, oids);

		meanwhile(arg);
		if (keep)
			kept += remote_int(gone, 0, 1);
		else
			(void) remote_query(sides->target, UNLINK_SQL, 1, remote_text(gone, 0, 0));
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
	if (kept > 0)
		warn_of_own_objects(sides, kept);
}

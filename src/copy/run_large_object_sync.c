/*-------------------------------------------------------------------------
 * run_large_object_sync.c
 *	  Bring a destination's large objects up to date at its cutover.
 *
 * No stream carries changes of large objects, so they are compared by digest, and those that differ
 * are copied again.  The target may have objects of its own, under any OID.  So a destination's
 * load lists the objects that it brought in a table on the target, the record, and only those are
 * replaced or unlinked.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "apply/apply.h"
#include "base/text.h"
#include "copy/copy.h"
#include "copy/large_objects.h"
#include "copy/markers.h"
#include "copy/options.h"
#include "copy/target_tables.h"
#include "node/snapshot.h"

/*
 * Create the record of the large objects that a destination's load has copied, from the job's
 * markers.  Call this in the load's last transaction on "target".  "token" is the destination's.
 */
void
large_object_sync_record_load(const Job *job, Remote *target, const char *token)
{
	if (!job->preflight->selection->whole ||
		copy_skips_large_objects(job->preflight, job->options))
		return;
	(void) remote_exec(target, psprintf("DROP TABLE IF EXISTS " OBJECTS_TABLE ";"
										"CREATE TABLE " OBJECTS_TABLE " (oid oid PRIMARY KEY);"
										"INSERT INTO " OBJECTS_TABLE
										" SELECT DISTINCT unnest(large_objects) FROM %s",
										token, token, token, marker_table_name(job)));
}

/*
 * Return the name of a destination's record, or NULL if it has none.  A destination that was added
 * without a copy has none, and a table of that name which another role made is not trusted.
 */
static char *
find_record(Remote *target, const char *token)
{
	char *record = psprintf(OBJECTS_TABLE, token);

	if (PQntuples(remote_query(target,
							   "SELECT FROM pg_class"
							   " WHERE oid = to_regclass($1)"
							   "  AND pg_has_role(relowner, current_user, 'MEMBER')",
							   1, record)) == 0)
		return NULL;
	return record;
}

/*
 * Give the destination that leads back from "from" to "to" the record of the one that led there, if
 * that has one.  What has been copied one way may then be replaced or unlinked the other way.
 */
void
large_object_sync_copy_record(Remote *from, const char *from_token, Remote *to,
							  const char *to_token)
{
	char *record = find_record(from, from_token);
	char *copy = psprintf(OBJECTS_TABLE, to_token);
	int64 last = InvalidOid;

	if (record == NULL)
		return;
	(void) remote_exec(to, psprintf("CREATE TABLE %s (oid oid PRIMARY KEY)", copy));
	for (;;)
	{
		PGresult *batch =
			remote_query(from,
						 psprintf("SELECT array_agg(oid), max(oid) FROM (SELECT oid FROM %s"
								  " WHERE oid > $1::oid ORDER BY oid LIMIT $2::int) t",
								  record),
						 2, int_text(last), int_text(OBJECTS_PER_TRANSACTION));

		if (PQgetisnull(batch, 0, 0))
			return;
		last = remote_int(batch, 0, 1);
		(void) remote_query(to, psprintf("INSERT INTO %s SELECT unnest($1::oid[])", copy), 1,
							PQgetvalue(batch, 0, 0));
	}
}

/*
 * Return the next batch of a node's large objects after *last, as an array literal, and advance
 * *last.  Return NULL if there are no more.
 */
static char *
next_objects(Remote *remote, Oid *last)
{
	PGresult *result = remote_query(remote,
									"SELECT array_agg(oid), max(oid) FROM (SELECT oid"
									"  FROM pg_largeobject_metadata"
									" WHERE oid > $1::oid ORDER BY oid LIMIT $2::int) t",
									2, int_text(*last), int_text(OBJECTS_PER_TRANSACTION));

	*last = remote_int(result, 0, 1);
	return remote_text(result, 0, 0);
}

/* Return those of the OIDs that are in the record. */
static List *
recorded_among(const LargeObjectSync *sync, List *oids)
{
	List *recorded = NIL;
	PGresult *result;

	if (sync->record == NULL || oids == NIL)
		return NIL;
	result = remote_query(sync->sides->target,
						  psprintf("SELECT oid FROM %s WHERE oid = ANY ($1::oid[])", sync->record),
						  1, array_of_oids(oids));
	for (int row = 0; row < PQntuples(result); row++)
		recorded = lappend_oid(recorded, remote_int(result, row, 0));
	return recorded;
}

/*
 * Of the source's objects in the array "oids", add those that the target lacks to *missing, and
 * those that differ there to *changed.  Both nodes compute their digests at the same time.
 */
static void
compare_objects(const LargeObjectSync *sync, const char *oids, List **missing, List **changed)
{
	const char *params[] = {bool_text(sync->owners), oids};
	char *sql = large_objects_digest_sql();
	PGresult *ours;
	PGresult *theirs;
	int match = 0;

	remote_send_query(sync->sides->source, sql, lengthof(params), params);
	theirs = remote_query_array(sync->sides->target, sql, lengthof(params), params);
	ours = remote_finish(sync->sides->source);
	for (int row = 0; row < PQntuples(ours); row++)
	{
		int64 oid = remote_int(ours, row, 0);

		if (match == PQntuples(theirs) || remote_int(theirs, match, 0) != oid)
			*missing = lappend_oid(*missing, oid);
		else if (strcmp(PQgetvalue(ours, row, 1), PQgetvalue(theirs, match++, 1)) != 0)
			*changed = lappend_oid(*changed, oid);
	}
}

/* Raise the error for an object of the target's own under an OID that the source uses. */
static void
refuse_to_replace(const LargeObjectSync *sync, Oid oid)
{
	ereport(ERROR,
			(errcode(ERRCODE_DUPLICATE_OBJECT),
			 errmsg("cannot cut over: large object %u on node \"%s\" is not the source's", oid,
					sync->sides->target->node->name),
			 errdetail("The source has another object under that OID, "
					   "and the target's is not known to be a copy of it."),
			 errhint("Give it another OID there, or remove it with lo_unlink(), and call again. "
					 "The stream goes on.")));
}

/*
 * Fill in sync->to_copy, or raise an error if a differing object on the target is the target's own.
 * Without a record, it counts as a copy only if the target has no other rows that could use it.
 */
static void
find_objects_to_copy(LargeObjectSync *sync, MemoryContext scratch)
{
	MemoryContext caller = CurrentMemoryContext;
	bool all_copied = sync->record == NULL && !copy_target_has_other_rows(sync->sides);
	Oid last = InvalidOid;
	char *oids;

	do
	{
		List *missing = NIL;
		List *changed = NIL;
		List *unrecorded;

		MemoryContextReset(scratch);
		MemoryContextSwitchTo(scratch);
		sync->between_steps(sync->arg);
		snapshot_begin(sync->sides->source);
		if ((oids = next_objects(sync->sides->source, &last)) != NULL)
			compare_objects(sync, oids, &missing, &changed);
		(void) remote_exec(sync->sides->source, "COMMIT");
		unrecorded = all_copied ? NIL : list_difference_oid(changed, recorded_among(sync, changed));
		if (unrecorded != NIL)
			refuse_to_replace(sync, linitial_oid(unrecorded));
		MemoryContextSwitchTo(caller);
		sync->to_copy = list_concat(list_concat(sync->to_copy, missing), changed);
	} while (oids != NULL);
}

/*
 * Fill in sync->to_unlink with the recorded objects that the source no longer has.  Return how many
 * other objects only the target has; those are kept.
 */
static int64
find_objects_to_unlink(LargeObjectSync *sync, MemoryContext scratch)
{
	MemoryContext caller = MemoryContextSwitchTo(scratch);
	Oid last = InvalidOid;
	int64 kept = 0;

	for (char *oids; (oids = next_objects(sync->sides->target, &last)) != NULL;
		 MemoryContextReset(scratch))
	{
		PGresult *result = remote_query(sync->sides->source,
										"SELECT oid FROM unnest($1::oid[]) w(oid) WHERE NOT EXISTS"
										" (SELECT FROM pg_largeobject_metadata m"
										"  WHERE m.oid = w.oid)",
										1, oids);
		List *extra = NIL;
		List *recorded;

		sync->between_steps(sync->arg);
		for (int row = 0; row < PQntuples(result); row++)
			extra = lappend_oid(extra, remote_int(result, row, 0));
		recorded = recorded_among(sync, extra);
		kept += list_length(extra) - list_length(recorded);
		MemoryContextSwitchTo(caller);
		sync->to_unlink = list_concat(sync->to_unlink, recorded);
		MemoryContextSwitchTo(scratch);
	}
	MemoryContextSwitchTo(caller);
	return kept;
}

/*
 * Find out which objects to copy and to unlink, or raise an error if one of the target's own would
 * have to be replaced.  This writes nothing, but may add a warning to the findings.  The source's
 * connection must not be in a transaction.
 */
void
large_object_sync_prepare(LargeObjectSync *sync)
{
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem large objects",
												  ALLOCSET_DEFAULT_SIZES);
	int64 kept;

	sync->record = find_record(sync->sides->target, sync->token);
	find_objects_to_copy(sync, scratch);
	kept = find_objects_to_unlink(sync, scratch);
	MemoryContextDelete(scratch);
	if (kept > 0)
		large_objects_warn_of_extra(sync->sides, kept);
}

/* Unlink the objects in an array literal on the target, and remove them from the record. */
static void
unlink_objects(const LargeObjectSync *sync, const char *oids)
{
	(void) remote_query(sync->sides->target, UNLINK_SQL, 1, oids);
	if (sync->record != NULL)
		(void) remote_query(sync->sides->target,
							psprintf("DELETE FROM %s WHERE oid = ANY ($1::oid[])", sync->record), 1,
							oids);
}

/* Copy the objects in an array literal, in place of any that the target has, and record them. */
static void
replace_objects(const LargeObjectSync *sync, const char *oids)
{
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem large objects",
												  ALLOCSET_DEFAULT_SIZES);
	Remote *source = sync->sides->source;
	Remote *target = sync->sides->target;
	MemoryContext caller;
	PGresult *objects;

	unlink_objects(sync, oids);
	snapshot_begin(source);
	objects = large_objects_open(source, psprintf("oid = ANY ('%s'::oid[])", oids), sync->owners);
	large_objects_create(target, remote_text(objects, 0, 0), sync->owners);
	if (sync->record != NULL)
		(void) remote_query(target,
							psprintf("INSERT INTO %s SELECT unnest($1::oid[])", sync->record), 1,
							remote_text(objects, 0, 0));
	caller = MemoryContextSwitchTo(scratch);
	for (; large_objects_copy_chunks(source, target) > 0; MemoryContextReset(scratch))
		sync->between_steps(sync->arg);
	MemoryContextSwitchTo(caller);
	(void) remote_exec(source, "COMMIT");
	(void) remote_exec(target, PQgetvalue(objects, 0, 1));
}

/* Call "step" for the OIDs in batches, and commit on the target after each batch but the last. */
static void
in_batches(const LargeObjectSync *sync, List *oids,
		   void (*step)(const LargeObjectSync *sync, const char *oids))
{
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem large objects",
												  ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(scratch);

	for (int first = 0; first < list_length(oids); first += OBJECTS_PER_TRANSACTION)
	{
		List *batch = NIL;

		for (int i = first; i < Min(first + OBJECTS_PER_TRANSACTION, list_length(oids)); i++)
			batch = lappend_oid(batch, list_nth_oid(oids, i));
		sync->between_steps(sync->arg);
		if (first > 0)
			(void) remote_exec(sync->sides->target, "COMMIT AND CHAIN");
		step(sync, array_of_oids(batch));
		MemoryContextReset(scratch);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
}

/*
 * Make the changes that large_object_sync_prepare() found.
 *
 * The target must be in a transaction, which the caller commits.  It is committed on the way, and
 * begun again, only if it would otherwise hold too many locks.
 */
void
large_object_sync_apply(LargeObjectSync *sync)
{
	in_batches(sync, sync->to_copy, replace_objects);
	in_batches(sync, sync->to_unlink, unlink_objects);
}

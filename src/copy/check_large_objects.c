/*-------------------------------------------------------------------------
 * check_large_objects.c
 *	  Check that the source's large objects can be copied.
 *
 * They keep their OIDs, so they must not collide with the target's own.  The query that checks the
 * source's objects also divides them into the ranges that become tasks.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "base/text.h"
#include "copy/check.h"
#include "copy/large_objects.h"
#include "copy/options.h"

#define OBJECTS_PER_TASK CppAsString2(OBJECTS_PER_TRANSACTION)
#define OIDS_PER_FETCH "10000"

/*
 * The next batch of the target's objects after the OID $1, with its last OID and its size.  If $2,
 * only objects that the role may not unlink count.
 */
static const char target_objects_sql[] =
	"SELECT array_agg(oid), max(oid), count(*) FROM (SELECT oid FROM pg_largeobject_metadata"
	" WHERE oid > $1::oid AND (NOT $2 OR NOT (pg_has_role(lomowner, 'USAGE')"
	"  OR current_setting('lo_compat_privileges')::bool))"
	" ORDER BY oid LIMIT " OIDS_PER_FETCH ") t";

/*
 * Return how many of the target's large objects the source lacks, and set *collision to an OID that
 * both nodes use, or to NULL.  If "of_others" is set, consider only the objects that the role may
 * not unlink.
 */
static int64
count_extra_objects(Preflight *preflight, bool of_others, char **collision)
{
	MemoryContext caller = CurrentMemoryContext;
	MemoryContext scratch = AllocSetContextCreate(caller, "pg_tandem large objects",
												  ALLOCSET_DEFAULT_SIZES);
	char *after = "0";
	int64 extra = 0;

	*collision = NULL;
	while (after != NULL)
	{
		PGresult *theirs;
		PGresult *common;

		MemoryContextSwitchTo(scratch);
		theirs = remote_query(preflight->target, target_objects_sql, 2, after,
							  bool_text(of_others));
		common = remote_query(preflight->source,
							  "SELECT min(oid), count(*) FROM pg_largeobject_metadata"
							  " WHERE oid = ANY ($1::oid[])",
							  1, remote_text(theirs, 0, 0));
		MemoryContextSwitchTo(caller);
		after = remote_text(theirs, 0, 1);
		extra += remote_int(theirs, 0, 2) - remote_int(common, 0, 1);
		if (*collision == NULL)
			*collision = remote_text(common, 0, 0);
		MemoryContextReset(scratch);
	}
	MemoryContextDelete(scratch);
	return extra;
}

/*
 * Given the first OID of each range, return a condition for each.  Together the conditions cover
 * all OIDs, so that a resumed job also finds objects that were created since.
 */
static List *
range_predicates(List *starts)
{
	List *ranges = NIL;

	for (int i = 0; i < list_length(starts); i++)
	{
		char *range = psprintf("oid >= '%s'", i == 0 ? "0" : (char *) list_nth(starts, i));

		if (i + 1 < list_length(starts))
			range = psprintf("%s AND oid < '%s'", range, (char *) list_nth(starts, i + 1));
		ranges = lappend(ranges, range);
	}
	return ranges;
}

/*
 * Add findings for the target's own objects.  One under an OID that the source uses is an error,
 * unless the copy truncates and the role may unlink it.
 */
static void
check_collisions(CopyPlan *plan)
{
	Preflight *preflight = plan->preflight;
	char *oid;
	int64 extra = count_extra_objects(preflight, false, &oid);

	if (extra > 0 && plan->if_exists != IF_EXISTS_APPEND)
		large_objects_warn_of_extra(preflight, extra);
	if (oid != NULL && !copy_empties(plan->options))
		preflight_add_error(preflight, ERRCODE_DUPLICATE_OBJECT, psprintf("large object %s", oid),
							psprintf("large object %s already exists on node \"%s\"",
									 oid, preflight->target->node->name),
							"Pass if_exists => 'truncate' to replace it, "
							"or name the tables to copy without large objects.");
	else if (oid != NULL)
	{
		(void) count_extra_objects(preflight, true, &oid);
		if (oid != NULL)
			preflight_add_error(preflight, ERRCODE_INSUFFICIENT_PRIVILEGE,
								psprintf("large object %s", oid),
								psprintf("large object %s on node \"%s\" may not be replaced", oid,
										 preflight->target->node->name),
								"Make the role a member of its owner, or name the tables to copy "
								"without large objects.");
	}
}

/* The first OID of each range, the total size, and an object that the role may not read. */
static const char source_objects_sql[] =
	"SELECT array_agg(oid ORDER BY oid) FILTER (WHERE position % " OBJECTS_PER_TASK " = 1),"
	"  pg_relation_size('pg_largeobject'),"
	"  min(oid) FILTER (WHERE NOT pg_has_role(lomowner, 'USAGE') AND NOT EXISTS ("
	"   SELECT FROM aclexplode(lomacl) WHERE privilege_type = 'SELECT'"
	"    AND (grantee = 0 OR pg_has_role(grantee, 'USAGE'))))"
	" FROM (SELECT *, row_number() OVER (ORDER BY oid) AS position FROM pg_largeobject_metadata) m";

/*
 * Add findings for the large objects, and set plan->object_ranges and plan->object_bytes if they
 * are to be copied.  Only a copy of the whole database takes them.
 */
void
copy_check_large_objects(CopyPlan *plan)
{
	Preflight *preflight = plan->preflight;
	PGresult *result;
	char *oid;

	if (plan->without_large_objects)
		return;
	if (!preflight->selection->whole)
	{
		if (PQntuples(remote_exec(preflight->source,
								  "SELECT FROM pg_largeobject_metadata LIMIT 1")) > 0)
			preflight_add_warning(preflight, "large objects",
								  "large objects are left out: they belong to no table",
								  "They are copied with the whole database.");
		return;
	}

	result = remote_exec(preflight->source, source_objects_sql);
	plan->object_ranges = range_predicates(array_parse(remote_text(result, 0, 0)));
	plan->object_bytes = remote_int(result, 0, 1);

	if ((oid = remote_text(result, 0, 2)) != NULL)
		preflight_add_error(preflight, ERRCODE_INSUFFICIENT_PRIVILEGE,
							psprintf("large object %s", oid),
							psprintf("large object %s on node \"%s\" may not be read", oid,
									 preflight->source->node->name),
							"Grant SELECT on the large objects, "
							"or name the tables to copy without them.");

	check_collisions(plan);
}

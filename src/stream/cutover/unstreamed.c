/*-------------------------------------------------------------------------
 * unstreamed.c
 *	  Give the target what no stream carries, but for the sequences.
 *
 * That is unlogged tables, the tables of extensions, large objects and materialized
 * views.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "copy/copy.h"
#include "node/default_settings.h"
#include "stream/cutover/internal.h"

/*
 * A transaction keeps the locks of each refresh, on the view, its indexes and all that it reads.
 * So we commit after this many, in order not to fill the target's lock table.
 */
#define VIEWS_PER_TRANSACTION 50

/*
 * The source's populated materialized views, each after those that it reads.  If $2 is false, only
 * those are listed that directly or indirectly read one of the tables in $1 or $3.
 */
static const char materialized_views_sql[] =
	"WITH RECURSIVE uses AS (SELECT DISTINCT ev_class AS reader, refobjid AS relid"
	"  FROM pg_rewrite r"
	"   JOIN pg_depend ON (classid, objid, refclassid) = (r.tableoid, r.oid, 'pg_class'::regclass)"
	"  WHERE refobjid <> ev_class AND ev_type = '1'),"
	" above(oid, depth, ours) AS (SELECT oid, 0, oid = ANY ($1::oid[] || $3::oid[])"
	"   FROM pg_class WHERE relkind IN ('r', 'p', 'm')"
	"  UNION SELECT reader, depth + 1, ours FROM uses JOIN above ON relid = oid WHERE depth < 100)"
	" SELECT oid::regclass FROM above JOIN pg_class USING (oid)"
	" WHERE relkind = 'm' AND relispopulated"
	" GROUP BY oid HAVING $2 OR bool_or(ours) ORDER BY max(depth), oid";

/* A callback for long steps, which raises an error if the locks of a Cutover are lost. */
void
cutover_check_locks(void *arg)
{
	share_locks_check(&((Cutover *) arg)->locks);
}

/*
 * Refresh the target's materialized views that read the stream's tables, or all of them if the
 * stream has the whole database.  The target must be in a transaction.  That is committed and
 * chained on the way only if there are many views.
 */
static void
refresh_views(Cutover *cutover)
{
	Preflight *preflight = &cutover->preflight;
	Selection *selection = preflight->selection;
	Remote *target = preflight->target;
	PGresult *views = remote_query(preflight->source, materialized_views_sql,
								   3, tables_oid_array(selection->tables),
								   bool_text(selection->whole), array_of_oids(selection->parents));

	for (int row = 0; row < PQntuples(views); row++)
	{
		const char *name = PQgetvalue(views, row, 0);
		PGresult *found = remote_query(
			target,
			"SELECT oid::regclass FROM pg_class WHERE oid = to_regclass($1) AND relkind = 'm'",
			1, name);

		if (row > 0 && row % VIEWS_PER_TRANSACTION == 0)
			(void) remote_exec(target, "COMMIT AND CHAIN");

		/* The view's query is the user's, so it runs under the node's own settings. */
		if (PQntuples(found) > 0)
			share_locks_run(&cutover->locks, target,
							psprintf("%s; REFRESH MATERIALIZED VIEW %s; ANALYZE %s; %s",
									 default_settings_sql(target, KEEP_NOTHING),
									 PQgetvalue(found, 0, 0), PQgetvalue(found, 0, 0),
									 pinned_settings_sql(target)));
	}
}

/*
 * Copy it all.  The target is left in a transaction, with the last of the large objects and the
 * views, which the caller commits.
 */
void
cutover_copy_unstreamed(Cutover *cutover)
{
	Preflight *preflight = &cutover->preflight;
	LargeObjectSync objects = {.sides = preflight,
							   .token = cutover->destination->token,
							   .owners = cutover->destination->owners,
							   .between_steps = cutover_check_locks,
							   .arg = cutover};

	/* No router can say which node a large object is for, so a routed node gets none. */
	if (preflight->selection->whole && preflight->routing == NULL)
		large_object_sync_prepare(&objects);

	/* Materialized views may read any of the rest, so they come last. */
	cutover_repair_unstreamed(cutover);
	(void) remote_exec(preflight->target, "BEGIN");
	large_object_sync_apply(&objects);
	refresh_views(cutover);
}

/*-------------------------------------------------------------------------
 * key_partners.c
 *	  Keep together the tables that a target's foreign keys tie to each other.
 *
 * Without the replica role, a target checks its keys for our rows too.  A table that waits for a
 * resync falls behind, and a key would then refuse the changes of the table at its other end.  So
 * all tables that keys connect with it, its "partners", wait too, and are resynced with it.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/sorted.h"
#include "base/text.h"
#include "stream/job/internal.h"

/* A key of a partitioned table has a row for each partition at either end, so those are reached. */
static const char partners_sql[] =
	"WITH RECURSIVE tied(oid) AS (SELECT to_regclass(unnest($1::text[]))::oid"
	" UNION SELECT other FROM tied JOIN (SELECT conrelid, confrelid FROM pg_constraint"
	"   WHERE contype = 'f' UNION ALL SELECT confrelid, conrelid FROM pg_constraint"
	"   WHERE contype = 'f') k(oid, other) USING (oid))"
	" SELECT nspname, relname FROM tied JOIN pg_class USING (oid)"
	"  JOIN pg_namespace n ON n.oid = relnamespace";

/*
 * Return the states of the followed tables that are partners of the named ones.  A shared table
 * cannot be resynced, and so does not count.  The destination must not be routed.
 */
List *
key_partners_find(Remote *target, const ApplyProgress *progress, List *names)
{
	List *partners = NIL;
	List *states = NIL;
	List *shared;
	PGresult *result;
	ListCell *cell;

	if (target->replica_role || names == NIL)
		return NIL;
	result = remote_query(target, partners_sql, 1, array_of_texts(names));
	for (int row = 0; row < PQntuples(result); row++)
		partners = lappend(partners,
						   canonical_name(PQgetvalue(result, row, 0), PQgetvalue(result, row, 1)));
	shared = shared_tables_exist() ? shared_tables_among(target, partners) : NIL;
	foreach(cell, partners)
	{
		TableState *state = apply_progress_find_table(progress, lfirst(cell));

		if (state != NULL && state->followed && !sorted_has_text(shared, state->name))
			states = lappend(states, state);
	}
	return states;
}

/*
 * Stop following the partners of the tables that are about to be resynced.  "published" has a
 * TableState for each table of the stream's publication.
 */
void
key_partners_unfollow(Remote *target, ApplyProgress *progress, List *shapes, List *published)
{
	List *waiting = NIL;
	List *partners;
	ListCell *cell;

	foreach(cell, target->replica_role ? NIL : published)
	{
		Oid table = ((TableState *) lfirst(cell))->source_oid;
		const Shape *shape = shape_find(shapes, table);

		if (shape != NULL && shape->applied != 0 && !shape->is_held &&
			apply_progress_followed_table(progress, table) == NULL)
			waiting = lappend(waiting, shape_name(shape));
	}
	if ((partners = key_partners_find(target, progress, waiting)) == NIL)
		return;
	apply_progress_set_tables(target, progress->token, partners, false);
	foreach(cell, partners)
		((TableState *) lfirst(cell))->followed = false;
}

/*-------------------------------------------------------------------------
 * flag.c
 *	  Read and change the flag of a fence.
 *
 * No rollback undoes setval(), and others see it before it is on disk.  So all who use the flag
 * here hold a lock until they have committed.  Then none overtakes another, and none reports a
 * state that a crash of the node would take back.
 *
 * The host's record says that a fence is closed for as long as it may be.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "stream/fence/internal.h"

/* A flag that was restored without its value counts as lifted, as it does for the triggers. */
#define STATE_SQL "coalesce(pg_sequence_last_value(c.oid), 3)"

StaticAssertDecl(FENCE_LIFTED == 3, "STATE_SQL has the value of FENCE_LIFTED");

/*
 * Evaluate an expression on the flag "c" in one round trip, and return it as a state.  Returns
 * FENCE_ABSENT if the node has no such fence.
 */
static FenceState
with_flag(Remote *node, const char *token, const char *expression)
{
	PGresult *result = remote_exec(
		node, psprintf("SET TRANSACTION READ WRITE;"
					   " SELECT set_config('synchronous_commit', 'local', true)"
					   "  WHERE current_setting('synchronous_commit') = 'off';"
					   " SELECT pg_advisory_xact_lock(hashtext('pg_tandem fence'), hashtext('%s'));"
					   " SELECT %s" FROM_FLAG_SQL,
					   token, expression, token));

	return PQntuples(result) > 0 ? (FenceState) remote_int(result, 0, 0) : FENCE_ABSENT;
}

FenceState
fence_read_state(Remote *node, const char *token)
{
	return with_flag(node, token, STATE_SQL);
}

/*
 * Close an open fence, or raise an error if it is in any other state.  A statement that starts from
 * now on cannot write, but see fence_find_writers().
 */
void
fence_close(Remote *node, const char *token)
{
	FenceState was;

	fence_record_closed(token, node->node->name, true);
	was = with_flag(node, token,
					psprintf("CASE WHEN " STATE_SQL " <> %d THEN " STATE_SQL
							 " WHEN setval(c.oid, %d) IS NOT NULL THEN %d END",
							 FENCE_OPEN, FENCE_CLOSED, FENCE_OPEN));
	if (was == FENCE_OPEN)
		return;
	fence_record_closed(token, node->node->name, was == FENCE_CLOSED);
	ereport(ERROR,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 errmsg("cannot close the fence on node \"%s\"", node->node->name),
			 was == FENCE_CLOSED ? errdetail("It is closed already.")
								 : errdetail("Somebody has lifted or removed it."),
			 errhint("Call again.")));
}

/* Open a fence for good, whatever its state.  It is no error if the node has no such fence. */
void
fence_lift(Remote *node, const char *token)
{
	(void) with_flag(node, token, psprintf("setval(c.oid, %d)", FENCE_LIFTED));
	fence_record_closed(token, node->node->name, false);
}

/* Put the flag in any state.  Only fence_install() does that, to start a fence over. */
void
fence_reset_flag(Remote *node, const char *token, FenceState state)
{
	(void) with_flag(node, token, psprintf("setval(c.oid, %d)", state));
}

/*
 * Wait until all that the node has committed is durable.  Only a transaction that writes waits for
 * the disk, so this sets the flag to the value that it has.
 */
void
fence_flush_commits(Remote *node, const char *token)
{
	(void) with_flag(node, token, "setval(c.oid, " STATE_SQL ")");
}

/* Return an InstalledFence for each fence of the node, whoever has made it. */
List *
fence_list_installed(Remote *node)
{
	PGresult *result = remote_exec(
		node, "SELECT right(relname, 32), pg_get_userbyid(relowner),"
			  " pg_get_userbyid(relowner) = current_user" FROM_FLAGS_SQL
			  " AND relname ~ '^" FENCE_PREFIX "[0-9a-f]{32}$' ORDER BY c.oid");
	List *fences = NIL;

	for (int row = 0; row < PQntuples(result); row++)
	{
		InstalledFence *fence = palloc(sizeof(InstalledFence));

		fence->token = remote_text(result, row, 0);
		fence->owner = remote_text(result, row, 1);
		fence->is_ours = remote_bool(result, row, 2);
		fences = lappend(fences, fence);
	}
	if (fences != NIL)
		meta_check_owner(node);
	return fences;
}

/* Does the node have any fence, in whatever state? */
bool
fence_exists(Remote *node)
{
	return fence_list_installed(node) != NIL;
}

/* Return the name of one of some tables that is behind a closed fence, or NULL.  One is ignored. */
char *
fence_find_closed_table(Remote *node, List *oids, const char *ignored_token)
{
	PGresult *result = remote_query(
		node,
		"SELECT min(tgrelid::regclass::text) FROM pg_trigger WHERE tgfoid = ANY (ARRAY("
		"  SELECT (SELECT oid FROM pg_proc WHERE (proname, pronamespace) = (relname, relnamespace)"
		"   LIMIT 1)" FROM_FLAGS_SQL " AND right(relname, 32) <> $2"
		"  AND CASE relkind WHEN 'S' THEN " STATE_SQL " END = $3::int))"
		" AND tgrelid = ANY ($1::oid[])",
		3, array_of_oids(oids), ignored_token, int_text(FENCE_CLOSED));

	return remote_text(result, 0, 0);
}

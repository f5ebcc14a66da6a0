/*-------------------------------------------------------------------------
 * take_over.c
 *	  Take tables out of the fences that a node has.
 *
 * A table that is to take writes again must be free of every earlier fence.  Those may have other
 * tables too, which must stay fenced throughout.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "stream/fence/internal.h"

/* The tables that are to be taken out. */
typedef struct Claim
{
	const char *token; /* under which the other fences keep its rules */
	const char *rules; /* an expression */
	char *selection;   /* see fence_selection_sql() */
} Claim;

/* Add the claim to a fence's rules, so that it never covers those tables again. */
static void
add_to_rules(Remote *node, const char *token, const Claim *claim)
{
	PGresult *rules = remote_exec(
		node, psprintf("SELECT " FENCE_RULES " || jsonb_build_object('%s', %s -> '%s')", token,
					   claim->token, claim->rules, claim->token));
	char *constant = psprintf("%s::jsonb", sql_literal(PQgetvalue(rules, 0, 0)));

	(void) remote_exec(
		node, psprintf(BEGIN_FENCING_SQL "%s COMMIT", fence_rules_function_sql(token, constant)));
}

/*
 * Drop a fence's triggers from the claimed tables, and its statement triggers from their ancestors.
 * The tables that it keeps below those get their row triggers first.
 */
static void
drop_claimed_triggers(Remote *node, const char *token, const Claim *claim)
{
	Alteration alteration = {
		.query = psprintf(
			"%s, above(oid) AS (TABLE selected"
			"  UNION SELECT inhparent FROM above JOIN pg_inherits ON inhrelid = oid)"
			" SELECT tgrelid, " DROP_TRIGGERS_SQL " FROM pg_trigger"
			" WHERE tgfoid = " FENCE_FUNCTION_SQL " AND (tgrelid IN (TABLE selected)"
			"  OR (tgrelid IN (SELECT DISTINCT oid FROM above) AND tgname = '" FENCE_PREFIX "%s'))"
			" GROUP BY 1",
			claim->selection, token, token),
		.exclusive = true,
		.patience_ms = FENCE_PATIENCE_MS};
	char *obstacle;

	fence_add_triggers(node, token, 0);
	if ((obstacle = fence_alter_tables(node, &alteration)) != NULL)
		ereport(ERROR,
				(errcode(ERRCODE_LOCK_NOT_AVAILABLE),
				 errmsg("could not take tables out of an earlier fence on node \"%s\"",
						node->node->name),
				 errdetail_internal("%s", obstacle),
				 errhint("Try again when the table has no long transactions. "
						 "If it is the calling one, COMMIT first.")));
	fence_flush_commits(node, token);
}

/* Take the claimed tables out of one fence, and remove it if it has no others. */
static void
take_out_of(Remote *node, const InstalledFence *fence, const Claim *claim)
{
	PGresult *tables = remote_exec(
		node, psprintf("%s SELECT bool_or(tgrelid IN (TABLE selected)),"
					   "  bool_or(relkind = 'r' AND tgrelid NOT IN (TABLE selected))"
					   " FROM pg_trigger JOIN pg_class c ON c.oid = tgrelid"
					   " WHERE tgfoid = " FENCE_FUNCTION_SQL,
					   claim->selection, fence->token));
	bool has_claimed = remote_bool(tables, 0, 0);
	bool has_others = remote_bool(tables, 0, 1);
	bool is_lifted = fence_read_state(node, fence->token) == FENCE_LIFTED;

	if (is_lifted ? fence->is_ours : has_claimed && !has_others)
		fence_remove(node, fence->token);
	else if (fence->is_ours)
	{
		add_to_rules(node, fence->token, claim);
		if (has_claimed)
			drop_claimed_triggers(node, fence->token, claim);
	}
	else if (has_claimed && !is_lifted)
		ereport(ERROR,
				(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				 errmsg("cannot take tables out of a fence of role \"%s\" on node \"%s\"",
						fence->owner, node->node->name),
				 errdetail("That fence has other tables too, which must stay fenced."),
				 errhint("Give the node that role as its user, with tandem.alter_node().")));
}

static void
take_out_of_all(Remote *node, const char *token, const char *rules)
{
	Claim claim = {token, rules, fence_selection_sql(token, rules, NULL)};
	ListCell *cell;

	foreach(cell, fence_list_installed(node))
		if (strcmp(((InstalledFence *) lfirst(cell))->token, token) != 0)
			take_out_of(node, lfirst(cell), &claim);
}

/*
 * Take the tables of one of our fences out of all others, and remove those that have none left.
 * Lifting that one then lets the tables be written.
 */
void
fence_take_over(Remote *node, const char *token)
{
	take_out_of_all(node, token, psprintf(FENCE_RULES, token));
}

/* Take the tables that some patterns select out of all fences, so that they can be written. */
void
fence_release_tables(Remote *node, List *tables, List *exclude)
{
	char *token = fence_new_token();

	take_out_of_all(node, token, fence_rules(node, token, tables, exclude));
}

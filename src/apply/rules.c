/*-------------------------------------------------------------------------
 * rules.c
 *	  Find the rule for a collision or an error, and tell the kinds of error apart.
 *
 * This file only chooses a rule.  collision.c carries out those for collisions.
 * Of those for errors, row_apply.c carries out skip_change, and
 * stream/worker/retry.c the others.  The first rule that matches is chosen, so
 * their precedence is the order that fetch_rules() in stream/worker gives them.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "apply/apply_internal.h"
#include "base/text.h"

const char *const change_kind_names[] = {"insert", "update", "delete", "truncate", NULL};
const char *const collision_names[] = {"duplicate_insert", "missing_update", "missing_delete",
									   NULL};
const char *const rule_action_names[] = {"stop", "retry", "skip_change", "skip_transaction",
										 "error", "overwrite", "insert", "skip", NULL};

/*
 * Does a rule hold for a table?  One for a partitioned or inherited table holds for its whole tree.
 * "table" is NULL for a failure that no one table caused, and only rules for all tables cover that.
 */
static bool
rule_covers(const ApplyRule *rule, const ChangeTable *table)
{
	/* Around a rename, the name may be another table's. */
	if (OidIsValid(rule->table_oid) && table != NULL && table->tree_oids != NIL)
		return list_member_oid(table->tree_oids, rule->table_oid);
	return rule->table_name == NULL ||
		   (table != NULL && list_has_text(table->self_and_ancestors, rule->table_name));
}

/* Return the action of the first rule that matches a collision.  Without one, it is an error. */
RuleAction
rule_for_collision(List *rules, const ChangeTable *table, Collision collision)
{
	ListCell *cell;

	foreach(cell, rules)
	{
		const ApplyRule *rule = lfirst(cell);

		if (strcmp(rule->event, collision_names[collision]) == 0 && rule_covers(rule, table))
			return rule->action;
	}
	return ACTION_ERROR;
}

/* Return the first rule that matches a failure.  Without one, the destination stops. */
const ApplyRule *
rule_for_error(List *rules, const ApplyFailure *failure)
{
	static const ApplyRule stop = {.event = "", .action = ACTION_STOP};
	const char *sqlstate = unpack_sql_state(failure->sqlstate);
	ListCell *cell;

	foreach(cell, rules)
	{
		const ApplyRule *rule = lfirst(cell);
		bool is_for_errors = rule->action < ACTION_ERROR;

		if (is_for_errors && strncmp(sqlstate, rule->event, strlen(rule->event)) == 0 &&
			rule_covers(rule, failure->table))
			return rule;
	}
	return &stop;
}

/* Make a failure, with copies of its texts.  "hint" may be NULL. */
ApplyFailure *
apply_failure_make(int sqlstate, const char *message, const char *hint)
{
	ApplyFailure *failure = palloc0(sizeof(ApplyFailure));

	failure->sqlstate = sqlstate;
	failure->message = pstrdup(message);
	failure->hint = hint != NULL ? pstrdup(hint) : NULL;
	return failure;
}

/* Might the target take the same changes in smaller transactions? */
bool
sqlstate_is_size_limit(int sqlstate)
{
	return sqlstate == ERRCODE_OUT_OF_MEMORY || sqlstate == ERRCODE_PROGRAM_LIMIT_EXCEEDED;
}

/* Is the error no fault of the change, so that it is right to try again whatever the rules say? */
bool
sqlstate_is_retryable(int sqlstate)
{
	return sqlstate_is_transient(sqlstate) || sqlstate == ERRCODE_QUERY_CANCELED ||
		   sqlstate == ERRCODE_LOCK_NOT_AVAILABLE ||
		   (ERRCODE_TO_CATEGORY(sqlstate) == ERRCODE_INSUFFICIENT_RESOURCES &&
			!sqlstate_is_size_limit(sqlstate));
}

/*-------------------------------------------------------------------------
 * rules.c
 *	  Find the rule for a collision or an error.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "apply/apply.h"
#include "base/text.h"

const char *const change_kind_names[] = {"insert", "update", "delete", "truncate", NULL};
const char *const collision_names[] = {"duplicate_insert", "missing_update", "missing_delete", NULL};
const char *const rule_action_names[] = {"stop", "retry", "skip_change", "skip_transaction", "error", "overwrite", "insert", "skip", NULL};

/* A rule for a partitioned or inherited table holds for its whole tree. */
static bool
covers(const ApplyRule *rule, const ChangeTable *table)
{
	return rule->table_name == NULL || (table != NULL && list_has_text(table->self_and_ancestors, rule->table_name));
}

RuleAction
rule_for_collision(List *rules, const ChangeTable *table, Collision collision)
{
	ListCell *cell;

	foreach(cell, rules)
	{
		const ApplyRule *rule = lfirst(cell);

		if (strcmp(rule->event, collision_names[collision]) == 0 && covers(rule, table))
			return rule->action;
	}
	return ACTION_ERROR;
}

const ApplyRule *
rule_for_error(List *rules, const ApplyFailure *failure)
{
	static const ApplyRule stop = {.event = "", .action = ACTION_STOP};
	const char *code = unpack_sql_state(failure->sqlstate);
	ListCell *cell;

	foreach(cell, rules)
	{
		const ApplyRule *rule = lfirst(cell);

		if (rule->action < ACTION_ERROR && strncmp(code, rule->event, strlen(rule->event)) == 0 && covers(rule, failure->table))
			return rule;
	}
	return &stop;
}

/* Might the target take the same changes in smaller transactions? */
bool
sqlstate_is_size_limit(int sqlstate)
{
	return sqlstate == ERRCODE_OUT_OF_MEMORY || sqlstate == ERRCODE_PROGRAM_LIMIT_EXCEEDED;
}

/* Is it no fault of the change, so that trying again is right whatever the rules say? */
bool
sqlstate_is_retryable(int sqlstate)
{
	return sqlstate_is_transient(sqlstate) || sqlstate == ERRCODE_QUERY_CANCELED || sqlstate == ERRCODE_LOCK_NOT_AVAILABLE ||
		   (ERRCODE_TO_CATEGORY(sqlstate) == ERRCODE_INSUFFICIENT_RESOURCES && !sqlstate_is_size_limit(sqlstate));
}

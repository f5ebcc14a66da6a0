/*-------------------------------------------------------------------------
 * check_by_trial.c
 *	  Try out on the target those parts of the schema that it might refuse.
 *
 * Some objects require a superuser, or a library, a locale or a file on the server.  No system
 * catalog tells whether they can be created: a managed service lets its administrator create some
 * kinds and not others.  So we create them, with what they depend on, in a transaction that is
 * rolled back.  The same goes for a partition that might overlap one of the target's own.  Most
 * schemas have no such object, and then nothing is tried.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_class.h"
#include "catalog/pg_event_trigger.h"
#include "catalog/pg_foreign_data_wrapper.h"
#include "miscadmin.h"

#include "base/sorted.h"
#include "base/text.h"
#include "copy/check.h"

/*
 * The positions of those among the objects $1 and $2 that are worth trying, for a superuser if $3
 * and else for any other role.  One object stands for all that would be refused for the same
 * reason.
 */
static const char objects_to_try_sql[] =
	"WITH w AS (SELECT *, catalog::regclass::text AS kind"
	"  FROM unnest($1::oid[], $2::oid[]) WITH ORDINALITY w(catalog, oid, position)),"
	" routines AS (SELECT position, p.* FROM w JOIN pg_proc p USING (oid) WHERE kind = 'pg_proc'),"
	" reasons(position, reason, for_all) AS ("
	"  SELECT position, position::text, true FROM w"
	"   WHERE kind IN ('pg_event_trigger', 'pg_foreign_data_wrapper', 'pg_collation', 'pg_ts_dict')"
	"  UNION ALL SELECT position, position::text, false FROM w"
	"   WHERE kind IN ('pg_extension', 'pg_cast', 'pg_transform', 'pg_language',"
	"    'pg_foreign_server')"
	"  UNION ALL SELECT position, kind, false FROM w"
	"   WHERE kind IN ('pg_opclass', 'pg_opfamily', 'pg_am', 'pg_ts_parser', 'pg_ts_template')"
	"  UNION ALL SELECT position, kind, false FROM w JOIN pg_type USING (oid)"
	"   WHERE kind = 'pg_type' AND typtype = 'b'"
	"  UNION ALL SELECT position, 'server ' || ftserver, false"
	"   FROM w JOIN pg_foreign_table ON ftrelid = oid WHERE kind = 'pg_class'"
	"  UNION ALL SELECT position, 'library ' || probin, true FROM routines WHERE probin IS NOT NULL"
	"  UNION ALL SELECT position, 'language ' || lanname, false"
	"   FROM routines JOIN pg_language l ON l.oid = prolang"
	"   WHERE lanname NOT IN ('sql', 'plpgsql') AND prokind <> 'a'"
	"  UNION ALL SELECT position, 'aggregate', false FROM routines"
	"   JOIN pg_aggregate ON aggfnoid = oid"
	"   WHERE 'internal'::regtype IN (aggtranstype, aggmtranstype)"
	"  UNION ALL SELECT position, 'leakproof', false FROM routines WHERE proleakproof"
	"  UNION ALL SELECT position, 'support', false FROM routines WHERE prosupport::oid <> 0"
	"  UNION ALL SELECT position, 'setting ' || split_part(setting, '=', 1), false"
	"   FROM routines, unnest(proconfig) setting WHERE setting !~ '^search_path=')"
	" SELECT DISTINCT min(position) FROM reasons WHERE for_all OR NOT $3 GROUP BY reason"
	"  ORDER BY 1";

/*
 * Return the entries to be created that the target might refuse.  One security label stands for all
 * of them.
 */
static List *
objects_to_try(const CopyPlan *plan)
{
	const char *superuser = PQparameterStatus(plan->preflight->target->conn, "is_superuser");
	DumpEntry *security_label = NULL;
	List *objects = NIL;
	List *catalogs = NIL;
	List *oids = NIL;
	List *to_try = NIL;
	PGresult *result;
	ListCell *cell;

	foreach(cell, plan->entries)
	{
		DumpEntry *entry = lfirst(cell);

		if (!entry->create || entry->exists)
			continue;
		if (OidIsValid(entry->catalog))
		{
			objects = lappend(objects, entry);
			catalogs = lappend_oid(catalogs, entry->catalog);
			oids = lappend_oid(oids, entry->oid);
		}
		else if (security_label == NULL && entry_starts_with(entry, "SECURITY LABEL "))
			security_label = entry;
	}
	if (objects == NIL)
		return NIL;
	result = remote_query(plan->preflight->source, objects_to_try_sql, 3, array_of_oids(catalogs),
						  array_of_oids(oids), superuser != NULL ? superuser : "off");
	for (int row = 0; row < PQntuples(result); row++)
		to_try = lappend(to_try, list_nth(objects, remote_int(result, row, 0) - 1));
	return security_label != NULL ? lappend(to_try, security_label) : to_try;
}

/*
 * Each partition of the tables $1: its parent's position in $1, and a text that joins that position
 * with the partition's name and bound.
 */
static const char bounds_sql[] =
	"SELECT position, concat_ws(' ', position, relname, pg_get_expr(relpartbound, 0))"
	" FROM unnest($1::oid[]) WITH ORDINALITY w(parent, position)"
	" JOIN pg_inherits ON inhparent = parent JOIN pg_class c ON c.oid = inhrelid";

/* If an entry attaches a partition to a table that the target has, return that table; else NULL. */
static DumpEntry *
existing_parent(const DumpEntry *entry)
{
	ListCell *cell;

	if (!entry->create || !entry_attaches_partition(entry))
		return NULL;
	foreach(cell, entry->dependencies)
	{
		DumpEntry *table = lfirst(cell);

		if (table->exists && table->kind == RELKIND_PARTITIONED_TABLE)
			return table;
	}
	return NULL;
}

/*
 * Return the entries that attach a partition which might overlap an existing one.  That can only
 * happen under a parent that has, on the target, a partition which the source lacks or has with
 * another bound.
 */
static List *
attachments_to_try(const CopyPlan *plan)
{
	List *parents = NIL;
	List *our_oids = NIL;
	List *their_oids = NIL;
	List *bounds = NIL;
	List *differing = NIL;
	List *to_try = NIL;
	PGresult *result;
	ListCell *cell;

	foreach(cell, plan->entries)
	{
		DumpEntry *parent = existing_parent(lfirst(cell));

		if (parent == NULL || list_member_ptr(parents, parent))
			continue;
		parents = lappend(parents, parent);
		our_oids = lappend_oid(our_oids, parent->oid);
		their_oids = lappend_oid(their_oids, parent->target_oid);
	}
	if (parents == NIL)
		return NIL;
	result = remote_query(plan->preflight->source, bounds_sql, 1, array_of_oids(our_oids));
	for (int row = 0; row < PQntuples(result); row++)
		bounds = lappend(bounds, PQgetvalue(result, row, 1));
	bounds = sorted_texts(bounds);
	result = remote_query(plan->preflight->target, bounds_sql, 1, array_of_oids(their_oids));
	for (int row = 0; row < PQntuples(result); row++)
		if (!sorted_has_text(bounds, PQgetvalue(result, row, 1)))
			differing = list_append_unique_ptr(differing,
											   list_nth(parents, remote_int(result, row, 0) - 1));
	foreach(cell, plan->entries)
		if (list_member_ptr(differing, existing_parent(lfirst(cell))))
			to_try = lappend(to_try, lfirst(cell));
	return to_try;
}

/*
 * Add an entry to a list, with all that it needs and the target lacks.  The list stops growing at
 * ENTRIES_PER_TASK, so an entry may be tried without a dependency; see lacks_dependency().
 */
static List *
add_with_dependencies(List *entries, DumpEntry *entry)
{
	ListCell *cell;

	check_stack_depth();
	if (!entry->create || entry->exists || list_length(entries) >= ENTRIES_PER_TASK ||
		list_member_ptr(entries, entry))
		return entries;
	entries = lappend(entries, entry);
	foreach(cell, entry->dependencies)
		entries = add_with_dependencies(entries, lfirst(cell));
	return entries;
}

/*
 * Run some statements of an entry under a savepoint.  Return NULL if they succeed; otherwise roll
 * them back and return the failed result.  A transient error says nothing about the entry, and is
 * raised.
 */
static PGresult *
try_statements(Remote *target, const DumpEntry *entry, List *statements)
{
	StringInfoData sql;
	PGresult *result;

	initStringInfo(&sql);
	entry_append_sql(&sql, entry, statements);
	result = remote_try(target, psprintf("SAVEPOINT entry;\n%s RELEASE entry", sql.data));
	if (!remote_failed(result))
		return NULL;
	if (sqlstate_is_transient(remote_sqlstate(result)))
		remote_raise(target, result);
	(void) remote_exec(target, "ROLLBACK TO entry; RELEASE entry");
	return result;
}

/* Return the primary message of a failed result, in a form that is safe to show. */
static char *
message_of(const PGresult *failure)
{
	return sanitize_text(PQresultErrorField(failure, PG_DIAG_MESSAGE_PRIMARY));
}

/*
 * Try a refused event trigger or foreign-data wrapper again without its OWNER TO.  Only a superuser
 * can own one, and the source's owner may not be a superuser on the target.  If that works, remove
 * the statement from the entry, add a warning and return true.
 */
static bool
retry_without_owner(Preflight *preflight, DumpEntry *entry)
{
	const char *owner = entry_owner_role(entry);
	List *statements;

	if (owner == NULL || (entry->catalog != EventTriggerRelationId &&
						  entry->catalog != ForeignDataWrapperRelationId))
		return false;
	statements = list_delete_last(list_copy(entry->statements));
	if (try_statements(preflight->target, entry, statements) != NULL)
		return false;
	entry->statements = statements;
	preflight_add_warning(
		preflight, entry_label(entry),
		psprintf("the owner of %s is left out: role %s is no superuser on node \"%s\"",
				 entry_label(entry), owner, preflight->target->node->name),
		"It will belong to the node's user.");
	return true;
}

/*
 * Leave out an event trigger that the role may not create, and add a warning.  Nothing depends on
 * one but its comment, so the copy can go on without it.
 */
static void
leave_out_event_trigger(CopyPlan *plan, DumpEntry *trigger, const PGresult *failure)
{
	ListCell *cell;

	trigger->create = false;
	foreach(cell, plan->entries)
		if (list_member_ptr(((DumpEntry *) lfirst(cell))->dependencies, trigger))
			((DumpEntry *) lfirst(cell))->create = false;
	preflight_add_warning(plan->preflight, entry_label(trigger),
						  psprintf("%s is left out: %s", entry_label(trigger), message_of(failure)),
						  "Have a superuser create it on the target after the copy.");
}

/*
 * Does this error only mean that the entry needs something which was refused before it, or which
 * was not part of the trial?  An enum's label that a rehearsal has added cannot be used yet either.
 */
static bool
lacks_dependency(int sqlstate)
{
	return sqlstate == ERRCODE_UNDEFINED_OBJECT || sqlstate == ERRCODE_UNDEFINED_TABLE ||
		   sqlstate == ERRCODE_UNDEFINED_FUNCTION || sqlstate == ERRCODE_UNDEFINED_SCHEMA ||
		   sqlstate == ERRCODE_UNSAFE_NEW_ENUM_VALUE_USAGE;
}

/* Create one entry in the trial's transaction, and turn a refusal into a finding. */
static void
try_entry(CopyPlan *plan, DumpEntry *entry)
{
	Preflight *preflight = plan->preflight;
	PGresult *failure = try_statements(preflight->target, entry, entry->statements);
	bool denied;

	if (failure == NULL || lacks_dependency(remote_sqlstate(failure)))
		return;

	/*
	 * Only an overlap counts.  Rows in the default partition would fail the attachment too, but the
	 * copy may empty that first.
	 */
	if (existing_parent(entry) != NULL)
	{
		if (remote_sqlstate(failure) == ERRCODE_INVALID_OBJECT_DEFINITION)
			preflight_add_error(preflight, ERRCODE_INVALID_OBJECT_DEFINITION, entry_label(entry),
								psprintf("table %s on node \"%s\" cannot take a new partition: %s",
										 existing_parent(entry)->identity,
										 preflight->target->node->name, message_of(failure)),
								"Detach the partition that is in its way, exclude the new one, "
								"or copy the whole table with if_exists => 'replace'.");
		return;
	}

	/* An aggregate whose state is of type "internal" is denied with the second code. */
	denied = remote_sqlstate(failure) == ERRCODE_INSUFFICIENT_PRIVILEGE ||
			 remote_sqlstate(failure) == ERRCODE_INVALID_FUNCTION_DEFINITION;
	if (denied && retry_without_owner(preflight, entry))
		return;
	if (denied && entry->catalog == EventTriggerRelationId)
		leave_out_event_trigger(plan, entry, failure);
	else
		preflight_add_error(
			preflight, denied ? ERRCODE_INSUFFICIENT_PRIVILEGE : remote_sqlstate(failure),
			entry_label(entry),
			psprintf("%s cannot be created on node \"%s\": %s", entry_label(entry),
					 preflight->target->node->name, message_of(failure)),
			denied ? "Have a superuser create it there first, or select tables that do not need it."
				   : "Install what it needs on that server, or select tables that do not need it.");
}

/*
 * Try the entries that the target might refuse, and add findings for those that it does.
 *
 * This must be the last check of the schema, and the others must have found no error.  The target's
 * connection must be in no transaction, or in that of a rehearsal.
 */
void
copy_check_by_trial(CopyPlan *plan)
{
	Remote *target = plan->preflight->target;
	List *to_try = list_concat(objects_to_try(plan), attachments_to_try(plan));
	bool nested = PQtransactionStatus(target->conn) != PQTRANS_IDLE;
	ListCell *cell;

	/* To limit its locks, a transaction creates no more entries than a task would. */
	while (to_try != NIL)
	{
		List *entries = NIL;

		while (to_try != NIL && list_length(entries) < ENTRIES_PER_TASK / 2)
		{
			entries = add_with_dependencies(entries, linitial(to_try));
			to_try = list_delete_first(to_try);
		}
		(void) remote_exec(target, nested ? "SAVEPOINT trial" : "BEGIN");
		foreach(cell, plan->entries)
			if (((DumpEntry *) lfirst(cell))->create && list_member_ptr(entries, lfirst(cell)))
				try_entry(plan, lfirst(cell));
		(void) remote_exec(target, nested ? "ROLLBACK TO trial; RELEASE trial" : "ROLLBACK");
	}
}

/*-------------------------------------------------------------------------
 * rehearse.c
 *	  Try out on the target those parts of the schema that it may refuse.
 *
 * Some objects take a superuser, or a library, a locale or a file on the server.  No catalog tells
 * whether they can be made: a managed service lets its administrator create some, and not others.
 * So they are created with what they depend on, in a transaction that is rolled back, and so is a
 * partition that might overlap one of the target's own.  A schema that has none of them, as most,
 * sends the target nothing.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_class.h"
#include "catalog/pg_event_trigger.h"
#include "catalog/pg_foreign_data_wrapper.h"
#include "miscadmin.h"

#include "base/sorted.h"
#include "base/text.h"
#include "copy/copy.h"

/*
 * The positions of the objects $1 and $2 that are worth trying, for a superuser ($3) or any other
 * role.  One object stands for all that would be refused for the same reason.
 */
static const char doubtful_sql[] =
	"WITH w AS (SELECT *, catalog::regclass::text AS kind"
	"  FROM unnest($1::oid[], $2::oid[]) WITH ORDINALITY w(catalog, oid, position)),"
	" routines AS (SELECT position, p.* FROM w JOIN pg_proc p USING (oid) WHERE kind = 'pg_proc'),"
	" reasons(position, reason, for_all) AS ("
	"  SELECT position, position::text, true FROM w"
	"   WHERE kind IN ('pg_event_trigger', 'pg_foreign_data_wrapper', 'pg_collation', 'pg_ts_dict')"
	"  UNION ALL SELECT position, position::text, false FROM w"
	"   WHERE kind IN ('pg_extension', 'pg_cast', 'pg_transform', 'pg_language', "
	"'pg_foreign_server')"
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

static List *
doubtful_entries(const CopyPlan *plan)
{
	const char *superuser = PQparameterStatus(plan->preflight->target->conn, "is_superuser");
	DumpEntry *security_label = NULL;
	List *objects = NIL;
	List *catalogs = NIL;
	List *oids = NIL;
	List *doubtful = NIL;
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
	result = remote_query(plan->preflight->source, doubtful_sql, 3, array_of_oids(catalogs),
						  array_of_oids(oids), superuser != NULL ? superuser : "off");
	for (int row = 0; row < PQntuples(result); row++)
		doubtful = lappend(doubtful, list_nth(objects, remote_int(result, row, 0) - 1));
	return security_label != NULL ? lappend(doubtful, security_label) : doubtful;
}

/* Each partition of the tables $1, after its table's position there, as one text. */
static const char bounds_sql[] =
	"SELECT position, concat_ws(' ', position, relname, pg_get_expr(relpartbound, 0))"
	" FROM unnest($1::oid[]) WITH ORDINALITY w(parent, position)"
	" JOIN pg_inherits ON inhparent = parent JOIN pg_class c ON c.oid = inhrelid";

/* If an entry attaches a partition to a table that the target has, that table; else NULL. */
static DumpEntry *
existing_parent(const DumpEntry *entry)
{
	ListCell *cell;

	if (!entry->create || strstr(entry->heading, "; Type: TABLE ATTACH; ") == NULL)
		return NULL;
	foreach(cell, entry->dependencies)
	{
		DumpEntry *table = lfirst(cell);

		if (table->exists && table->kind == RELKIND_PARTITIONED_TABLE)
			return table;
	}
	return NULL;
}

/* A new partition can only overlap one that the source lacks, or has with another bound. */
static List *
doubtful_attachments(const CopyPlan *plan)
{
	List *parents = NIL;
	List *our_oids = NIL;
	List *their_oids = NIL;
	List *bounds = NIL;
	List *unlike = NIL;
	List *doubtful = NIL;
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
			unlike = list_append_unique_ptr(unlike, list_nth(parents, remote_int(result, row, 0) - 1));
	foreach(cell, plan->entries)
		if (list_member_ptr(unlike, existing_parent(lfirst(cell))))
			doubtful = lappend(doubtful, lfirst(cell));
	return doubtful;
}

/* Add an entry to a list, with all that it needs and the target lacks. */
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

/* Returns the failure of some statements of an entry, which are then undone, or NULL. */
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

static char *
message_of(const PGresult *failure)
{
	return sanitize_text(PQresultErrorField(failure, PG_DIAG_MESSAGE_PRIMARY));
}

/*
 * Only a superuser can own some kinds of object, and the source's owner may be none on the target.
 */
static bool
works_without_owner(Preflight *preflight, DumpEntry *entry)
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

/* Nothing needs an event trigger but its comment, so the copy can go on without one. */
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

/* Does it lack something that was refused before it, or that was not rehearsed? */
static bool
lacks_dependency(int sqlstate)
{
	return sqlstate == ERRCODE_UNDEFINED_OBJECT || sqlstate == ERRCODE_UNDEFINED_TABLE ||
		   sqlstate == ERRCODE_UNDEFINED_FUNCTION || sqlstate == ERRCODE_UNDEFINED_SCHEMA;
}

static void
rehearse_entry(CopyPlan *plan, DumpEntry *entry)
{
	Preflight *preflight = plan->preflight;
	PGresult *failure = try_statements(preflight->target, entry, entry->statements);
	bool denied;

	if (failure == NULL || lacks_dependency(remote_sqlstate(failure)))
		return;

	/* Rows in the default partition are no obstacle yet, as the copy may empty it first. */
	if (existing_parent(entry) != NULL)
	{
		if (remote_sqlstate(failure) == ERRCODE_INVALID_OBJECT_DEFINITION)
			preflight_add_error(preflight, ERRCODE_INVALID_OBJECT_DEFINITION, entry_label(entry),
								psprintf("table %s on node \"%s\" cannot take a new partition: %s",
										 existing_parent(entry)->identity,
										 preflight->target->node->name, message_of(failure)),
								"Detach the partition that is in its way, or exclude the new one.");
		return;
	}

	/* The second is how an aggregate over "internal" is denied. */
	denied = remote_sqlstate(failure) == ERRCODE_INSUFFICIENT_PRIVILEGE ||
			 remote_sqlstate(failure) == ERRCODE_INVALID_FUNCTION_DEFINITION;
	if (denied && works_without_owner(preflight, entry))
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

/* This must be the last check of the schema, and the others must have found no error. */
void
schema_rehearse(CopyPlan *plan)
{
	Remote *target = plan->preflight->target;
	List *doubtful = list_concat(doubtful_entries(plan), doubtful_attachments(plan));
	ListCell *cell;

	/* Each transaction takes as many as a task would. */
	while (doubtful != NIL)
	{
		List *entries = NIL;

		while (doubtful != NIL && list_length(entries) < ENTRIES_PER_TASK / 2)
		{
			entries = add_with_dependencies(entries, linitial(doubtful));
			doubtful = list_delete_first(doubtful);
		}
		(void) remote_exec(target, "BEGIN");
		foreach(cell, plan->entries)
			if (((DumpEntry *) lfirst(cell))->create && list_member_ptr(entries, lfirst(cell)))
				rehearse_entry(plan, lfirst(cell));
		(void) remote_exec(target, "ROLLBACK");
	}
}

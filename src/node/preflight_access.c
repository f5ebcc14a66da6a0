/*-------------------------------------------------------------------------
 * preflight_access.c
 *	  Check that a job may use its tables, and lock them.
 *
 * A problem with one table becomes the error of its pair, so that the job can decide whether to
 * go on without it.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "node/blockers.h"
#include "node/hash_tree.h"
#include "node/preflight_internal.h"
#include "node/snapshot.h"

/*
 * Give an error to each pair whose table the node's role lacks a privilege on, or cannot see
 * whole because of row security.  "tables" has a TableInfo or NULL for each pair, in the same
 * order.
 */
static void
check_privilege_on(Preflight *preflight, Remote *remote, List *tables, const char *privilege)
{
	PGresult *result = remote_query(
		remote,
		"SELECT position, permitted, current_user FROM ("
		"  SELECT w.position, row_security_active(c.oid) AS restricted,"
		"   has_schema_privilege(relnamespace, 'USAGE')"
		" AND has_table_privilege(c.oid, $2) AS permitted"
		"  FROM unnest($1::oid[]) WITH ORDINALITY w(oid, position) JOIN pg_class c USING (oid)) t"
		" WHERE restricted OR NOT permitted",
		2, tables_oid_array(tables), privilege);

	for (int row = 0; row < PQntuples(result); row++)
	{
		TablePair *pair = list_nth(preflight->pairs, remote_int(result, row, 0) - 1);
		const char *name = ((TableInfo *) list_nth(tables, remote_int(result, row, 0) - 1))->name;
		const char *role = PQgetvalue(result, row, 2);

		if (pair->error != NULL)
			continue;
		if (remote_bool(result, row, 1))
			pair->error = finding_make(
				ERRCODE_INSUFFICIENT_PRIVILEGE, name,
				psprintf("row security hides rows of table %s from role \"%s\" on node \"%s\"",
						 name, role, remote->node->name),
				"Connect as a role with BYPASSRLS, or exclude the table.");
		else
			pair->error = finding_make(
				ERRCODE_INSUFFICIENT_PRIVILEGE, name,
				psprintf("role \"%s\" lacks the %s privilege on table %s on node \"%s\"", role,
						 privilege, name, remote->node->name),
				"Grant it, with USAGE on the schema, or exclude the table.");
	}
}

/* Check a privilege on the source's or the target's table of each pair. */
static void
check_privilege(Preflight *preflight, bool on_target, const char *privilege)
{
	Remote *remote = on_target ? preflight->target : preflight->source;
	List *roots = NIL;
	ListCell *cell;

	check_privilege_on(preflight, remote, pairs_tables(preflight->pairs, on_target), privilege);
	if (!on_target || preflight->hash_trees == NIL)
		return;

	/* The partitions of a hash tree are reached through its root. */
	foreach(cell, preflight->pairs)
	{
		const HashTree *tree = ((TablePair *) lfirst(cell))->tree;

		roots = lappend(roots, tree != NULL ? tree->target : NULL);
	}
	if (roots != NIL)
		check_privilege_on(preflight, remote, roots, privilege);
}

/* Give an error to each pair whose target table the role lacks this privilege on. */
void
preflight_check_target_privilege(Preflight *preflight, const char *privilege)
{
	check_privilege(preflight, true, privilege);
}

/*
 * Raise an error unless the role may create temporary objects on the node.  "purpose" completes
 * the sentence "It needs them to".
 */
void
preflight_require_temporary(Remote *remote, const char *purpose)
{
	PGresult *result = remote_exec(
		remote, "SELECT has_database_privilege(current_database(), 'TEMPORARY'), current_user");

	if (!remote_bool(result, 0, 0))
		ereport(ERROR,
				(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				 errmsg("role \"%s\" may not create temporary objects on node \"%s\"",
						PQgetvalue(result, 0, 1), remote->node->name),
				 errdetail("It needs them to %s.", purpose),
				 errhint("Grant it TEMPORARY on the database.")));
}

/*
 * Check the privileges that it takes to repair the target's rows.  A missing one on a table
 * becomes that pair's error, and one on the database is raised.
 */
void
preflight_check_repair_privileges(Preflight *preflight)
{
	static const char *const privileges[] = {"SELECT", "INSERT", "UPDATE", "DELETE"};

	preflight_require_temporary(preflight->target, "repair rows");
	for (int i = 0; i < (int) lengthof(privileges); i++)
		check_privilege(preflight, true, privileges[i]);
}

/* Return the source's or the target's tables of the pairs that have no error. */
static List *
tables_without_error(Preflight *preflight, bool on_target)
{
	List *tables = NIL;
	ListCell *cell;

	foreach(cell, preflight->pairs)
	{
		TablePair *pair = lfirst(cell);

		if (pair->error == NULL && (!on_target || pair->target != NULL))
			tables = lappend(tables, on_target ? pair->target : pair->source);
	}
	return tables;
}

/*
 * Give an error to each pair whose table somebody keeps locked.  A job that only reads can go
 * on without that table, where failing to lock it would fail the whole job.
 */
static void
reject_locked_tables(Preflight *preflight, bool on_target)
{
	Remote *remote = on_target ? preflight->target : preflight->source;
	List *locked = snapshot_find_locked(remote, tables_without_error(preflight, on_target));
	ListCell *cell;

	foreach(cell, preflight->pairs)
	{
		TablePair *pair = lfirst(cell);
		TableInfo *table = on_target ? pair->target : pair->source;
		char *blocker;

		if (pair->error == NULL && table != NULL && list_member_oid(locked, table->oid) &&
			(blocker = blockers_describe_exclusive_lock(
				 remote, tables_oid_array(list_make1(table)))) != NULL)
			pair->error = finding_make(
				ERRCODE_LOCK_NOT_AVAILABLE, table->name,
				psprintf("table %s is locked on node \"%s\". %s", table->name, remote->node->name,
						 blocker),
				"Try again when that transaction has ended. "
				"If it is the calling one, COMMIT first.");
	}
}

/*
 * Lock and measure the source's or the target's tables.  A pair whose table the role may not
 * read gets an error instead.  The connection must hold a snapshot.
 */
void
preflight_lock_tables(Preflight *preflight, bool on_target)
{
	Remote *remote = on_target ? preflight->target : preflight->source;

	check_privilege(preflight, on_target, "SELECT");
	if (!preflight->writes)
		reject_locked_tables(preflight, on_target);
	snapshot_lock_tables(remote, tables_without_error(preflight, on_target));
	tables_measure(remote, tables_without_error(preflight, on_target));
}

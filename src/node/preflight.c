/*-------------------------------------------------------------------------
 * preflight.c
 *	  Connect a job to its nodes, make the checks common to all jobs, and pair its tables.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_class.h"

#include "base/text.h"
#include "node/preflight_internal.h"
#include "node/snapshot.h"

void (*preflight_routing_hook)(Preflight *preflight) = NULL;

/*
 * Return whether the target's encoding has all the characters of "text", which belongs to
 * "object".  If not, record an error.
 */
bool
preflight_check_encoding(Preflight *preflight, const char *object, const char *text)
{
	if (remote_can_encode(preflight->target, text))
		return true;
	preflight_add_error(
		preflight, ERRCODE_UNTRANSLATABLE_CHARACTER, object,
		psprintf("%s has a character that encoding %s of node \"%s\" lacks", object,
				 PQparameterStatus(preflight->target->conn, "server_encoding"),
				 preflight->target->node->name),
		"Create the target database with the source's encoding, "
		"or select tables that do not need it.");
	return false;
}

/*
 * Are the source and the target the same database?  Names and addresses prove nothing, and a
 * physical clone shares the system identifier.  But an advisory lock is seen in exactly one live
 * database.  The source must be in a transaction, which keeps the lock.
 */
static bool
is_same_database(Remote *source, Remote *target)
{
	PGresult *result;
	int64 key;

	if (!pg_strong_random(&key, sizeof(key)))
		elog(ERROR, "could not generate a random number");
	(void) remote_query(source, "SELECT pg_advisory_xact_lock($1::bigint)", 1, int_text(key));
	result = remote_query(target, "SELECT pg_try_advisory_xact_lock($1::bigint)", 1, int_text(key));
	return !remote_bool(result, 0, 0);
}

/* Is the source a standby's copy of the target, with the same system, timeline and OID? */
static bool
is_standby_of(Remote *source, Remote *target)
{
	static const char identity_sql[] =
		"SELECT pg_is_in_recovery(), concat_ws('/', system_identifier, timeline_id, d.oid)"
		" FROM pg_control_system(), pg_control_checkpoint(), pg_database d"
		" WHERE datname = current_database()";
	PGresult *on_source;
	PGresult *on_target;

	if (!remote_bool(remote_exec(source, "SELECT pg_is_in_recovery()"), 0, 0))
		return false;
	on_source = remote_exec(source, identity_sql);
	on_target = remote_exec(target, identity_sql);
	return !remote_bool(on_target, 0, 0) &&
		   strcmp(PQgetvalue(on_source, 0, 1), PQgetvalue(on_target, 0, 1)) == 0;
}

/*
 * Raise an error if the source and the target are the same database.  For a job that writes, a
 * source that is a standby of the target is as bad, since emptying the target would empty it too.
 * The source must be in a transaction.
 */
void
preflight_refuse_same_database(Preflight *preflight)
{
	Remote *source = preflight->source;
	Remote *target = preflight->target;
	const char *relation;

	if (is_same_database(source, target))
		relation = "the same database as";
	else if (preflight->writes && is_standby_of(source, target))
		relation = "the primary of";
	else
		return;
	ereport(ERROR,
			(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			 errmsg("target \"%s\" is %s source \"%s\"", target->node->name, relation,
					source->node->name),
			 errhint("Check the host, port and dbname of both in the view tandem.nodes.")));
}

/* Raise an error if the target's transactions cannot write. */
void
preflight_refuse_read_only_target(Preflight *preflight)
{
	PGresult *read_only = remote_exec(preflight->target,
									  "SELECT current_setting('transaction_read_only')::bool");

	if (remote_bool(read_only, 0, 0))
		ereport(ERROR,
				(errcode(ERRCODE_READ_ONLY_SQL_TRANSACTION),
				 errmsg("target \"%s\" is read-only", preflight->target->node->name),
				 errhint("It is a standby, or has default_transaction_read_only on.")));
}

/* Return, for each pair, a TableInfo that has at least the schema and the name of its target. */
static List *
target_table_names(List *pairs)
{
	List *names = NIL;
	ListCell *cell;

	foreach(cell, pairs)
	{
		TablePair *pair = lfirst(cell);
		TableInfo *named = pair->source;

		if (pair->target_name != NULL)
		{
			named = palloc0(sizeof(TableInfo));
			named->schema = pair->target_schema;
			named->relname = pair->target_name;
		}
		names = lappend(names, named);
	}
	return names;
}

/*
 * Describe the target table of each pair, and find the hash trees.  Call this again after
 * tables have been created on the target.
 */
void
preflight_pair_tables(Preflight *preflight)
{
	List *targets = tables_describe_by_name(preflight->target,
											target_table_names(preflight->pairs));
	ListCell *pair_cell;
	ListCell *target_cell;

	forboth(pair_cell, preflight->pairs, target_cell, targets)
	{
		TablePair *pair = lfirst(pair_cell);
		TableInfo *target = lfirst(target_cell);

		pair->target = target;
		if (target == NULL && pair->target_name != NULL && pair->error == NULL)
			pair->error = finding_make(
				ERRCODE_UNDEFINED_TABLE, pair->source->name,
				psprintf("table %s, to which table %s is mapped, does not exist on node \"%s\"",
						 canonical_name(pair->target_schema, pair->target_name), pair->source->name,
						 preflight->target->node->name),
				"Create it there.");
		if (target == NULL)
			continue;
		if (pair->left_out != NIL || pair->named_key != NIL)
			table_apply_mapping(target, pair->left_out, pair->named_key);
		if (pair->source->of_extension)
			target->predicate = pair->source->predicate;
		if (pair->error == NULL && target->relkind != RELKIND_RELATION &&
			target->relkind != RELKIND_PARTITIONED_TABLE)
			pair->error = finding_make(ERRCODE_WRONG_OBJECT_TYPE, target->name,
									   psprintf("%s on node \"%s\" is not a table", target->name,
												preflight->target->node->name),
									   "Drop or rename it there, or exclude the table.");
	}
	hash_trees_find(preflight);
}

/*
 * Connect to both nodes, take the source's snapshot, and lock and pair the selected tables.  A
 * job that does not write gets a snapshot and locks on the target too.  A problem with a whole
 * node is raised.  One with a single table is left as that pair's error, for the job to judge.
 */
Preflight *
preflight_begin(const NodeInfo *source, const NodeInfo *target, List *include, List *exclude,
				bool writes)
{
	return preflight_begin_extended(source, target, include, exclude, writes, NULL, false);
}

/*
 * Like preflight_begin(), but the source imports "snapshot" unless that is NULL.  With
 * "missing_ok", which only a job that writes may use, a pattern need not match any table.
 */
Preflight *
preflight_begin_extended(const NodeInfo *source, const NodeInfo *target, List *include,
						 List *exclude, bool writes, const char *snapshot, bool missing_ok)
{
	Preflight *preflight = palloc0(sizeof(Preflight));
	ListCell *cell;

	preflight->writes = writes;
	preflight->source = remote_connect(source);
	preflight->target = writes ? remote_connect_writer(target) : remote_connect_target(target);
	preflight->snapshot = snapshot_begin_exported(preflight->source, snapshot);
	preflight_refuse_same_database(preflight);
	if (writes)
	{
		preflight_refuse_read_only_target(preflight);
		if (missing_ok)
			preflight->selection = tables_select_missing_ok(preflight->source, include, exclude);
		else
			preflight->selection = tables_select(preflight->source, include, exclude);
	}
	else
	{
		preflight->target_snapshot = snapshot_begin_exported(preflight->target, NULL);
		preflight->selection = tables_select_on_both(preflight->source, preflight->target, include,
													 exclude, &preflight->target_selection);
	}
	foreach(cell, preflight->selection->tables)
	{
		TablePair *pair = palloc0(sizeof(TablePair));

		pair->source = lfirst(cell);
		preflight->pairs = lappend(preflight->pairs, pair);
	}

	preflight_lock_tables(preflight, false);

	/* A name that the target cannot encode would fail the statement that looks the tables up. */
	foreach(cell, preflight->selection->tables)
	{
		const char *name = ((TableInfo *) lfirst(cell))->name;

		(void) preflight_check_encoding(preflight, psprintf("table %s", name), name);
	}
	preflight_raise_if_errors(preflight);

	preflight_routing_hook(preflight);
	preflight_pair_tables(preflight);
	if (!writes)
		preflight_lock_tables(preflight, true);
	return preflight;
}

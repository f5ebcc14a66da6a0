/*-------------------------------------------------------------------------
 * preflight.c
 *	  The checks that every kind of job makes before it writes anything.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_class.h"

#include "base/text.h"
#include "node/blockers.h"
#include "node/hash_tree.h"
#include "node/preflight.h"
#include "node/snapshot.h"

/* An error lists this many of the other problems; tandem.preflight() has them all. */
#define LISTED_PROBLEMS 8

void (*preflight_routing_hook)(Preflight *preflight) = NULL;

Finding *
finding_make(int sqlstate, const char *object, const char *problem, const char *hint)
{
	Finding *finding = palloc(sizeof(Finding));

	*finding = (Finding) {true, sqlstate, object, problem, hint};
	return finding;
}

void
preflight_add_error(Preflight *preflight, int sqlstate, const char *object, const char *problem, const char *hint)
{
	preflight->findings = lappend(preflight->findings, finding_make(sqlstate, object, problem, hint));
}

void
preflight_add_warning(Preflight *preflight, const char *object, const char *problem, const char *hint)
{
	preflight_add_error(preflight, ERRCODE_WARNING, object, problem, hint);
	((Finding *) llast(preflight->findings))->is_error = false;
}

/* Returns false, with an error, if the target's encoding lacks a character of an object's text. */
bool
preflight_check_encoding(Preflight *preflight, const char *object, const char *text)
{
	if (remote_can_encode(preflight->target, text))
		return true;
	preflight_add_error(preflight, ERRCODE_UNTRANSLATABLE_CHARACTER, object,
						psprintf("%s has a character that encoding %s of node \"%s\" lacks", object,
								 PQparameterStatus(preflight->target->conn, "server_encoding"), preflight->target->node->name),
						"Create the target database with the source's encoding, or select tables that do not need it.");
	return false;
}

/* Make an error of each pair's fault. */
void
preflight_add_pair_errors(Preflight *preflight)
{
	ListCell *cell;

	foreach(cell, preflight->pairs)
		if (((TablePair *) lfirst(cell))->error != NULL)
			preflight->findings = lappend(preflight->findings, ((TablePair *) lfirst(cell))->error);
}

/* For a call that is no job; see job_add_preflight_warnings(). */
void
preflight_print_warnings(const Preflight *preflight)
{
	ListCell *cell;

	foreach(cell, preflight->findings)
	{
		const Finding *finding = lfirst(cell);

		if (!finding->is_error)
			ereport(WARNING, (errmsg_internal("%s", finding->problem), finding->hint ? errhint("%s", finding->hint) : 0));
	}
}

/* Raise the first error, if there is one. */
void
preflight_raise_if_errors(const Preflight *preflight)
{
	const Finding *first = NULL;
	StringInfoData others;
	int count = 0;
	ListCell *cell;

	initStringInfo(&others);
	foreach(cell, preflight->findings)
	{
		const Finding *finding = lfirst(cell);

		if (!finding->is_error)
			continue;
		if (first == NULL)
			first = finding;
		else if (++count <= LISTED_PROBLEMS)
			appendStringInfo(&others, "%s%s", count > 1 ? "; " : "", finding->problem);
	}
	if (count > LISTED_PROBLEMS)
		appendStringInfo(&others, "; and %d more, which tandem.preflight() lists", count - LISTED_PROBLEMS);
	if (first != NULL)
		ereport(ERROR,
				(errcode(first->sqlstate),
				 errmsg_internal("%s", first->problem),
				 count > 0 ? errdetail("Preflight also found that %s.", others.data) : 0,
				 first->hint ? errhint("%s", first->hint) : 0));
}

/*
 * Names and addresses prove nothing, and a physical clone shares the system
 * identifier.  But an advisory lock is seen in exactly one live database.
 *
 * A standby of the target is as bad: emptying the target would empty it too.
 */
static void
refuse_same_database(Preflight *preflight)
{
	static const char lineage_sql[] =
		"SELECT pg_is_in_recovery(), concat_ws('/', system_identifier, timeline_id, d.oid)"
		" FROM pg_control_system(), pg_control_checkpoint(), pg_database d WHERE datname = current_database()";
	const char *source = preflight->source->node->name;
	const char *target = preflight->target->node->name;
	const char *relation = NULL;
	int64 key;

	if (!pg_strong_random(&key, sizeof(key)))
		elog(ERROR, "could not generate a random number");
	(void) remote_query(preflight->source, "SELECT pg_advisory_xact_lock($1::bigint)", 1, int_text(key));
	if (!remote_bool(remote_query(preflight->target, "SELECT pg_try_advisory_xact_lock($1::bigint)", 1, int_text(key)), 0, 0))
		relation = "the same database as";
	else if (preflight->writes && remote_bool(remote_exec(preflight->source, "SELECT pg_is_in_recovery()"), 0, 0))
	{
		PGresult *ours = remote_exec(preflight->source, lineage_sql);
		PGresult *theirs = remote_exec(preflight->target, lineage_sql);

		if (!remote_bool(theirs, 0, 0) && strcmp(PQgetvalue(ours, 0, 1), PQgetvalue(theirs, 0, 1)) == 0)
			relation = "the primary of";
	}
	if (relation != NULL)
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				 errmsg("target \"%s\" is %s source \"%s\"", target, relation, source),
				 errhint("Check the host, port and dbname of both in the view tandem.nodes.")));
}

static void
refuse_read_only_target(Preflight *preflight)
{
	if (remote_bool(remote_exec(preflight->target, "SELECT current_setting('transaction_read_only')::bool"), 0, 0))
		ereport(ERROR,
				(errcode(ERRCODE_READ_ONLY_SQL_TRANSACTION),
				 errmsg("target \"%s\" is read-only", preflight->target->node->name),
				 errhint("It is a standby, or has default_transaction_read_only on.")));
}

/* Give a fault to each pair whose table on one node, of "tables", the role may not use in full. */
static void
check_access_to(Preflight *preflight, Remote *remote, List *tables, const char *privilege)
{
	PGresult *result = remote_query(
		remote,
		"SELECT position, permitted, current_user FROM ("
		"  SELECT w.position, row_security_active(c.oid) AS restricted,"
		"   has_schema_privilege(relnamespace, 'USAGE') AND has_table_privilege(c.oid, $2) AS permitted"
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
			pair->error = finding_make(ERRCODE_INSUFFICIENT_PRIVILEGE, name,
									   psprintf("row security hides rows of table %s from role \"%s\" on node \"%s\"",
												name, role, remote->node->name),
									   "Connect as a role with BYPASSRLS, or exclude the table.");
		else
			pair->error = finding_make(ERRCODE_INSUFFICIENT_PRIVILEGE, name,
									   psprintf("role \"%s\" lacks the %s privilege on table %s on node \"%s\"",
												role, privilege, name, remote->node->name),
									   "Grant it, with USAGE on the schema, or exclude the table.");
	}
}

static void
check_access(Preflight *preflight, bool on_target, const char *privilege)
{
	Remote *remote = on_target ? preflight->target : preflight->source;
	List *roots = NIL;
	ListCell *cell;

	check_access_to(preflight, remote, pairs_tables(preflight->pairs, on_target), privilege);
	if (!on_target || preflight->hash_trees == NIL)
		return;

	/* The partitions of a hash tree are reached through its root. */
	foreach(cell, preflight->pairs)
	{
		const HashTree *tree = ((TablePair *) lfirst(cell))->tree;

		roots = lappend(roots, tree != NULL ? tree->target : NULL);
	}
	if (roots != NIL)
		check_access_to(preflight, remote, roots, privilege);
}

void
preflight_check_target_privilege(Preflight *preflight, const char *privilege)
{
	check_access(preflight, true, privilege);
}

/* "purpose" completes "It needs them to". */
void
preflight_require_temporary(Remote *remote, const char *purpose)
{
	PGresult *result = remote_exec(remote, "SELECT has_database_privilege(current_database(), 'TEMPORARY'), current_user");

	if (!remote_bool(result, 0, 0))
		ereport(ERROR,
				(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				 errmsg("role \"%s\" may not create temporary objects on node \"%s\"", PQgetvalue(result, 0, 1), remote->node->name),
				 errdetail("It needs them to %s.", purpose),
				 errhint("Grant it TEMPORARY on the database.")));
}

/* What it takes to repair the target's rows. */
void
preflight_check_repair_privileges(Preflight *preflight)
{
	static const char *const privileges[] = {"SELECT", "INSERT", "UPDATE", "DELETE"};

	preflight_require_temporary(preflight->target, "repair rows");
	for (int i = 0; i < (int) lengthof(privileges); i++)
		check_access(preflight, true, privileges[i]);
}

/* For each pair, something with the name that its table has on the target. */
static List *
target_names(List *pairs)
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

/* Describe the target's tables, or do so again after they were created. */
void
preflight_pair_tables(Preflight *preflight)
{
	List *targets = tables_describe_by_name(preflight->target, target_names(preflight->pairs));
	ListCell *pair_cell;
	ListCell *target_cell;

	forboth(pair_cell, preflight->pairs, target_cell, targets)
	{
		TablePair *pair = lfirst(pair_cell);
		TableInfo *target = lfirst(target_cell);

		pair->target = target;
		if (target == NULL && pair->target_name != NULL && pair->error == NULL)
			pair->error = finding_make(ERRCODE_UNDEFINED_TABLE, pair->source->name,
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
		if (pair->error == NULL && target->relkind != RELKIND_RELATION && target->relkind != RELKIND_PARTITIONED_TABLE)
			pair->error = finding_make(ERRCODE_WRONG_OBJECT_TYPE, target->name,
									   psprintf("%s on node \"%s\" is not a table", target->name, preflight->target->node->name),
									   "Drop or rename it there, or exclude the table.");
	}
	hash_trees_find(preflight);
}

/* The tables of one side of the pairs that have no fault. */
static List *
sound_tables(Preflight *preflight, bool on_target)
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

/* A job that only reads can do without a table that somebody keeps locked. */
static void
fault_locked_tables(Preflight *preflight, bool on_target)
{
	Remote *remote = on_target ? preflight->target : preflight->source;
	List *locked = snapshot_find_locked(remote, sound_tables(preflight, on_target));
	ListCell *cell;

	foreach(cell, preflight->pairs)
	{
		TablePair *pair = lfirst(cell);
		TableInfo *table = on_target ? pair->target : pair->source;
		char *blocker;

		if (pair->error == NULL && table != NULL && list_member_oid(locked, table->oid) &&
			(blocker = blockers_describe_exclusive_lock(remote, tables_oid_array(list_make1(table)))) != NULL)
			pair->error = finding_make(ERRCODE_LOCK_NOT_AVAILABLE, table->name,
									   psprintf("table %s is locked on node \"%s\". %s", table->name, remote->node->name, blocker),
									   "Try again when that transaction has ended. If it is the calling one, COMMIT first.");
	}
}

/* Lock and measure one side of the pairs, or give them a fault.  The node must hold a snapshot. */
void
preflight_lock_tables(Preflight *preflight, bool on_target)
{
	Remote *remote = on_target ? preflight->target : preflight->source;

	check_access(preflight, on_target, "SELECT");
	if (!preflight->writes)
		fault_locked_tables(preflight, on_target);
	snapshot_lock_tables(remote, sound_tables(preflight, on_target));
	tables_measure(remote, sound_tables(preflight, on_target));
}

/*
 * Connect, take the source's snapshot, and pair the selected tables.  What
 * concerns one table is left as that pair's fault, for the job to judge.
 */
Preflight *
preflight_begin(const NodeInfo *source, const NodeInfo *target, List *include, List *exclude, bool writes)
{
	return preflight_begin_extended(source, target, include, exclude, writes, NULL, false);
}

/* The same under an exported snapshot, if one is given; and perhaps with patterns that need not match. */
Preflight *
preflight_begin_extended(const NodeInfo *source, const NodeInfo *target, List *include, List *exclude, bool writes,
						 const char *snapshot, bool lenient)
{
	Preflight *preflight = palloc0(sizeof(Preflight));
	ListCell *cell;

	preflight->writes = writes;
	preflight->source = remote_connect(source);
	preflight->target = writes ? remote_connect_writer(target) : remote_connect_target(target);
	preflight->snapshot = snapshot_begin_exported(preflight->source, snapshot);
	refuse_same_database(preflight);
	if (writes)
	{
		refuse_read_only_target(preflight);
		preflight->selection = (lenient ? tables_select_missing_ok : tables_select)(preflight->source, include, exclude);
	}
	else
	{
		preflight->target_snapshot = snapshot_begin_exported(preflight->target, NULL);
		preflight->selection = tables_select_on_both(preflight->source, preflight->target, include, exclude,
													 &preflight->target_selection);
	}
	foreach(cell, preflight->selection->tables)
	{
		TablePair *pair = palloc0(sizeof(TablePair));

		pair->source = lfirst(cell);
		preflight->pairs = lappend(preflight->pairs, pair);
	}

	preflight_lock_tables(preflight, false);

	foreach(cell, preflight->selection->tables)
		(void) preflight_check_encoding(preflight, psprintf("table %s", ((TableInfo *) lfirst(cell))->name),
										((TableInfo *) lfirst(cell))->name);
	preflight_raise_if_errors(preflight);
	preflight_routing_hook(preflight);
	preflight_pair_tables(preflight);
	if (!writes)
		preflight_lock_tables(preflight, true);
	return preflight;
}

/* The TableInfo, or NULL, of one side of each pair. */
List *
pairs_tables(List *pairs, bool target)
{
	List *tables = NIL;
	ListCell *cell;

	foreach(cell, pairs)
	{
		TablePair *pair = lfirst(cell);

		tables = lappend(tables, target ? pair->target : pair->source);
	}
	return tables;
}

/* The source's columns that the target does not generate.  It must have them all. */
List *
pair_written_columns(const TablePair *pair)
{
	List *columns = NIL;

	for (int i = 0; i < pair->source->ncolumns; i++)
		if (!table_column(pair->target, pair->source->columns[i].name)->generated)
			columns = lappend(columns, &pair->source->columns[i]);
	return columns;
}

/* Do both tables have a key, on the same columns? */
bool
pair_shares_key(const TablePair *pair)
{
	ListCell *cell;

	if (pair->source->nkeys == 0 || pair->source->nkeys != pair->target->nkeys)
		return false;
	foreach(cell, table_key_columns(pair->source))
		if (!list_member_ptr(table_key_columns(pair->target), table_column(pair->target, ((TableColumn *) lfirst(cell))->name)))
			return false;
	return true;
}

bool
pair_allows_binary(const TablePair *pair)
{
	ListCell *cell;

	foreach(cell, pair_written_columns(pair))
	{
		const TableColumn *ours = lfirst(cell);
		const TableColumn *theirs = table_column(pair->target, ours->name);

		if (ours->binary == NULL || theirs->binary == NULL || strcmp(ours->binary, theirs->binary) != 0)
			return false;
	}
	return true;
}

/* The quoted names of a list of TableColumn, with commas. */
char *
column_list_sql(List *columns)
{
	List *names = NIL;
	ListCell *cell;

	foreach(cell, columns)
		names = lappend(names, ((TableColumn *) lfirst(cell))->sql);
	return join_text(names, ", ");
}

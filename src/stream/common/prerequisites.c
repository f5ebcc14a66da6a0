/*-------------------------------------------------------------------------
 * prerequisites.c
 *	  Check that a source can have a stream, and which of its tables can be published.
 *
 * The checks do not raise errors.  They add findings to a Preflight, so that the
 * user learns of all problems at once, and so that the worker can go on with the
 * tables that are in order.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/sorted.h"
#include "base/text.h"
#include "node/dialect.h"
#include "stream/common/internal.h"

/* Something that a stream needs of its source, and the finding if the source lacks it. */
typedef struct SourceRequirement
{
	int sqlstate;
	const char *object;
	const char *problem; /* follows the node's name */
	const char *hint;
} SourceRequirement;

/* This has a boolean column for each element of source_requirements, in the same order. */
static const char source_requirements_sql[] =
	"SELECT current_setting('wal_level') = 'logical', NOT pg_is_in_recovery(),"
	"  (SELECT rolsuper OR rolreplication OR EXISTS (SELECT FROM pg_roles g"
	"    WHERE g.rolname = 'rds_replication' AND pg_has_role(g.oid, 'USAGE'))"
	"   FROM pg_roles WHERE rolname = current_user),"
	"  has_database_privilege(current_database(), 'CREATE'),"
	"  current_setting('max_replication_slots')::int"
	"   - (SELECT count(*) FROM pg_replication_slots) >= 2,"
	"  current_setting('max_wal_senders')::int - (SELECT count(*) FROM pg_stat_replication) >= 2,"
	" NOT " SYNCHRONOUS_STANDBY_SQL;

static const SourceRequirement source_requirements[] = {
	{ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, "wal_level",
	 "does not have wal_level = logical",
	 "Set it there, and restart the server."},
	{ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, "standby",
	 "is a standby",
	 "Use its primary as the source."},
	{ERRCODE_INSUFFICIENT_PRIVILEGE, "REPLICATION",
	 "is reached as a role without REPLICATION",
	 "Use ALTER ROLE ... REPLICATION there."},
	{ERRCODE_INSUFFICIENT_PRIVILEGE, "CREATE",
	 "is reached as a role that may not create a publication",
	 "Grant it CREATE on the database."},
	{ERRCODE_CONFIGURATION_LIMIT_EXCEEDED, "max_replication_slots",
	 "has fewer than two replication slots free",
	 "A stream takes one, and another for a moment. Raise max_replication_slots."},
	{ERRCODE_CONFIGURATION_LIMIT_EXCEEDED, "max_wal_senders",
	 "has fewer than two WAL senders free",
	 "A stream takes one, and another for a moment. Raise max_wal_senders."},
	{ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, "synchronous_standby_names",
	 "would take a stream for a synchronous standby",
	 "List the real standbys by name in synchronous_standby_names, without \"*\"."}};

/* This has a row for each OID in $1, in the same order. */
static const char table_facts_sql[] =
	"SELECT " HAS_IDENTITY_SQL ", pg_has_role(relowner, 'USAGE'), current_user,"
	"  (SELECT amname FROM pg_am a WHERE a.oid = relam"
	"   AND amhandler <> 'heap_tableam_handler'::regproc), (SELECT " HAS_CITUS_SQL ")"
	" FROM unnest($1::oid[]) WITH ORDINALITY w(oid, position) LEFT JOIN pg_class c USING (oid)"
	" ORDER BY position";

/* The columns of table_facts_sql. */
enum
{
	FACT_HAS_IDENTITY,
	FACT_IS_OWNER, /* null if the table has been dropped */
	FACT_ROLE,
	FACT_ACCESS_METHOD, /* null for a heap */
	FACT_HAS_CITUS
};

/* Add an error for each setting or privilege that a stream needs and the source lacks. */
void
prerequisites_check_source(Preflight *preflight)
{
	const char *node = preflight->source->node->name;
	PGresult *met = remote_exec(preflight->source, source_requirements_sql);

	for (int i = 0; i < (int) lengthof(source_requirements); i++)
	{
		const SourceRequirement *requirement = &source_requirements[i];

		if (!remote_bool(met, 0, i))
			preflight_add_error(preflight, requirement->sqlstate, requirement->object,
								psprintf("node \"%s\" %s", node, requirement->problem),
								requirement->hint);
	}
	if (remote_omits_toasted_keys(preflight->source))
		preflight_add_warning(preflight, "version",
							  psprintf("an update on node \"%s\" will stop the stream if the row's "
									   "key is long enough to be stored out of line",
									   node),
							  "Update the node to the latest minor release of PostgreSQL.");
}

/*
 * Add a warning for each foreign table that is a partition or a child of a selected table.  Its
 * changes are not in the source's WAL.  That is not an error, because its rows stay on the foreign
 * server, where the target's own foreign table can read them.
 */
void
prerequisites_warn_of_foreign_tables(Preflight *preflight, const Selection *selection)
{
	PGresult *foreign = remote_query(
		preflight->source,
		"SELECT format('%I.%I', nspname, relname) FROM pg_class c"
		" JOIN pg_namespace n ON n.oid = relnamespace WHERE relkind = 'f' AND c.oid IN"
		"  (SELECT inhrelid FROM pg_inherits WHERE inhparent IN (SELECT unnest($1::oid[])))"
		" ORDER BY 1",
		1, array_of_oids(list_concat(tables_oids(selection->tables), selection->parents)));

	for (int row = 0; row < PQntuples(foreign); row++)
		preflight_add_warning(
			preflight, PQgetvalue(foreign, row, 0),
			psprintf("the changes of table %s are left out: it is a foreign table",
					 PQgetvalue(foreign, row, 0)),
			NULL);
}

/*
 * Return the sorted OIDs of those tables that are empty because Citus keeps their rows in shards.
 */
static List *
find_distributed_tables(Remote *source, List *tables)
{
	PGresult *result = remote_query(
		source,
		"SELECT w.oid FROM unnest($1::oid[]) w(oid) WHERE EXISTS (SELECT FROM pg_dist_partition"
		" WHERE logicalrelid::oid IN"
		"  (SELECT w.oid UNION SELECT relid FROM pg_partition_ancestors(w.oid)))",
		1, tables_oid_array(tables));
	List *oids = NIL;

	for (int row = 0; row < PQntuples(result); row++)
		oids = lappend_oid(oids, remote_int(result, row, 0));
	return sorted_oids(oids);
}

/*
 * Return the tables that can be published, and add a finding for each of the others.  If
 * "full_identity" is set, a table without a replica identity passes too, and is also appended to
 * *need_full_identity.
 */
static List *
filter_publishable(Preflight *preflight, List *tables, bool full_identity,
				   List **need_full_identity)
{
	Remote *source = preflight->source;
	PGresult *facts = remote_query(source, table_facts_sql, 1, tables_oid_array(tables));
	List *distributed = NIL;
	List *publishable = NIL;
	ListCell *cell;

	if (tables != NIL && remote_bool(facts, 0, FACT_HAS_CITUS))
		distributed = find_distributed_tables(source, tables);
	foreach(cell, tables)
	{
		TableInfo *table = lfirst(cell);
		int row = foreach_current_index(cell);

		if (table->unlogged || table->of_extension)
			preflight_add_warning(
				preflight, table->name,
				psprintf("the changes of table %s are left out: %s", table->name,
						 table->unlogged ? "it is unlogged" : "it belongs to an extension"),
				NULL);
		else if (PQgetisnull(facts, row, FACT_IS_OWNER))
			continue; /* it was dropped just now */
		else if (sorted_has_oid(distributed, table->oid))
			preflight_add_error(
				preflight, ERRCODE_FEATURE_NOT_SUPPORTED, table->name,
				psprintf("table %s cannot be streamed: Citus keeps its rows in shards",
						 table->name),
				"Their changes are not in this node's WAL under that table. "
				"Leave it out, or use undistribute_table() first.");
		else if (!PQgetisnull(facts, row, FACT_ACCESS_METHOD))
			preflight_add_error(
				preflight, ERRCODE_FEATURE_NOT_SUPPORTED, table->name,
				psprintf("table %s cannot be streamed: it uses access method \"%s\"",
						 table->name, PQgetvalue(facts, row, FACT_ACCESS_METHOD)),
				"Only the changes of heap tables are sure to be decoded. Leave it out.");
		else if (!remote_bool(facts, row, FACT_IS_OWNER))
			preflight_add_error(
				preflight, ERRCODE_INSUFFICIENT_PRIVILEGE, table->name,
				psprintf("role \"%s\" does not own table %s on node \"%s\"",
						 PQgetvalue(facts, row, FACT_ROLE), table->name, source->node->name),
				"Only its owner can publish a table. "
				"Make the role a member of the owner, or leave the table out.");
		else if (!remote_bool(facts, row, FACT_HAS_IDENTITY) && !full_identity)
			preflight_add_error(
				preflight, ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, table->name,
				psprintf("table %s has no usable replica identity", table->name),
				"Give it a primary key that is not deferrable, pass full_identity => true, "
				"or leave the table out.");
		else
		{
			publishable = lappend(publishable, table);
			if (!remote_bool(facts, row, FACT_HAS_IDENTITY))
				*need_full_identity = lappend(*need_full_identity, table);
		}
	}
	return publishable;
}

/* Return the elements of one list of TableInfo that are not in another, comparing by OID. */
static List *
tables_except(List *tables, List *others)
{
	List *oids = sorted_oids(tables_oids(others));
	List *rest = NIL;
	ListCell *cell;

	foreach(cell, tables)
		if (!sorted_has_oid(oids, ((TableInfo *) lfirst(cell))->oid))
			rest = lappend(rest, lfirst(cell));
	return rest;
}

/*
 * Return those of the tables whose updates and deletes would fail on the source if we gave them
 * REPLICA IDENTITY FULL, and add an error for each.
 */
static List *
find_unfit_for_full_identity(Preflight *preflight, List *tables)
{
	PGresult *obstacles;
	List *refused = NIL;
	ListCell *cell;

	if (tables == NIL)
		return NIL;
	obstacles = remote_query(preflight->source,
							 psprintf("SELECT " HAS_VIRTUAL_COLUMN_SQL ", %s"
									  " FROM unnest($1::oid[]) WITH ORDINALITY c(oid, position)"
									  " ORDER BY position",
									  full_identity_obstacle_sql(preflight->source->version)),
							 1, tables_oid_array(tables));
	foreach(cell, tables)
	{
		TableInfo *table = lfirst(cell);
		int row = foreach_current_index(cell);
		const char *why;

		if (remote_bool(obstacles, row, 0))
			why = "it has a virtual generated column";
		else if (!PQgetisnull(obstacles, row, 1))
			why = psprintf("publication \"%s\" has a column list for it or leaves out a generated "
						   "column, so its updates would fail",
						   PQgetvalue(obstacles, row, 1));
		else
			continue;
		preflight_add_error(
			preflight, ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, table->name,
			psprintf("table %s cannot be published with REPLICA IDENTITY FULL: %s",
					 table->name, why),
			"Make a key its replica identity, with any columns that its routers read, "
			"or leave the table out.");
		refused = lappend(refused, table);
	}
	return refused;
}

/* Add an error for each unlogged input table.  We would not see the changes that move rows. */
static void
check_inputs_are_logged(Preflight *preflight, List *inputs)
{
	ListCell *cell;

	foreach(cell, inputs)
	{
		const TableInfo *table = lfirst(cell);

		if (table->unlogged)
			preflight_add_error(
				preflight, ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, table->name,
				psprintf("a router reads table %s, which is unlogged", table->name),
				"Its changes move no rows between nodes until you use ALTER TABLE ... SET LOGGED.");
	}
}

/*
 * Return those of the source's tables that can be published, and add a finding for each of the
 * others.  "full_identity" says whether the stream may set REPLICA IDENTITY FULL.
 *
 * *inputs gets the input tables that the routers of those tables need and that are not among
 * "tables".  *need_full_identity gets the tables of either kind that must be given a full identity
 * before they are published.  All lists are of TableInfo.
 */
List *
prerequisites_check_tables(Preflight *preflight, List *tables, bool full_identity,
						   List **need_full_identity, List **inputs)
{
	Routing *routing = routing_load_unchecked(preflight->source, NULL);
	List *need_full = NIL;
	List *publishable = filter_publishable(preflight, tables, full_identity, &need_full);
	List *refused;

	*inputs = NIL;
	if (routing != NULL)
	{
		List *all_inputs = routing_input_tables(routing, preflight->source, publishable);
		List *too_narrow;

		check_inputs_are_logged(preflight, all_inputs);
		*inputs = filter_publishable(preflight, tables_except(all_inputs, tables), full_identity,
									 &need_full);

		/* A replica identity must also include the old values of the columns that routers read. */
		too_narrow = routing_check_replica_identities(
			preflight, routing, list_concat_copy(publishable, *inputs), full_identity);
		need_full = list_concat(need_full, tables_except(too_narrow, need_full));
	}
	refused = find_unfit_for_full_identity(preflight, need_full);
	*need_full_identity = tables_except(need_full, refused);
	*inputs = tables_except(*inputs, refused);
	return tables_except(publishable, refused);
}

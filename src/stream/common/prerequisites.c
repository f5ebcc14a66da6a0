/*-------------------------------------------------------------------------
 * prerequisites.c
 *	  Check that a source can have a stream, and which of its tables can be published.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/sorted.h"
#include "base/text.h"
#include "route/route.h"
#include "stream/common/identity.h"
#include "stream/common/publication.h"

static const char fitness_sql[] =
	"SELECT " HAS_IDENTITY_SQL ", pg_has_role(relowner, 'USAGE'), current_user,"
	"  (SELECT amname FROM pg_am a WHERE a.oid = relam"
	"   AND amhandler <> 'heap_tableam_handler'::regproc), " HAS_CITUS_SQL
	" FROM unnest($1::oid[]) WITH ORDINALITY w(oid, position) LEFT JOIN pg_class c USING (oid) ORDER BY position";

/* What a source needs before it can have a stream at all. */
void
prerequisites_check_source(Preflight *preflight)
{
	const char *node = preflight->source->node->name;
	PGresult *facts = remote_exec(
		preflight->source,
		"SELECT current_setting('wal_level') = 'logical', NOT pg_is_in_recovery(),"
		"  (SELECT rolsuper OR rolreplication OR EXISTS (SELECT FROM pg_roles g WHERE g.rolname = 'rds_replication'"
		"    AND pg_has_role(g.oid, 'USAGE')) FROM pg_roles WHERE rolname = current_user),"
		"  has_database_privilege(current_database(), 'CREATE'),"
		"  current_setting('max_replication_slots')::int - (SELECT count(*) FROM pg_replication_slots) >= 2,"
		"  current_setting('max_wal_senders')::int - (SELECT count(*) FROM pg_stat_replication) >= 2,"
		" NOT " SYNCHRONOUS_STANDBY_SQL);
	static const struct
	{
		int sqlstate;
		const char *object;
		const char *problem;
		const char *hint;
	} needs[] = {
		{ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, "wal_level", "does not have wal_level = logical", "Set it there, and restart the server."},
		{ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, "standby", "is a standby", "Use its primary as the source."},
		{ERRCODE_INSUFFICIENT_PRIVILEGE, "REPLICATION", "is reached as a role without REPLICATION", "Use ALTER ROLE ... REPLICATION there."},
		{ERRCODE_INSUFFICIENT_PRIVILEGE, "CREATE", "is reached as a role that may not create a publication", "Grant it CREATE on the database."},
		{ERRCODE_CONFIGURATION_LIMIT_EXCEEDED, "max_replication_slots", "has fewer than two replication slots free",
		 "A stream takes one, and another for a moment. Raise max_replication_slots."},
		{ERRCODE_CONFIGURATION_LIMIT_EXCEEDED, "max_wal_senders", "has fewer than two WAL senders free",
		 "A stream takes one, and another for a moment. Raise max_wal_senders."},
		{ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, "synchronous_standby_names", "would take a stream for a synchronous standby",
		 "List the real standbys by name in synchronous_standby_names, without \"*\"."}};

	for (int i = 0; i < (int) lengthof(needs); i++)
		if (!remote_bool(facts, 0, i))
			preflight_add_error(preflight, needs[i].sqlstate, needs[i].object, psprintf("node \"%s\" %s", node, needs[i].problem), needs[i].hint);
}

/* A foreign partition's rows stay on its server, where the target's own partition reads them. */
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
		preflight_add_warning(preflight, PQgetvalue(foreign, row, 0),
							  psprintf("the changes of table %s are left out: it is a foreign table",
									   PQgetvalue(foreign, row, 0)),
							  NULL);
}

/* Return the OIDs, sorted, of those tables that are only the empty shells of Citus's shards. */
static List *
distributed_tables(Remote *source, List *tables)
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

static List *
check_fitness(Preflight *preflight, List *tables, bool full_identity, List **to_widen)
{
	PGresult *fitness = remote_query(preflight->source, fitness_sql, 1, tables_oid_array(tables));
	List *distributed = NIL;
	List *fit = NIL;
	ListCell *cell;

	if (tables != NIL && remote_bool(fitness, 0, 4))
		distributed = distributed_tables(preflight->source, tables);
	foreach(cell, tables)
	{
		TableInfo *table = lfirst(cell);
		int row = foreach_current_index(cell);

		if (table->unlogged || table->of_extension)
			preflight_add_warning(preflight, table->name,
								  psprintf("the changes of table %s are left out: %s", table->name,
										   table->unlogged ? "it is unlogged" : "it belongs to an extension"),
								  NULL);
		else if (PQgetisnull(fitness, row, 1))
			continue; /* it was dropped just now */
		else if (sorted_has_oid(distributed, table->oid))
			preflight_add_error(preflight, ERRCODE_FEATURE_NOT_SUPPORTED, table->name,
								psprintf("table %s cannot be streamed: Citus keeps its rows in shards",
										 table->name),
								"Their changes are not in this node's WAL under that table. "
								"Leave it out, or use undistribute_table() first.");
		else if (!PQgetisnull(fitness, row, 3))
			preflight_add_error(preflight, ERRCODE_FEATURE_NOT_SUPPORTED, table->name,
								psprintf("table %s cannot be streamed: it uses access method \"%s\"",
										 table->name, PQgetvalue(fitness, row, 3)),
								"Only the changes of heap tables are sure to be decoded. Leave it out.");
		else if (!remote_bool(fitness, row, 1))
			preflight_add_error(preflight, ERRCODE_INSUFFICIENT_PRIVILEGE, table->name,
								psprintf("role \"%s\" does not own table %s on node \"%s\"", PQgetvalue(fitness, row, 2), table->name,
										 preflight->source->node->name),
								"Only its owner can publish a table. Make the role a member of the owner, or leave the table out.");
		else if (!remote_bool(fitness, row, 0) && !full_identity)
			preflight_add_error(preflight, ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, table->name,
								psprintf("table %s has no usable replica identity", table->name),
								"Give it a primary key that is not deferrable, pass full_identity => true, or leave the table out.");
		else
		{
			fit = lappend(fit, table);
			if (!remote_bool(fitness, row, 0))
				*to_widen = lappend(*to_widen, table);
		}
	}
	return fit;
}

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

/* Those of some tables that REPLICA IDENTITY FULL would leave without updates and deletes, each with a finding. */
static List *
check_widening(Preflight *preflight, List *tables)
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
		preflight_add_error(preflight, ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, table->name,
							psprintf("table %s cannot be published with REPLICA IDENTITY FULL: %s",
									 table->name, why),
							"Make a key its replica identity, with any columns that its routers read, or leave the table out.");
		refused = lappend(refused, table);
	}
	return refused;
}

/*
 * Return the tables that can be published, and add a finding for each other.
 * *inputs gets the parent and lookup tables that their routers need besides, and
 * *to_widen those of either kind that need REPLICA IDENTITY FULL first.
 */
List *
prerequisites_check_tables(Preflight *preflight, List *tables, bool full_identity, List **to_widen, List **inputs)
{
	Routing *routing = routing_load_unchecked(preflight->source, NULL);
	List *fit;
	List *refused;

	*to_widen = *inputs = NIL;
	fit = check_fitness(preflight, tables, full_identity, to_widen);
	if (routing != NULL)
	{
		*inputs = check_fitness(preflight, tables_except(routing_input_tables(routing, preflight->source, fit), tables), full_identity, to_widen);
		*to_widen = list_concat(*to_widen, tables_except(routing_check_replica_identities(preflight, routing, list_concat_copy(fit, *inputs), full_identity), *to_widen));
	}
	refused = check_widening(preflight, *to_widen);
	*to_widen = tables_except(*to_widen, refused);
	*inputs = tables_except(*inputs, refused);
	return tables_except(fit, refused);
}

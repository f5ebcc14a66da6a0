/*-------------------------------------------------------------------------
 * approve.c
 *	  The calls that show what is withheld from a group, and let it go.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/memutils.h"

#include "base/call.h"
#include "base/catalog.h"
#include "base/text.h"
#include "route/withheld.h"

PG_FUNCTION_INFO_V1(tandem_approve);
PG_FUNCTION_INFO_V1(tandem_set_group);
PG_FUNCTION_INFO_V1(tandem_list_withheld);
PG_FUNCTION_INFO_V1(tandem_approve_existing);

/* One group of one role, for a step that may fail. */
typedef struct GroupVisit
{
	Oid owner;
	const char *source;
	const char *group;
	List *withheld;
} GroupVisit;

static List *
all_names(const Catalog *catalog)
{
	List *names = NIL;
	ListCell *cell;

	foreach(cell, catalog->tables)
		names = lappend(names, ((CatalogTable *) lfirst(cell))->name);
	return names;
}

/* A mapping that hides anything sends only the columns that it lists. */
static void
add_to_mappings(const Routing *routing, const Admission *admission)
{
	List *added = NIL;
	ListCell *cell;

	foreach(cell, admission->withheld_columns)
		if (!list_has_text(admission->table->generated, lfirst(cell)))
			added = lappend(added, lfirst(cell));
	if (added != NIL)
		(void) catalog_query("UPDATE tandem.mapping SET sent_columns = sent_columns ||"
							 " ARRAY(SELECT c FROM unnest($5::text[]) c"
							 " WHERE c <> ALL (sent_columns)) WHERE (owner, source,"
							 " node_group) = ($1::oid, $2, $3) AND table_name = ANY ($4::text[])"
							 " AND NOT sent_columns @> $5::text[]",
							 5, catalog_owner(), routing->source, routing->node->node_group,
							 array_of_texts(routing_table_and_ancestors(routing, admission->table->name)),
							 array_of_texts(added));
}

/* Removing a group's last mask does not let new columns go, until all of that is settled. */
static bool
still_guards_columns(const Routing *routing)
{
	ListCell *cell;

	foreach(cell, routing->guards_columns ? routing->catalog->tables : NIL)
	{
		Admission *admission = admission_of(routing, ((CatalogTable *) lfirst(cell))->oid);

		if (admission->had_mask || admission->withheld_columns != NIL)
			return true;
	}
	return false;
}

Datum
tandem_approve(PG_FUNCTION_ARGS)
{
	char *group = arg_text(fcinfo, 0, "node_group");
	List *patterns = arg_tables(fcinfo, 1);
	List *names = NIL;
	List *oids;
	Selection *selection;
	Routing *routing;
	Remote *source;
	ListCell *cell;

	arg_require(fcinfo, 1, "tables");
	source = route_connect(fcinfo, 2);
	if (catalog_query("SELECT FROM tandem.routed_group"
					  " WHERE (owner, source, node_group) = ($1::oid, $2, $3)",
					  3, catalog_owner(), source->node->name, group)
			->count == 0)
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_OBJECT),
				 errmsg("group \"%s\" has no routers or mappings for source \"%s\"", group,
						source->node->name),
				 errhint("The view tandem.withheld shows what is withheld, and from which group.")));
	selection = tables_select(source, patterns, NIL);
	oids = list_concat(tables_oids(selection->tables), selection->parents);

	routing = group_begin_change(source, group);
	foreach(cell, oids)
	{
		Admission *admission = admission_of(routing, lfirst_oid(cell));

		/* A column that looks new may then be a hidden one under another name. */
		if (admission == NULL || admission->moved != NULL)
			oids = foreach_delete_current(oids, cell);
		else
			add_to_mappings(routing, admission);
		if (admission != NULL)
			names = lappend(names, admission->table->name);
	}
	known_approve(routing, oids, APPROVE_TABLE | APPROVE_COLUMNS);
	known_save(routing);

	routing = group_reread(routing);
	routing->guards_columns = still_guards_columns(routing);
	group_end_change(routing);
	withheld_warn(routing, withheld_list(routing, names));
	remote_close(source);
	PG_RETURN_VOID();
}

Datum
tandem_set_group(PG_FUNCTION_ARGS)
{
	static const char *const choices[] = {"withhold", "send", NULL};
	const char *new_tables = choices[arg_word(fcinfo, 1, "new_tables", choices)];
	Remote *source = route_connect(fcinfo, 2);
	char *group = arg_text(fcinfo, 0, "node_group");
	Routing *routing;

	if (catalog_query("SELECT FROM tandem.routed_group"
					  " WHERE (owner, source, node_group) = ($1::oid, $2, $3)"
					  " UNION ALL SELECT FROM pg_foreign_server"
					  " WHERE 'node_group=' || $3 = ANY (srvoptions)",
					  3, catalog_owner(), source->node->name, group)
			->count == 0)
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_OBJECT),
				 errmsg("group \"%s\" has no nodes, routers or mappings", group),
				 errhint("The view tandem.nodes shows each node's group.")));
	routing = group_begin_change(source, group);
	(void) catalog_query("UPDATE tandem.route_group SET new_tables = $2 WHERE group_id = $1::bigint",
						 2, routing->group_id, new_tables);
	group_end_change(group_reread(routing));
	remote_close(source);
	PG_RETURN_VOID();
}

static void
find_withheld(void *arg)
{
	GroupVisit *visit = arg;
	Catalog *catalog = catalog_read(remote_connect(node_lookup(visit->source)));

	visit->withheld = withheld_list(routing_of_group(visit->source, visit->group, catalog),
									all_names(catalog));
}

/* A source that cannot be asked gets a row that says so, lest it look as if nothing were withheld. */
Datum
tandem_list_withheld(PG_FUNCTION_ARGS)
{
	MemoryContext work = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem withheld",
											   ALLOCSET_DEFAULT_SIZES);
	CatalogResult *groups = catalog_query("SELECT source, node_group FROM tandem.routed_group"
										  " WHERE owner = $1::oid AND (source = 'local'"
										  "  OR source IN (SELECT srvname FROM pg_foreign_server))"
										  " ORDER BY 1, 2",
										  1, catalog_owner());
	ListCell *cell;

	srf_begin(fcinfo);
	for (int row = 0; row < groups->count; row++, MemoryContextReset(work))
	{
		GroupVisit visit = {.source = groups->values[row][0], .group = groups->values[row][1]};
		ErrorData *error = call_in_subtransaction(find_withheld, &visit, work);
		WithheldItem unknown = {0};

		if (error != NULL)
		{
			unknown.reason = psprintf("unknown: %s", error->message);
			visit.withheld = list_make1(&unknown);
		}
		foreach(cell, visit.withheld)
		{
			WithheldItem *withheld = lfirst(cell);
			const char *values[] = {visit.source, visit.group, withheld->table_name,
									withheld->column, withheld->reason};

			srf_add_row(fcinfo, (char **) values);
		}
	}
	MemoryContextDelete(work);
	return (Datum) 0;
}

/* An error undoes the change of role, with the subtransaction. */
static void
approve_all_as_owner(void *arg)
{
	GroupVisit *visit = arg;
	Routing *routing;
	Oid role;
	int security;

	GetUserIdAndSecContext(&role, &security);
	SetUserIdAndSecContext(visit->owner, security | SECURITY_LOCAL_USERID_CHANGE);

	routing = routing_of_group(visit->source, visit->group,
							   catalog_read(remote_connect(node_lookup(visit->source))));
	known_approve_all(routing);
	known_save(routing);
	SetUserIdAndSecContext(role, security);
}

/*
 * For the update from version 0.1: approve the tables and columns that each group's source has
 * now.  A source that is away does not fail the update; see known.c for what then happens.
 */
Datum
tandem_approve_existing(PG_FUNCTION_ARGS)
{
	MemoryContext work = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem update",
											   ALLOCSET_DEFAULT_SIZES);
	CatalogResult *groups = catalog_query("SELECT owner::oid, source, node_group"
										  " FROM tandem.routed_group WHERE owner::oid IN (SELECT oid"
										  " FROM pg_roles) ORDER BY 1, 2, 3",
										  0);

	for (int row = 0; row < groups->count; row++, MemoryContextReset(work))
	{
		char **values = groups->values[row];
		GroupVisit visit = {text_to_int(values[0]), values[1], values[2], NIL};
		ErrorData *error = call_in_subtransaction(approve_all_as_owner, &visit, work);

		if (error != NULL)
			ereport(WARNING,
					(errmsg("could not list the tables of source \"%s\" for group \"%s\": %s",
							visit.source, visit.group, error->message),
					 errdetail("The group goes on getting the tables that it has been sent, and "
							   "those with routers or mappings. Any others are withheld."),
					 errhint("Look at the view tandem.withheld when the source is back.")));
	}
	MemoryContextDelete(work);
	PG_RETURN_VOID();
}

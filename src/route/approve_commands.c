/*-------------------------------------------------------------------------
 * approve_commands.c
 *	  The SQL functions that show what is withheld from a group, and release it.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/memutils.h"

#include "base/call.h"
#include "base/logging.h"
#include "base/text.h"
#include "route/route_catalog.h"

PG_FUNCTION_INFO_V1(tandem_approve);
PG_FUNCTION_INFO_V1(tandem_set_group);
PG_FUNCTION_INFO_V1(tandem_list_withheld);
PG_FUNCTION_INFO_V1(tandem_approve_existing);

/* The argument and the result of find_withheld(). */
typedef struct WithheldSearch
{
	const RoutedGroup *group;
	List *withheld; /* WithheldItem */
} WithheldSearch;

/*
 * Add a table's withheld columns to its own and its ancestors' mappings.  A mapping that hides
 * anything sends only the columns that it lists, so an approval alone would not release them.
 * Generated columns stay out.
 */
static void
add_to_mappings(const Routing *routing, const TableDecision *decision)
{
	List *added = NIL;
	ListCell *cell;

	foreach(cell, decision->withheld_columns)
		if (!list_has_text(decision->table->generated, lfirst(cell)))
			added = lappend(added, lfirst(cell));
	if (added != NIL)
		mapping_catalog_add_columns(routing->source, routing->node->node_group,
									routing_table_and_ancestors(routing, decision->table->name),
									added);
}

/*
 * Return whether a group must go on having new columns withheld.  Removing its last mask does not
 * end that, until the removal and all columns that are withheld have been approved.
 */
static bool
still_guards_columns(const Routing *routing)
{
	ListCell *cell;

	if (!routing->group.guards_columns)
		return false;
	foreach(cell, routing->schema->tables)
	{
		SourceTable *table = lfirst(cell);
		TableDecision *decision = decision_by_oid(routing, table->oid);

		if (decision->had_mask || decision->withheld_columns != NIL)
			return true;
	}
	return false;
}

/*
 * tandem.approve(node_group, tables, source)
 *
 * Release some tables and their withheld columns, and warn of what is still withheld of them.
 */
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
	source = group_connect_source(fcinfo, 2);
	if (!group_catalog_is_routed(source->node->name, group))
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_OBJECT),
				 errmsg("group \"%s\" has no routers or mappings for source \"%s\"", group,
						source->node->name),
				 errhint("The view tandem.withheld shows what is withheld, and from which "
						 "group.")));
	selection = tables_select(source, patterns, NIL);
	oids = list_concat(tables_oids(selection->tables), selection->parents);

	routing = group_begin_change(source, group);
	foreach(cell, oids)
	{
		TableDecision *decision = decision_by_oid(routing, lfirst_oid(cell));

		/* With a broken binding, a column that looks new may be a hidden one, renamed. */
		if (decision == NULL || decision->broken_binding != NULL)
			oids = foreach_delete_current(oids, cell);
		else
			add_to_mappings(routing, decision);
		if (decision != NULL)
			names = lappend(names, decision->table->name);
	}
	approvals_grant(routing, oids, APPROVE_TABLE | APPROVE_COLUMNS);
	approvals_save(routing);

	routing = group_reload(routing);
	routing->group.guards_columns = still_guards_columns(routing);
	group_end_change(routing);
	withheld_warn(routing, withheld_list(routing, names));
	remote_close(source);
	PG_RETURN_VOID();
}

/*
 * tandem.set_group(node_group, new_tables, source)
 *
 * Choose whether new tables are withheld from a group or sent to it.
 */
Datum
tandem_set_group(PG_FUNCTION_ARGS)
{
	static const char *const choices[] = {"withhold", "send", NULL};
	const char *new_tables = choices[arg_word(fcinfo, 1, "new_tables", choices)];
	Remote *source = group_connect_source(fcinfo, 2);
	char *group = arg_text(fcinfo, 0, "node_group");
	Routing *routing;

	if (!group_catalog_exists(source->node->name, group))
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_OBJECT),
				 errmsg("group \"%s\" has no nodes, routers or mappings", group),
				 errhint("The view tandem.nodes shows each node's group.")));
	routing = group_begin_change(source, group);
	group_catalog_set_new_tables(routing->group.id, new_tables);
	group_end_change(group_reload(routing));
	remote_close(source);
	PG_RETURN_VOID();
}

/* Connect to a group's source, and load the group's routing against its present schema. */
static Routing *
connect_and_load(const RoutedGroup *group)
{
	Remote *source = remote_connect(node_lookup(group->source));

	return routing_load_group(group->source, group->name, source_schema_read(source));
}

/* Find all that is withheld from one group.  "arg" is a WithheldSearch. */
static void
find_withheld(void *arg)
{
	WithheldSearch *search = arg;
	Routing *routing = connect_and_load(search->group);
	List *names = NIL;
	ListCell *cell;

	foreach(cell, routing->schema->tables)
		names = lappend(names, ((SourceTable *) lfirst(cell))->name);
	search->withheld = withheld_list(routing, names);
}

/*
 * tandem.list_withheld()
 *
 * Return the rows of the view tandem.withheld.  A source that cannot be asked gets one row that
 * says so, since otherwise it would look as if nothing were withheld.
 */
Datum
tandem_list_withheld(PG_FUNCTION_ARGS)
{
	MemoryContext work = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem withheld",
											   ALLOCSET_DEFAULT_SIZES);
	List *groups = group_catalog_list_of_role();
	ListCell *group_cell;
	ListCell *cell;

	srf_begin(fcinfo);
	foreach(group_cell, groups)
	{
		const RoutedGroup *group = lfirst(group_cell);
		WithheldSearch search = {.group = group};
		ErrorData *error = call_in_subtransaction(find_withheld, &search, work);
		WithheldItem unknown = {0};

		if (error != NULL)
		{
			log_caught_error(error, "could not list what is withheld from group \"%s\"",
							 group->name);
			unknown.reason = psprintf("unknown: %s", error->message);
			search.withheld = list_make1(&unknown);
		}
		foreach(cell, search.withheld)
		{
			WithheldItem *withheld = lfirst(cell);
			const char *values[] = {group->source, group->name, withheld->table_name,
									withheld->column, withheld->reason};

			srf_add_row(fcinfo, (char **) values);
		}
		MemoryContextReset(work);
	}
	MemoryContextDelete(work);
	return (Datum) 0;
}

/*
 * Approve all that a RoutedGroup's source has now, as the role that owns the group.  This runs in a
 * subtransaction, whose abort restores the role after an error.
 */
static void
approve_all_as_owner(void *arg)
{
	const RoutedGroup *group = arg;
	Routing *routing;
	Oid role;
	int security;

	GetUserIdAndSecContext(&role, &security);
	SetUserIdAndSecContext(group->owner, security | SECURITY_LOCAL_USERID_CHANGE);

	routing = connect_and_load(group);
	approvals_grant_all(routing);
	approvals_save(routing);
	SetUserIdAndSecContext(role, security);
}

/*
 * Approve the tables and columns that each group's source has now, for every role.  Only the update
 * script from version 0.1 calls this.
 *
 * An unreachable source does not fail the update; see add_history() in known_tables.c for what its
 * groups then get.
 */
Datum
tandem_approve_existing(PG_FUNCTION_ARGS)
{
	MemoryContext work = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem update",
											   ALLOCSET_DEFAULT_SIZES);
	ListCell *cell;

	foreach(cell, group_catalog_list_all())
	{
		RoutedGroup *group = lfirst(cell);
		ErrorData *error = call_in_subtransaction(approve_all_as_owner, group, work);

		if (error != NULL)
			ereport(WARNING,
					(errmsg("could not list the tables of source \"%s\" for group \"%s\": %s",
							group->source, group->name, error->message),
					 errdetail("The group goes on getting the tables that it has been sent, and "
							   "those with routers or mappings. Any others are withheld."),
					 errhint("Look at the view tandem.withheld when the source is back.")));
		MemoryContextReset(work);
	}
	MemoryContextDelete(work);
	PG_RETURN_VOID();
}

/*-------------------------------------------------------------------------
 * withheld.c
 *	  Decide which of a source's tables and columns are withheld from a group.
 *
 * Nothing here reads or writes anything: it judges a Routing by its catalog and records.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/hsearch.h"

#include "base/text.h"
#include "route/withheld.h"

/* A call warns of this many, and leaves the rest to the view. */
#define MAX_WARNINGS 10

#define APPROVE_HINT "let it go as it is with tandem.approve()."

/* These two return NULL for a table that the routing's catalog does not have. */
Admission *
admission_of(const Routing *routing, Oid oid)
{
	if (routing->admissions == NULL)
		return NULL;
	return hash_search(routing->admissions, &oid, HASH_FIND, NULL);
}

Admission *
admission_named(const Routing *routing, const char *table)
{
	CatalogTable *found = catalog_table_named(routing->catalog, table);

	return found != NULL ? admission_of(routing, found->oid) : NULL;
}

static Admission *judge(const Routing *routing, Admission *admission);

/* Keep those of a table's columns whose names are in another list. */
static List *
columns_by_name(const CatalogTable *table, List *names)
{
	List *columns = list_copy(table->columns);
	ListCell *cell;

	foreach(cell, columns)
		if (lfirst(cell) != NULL && column_number(names, lfirst(cell)) == 0)
			lfirst(cell) = NULL;
	return columns;
}

/* Keep those of a table's columns that a record approves, under their present names. */
static List *
approved_columns(const CatalogTable *table, const KnownTable *record)
{
	List *columns = list_copy(table->columns);

	if (record->columns == NIL && record->oid != table->oid)
		return columns;
	if (record->oid != table->oid)
		return columns_by_name(table, record->columns);
	for (int i = 0; i < list_length(columns); i++)
		if (i >= list_length(record->columns) || list_nth(record->columns, i) == NULL)
			lfirst(list_nth_cell(columns, i)) = NULL;
	return columns;
}

/*
 * Do other partitions of a table's tree have routers or masks of their own, where it has none?
 * Then its parent's being known says nothing of what a node may see of it.
 */
static bool
lacks_what_siblings_have(const Routing *routing, const Admission *admission, List *ancestry)
{
	List *tree = routing_tree(routing, ((CatalogTable *) llast(ancestry))->name);
	ListCell *name;
	ListCell *cell;

	foreach(name, admission->has_mask ? NIL : tree)
		foreach(cell, routing_mappings(routing, lfirst(name)))
			if (mapping_hides(lfirst(cell)))
				return true;
	return !admission->has_router && routing_routes(routing, tree) != NIL;
}

/*
 * Work out whether the table is known, which of its columns are, and whether it has had routers
 * or masks.  A table without a record of its own takes after its ancestors.  Failing that, one
 * that has a router or a mapping by its name takes after the last table of that name.
 */
static void
trace_origin(const Routing *routing, Admission *admission, List *family, bool is_defined)
{
	const CatalogTable *table = admission->table;
	KnownTable *namesake = known_find(admission->named_records, APPROVAL);
	KnownTable *model;
	List *ancestry = catalog_ancestry(routing->catalog, table);
	List *inherited = NIL;
	ListCell *cell;

	admission->approval = known_find(admission->own_records, APPROVAL);
	if (admission->approval == NULL && namesake != NULL && !OidIsValid(namesake->oid))
		admission->approval = namesake;

	for_each_from(cell, family, 1)
	{
		Admission *ancestor = judge(routing, admission_named(routing, lfirst(cell)));

		if (ancestor == NULL || !ancestor->is_known ||
			(admission->approval != NULL && !list_member_ptr(ancestry, ancestor->table)))
			continue;
		inherited = list_concat(inherited, ancestor->columns);
		admission->had_router |= ancestor->had_router;
		admission->had_mask |= ancestor->had_mask;
		admission->is_known |= table->is_partition || is_defined || routing->sends_new_tables;
	}

	model = admission->approval;
	if (model == NULL && !admission->is_known && namesake != NULL &&
		(is_defined || namesake->had_router || namesake->had_mask))
		model = namesake;
	if (model != NULL)
	{
		admission->columns = approved_columns(table, model);
		admission->had_router |= model->had_router;
		admission->had_mask |= model->had_mask;
	}
	else if (admission->is_known && (table->is_partition || is_defined))
		admission->columns = columns_by_name(table, inherited);
	else
		admission->columns = table->columns;
	admission->is_known |= admission->approval != NULL || is_defined || routing->sends_new_tables;
	if (admission->approval == NULL && table->is_partition && !routing->sends_new_tables &&
		lacks_what_siblings_have(routing, admission, ancestry))
		admission->is_known = false;
}

static void
find_withheld_columns(Admission *admission, const Mapping *mapping)
{
	const CatalogTable *table = admission->table;
	ListCell *cell;

	foreach(cell, table->columns)
	{
		char *name = lfirst(cell);

		if (name == NULL || (mapping != NULL && list_has_text(mapping->excluded, name)))
			continue;
		if (list_nth(admission->columns, foreach_current_index(cell)) == NULL ||
			(mapping != NULL && mapping->limits_columns && !list_has_text(table->generated, name) &&
			 !list_has_text(mapping->sent_columns, name)))
			admission->withheld_columns = lappend(admission->withheld_columns, name);
	}
}

/* The first reason that is given stands. */
static void
withhold(Admission *admission, const char *reason, const char *hint, bool rows_undecided)
{
	admission->rows_undecided |= rows_undecided;
	if (admission->reason != NULL)
		return;
	admission->reason = reason;
	admission->hint = hint;
}

static void
withhold_for_columns(Admission *admission, const Mapping *mapping)
{
	const CatalogTable *table = admission->table;
	List *key = mapping != NULL && mapping->key_columns != NIL ? mapping->key_columns : table->key;
	ListCell *cell;

	foreach(cell, admission->withheld_columns)
		if (list_has_text(key, lfirst(cell)) || list_has_text(table->required, lfirst(cell)))
			withhold(admission,
					 psprintf("its new column %s is part of its key or cannot be null",
							  sql_name(lfirst(cell))),
					 "Mask the column with tandem.map_table(), or " APPROVE_HINT, false);
}

/* A parent that has no router stands for all of its rows, which would bring all of ours. */
static void
withhold_for_parents(const Routing *routing, Admission *admission, List *routes)
{
	ListCell *cell;

	foreach(cell, routes)
	{
		Route *route = lfirst(cell);
		Admission *parent = route->condition == NULL
								? judge(routing, admission_named(routing, route->input_table))
								: NULL;

		if (parent != NULL && parent->rows_undecided)
			withhold(admission,
					 psprintf("it is routed by table %s, which is withheld", route->input_table),
					 "It goes again when that table does. See the view tandem.withheld.", true);
	}
}

/* Fill in an admission, unless it is NULL or has been begun, and return it. */
static Admission *
judge(const Routing *routing, Admission *admission)
{
	List *family;
	List *routes;
	Mapping *mapping;
	ListCell *cell;

	if (admission == NULL || admission->judged)
		return admission;
	check_stack_depth();
	admission->judged = true;
	admission->columns = admission->table->columns;
	family = routing_table_and_ancestors(routing, admission->table->name);
	routes = routing_routes(routing, family);
	mapping = routing_merge_mappings(routing, family);
	admission->had_router = admission->has_router = routes != NIL;
	admission->had_mask = admission->has_mask = mapping_hides(mapping);

	if (routing->sent)
		trace_origin(routing, admission, family, routes != NIL || mapping != NULL);
	else
		admission->is_known = true;
	if (!routing->guards_columns)
		admission->columns = admission->table->columns;
	find_withheld_columns(admission, mapping);

	admission->moved = bindings_check(routing, admission);
	foreach(cell, admission->table->parents)
	{
		Admission *parent = judge(routing, admission_of(routing, lfirst_oid(cell)));

		if (admission->moved == NULL && parent != NULL)
			admission->moved = parent->moved;
	}

	if (!admission->is_known)
		withhold(admission, "it is new", "Give it a router or a mapping, or " APPROVE_HINT, true);
	if (admission->had_router && !admission->has_router)
		withhold(admission, "its last router was removed", "Give it a router, or " APPROVE_HINT,
				 true);
	if (admission->had_mask && !admission->has_mask)
		withhold(admission, "its last mask was removed",
				 "Mask it with tandem.map_table(), or " APPROVE_HINT, false);
	if (admission->moved != NULL)
		withhold(admission, admission->moved,
				 "Give the column its name back, or replace that router or mapping by one for the "
				 "columns as they are now.",
				 true);
	withhold_for_columns(admission, mapping);
	withhold_for_parents(routing, admission, routes);
	return admission;
}

/* Judge every table of the routing's catalog.  Call it again after changing the records. */
void
admissions_judge(Routing *routing)
{
	HASHCTL control = {
		.keysize = sizeof(Oid),
		.entrysize = sizeof(Admission),
		.hcxt = CurrentMemoryContext,
	};
	ListCell *cell;

	routing->admissions = hash_create("pg_tandem admissions", 64, &control,
									  HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	foreach(cell, routing->catalog->tables)
	{
		CatalogTable *table = lfirst(cell);
		Admission *admission = hash_search(routing->admissions, &table->oid, HASH_ENTER, NULL);

		*admission = (Admission) {.oid = table->oid, .table = table};
	}
	foreach(cell, routing->records)
	{
		KnownTable *record = lfirst(cell);
		Admission *own = admission_of(routing, record->oid);
		Admission *named = admission_named(routing, record->name);

		if (record->removed || record->inputs != NIL)
			continue;
		if (own != NULL)
			own->own_records = lappend(own->own_records, record);
		if (named != NULL && named != own)
			named->named_records = lappend(named->named_records, record);
	}
	foreach(cell, routing->mappings)
		routing->guards_columns |= routing->sent && mapping_hides(lfirst(cell));

	bindings_check_inputs(routing);
	foreach(cell, routing->catalog->tables)
		(void) judge(routing, admission_of(routing, ((CatalogTable *) lfirst(cell))->oid));
}

static List *
append_withheld(List *list, const Admission *admission, const char *column, const char *reason,
				const char *hint)
{
	WithheldItem *withheld = palloc(sizeof(WithheldItem));

	*withheld = (WithheldItem) {admission->table->name, column, reason, hint};
	return lappend(list, withheld);
}

/* Return a Withheld for each of the named tables, and of their columns, that is withheld. */
List *
withheld_list(const Routing *routing, List *names)
{
	List *list = NIL;
	ListCell *name;
	ListCell *cell;

	foreach(name, routing != NULL ? names : NIL)
	{
		Admission *admission = admission_named(routing, lfirst(name));

		if (admission == NULL)
			continue;
		if (admission->reason != NULL)
			list = append_withheld(list, admission, NULL, admission->reason, admission->hint);
		foreach(cell, admission->is_known ? admission->withheld_columns : NIL)
			list = append_withheld(list, admission, lfirst(cell), "it is new",
								   "Mask or exclude it with tandem.map_table(), or " APPROVE_HINT);
	}
	return list;
}

char *
withheld_message(const Routing *routing, const WithheldItem *withheld)
{
	return psprintf("%stable %s is withheld from group \"%s\": %s",
					withheld->column != NULL ? psprintf("column %s of ", sql_name(withheld->column))
											 : "",
					withheld->table_name, routing->node->node_group, withheld->reason);
}

/* Raise a warning for each of a list of Withheld. */
void
withheld_warn(const Routing *routing, List *withheld)
{
	for (int i = 0; i < Min(list_length(withheld), MAX_WARNINGS); i++)
		ereport(WARNING,
				(errmsg_internal("%s", withheld_message(routing, list_nth(withheld, i))),
				 i == MAX_WARNINGS - 1
					 ? errdetail("The view tandem.withheld lists all %d.", list_length(withheld))
					 : 0,
				 errhint("%s", ((WithheldItem *) list_nth(withheld, i))->hint)));
}

/* Return the OIDs of those of the named tables that have had withheld columns approved. */
List *
routing_tables_with_approved_columns(const Routing *routing, List *names)
{
	List *oids = NIL;
	ListCell *cell;

	if (routing == NULL)
		return NIL;
	foreach(cell, names)
	{
		Admission *admission = admission_named(routing, lfirst(cell));

		if (admission != NULL && admission->approval != NULL && admission->approval->revision > 0)
			oids = lappend_oid(oids, admission->oid);
	}
	return oids;
}

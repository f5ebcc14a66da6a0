/*-------------------------------------------------------------------------
 * narrow.c
 *	  Narrow a job's tables to what its target gets, and say what that breaks.
 *
 * A narrowed table is read through a subquery that has its condition and its masks,
 * so no statement can read a value without them.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/builtins.h"

#include "base/call.h"
#include "base/text.h"
#include "node/snapshot.h"
#include "route/withheld.h"

PG_FUNCTION_INFO_V1(tandem_explain_route);

/* The foreign keys of some tables: each end's schema and name, and then each end's columns. */
static const char foreign_keys_sql[] =
	"WITH names AS NOT MATERIALIZED (SELECT c.oid, ARRAY[nspname, relname] AS name FROM pg_class c"
	" JOIN pg_namespace n ON n.oid = relnamespace)"
	" SELECT k.oid, quote_ident(conname), (SELECT name FROM names"
	" WHERE oid = conrelid), (SELECT name FROM names WHERE oid = confrelid), ARRAY(SELECT attname"
	" FROM unnest(conkey) WITH ORDINALITY a(attnum, n) JOIN pg_attribute USING (attnum)"
	" WHERE attrelid = conrelid ORDER BY n), ARRAY(SELECT attname"
	" FROM unnest(confkey) WITH ORDINALITY a(attnum, n) JOIN pg_attribute USING (attnum)"
	" WHERE attrelid = confrelid ORDER BY n) FROM pg_constraint k WHERE contype = 'f'"
	" AND convalidated AND conparentid = 0 AND conrelid IN (SELECT unnest($1::oid[] || $2::oid[]))";

/* The TableColumn of each column that is sent. */
List *
routing_sent_columns(const TableRouting *routing, const TableInfo *table)
{
	const Mapping *mapping = routing->mapping;
	List *columns = NIL;

	for (int i = 0; i < table->ncolumns; i++)
		if (mapping == NULL || !mapping->limits_columns || list_has_text(mapping->sent_columns, table->columns[i].name))
			columns = lappend(columns, &table->columns[i]);
	return columns;
}

static char *
select_list(const TableRouting *routing, List *columns, bool for_user)
{
	List *values = NIL;
	ListCell *cell;

	foreach(cell, columns)
	{
		TableColumn *column = lfirst(cell);
		const Mask *mask = mapping_find_mask(routing->mapping, column->name);

		if (mask == NULL)
			values = lappend(values, psprintf("r.%s", column->sql));
		else
			values = lappend(values, psprintf("%s AS %s", for_user ? mask->sql : mask->source_sql,
											  column->sql));
	}
	return join_text(values, ", ");
}

/* A select list over the row r. */
char *
routed_values(const TableRouting *routing, List *columns)
{
	return select_list(routing, columns, false);
}

/* The names of the key's columns. */
List *
routed_key(const TableRouting *routing, const TableInfo *table)
{
	if (routing->mapping != NULL && routing->mapping->key_columns != NIL)
		return routing->mapping->key_columns;
	return table_key_names(table);
}

/* A user's session has the source's own settings already, and no use for the system columns. */
static char *
routed_select(const TableRouting *routing, const TableInfo *table, bool for_user)
{
	List *columns = routing_sent_columns(routing, table);
	char *condition = for_user && routing->withheld_reason == NULL ? routing->condition
																   : routing->source_condition;

	return psprintf("SELECT %s%s%s FROM %s r%s%s", for_user ? "" : "r.tableoid, r.ctid, r.xmin",
					!for_user && columns != NIL ? ", " : "", select_list(routing, columns, for_user),
					table->only, condition != NULL ? " WHERE " : "",
					condition != NULL ? condition : "");
}

static void
narrow_pair(TablePair *pair, const TableRouting *routing)
{
	const Mapping *mapping = routing->mapping;
	TableInfo *table = pair->source;
	List *sent = column_names(routing_sent_columns(routing, table));

	if (routing->source_condition == NULL && mapping == NULL)
		return;
	table->subset = psprintf("(%s) routed", routed_select(routing, table, false));
	if (mapping == NULL)
		return;

	pair->target_schema = mapping->target_schema;
	pair->target_name = mapping->target_name;
	pair->named_key = mapping->key_columns;
	for (int i = 0; i < table->ncolumns; i++)
		if (!list_has_text(sent, table->columns[i].name))
			pair->left_out = lappend(pair->left_out, table->columns[i].name);
	table_apply_mapping(table, pair->left_out, pair->named_key);
}

static bool
alters_any(const Mapping *mapping, List *columns)
{
	ListCell *cell;

	foreach(cell, mapping != NULL ? columns : NIL)
		if (mapping_find_mask(mapping, lfirst(cell)) != NULL || (mapping->limits_columns && !list_has_text(mapping->sent_columns, lfirst(cell))))
			return true;
	return false;
}

/* Does this router of a table send no row where the row that it refers to does not go? */
static bool
keeps_with_parent(const Route *route, const char *parent_name, const TableRouting *parent, List *own, List *theirs)
{
	ListCell *cell;

	if (route->condition == NULL)
		return strcmp(route->input_table, parent_name) == 0 && text_lists_equal(route->own_columns, own) && text_lists_equal(route->input_columns, theirs);
	foreach(cell, route->plain_column != NULL ? parent->routes : NIL)
	{
		const Route *other = lfirst(cell);

		for (int i = 0; i < list_length(own) && other->plain_column != NULL; i++)
			if (strcmp(list_nth(own, i), route->plain_column) == 0 && strcmp(list_nth(theirs, i), other->plain_column) == 0 &&
				text_lists_equal(route->plain_values, other->plain_values))
				return true;
	}
	return false;
}

static bool
subset_breaks_key(const Routing *routing, const char *child_name, const char *parent_name, List *own, List *theirs)
{
	TableRouting *child = routing_for_table(routing, child_name);
	TableRouting *parent = routing_for_table(routing, parent_name);
	ListCell *cell;

	if (parent->withheld_reason != NULL || alters_any(child->mapping, own) ||
		alters_any(parent->mapping, theirs))
		return true;
	foreach(cell, routing_tree(routing, parent_name))
		if (list_length(routing_for_table(routing, lfirst(cell))->routes) != list_length(parent->routes))
			return true;
	if (parent->routes == NIL)
		return false;
	foreach(cell, routing_tree(routing, child_name))
		if (list_length(routing_for_table(routing, lfirst(cell))->routes) != list_length(child->routes))
			return true;
	foreach(cell, child->routes)
		if (!keeps_with_parent(lfirst(cell), parent_name, parent, own, theirs))
			return true;
	return child->routes == NIL;
}

static char *
table_name_at(const PGresult *result, int row, int column)
{
	List *parts = array_parse(PQgetvalue(result, row, column));

	return canonical_name(linitial(parts), lsecond(parts));
}

static void
find_broken_keys(Preflight *preflight, const Routing *routing)
{
	PGresult *keys = remote_query(preflight->source, foreign_keys_sql, 2, tables_oid_array(preflight->selection->tables),
								  array_of_oids(preflight->selection->parents));

	for (int row = 0; row < PQntuples(keys); row++)
	{
		char *child;
		char *parent;
		BrokenKey *broken;

		if (PQgetisnull(keys, row, 2) || PQgetisnull(keys, row, 3))
			continue;
		child = table_name_at(keys, row, 2);
		parent = table_name_at(keys, row, 3);
		if (!subset_breaks_key(routing, child, parent, array_parse(PQgetvalue(keys, row, 4)), array_parse(PQgetvalue(keys, row, 5))))
			continue;
		broken = palloc0(sizeof(BrokenKey));
		broken->constraint = remote_int(keys, row, 0);
		broken->table_name = child;
		broken->problem = psprintf("foreign key %s of table %s may not hold on node \"%s\","
								   " which gets only a part of table %s",
								   PQgetvalue(keys, row, 1), child, routing->node->name, parent);
		preflight->broken_keys = lappend(preflight->broken_keys, broken);
	}
}

/*
 * The catalog was read under the job's snapshot, but a query resolves names as of now.  Check that
 * no column was renamed before the tables were locked.
 */
static void
require_same_names(Remote *source, List *oids)
{
	PGresult *renamed;

	if (oids == NIL)
		return;
	renamed = remote_query(source,
						   "SELECT attrelid::regclass FROM pg_attribute"
						   " WHERE attrelid = ANY ($1::oid[]) AND attnum > 0 AND NOT attisdropped"
						   " AND attname IS DISTINCT FROM"
						   " (pg_identify_object_as_address('pg_class'::regclass, attrelid,"
						   " attnum)) .object_names[3] LIMIT 1",
						   1, array_of_oids(oids));
	if (PQntuples(renamed) > 0)
		ereport(ERROR,
				(errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
				 errmsg("table %s on node \"%s\" changed after the snapshot was taken",
						PQgetvalue(renamed, 0, 0), source->node->name),
				 errdetail("A column was renamed or dropped."),
				 errhint("Try again.")));
}

/* Narrow some pairs.  One that is withheld gets a fault, by which a compare names it. */
static void
narrow_pairs(Preflight *preflight, List *pairs)
{
	Routing *routing = preflight->routing;
	List *narrowed = list_copy(routing->input_oids);
	ListCell *cell;

	/* Under the snapshot, a lookup table that is truncated would read as empty. */
	snapshot_lock_tables(preflight->source,
						 routing_input_tables(routing, preflight->source, pairs_tables(pairs, false)));
	foreach(cell, pairs)
	{
		TablePair *pair = lfirst(cell);
		TableRouting *routed = routing_for_table(routing, pair->source->name);
		WithheldItem withheld = {.table_name = pair->source->name, .reason = routed->withheld_reason};

		if (routed->withheld_reason != NULL)
			pair->error = finding_make(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, pair->source->name,
									   withheld_message(routing, &withheld),
									   "See the view tandem.withheld.");
		if (preflight->writes && pair->error == NULL && routed->mapping != NULL &&
			routed->mapping->limits_columns)
			pair->error = masks_check_table(preflight, pair, routed);
		narrow_pair(pair, routed);
		if (pair->error == NULL && pair->source->subset != NULL)
			narrowed = lappend_oid(narrowed, pair->source->oid);
	}
	require_same_names(preflight->source, narrowed);
}

/* Warn of what is withheld, in place of any earlier warnings.  A fault needs none. */
static void
warn_of_withheld(Preflight *preflight)
{
	Routing *routing = preflight->routing;
	List *names = NIL;
	ListCell *cell;

	preflight->findings = list_difference_ptr(preflight->findings, routing->warnings);
	foreach(cell, list_concat_copy(routing->withheld_pairs, preflight->pairs))
		names = lappend(names, ((TablePair *) lfirst(cell))->source->name);
	foreach(cell, withheld_list(routing, names))
	{
		WithheldItem *withheld = lfirst(cell);

		if (withheld->column == NULL && !preflight->writes)
			continue;
		preflight_add_warning(preflight, withheld->table_name, withheld_message(routing, withheld),
							  withheld->hint);
		routing->warnings = lappend(routing->warnings, llast(preflight->findings));
	}
}

/*
 * For a job that writes, a withheld table is as good as excluded.  Take each of some pairs into
 * the job or keep it out, and likewise each of some partitioned tables.
 */
static void
sort_out(Preflight *preflight, List *pairs, List *parents)
{
	Routing *routing = preflight->routing;
	Selection *selection = preflight->selection;
	List *admitted = NIL;
	ListCell *cell;

	routing->withheld_pairs = routing->withheld_parents = NIL;
	foreach(cell, pairs)
	{
		TablePair *pair = lfirst(cell);
		bool is_withheld = routing_for_table(routing, pair->source->name)->withheld_reason != NULL;
		List **list = is_withheld ? &routing->withheld_pairs : &admitted;

		*list = lappend(*list, pair);
	}
	foreach(cell, parents)
	{
		Admission *admission = admission_of(routing, lfirst_oid(cell));
		bool is_withheld = admission != NULL && admission->reason != NULL;
		List **list = is_withheld ? &routing->withheld_parents : &selection->parents;

		*list = lappend_oid(*list, lfirst_oid(cell));
	}
	preflight->pairs = list_concat(preflight->pairs, admitted);
	selection->tables = pairs_tables(preflight->pairs, false);
	selection->excluded = list_concat(list_concat(selection->excluded, routing->withheld_parents),
									  tables_oids(pairs_tables(routing->withheld_pairs, false)));

	narrow_pairs(preflight, admitted);
	preflight->broken_keys = NIL;
	find_broken_keys(preflight, routing);
	warn_of_withheld(preflight);
}

/* The hook of preflight_begin(). */
void
routing_apply_to_preflight(Preflight *preflight)
{
	List *pairs = preflight->pairs;
	List *parents = preflight->selection->parents;

	if ((preflight->routing = routing_load(preflight->source, preflight->target->node)) == NULL)
		return;
	if (!preflight->writes)
	{
		narrow_pairs(preflight, pairs);
		warn_of_withheld(preflight);
		return;
	}
	preflight->pairs = preflight->selection->parents = NIL;
	sort_out(preflight, pairs, parents);
}

/*
 * Give a job that writes the withheld tables that its OPTION_APPROVE or OPTION_APPROVE_NEW names
 * exactly.  Call it right after preflight_begin().  Nothing is stored until routing_record_job_sending().
 */
void
routing_admit_named_tables(Preflight *preflight, List *options)
{
	Routing *routing = preflight->routing;
	List *named = array_parse(option_value(options, OPTION_APPROVE));
	Selection *selection = preflight->selection;
	List *withheld;
	ListCell *cell;

	if (routing == NULL || routing->withheld_pairs == NIL)
		return;
	withheld = list_concat(tables_oids(pairs_tables(routing->withheld_pairs, false)),
						   routing->withheld_parents);
	routing->named_approvals = named != NIL ? APPROVE_TABLE : APPROVE_NEW;
	if (named == NIL)
		named = array_parse(option_value(options, OPTION_APPROVE_NEW));
	foreach(cell, tables_named_exactly(preflight->source, named))
		if (list_member_oid(withheld, lfirst_oid(cell)))
			routing->named = lappend_oid(routing->named, lfirst_oid(cell));
	if (routing->named == NIL)
		return;
	known_approve(routing, routing->named, routing->named_approvals);
	selection->excluded = list_difference_oid(selection->excluded, withheld);
	sort_out(preflight, routing->withheld_pairs, routing->withheld_parents);
	preflight_pair_tables(preflight);
}

/* A job has passed its checks, and is about to write. */
void
routing_record_job_sending(const Preflight *preflight)
{
	if (preflight->writes)
		group_note_sent(preflight->routing);
}

Datum
tandem_explain_route(PG_FUNCTION_ARGS)
{
	char *name = arg_text(fcinfo, 0, "table_name");
	NodeInfo *target = node_lookup(arg_text(fcinfo, 1, "target"));
	Remote *source = remote_connect(node_lookup(arg_text(fcinfo, 2, "source")));
	TableInfo *table = table_find(source, name);
	Routing *routing = routing_load(source, target);
	TableRouting whole = {0};

	remote_close(source);
	withheld_warn(routing, withheld_list(routing, list_make1(table->name)));
	PG_RETURN_TEXT_P(cstring_to_text(routed_select(routing != NULL ? routing_for_table(routing,
																					   table->name)
																   : &whole,
												   table, true)));
}

/* Return the TablePairs that were taken out of a job that writes, because they are withheld. */
List *
routing_withheld_pairs(const Preflight *preflight)
{
	return preflight->routing != NULL ? preflight->routing->withheld_pairs : NIL;
}

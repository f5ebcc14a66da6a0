/*-------------------------------------------------------------------------
 * preflight.c
 *	  Restrict a job's tables to what its target gets, and report what that breaks.
 *
 * A routed table is given a subquery that has its condition and its masks (select.c).  Every
 * statement of the job reads the table through that, so none can see a value without them.
 *
 * A job that writes leaves withheld tables out, as if the user had excluded them.  A job that only
 * reads keeps them, with an error, so that a compare cannot call them equal.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/options.h"
#include "base/text.h"
#include "node/snapshot.h"
#include "route/withheld.h"

/* This lists the validated foreign keys of the tables in $1. */
static const char foreign_keys_sql[] =
	"WITH names AS NOT MATERIALIZED (SELECT c.oid, ARRAY[nspname, relname] AS name"
	"  FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace)"
	" SELECT k.oid, quote_ident(conname),"
	"  (SELECT name FROM names WHERE oid = conrelid),"
	"  (SELECT name FROM names WHERE oid = confrelid),"
	"  ARRAY(SELECT attname FROM unnest(conkey) WITH ORDINALITY a(attnum, n)"
	"   JOIN pg_attribute USING (attnum) WHERE attrelid = conrelid ORDER BY n),"
	"  ARRAY(SELECT attname FROM unnest(confkey) WITH ORDINALITY a(attnum, n)"
	"   JOIN pg_attribute USING (attnum) WHERE attrelid = confrelid ORDER BY n)"
	" FROM pg_constraint k WHERE contype = 'f' AND convalidated AND conparentid = 0"
	"  AND conrelid IN (SELECT unnest($1::oid[]))";

/* The columns of foreign_keys_sql.  The child is the table that refers to the parent. */
enum
{
	FIELD_OID,
	FIELD_NAME,
	FIELD_CHILD,
	FIELD_PARENT,
	FIELD_CHILD_COLUMNS,
	FIELD_PARENT_COLUMNS
};

/*
 * Make a pair's source table have only the rows, columns and values that the target gets, and give
 * the pair the mapping's target name and key.
 */
static void
restrict_pair(TablePair *pair, const TableRouting *routing)
{
	const Mapping *mapping = routing->mapping;
	TableInfo *table = pair->source;
	List *sent = column_names(routing_sent_columns(routing, table));

	if (routing->source_condition == NULL && mapping == NULL)
		return;
	table->subset = psprintf("(%s) routed", routing_select_sql(routing, table));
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

/* Return whether a mapping, which may be NULL, masks or leaves out any of some columns. */
static bool
alters_any(const Mapping *mapping, List *columns)
{
	ListCell *cell;

	foreach(cell, columns)
		if (mapping_find_mask(mapping, lfirst(cell)) != NULL ||
			!mapping_sends_column(mapping, lfirst(cell)))
			return true;
	return false;
}

/*
 * Return whether a route of a child table sends a row only where the row that it refers to goes.
 * The foreign key has the columns "own" in the child and "theirs" in the parent.
 *
 * We can prove that in two cases: the route follows the parent by this very key, or both tables
 * have plain column routers on columns that the key equates.
 */
static bool
keeps_with_parent(const Route *route, const char *parent_name, const TableRouting *parent,
				  List *own, List *theirs)
{
	ListCell *cell;

	if (route_follows_parent(route))
		return strcmp(route->input_table, parent_name) == 0 &&
			   text_lists_equal(route->own_columns, own) &&
			   text_lists_equal(route->input_columns, theirs);
	if (route->plain_column == NULL)
		return false;
	foreach(cell, parent->routes)
	{
		const Route *other = lfirst(cell);

		for (int i = 0; i < list_length(own) && other->plain_column != NULL; i++)
			if (strcmp(list_nth(own, i), route->plain_column) == 0 &&
				strcmp(list_nth(theirs, i), other->plain_column) == 0 &&
				text_lists_equal(route->plain_values, other->plain_values))
				return true;
	}
	return false;
}

/* Return whether some descendant of a table has routes besides the table's own. */
static bool
has_routed_descendant(const Routing *routing, const char *name, const TableRouting *table)
{
	ListCell *cell;

	foreach(cell, routing_table_and_descendants(routing, name))
	{
		TableRouting *descendant = routing_for_table(routing, lfirst(cell));

		if (list_length(descendant->routes) != list_length(table->routes))
			return true;
	}
	return false;
}

/*
 * Return whether a foreign key may fail on the rows that the node gets.  It is taken to, unless we
 * can prove that it holds.
 */
static bool
subset_breaks_key(const Routing *routing, const char *child_name, const char *parent_name,
				  List *own, List *theirs)
{
	TableRouting *child = routing_for_table(routing, child_name);
	TableRouting *parent = routing_for_table(routing, parent_name);
	ListCell *cell;

	if (parent->withheld_reason != NULL || alters_any(child->mapping, own) ||
		alters_any(parent->mapping, theirs) || has_routed_descendant(routing, parent_name, parent))
		return true;
	if (parent->routes == NIL)
		return false;

	/* The node gets only some parent rows, so every route of the child must keep with them. */
	if (has_routed_descendant(routing, child_name, child))
		return true;
	foreach(cell, child->routes)
		if (!keeps_with_parent(lfirst(cell), parent_name, parent, own, theirs))
			return true;
	return child->routes == NIL;
}

/* Return the canonical name of a table, from a field that has an array of schema and name. */
static char *
table_name_at(const PGresult *result, int row, int column)
{
	List *parts = array_parse(PQgetvalue(result, row, column));

	return canonical_name(linitial(parts), lsecond(parts));
}

/* Return a BrokenKey for each foreign key of the tables with these OIDs that may not hold. */
List *
routing_find_broken_keys(const Routing *routing, Remote *source, List *oids)
{
	PGresult *keys = remote_query(source, foreign_keys_sql, 1, array_of_oids(oids));
	List *broken_keys = NIL;

	for (int row = 0; row < PQntuples(keys); row++)
	{
		char *child;
		char *parent;
		BrokenKey *broken;

		if (PQgetisnull(keys, row, FIELD_CHILD) || PQgetisnull(keys, row, FIELD_PARENT))
			continue;
		child = table_name_at(keys, row, FIELD_CHILD);
		parent = table_name_at(keys, row, FIELD_PARENT);
		if (!subset_breaks_key(routing, child, parent,
							   array_parse(PQgetvalue(keys, row, FIELD_CHILD_COLUMNS)),
							   array_parse(PQgetvalue(keys, row, FIELD_PARENT_COLUMNS))))
			continue;
		broken = palloc0(sizeof(BrokenKey));
		broken->constraint = remote_int(keys, row, FIELD_OID);
		broken->table_name = child;
		broken->problem = psprintf("foreign key %s of table %s may not hold on node \"%s\","
								   " which gets only a part of table %s",
								   PQgetvalue(keys, row, FIELD_NAME), child, routing->node->name,
								   parent);
		broken_keys = lappend(broken_keys, broken);
	}
	return broken_keys;
}

/*
 * Raise an error if a column of some tables was renamed or dropped between the job's snapshot and
 * its locks.  The routing was checked under the snapshot, but a query resolves names as of now, as
 * pg_identify_object_as_address() does.
 */
static void
require_same_names(Remote *source, List *oids)
{
	PGresult *renamed;

	if (oids == NIL)
		return;
	renamed = remote_query(
		source,
		"SELECT attrelid::regclass FROM pg_attribute"
		" WHERE attrelid = ANY ($1::oid[]) AND attnum > 0 AND NOT attisdropped"
		" AND attname IS DISTINCT FROM"
		" (pg_identify_object_as_address('pg_class'::regclass, attrelid, attnum))"
		".object_names[3] LIMIT 1",
		1, array_of_oids(oids));
	if (PQntuples(renamed) > 0)
		ereport(ERROR,
				(errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
				 errmsg("table %s on node \"%s\" changed after the snapshot was taken",
						PQgetvalue(renamed, 0, 0), source->node->name),
				 errdetail("A column was renamed or dropped."),
				 errhint("Try again.")));
}

/*
 * Restrict some pairs to what the target gets.  A pair that is withheld, or whose masked rows the
 * target would refuse, gets an error.
 */
static void
restrict_pairs(Preflight *preflight, List *pairs)
{
	Routing *routing = preflight->routing;
	List *restricted = list_copy(routing->input_oids);
	List *inputs = routing_input_tables(routing, preflight->source, pairs_tables(pairs, false));
	ListCell *cell;

	/* A parent or lookup table that was truncated after the snapshot would read as empty. */
	snapshot_lock_tables(preflight->source, inputs);
	foreach(cell, pairs)
	{
		TablePair *pair = lfirst(cell);
		TableRouting *routed = routing_for_table(routing, pair->source->name);
		WithheldItem withheld = {
			.table_name = pair->source->name,
			.reason = routed->withheld_reason,
		};

		if (routed->withheld_reason != NULL)
			pair->error = finding_make(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, pair->source->name,
									   withheld_message(routing, &withheld),
									   "See the view tandem.withheld.");
		if (preflight->writes && pair->error == NULL && routed->mapping != NULL &&
			routed->mapping->limits_columns)
			pair->error = masks_check_table(preflight, pair, routed);
		restrict_pair(pair, routed);
		if (pair->error == NULL && pair->source->subset != NULL)
			restricted = lappend_oid(restricted, pair->source->oid);
	}
	require_same_names(preflight->source, restricted);
}

/*
 * Add a warning for each withheld table and column, in place of any that were added earlier.  In a
 * job that only reads, a withheld table has an error instead.
 */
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
 * For a job that writes, add each of some pairs to the preflight, or to its excluded tables if it
 * is withheld.  Do likewise with "parents", the OIDs of partitioned tables.  Then restrict the new
 * pairs, and make the broken keys and the warnings anew.
 */
static void
exclude_withheld_tables(Preflight *preflight, List *pairs, List *parents)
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
		TableDecision *decision = decision_by_oid(routing, lfirst_oid(cell));
		bool is_withheld = decision != NULL && decision->reason != NULL;
		List **list = is_withheld ? &routing->withheld_parents : &selection->parents;

		*list = lappend_oid(*list, lfirst_oid(cell));
	}
	preflight->pairs = list_concat(preflight->pairs, admitted);
	selection->tables = pairs_tables(preflight->pairs, false);
	selection->excluded = list_concat(list_concat(selection->excluded, routing->withheld_parents),
									  tables_oids(pairs_tables(routing->withheld_pairs, false)));

	restrict_pairs(preflight, admitted);
	preflight->broken_keys = routing_find_broken_keys(
		routing, preflight->source,
		list_concat(tables_oids(selection->tables), selection->parents));
	warn_of_withheld(preflight);
}

/*
 * Load the routing to a preflight's target, and apply it to the preflight's tables.  This is
 * preflight_routing_hook.  It leaves preflight->routing NULL if the target gets everything.
 */
void
routing_apply_to_preflight(Preflight *preflight)
{
	List *pairs = preflight->pairs;
	List *parents = preflight->selection->parents;

	if ((preflight->routing = routing_load(preflight->source, preflight->target->node)) == NULL)
		return;
	if (!preflight->writes)
	{
		restrict_pairs(preflight, pairs);
		warn_of_withheld(preflight);
		return;
	}
	preflight->pairs = preflight->selection->parents = NIL;
	exclude_withheld_tables(preflight, pairs, parents);
}

/*
 * Give a job that writes the withheld tables that its OPTION_APPROVE or OPTION_APPROVE_NEW names
 * without wildcards.  Call this right after preflight_begin().  The approvals are not stored until
 * routing_record_job_sending().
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
	foreach(cell, group_tables_named_exactly(preflight->source, named))
		if (list_member_oid(withheld, lfirst_oid(cell)))
			routing->named_tables = lappend_oid(routing->named_tables, lfirst_oid(cell));
	if (routing->named_tables == NIL)
		return;
	approvals_grant(routing, routing->named_tables, routing->named_approvals);
	selection->excluded = list_difference_oid(selection->excluded, withheld);
	exclude_withheld_tables(preflight, routing->withheld_pairs, routing->withheld_parents);
	preflight_pair_tables(preflight);
}

/* Test the masks again, after the constraints of the target's tables have changed. */
void
routing_check_masks(Preflight *preflight)
{
	ListCell *cell;

	foreach(cell, preflight->routing != NULL ? preflight->pairs : NIL)
	{
		TablePair *pair = lfirst(cell);
		TableRouting *routed = routing_for_table(preflight->routing, pair->source->name);
		TablePair whole = {0};

		if (pair->error != NULL || routed->mapping == NULL || !routed->mapping->limits_columns)
			continue;

		/* The pair's own description has been restricted to what is sent. */
		whole.source =
			linitial(tables_describe(preflight->source, list_make1_oid(pair->source->oid)));
		whole.source->pages = pair->source->pages;
		whole.source->tuples = pair->source->tuples;
		pair->error = masks_check_table(preflight, &whole, routed);
	}
}

/* Record that a job has passed its checks and is about to write; see group_record_sending(). */
void
routing_record_job_sending(const Preflight *preflight)
{
	if (preflight->writes)
		group_record_sending(preflight->routing);
}

/* Return the TablePairs that were taken out of a job that writes, because they are withheld. */
List *
routing_withheld_pairs(const Preflight *preflight)
{
	return preflight->routing != NULL ? preflight->routing->withheld_pairs : NIL;
}

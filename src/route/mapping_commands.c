/*-------------------------------------------------------------------------
 * mapping_commands.c
 *	  The SQL functions that make and drop mappings.
 *
 * A mapping is checked against the source's table as it is made, and the source checks each mask.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_class.h"
#include "utils/builtins.h"
#include "utils/jsonb.h"

#include "base/call.h"
#include "base/text.h"
#include "node/pattern.h"
#include "plan/plan.h"
#include "route/expression.h"
#include "route/placeholders.h"
#include "route/route_catalog.h"

PG_FUNCTION_INFO_V1(tandem_map_table);
PG_FUNCTION_INFO_V1(tandem_unmap_table);

/* Raise an error that says why a table cannot have this mapping. */
static void
refuse(const TableInfo *table, const char *detail, const char *hint)
{
	ereport(ERROR,
			(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			 errmsg("invalid mapping of table %s", table->name),
			 errdetail_internal("%s", detail),
			 errhint("%s", hint)));
}

/* Raise an error unless a column may have this mask.  "key" and "excluded" hold column names. */
static void
check_mask(const TableInfo *table, const TableColumn *column, const Expression *mask, List *key,
		   List *excluded)
{
	ListCell *cell;

	if (list_has_text(excluded, column->name) || column->generated)
		refuse(table,
			   psprintf("Column %s is masked, but it is %s.", column->sql,
						column->generated ? "generated" : "also left out"),
			   "Mask only columns that are sent. A generated one is computed from the masked "
			   "values.");
	if (mask->is_volatile)
		refuse(table, psprintf("The mask of column %s is volatile.", column->sql),
			   "A row must be masked the same way each time, or no compare could be equal. Use a "
			   "hash such as md5().");
	if (mask->whole_row)
		refuse(table, psprintf("The mask of column %s reads the whole row.", column->sql),
			   "Name the columns that it needs, so that one that is added later stays hidden.");
	if (strstr(mask->sql, PLACEHOLDER_START) != NULL)
		refuse(table, psprintf("The mask of column %s has a placeholder.", column->sql),
			   "Only routers can use them.");

	/* A delete carries only the key, so the mask of a key column must need nothing else. */
	if (!list_has_text(key, column->name))
		return;
	foreach(cell, mask->reads)
		if (!list_has_text(key, lfirst(cell)))
			refuse(table,
				   psprintf("The mask of key column %s reads column \"%s\".", column->sql,
							(char *) lfirst(cell)),
				   "Mask a key by its own columns only.");
}

/*
 * Have the source check the masks in the JSON text "expressions", which may be NULL, and return a
 * Mask for each.  The other tables that they read are added to *inputs, as ExpressionInputs.
 */
static List *
make_masks(Remote *source, const TableInfo *table, const char *expressions, List *key,
		   List *excluded, List **inputs)
{
	List *masks;
	ListCell *cell;

	if (expressions != NULL && *expressions != '{')
		refuse(table, "\"expressions\" is not a JSON object.",
			   "Write '{\"email\": \"md5(email)\"}'.");
	masks = mapping_catalog_parse_masks(expressions);
	foreach(cell, masks)
	{
		Mask *mask = lfirst(cell);
		const TableColumn *column = source_column_or_error(table, mask->column);
		Expression *checked = expression_check(source, table,
											   psprintf("mask of column %s", column->sql),
											   "(", mask->sql, psprintf(")::%s", column->type));

		check_mask(table, column, checked, key, excluded);
		*inputs = expression_add_inputs(*inputs, checked);
		mask->column = column->name;
		mask->sql = checked->sql;
		mask->reads = checked->reads;
		mask->ignores_settings = checked->ignores_settings;
	}
	return masks;
}

/*
 * Return the names of the columns that a mapping which hides something is to send.  A generated
 * column may be computed from what is hidden, so it is left out unless it is in the key.  Raises an
 * error if an excluded column does not exist or is in the key.
 */
static List *
choose_sent_columns(const TableInfo *table, List *key, List *excluded)
{
	List *sent = NIL;
	ListCell *cell;

	foreach(cell, excluded)
		if (list_has_text(key, source_column_or_error(table, lfirst(cell))->name))
			refuse(table,
				   psprintf("Column \"%s\" is left out, but it is part of the key.",
							(char *) lfirst(cell)),
				   "Name another key in \"key_columns\", or mask the column.");
	for (int i = 0; i < table->ncolumns; i++)
	{
		const TableColumn *column = &table->columns[i];

		if (!list_has_text(excluded, column->name) &&
			(!column->generated || list_has_text(key, column->name)))
			sent = lappend(sent, column->name);
	}
	return sent;
}

/*
 * Give a mapping the target name that the user chose.  Raises an error unless the table is a leaf.
 */
static void
set_target_name(Remote *source, const TableInfo *table, const Pattern *name, Mapping *mapping)
{
	PGresult *children = remote_query(source, "SELECT FROM pg_inherits WHERE inhparent = $1::oid",
									  1, int_text(table->oid));

	if (PQntuples(children) > 0 || table->relkind != RELKIND_RELATION)
		refuse(table, "A table with partitions or children cannot be given another name.",
			   "Map each of its leaves.");
	mapping->target_schema = name->qualified ? name->schema.literal : table->schema;
	mapping->target_name = name->name.literal;
}

/* Approve all columns that a table and its descendants have now, in memory. */
static void
approve_present_columns(Routing *routing, const char *table_name)
{
	List *oids = NIL;
	ListCell *cell;

	foreach(cell, routing_table_and_descendants(routing, table_name))
	{
		TableDecision *decision = decision_by_name(routing, lfirst(cell));

		if (decision != NULL)
			oids = lappend_oid(oids, decision->oid);
	}
	approvals_grant(routing, oids, APPROVE_COLUMNS);
}

/*
 * tandem.map_table(node_group, table_name, target_table, key_columns, exclude_columns,
 *                  expressions, source)
 *
 * Make a group's mapping of a table, in place of any that it had.
 */
Datum
tandem_map_table(PG_FUNCTION_ARGS)
{
	List *key_columns = arg_text_list(fcinfo, 3, "key_columns");
	List *excluded = arg_text_list(fcinfo, 4, "exclude_columns");
	char *expressions = PG_ARGISNULL(5)
							? NULL
							: DatumGetCString(DirectFunctionCall1(jsonb_out, PG_GETARG_DATUM(5)));
	Pattern *renamed = PG_ARGISNULL(2) ? NULL : pattern_parse(arg_text_or_null(fcinfo, 2), false);
	Remote *source = group_connect_source(fcinfo, 6);
	char *group = arg_text(fcinfo, 0, "node_group");
	TableInfo *table = table_find(source, arg_text(fcinfo, 1, "table_name"));
	List *key = key_columns != NIL ? key_columns : table_key_names(table);
	Mapping mapping = {
		.table_name = table->name,
		.key_columns = key_columns,
		.limits_columns = excluded != NIL || expressions != NULL,
		.excluded = excluded,
	};
	List *inputs = NIL;
	Routing *routing;
	int64 mapping_id;
	ListCell *cell;

	/* This raises an error unless the named columns exist and can be ordered. */
	if (key_columns != NIL)
		(void) key_order_make(source, table, key_columns, KEYS_PORTABLE);
	if (renamed != NULL)
		set_target_name(source, table, renamed, &mapping);
	mapping.masks = make_masks(source, table, expressions, key, excluded, &inputs);
	foreach(cell, key)
		if (source_column_or_error(table, lfirst(cell))->generated && mapping.limits_columns)
			refuse(table,
				   psprintf("Key column \"%s\" is generated, and could give away what is hidden.",
							(char *) lfirst(cell)),
				   "Name another key in \"key_columns\".");

	routing = group_begin_change(source, group);
	(void) mapping_catalog_delete(source->node->name, group, table->name);
	if (mapping.limits_columns)
		mapping.sent_columns = choose_sent_columns(table, key, excluded);
	mapping_id = mapping_catalog_insert(source->node->name, group, &mapping, expressions);
	group_record_inputs(routing, -mapping_id, inputs);

	/* By making the mapping, the user has decided on every column that there is now. */
	routing = group_reload(routing);
	approve_present_columns(routing, table->name);
	group_end_change(routing);
	routing_record_covered_tables(source);
	remote_close(source);
	PG_RETURN_VOID();
}

/*
 * tandem.unmap_table(node_group, table_name, source)
 *
 * Remove a mapping.  The name is first tried as the view tandem.mappings shows it, which works even
 * if the table is gone or the source is unreachable.  Only then does the source resolve it.
 */
Datum
tandem_unmap_table(PG_FUNCTION_ARGS)
{
	char *name = arg_text(fcinfo, 1, "table_name");
	char *source = arg_text(fcinfo, 2, "source");
	char *group;

	groups_prepare_removal(source);
	group = arg_text(fcinfo, 0, "node_group");
	if (!mapping_catalog_delete(source, group, name))
	{
		TableInfo *table = table_find(group_connect_source(fcinfo, 2), name);

		if (!mapping_catalog_delete(source, group, table->name))
			ereport(ERROR,
					(errcode(ERRCODE_UNDEFINED_OBJECT),
					 errmsg("table %s has no mapping for group \"%s\"", name, group),
					 errhint("The view tandem.mappings lists the mappings.")));
	}
	covered_catalog_delete_undefined();
	PG_RETURN_VOID();
}

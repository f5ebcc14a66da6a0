/*-------------------------------------------------------------------------
 * mappings.c
 *	  Make and drop mappings.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_class.h"
#include "utils/builtins.h"
#include "utils/json.h"
#include "utils/jsonb.h"

#include "base/call.h"
#include "base/catalog.h"
#include "base/text.h"
#include "node/pattern.h"
#include "plan/plan.h"
#include "route/withheld.h"

PG_FUNCTION_INFO_V1(tandem_map_table);
PG_FUNCTION_INFO_V1(tandem_unmap_table);

static void
refuse(const TableInfo *table, const char *detail, const char *hint)
{
	ereport(ERROR,
			(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			 errmsg("invalid mapping of table %s", table->name),
			 errdetail_internal("%s", detail),
			 errhint("%s", hint)));
}

/* A delete carries only the key, so a key's mask must do with that. */
static void
check_mask(const TableInfo *table, const TableColumn *column, const Expression *mask, List *key, List *excluded)
{
	ListCell *cell;

	if (list_has_text(excluded, column->name) || column->generated)
		refuse(table, psprintf("Column %s is masked, but it is %s.", column->sql, column->generated ? "generated" : "also left out"),
			   "Mask only columns that are sent. A generated one is computed from the masked values.");
	if (mask->is_volatile)
		refuse(table, psprintf("The mask of column %s is volatile.", column->sql),
			   "A row must be masked the same way each time, or no compare could be equal. Use a hash such as md5().");
	if (mask->whole_row)
		refuse(table, psprintf("The mask of column %s reads the whole row.", column->sql),
			   "Name the columns that it needs, so that one that is added later stays hidden.");
	if (strstr(mask->sql, PLACEHOLDER_START) != NULL)
		refuse(table, psprintf("The mask of column %s has a placeholder.", column->sql), "Only routers can use them.");
	foreach(cell, list_has_text(key, column->name) ? mask->reads : NIL)
		if (!list_has_text(key, lfirst(cell)))
			refuse(table, psprintf("The mask of key column %s reads column \"%s\".", column->sql, (char *) lfirst(cell)),
				   "Mask a key by its own columns only.");
}

/* The "masks" of the store, from the argument "expressions".  *inputs gets the other tables read. */
static char *
check_masks(Remote *source, const TableInfo *table, const char *expressions, List *key,
			List *excluded, List **inputs)
{
	CatalogResult *given;
	List *members = NIL;

	if (expressions != NULL && *expressions != '{')
		refuse(table, "\"expressions\" is not a JSON object.", "Write '{\"email\": \"md5(email)\"}'.");
	given = catalog_query("SELECT key, coalesce(value, 'NULL') FROM jsonb_each_text($1::jsonb)", 1, expressions);
	for (int row = 0; row < given->count; row++)
	{
		const TableColumn *column = route_column(table, given->values[row][0]);
		Expression *mask = expression_check(source, table, psprintf("mask of column %s", column->sql), "(", given->values[row][1],
											psprintf(")::%s", column->type));
		StringInfoData member;

		check_mask(table, column, mask, key, excluded);
		*inputs = expression_add_inputs(*inputs, mask);
		initStringInfo(&member);
		escape_json(&member, column->name);
		appendStringInfo(&member, ": %s",
						 catalog_query("SELECT jsonb_build_object('sql', $1, 'reads', $2::text[],"
									   " 'ignores_settings', $3::bool)",
									   3, mask->sql, array_of_texts(mask->reads),
									   bool_text(mask->ignores_settings))
							 ->values[0][0]);
		members = lappend(members, member.data);
	}
	return psprintf("{%s}", join_text(members, ", "));
}

/* The names of the columns to send.  A generated one may be made from what is hidden, so it stays out unless it is in the key. */
static List *
sent_columns(const TableInfo *table, List *key, List *excluded)
{
	List *sent = NIL;
	ListCell *cell;

	foreach(cell, excluded)
		if (list_has_text(key, route_column(table, lfirst(cell))->name))
			refuse(table, psprintf("Column \"%s\" is left out, but it is part of the key.", (char *) lfirst(cell)),
				   "Name another key in \"key_columns\", or mask the column.");
	for (int i = 0; i < table->ncolumns; i++)
		if (!list_has_text(excluded, table->columns[i].name) && (!table->columns[i].generated || list_has_text(key, table->columns[i].name)))
			sent = lappend(sent, table->columns[i].name);
	return sent;
}

Datum
tandem_map_table(PG_FUNCTION_ARGS)
{
	List *key_columns = arg_text_list(fcinfo, 3, "key_columns");
	List *excluded = arg_text_list(fcinfo, 4, "exclude_columns");
	char *expressions = PG_ARGISNULL(5) ? NULL : DatumGetCString(DirectFunctionCall1(jsonb_out, PG_GETARG_DATUM(5)));
	Pattern *renamed = PG_ARGISNULL(2) ? NULL : pattern_parse(arg_text_or_null(fcinfo, 2), false);
	Remote *source = route_connect(fcinfo, 6);
	TableInfo *table = table_find(source, arg_text(fcinfo, 1, "table_name"));
	List *key = key_columns != NIL ? key_columns : table_key_names(table);
	List *inputs = NIL;
	List *tree = NIL;
	CatalogResult *added;
	Routing *routing;
	char *masks;
	ListCell *cell;

	if (key_columns != NIL)
		(void) key_order_make(source, table, key_columns, KEYS_PORTABLE);
	if (renamed != NULL && PQntuples(remote_query(source, "SELECT FROM pg_inherits WHERE inhparent = $1::oid", 1, int_text(table->oid))) +
								   (table->relkind != RELKIND_RELATION) >
							   0)
		refuse(table, "A table with partitions or children cannot be given another name.", "Map each of its leaves.");
	masks = check_masks(source, table, expressions, key, excluded, &inputs);
	foreach(cell, key)
		if (route_column(table, lfirst(cell))->generated && (excluded != NIL || expressions != NULL))
			refuse(table, psprintf("Key column \"%s\" is generated, and could give away what is hidden.", (char *) lfirst(cell)),
				   "Name another key in \"key_columns\".");

	routing = group_begin_change(source, arg_text(fcinfo, 0, "node_group"));
	(void) catalog_query("DELETE FROM tandem.mapping WHERE (owner, source, node_group, table_name) = ($1::oid, $2, $3, $4)",
						 4, catalog_owner(), source->node->name, arg_text(fcinfo, 0, "node_group"), table->name);
	added = catalog_query("INSERT INTO tandem.mapping (owner, source, node_group, table_name,"
						  " target_schema, target_name, key_columns, exclude_columns, expressions,"
						  " sent_columns, masks) VALUES ($1::oid, $2, $3, $4, $5, $6,"
						  " nullif($7::text[], '{}'), nullif($8::text[], '{}'), $9::jsonb,"
						  " $10::text[], $11::jsonb) RETURNING mapping_id",
						  11, catalog_owner(), source->node->name, arg_text(fcinfo, 0, "node_group"), table->name,
						  renamed == NULL ? NULL : (renamed->qualified ? renamed->schema.literal : table->schema),
						  renamed == NULL ? NULL : renamed->name.literal, array_of_texts(key_columns), array_of_texts(excluded), expressions,
						  excluded != NIL || expressions != NULL ? array_of_texts(sent_columns(table, key, excluded)) : NULL, masks);
	group_note_inputs(routing, -text_to_int(added->values[0][0]), inputs);

	/* The mapping has decided on every column that there is now. */
	routing = group_reread(routing);
	foreach(cell, routing_tree(routing, table->name))
		if (admission_named(routing, lfirst(cell)) != NULL)
			tree = lappend_oid(tree, admission_named(routing, lfirst(cell))->oid);
	known_approve(routing, tree, APPROVE_COLUMNS);
	group_end_change(routing);
	routing_record_covered_tables(source);
	remote_close(source);
	PG_RETURN_VOID();
}

static bool
delete_mapping(FunctionCallInfo fcinfo, const char *table_name)
{
	return catalog_query("DELETE FROM tandem.mapping WHERE (owner, source, node_group, table_name) = ($1::oid, $2, $3, $4)",
						 4, catalog_owner(), arg_text(fcinfo, 2, "source"), arg_text(fcinfo, 0, "node_group"), table_name)
			   ->processed > 0;
}

/* The name as the view has it serves even if the table is gone. */
Datum
tandem_unmap_table(PG_FUNCTION_ARGS)
{
	char *name = arg_text(fcinfo, 1, "table_name");

	groups_keep_definitions(arg_text(fcinfo, 2, "source"));
	if (!delete_mapping(fcinfo, name) && !delete_mapping(fcinfo, table_find(route_connect(fcinfo, 2), name)->name))
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_OBJECT),
				 errmsg("table %s has no mapping for group \"%s\"", name, arg_text(fcinfo, 0, "node_group")),
				 errhint("The view tandem.mappings lists the mappings.")));
	routing_drop_relations();
	PG_RETURN_VOID();
}

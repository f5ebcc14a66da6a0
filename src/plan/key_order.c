/*-------------------------------------------------------------------------
 * key_order.c
 *	  Find out how a node sorts a table by some of its columns.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_type.h"

#include "base/text.h"
#include "plan/internal.h"

#define DEFAULT_COLLATION "pg_catalog.\"default\""

/*
 * Describe the columns named in $2 of table $1, with the operators that ORDER BY would use for
 * each.
 *
 * Those belong to the default B-tree operator class of the column's base type.  Failing that, it is
 * the class for its kind of type, such as anyenum, or that of a type to which it is
 * binary-coercible.  The operators need not be in pg_catalog (citext), nor have the usual names
 * (hstore).
 */
/* clang-format off */
static const char *const order_query =
	"WITH RECURSIVE layers (n, type) AS ("
	"  SELECT wanted.n, a.atttypid"
	"  FROM unnest($2::text[]) WITH ORDINALITY wanted (name, n)"
	"  JOIN pg_attribute a ON a.attrelid = $1::oid AND a.attname = wanted.name"
	"  UNION ALL"
	"  SELECT n, t.typbasetype FROM layers JOIN pg_type t ON t.oid = type AND t.typtype = 'd') "
	"SELECT quote_ident(a.attname), " TYPE_NAME_SQL("t.oid", "-1") ","
	"  t.oid, t.typtype, t.oid <> a.atttypid,"
	"  (SELECT format('%s.%I', collnamespace::regnamespace, collname)"
	"   FROM pg_collation WHERE oid = a.attcollation),"
	"  ARRAY(SELECT CASE WHEN o.oprnamespace = 'pg_catalog'::regnamespace THEN o.oprname::text"
	"          ELSE format('OPERATOR(%s.%s)', o.oprnamespace::regnamespace, o.oprname) END"
	"        FROM pg_amop m JOIN pg_operator o ON o.oid = m.amopopr"
	"        WHERE m.amopfamily = class.opcfamily"
	"          AND m.amoplefttype = class.opcintype AND m.amoprighttype = class.opcintype"
	"        ORDER BY m.amopstrategy) "
	"FROM layers "
	"JOIN pg_type t ON t.oid = type AND t.typtype <> 'd' "
	"JOIN pg_attribute a ON a.attrelid = $1::oid AND a.attname = ($2::text[])[n] "
	"LEFT JOIN LATERAL ("
	"  SELECT c.opcfamily, c.opcintype"
	"  FROM pg_opclass c JOIN pg_am am ON am.oid = c.opcmethod"
	"    JOIN pg_type i ON i.oid = c.opcintype"
	"  WHERE am.amname = 'btree' AND c.opcdefault AND ("
	"    i.oid = t.oid"
	"    OR i.oid = CASE WHEN t.typtype = 'e' THEN 'anyenum' WHEN t.typtype = 'c' THEN 'record'"
	"      WHEN t.typtype = 'r' THEN 'anyrange' WHEN t.typtype = 'm' THEN 'anymultirange'"
	"      WHEN t.typelem <> 0 AND t.typlen = -1 THEN 'anyarray' END::regtype"
	"    OR i.oid IN (SELECT casttarget FROM pg_cast"
	"      WHERE castsource = t.oid AND castmethod = 'b' AND castcontext = 'i'))"
	"  ORDER BY i.oid = t.oid DESC, i.typispreferred DESC LIMIT 1) class ON true "
	"ORDER BY n";
/* clang-format on */

/* The columns of order_query. */
enum
{
	FIELD_PLAIN_NAME,
	FIELD_TYPE_NAME,
	FIELD_TYPE_OID,
	FIELD_TYPE_KIND,
	FIELD_IS_DOMAIN,
	FIELD_COLLATION,
	FIELD_OPERATORS
};

/* Return the names of the columns of a table's key, or raise an error if it has none. */
static List *
key_column_names(const TableInfo *table)
{
	if (table->nkeys == 0)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("table %s has no key", table->name),
				 errdetail("It has no primary key, and no plain unique index on NOT NULL columns."),
				 errhint("Name the columns to cut by with "
						 "create_boundaries(..., key_columns => ...).")));
	return table_key_names(table);
}

/*
 * Append a column to an order.  Raises an error if the table lacks it, or the order already has it.
 */
static void
add_column(KeyOrder *order, const char *name)
{
	const TableColumn *column = table_column(order->table, name);

	if (column == NULL)
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_COLUMN),
				 errmsg("column \"%s\" of table %s does not exist", name, order->table->name),
				 errhint("Write each name in \"key_columns\" as it is stored, "
						 "without SQL quoting.")));
	for (int i = 0; i < order->ncolumns; i++)
		if (strcmp(order->columns[i].name, name) == 0)
			ereport(ERROR,
					(errcode(ERRCODE_DUPLICATE_COLUMN),
					 errmsg("key column \"%s\" of table %s is named twice",
							name, order->table->name),
					 errhint("Name each column once.")));
	order->columns[order->ncolumns++] =
		(OrderColumn) {.name = column->name, .sql = column->sql, .not_null = column->not_null};
}

/*
 * Fill in column n of an order from its row of order_query.  Raises an error if it cannot be
 * sorted.
 */
static void
describe_column(KeyOrder *order, int n, const PGresult *result, KeyStyle style)
{
	OrderColumn *column = &order->columns[n];
	List *operators = array_parse(PQgetvalue(result, n, FIELD_OPERATORS));
	Oid type = (Oid) remote_int(result, n, FIELD_TYPE_OID);
	char kind = PQgetvalue(result, n, FIELD_TYPE_KIND)[0];

	column->type = remote_text(result, n, FIELD_TYPE_NAME);
	if (list_length(operators) != KEY_COMPARISONS)
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_FUNCTION),
				 errmsg("cannot sort table %s by column \"%s\"",
						order->table->name, column->name),
				 errdetail("Type %s has no default ordering.", column->type),
				 errhint("Choose other \"key_columns\".")));
	for (int i = 0; i < KEY_COMPARISONS; i++)
		column->operators[i] = list_nth(operators, i);

	column->collation = remote_text(result, n, FIELD_COLLATION);
	column->is_integer = type == INT2OID || type == INT4OID || type == INT8OID;
	column->is_composite = kind == TYPTYPE_COMPOSITE;
	if (style == KEYS_READABLE)
	{
		column->sql = remote_text(result, n, FIELD_PLAIN_NAME);
		if (column->collation != NULL && strcmp(column->collation, DEFAULT_COLLATION) == 0)
			column->collation = NULL;
	}

	/* The operators on enums do not accept a domain over one, so cast it to its base type. */
	if (kind == TYPTYPE_ENUM && remote_bool(result, n, FIELD_IS_DOMAIN))
		column->sql = psprintf("%s::%s", column->sql, column->type);
}

/*
 * Make an order from a list of column names, without asking the node.  NIL means the table's key.
 * Such an order has no types or operators, so it serves to sample and to store keys, but not to
 * write predicates.
 */
KeyOrder *
key_order_from_names(const TableInfo *table, List *columns)
{
	KeyOrder *order = palloc0(sizeof(KeyOrder));
	ListCell *cell;

	if (columns == NIL)
		columns = key_column_names(table);
	if (list_length(columns) > INDEX_MAX_KEYS)
		ereport(ERROR,
				(errcode(ERRCODE_TOO_MANY_COLUMNS),
				 errmsg("too many key columns for table %s: %d",
						table->name, list_length(columns)),
				 errhint("Name at most %d columns.", INDEX_MAX_KEYS)));
	order->table = table;
	foreach(cell, columns)
		add_column(order, lfirst(cell));
	return order;
}

/*
 * Make a complete order from a list of column names, at the cost of one query.  NIL means the
 * table's key.  The order points to the TableInfo, which the caller must keep.
 */
KeyOrder *
key_order_make(Remote *remote, const TableInfo *table, List *columns, KeyStyle style)
{
	KeyOrder *order = key_order_from_names(table, columns);
	PGresult *result = remote_query(remote, order_query, 2, int_text(table->oid),
									key_order_names_text(order));

	if (PQntuples(result) != order->ncolumns)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("table %s on node \"%s\" has lost a key column",
						table->name, remote->node->name),
				 errdetail("The table was changed after it was described."),
				 errhint("Try again.")));
	for (int i = 0; i < order->ncolumns; i++)
		describe_column(order, i, result, style);
	return order;
}

/* Write the names of an order's columns as the text of an array. */
char *
key_order_names_text(const KeyOrder *order)
{
	List *names = NIL;

	for (int i = 0; i < order->ncolumns; i++)
		names = lappend(names, order->columns[i].name);
	return array_of_texts(names);
}

/* Write the values of a key as the text of an array. */
char *
key_array_text(const KeyOrder *order, char *const *key)
{
	StringInfoData array;

	initStringInfo(&array);
	for (int i = 0; i < order->ncolumns; i++)
		array_append_text(&array, key[i]);
	return array_finish(&array);
}

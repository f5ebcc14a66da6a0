/*-------------------------------------------------------------------------
 * parents.c
 *	  Find out how a table is joined to its parent or lookup table.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "route/route.h"

/* Our connections search only pg_catalog, where a type such as citext would be compared as text. */
char *
equality_operator(Remote *source, const TableColumn *left, const TableColumn *right)
{
	PGresult *found = remote_query(source,
								   "WITH RECURSIVE types(side, oid) AS (VALUES (1,"
								   " $1::regtype::oid), (2, $2::regtype::oid) UNION"
								   " SELECT side, typbasetype FROM types JOIN pg_type USING (oid)"
								   " WHERE typtype = 'd') SELECT format('OPERATOR(%s.=)',"
								   " oprnamespace::regnamespace) FROM pg_operator"
								   " JOIN pg_type t ON t.oid = oprleft WHERE oprname = '='"
								   " AND oprnamespace = typnamespace"
								   " AND (1, oprleft) IN (TABLE types)"
								   " AND (2, oprright) IN (TABLE types)",
								   2, left->type, right->type);

	return PQntuples(found) > 0 ? remote_text(found, 0, 0) : "=";
}

/*
 * Each distinct foreign key of a tree's leaves to a parent, on the given columns if any: its two
 * column lists, and whether all leaves have it.
 */
static PGresult *
keys_to_parent(Remote *source, Oid table, Oid parent, List *columns)
{
	return remote_query(source,
						"WITH RECURSIVE tree(oid) AS (SELECT $1::oid UNION SELECT inhrelid"
						" FROM pg_inherits, tree WHERE inhparent = oid), leaves AS (SELECT oid"
						" FROM tree JOIN pg_class USING (oid)"
						" WHERE relkind = 'r' OR (oid = $1::oid"
						" AND NOT relhassubclass)), keys AS (SELECT conrelid, convalidated, m.*"
						" FROM pg_constraint, LATERAL ( SELECT array_agg(c.attname::text"
						" ORDER BY n) AS own, array_agg(p.attname::text ORDER BY n) AS theirs"
						" FROM unnest(conkey, confkey) WITH ORDINALITY k(child, parent, n)"
						" JOIN pg_attribute c ON (c.attrelid, c.attnum) = (conrelid, child)"
						" JOIN pg_attribute p ON (p.attrelid, p.attnum) = (confrelid, parent)) m"
						" WHERE contype = 'f' AND confrelid = $2::oid"
						" AND conrelid IN (TABLE leaves)) SELECT own, theirs,"
						" count(DISTINCT conrelid) = (SELECT count(*)"
						" FROM leaves), bool_and(convalidated) FROM keys"
						" WHERE $3::text[] = '{}' OR (own @> $3 AND own <@ $3)"
						" GROUP BY own, theirs",
						3, int_text(table), int_text(parent), array_of_texts(columns));
}

/* Do foreign keys still keep a parent router's rows from preceding their parents? */
bool
route_is_enforced(Remote *source, const Routing *routing, const Route *route)
{
	const CatalogTable *table = catalog_table_named(routing->catalog, route->table_name);
	const CatalogTable *parent = catalog_table_named(routing->catalog, route->input_table);
	PGresult *keys;

	if (!route->enforced || table == NULL || parent == NULL)
		return false;
	keys = keys_to_parent(source, table->oid, parent->oid, route->own_columns);
	return PQntuples(keys) == 1 && remote_bool(keys, 0, 2) && remote_bool(keys, 0, 3);
}

/*
 * For columns $2 of tree $1, and key $4 of tree $3: a table that the columns refer to; whether the
 * second tree refers to them; and whether foreign keys lead from each of them, and from its column
 * of the key, to one column.
 */
static const char references_sql[] =
	"WITH RECURSIVE tree(side, oid) AS (VALUES (1, $1::oid), (2, $3::oid)"
	"  UNION SELECT side, inhrelid FROM pg_inherits, tree WHERE inhparent = oid),"
	" links AS (SELECT k.oid, conrelid, c.attname::text COLLATE \"default\" AS own, confrelid,"
	"   p.attname::text COLLATE \"default\" AS theirs FROM pg_constraint k,"
	"   unnest(conkey, confkey) n(child, parent), pg_attribute c, pg_attribute p"
	"  WHERE contype = 'f' AND (c.attrelid, c.attnum, p.attrelid, p.attnum)"
	"   = (conrelid, child, confrelid, parent)),"
	" reach(side, place, relid, name) AS (SELECT side, place, oid, name FROM tree,"
	"   unnest(CASE side WHEN 1 THEN $2::text[] ELSE $4::text[] END) WITH ORDINALITY c(name, place)"
	"  UNION SELECT side, place, confrelid, theirs FROM reach JOIN links"
	"   ON (conrelid, own) = (relid, name))"
	" SELECT (SELECT min(confrelid::regclass::text) FROM (SELECT confrelid FROM links"
	"    WHERE (1, conrelid) IN (TABLE tree) GROUP BY oid, confrelid"
	"    HAVING array_agg(own) @> $2 AND array_agg(own) <@ $2) elsewhere),"
	"  EXISTS (SELECT FROM links WHERE (2, conrelid) IN (TABLE tree)"
	"   AND (1, confrelid) IN (TABLE tree) GROUP BY oid HAVING array_agg(theirs) <@ $2),"
	"  (SELECT count(DISTINCT place) = cardinality($2) FROM reach a JOIN reach b"
	"   USING (place, relid, name) WHERE (a.side, b.side) = (1, 2))";

static bool
has_all(List *texts, List *wanted)
{
	ListCell *cell;

	foreach(cell, wanted)
		if (!list_has_text(texts, lfirst(cell)))
			return false;
	return true;
}

/*
 * Columns that have no foreign key to the parent are joined to its key on the user's word.  Refuse
 * them if the catalog says that they mean something else, since the join would pick wrong rows.
 */
static void
require_reference(Remote *source, const TableInfo *table, const TableInfo *parent, List *columns)
{
	List *key = table_key_names(parent);
	PGresult *facts = remote_query(source, references_sql, 4, int_text(table->oid),
								   array_of_texts(columns), int_text(parent->oid), array_of_texts(key));
	const char *detail = NULL;

	if (remote_bool(facts, 0, 2))
		return;
	if (!PQgetisnull(facts, 0, 0))
		detail = psprintf("They refer to table %s.", PQgetvalue(facts, 0, 0));
	else if (remote_bool(facts, 0, 1))
		detail = "It is that table which refers to them.";
	else if (has_all(key, columns) && !text_lists_equal(key, columns))
		detail = "They have the names of its key, but in another order.";
	else if (text_lists_equal(columns, table_key_names(table)) && !text_lists_equal(key, columns) &&
			 has_all(column_names(table_all_columns(parent)), columns))
		detail = "They are the table's own key, and the parent has such columns besides its key.";
	if (detail != NULL)
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_FOREIGN_KEY),
				 errmsg("the columns of table %s do not refer to table %s", table->name,
						parent->name),
				 errdetail_internal("%s", detail),
				 errhint("Name the columns that hold the parent's key. To route a table by one"
						 " that refers to it, use tandem.route_by_lookup() or"
						 " tandem.route_by_query().")));
}

/* Fill in how a route's table refers to its parent, by the given columns if there are any. */
void
route_link_to_parent(Remote *source, Route *route, const TableInfo *table, const TableInfo *parent,
					 List *columns)
{
	PGresult *keys = keys_to_parent(source, table->oid, parent->oid, columns);
	ListCell *cell;

	foreach(cell, columns)
		(void) route_column(table, lfirst(cell));
	if (PQntuples(keys) == 1 && (columns != NIL || remote_bool(keys, 0, 2)))
	{
		route->own_columns = array_parse(PQgetvalue(keys, 0, 0));
		route->input_columns = array_parse(PQgetvalue(keys, 0, 1));
		route->enforced = remote_bool(keys, 0, 2) && remote_bool(keys, 0, 3);
	}
	else if (columns != NIL && list_length(columns) == parent->nkeys)
	{
		require_reference(source, table, parent, columns);
		route->own_columns = columns;
		route->input_columns = table_key_names(parent);
	}
	else
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_FOREIGN_KEY),
				 errmsg("cannot tell how table %s refers to table %s", table->name, parent->name),
				 columns != NIL ? errdetail("The columns are not those of a foreign key, nor as"
											" many as the parent's key has.")
								: errdetail("It, or one of its partitions, does not have exactly"
											" one foreign key to it."),
				 errhint("Name the referencing columns in \"columns\", in the order of the"
						 " parent's key.")));
	route->input_table = parent->name;
	route->reads = route->own_columns;
	for (int i = 0; i < list_length(route->own_columns); i++)
		route->operators = lappend(route->operators, equality_operator(source,
																	   route_column(parent,
																					list_nth(route->input_columns, i)),
																	   route_column(table,
																					list_nth(route->own_columns, i))));
}

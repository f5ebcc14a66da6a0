/*-------------------------------------------------------------------------
 * parents.c
 *	  Find out how a table is joined to its parent or lookup table.
 *
 * A parent router takes its join from a foreign key.  Without one, the user names the columns, and
 * they are joined to the parent's key unless the source's foreign keys contradict that.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "route/routing.h"

/*
 * This lists each distinct foreign key from the leaves of table $1 to table $2.  If the array $3 is
 * not empty, it lists only those on exactly these columns.
 */
static const char parent_keys_sql[] =
	"WITH RECURSIVE tree(oid) AS (SELECT $1::oid"
	"  UNION SELECT inhrelid FROM pg_inherits, tree WHERE inhparent = oid),"
	" leaves AS (SELECT oid FROM tree JOIN pg_class USING (oid)"
	"  WHERE relkind = 'r' OR (oid = $1::oid AND NOT relhassubclass)),"
	" keys AS (SELECT conrelid, convalidated, age(xmin) AS xid_age, m.*"
	"  FROM pg_constraint, LATERAL ("
	"   SELECT array_agg(c.attname::text ORDER BY n) AS own,"
	"    array_agg(p.attname::text ORDER BY n) AS theirs"
	"   FROM unnest(conkey, confkey) WITH ORDINALITY k(child, parent, n)"
	"   JOIN pg_attribute c ON (c.attrelid, c.attnum) = (conrelid, child)"
	"   JOIN pg_attribute p ON (p.attrelid, p.attnum) = (confrelid, parent)) m"
	"  WHERE contype = 'f' AND confrelid = $2::oid AND conrelid IN (TABLE leaves))"
	" SELECT own, theirs, count(DISTINCT conrelid) = (SELECT count(*) FROM leaves),"
	"  bool_and(convalidated),"
	"  bool_or(xid_age BETWEEN 0 AND (SELECT coalesce(max(age(catalog_xmin)), -1)"
	"   FROM pg_replication_slots"
	"   WHERE database = current_database() AND starts_with(slot_name, 'pg_tandem_')))"
	" FROM keys WHERE $3::text[] = '{}' OR (own @> $3 AND own <@ $3) GROUP BY own, theirs";

/* The columns of parent_keys_sql. */
enum
{
	FOREIGN_KEY_OWN_COLUMNS,
	FOREIGN_KEY_PARENT_COLUMNS,
	FOREIGN_KEY_ON_ALL_LEAVES,
	FOREIGN_KEY_IS_VALIDATED,
	FOREIGN_KEY_IS_RECENT /* may a stream still send changes from before it was validated? */
};

/*
 * This tells what the source's foreign keys say about joining columns $2 of table $1 to key $4 of
 * table $3.  Both tables count with their descendants.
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

/* The columns of references_sql. */
enum
{
	REFERENCE_OTHER_TABLE, /* a table that the columns refer to, or null */
	REFERENCE_IS_REVERSED, /* does the second table refer to these columns? */
	REFERENCE_IS_SHARED	   /* does each pair lead, through foreign keys, to one column? */
};

/*
 * Return the equality operator for two columns, as SQL.  It is qualified if it is found in the
 * schema of the left type, after looking through domains.  Our connections search only pg_catalog,
 * where a type such as citext would be compared as text.
 */
char *
route_equality_operator(Remote *source, const TableColumn *left, const TableColumn *right)
{
	PGresult *found = remote_query(
		source,
		"WITH RECURSIVE types(side, oid) AS (VALUES (1, $1::regtype::oid), (2, $2::regtype::oid)"
		"  UNION SELECT side, typbasetype FROM types JOIN pg_type USING (oid) WHERE typtype = 'd')"
		" SELECT format('OPERATOR(%s.=)', oprnamespace::regnamespace)"
		" FROM pg_operator JOIN pg_type t ON t.oid = oprleft"
		" WHERE oprname = '=' AND oprnamespace = typnamespace"
		"  AND (1, oprleft) IN (TABLE types) AND (2, oprright) IN (TABLE types)",
		2, left->type, right->type);

	return PQntuples(found) > 0 ? remote_text(found, 0, 0) : "=";
}

/* Run parent_keys_sql.  "columns" may be NIL. */
static PGresult *
keys_to_parent(Remote *source, Oid table, Oid parent, List *columns)
{
	return remote_query(source, parent_keys_sql, 3, int_text(table), int_text(parent),
						array_of_texts(columns));
}

/* Return whether keys_to_parent() has found just one foreign key, and it holds for every row. */
static bool
key_is_enforced(const PGresult *keys)
{
	return PQntuples(keys) == 1 && remote_bool(keys, 0, FOREIGN_KEY_ON_ALL_LEAVES) &&
		   remote_bool(keys, 0, FOREIGN_KEY_IS_VALIDATED);
}

/*
 * Ask the source whether a parent router still has the foreign keys that it was made with.  They
 * guarantee that no row exists before its parent, so a newly inserted parent has no rows to move.
 *
 * The changes that are being routed are from the past, so the key must have held then too.  That is
 * sure once the transaction that wrote its row is older than the catalog_xmin of all our slots.
 */
bool
route_is_enforced(Remote *source, const Routing *routing, const Route *route)
{
	const SourceTable *table = source_table_by_name(routing->schema, route->table_name);
	const SourceTable *parent = source_table_by_name(routing->schema, route->input_table);
	PGresult *keys;

	if (!route->enforced || table == NULL || parent == NULL)
		return false;
	keys = keys_to_parent(source, table->oid, parent->oid, route->own_columns);

	/* A key that pairs other columns than the router's join does is no guarantee for that join. */
	return key_is_enforced(keys) && !remote_bool(keys, 0, FOREIGN_KEY_IS_RECENT) &&
		   text_lists_equal(array_parse(PQgetvalue(keys, 0, FOREIGN_KEY_OWN_COLUMNS)),
							route->own_columns) &&
		   text_lists_equal(array_parse(PQgetvalue(keys, 0, FOREIGN_KEY_PARENT_COLUMNS)),
							route->input_columns);
}

/* Return whether a list has every string of another. */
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
 * Columns that have no foreign key to the parent are joined to its key on the user's word.  Raise
 * an error if the source's system catalog suggests that they mean something else, since the join
 * would then send the wrong rows.
 */
static void
require_reference(Remote *source, const TableInfo *table, const TableInfo *parent, List *columns)
{
	List *key = table_key_names(parent);
	PGresult *facts = remote_query(source, references_sql, 4, int_text(table->oid),
								   array_of_texts(columns), int_text(parent->oid),
								   array_of_texts(key));
	const char *detail = NULL;

	if (remote_bool(facts, 0, REFERENCE_IS_SHARED))
		return;
	if (!PQgetisnull(facts, 0, REFERENCE_OTHER_TABLE))
		detail = psprintf("They refer to table %s.", PQgetvalue(facts, 0, REFERENCE_OTHER_TABLE));
	else if (remote_bool(facts, 0, REFERENCE_IS_REVERSED))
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

/*
 * Fill in how a route's table is joined to its parent.  "columns" has the referencing columns if
 * the user has named them, and is NIL otherwise.  Raises an error if the join cannot be told.
 */
void
route_link_to_parent(Remote *source, Route *route, const TableInfo *table, const TableInfo *parent,
					 List *columns)
{
	PGresult *keys = keys_to_parent(source, table->oid, parent->oid, columns);
	ListCell *cell;

	foreach(cell, columns)
		(void) source_column_or_error(table, lfirst(cell));
	if (PQntuples(keys) == 1 && (columns != NIL || remote_bool(keys, 0, FOREIGN_KEY_ON_ALL_LEAVES)))
	{
		route->own_columns = array_parse(PQgetvalue(keys, 0, FOREIGN_KEY_OWN_COLUMNS));
		route->input_columns = array_parse(PQgetvalue(keys, 0, FOREIGN_KEY_PARENT_COLUMNS));
		route->enforced = key_is_enforced(keys);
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
	{
		const TableColumn *own = source_column_or_error(table, list_nth(route->own_columns, i));
		const TableColumn *key = source_column_or_error(parent, list_nth(route->input_columns, i));

		route->operators = lappend(route->operators, route_equality_operator(source, key, own));
	}
}

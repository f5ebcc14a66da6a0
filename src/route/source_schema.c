/*-------------------------------------------------------------------------
 * source_schema.c
 *	  Read the names, parents and columns of all of a source's tables.
 *
 * One statement reads them all, so they are consistent even outside a snapshot.  It takes no lock
 * on any of the tables.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "access/transam.h"

#include "base/sorted.h"
#include "base/text.h"
#include "route/source_schema.h"

/*
 * This describes each user table, including the configuration tables of extensions.  The CTEs find
 * the domains that refuse nulls.  The %s takes a further condition on "c" and "n".
 */
static const char tables_sql[] =
	"WITH RECURSIVE domains AS (SELECT oid FROM pg_type WHERE typnotnull"
	"  UNION SELECT contypid FROM pg_constraint WHERE contypid <> 0 AND contype = 'c'"
	"   AND pg_get_expr(conbin, 0) ~ '^\\(+VALUE IS NOT NULL\\)( AND |$)'"
	"  UNION SELECT t.oid FROM pg_type t JOIN domains d ON d.oid = typbasetype),"
	" never_null AS MATERIALIZED (SELECT ARRAY(TABLE domains) AS types)"
	" SELECT c.oid, nspname, relname, relispartition,"
	"  ARRAY(SELECT inhparent FROM pg_inherits WHERE inhrelid = c.oid ORDER BY inhseqno),"
	"  a.names, a.generated, (SELECT ARRAY(SELECT a.names[k] FROM unnest(key) k)"
	"   FROM pg_index, LATERAL (SELECT (indkey::int2[])[0:indnkeyatts - 1] AS key) k"
	"   WHERE indrelid = c.oid AND indisunique AND indisvalid AND indpred IS NULL"
	"    AND key <@ a.not_null ORDER BY indisprimary DESC, indimmediate DESC, indisreplident DESC,"
	"    indnkeyatts, indexrelid::regclass::text COLLATE \"C\" LIMIT 1),"
	"  a.of_domain || ARRAY(SELECT a.names[k] FROM pg_index,"
	"   unnest((indkey::int2[])[0:indnkeyatts - 1]) k WHERE indrelid = c.oid AND indisreplident)"
	" FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace, LATERAL ("
	"  SELECT array_agg(CASE WHEN NOT attisdropped THEN attname END ORDER BY attnum) AS names,"
	"   array_agg(attname ORDER BY attnum) FILTER (WHERE attgenerated <> '') AS generated,"
	"   array_agg(attnum) FILTER (WHERE attnotnull) AS not_null,"
	"   array_agg(attname ORDER BY attnum) FILTER ("
	"    WHERE atttypid = ANY ((SELECT types FROM never_null)::oid[])) AS of_domain"
	"  FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0) a"
	" WHERE relkind IN ('r', 'p')"
	"  AND nspname !~ '^(pg_|information_schema$|tandem_meta$|tandem_dropped$)'"
	"  AND (NOT EXISTS (SELECT FROM pg_depend"
	"    WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e')"
	"   OR c.oid IN (SELECT unnest(extconfig) FROM pg_extension"
	"    WHERE extname NOT IN ('pg_tandem', 'pg_cron')))"
	"  AND %s ORDER BY nspname, relname";

/* The columns of tables_sql. */
enum
{
	FIELD_OID,
	FIELD_SCHEMA,
	FIELD_NAME,
	FIELD_IS_PARTITION,
	FIELD_PARENTS,
	FIELD_COLUMNS,
	FIELD_GENERATED,
	FIELD_KEY,
	FIELD_REQUIRED
};

/*
 * This returns the lineage and has_text_casts of a SourceSchema.
 *
 * After pg_upgrade or the restore of a dump, the system identifier or the database's OID is usually
 * different.  A dump that is restored over the extension's own database changes neither, but it
 * creates the extension anew, so for the local node the extension's OID counts too.
 */
static const char lineage_sql[] =
	"SELECT concat_ws('/', system_identifier, d.oid,"
	"   (SELECT oid FROM pg_extension WHERE extname = 'pg_tandem' AND %s)),"
	"  EXISTS (SELECT FROM pg_cast WHERE oid >= %u AND castsource = 'text'::regtype"
	"   AND castmethod = 'f')"
	" FROM pg_control_system(), pg_database d WHERE datname = current_database()";

/* Make a SourceTable from a row of tables_sql. */
static SourceTable *
table_of_row(const PGresult *result, int row)
{
	SourceTable *table = palloc0(sizeof(SourceTable));
	char *name = canonical_name(PQgetvalue(result, row, FIELD_SCHEMA),
								PQgetvalue(result, row, FIELD_NAME));
	ListCell *cell;

	/* canonical_name() allocates a kilobyte, and there can be many tables. */
	table->name = pstrdup(name);
	pfree(name);
	table->oid = remote_int(result, row, FIELD_OID);
	table->is_partition = remote_bool(result, row, FIELD_IS_PARTITION);
	foreach(cell, array_parse(PQgetvalue(result, row, FIELD_PARENTS)))
		table->parents = lappend_oid(table->parents, text_to_int(lfirst(cell)));
	table->columns = array_parse(PQgetvalue(result, row, FIELD_COLUMNS));
	table->generated = array_parse(PQgetvalue(result, row, FIELD_GENERATED));
	table->key = array_parse(PQgetvalue(result, row, FIELD_KEY));
	table->required = array_parse(PQgetvalue(result, row, FIELD_REQUIRED));
	return table;
}

static int
compare_oids(const ListCell *a, const ListCell *b)
{
	Oid left = ((SourceTable *) lfirst(a))->oid;
	Oid right = ((SourceTable *) lfirst(b))->oid;

	return (left > right) - (left < right);
}

static int
compare_names(const ListCell *a, const ListCell *b)
{
	return strcmp(((SourceTable *) lfirst(a))->name, ((SourceTable *) lfirst(b))->name);
}

/*
 * Read the source's schema, in one round trip.  If the connection is in a transaction with a
 * snapshot, the result is as of that snapshot.
 */
SourceSchema *
source_schema_read(Remote *source)
{
	SourceSchema *schema = palloc0(sizeof(SourceSchema));
	bool is_local = strcmp(source->node->name, LOCAL_NODE) == 0;
	List *results;

	remote_send(source, psprintf("%s; %s",
								 psprintf(lineage_sql, bool_text(is_local), FirstNormalObjectId),
								 psprintf(tables_sql, "true")));
	results = remote_finish_all(source);
	schema->lineage = remote_text(linitial(results), 0, 0);
	schema->has_text_casts = remote_bool(linitial(results), 0, 1);
	for (int row = 0; row < PQntuples(lsecond(results)); row++)
		schema->tables = lappend(schema->tables, table_of_row(lsecond(results), row));

	schema->by_oid = list_copy(schema->tables);
	list_sort(schema->by_oid, compare_oids);
	schema->by_name = list_copy(schema->tables);
	list_sort(schema->by_name, compare_names);
	return schema;
}

/* Return the table of a sorted list that compares equal to "wanted", or NULL. */
static SourceTable *
search(const List *sorted, SourceTable *wanted, list_sort_comparator compare)
{
	ListCell key = {.ptr_value = wanted};
	int position = sorted_position(sorted, &key, compare);

	if (position == list_length(sorted) || compare(list_nth_cell(sorted, position), &key) != 0)
		return NULL;
	return list_nth(sorted, position);
}

/* Return the table with an OID, or NULL if there is none. */
SourceTable *
source_table_by_oid(const SourceSchema *schema, Oid oid)
{
	return search(schema->by_oid, &(SourceTable) {.oid = oid}, compare_oids);
}

/* Return the table with a canonical name, or NULL if there is none. */
SourceTable *
source_table_by_name(const SourceSchema *schema, const char *name)
{
	SourceTable wanted = {.name = unconstify(char *, name)};

	return search(schema->by_name, &wanted, compare_names);
}

/*
 * Return the SourceTable of a table and of each of its ancestors, nearest first.  Unlike
 * routing_table_and_ancestors(), this goes by pg_inherits alone, and ignores former parents.
 */
List *
source_table_ancestry(const SourceSchema *schema, const SourceTable *table)
{
	List *tables = list_make1(unconstify(SourceTable *, table));
	ListCell *cell;

	for (int i = 0; i < list_length(tables); i++)
		foreach(cell, ((SourceTable *) list_nth(tables, i))->parents)
		{
			SourceTable *parent = source_table_by_oid(schema, lfirst_oid(cell));

			if (parent != NULL)
				tables = list_append_unique_ptr(tables, parent);
		}
	return tables;
}

/* Return a query that describes some tables again, for source_schema_is_unchanged(). */
char *
source_schema_recheck_sql(List *oids)
{
	return psprintf(tables_sql, psprintf("c.oid = ANY (%s)", sql_literal(array_of_oids(oids))));
}

/* Flatten a table's description into a string, so that two can be compared. */
static char *
table_text(const SourceTable *table)
{
	return array_of_texts(
		list_make5(table->name, array_of_oids(table->parents), array_of_texts(table->columns),
				   array_of_texts(table->generated),
				   array_of_texts(list_concat_copy(table->key, table->required))));
}

/*
 * Return whether each of some tables is still as the schema has it, or is still absent.  "result"
 * is that of source_schema_recheck_sql() for the same OIDs, which must not have duplicates.
 */
bool
source_schema_is_unchanged(const SourceSchema *schema, List *oids, const PGresult *result)
{
	int expected = 0;
	ListCell *cell;

	foreach(cell, oids)
		expected += source_table_by_oid(schema, lfirst_oid(cell)) != NULL;
	for (int row = 0; row < PQntuples(result); row++)
	{
		SourceTable *present = table_of_row(result, row);
		SourceTable *earlier = source_table_by_oid(schema, present->oid);

		if (earlier == NULL || strcmp(table_text(earlier), table_text(present)) != 0)
			return false;
	}
	return PQntuples(result) == expected;
}

/* Return the attnum of a name in a list like SourceTable's "columns", or zero if it is absent. */
int
source_column_number(const List *columns, const char *name)
{
	for (int i = 0; i < list_length(columns); i++)
		if (list_nth(columns, i) != NULL && strcmp(list_nth(columns, i), name) == 0)
			return i + 1;
	return 0;
}

/* Return the column of a table that has this name.  Raises an error if there is none. */
const TableColumn *
source_column_or_error(const TableInfo *table, const char *name)
{
	const TableColumn *column = table_column(table, name);

	if (column == NULL)
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_COLUMN),
				 errmsg("column \"%s\" of table %s does not exist", name, table->name),
				 errhint("Write the name as it is stored, without SQL quoting.")));
	return column;
}

/*-------------------------------------------------------------------------
 * catalog.c
 *	  Read the names, parents and columns of a source's tables.
 *
 * One statement reads them all, so they are of one moment even outside a snapshot.
 * It takes no lock on any of the tables.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "access/transam.h"

#include "base/sorted.h"
#include "base/text.h"
#include "route/catalog.h"

/* A condition on "c" and "n" goes in place of %s. */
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
	" WHERE relkind IN ('r', 'p') AND nspname !~ '^(pg_|information_schema$|tandem_meta$)'"
	"  AND (NOT EXISTS (SELECT FROM pg_depend"
	"    WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e')"
	"   OR c.oid IN (SELECT unnest(extconfig) FROM pg_extension"
	"    WHERE extname NOT IN ('pg_tandem', 'pg_cron')))"
	"  AND %s ORDER BY nspname, relname";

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
 * pg_upgrade and a restored dump give another system identifier or database.  A dump that is
 * restored over the extension's own database at least creates the extension anew.
 */
static const char lineage_sql[] =
	"SELECT concat_ws('/', system_identifier, d.oid,"
	"   (SELECT oid FROM pg_extension WHERE extname = 'pg_tandem' AND %s)),"
	"  EXISTS (SELECT FROM pg_cast WHERE oid >= %u AND castsource = 'text'::regtype"
	"   AND castmethod = 'f')"
	" FROM pg_control_system(), pg_database d WHERE datname = current_database()";

static CatalogTable *
table_of_row(const PGresult *result, int row)
{
	CatalogTable *table = palloc0(sizeof(CatalogTable));
	char *name = canonical_name(PQgetvalue(result, row, FIELD_SCHEMA),
								PQgetvalue(result, row, FIELD_NAME));
	ListCell *cell;

	/* That buffer has a kilobyte, and the tables can be many. */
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
	Oid left = ((CatalogTable *) lfirst(a))->oid;
	Oid right = ((CatalogTable *) lfirst(b))->oid;

	return (left > right) - (left < right);
}

static int
compare_names(const ListCell *a, const ListCell *b)
{
	return strcmp(((CatalogTable *) lfirst(a))->name, ((CatalogTable *) lfirst(b))->name);
}

Catalog *
catalog_read(Remote *source)
{
	Catalog *catalog = palloc0(sizeof(Catalog));
	bool is_local = strcmp(source->node->name, LOCAL_NODE) == 0;
	List *results;

	remote_send(source, psprintf("%s; %s",
								 psprintf(lineage_sql, bool_text(is_local), FirstNormalObjectId),
								 psprintf(tables_sql, "true")));
	results = remote_finish_all(source);
	catalog->lineage = remote_text(linitial(results), 0, 0);
	catalog->has_text_casts = remote_bool(linitial(results), 0, 1);
	for (int row = 0; row < PQntuples(lsecond(results)); row++)
		catalog->tables = lappend(catalog->tables, table_of_row(lsecond(results), row));
	catalog->by_oid = list_copy(catalog->tables);
	list_sort(catalog->by_oid, compare_oids);
	catalog->by_name = list_copy(catalog->tables);
	list_sort(catalog->by_name, compare_names);
	return catalog;
}

static CatalogTable *
search(const List *sorted, CatalogTable *wanted, list_sort_comparator compare)
{
	ListCell key = {.ptr_value = wanted};
	int position = sorted_position(sorted, &key, compare);

	if (position == list_length(sorted) || compare(list_nth_cell(sorted, position), &key) != 0)
		return NULL;
	return list_nth(sorted, position);
}

/* These two return NULL if there is no such table. */
CatalogTable *
catalog_table(const Catalog *catalog, Oid oid)
{
	return search(catalog->by_oid, &(CatalogTable) {.oid = oid}, compare_oids);
}

CatalogTable *
catalog_table_named(const Catalog *catalog, const char *name)
{
	return search(catalog->by_name, &(CatalogTable) {.name = unconstify(char *, name)},
				  compare_names);
}

/* Return the CatalogTable of a table and of each of its ancestors, nearest first. */
List *
catalog_ancestry(const Catalog *catalog, const CatalogTable *table)
{
	List *tables = list_make1(unconstify(CatalogTable *, table));
	ListCell *cell;

	for (int i = 0; i < list_length(tables); i++)
		foreach(cell, ((CatalogTable *) list_nth(tables, i))->parents)
		{
			CatalogTable *parent = catalog_table(catalog, lfirst_oid(cell));

			if (parent != NULL)
				tables = list_append_unique_ptr(tables, parent);
		}
	return tables;
}

/* Return a query that reads some tables again, for catalog_still_holds(). */
char *
catalog_recheck_sql(List *oids)
{
	return psprintf(tables_sql, psprintf("c.oid = ANY (%s)", sql_literal(array_of_oids(oids))));
}

static char *
table_text(const CatalogTable *table)
{
	return array_of_texts(list_make5(table->name, array_of_oids(table->parents),
									 array_of_texts(table->columns), array_of_texts(table->generated),
									 array_of_texts(list_concat_copy(table->key, table->required))));
}

/* Are these tables, each of which is listed once, still what the catalog says, or still absent? */
bool
catalog_still_holds(const Catalog *catalog, List *oids, const PGresult *result)
{
	int expected = 0;
	ListCell *cell;

	foreach(cell, oids)
		expected += catalog_table(catalog, lfirst_oid(cell)) != NULL;
	for (int row = 0; row < PQntuples(result); row++)
	{
		CatalogTable *present = table_of_row(result, row);
		CatalogTable *earlier = catalog_table(catalog, present->oid);

		if (earlier == NULL || strcmp(table_text(earlier), table_text(present)) != 0)
			return false;
	}
	return PQntuples(result) == expected;
}

/* Return the attnum of a name in a list of columns that may have NULLs, or zero. */
int
column_number(const List *columns, const char *name)
{
	for (int i = 0; i < list_length(columns); i++)
		if (list_nth(columns, i) != NULL && strcmp(list_nth(columns, i), name) == 0)
			return i + 1;
	return 0;
}

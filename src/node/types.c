/*-------------------------------------------------------------------------
 * types.c
 *	  Notice that a table's types were altered after a snapshot.
 *
 * ALTER TYPE on an enum or a composite type locks none of the tables that use it,
 * and values are written out by the present system catalogs, whatever the snapshot.
 * So the rows of one snapshot can read differently from one moment to the next.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "node/types.h"

/*
 * This returns a text for each enum label and each composite type that the columns of a table
 * use, at any depth.  Each text begins with the type's OID.  A new label only adds a text, as
 * it changes no older value.  A label is known by its row's xmin, because it may be renamed and
 * renamed back.
 */
#define VERSIONS_SQL                                                                           \
	"WITH RECURSIVE used(type) AS"                                                             \
	" (SELECT atttypid FROM pg_attribute WHERE attrelid = %u::oid AND attnum > 0"              \
	"  UNION SELECT part FROM used JOIN pg_type t ON t.oid = used.type, " TYPE_PARTS_SQL ")"   \
	" SELECT concat_ws(' ', type, e.oid, e.xmin) FROM used JOIN pg_enum e ON enumtypid = type" \
	" UNION ALL SELECT concat_ws(' ', type, ARRAY(SELECT attnum FROM pg_attribute"             \
	"   WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped ORDER BY 1))"            \
	"  FROM used JOIN pg_type t ON t.oid = type WHERE typtype = 'c'"

/* Is the column's type known to be built in, or a domain or an array over one that is? */
static bool
is_built_in(const TableColumn *column)
{
	return OidIsValid(column->base_type) ||
		   (column->binary != NULL && strncmp(column->binary, "enum", strlen("enum")) != 0);
}

/*
 * Return the query that types_fetch_version() runs, or NULL if the table has only built-in
 * types.
 */
char *
types_version_sql(const TableInfo *table)
{
	for (int i = 0; i < table->ncolumns; i++)
		if (!is_built_in(&table->columns[i]))
			return psprintf("SELECT nullif(ARRAY(" VERSIONS_SQL "), '{}')", table->oid);
	return NULL;
}

/*
 * Return the table's types version, or NULL if its values depend on no type that can be
 * altered.
 */
char *
types_fetch_version(Remote *remote, const TableInfo *table)
{
	char *sql = types_version_sql(table);

	return sql == NULL ? NULL : remote_text(remote_exec(remote, sql), 0, 0);
}

/*
 * If one of the table's types is no longer as "version" describes it, return an error message
 * that names it.  Otherwise, or if "version" is NULL, return NULL.
 */
char *
types_find_altered(Remote *remote, const TableInfo *table, const char *version)
{
	char *type;

	if (version == NULL)
		return NULL;
	type = remote_text(
		remote_query(remote,
					 psprintf("SELECT min(format_type(split_part(gone, ' ', 1)::oid, NULL))"
							  " FROM (SELECT unnest($1::text[]) EXCEPT (" VERSIONS_SQL ")) g(gone)",
							  table->oid),
					 1, version),
		0, 0);
	return type == NULL
			   ? NULL
			   : psprintf("type %s on node \"%s\" was altered after the snapshot was taken", type,
						  remote->node->name);
}

/*-------------------------------------------------------------------------
 * types.c
 *	  Notice that a table's types were altered after a snapshot.
 *
 * ALTER TYPE on an enum or a composite type locks none of the tables that use it,
 * and values are written out by the present catalog, whatever the snapshot.  So
 * the rows of one snapshot can read differently from one moment to the next.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "node/types.h"

/*
 * A text, which begins with the type's OID, for each label and each composite
 * type in the columns of a table.  A new label changes no older value.  A label
 * is known by its row's xmin, as it may be renamed and renamed back.
 */
#define VERSIONS_SQL                                                                                          \
	"WITH RECURSIVE used(type) AS (SELECT atttypid FROM pg_attribute WHERE attrelid = %u::oid AND attnum > 0" \
	"  UNION SELECT part FROM used JOIN pg_type t ON t.oid = used.type, " TYPE_PARTS_SQL ")"                  \
	" SELECT concat_ws(' ', type, e.oid, e.xmin) FROM used JOIN pg_enum e ON enumtypid = type"                \
	" UNION ALL SELECT concat_ws(' ', type, ARRAY(SELECT attnum FROM pg_attribute"                            \
	"   WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped ORDER BY 1))"                           \
	"  FROM used JOIN pg_type t ON t.oid = type WHERE typtype = 'c'"

static bool
is_built_in(const TableColumn *column)
{
	return OidIsValid(column->base_type) || (column->binary != NULL && strncmp(column->binary, "enum", strlen("enum")) != 0);
}

/* The query behind types_fetch_version(); NULL if the table has only built-in types. */
char *
types_version_sql(const TableInfo *table)
{
	for (int i = 0; i < table->ncolumns; i++)
		if (!is_built_in(&table->columns[i]))
			return psprintf("SELECT nullif(ARRAY(" VERSIONS_SQL "), '{}')", table->oid);
	return NULL;
}

/* What the table's values depend on; NULL if on nothing that can be altered. */
char *
types_fetch_version(Remote *remote, const TableInfo *table)
{
	char *sql = types_version_sql(table);

	return sql == NULL ? NULL : remote_text(remote_exec(remote, sql), 0, 0);
}

/* Names a type that is no longer as in that version, in the words of an error; NULL if there is none. */
char *
types_find_altered(Remote *remote, const TableInfo *table, const char *version)
{
	char *type;

	if (version == NULL)
		return NULL;
	type = remote_text(remote_query(remote,
									psprintf("SELECT min(format_type(split_part(gone, ' ', 1)::oid, NULL))"
											 " FROM (SELECT unnest($1::text[]) EXCEPT (" VERSIONS_SQL ")) g(gone)",
											 table->oid),
									1, version),
					   0, 0);
	return type == NULL ? NULL : psprintf("type %s on node \"%s\" was altered after the snapshot was taken", type, remote->node->name);
}

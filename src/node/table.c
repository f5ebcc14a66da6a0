/*-------------------------------------------------------------------------
 * table.c
 *	  Describe a node's tables.
 *
 * Any number of tables are described in one round trip, by three queries: for the tables, their
 * columns and their keys.  None of them locks a table, so they can run under a snapshot before
 * the tables are locked.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "access/transam.h"
#include "catalog/pg_class.h"
#include "libpq/pqformat.h"
#include "utils/memutils.h"

#include "base/text.h"
#include "node/table.h"

/*
 * Each of the three queries follows this, which gives it the wanted tables as "w".  Its first
 * column is "position", the table's place in the caller's list, counted from one.
 */
#define WITH_WANTED                                       \
	"WITH RECURSIVE w(oid, position) AS NOT MATERIALIZED" \
	" (SELECT * FROM unnest(%s::oid[]) WITH ORDINALITY)"

#define COLUMN_TYPE_SQL TYPE_NAME_SQL("atttypid", "atttypmod")
#define FIRST_USER_OID_SQL CppAsString2(FirstNormalObjectId)

static const char tables_sql[] =
	"SELECT w.position, c.oid, n.nspname, c.relname, c.relkind,"
	" c.relpersistence = 'u', c.relispartition"
	" FROM w JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = c.relnamespace";

/*
 * The CTE "peeled" strips domains and arrays from each type, down to its core.  The binary form
 * ("wire") is allowed only for types whose bytes mean the same on every server, which those of
 * the reg* types, for one, do not.  From PostgreSQL 17 on, the bytes of the longest intervals
 * mean infinity, so that type's form gets another name there.
 */
static const char columns_sql[] =
	", peeled(type, core, shape, depth) AS ("
	"  SELECT DISTINCT atttypid, atttypid, '', 0 FROM w JOIN pg_attribute ON attrelid = w.oid"
	"  UNION ALL"
	"  SELECT p.type, CASE typtype WHEN 'd' THEN typbasetype ELSE typelem END,"
	"   p.shape || CASE typtype WHEN 'd' THEN '' ELSE '[]' END, p.depth + 1"
	"  FROM peeled p JOIN pg_type t ON t.oid = p.core"
	"  WHERE typtype = 'd' OR typoutput = 'array_out'::regproc),"
	" types AS MATERIALIZED ("
	"  SELECT DISTINCT ON (p.type) p.type, CASE p.shape WHEN '' THEN p.core END AS base,"
	"   CASE WHEN typtype = 'e' THEN 'enum'"
	"    WHEN t.oid = 'interval'::regtype AND current_setting('server_version_num')::int >= 170000"
	"     THEN 'interval with infinity'"
	"    WHEN typnamespace = 'pg_catalog'::regnamespace"
	" AND typname = ANY ('{bool,char,name,int2,int4,int8,oid,"
	"float4,float8,numeric,money,text,varchar,bpchar,bytea,uuid,"
	"date,time,timetz,timestamp,timestamptz,interval,"
	"json,jsonb,inet,cidr,macaddr,macaddr8,bit,varbit,"
	"pg_lsn,point,int4range,int8range,numrange,daterange,"
	"tsrange,tstzrange}') THEN typname::text END || p.shape AS wire"
	"  FROM peeled p JOIN pg_type t ON t.oid = p.core ORDER BY p.type, p.depth DESC)"
	" SELECT w.position, attname, " COLUMN_TYPE_SQL ", t.base,"
	"  (SELECT format('%I.%I', nspname, collname) FROM pg_collation l"
	" JOIN pg_namespace n ON n.oid = collnamespace"
	"   WHERE l.oid = attcollation),"
	"  t.wire, attnotnull, attgenerated <> '', attidentity = 'a',"
	" count(*) OVER (PARTITION BY w.position),"
	"  t.base IN (SELECT castsource FROM pg_cast WHERE casttarget = 'text'::regtype"
	"   AND oid >= " FIRST_USER_OID_SQL ")"
	" FROM w JOIN pg_attribute ON attrelid = w.oid JOIN types t ON t.type = atttypid"
	" WHERE attnum > 0 AND NOT attisdropped ORDER BY w.position, attnum";

/*
 * This picks each table's best key.  An index is "plain" if it compares as its columns do, with
 * the default operator class and the same collation, and if they are all NOT NULL.  A NOT NULL
 * constraint that is not validated proves nothing.
 */
static const char keys_sql[] =
	"SELECT DISTINCT ON (w.position) w.position, k.names, k.schemas, NOT i.indimmediate"
	" FROM w JOIN pg_index i ON i.indrelid = w.oid JOIN pg_class x ON x.oid = i.indexrelid,"
	" LATERAL (SELECT array_agg(a.attname ORDER BY p) AS names,"
	"   array_agg((SELECT nspname FROM pg_amop m JOIN pg_operator r ON r.oid = m.amopopr"
	"     JOIN pg_namespace n ON n.oid = r.oprnamespace"
	"    WHERE amopfamily = o.opcfamily AND amoplefttype = o.opcintype"
	" AND amoprighttype = o.opcintype"
	"     AND amopstrategy = 3) ORDER BY p) AS schemas,"
	"   bool_and(a.attnotnull AND o.opcdefault AND a.attcollation = i.indcollation[p]) AS plain"
	"  FROM generate_series(0, i.indnkeyatts - 1) p"
	"   JOIN pg_attribute a ON a.attrelid = i.indrelid AND a.attnum = i.indkey[p]"
	"   JOIN pg_opclass o ON o.oid = i.indclass[p]) k"
	" WHERE i.indisunique AND i.indisvalid AND i.indpred IS NULL AND i.indexprs IS NULL AND k.plain"
	"  AND x.relam = (SELECT oid FROM pg_am WHERE amname = 'btree')"
	"  AND (i.indisprimary OR NOT EXISTS (SELECT FROM pg_constraint"
	"   WHERE conrelid = w.oid AND contype = 'n' AND NOT convalidated))"
	" ORDER BY w.position, i.indisprimary DESC, i.indimmediate DESC,"
	" i.indisreplident DESC, i.indnkeyatts, x.relname";

/* The columns of tables_sql, columns_sql and keys_sql, after the position. */
enum
{
	TABLE_OID = 1,
	TABLE_SCHEMA,
	TABLE_RELNAME,
	TABLE_RELKIND,
	TABLE_UNLOGGED,
	TABLE_IS_PARTITION
};

enum
{
	COLUMN_NAME = 1,
	COLUMN_TYPE,
	COLUMN_BASE_TYPE,
	COLUMN_COLLATION,
	COLUMN_BINARY,
	COLUMN_NOT_NULL,
	COLUMN_GENERATED,
	COLUMN_IDENTITY_ALWAYS,
	COLUMN_COUNT_IN_TABLE,
	COLUMN_HAS_TEXT_CAST
};

enum
{
	KEY_COLUMNS = 1,
	KEY_OPERATOR_SCHEMAS,
	KEY_DEFERRABLE
};

/* Return the table whose position is in the row's first column, or NULL if it was not found. */
static TableInfo *
table_of_row(List *tables, const PGresult *result, int row)
{
	return list_nth(tables, remote_int(result, row, 0) - 1);
}

/* Fill in the forms of a table's name from its schema, relname and relkind. */
static void
derive_names(TableInfo *table)
{
	/* This result takes a kilobyte, and the tables can be many, so we keep an exact copy. */
	char *name = canonical_name(table->schema, table->relname);

	table->name = pstrdup(name);
	pfree(name);
	table->sql = sql_qualified_name(table->schema, table->relname);
	table->only = table->relkind == RELKIND_PARTITIONED_TABLE ? table->sql
															  : psprintf("ONLY %s", table->sql);
}

/* Put a new TableInfo into the list for each row of tables_sql. */
static void
read_tables(List *tables, const PGresult *result)
{
	for (int row = 0; row < PQntuples(result); row++)
	{
		TableInfo *table = palloc0(sizeof(TableInfo));

		table->oid = remote_int(result, row, TABLE_OID);
		table->schema = remote_text(result, row, TABLE_SCHEMA);
		table->relname = remote_text(result, row, TABLE_RELNAME);
		table->relkind = *PQgetvalue(result, row, TABLE_RELKIND);
		table->unlogged = remote_bool(result, row, TABLE_UNLOGGED);
		table->is_partition = remote_bool(result, row, TABLE_IS_PARTITION);
		derive_names(table);
		lfirst(list_nth_cell(tables, remote_int(result, row, 0) - 1)) = table;
	}
}

/* Give the tables their columns, from the result of columns_sql. */
static void
read_columns(List *tables, const PGresult *result)
{
	for (int row = 0; row < PQntuples(result); row++)
	{
		TableInfo *table = table_of_row(tables, result, row);
		int64 base_type = remote_int(result, row, COLUMN_BASE_TYPE);
		TableColumn *column;

		if (table == NULL)
			continue;
		if (table->columns == NULL)
			table->columns = palloc0(remote_int(result, row, COLUMN_COUNT_IN_TABLE) *
									 sizeof(TableColumn));
		column = &table->columns[table->ncolumns++];
		column->name = remote_text(result, row, COLUMN_NAME);
		column->sql = sql_name(column->name);
		column->type = remote_text(result, row, COLUMN_TYPE);
		column->base_type = base_type < FirstGenbkiObjectId ? base_type : InvalidOid;
		column->collation = remote_text(result, row, COLUMN_COLLATION);
		column->binary = remote_text(result, row, COLUMN_BINARY);
		column->not_null = remote_bool(result, row, COLUMN_NOT_NULL);
		column->generated = remote_bool(result, row, COLUMN_GENERATED);
		column->identity_always = remote_bool(result, row, COLUMN_IDENTITY_ALWAYS);
		column->has_text_cast = remote_bool(result, row, COLUMN_HAS_TEXT_CAST);
	}
}

/* Give the tables their keys, from the result of keys_sql.  They must have their columns. */
static void
read_keys(List *tables, const PGresult *result)
{
	for (int row = 0; row < PQntuples(result); row++)
	{
		TableInfo *table = table_of_row(tables, result, row);
		List *names = array_parse(PQgetvalue(result, row, KEY_COLUMNS));
		List *schemas = array_parse(PQgetvalue(result, row, KEY_OPERATOR_SCHEMAS));
		ListCell *name;
		ListCell *schema;

		if (table == NULL)
			continue;
		forboth(name, names, schema, schemas)
		{
			TableColumn *column = unconstify(TableColumn *, table_column(table, lfirst(name)));

			/* Outside a snapshot, each of the three queries sees the system catalogs anew. */
			if (column == NULL || lfirst(schema) == NULL)
				ereport(ERROR,
						(errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
						 errmsg("the key of table %s changed while it was being read", table->name),
						 errhint("Try again.")));

			/* An index may name a column twice. */
			if (column->op_schema == NULL)
				table->keys[table->nkeys++] = column - table->columns;
			column->op_schema = sql_name(lfirst(schema));
		}
		table->key_deferrable = remote_bool(result, row, KEY_DEFERRABLE);
	}
}

/*
 * Return a TableInfo for each OID, in the same order, with NULL where there is no such
 * relation.  The sizes are not set; see tables_measure().
 */
List *
tables_describe(Remote *remote, List *oids)
{
	MemoryContext scratch;
	MemoryContext caller;
	char *with;
	List *results;
	List *tables = NIL;
	bool any = false;
	ListCell *cell;

	foreach(cell, oids)
	{
		tables = lappend(tables, NULL);
		any |= OidIsValid(lfirst_oid(cell));
	}
	if (!any)
		return tables;

	scratch = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem describe",
									ALLOCSET_SMALL_SIZES);
	caller = MemoryContextSwitchTo(scratch);
	with = psprintf(WITH_WANTED, sql_literal(array_of_oids(oids)));
	remote_send(remote, psprintf("%s %s; %s %s; %s %s", with, tables_sql, with, columns_sql, with,
								 keys_sql));
	results = remote_finish_all(remote);
	MemoryContextSwitchTo(caller);

	read_tables(tables, linitial(results));
	read_columns(tables, lsecond(results));
	read_keys(tables, lthird(results));
	MemoryContextDelete(scratch);
	return tables;
}

/*
 * Describe the relations that have the same schemas and names as some tables of another node.
 * The result is in the same order, with NULL where there is none or where the list has a NULL.
 */
List *
tables_describe_by_name(Remote *remote, List *tables)
{
	StringInfoData schemas;
	StringInfoData names;
	List *oids = NIL;
	PGresult *result;
	ListCell *cell;

	initStringInfo(&schemas);
	initStringInfo(&names);
	foreach(cell, tables)
	{
		const TableInfo *table = lfirst(cell);

		array_append_text(&schemas, table != NULL ? table->schema : NULL);
		array_append_text(&names, table != NULL ? table->relname : NULL);
	}
	result = remote_query(remote,
						  "SELECT c.oid FROM unnest($1::name[], $2::name[])"
						  " WITH ORDINALITY w(schema, name, position)"
						  " LEFT JOIN pg_namespace n ON n.nspname = w.schema"
						  " LEFT JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = w.name"
						  " ORDER BY w.position",
						  2, array_finish(&schemas), array_finish(&names));
	for (int row = 0; row < PQntuples(result); row++)
		oids = lappend_oid(oids, remote_int(result, row, 0));
	return tables_describe(remote, oids);
}

/*
 * Set the tables' sizes.  That takes a lock on each and could wait, so call
 * snapshot_lock_tables() first.
 */
void
tables_measure(Remote *remote, List *tables)
{
	PGresult *result = remote_query(
		remote,
		"SELECT w.position, pg_relation_size(c.oid),"
		" coalesce(pg_relation_size(nullif(c.reltoastrelid, 0)), 0),"
		"  (SELECT coalesce(sum(pg_relation_size(indexrelid)), 0)"
		" FROM pg_index WHERE indrelid = c.oid),"
		"  c.reltuples, current_setting('block_size')"
		" FROM unnest($1::oid[]) WITH ORDINALITY w(oid, position) JOIN pg_class c USING (oid)",
		1, tables_oid_array(tables));

	for (int row = 0; row < PQntuples(result); row++)
	{
		TableInfo *table = table_of_row(tables, result, row);

		table->heap_bytes = remote_int(result, row, 1);
		table->toast_bytes = remote_int(result, row, 2);
		table->index_bytes = remote_int(result, row, 3);
		table->tuples = strtod(PQgetvalue(result, row, 4), NULL);
		table->pages = table->heap_bytes / remote_int(result, row, 5);
	}
}

/* Return the qualified names of a list of TableInfo, which must have no NULL element. */
List *
tables_names(List *tables)
{
	List *names = NIL;
	ListCell *cell;

	foreach(cell, tables)
		names = lappend(names, ((TableInfo *) lfirst(cell))->name);
	return names;
}

/* Return the tables' OIDs, with InvalidOid for a NULL in the list. */
List *
tables_oids(List *tables)
{
	List *oids = NIL;
	ListCell *cell;

	foreach(cell, tables)
		oids = lappend_oid(oids, lfirst(cell) ? ((TableInfo *) lfirst(cell))->oid : InvalidOid);
	return oids;
}

/* Like tables_oids(), but as an array literal. */
char *
tables_oid_array(List *tables)
{
	return array_of_oids(tables_oids(tables));
}

/* Return the table's column of this name, or NULL if it has none. */
const TableColumn *
table_column(const TableInfo *table, const char *name)
{
	for (int i = 0; i < table->ncolumns; i++)
		if (strcmp(table->columns[i].name, name) == 0)
			return &table->columns[i];
	return NULL;
}

/* Return the table's columns as a list of TableColumn, which point into the table. */
List *
table_all_columns(const TableInfo *table)
{
	List *columns = NIL;

	for (int i = 0; i < table->ncolumns; i++)
		columns = lappend(columns, &table->columns[i]);
	return columns;
}

/* Return the TableColumn of each key column, in the key's order, or NIL if there is no key. */
List *
table_key_columns(const TableInfo *table)
{
	List *columns = NIL;

	for (int i = 0; i < table->nkeys; i++)
		columns = lappend(columns, &table->columns[table->keys[i]]);
	return columns;
}

/* Return the names, without quotes, of a list of TableColumn. */
List *
column_names(List *columns)
{
	List *names = NIL;
	ListCell *cell;

	foreach(cell, columns)
		names = lappend(names, ((TableColumn *) lfirst(cell))->name);
	return names;
}

/* Return the quoted names of a list of TableColumn, with commas between them. */
char *
column_list_sql(List *columns)
{
	List *names = NIL;
	ListCell *cell;

	foreach(cell, columns)
		names = lappend(names, ((TableColumn *) lfirst(cell))->sql);
	return join_text(names, ", ");
}

/* Return the names of the key's columns, without quotes. */
List *
table_key_names(const TableInfo *table)
{
	return column_names(table_key_columns(table));
}

/*
 * Change a description as a mapping says: remove the columns named in "left_out", and make the
 * columns named in "key" its key, unless that list is empty.  If a column of the key is missing
 * then, the table has no key.  Earlier pointers to its columns become invalid.
 */
void
table_apply_mapping(TableInfo *table, List *left_out, List *key)
{
	List *key_names = key != NIL ? key : table_key_names(table);
	int kept = 0;
	ListCell *cell;

	for (int i = 0; i < table->ncolumns; i++)
		if (!list_has_text(left_out, table->columns[i].name))
			table->columns[kept++] = table->columns[i];
	table->ncolumns = kept;

	table->nkeys = 0;
	foreach(cell, key_names)
		if (table_column(table, lfirst(cell)) != NULL)
			table->keys[table->nkeys++] = table_column(table, lfirst(cell)) - table->columns;
	if (table->nkeys < list_length(key_names))
		table->nkeys = 0;
}

/* Return the FROM item by which to read the table's rows.  Use it with table_where_sql(). */
const char *
table_from_sql(const TableInfo *table)
{
	return table->subset != NULL ? table->subset : table->only;
}

/* Return the relation to insert into: the table itself, or the root of its hash tree. */
const char *
table_into_sql(const TableInfo *table)
{
	return table->hash_root != NULL ? table->hash_root : table->sql;
}

/*
 * Return " WHERE ..." for the table's predicate and another condition, or an empty string if
 * both are NULL.  A newline follows the predicate, in case it ends in a comment.
 */
char *
table_where_sql(const TableInfo *table, const char *condition)
{
	if (table->predicate != NULL && condition != NULL)
		return psprintf(" WHERE (%s\n) AND (%s)", table->predicate, condition);
	if (table->predicate != NULL || condition != NULL)
		return psprintf(" WHERE (%s\n)", condition != NULL ? condition : table->predicate);
	return pstrdup("");
}

/* Append a string with its terminator, unless it is NULL. */
static void
send_string(StringInfo out, const char *string)
{
	if (string != NULL)
		appendBinaryStringInfo(out, string, strlen(string) + 1);
}

/*
 * Replace a pointer of the sending process with a copy of the next string.  If the pointer is
 * NULL, no string was sent.
 */
static void
receive_string(StringInfo in, char **string)
{
	if (*string != NULL)
		*string = pstrdup(pq_getmsgrawstring(in));
}

/*
 * Append a description to a buffer, for another process of the same job.  Each struct is sent
 * as it is in memory, followed by the strings that it points to.  This is not a stored format.
 */
void
table_serialize(StringInfo out, const TableInfo *table)
{
	appendBinaryStringInfo(out, (const char *) table, sizeof(TableInfo));
	send_string(out, table->schema);
	send_string(out, table->relname);
	send_string(out, table->predicate);
	send_string(out, table->subset);
	send_string(out, table->hash_root);
	for (int i = 0; i < table->ncolumns; i++)
	{
		const TableColumn *column = &table->columns[i];

		appendBinaryStringInfo(out, (const char *) column, sizeof(TableColumn));
		send_string(out, column->name);
		send_string(out, column->type);
		send_string(out, column->collation);
		send_string(out, column->binary);
		send_string(out, column->op_schema);
	}
}

/* Read a description that table_serialize() wrote. */
TableInfo *
table_deserialize(StringInfo in)
{
	TableInfo *table = palloc(sizeof(TableInfo));

	pq_copymsgbytes(in, (char *) table, sizeof(TableInfo));
	receive_string(in, &table->schema);
	receive_string(in, &table->relname);
	receive_string(in, &table->predicate);
	receive_string(in, &table->subset);
	receive_string(in, &table->hash_root);
	derive_names(table);
	table->columns = palloc(table->ncolumns * sizeof(TableColumn));
	for (int i = 0; i < table->ncolumns; i++)
	{
		TableColumn *column = &table->columns[i];

		pq_copymsgbytes(in, (char *) column, sizeof(TableColumn));
		receive_string(in, &column->name);
		receive_string(in, &column->type);
		receive_string(in, &column->collation);
		receive_string(in, &column->binary);
		receive_string(in, &column->op_schema);
		column->sql = sql_name(column->name);
	}
	return table;
}

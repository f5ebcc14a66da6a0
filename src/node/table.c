/*-------------------------------------------------------------------------
 * table.c
 *	  Describe a node's tables.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "access/transam.h"
#include "catalog/pg_class.h"
#include "libpq/pqformat.h"
#include "utils/memutils.h"

#include "base/text.h"
#include "node/table.h"

/* The three queries of a description each follow this, which gives them the wanted tables. */
#define WITH_WANTED "WITH RECURSIVE w(oid, position) AS NOT MATERIALIZED (SELECT * FROM unnest(%s::oid[]) WITH ORDINALITY)"

static const char tables_sql[] =
	"SELECT w.position, c.oid, n.nspname, c.relname, c.relkind, c.relpersistence = 'u', c.relispartition"
	" FROM w JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = c.relnamespace";

/*
 * Types are peeled of domains and arrays.  Binary form is for those that mean
 * the same on every server, which reg* types, for one, do not.  From PostgreSQL 17
 * on, the bytes of the longest intervals mean infinity.
 */
static const char columns_sql[] =
	", peeled(type, core, shape, depth) AS ("
	"  SELECT DISTINCT atttypid, atttypid, '', 0 FROM w JOIN pg_attribute ON attrelid = w.oid"
	"  UNION ALL"
	"  SELECT p.type, CASE typtype WHEN 'd' THEN typbasetype ELSE typelem END,"
	"   p.shape || CASE typtype WHEN 'd' THEN '' ELSE '[]' END, p.depth + 1"
	"  FROM peeled p JOIN pg_type t ON t.oid = p.core"
	"  WHERE typtype = 'd' OR (typsubscript = 'array_subscript_handler'::regproc AND typstorage <> 'p')),"
	" types AS MATERIALIZED ("
	"  SELECT DISTINCT ON (p.type) p.type, CASE p.shape WHEN '' THEN p.core END AS base,"
	"   CASE WHEN typtype = 'e' THEN 'enum'"
	"    WHEN t.oid = 'interval'::regtype AND current_setting('server_version_num')::int >= 170000"
	"     THEN 'interval with infinity'"
	"    WHEN typnamespace = 'pg_catalog'::regnamespace AND typname = ANY ('{bool,char,name,int2,int4,int8,oid,"
	"float4,float8,numeric,money,text,varchar,bpchar,bytea,uuid,date,time,timetz,timestamp,timestamptz,interval,"
	"json,jsonb,inet,cidr,macaddr,macaddr8,bit,varbit,pg_lsn,point,int4range,int8range,numrange,daterange,"
	"tsrange,tstzrange}') THEN typname::text END || p.shape AS wire"
	"  FROM peeled p JOIN pg_type t ON t.oid = p.core ORDER BY p.type, p.depth DESC)"
	" SELECT w.position, attname, " TYPE_NAME_SQL("atttypid", "atttypmod") ", t.base,"
																		   "  (SELECT format('%I.%I', nspname, collname) FROM pg_collation l JOIN pg_namespace n ON n.oid = collnamespace"
																		   "   WHERE l.oid = attcollation),"
																		   "  t.wire, attnotnull, attgenerated <> '', attidentity = 'a', count(*) OVER (PARTITION BY w.position),"
																		   "  t.base IN (SELECT castsource FROM pg_cast WHERE casttarget = 'text'::regtype"
																		   "   AND oid >= " CppAsString2(FirstNormalObjectId) ")"
																															  " FROM w JOIN pg_attribute ON attrelid = w.oid JOIN types t ON t.type = atttypid"
																															  " WHERE attnum > 0 AND NOT attisdropped ORDER BY w.position, attnum";

/* A plain index compares as its columns do: default operator class, same collation. */
static const char keys_sql[] =
	"SELECT DISTINCT ON (w.position) w.position, k.names, k.schemas, NOT i.indimmediate"
	" FROM w JOIN pg_index i ON i.indrelid = w.oid JOIN pg_class x ON x.oid = i.indexrelid,"
	" LATERAL (SELECT array_agg(a.attname ORDER BY p) AS names,"
	"   array_agg((SELECT nspname FROM pg_amop m JOIN pg_operator r ON r.oid = m.amopopr"
	"     JOIN pg_namespace n ON n.oid = r.oprnamespace"
	"    WHERE amopfamily = o.opcfamily AND amoplefttype = o.opcintype AND amoprighttype = o.opcintype"
	"     AND amopstrategy = 3) ORDER BY p) AS schemas,"
	"   bool_and(a.attnotnull AND o.opcdefault AND a.attcollation = i.indcollation[p]) AS plain"
	"  FROM generate_series(0, i.indnkeyatts - 1) p"
	"   JOIN pg_attribute a ON a.attrelid = i.indrelid AND a.attnum = i.indkey[p]"
	"   JOIN pg_opclass o ON o.oid = i.indclass[p]) k"
	" WHERE i.indisunique AND i.indisvalid AND i.indpred IS NULL AND i.indexprs IS NULL AND k.plain"
	"  AND x.relam = (SELECT oid FROM pg_am WHERE amname = 'btree')"
	"  AND (i.indisprimary OR NOT EXISTS (SELECT FROM pg_constraint"
	"   WHERE conrelid = w.oid AND contype = 'n' AND NOT convalidated))"
	" ORDER BY w.position, i.indisprimary DESC, i.indimmediate DESC, i.indisreplident DESC, i.indnkeyatts, x.relname";

/* The table that a row of one of the queries above is about. */
static TableInfo *
table_of_row(List *tables, const PGresult *result, int row)
{
	return list_nth(tables, remote_int(result, row, 0) - 1);
}

static void
derive_names(TableInfo *table)
{
	/* That buffer has a kilobyte, and the tables can be many. */
	char *name = canonical_name(table->schema, table->relname);

	table->name = pstrdup(name);
	pfree(name);
	table->sql = sql_qualified_name(table->schema, table->relname);
	table->only = table->relkind == RELKIND_PARTITIONED_TABLE ? table->sql : psprintf("ONLY %s", table->sql);
}

static void
read_tables(List *tables, const PGresult *result)
{
	for (int row = 0; row < PQntuples(result); row++)
	{
		TableInfo *table = palloc0(sizeof(TableInfo));

		table->oid = remote_int(result, row, 1);
		table->schema = remote_text(result, row, 2);
		table->relname = remote_text(result, row, 3);
		table->relkind = *PQgetvalue(result, row, 4);
		table->unlogged = remote_bool(result, row, 5);
		table->is_partition = remote_bool(result, row, 6);
		derive_names(table);
		lfirst(list_nth_cell(tables, remote_int(result, row, 0) - 1)) = table;
	}
}

static void
read_columns(List *tables, const PGresult *result)
{
	for (int row = 0; row < PQntuples(result); row++)
	{
		TableInfo *table = table_of_row(tables, result, row);
		int64 base_type = remote_int(result, row, 3);
		TableColumn *column;

		if (table == NULL)
			continue;
		if (table->columns == NULL)
			table->columns = palloc0(remote_int(result, row, 9) * sizeof(TableColumn));
		column = &table->columns[table->ncolumns++];
		column->name = remote_text(result, row, 1);
		column->sql = sql_name(column->name);
		column->type = remote_text(result, row, 2);
		column->base_type = base_type < FirstGenbkiObjectId ? base_type : InvalidOid;
		column->collation = remote_text(result, row, 4);
		column->binary = remote_text(result, row, 5);
		column->not_null = remote_bool(result, row, 6);
		column->generated = remote_bool(result, row, 7);
		column->identity_always = remote_bool(result, row, 8);
		column->has_text_cast = remote_bool(result, row, 10);
	}
}

static void
read_keys(List *tables, const PGresult *result)
{
	for (int row = 0; row < PQntuples(result); row++)
	{
		TableInfo *table = table_of_row(tables, result, row);
		List *names = array_parse(PQgetvalue(result, row, 1));
		List *schemas = array_parse(PQgetvalue(result, row, 2));
		ListCell *name;
		ListCell *schema;

		if (table == NULL)
			continue;
		forboth(name, names, schema, schemas)
		{
			TableColumn *column = unconstify(TableColumn *, table_column(table, lfirst(name)));

			/* Outside a snapshot, each of the three queries sees the catalog anew. */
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
		table->key_deferrable = remote_bool(result, row, 3);
	}
}

/* A description for each OID, in the same order; NULL where there is no such relation. */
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

	scratch = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem describe", ALLOCSET_SMALL_SIZES);
	caller = MemoryContextSwitchTo(scratch);
	with = psprintf(WITH_WANTED, sql_literal(array_of_oids(oids)));
	remote_send(remote, psprintf("%s %s; %s %s; %s %s", with, tables_sql, with, columns_sql, with, keys_sql));
	results = remote_finish_all(remote);
	MemoryContextSwitchTo(caller);

	read_tables(tables, linitial(results));
	read_columns(tables, lsecond(results));
	read_keys(tables, lthird(results));
	MemoryContextDelete(scratch);
	return tables;
}

/* The relations that have the same names on another node; NULL for none, or for a NULL. */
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
						  "SELECT c.oid FROM unnest($1::name[], $2::name[]) WITH ORDINALITY w(schema, name, position)"
						  " LEFT JOIN pg_namespace n ON n.nspname = w.schema"
						  " LEFT JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = w.name ORDER BY w.position",
						  2, array_finish(&schemas), array_finish(&names));
	for (int row = 0; row < PQntuples(result); row++)
		oids = lappend_oid(oids, remote_int(result, row, 0));
	return tables_describe(remote, oids);
}

/* Measuring takes a lock on each table, so call snapshot_lock_tables() first. */
void
tables_measure(Remote *remote, List *tables)
{
	PGresult *result = remote_query(
		remote,
		"SELECT w.position, pg_relation_size(c.oid), coalesce(pg_relation_size(nullif(c.reltoastrelid, 0)), 0),"
		"  (SELECT coalesce(sum(pg_relation_size(indexrelid)), 0) FROM pg_index WHERE indrelid = c.oid),"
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

/* The tables' OIDs, with 0 for a NULL in the list. */
List *
tables_oids(List *tables)
{
	List *oids = NIL;
	ListCell *cell;

	foreach(cell, tables)
		oids = lappend_oid(oids, lfirst(cell) ? ((TableInfo *) lfirst(cell))->oid : InvalidOid);
	return oids;
}

/* The same as an array literal. */
char *
tables_oid_array(List *tables)
{
	return array_of_oids(tables_oids(tables));
}

const TableColumn *
table_column(const TableInfo *table, const char *name)
{
	for (int i = 0; i < table->ncolumns; i++)
		if (strcmp(table->columns[i].name, name) == 0)
			return &table->columns[i];
	return NULL;
}

/* These two give lists of TableColumn. */
List *
table_all_columns(const TableInfo *table)
{
	List *columns = NIL;

	for (int i = 0; i < table->ncolumns; i++)
		columns = lappend(columns, &table->columns[i]);
	return columns;
}

List *
table_key_columns(const TableInfo *table)
{
	List *columns = NIL;

	for (int i = 0; i < table->nkeys; i++)
		columns = lappend(columns, &table->columns[table->keys[i]]);
	return columns;
}

List *
column_names(List *columns)
{
	List *names = NIL;
	ListCell *cell;

	foreach(cell, columns)
		names = lappend(names, ((TableColumn *) lfirst(cell))->name);
	return names;
}

List *
table_key_names(const TableInfo *table)
{
	return column_names(table_key_columns(table));
}

/* Forget some columns, and take others for the key unless that list is empty.  A key that lacks a column is none. */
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

/* What to read the table's rows from. */
const char *
table_from_sql(const TableInfo *table)
{
	return table->subset != NULL ? table->subset : table->only;
}

/* What to write the rows of the table's namesake into. */
const char *
table_into_sql(const TableInfo *table)
{
	return table->hash_root != NULL ? table->hash_root : table->sql;
}

/* " WHERE ..." for the table's predicate and another condition, either of which may be NULL. */
char *
table_where_sql(const TableInfo *table, const char *condition)
{
	if (table->predicate != NULL && condition != NULL)
		return psprintf(" WHERE (%s\n) AND (%s)", table->predicate, condition);
	if (table->predicate != NULL || condition != NULL)
		return psprintf(" WHERE (%s\n)", condition != NULL ? condition : table->predicate);
	return pstrdup("");
}

/*
 * A description passes between the processes of a job as its structs, each
 * followed by the strings that it points to.
 */
static void
send_string(StringInfo out, const char *string)
{
	if (string != NULL)
		appendBinaryStringInfo(out, string, strlen(string) + 1);
}

static void
receive_string(StringInfo in, char **string)
{
	if (*string != NULL)
		*string = pstrdup(pq_getmsgrawstring(in));
}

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

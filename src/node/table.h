/*-------------------------------------------------------------------------
 * table.h
 *	  Describe a node's tables, and select those that a call means.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_TABLE_H
#define TANDEM_TABLE_H

#include "fmgr.h"
#include "lib/stringinfo.h"

#include "node/remote.h"

/* A column of a table.  Dropped columns and system columns have none. */
typedef struct TableColumn
{
	char *name;
	char *sql;		 /* the name, quoted */
	char *type;		 /* as in a cast: qualified, with its modifier */
	Oid base_type;	 /* the type under any domains, if it is built in */
	char *collation; /* qualified and quoted; NULL if the type has none */
	char *binary;	 /* names its binary form, or NULL if that is not portable */
	char *op_schema; /* for a key column, the quoted schema of its operators */
	bool not_null;
	bool generated;
	bool identity_always; /* is it GENERATED ALWAYS AS IDENTITY? */
	bool has_text_cast;	  /* has a user defined a cast of base_type to text? */
} TableColumn;

/*
 * A table of one node, as every kind of job sees it.  A new field that points to a string must
 * be added to table_serialize() and table_deserialize().
 */
typedef struct TableInfo
{
	Oid oid;
	char *schema;
	char *relname;
	char *name; /* as format('%I.%I') gives it, for results and messages */
	char *sql;	/* qualified and always quoted, for statements */
	char *only; /* the same after "ONLY ", unless the table is partitioned */
	char relkind;
	bool unlogged;
	bool is_partition;

	int ncolumns; /* may be zero */
	TableColumn *columns;

	/* Its key is the primary key, or else a plain unique index on NOT NULL columns. */
	int nkeys;				  /* zero if it has neither */
	int keys[INDEX_MAX_KEYS]; /* positions in "columns", in index order */
	bool key_deferrable;

	char *predicate;   /* the condition on the rows that count, or NULL for all */
	char *subset;	   /* a subquery for its routed rows, with system columns; or NULL */
	bool of_extension; /* is it an extension's configuration table? */

	/* These are for a target's table that is in a hash tree; see hash_tree.h. */
	char *hash_root; /* for a partition, the "sql" of the root that takes its rows */
	int hash_leaves; /* for a root that takes a stream's changes, its number of leaves */

	/* Set by tables_measure(). */
	int64 pages;
	int64 heap_bytes;
	int64 toast_bytes;
	int64 index_bytes;
	double tuples; /* an estimate; negative if there is none */
} TableInfo;

/*
 * An expression for all that could make table $1 refuse a row by itself: its checks, its
 * columns' types and NOT NULL, and its partition bound.  It is an array of texts that are equal
 * on nodes that agree.  A constraint that is dropped meanwhile has no text, and is left out.
 */
#define TABLE_CHECKS_SQL                                                                      \
	"array_remove(ARRAY(SELECT pg_get_constraintdef(oid) FROM pg_constraint"                  \
	"  WHERE conrelid = $1::oid AND contype = 'c'"                                            \
	" UNION ALL SELECT concat_ws(' ', attname, format_type(atttypid, atttypmod), attnotnull)" \
	"  FROM pg_attribute WHERE attrelid = $1::oid AND attnum > 0 AND NOT attisdropped"        \
	" UNION ALL SELECT pg_get_expr(relpartbound, 0) FROM pg_class"                            \
	"  WHERE oid = $1::oid AND relispartition), NULL)"

/* The words that have needed quotes as names since some release after PostgreSQL 14. */
#define NEWER_KEYWORDS                                                                             \
	"(json|json_array|json_arrayagg|json_exists|json_object|json_objectagg|json_query|json_scalar" \
	"|json_serialize|json_table|json_value|merge_action|system_user)"

/* This is format_type() under the pinned search path, but spelled alike by every version. */
#define TYPE_NAME_SQL(type, modifier)                                    \
	"regexp_replace(regexp_replace(format_type(" type ", " modifier ")," \
	" '^" NEWER_KEYWORDS "[.]', '\"\\1\".'), '[.]" NEWER_KEYWORDS "(?=([[(][^\"]*)?$)', '.\"\\1\"')"

/*
 * These end a FROM list that has a column "name" with a qualified, quoted name.  They join each
 * name to its row "c" of pg_class, or "t" of pg_type, and drop a name that has none.  More
 * conditions may follow with AND.  Unlike to_regclass() and to_regtype(), they obey the query's
 * snapshot, and need no privilege on the schema.
 */
#define TABLE_BY_NAME_SQL                                                             \
	" parse_ident(name) part, pg_class c JOIN pg_namespace n ON n.oid = relnamespace" \
	" WHERE (nspname, relname) = (part[1]::name, part[2]::name)"
#define TYPE_BY_NAME_SQL                                                             \
	" parse_ident(name) part, pg_type t JOIN pg_namespace n ON n.oid = typnamespace" \
	" WHERE (nspname, typname) = (part[1]::name, part[2]::name)"

/* table.c.  Lists of tables hold TableInfo. */
extern List *tables_describe(Remote *remote, List *oids);
extern List *tables_describe_by_name(Remote *remote, List *tables);
extern void tables_measure(Remote *remote, List *tables);
extern List *tables_names(List *tables);
extern List *tables_oids(List *tables);
extern char *tables_oid_array(List *tables);
extern const TableColumn *table_column(const TableInfo *table, const char *name);
extern List *table_all_columns(const TableInfo *table);
extern List *table_key_columns(const TableInfo *table);
extern List *column_names(List *columns);
extern char *column_list_sql(List *columns);
extern List *table_key_names(const TableInfo *table);
extern void table_apply_mapping(TableInfo *table, List *left_out, List *key);
extern const char *table_from_sql(const TableInfo *table);
extern const char *table_into_sql(const TableInfo *table);
extern char *table_where_sql(const TableInfo *table, const char *condition);
extern void table_serialize(StringInfo out, const TableInfo *table);
extern TableInfo *table_deserialize(StringInfo in);

/* The tables that a call's patterns select on one node. */
typedef struct Selection
{
	bool whole;		/* was it "every table", less any exclusions? */
	List *tables;	/* TableInfo of those that hold rows, in name order */
	List *parents;	/* OIDs of the selected partitioned tables */
	List *excluded; /* OIDs of the tables that "exclude" took out */
} Selection;

/* The tables, partitioned or not, that a call's patterns match on one node. */
typedef struct SelectedOids
{
	List *included; /* those that "include" matches and "exclude" does not */
	List *excluded;
} SelectedOids;

/*
 * selection.c.  "include" and "exclude" hold patterns; an empty "include" means every user
 * table.
 */
extern Selection *tables_select(Remote *remote, List *include, List *exclude);
extern Selection *tables_select_missing_ok(Remote *remote, List *include, List *exclude);
extern Selection *tables_select_on_both(Remote *remote, Remote *other, List *include, List *exclude,
										Selection **on_other);
extern SelectedOids tables_select_oids_on_both(Remote *remote, Remote *other, List *include,
											   List *exclude, bool missing_ok,
											   SelectedOids *on_other);
extern List *tables_of_each_pattern(Remote *remote, List *patterns);
extern TableInfo *table_find(Remote *remote, const char *name);
extern List *arg_tables(FunctionCallInfo fcinfo, int n);

#endif /* TANDEM_TABLE_H */

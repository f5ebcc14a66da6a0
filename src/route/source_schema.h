/*-------------------------------------------------------------------------
 * source_schema.h
 *	  What routing needs to know about all of a source's tables, as of one moment.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_ROUTE_SOURCE_SCHEMA_H
#define TANDEM_ROUTE_SOURCE_SCHEMA_H

#include "node/table.h"

/* A plain or partitioned table of the source. */
typedef struct SourceTable
{
	Oid oid;
	char *name;
	bool is_partition;
	List *parents; /* OIDs of the tables that it inherits from directly */

	/* These hold column names. */
	List *columns;	 /* in attnum order, with NULL in place of a dropped column */
	List *generated; /* the generated columns */
	List *key;		 /* the primary key, or else a unique index on NOT NULL columns */
	List *required;	 /* those of a NOT NULL domain, or of the replica identity index */
} SourceTable;

typedef struct SourceSchema
{
	/*
	 * Identifies the database.  If two lineages differ, one OID may mean different tables in them.
	 */
	char *lineage;
	bool has_text_casts; /* has a user defined a cast from text? */
	List *tables;		 /* SourceTable, by schema and name as the source sorts them */
	List *by_oid;		 /* the same, sorted for binary search */
	List *by_name;		 /* likewise */
} SourceSchema;

extern SourceSchema *source_schema_read(Remote *source);
extern char *source_schema_recheck_sql(List *oids);
extern bool source_schema_is_unchanged(const SourceSchema *schema, List *oids,
									   const PGresult *result);

extern SourceTable *source_table_by_oid(const SourceSchema *schema, Oid oid);
extern SourceTable *source_table_by_name(const SourceSchema *schema, const char *name);
extern List *source_table_ancestry(const SourceSchema *schema, const SourceTable *table);

extern int source_column_number(const List *columns, const char *name);
extern const TableColumn *source_column_or_error(const TableInfo *table, const char *name);

#endif /* TANDEM_ROUTE_SOURCE_SCHEMA_H */

/*-------------------------------------------------------------------------
 * catalog.h
 *	  What routing needs to know of all of a source's tables, as of one moment.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_ROUTE_CATALOG_H
#define TANDEM_ROUTE_CATALOG_H

#include "node/remote.h"

typedef struct CatalogTable
{
	Oid oid;
	char *name;
	bool is_partition;
	List *parents;	 /* OIDs */
	List *columns;	 /* names, in the order of attnums; NULL for one that was dropped */
	List *generated; /* the names of those that are */
	List *key;		 /* likewise, of its primary key or what stands in for that */
	List *required;	 /* likewise, of its identity index, and those of a NOT NULL domain */
} CatalogTable;

typedef struct Catalog
{
	char *lineage;		 /* differs between databases whose OIDs may mean different tables */
	bool has_text_casts; /* has a user defined a cast from text? */
	List *tables;		 /* CatalogTable, in the source's order of names */
	List *by_oid;
	List *by_name;
} Catalog;

extern Catalog *catalog_read(Remote *source);
extern CatalogTable *catalog_table(const Catalog *catalog, Oid oid);
extern CatalogTable *catalog_table_named(const Catalog *catalog, const char *name);
extern List *catalog_ancestry(const Catalog *catalog, const CatalogTable *table);
extern char *catalog_recheck_sql(List *oids);
extern bool catalog_still_holds(const Catalog *catalog, List *oids, const PGresult *result);
extern int column_number(const List *columns, const char *name);

#endif /* TANDEM_ROUTE_CATALOG_H */

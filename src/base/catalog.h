/*-------------------------------------------------------------------------
 * catalog.h
 *	  Read and write the extension's catalog, that is, its own tables in the schema "tandem".
 *
 * Only files named catalog.c or *_catalog.c run statements through this.  They offer typed
 * functions to the rest of their folder.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_BASE_CATALOG_H
#define TANDEM_BASE_CATALOG_H

#include "access/xlogdefs.h"
#include "nodes/pg_list.h"

/* A row of a result.  Its columns are read by name, with the row_*() functions. */
typedef struct CatalogRow CatalogRow;

/* The result of a statement, in the caller's memory context. */
typedef struct CatalogResult
{
	List *rows;		  /* CatalogRow */
	int count;		  /* rows returned */
	uint64 processed; /* rows returned or changed */
} CatalogResult;

/* catalog.c.  The statement must be a string constant.  Its parameters are C strings or NULL. */
extern CatalogResult *catalog_query(const char *sql, int nparams, ...);
extern CatalogResult *catalog_query_any_version(const char *sql, int nparams, ...);

/* If the result has no row, the first of these returns NULL and the second raises an error. */
extern const CatalogRow *catalog_first_row(const CatalogResult *result);
extern const CatalogRow *catalog_require_row(const CatalogResult *result, const char *what);

/* These read a column.  A null gives NULL, NIL, zero or false.  Texts are not copied. */
extern bool row_is_null(const CatalogRow *row, const char *column);
extern char *row_text(const CatalogRow *row, const char *column);
extern List *row_text_list(const CatalogRow *row, const char *column);
extern bool row_bool(const CatalogRow *row, const char *column);
extern int64 row_int64(const CatalogRow *row, const char *column);
extern Oid row_oid(const CatalogRow *row, const char *column);
extern double row_double(const CatalogRow *row, const char *column);
extern XLogRecPtr row_lsn(const CatalogRow *row, const char *column);

/* This gives the calling role as a parameter for an "owner" column: write $1::oid. */
extern char *catalog_owner(void);

/* catalog_xact.c.  A background worker uses these to make several statements one transaction. */
extern void catalog_begin(void);
extern void catalog_commit(void);
extern void catalog_abort(void);
extern void catalog_flush(void);

#endif /* TANDEM_BASE_CATALOG_H */

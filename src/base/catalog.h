/*-------------------------------------------------------------------------
 * catalog.h
 *	  Read and write the extension's own tables.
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
	int width;
	char ***values; /* values[row][column] */
} CatalogResult;

/*
 * Run one statement, which must be a string constant because its plan is kept.
 * The parameters are C strings or NULL, and arrive as text: write $1::bigint.
 */
extern CatalogResult *catalog_query(const char *sql, int nparams, ...);

/*
 * The same without version_require(), for what must work before ALTER EXTENSION UPDATE.
 * The statement may use only the system catalogs and what every released version has.
 */
extern CatalogResult *catalog_query_any_version(const char *sql, int nparams, ...);

extern char **store_row(const CatalogResult *rows, const char *what);

/* The first row of a result.  If there is none, one returns NULL and the other raises an error. */
extern const CatalogRow *catalog_first_row(const CatalogResult *result);
extern const CatalogRow *catalog_require_row(const CatalogResult *result, const char *what);

/* A column of a row.  A null value gives NULL, NIL, zero or false.  Texts are not copied. */
extern bool row_is_null(const CatalogRow *row, const char *column);
extern char *row_text(const CatalogRow *row, const char *column);
extern List *row_text_list(const CatalogRow *row, const char *column);
extern bool row_bool(const CatalogRow *row, const char *column);
extern int64 row_int64(const CatalogRow *row, const char *column);
extern Oid row_oid(const CatalogRow *row, const char *column);
extern double row_double(const CatalogRow *row, const char *column);
extern XLogRecPtr row_lsn(const CatalogRow *row, const char *column);

/* Make several statements one transaction.  In a user's session they are anyway. */
extern void catalog_begin(void);
extern void catalog_commit(void);
extern void catalog_abort(void);

/* Make all that this process has committed durable, whatever synchronous_commit says. */
extern void catalog_flush(void);

/* The calling role, as a parameter for an "owner" column: write $1::oid. */
extern char *catalog_owner(void);

#endif /* TANDEM_BASE_CATALOG_H */

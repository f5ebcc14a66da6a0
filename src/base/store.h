/*-------------------------------------------------------------------------
 * store.h
 *	  Read and write the extension's own tables.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STORE_H
#define TANDEM_STORE_H

/* A result as text, in the caller's memory context.  A null value is NULL. */
typedef struct StoreRows
{
	int count; /* rows returned */
	int width;
	uint64 processed; /* rows returned or changed */
	char ***values;	  /* values[row][column] */
} StoreRows;

/*
 * Run one statement, which must be a string constant because its plan is kept.
 * The parameters are C strings or NULL, and arrive as text: write $1::bigint.
 */
extern StoreRows *store_query(const char *sql, int nparams, ...);

/*
 * The same without version_require(), for what must work before ALTER EXTENSION UPDATE.
 * The statement may use only the system catalogs and what every released version has.
 */
extern StoreRows *store_query_any_version(const char *sql, int nparams, ...);

extern char **store_row(const StoreRows *rows, const char *what);

/* Make several statements one transaction.  In a user's session they are anyway. */
extern void store_begin(void);
extern void store_commit(void);
extern void store_abort(void);

/* Make all that this process has committed durable, whatever synchronous_commit says. */
extern void store_flush(void);

/* The calling role, as a parameter for an "owner" column: write $1::oid. */
extern char *store_owner(void);

#endif /* TANDEM_STORE_H */

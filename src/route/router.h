/*-------------------------------------------------------------------------
 * router.h
 *	  What describe.c, changes.c and converge.c share.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_ROUTER_H
#define TANDEM_ROUTER_H

#include "route/changes.h"

/* A source table as it is now, and how its rows are read for the node. */
typedef struct PresentTable
{
	Oid oid;
	TableInfo *info; /* NULL if it is gone */
	TableRouting *routing;
	Oid signature;
	List *sent; /* TableColumn */
	List *key;	/* names */
	ChangeTable *outgoing;
	List *by_unique; /* the same, with each other unique index as its identity */
	bool can_toast;
	int fetch_rows; /* how many to read at once, going by their size so far */
} PresentTable;

/* A way in which the rows of a tree depend on a table's: the routers from that table down. */
typedef struct Dependence
{
	List *chain;   /* Route */
	List *leaves;  /* PresentTable, of the last route's tree, that the node follows */
	bool enforced; /* does the first route still have its foreign keys? */
} Dependence;

/* Rows of a table to read: by their keys, or by the rows that they depend on. */
typedef struct Reading
{
	PresentTable *table;
	List *chain;			/* NIL for keys */
	const TableInfo *input; /* the table that changed */
	List *rows;				/* arrays of the texts of the key's, or the first route's input, columns; NIL for all */
	List *is_new;			/* of keys: was the row only inserted, so that the node cannot have it? */
} Reading;

typedef enum Method
{
	METHOD_PASS,	/* the node gets it as it is */
	METHOD_MEMORY,	/* its columns tell, and nothing is masked */
	METHOD_QUERY,	/* the source tests and masks the changes' rows, a batch at a time */
	METHOD_CONVERGE /* the source's present rows are read */
} Method;

/* How the changes of one version of a table are routed. */
typedef struct RoutedTable
{
	const ChangeTable *source;
	PresentTable *present;
	const ChangeTable *outgoing;
	bool followed;
	TransactionId checked_in; /* its "described_in" when we last looked at the catalog */
	Method method;
	int *origins;	   /* for each outgoing column, its position in a change */
	List *reads;	   /* the names of the columns that its condition and masks need */
	bool tolerant;	   /* may a row be missing because it had to be read, and was gone? */
	List *dependences; /* Dependence */

	/* Of the changes in hand. */
	int64 turn;
	Reading *keys;
	List **moved; /* for each dependence, the rows of a Reading */
	bool truncated;
	List *images;	/* arrays of texts, for the query */
	List *is_whole; /* for each, whether all of its masks are wanted, and not only the identity's */
	PGresult *answers;
	int next_answer;
} RoutedTable;

struct ChangeRouter
{
	Routing *routing;
	const NodeInfo *source_node;
	Remote *source; /* NULL while no query has needed it */
	MemoryContext source_context;
	bool keeps_source; /* have changes needed it, and not only descriptions? */
	ChangeRouterCallbacks calls;
	MemoryContext context;

	MemoryContext tables_context;
	struct HTAB *present_tables;
	struct HTAB *routed_tables;
	RoutedTable *last_table;

	MemoryContext work_context; /* from change_router_begin() to the end */
	List *xids;					/* that may not be visible yet */
	XLogRecPtr last_lsn;
	XLogRecPtr read_through; /* no row that was read shows a later change */
	bool makes_room;
	char *snapshot; /* to read under; NULL for the present */
	char useless_snapshot[NAMEDATALEN];
	List *readings;
	Reading *open_reading; /* that has the cursor */
};

/* describe.c */
extern RoutedTable *routed_table(ChangeRouter *router, const ChangeTable *source);

/* shapes.c */
extern List *shapes_to_check(const ChangeRouter *router, Oid table);
extern void shapes_check(ChangeRouter *router, const ChangeTable *source);
extern bool shape_is_current(const ChangeRouter *router, const TableInfo *table);
extern bool shape_is_ambiguous(const ChangeRouter *router, const RoutedTable *table);

/* converge.c */
extern Remote *router_source(ChangeRouter *router);
extern void router_await_visibility(ChangeRouter *router, List *xids);
extern char *given_rows_sql(const ChangeRouter *router, const TableInfo *table, List *names,
							List *rows, List *flags);
extern void router_close_reading(ChangeRouter *router);

#endif /* TANDEM_ROUTER_H */

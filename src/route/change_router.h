/*-------------------------------------------------------------------------
 * change_router.h
 *	  What the files that route a stream's changes share.  Private to this folder.
 *
 * A table whose routers read only the row is replayed: the old and the new row of each change are
 * tested, and a row that enters or leaves the node's set becomes an insert or a delete.
 *
 * Any other table converges.  Its changes, and those of its parent and lookup tables, only say
 * which rows to look at.  Those are read from the source as they are now, and the node is made to
 * match.
 *
 *   change_router.c   Takes a list of changes, replays what it can, and queues ReadRequests.
 *   converge.c        Reads the rows of those requests, and turns them into changes.
 *   change_tables.c   Describes each table, and chooses its RoutingMethod.
 *   change_schema.c   Checks that a change's columns are those that the routing knows.
 *   change_source.c   Keeps the connection to the source, and passes rows to its queries.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_ROUTE_CHANGE_ROUTER_H
#define TANDEM_ROUTE_CHANGE_ROUTER_H

#include "route/routing.h"

/* A source table as it is now, and how its rows are read for the node. */
typedef struct CurrentTable
{
	Oid oid;		 /* hash key */
	TableInfo *info; /* NULL if the table is gone; nothing below is set then */
	TableRouting *routing;
	Oid signature;
	List *sent;			   /* the TableColumns whose values are written to the node */
	List *key;			   /* names of the key's columns */
	ChangeTable *outgoing; /* describes the changes that are made from rows that were read */
	List *by_unique;	   /* copies of that, each with another unique index as its identity */
	bool can_toast;		   /* has it a TOAST table? */
	int fetch_rows;		   /* how many rows to fetch at once; zero until a fetch was full */
} CurrentTable;

/* A way in which a change to one table can move the rows of others. */
typedef struct Dependency
{
	/*
	 * A list of Routes.  The first has the changed table as its input, and each later one follows
	 * the table of the one before as its parent.
	 */
	List *chain;

	List *leaves;  /* the CurrentTables under the last route that the node follows */
	bool enforced; /* does the first route still have its foreign keys? */
} Dependency;

/*
 * Rows of a table that must be read from the source.  They are given either by their keys, or by
 * the parent or lookup rows that they depend on.
 */
typedef struct ReadRequest
{
	CurrentTable *table;
	List *chain;			/* that of the Dependency; NIL if they are given by key */
	const TableInfo *input; /* with a chain: the table that has changed */

	/*
	 * Each is an array of texts: those of the key, or of the first route's input_columns.  NIL with
	 * a chain means all rows of the table.
	 */
	List *rows;

	List *is_new; /* for each key: was it just inserted, so that the node cannot have it? */
} ReadRequest;

/* How a table's changes are routed, from the cheapest way to the dearest. */
typedef enum RoutingMethod
{
	ROUTE_PASS,	   /* the node gets them as they are */
	ROUTE_MEMORY,  /* we compare column texts ourselves, and nothing is masked */
	ROUTE_QUERY,   /* the source tests and masks their rows, in one query for a batch */
	ROUTE_CONVERGE /* the rows are read from the source as they are now */
} RoutingMethod;

/* How the changes of one version of a table are routed.  Each ChangeTable is such a version. */
typedef struct RoutedTable
{
	const ChangeTable *source; /* hash key */
	CurrentTable *current;
	const ChangeTable *outgoing; /* describes the changes that are replayed */
	bool followed;				 /* does the node get its rows? */
	TransactionId checked_in;	 /* source->described_in when the schema was last rechecked */
	RoutingMethod method;
	int *origins;		/* for each outgoing column, its position in a change */
	List *reads;		/* ROUTE_QUERY: the columns that its condition and masks need */
	List *dependencies; /* Dependency */

	/*
	 * Can an update leave out a TOASTed value that we need?  Such a row is read from the source
	 * instead, so the node may have it early or not at all, and replayed changes must allow for
	 * that.
	 */
	bool may_omit_toast;

	/* The rest is for the changes of one change_router_begin(). */
	int64 batch_number; /* tells which call that was */
	ReadRequest *keys;	/* its own rows that must be read */
	List **input_rows;	/* for each Dependency, the "rows" of its ReadRequests */
	bool truncated;		/* was it truncated, so that all dependent rows must be read? */

	/* ROUTE_QUERY only.  The result has a row for each of query_rows, in that order. */
	List *query_rows;	   /* arrays of the texts of "reads" */
	List *wants_all_masks; /* for each: false if only the identity's masks are needed */
	PGresult *query_result;
	int next_result_row;
} RoutedTable;

struct ChangeRouter
{
	Routing *routing;
	ChangeRouterCallbacks callbacks;
	MemoryContext context; /* the one that it was created in */

	/* The connection to the source; see change_source.c. */
	const NodeInfo *source_node;
	Remote *source;				  /* NULL until a query needs it */
	MemoryContext source_context; /* resetting this closes it */
	bool keeps_source;			  /* have changes needed it, and not only descriptions? */
	XLogRecPtr read_through;	  /* no row that has been read shows a change after this */

	/* The descriptions of tables; see change_tables.c. */
	MemoryContext tables_context;
	struct HTAB *current_tables; /* CurrentTable, by OID */
	struct HTAB *routed_tables;	 /* RoutedTable, by the address of its ChangeTable */
	RoutedTable *last_table;	 /* the one that was looked up last */

	/* The transactions of the changes, which may not be visible on the source yet. */
	List *xids;

	/* The last exported snapshot that rows could not be read under. */
	char unusable_snapshot[NAMEDATALEN];

	/* These last from change_router_begin() to change_router_end(). */
	MemoryContext work_context;
	XLogRecPtr last_lsn;	   /* of the last change; the rows that are read get it */
	bool deletes_conflicting;  /* see change_router_begin() */
	char *snapshot;			   /* to read under; NULL for the present */
	List *requests;			   /* ReadRequests that have not been begun */
	ReadRequest *open_request; /* the one whose cursor is open, or NULL */
};

/* change_tables.c */
extern RoutedTable *change_table_lookup(ChangeRouter *router, const ChangeTable *source);

/* change_schema.c */
extern List *change_schema_relevant_tables(const ChangeRouter *router, Oid table);
extern void change_schema_recheck(ChangeRouter *router, const ChangeTable *source);
extern bool change_schema_matches(const ChangeRouter *router, const TableInfo *table);
extern bool change_schema_is_ambiguous(const ChangeRouter *router, const RoutedTable *table);

/* change_source.c */
extern Remote *change_source_connection(ChangeRouter *router);
extern List *change_source_run(ChangeRouter *router, const char *sql);
extern void change_source_wait_visible(ChangeRouter *router, List *xids);
extern char *change_source_rows_sql(const ChangeRouter *router, const TableInfo *table,
									List *names, List *rows, List *flags);

/* converge.c */
extern void converge_close_cursor(ChangeRouter *router);

#endif /* TANDEM_ROUTE_CHANGE_ROUTER_H */

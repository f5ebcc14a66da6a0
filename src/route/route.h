/*-------------------------------------------------------------------------
 * route.h
 *	  Routers and mappings: which rows and columns of a source a node gets.
 *
 * A router chooses rows for the nodes of a group, and a mapping renames a table, names its key, or
 * masks or excludes columns.  Every router comes down to a SQL condition on the row "r", and every
 * mask to an expression of it.  They are stored as the source has parsed and printed them, so they
 * mean the same under any search path.
 *
 * Terms
 *   route         What one router means for one table and its descendants.
 *   definition    A router or a mapping.
 *   input table   Another table that a definition reads, such as a parent or a lookup table.
 *   routing       All definitions that hold between a source and a node, loaded into memory.
 *   withheld      Not sent until the user decides, as a new table or column is (withheld.h).
 *   signature     A hash of what a node gets of a table.  If it changes, the table is resynced.
 *   follow        A destination follows a table if it has loaded it and applies its changes.
 *
 * Files that make definitions
 *   router_kinds.c       The kinds of router, and what each needs.
 *   router_commands.c    tandem.route_by_*() and tandem.drop_router().
 *   mapping_commands.c   tandem.map_table() and tandem.unmap_table().
 *   expression.c         Has the source check and print the user's SQL.
 *   placeholders.c       Finds :external_id and the like in that SQL.
 *   parents.c            Finds how a table is joined to its parent.
 *
 * Files that load a routing and work out what it means
 *   load.c               Loads a Routing.
 *   source_schema.c      Reads the source's tables and columns.
 *   inheritance.c        Finds a table's ancestors, descendants and definitions.
 *   covered_tables.c     Lets a detached or renamed table keep its definitions.
 *   routing.c            Resolves one table's condition and signature.
 *   mapping.c            Merges the mappings that hold for a table.
 *   select.c             Writes the query that reads a routed table.
 *   *_catalog.c          Read and write this folder's tables in the extension's catalog.
 *
 * The files that decide what is withheld are listed in withheld.h.
 *
 * Files that apply a routing
 *   preflight.c          Restricts a job's tables to what the target gets.
 *   mask_checks.c        Predicts that the target would refuse masked rows.
 *   replica_identity.c   Checks that a stream will get the old values that it needs.
 *   change_router.c      Routes a stream's changes, with the files listed in change_router.h.
 *
 * To add a kind of router
 *   1. Add a value to enum RouterKind (router_kinds.h), and its row to the table in
 *      router_kinds.c.
 *   2. Write tandem_route_by_KIND() in router_commands.c, with its PG_FUNCTION_INFO_V1.  It calls
 *      begin_draft(), passes a condition for each table to add_checked_route(), and ends with
 *      save_draft().  tandem_route_by_filter() is the shortest example.
 *   3. If changes to another table are to move rows, set the route's input_table, own_columns,
 *      input_columns and operators, as tandem_route_by_lookup() does.  An argument that is needed
 *      again later is kept by note_argument(), and read back by name in definition_catalog.c.
 *   4. Declare the function in route.sql, and add the kind to the comment on routers.kind.  Do
 *      the same in the update script's part for this folder, updates/0.1--0.2/route.sql.
 *   5. Describe it in docs/routers.md, docs/reference.md, README.md and CHANGELOG.md.  Test it in
 *      sql/routers.sql and t/route/, and update expected/routers.out and expected/catalog.out.
 *
 * No other code has to change.  Jobs, streams and withholding work from the fields of struct Route
 * (routing.h) and from the table of kinds.  A stream chooses its method from what the condition
 * reads; see choose_method() in change_tables.c.  The table converges unless the condition is
 * immutable, and reads only columns of the row that the replica identity covers.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_ROUTE_H
#define TANDEM_ROUTE_H

#include "node/change.h"
#include "node/preflight.h"

/* The nodes of this group get every row and column, whatever routers their source has. */
#define EVERYTHING_GROUP "everything"

/* The signature of a withheld table.  Every other signature is zero or odd. */
#define WITHHELD_SIGNATURE 2

/*
 * These options of a job hold table patterns, and approve the withheld tables that the patterns
 * name without wildcards.  OPTION_APPROVE has the patterns that the user gave in this call, and
 * approves any table.  OPTION_APPROVE_NEW has those of the job's stream, and approves only new
 * tables.
 */
#define OPTION_APPROVE "approve"
#define OPTION_APPROVE_NEW "approve_new"

/* One role's routers and mappings from a source to a node.  It is defined in routing.h. */
typedef struct Routing Routing;

/* An expression that is sent in place of a column's value. */
typedef struct Mask
{
	char *column;
	char *sql;			   /* an expression of the row "r", as it is stored */
	List *reads;		   /* names of the columns that it reads */
	bool ignores_settings; /* is its value the same under any session's settings? */
	bool calls_functions;  /* does it use a function or operator that is not built in? */
	char *source_sql;	   /* the expression as our sessions must run it; see load.c */
} Mask;

/* What a table looks like on a group's nodes.  The lists hold column names, except "masks". */
typedef struct Mapping
{
	int64 mapping_id;
	char *table_name;
	char *target_schema; /* this and target_name are NULL if it keeps its name */
	char *target_name;
	List *key_columns;	 /* NIL if the table's own key serves */
	bool limits_columns; /* is no column sent but the sent_columns? */
	List *sent_columns;
	List *masks;	/* Mask; if a column has several, the first counts */
	List *excluded; /* the columns that the user has left out */
} Mapping;

/* A source table as one node gets it: the result of routing_for_table(). */
typedef struct TableRouting
{
	List *routes;	  /* its own routes, and those of its ancestors */
	Mapping *mapping; /* NULL if it goes with its own name and all of its columns */
	char *condition;  /* selects the node's rows; NULL for all rows */
	List *reads;	  /* names of the table's columns that the condition reads */
	bool row_only;	  /* does the condition depend on those columns alone? */

	/* The condition as our sessions must run it, or "false" if the table is withheld. */
	char *source_condition;

	const char *withheld_reason; /* NULL unless the whole table is withheld */
	List *withheld_columns;		 /* names; "mapping" has been made to leave these out */
} TableRouting;

/* A withheld table or column: a row of the view tandem.withheld. */
typedef struct WithheldItem
{
	const char *table_name;
	const char *column; /* NULL for the whole table */
	const char *reason;
	const char *hint; /* tells the user how to release it */
} WithheldItem;

/*
 * This returns the names of the tables that a group's nodes have been sent.  It is called for a
 * group that has no records of that, as one of version 0.1 may not.  Streams and jobs know the
 * answer, but this folder must not call theirs.
 */
extern List *(*routing_sent_tables_hook)(const char *source, const char *group);

/* load.c */
extern Routing *routing_load(Remote *source, const NodeInfo *node);
extern Routing *routing_load_unchecked(Remote *source, const NodeInfo *node);

/* group_catalog.c */
extern bool routing_exists_for_source(const char *source);
extern bool routing_has_uncommitted_changes(void);

/* groups.c */
extern Routing *routing_load_for_sending(Remote *source, const NodeInfo *node);
extern void routing_approve_named_tables(Remote *source, const NodeInfo *node, List *patterns);

/* covered_tables.c */
extern void routing_record_covered_tables(Remote *source);

/* inheritance.c */
extern List *routing_table_and_ancestors(const Routing *routing, const char *table);
extern bool routing_table_has_left(const Routing *routing, const char *table, const char *name);
extern List *routing_routes_with_input(const Routing *routing, List *tables);

/* routing.c */
extern const NodeInfo *routing_node(const Routing *routing);
extern TableRouting *routing_for_table(const Routing *routing, const char *table);
extern Oid routing_signature(const Routing *routing, const char *table);
extern bool routing_signature_is_current(const Routing *routing, const char *table, Oid signature);
extern List *routing_input_tables(const Routing *routing, Remote *source, List *tables);
extern List *routing_dependent_tables(const Routing *routing, List *tables, List *leaves);

/* mapping.c */
extern bool mapping_sends_column(const Mapping *mapping, const char *column);
extern const Mask *mapping_find_mask(const Mapping *mapping, const char *column);

/* select.c */
extern List *routing_sent_columns(const TableRouting *routing, const TableInfo *table);

/* withheld.c */
extern List *routing_tables_with_approved_columns(const Routing *routing, List *names);
extern List *withheld_list(const Routing *routing, List *names);
extern char *withheld_message(const Routing *routing, const WithheldItem *withheld);
extern void withheld_warn(const Routing *routing, List *withheld);

/* preflight.c */
extern List *routing_find_broken_keys(const Routing *routing, Remote *source, List *oids);
extern void routing_apply_to_preflight(Preflight *preflight);
extern void routing_admit_named_tables(Preflight *preflight, List *options);
extern void routing_check_masks(Preflight *preflight);
extern void routing_record_job_sending(const Preflight *preflight);
extern List *routing_withheld_pairs(const Preflight *preflight);

/* replica_identity.c */
extern List *routing_check_replica_identities(Preflight *preflight, const Routing *routing,
											  List *tables, bool full_identity);

/*
 * A ChangeRouter turns a stream's changes into those that one destination gets.  It serves one
 * session of that destination.  For each list of changes, call change_router_begin(), then
 * change_router_next() until it returns NIL, and then change_router_end().
 */
typedef struct ChangeRouter ChangeRouter;

/* What a ChangeRouter needs from the destination that it serves. */
typedef struct ChangeRouterCallbacks
{
	/*
	 * Return whether the node follows a table.  The table is described as the node gets it, and
	 * "signature" is its present signature.
	 */
	bool (*follows)(void *arg, const ChangeTable *table, Oid signature);

	/* The source's tables have changed since the routing was loaded.  This must not return. */
	void (*restart_session)(void *arg);

	/* These tables need a resync.  This must not return if the node follows any of them. */
	void (*resync_tables)(void *arg, List *oids);

	void *arg;
} ChangeRouterCallbacks;

/* change_router.c */
extern ChangeRouter *change_router_create(Routing *routing, const NodeInfo *source,
										  const ChangeRouterCallbacks *callbacks);
extern void change_router_reset_tables(ChangeRouter *router);
extern void change_router_idle(ChangeRouter *router);
extern bool change_router_needs_change(ChangeRouter *router, const Change *change);
extern void change_router_note_transaction(ChangeRouter *router, TransactionId xid);
extern List *change_router_begin(ChangeRouter *router, List *changes, bool delete_conflicting,
								 const char *snapshot);
extern void change_router_end(ChangeRouter *router);

/* converge.c */
extern List *change_router_next(ChangeRouter *router);
extern bool change_router_has_more(const ChangeRouter *router);

#endif /* TANDEM_ROUTE_H */

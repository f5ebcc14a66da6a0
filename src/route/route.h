/*-------------------------------------------------------------------------
 * route.h
 *	  Routers and mappings: which rows and columns of a source a node gets.
 *
 * Every router comes down to a condition on the row "r", and every mask to an
 * expression of it.  They are stored as the source has parsed and printed them, so
 * they mean the same under any search path.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_ROUTE_H
#define TANDEM_ROUTE_H

#include "node/preflight.h"

/* A node of this group gets all, whatever routers its source has. */
#define EVERYTHING_GROUP "everything"

/* Stands for a property of the node in a stored condition. */
#define PLACEHOLDER_START "current_setting('tandem."
#define PLACEHOLDER_END "'::text)"
#define PLACEHOLDER(name) PLACEHOLDER_START name PLACEHOLDER_END

/* What one router means for one tree of tables. */
typedef struct Route
{
	char *table_name;
	char *condition; /* NULL for a parent router, which borrows its parent's */
	List *reads;	 /* the names of the row's columns that it looks at */
	bool row_only;	 /* does nothing but those decide? */

	/* A column router whose column can be matched by its text. */
	char *plain_column;
	List *plain_values;

	/* A parent or a lookup table, whose changes move rows. */
	char *input_table;
	List *own_columns;
	List *input_columns;
	List *operators; /* the equality of each pair of those */
	bool enforced;	 /* by foreign keys, so that no row precedes or outlives its parent */
} Route;

typedef struct Mask
{
	char *column;
	char *sql;
	List *reads;
} Mask;

typedef struct Mapping
{
	char *table_name;
	char *target_schema; /* NULL to keep its name */
	char *target_name;
	List *key_columns;
	bool limits_columns;
	List *sent_columns;
	List *masks;
} Mapping;

/* All of one role's routers and mappings from a source to a node. */
typedef struct Routing
{
	const NodeInfo *node; /* NULL for those of every group together */
	List *routes;
	List *mappings;
	char *kept_oids; /* arrays, of tandem.routed_relation */
	char *kept_names;
	struct HTAB *kin; /* each table's parents, children, routes and mappings, by name */
} Routing;

/* A source table as one node gets it. */
typedef struct TableRouting
{
	List *routes;
	Mapping *mapping; /* or NULL */
	char *condition;  /* with the node's properties filled in; NULL for all rows */
	List *reads;
	bool row_only;
} TableRouting;

/* load.c.  routing_load() gives NULL if the node gets everything. */
extern Routing *routing_load(Remote *source, const NodeInfo *node);
extern Routing *routing_read(Remote *source, const NodeInfo *node);
extern void routing_require_tables(const Routing *routing, Remote *source);
extern bool source_is_routed(const char *source);
extern bool routing_is_uncommitted(void);

/* kin.c */
extern void routing_read_kin(Routing *routing, Remote *source);
extern List *routing_family(const Routing *routing, const char *table);
extern List *routing_tree(const Routing *routing, const char *table);
extern List *routing_strays(const Routing *routing, const char *table);
extern List *routing_readers(const Routing *routing, List *tables);
extern List *routing_mappings(const Routing *routing, const char *table);
extern List *routing_routes(const Routing *routing, List *tables);
extern const Route *routing_route_below(const Routing *routing, const Route *route);

/* routing.c */
extern TableRouting *routing_for(const Routing *routing, const char *table);
extern Oid routing_signature(const Routing *routing, const char *table);
extern List *routing_input_tables(const Routing *routing, Remote *source, List *tables);
extern List *routing_dependents(const Routing *routing, List *tables, List *leaves);
extern char *route_link(const Route *route, const char *input_condition);
extern const Mask *mapping_mask(const Mapping *mapping, const char *column);

/* relations.c */
extern void routing_keep_relations(Remote *source);
extern void routing_drop_relations(void);

/* narrow.c */
extern List *routed_columns(const TableRouting *routing, const TableInfo *table);
extern char *routed_values(const TableRouting *routing, List *columns);
extern List *routed_key(const TableRouting *routing, const TableInfo *table);
extern void route_narrow(Preflight *preflight);

/* identities.c */
extern List *route_check_identities(Preflight *preflight, const Routing *routing, List *tables, bool full_identity);

/* expression.c */
typedef struct Expression
{
	char *sql;
	List *reads;
	bool row_only;
	bool is_volatile;
	bool whole_row;
} Expression;

extern Expression *expression_check(Remote *source, const TableInfo *table, const char *what, const char *before,
									const char *text, const char *after);

/* routers.c */
extern Remote *route_connect(FunctionCallInfo fcinfo, int source_argument);
extern const TableColumn *route_column(const TableInfo *table, const char *name);

#endif /* TANDEM_ROUTE_H */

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
#include "route/catalog.h"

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
	char *lookup_node;

	int64 router_id;
	char *source_condition; /* the condition as our sessions must run it; see load.c */
} Route;

typedef struct Mask
{
	char *column;
	char *sql;
	List *reads;
	char *source_sql; /* as our sessions must run it */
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
	List *excluded;
	int64 mapping_id;
} Mapping;

/* All of one role's routers and mappings from a source to a node. */
typedef struct Routing
{
	const NodeInfo *node; /* NULL for those of every group together */
	List *routes;
	List *mappings;
	const char *source;
	Catalog *catalog;
	struct HTAB *kin; /* each table's parents, children, routes and mappings, by name */

	/* From the group's row of tandem.route_group, which version 0.1 did not have. */
	char *group_id;
	char *lineage;
	bool sent;
	bool guards_columns;
	bool sends_new_tables;

	/* See withheld.h. */
	List *records;
	bool was_restored; /* are the OIDs that were recorded of another database? */
	struct HTAB *admissions;
	List *moved_inputs;
	List *input_oids; /* the other tables that its routers and masks read */

	/* Of a job. */
	List *withheld_pairs;	/* those that were taken out of its preflight */
	List *withheld_parents; /* likewise, the OIDs of partitioned tables */
	List *warnings;			/* its findings about them */
	List *named;			/* the OIDs of the tables that its call approves ... */
	int named_approvals;	/* ... and how far */
} Routing;

/* A source table as one node gets it. */
typedef struct TableRouting
{
	List *routes;
	Mapping *mapping; /* or NULL */
	char *condition;  /* with the node's properties filled in; NULL for all rows */
	List *reads;
	bool row_only;
	char *source_condition;		 /* as our sessions must run it, and false if the table is withheld */
	const char *withheld_reason; /* why it is, or NULL */
	List *withheld_columns;		 /* the mapping does not send these */
} TableRouting;

/* No other signature is even and not zero. */
#define WITHHELD_SIGNATURE 2

/* Options of a job, with patterns.  The tables that they name exactly are approved ... */
#define OPTION_APPROVE "approve"		 /* ... because the call has named them */
#define OPTION_APPROVE_NEW "approve_new" /* ... if they are new: its stream lists them */

/* load.c.  routing_load() gives NULL if the node gets everything. */
extern Routing *routing_load(Remote *source, const NodeInfo *node);
extern Routing *routing_load_unchecked(Remote *source, const NodeInfo *node);
extern Routing *routing_of_group(const char *source, const char *group, Catalog *catalog);
extern Routing *routing_load_for_sending(Remote *source, const NodeInfo *node);
extern bool routing_exists_for_source(const char *source);
extern bool routing_has_uncommitted_changes(void);

/* kin.c */
extern void routing_find_kin(Routing *routing);
extern List *routing_table_and_ancestors(const Routing *routing, const char *table);
extern List *routing_tree(const Routing *routing, const char *table);
extern List *routing_strays(const Routing *routing, const char *table);
extern List *routing_routes_with_input(const Routing *routing, List *tables);
extern List *routing_mappings(const Routing *routing, const char *table);
extern List *routing_routes(const Routing *routing, List *tables);
extern const Route *routing_route_below(const Routing *routing, const Route *route);

/* routing.c */
extern const NodeInfo *routing_node(const Routing *routing);
extern TableRouting *routing_for_table(const Routing *routing, const char *table);
extern Oid routing_signature(const Routing *routing, const char *table);
extern bool routing_signature_is_current(const Routing *routing, const char *table, Oid signature);
extern Mapping *routing_merge_mappings(const Routing *routing, List *family);
extern bool mapping_hides(const Mapping *mapping);
extern List *routing_input_tables(const Routing *routing, Remote *source, List *tables);
extern List *routing_dependent_tables(const Routing *routing, List *tables, List *leaves);
extern char *route_link(const Route *route, const char *input_condition);
extern const Mask *mapping_find_mask(const Mapping *mapping, const char *column);

/* relations.c */
extern void routing_record_covered_tables(Remote *source);
extern void routing_drop_relations(void);

/* narrow.c */
extern List *routing_sent_columns(const TableRouting *routing, const TableInfo *table);
extern char *routed_values(const TableRouting *routing, List *columns);
extern List *routed_key(const TableRouting *routing, const TableInfo *table);
extern void routing_apply_to_preflight(Preflight *preflight);
extern void routing_admit_named_tables(Preflight *preflight, List *options);
extern void routing_record_job_sending(const Preflight *preflight);
extern List *routing_withheld_pairs(const Preflight *preflight);

/* masks.c */
extern Finding *masks_check_table(Preflight *preflight, const TablePair *pair,
								  const TableRouting *routing);

/* parents.c */
extern void route_link_to_parent(Remote *source, Route *route, const TableInfo *table,
								 const TableInfo *parent, List *columns);
extern bool route_is_enforced(Remote *source, const Routing *routing, const Route *route);
extern char *equality_operator(Remote *source, const TableColumn *left, const TableColumn *right);

/* identities.c */
extern List *routing_check_replica_identities(Preflight *preflight, const Routing *routing, List *tables, bool full_identity);

/* expression.c */
typedef struct ExpressionInput
{
	char *table_name;
	List *columns;
} ExpressionInput;

typedef struct Expression
{
	char *sql;
	List *reads;
	bool row_only;
	bool is_volatile;
	bool whole_row;
	bool ignores_settings; /* is its value the same under any session's settings? */
	List *inputs;		   /* ExpressionInput, for each other table that it reads */
} Expression;

extern Expression *expression_check(Remote *source, const TableInfo *table, const char *what, const char *before,
									const char *text, const char *after);
extern List *expression_add_inputs(List *inputs, const Expression *expression);

/* routers.c */
extern Remote *route_connect(FunctionCallInfo fcinfo, int source_argument);
extern const TableColumn *route_column(const TableInfo *table, const char *name);

#include "route/changes.h"
#include "route/withheld.h"

#endif /* TANDEM_ROUTE_H */

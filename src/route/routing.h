/*-------------------------------------------------------------------------
 * routing.h
 *	  A loaded routing, and the functions that look things up in it.  Private to this folder.
 *
 * Tables are named everywhere as canonical_name() gives them: qualified, and quoted if need be.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_ROUTE_ROUTING_H
#define TANDEM_ROUTE_ROUTING_H

#include "route/route.h"
#include "route/router_kinds.h"
#include "route/source_schema.h"

/*
 * What one router means for one table and its descendants.  It is a row of tandem.router_table,
 * with a few values from the router's row of tandem.router.
 */
typedef struct Route
{
	int64 router_id;
	RouterKind kind;
	char *table_name;

	/*
	 * The condition on the row "r", or NULL if the kind follows a parent.  Once it is loaded for a
	 * node, it has that node's properties in place of placeholders.
	 */
	char *condition;
	char *source_condition; /* the same as our sessions must run it; see load.c */
	List *reads;			/* names of the row's columns that it reads */
	bool row_only;			/* does it depend on those columns alone? */
	bool ignores_settings;	/* is its value the same under any session's settings? */
	bool calls_functions;	/* does it use a function or operator that is not built in? */

	/*
	 * If the condition only compares one column's text with constants, a stream can test it without
	 * asking the source.  Column routers set plain_column where the type allows that.
	 */
	char *plain_column; /* NULL for any other route */
	char *matches;		/* the property of the node that the column holds */
	char *all_value;	/* the value that stands for every node, or NULL */
	List *plain_values; /* the texts that select a row for this node */

	/*
	 * A parent or lookup table, whose changes move rows of this one.  The three lists run in
	 * parallel, and give the join: input_column operator own_column.
	 */
	char *input_table; /* NULL if there is none */
	List *own_columns;
	List *input_columns;
	List *operators;
	bool enforced;	   /* did foreign keys guarantee the parent row when it was made? */
	char *lookup_node; /* the lookup table's column that names nodes, or NULL */
} Route;

/* A group's row of tandem.route_group.  It is all zero if the group has no row yet. */
typedef struct GroupState
{
	int64 id;
	int64 version;		   /* raised by each call that changes what the group gets */
	char *lineage;		   /* of the source when the records were saved; NULL if they never were */
	bool sent;			   /* has it been sent anything?  Until then nothing is new to it. */
	bool guards_columns;   /* are new columns withheld? */
	bool sends_new_tables; /* has the user chosen new_tables => 'send'? */
} GroupState;

/* All of one role's routers and mappings from a source to a node. */
struct Routing
{
	const char *source; /* the name of the source node */

	/*
	 * NULL if this holds the definitions of every group together.  Such a routing says which
	 * columns and tables are read, but has no conditions, and withholds nothing.
	 */
	const NodeInfo *node;

	List *routes;			 /* Route, in the order of their routers' ids */
	List *mappings;			 /* Mapping */
	SourceSchema *schema;	 /* the source's tables when it was loaded */
	struct HTAB *name_index; /* see inheritance.c */

	/* What decides which tables and columns are withheld; see withheld.h. */
	GroupState group;
	List *records;			/* KnownTable */
	bool was_restored;		/* do the recorded OIDs belong to another database? */
	struct HTAB *decisions; /* a TableDecision for each table, by OID */
	List *broken_inputs;	/* see bindings.c */
	List *input_oids;		/* the input tables of its routers and masks */

	/* These are used only in a job's preflight. */
	List *withheld_pairs;	/* TablePair, taken out of the preflight */
	List *withheld_parents; /* OIDs of partitioned tables, likewise */
	List *warnings;			/* the preflight's findings about what is withheld */
	List *named_tables;		/* OIDs of the tables that the call approves by naming them */
	int named_approvals;	/* the APPROVE_* flags for those */
};

/* Does the route send a row wherever its parent row goes, and so have no condition of its own? */
static inline bool
route_follows_parent(const Route *route)
{
	return router_kinds[route->kind].follows_parent;
}

/* load.c */
extern Routing *routing_load_group(const char *source, const char *group, SourceSchema *schema);

/* inheritance.c */
extern void routing_build_index(Routing *routing);
extern List *routing_table_and_descendants(const Routing *routing, const char *table);
extern List *routing_detached_tables(const Routing *routing, const char *table);
extern bool routing_table_was_renamed_from(const Routing *routing, const char *table,
										   const char *name);
extern List *routing_routes_of_tables(const Routing *routing, List *tables);
extern const Route *routing_route_below(const Routing *routing, const Route *route);
extern List *routing_own_mappings(const Routing *routing, const char *table);

/* routing.c */
extern char *route_link_sql(const Route *route, const char *input_condition);

/* mapping.c */
extern Mapping *mapping_merge_inherited(const Routing *routing, List *ancestors);
extern bool mapping_hides_columns(const Mapping *mapping);

/* select.c */
extern List *routing_key_columns(const TableRouting *routing, const TableInfo *table);
extern char *routing_select_list(const TableRouting *routing, List *columns);
extern char *routing_select_sql(const TableRouting *routing, const TableInfo *table);

/* parents.c */
extern char *route_equality_operator(Remote *source, const TableColumn *left,
									 const TableColumn *right);
extern void route_link_to_parent(Remote *source, Route *route, const TableInfo *table,
								 const TableInfo *parent, List *columns);
extern bool route_is_enforced(Remote *source, const Routing *routing, const Route *route);

/* mask_checks.c */
extern Finding *masks_check_table(Preflight *preflight, const TablePair *pair,
								  const TableRouting *routing);

#endif /* TANDEM_ROUTE_ROUTING_H */

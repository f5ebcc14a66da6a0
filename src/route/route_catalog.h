/*-------------------------------------------------------------------------
 * route_catalog.h
 *	  Typed access to this folder's tables in the extension's catalog.
 *
 * A function that takes a source's name sees only the current role's rows, unless it says
 * otherwise.  One that takes an id trusts the caller to have got it from such a function.  Results
 * are allocated in the current memory context.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_ROUTE_CATALOG_H
#define TANDEM_ROUTE_CATALOG_H

#include "route/withheld.h"

/* A row of tandem.routed_relation: a table that has been seen under a routed or mapped name. */
typedef struct CoveredTable
{
	Oid oid;
	char *covering_name; /* its own name at the time, or an ancestor's */
} CoveredTable;

/* A row of the view tandem.routed_group. */
typedef struct RoutedGroup
{
	Oid owner;
	char *source;
	char *name;
} RoutedGroup;

/*
 * This starts a query with the CTE "tree", which pairs each name of an array with the OID of its
 * table and with that of every descendant.
 */
#define TREES_OF(names)                                                                         \
	"WITH RECURSIVE tree AS (SELECT name, c.oid FROM unnest(" names ") name," TABLE_BY_NAME_SQL \
	" UNION SELECT name, inhrelid FROM tree JOIN pg_inherits ON inhparent = oid)"

/* definition_catalog.c: tandem.router and tandem.router_table */
extern List *router_catalog_read_routes(const char *source, const char *group);
extern int64 router_catalog_insert(const char *source, const char *group, RouterKind kind,
								   List *arguments);
extern void router_catalog_insert_route(int64 router_id, const Route *route, bool ignores_settings);
extern char *router_catalog_source(int64 router_id);
extern void router_catalog_delete(int64 router_id);

/* definition_catalog.c: tandem.mapping */
extern List *mapping_catalog_read(const char *source, const char *group);
extern List *mapping_catalog_parse_masks(const char *expressions);
extern int64 mapping_catalog_insert(const char *source, const char *group, const Mapping *mapping,
									const char *expressions);
extern void mapping_catalog_add_columns(const char *source, const char *group, List *table_names,
										List *columns);
extern bool mapping_catalog_delete(const char *source, const char *group, const char *table_name);

/* definition_catalog.c: tandem.routed_relation */
extern List *covered_catalog_read(const char *source);
extern List *covered_catalog_defined_names(const char *source);
extern void covered_catalog_add(const char *source, List *names, List *oids);
extern void covered_catalog_add_local(void);
extern void covered_catalog_delete_undefined(void);
extern void covered_catalog_delete_source(const char *source);

/* group_catalog.c: tandem.route_group and the view tandem.routed_group */
extern GroupState group_catalog_read(const char *source, const char *group);
extern bool group_catalog_is_routed(const char *source, const char *group);
extern bool group_catalog_exists(const char *source, const char *group);
extern List *group_catalog_list_of_source(const char *source);
extern List *group_catalog_list_of_role(void);
extern List *group_catalog_list_all(void);
extern RoutedGroup *group_catalog_find_related(const char *source, const char *group);
extern int64 group_catalog_insert(const char *source, const char *group);
extern void group_catalog_insert_missing(const char *source);
extern void group_catalog_update(const GroupState *group);
extern void group_catalog_set_new_tables(int64 group_id, const char *new_tables);
extern void group_catalog_raise_version(int64 group_id);

/* group_catalog.c: tandem.known_table */
extern List *known_catalog_read(int64 group_id);
extern int64 known_catalog_save(int64 group_id, const KnownTable *record);
extern void known_catalog_insert_input(int64 group_id, int64 definition, const char *table_name,
									   List *columns);
extern void known_catalog_delete(int64 known_id);
extern void known_catalog_delete_orphans(int64 group_id);

#endif /* TANDEM_ROUTE_CATALOG_H */

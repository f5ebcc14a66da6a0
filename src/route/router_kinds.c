/*-------------------------------------------------------------------------
 * router_kinds.c
 *	  The table that says what each kind of router needs.
 *
 * This is all that the folder knows of a kind once a router has been made.  Everything else is in
 * the routes that the kind's function in router_commands.c has stored.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "route/router_kinds.h"

const RouterKindInfo router_kinds[] = {
	[ROUTER_COLUMN] = {.name = "column"},
	[ROUTER_FILTER] = {.name = "filter", .has_user_sql = true},
	[ROUTER_LOOKUP] = {.name = "lookup"},
	[ROUTER_PARENT] = {.name = "parent", .follows_parent = true},
	[ROUTER_QUERY] = {.name = "query", .has_user_sql = true},
	[ROUTER_FUNCTION] = {.name = "function", .has_user_sql = true},
};

StaticAssertDecl(lengthof(router_kinds) == NUM_ROUTER_KINDS, "each RouterKind needs a row");

/* Return the kind that is stored under a name.  Raises an error if there is none. */
RouterKind
router_kind_by_name(const char *name)
{
	for (int kind = 0; kind < NUM_ROUTER_KINDS; kind++)
		if (strcmp(router_kinds[kind].name, name) == 0)
			return (RouterKind) kind;
	elog(ERROR, "unrecognized kind of router: \"%s\"", name);
}

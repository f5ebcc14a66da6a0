/*-------------------------------------------------------------------------
 * parents.c
 *	  Find the tables that have other parents or partition bounds on the two nodes.
 *
 * A compare reads each partition and each inheritance child by itself.  Those can all be equal
 * while a query on their parent gives different rows, because one node has detached a child or has
 * attached it elsewhere.  So we also compare the "links" that lead up from each table, to any
 * height.  A link is a row of pg_inherits, together with the child's partition bound.
 *
 * A link counts only if its parent is selected, since the compare says nothing about other tables.
 * The links are read under the job's snapshots, with one query on each node.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/sorted.h"
#include "base/text.h"
#include "compare/parents.h"
#include "node/dialect.h"
#include "node/hash_tree.h"
#include "route/route.h"

#define REPAIR_ADVICE "tandem.repair_schema() repairs that"

/* The tie of a table to one of its parents. */
typedef struct Link
{
	char *child; /* both names are qualified and quoted */
	char *parent;
	char *bound;			 /* NULL unless the child is a partition */
	bool is_detaching;		 /* is a detach pending?  Then queries leave the child out. */
	bool has_excluded_child; /* does "exclude" take out a child of the parent? */
} Link;

/* A table that both nodes have under the same name. */
typedef struct Child
{
	const TableInfo *tables[2]; /* on the source and on the target */
	List *links[2];				/* those of the table and of its ancestors, from the bottom up */
	const char *reported_as;	/* the table of the job that has its rows */
	bool in_hash_tree;			/* if so, its rows are compared whichever partition has them */
	Finding *target_only;		/* its finding, if only the target's selection has it */
} Child;

/* One of the two nodes. */
typedef struct Side
{
	Remote *remote;
	const Selection *selection;
	List *selected; /* the sorted names of its selected tables, partitioned or not */
} Side;

enum
{
	SOURCE,
	TARGET
};

#define IS_PENDING_SQL NEWER_COLUMN("i", "inhdetachpending", "false")

/* The links above the tables $1, by their positions in that array.  $2 has the excluded tables. */
static const char links_sql[] =
	"WITH RECURSIVE up(position, depth, child, parent, pending) AS ("
	"  SELECT position, 0, inhrelid, inhparent, " IS_PENDING_SQL
	"  FROM unnest($1::oid[]) WITH ORDINALITY w(oid, position)"
	"  JOIN pg_inherits i ON inhrelid = oid"
	"  UNION SELECT position, depth + 1, inhrelid, inhparent, " IS_PENDING_SQL
	"  FROM up JOIN pg_inherits i ON inhrelid = parent WHERE NOT pending)"
	" SELECT position, cn.nspname, c.relname, pn.nspname, p.relname,"
	"  pg_get_expr(c.relpartbound, 0), pending,"
	"  parent IN (SELECT inhparent FROM pg_inherits JOIN unnest($2::oid[]) x ON inhrelid = x)"
	" FROM up JOIN pg_class c ON c.oid = child JOIN pg_namespace cn ON cn.oid = c.relnamespace"
	"  JOIN pg_class p ON p.oid = parent JOIN pg_namespace pn ON pn.oid = p.relnamespace"
	" ORDER BY position, depth, pn.nspname, p.relname";

/* The columns of links_sql. */
enum
{
	LINK_POSITION,
	LINK_CHILD_SCHEMA,
	LINK_CHILD_NAME,
	LINK_PARENT_SCHEMA,
	LINK_PARENT_NAME,
	LINK_BOUND,
	LINK_PENDING,
	LINK_HAS_EXCLUDED_CHILD
};

static Child *
make_child(const TableInfo *source, const TableInfo *target, const char *reported_as)
{
	Child *child = palloc0(sizeof(Child));

	child->tables[SOURCE] = source;
	child->tables[TARGET] = target;
	child->reported_as = reported_as;
	return child;
}

/* Does a pair have a table of the same name on each node, and no error that says more? */
static bool
is_plain_pair(const TablePair *pair)
{
	return pair->error == NULL && pair->target != NULL && pair->target_name == NULL;
}

/* Return a Child for each plain pair, and for the partitions of those that are hash trees. */
static List *
children_of_pairs(List *pairs)
{
	List *children = NIL;
	ListCell *cell;
	ListCell *leaf_cell;

	foreach(cell, pairs)
	{
		const TablePair *pair = lfirst(cell);

		if (!is_plain_pair(pair))
			continue;
		children = lappend(children, make_child(pair->source, pair->target, pair->source->name));
		if (pair->tree == NULL || pair->source != pair->tree->source)
			continue;
		foreach(leaf_cell, pair->tree->pairs)
		{
			const TablePair *leaf = lfirst(leaf_cell);

			if (!is_plain_pair(leaf))
				continue;
			children = lappend(children,
							   make_child(leaf->source, leaf->target, pair->source->name));
			((Child *) llast(children))->in_hash_tree = true;
		}
	}
	return children;
}

/*
 * Return a Child for each table that is selected on the target only, although the source has it.
 * That happens if a pattern matches a parent that it has on the target alone.
 */
static List *
children_of_findings(Preflight *preflight, List *target_only)
{
	List *tables = NIL;
	List *children = NIL;
	ListCell *cell;
	ListCell *on_source;
	ListCell *on_target;

	if (target_only == NIL)
		return NIL;

	/* The findings are in the order of the selection. */
	foreach(cell, preflight->target_selection->tables)
	{
		TableInfo *table = lfirst(cell);
		int next = list_length(tables);

		if (next < list_length(target_only) &&
			strcmp(table->name, ((Finding *) list_nth(target_only, next))->object) == 0)
			tables = lappend(tables, table);
	}
	forthree(cell, target_only, on_target, tables, on_source,
			 tables_describe_by_name(preflight->source, tables))
	{
		Finding *finding = lfirst(cell);

		if (lfirst(on_source) == NULL)
			continue;
		children = lappend(children,
						   make_child(lfirst(on_source), lfirst(on_target), finding->object));
		((Child *) llast(children))->target_only = finding;
	}
	return children;
}

/* Ask one node for the links of all children, without waiting. */
static void
send_links_query(const Side *sides, int side, List *children)
{
	List *oids = NIL;
	const char *params[2];
	ListCell *cell;

	foreach(cell, children)
		oids = lappend_oid(oids, ((Child *) lfirst(cell))->tables[side]->oid);
	params[0] = array_of_oids(oids);
	params[1] = array_of_oids(sides[side].selection->excluded);
	remote_send_query(sides[side].remote, links_sql, lengthof(params), params);
}

/* Give the children their links on one node, and return whether there are any. */
static bool
receive_links(const Side *sides, int side, List *children)
{
	PGresult *result = remote_finish(sides[side].remote);

	for (int row = 0; row < PQntuples(result); row++)
	{
		Child *child = list_nth(children, remote_int(result, row, LINK_POSITION) - 1);
		Link *link = palloc(sizeof(Link));

		link->child = canonical_name(PQgetvalue(result, row, LINK_CHILD_SCHEMA),
									 PQgetvalue(result, row, LINK_CHILD_NAME));
		link->parent = canonical_name(PQgetvalue(result, row, LINK_PARENT_SCHEMA),
									  PQgetvalue(result, row, LINK_PARENT_NAME));
		link->bound = remote_text(result, row, LINK_BOUND);
		link->is_detaching = remote_bool(result, row, LINK_PENDING);
		link->has_excluded_child = remote_bool(result, row, LINK_HAS_EXCLUDED_CHILD);
		child->links[side] = lappend(child->links[side], link);
	}
	return PQntuples(result) > 0;
}

/* Return the sorted names of a node's selected tables.  It must be under its snapshot. */
static List *
selected_names(const Side *side)
{
	List *parents = tables_describe(side->remote, side->selection->parents);

	return sorted_texts(list_concat(tables_names(parents), tables_names(side->selection->tables)));
}

/*
 * Split a printed bound into its words and values.  Whether a number is printed in quotes depends
 * on its type, and an integer can equal a bigint, so we put them all in quotes.
 */
static List *
split_bound(const char *bound)
{
	List *tokens = NIL;

	while (*(bound += strspn(bound, " ,()")) != '\0')
	{
		const char *start = bound;
		bool in_quotes = false;

		for (; *bound != '\0' && (in_quotes || strchr(" ,()", *bound) == NULL); bound++)
			in_quotes ^= *bound == '\'';
		tokens = lappend(tokens, psprintf(isdigit((unsigned char) *start) ? "'%.*s'" : "%.*s",
										  (int) (bound - start), start));
	}
	return tokens;
}

/* Do two bounds take the same rows?  Either may be NULL.  The order of a list means nothing. */
static bool
bounds_equal(const char *a, const char *b)
{
	static const char list_prefix[] = "FOR VALUES IN ";

	if (a == NULL || b == NULL)
		return a == b;
	if (strcmp(a, b) == 0)
		return true;
	if (strncmp(a, list_prefix, strlen(list_prefix)) == 0)
		return text_lists_equal(sorted_texts(split_bound(a)), sorted_texts(split_bound(b)));
	return text_lists_equal(split_bound(a), split_bound(b));
}

/* Is the target not meant to have this table of the source, or not under that name? */
static bool
is_withheld_or_mapped(const Preflight *preflight, const char *name)
{
	const TableRouting *routed;

	if (preflight->routing == NULL)
		return false;
	routed = routing_for_table(preflight->routing, name);
	return routed->withheld_reason != NULL ||
		   (routed->mapping != NULL && routed->mapping->target_name != NULL);
}

/*
 * Must the other node have a link that this one has?  A parent that the other node lacks is excused
 * if some of its children are excluded, because its rows are then not meant to be there.
 */
static bool
link_counts(const Preflight *preflight, const Side *sides, int side, const Link *link)
{
	if (link->is_detaching || !sorted_has_text(sides[side].selected, link->parent))
		return false;
	if (link->has_excluded_child && !sorted_has_text(sides[!side].selected, link->parent))
		return false;
	return !sorted_has_text(sides[SOURCE].selected, link->parent) ||
		   !is_withheld_or_mapped(preflight, link->parent);
}

/* Return the link that ties the same two tables as "link", or else any other of its child. */
static const Link *
find_counterpart(List *links, const Link *link)
{
	const Link *found = NULL;
	ListCell *cell;

	foreach(cell, links)
	{
		const Link *other = lfirst(cell);

		if (strcmp(other->child, link->child) != 0)
			continue;
		if (strcmp(other->parent, link->parent) == 0)
			return other;

		/* A second parent by inheritance does not stand in the place of the first. */
		if (other->bound != NULL)
			found = other;
	}
	return found;
}

/* Say what a link makes its child, in words that follow "is". */
static char *
describe_link(const Link *link)
{
	if (link->is_detaching)
		return psprintf("being detached from %s", link->parent);
	if (link->bound == NULL)
		return psprintf("a child of %s", link->parent);
	return psprintf("a partition of %s %s", link->parent, link->bound);
}

/* Describe the first of a child's links on one node that the other lacks, or return NULL. */
static char *
find_unmatched_link(const Preflight *preflight, const Side *sides, int side, const Child *child)
{
	ListCell *cell;

	foreach(cell, child->links[side])
	{
		const Link *link = lfirst(cell);
		const Link *other = find_counterpart(child->links[!side], link);

		if (other != NULL && !other->is_detaching && strcmp(other->parent, link->parent) == 0 &&
			(child->in_hash_tree || bounds_equal(link->bound, other->bound)))
			continue;
		if (link_counts(preflight, sides, side, link))
			return psprintf("table %s is %s on node \"%s\", but %s on node \"%s\"; " REPAIR_ADVICE,
							link->child, describe_link(link), sides[side].remote->node->name,
							other != NULL ? describe_link(other) : "not",
							sides[!side].remote->node->name);
	}
	return NULL;
}

/*
 * Return a Finding for each of the preflight's pairs whose rows belong to other parents on the two
 * nodes, or lie under another bound.  Hash trees must have been merged, and the pairs checked.
 *
 * "target_only" is the result of compare_find_target_only_tables().  Where a parent is the true
 * cause of one of its findings, that finding is reworded.
 */
List *
compare_find_other_parents(Preflight *preflight, List *target_only)
{
	Side sides[] = {{preflight->source, preflight->selection, NIL},
					{preflight->target, preflight->target_selection, NIL}};
	List *children = list_concat(children_of_pairs(preflight->pairs),
								 children_of_findings(preflight, target_only));
	List *findings = NIL;
	bool has_links;
	ListCell *cell;

	send_links_query(sides, SOURCE, children);
	send_links_query(sides, TARGET, children);
	has_links = receive_links(sides, SOURCE, children);
	has_links |= receive_links(sides, TARGET, children);
	if (!has_links)
		return NIL;
	sides[SOURCE].selected = selected_names(&sides[SOURCE]);
	sides[TARGET].selected = selected_names(&sides[TARGET]);

	foreach(cell, children)
	{
		const Child *child = lfirst(cell);
		char *problem = find_unmatched_link(preflight, sides, SOURCE, child);

		if (problem == NULL)
			problem = find_unmatched_link(preflight, sides, TARGET, child);
		if (problem == NULL)
			continue;
		if (child->target_only != NULL)
		{
			child->target_only->problem = problem;
			child->target_only->hint = NULL;
		}
		else
			findings = lappend(findings, finding_make(ERRCODE_INVALID_TABLE_DEFINITION,
													  child->reported_as, problem, NULL));
	}
	return findings;
}

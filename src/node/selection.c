/*-------------------------------------------------------------------------
 * selection.c
 *	  Decide which of a node's tables a call means.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_class.h"
#include "miscadmin.h"

#include "base/call.h"
#include "base/text.h"
#include "node/pattern.h"
#include "node/table.h"

typedef struct Candidate
{
	Oid oid;
	const char *schema;
	const char *name;
	char relkind;
	bool visible;	   /* does its bare name find it? */
	bool of_extension; /* then only its configuration rows are the user's */
	char *condition;
	List *children;
	bool chosen;
	bool excluded;
} Candidate;

/* Every user table, in name order.  Extensions' tables count where pg_dump takes their rows. */
static const char candidates_sql[] =
	"WITH config AS (SELECT unnest(extconfig) AS oid, unnest(extcondition) AS condition FROM pg_extension"
	"  WHERE extname NOT IN ('pg_tandem', 'pg_cron')),"
	" visible AS (SELECT DISTINCT ON (c.relname) c.oid"
	"  FROM unnest($1::name[]) WITH ORDINALITY p(name, position) JOIN pg_namespace n ON n.nspname = p.name"
	"   JOIN pg_class c ON c.relnamespace = n.oid ORDER BY c.relname, p.position),"
	" t AS (SELECT c.oid, n.nspname, c.relname, c.relkind, v.oid IS NOT NULL AS visible,"
	"   x.oid IS NOT NULL AS of_extension, nullif(regexp_replace(x.condition, '^\\s*where\\M', '', 'i'), '') AS condition,"
	"   row_number() OVER (ORDER BY n.nspname, c.relname) AS position"
	"  FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace"
	"   LEFT JOIN visible v ON v.oid = c.oid LEFT JOIN config x ON x.oid = c.oid"
	"  WHERE c.relkind IN ('r', 'p') AND n.nspname !~ '^(pg_|information_schema$|tandem_meta$)'"
	"   AND (x.oid IS NOT NULL OR NOT EXISTS (SELECT FROM pg_depend"
	"    WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e')))"
	" SELECT t.*, family.children FROM t LEFT JOIN ("
	"  SELECT inhparent, array_agg(k.position) AS children FROM pg_inherits JOIN t k ON k.oid = inhrelid"
	"  GROUP BY inhparent) family ON inhparent = t.oid ORDER BY t.position";

static List *
read_candidates(Remote *remote)
{
	PGresult *result = remote_query(remote, candidates_sql, 1, remote->default_schemas);
	Candidate *candidates = palloc0(PQntuples(result) * sizeof(Candidate));
	List *list = NIL;

	for (int row = 0; row < PQntuples(result); row++)
	{
		Candidate *candidate = &candidates[row];
		ListCell *cell;

		candidate->oid = remote_int(result, row, 0);
		candidate->schema = PQgetvalue(result, row, 1);
		candidate->name = PQgetvalue(result, row, 2);
		candidate->relkind = *PQgetvalue(result, row, 3);
		candidate->visible = remote_bool(result, row, 4);
		candidate->of_extension = remote_bool(result, row, 5);
		candidate->condition = remote_text(result, row, 6);
		foreach(cell, array_parse(remote_text(result, row, 8)))
			candidate->children = lappend(candidate->children, &candidates[text_int(lfirst(cell)) - 1]);
		list = lappend(list, candidate);
	}
	return list;
}

static void
name_pattern_in_error(void *text)
{
	errcontext("table pattern \"%s\"", (const char *) text);
}

/* A pattern must match one of the candidates or of those "elsewhere", unless the two are the same list. */
static List *
find_matches(Remote *remote, List *candidates, const char *text, bool wildcards, List *elsewhere)
{
	Pattern *pattern = pattern_parse(text, wildcards);
	ErrorContextCallback context = {error_context_stack, name_pattern_in_error, unconstify(char *, text)};
	List *matches = NIL;
	ListCell *cell;

	error_context_stack = &context;
	foreach(cell, candidates)
	{
		Candidate *candidate = lfirst(cell);

		if (pattern_part_matches(&pattern->name, candidate->name) &&
			(pattern->qualified ? pattern_part_matches(&pattern->schema, candidate->schema) : candidate->visible))
			matches = lappend(matches, candidate);
	}
	error_context_stack = context.previous;
	CHECK_FOR_INTERRUPTS();

	if (elsewhere == candidates && candidates != NIL)
		return matches;
	if (matches == NIL && elsewhere != NIL)
		(void) find_matches(remote, elsewhere, text, wildcards, NIL);
	else if (matches == NIL)
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_TABLE),
				 errmsg("no table on node \"%s\" matches \"%s\"", remote->node->name, text),
				 pattern->qualified ? 0 : errdetail("A name without a schema is looked up in %s.", remote->default_schemas),
				 errhint("Write schema.table or schema.*, and put names with capitals or special characters in double quotes. Views and foreign tables do not count.")));
	return matches;
}

/* A parent stands for its whole tree. */
static void
mark_tree(Candidate *candidate, bool exclude)
{
	bool *mark = exclude ? &candidate->excluded : &candidate->chosen;
	ListCell *cell;

	check_stack_depth();
	if (*mark)
		return;
	*mark = true;
	foreach(cell, candidate->children)
		mark_tree(lfirst(cell), exclude);
}

static void
mark_matches(Remote *remote, List *candidates, List *patterns, bool exclude, List *elsewhere)
{
	ListCell *pattern;
	ListCell *match;

	foreach(pattern, patterns)
		foreach(match, find_matches(remote, candidates, lfirst(pattern), true, elsewhere))
			mark_tree(lfirst(match), exclude);
}

static Selection *
select_tables(Remote *remote, List *candidates, List *include, List *exclude, List *elsewhere)
{
	Selection *selection = palloc0(sizeof(Selection));
	List *leaves = NIL;
	List *oids = NIL;
	ListCell *cell;
	ListCell *described;

	selection->whole = include == NIL;
	mark_matches(remote, candidates, include, false, elsewhere);
	mark_matches(remote, candidates, exclude, true, elsewhere);

	foreach(cell, candidates)
	{
		Candidate *candidate = lfirst(cell);

		if (candidate->excluded)
			selection->excluded = lappend_oid(selection->excluded, candidate->oid);
		else if (!candidate->chosen && !selection->whole)
			continue;
		else if (candidate->relkind == RELKIND_PARTITIONED_TABLE)
			selection->parents = lappend_oid(selection->parents, candidate->oid);
		else
		{
			leaves = lappend(leaves, candidate);
			oids = lappend_oid(oids, candidate->oid);
		}
	}

	forboth(cell, leaves, described, tables_describe(remote, oids))
	{
		Candidate *candidate = lfirst(cell);
		TableInfo *table = lfirst(described);

		/* Outside a snapshot, a table may be gone by now. */
		if (table == NULL)
			continue;
		table->of_extension = candidate->of_extension;
		table->predicate = candidate->condition;
		selection->tables = lappend(selection->tables, table);
	}
	return selection;
}

Selection *
tables_select(Remote *remote, List *include, List *exclude)
{
	return select_tables(remote, read_candidates(remote), include, exclude, NIL);
}

/* The same for patterns that were stored: their tables may be gone since. */
Selection *
tables_select_leniently(Remote *remote, List *include, List *exclude)
{
	List *candidates = read_candidates(remote);
	Selection *selection = select_tables(remote, candidates, candidates ? include : NIL, candidates ? exclude : NIL, candidates);

	selection->whole = include == NIL;
	return selection;
}

/* The same on two nodes, where a pattern need only match on one.  Bare names resolve by the first's search path. */
Selection *
tables_select_on_both(Remote *remote, Remote *other, List *include, List *exclude, Selection **on_other)
{
	List *ours = read_candidates(remote);
	List *theirs;
	Selection *selection;

	other->default_schemas = remote->default_schemas;
	theirs = read_candidates(other);
	selection = select_tables(remote, ours, include, exclude, theirs);
	*on_other = select_tables(other, theirs, include, exclude, ours);
	return selection;
}

TableInfo *
table_find(Remote *remote, const char *name)
{
	Candidate *match = linitial(find_matches(remote, read_candidates(remote), name, false, NIL));
	TableInfo *table = linitial(tables_describe(remote, list_make1_oid(match->oid)));

	if (table == NULL)
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_TABLE),
				 errmsg("table \"%s\" was just dropped from node \"%s\"", name, remote->node->name)));
	return table;
}

/* An empty array is refused, lest a query that found no names select every table. */
List *
arg_tables(FunctionCallInfo fcinfo, int n)
{
	List *patterns = arg_text_list(fcinfo, n, "tables");

	if (patterns == NIL && !PG_ARGISNULL(n))
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				 errmsg("argument \"tables\" is an empty array"),
				 errhint("Name some tables, or pass NULL for all of them.")));
	return patterns;
}

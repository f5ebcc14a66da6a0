/*-------------------------------------------------------------------------
 * selection.c
 *	  Decide which of a node's tables a call means.
 *
 * We fetch the list of all user tables, the "candidates", and match the call's patterns against
 * it here.  So a pattern never becomes part of a statement.  Only the tables that are selected
 * are then described in full.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_class.h"
#include "miscadmin.h"
#include "utils/builtins.h"

#include "base/call.h"
#include "base/sorted.h"
#include "base/text.h"
#include "node/pattern.h"
#include "node/table.h"

/* A user table of the node, which a pattern may select. */
typedef struct Candidate
{
	Oid oid;
	const char *schema;
	const char *name;
	char relkind;
	bool visible;	   /* is it found in the node's default search path? */
	bool of_extension; /* is it an extension's configuration table? */
	char *condition;   /* if so, the condition on the rows that are the user's, or NULL */
	List *children;	   /* Candidate of its partitions and inheritance children */
	bool chosen;	   /* has an "include" pattern matched it or an ancestor? */
	bool excluded;	   /* has an "exclude" pattern? */
} Candidate;

/* All candidates of a node, in two orders. */
typedef struct Candidates
{
	List *listed;  /* by schema and name, as the node sorts them */
	List *by_name; /* as compare_names() sorts them */
} Candidates;

/*
 * This lists every user table, with the positions of its children in the same list. $1 has the
 * schemas of the search path.  An extension's table counts if pg_dump would dump its rows.
 */
static const char candidates_sql[] =
	"WITH config AS (SELECT unnest(extconfig) AS oid, unnest(extcondition) AS condition"
	" FROM pg_extension"
	"  WHERE extname NOT IN ('pg_tandem', 'pg_cron')),"
	" visible AS (SELECT DISTINCT ON (c.relname) c.oid"
	"  FROM unnest($1::name[]) WITH ORDINALITY p(name, position)"
	" JOIN pg_namespace n ON n.nspname = p.name"
	"   JOIN pg_class c ON c.relnamespace = n.oid ORDER BY c.relname, p.position),"
	" t AS (SELECT c.oid, n.nspname, c.relname, c.relkind, v.oid IS NOT NULL AS visible,"
	"   x.oid IS NOT NULL AS of_extension,"
	" nullif(regexp_replace(x.condition, '^\\s*where\\M', '', 'i'), '') AS condition,"
	"   row_number() OVER (ORDER BY n.nspname, c.relname) AS position"
	"  FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace"
	"   LEFT JOIN visible v ON v.oid = c.oid LEFT JOIN config x ON x.oid = c.oid"
	"  WHERE c.relkind IN ('r', 'p')"
	"   AND n.nspname !~ '^(pg_|information_schema$|tandem_meta$|tandem_dropped$)'"
	"   AND (x.oid IS NOT NULL OR NOT EXISTS (SELECT FROM pg_depend"
	"    WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e')))"
	" SELECT t.*, family.children FROM t LEFT JOIN ("
	"  SELECT inhparent, array_agg(k.position) AS children"
	" FROM pg_inherits JOIN t k ON k.oid = inhrelid"
	"  GROUP BY inhparent) family ON inhparent = t.oid ORDER BY t.position";

/* Order candidates by name and then by schema, so that those of one name are together. */
static int
compare_names(const ListCell *a, const ListCell *b)
{
	const Candidate *left = lfirst(a);
	const Candidate *right = lfirst(b);
	int order = strcmp(left->name, right->name);

	return order != 0 ? order : strcmp(left->schema, right->schema);
}

/* Ask the node for its candidates, without waiting, so that two nodes can work at once. */
static void
send_candidates_query(Remote *remote)
{
	remote_send_query(remote, candidates_sql, 1, (const char *const *) &remote->default_schemas);
}

/* Wait for the result of send_candidates_query(), and return its tables. */
static Candidates *
receive_candidates(Remote *remote)
{
	PGresult *result = remote_finish(remote);
	Candidate *candidates = palloc0(PQntuples(result) * sizeof(Candidate));
	Candidates *all = palloc0(sizeof(Candidates));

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
			candidate->children = lappend(candidate->children,
										  &candidates[text_to_int(lfirst(cell)) - 1]);
		all->listed = lappend(all->listed, candidate);
	}
	all->by_name = list_copy(all->listed);
	list_sort(all->by_name, compare_names);
	return all;
}

static Candidates *
read_candidates(Remote *remote)
{
	send_candidates_query(remote);
	return receive_candidates(remote);
}

/* Read two nodes' candidates at once.  The first node's search path counts on both. */
static Candidates *
read_candidates_of_both(Remote *remote, Remote *other, Candidates **on_other)
{
	Candidates *candidates;

	other->default_schemas = remote->default_schemas;
	send_candidates_query(remote);
	send_candidates_query(other);
	candidates = receive_candidates(remote);
	*on_other = receive_candidates(other);
	return candidates;
}

/*
 * Return the candidates that a pattern might match.  A call may name every table, so a plain
 * name is looked up and not tried on them all.
 */
static List *
likely_matches(const Candidates *candidates, const Pattern *pattern)
{
	const char *schema = pattern->qualified ? pattern->schema.literal : NULL;
	Candidate key = {.name = pattern->name.literal, .schema = schema != NULL ? schema : ""};
	List *likely = NIL;
	ListCell *cell;

	if (key.name == NULL)
		return candidates->listed;
	for_each_from(
		cell, candidates->by_name,
		sorted_position(candidates->by_name, &(ListCell) {.ptr_value = &key}, compare_names))
	{
		Candidate *candidate = lfirst(cell);

		if (strcmp(candidate->name, key.name) != 0 ||
			(schema != NULL && strcmp(candidate->schema, schema) != 0))
			break;
		likely = lappend(likely, candidate);
	}
	return likely;
}

/* This error context callback names the pattern whose regular expression is invalid. */
static void
pattern_error_context(void *text)
{
	errcontext("table pattern \"%s\"", (const char *) text);
}

/*
 * Return the candidates that a pattern matches.  "elsewhere" says what happens if there are
 * none.  If it is NULL, that is an error.  If it is another node's candidates, it is an error
 * unless the pattern matches one of those.  If it is "candidates" itself, it is never an error.
 */
static List *
find_matches(Remote *remote, const Candidates *candidates, const char *text, bool wildcards,
			 const Candidates *elsewhere)
{
	Pattern *pattern = pattern_parse(text, wildcards);
	ErrorContextCallback context = {error_context_stack, pattern_error_context,
									unconstify(char *, text)};
	List *matches = NIL;
	ListCell *cell;

	error_context_stack = &context;
	foreach(cell, likely_matches(candidates, pattern))
	{
		Candidate *candidate = lfirst(cell);

		if (pattern_part_matches(&pattern->name, candidate->name) &&
			(pattern->qualified ? pattern_part_matches(&pattern->schema, candidate->schema)
								: candidate->visible))
			matches = lappend(matches, candidate);
	}
	error_context_stack = context.previous;
	CHECK_FOR_INTERRUPTS();

	if (elsewhere == candidates)
		return matches;
	if (matches == NIL && elsewhere != NULL && elsewhere->listed != NIL)
		(void) find_matches(remote, elsewhere, text, wildcards, NULL);
	else if (matches == NIL)
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_TABLE),
				 errmsg("no table on node \"%s\" matches \"%s\"", remote->node->name, text),
				 pattern->qualified ? 0
									: errdetail("A name without a schema is looked up in %s.",
												remote->default_schemas),
				 errhint("Write schema.table or schema.*, and put names with capitals "
						 "or special characters in double quotes. "
						 "Views and foreign tables do not count.")));
	return matches;
}

/* Mark a table and all its descendants as chosen or as excluded. */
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

/* Mark all that the patterns match.  See find_matches() for "elsewhere". */
static void
mark_matches(Remote *remote, const Candidates *candidates, List *patterns, bool exclude,
			 const Candidates *elsewhere)
{
	ListCell *pattern;
	ListCell *match;

	foreach(pattern, patterns)
		foreach(match, find_matches(remote, candidates, lfirst(pattern), true, elsewhere))
			mark_tree(lfirst(match), exclude);
}

/* Apply the patterns to the candidates, and describe the tables that are selected. */
static Selection *
select_tables(Remote *remote, const Candidates *candidates, List *include, List *exclude,
			  const Candidates *elsewhere)
{
	Selection *selection = palloc0(sizeof(Selection));
	List *leaves = NIL;
	List *oids = NIL;
	ListCell *cell;
	ListCell *described;

	selection->whole = include == NIL;
	mark_matches(remote, candidates, include, false, elsewhere);
	mark_matches(remote, candidates, exclude, true, elsewhere);

	foreach(cell, candidates->listed)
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

/*
 * Select the tables that "include" matches and "exclude" does not.  A pattern that matches a
 * table matches its descendants too.  One that matches nothing is an error.
 */
Selection *
tables_select(Remote *remote, List *include, List *exclude)
{
	return select_tables(remote, read_candidates(remote), include, exclude, NULL);
}

/*
 * Like tables_select(), but a pattern need not match.  This is for stored patterns, whose
 * tables may have been dropped since.
 */
Selection *
tables_select_missing_ok(Remote *remote, List *include, List *exclude)
{
	Candidates *candidates = read_candidates(remote);

	return select_tables(remote, candidates, include, exclude, candidates);
}

/*
 * Like tables_select() on each of two nodes, but a pattern need only match on one of them.  The
 * second node's selection is returned in *on_other.  Names without a schema are looked up in
 * the first node's search path on both, and other->default_schemas is changed to that end.
 */
Selection *
tables_select_on_both(Remote *remote, Remote *other, List *include, List *exclude,
					  Selection **on_other)
{
	Candidates *theirs;
	Candidates *ours = read_candidates_of_both(remote, other, &theirs);
	Selection *selection = select_tables(remote, ours, include, exclude, theirs);

	*on_other = select_tables(other, theirs, include, exclude, ours);
	return selection;
}

/* Apply the patterns to the candidates, and return the OIDs of those that they mark. */
static SelectedOids
select_oids(Remote *remote, const Candidates *candidates, List *include, List *exclude,
			const Candidates *elsewhere)
{
	SelectedOids oids = {NIL};
	ListCell *cell;

	mark_matches(remote, candidates, include, false, elsewhere);
	mark_matches(remote, candidates, exclude, true, elsewhere);
	foreach(cell, candidates->listed)
	{
		const Candidate *candidate = lfirst(cell);

		if (candidate->excluded)
			oids.excluded = lappend_oid(oids.excluded, candidate->oid);
		else if (candidate->chosen)
			oids.included = lappend_oid(oids.included, candidate->oid);
	}
	return oids;
}

/*
 * Like tables_select_on_both(), but only find the tables' OIDs, which takes no lock.  With
 * "missing_ok", a pattern need not match on either node.
 */
SelectedOids
tables_select_oids_on_both(Remote *remote, Remote *other, List *include, List *exclude,
						   bool missing_ok, SelectedOids *on_other)
{
	Candidates *theirs;
	Candidates *ours = read_candidates_of_both(remote, other, &theirs);
	SelectedOids oids = select_oids(remote, ours, include, exclude, missing_ok ? ours : theirs);

	*on_other = select_oids(other, theirs, include, exclude, theirs);
	return oids;
}

/* Append the names of a table and its descendants, except for partitioned tables. */
static List *
append_tree_names(List *names, const Candidate *candidate)
{
	ListCell *cell;

	check_stack_depth();
	if (candidate->relkind != RELKIND_PARTITIONED_TABLE)
		names = lappend(names, canonical_name(candidate->schema, candidate->name));
	foreach(cell, candidate->children)
		names = append_tree_names(names, lfirst(cell));
	return names;
}

/*
 * Return, for each pattern, a sorted list of the names of the tables that it selects.
 * Partitioned tables are represented by their leaves.  A pattern that matches nothing gives
 * NIL.
 */
List *
tables_of_each_pattern(Remote *remote, List *patterns)
{
	Candidates *candidates = read_candidates(remote);
	List *lists = NIL;
	ListCell *pattern;
	ListCell *match;

	foreach(pattern, patterns)
	{
		List *names = NIL;

		foreach(match, find_matches(remote, candidates, lfirst(pattern), true, candidates))
			names = append_tree_names(names, lfirst(match));
		lists = lappend(lists, sorted_texts(names));
	}
	return lists;
}

/*
 * Describe one table, which may be partitioned, given its name without wildcards.  It is an
 * error if there is none.
 */
TableInfo *
table_find(Remote *remote, const char *name)
{
	Candidate *match = linitial(find_matches(remote, read_candidates(remote), name, false, NULL));
	TableInfo *table = linitial(tables_describe(remote, list_make1_oid(match->oid)));

	if (table == NULL)
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_TABLE),
				 errmsg("table \"%s\" was just dropped from node \"%s\"",
						name, remote->node->name)));
	return table;
}

/*
 * Return the "tables" argument of an SQL function as patterns for tables_select().  Null gives
 * NIL, which selects every table.  An empty array is refused, so that a query that found no
 * names does not select every table by accident.
 */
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

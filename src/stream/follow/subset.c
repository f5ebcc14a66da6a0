/*-------------------------------------------------------------------------
 * subset.c
 *	  Choose the relations that a pass reads, so that its work does not grow with the other tables.
 *
 * A table is "at rest" if the target has its present version and its rows, and owes it nothing.  A
 * plan has nothing to do for such a table, unless the change of another object reaches it.
 *
 * The "focus" has the tables that are not at rest, and all that depends on them at any depth: their
 * descendants, views and the users of their row types.  The subset also has the tables whose
 * foreign keys refer to the focus, and all that any of these needs, such as ancestors.  So each
 * object is compared as it would be in a comparison of everything.  But only in the focus do we
 * know what else a statement would affect, and schema_subset_suffices() rejects a plan that goes
 * beyond it.
 *
 * The source's objects are matched with the past by OID, and with the target's by name.  So we go
 * round the three, until none of them has an OID or a name to add.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/sorted.h"
#include "base/text.h"
#include "stream/follow/internal.h"

/* With more tables than this to start from, finding their relatives saves too little. */
#define MAX_RESTLESS_TABLES 1000

/* Some relations, by their OIDs on the source and by any names that they have or had. */
typedef struct Relations
{
	List *oids;	 /* sorted */
	List *names; /* likewise; each is an array of a schema and a name */
} Relations;

/* clang-format off */

/* The relations with the OIDs and the names in two parameters. */
#define GIVEN(oids, names) \
	"SELECT 'pg_class'::regclass::oid, unnest(" oids "::oid[] || ARRAY(" \
	" SELECT (SELECT oid FROM pg_class WHERE relname = (name::name[])[2] AND relnamespace =" \
	"  (SELECT oid FROM pg_namespace WHERE nspname = (name::name[])[1]))" \
	" FROM unnest(" names "::text[]) name))"

#define IS_TABLE(class, id) \
	"CASE WHEN " class " = 'pg_class'::regclass THEN (SELECT relkind IN ('r', 'p', 'f')" \
	" FROM pg_class WHERE oid = " id ") ELSE false END"
#define IS_FOREIGN_KEY(class, id, condition) \
	"CASE WHEN " class " = 'pg_constraint'::regclass THEN (SELECT contype = 'f' AND " condition \
	" FROM pg_constraint WHERE oid = " id ") ELSE false END"

#define DEPENDENTS \
	"SELECT classid, objid FROM pg_depend WHERE (refclassid, refobjid) = (class, id)" \
	" AND classid <> 'pg_publication_rel'::regclass"
#define DEPENDENCIES \
	"SELECT refclassid, refobjid FROM pg_depend WHERE (classid, objid) = (class, id)" \
	" AND refobjid >= 16384 AND refclassid <> 'pg_namespace'::regclass"

/*
 * This returns a node's relations of the subset, and whether each is in the focus.  Every step is a
 * lookup in an index, whatever the statistics say.
 *
 * "affected" goes from an object to its dependents, and from a part to the whole.  "needed" goes
 * the other way.  That also starts from the objects which are no relations, since all of those are
 * read.  It passes over the copies of a foreign key, which would lead to each partition at the
 * other end.
 */
static const char relatives_sql[] =
	"WITH RECURSIVE affected(class, id) AS (" GIVEN("$1", "$2")
	"  UNION SELECT next.* FROM affected, LATERAL (" DEPENDENTS " AND deptype NOT IN ('P', 'S')"
	"    AND (deptype = 'n' OR NOT " IS_FOREIGN_KEY("classid", "objid", "true") ")"
	"   UNION ALL " DEPENDENCIES " AND deptype IN ('a', 'i') AND NOT " IS_TABLE("class", "id")
	"   OFFSET 0) next WHERE NOT " IS_FOREIGN_KEY("class", "id", "true") "),"
	" needed(class, id) AS (TABLE affected UNION " GIVEN("$3", "$4")
	"  UNION SELECT tableoid, oid FROM pg_class WHERE relkind = 'c'"
	"  UNION SELECT tableoid, oid FROM pg_constraint WHERE conrelid = 0 AND oid >= 16384"
	"  UNION SELECT refclassid, refobjid FROM pg_depend WHERE deptype = 'n' AND refobjid >= 16384"
	"   AND refclassid = ANY ('{pg_class, pg_type}'::regclass[]::oid[])"
	"   AND classid <> ALL ('{pg_class, pg_attrdef, pg_constraint, pg_policy, pg_rewrite,"
	"    pg_statistic_ext, pg_trigger}'::regclass[]::oid[])"
	"  UNION SELECT next.* FROM needed, LATERAL (" DEPENDENCIES
	"   UNION ALL " DEPENDENTS " AND deptype IN ('a', 'i') AND NOT " IS_TABLE("classid", "objid")
	"    AND NOT " IS_FOREIGN_KEY("classid", "objid", "conparentid <> 0") " OFFSET 0) next)"
	" SELECT * FROM (SELECT id, (SELECT ARRAY[(SELECT nspname FROM pg_namespace"
	"    WHERE oid = relnamespace), relname] FROM pg_class"
	"   WHERE oid = id AND relkind NOT IN ('i', 'I', 't')) AS name, bool_or(in_focus)"
	"  FROM (SELECT *, true AS in_focus FROM affected UNION ALL SELECT *, false FROM needed) x"
	"  WHERE class = 'pg_class'::regclass GROUP BY id OFFSET 0) x"
	" WHERE name IS NOT NULL ORDER BY 1";

/* clang-format on */

/* Sort some relations and remove the duplicates.  Returns how many OIDs and names they have. */
static int
tidy(Relations *relations)
{
	relations->oids = sorted_oids(relations->oids);
	list_deduplicate_oid(relations->oids);
	relations->names = sorted_texts(relations->names);
	return list_length(relations->oids) + list_length(relations->names);
}

/* Add a relation.  Its OID is invalid if it is the target's. */
static void
add_relation(Relations *relations, Oid oid, char *name)
{
	if (OidIsValid(oid))
		relations->oids = lappend_oid(relations->oids, oid);
	relations->names = lappend(relations->names, name);
}

/* Return a node's part of the subset, and add its relations to "focus" and "all". */
static NodeSubset
add_relatives(Remote *node, bool is_source, Relations *focus, Relations *all)
{
	PGresult *result = remote_query(
		node, relatives_sql, 4, array_of_oids(is_source ? focus->oids : NIL),
		array_of_texts(focus->names), array_of_oids(is_source ? all->oids : NIL),
		array_of_texts(all->names));
	NodeSubset subset = {NIL};

	for (int row = 0; row < PQntuples(result); row++)
	{
		Oid oid = remote_int(result, row, 0);

		subset.relations = lappend_oid(subset.relations, oid);
		add_relation(all, is_source ? oid : InvalidOid, PQgetvalue(result, row, 1));
		if (!remote_bool(result, row, 2))
			continue;
		subset.focus = lappend_oid(subset.focus, oid);
		add_relation(focus, is_source ? oid : InvalidOid, PQgetvalue(result, row, 1));
	}
	return subset;
}

/* Add the relations of some PastRecords to "all", and to "focus" those that it knows otherwise. */
static void
add_past(List *records, Relations *focus, Relations *all)
{
	Relations known = {list_copy(focus->oids), list_copy(focus->names)};
	ListCell *cell;

	foreach(cell, records)
	{
		const PastRecord *record = lfirst(cell);

		if (record->name == NULL)
			continue;
		add_relation(all, record->oid, record->name);
		if (sorted_has_oid(known.oids, record->oid) || sorted_has_text(known.names, record->name))
			add_relation(focus, record->oid, record->name);
	}
}

/* Return the OIDs of the tables that are not at rest, or InvalidOid for the other objects. */
static List *
list_restless(List *shapes, const Look *look, const CarryOptions *options, XLogRecPtr position)
{
	List *oids = NIL;
	ListCell *cell;

	foreach(cell, shapes)
	{
		const Shape *shape = lfirst(cell);
		bool has_rows = shape->applied == shape->version &&
						sorted_has_oid(options->filled, shape->oid) &&
						(shape->until <= position || !OidIsValid(shape->oid));

		if (shape->version != look_version(look, shape->oid) || shape->is_held ||
			!XLogRecPtrIsInvalid(shape->owed_since) || (shape->applied != 0 && !has_rows))
			oids = lappend_oid(oids, shape->oid);
	}
	for (int i = 0; i < look->ntables; i++)
		if (shape_find(shapes, look->tables[i].oid) == NULL)
			oids = lappend_oid(oids, look->tables[i].oid);
	return oids;
}

/*
 * Return what a pass has to read, for a destination with these shapes at a position; or NULL if
 * that is everything.  With routers, a change of one table can decide whether another is sent.
 */
Subset *
subset_choose(const Follower *follower, List *shapes, const Look *look, const CarryOptions *options,
			  XLogRecPtr position)
{
	List *restless = list_restless(shapes, look, options, position);
	Relations focus = {list_copy(restless), NIL};
	Relations all = {list_copy(restless), NIL};
	Subset *subset = palloc(sizeof(Subset));
	int size;

	if (list_member_oid(restless, InvalidOid) || list_length(restless) > MAX_RESTLESS_TABLES ||
		!follower_knows_oids(follower, shapes) ||
		strcmp(shape_find(shapes, InvalidOid)->relname, follower->settings) != 0 ||
		routing_exists_for_source(follower->source->node->name))
		return NULL;
	do
	{
		subset->nodes.source = add_relatives(follower->source, true, &focus, &all);
		size = tidy(&focus) + tidy(&all);
		subset->records = record_read_some_past(follower->target, follower->destination->token,
												all.oids, all.names);
		add_past(subset->records, &focus, &all);
		subset->nodes.target = add_relatives(follower->target, false, &focus, &all);
	} while (tidy(&focus) + tidy(&all) > size);
	return subset;
}

/* Could a relation that was not read have caused a failure?  Either argument may be NULL. */
bool
subset_may_be_at_fault(const Subset *subset, const StepFailure *failure)
{
	return subset != NULL && failure != NULL && !sqlstate_is_retryable(failure->sqlstate);
}

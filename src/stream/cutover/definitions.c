/*-------------------------------------------------------------------------
 * definitions.c
 *	  Refuse a cutover or a switchover to a target that lacks the source's definitions.
 *
 * A difference is "tolerated", and gets only a warning, if it is in the destination's
 * baseline (stream/common/baseline.c), if it is an extra index that enforces nothing,
 * or if it is an extra object that belongs to another stream's tables.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/sorted.h"
#include "base/text.h"
#include "stream/cutover/internal.h"

/* How many differences an error names, and how many get a warning each. */
#define MAX_NAMED 5
#define MAX_WARNINGS 20

/*
 * The names of the tables $1 and of all that they need, as compare_schema() gives them.  From a
 * table we go to its parts, such as triggers and defaults, but not to its partitions.
 */
static const char needed_objects_sql[] =
	"WITH RECURSIVE needed(class, object) AS ("
	"  SELECT 'pg_class'::regclass::oid, c.oid"
	"  FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace"
	"  WHERE format('%I.%I', nspname, relname) IN (SELECT unnest($1::text[]))"
	"  UNION SELECT next.* FROM needed, LATERAL ("
	"   SELECT refclassid, refobjid FROM pg_depend WHERE (classid, objid) = (class, object)"
	"   UNION ALL SELECT classid, objid FROM pg_depend"
	"   WHERE (refclassid, refobjid) = (class, object) AND deptype IN ('a', 'i')"
	"    AND class = 'pg_class'::regclass AND classid <> class) next)"
	" SELECT ARRAY(SELECT coalesce((SELECT format('%s.%I(%s)', pronamespace::regnamespace, proname,"
	"    oidvectortypes(proargtypes)) FROM pg_proc p WHERE (p.tableoid, p.oid) = (class, object)),"
	"   (pg_identify_object(class, object, 0)).identity)"
	"  FROM needed EXCEPT SELECT NULL)";

/* Return the sorted names of the target's objects that other streams have brought or need. */
static List *
objects_of_other_streams(Cutover *cutover)
{
	Remote *target = cutover->preflight.target;
	List *tables = fed_tables_of_others(target, cutover->destination->token);
	PGresult *result;

	if (tables == NIL)
		return NIL;
	result = remote_query(target, needed_objects_sql, 1, array_of_texts(tables));
	return sorted_texts(array_parse(PQgetvalue(result, 0, 0)));
}

/* Return a clause that says what a difference is, as in "index public.a_idx is missing". */
static char *
describe_difference(const SchemaDifference *difference)
{
	return psprintf("%s %s is %s", difference->object_type, difference->object,
					difference_kind_words[difference->kind]);
}

/* Return the first of some differences that is of a kind, or NULL. */
static const SchemaDifference *
first_of_kind(List *differences, DifferenceKind kind)
{
	ListCell *cell;

	foreach(cell, differences)
		if (((SchemaDifference *) lfirst(cell))->kind == kind)
			return lfirst(cell);
	return NULL;
}

/* Is one of some differences in a column? */
static bool
has_column(List *differences)
{
	ListCell *cell;

	foreach(cell, differences)
		if (strcmp(((SchemaDifference *) lfirst(cell))->object_type, "column") == 0)
			return true;
	return false;
}

/*
 * Return an argument of repair_schema() with some of a stream's patterns, after a comma, or an
 * empty string if there are none.  That function refuses a pattern whose tables are gone from both
 * nodes, so we leave those out.
 */
static char *
patterns_argument(Cutover *cutover, const char *name, List *patterns)
{
	Preflight *nodes = &cutover->preflight;
	List *matching = NIL;
	ListCell *pattern;
	ListCell *tables;

	if (patterns == NIL)
		return "";
	forboth(pattern, patterns, tables, tables_of_each_pattern(nodes->source, patterns))
	{
		SelectedOids on_source = {0};
		SelectedOids on_target = {0};

		if (lfirst(tables) == NIL)
			on_source = tables_select_oids_on_both(
				nodes->source, nodes->target, list_make1(lfirst(pattern)), NIL, true, &on_target);
		if (lfirst(tables) != NIL || on_source.included != NIL || on_target.included != NIL)
			matching = lappend(matching, sql_literal(lfirst(pattern)));
	}
	return matching != NIL ? psprintf(", %s => ARRAY[%s]", name, join_text(matching, ", ")) : "";
}

/* Return the statement that repairs the definitions which the cutover compares. */
static char *
repair_call(Cutover *cutover, bool drop_extra)
{
	const Stream *stream = cutover->stream;
	bool is_local = strcmp(stream->source, "local") == 0;

	return psprintf("SELECT tandem.repair_schema(%s%s%s%s%s%s);", sql_literal(cutover->target),
					patterns_argument(cutover, "tables", stream->tables),
					is_local ? "" : psprintf(", source => %s", sql_literal(stream->source)),
					patterns_argument(cutover, "exclude", stream->exclude),
					cutover->destination->owners ? "" : ", owners => false",
					drop_extra ? ", drop_extra => true" : "");
}

/*
 * Return sentences that say how to remove the differences that refuse the cutover.  A repair cannot
 * tell those from the tolerated ones, so we say what it would do to these.
 */
static char *
describe_cure(Cutover *cutover, List *refused, List *tolerated)
{
	bool has_extras = first_of_kind(refused, DIFFERENCE_EXTRA) != NULL;
	const SchemaDifference *own = first_of_kind(tolerated, DIFFERENCE_EXTRA);
	const SchemaDifference *chosen = first_of_kind(tolerated, DIFFERENCE_CHANGED);
	StringInfoData cure;

	initStringInfo(&cure);
	if (first_of_kind(refused, DIFFERENCE_UNREADABLE) != NULL)
		return "Call again when the statements that lock the unreadable objects have ended.";
	if (cutover->is_live)
		appendStringInfoString(&cure, "If a migration has just run, it is enough to call again. ");
	if (has_extras && own != NULL)
		appendStringInfo(&cure,
						 "Drop the extra objects by hand, as drop_extra would also drop the "
						 "target's own, such as %s %s. ",
						 own->object_type, own->object);
	appendStringInfo(&cure, "Run %s and call again.",
					 repair_call(cutover, has_extras && own == NULL));
	if (has_extras && own == NULL)
		appendStringInfoString(&cure, " That drops the extra objects, with any data in them.");
	if (has_column(refused))
		appendStringInfoString(&cure, " If the change of a column gave its rows new values, "
									  "also call tandem.resync().");
	if (chosen != NULL || (chosen = first_of_kind(tolerated, DIFFERENCE_MISSING)) != NULL)
		appendStringInfo(&cure,
						 " It also repairs what differed when the destination was added, "
						 "such as %s %s.",
						 chosen->object_type, chosen->object);
	return cure.data;
}

/* Refuse the cutover.  Both lists are of SchemaDifference. */
static void
raise_definitions_differ(Cutover *cutover, List *refused, List *tolerated)
{
	int count = list_length(refused);
	char *cure = describe_cure(cutover, refused, tolerated);
	List *named = NIL;

	for (int i = 0; i < Min(count, MAX_NAMED); i++)
		named = lappend(named, describe_difference(list_nth(refused, i)));
	if (count > MAX_NAMED)
		named = lappend(named, psprintf("and tandem.compare_schema() shows %d more",
										count - MAX_NAMED));
	ereport(ERROR,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 errmsg("cannot %s: the definitions of node \"%s\" differ from those of node \"%s\"",
					cutover->verb, cutover->target, cutover->stream->source),
			 errdetail("On the target, %s. The stream goes on.", join_text(named, "; ")),
			 errhint("%s To %s, pass accept_definitions => true%s.", cure,
					 cutover->is_live ? "move as it is, with the application stopped"
									  : "cut over as it is",
					 cutover->is_live ? " to tandem.cutover()" : "")));
}

/* Add a warning for each of the first differences, and one for all the rest. */
static void
warn_of_differences(Cutover *cutover, List *differences)
{
	int count = list_length(differences);

	for (int i = 0; i < Min(count, MAX_WARNINGS); i++)
	{
		const SchemaDifference *difference = list_nth(differences, i);

		preflight_add_warning(
			&cutover->preflight, difference->object,
			psprintf("%s on node \"%s\"", describe_difference(difference), cutover->target), NULL);
	}
	if (count > MAX_WARNINGS)
		preflight_add_warning(&cutover->preflight, cutover->target,
							  psprintf("further definitions differ on node \"%s\": %d",
									   cutover->target, count - MAX_WARNINGS),
							  "tandem.compare_schema() shows them all.");
}

/*
 * Compare the definitions, and raise an error for a difference that is neither tolerated nor
 * accepted.  With "warn", add warnings for the others.  The target may be in a transaction.
 */
void
cutover_check_definitions(Cutover *cutover, bool warn)
{
	Preflight *nodes = &cutover->preflight;
	List *differences = stream_compare_definitions(cutover->stream, cutover->destination->owners,
												   nodes->source, nodes->target);
	List *refused = NIL;
	List *tolerated = NIL;
	List *baseline;
	List *of_others = NIL;
	ListCell *cell;

	if (differences == NIL)
		return;
	baseline = baseline_read(nodes->target, cutover->destination->token, false);
	if (first_of_kind(differences, DIFFERENCE_EXTRA) != NULL)
		of_others = objects_of_other_streams(cutover);
	foreach(cell, differences)
	{
		SchemaDifference *difference = lfirst(cell);

		if (baseline_has(baseline, difference) ||
			(difference->kind == DIFFERENCE_EXTRA &&
			 (difference->is_plain_index || sorted_has_text(of_others, difference->object))))
			tolerated = lappend(tolerated, difference);
		else
			refused = lappend(refused, difference);
	}
	if (refused != NIL && !cutover->accept_definitions)
		raise_definitions_differ(cutover, refused, tolerated);
	if (warn)
		warn_of_differences(cutover, list_concat(refused, tolerated));
}

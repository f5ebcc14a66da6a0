/*-------------------------------------------------------------------------
 * reparse.c
 *	  Have one node parse the SQL that two nodes print differently.
 *
 * Versions print the same definition in different ways, and so may a node and its own dump.  So
 * before two texts count as different, one node parses both into temporary objects and prints
 * those.  That is the target or, if it is a standby or denies temporary objects, the source.  If
 * neither can, the texts stay different.  Nothing is evaluated, and all is rolled back.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "schema/diff.h"
#include "schema/sql_text.h"

#define CREATE_VIEW "CREATE TEMPORARY VIEW probe AS "
#define PRINT_VIEW "SELECT btrim(pg_get_viewdef('pg_temp.probe'::regclass), ' ;')"

/*
 * This runs each statement of one array, and then the query at the same position in another.  The
 * answer is null if either fails.  Each is rolled back at once, which releases its locks.  The
 * first table only saves the others from creating the temporary schema again and again.
 */
static const char run_probes_sql[] =
	"SET LOCAL check_function_bodies = off; CREATE TEMPORARY TABLE pg_tandem_probes ();"
	"DO $$DECLARE probe record; answer text; answers text[] := '{}';"
	" BEGIN"
	"  FOR probe IN SELECT * FROM unnest(current_setting('pg_tandem_script.statements')::text[],"
	"   current_setting('pg_tandem_script.queries')::text[]) p(statement, query)"
	"  LOOP"
	"   answer := NULL;"
	"   BEGIN"
	"    EXECUTE probe.statement; EXECUTE probe.query INTO answer; RAISE EXCEPTION 'done';"
	"   EXCEPTION WHEN lock_not_available THEN RAISE; WHEN OTHERS THEN NULL;"
	"   END;"
	"   answers := array_append(answers, answer);"
	"  END LOOP;"
	"  PERFORM set_config('pg_tandem_script.answers', answers::text, true);"
	" END$$;"
	"SELECT current_setting('pg_tandem_script.answers')";

/* A property of a pair that may be the same after all. */
typedef struct Doubt
{
	SchemaObject *source;
	Property property;

	/* Its probes come in twos, the source's first.  All must agree. */
	int first;
	int end;
} Doubt;

typedef struct Probes
{
	List *doubts;
	List *statements;
	List *queries;
} Probes;

/* Add a statement that creates a temporary object, and the query that prints that. */
static void
add_probe(Probes *probes, char *statement, const char *query)
{
	probes->statements = lappend(probes->statements, statement);
	probes->queries = lappend(probes->queries, unconstify(char *, query));
}

/* Return the FROM clause under which the expressions of a table or of a part can be parsed. */
static char *
from_clause(const SchemaObject *object)
{
	const SchemaObject *root = object_root(object);

	if (object->kind == KIND_DEFAULT)
		return "";
	if (root->kind == KIND_DOMAIN)
		return psprintf(" FROM (SELECT NULL::%s) d(value)", object_get(root, PROP_TYPE));
	if (object->kind == KIND_TRIGGER)
		return psprintf(" FROM ONLY %s old, ONLY %s new", object_sql(root), object_sql(root));
	return psprintf(" FROM ONLY %s", object_sql(root));
}

/* Add a probe for an expression, or for a list of them. */
static void
probe_expression(Probes *probes, const SchemaObject *object, const char *expression)
{
	add_probe(probes,
			  psprintf(CREATE_VIEW "SELECT ROW(%s)::text%s", expression, from_clause(object)),
			  PRINT_VIEW);
}

/* Add probes for the expressions in two definitions, if those are otherwise the same. */
static void
probe_expressions_in(Probes *probes, const SchemaObject *object, const char *ours,
					 const char *theirs)
{
	List *our_expressions;
	List *their_expressions;
	ListCell *our_cell;
	ListCell *their_cell;

	if (strcmp(sql_extract_expressions(ours, &our_expressions),
			   sql_extract_expressions(theirs, &their_expressions)) != 0 ||
		list_length(our_expressions) != list_length(their_expressions))
		return;
	forboth(our_cell, our_expressions, their_cell, their_expressions)
	{
		if (strcmp(lfirst(our_cell), lfirst(their_cell)) == 0)
			continue;
		probe_expression(probes, object, lfirst(our_cell));
		probe_expression(probes, object, lfirst(their_cell));
	}
}

/* Return a CREATE statement with the object moved to the temporary schema. */
static char *
make_temporary(const SchemaObject *object, const char *statement)
{
	char *name = sql_quote_name(object->name);

	return sql_replace(statement, psprintf("%s.%s", sql_quote_name(object->schema), name),
					   psprintf("pg_temp.%s", name), true);
}

/*
 * Add a probe for one side of a pair whose property is a whole query, statement or expression.  A
 * function in any but the usual languages might load a library, and is left alone.
 */
static void
probe_whole(Probes *probes, const SchemaObject *object, const char *text)
{
	if (object->kind == KIND_VIEW)
		add_probe(probes, psprintf(CREATE_VIEW "%s", text), PRINT_VIEW);
	else if (object->kind == KIND_RULE)
		add_probe(probes,
				  psprintf(CREATE_VIEW "TABLE ONLY %s; %s", object_sql(object->parent),
						   sql_replace(text, psprintf("TO %s", object_sql(object->parent)),
									   "TO pg_temp.probe", true)),
				  "SELECT pg_get_ruledef(oid) FROM pg_rewrite"
				  " WHERE ev_class = 'pg_temp.probe'::regclass AND ev_type <> '1'");
	else if (object->kind == KIND_ROUTINE)
	{
		const char *language = sql_find_keyword(text, "LANGUAGE");
		bool is_usual = language != NULL && (strncmp(language, "LANGUAGE sql\n", 13) == 0 ||
											 strncmp(language, "LANGUAGE plpgsql\n", 17) == 0);

		add_probe(probes, is_usual ? make_temporary(object, text) : "SELECT",
				  "SELECT pg_get_functiondef(oid) FROM pg_proc"
				  " WHERE oid >= 16384 AND pronamespace = pg_my_temp_schema()");
	}
	else if (object->kind == KIND_OTHER)
		add_probe(probes, make_temporary(object, text),
				  "SELECT to_jsonb(c) - 'oid' FROM pg_collation c"
				  " WHERE collnamespace = pg_my_temp_schema()");
	else
		probe_expression(probes, object, text);
}

/*
 * Does a column of a part's table have different types?  A cast that one node needs could then
 * vanish when the other parses it.
 */
static bool
column_types_differ(const SchemaObject *part)
{
	ListCell *cell;

	/* A default refers to no column. */
	if (part->kind == KIND_DEFAULT)
		return false;
	foreach(cell, object_root(part)->parts)
		if (object_differs(lfirst(cell), PROP_TYPE))
			return true;
	return false;
}

/* Add the probes for one differing property of a pair, if parsing can settle it. */
static void
probe_property(Probes *probes, SchemaObject *source, Property property)
{
	const char *ours = object_get(source, property);
	const char *theirs = object_get(source->match, property);
	int first = list_length(probes->statements);

	if (ours == NULL || theirs == NULL || column_types_differ(source))
		return;
	if (property == PROP_PARTITION_KEY || source->kind == KIND_CONSTRAINT ||
		source->kind == KIND_INDEX || source->kind == KIND_TRIGGER ||
		source->kind == KIND_STATISTICS)
		probe_expressions_in(probes, source, ours, theirs);
	else if (property != PROP_DEFINITION || source->kind == KIND_DEFAULT ||
			 source->kind == KIND_VIEW || source->kind == KIND_RULE ||
			 source->kind == KIND_ROUTINE || object_is(source, "COLLATION"))
	{
		probe_whole(probes, source, ours);
		probe_whole(probes, source, theirs);
	}
	if (list_length(probes->statements) > first)
	{
		Doubt *doubt = palloc(sizeof(Doubt));

		*doubt = (Doubt) {source, property, first, list_length(probes->statements)};
		probes->doubts = lappend(probes->doubts, doubt);
	}
}

/* Do the answers to a doubt's probes show that the two texts mean the same? */
static bool
answers_agree(const Doubt *doubt, List *answers)
{
	const char *first = list_nth(answers, doubt->first);

	/* A view may print differently after every round trip. */
	if (doubt->source->kind == KIND_VIEW && first != NULL &&
		property_texts_agree(PROP_DEFINITION, sql_reduce_quotes(first),
							 object_get(doubt->source->match, PROP_DEFINITION)))
		return true;
	for (int i = doubt->first; i < doubt->end; i += 2)
		if (list_nth(answers, i) == NULL ||
			!property_texts_agree(PROP_DEFINITION, list_nth(answers, i), list_nth(answers, i + 1)))
			return false;
	return true;
}

/* Run the probes on a node and return the answers, or NIL if the node could not run them. */
static List *
run_probes(SchemaReader *reader, const Probes *probes)
{
	PGresult *result = remote_try(
		reader->node->remote,
		psprintf("%s SET LOCAL pg_tandem_script.statements = %s;"
				 " SET LOCAL pg_tandem_script.queries = %s; %s",
				 reader_begin_sql(reader, "READ WRITE"),
				 sql_literal(array_of_texts(probes->statements)),
				 sql_literal(array_of_texts(probes->queries)), run_probes_sql));
	int sqlstate = remote_failed(result) ? remote_sqlstate(result) : ERRCODE_SUCCESSFUL_COMPLETION;

	if (sqlstate == ERRCODE_LOCK_NOT_AVAILABLE || sqlstate_is_transient(sqlstate))
		(void) reader_accepts(reader, result);
	else if (remote_failed(result))
		elog(DEBUG1, "pg_tandem could not parse definitions on node \"%s\": SQLSTATE %s",
			 reader->node->remote->node->name, unpack_sql_state(sqlstate));
	reader_end(reader);
	return remote_failed(result) ? NIL : array_parse(PQgetvalue(result, 0, 0));
}

/* Clear the bits of "differing" for all SQL that turns out to mean the same. */
void
reparse_differences(SchemaDiff *diff)
{
	static const Property properties[] = {PROP_DEFINITION, PROP_GENERATED, PROP_USING,
										  PROP_WITH_CHECK, PROP_PARTITION_KEY};
	SchemaReader *reader =
		diff->target->may_create_temporary ? &diff->target_reader : &diff->source_reader;
	Probes probes = {NIL};
	List *answers;
	ListCell *cell;

	/* A node's past and present are printed alike. */
	if (!reader->node->may_create_temporary || diff->options.by_oid)
		return;
	foreach(cell, diff->source->objects)
		for (int i = 0; i < (int) lengthof(properties); i++)
			if (object_differs(lfirst(cell), properties[i]))
				probe_property(&probes, lfirst(cell), properties[i]);
	if (probes.doubts == NIL || (answers = run_probes(reader, &probes)) == NIL)
		return;
	foreach(cell, probes.doubts)
	{
		const Doubt *doubt = lfirst(cell);

		if (answers_agree(doubt, answers))
		{
			doubt->source->differing &= ~PROPERTY_BIT(doubt->property);
			doubt->source->match->differing = doubt->source->differing;
		}
	}
}

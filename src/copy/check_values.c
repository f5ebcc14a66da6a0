/*-------------------------------------------------------------------------
 * check_values.c
 *	  Check for values that the target's own columns and types would refuse.
 *
 * The system catalogs tell which columns are defined differently on the target.  Only those are
 * searched on the source, and a difference is an error only if some row runs into it.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "copy/check.h"
#include "copy/target_tables.h"

/* The labels of the pg_type row "t" if it is an enum, or its attribute names if it is composite. */
#define MEMBERS_SQL                                                          \
	"(ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = t.oid)"          \
	" || ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = t.typrelid" \
	"  AND attnum > 0 AND NOT attisdropped ORDER BY attnum))"

/*
 * The enums and composite types of the tables $1, under any domains and at most one array.  Each
 * comes with three parallel arrays that list the columns which use it.
 */
static const char used_types_sql[] =
	"WITH RECURSIVE peeled(position, attname, type, arrays) AS ("
	"  SELECT position, attname, atttypid, 0"
	"   FROM unnest($1::oid[]) WITH ORDINALITY w(oid, position)"
	"   JOIN pg_attribute ON attrelid = w.oid WHERE atttypid >= 16384 AND attgenerated = ''"
	"  UNION ALL SELECT position, attname, CASE typtype WHEN 'd' THEN typbasetype ELSE typelem END,"
	"   arrays + (typtype <> 'd')::int FROM peeled JOIN pg_type t ON t.oid = type"
	"   WHERE typtype = 'd' OR typelem <> 0)"
	" SELECT format('%I.%I', nspname, typname), typtype, " MEMBERS_SQL ","
	"  array_agg(position), array_agg(attname), array_agg(arrays)"
	" FROM peeled JOIN pg_type t ON t.oid = type JOIN pg_namespace n ON n.oid = typnamespace"
	" WHERE typtype IN ('e', 'c') AND arrays <= 1"
	" GROUP BY t.oid, nspname, typname, typtype, typrelid ORDER BY 1";

/* The columns of used_types_sql. */
enum
{
	FIELD_TYPE,		 /* its qualified name */
	FIELD_KIND,		 /* typtype */
	FIELD_MEMBERS,	 /* see MEMBERS_SQL */
	FIELD_POSITIONS, /* for each use: the table's position in $1, from 1 */
	FIELD_COLUMNS,	 /* the column's name */
	FIELD_ARRAYS	 /* and whether the column is an array of the type, as 0 or 1 */
};

/*
 * Those of the types $1, of the kinds $2 and with the members $3, whose namesake on the target is
 * incompatible.  An enum comes with the labels that it lacks.  Attributes are matched by position,
 * so they may be renamed but may not trade places.
 */
static const char incompatible_types_sql[] =
	"SELECT position, CASE WHEN kind = 'e' AND typtype = 'e'"
	"  THEN ARRAY(SELECT unnest(ours) EXCEPT SELECT unnest(theirs)) END"
	" FROM unnest($1::text[], $2::text[], $3::text[])"
	"   WITH ORDINALITY w(name, kind, list, position),"
	"  parse_ident(name) part, pg_type t JOIN pg_namespace n ON n.oid = typnamespace,"
	"  LATERAL (SELECT list::name[], " MEMBERS_SQL ") m(ours, theirs)"
	" WHERE (nspname, typname) = (part[1]::name, part[2]::name) AND CASE"
	"  WHEN kind = 'e' THEN typtype = 'c' OR (typtype = 'e' AND NOT ours <@ theirs)"
	"  ELSE typtype = 'e' OR (typtype = 'c' AND (cardinality(ours) <> cardinality(theirs)"
	"   OR EXISTS (SELECT FROM unnest(ours, theirs) u(a, b)"
	"    WHERE a <> b AND a = ANY (theirs)))) END"
	" ORDER BY 1";

/*
 * Return an expression's value in the first row to be copied that meets a condition, or NULL if
 * there is no such row.  This may read the whole source table.
 */
static char *
find_row(Preflight *preflight, const TableInfo *table, const char *value, const char *condition)
{
	char *sql = psprintf("SELECT %s FROM %s%s LIMIT 1", value, table_from_sql(table),
						 table_where_sql(table, condition));
	PGresult *result = remote_exec(preflight->source, sql);

	return PQntuples(result) > 0 ? remote_text(result, 0, 0) : NULL;
}

/*
 * Add an error if a column of the source holds a value that the target's type would refuse.
 * "labels" is an array of the labels that the target's enum lacks, or NULL if the type is so
 * different that it takes no value at all.
 */
static void
check_column_of_type(Preflight *preflight, const TablePair *pair, const char *name, bool is_array,
					 const char *type, const char *labels)
{
	const TableInfo *table = pair->source;
	const TableColumn *ours = table_column(table, name);
	const TableColumn *theirs = pair->target != NULL ? table_column(pair->target, name) : ours;
	const char *node = preflight->target->node->name;
	char *values;
	char *label;

	if (ours == NULL || theirs == NULL || theirs->generated ||
		strcmp(ours->type, theirs->type) != 0)
		return;
	if (labels == NULL)
	{
		if (find_row(preflight, table, "true",
					 psprintf(is_array ? "cardinality(%s) > 0" : "num_nulls(%s) = 0", ours->sql)))
			preflight_add_error(preflight, ERRCODE_DATATYPE_MISMATCH, table->name,
								psprintf("type %s on node \"%s\" is not made as the source's, and "
										 "cannot hold column %s of table %s",
										 type, node, ours->sql, table->name),
								"Rename it there, or copy with if_exists => 'replace'.");
		return;
	}

	values = psprintf(is_array ? "%s::text[]" : "ARRAY[%s::text]", ours->sql);
	label = find_row(preflight, table,
					 psprintf("(SELECT unnest(%s) INTERSECT SELECT unnest(%s::text[]) LIMIT 1)",
							  values, sql_literal(labels)),
					 psprintf("%s && %s::text[]", values, sql_literal(labels)));
	if (label != NULL)
		preflight_add_error(preflight, ERRCODE_INVALID_TEXT_REPRESENTATION, table->name,
							psprintf("type %s on node \"%s\" lacks the label %s, "
									 "which column %s of table %s holds",
									 type, node, sql_literal(label), ours->sql, table->name),
							"Add it there with ALTER TYPE ... ADD VALUE, "
							"or copy with if_exists => 'replace'.");
}

/*
 * Check the columns whose enum or composite type the target has with another definition.  An
 * existing type is kept as it is, so this also concerns tables that the copy creates.
 */
static void
check_types(Preflight *preflight, List *pairs)
{
	PGresult *used = remote_query(preflight->source, used_types_sql, 1,
								  tables_oid_array(pairs_tables(pairs, false)));
	List *fields[FIELD_MEMBERS + 1] = {NIL};
	PGresult *incompatible;

	if (PQntuples(used) == 0)
		return;
	for (int row = 0; row < PQntuples(used); row++)
		for (int field = FIELD_TYPE; field <= FIELD_MEMBERS; field++)
		{
			char *text = remote_text(used, row, field);

			fields[field] =
				lappend(fields[field], remote_can_encode(preflight->target, text) ? text : NULL);
		}
	incompatible = remote_query(
		preflight->target, incompatible_types_sql, 3, array_of_texts(fields[FIELD_TYPE]),
		array_of_texts(fields[FIELD_KIND]), array_of_texts(fields[FIELD_MEMBERS]));
	for (int i = 0; i < PQntuples(incompatible); i++)
	{
		int row = remote_int(incompatible, i, 0) - 1;
		ListCell *position;
		ListCell *column;
		ListCell *arrays;

		forthree(position, array_parse(PQgetvalue(used, row, FIELD_POSITIONS)),
				 column, array_parse(PQgetvalue(used, row, FIELD_COLUMNS)),
				 arrays, array_parse(PQgetvalue(used, row, FIELD_ARRAYS)))
		{
			check_column_of_type(preflight, list_nth(pairs, text_to_int(lfirst(position)) - 1),
								 lfirst(column), text_to_int(lfirst(arrays)) > 0,
								 PQgetvalue(used, row, FIELD_TYPE),
								 remote_text(incompatible, i, 1));
		}
	}
}

/*
 * Add an error if the source has a null in a column that is NOT NULL only on the target, unless a
 * trigger there may fill it in.
 */
static void
check_nulls(Preflight *preflight, const TablePair *pair)
{
	List *names = NIL;
	List *tests = NIL;
	char *found;
	ListCell *cell;

	foreach(cell, pair_written_columns(pair))
	{
		const TableColumn *ours = lfirst(cell);

		if (ours->not_null || !table_column(pair->target, ours->name)->not_null)
			continue;
		tests = lappend(tests, psprintf("num_nulls(%s) = 1", ours->sql));
		names = lappend(names,
						psprintf("WHEN %s THEN %s", (char *) llast(tests), sql_literal(ours->sql)));
	}
	if (tests == NIL || copy_trigger_may_fill(preflight->target, pair->target))
		return;
	found = find_row(preflight, pair->source, psprintf("CASE %s END", join_text(names, " ")),
					 psprintf("(%s)", join_text(tests, " OR ")));
	if (found != NULL)
		preflight_add_error(preflight, ERRCODE_NOT_NULL_VIOLATION, pair->target->name,
							psprintf("column %s of table %s on node \"%s\" is NOT NULL, "
									 "and the source has a NULL in it",
									 found, pair->target->name, preflight->target->node->name),
							"Drop its NOT NULL there, give those rows a value, "
							"or copy with if_exists => 'replace'.");
}

/*
 * Check the values of all tables that are to be loaded, and not merely resynced.  The other checks
 * must have found no error, so that every column has its counterpart.
 */
void
copy_check_values(Preflight *preflight)
{
	List *loaded = NIL;
	ListCell *cell;

	foreach(cell, preflight->pairs)
		if (!((TablePair *) lfirst(cell))->resync)
			loaded = lappend(loaded, lfirst(cell));
	if (loaded == NIL)
		return;
	check_types(preflight, loaded);
	foreach(cell, loaded)
		if (((TablePair *) lfirst(cell))->target != NULL)
			check_nulls(preflight, lfirst(cell));
}

/*-------------------------------------------------------------------------
 * masks.c
 *	  Foresee that a target will refuse a table's rows once they are masked.
 *
 * The constraints that masked or excluded columns are under are tried on the source.  If
 * those columns' masks are constants, that settles it.  Otherwise the rows of the table's
 * first pages are tried, which finds a mask that fails as a rule, but not one that fails rarely.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "route/route.h"

#define SAMPLE_CONDITION "r.ctid < '(64,0)'"

/*
 * What could refuse a row of a table: how to name it, its columns if they are known, whether it is
 * a key, and what completes "SELECT FROM rows" so that it finds the offenders.
 */
static const char constraints_sql[] =
	"WITH t AS (SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace"
	"  WHERE (nspname, relname) = ($1::name, $2::name))"
	" SELECT label, ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = t.oid"
	"   AND attnum = ANY (numbers) AND 0 <> ALL (numbers)), is_key, probe FROM t, LATERAL ("
	"  SELECT format('the NOT NULL constraint of column %I', attname), ARRAY[attnum], false,"
	"    format('WHERE num_nulls(%I) = 1', attname)"
	"   FROM pg_attribute WHERE attrelid = t.oid AND attnum > 0 AND attnotnull"
	"  UNION ALL SELECT format('check constraint %I', conname), conkey, false,"
	"    format('WHERE NOT (%s)', pg_get_expr(conbin, conrelid))"
	"   FROM pg_constraint WHERE conrelid = t.oid AND contype = 'c' AND convalidated"
	"  UNION ALL SELECT 'its partition constraint', '{0}', false, format('WHERE NOT (%s)', bound)"
	"   FROM pg_get_partition_constraintdef(t.oid) bound WHERE bound IS NOT NULL"
	"  UNION ALL SELECT format('unique index %s', indexrelid::regclass),"
	"    CASE WHEN indpred IS NULL THEN (indkey::int2[])[0:indnkeyatts - 1] ELSE '{0}' END, true,"
	"    format('WHERE (%s) AND (%s OR num_nulls(%3$s) = 0) GROUP BY %3$s HAVING count(*) > 1',"
	"     coalesce(pg_get_expr(indpred, indrelid), 'true'),"
	"     coalesce(to_jsonb(i) ->> 'indnullsnotdistinct', 'false'),"
	"     (SELECT string_agg(pg_get_indexdef(indexrelid, k, false), ', ' ORDER BY k)"
	"      FROM generate_series(1, indnkeyatts) k))"
	"   FROM pg_index i WHERE indrelid = t.oid AND indisunique AND indisvalid"
	" ) c(label, numbers, is_key, probe)"
	" UNION ALL SELECT NULL, NULL, NULL, NULL FROM t";

enum
{
	FIELD_LABEL, /* NULL in one more row, which shows that the table exists */
	FIELD_COLUMNS,
	FIELD_IS_KEY,
	FIELD_PROBE
};

/* A table's rows as the target would get them. */
typedef struct MaskedRows
{
	List *altered;		 /* the names of the columns that are masked or left null */
	List *constant;		 /* those of them that are the same in every row */
	char *sample_sql;	 /* lacks the columns that the target fills in */
	char *constants_sql; /* two rows of the constant columns */
} MaskedRows;

/* In a table that the copy creates, a withheld column has no default. */
static MaskedRows
describe_rows(Remote *source, const TableInfo *table, const TableRouting *routing, bool is_created)
{
	PGresult *filled = remote_query(source,
									"SELECT ARRAY(SELECT attname FROM pg_attribute"
									" JOIN pg_type t ON t.oid = atttypid WHERE attrelid = $1::oid"
									" AND (atthasdef OR attidentity <> '' OR typdefault IS NOT"
									" NULL))",
									1, int_text(table->oid));
	List *defaulted = array_parse(PQgetvalue(filled, 0, 0));
	List *sent = routing_sent_columns(routing, table);
	List *values = NIL;
	List *constants = NIL;
	MaskedRows rows = {0};

	for (int i = 0; i < table->ncolumns; i++)
	{
		TableColumn *column = &table->columns[i];
		bool is_sent = list_member_ptr(sent, column);
		const Mask *mask = is_sent ? mapping_find_mask(routing->mapping, column->name) : NULL;

		if (!is_sent && list_has_text(defaulted, column->name) &&
			(!is_created || column->generated || !list_has_text(routing->withheld_columns, column->name)))
			continue;
		values = lappend(values, is_sent ? routed_values(routing, list_make1(column))
										 : psprintf("NULL::%s AS %s", column->type, column->sql));
		if (is_sent && mask == NULL)
			continue;
		rows.altered = lappend(rows.altered, column->name);
		if (mask != NULL && mask->reads != NIL)
			continue;
		rows.constant = lappend(rows.constant, column->name);
		constants = lappend(constants, llast(values));
	}
	rows.sample_sql = psprintf("SELECT %s FROM %s r WHERE " SAMPLE_CONDITION " AND %s",
							   join_text(values, ", "), table->only,
							   routing->source_condition != NULL ? routing->source_condition : "true");
	rows.constants_sql = psprintf("SELECT %s FROM generate_series(1, 2) r", join_text(constants,
																					  ", "));
	return rows;
}

/* Run a query that may fail, within the job's transaction. */
static PGresult *
try_query(Remote *source, const char *sql)
{
	PGresult *result = remote_try(source, psprintf("SAVEPOINT masks; %s", sql));

	if (remote_failed(result) && sqlstate_is_transient(remote_sqlstate(result)))
		remote_raise(source, result);
	(void) remote_exec(source, "ROLLBACK TO masks; RELEASE masks");
	return result;
}

static List *
common_texts(List *texts, List *others)
{
	List *common = NIL;
	ListCell *cell;

	foreach(cell, texts)
		if (list_has_text(others, lfirst(cell)))
			common = lappend(common, lfirst(cell));
	return common;
}

static bool
is_not_null_constraint(const PGresult *constraints, int row)
{
	static const char start[] = "WHERE num_nulls(";

	return strncmp(PQgetvalue(constraints, row, FIELD_PROBE), start, strlen(start)) == 0;
}

/*
 * Return the row of the target's constraints that is the same as one of the source's, or -1.  Only
 * the source's text is ever run, since the target's could be anything.
 */
static int
same_constraint(const PGresult *theirs, const PGresult *ours, int row)
{
	for (int other = 0; other < PQntuples(theirs); other++)
		if (strcmp(PQgetvalue(theirs, other, FIELD_PROBE), PQgetvalue(ours, row, FIELD_PROBE)) == 0)
			return other;
	return -1;
}

static Finding *
violation(const Preflight *preflight, const TableInfo *table, List *columns, const char *constraint)
{
	List *names = NIL;
	ListCell *cell;

	foreach(cell, columns)
		names = lappend(names, sql_name(lfirst(cell)));
	return finding_make(ERRCODE_INTEGRITY_CONSTRAINT_VIOLATION, table->name,
						psprintf("with %s masked or left out, rows of table %s would violate %s"
								 " on node \"%s\"",
								 join_text(names, ", "), table->name, constraint,
								 preflight->target->node->name),
						"Use tandem.map_table() to give it a mask that the constraint accepts, or "
						"create the table on the target without that constraint.");
}

/* A NOT NULL constraint that only the target has is tried too, as we can write its query. */
static Finding *
check_nulls(Preflight *preflight, const TableInfo *table, const TableRouting *routing,
			const MaskedRows *rows, const PGresult *constraints)
{
	for (int row = 0; row < PQntuples(constraints); row++)
	{
		List *columns = array_parse(PQgetvalue(constraints, row, FIELD_COLUMNS));
		PGresult *nulls;

		/* A column that is left out loses its NOT NULL in a table that the copy creates. */
		if (!is_not_null_constraint(constraints, row) ||
			columns == NIL || mapping_find_mask(routing->mapping, linitial(columns)) == NULL ||
			!list_has_text(column_names(routing_sent_columns(routing, table)), linitial(columns)))
			continue;
		nulls = try_query(preflight->source,
						  psprintf("SELECT FROM (%s) masked WHERE num_nulls(%s) = 1 LIMIT 1",
								   list_has_text(rows->constant,
												 linitial(columns))
									   ? rows->constants_sql
									   : rows->sample_sql,
								   sql_name(linitial(columns))));
		if (PQntuples(nulls) > 0)
			return violation(preflight, table, columns, PQgetvalue(constraints, row, FIELD_LABEL));
	}
	return NULL;
}

/* A query that fails, as for a column that the target fills in, proves nothing. */
static Finding *
check_others(Preflight *preflight, const TableInfo *table, const TableRouting *routing,
			 const MaskedRows *rows, const PGresult *ours, const PGresult *theirs)
{
	for (int row = 0; row < PQntuples(ours); row++)
	{
		const char *probe = PQgetvalue(ours, row, FIELD_PROBE);
		List *columns = array_parse(PQgetvalue(ours, row, FIELD_COLUMNS));
		List *altered = columns != NIL ? common_texts(columns, rows->altered) : rows->altered;
		int other = same_constraint(theirs, ours, row);
		bool is_constant = columns != NIL && text_lists_equal(common_texts(columns, rows->constant),
															  columns);

		if (*probe == '\0' || is_not_null_constraint(ours, row) || altered == NIL || other < 0)
			continue;

		/* A table that the copy creates does without a constraint that a withheld column breaks. */
		if (theirs == ours && common_texts(columns, routing->withheld_columns) != NIL)
			continue;

		/* A router may give each node a single row. */
		if (remote_bool(ours, row, FIELD_IS_KEY) && routing->condition != NULL)
			is_constant = false;
		if (PQntuples(try_query(preflight->source,
								psprintf("SELECT FROM (%s) masked %s LIMIT 1",
										 is_constant ? rows->constants_sql : rows->sample_sql,
										 probe))) > 0)
			return violation(preflight, table, altered, PQgetvalue(theirs, other, FIELD_LABEL));
	}
	return NULL;
}

/*
 * Return why the target will refuse a table's masked rows, or NULL if that cannot be foreseen.  The
 * pair's source must still have all of its columns, and be locked.
 */
Finding *
masks_check_table(Preflight *preflight, const TablePair *pair, const TableRouting *routing)
{
	const TableInfo *table = pair->source;
	const Mapping *mapping = routing->mapping;
	PGresult *theirs = remote_query(preflight->target, constraints_sql, 2,
									mapping->target_name != NULL ? mapping->target_schema : table->schema,
									mapping->target_name != NULL ? mapping->target_name : table->relname);
	MaskedRows rows = describe_rows(preflight->source, table, routing, PQntuples(theirs) == 0);
	PGresult *result;
	PGresult *ours;
	Finding *finding;

	if (rows.altered == NIL)
		return NULL;
	ours = remote_query(preflight->source, constraints_sql, 2, table->schema, table->relname);

	/* A domain refuses a value as soon as it is cast.  An existing table may have another type. */
	result = try_query(preflight->source,
					   psprintf("SELECT count(c.*), (SELECT count(s.*) FROM (%s) s) FROM (%s) c",
								rows.sample_sql, rows.constants_sql));
	if (remote_failed(result) && (PQntuples(theirs) == 0 || mapping->masks != NIL))
		return finding_make(remote_sqlstate(result), table->name,
							psprintf("table %s cannot have columns %s masked or left out: %s",
									 table->name,
									 join_text(rows.altered, ", "),
									 sanitize_text(PQresultErrorField(result,
																	  PG_DIAG_MESSAGE_PRIMARY))),
							"Use tandem.map_table() to give each a mask that its type accepts.");

	/* A table that the copy creates gets the source's constraints. */
	if (PQntuples(theirs) == 0)
		theirs = ours;
	finding = check_nulls(preflight, table, routing, &rows, theirs);
	return finding != NULL ? finding : check_others(preflight, table, routing, &rows, ours, theirs);
}

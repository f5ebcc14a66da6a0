/*-------------------------------------------------------------------------
 * mask_checks.c
 *	  Predict that a target will refuse a table's rows once they are masked.
 *
 * The constraints on masked or excluded columns are tested on the source, by queries over the
 * masked rows.  If those columns' masks are constants, that settles it.  Otherwise the rows of the
 * table's first pages are tested, which finds a mask that usually fails, but not one that rarely
 * does.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "route/routing.h"

#define SAMPLE_CONDITION "r.ctid < '(64,0)'"

/*
 * This lists the constraints that could refuse a row of the table with schema $1 and name $2.  If
 * the table exists, there is one more row, of nulls.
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

/* The columns of constraints_sql. */
enum
{
	FIELD_LABEL,   /* how a message names the constraint */
	FIELD_COLUMNS, /* the columns that it is on; empty if they are not known */
	FIELD_IS_KEY,  /* is it a unique index? */
	FIELD_PROBE	   /* what must follow "SELECT FROM rows" to find those that violate it */
};

/* A table's rows as the target would get them. */
typedef struct MaskedRows
{
	List *altered;		 /* the names of the columns that are masked or left null */
	List *constant;		 /* those of them that are the same in every row */
	char *sample_sql;	 /* gives the sample, without the columns that the target fills in */
	char *constants_sql; /* gives two rows of the constant columns */
} MaskedRows;

/*
 * Work out what a table's rows will look like on the target.  "is_created" says that the copy will
 * create the table there, in which case a withheld column has no default.
 */
static MaskedRows
describe_rows(Remote *source, const TableInfo *table, const TableRouting *routing, bool is_created)
{
	PGresult *filled = remote_query(source,
									"SELECT ARRAY(SELECT attname FROM pg_attribute"
									" JOIN pg_type t ON t.oid = atttypid WHERE attrelid = $1::oid"
									" AND (atthasdef OR attidentity <> ''"
									"  OR typdefault IS NOT NULL))",
									1, int_text(table->oid));
	List *defaulted = array_parse(PQgetvalue(filled, 0, 0));
	List *sent = routing_sent_columns(routing, table);
	List *values = NIL;
	List *constants = NIL;
	const char *condition = routing->source_condition != NULL ? routing->source_condition : "true";
	MaskedRows rows = {0};

	for (int i = 0; i < table->ncolumns; i++)
	{
		TableColumn *column = &table->columns[i];
		bool is_sent = list_member_ptr(sent, column);
		const Mask *mask = is_sent ? mapping_find_mask(routing->mapping, column->name) : NULL;

		/* We cannot tell what value the target will give such a column. */
		if (!is_sent && list_has_text(defaulted, column->name) &&
			(!is_created || column->generated ||
			 !list_has_text(routing->withheld_columns, column->name)))
			continue;
		values = lappend(values, is_sent ? routing_select_list(routing, list_make1(column))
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
							   join_text(values, ", "), table->only, condition);
	rows.constants_sql = psprintf("SELECT %s FROM generate_series(1, 2) r",
								  join_text(constants, ", "));
	return rows;
}

/*
 * Run a query that may fail, under a savepoint in the job's transaction.  A failure is returned as
 * a result without rows, unless it is transient; then it is raised.
 */
static PGresult *
try_query(Remote *source, const char *sql)
{
	PGresult *result = remote_try(source, psprintf("SAVEPOINT masks; %s", sql));

	if (remote_failed(result) && sqlstate_is_transient(remote_sqlstate(result)))
		remote_raise(source, result);
	(void) remote_exec(source, "ROLLBACK TO masks; RELEASE masks");
	return result;
}

/* Return the strings of one list that another has too. */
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

/* Return whether a row of constraints_sql is a NOT NULL constraint. */
static bool
is_not_null_constraint(const PGresult *constraints, int row)
{
	static const char start[] = "WHERE num_nulls(";

	return strncmp(PQgetvalue(constraints, row, FIELD_PROBE), start, strlen(start)) == 0;
}

/*
 * Return the row of the target's constraints that has the same probe as a row of the source's, or
 * -1.  Only the source's text is ever run, since the target's could contain anything.
 */
static int
same_constraint(const PGresult *theirs, const PGresult *ours, int row)
{
	for (int other = 0; other < PQntuples(theirs); other++)
		if (strcmp(PQgetvalue(theirs, other, FIELD_PROBE), PQgetvalue(ours, row, FIELD_PROBE)) == 0)
			return other;
	return -1;
}

/* Return the finding that some masked or excluded columns would violate a constraint. */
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

/*
 * Test the target's NOT NULL constraints on masked columns, and return the first violation or NULL.
 * Even one that the source lacks can be tested, since we write the query ourselves.
 */
static Finding *
check_nulls(Preflight *preflight, const TableInfo *table, const TableRouting *routing,
			const MaskedRows *rows, const PGresult *constraints)
{
	for (int row = 0; row < PQntuples(constraints); row++)
	{
		List *columns = array_parse(PQgetvalue(constraints, row, FIELD_COLUMNS));
		const char *column;
		const char *rows_sql;
		PGresult *nulls;

		if (!is_not_null_constraint(constraints, row) || columns == NIL)
			continue;

		/* A column that is left out loses its NOT NULL in a table that the copy creates. */
		column = linitial(columns);
		if (mapping_find_mask(routing->mapping, column) == NULL ||
			!list_has_text(column_names(routing_sent_columns(routing, table)), column))
			continue;

		rows_sql = list_has_text(rows->constant, column) ? rows->constants_sql : rows->sample_sql;
		nulls = try_query(preflight->source,
						  psprintf("SELECT FROM (%s) masked WHERE num_nulls(%s) = 1 LIMIT 1",
								   rows_sql, sql_name(column)));
		if (PQntuples(nulls) > 0)
			return violation(preflight, table, columns, PQgetvalue(constraints, row, FIELD_LABEL));
	}
	return NULL;
}

/*
 * Test the other constraints that both the source ("ours") and the target ("theirs") have, and
 * return the first violation or NULL.  A query that fails proves nothing; it may just need a column
 * that the target fills in.
 */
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
		bool is_constant = columns != NIL &&
						   text_lists_equal(common_texts(columns, rows->constant), columns);

		if (*probe == '\0' || is_not_null_constraint(ours, row) || altered == NIL || other < 0)
			continue;

		/* A table that the copy creates does without a constraint that a withheld column breaks. */
		if (theirs == ours && common_texts(columns, routing->withheld_columns) != NIL)
			continue;

		/* A router may give each node a single row, for which a constant is unique. */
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
 * Return why the target will refuse a table's masked rows, or NULL if we cannot predict that it
 * will.  The table must have a mapping, must be locked, and must still be described with all of its
 * columns.
 */
Finding *
masks_check_table(Preflight *preflight, const TablePair *pair, const TableRouting *routing)
{
	const TableInfo *table = pair->source;
	const Mapping *mapping = routing->mapping;
	bool is_renamed = mapping->target_name != NULL;
	PGresult *theirs = remote_query(preflight->target, constraints_sql, 2,
									is_renamed ? mapping->target_schema : table->schema,
									is_renamed ? mapping->target_name : table->relname);
	MaskedRows rows = describe_rows(preflight->source, table, routing, PQntuples(theirs) == 0);
	PGresult *result;
	PGresult *ours;
	Finding *finding;

	if (rows.altered == NIL)
		return NULL;
	ours = remote_query(preflight->source, constraints_sql, 2, table->schema, table->relname);

	/*
	 * A domain refuses a value as soon as it is cast, so just compute the rows.  A failure does not
	 * count if the target has the table and nothing is masked, since an excluded column may have
	 * another type there.
	 */
	result = try_query(preflight->source,
					   psprintf("SELECT count(c.*), (SELECT count(s.*) FROM (%s) s) FROM (%s) c",
								rows.sample_sql, rows.constants_sql));
	if (remote_failed(result) && (PQntuples(theirs) == 0 || mapping->masks != NIL))
	{
		const char *message = PQresultErrorField(result, PG_DIAG_MESSAGE_PRIMARY);

		return finding_make(remote_sqlstate(result), table->name,
							psprintf("table %s cannot have columns %s masked or left out: %s",
									 table->name, join_text(rows.altered, ", "),
									 sanitize_text(message)),
							"Use tandem.map_table() to give each a mask that its type accepts.");
	}

	/* A table that the copy creates gets the source's constraints. */
	if (PQntuples(theirs) == 0)
		theirs = ours;
	finding = check_nulls(preflight, table, routing, &rows, theirs);
	return finding != NULL ? finding : check_others(preflight, table, routing, &rows, ours, theirs);
}

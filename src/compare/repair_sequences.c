/*-------------------------------------------------------------------------
 * repair_sequences.c
 *	  Move the target's sequences past the rows that a repair has written.
 *
 * Otherwise the application's next insert on the target could collide with a repaired row.
 *
 * A sequence is only ever moved forward, and by whole increments, so one that gives the target
 * every tenth number goes on doing so.  Values outside its bounds cannot have come from it, and
 * are ignored.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_type.h"

#include "base/text.h"
#include "compare/repair.h"

/*
 * A sequence that is no more than this many steps behind is moved by calls of nextval(), because
 * setval() could move it back over values that others have drawn since we read it.
 */
#define MAX_NEXTVAL_STEPS 10000

/*
 * Return a row, with the fields below, for each sequence that a column of table $1 owns or has in
 * its default, whether in the table itself, in an ancestor or in a partition.  A column without a
 * default has that of its domain.
 */
static const char sequences_sql[] =
	"WITH ours AS (SELECT $1::oid AS oid UNION SELECT relid FROM pg_partition_ancestors($1::oid)"
	"  UNION SELECT relid FROM pg_partition_tree($1::oid))"
	" SELECT attname, seqrelid::regclass, nspname, relname, bool_and(coalesce("
	"   coalesce(pg_get_expr(adbin, adrelid), pg_get_expr(typdefaultbin, 0))"
	"    ~ '^\\(*nextval\\(''([^'']|'''')*''::regclass\\)\\)*(::[^ ]+)?$', true)),"
	"  seqincrement, seqmin, seqmax"
	" FROM ours JOIN pg_attribute a ON attrelid = ours.oid AND attnum > 0 AND NOT attisdropped"
	"  JOIN pg_type t ON t.oid = atttypid"
	"  LEFT JOIN pg_attrdef d ON (adrelid, adnum) = (attrelid, attnum),"
	"  LATERAL (SELECT objid FROM pg_depend WHERE deptype IN ('a', 'i')"
	"    AND (classid, refclassid, refobjid, refobjsubid)"
	"     = ('pg_class'::regclass, 'pg_class'::regclass, attrelid, attnum)"
	"   UNION SELECT refobjid FROM pg_depend WHERE refclassid = 'pg_class'::regclass"
	"    AND (classid, objid) = (coalesce(d.tableoid, t.tableoid), coalesce(d.oid, t.oid))) u(oid)"
	"  JOIN pg_sequence ON seqrelid = u.oid JOIN pg_class c ON c.oid = seqrelid"
	"  JOIN pg_namespace n ON n.oid = relnamespace"
	" GROUP BY attname, seqrelid, nspname, relname, seqincrement, seqmin, seqmax ORDER BY 1, 3, 4";

enum
{
	FIELD_COLUMN,
	FIELD_SEQUENCE,
	FIELD_SCHEMA,
	FIELD_NAME,
	FIELD_IS_PLAIN, /* is the column's default, if any, just the sequence's value? */
	FIELD_INCREMENT,
	FIELD_MIN,
	FIELD_MAX
};

/* Can the column's values be read as values of a sequence? */
static bool
holds_numbers(const TableColumn *column)
{
	return column->base_type == INT2OID || column->base_type == INT4OID ||
		   column->base_type == INT8OID || column->base_type == NUMERICOID ||
		   column->base_type == FLOAT4OID || column->base_type == FLOAT8OID;
}

/*
 * Return a query for the values that the sequence in a row of "sequences" must not give again, or
 * NULL if none is known.  Normally those are the column's staged values.  If the column does not
 * show them, as with 'INV-' || nextval(...), the source's sequence of the same name says how far
 * they go.
 */
static char *
used_values_sql(RepairGroup *group, const RepairTable *table, const TableColumn *column,
				const PGresult *sequences, int row)
{
	PGresult *position;

	if (remote_bool(sequences, row, FIELD_IS_PLAIN) && holds_numbers(column))
		return psprintf("SELECT %s::numeric FROM %s UNION ALL SELECT %s::numeric FROM %s",
						column->sql, table->staged_inserts, column->sql, table->staged_updates);
	position = remote_query(group->source,
							"SELECT (SELECT last_value FROM pg_sequences"
							" WHERE schemaname = $1 AND sequencename = $2)",
							2, PQgetvalue(sequences, row, FIELD_SCHEMA),
							PQgetvalue(sequences, row, FIELD_NAME));
	if (PQgetisnull(position, 0, 0))
		return NULL;
	return psprintf("SELECT %s::numeric", sql_literal(PQgetvalue(position, 0, 0)));
}

/* Return PL/pgSQL that fails the table unless the role has a privilege on the sequence. */
static char *
require_privilege_sql(const TableInfo *target, const char *sequence, const char *privilege)
{
	char *is_denied = psprintf("NOT has_sequence_privilege(%s, '%s')", sql_literal(sequence),
							   privilege);
	char *message = psprintf("the repair of table %s may not move sequence %s past its rows",
							 target->name, sequence);

	return repair_raise_if_sql(is_denied, "42501", target, message,
							   "Grant SELECT and UPDATE on the sequence.");
}

/*
 * Append PL/pgSQL that moves the sequence in a row of "sequences" past the results of the query
 * "values".  It sets the variable "steps" to the number of calls of nextval() that would reach the
 * furthest of those, and "goal" to what the last of these calls would return.
 */
static void
append_move(StringInfo sql, const TableInfo *target, const char *values, const PGresult *sequences,
			int row)
{
	const char *sequence = PQgetvalue(sequences, row, FIELD_SEQUENCE);
	int64 increment = remote_int(sequences, row, FIELD_INCREMENT);
	char *bounds = psprintf("BETWEEN %s AND %s", PQgetvalue(sequences, row, FIELD_MIN),
							PQgetvalue(sequences, row, FIELD_MAX));
	char *step = psprintf("(" INT64_FORMAT ")::numeric", increment);

	appendStringInfoString(sql, require_privilege_sql(target, sequence, "SELECT"));
	appendStringInfo(sql,
					 " SELECT n, s.last_value + (n - (NOT s.is_called)::int) * %s\n"
					 "  INTO steps, goal\n"
					 "  FROM %s s, (SELECT %s(v) FROM (%s) u(v) WHERE v %s) f(furthest),\n"
					 "   LATERAL (SELECT ceil((furthest - s.last_value) / %s)"
					 " + (NOT s.is_called)::int) c(n);\n"
					 " IF steps > 0 THEN\n",
					 step, sequence, increment > 0 ? "max" : "min", values, bounds, step);
	appendStringInfoString(sql, require_privilege_sql(target, sequence, "UPDATE"));
	appendStringInfo(sql,
					 "  IF steps <= %d AND goal %s THEN\n"
					 "   PERFORM count(nextval(%s)) FROM generate_series(1, steps);\n"
					 "  ELSE\n"
					 "   PERFORM setval(%s, least(greatest(goal, %s), %s)::bigint);\n"
					 "  END IF;\n END IF;\n",
					 MAX_NEXTVAL_STEPS, bounds, sql_literal(sequence), sql_literal(sequence),
					 PQgetvalue(sequences, row, FIELD_MIN), PQgetvalue(sequences, row, FIELD_MAX));
}

/*
 * Return the PL/pgSQL that moves the sequences of a table whose changes are staged.  It may use
 * the numeric variables "steps" and "goal".  A rollback does not undo the move of a sequence, so
 * the caller must put it after everything else that can fail.
 */
char *
repair_sequence_moves_sql(RepairGroup *group, const RepairTable *table)
{
	const TablePair *pair = table->comparison->pair;
	PGresult *sequences;
	StringInfoData sql;

	initStringInfo(&sql);
	if (table->inserted + table->updated == 0)
		return sql.data;
	sequences = remote_query(group->target, sequences_sql, 1, int_text(pair->target->oid));
	for (int row = 0; row < PQntuples(sequences); row++)
	{
		const char *name = PQgetvalue(sequences, row, FIELD_COLUMN);
		const TableColumn *column = table_column(pair->target, name);
		char *values;

		/* We write nothing to a column that the source lacks, and an update changes no key. */
		if (column == NULL || table_column(pair->source, column->name) == NULL ||
			(table->inserted == 0 && list_has_text(table_key_names(pair->source), column->name)))
			continue;
		values = used_values_sql(group, table, column, sequences, row);
		if (values != NULL)
			append_move(&sql, pair->target, values, sequences, row);
	}
	return sql.data;
}

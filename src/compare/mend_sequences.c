/*-------------------------------------------------------------------------
 * mend_sequences.c
 *	  Move the target's sequences past the rows that a repair has written.
 *
 * A sequence only ever moves forward, and by whole steps, so that one which gives the
 * target every tenth number goes on doing so.  Values outside its bounds are not its own.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_type.h"

#include "base/text.h"
#include "compare/mend.h"

/*
 * setval() could take back what others have drawn since we looked, so a sequence that
 * is no more than this many steps behind is moved by nextval().
 */
#define FEW_STEPS 10000

/*
 * The sequences that the columns of table $1 own or draw on, in it, in its ancestors or
 * in its partitions; and whether the column's default, if any, is the sequence's value as
 * it is.  A column without a default has that of its domain.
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
	FIELD_IS_PLAIN,
	FIELD_INCREMENT,
	FIELD_MIN,
	FIELD_MAX
};

static bool
holds_numbers(const TableColumn *column)
{
	return column->base_type == INT2OID || column->base_type == INT4OID ||
		   column->base_type == INT8OID || column->base_type == NUMERICOID ||
		   column->base_type == FLOAT4OID || column->base_type == FLOAT8OID;
}

/*
 * A query for the values that the sequence must not give again; NULL if none is known.
 * Where the column does not show them, as in 'INV-' || nextval(...), the source's
 * sequence of the same name says how far they go.
 */
static char *
used_values_sql(Mender *mender, const MendTable *table, const TableColumn *column,
				const PGresult *sequences, int row)
{
	PGresult *position;

	if (remote_bool(sequences, row, FIELD_IS_PLAIN) && holds_numbers(column))
		return psprintf("SELECT %s::numeric FROM %s UNION ALL SELECT %s::numeric FROM %s",
						column->sql, table->fresh, column->sql, table->changed);
	position = remote_query(mender->source,
							"SELECT (SELECT last_value FROM pg_sequences"
							" WHERE schemaname = $1 AND sequencename = $2)",
							2, PQgetvalue(sequences, row, FIELD_SCHEMA),
							PQgetvalue(sequences, row, FIELD_NAME));
	if (PQgetisnull(position, 0, 0))
		return NULL;
	return psprintf("SELECT %s::numeric", sql_literal(PQgetvalue(position, 0, 0)));
}

static char *
require_privilege_sql(const TableInfo *target, const char *sequence, const char *privilege)
{
	return mend_raise_sql(
		psprintf("NOT has_sequence_privilege(%s, '%s')", sql_literal(sequence), privilege), "42501",
		target,
		psprintf("the repair of table %s may not move sequence %s past its rows", target->name,
				 sequence),
		"Grant SELECT and UPDATE on the sequence.");
}

/* "steps" is the number of calls of nextval() that would reach the furthest value. */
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
					 FEW_STEPS, bounds, sql_literal(sequence), sql_literal(sequence),
					 PQgetvalue(sequences, row, FIELD_MIN), PQgetvalue(sequences, row, FIELD_MAX));
}

/*
 * Return the PL/pgSQL that moves the sequences of a table whose changes are staged.  It
 * may use the numeric variables "steps" and "goal".  No rollback undoes it, so it must
 * come after all that can fail.
 */
char *
mend_sequence_moves(Mender *mender, const MendTable *table)
{
	const TablePair *pair = table->comparison->pair;
	PGresult *sequences;
	StringInfoData sql;

	initStringInfo(&sql);
	if (table->inserted + table->updated == 0)
		return sql.data;
	sequences = remote_query(mender->target, sequences_sql, 1, int_text(pair->target->oid));
	for (int row = 0; row < PQntuples(sequences); row++)
	{
		const char *name = PQgetvalue(sequences, row, FIELD_COLUMN);
		const TableColumn *column = table_column(pair->target, name);
		char *values;

		/* We write no value to a column that the source lacks, and an update changes no key. */
		if (column == NULL || table_column(pair->source, column->name) == NULL ||
			(table->inserted == 0 && list_has_text(table_key_names(pair->source), column->name)))
			continue;
		if ((values = used_values_sql(mender, table, column, sequences, row)) != NULL)
			append_move(&sql, pair->target, values, sequences, row);
	}
	return sql.data;
}

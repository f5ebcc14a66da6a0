/*-------------------------------------------------------------------------
 * deferrable.c
 *	  Enforce the deferrable constraints that the replica role switches off.
 *
 * The index of a deferrable constraint accepts any row, and leaves the check to a trigger,
 * which does not fire under the replica role.  So before we commit, we look for conflicts
 * ourselves.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "node/deferrable.h"
#include "node/dialect.h"

/* clang-format off */

/*
 * This finds the deferrable keys of the tables $1 and of their partitions.  For each key column
 * it gives the indexed expression and the operator by which two values conflict.  Only
 * PostgreSQL 15 and later have indnullsnotdistinct, so that column is read through to_jsonb().
 */
static const char keys_sql[] =
	"SELECT c.conrelid, format('%I.%I', n.nspname, r.relname), c.conname, c.conexclop IS NOT NULL,"
	"  coalesce(to_jsonb(i) ->> 'indnullsnotdistinct', 'false')::bool,"
	"  CASE WHEN i.indpred IS NULL THEN 'true' ELSE pg_get_expr(i.indpred, i.indrelid) END,"
	"  k.expressions, k.operators, k.whole"
	" FROM pg_constraint c JOIN pg_index i ON i.indexrelid = c.conindid"
	"  JOIN pg_class r ON r.oid = c.conrelid JOIN pg_namespace n ON n.oid = r.relnamespace,"
	" LATERAL (SELECT array_agg(e ORDER BY p), array_agg(op ORDER BY p),"
	" bool_and(num_nulls(e, op) = 0)"
	"  FROM generate_series(1, i.indnkeyatts) p, LATERAL (SELECT"
	"   '(' || pg_get_indexdef(i.indexrelid, p, false) || ')'"
	"    || coalesce(' COLLATE ' || " COLLATION_NAME_SQL("i.indcollation[p - 1]") ", ''),"
	"   (SELECT format('OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname) FROM pg_operator"
	"    WHERE oid = coalesce(c.conexclop[p], (SELECT amopopr FROM pg_opclass o JOIN pg_amop"
	"     ON (amopfamily, amoplefttype, amoprighttype, amopstrategy)"
	" = (opcfamily, opcintype, opcintype, 3)"
	"     WHERE o.oid = i.indclass[p - 1])))) x(e, op)) k(expressions, operators, whole)"
	" WHERE c.condeferrable AND c.contype IN ('p', 'u', 'x') AND r.relkind = 'r' AND c.conrelid IN"
	"  (SELECT unnest($1::oid[]) UNION SELECT relid FROM unnest($1::oid[]) w, pg_partition_tree(w))"
	" ORDER BY c.oid";

/* clang-format on */

/* The columns of keys_sql. */
enum
{
	FIELD_TABLE,
	FIELD_TABLE_NAME,
	FIELD_NAME,
	FIELD_IS_EXCLUSION,
	FIELD_NULLS_CONFLICT,
	FIELD_PREDICATE,
	FIELD_EXPRESSIONS,
	FIELD_OPERATORS,
	FIELD_IS_WHOLE
};

/*
 * Build the query that finds a conflict under the key in one row of keys_sql's result.  It
 * joins the table's rows that meet "condition" (a) to all of its other rows (b).
 */
static char *
conflict_sql(const PGresult *result, int row, const char *condition)
{
	List *expressions = array_parse(PQgetvalue(result, row, FIELD_EXPRESSIONS));
	List *operators = array_parse(PQgetvalue(result, row, FIELD_OPERATORS));
	List *columns = NIL;
	List *ours = NIL;
	List *conflicts = NIL;
	List *null_conflicts = NIL;
	char *rows;
	char *other;
	char *conflict;

	for (int k = 0; k < list_length(expressions); k++)
	{
		char *one = psprintf("b.k%d %s a.k%d", k, (char *) list_nth(operators, k), k);

		columns = lappend(columns, psprintf("%s AS k%d", (char *) list_nth(expressions, k), k));
		ours = lappend(ours, psprintf("a.k%d", k));
		conflicts = lappend(conflicts, one);
		null_conflicts = lappend(null_conflicts,
								 psprintf("(%s OR num_nulls(a.k%d, b.k%d) = 2)", one, k, k));
	}
	rows = psprintf("SELECT ctid AS place, %s FROM ONLY %s WHERE %s", join_text(columns, ", "),
					PQgetvalue(result, row, FIELD_TABLE_NAME),
					PQgetvalue(result, row, FIELD_PREDICATE));
	other = psprintf("SELECT FROM (%s) b WHERE b.place <> a.place AND", rows);
	conflict = psprintf("EXISTS (%s %s)", other, join_text(conflicts, " AND "));

	/* The form in which nulls conflict can use no index, so only rows that have a null get it. */
	if (remote_bool(result, row, FIELD_NULLS_CONFLICT))
		conflict = psprintf("CASE num_nulls(%s) WHEN 0 THEN %s ELSE EXISTS (%s %s) END",
							join_text(ours, ", "), conflict, other,
							join_text(null_conflicts, " AND "));
	return psprintf("SELECT concat(ROW(%s)) FROM (%s AND %s) a WHERE %s LIMIT 1",
					join_text(ours, ", "),
					rows, condition, conflict);
}

/*
 * Return a DeferrableKey for each key of some tables, or of their partitions, that is not
 * enforced on this connection.  Without the replica role there are none.  The keys' queries
 * must run under the pinned settings, in the transaction that wrote the rows.
 */
List *
deferrable_keys(Remote *target, List *oids)
{
	List *keys = NIL;
	PGresult *result;

	if (!target->replica_role || oids == NIL)
		return NIL;
	result = remote_query(target, keys_sql, 1, array_of_oids(oids));
	for (int row = 0; row < PQntuples(result); row++)
	{
		bool excludes = remote_bool(result, row, FIELD_IS_EXCLUSION);
		DeferrableKey *key;

		/* Skip a key that was dropped while we were reading it. */
		if (!remote_bool(result, row, FIELD_IS_WHOLE) || PQgetisnull(result, row, FIELD_PREDICATE))
			continue;
		key = palloc(sizeof(DeferrableKey));
		key->table = remote_int(result, row, FIELD_TABLE);
		key->sqlstate = excludes ? ERRCODE_EXCLUSION_VIOLATION : ERRCODE_UNIQUE_VIOLATION;
		key->message = psprintf("%s key value violates %s constraint \"%s\" of table %s",
								excludes ? "conflicting" : "duplicate",
								excludes ? "exclusion" : "unique",
								PQgetvalue(result, row, FIELD_NAME),
								PQgetvalue(result, row, FIELD_TABLE_NAME));
		key->among_all_sql = conflict_sql(result, row, "true");
		key->among_some_sql = conflict_sql(result, row, "ctid = ANY ($1::tid[])");
		keys = lappend(keys, key);
	}
	return keys;
}

/*
 * Return a statement, without a semicolon, that fails as the constraint would if any two rows
 * conflict under one of the keys.  It reads their tables whole.  Without keys, it is empty.
 */
char *
deferrable_keys_check_sql(List *keys)
{
	StringInfoData body;
	ListCell *cell;

	if (keys == NIL)
		return pstrdup("");
	initStringInfo(&body);
	foreach(cell, keys)
	{
		const DeferrableKey *key = lfirst(cell);

		/* EXECUTE keeps PL/pgSQL from taking a column named "key" for the variable. */
		appendStringInfo(&body,
						 " EXECUTE %s INTO key; IF key IS NOT NULL THEN RAISE USING ERRCODE = '%s',"
						 " MESSAGE = %s, DETAIL = format('Two rows conflict at key %%s.', key);"
						 " END IF;",
						 sql_literal(key->among_all_sql), unpack_sql_state(key->sqlstate),
						 sql_literal(key->message));
	}
	return psprintf("DO %s", sql_literal(psprintf("DECLARE key text; BEGIN%s END", body.data)));
}

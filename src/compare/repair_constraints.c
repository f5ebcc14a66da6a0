/*-------------------------------------------------------------------------
 * repair_constraints.c
 *	  Check the constraints that a repair under the replica role would get past.
 *
 * Foreign keys and deferrable keys are enforced by triggers, which do not fire for a replica.  So
 * the block that changes the tables goes on to look for violations itself.  It looks among the
 * rows that it has written, and among those that referred to the rows that it has replaced.
 *
 * In this file the "child" of a foreign key is the referencing table, and the "parent" is the
 * referenced one.  The conditions call the child's row "c".
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/sorted.h"
#include "base/text.h"
#include "compare/repair.h"
#include "node/deferrable.h"
#include "node/dialect.h"

/* clang-format off */

/*
 * Return the valid foreign keys from and to table $1, its ancestors and its partitions, with the
 * fields below.  A key that a partition inherits is left out where its parent's covers it.
 *
 * Each pair of columns is to be compared as the key's own triggers do it: by the key's operator,
 * on that operator's types, and under the referenced column's collation.
 */
static const char foreign_keys_sql[] =
	"WITH ours AS (SELECT $1::oid AS oid UNION SELECT relid FROM pg_partition_ancestors($1::oid)"
	"  UNION SELECT relid FROM pg_partition_tree($1::oid))"
	" SELECT format('foreign key %I of table %s', conname, conrelid::regclass),"
	"  conrelid IN (TABLE ours), confrelid IN (TABLE ours),"
	"  (SELECT CASE relkind WHEN 'r' THEN 'ONLY ' ELSE '' END || oid::regclass FROM pg_class"
	"   WHERE oid = conrelid),"
	"  (SELECT CASE relkind WHEN 'r' THEN 'ONLY ' ELSE '' END || oid::regclass FROM pg_class"
	"   WHERE oid = confrelid),"
	"  confmatchtype = 'f', coalesce(to_jsonb(k) ->> 'conperiod', 'false')::bool, m.*"
	" FROM pg_constraint k, LATERAL (SELECT"
	"   array_agg(format('c.%I', c.attname) ORDER BY n),"
	"   array_agg(quote_ident(p.attname) ORDER BY n),"
	"   array_agg(concat('::' || nullif(format_type(oprleft, -1), format_type(p.atttypid, -1)),"
	"    ' OPERATOR(', oprnamespace::regnamespace, '.', oprname, ') (c.', quote_ident(c.attname),"
	"    ' COLLATE ' || CASE WHEN p.attcollation <> 0 AND c.attcollation NOT IN (0, p.attcollation)"
	"     THEN " COLLATION_NAME_SQL("p.attcollation") " END,"
	"    ')', '::' || nullif(format_type(oprright, -1), format_type(c.atttypid, -1))) ORDER BY n)"
	"  FROM unnest(conkey, confkey, conpfeqop) WITH ORDINALITY u(child, parent, equality, n)"
	"   JOIN pg_attribute c ON (c.attrelid, c.attnum) = (conrelid, child)"
	"   JOIN pg_attribute p ON (p.attrelid, p.attnum) = (confrelid, parent)"
	"   JOIN pg_operator o ON o.oid = equality) m"
	" WHERE contype = 'f' AND convalidated"
	"  AND (conrelid IN (TABLE ours) OR confrelid IN (TABLE ours))"
	"  AND NOT EXISTS (SELECT FROM pg_constraint above WHERE above.oid = k.conparentid"
	"   AND (above.convalidated OR above.conrelid = k.conrelid))"
	" ORDER BY k.oid";

/* clang-format on */

enum
{
	FIELD_LABEL,
	FIELD_FROM_US,
	FIELD_TO_US,
	FIELD_CHILD,
	FIELD_PARENT,
	FIELD_MATCH_FULL,
	FIELD_HAS_PERIOD,
	FIELD_CHILD_COLUMNS,
	FIELD_PARENT_COLUMNS,
	FIELD_COMPARISONS
};

/* A row of that query. */
typedef struct ForeignKey
{
	const char *label; /* for messages */
	bool from_us;	   /* is the repaired table its child? */
	bool to_us;		   /* is the repaired table its parent?  Both may be true. */
	const char *child; /* these two are as they stand after FROM */
	const char *parent;
	bool match_full;
	bool has_period;	  /* is the last column a range that the parent rows must cover? */
	List *child_columns;  /* each qualified by "c." */
	List *parent_columns; /* quoted, and not qualified */
	List *comparisons;	  /* the SQL that follows each of those, to compare it with the child's */
} ForeignKey;

static ForeignKey
read_foreign_key(const PGresult *keys, int row)
{
	return (ForeignKey) {.label = PQgetvalue(keys, row, FIELD_LABEL),
						 .from_us = remote_bool(keys, row, FIELD_FROM_US),
						 .to_us = remote_bool(keys, row, FIELD_TO_US),
						 .child = PQgetvalue(keys, row, FIELD_CHILD),
						 .parent = PQgetvalue(keys, row, FIELD_PARENT),
						 .match_full = remote_bool(keys, row, FIELD_MATCH_FULL),
						 .has_period = remote_bool(keys, row, FIELD_HAS_PERIOD),
						 .child_columns = array_parse(PQgetvalue(keys, row, FIELD_CHILD_COLUMNS)),
						 .parent_columns = array_parse(PQgetvalue(keys, row, FIELD_PARENT_COLUMNS)),
						 .comparisons = array_parse(PQgetvalue(keys, row, FIELD_COMPARISONS))};
}

/*
 * Return the condition that the child row refers to the row with this alias.  If the key has a
 * period, it is enough that the two overlap in it.
 */
static char *
refers_to_sql(const ForeignKey *key, const char *alias)
{
	List *conditions = NIL;
	ListCell *column;
	ListCell *comparison;

	forboth(column, key->parent_columns, comparison, key->comparisons)
		conditions = lappend(conditions, psprintf("%s.%s%s", alias, (char *) lfirst(column),
												  (char *) lfirst(comparison)));
	return join_text(conditions, " AND ");
}

/* Return the condition that the child row violates the key. */
static char *
is_orphan_sql(const ForeignKey *key)
{
	char *columns = join_text(key->child_columns, ", ");
	char *parents = psprintf("FROM %s p WHERE %s", key->parent, refers_to_sql(key, "p"));
	char *lacks_parent;

	if (key->has_period)
		lacks_parent = psprintf("(%s <@ (SELECT range_agg(p.%s) %s)) IS NOT TRUE",
								(char *) llast(key->child_columns),
								(char *) llast(key->parent_columns), parents);
	else
		lacks_parent = psprintf("NOT EXISTS (SELECT %s)", parents);

	/* A row with a null needs no parent.  Under MATCH FULL, that holds only if all are null. */
	return psprintf("%s(%s) %s 0 AND %s", key->match_full ? "num_nonnulls" : "num_nulls", columns,
					key->match_full ? ">" : "=", lacks_parent);
}

/* Return the condition that the table's row "t" is staged to be deleted or updated. */
static char *
is_replaced_sql(const RepairGroup *group, const RepairTable *table)
{
	if (table->key == NULL)
		return psprintf("(t.tableoid, t.ctid) IN (SELECT relation, place FROM %s)",
						group->keyless_deletes);
	return psprintf("EXISTS (SELECT FROM (TABLE %s UNION ALL SELECT %s FROM %s) s WHERE %s)",
					table->staged_deletes, repair_key_columns_sql(table), table->staged_updates,
					repair_same_key_sql(table));
}

/* Return the condition that a row which the repair has written to the table lacks its parent. */
static char *
wrote_orphan_sql(const RepairGroup *group, const RepairTable *table, const ForeignKey *key)
{
	/* OFFSET 0 has each row fetched by its ctid, however large the table is. */
	return psprintf("EXISTS (SELECT FROM %s w, LATERAL (SELECT %s FROM %s c"
					" WHERE c.tableoid = w.relation AND c.ctid = w.place"
					" OFFSET 0) c WHERE w.table_no = %d AND %s)",
					group->written_rows, join_text(sorted_texts(key->child_columns), ", "),
					key->child, table->table_no, is_orphan_sql(key));
}

/*
 * Return the condition that a child has lost its parent by a delete or an update of the table.
 *
 * That needs the referenced values which those rows had before.  So this emits a statement that
 * keeps them in a temporary table, whose name "key_no" makes unique among the table's keys.
 */
static char *
prepare_left_orphan_check(RepairGroup *group, const RepairTable *table, const ForeignKey *key,
						  int key_no)
{
	char *old_values = psprintf("pg_temp.tandem_old_%d_%d", table->table_no, key_no);

	repair_emit(group,
				psprintf("CREATE TEMPORARY TABLE %s ON COMMIT DROP AS SELECT %s FROM %s t WHERE %s;"
						 " ANALYZE %s;",
						 old_values, join_text(sorted_texts(key->parent_columns), ", "),
						 table->target->only, is_replaced_sql(group, table), old_values));
	return psprintf("EXISTS (SELECT FROM %s o JOIN %s c ON %s WHERE %s)", old_values, key->child,
					refers_to_sql(key, "o"), is_orphan_sql(key));
}

/* Append a check for each foreign key that the table's changes could violate. */
static void
append_foreign_key_checks(StringInfo checks, RepairGroup *group, const RepairTable *table)
{
	const TableInfo *target = table->target;
	PGresult *keys = remote_query(group->target, foreign_keys_sql, 1, int_text(target->oid));

	for (int row = 0; row < PQntuples(keys); row++)
	{
		ForeignKey key = read_foreign_key(keys, row);
		List *violations = NIL;
		char *check;

		if (key.from_us && table->inserted + table->updated > 0)
			violations = lappend(violations, wrote_orphan_sql(group, table, &key));
		if (key.to_us && table->deleted + table->updated > 0)
			violations = lappend(violations, prepare_left_orphan_check(group, table, &key, row));
		if (violations == NIL)
			continue;
		check = repair_raise_if_sql(
			join_text(violations, "\n  OR "), "23503", target,
			psprintf("the repair of table %s would violate %s", target->name, key.label),
			"Compare and repair the tables at both ends of the key together.");
		appendStringInfoString(checks, check);
	}
}

/* Append a check, for each deferrable key of the table, that no written row conflicts under it. */
static void
append_deferrable_key_checks(StringInfo checks, RepairGroup *group, const RepairTable *table)
{
	ListCell *cell;

	foreach(cell, deferrable_keys(group->target, list_make1_oid(table->target->oid)))
	{
		const DeferrableKey *key = lfirst(cell);
		char *check;

		/* In a partitioned table a ctid may also match in other partitions, which is harmless. */
		appendStringInfo(checks,
						 " EXECUTE %s INTO conflict\n"
						 "  USING ARRAY(SELECT place FROM %s WHERE table_no = %d);\n",
						 sql_literal(key->among_some_sql), group->written_rows, table->table_no);
		check = repair_raise_if_sql("conflict IS NOT NULL", unpack_sql_state(key->sqlstate),
									table->target, key->message,
									"Compare again, or drop the constraint there.");
		appendStringInfoString(checks, check);
	}
}

/*
 * Emit what must precede a table's changes, and return the PL/pgSQL that checks its constraints
 * after them.  That is empty unless we have the replica role.  It is to run under the pinned
 * settings, and may use the text variable "conflict".
 */
char *
repair_prepare_constraint_checks(RepairGroup *group, const RepairTable *table)
{
	StringInfoData checks;

	initStringInfo(&checks);
	if (!group->target->replica_role)
		return checks.data;
	if (!group->is_resync)
		append_foreign_key_checks(&checks, group, table);
	if (table->inserted + table->updated > 0)
		append_deferrable_key_checks(&checks, group, table);
	return checks.data;
}

/*-------------------------------------------------------------------------
 * mend_constraints.c
 *	  Check the constraints that a repair under the replica role would get past.
 *
 * Foreign keys and deferrable keys are enforced by triggers, which do not fire for a
 * replica.  So the block that changes the tables goes on to look for violations: among
 * the rows that it wrote, and among those that referred to the rows that it replaced.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/sorted.h"
#include "base/text.h"
#include "compare/mend.h"
#include "node/deferrable.h"

/*
 * The valid foreign keys from and to table $1, its ancestors and its partitions.  A
 * key that a partition inherits is covered by its parent's.
 *
 * Each pair of columns is compared as the key's own triggers do it: by its operator, on
 * that operator's types, under the referenced column's collation.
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
	"     THEN p.attcollation::regcollation END,"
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

typedef struct ForeignKey
{
	const char *child; /* these two are as in FROM */
	const char *parent;
	bool match_full;
	bool has_period;	  /* is the last column a range that the parents must cover? */
	List *child_columns;  /* each of the row c */
	List *parent_columns; /* quoted */
	List *comparisons;	  /* what follows each of those, to compare it with the child's */
} ForeignKey;

/* That the child row c refers to the row with this alias, or overlaps it in its period. */
static char *
refers_to(const ForeignKey *key, const char *alias)
{
	List *conditions = NIL;
	ListCell *column;
	ListCell *comparison;

	forboth(column, key->parent_columns, comparison, key->comparisons)
		conditions = lappend(conditions, psprintf("%s.%s%s", alias, (char *) lfirst(column),
												  (char *) lfirst(comparison)));
	return join_text(conditions, " AND ");
}

/* That the child row c violates the key. */
static char *
is_orphan(const ForeignKey *key)
{
	char *columns = join_text(key->child_columns, ", ");
	char *parents = psprintf("FROM %s p WHERE %s", key->parent, refers_to(key, "p"));
	char *lacks_parent;

	if (key->has_period)
		lacks_parent = psprintf("(%s <@ (SELECT range_agg(p.%s) %s)) IS NOT TRUE",
								(char *) llast(key->child_columns),
								(char *) llast(key->parent_columns), parents);
	else
		lacks_parent = psprintf("NOT EXISTS (SELECT %s)", parents);

	/* A null finds no parent, which under MATCH FULL is excused only if all are null. */
	return psprintf("%s(%s) %s 0 AND %s", key->match_full ? "num_nonnulls" : "num_nulls", columns,
					key->match_full ? ">" : "=", lacks_parent);
}

/* Keep the values that children may refer to, of the rows that are to be deleted or updated. */
static void
keep_old_values(Mender *mender, const MendTable *table, const ForeignKey *key, const char *name)
{
	mender_emit(mender,
				psprintf("CREATE TEMPORARY TABLE %s ON COMMIT DROP AS SELECT %s FROM %s t WHERE %s;"
						 " ANALYZE %s;",
						 name, join_text(sorted_texts(key->parent_columns), ", "),
						 mend_target(table)->only, mend_is_replaced_sql(mender, table), name));
}

static void
append_orphan_checks(StringInfo checks, Mender *mender, const MendTable *table)
{
	const TableInfo *target = mend_target(table);
	PGresult *keys = remote_query(mender->target, foreign_keys_sql, 1, int_text(target->oid));

	for (int row = 0; row < PQntuples(keys); row++)
	{
		ForeignKey key = {PQgetvalue(keys, row, FIELD_CHILD),
						  PQgetvalue(keys, row, FIELD_PARENT),
						  remote_bool(keys, row, FIELD_MATCH_FULL),
						  remote_bool(keys, row, FIELD_HAS_PERIOD),
						  array_parse(PQgetvalue(keys, row, FIELD_CHILD_COLUMNS)),
						  array_parse(PQgetvalue(keys, row, FIELD_PARENT_COLUMNS)),
						  array_parse(PQgetvalue(keys, row, FIELD_COMPARISONS))};
		List *orphans = NIL;

		/* OFFSET 0 has each row fetched by its place, however large the table. */
		if (remote_bool(keys, row, FIELD_FROM_US) && table->inserted + table->updated > 0)
			orphans = lappend(orphans,
							  psprintf("EXISTS (SELECT FROM %s w, LATERAL (SELECT %s FROM %s c"
									   " WHERE c.tableoid = w.relation AND c.ctid = w.place"
									   " OFFSET 0) c WHERE w.table_no = %d AND %s)",
									   mender->written,
									   join_text(sorted_texts(key.child_columns), ", "),
									   key.child, table->table_no, is_orphan(&key)));
		if (remote_bool(keys, row, FIELD_TO_US) && table->deleted + table->updated > 0)
		{
			char *old = psprintf("pg_temp.tandem_old_%d_%d", table->table_no, row);

			keep_old_values(mender, table, &key, old);
			orphans = lappend(orphans,
							  psprintf("EXISTS (SELECT FROM %s o JOIN %s c ON %s WHERE %s)",
									   old, key.child, refers_to(&key, "o"), is_orphan(&key)));
		}
		if (orphans != NIL)
			appendStringInfoString(
				checks,
				mend_raise_sql(join_text(orphans, "\n  OR "), "23503", target,
							   psprintf("the repair of table %s would violate %s", target->name,
										PQgetvalue(keys, row, FIELD_LABEL)),
							   "Compare and repair the tables at both ends of the key together."));
	}
}

static void
append_deferrable_checks(StringInfo checks, Mender *mender, const MendTable *table)
{
	const TableInfo *target = mend_target(table);
	ListCell *cell;

	foreach(cell, deferrable_keys(mender->target, list_make1_oid(target->oid)))
	{
		const DeferrableKey *key = lfirst(cell);

		/* In a partitioned table a place may be another partition's too, which does no harm. */
		appendStringInfo(checks,
						 " EXECUTE %s INTO conflict\n"
						 "  USING ARRAY(SELECT place FROM %s WHERE table_no = %d);\n",
						 sql_literal(key->among_some_sql), mender->written, table->table_no);
		appendStringInfoString(
			checks, mend_raise_sql("conflict IS NOT NULL", unpack_sql_state(key->sqlstate), target,
								   key->message, "Compare again, or drop the constraint there."));
	}
}

/*
 * Emit what must precede a table's changes, and return the PL/pgSQL that checks them.
 * It runs under the pinned settings, and may use the text variable "conflict".
 */
char *
mend_constraint_checks(Mender *mender, const MendTable *table)
{
	StringInfoData checks;

	initStringInfo(&checks);
	if (!mender->target->replica_role)
		return checks.data;
	if (mender->is_repair)
		append_orphan_checks(&checks, mender, table);
	if (table->inserted + table->updated > 0)
		append_deferrable_checks(&checks, mender, table);
	return checks.data;
}

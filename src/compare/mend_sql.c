/*-------------------------------------------------------------------------
 * mend_sql.c
 *	  The statements that apply a repair from its staging tables.
 *
 * All changes to a group of tables are one statement.  Foreign keys are checked
 * at a statement's end, so no order of tables is needed, and cycles are no matter.
 *
 * Where session_replication_role can be set, no foreign key acts or objects, so we
 * look for orphans ourselves.  Where it cannot, or a key's triggers are enabled
 * for replicas, one could cascade; that shows in the transaction's statistics, and
 * undoes the repair.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_class.h"

#include "base/text.h"
#include "compare/mend.h"

#define TEMPORARY "CREATE TEMPORARY TABLE %s ON COMMIT DROP AS SELECT %s FROM %s LIMIT 0;"

/* The valid foreign keys from and to a table, with conditions between a parent p, a child c and old values o. */
static const char foreign_keys_sql[] =
	"WITH ours AS (SELECT $1::oid AS oid UNION SELECT relid FROM pg_partition_ancestors($1::oid))"
	" SELECT format('foreign key %I of table %s', conname, conrelid::regclass),"
	"  conrelid IN (TABLE ours), confrelid IN (TABLE ours),"
	"  (SELECT CASE relkind WHEN 'r' THEN 'ONLY ' ELSE '' END || oid::regclass FROM pg_class WHERE oid = conrelid),"
	"  (SELECT CASE relkind WHEN 'r' THEN 'ONLY ' ELSE '' END || oid::regclass FROM pg_class WHERE oid = confrelid), m.*"
	" FROM pg_constraint, LATERAL (SELECT string_agg(format('c.%I', c.attname), ', '), string_agg(DISTINCT quote_ident(p.attname), ', '),"
	"   string_agg(format('p.%I OPERATOR(%s.%s) c.%I', p.attname, f.oprnamespace::regnamespace, f.oprname, c.attname), ' AND '),"
	"   string_agg(format('o.%I OPERATOR(%s.%s) c.%I', p.attname, f.oprnamespace::regnamespace, f.oprname, c.attname), ' AND '),"
	"   string_agg(format('p.%I OPERATOR(%s.%s) o.%1$I', p.attname, s.oprnamespace::regnamespace, s.oprname), ' AND ')"
	"  FROM unnest(conkey, confkey, conpfeqop, conppeqop) k(child, parent, mixed, same)"
	"   JOIN pg_attribute c ON (c.attrelid, c.attnum) = (conrelid, child)"
	"   JOIN pg_attribute p ON (p.attrelid, p.attnum) = (confrelid, parent)"
	"   JOIN pg_operator f ON f.oid = mixed JOIN pg_operator s ON s.oid = same) m"
	" WHERE contype = 'f' AND convalidated AND conparentid = 0 AND (conrelid IN (TABLE ours) OR confrelid IN (TABLE ours))";

enum
{
	FK_LABEL,
	FK_FROM_US,
	FK_TO_US,
	FK_CHILD,
	FK_PARENT,
	FK_CHILD_COLUMNS,
	FK_PARENT_COLUMNS,
	FK_PARENT_IS_CHILDS,
	FK_OLD_IS_CHILDS,
	FK_PARENT_IS_OLD
};

/* The leaves of some tables and of those that a foreign key would change along; NULL if there are none such. */
static const char cascades_sql[] =
	"WITH ours AS (SELECT coalesce(relid::oid, w.oid) AS oid FROM unnest($1::oid[]) w(oid) LEFT JOIN pg_partition_tree(w.oid) ON true),"
	" children AS (SELECT conrelid AS oid FROM pg_constraint k WHERE contype = 'f' AND confrelid IN (TABLE ours)"
	"  AND (confdeltype IN ('c', 'n', 'd') OR confupdtype IN ('c', 'n', 'd'))"
	"  AND (NOT $2::bool OR EXISTS (SELECT FROM pg_trigger WHERE tgconstraint = k.oid AND tgenabled IN ('A', 'R'))))"
	" SELECT array_agg(DISTINCT coalesce(relid, t.oid::regclass)) FROM (TABLE ours UNION TABLE children) t"
	"  LEFT JOIN LATERAL pg_partition_tree(t.oid) ON true WHERE EXISTS (TABLE children)";

static const TableInfo *
target_of(const MendTable *table)
{
	return table->comparison->pair->target;
}

static char *
all_columns(const MendTable *table)
{
	return column_list(table_all_columns(table->comparison->pair->source));
}

static char *
key_columns(const MendTable *table)
{
	return column_list(table_key_columns(table->comparison->pair->source));
}

char *
mend_staging_sql(const MendTable *table)
{
	const char *only = target_of(table)->only;

	return psprintf(TEMPORARY "\n" TEMPORARY "\n" TEMPORARY,
					table->gone, table->key != NULL ? key_columns(table) : "''::bytea AS fingerprint, 0::bigint AS copies", only,
					table->changed, all_columns(table), only, table->fresh, all_columns(table), only);
}

/* That the table's row t has the key of the staged row s. */
static char *
same_key(const MendTable *table)
{
	List *conditions = NIL;

	for (int i = 0; i < table->key->ncolumns; i++)
	{
		const OrderColumn *column = &table->key->columns[i];

		conditions = lappend(conditions, psprintf("t.%s %s s.%s", column->sql, column->operators[KEY_EQUAL], column->sql));
	}
	return join_text(conditions, " AND ");
}

/* Have some changed rows deleted and inserted instead. */
static char *
replace_instead(const MendTable *table, const char *condition)
{
	return psprintf("WITH moved AS (DELETE FROM %s s%s RETURNING s.*), keys AS (INSERT INTO %s SELECT %s FROM moved)"
					" INSERT INTO %s TABLE moved;",
					table->changed, condition, table->gone, key_columns(table), table->fresh);
}

/* No UPDATE can set a column that is GENERATED ALWAYS AS IDENTITY. */
static void
replace_changed_identities(Mender *mender, const MendTable *table)
{
	List *differs = NIL;
	ListCell *cell;

	foreach(cell, table_all_columns(target_of(table)))
	{
		TableColumn *column = lfirst(cell);

		if (column->identity_always && table_column(table->comparison->pair->source, column->name) != NULL)
			differs = lappend(differs, psprintf("t.%s <> s.%s", column->sql, column->sql));
	}
	if (differs != NIL && table->updated > 0)
		mender_emit(mender, replace_instead(table, psprintf(" USING %s t WHERE %s AND (%s)", target_of(table)->only,
															same_key(table), join_text(differs, " OR "))));
}

static char *
delete_sql(const MendTable *table)
{
	const TableInfo *target = target_of(table);

	if (table->key != NULL)
		return psprintf("DELETE FROM %s t USING %s s WHERE %s RETURNING 1", target->only, table->gone, same_key(table));
	return psprintf("DELETE FROM %s t USING (SELECT relation, place, copies, row_number() OVER (PARTITION BY fingerprint) AS copy"
					" FROM (SELECT tableoid, ctid, " FINGERPRINT " FROM %s%s) r(relation, place, fingerprint) JOIN %s USING (fingerprint)"
					" WHERE EXISTS (TABLE %s)) s WHERE t.ctid = s.place AND t.tableoid = s.relation AND s.copy <= s.copies RETURNING 1",
					target->only, all_columns(table), target->only, table_where(target, NULL), table->gone, table->gone);
}

/* NULL if there is nothing that an UPDATE could set. */
static char *
update_sql(const MendTable *table, const char *after)
{
	List *assignments = NIL;
	ListCell *cell;

	foreach(cell, pair_written_columns(table->comparison->pair))
	{
		const TableColumn *column = table_column(target_of(table), ((TableColumn *) lfirst(cell))->name);

		if (!column->identity_always)
			assignments = lappend(assignments, psprintf("%s = s.%s", column->sql, column->sql));
	}
	if (assignments == NIL || table->updated == 0)
		return NULL;
	return psprintf("UPDATE %s t SET %s FROM %s s WHERE %s AND %s RETURNING 1", target_of(table)->only,
					join_text(assignments, ", "), table->changed, same_key(table), after);
}

static char *
insert_sql(const MendTable *table, const char *after)
{
	List *columns = pair_written_columns(table->comparison->pair);

	return psprintf("INSERT INTO %s%s OVERRIDING SYSTEM VALUE SELECT %s FROM %s WHERE %s RETURNING 1", target_of(table)->sql,
					columns != NIL ? psprintf(" (%s)", column_list(columns)) : "", column_list(columns), table->fresh, after);
}

/*
 * The one statement.  Within a table, each part reads the one before it, which
 * makes deletes come first and inserts last.  It sets "complete" if each part
 * found its rows, and "touched" to the rows that it deleted or updated.
 */
static char *
changes_sql(List *tables)
{
	List *parts = NIL;
	List *checks = NIL;
	List *touched = NIL;
	ListCell *cell;

	foreach(cell, tables)
	{
		MendTable *table = lfirst(cell);
		char *count = psprintf("(SELECT count(*) FROM deleted_%d)", table->table_no);
		char *update = update_sql(table, psprintf("%s >= 0", count));

		parts = lappend(parts, psprintf("deleted_%d AS (%s)", table->table_no, delete_sql(table)));
		checks = lappend(checks, psprintf("%s = (SELECT %s FROM %s)", count, table->key ? "count(*)" : "coalesce(sum(copies), 0)", table->gone));
		touched = lappend(touched, count);
		if (update != NULL)
		{
			count = psprintf("(SELECT count(*) FROM updated_%d)", table->table_no);
			parts = lappend(parts, psprintf("updated_%d AS (%s)", table->table_no, update));
			checks = lappend(checks, psprintf("%s = (SELECT count(*) FROM %s)", count, table->changed));
			touched = lappend(touched, count);
		}
		parts = lappend(parts, psprintf("inserted_%d AS (%s)", table->table_no,
										insert_sql(table, psprintf("(SELECT count(*) FROM deleted_%d) + %s >= 0", table->table_no, count))));
		checks = lappend(checks, psprintf("(SELECT count(*) FROM inserted_%d) = (SELECT count(*) FROM %s)", table->table_no, table->fresh));
	}
	return psprintf("WITH\n    %s\n   SELECT %s,\n    %s INTO complete, touched;", join_text(parts, ",\n    "),
					join_text(checks, "\n    AND "), join_text(touched, " + "));
}

static char *
raise_sql(const char *condition, const char *sqlstate, const char *message, const char *hint)
{
	return psprintf(" IF %s THEN\n  RAISE USING ERRCODE = '%s', MESSAGE = %s, HINT = %s;\n END IF;\n",
					condition, sqlstate, sql_literal(message), sql_literal(hint));
}

/* Keep the values that others may refer to, and return the checks for afterwards. */
static char *
prepare_orphan_checks(Mender *mender, const MendTable *table)
{
	const TableInfo *target = target_of(table);
	PGresult *keys = remote_query(mender->target, foreign_keys_sql, 1, int_text(target->oid));
	StringInfoData checks;

	initStringInfo(&checks);
	for (int row = 0; row < PQntuples(keys); row++)
	{
#define FK(field) PQgetvalue(keys, row, field)
		char *old = psprintf("pg_temp.tandem_old_%d_%d", table->table_no, row);
		List *orphans = NIL;

		if (remote_bool(keys, row, FK_FROM_US))
			orphans = lappend(orphans, psprintf("EXISTS (SELECT FROM (TABLE %s UNION ALL TABLE %s) c WHERE num_nulls(%s) = 0"
												" AND NOT EXISTS (SELECT FROM %s p WHERE %s))",
												table->fresh, table->changed, FK(FK_CHILD_COLUMNS), FK(FK_PARENT), FK(FK_PARENT_IS_CHILDS)));
		if (remote_bool(keys, row, FK_TO_US) && table->deleted + table->updated > 0)
		{
			mender_emit(mender, psprintf("CREATE TEMPORARY TABLE %s ON COMMIT DROP AS SELECT %s FROM %s t%s;", old, FK(FK_PARENT_COLUMNS), target->only,
										 table->key == NULL ? ""
															: psprintf(" WHERE EXISTS (SELECT FROM (TABLE %s UNION ALL SELECT %s FROM %s) s WHERE %s)",
																	   table->gone, key_columns(table), table->changed, same_key(table))));
			orphans = lappend(orphans, psprintf("EXISTS (SELECT FROM %s o JOIN %s c ON %s WHERE NOT EXISTS (SELECT FROM %s p WHERE %s))",
												old, FK(FK_CHILD), FK(FK_OLD_IS_CHILDS), FK(FK_PARENT), FK(FK_PARENT_IS_OLD)));
		}
		if (orphans != NIL)
			appendStringInfoString(&checks, raise_sql(join_text(orphans, "\n  OR "), "23503",
													  psprintf("the repair of table %s would violate %s", target->name, FK(FK_LABEL)),
													  "Compare and repair the tables at both ends of the key together."));
#undef FK
	}
	return checks.data;
}

/* An expression for the rows deleted and updated so far wherever a cascade would show; NULL if none can. */
static char *
cascade_meter(Mender *mender, List *tables)
{
	List *targets = NIL;
	char *watched;
	ListCell *cell;

	foreach(cell, tables)
		targets = lappend(targets, unconstify(TableInfo *, target_of(lfirst(cell))));
	watched = remote_text(remote_query(mender->target, cascades_sql, 2, tables_oid_array(targets), bool_text(mender->target->replica_role)), 0, 0);
	if (watched == NULL)
		return NULL;
	return psprintf("(SELECT sum(pg_stat_get_xact_tuples_deleted(t) + pg_stat_get_xact_tuples_updated(t)) FROM unnest(%s::regclass[]) t)",
					sql_literal(watched));
}

/* Values that trade places cannot be updated in any order; the table that says so is tried the other way. */
static void
append_second_try(StringInfo block, List *tables)
{
	ListCell *cell;

	appendStringInfoString(block, "  EXCEPTION WHEN unique_violation OR exclusion_violation THEN\n"
								  "   GET STACKED DIAGNOSTICS refusing = TABLE_NAME;\n");
	foreach(cell, tables)
	{
		MendTable *table = lfirst(cell);
		const TableInfo *target = target_of(table);

		if (table->updated > 0)
			appendStringInfo(block, "   IF refusing = %s THEN\n    %s\n    CONTINUE WHEN FOUND;\n   END IF;\n",
							 target->relkind == RELKIND_RELATION ? sql_literal(target->relname) : "refusing", replace_instead(table, ""));
	}
	appendStringInfoString(block, "   RAISE;\n");
}

/* Dollar quotes keep a script readable; the tag must not occur in the text. */
static char *
dollar_quoted(const char *text)
{
	char *tag = "$repair$";

	for (int n = 1; strstr(text, tag) != NULL; n++)
		tag = psprintf("$repair%d$", n);
	return psprintf("%s\n%s%s", tag, text, tag);
}

/* Emit what must come first, and return the statement that changes the tables. */
char *
mend_prepare_changes(Mender *mender, List *tables)
{
	char *meter = cascade_meter(mender, tables);
	const char *name = target_of(linitial(tables))->name;
	StringInfoData orphan_checks;
	StringInfoData block;
	ListCell *cell;

	initStringInfo(&orphan_checks);
	foreach(cell, tables)
	{
		MendTable *table = lfirst(cell);

		replace_changed_identities(mender, table);
		mender_emit(mender, psprintf("ANALYZE %s, %s, %s;", table->gone, table->changed, table->fresh));
		if (mender->target->replica_role && mender->check_foreign_keys)
			appendStringInfoString(&orphan_checks, prepare_orphan_checks(mender, table));
	}

	initStringInfo(&block);
	appendStringInfoString(&block, "#variable_conflict use_column\n"
								   "DECLARE complete boolean; touched numeric; earlier numeric; refusing text;\n"
								   "BEGIN\n LOOP\n  BEGIN\n");
	if (meter != NULL)
		appendStringInfo(&block, "   earlier := %s;\n", meter);
	appendStringInfo(&block, "   %s\n   EXIT;\n", changes_sql(tables));
	append_second_try(&block, tables);
	appendStringInfoString(&block, "  END;\n END LOOP;\n");

	appendStringInfoString(&block, raise_sql("NOT complete", "55000",
											 psprintf("rows of table %s, or of one tied to it, did not change as the repair meant them to", name),
											 "They changed since the repair was made, or a trigger skipped them. Compare again."));
	if (meter != NULL)
		appendStringInfoString(&block, raise_sql(psprintf("%s <> earlier + touched", meter), "2BP01",
												 psprintf("the repair of table %s, or of one tied to it, would cascade to other rows", name),
												 "Repair the referring tables along with it, or let the role set session_replication_role."));
	appendStringInfo(&block, "%sEND ", orphan_checks.data);
	return psprintf("DO %s;", dollar_quoted(block.data));
}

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
 *
 * That statement runs under the target's own settings, for the sake of its checks, defaults
 * and triggers.  So it prints no value, and its functions and operators either have their
 * schema or fit their arguments exactly.  All else runs under the pinned settings.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_class.h"

#include "base/text.h"
#include "compare/mend.h"
#include "node/default_settings.h"

#define TEMPORARY "CREATE TEMPORARY TABLE %s ON COMMIT DROP AS SELECT %s FROM %s LIMIT 0;"
#define PLACES "CREATE TEMPORARY TABLE %s (table_no int, relation oid, place tid) ON COMMIT DROP;"

/* The leaves of some tables and of those that a foreign key would change along; NULL if there are none such. */
static const char cascades_sql[] =
	"WITH ours AS (SELECT coalesce(relid::oid, w.oid) AS oid FROM unnest($1::oid[]) w(oid) LEFT JOIN pg_partition_tree(w.oid) ON true),"
	" children AS (SELECT conrelid AS oid FROM pg_constraint k WHERE contype = 'f' AND confrelid IN (TABLE ours)"
	"  AND (confdeltype IN ('c', 'n', 'd') OR confupdtype IN ('c', 'n', 'd'))"
	"  AND (NOT $2::bool OR EXISTS (SELECT FROM pg_trigger WHERE tgconstraint = k.oid AND tgenabled IN ('A', 'R'))))"
	" SELECT array_agg(DISTINCT coalesce(relid, t.oid::regclass)) FROM (TABLE ours UNION TABLE children) t"
	"  LEFT JOIN LATERAL pg_partition_tree(t.oid) ON true WHERE EXISTS (TABLE children)";

/* Dollar quotes keep a script readable; the tag must not occur in the text. */
static char *
dollar_quoted(const char *text)
{
	char *tag = "$repair$";

	for (int n = 1; strstr(text, tag) != NULL; n++)
		tag = psprintf("$repair%d$", n);
	return psprintf("%s\n%s%s", tag, text, tag);
}

static char *
all_columns(const MendTable *table)
{
	return column_list_sql(table_all_columns(table->comparison->pair->source));
}

static char *
key_columns(const MendTable *table)
{
	return column_list_sql(table_key_columns(table->comparison->pair->source));
}

char *
mend_staging_sql(const MendTable *table)
{
	const char *only = mend_target(table)->only;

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
		const char *equal = column->operators[KEY_EQUAL];

		if (strncmp(equal, "OPERATOR(", strlen("OPERATOR(")) != 0)
			equal = psprintf("OPERATOR(pg_catalog.%s)", equal);
		conditions = lappend(conditions, psprintf("t.%s %s s.%s", column->sql, equal, column->sql));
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

	foreach(cell, table_all_columns(mend_target(table)))
	{
		TableColumn *column = lfirst(cell);

		if (column->identity_always && table_column(table->comparison->pair->source, column->name) != NULL)
			differs = lappend(differs, psprintf("t.%s <> s.%s", column->sql, column->sql));
	}
	if (differs != NIL && table->updated > 0)
		mender_emit(mender, replace_instead(table, psprintf(" USING %s t WHERE %s AND (%s)", mend_target(table)->only,
															same_key(table), join_text(differs, " OR "))));
}

/* That the table's row t is to be deleted or updated. */
char *
mend_is_replaced_sql(const Mender *mender, const MendTable *table)
{
	if (table->key == NULL)
		return psprintf("(t.tableoid, t.ctid) IN (SELECT relation, place FROM %s)", mender->doomed);
	return psprintf("EXISTS (SELECT FROM (TABLE %s UNION ALL SELECT %s FROM %s) s WHERE %s)",
					table->gone, key_columns(table), table->changed, same_key(table));
}

/* Without a key, the rows to delete are found by their text, and so ahead of the one statement. */
static void
find_doomed_rows(Mender *mender, const MendTable *table)
{
	const TableInfo *target = mend_target(table);

	if (table->key != NULL || table->deleted == 0)
		return;
	mender_emit(mender,
				psprintf("INSERT INTO %s SELECT %d, relation, place FROM (SELECT relation, place,"
						 " copies, row_number() OVER (PARTITION BY fingerprint) AS copy"
						 " FROM (SELECT tableoid, ctid, " FINGERPRINT " FROM %s%s)"
						 " r(relation, place, fingerprint) JOIN %s USING (fingerprint)) s"
						 " WHERE copy <= copies; ANALYZE %s;",
						 mender->doomed, table->table_no, all_columns(table), target->only,
						 table_where_sql(target, NULL), table->gone, mender->doomed));
}

/*
 * Without a key, nothing would refuse the rows of a script that is run twice.  So it goes by
 * how many copies of them the table has now, and fails if there are more by then.
 */
static void
refuse_second_run(Mender *mender, const MendTable *table)
{
	const TableInfo *target = mend_target(table);
	char *fingerprint = psprintf(FINGERPRINT, all_columns(table));
	char *more;

	if (mender->script == NULL || table->key != NULL || table->inserted == 0)
		return;
	more = psprintf("(SELECT count(*) FROM %s%s) > " INT64_FORMAT, target->only,
					table_where_sql(target, psprintf("%s IN (SELECT %s FROM %s)", fingerprint, fingerprint,
													 table->fresh)),
					table->present);
	more = mend_raise_sql(more, "55000", target,
						  psprintf("table %s already has rows that the repair would insert", target->name),
						  "The script may have been run before. Compare again.");
	mender_emit(mender, psprintf("DO %s;", dollar_quoted(psprintf("BEGIN\n%sEND ", more))));
}

static char *
delete_sql(const Mender *mender, const MendTable *table)
{
	const TableInfo *target = mend_target(table);

	if (table->key != NULL)
		return psprintf("DELETE FROM %s t USING %s s WHERE %s RETURNING 1", target->only, table->gone, same_key(table));
	return psprintf("DELETE FROM %s t USING %s s"
					" WHERE s.table_no = %d AND t.ctid = s.place AND t.tableoid = s.relation RETURNING 1",
					target->only, mender->doomed, table->table_no);
}

/* NULL if there is nothing that an UPDATE could set. */
static char *
update_sql(const MendTable *table, const char *after)
{
	List *assignments = NIL;
	ListCell *cell;

	foreach(cell, pair_written_columns(table->comparison->pair))
	{
		const TableColumn *column = table_column(mend_target(table), ((TableColumn *) lfirst(cell))->name);

		if (!column->identity_always)
			assignments = lappend(assignments, psprintf("%s = s.%s", column->sql, column->sql));
	}
	if (assignments == NIL || table->updated == 0)
		return NULL;
	return psprintf("UPDATE %s t SET %s FROM %s s WHERE %s AND %s RETURNING t.tableoid, t.ctid", mend_target(table)->only,
					join_text(assignments, ", "), table->changed, same_key(table), after);
}

static char *
insert_sql(const MendTable *table, const char *after)
{
	List *columns = pair_written_columns(table->comparison->pair);

	return psprintf("INSERT INTO %s%s OVERRIDING SYSTEM VALUE SELECT %s FROM %s WHERE %s RETURNING tableoid, ctid", mend_target(table)->sql,
					columns != NIL ? psprintf(" (%s)", column_list_sql(columns)) : "", column_list_sql(columns), table->fresh, after);
}

/*
 * The one statement.  Within a table, each part reads the one before it, which
 * makes deletes come first and inserts last.  It sets "complete" if each part
 * found its rows, and "touched" to the rows that it deleted or updated.  It notes
 * the places of the rows that it writes.
 */
static char *
changes_sql(const Mender *mender, List *tables)
{
	List *written = NIL;
	List *parts = NIL;
	List *checks = NIL;
	List *touched = NIL;
	ListCell *cell;

	foreach(cell, tables)
	{
		MendTable *table = lfirst(cell);
		char *count = psprintf("(SELECT count(*) FROM deleted_%d)", table->table_no);
		char *update = update_sql(table, psprintf("%s >= 0", count));

		parts = lappend(parts, psprintf("deleted_%d AS (%s)", table->table_no, delete_sql(mender, table)));
		checks = lappend(checks, psprintf("%s = (SELECT %s FROM %s)", count, table->key ? "count(*)" : "coalesce(sum(copies), 0)::bigint", table->gone));
		touched = lappend(touched, count);
		if (update != NULL)
		{
			count = psprintf("(SELECT count(*) FROM updated_%d)", table->table_no);
			parts = lappend(parts, psprintf("updated_%d AS (%s)", table->table_no, update));
			checks = lappend(checks, psprintf("%s = (SELECT count(*) FROM %s)", count, table->changed));
			touched = lappend(touched, count);
			written = lappend(written, psprintf("SELECT %d, * FROM updated_%d", table->table_no, table->table_no));
		}
		parts = lappend(parts, psprintf("inserted_%d AS (%s)", table->table_no,
										insert_sql(table, psprintf("(SELECT count(*) FROM deleted_%d) + %s >= 0", table->table_no, count))));
		checks = lappend(checks, psprintf("(SELECT count(*) FROM inserted_%d) = (SELECT count(*) FROM %s)", table->table_no, table->fresh));
		written = lappend(written, psprintf("SELECT %d, * FROM inserted_%d", table->table_no, table->table_no));
	}
	parts = lappend(parts, psprintf("written AS (INSERT INTO %s %s)", mender->written,
									join_text(written, "\n     UNION ALL ")));
	return psprintf("WITH\n    %s\n   SELECT %s,\n    %s INTO complete, touched;", join_text(parts, ",\n    "),
					join_text(checks, "\n    AND "), join_text(touched, " + "));
}

/* PL/pgSQL that fails on a condition, for which it blames a table unless that is NULL. */
char *
mend_raise_sql(const char *condition, const char *sqlstate, const TableInfo *table,
			   const char *message, const char *hint)
{
	char *blame = table == NULL ? ""
								: psprintf(", SCHEMA = %s, TABLE = %s", sql_literal(table->schema),
										   sql_literal(table->relname));

	return psprintf(" IF %s THEN\n  RAISE USING ERRCODE = '%s', MESSAGE = %s, HINT = %s%s;\n END IF;\n",
					condition, sqlstate, sql_literal(message), sql_literal(hint), blame);
}

/* An expression for the rows deleted and updated so far wherever a cascade would show; NULL if none can. */
static char *
cascade_meter(Mender *mender, List *tables)
{
	List *targets = NIL;
	char *watched;
	ListCell *cell;

	foreach(cell, tables)
		targets = lappend(targets, unconstify(TableInfo *, mend_target((MendTable *) lfirst(cell))));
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
		const TableInfo *target = mend_target(table);

		if (table->updated > 0)
			appendStringInfo(block, "   IF refusing = %s THEN\n    %s\n    CONTINUE WHEN FOUND;\n   END IF;\n",
							 target->relkind == RELKIND_RELATION ? sql_literal(target->relname) : "refusing", replace_instead(table, ""));
	}
	appendStringInfoString(block, "   RAISE;\n");
}

/* Emit what must come first, and return the statement that changes the tables. */
char *
mend_prepare_changes(Mender *mender, List *tables)
{
	char *meter = cascade_meter(mender, tables);
	const MendTable *first = linitial(tables);
	const char *name = mend_target(first)->name;
	char *own = default_settings_sql(mender->target, KEEP_INPUT | KEEP_ROW_SECURITY);
	List *checks = NIL;
	List *moves = NIL;
	StringInfoData block;
	ListCell *cell;

	mender->doomed = psprintf("pg_temp.tandem_doomed_%d", first->table_no);
	mender->written = psprintf("pg_temp.tandem_written_%d", first->table_no);
	mender_emit(mender, psprintf(PLACES "\n" PLACES, mender->doomed, mender->written));
	foreach(cell, tables)
	{
		MendTable *table = lfirst(cell);

		mender->culprit = table->table_no;
		replace_changed_identities(mender, table);
		mender_emit(mender, psprintf("ANALYZE %s, %s, %s;", table->gone, table->changed, table->fresh));
		find_doomed_rows(mender, table);
		refuse_second_run(mender, table);
		checks = lappend(checks, mend_constraint_checks(mender, table));
		if (mender->is_repair)
			moves = lappend(moves, mend_sequence_moves(mender, table));
	}
	mender->culprit = 0;

	initStringInfo(&block);
	appendStringInfoString(&block, "#variable_conflict use_column\n"
								   "DECLARE complete boolean; touched numeric; earlier numeric; refusing text;\n"
								   " conflict text; steps numeric; goal numeric;\n"
								   "BEGIN\n LOOP\n  BEGIN\n");
	if (meter != NULL)
		appendStringInfo(&block, "   earlier := %s;\n", meter);

	/* An exception undoes the settings too.  Deferred triggers are to fire under them. */
	appendStringInfo(&block, "   EXECUTE %s;\n   %s\n   SET CONSTRAINTS ALL IMMEDIATE;\n", sql_literal(own),
					 changes_sql(mender, tables));
	appendStringInfo(&block, "   EXECUTE %s;\n   EXIT;\n", sql_literal(pinned_settings_sql(mender->target)));
	append_second_try(&block, tables);
	appendStringInfoString(&block, "  END;\n END LOOP;\n");

	appendStringInfoString(&block, mend_raise_sql("NOT complete", "55000", NULL,
												  psprintf("rows of table %s, or of one tied to it, did not change as the repair meant them to", name),
												  "They changed since the repair was made, or a trigger skipped them. Compare again."));
	if (meter != NULL)
		appendStringInfoString(&block, mend_raise_sql(psprintf("%s <> earlier + touched", meter), "2BP01", NULL,
													  psprintf("the repair of table %s, or of one tied to it, would cascade to other rows", name),
													  "Repair the referring tables along with it, or let the role set session_replication_role."));
	appendStringInfo(&block, " ANALYZE %s;\n%s%sEND ", mender->written, join_text(checks, ""), join_text(moves, ""));
	return psprintf("DO %s;", dollar_quoted(block.data));
}

/*-------------------------------------------------------------------------
 * repair_sql.c
 *	  Pieces of SQL that several parts of a repair use, and how its statements are emitted.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "compare/repair.h"

/*
 * Run some statements on the target, or add them to the script.  They must end with a semicolon.
 * Use this for anything that writes.  Queries that only read are run even when writing a script.
 */
void
repair_emit(RepairGroup *group, const char *sql)
{
	if (group->script != NULL)
		group->script(group->script_arg, sql);
	else
		(void) remote_exec(group->target, sql);
}

/* Return the source's columns as a select list.  The target has them under the same names. */
char *
repair_all_columns_sql(const RepairTable *table)
{
	return column_list_sql(table_all_columns(table->source));
}

/* Return the columns of the source's key as a select list. */
char *
repair_key_columns_sql(const RepairTable *table)
{
	return column_list_sql(table_key_columns(table->source));
}

/*
 * Return the condition that the table's row "t" has the same key as the staged row "s".  The
 * operators are qualified, since this may run under the target's own search path.
 */
char *
repair_same_key_sql(const RepairTable *table)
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

/*
 * Return PL/pgSQL that raises an error if a condition holds.  Unless "table" is NULL, the error
 * names it in its fields, so that the task can go on without that table.
 */
char *
repair_raise_if_sql(const char *condition, const char *sqlstate, const TableInfo *table,
					const char *message, const char *hint)
{
	const char *table_fields = "";

	if (table != NULL)
		table_fields = psprintf(", SCHEMA = %s, TABLE = %s", sql_literal(table->schema),
								sql_literal(table->relname));
	return psprintf(" IF %s THEN\n"
					"  RAISE USING ERRCODE = '%s', MESSAGE = %s, HINT = %s%s;\n"
					" END IF;\n",
					condition, sqlstate, sql_literal(message), sql_literal(hint), table_fields);
}

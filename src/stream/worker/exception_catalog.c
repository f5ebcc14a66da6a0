/*-------------------------------------------------------------------------
 * exception_catalog.c
 *	  Keep the changes that a rule has skipped.
 *
 * They are stored before the target commits the skip.  Those of a transaction that
 * the target then did not commit are removed, by its position.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "utils/json.h"

#include "base/json.h"
#include "base/catalog.h"
#include "base/text.h"
#include "stream/worker/runtime.h"

/* The columns that the change has; the target tells which are numbers. */
static char *
row_json(const ChangeTable *table, const TableInfo *target, const RowValue *row, bool identity_only)
{
	StringInfoData json;

	if (row == NULL)
		return NULL;
	initStringInfo(&json);
	for (int i = 0; i < table->ncolumns; i++)
	{
		const TableColumn *column = table_column(target, table->columns[i]);

		if (!value_is_known(row[i]) || (identity_only && !table->in_identity[i]))
			continue;
		appendStringInfoString(&json, json.len > 0 ? "," : "");
		escape_json(&json, table->columns[i]);
		appendStringInfoChar(&json, ':');
		json_append_value(&json, column != NULL && column->base_type != JSONBOID ? column->base_type : InvalidOid, row[i].text);
	}
	return psprintf("{%s}", json.data);
}

void
exception_save(const char *destination_id, XLogRecPtr commit_lsn, int64 ordinal, const Change *change,
			   const char *table_name, const TableInfo *target, const ApplyFailure *why)
{
	(void) catalog_query("INSERT INTO tandem.exception (destination_id, commit_lsn, ordinal, table_name, operation, lsn,"
						 "  old_row, new_row, sqlstate, message)"
						 " VALUES ($1::bigint, $2::pg_lsn, $3::bigint, $4, $5, $6::pg_lsn, $7::jsonb, $8::jsonb, $9, $10)",
						 10, destination_id, lsn_text(commit_lsn), int_text(ordinal), table_name,
						 change_kind_names[change->kind], lsn_text(change->lsn),
						 row_json(change->tables[0], target, change->old_row, change->old_row == change->new_row),
						 row_json(change->tables[0], target, change->new_row, false), unpack_sql_state(why->sqlstate), why->message);
}

void
exceptions_forget_uncommitted(const char *destination_id, ApplyPosition position)
{
	(void) catalog_query("DELETE FROM tandem.exception WHERE destination_id = $1::bigint AND commit_lsn >= $2::pg_lsn"
						 " AND NOT (commit_lsn = $3::pg_lsn AND ordinal <= $4::bigint)",
						 4, destination_id, lsn_text(position.lsn), lsn_text(position.partial_commit), int_text(position.partial_changes));
}

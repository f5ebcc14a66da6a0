/*-------------------------------------------------------------------------
 * exception_catalog.c
 *	  Keep the changes that a rule has skipped, in tandem.exception.
 *
 * A skipped change is stored and flushed before the target commits its batch, so
 * none is ever lost.  If the target then does not commit, the change is read and
 * skipped again.  So all rows beyond the target's position are deleted first.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "utils/json.h"

#include "base/catalog.h"
#include "base/json.h"
#include "base/text.h"
#include "stream/worker/worker_catalog.h"

/*
 * Return the known values of a row as a JSON object, or NULL for no row.  The target's column types
 * tell which values are numbers.  A jsonb value is kept as a string.
 */
static char *
row_to_json_text(const SkippedChange *skipped, const RowValue *row, bool identity_only)
{
	const ChangeTable *table = skipped->change.tables[0];
	StringInfoData json;

	if (row == NULL)
		return NULL;
	initStringInfo(&json);
	for (int i = 0; i < table->ncolumns; i++)
	{
		const TableColumn *column = table_column(skipped->target, table->columns[i]);
		Oid type = column != NULL && column->base_type != JSONBOID ? column->base_type : InvalidOid;

		if (!value_is_known(row[i]) || (identity_only && !table->in_identity[i]))
			continue;
		appendStringInfoString(&json, json.len > 0 ? "," : "");
		escape_json(&json, table->columns[i]);
		appendStringInfoChar(&json, ':');
		json_append_value(&json, type, row[i].text);
	}
	return psprintf("{%s}", json.data);
}

/* Store a skipped change, which is number "ordinal" of the transaction with the given commit. */
void
record_exception(const Destination *destination, XLogRecPtr commit_lsn, int64 ordinal,
				 const SkippedChange *skipped)
{
	const Change *change = &skipped->change;

	/* If the source sent no old row, all that is known of it is its identity. */
	bool old_is_identity = change->old_row == change->new_row;

	(void) catalog_query(
		"INSERT INTO tandem.exception (destination_id, commit_lsn, ordinal, table_name, operation,"
		"  lsn, old_row, new_row, sqlstate, message)"
		" VALUES ($1::bigint, $2::pg_lsn, $3::bigint, $4, $5, $6::pg_lsn, $7::jsonb, $8::jsonb,"
		"  $9, $10)",
		10, int_text(destination->id), lsn_text(commit_lsn), int_text(ordinal),
		skipped->table_name, change_kind_names[change->kind], lsn_text(change->lsn),
		row_to_json_text(skipped, change->old_row, old_is_identity),
		row_to_json_text(skipped, change->new_row, false), sqlstate_text(skipped->reason.sqlstate),
		skipped->reason.message);
}

/* Delete the destination's exceptions for the changes that lie beyond a position. */
void
delete_uncommitted_exceptions(const Destination *destination, ApplyPosition position)
{
	(void) catalog_query("DELETE FROM tandem.exception"
						 " WHERE destination_id = $1::bigint AND commit_lsn >= $2::pg_lsn"
						 " AND NOT (commit_lsn = $3::pg_lsn AND ordinal <= $4::bigint)",
						 4, int_text(destination->id), lsn_text(position.lsn),
						 lsn_text(position.partial_commit), int_text(position.partial_changes));
}

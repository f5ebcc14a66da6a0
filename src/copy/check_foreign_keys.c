/*-------------------------------------------------------------------------
 * check_foreign_keys.c
 *	  Report the foreign keys that a copy may break, or that may stop a stream after it.
 *
 * foreign_keys.c explains which keys are at risk.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "copy/check.h"
#include "copy/foreign_keys.h"
#include "copy/options.h"
#include "node/dialect.h"

/*
 * Add a warning for each key at risk, or an error if the role could not verify it afterwards or
 * could not make it NOT VALID.
 *
 * When an unrouted stream loads only some of its tables, it keeps the others up to date, so no
 * orphan is expected.  Then it is enough that the role can verify the key.
 */
void
copy_check_foreign_keys(CopyPlan *plan, List *options)
{
	Preflight *preflight = plan->preflight;
	bool of_stream = option_value(options, "stream") != NULL;
	bool trusted = of_stream && preflight->routing == NULL && option_bool(options, "some");
	ListCell *cell;

	foreach(cell, foreign_keys_at_risk(preflight, copy_may_delete(options)))
	{
		KeyAtRisk *key = lfirst(cell);

		if (!key->readable || !(key->alterable || trusted))
			preflight_add_error(
				preflight, ERRCODE_INSUFFICIENT_PRIVILEGE, key->table,
				psprintf("%s may not hold after the copy, and the role cannot %s", key->label,
						 key->readable ? "make it NOT VALID" : "read its tables to check it"),
				"Make the role a member of the owners of both tables, or drop the key there.");
		else if (!trusted)
			preflight_add_warning(
				preflight, key->table,
				psprintf("%s is not checked until the rows are in, "
						 "and some may have no match in %s",
						 key->label, key->referenced),
				"It is then made NOT VALID.");
	}
}

/*
 * Add a warning for each selected table that has a foreign key.  This is for a routed destination
 * without the replica role: a stream moves routed rows one table at a time, in an order that
 * enforced keys may refuse.
 */
void
copy_check_enforced_keys(Preflight *preflight)
{
	PGresult *keys = remote_query(preflight->source,
								  "SELECT DISTINCT conrelid::regclass::text FROM pg_constraint"
								  " WHERE contype = 'f'"
								  " AND conrelid IN (SELECT unnest($1::oid[])) ORDER BY 1",
								  1, tables_oid_array(preflight->selection->tables));

	for (int row = 0; row < PQntuples(keys); row++)
		preflight_add_warning(preflight, remote_text(keys, row, 0),
							  psprintf("a foreign key of table %s can stop destination \"%s\" when "
									   "routers move rows",
									   PQgetvalue(keys, row, 0), preflight->target->node->name),
							  psprintf("%s Or drop the key there.",
									   remote_replica_role_hint(preflight->target)));
}

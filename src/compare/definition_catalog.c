/*-------------------------------------------------------------------------
 * definition_catalog.c
 *	  The definitions that a compare has found to differ, in tandem.definition_difference.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/memutils.h"

#include "base/catalog.h"
#include "base/text.h"
#include "compare/catalog.h"
#include "schema/schema.h"

/*
 * Store a job's list of SchemaDifference in place of any that an earlier run has stored.  Their
 * number is recorded in the same transaction, which is what lets the job count as equal.
 */
void
definitions_save(int64 job_id, List *differences)
{
	MemoryContext row_context = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem difference",
													  ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(row_context);
	ListCell *cell;

	catalog_begin();
	(void) catalog_query("DELETE FROM tandem.definition_difference WHERE job_id = $1::bigint",
						 1, int_text(job_id));
	foreach(cell, differences)
	{
		const SchemaDifference *difference = lfirst(cell);

		CHECK_FOR_INTERRUPTS();
		(void) catalog_query("INSERT INTO tandem.definition_difference"
							 " VALUES ($1::bigint, $2::int, $3, $4, $5, $6, $7)",
							 7, int_text(job_id), int_text(foreach_current_index(cell) + 1),
							 difference_kind_words[difference->kind], difference->object_type,
							 difference->object, difference->source_definition,
							 difference->target_definition);
		MemoryContextReset(row_context);
	}
	(void) catalog_query("UPDATE tandem.job SET differing_definitions = $2::bigint"
						 " WHERE job_id = $1::bigint",
						 2, int_text(job_id), int_text(list_length(differences)));
	catalog_commit();
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(row_context);
}

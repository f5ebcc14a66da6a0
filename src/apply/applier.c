/*-------------------------------------------------------------------------
 * applier.c
 *	  A session on a PostgreSQL target, and its cache of tables and statements.
 *
 * The cache is keyed by the address of a ChangeTable, of which the decoder makes
 * a new one whenever a source table's definition changes.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/hsearch.h"
#include "utils/memutils.h"

#include "apply/apply_internal.h"
#include "base/text.h"

/* Prepared statements take memory on the target, and there can be thousands of tables. */
#define MAX_STATEMENTS 2000

/*
 * Their texts take memory here.  A table needs more statements than this only if its updates keep
 * leaving out different sets of TOASTed columns.
 */
#define STATEMENTS_PER_TABLE 16

/* The parameters are some tables and their versions.  A mismatch is a division by zero. */
static const char check_versions_sql[] =
	"SELECT 1 / (count(*) = 0)::int AS tables_are_as_described"
	" FROM unnest($1::oid[], $2::text[]) w(oid, version)"
	" WHERE " TABLE_VERSION_SQL("w.oid") " <> w.version";

static void
create_table_cache(Applier *applier)
{
	HASHCTL control = {.keysize = sizeof(ChangeTable *),
					   .entrysize = sizeof(ApplyTable),
					   .hcxt = applier->tables_context};

	applier->tables = hash_create("pg_tandem apply tables", 64, &control,
								  HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	applier->last_table = NULL;
	applier->nstatements = 0;
}

/*
 * Start to apply changes over a connection, which the caller must have passed to
 * apply_progress_lock().  Each commit updates "progress".  The applier lives in the current memory
 * context, and needs no closing.
 */
Applier *
applier_create(Remote *target, ApplyProgress *progress, const ApplyOptions *options)
{
	Applier *applier = palloc0(sizeof(Applier));

	applier->target = applier->pipeline.target = target;
	applier->options = *options;
	applier->progress = progress;
	applier->move_position = apply_progress_move_statement(progress->token);
	applier->check_versions = (Statement) {.name = "recheck",
										   .sql = pstrdup(check_versions_sql),
										   .nparams = 2};
	applier->pin = (Statement) {.name = "pin", .sql = pinned_settings_sql(target)};
	applier->tables_context = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem apply tables",
													ALLOCSET_DEFAULT_SIZES);
	create_table_cache(applier);

	/* Find each row through its key, whatever the statistics say when a statement is planned. */
	(void) remote_exec(target,
					   "SET plan_cache_mode = force_generic_plan; SET enable_seqscan = off;"
					   "SET enable_hashjoin = off; SET enable_mergejoin = off;"
					   " SET enable_bitmapscan = off");
	return applier;
}

/*
 * Look a source table up in the cache.  The first time, this queries the target, so nothing may be
 * pending in the pipeline then.
 */
ApplyTable *
applier_table(Applier *applier, const ChangeTable *source)
{
	ApplyTable *table = applier->last_table;
	bool found;

	if (table != NULL && table->source == source)
		return table;
	table = hash_search(applier->tables, &source, HASH_ENTER, &found);
	if (!found)
	{
		*table =
			(ApplyTable) {.source = source,
						  .state = apply_progress_followed_table(applier->progress, source->oid)};
		if (table->state != NULL)
		{
			MemoryContext caller = MemoryContextSwitchTo(applier->tables_context);

			/* Our queries on the system catalogs need the pinned search path. */
			if (applier->unpinned != NULL)
				(void) remote_exec(applier->target, applier->pin.sql);
			applier->unpinned = NULL;
			apply_table_describe(applier, table);
			MemoryContextSwitchTo(caller);
		}
	}
	applier->last_table = table;
	return table;
}

/* Return the state of a table that the target follows, or NULL if its changes are to be ignored. */
TableState *
applier_followed_table(Applier *applier, const ChangeTable *table)
{
	return applier_table(applier, table)->state;
}

int
applier_cached_tables(const Applier *applier)
{
	return (int) hash_get_num_entries(applier->tables);
}

/* Free the target's prepared statements.  Each is prepared again when it is next sent. */
static void
deallocate_statements(Applier *applier)
{
	HASH_SEQ_STATUS scan;
	ApplyTable *table;
	ListCell *cell;

	hash_seq_init(&scan, applier->tables);
	while ((table = hash_seq_search(&scan)) != NULL)
		foreach(cell, table->statements)
			((Statement *) lfirst(cell))->prepared = false;
	applier->move_position.prepared = false;
	applier->check_versions.prepared = false;
	applier->pin.prepared = false;
	for (int kept = 0; kept <= KEEP_ALL; kept++)
		applier->unpin[kept].prepared = false;
	applier->pipeline.nprepared = 0;
	(void) remote_exec(applier->target, "DEALLOCATE ALL");
}

/*
 * Empty the cache, so that each table is described again when it is next needed.  No open batch
 * may have written anything.  The caller must do this before any ChangeTable that was seen is
 * freed, as its address could be used again.
 */
void
applier_reset_tables(Applier *applier)
{
	if (applier_cached_tables(applier) == 0)
		return;
	MemoryContextReset(applier->tables_context);
	create_table_cache(applier);
	deallocate_statements(applier);
}

/*
 * Bound the memory that statements take, here and on the target.  This is called between batches.
 * The tables stay in the cache if they can, as they cost far more to describe again.
 */
void
applier_trim_statements(Applier *applier)
{
	int allowed = MAX_STATEMENTS + STATEMENTS_PER_TABLE * applier_cached_tables(applier);

	if (applier->nstatements > allowed)
		applier_reset_tables(applier);
	else if (applier->pipeline.nprepared > MAX_STATEMENTS)
		deallocate_statements(applier);
}

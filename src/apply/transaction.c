/*-------------------------------------------------------------------------
 * transaction.c
 *	  Begin a batch's transaction on the target, and get it ready for each write.
 *
 * Our connections pin many settings, the search path among them.  But a table's
 * checks, defaults and triggers must run under the target's own settings.  So
 * before each write the settings are unpinned, except for those that the
 * statement itself depends on.  That lasts until the transaction ends.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "apply/apply_internal.h"

/* Return a batch's transaction.  If it has none yet, this puts BEGIN into the pipeline. */
TargetTransaction *
transaction_for_batch(Applier *applier, Batch *batch)
{
	if (batch->state != BATCH_OPEN)
		elog(ERROR, "cannot use a batch that has ended");
	if (batch->transaction == NULL)
	{
		batch->transaction = MemoryContextAlloc(batch->context, sizeof(TargetTransaction));
		*batch->transaction = (TargetTransaction) {.applier = applier, .batch = batch};
		pipeline_send_sql(&applier->pipeline, "BEGIN");
	}
	return batch->transaction;
}

/* Put all pinned settings back in effect, for a statement on our own tables or the catalogs. */
void
transaction_pin_settings(TargetTransaction *xact)
{
	Applier *applier = xact->applier;

	if (applier->unpinned != NULL)
		pipeline_send(&applier->pipeline, &applier->pin, NULL);
	applier->unpinned = NULL;
}

/* Put the target's own settings in effect, except for those that some KEEP_ flags name. */
void
transaction_unpin_settings(TargetTransaction *xact, int kept_settings)
{
	Applier *applier = xact->applier;
	Statement *unpin = &applier->unpin[kept_settings];

	if (unpin->sql == NULL)
	{
		unpin->sql = MemoryContextStrdup(GetMemoryChunkContext(applier),
										 default_settings_sql(applier->target, kept_settings));
		snprintf(unpin->name, sizeof(unpin->name), "unpin%d", kept_settings);
	}

	/* On most targets, different flags come to the same statement. */
	if (applier->unpinned == unpin ||
		(applier->unpinned != NULL && strcmp(applier->unpinned->sql, unpin->sql) == 0))
		return;
	transaction_pin_settings(xact);
	pipeline_send(&applier->pipeline, unpin, NULL);
	applier->unpinned = unpin;
}

/*
 * Get ready for a statement on a table: put its settings in effect, and note the table for the
 * checks before the commit.  Whoever uses a savepoint must call this before the savepoint too, or a
 * rollback would undo the settings without our knowing.
 */
WrittenTable *
transaction_prepare_write(TargetTransaction *xact, ApplyTable *table)
{
	MemoryContext caller;
	WrittenTable *written;

	transaction_unpin_settings(xact, table->kept_settings);

	/* A transaction can write thousands of tables, so the list is not searched. */
	if (table->written_index < list_length(xact->written))
	{
		written = list_nth(xact->written, table->written_index);
		if (written->table == table)
			return written;
	}

	caller = MemoryContextSwitchTo(xact->batch->context);
	written = palloc(sizeof(WrittenTable));
	written->table = table;
	written->ctids = palloc0(list_length(table->deferrable_keys) * sizeof(StringInfoData));
	table->written_index = list_length(xact->written);
	xact->written = lappend(xact->written, written);
	MemoryContextSwitchTo(caller);
	return written;
}

/*-------------------------------------------------------------------------
 * catalog_xact.c
 *	  Start and end the local transactions in which the extension's catalog is used.
 *
 * A background worker lives outside transactions, and gets one for each statement or
 * catalog_begin() block.  In a user's session there is a transaction already, and beginning and
 * committing do nothing.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "pgstat.h"

#include "base/catalog.h"

/* How deep we are in catalog_begin() blocks of a transaction that we started. */
static int own_depth = 0;

/* Where the commit record of the last of our own transactions that wrote anything ends. */
static XLogRecPtr last_commit = InvalidXLogRecPtr;

/*
 * Start a transaction, unless one is in progress.  Calls may nest, and each needs its
 * catalog_commit().  Unlike StartTransactionCommand(), this keeps the current memory context.
 * A fiber must not wait until the outermost block has ended.
 */
void
catalog_begin(void)
{
	MemoryContext caller = CurrentMemoryContext;

	if (own_depth > 0)
		own_depth++;
	else if (!IsTransactionState())
	{
		SetCurrentStatementStartTimestamp();
		StartTransactionCommand();
		MemoryContextSwitchTo(caller);
		own_depth = 1;
	}
}

/* End a catalog_begin() block, and commit if that block started the transaction. */
void
catalog_commit(void)
{
	MemoryContext caller = CurrentMemoryContext;

	if (own_depth > 0 && --own_depth == 0)
	{
		CommitTransactionCommand();
		last_commit = Max(last_commit, XactLastCommitEnd);

		/* A worker has no main loop to do this, and autovacuum needs the counts. */
		pgstat_report_stat(false);
		MemoryContextSwitchTo(caller);
	}
}

/*
 * Abort any transaction, and forget all catalog_begin() blocks.  A background worker that has
 * caught an error calls this before it goes on.  A user's session must not call it.
 */
void
catalog_abort(void)
{
	MemoryContext caller = CurrentMemoryContext;

	AbortOutOfAnyTransaction();
	own_depth = 0;
	MemoryContextSwitchTo(caller);
}

/* Make all that catalog_commit() has committed durable, whatever synchronous_commit says. */
void
catalog_flush(void)
{
	XLogFlush(last_commit);
}

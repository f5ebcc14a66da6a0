/*-------------------------------------------------------------------------
 * diff.c
 *	  Read two nodes, and compare their objects.
 *
 * The number of round trips does not depend on the number of objects.  If DDL on either node gets
 * in the way, the whole comparison starts again.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "job/job.h"
#include "node/blockers.h"
#include "schema/carry.h"

/* We try for this long, and at least this often, to read all that is in the scope. */
#define PATIENCE_MS 3000
#define MIN_ATTEMPTS 3
#define RETRY_MS 100

/* Both limits are multiplied by this while objects are being dropped as we print them. */
#define DROP_PATIENCE_FACTOR 4

/* Has DDL on either node got in the way? */
static bool
attempt_has_failed(const SchemaDiff *diff)
{
	return diff->source_reader.failure != NULL || diff->target_reader.failure != NULL;
}

/* Read both nodes' objects, and match the patterns under the same snapshots. */
static void
read_nodes(SchemaDiff *diff)
{
	const SchemaOptions *options = &diff->options;

	reader_send_begin(&diff->source_reader);
	reader_send_begin(&diff->target_reader);
	reader_receive_begin(&diff->source_reader);
	reader_receive_begin(&diff->target_reader);
	if (options->tables != NIL || options->exclude != NIL)
		diff->source_tables = tables_select_oids_on_both(diff->source->remote, diff->target->remote,
														 options->tables, options->exclude,
														 options->missing_ok, &diff->target_tables);
	reader_send_queries(&diff->source_reader);
	reader_send_queries(&diff->target_reader);
	readers_receive_objects(&diff->source_reader, &diff->target_reader);
	reader_end(&diff->source_reader);
	reader_end(&diff->target_reader);
}

/* Make one attempt at a comparison.  If one of the readers gets a failure, it is incomplete. */
static SchemaDiff *
attempt_diff(Remote *source, Remote *target, const SchemaOptions *options)
{
	SchemaDiff *diff = palloc0(sizeof(SchemaDiff));

	diff->options = *options;
	diff->source = diff->source_reader.node = palloc0(sizeof(NodeSchema));
	diff->target = diff->target_reader.node = palloc0(sizeof(NodeSchema));
	diff->source->remote = source;
	diff->target->remote = target;
	if (options->subset != NULL)
	{
		diff->source_reader.subset = &options->subset->source;
		diff->target_reader.subset = &options->subset->target;
	}
	read_nodes(diff);
	if (attempt_has_failed(diff))
		return diff;
	if (!options->by_oid)
	{
		diff->routing =
			options->routing != NULL ? options->routing : routing_load(source, target->node);
		diff->streaming = options->for_stream ||
						  job_stream_hooks->is_destination(source->node->name, target->node->name);
	}

	if (options->past != NULL)
		past_attach(diff);
	implied_rename_mapped_tables(diff);
	match_objects(diff);
	scope_select_tables(diff);
	implied_apply(diff);
	scope_complete(diff);

	properties_compare_all(diff);
	reparse_differences(diff);
	properties_fold_defaults(diff);
	if (!options->without_positions && !attempt_has_failed(diff))
		positions_compare(diff);
	return diff;
}

/* Has an object in the scope been locked or dropped, so that we could not read it? */
static bool
has_unreadable_objects(const NodeSchema *node)
{
	ListCell *cell;

	foreach(cell, node->objects)
		if (((SchemaObject *) lfirst(cell))->unreadable &&
			!((SchemaObject *) lfirst(cell))->ignored)
			return true;
	return false;
}

/* Has a reader failed because something was dropped or altered, and not merely locked? */
static bool
has_met_change(const SchemaReader *reader)
{
	return reader->failure != NULL &&
		   remote_sqlstate(reader->failure) != ERRCODE_LOCK_NOT_AVAILABLE;
}

/* Should the attempt that has just ended be the last? */
static bool
patience_is_over(const SchemaDiff *diff, int attempts, TimestampTz start)
{
	int factor = 1;

	if (has_met_change(&diff->source_reader) || has_met_change(&diff->target_reader))
		factor = DROP_PATIENCE_FACTOR;
	return attempts >= MIN_ATTEMPTS * factor &&
		   TimestampDifferenceExceeds(start, GetCurrentTimestamp(), PATIENCE_MS * factor);
}

/* Raise the error for a node that DDL has kept us from reading, if its reader has a failure. */
static void
raise_if_failed(const SchemaReader *reader)
{
	Remote *remote = reader->node->remote;
	char *blocker;

	if (reader->failure == NULL)
		return;
	if (has_met_change(reader))
		ereport(ERROR,
				(errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
				 errmsg("could not read the definitions of node \"%s\"", remote->node->name),
				 errdetail("Its objects kept changing.  The last error was: %s.",
						   PQresultErrorField(reader->failure, PG_DIAG_MESSAGE_PRIMARY)),
				 errhint("Try again when less DDL is running there.")));
	blocker = blockers_describe_exclusive_lock(remote, NULL);
	ereport(ERROR,
			(errcode(ERRCODE_LOCK_NOT_AVAILABLE),
			 errmsg("could not read the definitions of node \"%s\"", remote->node->name),
			 errdetail_internal("%s", blocker != NULL ? blocker : "Its tables kept being locked."),
			 errhint("Try again when the statements that lock them have ended.")));
}

/*
 * Compare the definitions of two nodes.  The result belongs to the current memory context, and can
 * be large.
 *
 * Each connection must be idle, or in a transaction that has not failed, and is left as it was.  An
 * idle one is read under one snapshot.  The calling role's routers and mappings for the target are
 * taken into account.  An object that stays locked is reported as unreadable.
 *
 * A comparison with a past makes only one attempt, and returns NULL if DDL gets in its way.
 */
SchemaDiff *
schema_diff(Remote *source, Remote *target, const SchemaOptions *options)
{
	MemoryContext attempts = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem definitions",
												   ALLOCSET_DEFAULT_SIZES);
	TimestampTz start = GetCurrentTimestamp();

	for (int attempt = 1;; attempt++)
	{
		MemoryContext caller = MemoryContextSwitchTo(attempts);
		SchemaDiff *diff = attempt_diff(source, target, options);

		MemoryContextSwitchTo(caller);

		/* A stream does not wait for DDL to end.  It comes back to what it could not read. */
		if (options->past != NULL)
			return attempt_has_failed(diff) ? NULL : diff;
		if (patience_is_over(diff, attempt, start))
		{
			raise_if_failed(&diff->source_reader);
			raise_if_failed(&diff->target_reader);
			return diff;
		}
		if (!attempt_has_failed(diff) && !has_unreadable_objects(diff->source) &&
			!has_unreadable_objects(diff->target))
			return diff;
		elog(DEBUG1, "pg_tandem reads the definitions of nodes \"%s\" and \"%s\" again",
			 source->node->name, target->node->name);
		MemoryContextReset(attempts);
		sleep_interruptibly(RETRY_MS);
	}
}

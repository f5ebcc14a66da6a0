/*-------------------------------------------------------------------------
 * follower.c
 *	  What both kinds of pass use, and the first record of what a destination is given.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/sorted.h"
#include "base/text.h"
#include "node/ddl.h"
#include "node/fence_objects.h"
#include "node/dialect.h"
#include "node/snapshot.h"
#include "stream/follow/internal.h"

/* So often do we queue for the locks of some statements, before we leave them to a later pass. */
#define LOCK_ATTEMPTS 3

/* So often, and after such a pause, do we read the definitions while DDL gets in the way. */
#define READ_ATTEMPTS 20
#define READ_PAUSE_MS 50

/* Return a follower for a destination, or raise an error if that has been dropped. */
Follower *
follower_create(int64 destination_id, Remote *source, Remote *target)
{
	Follower *follower = palloc0(sizeof(Follower));
	PGresult *database =
		remote_exec(source, "SELECT oid FROM pg_database WHERE datname = current_database()");

	follower->source = source;
	follower->target = target;
	follower->lineage = psprintf("%s/%s/%s", source_wal_history(source), PQgetvalue(database, 0, 0),
								 follow_read_last_restore(destination_id));

	/* If the settings change meanwhile, we are to record the older ones. */
	follower->settings = follow_read_settings(destination_id);
	follower->destination = destination_read_or_error(destination_id);
	follower->stream = stream_find_by_id(follower->destination->stream_id);
	if (follower->stream == NULL)
		elog(ERROR, "the stream was dropped");
	return follower;
}

/* Do the OIDs in a destination's records still mean what they did? */
bool
follower_knows_oids(const Follower *follower, List *shapes)
{
	const Shape *rest = shape_find(shapes, InvalidOid);

	return rest == NULL || strcmp(rest->schema, follower->lineage) == 0;
}

/* Return the source_wal_history() that a destination's shapes, which are not NIL, belong to. */
char *
shapes_history(List *shapes)
{
	const char *lineage = shape_find(shapes, InvalidOid)->schema;

	/* It is the first two parts of the lineage. */
	return pnstrdup(lineage, strchr(strchr(lineage, '/') + 1, '/') - lineage);
}

/*
 * Record that a destination's shapes belong to another source_wal_history(), in which their OIDs
 * and LSNs mean the same.  The target must not be in a transaction.
 */
void
follower_record_history(Remote *target, const char *token, const char *history)
{
	List *shapes;

	record_lock(target);
	shapes = record_read_shapes(target, token);
	if (shapes != NIL && strcmp(shapes_history(shapes), history) != 0)
	{
		Shape *rest = shape_find(shapes, InvalidOid);

		rest->schema = psprintf("%s%s", history, rest->schema + strlen(shapes_history(shapes)));
		(void) remote_exec(target, "BEGIN");
		record_write_shapes(target, token, list_make1(rest), NIL);
		(void) remote_exec(target, "COMMIT");
	}
	record_unlock(target);
}

/* Were a destination's shapes, which are not NIL, recorded for this source and these settings? */
bool
follower_keeps_premises(const Follower *follower, List *shapes)
{
	return follower_knows_oids(follower, shapes) &&
		   strcmp(shape_find(shapes, InvalidOid)->relname, follower->settings) == 0;
}

/* Would an in-order pass that sees a look have anything to do? */
bool
follower_lacks_changes(const Follower *follower, List *shapes, const Look *look)
{
	ListCell *cell;

	if (shapes == NIL)
		return false;
	foreach(cell, shapes)
	{
		const Shape *shape = lfirst(cell);

		if (shape->is_held || shape->version != look_version(look, shape->oid))
			return true;
	}
	return list_length(shapes) != look->ntables || !follower_keeps_premises(follower, shapes);
}

/*
 * Compare the nodes with the destination's past, for the tables with some names or, given NIL, for
 * all that the stream has.  "subset" may be NULL.  Returns NULL if DDL has got in the way.
 */
SchemaDiff *
follower_compare(Follower *follower, List *names, bool has_source_oids, const Subset *subset)
{
	SchemaPast *past = palloc(sizeof(SchemaPast));
	SchemaOptions options = {.tables = names != NIL ? names : follower->stream->tables,
							 .exclude = follower->stream->exclude,
							 .missing_ok = true,
							 .owners = follower->destination->owners,
							 .past = past,
							 .subset = subset != NULL ? &subset->nodes : NULL,
							 .routing = follower->routing,
							 .without_positions = true,
							 .new_unsent_columns = follower->stream->follows_ddl,
							 .for_stream = true};

	past->records = subset != NULL
						? subset->records
						: record_read_past(follower->target, follower->destination->token);
	past->has_source_oids = has_source_oids;
	past->is_followed_by_hand = !follower->stream->follows_ddl;
	elog(DEBUG1, "pg_tandem compares %s relations of nodes \"%s\" and \"%s\"",
		 subset != NULL ? int_text(list_length(subset->nodes.source.relations)) : "all",
		 follower->source->node->name, follower->target->node->name);
	return schema_diff(follower->source, follower->target, &options);
}

/* Return the oldest LSN from which changes are left to the background, or an invalid one. */
XLogRecPtr
shapes_oldest_owed(List *shapes)
{
	XLogRecPtr oldest = InvalidXLogRecPtr;
	ListCell *cell;

	foreach(cell, shapes)
	{
		XLogRecPtr since = ((Shape *) lfirst(cell))->owed_since;

		if (!XLogRecPtrIsInvalid(since) && (XLogRecPtrIsInvalid(oldest) || since < oldest))
			oldest = since;
	}
	return oldest;
}

/* Return the name of a destination's index while that is being built.  It needs no quotes. */
static char *
build_name(const Follower *follower)
{
	return psprintf(BUILD_INDEX, follower->destination->token);
}

/* Return the source's OIDs of the destination's tables that have other rows too, sorted. */
static List *
find_shared_tables(const Follower *follower, const ApplyProgress *progress)
{
	List *fed;
	List *names = NIL;
	List *oids = NIL;
	ListCell *cell;

	if (!shared_tables_exist())
		return NIL;
	fed = fed_tables_read(follower->target, progress->token);
	foreach(cell, fed)
		names = lappend(names, ((FedTable *) lfirst(cell))->target_name);
	names = shared_tables_among(follower->target, names);
	foreach(cell, progress->tables)
	{
		const TableState *state = lfirst(cell);
		const char *name = fed_tables_target_name(fed, state->name);

		if (name != NULL && sorted_has_text(names, name))
			oids = lappend_oid(oids, state->source_oid);
	}
	return sorted_oids(oids);
}

/*
 * Return the options that both kinds of pass start from.  A table is filled if the destination
 * follows it, or if no stream would give it rows.
 */
CarryOptions
follower_carry_options(const Follower *follower, const ApplyProgress *progress, List *shapes)
{
	CarryOptions options = {.shapes_only = !follower->stream->follows_ddl,
							.keep_for = follower->stream->keep_dropped_ms > 0
											? follower->destination->token
											: NULL,
							.trust_owners = follower->stream->trust_owners,
							.build_name = build_name(follower),
							.progress = progress,
							.shared = find_shared_tables(follower, progress)};
	ListCell *cell;

	foreach(cell, shapes)
	{
		const Shape *shape = lfirst(cell);

		if (!OidIsValid(shape->filenode) || shape->unlogged ||
			apply_progress_followed_table(progress, shape->oid) != NULL)
			options.filled = lappend_oid(options.filled, shape->oid);
	}
	return options;
}

/*
 * Begin a transaction on the target, and run some steps in it.  After a failure it has been rolled
 * back.  We wait for no lock long enough for a statement of the target's to fail in a deadlock.
 */
StepFailure *
follower_run_steps(Follower *follower, List *steps, List *locked_tables)
{
	Remote *target = follower->target;
	DdlAttempts attempts = {.purpose = "follow a schema change", .timeout_ms = PG_INT32_MAX};

	for (int attempt = 1;; attempt++)
	{
		StepFailure *failure;

		(void) remote_exec(target, psprintf("BEGIN; %s", ddl_lock_timeout_sql));
		if ((failure = schema_steps_run(target, steps)) == NULL)
		{
			(void) remote_exec(target, psprintf("%sSET LOCAL lock_timeout = 0",
												steps != NIL ? fence_new_tables_sql(target) : ""));
			return NULL;
		}
		(void) remote_exec(target, "ROLLBACK");
		if (failure->sqlstate != ERRCODE_LOCK_NOT_AVAILABLE || attempt == LOCK_ATTEMPTS)
			return failure;
		ddl_wait_before_retry(target, array_of_oids(locked_tables), true, &attempts);
	}
}

/*
 * Keep the next plan from the object of a step that has failed, or else from its table.  Returns
 * false if neither would be new, so that the plan would fail again.
 */
bool
follower_block(CarryOptions *options, const StepFailure *failure)
{
	const SchemaStep *step = failure->step;
	bool is_new = OidIsValid(step->subject.classId);
	ListCell *cell;

	foreach(cell, options->blocked)
		is_new &= memcmp(lfirst(cell), &step->subject, sizeof(ObjectAddress)) != 0;
	if (is_new)
		options->blocked = lappend(options->blocked, memcpy(palloc(sizeof(ObjectAddress)),
															&step->subject, sizeof(ObjectAddress)));
	else if (!sorted_has_oid(options->untouched, step->table))
		options->untouched = sorted_oids(lappend_oid(options->untouched, step->table));
	else
		return false;
	return true;
}

/*
 * Drop what interrupted builds have left on the target's tables with these OIDs, and return whether
 * there was anything.  Such an index can refuse rows.  NIL stands for all tables, and lets the rows
 * go on meanwhile.  The connection must not be in a transaction.
 */
bool
follower_drop_unfinished_builds(Follower *follower, List *tables)
{
	PGresult *indexes = remote_query(
		follower->target,
		"SELECT oid::regclass FROM pg_class JOIN pg_index ON indexrelid = oid"
		" WHERE relname = $1 AND ($2::oid[] = '{}' OR indrelid = ANY ($2))",
		2, build_name(follower), array_of_oids(tables));

	for (int row = 0; row < PQntuples(indexes); row++)
		(void) remote_exec(follower->target,
						   psprintf(tables != NIL ? "SET LOCAL lock_timeout = '500 ms';"
													" DROP INDEX IF EXISTS %s"
												  : "DROP INDEX CONCURRENTLY IF EXISTS %s",
									PQgetvalue(indexes, row, 0)));
	return PQntuples(indexes) > 0;
}

/* Return the row of tandem.schema_changes for a step that has been taken. */
SchemaChange *
change_from_step(const SchemaStep *step, const char *method)
{
	SchemaChange *change = palloc0(sizeof(SchemaChange));

	change->object = pstrdup(step->object);
	change->statement = step->sql != NULL ? pstrdup(step->sql) : NULL;
	change->method = method;
	change->status = STATUS_DONE;
	change->table = step->table;
	return change;
}

/* Return what the user can do about a failure. */
static const char *
hint_for(const StepFailure *failure)
{
	if (failure->hint != NULL)
		return failure->hint;
	if (sqlstate_is_retryable(failure->sqlstate))
		return "It is tried again.";
	if (failure->sqlstate == ERRCODE_UNDEFINED_OBJECT ||
		failure->sqlstate == ERRCODE_UNDEFINED_FILE ||
		failure->sqlstate == ERRCODE_FEATURE_NOT_SUPPORTED)
		return "Create or install what is lacking on the target's server. It is tried again.";
	if (failure->sqlstate == ERRCODE_INSUFFICIENT_PRIVILEGE)
		return "Give the node's user that privilege, or make the change on the target. It is tried "
			   "again.";
	if (failure->sqlstate == ERRCODE_SYNTAX_ERROR)
		return "Undo the change on the source, or write it in a way that the target's version of "
			   "PostgreSQL knows.";
	return "Remove the cause on the target, or make the change there. It is tried again.";
}

/* Likewise for a step that has failed. */
SchemaChange *
change_from_failure(const StepFailure *failure, const char *method)
{
	SchemaChange *change = change_from_step(failure->step, method);

	change->sqlstate = failure->sqlstate;
	change->error = error_sentence(failure->message, failure->detail, hint_for(failure));
	change->status = failure->needs_consent || sqlstate_is_retryable(failure->sqlstate)
						 ? STATUS_WAITING
						 : STATUS_FAILED;
	return change;
}

/* Raise the error for a change that could not be made, and that rows are waiting for. */
void
follow_raise_failure(const SchemaChange *failure)
{
	/* The destination is to try again by itself, whatever the target's SQLSTATE was. */
	ereport(ERROR,
			(errcode(ERRCODE_LOCK_NOT_AVAILABLE),
			 errmsg("could not follow a change of %s", failure->object),
			 errdetail_internal("%s", failure->error)));
	pg_unreachable();
}

/*
 * Raise a syntax error if an old target could not parse one of some changes that have failed.  That
 * stops the destination, as no further attempt could succeed.
 */
void
changes_require_parsed(const Follower *follower, List *failures)
{
	const Remote *target = follower->target;
	ListCell *cell;

	foreach(cell, failures)
	{
		const SchemaChange *failure = lfirst(cell);

		if (remote_is_old(target) && failure->sqlstate == ERRCODE_SYNTAX_ERROR)
			ereport(ERROR,
					(errcode(ERRCODE_SYNTAX_ERROR),
					 errmsg("node \"%s\" runs PostgreSQL %d, which cannot follow a change of %s",
							target->node->name, target->version / 10000, failure->object),
					 errdetail_internal("%s", failure->error),
					 errhint("Then call tandem.resume_stream().")));
	}
}

/*
 * A statement may have failed only because more DDL has followed the look that it was planned from.
 * Make each such failure one that is merely waiting.  The source must not be in a transaction.
 */
void
changes_excuse_overtaken(Follower *follower, List *failures, const Look *look)
{
	const Look *present = failures != NIL ? look_take(follower->source) : NULL;
	ListCell *cell;

	foreach(cell, failures)
	{
		SchemaChange *change = lfirst(cell);

		if (look_version(present, change->table) == look_version(look, change->table) &&
			look_version(present, InvalidOid) == look_version(look, InvalidOid))
			continue;
		change->status = STATUS_WAITING;
		change->sqlstate = ERRCODE_T_R_SERIALIZATION_FAILURE;
	}
}

/* Return the shapes of all that a look shows and that the first record does not give the target. */
static List *
list_left_out(const Follower *follower, const Look *look, List *recorded)
{
	List *shapes = NIL;

	for (int i = 0; i < look->ntables; i++)
	{
		Shape *shape;

		if (shape_find(recorded, look->tables[i].oid) != NULL)
			continue;
		shape = palloc0(sizeof(Shape));
		shape->oid = look->tables[i].oid;
		shape->version = look->tables[i].version;
		if (!OidIsValid(shape->oid))
		{
			shape->applied = shape->version;
			shape->schema = follower->lineage;
			shape->relname = follower->settings;
		}
		shapes = lappend(shapes, shape);
	}
	return shapes;
}

/* Return those of some tables whose shapes, as a look shows them, the target may lack. */
static List *
list_unapplied(List *oids, List *shapes, const Look *look)
{
	List *unapplied = NIL;
	ListCell *cell;

	foreach(cell, oids)
	{
		const Shape *shape = shape_find(shapes, lfirst_oid(cell));

		if (shape == NULL || shape->applied != look_version(look, lfirst_oid(cell)))
			unapplied = lappend_oid(unapplied, lfirst_oid(cell));
	}
	return unapplied;
}

/* Make one attempt at follower_record_tables().  The source must be in a transaction. */
static bool
try_to_record(Follower *follower, List *tables, List *shapes)
{
	const char *token = follower->destination->token;
	Look *look = look_take(follower->source);
	List *names = NIL;
	SchemaDiff *diff;
	List *recorded;
	ListCell *cell;

	/* The other tables may have changes that are still to be carried. */
	foreach(cell, shapes != NIL ? tables : NIL)
		if (list_unapplied(list_make1_oid(((TableInfo *) lfirst(cell))->oid), shapes, look) != NIL)
			names = lappend(names, ((TableInfo *) lfirst(cell))->name);
	if (shapes != NIL && names == NIL)
		return true;
	diff = follower_compare(follower, names, true, NULL);
	if (diff == NULL)
		return false;
	recorded = shapes_read(follower->source, look,
						   list_unapplied(schema_tables_in_scope(diff), shapes, look));
	if (shapes == NIL)
		recorded = list_concat(list_left_out(follower, look, recorded), recorded);

	(void) remote_exec(follower->target, "BEGIN");
	record_write_past(follower->target, token, schema_past_changes(diff));
	record_write_shapes(follower->target, token, recorded, NIL);
	(void) remote_exec(follower->target, "COMMIT");
	return true;
}

/*
 * Record that the target has, or is about to be given, the source's definitions as they are now or
 * under the source's snapshot.  Whatever differs then is the user's choice.
 *
 * A destination's first record is of all that the stream has.  Later ones are only of those of some
 * TableInfos that no pass has given the target.
 */
void
follower_record_tables(Follower *follower, List *tables)
{
	bool has_snapshot = PQtransactionStatus(follower->source->conn) != PQTRANS_IDLE;
	bool done = false;
	List *shapes;

	record_lock(follower->target);
	if ((shapes = record_read_shapes(follower->target, follower->destination->token)) == NIL)
		record_create(follower->target, follower->destination->token);
	for (int attempt = 0; !done; attempt++)
	{
		follower_pause_before_reading(follower, attempt);
		if (!has_snapshot)
			snapshot_begin(follower->source);
		done = try_to_record(follower, tables, shapes);
		if (!has_snapshot)
			(void) remote_exec(follower->source, "COMMIT");
	}
	record_unlock(follower->target);
}

/* Wait before reading the definitions again, or raise an error if "failures" reads have failed. */
void
follower_pause_before_reading(const Follower *follower, int failures)
{
	if (failures >= READ_ATTEMPTS)
		ereport(ERROR,
				(errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
				 errmsg("could not read the definitions of nodes \"%s\" and \"%s\"",
						follower->source->node->name, follower->target->node->name),
				 errdetail("Their objects kept changing.")));
	if (failures > 0)
		sleep_interruptibly(READ_PAUSE_MS);
}

/* Note which of the target's objects are the recorded ones, once a load has created those. */
void
follower_locate_objects(Remote *target, const char *token)
{
	record_lock(target);
	record_write_past(target, token, schema_past_locate(target, record_read_past(target, token)));
	record_unlock(target);
}

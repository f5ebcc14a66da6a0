/*-------------------------------------------------------------------------
 * baseline.c
 *	  Remember the differences in definitions that a destination was added with.
 *
 * Those are the user's choice, so a cutover accepts them.  A destination keeps a
 * digest of each in a table on its target, which a routed node may therefore read
 * without learning anything about the source.  The digest covers both definitions,
 * so a difference is no longer the same once either node has altered the object.
 *
 * A load may yet remove a difference, as when it creates a view that was missing.
 * So what it finds beforehand is "pending", and counts only if it is still there
 * when the load has finished.
 *
 * A baseline that lacks something only makes a cutover refuse.  So a failure to read
 * the definitions fails no command here, and just leaves less recorded.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "access/xact.h"
#include "common/hashfn.h"
#include "utils/memutils.h"

#include "base/call.h"
#include "base/sorted.h"
#include "base/text.h"
#include "node/snapshot.h"
#include "stream/common/internal.h"

/* One update of a baseline, with connections of its own. */
typedef struct BaselineUpdate
{
	const Stream *stream;
	const DestinationRow *destination;
	void (*run)(struct BaselineUpdate *update);
	Remote *source;
	Remote *target;

	const char *snapshot; /* these three are for take() */
	MemoryContext result_context;
	List *result;
	const char *source_version; /* for settle() */
	const Stream *addition;		/* for extend(); only its patterns are set */
} BaselineUpdate;

static char *
copy_nullable_text(const char *text)
{
	return text != NULL ? pstrdup(text) : NULL;
}

/*
 * Return a SchemaDifference for each way in which a target's definitions differ from the source's,
 * within the scope of a stream.  Only the result stays allocated.  The connections may be in
 * transactions, as for schema_diff().
 */
List *
stream_compare_definitions(const Stream *stream, bool owners, Remote *source, Remote *target)
{
	SchemaOptions options = {.tables = stream->tables,
							 .exclude = stream->exclude,
							 .missing_ok = true,
							 .owners = owners,
							 .without_positions = true,
							 .for_stream = true};
	MemoryContext work =
		AllocSetContextCreate(CurrentMemoryContext, "pg_tandem schema", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(work);
	List *found = schema_differences(schema_diff(source, target, &options));
	List *differences = NIL;
	ListCell *cell;

	MemoryContextSwitchTo(caller);
	foreach(cell, found)
	{
		SchemaDifference *copy = palloc(sizeof(SchemaDifference));

		*copy = *(SchemaDifference *) lfirst(cell);
		copy->object_type = pstrdup(copy->object_type);
		copy->object = pstrdup(copy->object);
		copy->source_definition = copy_nullable_text(copy->source_definition);
		copy->target_definition = copy_nullable_text(copy->target_definition);
		differences = lappend(differences, copy);
	}
	MemoryContextDelete(work);
	return differences;
}

static bool
is_table(const SchemaDifference *difference, DifferenceKind kind)
{
	return difference->kind == kind && strcmp(difference->object_type, "table") == 0;
}

/*
 * Return the text that stands for a difference in a baseline: its kind, and a hash.  A table that
 * only the target has is its own, so that may be altered freely.
 */
static char *
difference_digest(const SchemaDifference *difference)
{
	const char *fields[] = {
		difference->object_type, difference->object, difference->source_definition,
		is_table(difference, DIFFERENCE_EXTRA) ? NULL : difference->target_definition};
	uint64 hash = 0;

	for (int i = 0; i < (int) lengthof(fields); i++)
	{
		const char *text = fields[i] != NULL ? fields[i] : "";

		hash = hash_bytes_extended((const unsigned char *) text, (int) strlen(text) + 1, hash);
	}
	return psprintf("%s " UINT64_FORMAT, difference_kind_words[difference->kind], hash);
}

/* Is a difference in the result of baseline_read()?  One that is unreadable never is. */
bool
baseline_has(const List *baseline, const SchemaDifference *difference)
{
	return sorted_has_text(baseline, difference_digest(difference));
}

/*
 * Return the digests of the differences that there are now in the scope of a stream, except for the
 * unreadable ones.  With "will_load", the tables that the target lacks are left out too.
 */
static List *
present_digests(const BaselineUpdate *update, const Stream *scope, bool will_load)
{
	List *digests = NIL;
	ListCell *cell;

	foreach(cell, stream_compare_definitions(scope, update->destination->owners, update->source,
											 update->target))
	{
		const SchemaDifference *difference = lfirst(cell);

		if (difference->kind != DIFFERENCE_UNREADABLE &&
			!(will_load && is_table(difference, DIFFERENCE_MISSING)))
			digests = lappend(digests, difference_digest(difference));
	}
	return digests;
}

/* Does the target have one of our tables?  One of that name that another role made is not ours. */
static bool
has_own_table(Remote *target, const char *name)
{
	return PQntuples(remote_query(target,
								  "SELECT FROM pg_class WHERE oid = to_regclass($1)"
								  " AND pg_has_role(relowner, current_user, 'MEMBER')",
								  1, name)) > 0;
}

/*
 * Return the sorted digests of a destination's baseline, or those that are pending.  There are none
 * if it was added without differences, or by version 0.1.
 */
List *
baseline_read(Remote *target, const char *token, bool pending)
{
	char *table = psprintf(BASELINE_TABLE, token);
	PGresult *result;

	if (!has_own_table(target, table))
		return NIL;
	result = remote_query(target,
						  psprintf("SELECT ARRAY(SELECT digest FROM %s WHERE pending = $1)", table),
						  1, bool_text(pending));
	return sorted_texts(array_parse(PQgetvalue(result, 0, 0)));
}

/*
 * Add digests to a destination's baseline, and commit.  With "before_load" they are pending, except
 * for extra objects.  Nothing is stored unless the destination has its list of fed tables, since
 * nothing might then remove it again.
 */
void
baseline_store(Remote *target, const char *token, List *digests, bool before_load)
{
	char *table = psprintf(BASELINE_TABLE, token);

	if (digests == NIL || !has_own_table(target, psprintf(FED_TABLE, token)))
		return;
	meta_begin(target);
	if (!has_own_table(target, table))
		(void) remote_exec(
			target,
			psprintf("CREATE TABLE %s (digest text PRIMARY KEY, pending bool NOT NULL)", table));
	(void) remote_query(target,
						psprintf("INSERT INTO %s SELECT DISTINCT d, $2 AND NOT starts_with(d, $3)"
								 " FROM unnest($1::text[]) d ON CONFLICT DO NOTHING",
								 table),
						3, array_of_texts(digests), bool_text(before_load),
						difference_kind_words[DIFFERENCE_EXTRA]);
	(void) remote_exec(target, "COMMIT");
}

/* Remove from an existing baseline all but the given digests. */
static void
keep_only(const BaselineUpdate *update, List *digests)
{
	(void) remote_query(update->target,
						psprintf("DELETE FROM " BASELINE_TABLE " WHERE NOT EXISTS"
								 " (SELECT FROM unnest($1::text[]) d WHERE d = digest)",
								 update->destination->token),
						1, array_of_texts(digests));
}

/* Connect to both nodes, and run an update.  "arg" is the BaselineUpdate. */
static void
connect_and_run(void *arg)
{
	BaselineUpdate *update = arg;

	update->source = remote_connect(node_lookup_in_xact(update->stream->source));
	update->target = remote_connect_writer(node_lookup_in_xact(update->destination->target));
	update->run(update);
}

/* Do what call_in_subtransaction() does, in a background process that is in no transaction. */
static ErrorData *
run_in_background(BaselineUpdate *update, MemoryContext work)
{
	MemoryContext caller = MemoryContextSwitchTo(work);
	ErrorData *volatile error = NULL;

	PG_TRY();
	{
		connect_and_run(update);
	}
	PG_CATCH();
	{
		error = bgworker_catch_error(caller);
	}
	PG_END_TRY();
	MemoryContextSwitchTo(caller);
	if (error != NULL && error->sqlerrcode == ERRCODE_QUERY_CANCELED)
		ReThrowError(error);
	return error;
}

/*
 * Run an update, and free all that it has used.  Any failure but a cancel only adds a warning to
 * "report".
 */
static void
try_update(BaselineUpdate *update, Preflight *report)
{
	MemoryContext work =
		AllocSetContextCreate(CurrentMemoryContext, "pg_tandem baseline", ALLOCSET_DEFAULT_SIZES);
	const char *target = update->destination->target;
	ErrorData *error = IsTransactionState() ? call_in_subtransaction(connect_and_run, update, work)
											: run_in_background(update, work);

	MemoryContextDelete(work);
	if (error != NULL)
		preflight_add_warning(
			report, target,
			psprintf("could not record in which definitions node \"%s\" differs: %s", target,
					 error->message),
			"If tandem.cutover() refuses a difference that is meant, "
			"pass accept_definitions => true.");
}

/* This does the work of baseline_take(). */
static void
take(BaselineUpdate *update)
{
	List *digests;
	ListCell *cell;

	if (update->snapshot != NULL)
		snapshot_begin_read(update->source, update->snapshot, NULL);
	digests = present_digests(update, update->stream, update->snapshot != NULL);
	MemoryContextSwitchTo(update->result_context);
	foreach(cell, digests)
		update->result = lappend(update->result, pstrdup(lfirst(cell)));
}

/*
 * Return the digests of a new destination's differences, for baseline_store().  Of "destination",
 * only the target and "owners" are used.  "snapshot" is that of the load which is to follow, or
 * NULL if there is none.  As in the functions below, a failure adds a warning to "report".
 */
List *
baseline_take(const Stream *stream, const DestinationRow *destination, const char *snapshot,
			  Preflight *report)
{
	BaselineUpdate update = {.stream = stream,
							 .destination = destination,
							 .run = take,
							 .snapshot = snapshot,
							 .result_context = CurrentMemoryContext};

	try_update(&update, report);
	return update.result;
}

/*
 * Return a text that changes with any DDL on the source, as the connection's snapshot shows it.  It
 * also changes with some other commands, such as TRUNCATE.
 */
char *
source_catalog_version(Remote *source)
{
	PGresult *sql = remote_exec(
		source,
		"SELECT format('SELECT count(*) || ''/'' || sum(xmin::text::bigint) FROM (%s) c',"
		"  string_agg('SELECT xmin FROM ' || oid::regclass, ' UNION ALL '))"
		" FROM pg_class WHERE relnamespace = 'pg_catalog'::regnamespace AND relkind = 'r'"
		"  AND NOT relisshared AND has_table_privilege(oid, 'SELECT')"
		"  AND relname !~ '^pg_(statistic$|statistic_ext_data|largeobject|subscription)'");

	return remote_text(remote_exec(source, PQgetvalue(sql, 0, 0)), 0, 0);
}

/* This does the work of baseline_settle(). */
static void
settle(BaselineUpdate *update)
{
	const char *token = update->destination->token;
	List *digests = present_digests(update, update->stream, true);
	List *left_out = NIL;
	ListCell *cell;

	/* The version is read last, so that it also covers DDL during the comparison. */
	if (update->source_version != NULL &&
		strcmp(update->source_version, source_catalog_version(update->source)) == 0)
		foreach(cell, digests)
			if (strstr(lfirst(cell), difference_kind_words[DIFFERENCE_EXTRA]) == NULL)
				left_out = lappend(left_out, lfirst(cell));
	baseline_store(update->target, token, left_out, false);
	if (has_own_table(update->target, psprintf(BASELINE_TABLE, token)))
	{
		keep_only(update, digests);
		(void) remote_exec(update->target,
						   psprintf("UPDATE " BASELINE_TABLE " SET pending = false", token));
	}
}

/*
 * When a load has finished, make those pending differences count that are still there.
 *
 * If the load has warned that it leaves something out, "source_version" is the
 * source_catalog_version() of its snapshot, and otherwise NULL.  If the source still has that
 * version, all that the target lacks is due to the load, and is added.
 */
void
baseline_settle(const Stream *stream, const DestinationRow *destination, const char *source_version,
				Preflight *report)
{
	BaselineUpdate update = {.stream = stream,
							 .destination = destination,
							 .run = settle,
							 .source_version = source_version};

	try_update(&update, report);
}

/* Could the target have one of these tables of the source, if only under a mapping's name? */
static bool
target_may_have_any(const BaselineUpdate *update, const Stream *scope)
{
	SelectedOids on_target;

	if (routing_exists_for_source(update->stream->source))
		return true;
	(void) tables_select_oids_on_both(update->source, update->target, scope->tables, scope->exclude,
									  true, &on_target);
	return on_target.included != NIL;
}

/* This does the work of baseline_extend(). */
static void
extend(BaselineUpdate *update)
{
	List *added = NIL;
	List *digests;
	List *earlier;
	ListCell *cell;

	if (!target_may_have_any(update, update->addition) ||
		(digests = present_digests(update, update->addition, true)) == NIL)
		return;

	/* The added tables may share a type or a parent with others, or be in the stream already. */
	earlier = sorted_texts(present_digests(update, update->stream, false));
	foreach(cell, digests)
		if (!sorted_has_text(earlier, lfirst(cell)))
			added = lappend(added, lfirst(cell));
	baseline_store(update->target, update->destination->token, added, false);
}

/*
 * Add to the baseline of each of a stream's destinations how its target differs in the tables that
 * are about to be added to the stream.  "add" and "exclude" are the patterns that select those.
 */
void
baseline_extend(const Stream *stream, List *add, List *exclude, Preflight *report)
{
	Stream addition = {.tables = add, .exclude = exclude};
	ListCell *cell;

	foreach(cell, destination_list(stream->id, NULL))
	{
		BaselineUpdate update = {
			.stream = stream, .destination = lfirst(cell), .run = extend, .addition = &addition};

		try_update(&update, report);
	}
}

/* This does the work of baseline_forget_repaired(). */
static void
forget_repaired(BaselineUpdate *update)
{
	if (baseline_read(update->target, update->destination->token, false) != NIL)
		keep_only(update, present_digests(update, update->stream, false));
}

/* Take the differences that are gone out of a baseline, so that they refuse if they come back. */
void
baseline_forget_repaired(const Stream *stream, const DestinationRow *destination, Preflight *report)
{
	BaselineUpdate update = {.stream = stream, .destination = destination, .run = forget_repaired};

	try_update(&update, report);
}

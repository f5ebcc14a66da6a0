/*-------------------------------------------------------------------------
 * ownership.c
 *	  Keep a stream from deleting rows of a target that are not its own.
 *
 * An ordinary change deletes only the row that it names.  Three things can delete
 * other rows:
 *
 * - a resync, which removes every row that the source lacks;
 * - a TRUNCATE;
 * - a table that converges, because its node is sent a delete for each changed key
 *   that the node is not to have.
 *
 * None of them is allowed on a shared table, which is one that also holds rows
 * from elsewhere.  The checks here refuse such a combination when a destination is
 * added or resynced, and again whenever the worker connects to the target.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/call.h"
#include "base/sorted.h"
#include "copy/copy.h"
#include "stream/common/internal.h"

#define LEAVE_OUT_HINT "take it out of the stream with tandem.alter_stream(drop_tables => ...)"

/* Does a table converge, because its routers read more than the row?  "routing" may be NULL. */
static bool
converges(const Routing *routing, const char *table)
{
	return routing != NULL && !routing_for_table(routing, table)->row_only;
}

/* Add the error for a table that converges and is, or would become, shared. */
static void
refuse_converging(Preflight *preflight, const TablePair *pair)
{
	shared_tables_add_error(preflight, pair->target->name, "stream to",
							"Its router reads more than the row, so the node is sent deletes for "
							"keys that may be those rows'. Route it by a column or a filter of "
							"its own, or leave it out of the stream.");
}

/* Was the target of a mapping fed by a table that has since left its name to this one? */
static bool
succeeds_fed_table(const Preflight *preflight, const TablePair *pair, List *fed)
{
	ListCell *cell;

	foreach(cell, preflight->routing != NULL && pair->target != NULL ? fed : NIL)
	{
		const FedTable *table = lfirst(cell);

		if (strcmp(table->target_name, pair->target->name) == 0 &&
			routing_table_has_left(preflight->routing, table->source_name, pair->source->name))
			return true;
	}
	return false;
}

/*
 * Return the source's names of those tables of a preflight that the destination has loaded or
 * followed before.  A table that is now mapped to another table of the target does not count.
 *
 * The target's list of fed tables decides, if it has the table.  Otherwise either the apply
 * progress or our own catalog is enough, because the target may have lost its records.
 */
static List *
find_known_tables(Preflight *preflight, int64 destination_id, const ApplyProgress *progress)
{
	List *recorded = sorted_texts(destination_list_table_names(destination_id));
	List *fed = fed_tables_read(preflight->target, progress->token);
	List *oids = NIL;
	List *names = NIL;
	ListCell *cell;

	foreach(cell, progress->tables)
		oids = lappend_oid(oids, ((TableState *) lfirst(cell))->source_oid);
	oids = sorted_oids(oids);

	foreach(cell, preflight->pairs)
	{
		TablePair *pair = lfirst(cell);
		const char *fed_name = fed_tables_target_name(fed, pair->source->name);
		bool known;

		if (fed_name != NULL)
			known = pair->target == NULL || strcmp(fed_name, pair->target->name) == 0;
		else
			known = sorted_has_text(recorded, pair->source->name) ||
					sorted_has_oid(oids, pair->source->oid) ||
					succeeds_fed_table(preflight, pair, fed);
		if (known)
			names = lappend(names, pair->source->name);
	}
	return names;
}

/*
 * Add an error for each of these tables that has rows outside its routers on the target.  By naming
 * a table, the user lets a resync replace its rows, but not rows that the routers give to others.
 */
static void
refuse_rows_outside(Preflight *preflight, List *pairs)
{
	ListCell *cell;

	if (preflight->routing == NULL)
		return;
	foreach(cell, copy_pairs_maybe_with_rows(preflight->target, pairs))
	{
		TablePair *pair = lfirst(cell);
		const char *name = pair->target->name;
		TableRouting *routing = routing_for_table(preflight->routing, pair->source->name);

		if (routing->row_only &&
			routed_rows_find_outside(preflight->target, name, routing) == OUTSIDE_SOME)
			shared_tables_add_error(
				preflight, name, "resync",
				"Delete the rows outside its routers there, or " LEAVE_OUT_HINT ".");
	}
}

/* Add an error for each of these tables that is shared and not empty, and so cannot be resynced. */
static void
refuse_shared_resync(Preflight *preflight, List *pairs)
{
	List *shared = shared_tables_filter_pairs(preflight->target, pairs);
	ListCell *cell;

	foreach(cell, copy_pairs_maybe_with_rows(preflight->target, shared))
		shared_tables_add_error(
			preflight, ((TablePair *) lfirst(cell))->target->name, "resync",
			"To resync the other tables, " LEAVE_OUT_HINT ". To load it again, "
			"drop the destination, delete the source's rows there, and add the "
			"destination with if_exists => 'append'.");
}

/* Add an error for each of these tables, which are new to a destination, that already has rows. */
static void
refuse_existing_rows(Preflight *preflight, List *pairs)
{
	ListCell *cell;

	foreach(cell, copy_pairs_maybe_with_rows(preflight->target, pairs))
	{
		const char *name = ((TablePair *) lfirst(cell))->target->name;

		preflight_add_error(
			preflight, ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, name,
			psprintf("table %s on node \"%s\" already has rows, which the stream has not put there",
					 name, preflight->target->node->name),
			"Empty it, or " LEAVE_OUT_HINT ". To replace its rows with the source's, "
			"name it in tandem.resync(tables => ...).");
	}
}

/*
 * Decide which tables of a load are to be compared and repaired rather than copied.  Those are the
 * tables that the destination has had before, and the ones in "named", which the user has named in
 * tandem.resync().  Returns their names, sorted for sorted_has_text().
 *
 * This also adds an error for each table that may have rows which are not the stream's to delete.
 */
List *
ownership_choose_resynced(Preflight *preflight, int64 destination_id, List *named)
{
	const char *token = destination_read_or_error(destination_id)->token;
	ApplyProgress *progress = apply_progress_read(preflight->target, token);
	List *known = sorted_texts(find_known_tables(preflight, destination_id, progress));
	List *chosen = sorted_texts(list_concat_copy(known, named));
	List *only_named = NIL;
	List *resynced = NIL;
	List *copied = NIL;
	ListCell *cell;

	destination_upgrade_format(preflight->target, destination_id, progress, preflight->routing);
	foreach(cell, preflight->pairs)
	{
		TablePair *pair = lfirst(cell);

		if (pair->error != NULL)
			continue;
		if (sorted_has_text(chosen, pair->source->name))
		{
			resynced = lappend(resynced, pair);
			if (!sorted_has_text(known, pair->source->name))
				only_named = lappend(only_named, pair);
		}
		else if (!pair->source->of_extension)
			copied = lappend(copied, pair);
	}

	refuse_rows_outside(preflight, only_named);
	refuse_shared_resync(preflight, resynced);
	refuse_existing_rows(preflight, copied);
	return chosen;
}

/*
 * Check a destination that is about to be added by a copy with these options.  With if_exists =>
 * 'append', a table that has rows becomes shared, so add an error for each such table that
 * converges.
 */
void
ownership_check_append(Preflight *preflight, List *options)
{
	List *converging = NIL;
	ListCell *cell;

	if (word_index(option_value(options, "if_exists"), if_exists_words) != IF_EXISTS_APPEND)
		return;
	foreach(cell, streamable_pairs(preflight->pairs))
		if (converges(preflight->routing, ((TablePair *) lfirst(cell))->source->name))
			converging = lappend(converging, lfirst(cell));
	foreach(cell, copy_pairs_maybe_with_rows(preflight->target, converging))
		refuse_converging(preflight, lfirst(cell));
}

/*
 * Check a destination that is about to be added without a copy.  Returns the target's names of the
 * tables that have rows outside their routers, which the caller must record as shared.  Adds an
 * error for each table that converges and is shared, whether newly or from before.
 */
List *
ownership_check_attach(Preflight *preflight)
{
	const Routing *routing = preflight->routing;
	Remote *target = preflight->target;
	List *routed = NIL;
	List *shared = NIL;
	ListCell *cell;

	foreach(cell, routing != NULL ? streamable_pairs(preflight->pairs) : NIL)
	{
		TablePair *pair = lfirst(cell);

		if (routing_for_table(routing, pair->source->name)->condition != NULL)
			routed = lappend(routed, pair);
	}

	/*
	 * The target may be unable to evaluate a router, or may get another answer than the source.  So
	 * a table that seems to have other rows is cleared if it has just the keys that it should.
	 */
	foreach(cell, copy_pairs_maybe_with_rows(target, routed))
	{
		TablePair *pair = lfirst(cell);
		TableRouting *table_routing = routing_for_table(routing, pair->source->name);

		if (routed_rows_find_outside(target, pair->target->name, table_routing) != OUTSIDE_NONE &&
			!routed_rows_have_same_keys(preflight, pair))
			shared = lappend(shared, pair);
	}

	foreach(cell, list_union_ptr(shared, shared_tables_filter_pairs(target, routed)))
		if (converges(routing, ((TablePair *) lfirst(cell))->source->name))
			refuse_converging(preflight, lfirst(cell));
	return pairs_target_names(shared);
}

/*
 * Mark the shared tables in a destination's apply progress, so that no TRUNCATE is applied to them.
 * Raises an error if the destination follows a shared table that converges.  The worker calls this
 * before it applies changes through a new connection, which must not be in a transaction.
 */
void
ownership_mark_shared_tables(Remote *target, int64 destination_id, ApplyProgress *progress,
							 const Routing *routing)
{
	List *fed;
	List *fed_names = NIL;
	List *shared_names;
	ListCell *cell;

	destination_upgrade_format(target, destination_id, progress, routing);
	if (!shared_tables_exist())
		return;
	fed = fed_tables_read(target, progress->token);
	foreach(cell, fed)
		fed_names = lappend(fed_names, ((FedTable *) lfirst(cell))->target_name);
	shared_names = shared_tables_among(target, fed_names);

	foreach(cell, progress->tables)
	{
		TableState *table = lfirst(cell);
		const char *name = fed_tables_target_name(fed, table->name);

		table->shared = name != NULL && sorted_has_text(shared_names, name);
		if (table->shared && table->followed && converges(routing, table->name))
			ereport(ERROR,
					(errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
					 errmsg("table %s on node \"%s\" also holds rows that are not the stream's",
							name, target->node->name),
					 errdetail("Its router reads more than the row, so the node would be sent "
							   "deletes for keys that may be those rows'."),
					 errhint("Drop the destination, or " LEAVE_OUT_HINT " and call "
							 "tandem.resume_stream().")));
	}
}

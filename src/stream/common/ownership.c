/*-------------------------------------------------------------------------
 * ownership.c
 *	  Keep a stream from deleting rows of a target that are not its own.
 *
 * A change deletes only the row that it names.  Three things delete others: a resync, which
 * removes all that the source lacks; a TRUNCATE; and a table that converges, whose node is sent
 * a delete for each changed key that it is not to have.  A shared table (job/shared_tables.c)
 * can bear none of them.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "apply/apply.h"
#include "base/call.h"
#include "base/sorted.h"
#include "base/catalog.h"
#include "base/text.h"
#include "copy/copy.h"
#include "job/job.h"
#include "stream/common/ownership.h"

#define LEAVE_OUT_HINT "take it out of the stream with tandem.alter_stream(drop_tables => ...)"

static bool
converges(const Routing *routing, const char *table)
{
	return routing != NULL && !routing_for_table(routing, table)->row_only;
}

static void
refuse_converging(Preflight *preflight, const char *name)
{
	shared_tables_add_error(preflight, name, "stream to",
							"Its router reads more than the row, so the node is sent deletes for keys "
							"that may be those rows'. Route it by a column or a filter of its own, or "
							"leave it out of the stream.");
}

/*
 * The source's names of the tables that a destination has loaded or followed, other than those
 * that are mapped elsewhere now.  The host's record counts too, as the target's may be lost.
 */
static List *
known_tables(Preflight *preflight, const char *destination_id, const ApplyProgress *ledger)
{
	List *known = array_parse(catalog_query("SELECT ARRAY(SELECT table_name FROM tandem.destination_table"
											" WHERE destination_id = $1::bigint)",
											1, destination_id)
								  ->values[0][0]);
	List *fed = fed_tables_read(preflight->target, ledger->token);
	List *oids = NIL;
	List *names = NIL;
	ListCell *cell;

	known = sorted_texts(known);
	foreach(cell, ledger->tables)
		oids = lappend_oid(oids, ((TableState *) lfirst(cell))->source_oid);
	oids = sorted_oids(oids);

	foreach(cell, preflight->pairs)
	{
		TablePair *pair = lfirst(cell);
		const char *name = pair->source->name;
		const char *fed_name = fed_tables_target_name(fed, name);

		if (fed_name != NULL ? pair->target == NULL || strcmp(fed_name, pair->target->name) == 0
							 : sorted_has_text(known, name) || sorted_has_oid(oids, pair->source->oid))
			names = lappend(names, pair->source->name);
	}
	return names;
}

/* Naming a table lets a resync replace its rows, but not those that its routers give to others. */
static void
refuse_rows_outside(Preflight *preflight, List *pairs)
{
	ListCell *cell;

	foreach(cell, preflight->routing != NULL ? copy_pairs_maybe_with_rows(preflight->target, pairs) : NIL)
	{
		TablePair *pair = lfirst(cell);
		TableRouting *routing = routing_for_table(preflight->routing, pair->source->name);

		if (routing->row_only &&
			rows_outside_routers(preflight->target, pair->target->name, routing) == OUTSIDE_SOME)
			shared_tables_add_error(preflight, pair->target->name, "resync",
									"Delete the rows outside its routers there, or " LEAVE_OUT_HINT ".");
	}
}

/*
 * Decide which tables of a load are to be compared and repaired, and not copied: those that the
 * destination has had, and those that the user has named.  Returns their names, and adds a finding
 * for each table whose rows, or some of them, may not be the stream's to delete.
 */
List *
ownership_choose_resynced(Preflight *preflight, const char *destination_id, List *named)
{
	const char *token = store_row(catalog_query("SELECT token FROM tandem.destination"
												" WHERE destination_id = $1::bigint",
												1, destination_id),
								  "destination")[0];
	ApplyProgress *ledger = apply_progress_read(preflight->target, token);
	List *known = sorted_texts(known_tables(preflight, destination_id, ledger));
	List *chosen = sorted_texts(list_concat_copy(known, named));
	List *taken_over = NIL;
	List *resynced = NIL;
	List *copied = NIL;
	ListCell *cell;

	destination_upgrade_format(preflight->target, destination_id, ledger, preflight->routing);
	foreach(cell, preflight->pairs)
	{
		TablePair *pair = lfirst(cell);

		if (pair->error != NULL)
			continue;
		if (sorted_has_text(chosen, pair->source->name))
			resynced = lappend(resynced, pair);
		else if (!pair->source->of_extension)
			copied = lappend(copied, pair);
		if (sorted_has_text(chosen, pair->source->name) && !sorted_has_text(known, pair->source->name))
			taken_over = lappend(taken_over, pair);
	}

	refuse_rows_outside(preflight, taken_over);

	foreach(cell, copy_pairs_maybe_with_rows(preflight->target, shared_tables_filter_pairs(preflight->target, resynced)))
		shared_tables_add_error(preflight, ((TablePair *) lfirst(cell))->target->name, "resync",
								"To resync the other tables, " LEAVE_OUT_HINT ". To load it again, "
								"drop the destination, delete the source's rows there, and add the "
								"destination with if_exists => 'append'.");
	foreach(cell, copy_pairs_maybe_with_rows(preflight->target, copied))
	{
		const char *name = ((TablePair *) lfirst(cell))->target->name;

		preflight_add_error(preflight, ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, name,
							psprintf("table %s on node \"%s\" already has rows, which the stream has not "
									 "put there",
									 name, preflight->target->node->name),
							"Empty it, or " LEAVE_OUT_HINT ". To replace its rows with the source's, "
							"name it in tandem.resync(tables => ...).");
	}
	return chosen;
}

/* For a destination that is added with these options of a copy. */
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
		refuse_converging(preflight, ((TablePair *) lfirst(cell))->target->name);
}

/*
 * Have the target test its table, which "name" is the canonical name of, against the condition
 * that the source's rows must meet.  The connection must not be in a transaction.
 */
RowsOutside
rows_outside_routers(Remote *target, const char *name, const TableRouting *routing)
{
	const Mapping *mapping = routing->mapping;
	PGresult *result;
	ListCell *cell;

	if (routing->condition == NULL)
		return OUTSIDE_NONE;
	foreach(cell, mapping != NULL ? routing->reads : NIL)
		if (mapping_find_mask(mapping, lfirst(cell)) != NULL ||
			(mapping->limits_columns && !list_has_text(mapping->sent_columns, lfirst(cell))))
			return OUTSIDE_UNKNOWN;

	(void) remote_exec(target, "BEGIN READ ONLY");
	result = remote_try(target, psprintf("SELECT FROM %s r WHERE (%s) IS NOT TRUE AND (tableoid = %s::regclass"
										 " OR pg_partition_root(tableoid) IS NOT NULL) LIMIT 1",
										 name, routing->condition, sql_literal(name)));
	if (remote_failed(result) && sqlstate_is_retryable(remote_sqlstate(result)))
		remote_raise(target, result);
	(void) remote_exec(target, "ROLLBACK");
	if (remote_failed(result))
		return OUTSIDE_UNKNOWN;
	return PQntuples(result) > 0 ? OUTSIDE_SOME : OUTSIDE_NONE;
}

/* The number of a table's rows and a sum over their keys, as one text. */
static char *
key_summary(Remote *remote, const TableInfo *table, const char *key)
{
	return remote_text(remote_exec(remote, psprintf("SELECT count(*) || ' ' || coalesce(sum(('x' ||"
													" left(md5(ROW(%s)::text), 15))::bit(60)::bigint), 0)"
													" FROM %s%s",
													key, table_from_sql(table), table_where_sql(table, NULL))),
					   0, 0);
}

/* Does the target's table have exactly the keys that the routers select on the source? */
static bool
has_routed_keys(Preflight *preflight, const TablePair *pair)
{
	char *key = column_list_sql(pair->source->nkeys > 0 ? table_key_columns(pair->source)
														: pair_written_columns(pair));

	return strcmp(key_summary(preflight->source, pair->source, key),
				  key_summary(preflight->target, pair->target, key)) == 0;
}

/*
 * For a destination that is added without a copy: return the target's names of the tables that
 * have rows outside their routers, and add a finding for each of those that cannot be followed.
 */
List *
ownership_check_attach(Preflight *preflight)
{
	List *routed = NIL;
	List *shared = NIL;
	ListCell *cell;

	foreach(cell, preflight->routing != NULL ? streamable_pairs(preflight->pairs) : NIL)
		if (routing_for_table(preflight->routing, ((TablePair *) lfirst(cell))->source->name)->condition != NULL)
			routed = lappend(routed, lfirst(cell));
	foreach(cell, copy_pairs_maybe_with_rows(preflight->target, routed))
	{
		TablePair *pair = lfirst(cell);
		TableRouting *routing = routing_for_table(preflight->routing, pair->source->name);

		if (rows_outside_routers(preflight->target, pair->target->name, routing) != OUTSIDE_NONE &&
			!has_routed_keys(preflight, pair))
			shared = lappend(shared, pair);
	}
	foreach(cell, list_union_ptr(shared, shared_tables_filter_pairs(preflight->target, routed)))
		if (converges(preflight->routing, ((TablePair *) lfirst(cell))->source->name))
			refuse_converging(preflight, ((TablePair *) lfirst(cell))->target->name);
	return pairs_target_names(shared);
}

/*
 * For a session that is about to apply changes: mark the members whose tables are shared, so that
 * no TRUNCATE is applied to them.  Raises an error if one of those converges.
 */
void
ownership_mark_shared_tables(Remote *target, int64 destination_id, ApplyProgress *ledger,
							 const Routing *routing)
{
	List *fed;
	List *names = NIL;
	ListCell *cell;

	destination_upgrade_format(target, int_text(destination_id), ledger, routing);
	if (!shared_tables_exist())
		return;
	fed = fed_tables_read(target, ledger->token);
	foreach(cell, fed)
		names = lappend(names, ((FedTable *) lfirst(cell))->target_name);
	names = shared_tables_among(target, names);

	foreach(cell, ledger->tables)
	{
		TableState *member = lfirst(cell);
		const char *name = fed_tables_target_name(fed, member->name);

		member->shared = name != NULL && sorted_has_text(names, name);
		if (member->shared && member->followed && converges(routing, member->name))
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

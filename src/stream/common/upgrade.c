/*-------------------------------------------------------------------------
 * upgrade.c
 *	  Bring a destination's records up to the present format when they are first opened.
 *
 * The update script cannot reach a target, so this is done by whoever opens them first.  A step
 * must be safe to repeat, since the new number is written last.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "apply/apply.h"
#include "base/sorted.h"
#include "base/catalog.h"
#include "base/text.h"
#include "job/job.h"
#include "stream/common/ownership.h"

/* How version 0.1 came to a destination's tables, as far as its jobs still tell. */
typedef enum Origin
{
	ORIGIN_COPY,	/* into tables that were empty, or that it emptied */
	ORIGIN_APPEND,	/* if_exists => 'append' */
	ORIGIN_NO_COPY, /* copy => false */
	ORIGIN_PURGED	/* any of those */
} Origin;

/* Sets *existing to the tables that an append did not create, for sorted_has_text(). */
static Origin
read_origin(const char *destination_id, List **existing)
{
	char **row = catalog_query("SELECT j.options ->> 'if_exists', ARRAY(SELECT table_name FROM tandem.job_table t"
							   "   WHERE t.job_id = j.job_id AND NOT created),"
							   "  (SELECT count(*) FROM tandem.job) <"
							   "   (SELECT last_value - (NOT is_called)::int FROM tandem.job_job_id_seq)"
							   " FROM (SELECT) one LEFT JOIN (SELECT j.* FROM tandem.destination d, tandem.job j"
							   "  WHERE destination_id = $1::bigint AND j.target = d.target AND planned"
							   "   AND options ->> 'stream' = stream_id::text AND options ->> 'purpose' = 'add'"
							   "  ORDER BY j.job_id DESC LIMIT 1) j ON true",
							   1, destination_id)
					 ->values[0];

	*existing = sorted_texts(array_parse(row[1]));
	if (row[0] == NULL)
		return *row[2] == 't' ? ORIGIN_PURGED : ORIGIN_NO_COPY;
	return strcmp(row[0], if_exists_words[IF_EXISTS_APPEND]) == 0 ? ORIGIN_APPEND : ORIGIN_COPY;
}

/*
 * Does a table have rows that were written before the destination was added?  The first thing that
 * was made for that is its record of fed tables, and the row type of a table keeps its first xmin.
 */
static bool
has_earlier_rows(Remote *target, const char *token, const char *name)
{
	PGresult *added = remote_query(target,
								   "SELECT age(f.xmin) FROM pg_type f, pg_type t"
								   " WHERE f.typrelid = to_regclass($1) AND t.typrelid = to_regclass($2)"
								   "  AND age(t.xmin) > age(f.xmin) AND has_table_privilege(t.typrelid, 'SELECT')",
								   2, psprintf(FED_TABLE, token), name);

	return PQntuples(added) > 0 &&
		   PQntuples(remote_query(target,
								  psprintf("SELECT FROM %s WHERE age(xmin) > (SELECT age(xmin) FROM pg_type"
										   " WHERE typrelid = to_regclass($1)) LIMIT 1",
										   name),
								  1, psprintf(FED_TABLE, token))) > 0;
}

/*
 * From format 1 to 2.  Version 0.1 did not note which tables had other rows, so this goes by
 * how the destination was added, and by what the tables hold now.
 */
static void
find_shared_tables(Remote *target, const char *destination_id, const char *token,
				   const Routing *routing)
{
	List *existing;
	Origin origin = read_origin(destination_id, &existing);
	List *shared = NIL;
	List *own = NIL;
	ListCell *cell;

	foreach(cell, origin != ORIGIN_COPY ? fed_tables_read(target, token) : NIL)
	{
		FedTable *table = lfirst(cell);
		TableRouting *routed = routing != NULL ? routing_for_table(routing, table->source_name) : NULL;
		bool is_routed = routed != NULL && routed->condition != NULL;
		bool appended = origin == ORIGIN_APPEND
							? sorted_has_text(existing, table->source_name)
							: origin == ORIGIN_PURGED && has_earlier_rows(target, token, table->target_name);
		bool is_shared;

		/*
		 * A table that converges cannot be followed if it is shared, so it takes both signs: its
		 * routers may also fail its own rows, by reading tables that are not the same there.
		 */
		if (is_routed && !routed->row_only)
			is_shared = appended && rows_outside_routers(target, table->target_name, routed) != OUTSIDE_NONE;
		else
			is_shared = appended || (is_routed && origin != ORIGIN_APPEND &&
									 rows_outside_routers(target, table->target_name, routed) == OUTSIDE_SOME);

		if (is_shared)
			shared = lappend(shared, table->target_name);
		else if (appended)
			own = lappend(own, table->target_name);
	}
	shared_tables_remove(target, own);
	shared_tables_add(target, shared);
}

/* The connection must not be in a transaction.  "routing" is the target's, or NULL. */
void
destination_upgrade_format(Remote *target, const char *destination_id, const ApplyProgress *ledger,
						   const Routing *routing)
{
	if (ledger->format == APPLY_PROGRESS_FORMAT)
		return;
	find_shared_tables(target, destination_id, ledger->token, routing);
	apply_progress_set_format(target, ledger->token);
}

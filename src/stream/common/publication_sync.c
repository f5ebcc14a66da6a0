/*-------------------------------------------------------------------------
 * publication_sync.c
 *	  Make a stream's publications list the tables that its patterns select.
 *
 * The publications list partitions and not their parents, and only tables that
 * have a replica identity.  On a published table without one, the application's
 * UPDATE and DELETE would fail.
 *
 * Somebody may edit the list of tables by hand.  Any such edit removes or replaces
 * a publication entry, and a destination resyncs a table whose entry has changed.
 * So it is enough to put the entries right again.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "node/lock_capacity.h"
#include "node/ddl.h"
#include "node/fence_objects.h"
#include "stream/common/internal.h"

/* Like FROM_PUBLISHED_TABLES_SQL, but with the entries of the publication of input tables too. */
#define FROM_BOTH_PUBLICATIONS_SQL \
	FROM_PUBLISHED_TABLES_SQL " OR pubname = $1 || '" INPUTS_PUBLICATION_SUFFIX "'"

/*
 * The comment on the publication of input tables.  It has "table OID:entry OID" for each input
 * table in either publication, as of the last time that we synchronized them.
 */
#define RECORDED_ENTRIES_SQL                                             \
	"(SELECT obj_description(oid, 'pg_publication') FROM pg_publication" \
	" WHERE pubname = $1 || '" INPUTS_PUBLICATION_SUFFIX "')"

/* The statements that alter the publications in one transaction. */
typedef struct Alterations
{
	StringInfoData sql;
	List *tables; /* the OIDs, as strings, of the tables that they lock */
	int64 locks;  /* how many entries of the source's lock table they need */
} Alterations;

static char *
inputs_publication_name(const Stream *stream)
{
	return psprintf("%s" INPUTS_PUBLICATION_SUFFIX, stream->publication);
}

/*
 * Return those of "tables" that must be published anew, so that destinations resync them.
 *
 * If an input table is not published, or somebody else has published it anew, we may have missed
 * changes of it that moved rows between destinations.  That affects every table that is routed by
 * it.
 */
static List *
find_tables_to_republish(Remote *source, const Stream *stream, Routing *routing, List *tables,
						 List *inputs)
{
	List *all = list_concat_copy(tables, inputs);
	List *with_gaps = NIL;
	PGresult *positions = remote_query(
		source,
		"WITH entries AS (SELECT c.oid, c.oid || ':' || r.oid AS entry " FROM_BOTH_PUBLICATIONS_SQL
		"), noted AS (SELECT unnest(string_to_array(" RECORDED_ENTRIES_SQL ", ' ')) AS entry)"
		" SELECT position FROM unnest($2::oid[]) WITH ORDINALITY w(oid, position)"
		" WHERE oid NOT IN (SELECT oid FROM entries) OR oid::text IN"
		"  (SELECT split_part(entry, ':', 1)"
		"   FROM (TABLE noted EXCEPT SELECT entry FROM entries) gone)",
		2, stream->publication, tables_oid_array(all));

	for (int row = 0; row < PQntuples(positions); row++)
		with_gaps = lappend(with_gaps, list_nth(all, (int) remote_int(positions, row, 0) - 1));
	return routing_dependent_tables(routing, tables, with_gaps);
}

/* Record the present entries of the input tables, for the next find_tables_to_republish(). */
static void
record_input_entries(Remote *source, const Stream *stream, List *all_inputs)
{
	PGresult *comment = remote_query(
		source,
		"SELECT quote_nullable(entries)"
		" FROM (SELECT string_agg(oid || ':' || entry, ' ' ORDER BY oid) AS entries"
		"  FROM (SELECT c.oid, r.oid AS entry " FROM_BOTH_PUBLICATIONS_SQL ") e"
		"  WHERE oid = ANY ($2::oid[])) present"
		" WHERE entries IS DISTINCT FROM " RECORDED_ENTRIES_SQL,
		2, stream->publication, tables_oid_array(all_inputs));

	if (PQntuples(comment) > 0)
		(void) remote_exec(source,
						   psprintf("COMMENT ON PUBLICATION %s IS %s",
									inputs_publication_name(stream), PQgetvalue(comment, 0, 0)));
}

/*
 * Add to "plan" the statements that make a publication list exactly these tables, with no row
 * filter, no column list and no schema.  The tables in "republished" are dropped and added again.
 * Without "adds", the statements only drop what does not belong.
 */
static void
plan_alterations(Alterations *plan, Remote *source, const char *publication, List *tables,
				 List *republished, bool adds)
{
	/* The first columns of the query below are the arguments of these. */
	static const char *const actions[] = {"DROP TABLE", "ADD TABLE", "DROP TABLES IN SCHEMA"};
	bool has_filters = source->version >= 150000;
	PGresult *changes = remote_query(
		source,
		psprintf("WITH entries AS (SELECT c.oid, %s AS whole " FROM_PUBLISHED_TABLES_SQL "),"
				 " kept AS (SELECT oid FROM entries WHERE whole OR NOT $4::bool"
				 "  INTERSECT SELECT unnest($2::oid[]) EXCEPT SELECT unnest($3::oid[])),"
				 " dropped AS (SELECT oid FROM entries EXCEPT TABLE kept),"
				 " added AS (SELECT oid FROM unnest($2::oid[]) WITH ORDINALITY w(oid, position)"
				 "  JOIN pg_class USING (oid) WHERE $4::bool AND oid NOT IN (TABLE kept)"
				 "  ORDER BY position)"
				 " SELECT (SELECT " TABLE_LIST_SQL " FROM dropped t),"
				 "  (SELECT " TABLE_LIST_SQL " FROM added t), %s,"
				 "  ARRAY(TABLE dropped UNION TABLE added),"
				 "  2 * (SELECT count(*) FROM dropped) + (SELECT count(*) FROM added)",
				 has_filters ? "prqual IS NULL AND prattrs IS NULL" : "true",
				 has_filters ? "(SELECT string_agg(pnnspid::regnamespace::text, ', ')"
							   " FROM pg_publication_namespace, pg_publication p"
							   " WHERE p.oid = pnpubid AND pubname = $1)"
							 : "NULL"),
		4, publication, tables_oid_array(tables), tables_oid_array(republished), bool_text(adds));

	for (int i = 0; i < (int) lengthof(actions); i++)
		if (!PQgetisnull(changes, 0, i))
			appendStringInfo(&plan->sql, "ALTER PUBLICATION %s %s %s;", publication, actions[i],
							 PQgetvalue(changes, 0, i));
	plan->tables = list_concat(plan->tables, array_parse(PQgetvalue(changes, 0, 3)));
	plan->locks += remote_int(changes, 0, 4);
}

/* Run a plan.  Returns false if the transaction was rolled back, and is to be tried again. */
static bool
run_alterations(const Alterations *plan, Remote *source, DdlAttempts *attempts)
{
	elog(DEBUG1, "pg_tandem is altering the publication of %d tables on node \"%s\"",
		 list_length(plan->tables), source->node->name);
	lock_capacity_require(source, NIL, plan->locks, attempts->purpose);
	return ddl_try(source, plan->sql.data, array_of_texts(plan->tables), attempts);
}

/*
 * Drop from both publications every table that is not in "wanted".  The updates of such a table may
 * be failing, so this gets a transaction of its own and does not wait for the locks on tables that
 * are to be added.
 *
 * If there is anything to drop, this ends the open transaction and returns true.
 */
static bool
unpublish_others(Remote *source, const Stream *stream, List *wanted, DdlAttempts *attempts)
{
	Alterations plan = {0};

	initStringInfo(&plan.sql);
	plan_alterations(&plan, source, stream->publication, wanted, NIL, false);
	plan_alterations(&plan, source, inputs_publication_name(stream), wanted, NIL, false);
	if (plan.sql.len > 0 && run_alterations(&plan, source, attempts))
		(void) remote_exec(source, "COMMIT");
	return plan.sql.len > 0;
}

/*
 * Roll back and raise an error if a table that we are publishing has no replica identity.  The
 * tables were checked before they were locked, so one may have lost it in between.
 */
static void
recheck_identities(Remote *source, const Stream *stream, List *tables)
{
	PGresult *lost = remote_query(
		source,
		"SELECT c.oid::regclass FROM unnest($1::oid[]) w(oid) JOIN pg_class c USING (oid)"
		" WHERE NOT " HAS_IDENTITY_SQL " LIMIT 1",
		1, tables_oid_array(tables));

	if (PQntuples(lost) == 0)
		return;
	(void) remote_exec(source, "ROLLBACK");
	ereport(ERROR,
			(errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
			 errmsg("could not publish the tables of stream \"%s\"", stream->name),
			 errdetail("Table %s has just lost its replica identity.", PQgetvalue(lost, 0, 0)),
			 errhint("Call again.")));
}

/*
 * Put "tables" in the stream's publication and "inputs" in the other.  "accept_sql" is from
 * publication_check_version().  This ends the open transaction, and returns false if that was
 * rolled back and is to be tried again.
 */
static bool
publish_tables(Remote *source, const Stream *stream, List *tables, List *inputs,
			   const char *accept_sql, DdlAttempts *attempts)
{
	Routing *routing = routing_load_unchecked(source, NULL);
	List *republished = NIL;
	List *all_inputs = NIL;
	Alterations plan = {0};

	if (routing != NULL)
	{
		republished = find_tables_to_republish(source, stream, routing, tables, inputs);
		all_inputs = routing_input_tables(routing, source, tables);
	}
	initStringInfo(&plan.sql);
	if (accept_sql != NULL)
	{
		appendStringInfoString(&plan.sql, accept_sql);
		republished = tables;
	}
	plan_alterations(&plan, source, stream->publication, tables, republished, true);
	plan_alterations(&plan, source, inputs_publication_name(stream), inputs, NIL, true);
	if (plan.sql.len > 0)
	{
		if (!run_alterations(&plan, source, attempts))
			return false;
		recheck_identities(source, stream, list_concat_copy(tables, inputs));
	}
	if (routing != NULL)
		record_input_entries(source, stream, all_inputs);
	(void) remote_exec(source, "COMMIT");
	return true;
}

/* Like publication_check_version(), but raises an error if there is a problem. */
static void
require_intact_publication(Remote *source, const Stream *stream, char **accept_sql)
{
	const char *problem = publication_check_version(source, stream, accept_sql);

	if (problem != NULL)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("stream \"%s\" may be missing changes", stream->name),
				 errdetail_internal("%s.", problem),
				 errhint("Its worker makes a new one. "
						 "Call tandem.resync() for each destination.")));
}

/*
 * Publish the tables that the stream's patterns now select, and drop those that no longer belong.
 * The result has the selection, and a finding for each table that could not be published.
 *
 * Commands, jobs and the worker all call this, so an advisory lock on the source lets only one of
 * them work at a time.  The connection must not be in a transaction.  Each step that changes
 * something ends the transaction, and with it the lock, so the loop then starts from the top.
 */
Preflight *
publication_sync(Remote *source, const Stream *stream)
{
	DdlAttempts attempts = {
		.purpose = psprintf("publish the tables of stream \"%s\"", stream->name),
		.timeout_ms = DDL_TIMEOUT_MS};

	fence_allow_own_ddl(source);
	for (;;)
	{
		Preflight *outcome = palloc0(sizeof(Preflight));
		List *need_full_identity;
		List *inputs;
		List *tables;
		char *accept_sql;
		ListCell *cell;

		outcome->source = source;
		(void) remote_exec(
			source, psprintf("BEGIN READ WRITE; SELECT pg_advisory_xact_lock(hashtext('%s'), 0)",
							 stream->publication));

		/* Read the patterns under the lock, or we might undo what a command has just changed. */
		if ((stream = stream_find_by_id(stream->id)) == NULL)
			elog(ERROR, "the stream was dropped");
		require_intact_publication(source, stream, &accept_sql);
		if (stream->full_identity && full_identity_revert(source, stream->publication))
			continue;

		outcome->selection = tables_select_missing_ok(source, stream->tables, stream->exclude);
		tables = prerequisites_check_tables(outcome, outcome->selection->tables,
											stream->full_identity, &need_full_identity, &inputs);
		withholding_drop_findings(outcome, stream->id, NULL);
		if (unpublish_others(source, stream, list_concat_copy(tables, inputs), &attempts))
			continue;

		if (need_full_identity != NIL)
		{
			/* Each of these takes an exclusive lock, and so needs a transaction of its own. */
			(void) remote_exec(source, "ROLLBACK");
			foreach(cell, need_full_identity)
				full_identity_set(source, lfirst(cell));
		}
		else if (publish_tables(source, stream, tables, inputs, accept_sql, &attempts))
			return outcome;
	}
}

/*
 * Return a string that changes whenever something changes in the source's system catalogs that
 * publication_sync() looks at.  It costs far less, so callers poll this first.  *tables gets the
 * number of tables in the database, from which they judge how often they can afford to.
 */
char *
publication_fingerprint(Remote *source, int *tables)
{
	PGresult *result = remote_exec(
		source,
		psprintf("SELECT count(*), concat_ws(' ', sum(hashtext(concat_ws(' ', oid, relname,"
				 "  relnamespace, relowner, relpersistence, relreplident, relam%s))),"
				 " (SELECT sum(hashtext(concat_ws(' ', attrelid, attnum, attgenerated)))"
				 "  FROM pg_attribute WHERE attgenerated <> ''),"
				 " (SELECT sum(hashtext(concat_ws(' ', indrelid, indkey, indisvalid, indimmediate,"
				 "  indisprimary, indisreplident)))"
				 "  FROM pg_index WHERE indisprimary OR indisreplident),"
				 " (SELECT sum(hashtext(nspname)) FROM pg_namespace WHERE nspname !~ '^pg_'),"
				 " (SELECT sum(hashtext(inhrelid || ' ' || inhparent)) FROM pg_inherits),"
				 " (SELECT sum(hashtext(oid || ' ' || xmin)) FROM pg_publication),"
				 " (SELECT sum(oid::bigint) FROM pg_publication_rel)%s), " HAS_CITUS_SQL
				 " FROM pg_class WHERE relkind IN ('r', 'p') AND relpersistence <> 't'",
				 routing_exists_for_source(source->node->name) ? ", relnatts" : "",
				 source->version >= 150000
					 ? ", (SELECT sum(oid::bigint) FROM pg_publication_namespace)"
					 : ""));
	const char *distributed = "";

	if (remote_bool(result, 0, 2))
		distributed = PQgetvalue(
			remote_exec(source, "SELECT sum(logicalrelid::oid::bigint) FROM pg_dist_partition"),
			0, 0);
	*tables = remote_int(result, 0, 0);
	return psprintf("%s %s", PQgetvalue(result, 0, 1), distributed);
}

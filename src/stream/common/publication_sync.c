/*-------------------------------------------------------------------------
 * publication_sync.c
 *	  Keep a stream's publications to the tables that its patterns select.
 *
 * They name leaves, and only such as have a replica identity: on a published table
 * without one, the source's UPDATE and DELETE would fail.
 *
 * Somebody may edit their tables by hand.  Any such edit makes a new entry, which
 * destinations take for a gap, so it is enough to put the entries right again.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "node/lock_capacity.h"
#include "route/route.h"
#include "stream/common/identity.h"
#include "stream/common/publication.h"
#include "stream/common/withholding.h"
#include "stream/common/source_ddl.h"

#define OF_BOTH_PUBLICATIONS OUR_TABLES " OR pubname = $1 || '" INPUTS_PUBLICATION_SUFFIX "'"

/* The second publication's comment has "table:entry" for each table that routers depend on. */
#define NOTED_ENTRIES_SQL                                                \
	"(SELECT obj_description(oid, 'pg_publication') FROM pg_publication" \
	" WHERE pubname = $1 || '" INPUTS_PUBLICATION_SUFFIX "')"

/* Statements for one transaction, with the tables that they lock. */
typedef struct Alterations
{
	StringInfoData sql;
	List *tables; /* OIDs as text */
	int64 locks;
} Alterations;

/*
 * A parent or lookup table may have moved rows unseen if it is not published, or was published
 * anew by somebody else.  The tables that depend on it are to be published anew, which has them
 * levelled.
 */
static List *
tables_to_renew(Remote *source, const Stream *stream, Routing *routing, List *tables, List *inputs)
{
	List *all = list_concat_copy(tables, inputs);
	List *unseen = NIL;
	PGresult *positions = remote_query(
		source,
		"WITH entries AS (SELECT c.oid, c.oid || ':' || r.oid AS entry " OF_BOTH_PUBLICATIONS "),"
		" noted AS (SELECT unnest(string_to_array(" NOTED_ENTRIES_SQL ", ' ')) AS entry)"
		" SELECT position FROM unnest($2::oid[]) WITH ORDINALITY w(oid, position)"
		" WHERE oid NOT IN (SELECT oid FROM entries) OR oid::text IN"
		"  (SELECT split_part(entry, ':', 1)"
		"   FROM (TABLE noted EXCEPT SELECT entry FROM entries) gone)",
		2, stream->publication, tables_oid_array(all));

	for (int row = 0; row < PQntuples(positions); row++)
		unseen = lappend(unseen, list_nth(all, (int) remote_int(positions, row, 0) - 1));
	return routing_dependent_tables(routing, tables, unseen);
}

/* Note the entries that tables_to_renew() is to find the next time. */
static void
note_entries(Remote *source, const Stream *stream, List *depended_on)
{
	PGresult *note = remote_query(
		source,
		"SELECT quote_nullable(entries)"
		" FROM (SELECT string_agg(oid || ':' || entry, ' ' ORDER BY oid) AS entries"
		"  FROM (SELECT c.oid, r.oid AS entry " OF_BOTH_PUBLICATIONS ") e"
		"  WHERE oid = ANY ($2::oid[])) present"
		" WHERE entries IS DISTINCT FROM " NOTED_ENTRIES_SQL,
		2, stream->publication, tables_oid_array(depended_on));

	if (PQntuples(note) > 0)
		(void) remote_exec(source, psprintf("COMMENT ON PUBLICATION %s" INPUTS_PUBLICATION_SUFFIX " IS %s",
											stream->publication, PQgetvalue(note, 0, 0)));
}

/*
 * Add the statements that make a publication name exactly these tables, whole, and no schema.
 * Those in "renewed" get new entries.  Without "adds", the statements only take tables out.
 */
static void
plan_alterations(Alterations *plan, Remote *source, const char *publication, List *tables,
				 List *renewed, bool adds)
{
	bool has_filters = source->version >= 150000;
	PGresult *changes = remote_query(
		source,
		psprintf("WITH entries AS (SELECT c.oid, %s AS whole " OUR_TABLES "),"
				 " kept AS (SELECT oid FROM entries WHERE whole OR NOT $4::bool"
				 "  INTERSECT SELECT unnest($2::oid[]) EXCEPT SELECT unnest($3::oid[])),"
				 " dropped AS (SELECT oid FROM entries EXCEPT TABLE kept),"
				 " added AS (SELECT oid FROM unnest($2::oid[]) WITH ORDINALITY w(oid, position)"
				 "  JOIN pg_class USING (oid) WHERE $4::bool AND oid NOT IN (TABLE kept)"
				 "  ORDER BY position)"
				 " SELECT (SELECT string_agg('ONLY ' || oid::regclass, ', ') FROM dropped),"
				 "  (SELECT string_agg('ONLY ' || oid::regclass, ', ') FROM added), %s,"
				 "  ARRAY(TABLE dropped UNION TABLE added),"
				 "  2 * (SELECT count(*) FROM dropped) + (SELECT count(*) FROM added)",
				 has_filters ? "prqual IS NULL AND prattrs IS NULL" : "true",
				 has_filters ? "(SELECT string_agg(pnnspid::regnamespace::text, ', ')"
							   " FROM pg_publication_namespace, pg_publication p"
							   " WHERE p.oid = pnpubid AND pubname = $1)"
							 : "NULL"),
		4, publication, tables_oid_array(tables), tables_oid_array(renewed), bool_text(adds));
	static const char *const actions[] = {"DROP TABLE", "ADD TABLE", "DROP TABLES IN SCHEMA"};

	for (int i = 0; i < (int) lengthof(actions); i++)
		if (!PQgetisnull(changes, 0, i))
			appendStringInfo(&plan->sql, "ALTER PUBLICATION %s %s %s;", publication, actions[i],
							 PQgetvalue(changes, 0, i));
	plan->tables = list_concat(plan->tables, array_parse(PQgetvalue(changes, 0, 3)));
	plan->locks += remote_int(changes, 0, 4);
}

/* Returns false if the transaction was rolled back, and is to be tried again. */
static bool
run_alterations(const Alterations *plan, Remote *source, DdlAttempts *attempts)
{
	lock_capacity_require(source, NIL, plan->locks, attempts->purpose);
	return source_ddl_try(source, plan->sql.data, array_of_texts(plan->tables), attempts);
}

/*
 * Take out the tables that no longer belong.  Their updates may be failing, so this does not
 * wait for the tables that are to be added.  If there are any, it ends the transaction and
 * returns true.
 */
static bool
unpublish_others(Remote *source, const Stream *stream, List *all, DdlAttempts *attempts)
{
	Alterations plan = {0};

	initStringInfo(&plan.sql);
	plan_alterations(&plan, source, stream->publication, all, NIL, false);
	plan_alterations(&plan, source, psprintf("%s" INPUTS_PUBLICATION_SUFFIX, stream->publication), all, NIL,
					 false);
	if (plan.sql.len > 0 && run_alterations(&plan, source, attempts))
		(void) remote_exec(source, "COMMIT");
	return plan.sql.len > 0;
}

/* The tables were checked before they were locked. */
static void
confirm_identities(Remote *source, const Stream *stream, List *tables)
{
	PGresult *lost = remote_query(source, "SELECT c.oid::regclass FROM unnest($1::oid[]) w(oid) JOIN pg_class c USING (oid) WHERE NOT " HAS_IDENTITY_SQL " LIMIT 1",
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
 * This ends the transaction that it is called in, and returns false if it is to be tried again.
 * "handed_over" is from publication_check_version().
 */
static bool
publish(Remote *source, const Stream *stream, List *tables, List *inputs, const char *handed_over,
		DdlAttempts *attempts)
{
	Routing *routing = routing_load_unchecked(source, NULL);
	List *renewed = routing != NULL ? tables_to_renew(source, stream, routing, tables, inputs) : NIL;
	List *depended_on = routing != NULL ? routing_input_tables(routing, source, tables) : NIL;
	Alterations plan = {0};

	initStringInfo(&plan.sql);
	if (handed_over != NULL)
	{
		appendStringInfoString(&plan.sql, handed_over);
		renewed = tables;
	}
	plan_alterations(&plan, source, stream->publication, tables, renewed, true);
	plan_alterations(&plan, source, psprintf("%s" INPUTS_PUBLICATION_SUFFIX, stream->publication), inputs, NIL,
					 true);
	if (plan.sql.len > 0)
	{
		if (!run_alterations(&plan, source, attempts))
			return false;
		confirm_identities(source, stream, list_concat_copy(tables, inputs));
	}
	if (routing != NULL)
		note_entries(source, stream, depended_on);
	(void) remote_exec(source, "COMMIT");
	return true;
}

static void
require_publication(Remote *source, const Stream *stream, char **handed_over)
{
	const char *fault = publication_check_version(source, stream, handed_over);

	if (fault != NULL)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("stream \"%s\" may be missing changes", stream->name),
				 errdetail_internal("%s.", fault),
				 errhint("Its worker makes a new one. Call tandem.resync() for each destination.")));
}

/* Publish what is new and drop what no longer belongs.  The findings say what could not be. */
Preflight *
publication_sync(Remote *source, const Stream *stream)
{
	DdlAttempts attempts = {
		.purpose = psprintf("publish the tables of stream \"%s\"", stream->name),
		.patience_ms = PUBLISH_PATIENCE_MS};

	for (;;)
	{
		Preflight *outcome = palloc0(sizeof(Preflight));
		List *to_widen;
		List *inputs;
		List *tables;
		char *handed_over;
		ListCell *cell;

		/* The patterns are read under the lock, lest we undo what a call has just changed. */
		outcome->source = source;
		(void) remote_exec(source, psprintf("BEGIN READ WRITE; SELECT pg_advisory_xact_lock(hashtext('%s'), 0)", stream->publication));
		if ((stream = stream_find_by_id(stream->id)) == NULL)
			elog(ERROR, "the stream was dropped");
		require_publication(source, stream, &handed_over);
		if (stream->full_identity && full_identity_revert(source, stream->publication))
			continue;
		outcome->selection = tables_select_missing_ok(source, stream->tables, stream->exclude);
		tables = prerequisites_check_tables(outcome, outcome->selection->tables, stream->full_identity, &to_widen, &inputs);
		withholding_excuse(outcome, int_text(stream->id), NULL);
		if (unpublish_others(source, stream, list_concat_copy(tables, inputs), &attempts))
			continue;
		if (to_widen == NIL && publish(source, stream, tables, inputs, handed_over, &attempts))
			return outcome;
		if (to_widen != NIL)
			(void) remote_exec(source, "ROLLBACK");
		foreach(cell, to_widen)
			full_identity_set(source, lfirst(cell));
	}
}

/* A text that changes with whatever publication_sync() looks at, and costs far less; and how many tables that is. */
char *
publication_fingerprint(Remote *source, int *tables)
{
	PGresult *result = remote_exec(
		source,
		psprintf("SELECT count(*), concat_ws(' ', sum(hashtext(concat_ws(' ', oid, relname,"
				 "  relnamespace, relowner, relpersistence, relreplident, relnatts, relam))),"
				 " (SELECT sum(hashtext(concat_ws(' ', indrelid, indkey, indisvalid, indimmediate,"
				 "  indisprimary, indisreplident)))"
				 "  FROM pg_index WHERE indisprimary OR indisreplident),"
				 " (SELECT sum(hashtext(nspname)) FROM pg_namespace WHERE nspname !~ '^pg_'),"
				 " (SELECT sum(hashtext(inhrelid || ' ' || inhparent)) FROM pg_inherits),"
				 " (SELECT sum(hashtext(oid || ' ' || xmin)) FROM pg_publication),"
				 " (SELECT sum(oid::bigint) FROM pg_publication_rel)%s), " HAS_CITUS_SQL
				 " FROM pg_class WHERE relkind IN ('r', 'p') AND relpersistence <> 't'",
				 source->version >= 150000
					 ? ", (SELECT sum(oid::bigint) FROM pg_publication_namespace)"
					 : ""));
	const char *distributed = "";

	if (remote_bool(result, 0, 2))
		distributed = PQgetvalue(remote_exec(source, "SELECT sum(logicalrelid::oid::bigint)"
													 " FROM pg_dist_partition"),
								 0, 0);
	*tables = remote_int(result, 0, 0);
	return psprintf("%s %s", PQgetvalue(result, 0, 1), distributed);
}

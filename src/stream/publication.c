/*-------------------------------------------------------------------------
 * publication.c
 *	  Keep a stream's publication to the tables that its patterns select.
 *
 * The publication is the record of which tables a stream has.  It names leaves,
 * and only such as have a replica identity: on a published table without one, the
 * source's UPDATE and DELETE would fail.
 *
 * A second one has the parent and lookup tables that routers depend on and the
 * stream does not have.  Their changes move rows, but go to no destination.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "node/locks.h"
#include "route/route.h"
#include "stream/identity.h"
#include "stream/stream.h"

/* While we wait for a table's lock, the application waits behind us. */
#define LOCK_TIMEOUT "1500ms"

/* Dropping a publication takes a lock for each of its tables, so a larger one is first emptied in parts. */
#define TABLES_PER_DROP "300"

#define OUR_TABLES "FROM pg_publication p JOIN pg_publication_rel r ON prpubid = p.oid" \
				   " JOIN pg_class c ON c.oid = prrelid JOIN pg_namespace n ON n.oid = relnamespace WHERE pubname = $1"

/* The publication's tables, as members that could be joined. */
List *
publication_members(Remote *source, const Stream *stream)
{
	PGresult *result = remote_query(source, "SELECT nspname, relname, c.oid, r.oid " OUR_TABLES " ORDER BY 1, 2", 1, pstrdup(stream->publication));
	List *members = NIL;

	for (int row = 0; row < PQntuples(result); row++)
	{
		Member *member = palloc0(sizeof(Member));

		member->name = canonical_name(PQgetvalue(result, row, 0), PQgetvalue(result, row, 1));
		member->source_oid = remote_int(result, row, 2);
		member->epoch = remote_int(result, row, 3);
		members = lappend(members, member);
	}
	return members;
}

static void
shrink_publication(Remote *source, const char *publication)
{
	for (;;)
	{
		PGresult *part = remote_query(source,
									  "SELECT string_agg('ONLY ' || oid::regclass, ', ') FROM (SELECT c.oid " OUR_TABLES
									  " OFFSET " TABLES_PER_DROP " LIMIT " TABLES_PER_DROP ") part",
									  1, publication);

		if (PQgetisnull(part, 0, 0))
			return;
		(void) remote_exec(source, psprintf("BEGIN READ WRITE; ALTER PUBLICATION %s DROP TABLE %s; COMMIT", publication, PQgetvalue(part, 0, 0)));
	}
}

void
publication_drop(Remote *source, const Stream *stream)
{
	char *name = pstrdup(stream->publication); /* a worker's stream does not outlast a wait */

	shrink_publication(source, name);
	shrink_publication(source, psprintf("%s" INPUTS_SUFFIX, name));
	(void) remote_exec(source, psprintf("BEGIN READ WRITE; DROP PUBLICATION IF EXISTS %s, %s" INPUTS_SUFFIX "; COMMIT", name, name));
}

/* Are both of the stream's publications there? */
bool
publication_exists(Remote *source, const Stream *stream)
{
	return PQntuples(remote_query(source, "SELECT FROM pg_publication WHERE pubname IN ($1::text, $1::text || '" INPUTS_SUFFIX "')",
								  1, pstrdup(stream->publication))) == 2;
}

/* A table's epoch is new each time that it is published.  Invalid if it is not, under this name. */
Oid
publication_epoch(Remote *source, const Stream *stream, const ChangeTable *table)
{
	PGresult *result = remote_query(source, "SELECT r.oid " OUR_TABLES " AND c.oid = $2::oid AND nspname = $3 AND relname = $4",
									4, pstrdup(stream->publication), int_text(table->oid), table->schema, table->relname);

	return PQntuples(result) > 0 ? (Oid) remote_int(result, 0, 0) : InvalidOid;
}

/*
 * A parent or lookup table that is not published yet may have moved rows unseen.  The
 * tables that depend on it are to be published anew, which has them levelled.
 */
static List *
tables_to_renew(Remote *source, const Stream *stream, List *tables, List *inputs)
{
	Routing *routing = routing_read(source, NULL);
	List *all = list_concat_copy(tables, inputs);
	List *unseen = NIL;
	PGresult *positions;

	if (routing == NULL)
		return NIL;
	positions = remote_query(source,
							 "SELECT position FROM unnest($2::oid[]) WITH ORDINALITY w(oid, position) WHERE oid NOT IN (SELECT c.oid " OUR_TABLES
							 " OR pubname = $1 || '" INPUTS_SUFFIX "')",
							 2, stream->publication, tables_oid_array(all));
	for (int row = 0; row < PQntuples(positions); row++)
		unseen = lappend(unseen, list_nth(all, (int) remote_int(positions, row, 0) - 1));
	return routing_dependents(routing, tables, unseen);
}

/* The statements that make a publication name exactly these tables, some of them anew.  Returns how many locks they take. */
static int64
append_alterations(StringInfo sql, Remote *source, const char *publication, List *tables, List *renewed)
{
	PGresult *changes = remote_query(source,
									 "SELECT dropped.names, added.names, 2 * dropped.count + added.count"
									 " FROM (SELECT string_agg('ONLY ' || c.oid::regclass, ', ') AS names, count(*) " OUR_TABLES
									 "   AND c.oid NOT IN (SELECT unnest($2::oid[]) EXCEPT SELECT unnest($3::oid[]))) dropped,"
									 "  (SELECT string_agg('ONLY ' || oid::regclass, ', ') AS names, count(*) FROM unnest($2::oid[]) w(oid)"
									 "   WHERE oid NOT IN (SELECT c.oid " OUR_TABLES " EXCEPT SELECT unnest($3::oid[]))) added",
									 3, publication, tables_oid_array(tables), tables_oid_array(renewed));

	for (int add = 0; add <= 1; add++)
		if (!PQgetisnull(changes, 0, add))
			appendStringInfo(sql, "ALTER PUBLICATION %s %s TABLE %s;", publication, add ? "ADD" : "DROP", PQgetvalue(changes, 0, add));
	return remote_int(changes, 0, 2);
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

/* Run statements in a transaction.  If one of the tables is not free soon, name a lock that is held in a mode like "modes". */
static void
run_or_name_lock(Remote *source, const Stream *stream, const char *sql, List *tables, const char *modes)
{
	PGresult *result = remote_try(source, psprintf("SET LOCAL lock_timeout = '" LOCK_TIMEOUT "'; %s", sql));

	if (remote_failed(result) && remote_sqlstate(result) == ERRCODE_LOCK_NOT_AVAILABLE)
	{
		(void) remote_exec(source, "ROLLBACK");
		result = remote_query(source,
							  "SELECT format('Table %s is locked by process %s.', relation::regclass, pid) FROM pg_locks"
							  " WHERE granted AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
							  "  AND relation = ANY ($1::oid[]) AND mode ~ $2",
							  2, tables_oid_array(tables), modes);
		ereport(ERROR,
				(errcode(ERRCODE_LOCK_NOT_AVAILABLE),
				 errmsg("could not publish the tables of stream \"%s\"", stream->name),
				 PQntuples(result) > 0 ? errdetail_internal("%s", PQgetvalue(result, 0, 0)) : 0,
				 errhint("Try again when that transaction has ended. If it is the calling one, COMMIT first.")));
	}
	if (remote_failed(result))
		remote_raise(source, result);
}

/* Each in a transaction of its own: were we to hold one table and wait for another, a writer could die in a deadlock with us. */
static void
widen_identities(Remote *source, const Stream *stream, List *tables)
{
	ListCell *cell;

	foreach(cell, tables)
	{
		TableInfo *table = lfirst(cell);

		(void) remote_exec(source, "BEGIN READ WRITE");
		run_or_name_lock(source, stream, psprintf("ALTER TABLE %s REPLICA IDENTITY FULL; COMMIT", table->only), list_make1(table), "");
	}
}

/* This ends the transaction that it is called in. */
static void
publish(Remote *source, const Stream *stream, List *tables, List *inputs)
{
	List *all = list_concat_copy(tables, inputs);
	StringInfoData sql;
	int64 locks;

	initStringInfo(&sql);
	locks = append_alterations(&sql, source, stream->publication, tables, tables_to_renew(source, stream, tables, inputs));
	locks += append_alterations(&sql, source, psprintf("%s" INPUTS_SUFFIX, stream->publication), inputs, NIL);
	locks_require_room(source, NIL, locks, psprintf("publish the tables of stream \"%s\"", stream->name));
	if (sql.len > 0)
	{
		run_or_name_lock(source, stream, sql.data, all, "^(?!AccessShare|Row)");
		confirm_identities(source, stream, all);
	}
	(void) remote_exec(source, "COMMIT");
}

/* The tables are those that fitness_check_tables() has passed. */
void
publication_create(Remote *source, const Stream *stream, List *tables, List *to_widen)
{
	const char *options = source->version >= 180000 ? " WITH (publish_generated_columns = stored)" : "";

	widen_identities(source, stream, to_widen);
	(void) remote_exec(source, psprintf("BEGIN READ WRITE; CREATE PUBLICATION %s%s; CREATE PUBLICATION %s" INPUTS_SUFFIX "%s",
										stream->publication, options, stream->publication, options));
	publish(source, stream, tables, NIL);
}

/* Publish what is new and drop what no longer belongs.  The findings say what could not be. */
Preflight *
publication_sync(Remote *source, const Stream *stream)
{
	for (;;)
	{
		Preflight *outcome = palloc0(sizeof(Preflight));
		List *to_widen;
		List *inputs;
		List *tables;

		/* The patterns are read under the lock, lest we undo what a call has just changed. */
		outcome->source = source;
		(void) remote_exec(source, psprintf("BEGIN READ WRITE; SELECT pg_advisory_xact_lock(hashtext('%s'), 0)", stream->publication));
		if ((stream = stream_load(stream->id)) == NULL)
			elog(ERROR, "the stream was dropped");
		outcome->selection = tables_select_leniently(source, stream->tables, stream->exclude);
		tables = fitness_check_tables(outcome, outcome->selection->tables, stream->full_identity, &to_widen, &inputs);
		if (to_widen == NIL)
		{
			publish(source, stream, tables, inputs);
			return outcome;
		}
		(void) remote_exec(source, "ROLLBACK");
		widen_identities(source, stream, to_widen);
	}
}

/* A text that changes with whatever publication_sync() looks at, and costs far less; and how many tables that is. */
char *
publication_fingerprint(Remote *source, int *tables)
{
	PGresult *result = remote_exec(source,
								   "SELECT count(*), concat_ws(' ',"
								   " sum(hashtext(concat_ws(' ', oid, relname, relnamespace, relowner, relpersistence, relreplident, relnatts))),"
								   " (SELECT sum(hashtext(concat_ws(' ', indrelid, indkey, indisvalid, indimmediate, indisprimary, indisreplident)))"
								   "  FROM pg_index WHERE indisprimary OR indisreplident),"
								   " (SELECT sum(hashtext(nspname)) FROM pg_namespace WHERE nspname !~ '^pg_'),"
								   " (SELECT sum(hashtext(inhrelid || ' ' || inhparent)) FROM pg_inherits),"
								   " (SELECT sum(oid::bigint) FROM pg_publication_rel))"
								   " FROM pg_class WHERE relkind IN ('r', 'p') AND relpersistence <> 't'");

	*tables = remote_int(result, 0, 0);
	return remote_text(result, 0, 1);
}

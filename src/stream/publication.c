/*-------------------------------------------------------------------------
 * publication.c
 *	  Create, read and drop a stream's publications.
 *
 * The publication is the record of which tables a stream has.  A second one has the
 * parent and lookup tables that routers depend on and the stream does not have.
 * Their changes move rows, but go to no destination.  publish.c fills both.
 *
 * Decoding obeys a publication as it was at the time of each change, so an edit of its
 * options loses changes even if it is undone at once.  We never update our rows in
 * pg_publication, and so any new version of one means that changes may be missing.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/store.h"
#include "base/text.h"
#include "stream/publication.h"
#include "stream/yield.h"

/* Dropping a publication takes a lock for each of its tables, so a larger one is first emptied in parts. */
#define TABLES_PER_DROP "300"

#define DROP_PATIENCE_MS 30000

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

/* A table's epoch is new each time that it is published.  Invalid if it is not, under this name. */
Oid
publication_epoch(Remote *source, const Stream *stream, const ChangeTable *table)
{
	PGresult *result = remote_query(source, "SELECT r.oid " OUR_TABLES " AND c.oid = $2::oid AND nspname = $3 AND relname = $4",
									4, pstrdup(stream->publication), int_text(table->oid), table->schema, table->relname);

	return PQntuples(result) > 0 ? (Oid) remote_int(result, 0, 0) : InvalidOid;
}

/*
 * Return what identifies the present rows of both publications, or NULL if one is missing.
 * *as_made is set to whether they have the options that we would give them.
 */
static char *
read_version(Remote *source, const char *publication, bool *as_made)
{
	PGresult *result = remote_query(
		source,
		"SELECT string_agg(oid || '/' || xmin, ' ' ORDER BY pubname), bool_and(pubinsert AND pubupdate"
		"  AND pubdelete AND pubtruncate AND NOT pubviaroot AND NOT puballtables"
		"  AND coalesce(to_jsonb(p) ->> 'pubgencols', 's') = 's')"
		" FROM pg_publication p WHERE pubname IN ($1::text, $1::text || '" INPUTS_SUFFIX "')"
		" HAVING count(*) = 2",
		1, publication);

	*as_made = PQntuples(result) > 0 && remote_bool(result, 0, 1);
	return PQntuples(result) > 0 ? remote_text(result, 0, 0) : NULL;
}

/* Return why the stream's publications may have left changes out, or NULL if they are as made. */
const char *
publication_fault(Remote *source, const Stream *stream)
{
	char *id = pstrdup(stream->id); /* a worker's stream does not outlast a wait */
	bool as_made;
	char *version = read_version(source, pstrdup(stream->publication), &as_made);

	if (version == NULL)
		return "The stream's publication was dropped";
	if (!as_made || store_query("SELECT FROM tandem.stream WHERE stream_id = $1::bigint"
								" AND publication_version <> $2",
								2, id, version)
							->count > 0)
		return "The stream's publication was altered or made anew";
	return NULL;
}

bool
publication_exists(Remote *source, const Stream *stream)
{
	return publication_fault(source, stream) == NULL;
}

/* Version 0.1 recorded no version, so the worker takes the first one that it finds in order. */
void
publication_record_version(Remote *source, const Stream *stream)
{
	char *id = pstrdup(stream->id);
	bool as_made;
	char *version = read_version(source, pstrdup(stream->publication), &as_made);

	if (as_made)
		(void) store_query("UPDATE tandem.stream SET publication_version = $2"
						   " WHERE stream_id = $1::bigint AND publication_version IS NULL",
						   2, id, version);
}

/* Create both publications, empty.  The caller is a background process. */
void
publication_create(Remote *source, const Stream *stream)
{
	const char *options =
		source->version >= 180000 ? " WITH (publish_generated_columns = stored)" : "";
	char *id = pstrdup(stream->id);
	char *name = pstrdup(stream->publication);
	char *version;
	bool as_made;

	(void) remote_exec(source, psprintf("BEGIN READ WRITE; CREATE PUBLICATION %s%s;"
										"CREATE PUBLICATION %s" INPUTS_SUFFIX "%s",
										name, options, name, options));
	version = read_version(source, name, &as_made);
	(void) store_query("UPDATE tandem.stream SET publication_version = $2"
					   " WHERE stream_id = $1::bigint",
					   2, id, version);
	store_flush();
	(void) remote_exec(source, "COMMIT");
}

/* Tables that others have locked are left for DROP PUBLICATION, which needs no lock on them. */
static void
shrink_publication(Remote *source, const char *publication, Attempts *attempts)
{
	for (;;)
	{
		PGresult *part = remote_query(
			source,
			"SELECT string_agg('ONLY ' || oid::regclass, ', ') FROM (SELECT c.oid " OUR_TABLES
			"  AND c.oid NOT IN (SELECT relation FROM pg_locks WHERE locktype = 'relation'"
			"   AND mode !~ '^(AccessShare|Row|SIRead)' AND database ="
			"    (SELECT oid FROM pg_database WHERE datname = current_database()))"
			" OFFSET " TABLES_PER_DROP " LIMIT " TABLES_PER_DROP ") part",
			1, publication);

		if (PQgetisnull(part, 0, 0))
			return;
		(void) remote_exec(source, "BEGIN READ WRITE");
		(void) yield_run(source,
						 psprintf("ALTER PUBLICATION %s DROP TABLE %s; COMMIT", publication,
								  PQgetvalue(part, 0, 0)),
						 "{}", attempts);
	}
}

void
publication_drop(Remote *source, const Stream *stream)
{
	char *name = pstrdup(stream->publication);
	char *inputs = psprintf("%s" INPUTS_SUFFIX, name);
	Attempts attempts = {
		.purpose = psprintf("drop the publication of stream \"%s\"", stream->name),
		.patience_ms = DROP_PATIENCE_MS};

	shrink_publication(source, name, &attempts);
	shrink_publication(source, inputs, &attempts);
	do
		(void) remote_exec(source, "BEGIN READ WRITE");
	while (!yield_run(source, psprintf("DROP PUBLICATION IF EXISTS %s, %s; COMMIT", name, inputs),
					  "{}", &attempts));
}

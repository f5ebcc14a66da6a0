/*-------------------------------------------------------------------------
 * publication.c
 *	  Create, read and drop a stream's publications.
 *
 * The publication is the record of which tables a stream has.  A second one has the
 * parent and lookup tables that routers depend on and the stream does not have.
 * Their changes move rows, but go to no destination.  publication_sync.c fills both.
 *
 * Decoding obeys a publication as it was at the time of each change, so an edit of its
 * options loses changes even if it is undone at once.  We never update our rows in
 * pg_publication, and so any new version of one means that changes may be missing.
 *
 * The exception is a new owner, as by REASSIGN OWNED.  That is no reason to give up the
 * slot, but it could hide such an edit.  So the tables are published anew, which has
 * them resynced, and the publication's comment then has the version in force.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/catalog.h"
#include "base/text.h"
#include "stream/common/publication.h"
#include "stream/common/source_ddl.h"

/* Dropping a publication takes a lock for each of its tables, so a larger one is first emptied in parts. */
#define TABLES_PER_DROP "300"

#define DROP_PATIENCE_MS 30000

/* The publication's tables, as members that could be joined. */
List *
publication_list_tables(Remote *source, const Stream *stream)
{
	PGresult *result = remote_query(source, "SELECT nspname, relname, c.oid, r.oid " OUR_TABLES " ORDER BY 1, 2", 1, pstrdup(stream->publication));
	List *members = NIL;

	for (int row = 0; row < PQntuples(result); row++)
	{
		TableState *member = palloc0(sizeof(TableState));

		member->name = canonical_name(PQgetvalue(result, row, 0), PQgetvalue(result, row, 1));
		member->source_oid = remote_int(result, row, 2);
		member->publication_entry = remote_int(result, row, 3);
		members = lappend(members, member);
	}
	return members;
}

/* A table's epoch is new each time that it is published.  Invalid if it is not, under this name. */
Oid
publication_find_entry(Remote *source, const Stream *stream, const ChangeTable *table)
{
	PGresult *result = remote_query(source, "SELECT r.oid " OUR_TABLES " AND c.oid = $2::oid AND nspname = $3 AND relname = $4",
									4, pstrdup(stream->publication), int_text(table->oid), table->schema, table->relname);

	return PQntuples(result) > 0 ? (Oid) remote_int(result, 0, 0) : InvalidOid;
}

/* The rows of both publications in pg_publication. */
typedef struct Version
{
	char *text;	  /* "OIDs;owners;xmins", or NULL if one is missing */
	char *noted;  /* the comment, if that is an earlier or equal version of the same rows */
	bool as_made; /* do they have the options that we would give them? */
} Version;

static Version
read_version(Remote *source, const char *publication)
{
	PGresult *result = remote_query(
		source,
		"SELECT concat_ws(';', oids, owners, xmins),"
		"  CASE WHEN starts_with(note, oids || ';') THEN note END, as_made"
		" FROM (SELECT string_agg(oid::text, ' ' ORDER BY pubname) AS oids,"
		"   string_agg(pubowner::text, ' ' ORDER BY pubname) AS owners,"
		"   string_agg(xmin::text, ' ' ORDER BY pubname) AS xmins,"
		"   min(obj_description(oid, 'pg_publication')) FILTER (WHERE pubname = $1) AS note,"
		"   bool_and(pubinsert AND pubupdate AND pubdelete AND pubtruncate AND NOT pubviaroot"
		"    AND NOT puballtables AND coalesce(to_jsonb(p) ->> 'pubgencols', 's') = 's') AS as_made"
		"  FROM pg_publication p WHERE pubname IN ($1::text, $1::text || '" INPUTS_PUBLICATION_SUFFIX "')"
		"  HAVING count(*) = 2) v",
		1, publication);

	if (PQntuples(result) == 0)
		return (Version) {0};
	return (Version) {remote_text(result, 0, 0), remote_text(result, 0, 1),
					  remote_bool(result, 0, 2)};
}

/*
 * Return why the stream's publications may have left changes out, or NULL if they are in order.
 * If they have a new owner, *handed_over gets the statement which records that their tables have
 * been published anew since; otherwise it gets NULL.
 */
const char *
publication_check_version(Remote *source, const Stream *stream, char **handed_over)
{
	char *id = pstrdup(int_text(stream->id)); /* a worker's stream does not outlast a wait */
	char *name = pstrdup(stream->publication);
	Version version = read_version(source, name);
	CatalogResult *changed;

	*handed_over = NULL;
	if (version.text == NULL)
		return "The stream's publication was dropped";
	changed = catalog_query("SELECT split_part(known, ';', 1) = split_part($2, ';', 1)"
							"  AND split_part(known, ';', 2) <> split_part($2, ';', 2)"
							" FROM tandem.stream, coalesce($3, publication_version) known"
							" WHERE stream_id = $1::bigint AND known <> $2",
							3, id, version.text, version.noted);
	if (!version.as_made || (changed->count > 0 && *changed->values[0][0] == 'f'))
		return "The stream's publication was altered or made anew";
	if (changed->count > 0)
		*handed_over = psprintf("COMMENT ON PUBLICATION %s IS %s;", name, sql_literal(version.text));
	return NULL;
}

const char *
publication_find_problem(Remote *source, const Stream *stream)
{
	char *handed_over;

	return publication_check_version(source, stream, &handed_over);
}

/* Version 0.1 recorded no version, so the worker takes the first one that it finds in order. */
void
publication_record_version(Remote *source, const Stream *stream)
{
	char *id = pstrdup(int_text(stream->id));
	Version version = read_version(source, pstrdup(stream->publication));

	if (version.as_made)
		(void) catalog_query("UPDATE tandem.stream SET publication_version = $2"
							 " WHERE stream_id = $1::bigint AND publication_version IS NULL",
							 2, id, version.text);
}

/* Create both publications, empty.  The caller is a background process. */
void
publication_create(Remote *source, const Stream *stream)
{
	const char *options =
		source->version >= 180000 ? " WITH (publish_generated_columns = stored)" : "";
	char *id = pstrdup(int_text(stream->id));
	char *name = pstrdup(stream->publication);

	(void) remote_exec(source, psprintf("BEGIN READ WRITE; CREATE PUBLICATION %s%s;"
										"CREATE PUBLICATION %s" INPUTS_PUBLICATION_SUFFIX "%s",
										name, options, name, options));
	(void) catalog_query("UPDATE tandem.stream SET publication_version = $2"
						 " WHERE stream_id = $1::bigint",
						 2, id, read_version(source, name).text);
	catalog_flush();
	(void) remote_exec(source, "COMMIT");
}

/* Tables that others have locked are left for DROP PUBLICATION, which needs no lock on them. */
static void
shrink_publication(Remote *source, const char *publication, DdlAttempts *attempts)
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
		(void) source_ddl_try(source,
							  psprintf("ALTER PUBLICATION %s DROP TABLE %s; COMMIT", publication,
									   PQgetvalue(part, 0, 0)),
							  "{}", attempts);
	}
}

void
publication_drop(Remote *source, const Stream *stream)
{
	char *name = pstrdup(stream->publication);
	char *inputs = psprintf("%s" INPUTS_PUBLICATION_SUFFIX, name);
	DdlAttempts attempts = {
		.purpose = psprintf("drop the publication of stream \"%s\"", stream->name),
		.patience_ms = DROP_PATIENCE_MS};

	shrink_publication(source, name, &attempts);
	shrink_publication(source, inputs, &attempts);
	do
		(void) remote_exec(source, "BEGIN READ WRITE");
	while (!source_ddl_try(source, psprintf("DROP PUBLICATION IF EXISTS %s, %s; COMMIT", name, inputs),
						   "{}", &attempts));
}

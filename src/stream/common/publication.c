/*-------------------------------------------------------------------------
 * publication.c
 *	  Create, check and drop a stream's publications.
 *
 * A stream has two publications.  The first is the record of which tables the
 * stream has.  The second has the input tables that are not in the first: their
 * changes decide where rows go, but are sent to no destination.
 * publication_sync.c keeps the right tables in both.
 *
 * Decoding obeys a publication as it was at the time of each change, so an edit of
 * its options loses changes even if it is undone at once.  We never update our
 * rows in pg_publication ourselves.  So we record their "version", which is made
 * of their OIDs, owners and xmins, and take any other version to mean that changes
 * may be missing.
 *
 * The exception is a new owner, as after REASSIGN OWNED.  That is no reason to
 * give up the slot, but the new row version could hide an edit.  So all tables are
 * published anew, which has them resynced.  The same transaction writes the new
 * version into the publication's comment, where it overrides the recorded one.
 *
 * The worker calls these functions with a Stream that may be freed while it waits
 * for the source.  That is why they copy what they need before the first query.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "node/ddl.h"
#include "node/dialect.h"
#include "node/fence_objects.h"
#include "stream/common/internal.h"

/*
 * DROP PUBLICATION takes a lock for each publication entry, which could fill the source's lock
 * table.  So a larger publication is first emptied in parts of this many tables.
 */
#define TABLES_PER_DROP "300"

#define DROP_TIMEOUT_MS 30000

/* The rows of a stream's two publications in pg_publication. */
typedef struct PublicationVersion
{
	char *text;			  /* "OIDs;owners;xmins", or NULL if a publication is missing */
	char *accepted;		  /* the comment, if that is a version of the same rows; else NULL */
	bool has_our_options; /* do both have the options that we would give them? */
} PublicationVersion;

/*
 * Return a TableState for each table in the stream's publication, without the input tables.  Only
 * the name, the OID and the publication entry are set.
 */
List *
publication_list_tables(Remote *source, const Stream *stream)
{
	PGresult *result = remote_query(
		source, "SELECT nspname, relname, c.oid, r.oid " FROM_PUBLISHED_TABLES_SQL " ORDER BY 1, 2",
		1, pstrdup(stream->publication));
	List *tables = NIL;

	for (int row = 0; row < PQntuples(result); row++)
	{
		TableState *table = palloc0(sizeof(TableState));

		table->name = canonical_name(PQgetvalue(result, row, 0), PQgetvalue(result, row, 1));
		table->source_oid = remote_int(result, row, 2);
		table->publication_entry = remote_int(result, row, 3);
		tables = lappend(tables, table);
	}
	return tables;
}

/* Return the OID of a table's present entry in the stream's publication, or InvalidOid. */
Oid
publication_find_entry(Remote *source, const Stream *stream, Oid table)
{
	PGresult *result =
		remote_query(source, "SELECT r.oid " FROM_PUBLISHED_TABLES_SQL " AND c.oid = $2::oid", 2,
					 pstrdup(stream->publication), int_text(table));

	return PQntuples(result) > 0 ? (Oid) remote_int(result, 0, 0) : InvalidOid;
}

/* Read the present version of the publication of this name, together with that of its inputs. */
static PublicationVersion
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
		"   bool_and(pubinsert AND pubupdate AND pubdelete AND pubtruncate AND NOT puballtables"
		"    AND coalesce(to_jsonb(p) ->> 'pubviaroot', 'false') = 'false'"
		"    AND coalesce(to_jsonb(p) ->> 'pubgencols', 's') = 's') AS as_made"
		"  FROM pg_publication p"
		"  WHERE pubname IN ($1::text, $1::text || '" INPUTS_PUBLICATION_SUFFIX "')"
		"  HAVING count(*) = 2) v",
		1, publication);

	if (PQntuples(result) == 0)
		return (PublicationVersion) {0};
	return (PublicationVersion) {.text = remote_text(result, 0, 0),
								 .accepted = remote_text(result, 0, 1),
								 .has_our_options = remote_bool(result, 0, 2)};
}

/*
 * Return why the stream's publications may have left changes out, as a sentence without its period,
 * or NULL if they are in order.
 *
 * If they only have a new owner, *accept_sql gets the statement that accepts their new version, and
 * otherwise NULL.  It may be run only in a transaction that publishes all tables anew.
 */
const char *
publication_check_version(Remote *source, const Stream *stream, char **accept_sql)
{
	int64 id = stream->id;
	char *name = pstrdup(stream->publication);
	PublicationVersion version = read_version(source, name);
	PublicationChange change;

	*accept_sql = NULL;
	if (version.text == NULL)
		return "The stream's publication was dropped";
	change = stream_compare_publication_version(id, version.text, version.accepted);
	if (!version.has_our_options || change == PUBLICATION_ALTERED)
		return "The stream's publication was altered or made anew";
	if (change == PUBLICATION_NEW_OWNER)
		*accept_sql = psprintf("COMMENT ON PUBLICATION %s IS %s;", name, sql_literal(version.text));
	return NULL;
}

/* Like publication_check_version(), for callers that leave a new owner to publication_sync(). */
const char *
publication_find_problem(Remote *source, const Stream *stream)
{
	char *accept_sql;

	return publication_check_version(source, stream, &accept_sql);
}

/*
 * Record the present version of the stream's publications if none is recorded and their options are
 * right.  This is for a stream that was created by pg_tandem 0.1, which recorded no version.
 */
void
publication_record_version(Remote *source, const Stream *stream)
{
	int64 id = stream->id;
	PublicationVersion version = read_version(source, pstrdup(stream->publication));

	if (version.has_our_options)
		stream_set_publication_version(id, version.text, false);
}

/*
 * Create both publications, without tables.  Their version is made durable here before the source
 * commits, so that no crash can leave publications that we would take for somebody else's.  The
 * caller must be a background process outside any transaction.
 */
void
publication_create(Remote *source, const Stream *stream)
{
	const char *options =
		source->version >= 180000 ? " WITH (publish_generated_columns = stored)" : "";
	int64 id = stream->id;
	char *name = pstrdup(stream->publication);

	elog(DEBUG1, "pg_tandem is creating publication %s on node \"%s\"", name, source->node->name);
	fence_allow_own_ddl(source);
	(void) remote_exec(source, psprintf("BEGIN READ WRITE; CREATE PUBLICATION %s%s;"
										"CREATE PUBLICATION %s" INPUTS_PUBLICATION_SUFFIX "%s",
										name, options, name, options));
	stream_set_publication_version(id, read_version(source, name).text, true);
	catalog_flush();
	(void) remote_exec(source, "COMMIT");
}

/*
 * Make sure that the source sends all later changes of the tables that are published now.
 *
 * A WAL sender remembers whether a table is published.  In some releases it goes by a transaction
 * that wrote to the table before it was published and committed afterwards, and then leaves out the
 * table's changes for good.  It forgets when any table joins or leaves any publication.  So we
 * publish a table of our own, which needs no lock on the user's and which nobody else ever sees.
 *
 * The transactions that were writing must have ended, and the connection must not be in one.
 */
void
publication_ensure_noticed(Remote *source, const Stream *stream)
{
	char *name = psprintf("notice_%s", stream->publication); /* "pg_" is reserved */

	if (!remote_overlooks_publishing(source))
		return;
	fence_allow_own_ddl(source);
	(void) remote_exec(source, psprintf("BEGIN READ WRITE; CREATE SCHEMA %s CREATE TABLE t ();"
										" CREATE PUBLICATION %s FOR TABLE %s.t;"
										" DROP PUBLICATION %s; DROP SCHEMA %s CASCADE; COMMIT",
										name, name, name, name, name));
}

/*
 * Take tables out of a publication, a part to a transaction, until it is small enough to drop.
 * Tables on which others hold conflicting locks are left for DROP PUBLICATION, which does not lock
 * the tables themselves.
 */
static void
shrink_publication(Remote *source, const char *publication, DdlAttempts *attempts)
{
	for (;;)
	{
		PGresult *part = remote_query(
			source,
			"SELECT " TABLE_LIST_SQL " FROM (SELECT c.oid " FROM_PUBLISHED_TABLES_SQL
			"  AND c.oid NOT IN (SELECT relation FROM pg_locks WHERE locktype = 'relation'"
			"   AND mode !~ '^(AccessShare|Row|SIRead)' AND database ="
			"    (SELECT oid FROM pg_database WHERE datname = current_database()))"
			" OFFSET " TABLES_PER_DROP " LIMIT " TABLES_PER_DROP ") t",
			1, publication);

		if (PQgetisnull(part, 0, 0))
			return;
		(void) remote_exec(source, "BEGIN READ WRITE");
		(void) ddl_try(source,
					   psprintf("ALTER PUBLICATION %s DROP TABLE %s; COMMIT", publication,
								PQgetvalue(part, 0, 0)),
					   "{}", attempts);
	}
}

/* Drop both publications, if they exist.  The connection must not be in a transaction. */
void
publication_drop(Remote *source, const Stream *stream)
{
	char *name = pstrdup(stream->publication);
	char *inputs = psprintf("%s" INPUTS_PUBLICATION_SUFFIX, name);
	char *drop_sql = psprintf("DROP PUBLICATION IF EXISTS %s, %s; COMMIT", name, inputs);
	DdlAttempts attempts = {
		.purpose = psprintf("drop the publication of stream \"%s\"", stream->name),
		.timeout_ms = DROP_TIMEOUT_MS};

	elog(DEBUG1, "pg_tandem is dropping publication %s on node \"%s\"", name, source->node->name);
	fence_allow_own_ddl(source);
	shrink_publication(source, name, &attempts);
	shrink_publication(source, inputs, &attempts);
	do
		(void) remote_exec(source, "BEGIN READ WRITE");
	while (!ddl_try(source, drop_sql, "{}", &attempts));
}

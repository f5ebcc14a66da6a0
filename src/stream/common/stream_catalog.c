/*-------------------------------------------------------------------------
 * stream_catalog.c
 *	  Read and write tandem.stream, for the statements that several kinds of process need.
 *
 * A function that takes an id does not check who owns the stream.  Commands get
 * the id from stream_lookup(), which does.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/catalog.h"
#include "base/published_catalog.h"
#include "base/text.h"
#include "stream/common/internal.h"

#define SELECT_STREAM_SQL                                                                    \
	"SELECT stream_id, name, source, 'pg_tandem_' || token AS publication, tables, exclude," \
	"  full_identity, ready, home = (TABLE tandem.home) AS belongs_here, version,"           \
	"  (1000 * extract(epoch FROM split_after))::bigint AS split_after_ms,"                  \
	"  (1000 * extract(epoch FROM merge_within))::bigint AS merge_within_ms, max_retained,"  \
	"  ddl = 'follow' AS follows_ddl, trust_owners, own_tables,"                             \
	"  (1000 * extract(epoch FROM keep_dropped))::bigint AS keep_dropped_ms"                 \
	" FROM tandem.stream"

/* Convert the result of SELECT_STREAM_SQL.  Returns NULL if it has no row. */
static Stream *
stream_from_result(const CatalogResult *result)
{
	const CatalogRow *row = catalog_first_row(result);
	Stream *stream;

	if (row == NULL)
		return NULL;
	stream = palloc(sizeof(Stream));
	stream->id = row_int64(row, "stream_id");
	stream->name = row_text(row, "name");
	stream->source = row_text(row, "source");
	stream->publication = row_text(row, "publication");
	stream->tables = row_text_list(row, "tables");
	stream->exclude = row_text_list(row, "exclude");
	stream->own_tables = row_text_list(row, "own_tables");
	stream->full_identity = row_bool(row, "full_identity");
	stream->ready = row_bool(row, "ready");
	stream->belongs_here = row_bool(row, "belongs_here");
	stream->version = row_int64(row, "version");
	stream->split_after_ms = row_int64(row, "split_after_ms");
	stream->merge_within_ms = row_int64(row, "merge_within_ms");
	stream->max_retained = row_int64(row, "max_retained");
	stream->follows_ddl = row_bool(row, "follows_ddl");
	stream->keep_dropped_ms = row_int64(row, "keep_dropped_ms");
	stream->trust_owners = row_bool(row, "trust_owners");
	return stream;
}

/* Read a stream into the current memory context.  Returns NULL if it has been dropped. */
Stream *
stream_find_by_id(int64 id)
{
	return stream_from_result(
		catalog_query(SELECT_STREAM_SQL " WHERE stream_id = $1::bigint", 1, int_text(id)));
}

/* Read the calling role's stream of this name.  Returns NULL if there is none. */
Stream *
stream_find_by_name(const char *name)
{
	return stream_from_result(catalog_query(
		SELECT_STREAM_SQL " WHERE name = $1 AND owner = $2::oid", 2, name, catalog_owner()));
}

/* Delete a stream and its destinations from the extension's catalog.  The nodes are not touched. */
void
stream_delete(int64 id)
{
	(void) catalog_query("WITH d AS (DELETE FROM tandem.destination WHERE stream_id = $1::bigint)"
						 " DELETE FROM tandem.stream WHERE stream_id = $1::bigint",
						 1, int_text(id));
}

/* Does the stream exist, and was it created or adopted in this database? */
bool
stream_belongs_here(int64 id)
{
	CatalogResult *result = catalog_query(
		"SELECT FROM tandem.stream WHERE stream_id = $1::bigint AND home = (TABLE tandem.home)",
		1, int_text(id));

	return result->count > 0;
}

/* Return the PID that the stream's last worker recorded, or zero.  That worker may have exited. */
int
stream_get_worker_pid(int64 id)
{
	const CatalogRow *row = catalog_first_row(catalog_query(
		"SELECT pid FROM tandem.stream WHERE stream_id = $1::bigint", 1, int_text(id)));

	return row != NULL ? (int) row_int64(row, "pid") : 0;
}

/* Increment the stream's version and return it.  Returns zero if the stream has been dropped. */
int64
stream_advance_version(int64 id)
{
	const CatalogRow *row = catalog_first_row(catalog_query(
		"UPDATE tandem.stream SET version = version + 1 WHERE stream_id = $1::bigint"
		" RETURNING version",
		1, int_text(id)));

	return row != NULL ? row_int64(row, "version") : 0;
}

/* Has the worker yet to act on this version?  Returns false if the stream has been dropped. */
bool
stream_version_is_pending(int64 id, int64 version)
{
	CatalogResult *result = catalog_query(
		"SELECT FROM tandem.stream WHERE stream_id = $1::bigint AND seen_version < $2::bigint",
		2, int_text(id), int_text(version));

	return result->count > 0;
}

/* Record that the stream is being dropped. */
void
stream_set_not_ready(int64 id)
{
	(void) catalog_query("UPDATE tandem.stream SET ready = false WHERE stream_id = $1::bigint",
						 1, int_text(id));
}

/*
 * Return the names of up to two remote nodes on which another worker of the stream would show: the
 * source first, then the targets that were streaming, and then the other targets.  Returns NIL
 * unless the stream's worker last started before this server did.
 */
List *
stream_list_nodes_to_probe(int64 id)
{
	CatalogResult *result = catalog_query(
		"SELECT node FROM tandem.stream s, LATERAL (SELECT source, 0 WHERE source <> 'local'"
		"  UNION ALL SELECT target, 1 + (state <> 'streaming')::int FROM tandem.destination d"
		"  WHERE d.stream_id = s.stream_id AND target <> 'local') n(node, rank)"
		" WHERE stream_id = $1::bigint AND started_at < pg_postmaster_start_time()"
		" ORDER BY rank, node LIMIT 2",
		1, int_text(id));
	List *nodes = NIL;
	ListCell *cell;

	foreach(cell, result->rows)
		nodes = lappend(nodes, row_text(lfirst(cell), "node"));
	return nodes;
}

/* Record that the stream does not belong to this database, until somebody adopts it here. */
void
stream_mark_as_copy(int64 id)
{
	(void) catalog_query("UPDATE tandem.stream SET home = 'copy of ' || home"
						 " WHERE stream_id = $1::bigint",
						 1, int_text(id));
}

/*
 * Compare the present version of the stream's publications with the "accepted" one, or with the
 * recorded one if that is NULL.  A version has the form "OIDs;owners;xmins"; see publication.c.  If
 * there is nothing to compare with, the publications count as unchanged.
 */
PublicationChange
stream_compare_publication_version(int64 id, const char *version, const char *accepted)
{
	const CatalogRow *row = catalog_first_row(catalog_query(
		"SELECT split_part(known, ';', 1) = split_part($2, ';', 1)"
		"  AND split_part(known, ';', 2) <> split_part($2, ';', 2) AS new_owner"
		" FROM tandem.stream, coalesce($3, publication_version) known"
		" WHERE stream_id = $1::bigint AND known <> $2",
		3, int_text(id), version, accepted));

	if (row == NULL)
		return PUBLICATION_UNCHANGED;
	return row_bool(row, "new_owner") ? PUBLICATION_NEW_OWNER : PUBLICATION_ALTERED;
}

/* Record the version of the stream's publications.  An earlier one stays unless "replace". */
void
stream_set_publication_version(int64 id, const char *version, bool replace)
{
	(void) catalog_query("UPDATE tandem.stream SET publication_version = $2"
						 " WHERE stream_id = $1::bigint"
						 "  AND ($3::bool OR publication_version IS NULL)",
						 3, int_text(id), version, bool_text(replace));
}

/*
 * Might a write to the extension's catalog stop somebody's subscriber?  That takes a publication
 * that includes our tables, and a slot that is not ours.  While there is no such slot, a stream
 * does less harm by going on than by stopping and retaining WAL.
 */
bool
stream_endangers_subscribers(void)
{
	CatalogResult *slots;

	if (catalog_publication() == NULL)
		return false;
	slots = catalog_query("SELECT FROM pg_replication_slots WHERE database = current_database()"
						  " AND plugin = 'pgoutput' AND slot_name !~ '^pg_tandem_'",
						  0);
	return slots->count > 0;
}

/*
 * Describe a stream that has the node as its source or as a target, or return NULL if there is
 * none.  This is a NodeUsageCallback.  Each role has a node "local" of its own, so for that name
 * only the calling role's streams count.
 */
char *
stream_using_node(const char *node)
{
	const CatalogRow *row = catalog_first_row(catalog_query(
		"SELECT name FROM tandem.stream s WHERE ($1 <> 'local' OR owner = $2::oid)"
		" AND (source = $1 OR EXISTS (SELECT FROM tandem.destination d"
		"  WHERE d.stream_id = s.stream_id AND target = $1))",
		2, node, catalog_owner()));

	return row != NULL ? psprintf("stream \"%s\"", row_text(row, "name")) : NULL;
}

/* A NodeUsageCallback.  Name an unsettled switchover that involves the node, or return NULL. */
char *
switchover_using_node(const char *node)
{
	const CatalogRow *row = catalog_first_row(catalog_query(
		"SELECT name FROM tandem.switchover_state JOIN tandem.stream USING (stream_id)"
		" WHERE ($1 <> 'local' OR owner = $2::oid) AND $1 IN (source, target, pooler)",
		2, node, catalog_owner()));

	return row != NULL ? psprintf("the switchover of stream \"%s\"", row_text(row, "name")) : NULL;
}

/* Raise an error if a switchover is not settled whose stream, or reverse stream, this is. */
void
stream_refuse_if_switching(const Stream *stream)
{
	const CatalogRow *row = catalog_first_row(catalog_query(
		"SELECT name, target, step, error FROM tandem.switchover_state JOIN tandem.stream"
		" USING (stream_id) WHERE $1::bigint IN (stream_id, reverse_id)",
		1, int_text(stream->id)));

	if (row != NULL)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_IN_USE),
				 errmsg("stream \"%s\" is in use by a switchover", stream->name),
				 errdetail("That of stream \"%s\" to node \"%s\" is at step \"%s\".%s%s",
						   row_text(row, "name"), row_text(row, "target"), row_text(row, "step"),
						   row_is_null(row, "error") ? "" : " ",
						   row_is_null(row, "error") ? "" : row_text(row, "error")),
				 errhint("Wait until it has left the view tandem.switchovers. If a node is gone "
						 "for good, use tandem.drop_stream(force => true).")));
}

/* Warn if dropping a stream by force takes the record of its switchover with it. */
void
stream_warn_if_switching(const Stream *stream)
{
	const CatalogRow *row = catalog_first_row(
		catalog_query("SELECT step FROM tandem.switchover_state WHERE stream_id = $1::bigint",
					  1, int_text(stream->id)));

	if (row != NULL)
		ereport(WARNING,
				(errmsg("the switchover of stream \"%s\" is given up at step \"%s\"", stream->name,
						row_text(row, "step")),
				 errhint("See that one node takes writes, by the view tandem.fences, and that the "
						 "pooler is resumed and leads there. Drop any reverse stream that has not "
						 "started.")));
}

/*-------------------------------------------------------------------------
 * stream.c
 *	  A stream's rows in the extension's tables.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "access/xlog.h"

#include "base/published_catalog.h"
#include "base/catalog.h"
#include "base/text.h"
#include "stream/common/common.h"

/* NULL if there is no such stream. */
Stream *
stream_find_by_id(int64 id)
{
	CatalogResult *rows = catalog_query("SELECT name, source, 'pg_tandem_' || token, tables, exclude, full_identity, ready,"
										"  home = (TABLE tandem.home), version,"
										"  (1000 * extract(epoch FROM split_after))::bigint, (1000 * extract(epoch FROM merge_within))::bigint, max_retained"
										" FROM tandem.stream WHERE stream_id = $1::bigint",
										1, int_text(id));
	Stream *stream = palloc(sizeof(Stream));
	char **row;

	if (rows->count == 0)
		return NULL;
	row = rows->values[0];
	*stream = (Stream) {id, row[0], row[1], row[2], array_parse(row[3]), array_parse(row[4]), *row[5] == 't', *row[6] == 't',
						*row[7] == 't', text_to_int(row[8]), text_to_int(row[9]), text_to_int(row[10]), text_to_int(row[11])};
	return stream;
}

/* The calling role's stream.  Another role's is as good as none. */
Stream *
stream_lookup(const char *name, bool must_work)
{
	CatalogResult *rows = catalog_query("SELECT stream_id FROM tandem.stream WHERE name = $1 AND owner = $2::oid", 2, name, catalog_owner());
	Stream *stream = rows->count > 0 ? stream_find_by_id(text_to_int(rows->values[0][0])) : NULL;

	if (stream == NULL)
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_OBJECT),
				 errmsg("stream \"%s\" does not exist", name),
				 errhint("The view tandem.streams lists the streams. To work on another role's, use SET ROLE.")));
	if (RecoveryInProgress())
		ereport(ERROR,
				(errcode(ERRCODE_READ_ONLY_SQL_TRANSACTION),
				 errmsg("cannot work on stream \"%s\" on a standby", name),
				 errhint("Make the call on the primary.")));
	if (must_work && !stream->belongs_here)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("stream \"%s\" cannot be used", name),
				 errdetail("It belongs to the database that this one was restored from, or was a standby of."),
				 errhint("If that is gone, tandem.adopt_stream() takes it over. tandem.drop_stream() forgets it here.")));
	if (must_work && !stream->ready)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("stream \"%s\" cannot be used", name),
				 errdetail("It is being created or dropped, or that was cut short."),
				 errhint("Use tandem.drop_stream() to remove it.")));
	if (must_work && stream_endangers_subscribers())
		catalog_refuse_published();
	return stream;
}

/* What its worker is called on the nodes. */
char *
stream_application_name(const Stream *stream)
{
	return psprintf("pg_tandem stream %s", stream->publication + strlen("pg_tandem_"));
}

/* The destination's id; NULL for no target. */
char *
destination_lookup_id(const Stream *stream, const char *target)
{
	CatalogResult *rows;

	if (target == NULL)
		return NULL;
	rows = catalog_query("SELECT destination_id FROM tandem.destination WHERE stream_id = $1::bigint AND target = $2", 2, int_text(stream->id), target);
	if (rows->count == 0)
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_OBJECT),
				 errmsg("node \"%s\" is not a destination of stream \"%s\"", target, stream->name),
				 errhint("The view tandem.destinations lists them; tandem.add_destination() adds one.")));
	return rows->values[0][0];
}

/* The job that has created tables on the target and not finished them, which no other could; or zero. */
int64
destination_find_unfinished_load(int64 id)
{
	CatalogResult *rows = catalog_query("SELECT job_id FROM tandem.destination JOIN tandem.job_table USING (job_id)"
										" WHERE destination_id = $1::bigint AND created LIMIT 1",
										1, int_text(id));

	return rows->count > 0 ? text_to_int(rows->values[0][0]) : 0;
}

/* Copy to the store those of a ledger's members that have changed. */
void
destination_save_table_states(int64 id, List *members)
{
	ListCell *cell;

	catalog_begin();
	foreach(cell, members)
	{
		TableState *member = lfirst(cell);
		List *counts = NIL;

		if (!member->unreported)
			continue;
		for (int i = 0; i < NUM_APPLY_COUNTERS; i++)
			counts = lappend(counts, int_text(member->counts[i]));
		(void) catalog_query("INSERT INTO tandem.destination_table SELECT destination_id, $2, $3::oid, $4::bool, $5::bigint[]"
							 " FROM tandem.destination WHERE destination_id = $1::bigint FOR KEY SHARE"
							 " ON CONFLICT (destination_id, table_name) DO UPDATE"
							 " SET epoch = excluded.epoch, joined = excluded.joined, counts = excluded.counts",
							 5, int_text(id), member->name, int_text(member->publication_entry), bool_text(member->followed), array_of_texts(counts));
		member->unreported = false;
	}
	catalog_commit();
}

/* A NodeUsageCallback. */
char *
stream_using_node(const char *node)
{
	CatalogResult *rows = catalog_query("SELECT name FROM tandem.stream s WHERE ($1 <> 'local' OR owner = $2::oid) AND (source = $1"
										" OR EXISTS (SELECT FROM tandem.destination d WHERE d.stream_id = s.stream_id AND target = $1))",
										2, node, catalog_owner());

	return rows->count > 0 ? psprintf("stream \"%s\"", rows->values[0][0]) : NULL;
}

/*
 * Might a write to the extension's tables stop somebody's subscriber?  As long as nobody reads
 * the publication that has them, a stream does less harm by going on than by keeping WAL.
 */
bool
stream_endangers_subscribers(void)
{
	return catalog_publication() != NULL &&
		   catalog_query("SELECT FROM pg_replication_slots WHERE database = current_database()"
						 " AND plugin = 'pgoutput' AND slot_name !~ '^pg_tandem_'",
						 0)
				   ->count > 0;
}

/*-------------------------------------------------------------------------
 * stream.c
 *	  Look up streams and destinations by name, and check that they can be used.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "access/xlog.h"
#include "commands/extension.h"

#include "base/published_catalog.h"
#include "stream/common/internal.h"

/*
 * Return the calling role's stream of this name.  Raises an error if there is none, or if this
 * server is a standby.  Another role's stream is treated as if it did not exist.
 *
 * With "must_work", it also raises an error if the stream cannot run here.  Only the commands that
 * drop or adopt a stream pass false.
 */
Stream *
stream_lookup(const char *name, bool must_work)
{
	Stream *stream = stream_find_by_name(name);

	if (stream == NULL)
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_OBJECT),
				 errmsg("stream \"%s\" does not exist", name),
				 errhint("The view tandem.streams lists the streams. "
						 "To work on another role's, use SET ROLE.")));
	if (RecoveryInProgress())
		ereport(ERROR,
				(errcode(ERRCODE_READ_ONLY_SQL_TRANSACTION),
				 errmsg("cannot work on stream \"%s\" on a standby", name),
				 errhint("Make the call on the primary.")));
	if (must_work && !stream->belongs_here)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("stream \"%s\" cannot be used", name),
				 errdetail("It belongs to the database that this one was restored from, "
						   "or was a standby of."),
				 errhint("If that is gone, tandem.adopt_stream() takes it over. "
						 "tandem.drop_stream() forgets it here.")));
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

/*
 * Return the application_name under which the stream's worker connects to the nodes.  It contains
 * the stream's token, so a copy of this database can recognize the sessions of the original.
 */
char *
stream_application_name(const Stream *stream)
{
	return psprintf("pg_tandem stream %s", stream->publication + strlen("pg_tandem_"));
}

/*
 * Return the id of the stream's destination on a target node, or raise an error if there is none.
 * A NULL target, which commands take to mean all destinations, gives zero.
 */
int64
destination_lookup_id(const Stream *stream, const char *target)
{
	List *found;

	if (target == NULL)
		return 0;
	found = destination_list(stream->id, target);
	if (found == NIL)
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_OBJECT),
				 errmsg("node \"%s\" is not a destination of stream \"%s\"", target, stream->name),
				 errhint("The view tandem.destinations lists them; "
						 "tandem.add_destination() adds one.")));
	return ((DestinationRow *) linitial(found))->id;
}

/*
 * Must a load of this destination cover all of its tables, whichever were asked for?  That is so if
 * it has no position from which the other tables could go on.
 */
bool
destination_needs_full_load(const DestinationRow *destination)
{
	return !destination->has_position || state_needs_resync(destination->state);
}

/* Is pg_tandem installed in the current database?  The caller need not be in a transaction. */
bool
database_has_extension(void)
{
	bool installed;

	catalog_begin();
	installed = OidIsValid(get_extension_oid("pg_tandem", true));
	catalog_commit();
	return installed;
}

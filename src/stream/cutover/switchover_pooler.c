/*-------------------------------------------------------------------------
 * switchover_pooler.c
 *	  Make sure that the pooler leads to the source before a switchover, and then to the target.
 *
 * PgBouncer takes a database's address only from its file, which the user has edited
 * beforehand.  We cannot see that edit, nor take it back, without a RELOAD.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "stream/cutover/switchover.h"

/* Return a sentence that says where an entry leads.  "entry" may be NULL. */
static char *
describe_entry(const SwitchoverRecord *record, const PoolerEntry *entry)
{
	if (entry == NULL)
		return psprintf("It has no database \"%s\".", record->pooler_database);
	return psprintf("Its database \"%s\" leads to \"%s\".", record->pooler_database,
					pooler_entry_text(entry));
}

/* Return a line for the pooler's file that we would know to lead to a server. */
static char *
suggest_entry(const ServerAddress *server)
{
	return pooler_entry_text(&(PoolerEntry) {.host = linitial(server->hosts),
											 .port = linitial(server->ports),
											 .database = server->database});
}

/* Raise an error if we reach a node through the pooler, so that we would pause ourselves. */
static void
check_direct(const Switchover *switchover, const Remote *node)
{
	if (node->is_pooled && strcmp(node->endpoint, switchover->console->endpoint) == 0)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("cannot switch over: node \"%s\" is reached through pooler \"%s\"",
						node->node->name, switchover->record.pooler),
				 errhint("Use tandem.alter_node() to connect to the server directly.")));
}

/* Raise an error if the pool's clients would write to tables that another stream feeds. */
static void
check_only_stream(const SwitchoverRecord *record)
{
	ListCell *cell;

	foreach(cell, destination_list_between(record->stream->source, record->target, true))
	{
		const Stream *other = stream_find_by_id(((DestinationRow *) lfirst(cell))->stream_id);

		if (other != NULL && other->id != record->stream->id)
			ereport(ERROR,
					(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
					 errmsg("cannot switch over: stream \"%s\" also leads from node \"%s\" to node "
							"\"%s\"",
							other->name, record->stream->source, record->target),
					 errdetail("The pooler would send the writes to its tables there too."),
					 errhint("Drop that destination, add its tables to this stream with "
							 "tandem.alter_stream(), and name them in tandem.resync().")));
	}
}

/*
 * Connect to the pooler anew, and raise an error unless we can pause it and it leads to the source.
 * It may also lead to the target already, as it does after an attempt that was undone.
 */
void
switchover_check_pooler(Switchover *switchover)
{
	SwitchoverRecord *record = &switchover->record;
	Preflight *nodes = &switchover->cutover.preflight;
	ServerAddress *source = switchover->source_address = server_address_read(nodes->source);
	ServerAddress *target = switchover->target_address = server_address_read(nodes->target);
	Remote *console;
	PoolerEntry *entry;

	check_only_stream(record);
	if (switchover->console != NULL)
		remote_close(switchover->console);
	console = switchover->console = pgbouncer_connect(node_lookup_in_xact(record->pooler));
	if (record->pooler_database == NULL)
		record->pooler_database = source->database;
	entry = pgbouncer_read_entry(console, record->pooler_database);
	check_direct(switchover, nodes->source);
	check_direct(switchover, nodes->target);

	if (!pgbouncer_leads_to(console, entry, source, target) &&
		!pgbouncer_leads_to(console, entry, target, source))
		ereport(ERROR,
				(errcode(entry == NULL ? ERRCODE_UNDEFINED_DATABASE
									   : ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("cannot switch over: pooler \"%s\" does not lead to node \"%s\"",
						record->pooler, record->stream->source),
				 errdetail_internal("%s", describe_entry(record, entry)),
				 errhint("Pass the name under which clients ask it for \"%s\" as pooler_database. "
						 "The pooler and the node must know that server by the same address.",
						 suggest_entry(source))));
	if (entry->is_paused)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_IN_USE),
				 errmsg("cannot switch over: database \"%s\" of pooler \"%s\" is paused",
						record->pooler_database, record->pooler),
				 errhint("Give RESUME on its console first.")));
	pgbouncer_require_admin(console, record->pooler_database);
}

/* Have the pooler read its file, and raise an error unless it then leads to the target. */
void
switchover_redirect_pooler(Switchover *switchover)
{
	const SwitchoverRecord *record = &switchover->record;
	PoolerEntry *entry;

	pgbouncer_reload(switchover->console);
	entry = pgbouncer_read_entry(switchover->console, record->pooler_database);
	if (!pgbouncer_leads_to(switchover->console, entry, switchover->target_address,
							switchover->source_address))
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("cannot switch over: pooler \"%s\" does not lead to node \"%s\" after "
						"RELOAD",
						record->pooler, record->target),
				 errdetail_internal("%s", describe_entry(record, entry)),
				 errhint("Give that database \"%s\" in the pooler's file, do not reload it, and "
						 "call again.",
						 suggest_entry(switchover->target_address))));
}

/*
 * For a switchover that is undone, return sentences that say that the pooler no longer leads to the
 * source, and what to do.  Returns NULL if it does lead there.
 */
char *
switchover_describe_pooler(const SwitchoverRecord *record, const ServerAddress *source,
						   const ServerAddress *target)
{
	Remote *console = pgbouncer_connect(node_lookup_in_xact(record->pooler));
	PoolerEntry *entry = pgbouncer_read_entry(console, record->pooler_database);

	if (pgbouncer_leads_to(console, entry, source, target))
		return NULL;
	return psprintf("Pooler \"%s\" now leads to %s. Switch over again, or give its database \"%s\" "
					"the address \"%s\" and RELOAD it.",
					record->pooler,
					pgbouncer_leads_to(console, entry, target, source)
						? "the fenced target, where the application's writes fail"
						: "neither node",
					record->pooler_database, suggest_entry(source));
}

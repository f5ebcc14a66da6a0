/*-------------------------------------------------------------------------
 * known_tables.c
 *	  Load a group's records of the source's tables, and find and add records in memory.
 *
 * Records go by OID, so that no renaming can pass one table off as another.  When the source has
 * been restored or upgraded, its OIDs are different, and the records are matched by name once.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "route/route_catalog.h"

List *(*routing_sent_tables_hook)(const char *source, const char *group) = NULL;

/* Return the last of some records that is for a definition, or NULL. */
KnownTable *
known_table_find(List *records, int64 definition)
{
	for (int i = list_length(records) - 1; i >= 0; i--)
		if (((KnownTable *) list_nth(records, i))->definition == definition)
			return list_nth(records, i);
	return NULL;
}

/* Add an unsaved record of a table, with all of its columns, to the routing's records. */
KnownTable *
known_table_add(Routing *routing, int64 definition, const SourceTable *table)
{
	KnownTable *record = palloc(sizeof(KnownTable));

	*record = (KnownTable) {
		.definition = definition,
		.oid = table->oid,
		.name = table->name,
		.columns = table->columns,
		.changed = true,
	};
	routing->records = lappend(routing->records, record);
	return record;
}

/*
 * Approve, by name, the tables that a group without saved records is known to have been sent.
 *
 * Version 0.1 kept no records.  The update script makes them if it can reach the source.  If it
 * could not, or if a dump of 0.1 was restored, we cannot tell which tables there were then, so we
 * trust only the history of jobs and streams.
 */
static void
add_history(Routing *routing)
{
	List *recorded = NIL;
	ListCell *cell;

	foreach(cell, routing->records)
		recorded = lappend(recorded, ((KnownTable *) lfirst(cell))->name);
	foreach(cell, routing_sent_tables_hook(routing->source, routing->node->node_group))
	{
		routing->group.sent = true;
		if (!list_has_text(recorded, lfirst(cell)))
			(void) known_table_add(routing, APPROVAL_RECORD, &(SourceTable) {.name = lfirst(cell)});
	}
}

/*
 * Return whether at least two approved tables have vanished, and none is left.  That is how a dump
 * looks that was restored into the same database, whose lineage need not change.
 */
static bool
all_were_replaced(const Routing *routing)
{
	int missing = 0;
	ListCell *cell;

	foreach(cell, routing->records)
	{
		KnownTable *record = lfirst(cell);

		if (record->definition != APPROVAL_RECORD || record->is_gone || !OidIsValid(record->oid))
			continue;
		if (source_table_by_oid(routing->schema, record->oid) != NULL)
			return false;
		missing++;
	}
	return missing > 1;
}

/*
 * Load the records of the routing's group, and set was_restored.  If it is set, the records lose
 * their OIDs, so that they are matched by name, and the approvals of dropped tables are discarded.
 */
void
known_tables_load(Routing *routing)
{
	ListCell *cell;

	routing->records = known_catalog_read(routing->group.id);
	if (routing->group.lineage == NULL)
		add_history(routing);
	else
		routing->was_restored = strcmp(routing->group.lineage, routing->schema->lineage) != 0 ||
								all_were_replaced(routing);
	if (!routing->was_restored)
		return;

	foreach(cell, routing->records)
	{
		KnownTable *record = lfirst(cell);

		record->oid = InvalidOid;
		record->changed = true;
		record->removed = record->is_gone && record->definition == APPROVAL_RECORD;
	}
}

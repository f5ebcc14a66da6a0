/*-------------------------------------------------------------------------
 * approvals.c
 *	  Approve tables and columns for a group, and save its records.
 *
 * Approving changes only the routing in memory; approvals_save() writes it.
 *
 * A job saves what it saw under its snapshot, which may be older than what the records say.  So
 * saving never takes an approval away at once, and never changes the record of one table on account
 * of another table with the same name.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "route/route_catalog.h"

/* Make a table's approval record agree with its decision, adding a record if there is none. */
static void
update_approval(Routing *routing, TableDecision *decision)
{
	KnownTable *record = decision->approval;
	List *columns = decision->columns;

	/* If the record has more columns than we see, it is from a later schema.  Keep those. */
	if (record == NULL)
		record = decision->approval = known_table_add(routing, APPROVAL_RECORD, decision->table);
	else if (record->oid == decision->oid)
		columns = list_concat_copy(columns, list_copy_tail(record->columns, list_length(columns)));

	record->changed |= record->oid != decision->oid ||
					   strcmp(array_of_texts(record->columns), array_of_texts(columns)) != 0 ||
					   record->had_router != decision->had_router ||
					   record->had_mask != decision->had_mask;
	record->oid = decision->oid;
	record->columns = columns;
	record->had_router = decision->had_router;
	record->had_mask = decision->had_mask;
}

/* Approve one table, as far as the APPROVE_* flags allow. */
static void
approve_table(Routing *routing, TableDecision *decision, int approvals)
{
	bool name_is_new = known_table_find(decision->named_records, APPROVAL_RECORD) == NULL;

	if (!decision->is_known && !(approvals & APPROVE_TABLE) &&
		!((approvals & APPROVE_NEW) && name_is_new))
		return;

	/* Accept the loss of any routers or masks that it had. */
	if (approvals & APPROVE_TABLE)
	{
		decision->had_router = decision->has_router;
		decision->had_mask = decision->has_mask;
	}
	if (approvals & APPROVE_COLUMNS)
		decision->columns = decision->table->columns;
	update_approval(routing, decision);

	/* The revision is part of the table's signature, so destinations will load the columns. */
	if ((approvals & APPROVE_COLUMNS) && decision->withheld_columns != NIL)
	{
		decision->approval->revision++;
		decision->approval->changed = true;
	}
}

/*
 * Approve some tables in memory, as far as the APPROVE_* flags allow, and decide on all tables
 * again.  Any TableDecision that the caller holds is then out of date.
 *
 * A table that was withheld as a whole needs no new signature, since no destination follows it.
 */
void
approvals_grant(Routing *routing, List *oids, int approvals)
{
	ListCell *cell;

	foreach(cell, oids)
	{
		TableDecision *decision = decision_by_oid(routing, lfirst_oid(cell));

		/* A group has no approvals until it is first sent something. */
		if (routing->group.sent && decision != NULL)
			approve_table(routing, decision, approvals);
	}
	withheld_decide_all(routing);
}

/*
 * Approve in memory every table and column of the routing's schema, and mark the group as having
 * been sent something.  From then on, whatever is new is withheld.
 */
void
approvals_grant_all(Routing *routing)
{
	ListCell *cell;

	routing->group.sent = true;
	foreach(cell, routing->schema->tables)
	{
		SourceTable *table = lfirst(cell);
		TableDecision *decision = decision_by_oid(routing, table->oid);

		decision->columns = decision->table->columns;
		update_approval(routing, decision);
	}
	withheld_decide_all(routing);
}

/*
 * Give a record its table's present name, by which it will be matched after a restore.  If the
 * table is missing, note that; the record is removed only after it has expired.
 */
static void
track_table(const Routing *routing, KnownTable *record)
{
	SourceTable *table = source_table_by_oid(routing->schema, record->oid);

	if (record->inputs != NIL || !OidIsValid(record->oid))
		return;
	record->changed |= record->is_gone != (table == NULL);
	record->is_gone = table == NULL;
	record->removed |= record->is_gone && record->has_expired;
	if (table != NULL && strcmp(table->name, record->name) != 0)
	{
		record->name = table->name;
		record->changed = true;
	}
}

/* Delete or write a record's row, if it has been removed or changed. */
static void
write_record(const Routing *routing, KnownTable *record)
{
	if (record->removed)
		known_catalog_delete(record->id);
	else if (record->changed)
		record->id = known_catalog_save(routing->group.id, record);
	record->changed = false;
}

/*
 * Save the group's state and records, after bringing them up to date with the routing's schema.
 * This makes the group's row if there is none.
 *
 * The caller must be in a transaction, and must have held the source's lock (groups.c) since before
 * the routing was loaded.
 */
void
approvals_save(Routing *routing)
{
	GroupState *group = &routing->group;
	ListCell *cell;

	if (routing->was_restored)
		covered_catalog_delete_source(routing->source);
	routing->was_restored = false;
	group->lineage = routing->schema->lineage;
	if (group->id == 0)
		group->id = group_catalog_insert(routing->source, routing->node->node_group);
	group_catalog_update(group);

	/* A table that is known only through its parent or a definition gets its own approval. */
	foreach(cell, routing->schema->tables)
	{
		SourceTable *table = lfirst(cell);
		TableDecision *decision = decision_by_oid(routing, table->oid);

		if (group->sent && decision->is_known)
			update_approval(routing, decision);
	}
	bindings_update(routing);

	foreach(cell, routing->records)
	{
		track_table(routing, lfirst(cell));
		write_record(routing, lfirst(cell));
	}
	known_catalog_delete_orphans(group->id);
}

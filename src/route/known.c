/*-------------------------------------------------------------------------
 * known.c
 *	  Load, change and save a group's records of the source's tables.
 *
 * A job saves what it saw under its snapshot, which may be older than what the records say.
 * So saving never takes an approval away at once, and never changes the record of a table
 * on account of another table with its name.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/catalog.h"
#include "base/text.h"
#include "route/withheld.h"

/* Return the last of some records that is for a definition, or NULL. */
KnownTable *
known_find(List *records, int64 definition)
{
	for (int i = list_length(records) - 1; i >= 0; i--)
		if (((KnownTable *) list_nth(records, i))->definition == definition)
			return list_nth(records, i);
	return NULL;
}

/* Add a record of a table with all of its columns. */
KnownTable *
known_add(Routing *routing, int64 definition, const CatalogTable *table)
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

static void
read_records(Routing *routing)
{
	CatalogResult *rows = catalog_query(
		"SELECT known_id, definition, relid, table_name, columns, inputs, had_router, had_mask,"
		"  revision, gone_at IS NOT NULL, coalesce(gone_at < now() - interval '7 days', false)"
		" FROM tandem.known_table WHERE group_id = $1::bigint ORDER BY known_id",
		1, routing->group_id);

	for (int i = 0; i < rows->count; i++)
	{
		char **row = rows->values[i];
		KnownTable *record = palloc(sizeof(KnownTable));

		*record = (KnownTable) {
			.id = row[0],
			.definition = text_to_int(row[1]),
			.oid = text_to_int(row[2]),
			.name = row[3],
			.columns = array_parse(row[4]),
			.inputs = array_parse(row[5]),
			.had_router = *row[6] == 't',
			.had_mask = *row[7] == 't',
			.revision = (int) text_to_int(row[8]),
			.is_gone = *row[9] == 't',
			.has_expired = *row[10] == 't',
		};
		routing->records = lappend(routing->records, record);
	}
}

/*
 * Version 0.1 kept no records.  The update makes them if it can reach the source.  If it could
 * not, or a dump of 0.1 was restored, we cannot tell which tables there were then, and take only
 * those that the group is known to have been sent.
 */
static void
add_history(Routing *routing)
{
	List *noted = NIL;
	ListCell *cell;

	foreach(cell, routing->records)
		noted = lappend(noted, ((KnownTable *) lfirst(cell))->name);
	foreach(cell, routing_sent_tables_hook(routing->source, routing->node->node_group))
	{
		routing->sent = true;
		if (!list_has_text(noted, lfirst(cell)))
			(void) known_add(routing, APPROVAL, &(CatalogTable) {.name = lfirst(cell)});
	}
}

/* A dump that was restored into the same database has replaced every one of several tables. */
static bool
all_were_replaced(const Routing *routing)
{
	int missing = 0;
	ListCell *cell;

	foreach(cell, routing->records)
	{
		KnownTable *record = lfirst(cell);

		if (record->definition != APPROVAL || record->is_gone || !OidIsValid(record->oid))
			continue;
		if (catalog_table(routing->catalog, record->oid) != NULL)
			return false;
		missing++;
	}
	return missing > 1;
}

/* Load the records.  If the source's OIDs are others by now, they go by names from here on. */
void
known_load(Routing *routing)
{
	ListCell *cell;

	read_records(routing);
	if (routing->lineage == NULL)
		add_history(routing);
	else
		routing->was_restored = strcmp(routing->lineage, routing->catalog->lineage) != 0 ||
								all_were_replaced(routing);
	foreach(cell, routing->was_restored ? routing->records : NIL)
	{
		KnownTable *record = lfirst(cell);

		record->oid = InvalidOid;
		record->changed = true;
		record->removed = record->is_gone && record->definition == APPROVAL;
	}
}

/* Return a known table's approval, made to say what its admission does. */
static KnownTable *
update_approval(Routing *routing, Admission *admission)
{
	KnownTable *record = admission->approval;
	List *columns = admission->columns;

	if (record == NULL)
		record = admission->approval = known_add(routing, APPROVAL, admission->table);
	else if (record->oid == admission->oid)
		columns = list_concat_copy(columns, list_copy_tail(record->columns, list_length(columns)));

	record->changed |= record->oid != admission->oid ||
					   strcmp(array_of_texts(record->columns), array_of_texts(columns)) != 0 ||
					   record->had_router != admission->had_router ||
					   record->had_mask != admission->had_mask;
	record->oid = admission->oid;
	record->columns = columns;
	record->had_router = admission->had_router;
	record->had_mask = admission->had_mask;
	return record;
}

static void
approve_table(Routing *routing, Admission *admission, int approvals)
{
	bool is_unheard_of = known_find(admission->named_records, APPROVAL) == NULL;

	if (!admission->is_known && !(approvals & APPROVE_TABLE) &&
		!((approvals & APPROVE_NEW) && is_unheard_of))
		return;
	if (approvals & APPROVE_TABLE)
	{
		admission->had_router = admission->has_router;
		admission->had_mask = admission->has_mask;
	}
	if (approvals & APPROVE_COLUMNS)
		admission->columns = admission->table->columns;
	(void) update_approval(routing, admission);

	/* This changes the table's signature, so destinations load the columns. */
	if ((approvals & APPROVE_COLUMNS) && admission->withheld_columns != NIL)
	{
		admission->approval->revision++;
		admission->approval->changed = true;
	}
}

/*
 * Approve some tables in memory, as far as the Approval flags say, and judge all tables anew.
 * A table that was withheld needs no new signature, since no destination follows it.
 */
void
known_approve(Routing *routing, List *oids, int approvals)
{
	ListCell *cell;

	foreach(cell, routing->sent ? oids : NIL)
		if (admission_of(routing, lfirst_oid(cell)) != NULL)
			approve_table(routing, admission_of(routing, lfirst_oid(cell)), approvals);
	admissions_judge(routing);
}

/* Likewise approve all that the catalog has, and withhold from now on whatever is new. */
void
known_approve_all(Routing *routing)
{
	ListCell *cell;

	routing->sent = true;
	foreach(cell, routing->catalog->tables)
	{
		Admission *admission = admission_of(routing, ((CatalogTable *) lfirst(cell))->oid);

		admission->columns = admission->table->columns;
		(void) update_approval(routing, admission);
	}
	admissions_judge(routing);
}

/* Follow the name of a record's table, so that it is found after a restore, or note its absence. */
static void
track_table(const Routing *routing, KnownTable *record)
{
	CatalogTable *table = catalog_table(routing->catalog, record->oid);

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

static void
write_record(const Routing *routing, KnownTable *record)
{
	if (record->removed)
		(void) catalog_query("DELETE FROM tandem.known_table WHERE known_id = $1::bigint",
							 1, record->id);
	else if (record->changed)
		record->id = catalog_query(
						 "INSERT INTO tandem.known_table AS k"
						 " VALUES (coalesce($1::bigint,"
						 " nextval('tandem.known_table_known_id_seq')), $2::bigint, $3::bigint,"
						 " $4::oid, $5, $6::text[], $7::text[], $8::bool, $9::bool, $10::int,"
						 " CASE WHEN $11::bool THEN now() END) ON CONFLICT (known_id) DO UPDATE"
						 " SET (relid, table_name, columns, had_router, had_mask, revision,"
						 " gone_at) = (excluded.relid, excluded.table_name, excluded.columns,"
						 " excluded.had_router, excluded.had_mask, excluded.revision,"
						 " excluded.gone_at) RETURNING known_id",
						 11, record->id, routing->group_id, int_text(record->definition),
						 int_text(record->oid),
						 record->name, array_of_texts(record->columns), array_of_texts(record->inputs),
						 bool_text(record->had_router), bool_text(record->had_mask),
						 int_text(record->revision), bool_text(record->is_gone))
						 ->values[0][0];
	record->changed = false;
}

/*
 * Write down what the routing has found out.  The caller has held the source's lock (groups.c)
 * since before the routing was loaded.
 */
void
known_save(Routing *routing)
{
	ListCell *cell;

	if (routing->was_restored)
		(void) catalog_query("DELETE FROM tandem.routed_relation WHERE owner = $1::oid AND source"
							 " = $2",
							 2, catalog_owner(), routing->source);
	routing->was_restored = false;
	routing->lineage = routing->catalog->lineage;
	if (routing->group_id == NULL)
		routing->group_id = catalog_query("INSERT INTO tandem.route_group (owner, source, node_group)"
										  " VALUES ($1::oid, $2, $3) RETURNING group_id",
										  3, catalog_owner(), routing->source,
										  routing->node->node_group)
								->values[0][0];
	(void) catalog_query("UPDATE tandem.route_group SET (lineage, sent, guards_columns) = ($2,"
						 " $3::bool, $4::bool) WHERE group_id = $1::bigint"
						 " AND (lineage, sent, guards_columns) IS DISTINCT"
						 " FROM ($2, $3::bool, $4::bool)",
						 4, routing->group_id, routing->lineage, bool_text(routing->sent),
						 bool_text(routing->guards_columns));

	foreach(cell, routing->sent ? routing->catalog->tables : NIL)
	{
		Admission *admission = admission_of(routing, ((CatalogTable *) lfirst(cell))->oid);

		if (admission->is_known)
			(void) update_approval(routing, admission);
	}
	bindings_update(routing);
	foreach(cell, routing->records)
	{
		track_table(routing, lfirst(cell));
		write_record(routing, lfirst(cell));
	}
	(void) catalog_query("DELETE FROM tandem.known_table WHERE group_id = $1::bigint"
						 " AND definition <> 0 AND definition NOT IN (SELECT router_id"
						 " FROM tandem.router UNION ALL SELECT -mapping_id FROM tandem.mapping)",
						 1, routing->group_id);
}

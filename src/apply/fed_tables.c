/*-------------------------------------------------------------------------
 * fed_tables.c
 *	  Keep each table of a target to the one stream that feeds it.
 *
 * A second writer would apply a change twice, or level away the first one's rows.
 * The record is on the target, beside the destination's ledger, so it holds whatever
 * a node is called and wherever its streams run.
 *
 * Each table is recorded with the publications that its changes have come through.
 * If one of those is the target's own, they would go round for ever.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "apply/fed_tables.h"
#include "base/sorted.h"
#include "base/text.h"

/* The records that the role can read, but for those of some destinations: their names, and their streams'. */
static PGresult *
find_records(Remote *remote, List *own_tokens)
{
	PGresult *records = remote_query(remote,
									 "SELECT format('%I.%I', nspname, relname), obj_description(c.oid, 'pg_class')"
									 " FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace"
									 " WHERE nspname = '" META_SCHEMA "' AND relname ~ '^stream_[0-9a-f]+_fed$' AND split_part(relname, '_', 2) <> ALL ($1::text[])"
									 "  AND has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')"
									 "  AND " META_IS_PLAIN_TABLE " ORDER BY 1",
									 1, array_of_texts(own_tokens));

	if (PQntuples(records) > 0)
		meta_check_owner(remote);
	return records;
}

/* A destination can be dropped at any moment, and then has no rows to give.  "names" may be NULL. */
static PGresult *
query_record(Remote *remote, const char *sql, const char *names)
{
	PGresult *result;

	remote_send_query(remote, sql, names != NULL, &names);
	result = remote_try_finish(remote);
	if (remote_failed(result) && remote_sqlstate(result) != ERRCODE_UNDEFINED_TABLE)
		remote_raise(remote, result);
	return result;
}

/* The names of some pairs' tables on one of their nodes, as an array. */
static char *
table_names(List *pairs, bool on_target)
{
	List *names = NIL;
	ListCell *cell;

	foreach(cell, pairs)
	{
		TablePair *pair = lfirst(cell);

		names = lappend(names, on_target && pair->target_name != NULL ? canonical_name(pair->target_schema, pair->target_name)
																	  : pair->source->name);
	}
	return array_of_texts(names);
}

/* Add a finding for each table that a stream feeds, unless through one of some destinations. */
void
fed_tables_check_unclaimed(Preflight *preflight, List *own_tokens)
{
	PGresult *records = find_records(preflight->target, own_tokens);

	for (int record = 0; record < PQntuples(records); record++)
	{
		const char *name = PQgetvalue(records, record, 0);
		PGresult *fed = query_record(preflight->target, psprintf("SELECT target_table FROM %s WHERE target_table IN (SELECT unnest($1::text[])) ORDER BY 1", name),
									 table_names(preflight->pairs, true));
		const char *hint = psprintf("Use tandem.resync() to level it. To take it from that stream, use tandem.drop_destination(), or "
									"tandem.alter_stream(drop_tables => ...) and then tandem.catch_up(). If the stream is gone, drop table %s there.",
									name);

		for (int row = 0; row < PQntuples(fed); row++)
			preflight_add_error(preflight, ERRCODE_OBJECT_IN_USE, PQgetvalue(fed, row, 0),
								psprintf("table %s on node \"%s\" is fed by %s", PQgetvalue(fed, row, 0), preflight->target->node->name,
										 PQgetvalue(records, record, 1)),
								hint);
	}
}

/*
 * For each of the job's tables that a stream feeds on the source, once for each
 * publication that its changes have come through: its name, and the publication's.
 */
static void
read_origins(const Preflight *preflight, List **tables, List **publications)
{
	PGresult *records = find_records(preflight->source, NIL);
	Remote *source;

	*tables = *publications = NIL;
	if (PQntuples(records) == 0)
		return;

	/* The job's own connection would keep them locked for as long as its snapshot. */
	source = remote_connect(preflight->source->node);
	for (int record = 0; record < PQntuples(records); record++)
	{
		PGresult *origins = query_record(source, psprintf("SELECT target_table, unnest(publications) FROM %s WHERE target_table IN (SELECT unnest($1::text[]))", PQgetvalue(records, record, 0)),
										 table_names(preflight->pairs, false));

		for (int row = 0; row < PQntuples(origins); row++)
		{
			*tables = lappend(*tables, PQgetvalue(origins, row, 0));
			*publications = lappend(*publications, PQgetvalue(origins, row, 1));
		}
	}
	remote_close(source);
}

/* Add a finding for each table whose changes began on the target.  A restored copy has the publication too, but not its slot. */
void
fed_tables_check_loop(Preflight *preflight)
{
	List *tables;
	List *publications;
	PGresult *looping;

	read_origins(preflight, &tables, &publications);
	if (tables == NIL)
		return;
	looping = remote_query(preflight->target,
						   "SELECT DISTINCT name FROM unnest($1::text[], $2::text[]) origin(name, publication)"
						   " JOIN pg_replication_slots ON slot_name = publication AND database = current_database() ORDER BY 1",
						   2, array_of_texts(tables), array_of_texts(publications));
	for (int row = 0; row < PQntuples(looping); row++)
		preflight_add_error(preflight, ERRCODE_OBJECT_IN_USE, PQgetvalue(looping, row, 0),
							psprintf("changes of table %s would go round in a loop: node \"%s\" gets them from node \"%s\"", PQgetvalue(looping, row, 0),
									 preflight->source->node->name, preflight->target->node->name),
							"A table is streamed one way. Leave it out, or end the other stream first by tandem.cutover() or tandem.drop_destination().");
}

/* Those of some pairs whose changes a stream can carry. */
List *
streamable_pairs(List *pairs)
{
	List *streamed = NIL;
	ListCell *cell;

	foreach(cell, pairs)
		if (!((TablePair *) lfirst(cell))->source->unlogged && !((TablePair *) lfirst(cell))->source->of_extension)
			streamed = lappend(streamed, lfirst(cell));
	return streamed;
}

/* Record that a destination feeds the job's tables.  Raises an error if another has come first. */
void
fed_tables_add(const Preflight *preflight, const char *token, const char *stream, const char *publication)
{
	Preflight again = *preflight;
	Remote *target = preflight->target;
	char *record = psprintf(FED_TABLE, token);
	List *tables;
	List *publications;
	List *pairs = streamable_pairs(preflight->pairs);

	read_origins(preflight, &tables, &publications);
	meta_begin(target);
	again.findings = NIL;
	fed_tables_check_unclaimed(&again, list_make1(pstrdup(token)));
	preflight_raise_if_errors(&again);
	(void) remote_exec(target, psprintf("CREATE TABLE IF NOT EXISTS %s (source_table text PRIMARY KEY, target_table text NOT NULL, publications text[] NOT NULL);"
										"COMMENT ON TABLE %s IS %s",
										record, record, sql_literal(remote_can_encode(target, stream) ? psprintf("stream \"%s\"", stream) : "a stream")));
	(void) remote_query(target,
						psprintf("INSERT INTO %s SELECT name, target_name, array_append(earlier, $5::text) FROM unnest($1::text[], $2::text[]) t(name, target_name)"
								 " LEFT JOIN (SELECT name, array_agg(publication) AS earlier FROM unnest($3::text[], $4::text[]) o(name, publication) GROUP BY 1) o USING (name)"
								 " ON CONFLICT (source_table) DO UPDATE SET target_table = excluded.target_table, publications = excluded.publications",
								 record),
						5, table_names(pairs, false), table_names(pairs, true), array_of_texts(tables), array_of_texts(publications), publication);
	(void) remote_exec(target, "COMMIT");
}

static int
compare_source_names(const ListCell *a, const ListCell *b)
{
	return strcmp(((FedTable *) lfirst(a))->source_name, ((FedTable *) lfirst(b))->source_name);
}

/* A FedTable for each table that a destination is recorded as feeding. */
List *
fed_tables_read(Remote *target, const char *token)
{
	PGresult *result = query_record(target, psprintf("SELECT source_table, target_table FROM " FED_TABLE, token), NULL);
	List *fed = NIL;

	for (int row = 0; row < PQntuples(result); row++)
	{
		FedTable *table = palloc(sizeof(FedTable));

		*table = (FedTable) {remote_text(result, row, 0), remote_text(result, row, 1)};
		fed = lappend(fed, table);
	}
	list_sort(fed, compare_source_names);
	return fed;
}

/* The target's name for a source's table, from the result of fed_tables_read(); NULL if it is not fed. */
const char *
fed_tables_target_name(const List *fed, const char *source_name)
{
	ListCell key = {.ptr_value = &(FedTable) {.source_name = unconstify(char *, source_name)}};
	int position = sorted_position(fed, &key, compare_source_names);
	FedTable *table = position < list_length(fed) ? list_nth(fed, position) : NULL;

	return table != NULL && strcmp(table->source_name, source_name) == 0 ? table->target_name : NULL;
}

/* The source's names for the tables that a destination is recorded as feeding, other than these. */
List *
fed_tables_except(Remote *target, const char *token, List *names)
{
	PGresult *result = query_record(target, psprintf("SELECT ARRAY(SELECT source_table FROM " FED_TABLE " EXCEPT SELECT unnest($1::text[]))", token),
									array_of_texts(names));

	return PQntuples(result) > 0 ? array_parse(PQgetvalue(result, 0, 0)) : NIL;
}

/* No change of these tables may be left to apply. */
void
fed_tables_remove(Remote *target, const char *token, List *names)
{
	(void) query_record(target, psprintf("DELETE FROM " FED_TABLE " WHERE source_table IN (SELECT unnest($1::text[]))", token), array_of_texts(names));
}

/*-------------------------------------------------------------------------
 * fed_tables.c
 *	  Make sure that only one stream feeds each table of a target.
 *
 * A second writer would apply a change twice, or its resync would delete the first
 * one's rows.  So each destination lists the tables that it feeds in a FED_TABLE.
 * That list is on the target, so it holds whatever the node is called and on
 * whichever server the streams run.
 *
 * Each table is listed with all publications that its changes have come through.
 * If one of those is the target's own, the changes would go round for ever.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "apply/apply_internal.h"
#include "base/sorted.h"
#include "base/text.h"

/*
 * Find the lists on a node that the role can read, except for those of some destinations.  Each row
 * has a list's name, and the words that name its stream.
 */
static PGresult *
find_lists(Remote *remote, List *own_tokens)
{
	PGresult *lists = remote_query(
		remote,
		"SELECT format('%I.%I', nspname, relname), obj_description(c.oid, 'pg_class')"
		" FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace"
		" WHERE nspname = '" META_SCHEMA "' AND relname ~ '^stream_[0-9a-f]+_fed$'"
		"  AND split_part(relname, '_', 2) <> ALL ($1::text[])"
		"  AND has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')"
		"  AND " META_IS_PLAIN_TABLE " ORDER BY 1",
		1, array_of_texts(own_tokens));

	if (PQntuples(lists) > 0)
		meta_check_owner(remote);
	return lists;
}

/*
 * Run a statement on a list, with an array of names as its parameter unless that is NULL.  A
 * destination can be dropped at any moment, so a list that is gone gives a result without rows.
 */
static PGresult *
query_list(Remote *remote, const char *sql, const char *names)
{
	PGresult *result;

	remote_send_query(remote, sql, names != NULL, &names);
	result = remote_try_finish(remote);
	if (remote_failed(result) && remote_sqlstate(result) != ERRCODE_UNDEFINED_TABLE)
		remote_raise(remote, result);
	return result;
}

/* Return the names that some pairs' tables have on the source or on the target, as an array. */
static char *
table_names(List *pairs, bool on_target)
{
	List *names = NIL;
	ListCell *cell;

	foreach(cell, pairs)
	{
		TablePair *pair = lfirst(cell);

		if (on_target && pair->target_name != NULL)
			names = lappend(names, canonical_name(pair->target_schema, pair->target_name));
		else
			names = lappend(names, pair->source->name);
	}
	return array_of_texts(names);
}

/* Add a finding for each of a job's tables that a destination other than "own_tokens" feeds. */
void
fed_tables_check_unclaimed(Preflight *preflight, List *own_tokens)
{
	PGresult *lists = find_lists(preflight->target, own_tokens);

	for (int n = 0; n < PQntuples(lists); n++)
	{
		const char *list = PQgetvalue(lists, n, 0);
		PGresult *fed = query_list(
			preflight->target,
			psprintf("SELECT target_table FROM %s"
					 " WHERE target_table IN (SELECT unnest($1::text[])) ORDER BY 1",
					 list),
			table_names(preflight->pairs, true));
		const char *hint = psprintf(
			"Use tandem.resync() to repair it. To take it from that stream, use "
			"tandem.drop_destination(), or tandem.alter_stream(drop_tables => ...) and then "
			"tandem.catch_up(). If the stream is gone, drop table %s there.",
			list);

		for (int row = 0; row < PQntuples(fed); row++)
			preflight_add_error(preflight, ERRCODE_OBJECT_IN_USE, PQgetvalue(fed, row, 0),
								psprintf("table %s on node \"%s\" is fed by %s",
										 PQgetvalue(fed, row, 0), preflight->target->node->name,
										 PQgetvalue(lists, n, 1)),
								hint);
	}
}

/* Return the words that name some stream that feeds a node, and the name of its list; or NULL. */
char *
fed_tables_find_stream(Remote *target, char **list)
{
	PGresult *lists = find_lists(target, NIL);

	if (PQntuples(lists) == 0)
		return NULL;
	*list = remote_text(lists, 0, 0);
	return sanitize_text(PQgetvalue(lists, 0, 1));
}

/* Return the target's names of the tables that destinations other than this one feed. */
List *
fed_tables_of_others(Remote *target, const char *token)
{
	PGresult *lists = find_lists(target, list_make1(pstrdup(token)));
	List *names = NIL;

	for (int n = 0; n < PQntuples(lists); n++)
	{
		PGresult *fed = query_list(
			target, psprintf("SELECT target_table FROM %s", PQgetvalue(lists, n, 0)), NULL);

		for (int row = 0; row < PQntuples(fed); row++)
			names = lappend(names, remote_text(fed, row, 0));
	}
	return names;
}

/*
 * Find out which of a job's tables are themselves fed by a stream on the source.  The two lists get
 * an element for each such table and each publication that its changes have come through.
 */
static void
read_origins(const Preflight *preflight, List **tables, List **publications)
{
	PGresult *lists = find_lists(preflight->source, NIL);
	Remote *source;

	*tables = *publications = NIL;
	if (PQntuples(lists) == 0)
		return;

	/* The job's own connection would keep the lists locked for as long as it has its snapshot. */
	source = remote_connect(preflight->source->node);
	for (int n = 0; n < PQntuples(lists); n++)
	{
		PGresult *origins = query_list(
			source,
			psprintf("SELECT target_table, unnest(publications) FROM %s"
					 " WHERE target_table IN (SELECT unnest($1::text[]))",
					 PQgetvalue(lists, n, 0)),
			table_names(preflight->pairs, false));

		for (int row = 0; row < PQntuples(origins); row++)
		{
			*tables = lappend(*tables, PQgetvalue(origins, row, 0));
			*publications = lappend(*publications, PQgetvalue(origins, row, 1));
		}
	}
	remote_close(source);
}

/*
 * Add a finding for each of a job's tables whose changes come from the target.  We look for the
 * publication's slot there, because a restored dump of the origin has the publication too.
 */
void
fed_tables_check_loop(Preflight *preflight)
{
	List *tables;
	List *publications;
	PGresult *looping;

	read_origins(preflight, &tables, &publications);
	if (tables == NIL)
		return;
	looping = remote_query(
		preflight->target,
		"SELECT DISTINCT name FROM unnest($1::text[], $2::text[]) origin(name, publication)"
		" JOIN pg_replication_slots ON slot_name = publication AND database = current_database()"
		" ORDER BY 1",
		2, array_of_texts(tables), array_of_texts(publications));
	for (int row = 0; row < PQntuples(looping); row++)
		preflight_add_error(
			preflight, ERRCODE_OBJECT_IN_USE, PQgetvalue(looping, row, 0),
			psprintf("changes of table %s would go round in a loop: node \"%s\" gets them from "
					 "node \"%s\"",
					 PQgetvalue(looping, row, 0), preflight->source->node->name,
					 preflight->target->node->name),
			"A table is streamed one way. Leave it out, or end the other stream first by "
			"tandem.cutover() or tandem.drop_destination().");
}

/* Return those of some pairs whose changes a stream can carry. */
List *
streamable_pairs(List *pairs)
{
	List *streamable = NIL;
	ListCell *cell;

	foreach(cell, pairs)
	{
		TablePair *pair = lfirst(cell);

		if (!pair->source->unlogged && !pair->source->of_extension)
			streamable = lappend(streamable, pair);
	}
	return streamable;
}

/*
 * Record, and commit, that a destination feeds a job's tables.  The check of the preflight is
 * repeated under the schema's lock, and raises an error if another destination has come first.
 */
void
fed_tables_add(const Preflight *preflight, const char *token, const char *stream,
			   const char *publication)
{
	Preflight recheck = *preflight;
	Remote *target = preflight->target;
	char *list = psprintf(FED_TABLE, token);
	List *pairs = streamable_pairs(preflight->pairs);
	const char *comment;
	List *tables;
	List *publications;

	read_origins(preflight, &tables, &publications);
	meta_begin(target);
	recheck.findings = NIL;
	fed_tables_check_unclaimed(&recheck, list_make1(pstrdup(token)));
	preflight_raise_if_errors(&recheck);

	comment = remote_can_encode(target, stream) ? psprintf("stream \"%s\"", stream) : "a stream";
	(void) remote_exec(target,
					   psprintf("CREATE TABLE IF NOT EXISTS %s (source_table text PRIMARY KEY,"
								" target_table text NOT NULL, publications text[] NOT NULL);"
								"COMMENT ON TABLE %s IS %s",
								list, list, sql_literal(comment)));
	(void) remote_query(
		target,
		psprintf("INSERT INTO %s SELECT name, target_name, array_append(earlier, $5::text)"
				 " FROM unnest($1::text[], $2::text[]) t(name, target_name)"
				 " LEFT JOIN (SELECT name, array_agg(publication) AS earlier"
				 "  FROM unnest($3::text[], $4::text[]) o(name, publication) GROUP BY 1) o"
				 "  USING (name)"
				 " ON CONFLICT (source_table) DO UPDATE"
				 " SET target_table = excluded.target_table, publications = excluded.publications",
				 list),
		5, table_names(pairs, false), table_names(pairs, true), array_of_texts(tables),
		array_of_texts(publications), publication);
	(void) remote_exec(target, "COMMIT");
}

/* Free some tables, given by their source names, for another stream.  No change may be pending. */
void
fed_tables_remove(Remote *target, const char *token, List *names)
{
	(void) query_list(target,
					  psprintf("DELETE FROM " FED_TABLE
							   " WHERE source_table IN (SELECT unnest($1::text[]))",
							   token),
					  array_of_texts(names));
}

static int
compare_source_names(const ListCell *a, const ListCell *b)
{
	return strcmp(((FedTable *) lfirst(a))->source_name, ((FedTable *) lfirst(b))->source_name);
}

/* Return a FedTable for each table that a destination feeds, sorted by source name. */
List *
fed_tables_read(Remote *target, const char *token)
{
	PGresult *result = query_list(
		target, psprintf("SELECT source_table, target_table FROM " FED_TABLE, token), NULL);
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

/* Look a source table up in the result of fed_tables_read().  Returns NULL if it is not there. */
const char *
fed_tables_target_name(const List *fed, const char *source_name)
{
	ListCell key = {.ptr_value = &(FedTable) {.source_name = unconstify(char *, source_name)}};
	int n = sorted_position(fed, &key, compare_source_names);
	FedTable *table = n < list_length(fed) ? list_nth(fed, n) : NULL;

	if (table == NULL || strcmp(table->source_name, source_name) != 0)
		return NULL;
	return table->target_name;
}

/* Return the source names of the tables that a destination feeds, other than the given ones. */
List *
fed_tables_except(Remote *target, const char *token, List *names)
{
	PGresult *result = query_list(target,
								  psprintf("SELECT ARRAY(SELECT source_table FROM " FED_TABLE
										   " EXCEPT SELECT unnest($1::text[]))",
										   token),
								  array_of_texts(names));

	return PQntuples(result) > 0 ? array_parse(PQgetvalue(result, 0, 0)) : NIL;
}

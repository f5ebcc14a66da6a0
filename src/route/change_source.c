/*-------------------------------------------------------------------------
 * change_source.c
 *	  A ChangeRouter's connection to the source, and how rows are passed to its queries.
 *
 * Each destination has a connection of its own, which is read-only and is made when first needed.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "base/text.h"
#include "node/dialect.h"
#include "route/change_router.h"

#define FIRST_POLL_MS 2
#define LONGEST_POLL_MS 50

/* This returns a row if any of the committed transactions in $1 is not yet visible. */
static const char invisible_sql[] =
	"SELECT FROM unnest($1::xid[]) x, " SNAPSHOT_SQL
	" WHERE age(x) <= age(s.xmax) OR x = ANY (s.xip) LIMIT 1";

/*
 * Run some statements on the open connection, and then set read_through to the source's WAL
 * position, in the same round trip.  Returns the results of those that are queries.
 */
List *
change_source_run(ChangeRouter *router, const char *sql)
{
	List *results;

	remote_send(router->source, psprintf("%s; SELECT pg_current_wal_insert_lsn()", sql));
	results = remote_finish_all(router->source);
	router->read_through = text_to_lsn(PQgetvalue(llast(results), 0, 0));
	return results;
}

/*
 * Return the connection, making it if need be.  That sets read_through too, since an earlier
 * session of the destination may have read rows up to this moment.
 */
Remote *
change_source_connection(ChangeRouter *router)
{
	if (router->source == NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(router->source_context);

		router->source = remote_connect(router->source_node);
		(void) change_source_run(router, "SET default_transaction_read_only = on;"
										 " SET cursor_tuple_fraction = 1");
		MemoryContextSwitchTo(caller);
	}
	return router->source;
}

/*
 * Wait until some committed transactions are visible in the source's snapshots.  A commit can be
 * decoded before that, and long before if it waits for a synchronous standby.
 */
void
change_source_wait_visible(ChangeRouter *router, List *xids)
{
	Remote *source = change_source_connection(router);
	char *array = array_of_oids(xids);
	MemoryContext poll = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem poll",
											   ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(poll);
	long pause = FIRST_POLL_MS;

	while (xids != NIL && PQntuples(remote_query(source, invisible_sql, 1, array)) > 0)
	{
		MemoryContextReset(poll);
		sleep_interruptibly(pause);
		pause = Min(pause + 1, LONGEST_POLL_MS);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(poll);
}

/* Return the COLLATE clause of a column, with a leading space, or an empty string. */
static const char *
collate_clause(const TableColumn *column)
{
	return column->collation != NULL ? psprintf(" COLLATE %s", column->collation) : "";
}

/*
 * change_source_rows_sql() as a VALUES list.  This is slower to parse than arrays.  But only the
 * type's input function reads a literal, whereas a value of type text would pass through any cast
 * that a user has defined.
 */
static char *
literal_rows_sql(const TableInfo *table, List *names, List *rows, List *flags)
{
	List *columns = NIL;
	List *nulls = NIL;
	List *lists = NIL;
	ListCell *name;
	ListCell *row;

	foreach(name, names)
	{
		const TableColumn *column = source_column_or_error(table, lfirst(name));

		columns = lappend(columns, psprintf("column%d%s AS %s", foreach_current_index(name) + 1,
											collate_clause(column), column->sql));

		/* This null has the column's type, but is not checked against a domain's NOT NULL. */
		nulls = lappend(nulls, psprintf("CASE WHEN false THEN NULL::%s END", column->type));
	}
	foreach(row, rows)
	{
		List *values = list_copy(nulls);
		int position = foreach_current_index(row);

		foreach(name, names)
		{
			int n = foreach_current_index(name);
			const char *text = ((const char **) lfirst(row))[n];
			const char *type = source_column_or_error(table, lfirst(name))->type;

			if (text != NULL)
				lfirst(list_nth_cell(values, n)) = psprintf("%s::%s", sql_literal(text), type);
		}
		if (flags != NIL)
			values = lappend(values, psprintf("%s, %d", bool_text(list_nth_int(flags, position)),
											  position));
		lists = lappend(lists, join_text(values, ", "));
	}
	if (flags != NIL)
		columns = lappend(columns, psprintf("column%d AS pg_tandem_flag, column%d AS"
											" pg_tandem_position",
											list_length(names) + 1, list_length(names) + 2));
	return psprintf("SELECT %s FROM (VALUES (%s)) literals", join_text(columns, ", "),
					join_text(lists, "), ("));
}

/* change_source_rows_sql() as one array of texts for each column, which are unnested and cast. */
static char *
array_rows_sql(const TableInfo *table, List *names, List *rows, List *flags)
{
	List *arrays = NIL;
	List *columns = NIL;
	ListCell *name;
	ListCell *row;

	foreach(name, names)
	{
		const TableColumn *column = source_column_or_error(table, lfirst(name));
		StringInfoData array;

		initStringInfo(&array);
		foreach(row, rows)
			array_append_text(&array, ((const char **) lfirst(row))[foreach_current_index(name)]);
		arrays = lappend(arrays, psprintf("unnest(%s::text[]) AS %s",
										  sql_literal(array_finish(&array)), column->sql));

		/* A value that a change leaves out is null, which a cast to a domain may refuse. */
		columns = lappend(columns, psprintf("CASE WHEN %s IS NOT NULL THEN %s::%s END%s AS %s",
											column->sql, column->sql, column->type,
											collate_clause(column), column->sql));
		pfree(array.data);
	}
	if (flags != NIL)
	{
		StringInfoData array;

		initStringInfo(&array);
		foreach(row, flags)
			array_append_text(&array, lfirst_int(row) ? "t" : "f");
		arrays = lappend(arrays, psprintf("unnest(%s::bool[]) AS pg_tandem_flag",
										  sql_literal(array_finish(&array))));
		arrays = lappend(arrays, psprintf("generate_series(1, %d) AS pg_tandem_position",
										  list_length(rows)));
		columns = lappend(columns, "pg_tandem_flag, pg_tandem_position");
	}
	return psprintf("SELECT %s FROM (SELECT %s) texts",
					join_text(columns, ", "), join_text(arrays, ", "));
}

/*
 * Return a query that gives some rows as the named columns of a table, with those columns' types
 * and collations.  Each of "rows" is an array with a text, or NULL, for each name.
 *
 * If "flags" has an integer for each row, the query has two more columns: pg_tandem_flag, which is
 * that flag, and pg_tandem_position, which gives the rows' order.
 */
char *
change_source_rows_sql(const ChangeRouter *router, const TableInfo *table, List *names, List *rows,
					   List *flags)
{
	if (router->routing->schema->has_text_casts)
		return literal_rows_sql(table, names, rows, flags);
	return array_rows_sql(table, names, rows, flags);
}

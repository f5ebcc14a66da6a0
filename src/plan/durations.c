/*-------------------------------------------------------------------------
 * durations.c
 *	  Keep how long each table took, for later plans.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "common/shortest_dec.h"

#include "base/catalog.h"
#include "plan/notebook.h"
#include "plan/plan.h"

/* As in the table's constraint. */
#define MAX_SECONDS 1e9

void
durations_save(const char *node, const char *table_name, double seconds)
{
	/* A step of the clock can make nonsense of a measurement. */
	if (!(seconds >= 0 && seconds <= MAX_SECONDS) || !notebook_open("durations", RowExclusiveLock))
		return;

	catalog_query("WITH replaced AS ("
				  "  DELETE FROM tandem.durations WHERE ctid = ANY (ARRAY("
				  "    SELECT ctid FROM tandem.durations"
				  "    WHERE source = $1 AND table_name = $2 AND owner = $4::oid"
				  "    FOR UPDATE SKIP LOCKED))) "
				  "INSERT INTO tandem.durations (source, table_name, seconds, owner) "
				  "VALUES ($1, $2, $3::float8, $4::oid)",
				  4, node, table_name, double_to_shortest_decimal(seconds), catalog_owner());
	catalog_commit();
}

static int
compare_name_to_row(const void *name, const void *row)
{
	return strcmp(name, (*(char **const *) row)[0]);
}

double *
durations_load(const char *node, List *tables)
{
	double *seconds = palloc(list_length(tables) * sizeof(double));
	CatalogResult *rows = NULL;
	ListCell *cell;

	if (notebook_open("durations", AccessShareLock))
	{
		/* The column's collation is "C", so this is the order of strcmp(). */
		rows = catalog_query("SELECT DISTINCT ON (table_name) table_name, seconds FROM tandem.durations "
							 "WHERE source = $1 AND owner = $2::oid "
							 "ORDER BY table_name, recorded_at DESC",
							 2, node, catalog_owner());
		catalog_commit();
	}

	foreach(cell, tables)
	{
		const TableInfo *table = lfirst(cell);
		char ***row = NULL;

		if (rows != NULL && rows->count > 0)
			row = bsearch(table->name, rows->values, rows->count, sizeof(char **), compare_name_to_row);
		seconds[foreach_current_index(cell)] = row == NULL ? -1 : strtod((*row)[1], NULL);
	}
	return seconds;
}

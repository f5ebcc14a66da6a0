/*-------------------------------------------------------------------------
 * translate.c
 *	  Put each change into the shape that its table has on the target.
 *
 * A change that is older than that shape is translated by a ColumnMap.  One that is newer has to
 * wait for a pass, which shape_keeper.c makes.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "stream/worker/shape_keeper.h"

/* What has been found out about one ChangeTable. */
typedef struct KnownTable
{
	const ChangeTable *table; /* the hash key */
	const Shape *shape;		  /* NULL if its changes are passed on as they are */
	ColumnMap *maps[2];		  /* for a change after its window, and in it; NULL until needed */
	bool has_lookups;		  /* has one of its changes had to find a row? */
} KnownTable;

/* Forget the ChangeTables that were seen, and free those that were made from them. */
void
shape_keeper_reset_tables(ShapeKeeper *keeper)
{
	HASHCTL control = {.keysize = sizeof(ChangeTable *),
					   .entrysize = sizeof(KnownTable),
					   .hcxt = keeper->tables_context};

	MemoryContextReset(keeper->tables_context);
	keeper->tables = hash_create("pg_tandem known tables", 64, &control,
								 HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	keeper->last_table = NULL;
	keeper->wanted_index = NULL;
}

/* Work out how a table's changes are translated, if they can be at present. */
static ShapeVerdict
examine_table(ShapeKeeper *keeper, KnownTable *known, bool in_window)
{
	const ChangeTable *table = known->table;
	const Shape *shape = known->shape;
	bool is_covered = table->columns_version == shape_columns_version(shape);
	bool can_wait = !in_window && shape_fits_exactly(shape, table) &&
					!shape_may_be_mistaken(shape, table);
	bool by_name = false;
	MemoryContext caller;

	/* Is the shape at least as new as the changes? */
	if (!is_covered && (keeper->is_routed || !can_wait))
	{
		int64 look_number = runtime.look_number;
		int64 version;

		runtime_await_look(table->described_in);
		if (runtime.look_number == look_number &&
			look_version(runtime.look, table->oid) != shape->applied)
			runtime_take_look();
		version = look_version(runtime.look, table->oid);

		if (version != 0 && version != shape->applied)
			return shape_keeper_needs_pass(keeper, table->oid) ? SHAPE_NEEDS_PASS : SHAPE_IS_LOST;

		/* Names are good enough for the copy of a dropped table, unless they guard a secret. */
		by_name = version == 0 && !shape_fits_exactly(shape, table);
		if (by_name && keeper->is_routed)
			return SHAPE_IS_LOST;
	}

	caller = MemoryContextSwitchTo(keeper->tables_context);
	known->maps[in_window] = by_name ? column_map_create_by_name(shape, table)
									 : column_map_create(shape, table, in_window);
	MemoryContextSwitchTo(caller);
	return known->maps[in_window] != NULL ? SHAPE_FITS : SHAPE_IS_LOST;
}

/* Find the map for a table's change.  It is left NULL if the change is to be passed on as it is. */
static ShapeVerdict
find_map(ShapeKeeper *keeper, const ChangeTable *table, XLogRecPtr commit_lsn, ColumnMap **map)
{
	KnownTable *known = keeper->last_table;
	bool in_window;
	bool found;

	if (known == NULL || known->table != table)
	{
		known = keeper->last_table = hash_search(keeper->tables, &table, HASH_ENTER, &found);
		if (!found)
		{
			const Shape *shape = shape_find(keeper->shapes, table->oid);

			*known = (KnownTable) {.table = table};
			if (shape != NULL && shape->applied != 0 &&
				apply_progress_followed_table(keeper->progress, table->oid) != NULL)
				known->shape = shape;
		}
	}
	*map = NULL;
	if (known->shape == NULL)
		return SHAPE_FITS;

	in_window = commit_lsn < known->shape->until;
	if (known->maps[in_window] == NULL)
	{
		ShapeVerdict verdict = examine_table(keeper, known, in_window);

		if (verdict != SHAPE_FITS)
			return verdict;
	}
	*map = known->maps[in_window];
	unconstify(ChangeTable *, (*map)->table)->described_in = table->described_in;
	return SHAPE_FITS;
}

/* Would an update or a delete of the table that was looked up last have to read all of its rows? */
static bool
lacks_index(ShapeKeeper *keeper, const ColumnMap *map, XLogRecPtr commit_lsn)
{
	KnownTable *known = keeper->last_table;
	const Shape *shape = known->shape;
	char *sql;

	if (known->has_lookups)
		return false;
	known->has_lookups = true;
	if (!runtime.stream->follows_ddl ||
		(XLogRecPtrIsInvalid(shape->owed_since) && commit_lsn >= shape->until))
		return false;
	sql = lookup_index_sql(keeper->target, keeper->destination->token, shape, map->table);
	if (sql == NULL || (keeper->tried_index != NULL && strcmp(sql, keeper->tried_index) == 0))
		return false;
	keeper->wanted_index = MemoryContextStrdup(GetMemoryChunkContext(keeper), sql);
	return true;
}

/*
 * Translate a change of the transaction that commits at an LSN, in the current memory context.
 * With any verdict but SHAPE_FITS, *table gets the OID of the table that it is about.
 */
ShapeVerdict
shape_keeper_translate(ShapeKeeper *keeper, const Change **change, XLogRecPtr commit_lsn,
					   Oid *table)
{
	const Change *original = *change;
	Change *truncate = NULL;

	if (keeper->is_routed && !keeper->is_current)
	{
		runtime_take_look();
		if (OidIsValid(*table = shape_keeper_find_outdated(keeper)))
			return SHAPE_NEEDS_PASS;
		keeper->is_current = true;
	}
	if (original->kind == CHANGE_TRUNCATE)
	{
		*change = truncate = palloc(sizeof(Change));
		*truncate = *original;
		truncate->tables = palloc(original->ntables * sizeof(ChangeTable *));
	}
	for (int i = 0; i < original->ntables; i++)
	{
		ColumnMap *map;
		ShapeVerdict verdict = find_map(keeper, original->tables[i], commit_lsn, &map);

		*table = original->tables[i]->oid;
		if (verdict != SHAPE_FITS)
			return verdict;
		if (truncate != NULL)
			truncate->tables[i] = map != NULL ? map->table : original->tables[i];
		else if (map != NULL && original->kind != CHANGE_INSERT &&
				 lacks_index(keeper, map, commit_lsn))
			return SHAPE_NEEDS_PASS;
		else if (map != NULL)
			*change = column_map_translate(map, original);
	}
	return SHAPE_FITS;
}

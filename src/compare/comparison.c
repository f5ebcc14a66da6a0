/*-------------------------------------------------------------------------
 * comparison.c
 *	  Decide how one pair of tables is compared: by which columns, and whether by key.
 *
 * The decision follows from the two tables' descriptions and the job's options alone, so every
 * process of a job comes to the same one without asking a node.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_type.h"

#include "base/call.h"
#include "base/options.h"
#include "compare/comparison.h"

const char *const digest_method_words[] = {"c", "sql", "portable", NULL};
const char *const compare_mode_words[] = {"rows", "keys", "count", NULL};

/* Return a job's mode.  A job that resyncs has no such option, and compares whole rows. */
CompareMode
compare_mode_option(List *options)
{
	const char *mode = option_value(options, "mode");

	return mode != NULL ? word_index(mode, compare_mode_words) : COMPARE_ROWS;
}

/* Return a job's digest method, which must have been chosen. */
DigestMethod
digest_method_option(List *options)
{
	return word_index(option_value(options, "digest"), digest_method_words);
}

/* Return a type that stands for all those which take the same values as equal as the column's. */
static Oid
equality_family(const TableColumn *column)
{
	if (column->base_type == INT2OID || column->base_type == INT4OID)
		return INT8OID;
	return column->base_type == VARCHAROID ? TEXTOID : column->base_type;
}

/*
 * Return the name of the column's collation if that matters to equality, and else "".  The
 * built-in collations are deterministic, so they all take the same values as equal.
 */
static const char *
equality_collation(const TableColumn *column)
{
	static const char built_in[] = "pg_catalog.";

	if (column->collation == NULL || strncmp(column->collation, built_in, strlen(built_in)) == 0)
		return "";
	return column->collation;
}

/*
 * Can the rows of two tables be matched by key?  The key must be on the same columns, and its
 * types and collations must agree on what is equal.  Otherwise two keys on one node might be a
 * single key on the other.
 */
bool
compare_keys_match(const TablePair *pair)
{
	ListCell *cell;

	if (!pair_shares_key(pair))
		return false;
	foreach(cell, table_key_columns(pair->source))
	{
		const TableColumn *source = lfirst(cell);
		const TableColumn *target = table_column(pair->target, source->name);

		if (equality_family(source) != equality_family(target) ||
			(!OidIsValid(source->base_type) && strcmp(source->type, target->type) != 0) ||
			strcmp(equality_collation(source), equality_collation(target)) != 0)
			return false;
	}
	return true;
}

/*
 * Return how a pair is compared under a job's options.  The pair must have a target, and it is
 * an error if that lacks one of the source's columns.
 */
Comparison *
comparison_make(const TablePair *pair, List *options)
{
	Comparison *comparison = palloc0(sizeof(Comparison));
	TableInfo *table = pair->source;

	/* A compare has already found such tables in compare_check_pairs(), but a resync has not. */
	for (int i = 0; i < table->ncolumns; i++)
		if (table_column(pair->target, table->columns[i].name) == NULL)
			ereport(ERROR,
					(errcode(ERRCODE_UNDEFINED_COLUMN),
					 errmsg("table %s on the target has no column %s", pair->target->name,
							table->columns[i].sql),
					 errhint("Add the column there as the source has it.")));
	comparison->pair = pair;
	comparison->mode = compare_mode_option(options);
	comparison->method = digest_method_option(options);
	comparison->keyed = comparison->mode != COMPARE_COUNT && compare_keys_match(pair);
	if (comparison->keyed && comparison->mode == COMPARE_KEYS)
		comparison->columns = table_key_columns(table);
	else
		comparison->columns = table_all_columns(table);
	return comparison;
}

/* Are all of a row's values read, and so those in TOAST too? */
bool
comparison_reads_toast(const Comparison *comparison)
{
	return comparison->mode == COMPARE_ROWS ||
		   (comparison->mode == COMPARE_KEYS && !comparison->keyed);
}

/* Return a Slicer for hashing or counting a range of the source's table.  See slicer_create(). */
Slicer *
comparison_slicer(const Comparison *comparison, Remote *source, const char *range,
				  int64 range_bytes)
{
	return slicer_create(source, comparison->pair->source, range, range_bytes,
						 comparison_reads_toast(comparison));
}

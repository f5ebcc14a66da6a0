/*-------------------------------------------------------------------------
 * ranges.c
 *	  Divide the tables of a compare into ranges, and keep their boundary keys fresh.
 *
 * Every range is read as a range of pages: even an index that is in the heap's order
 * takes nearly twice as long.  But where the heaps are in the order of the key, each
 * is cut where it has the boundary keys.  The two nodes' ranges then hold much the
 * same rows, however bloated one is, and only those that differ are read again.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <math.h>

#include "catalog/pg_class.h"
#include "port/pg_bitutils.h"

#include "base/call.h"
#include "base/catalog.h"
#include "base/text.h"
#include "compare/compare.h"
#include "plan/plan.h"

#define MIN_CORRELATION "0.95"
#define END_OF_HEAP "(4294967294,0)"
#define ROWS_PER_GROUP 16
#define GUESSED_ROWS_PER_PAGE 50

/* A GROUP BY is slow once its groups outgrow the processor's cache, so only large tables get more. */
#define CACHED_SQL_GROUPS 4000.0
#define TABLE_ROWS_PER_SQL_GROUP 1024

/* In the job's percentage, opening a table weighs as much as this many bytes. */
#define TABLE_WORK 100000

/* How one table is divided. */
typedef struct Division
{
	int table_no;
	TablePair *pair;
	int bits;
	bool refreshes;	  /* must a task sample its keys? */
	bool with_digest; /* is that its one digest task? */
	KeyOrder *order;
	List *keys; /* NIL to cut both nodes at the same pages */

	/* With keys: for each node, the ctids at which its segments meet. */
	PGresult *source_cuts;
	PGresult *target_cuts;
} Division;

static List *
sample_and_save(Remote *source, const KeyOrder *order, int wanted)
{
	List *keys = boundaries_sample(source, order, wanted);

	(void) boundaries_save(source->node->name, order, keys, wanted);
	return keys;
}

/* Sample a keyed table's boundary keys anew, as many and on the same columns as before. */
void
ranges_refresh(Remote *source, const TableInfo *table)
{
	int wanted;
	List *columns = boundaries_stored_columns(source->node->name, table, &wanted);

	(void) sample_and_save(source, key_order_make(source, table, columns, KEYS_PORTABLE), wanted);
}

/*
 * How a node sorts the key, as a text to compare with the other node's; NULL if
 * its heap is in another order.  A copy that was never analyzed gets the benefit
 * of the doubt.  Only built-in types are known to sort alike everywhere.
 */
static char *
heap_order(Remote *remote, const TableInfo *table, bool must_know)
{
	StringInfoData order;
	ListCell *cell;
	PGresult *result = remote_query(
		remote,
		"SELECT coalesce((SELECT correlation > " MIN_CORRELATION " FROM pg_stats"
		"   WHERE schemaname = $1 AND tablename = $2 AND attname = $3 AND NOT inherited), NOT $4::bool),"
		"  (SELECT concat_ws(' ', encoding, datcollate, to_jsonb(d) ->> 'daticulocale', to_jsonb(d) ->> 'datlocale',"
		"    to_jsonb(d) ->> 'datcollversion') FROM pg_database d WHERE datname = current_database())",
		4, table->schema, table->relname, table->columns[table->keys[0]].name, bool_text(must_know));

	if (!remote_bool(result, 0, 0) || table->relkind != RELKIND_RELATION)
		return NULL;
	initStringInfo(&order);
	foreach(cell, table_key_columns(table))
	{
		TableColumn *column = lfirst(cell);
		const char *collation = column->collation;

		if (!OidIsValid(column->base_type))
			return NULL;
		if (collation != NULL && strcmp(collation, "pg_catalog.\"default\"") == 0)
			collation = PQgetvalue(result, 0, 1);
		else if (collation != NULL && strcmp(collation, "pg_catalog.\"C\"") != 0)
			return NULL;
		appendStringInfo(&order, "%s %u %s;", column->sql, column->base_type, collation ? collation : "");
	}
	return order.data;
}

/* Use the stored keys if they serve, sampling them first if there are none. */
static void
choose_keys(Job *job, Division *division, int segments)
{
	Remote *source = job->preflight->source;
	TableInfo *table = division->pair->source;
	char *ours = compare_keys_match(division->pair) ? heap_order(source, table, true) : NULL;
	char *theirs = ours != NULL ? heap_order(job->preflight->target, division->pair->target, false) : NULL;
	int wanted;

	if (theirs == NULL || strcmp(ours, theirs) != 0)
		return;
	division->order = key_order_make(source, table, NIL, KEYS_PORTABLE);
	if (boundaries_stored_columns(source->node->name, table, &wanted) != NIL)
		division->keys = boundaries_load(source, division->order);
	else
	{
		division->keys = sample_and_save(source, division->order, Min(Max(wanted, 4 * segments), MAX_BOUNDARY_KEYS));
		division->refreshes = false;
	}
	if (list_length(division->keys) + 1 < segments)
		division->keys = NIL;
}

/* The key at which a segment ends; NULL before the first and after the last. */
static char **
end_key(const Division *division, const int *end_runs, int segment, int segments)
{
	return segment == 0 || segment == segments ? NULL : list_nth(division->keys, end_runs[segment] - 1);
}

/*
 * Where a node has the keys that end the segments, in ascending order so that any
 * answer divides its table.  A median is not misled by a row that was moved.
 */
static PGresult *
find_cuts(Remote *remote, const TableInfo *table, const Division *division, const int *end_runs, int segments)
{
	char *key = column_list_sql(table_key_columns(division->pair->source));
	List *cuts = NIL;

	for (int segment = 1; segment < segments; segment++)
	{
		char *from_key = key_range_predicate(division->order, end_key(division, end_runs, segment, segments), NULL);

		cuts = lappend(cuts, psprintf("((SELECT ctid FROM (SELECT ctid FROM %s%s ORDER BY %s LIMIT 9) near ORDER BY 1 OFFSET 4 LIMIT 1))",
									  table->only, table_where_sql(table, from_key), key));
	}
	return remote_exec(remote, psprintf("SELECT coalesce(column1, '" END_OF_HEAP "') FROM (VALUES %s) cuts ORDER BY 1", join_text(cuts, ", ")));
}

static char *
between_cuts(const PGresult *cuts, int segment)
{
	char *from = psprintf("ctid >= '%s'::tid", segment > 1 ? PQgetvalue(cuts, segment - 2, 0) : "(0,0)");

	return segment <= PQntuples(cuts) ? psprintf("%s AND ctid < '%s'::tid", from, PQgetvalue(cuts, segment - 1, 0)) : from;
}

/* What scan.c takes as a task's sql: the range on the source and on the target, as an array. */
static char *
ranges_of(const Division *division, const TablePiece *piece)
{
	char *same = piece->predicate != NULL ? piece->predicate : "true";

	if (division->keys == NIL)
		return array_of_texts(list_make2(same, same));
	return array_of_texts(list_make2(between_cuts(division->source_cuts, piece->segment), between_cuts(division->target_cuts, piece->segment)));
}

/* Replace the page ranges of a table's pieces by key ranges of about the same shares. */
static void
cut_by_keys(Job *job, Division *division, List *pieces)
{
	int segments = list_length(pieces);
	int runs = list_length(division->keys) + 1;
	double *shares = palloc0((segments + 1) * sizeof(double));
	int *end_runs = palloc0((segments + 1) * sizeof(int));
	ListCell *cell;

	foreach(cell, pieces)
		shares[((TablePiece *) lfirst(cell))->segment] = ((TablePiece *) lfirst(cell))->share;
	for (int segment = 1; segment <= segments; segment++)
	{
		shares[segment] += shares[segment - 1];
		end_runs[segment] = Max((int) rint(shares[segment] * runs), end_runs[segment - 1] + 1);
		end_runs[segment] = Min(end_runs[segment], runs - (segments - segment));
	}
	foreach(cell, pieces)
	{
		TablePiece *piece = lfirst(cell);

		piece->predicate = key_range_predicate(division->order, end_key(division, end_runs, piece->segment - 1, segments),
											   end_key(division, end_runs, piece->segment, segments));
	}
	division->source_cuts = find_cuts(job->preflight->source, division->pair->source, division, end_runs, segments);
	division->target_cuts = find_cuts(job->preflight->target, division->pair->target, division, end_runs, segments);
}

/* A table for the planner, as big as the bigger of the two. */
static TableInfo *
measure_of(const TablePair *pair, CompareMode mode)
{
	TableInfo *table = palloc(sizeof(TableInfo));

	*table = pair->target->pages > pair->source->pages ? *pair->target : *pair->source;
	if (mode != MODE_ROWS)
		table->toast_bytes = 0;
	if (table->tuples <= 0)
		table->tuples = Max(pair->source->tuples, (double) table->pages * GUESSED_ROWS_PER_PAGE);
	return table;
}

/* "spread" is the number of ranges among which the table's differences can be told apart. */
static int
group_bits(const Job *job, double rows, int spread)
{
	double groups = rows / spread / ROWS_PER_GROUP;

	if (word_index(option_value(job->options, "digest"), digest_words) != DIGEST_C)
		groups = Min(groups, Max(CACHED_SQL_GROUPS, rows / TABLE_ROWS_PER_SQL_GROUP));
	return Min(Max(pg_leftmost_one_pos64((uint64) groups + 1) + 1, MIN_GROUP_BITS), MAX_GROUP_BITS);
}

static void
divide(Job *job, Division *division, const TableInfo *measure, List *pieces)
{
	int segments = list_length(pieces);

	/* The keys are of the whole table, and unmasked, so they say nothing of a subset and must not reach its node. */
	division->refreshes = job->kind == &compare_kind && division->pair->source->nkeys > 0 && division->pair->source->subset == NULL;
	division->refreshes &= division->pair->source->relkind == RELKIND_RELATION;
	division->with_digest = division->refreshes && segments == 1 && boundaries_table_is_small(division->pair->source);
	if (segments > 1 && division->refreshes)
		choose_keys(job, division, segments);
	if (division->keys != NIL)
		cut_by_keys(job, division, pieces);
	division->bits = group_bits(job, measure->tuples, division->keys != NIL ? segments : 1);
}

/* Store the digest tasks of some of the job's tables. */
void
ranges_add_tasks(Job *job, List *table_numbers)
{
	int count = list_length(table_numbers);
	Division *divisions = palloc0(count * sizeof(Division));
	List **pieces_of = palloc0(count * sizeof(List *));
	PlanOptions options = {.workers = text_to_int(option_value(job->options, "workers"))};
	const char *mode = option_value(job->options, "mode");
	List *measures = NIL;
	List *pieces;
	int bucket = 0;
	ListCell *cell;

	for (int i = 0; i < count; i++)
	{
		divisions[i].table_no = list_nth_int(table_numbers, i);
		divisions[i].pair = list_nth(job->pairs, divisions[i].table_no - 1);
		measures = lappend(measures, measure_of(divisions[i].pair, mode != NULL ? word_index(mode, mode_words) : MODE_ROWS));
	}
	pieces = plan_tables(measures, &options);
	foreach(cell, pieces)
		pieces_of[((TablePiece *) lfirst(cell))->table] = lappend(pieces_of[((TablePiece *) lfirst(cell))->table], lfirst(cell));
	for (int i = 0; i < count; i++)
		divide(job, &divisions[i], list_nth(measures, i), pieces_of[i]);

	catalog_begin();
	for (int i = 0; i < count; i++)
		if (divisions[i].refreshes && !divisions[i].with_digest)
			job_add_task(job, &(Task) {.stage = STAGE_COMPARE, .phase = PHASE_BOUNDARIES, .table_no = divisions[i].table_no, .work = TABLE_WORK});
	foreach(cell, pieces)
	{
		TablePiece *piece = lfirst(cell);
		Division *division = &divisions[piece->table];
		TableInfo *measure = list_nth(measures, piece->table);
		int64 bytes = (int64) ((double) (measure->heap_bytes + measure->toast_bytes) * piece->share);

		job_add_task(job, &(Task) {.stage = STAGE_COMPARE,
								   .chained = piece->bucket == bucket,
								   .phase = PHASE_DIGEST,
								   .bucket = piece->bucket,
								   .table_no = division->table_no,
								   .predicate = piece->predicate,
								   .sql = ranges_of(division, piece),
								   .label = int_text(division->bits),
								   .flag = division->with_digest,
								   .work = bytes + TABLE_WORK,
								   .expected_bytes = bytes});
		bucket = piece->bucket;
	}
	catalog_commit();
}

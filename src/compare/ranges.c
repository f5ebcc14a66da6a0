/*-------------------------------------------------------------------------
 * ranges.c
 *	  Divide the tables of a compare into ranges, and keep their boundary keys fresh.
 *
 * Every range is read as a range of pages, because even an index that is in the heap's order
 * takes nearly twice as long.  Normally both nodes are cut at the same page numbers.  If their
 * rows are on different pages, every range then differs, and all are read a second time to find
 * a single difference.
 *
 * So where both heaps are in the order of the key, each is instead cut at the pages where it has
 * the table's boundary keys.  The two nodes' ranges then hold much the same rows, however bloated
 * one of them is, and only the ranges with real differences are read again.
 *
 * A node that cannot read a range of pages is cut by keys of its own (plan/key_cuts.c).  If its
 * table cannot be, it reads all of that for the first range, and nothing for the others.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <math.h>

#include "catalog/pg_class.h"
#include "port/pg_bitutils.h"

#include "base/catalog.h"
#include "base/text.h"
#include "compare/digest.h"
#include "compare/rounds.h"
#include "node/snapshot.h"
#include "plan/plan.h"

/* A ctid that is after every row. */
#define END_OF_HEAP "(4294967294,0)"

/* The size to aim at for a hash group.  One row that differs has its whole group listed. */
#define ROWS_PER_GROUP 16

/* This is assumed of a table that has no estimate of its rows. */
#define GUESSED_ROWS_PER_PAGE 50

/*
 * A GROUP BY is slow once its groups outgrow the processor's cache.  So the methods that use one
 * aim at no more than CACHED_SQL_GROUPS groups or, in a table large enough for that to be more, one
 * group for every TABLE_ROWS_PER_SQL_GROUP rows.
 */
#define CACHED_SQL_GROUPS 4000.0
#define TABLE_ROWS_PER_SQL_GROUP 1024

/* In the job's percentage, opening a table weighs as much as reading this many bytes. */
#define TABLE_WORK 100000

/* How one table is divided. */
typedef struct Division
{
	int table_no;
	TablePair *pair;
	TableInfo *size; /* see size_for_planner() */
	List *pieces;	 /* the planner's TablePiece for each range; their segments count from 1 */
	int group_bits;

	bool may_sample;		/* a sample cannot be paced, so a job with a max_rate takes none */
	bool refresh_keys;		/* must a task sample the table's boundary keys? */
	bool refresh_in_digest; /* if so, does its only digest task do that? */

	/* If the table is cut at its boundary keys.  Otherwise "keys" is NIL. */
	KeyOrder *order;
	List *keys;
	PGresult *source_cuts; /* for each node, the ctids at which its segments meet */
	PGresult *target_cuts;

	/* These are for a node that cannot read a range of pages, if there are several pieces. */
	KeyCuts *source_keys;
	KeyCuts *target_keys;
} Division;

/* Sample up to "wanted" boundary keys on the source, store them, and return them. */
static List *
sample_and_save_keys(Remote *source, const KeyOrder *order, int wanted)
{
	List *keys = boundaries_sample(source, order, wanted);

	(void) boundaries_save(source->node->name, order, keys, wanted);
	return keys;
}

/* Run a boundaries task: sample a table's keys again, as many and on the same columns as before. */
void
ranges_run_boundaries_task(Worker *worker, Task *task)
{
	Remote *source = worker_source(worker);
	const TableInfo *table = task->pair->source;
	List *columns;
	int wanted;

	if (throttle_rate() != 0)
		return;
	snapshot_begin_read(source, worker->job->snapshot, table);
	columns = boundaries_stored_columns(source->node->name, table, &wanted);
	(void) sample_and_save_keys(source, key_order_make(source, table, columns, KEYS_PORTABLE),
								wanted);
	snapshot_end_read(source);
}

/*
 * Return whether the heap of table $1.$2 is in the order of column $3, and a text that describes
 * the database's default collation.  Without statistics, the first is the opposite of $4.
 */
static const char heap_order_sql[] =
	"SELECT coalesce((SELECT correlation > " MIN_CORRELATION " FROM pg_stats"
	"   WHERE schemaname = $1 AND tablename = $2 AND attname = $3 AND NOT inherited),"
	" NOT $4::bool),"
	"  (SELECT concat_ws(' ', encoding, datcollate, to_jsonb(d) ->> 'daticulocale',"
	" to_jsonb(d) ->> 'datlocale',"
	"    to_jsonb(d) ->> 'datcollversion') FROM pg_database d WHERE datname = current_database())";

/*
 * Return a text that says how a node sorts the table's key, to be compared with the other node's.
 * Return NULL if its heap is not in that order, or if the order cannot be described.  We can
 * describe only that of built-in types under the default or the "C" collation.
 *
 * Unless "require_statistics" is set, a table that was never analyzed is taken to be in order.
 * That suits a target that has just been copied.
 */
static char *
describe_heap_order(Remote *remote, const TableInfo *table, bool require_statistics)
{
	PGresult *result = remote_query(remote, heap_order_sql, 4, table->schema, table->relname,
									table->columns[table->keys[0]].name,
									bool_text(require_statistics));
	StringInfoData order;
	ListCell *cell;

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
		appendStringInfo(&order, "%s %u %s;", column->sql, column->base_type,
						 collation != NULL ? collation : "");
	}
	return order.data;
}

/* Are the heaps of both tables in the order of a key that the two nodes sort alike? */
static bool
heaps_are_in_key_order(const Preflight *preflight, const TablePair *pair)
{
	char *source_order;
	char *target_order;

	if (!compare_keys_match(pair))
		return false;
	source_order = describe_heap_order(preflight->source, pair->source, true);
	if (source_order == NULL)
		return false;
	target_order = describe_heap_order(preflight->target, pair->target, false);
	return target_order != NULL && strcmp(source_order, target_order) == 0;
}

/*
 * Set division->keys to the table's stored boundary keys, or to new ones if it has none.  They
 * are left NIL if the stored ones no longer serve, or if there are too few for the segments.
 */
static void
choose_keys(Job *job, Division *division)
{
	Remote *source = job->preflight->source;
	TableInfo *table = division->pair->source;
	int segments = list_length(division->pieces);
	int wanted;

	division->order = key_order_make(source, table, NIL, KEYS_PORTABLE);
	if (boundaries_stored_columns(source->node->name, table, &wanted) != NIL)
		division->keys = boundaries_load(source, division->order);
	else if (division->may_sample)
	{
		wanted = Min(Max(wanted, 4 * segments), MAX_BOUNDARY_KEYS);
		division->keys = sample_and_save_keys(source, division->order, wanted);
		division->refresh_keys = false;
	}
	if (list_length(division->keys) + 1 < segments)
		division->keys = NIL;
}

/*
 * Return an array with the boundary key at which each segment ends, by the segment's number.  The
 * elements for the start of the table (0) and for its last segment are NULL.
 *
 * The keys cut the table into runs of about equal size.  Each segment gets the number of runs
 * that is nearest to its share of the table, but at least one.
 */
static char ***
choose_end_keys(const Division *division)
{
	int segments = list_length(division->pieces);
	int runs = list_length(division->keys) + 1;
	double *shares = palloc0((segments + 1) * sizeof(double));
	char ***end_keys = palloc0((segments + 1) * sizeof(char **));
	int runs_used = 0;
	ListCell *cell;

	foreach(cell, division->pieces)
	{
		const TablePiece *piece = lfirst(cell);

		shares[piece->segment] = piece->share;
	}
	for (int segment = 1; segment < segments; segment++)
	{
		shares[segment] += shares[segment - 1];
		runs_used = Max((int) rint(shares[segment] * runs), runs_used + 1);
		runs_used = Min(runs_used, runs - (segments - segment));
		end_keys[segment] = list_nth(division->keys, runs_used - 1);
	}
	return end_keys;
}

/*
 * Return the ctids at which one node has the keys that end the segments, one to a row.
 *
 * Each is the median of the ctids of the nine rows from that key on, so a row that an update has
 * moved does not mislead us.  They are sorted, so that they divide the table whatever they are.
 */
static PGresult *
find_cuts(Remote *remote, const TableInfo *table, const Division *division, char ***end_keys)
{
	char *key = column_list_sql(table_key_columns(division->pair->source));
	List *cuts = NIL;

	for (int segment = 1; segment < list_length(division->pieces); segment++)
	{
		char *from_key = key_range_predicate(division->order, end_keys[segment], NULL);

		cuts = lappend(cuts,
					   psprintf("((SELECT ctid FROM (SELECT ctid FROM %s%s ORDER BY %s LIMIT 9)"
								" near ORDER BY 1 OFFSET 4 LIMIT 1))",
								table->only, table_where_sql(table, from_key), key));
	}
	return remote_exec(remote, psprintf("SELECT coalesce(column1, '" END_OF_HEAP "')"
										" FROM (VALUES %s) cuts ORDER BY 1",
										join_text(cuts, ", ")));
}

/*
 * Find where each node is to be cut for the table's boundary keys.  Each piece's predicate becomes
 * its range of keys, which is only shown to the user.
 */
static void
cut_at_keys(Job *job, Division *division)
{
	const TablePair *pair = division->pair;
	char ***end_keys = choose_end_keys(division);
	ListCell *cell;

	foreach(cell, division->pieces)
	{
		TablePiece *piece = lfirst(cell);

		piece->predicate = key_range_predicate(division->order, end_keys[piece->segment - 1],
											   end_keys[piece->segment]);
	}
	division->source_cuts = find_cuts(job->preflight->source, pair->source, division, end_keys);
	division->target_cuts = find_cuts(job->preflight->target, pair->target, division, end_keys);
}

/* Return the condition on ctid for a segment of one node, given its result of find_cuts(). */
static char *
segment_condition(const PGresult *cuts, int segment)
{
	const char *start = segment > 1 ? PQgetvalue(cuts, segment - 2, 0) : "(0,0)";

	if (segment > PQntuples(cuts))
		return psprintf("ctid >= '%s'::tid", start);
	return psprintf("ctid >= '%s'::tid AND ctid < '%s'::tid", start,
					PQgetvalue(cuts, segment - 1, 0));
}

/* Return one node's range for a piece of a table that is not cut at its boundary keys. */
static char *
range_on_node(const KeyCuts *own_keys, const TablePiece *piece)
{
	if (own_keys != NULL)
		return key_cuts_predicate(own_keys, piece->from, piece->to);
	return piece->predicate != NULL ? piece->predicate : "true";
}

/* Return a digest task's sql: an array of its range on the source and its range on the target. */
static char *
ranges_of_piece(const Division *division, const TablePiece *piece)
{
	if (division->keys == NIL)
		return array_of_texts(list_make2(range_on_node(division->source_keys, piece),
										 range_on_node(division->target_keys, piece)));
	return array_of_texts(list_make2(segment_condition(division->source_cuts, piece->segment),
									 segment_condition(division->target_cuts, piece->segment)));
}

/* Return the table that the planner is to divide: a copy of the bigger of the two descriptions. */
static TableInfo *
size_for_planner(const TablePair *pair, CompareMode mode)
{
	TableInfo *table = palloc(sizeof(TableInfo));

	*table = pair->target->pages > pair->source->pages ? *pair->target : *pair->source;
	if (mode != COMPARE_ROWS)
		table->toast_bytes = 0;
	if (table->tuples <= 0)
		table->tuples = Max(pair->source->tuples, (double) table->pages * GUESSED_ROWS_PER_PAGE);
	return table;
}

/*
 * Return how many bits of a hash give its group, in a table of so many rows.  "nranges" is the
 * number of ranges that hold the same rows on both nodes, or 1 if they may not.  A difference has
 * its group listed in just one of those, so the more there are, the fewer groups will do.
 */
static int
choose_group_bits(const Job *job, double rows, int nranges)
{
	double ngroups = rows / nranges / ROWS_PER_GROUP;
	int bits;

	if (digest_method_option(job->options) != DIGEST_C)
		ngroups = Min(ngroups, Max(CACHED_SQL_GROUPS, rows / TABLE_ROWS_PER_SQL_GROUP));
	bits = pg_leftmost_one_pos64((uint64) ngroups + 1) + 1;
	return Min(Max(bits, MIN_GROUP_BITS), MAX_GROUP_BITS);
}

/* Complete a division whose pieces the planner has chosen.  This may query both nodes. */
static void
divide_table(Job *job, Division *division)
{
	const TableInfo *source = division->pair->source;
	int segments = list_length(division->pieces);
	bool uses_keys;

	/*
	 * A table that is read through a router or a mask does without boundary keys.  They are of the
	 * whole table and unmasked, so they say nothing of the subset, and must not reach its node.
	 */
	uses_keys = strcmp(job->kind->name, JOB_KIND_COMPARE) == 0 && source->nkeys > 0 &&
				source->subset == NULL && source->relkind == RELKIND_RELATION;
	division->refresh_keys = uses_keys && division->may_sample;
	division->refresh_in_digest = division->refresh_keys && segments == 1 &&
								  boundaries_table_is_small(source);

	if (segments > 1)
	{
		division->source_keys = key_cuts_find(job->preflight->source, source, segments);
		division->target_keys =
			key_cuts_find(job->preflight->target, division->pair->target, segments);
	}
	if (segments > 1 && uses_keys && division->source_keys == NULL &&
		division->target_keys == NULL && heaps_are_in_key_order(job->preflight, division->pair))
		choose_keys(job, division);
	if (division->keys != NIL)
		cut_at_keys(job, division);
	division->group_bits = choose_group_bits(job, division->size->tuples,
											 division->keys != NIL ? segments : 1);
}

/* Add the digest task of one piece.  It is "chained" if it follows the last on the same worker. */
static void
add_digest_task(Job *job, const Division *division, const TablePiece *piece, bool chained)
{
	const TableInfo *size = division->size;
	int64 bytes = (int64) ((double) (size->heap_bytes + size->toast_bytes) * piece->share);

	job_add_task(job, &(Task) {.stage = STAGE_COMPARE,
							   .chained = chained,
							   .phase = PHASE_DIGEST,
							   .bucket = piece->bucket,
							   .table_no = division->table_no,
							   .predicate = piece->predicate,
							   .sql = ranges_of_piece(division, piece),
							   .label = int_text(division->group_bits),
							   .flag = division->refresh_in_digest,
							   .work = bytes + TABLE_WORK,
							   .expected_bytes = bytes});
}

/*
 * Divide some of the job's tables into ranges, and add their digest and boundaries tasks in one
 * transaction.  The connections of job->preflight must hold the snapshots and the tables' locks.
 */
void
ranges_add_digest_tasks(Job *job, List *table_numbers)
{
	int count = list_length(table_numbers);
	Division *divisions = palloc0(count * sizeof(Division));
	PlanOptions options = {.workers = text_to_int(option_value(job->options, "workers"))};
	bool may_sample = job_read_max_rate(job->id) == 0;
	List *sizes = NIL;
	List *pieces;
	int previous_bucket = 0;
	ListCell *cell;

	for (int i = 0; i < count; i++)
	{
		divisions[i].table_no = list_nth_int(table_numbers, i);
		divisions[i].pair = list_nth(job->pairs, divisions[i].table_no - 1);
		divisions[i].size = size_for_planner(divisions[i].pair, compare_mode_option(job->options));
		divisions[i].may_sample = may_sample;
		sizes = lappend(sizes, divisions[i].size);
	}

	/* A range of keys cannot be read slowly, so under a max_rate an old source has no cuts. */
	if (!may_sample)
		options.key_cuts = key_cuts_choose(job->preflight->source, sizes, 1);
	pieces = plan_tables(sizes, &options);
	foreach(cell, pieces)
	{
		TablePiece *piece = lfirst(cell);

		divisions[piece->table].pieces = lappend(divisions[piece->table].pieces, piece);
	}
	for (int i = 0; i < count; i++)
		divide_table(job, &divisions[i]);

	catalog_begin();
	for (int i = 0; i < count; i++)
		if (divisions[i].refresh_keys && !divisions[i].refresh_in_digest)
			job_add_task(job, &(Task) {.stage = STAGE_COMPARE,
									   .phase = PHASE_BOUNDARIES,
									   .table_no = divisions[i].table_no,
									   .work = TABLE_WORK});
	foreach(cell, pieces)
	{
		const TablePiece *piece = lfirst(cell);

		add_digest_task(job, &divisions[piece->table], piece, piece->bucket == previous_bucket);
		previous_bucket = piece->bucket;
	}
	catalog_commit();
}

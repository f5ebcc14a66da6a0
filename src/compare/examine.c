/*-------------------------------------------------------------------------
 * examine.c
 *	  The tasks of the two rounds that judge single rows: examine and recheck.
 *
 * An examine task turns the listed hashes of one part into candidates, under the job's snapshots.
 * A recheck task looks the candidates up again under new ones.  Both end in judge_batch(), which
 * drops those that no longer differ and, in the job's last round, counts the rest.  The examine
 * round is round 0, and is the last if the job has no rechecks.
 *
 * A row that differs counts as a difference only if it holds still.  If it has not changed on
 * either node since the previous round, and a follower has caught up in between, lag cannot
 * explain it.  A row that goes on changing is counted as unsettled instead.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "utils/memutils.h"

#include "base/text.h"
#include "compare/catalog.h"
#include "compare/follower.h"

/* The state of an examine or recheck task. */
typedef struct Examiner
{
	Worker *worker;
	Task *task;
	Comparison *comparison;
	Observer *source;
	Observer *target;
	int round;
	int last_round;
	uint64 match_checksum; /* see record_match() */

	/* For the rechecks of a table without a key; see may_differ_unseen(). */
	bool source_follows; /* does the source get this table from the target? */
	bool target_follows;
	bool digests_known; /* has digests_agree() set the next field? */
	bool digests_agree;

	MemoryContext batch_context; /* is reset after each batch */
} Examiner;

/* Is a row of this table known only by its hash? */
static bool
is_identified_by_hash(const Comparison *comparison)
{
	return !comparison->keyed && comparison->mode != COMPARE_COUNT;
}

/* Begin a transaction on each node for a task of this round, and return the task's state. */
static Examiner *
begin_examining(Worker *worker, Task *task, int round)
{
	const TablePair *pair = task->pair;
	Examiner *examiner = palloc0(sizeof(Examiner));
	Comparison *comparison = comparison_make(pair, worker->job->options);
	bool searches_hashes = round > 0 && is_identified_by_hash(comparison);
	GroupSet *groups = NULL;

	if (searches_hashes)
		groups = candidates_hash_groups(worker->job->id, task->table_no);
	scan_begin_reading(worker, task);
	if (searches_hashes)
	{
		FollowerLink *link = follower_find_link(worker->target, worker->source);

		examiner->source_follows = follower_has_table(link, pair->source->oid);
		link = follower_find_link(worker->source, worker->target);
		examiner->target_follows = follower_has_table(link, pair->target->oid);
	}
	examiner->worker = worker;
	examiner->task = task;
	examiner->comparison = comparison;
	examiner->source = observer_open(comparison, worker->source, pair->source, groups);
	examiner->target = observer_open(comparison, worker->target, pair->target, groups);
	examiner->round = round;
	examiner->last_round = text_to_int(option_value(worker->job->options, "rechecks"));
	examiner->batch_context = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem batch",
													ALLOCSET_DEFAULT_SIZES);
	return examiner;
}

/* Does the target now have what the source had in the previous round?  Then it merely lags. */
static bool
target_only_lags(const Examiner *examiner, const Candidate *candidate, const Observation *target)
{
	return examiner->comparison->keyed && examiner->round > 0 &&
		   target->hash == candidate->source_hash;
}

/* Are the two tables equal as a whole, under this task's snapshots?  They are read only once. */
static bool
digests_agree(Examiner *examiner)
{
	const Comparison *comparison = examiner->comparison;
	Remote *source = examiner->worker->source;
	Remote *target = examiner->worker->target;
	const int bits = MIN_GROUP_BITS;
	uint64 sums[1 << MIN_GROUP_BITS] = {0};
	int64 surplus = 0;
	Slicer *slicer;

	if (examiner->digests_known)
		return examiner->digests_agree;
	remote_send(target, digest_sums_sql(comparison, comparison->pair->target, NULL, bits));
	for (slicer = comparison_slicer(comparison, source, NULL, 0); !slicer->is_last;)
	{
		char *sql = digest_sums_sql(comparison, comparison->pair->source,
									slicer_await_next(slicer), bits);

		surplus += digest_add_sums(comparison, remote_exec(source, sql), sums, bits, 1);
	}
	surplus -= digest_add_sums(comparison, remote_finish(target), sums, bits, -1);

	examiner->digests_known = true;
	examiner->digests_agree = surplus == 0;
	for (int i = 0; i < (int) lengthof(sums); i++)
		examiner->digests_agree &= sums[i] == 0;
	return examiner->digests_agree;
}

/*
 * Has a candidate vanished from both nodes, but may still differ under another hash?
 *
 * A row without a key is known by its hash, so one that is updated looks as if it had been
 * deleted.  It may then live on as a difference that we do not know of.  That is ruled out if the
 * node that had it follows the other, or if the two tables are now equal as a whole.
 */
static bool
may_differ_unseen(Examiner *examiner, const Candidate *candidate, const Observation *source,
				  const Observation *target)
{
	/* Without a key, the versions are counts of copies. */
	bool was_on_source = candidate->source_version > candidate->target_version;

	if (!is_identified_by_hash(examiner->comparison) || source->copies + target->copies > 0)
		return false;
	if (was_on_source ? examiner->source_follows : examiner->target_follows)
		return false;
	return !digests_agree(examiner);
}

/* Has a candidate changed on either node since the previous round, in a way that counts? */
static bool
has_changed(const Examiner *examiner, const Candidate *candidate, const Observation *source,
			const Observation *target)
{
	/*
	 * The snapshots of the examine round may be hours old, and a change since then says little.
	 * So the first recheck goes by it only if there will be no second.
	 */
	if (examiner->round == 0 || (examiner->round == 1 && examiner->last_round > 1))
		return false;

	/* Without a key, the examine round knows only the surplus, and not each node's count. */
	if (examiner->round == 1 && !examiner->comparison->keyed)
		return source->version - target->version !=
			   candidate->source_version - candidate->target_version;

	return source->version != candidate->source_version ||
		   target->version != candidate->target_version;
}

/*
 * Record what this round has seen of a candidate, and return whether it changes too much to be
 * judged: if it has changed since the previous round, or more than once before.
 */
static bool
record_observations(const Examiner *examiner, Candidate *candidate, const Observation *source,
					const Observation *target)
{
	bool changed = has_changed(examiner, candidate, source, target);

	candidate->changes += changed;
	candidate->source_hash = source->hash;
	candidate->source_version = source->version;
	candidate->target_version = target->version;
	return changed || candidate->changes > 1;
}

/*
 * Return whether a candidate is to be kept, given what each node now has of it.  Before the last
 * round that means that it must be looked at again.  In the last round it means that it is a
 * difference, and it is added to "counts"; so is an unsettled one, which is not kept.
 */
static bool
judge_candidate(Examiner *examiner, Candidate *candidate, const Observation *source,
				const Observation *target, DifferenceCounts *counts)
{
	bool is_last_round = examiner->round == examiner->last_round;
	bool follower_stalled = examiner->task->flag;
	int64 surplus = source->copies - target->copies;
	bool keeps_changing;

	if (may_differ_unseen(examiner, candidate, source, target))
	{
		if (is_last_round)
			counts->unsettled++;
		return !is_last_round;
	}
	if ((surplus == 0 && source->hash == target->hash) ||
		target_only_lags(examiner, candidate, target))
		return false;

	keeps_changing = record_observations(examiner, candidate, source, target);
	if (!is_last_round)
		return true;
	if (keeps_changing || follower_stalled)
	{
		counts->unsettled += Max(Max(surplus, -surplus), 1);
		return false;
	}
	if (surplus > 0)
		counts->missing += surplus;
	else if (surplus < 0)
		counts->extra -= surplus;
	else
		counts->changed++;
	return true;
}

/*
 * Judge a batch by the two nodes' arrays of observations, and store what is left of it.  The last
 * round also stores the values of the rows that differ.
 */
static void
judge_batch(Examiner *examiner, CandidateBatch *batch, const Observation *source,
			const Observation *target)
{
	const Job *job = examiner->worker->job;
	bool is_last_round = examiner->round == examiner->last_round;
	List *differences = NIL;
	int kept = 0;

	for (int i = 0; i < batch->count; i++)
	{
		if (!judge_candidate(examiner, &batch->candidates[i], &source[i], &target[i],
							 &batch->counts))
			continue;
		batch->candidates[kept++] = batch->candidates[i];
		if (is_last_round)
		{
			Difference *difference = palloc(sizeof(Difference));

			*difference = (Difference) {&source[i], &target[i]};
			differences = lappend(differences, difference);
		}
	}
	ereport(DEBUG2,
			(errmsg_internal("pg_tandem job %s, table %s, round %d: %d of %d candidates are left",
							 job->id_text, examiner->task->pair->source->name, examiner->round,
							 kept, batch->count)));
	batch->count = kept;
	batch->round = examiner->round;
	batch->shape = digest_shape(examiner->comparison);

	if (is_last_round && examiner->comparison->mode != COMPARE_COUNT)
		differences_save(job, examiner->comparison, batch, differences, examiner->source,
						 examiner->target);
	candidates_save_batch(batch);
}

/* Look a batch up on both nodes at once, and judge it. */
static void
look_up_and_judge(Examiner *examiner, CandidateBatch *batch)
{
	Observation *source;
	Observation *target;

	observer_send_lookup(examiner->target, batch);
	observer_send_lookup(examiner->source, batch);
	target = observer_finish_lookup(examiner->target, batch);
	source = observer_finish_lookup(examiner->source, batch);
	judge_batch(examiner, batch, source, target);
}

/* Return what a listed hash tells about the node that has more of it, counting only the surplus. */
static Observation *
observation_of_listed(const ListedHash *entry)
{
	Observation *observation = palloc0(sizeof(Observation));

	observation->copies = observation->version = Max(entry->surplus, -entry->surplus);
	observation->tableoid = int_text(entry->tableoid);
	observation->ctid = psprintf("(%u,%u)", ItemPointerGetBlockNumber(&entry->ctid),
								 ItemPointerGetOffsetNumber(&entry->ctid));
	return observation;
}

/* Fill an empty batch from listed hashes of a table without a key, which need no lookup. */
static void
examine_without_key(Examiner *examiner, CandidateBatch *batch, const ListedHash *entries, int count)
{
	Observation *source = palloc0(count * sizeof(Observation));
	Observation *target = palloc0(count * sizeof(Observation));

	for (int i = 0; i < count; i++)
	{
		Observation *side = entries[i].surplus > 0 ? source : target;

		batch->candidates[batch->count++].identity = int_text(entries[i].hash);
		side[i] = *observation_of_listed(&entries[i]);
	}
	judge_batch(examiner, batch, source, target);
}

/*
 * Record that a listed row has found a row with the same key on the other node.
 *
 * Two rows with one key and different hashes are both listed, so each finds the other.  Every
 * match is XORed into a checksum, in which such mutual matches cancel over the whole table.  One
 * that does not cancel means that a key is not unique after all, and its second row would pass
 * unseen.  That happens if an index is corrupt, or if a replica has written a deferrable key,
 * which nothing checks.  The coordinator then fails the table.
 */
static void
record_match(Examiner *examiner, const Observation *source, const Observation *target)
{
	char *match = psprintf("%s%s%s%s", source->tableoid, source->ctid, target->tableoid,
						   target->ctid);

	examiner->match_checksum ^= hash_bytes_extended((unsigned char *) match, strlen(match), 0);
}

/*
 * Finish the lookup of a batch on the node that its keys came from, and raise an error unless all
 * are found.  Rechecks and repairs find a row by its key, so one that its own node cannot find in
 * that way would pass for deleted, and thus for equal.
 */
static void
require_found_by_key(Observer *observer, const CandidateBatch *batch, const Remote *remote)
{
	Observation *found = observer_finish_lookup(observer, batch);

	for (int i = 0; i < batch->count; i++)
		if (found[i].copies == 0)
			ereport(ERROR,
					(errcode(ERRCODE_INDEX_CORRUPTED),
					 errmsg("node \"%s\" cannot find one of its rows by its key,"
							" as an index is corrupt",
							remote->node->name),
					 errhint("REINDEX the table there.")));
}

/*
 * Fill an empty batch from listed hashes of a table with a key, which must all be of one node.
 * Fetch their keys from that node, and look those up on the other.
 */
static void
examine_with_key(Examiner *examiner, CandidateBatch *batch, const ListedHash *entries, int count)
{
	bool of_source = entries[0].surplus > 0;
	Observer *own = of_source ? examiner->source : examiner->target;
	Observer *other = of_source ? examiner->target : examiner->source;
	List *listed = NIL;
	Observation *on_own;
	Observation *on_other;
	Observation *source;
	Observation *target;

	for (int i = 0; i < count; i++)
		listed = lappend(listed, observation_of_listed(&entries[i]));
	on_own = observer_fetch_keys(own, listed, batch);
	observer_send_lookup(other, batch);
	observer_send_lookup(own, batch);
	require_found_by_key(own, batch,
						 of_source ? examiner->worker->source : examiner->worker->target);
	on_other = observer_finish_lookup(other, batch);

	source = of_source ? on_own : on_other;
	target = of_source ? on_other : on_own;
	for (int i = 0; i < count; i++)
	{
		/* If the whole row is there twice, so is its key.  Spoil the checksum for good. */
		if (entries[i].surplus != (of_source ? 1 : -1))
			examiner->match_checksum ^= entries[i].hash;
		if (on_other[i].copies == 0)
			continue;
		record_match(examiner, &source[i], &target[i]);

		/*
		 * A changed row is listed by both nodes, perhaps under keys that are spelled differently.
		 * Only the source's entry is to count, so make the target's look equal.
		 */
		if (!of_source)
			source[i] = target[i];
	}
	judge_batch(examiner, batch, source, target);
}

/* A qsort comparator for ListedHash: the source's come first, and then in the order of the heap. */
static int
compare_by_node_and_ctid(const void *a, const void *b)
{
	const ListedHash *first = a;
	const ListedHash *second = b;

	if ((first->surplus > 0) != (second->surplus > 0))
		return first->surplus > 0 ? -1 : 1;
	return ItemPointerCompare(unconstify(ItemPointerData *, &first->ctid),
							  unconstify(ItemPointerData *, &second->ctid));
}

/* Return how many of these entries go into the next batch.  With a key, all are of one node. */
static int
next_batch_size(const ListedHash *entries, int count, bool keyed)
{
	int limit = Min(count, CANDIDATE_BATCH_SIZE);

	for (int i = 0; keyed && i < limit; i++)
		if ((entries[i].surplus > 0) != (entries[0].surplus > 0))
			return i;
	return limit;
}

/* Run an examine task: turn the listed hashes of one part into batches of candidates. */
void
examine_run_task(Worker *worker, Task *task)
{
	Examiner *examiner = begin_examining(worker, task, 0);
	int64 job_id = worker->job->id;
	bool keyed = examiner->comparison->keyed;
	int part = text_to_int(task->label);
	int count;
	ListedHash *entries = scratch_load_hashes(job_id, task->table_no, part, &count);
	MemoryContext caller = MemoryContextSwitchTo(examiner->batch_context);

	/* This sorts the entries by hash, which is the order that a table without a key must keep. */
	count = scan_cancel_matching_hashes(entries, count);
	if (keyed)
		qsort(entries, count, sizeof(ListedHash), compare_by_node_and_ctid);

	for (int first = 0, batch_no = 1; first < count; batch_no++)
	{
		CandidateBatch *batch = candidates_make_batch(job_id, task->table_no, part, batch_no);
		int size = next_batch_size(entries + first, count - first, keyed);

		if (keyed)
			examine_with_key(examiner, batch, entries + first, size);
		else
			examine_without_key(examiner, batch, entries + first, size);
		first += size;
		MemoryContextReset(examiner->batch_context);
	}

	/* In count mode nothing was listed.  One candidate stands for the whole table. */
	if (examiner->comparison->mode == COMPARE_COUNT)
	{
		CandidateBatch *batch = candidates_make_batch(job_id, task->table_no, part, 1);

		batch->candidates[batch->count++].identity = "0";
		look_up_and_judge(examiner, batch);
	}
	MemoryContextSwitchTo(caller);
	scan_end_reading(worker);
	scratch_save_match_checksum(job_id, task, examiner->match_checksum);
}

/* Run a recheck task: look up again the candidates of one part, or of the whole table. */
void
examine_run_recheck_task(Worker *worker, Task *task)
{
	Examiner *examiner = begin_examining(worker, task, text_to_int(task->label));
	MemoryContext caller = MemoryContextSwitchTo(examiner->batch_context);
	BatchCursor cursor = {.job_id = worker->job->id,
						  .table_no = task->table_no,
						  .only_part = task->sql != NULL ? text_to_int(task->sql) : ALL_PARTS};
	CandidateBatch *batch;

	while ((batch = candidates_next_batch(&cursor)) != NULL)
	{
		/* An earlier attempt at the task may have judged the batch already. */
		if (batch->round < examiner->round)
			look_up_and_judge(examiner, batch);
		MemoryContextReset(examiner->batch_context);
	}
	MemoryContextSwitchTo(caller);
	scan_end_reading(worker);
}

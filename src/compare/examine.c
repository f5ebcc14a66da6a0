/*-------------------------------------------------------------------------
 * examine.c
 *	  Judge the rows whose hashes have no twin, and look at them again.
 *
 * A row that differs is only drift if it holds still.  When neither node's version
 * changed since the last look, and the target has caught up with the source in
 * between, lag cannot explain it.  A row that goes on changing is unsettled.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "utils/memutils.h"

#include "base/catalog.h"
#include "base/text.h"
#include "compare/lag.h"
#include "compare/compare.h"

typedef struct Examiner
{
	Worker *worker;
	Task *task;
	Comparison *comparison;
	Observer *source;
	Observer *target;
	int round;
	int last_round;
	uint64 balance; /* see note_match() */

	/* For the rechecks of a table without a key; see vanished_unexplained(). */
	bool source_follows;
	bool target_follows;
	bool digested;
	bool digests_agree;

	MemoryContext batch_context;
} Examiner;

static Examiner *
begin_examining(Worker *worker, Task *task, int round)
{
	Examiner *examiner = palloc0(sizeof(Examiner));
	Comparison *comparison = comparison_make(task->pair, worker->job->options);
	bool searches = round > 0 && !comparison->keyed && comparison->mode != MODE_COUNT;
	GroupSet *groups = searches ? batches_groups(worker->job->id_text, task->table_no) : NULL;

	scan_begin(worker, task);
	if (searches)
	{
		examiner->source_follows = follower_has_table(follower_find(worker->target, worker->source),
													  task->pair->source->oid);
		examiner->target_follows = follower_has_table(follower_find(worker->source, worker->target),
													  task->pair->target->oid);
	}
	examiner->worker = worker;
	examiner->task = task;
	examiner->comparison = comparison;
	examiner->source = observer_open(comparison, worker->source, task->pair->source, groups);
	examiner->target = observer_open(comparison, worker->target, task->pair->target, groups);
	examiner->round = round;
	examiner->last_round = text_to_int(option_value(worker->job->options, "rechecks"));
	examiner->batch_context = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem batch", ALLOCSET_DEFAULT_SIZES);
	return examiner;
}

/* Has the target changed to what the source was at the last look?  Then it only lags. */
static bool
follows_source(const Examiner *examiner, const Suspect *suspect, const Sighting *target)
{
	return examiner->comparison->keyed && examiner->round > 0 && target->hash == suspect->source_hash;
}

/* Are the two tables equal as a whole, at this look? */
static bool
digests_agree(Examiner *examiner)
{
	const Comparison *comparison = examiner->comparison;
	Worker *worker = examiner->worker;
	uint64 sums[1 << MIN_GROUP_BITS] = {0};
	int64 surplus;

	if (examiner->digested)
		return examiner->digests_agree;
	remote_send(worker->source, digest_sums_sql(comparison, comparison->pair->source, NULL, MIN_GROUP_BITS));
	remote_send(worker->target, digest_sums_sql(comparison, comparison->pair->target, NULL, MIN_GROUP_BITS));
	surplus = digest_add_sums(comparison, remote_finish(worker->source), sums, MIN_GROUP_BITS, 1);
	surplus -= digest_add_sums(comparison, remote_finish(worker->target), sums, MIN_GROUP_BITS, -1);

	examiner->digested = true;
	examiner->digests_agree = surplus == 0;
	for (int i = 0; i < (int) lengthof(sums); i++)
		examiner->digests_agree &= sums[i] == 0;
	return examiner->digests_agree;
}

/*
 * A row without a key is known by its hash, so one that is updated looks as if it had been
 * deleted.  When neither node has a suspect any more, it may live on as a difference that
 * we do not know of.  That is ruled out if it went from a node that follows the other,
 * or if the tables are now equal as a whole.
 */
static bool
vanished_unexplained(Examiner *examiner, const Suspect *suspect, const Sighting *source,
					 const Sighting *target)
{
	bool was_on_source = suspect->source_version > suspect->target_version;

	if (examiner->comparison->keyed || examiner->comparison->mode == MODE_COUNT ||
		source->copies + target->copies > 0)
		return false;
	return !(was_on_source ? examiner->source_follows : examiner->target_follows) &&
		   !digests_agree(examiner);
}

/* Note a new look at a suspect, and return whether it is too restless to judge. */
static bool
note_versions(const Examiner *examiner, Suspect *suspect, const Sighting *source, const Sighting *target)
{
	/* The snapshots of the first look may be hours old. */
	bool counts = examiner->round > 1 || (examiner->round == 1 && examiner->last_round == 1);
	bool changed = counts && (source->version != suspect->source_version || target->version != suspect->target_version);

	/* Without a key the first look only knows the surplus. */
	if (counts && examiner->round == 1 && !examiner->comparison->keyed)
		changed = source->version - target->version != suspect->source_version - suspect->target_version;

	suspect->changes += changed;
	suspect->source_hash = source->hash;
	suspect->source_version = source->version;
	suspect->target_version = target->version;
	return changed || suspect->changes > 1;
}

/* Keep the suspects that still differ.  The last round also gives the verdict. */
static void
judge(Examiner *examiner, Batch *batch, const Sighting *source, const Sighting *target)
{
	bool last = examiner->round == examiner->last_round;
	List *differences = NIL;
	int kept = 0;

	for (int i = 0; i < batch->count; i++)
	{
		Suspect *suspect = &batch->suspects[i];
		int64 surplus = source[i].copies - target[i].copies;
		bool restless;

		if (vanished_unexplained(examiner, suspect, &source[i], &target[i]))
		{
			if (last)
				batch->unsettled++;
			else
				batch->suspects[kept++] = *suspect;
			continue;
		}
		if ((surplus == 0 && source[i].hash == target[i].hash) || follows_source(examiner, suspect, &target[i]))
			continue;
		restless = note_versions(examiner, suspect, &source[i], &target[i]);

		/* The task's flag says that the target could not be seen to catch up. */
		if (last && (restless || examiner->task->flag))
		{
			batch->unsettled += Max(Max(surplus, -surplus), 1);
			continue;
		}
		batch->suspects[kept++] = *suspect;
		if (last)
		{
			Difference *difference = palloc(sizeof(Difference));

			*difference = (Difference) {&source[i], &target[i]};
			differences = lappend(differences, difference);
			batch->missing += Max(surplus, 0);
			batch->extra += Max(-surplus, 0);
			batch->changed += surplus == 0;
		}
	}
	batch->count = kept;
	batch->round = examiner->round;
	batch->shape = comparison_shape(examiner->comparison);

	if (last && examiner->comparison->mode != MODE_COUNT)
		differences_save(examiner->worker->job, examiner->comparison, batch, differences, examiner->source, examiner->target);
	batch_save(batch);
}

static Sighting *
sighting_of(const Listed *entry)
{
	Sighting *sighting = palloc0(sizeof(Sighting));

	sighting->copies = sighting->version = Max(entry->surplus, -entry->surplus);
	sighting->relation = int_text(entry->relation);
	sighting->place = psprintf("(%u,%u)", ItemPointerGetBlockNumber(&entry->place), ItemPointerGetOffsetNumber(&entry->place));
	return sighting;
}

static void
examine_keyless(Examiner *examiner, Batch *batch, const Listed *entries, int count)
{
	Sighting *source = palloc0(count * sizeof(Sighting));
	Sighting *target = palloc0(count * sizeof(Sighting));

	for (int i = 0; i < count; i++)
	{
		batch->suspects[batch->count++].identity = int_text(entries[i].hash);
		(entries[i].surplus > 0 ? source : target)[i] = *sighting_of(&entries[i]);
	}
	judge(examiner, batch, source, target);
}

/*
 * Two rows that have one key and two hashes are each listed, so they are matched
 * twice, and cancel in the table's balance.  What does not cancel is a key that
 * is not unique after all, whose second row would pass unseen: an index may be
 * corrupt, and nothing checks a deferrable key for a replica's writes.
 */
static void
note_match(Examiner *examiner, const Sighting *source, const Sighting *target)
{
	char *places = psprintf("%s%s%s%s", source->relation, source->place, target->relation, target->place);

	examiner->balance ^= hash_bytes_extended((unsigned char *) places, strlen(places), 0);
}

/*
 * Later looks and repairs find a row by its key.  One that its own node cannot find that way
 * would pass for deleted, and so for equal.  The observer must have been asked about the batch.
 */
static void
require_found_by_key(Observer *observer, const Batch *batch, const Remote *node)
{
	Sighting *found = observer_answer(observer, batch);

	for (int i = 0; i < batch->count; i++)
		if (found[i].copies == 0)
			ereport(ERROR,
					(errcode(ERRCODE_INDEX_CORRUPTED),
					 errmsg("node \"%s\" cannot find one of its rows by its key, as an index is corrupt",
							node->node->name),
					 errhint("REINDEX the table there.")));
}

/*
 * The entries are all of one node.  A changed row has one on each, perhaps under
 * keys that are spelled differently, and it is the source's that counts.
 */
static void
examine_keyed(Examiner *examiner, Batch *batch, const Listed *entries, int count)
{
	bool of_source = entries[0].surplus > 0;
	Observer *own = of_source ? examiner->source : examiner->target;
	Observer *other = of_source ? examiner->target : examiner->source;
	List *listed = NIL;
	Sighting *here;
	Sighting *there;

	for (int i = 0; i < count; i++)
		listed = lappend(listed, sighting_of(&entries[i]));
	here = observer_identify(own, listed, batch);
	observer_ask(other, batch);
	observer_ask(own, batch);
	require_found_by_key(own, batch, of_source ? examiner->worker->source : examiner->worker->target);
	there = observer_answer(other, batch);
	for (int i = 0; i < count; i++)
	{
		/* Nothing can cancel a row that is there twice. */
		if (entries[i].surplus != (of_source ? 1 : -1))
			examiner->balance ^= entries[i].hash;
		if (there[i].copies == 0)
			continue;
		note_match(examiner, of_source ? &here[i] : &there[i], of_source ? &there[i] : &here[i]);
		if (!of_source)
			there[i] = here[i];
	}
	judge(examiner, batch, of_source ? here : there, of_source ? there : here);
}

static void
examine_batch(Examiner *examiner, Batch *batch)
{
	Sighting *target;

	observer_ask(examiner->target, batch);
	observer_ask(examiner->source, batch);
	target = observer_answer(examiner->target, batch);
	judge(examiner, batch, observer_answer(examiner->source, batch), target);
}

/* By node, and then in the order of the heap. */
static int
compare_places(const void *a, const void *b)
{
	const Listed *first = a;
	const Listed *second = b;

	if ((first->surplus > 0) != (second->surplus > 0))
		return first->surplus > 0 ? -1 : 1;
	return ItemPointerCompare(unconstify(ItemPointerData *, &first->place), unconstify(ItemPointerData *, &second->place));
}

/* The task's label is the part to examine. */
void
examine_part(Worker *worker, Task *task)
{
	Examiner *examiner = begin_examining(worker, task, 0);
	bool keyed = examiner->comparison->keyed;
	int part = text_to_int(task->label);
	int count;
	Listed *entries = scan_load_part(worker->job, task->table_no, part, &count);
	MemoryContext caller = MemoryContextSwitchTo(examiner->batch_context);

	if (keyed)
		qsort(entries, count, sizeof(Listed), compare_places);
	for (int first = 0, end, number = 1; first < count; first = end, number++)
	{
		Batch *batch = batch_make(worker->job->id_text, task->table_no, part, number);

		for (end = first; end < Min(count, first + CANDIDATE_BATCH_SIZE); end++)
			if (keyed && (entries[end].surplus > 0) != (entries[first].surplus > 0))
				break;
		(keyed ? examine_keyed : examine_keyless)(examiner, batch, entries + first, end - first);
		MemoryContextReset(examiner->batch_context);
	}
	if (examiner->comparison->mode == MODE_COUNT)
	{
		Batch *batch = batch_make(worker->job->id_text, task->table_no, part, 1);

		batch->suspects[batch->count++].identity = "0";
		examine_batch(examiner, batch);
	}
	MemoryContextSwitchTo(caller);
	scan_end(worker);
	scan_save_balance(worker, task, examiner->balance);
}

/* The task's label is the round, and its sql the part to recheck; NULL for all. */
void
examine_again(Worker *worker, Task *task)
{
	Examiner *examiner = begin_examining(worker, task, text_to_int(task->label));
	MemoryContext caller = MemoryContextSwitchTo(examiner->batch_context);
	int only_part = task->sql != NULL ? text_to_int(task->sql) : ANY_PART;
	int part = 0;
	int number = 0;
	Batch *batch;

	while ((batch = batch_next(worker->job->id_text, task->table_no, only_part, &part, &number)) != NULL)
	{
		/* An earlier attempt at the task may have got this far. */
		if (batch->round < examiner->round)
			examine_batch(examiner, batch);
		MemoryContextReset(examiner->batch_context);
	}
	MemoryContextSwitchTo(caller);
	scan_end(worker);
}

/*-------------------------------------------------------------------------
 * queue.c
 *	  The tasks of a job in shared memory, from which workers help themselves.
 *
 * A worker takes a run: a task and those chained to it, such as a bucket.  Runs
 * are ordered by stage, and within a stage those that wait for an earlier step of
 * their table come first, so that they start as soon as they may.
 *
 * There are no locks.  A run is taken by compare-and-swap, and a task is ready
 * when the counters of the unfinished tasks that it waits for are zero.  A worker
 * can only be interrupted between these operations.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "port/atomics.h"
#include "storage/condition_variable.h"
#include "utils/wait_event.h"

#include "base/catalog.h"
#include "base/text.h"
#include "job/queue.h"

#define MAX_STAGES 16
#define NOBODY PG_UINT32_MAX

typedef struct Entry
{
	int number;
	int stage;
	int step;
	int table_no;
	bool chained;
	bool done;
	pg_atomic_uint32 taken_by; /* of a run's first entry: the worker, or NOBODY */
} Entry;

typedef struct TableSlot
{
	pg_atomic_uint32 unfinished[MAX_TASK_STEPS]; /* in the stage that has steps */
	int stepped_stage;
	Size description; /* where its pair starts in the segment; 0 if it has none */
} TableSlot;

typedef struct Shared
{
	Oid database;
	Oid role;
	int64 job_id;
	char snapshot[NAMEDATALEN];
	char target_snapshot[NAMEDATALEN];
	Size places; /* where the job's two places start in the segment; 0 if it has none */
	int nentries;
	int ntables;
	pg_atomic_uint32 unfinished[MAX_STAGES];
	pg_atomic_uint32 releases; /* how often runs were given back */
	pg_atomic_flag failing;
	SharedError error;
	ConditionVariable progress;
} Shared;

struct Queue
{
	dsm_segment *segment;
	Shared *shared;
	Entry *entries;
	TableSlot *tables; /* by table_no */

	/* This process's own. */
	int current;	 /* the entry in hand, or -1 */
	int first_free;	 /* no run before it is free ... */
	uint32 releases; /* ... unless this has changed */
	int first_load;	 /* all entries of step 0 before it are done */
};

static Size
tables_offset(int nentries)
{
	return MAXALIGN(sizeof(Shared)) + MAXALIGN(nentries * sizeof(Entry));
}

/* A process that is terminated in its sleep would otherwise do this after the segment has gone. */
static void
stop_sleeping(dsm_segment *segment, Datum arg)
{
	ConditionVariableCancelSleep();
}

Queue *
queue_attach(dsm_segment *segment)
{
	Queue *queue = palloc0(sizeof(Queue));
	char *base = dsm_segment_address(segment);

	queue->segment = segment;
	queue->shared = (Shared *) base;
	queue->entries = (Entry *) (base + MAXALIGN(sizeof(Shared)));
	queue->tables = (TableSlot *) (base + tables_offset(queue->shared->nentries));
	queue->current = -1;
	on_dsm_detach(segment, stop_sleeping, 0);
	return queue;
}

static pg_atomic_uint32 *
step_counter(const Queue *queue, const Entry *entry, int step)
{
	TableSlot *table = &queue->tables[entry->table_no];

	return entry->table_no > 0 && entry->stage == table->stepped_stage ? &table->unfinished[step] : NULL;
}

static void
fill_entries(Queue *queue, const CatalogResult *tasks)
{
	for (int i = 0; i < tasks->count; i++)
	{
		Entry *entry = &queue->entries[i];
		char **task = tasks->values[i];

		entry->number = text_to_int(task[0]);
		entry->stage = text_to_int(task[1]);
		entry->step = text_to_int(task[2]);
		entry->table_no = text_to_int(task[3]);
		entry->chained = i > 0 && strcmp(task[4], tasks->values[i - 1][4]) == 0;
		pg_atomic_init_u32(&entry->taken_by, NOBODY);
		if (entry->stage >= MAX_STAGES || entry->table_no > queue->shared->ntables)
			elog(ERROR, "task %d does not fit its job", entry->number);
		if (entry->step > 0)
			queue->tables[entry->table_no].stepped_stage = entry->stage;
	}
	for (int i = 0; i < tasks->count; i++)
	{
		Entry *entry = &queue->entries[i];
		pg_atomic_uint32 *counter = step_counter(queue, entry, entry->step);

		pg_atomic_fetch_add_u32(&queue->shared->unfinished[entry->stage], 1);
		if (counter != NULL)
			pg_atomic_fetch_add_u32(counter, 1);
	}
}

Queue *
queue_create(Job *job, int last_stage)
{
	CatalogResult *tasks = catalog_query(
		"SELECT task_no, stage, step, table_no, run FROM ("
		"  SELECT *, count(*) FILTER (WHERE NOT chained) OVER (ORDER BY task_no) AS run"
		"  FROM tandem.job_task WHERE job_id = $1::bigint AND stage <= $2::int) t"
		" WHERE state = 'pending' ORDER BY stage, step = 0, task_no",
		2, job->id_text, int_text(last_stage));
	int ntables = list_length(job->pairs);
	Size fixed = tables_offset(tasks->count) + (ntables + 1) * sizeof(TableSlot);
	Size *offsets = palloc0((ntables + 1) * sizeof(Size));
	Size places = 0;
	StringInfoData descriptions;
	dsm_segment *segment;
	Shared *shared;
	Queue *queue;

	if (tasks->count == 0)
		return NULL;

	initStringInfo(&descriptions);
	for (int table_no = 1; table_no <= ntables; table_no++)
	{
		TablePair *pair = list_nth(job->pairs, table_no - 1);

		if (pair == NULL || pair->target == NULL)
			continue;
		offsets[table_no] = fixed + descriptions.len;
		table_serialize(&descriptions, pair->source);
		table_serialize(&descriptions, pair->target);
	}
	if (job->source_place != NULL)
	{
		places = fixed + descriptions.len;
		appendStringInfo(&descriptions, "%s%c%s%c", job->source_place, '\0', job->target_place, '\0');
	}

	segment = dsm_create(fixed + descriptions.len, 0);
	dsm_pin_mapping(segment);
	shared = memset(dsm_segment_address(segment), 0, fixed);
	memcpy((char *) shared + fixed, descriptions.data, descriptions.len);
	shared->database = MyDatabaseId;
	shared->role = GetUserId();
	shared->job_id = job->id;
	strlcpy(shared->snapshot, job->snapshot ? job->snapshot : "", sizeof(shared->snapshot));
	strlcpy(shared->target_snapshot, job->target_snapshot ? job->target_snapshot : "", sizeof(shared->target_snapshot));
	shared->places = places;
	shared->nentries = tasks->count;
	shared->ntables = ntables;
	for (int stage = 0; stage < MAX_STAGES; stage++)
		pg_atomic_init_u32(&shared->unfinished[stage], 0);
	pg_atomic_init_u32(&shared->releases, 0);
	pg_atomic_init_flag(&shared->failing);
	ConditionVariableInit(&shared->progress);

	queue = queue_attach(segment);
	for (int table_no = 0; table_no <= ntables; table_no++)
	{
		queue->tables[table_no].description = offsets[table_no];
		queue->tables[table_no].stepped_stage = -1;
		for (int step = 0; step < MAX_TASK_STEPS; step++)
			pg_atomic_init_u32(&queue->tables[table_no].unfinished[step], 0);
	}
	fill_entries(queue, tasks);
	return queue;
}

dsm_segment *
queue_segment(const Queue *queue)
{
	return queue->segment;
}

/* In a new worker: connect to the job's database, and load the job. */
Job *
queue_join(Queue *queue)
{
	const char *place = (char *) queue->shared + queue->shared->places;
	Job *job;

	bgworker_connect(queue->shared->database, queue->shared->role);
	job = job_load(queue->shared->job_id);
	job->snapshot = *queue->shared->snapshot ? queue->shared->snapshot : NULL;
	job->target_snapshot = *queue->shared->target_snapshot ? queue->shared->target_snapshot : NULL;
	if (queue->shared->places != 0)
		job_stay_at(job, place, place + strlen(place) + 1);
	return job;
}

TablePair *
queue_pair(const Queue *queue, int table_no)
{
	TablePair *pair;
	StringInfoData in = {.data = (char *) queue->shared + queue->tables[table_no].description};

	if (queue->tables[table_no].description == 0)
		return NULL;
	in.len = dsm_segment_map_length(queue->segment) - queue->tables[table_no].description;
	pair = palloc0(sizeof(TablePair));
	pair->source = table_deserialize(&in);
	pair->target = table_deserialize(&in);
	return pair;
}

static bool
is_free_run(Entry *entry)
{
	return !entry->chained && pg_atomic_read_u32(&entry->taken_by) == NOBODY;
}

int
queue_free_runs(const Queue *queue)
{
	int count = 0;

	for (int i = 0; i < queue->shared->nentries; i++)
		count += is_free_run(&queue->entries[i]);
	return count;
}

/* The first stage that has unfinished tasks, or MAX_STAGES. */
static int
current_stage(const Queue *queue)
{
	int stage = 0;

	while (stage < MAX_STAGES && pg_atomic_read_u32(&queue->shared->unfinished[stage]) == 0)
		stage++;
	return stage;
}

bool
queue_is_finished(const Queue *queue)
{
	return current_stage(queue) == MAX_STAGES;
}

bool
queue_first_steps_are_done(Queue *queue)
{
	while (queue->first_load < queue->shared->nentries &&
		   (queue->entries[queue->first_load].step > 0 || queue->entries[queue->first_load].done))
		queue->first_load++;
	return queue->first_load == queue->shared->nentries;
}

static bool
earlier_steps_are_done(const Queue *queue, const Entry *entry)
{
	for (int step = 0; step < entry->step; step++)
		if (pg_atomic_read_u32(step_counter(queue, entry, step)) > 0)
			return false;
	return true;
}

/* The first unfinished entry of a run, from this one on; -1 if there is none. */
static int
unfinished_in_run(const Queue *queue, int i)
{
	while (queue->entries[i].done)
		if (++i == queue->shared->nentries || !queue->entries[i].chained)
			return -1;
	return i;
}

/* Take a run that may start.  Returns false if there is none, and never will be. */
static bool
try_take_run(Queue *queue, int worker)
{
	uint32 releases = pg_atomic_read_u32(&queue->shared->releases);
	int stage = current_stage(queue);

	if (releases != queue->releases)
		queue->first_free = 0;
	queue->releases = releases;
	pg_read_barrier();
	while (queue->first_free < queue->shared->nentries && !is_free_run(&queue->entries[queue->first_free]))
		queue->first_free++;

	for (int i = queue->first_free; i < queue->shared->nentries && queue->entries[i].stage <= stage; i++)
	{
		Entry *entry = &queue->entries[i];
		uint32 nobody = NOBODY;

		if (is_free_run(entry) && earlier_steps_are_done(queue, entry) &&
			pg_atomic_compare_exchange_u32(&entry->taken_by, &nobody, worker))
		{
			queue->current = unfinished_in_run(queue, i);
			return true;
		}
	}
	return queue->first_free < queue->shared->nentries;
}

/* The number of this worker's next task, waiting for one if need be; 0 at the end. */
int
queue_next_task(Queue *queue, int worker)
{
	if (queue->current >= 0)
		queue->current = unfinished_in_run(queue, queue->current);

	ConditionVariablePrepareToSleep(&queue->shared->progress);
	while (queue->current < 0 && try_take_run(queue, worker) && queue->current < 0)
		ConditionVariableSleep(&queue->shared->progress, PG_WAIT_EXTENSION);
	ConditionVariableCancelSleep();

	return queue->current < 0 ? 0 : queue->entries[queue->current].number;
}

void
queue_finish_task(Queue *queue)
{
	Entry *entry = &queue->entries[queue->current];
	pg_atomic_uint32 *counter = step_counter(queue, entry, entry->step);
	bool opened;

	entry->done = true;
	opened = counter != NULL && pg_atomic_sub_fetch_u32(counter, 1) == 0;
	if (pg_atomic_sub_fetch_u32(&queue->shared->unfinished[entry->stage], 1) == 0 || opened)
		ConditionVariableBroadcast(&queue->shared->progress);
}

/* Give back what a worker that has ended left undone. */
void
queue_release_runs(Queue *queue, int worker)
{
	for (int i = 0; i < queue->shared->nentries; i++)
	{
		Entry *entry = &queue->entries[i];

		if (!entry->chained && pg_atomic_read_u32(&entry->taken_by) == (uint32) worker &&
			unfinished_in_run(queue, i) >= 0)
			pg_atomic_write_u32(&entry->taken_by, NOBODY);
	}
	pg_atomic_fetch_add_u32(&queue->shared->releases, 1);
	ConditionVariableBroadcast(&queue->shared->progress);
}

/* The first failure is the job's. */
void
queue_fail(Queue *queue, const ErrorData *error)
{
	if (pg_atomic_test_set_flag(&queue->shared->failing))
		shared_error_set(&queue->shared->error, error);
}

void
queue_raise_failure(const Queue *queue)
{
	if (queue->shared->error.sqlstate != 0)
		shared_error_raise(&queue->shared->error);
}

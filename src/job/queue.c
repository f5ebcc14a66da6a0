/*-------------------------------------------------------------------------
 * queue.c
 *	  The queue in shared memory from which a job's workers take their tasks.
 *
 * A worker takes a chain: a task and those that are chained to it, such as the tasks of one bucket.
 * The chains are ordered by stage.  Within a stage, those that wait for an earlier step of their
 * table come first, so that they start as soon as they may.
 *
 * There are no locks.  A worker takes a chain by compare-and-swap, and a task is ready when the
 * counters of the unfinished tasks that it waits for are zero.  Interrupts are serviced only
 * between these operations, so a worker that is terminated leaves the queue consistent.
 *
 * The segment holds, in this order:
 *	a QueueHeader
 *	a QueueEntry for each task
 *	a QueueTable for each table_no, from 0
 *	the serialized source and target description of each table
 *	the endpoints of the source and the target, as two C strings
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "miscadmin.h"
#include "port/atomics.h"
#include "storage/condition_variable.h"
#include "utils/wait_event.h"

#include "job/catalog.h"
#include "job/queue.h"

/* Task.stage must be less than this. */
#define MAX_STAGES 16

/* QueueEntry.taken_by of a chain that is free.  Zero would be the coordinator. */
#define NO_WORKER PG_UINT32_MAX

/* A task in the queue.  A worker reads the rest of the task from the catalog. */
typedef struct QueueEntry
{
	int number;
	int stage;
	int step;
	int table_no;
	bool chained;			   /* is it in the same chain as the entry before it? */
	bool done;				   /* written only by the worker that has the chain */
	pg_atomic_uint32 taken_by; /* in a chain's first entry: a worker's number, or NO_WORKER */
} QueueEntry;

typedef struct QueueTable
{
	int stage_with_steps;						 /* -1 if all of its tasks are of step 0 */
	pg_atomic_uint32 unfinished[MAX_TASK_STEPS]; /* its tasks in that stage, by step */
	Size pair_offset;							 /* of its descriptions; 0 if it has none */
} QueueTable;

typedef struct QueueHeader
{
	/* These do not change once the queue has been created. */
	Oid database;
	Oid role;
	int64 job_id;
	char snapshot[NAMEDATALEN]; /* empty if there is none */
	char target_snapshot[NAMEDATALEN];
	Size endpoints_offset; /* 0 if the job has none */
	int nentries;
	int ntables;

	pg_atomic_uint32 unfinished[MAX_STAGES]; /* the number of tasks, by stage */
	pg_atomic_uint32 releases;				 /* counts the calls of queue_release_chains() */
	pg_atomic_flag failing;					 /* whoever sets this may write "error" */
	SharedError error;
	ConditionVariable progress; /* broadcast when another chain may be ready */
	Throttle throttle;
} QueueHeader;

struct Queue
{
	dsm_segment *segment;
	QueueHeader *header;
	QueueEntry *entries;
	QueueTable *tables; /* by table_no */

	/* The rest is private to this process.  The positions are indexes into "entries". */
	int current;	 /* the task that it is running, or -1 */
	int first_free;	 /* no chain before this is free ... */
	uint32 releases; /* ... as long as QueueHeader.releases has this value */
	int steps_done;	 /* all tasks of step 0 before this are done */
};

/* Return where the QueueTables start in the segment. */
static Size
tables_offset(int nentries)
{
	return MAXALIGN(sizeof(QueueHeader)) + MAXALIGN(nentries * sizeof(QueueEntry));
}

/*
 * An on_dsm_detach callback.  A process that is terminated while it sleeps on the condition
 * variable would otherwise leave the wait list only after the segment has been unmapped.
 */
static void
cancel_sleep_on_detach(dsm_segment *segment, Datum arg)
{
	ConditionVariableCancelSleep();
}

/* Return this process's view of the queue in a segment.  The header must be filled in. */
Queue *
queue_attach(dsm_segment *segment)
{
	Queue *queue = palloc0(sizeof(Queue));
	char *base = dsm_segment_address(segment);

	queue->segment = segment;
	queue->header = (QueueHeader *) base;
	queue->entries = (QueueEntry *) (base + MAXALIGN(sizeof(QueueHeader)));
	queue->tables = (QueueTable *) (base + tables_offset(queue->header->nentries));
	queue->current = -1;
	on_dsm_detach(segment, cancel_sleep_on_detach, 0);
	return queue;
}

/*
 * Return the counter of the unfinished tasks of one step in an entry's table and stage, or NULL if
 * the table has no steps in that stage.
 */
static pg_atomic_uint32 *
step_counter(const Queue *queue, const QueueEntry *entry, int step)
{
	QueueTable *table = &queue->tables[entry->table_no];

	if (entry->table_no == 0 || entry->stage != table->stage_with_steps)
		return NULL;
	return &table->unfinished[step];
}

/* Fill in the entries from a list of PendingTask, and count them by stage and by step. */
static void
init_entries(Queue *queue, const List *tasks)
{
	for (int i = 0; i < list_length(tasks); i++)
	{
		QueueEntry *entry = &queue->entries[i];
		const PendingTask *task = list_nth(tasks, i);

		entry->number = task->number;
		entry->stage = task->stage;
		entry->step = task->step;
		entry->table_no = task->table_no;
		entry->chained = i > 0 && task->chain == ((PendingTask *) list_nth(tasks, i - 1))->chain;
		pg_atomic_init_u32(&entry->taken_by, NO_WORKER);
		if (entry->stage >= MAX_STAGES || entry->table_no > queue->header->ntables)
			elog(ERROR, "task %d does not fit its job", entry->number);
		if (entry->step > 0)
			queue->tables[entry->table_no].stage_with_steps = entry->stage;
	}

	/* This needs a second pass, because step_counter() depends on stage_with_steps. */
	for (int i = 0; i < list_length(tasks); i++)
	{
		QueueEntry *entry = &queue->entries[i];
		pg_atomic_uint32 *counter = step_counter(queue, entry, entry->step);

		pg_atomic_fetch_add_u32(&queue->header->unfinished[entry->stage], 1);
		if (counter != NULL)
			pg_atomic_fetch_add_u32(counter, 1);
	}
}

/*
 * Append the descriptions of the job's tables to a buffer that will be copied to offset "start" of
 * the segment.  Returns their offsets by table_no, with 0 for a table that the target lacks.
 */
static Size *
serialize_pairs(const Job *job, StringInfo buffer, Size start)
{
	int ntables = list_length(job->pairs);
	Size *offsets = palloc0((ntables + 1) * sizeof(Size));

	for (int table_no = 1; table_no <= ntables; table_no++)
	{
		TablePair *pair = list_nth(job->pairs, table_no - 1);

		if (pair == NULL || pair->target == NULL)
			continue;
		offsets[table_no] = start + buffer->len;
		table_serialize(buffer, pair->source);
		table_serialize(buffer, pair->target);
	}
	return offsets;
}

/* Fill in a header that is all zeros, except for its offset of the endpoints. */
static void
init_header(QueueHeader *header, const Job *job, int nentries)
{
	header->database = MyDatabaseId;
	header->role = GetUserId();
	header->job_id = job->id;
	if (job->snapshot != NULL)
		strlcpy(header->snapshot, job->snapshot, sizeof(header->snapshot));
	if (job->target_snapshot != NULL)
		strlcpy(header->target_snapshot, job->target_snapshot, sizeof(header->target_snapshot));
	header->nentries = nentries;
	header->ntables = list_length(job->pairs);
	for (int stage = 0; stage < MAX_STAGES; stage++)
		pg_atomic_init_u32(&header->unfinished[stage], 0);
	pg_atomic_init_u32(&header->releases, 0);
	pg_atomic_init_flag(&header->failing);
	ConditionVariableInit(&header->progress);
	throttle_init(&header->throttle, job->id);
}

/*
 * Create a queue of the job's pending tasks up to and including a stage.  Returns NULL if there are
 * none.  The segment stays mapped until the caller detaches from it, or the process exits.
 */
Queue *
queue_create(Job *job, int last_stage)
{
	List *tasks = job_list_pending_tasks(job->id, last_stage);
	int ntables = list_length(job->pairs);
	Size fixed_size = tables_offset(list_length(tasks)) + (ntables + 1) * sizeof(QueueTable);
	StringInfoData variable_part;
	Size *pair_offsets;
	Size endpoints_offset = 0;
	dsm_segment *segment;
	QueueHeader *header;
	Queue *queue;

	if (tasks == NIL)
		return NULL;

	initStringInfo(&variable_part);
	pair_offsets = serialize_pairs(job, &variable_part, fixed_size);
	if (job->source_endpoint != NULL)
	{
		endpoints_offset = fixed_size + variable_part.len;
		appendStringInfo(&variable_part, "%s%c%s%c",
						 job->source_endpoint, '\0', job->target_endpoint, '\0');
	}

	segment = dsm_create(fixed_size + variable_part.len, 0);
	dsm_pin_mapping(segment);
	header = dsm_segment_address(segment);
	memset(header, 0, fixed_size);
	memcpy((char *) header + fixed_size, variable_part.data, variable_part.len);
	init_header(header, job, list_length(tasks));
	header->endpoints_offset = endpoints_offset;

	queue = queue_attach(segment);
	for (int table_no = 0; table_no <= ntables; table_no++)
	{
		QueueTable *table = &queue->tables[table_no];

		table->pair_offset = pair_offsets[table_no];
		table->stage_with_steps = -1;
		for (int step = 0; step < MAX_TASK_STEPS; step++)
			pg_atomic_init_u32(&table->unfinished[step], 0);
	}
	init_entries(queue, tasks);
	return queue;
}

dsm_segment *
queue_segment(const Queue *queue)
{
	return queue->segment;
}

Throttle *
queue_throttle(const Queue *queue)
{
	return &queue->header->throttle;
}

int64
queue_job_id(const Queue *queue)
{
	return queue->header->job_id;
}

/*
 * In a new worker, connect to the job's database as its owner.  Returns the job, with the snapshots
 * and endpoints that the coordinator had when it created the queue.
 */
Job *
queue_connect_and_load_job(Queue *queue)
{
	QueueHeader *header = queue->header;
	Job *job;

	bgworker_connect(header->database, header->role);
	job = job_load(header->job_id);
	job->snapshot = *header->snapshot ? header->snapshot : NULL;
	job->target_snapshot = *header->target_snapshot ? header->target_snapshot : NULL;
	if (header->endpoints_offset != 0)
	{
		const char *source = (char *) header + header->endpoints_offset;

		job_pin_endpoints(job, source, source + strlen(source) + 1);
	}
	return job;
}

/* Deserialize a table's two descriptions.  See worker_pair(). */
TablePair *
queue_pair(const Queue *queue, int table_no)
{
	Size offset = queue->tables[table_no].pair_offset;
	StringInfoData in = {0};
	TablePair *pair;

	if (offset == 0)
		return NULL;
	in.data = (char *) queue->header + offset;
	in.len = dsm_segment_map_length(queue->segment) - offset;
	pair = palloc0(sizeof(TablePair));
	pair->source = table_deserialize(&in);
	pair->target = table_deserialize(&in);
	return pair;
}

/* Is this the first entry of a chain that no worker has taken? */
static bool
is_free_chain(QueueEntry *entry)
{
	return !entry->chained && pg_atomic_read_u32(&entry->taken_by) == NO_WORKER;
}

/* Count the chains that no worker has taken, whether or not they are ready to start. */
int
queue_count_free_chains(const Queue *queue)
{
	int count = 0;

	for (int i = 0; i < queue->header->nentries; i++)
		if (is_free_chain(&queue->entries[i]))
			count++;
	return count;
}

/* Return the first stage that has unfinished tasks, or MAX_STAGES if none has. */
static int
current_stage(const Queue *queue)
{
	int stage = 0;

	while (stage < MAX_STAGES && pg_atomic_read_u32(&queue->header->unfinished[stage]) == 0)
		stage++;
	return stage;
}

/* Have all tasks ended? */
bool
queue_is_finished(const Queue *queue)
{
	return current_stage(queue) == MAX_STAGES;
}

/* Have all tasks of step 0 ended?  Each call goes on from where the last one stopped. */
bool
queue_first_steps_are_done(Queue *queue)
{
	for (; queue->steps_done < queue->header->nentries; queue->steps_done++)
	{
		const QueueEntry *entry = &queue->entries[queue->steps_done];

		if (entry->step == 0 && !entry->done)
			return false;
	}
	return true;
}

/* Have all tasks of this entry's table and stage that have an earlier step ended? */
static bool
earlier_steps_are_done(const Queue *queue, const QueueEntry *entry)
{
	for (int step = 0; step < entry->step; step++)
		if (pg_atomic_read_u32(step_counter(queue, entry, step)) > 0)
			return false;
	return true;
}

/* Return the first unfinished entry of a chain, from entry i on, or -1 if there is none. */
static int
next_unfinished_in_chain(const Queue *queue, int i)
{
	while (queue->entries[i].done)
		if (++i == queue->header->nentries || !queue->entries[i].chained)
			return -1;
	return i;
}

/*
 * Try to take the first chain that is ready, and set queue->current to its first unfinished task.
 * Returns false if no chain is free at all.  If it returns true with queue->current still -1, the
 * free chains are waiting for other tasks.
 */
static bool
try_take_chain(Queue *queue, int worker)
{
	int nentries = queue->header->nentries;
	uint32 releases = pg_atomic_read_u32(&queue->header->releases);
	int stage = current_stage(queue);

	/* A chain that we have already passed may have been released since. */
	if (releases != queue->releases)
		queue->first_free = 0;
	queue->releases = releases;
	pg_read_barrier();
	while (queue->first_free < nentries && !is_free_chain(&queue->entries[queue->first_free]))
		queue->first_free++;

	for (int i = queue->first_free; i < nentries && queue->entries[i].stage <= stage; i++)
	{
		QueueEntry *entry = &queue->entries[i];
		uint32 expected = NO_WORKER;

		if (is_free_chain(entry) && earlier_steps_are_done(queue, entry) &&
			pg_atomic_compare_exchange_u32(&entry->taken_by, &expected, worker))
		{
			queue->current = next_unfinished_in_chain(queue, i);
			return true;
		}
	}
	return queue->first_free < nentries;
}

/*
 * Return the number of this worker's next task, waiting until one is ready.  Returns 0 when its own
 * chain has ended and no other is free.  The caller must call queue_finish_task() for each task.
 */
int
queue_next_task(Queue *queue, int worker)
{
	if (queue->current >= 0)
		queue->current = next_unfinished_in_chain(queue, queue->current);

	ConditionVariablePrepareToSleep(&queue->header->progress);
	while (queue->current < 0 && try_take_chain(queue, worker) && queue->current < 0)
		ConditionVariableSleep(&queue->header->progress, PG_WAIT_EXTENSION);
	ConditionVariableCancelSleep();

	return queue->current < 0 ? 0 : queue->entries[queue->current].number;
}

/*
 * Mark the current task as ended, and wake the other workers if it was the last of a step or stage.
 */
void
queue_finish_task(Queue *queue)
{
	QueueEntry *entry = &queue->entries[queue->current];
	pg_atomic_uint32 *counter = step_counter(queue, entry, entry->step);
	bool step_ended;
	bool stage_ended;

	entry->done = true;
	step_ended = counter != NULL && pg_atomic_sub_fetch_u32(counter, 1) == 0;
	stage_ended = pg_atomic_sub_fetch_u32(&queue->header->unfinished[entry->stage], 1) == 0;
	if (step_ended || stage_ended)
		ConditionVariableBroadcast(&queue->header->progress);
}

/* Free any chain that a worker has left unfinished.  The worker must have exited. */
void
queue_release_chains(Queue *queue, int worker)
{
	for (int i = 0; i < queue->header->nentries; i++)
	{
		QueueEntry *entry = &queue->entries[i];

		if (!entry->chained && pg_atomic_read_u32(&entry->taken_by) == (uint32) worker &&
			next_unfinished_in_chain(queue, i) >= 0)
			pg_atomic_write_u32(&entry->taken_by, NO_WORKER);
	}
	pg_atomic_fetch_add_u32(&queue->header->releases, 1);
	ConditionVariableBroadcast(&queue->header->progress);
}

/* Leave a worker's error for the coordinator.  Only the first is kept, and becomes the job's. */
void
queue_report_failure(Queue *queue, const ErrorData *error)
{
	if (pg_atomic_test_set_flag(&queue->header->failing))
		shared_error_set(&queue->header->error, error);
}

/* In the coordinator, raise the error that a worker has reported, if any has. */
void
queue_raise_failure(const Queue *queue)
{
	if (queue->header->error.sqlstate != 0)
		shared_error_raise(&queue->header->error);
}

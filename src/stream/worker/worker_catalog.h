/*-------------------------------------------------------------------------
 * worker_catalog.h
 *	  What the worker reads from the extension's catalog, and writes to it.
 *
 * None of these functions waits, and each commits unless a transaction is open.
 * The worker runs with synchronous_commit off, so whatever must survive a crash
 * is followed by catalog_flush().  "The stream" is always the worker's own.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_WORKER_WORKER_CATALOG_H
#define TANDEM_STREAM_WORKER_WORKER_CATALOG_H

#include "stream/worker/runtime.h"

/* A row of tandem.capture. */
typedef struct CaptureRow
{
	int64 id;
	char *slot;
	bool is_clone;
} CaptureRow;

/* A row of tandem.destination, with the stream's defaults filled in.  See struct Destination. */
typedef struct DestinationSettings
{
	int64 id;
	char *target;
	char *token;
	int64 capture_id;
	CachedState cached;
	XLogRecPtr position;
	TimestampTz behind_since;
	bool use_sets;
	int64 max_changes;
	int64 max_bytes;
	bool split_transactions;
	int64 job_id;
	char *routing_version;
	MoveRequest request;
	bool waits_to_split;
	int64 merge_within_ms;
	bool resyncs_itself;
	int64 stop_job_id; /* the job that has set the stop LSN, or zero */
	XLogRecPtr stop_lsn;
	char *stop_snapshot;
} DestinationSettings;

/* worker_catalog.c: tandem.stream, tandem.destination and what they refer to. */
extern void record_worker_started(void);
extern void record_seen_version(int64 version);
extern void record_stream_problem(const StateCause *problem);
extern void record_wal_positions(XLogRecPtr source_lsn, List *slots, List *restart_lsns);
extern char *fetch_routing_version(void);

extern List *fetch_destination_settings(void);
extern List *fetch_rules(const Destination *destination);
extern bool destination_routing_has_changed(const Destination *destination);
extern void record_destination_routing(const Destination *destination);
extern void record_destination_definitions(const Destination *destination,
										   XLogRecPtr definitions_lsn);
extern void clear_destination_definitions(const Destination *destination, bool was_restored);
extern bool record_destination_position(const Destination *destination);
extern void record_destination_blockers(const Destination *destination, const char *message,
										List *pids);
extern void record_destination_resyncs_itself(const Destination *destination, bool resyncs_itself);
extern void record_load_not_started(int64 destination_id, const StateCause *cause);

/* capture_catalog.c: tandem.capture, and the moves of destinations between captures. */
extern List *fetch_captures(bool in_use);
extern char *fetch_capture_history(const Capture *capture);
extern bool stream_has_slot(const char *slot);
extern void record_capture_history(const Capture *capture, const char *history);
extern void clear_capture_history(const Capture *capture, bool whole_stream);
extern void record_capture_error(const Capture *capture, const StateCause *cause);
extern void record_failover_ready(List *ready_slots, bool rest_is_known);
extern CaptureRow *insert_clone(const Capture *original);
extern void delete_clone(int64 capture_id);

/* Why a destination is split off or merged, for tandem.split_merge. */
typedef struct MoveReason
{
	bool automatic;
	int64 lag_ms;
	int64 threshold_ms; /* zero for none */
} MoveReason;

typedef enum MoveStatus
{
	MOVE_DONE,
	MOVE_WAITING,
	MOVE_FAILED
} MoveStatus;

extern bool record_destination_capture(const Destination *destination, int64 capture_id,
									   bool keep_merge_within);
extern void record_move(Destination *destination, MoveRequest move, const char *clone_slot,
						const MoveReason *reason, MoveStatus status, const char *error);
extern void clear_move_wait(const Destination *destination);

/* exception_catalog.c: tandem.exception. */
extern void record_exception(const Destination *destination, XLogRecPtr commit_lsn, int64 ordinal,
							 const SkippedChange *skipped);
extern void delete_uncommitted_exceptions(const Destination *destination, ApplyPosition position);

#endif /* TANDEM_STREAM_WORKER_WORKER_CATALOG_H */

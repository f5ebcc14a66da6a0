/*-------------------------------------------------------------------------
 * fibers.h
 *	  The main function of each fiber, and the steps that have a file of their own.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_WORKER_FIBERS_H
#define TANDEM_STREAM_WORKER_FIBERS_H

#include "route/route.h"
#include "stream/worker/shape_keeper.h"

/* Before the fibers start. */
extern bool startup_claim_stream(int64 stream_id);

/* The control fiber. */
extern void control_main(void *arg);
extern void control_signal_handler(SIGNAL_ARGS);
extern void background_supervise(Destination *destination);
extern void background_give_way(void);
extern void buffers_shrink_if_idle(void);

/* A capture's fiber. */
extern void capture_main(void *arg);
extern bool capture_slot_needs_preparing(const Capture *capture, Remote *source);
extern void capture_slot_prepare(Capture *capture, Remote *source);

/* A destination's fiber. */
extern void session_main(void *arg);
extern void session_report_blockers(const Remote *remote, const char *who, List *local_pids);
extern void apply_loop_run(Destination *destination, Remote *target, Routing *routing,
						   ShapeKeeper *keeper) __attribute__((noreturn));

/* The others, of which a worker has one each. */
extern void catalog_watcher_main(void *arg);
extern void loader_main(void *arg);
extern void balancer_main(void *arg);
extern void fence_keeper_main(void *arg);
extern void standby_watcher_main(void *arg);

#endif /* TANDEM_STREAM_WORKER_FIBERS_H */

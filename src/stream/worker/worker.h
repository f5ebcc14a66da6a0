/*-------------------------------------------------------------------------
 * worker.h
 *	  The background worker that runs a stream.
 *
 * One process runs a whole stream, so a destination costs no worker slot.  The
 * process is made of fibers (base/fiber.h):
 *
 *	control.c			follows the extension's catalog, and reports to it
 *	capture.c			one for each slot: reads the slot into a queue
 *	session.c			one for each destination: applies from that queue
 *	background.c		at most one for each destination: makes schema changes that no row needs
 *	catalog_watcher.c	keeps the publication up with the source's tables, and notices DDL
 *	loader.c			starts a job for tables that a destination lacks
 *	balancer.c			splits destinations off to a copy of the slot, and back
 *	fence_keeper.c		fences the tables that others make on a fenced target
 *	standby_watcher.c	finds out whether the source's standbys have the slots
 *
 * A change passes through these files, in this order:
 *
 *	walsender.c			receives the message from the source
 *	pgoutput.c			decodes it
 *	queue.c				holds it until every destination has applied it
 *	batch_reader.c		hands it to a destination, and decides where a batch ends
 *	translate.c			makes sure that it fits its table on the target
 *	shape_keeper.c		has that table altered if it does not
 *	apply_loop.c		adds it to a batch, has it routed, and has it applied
 *	apply/apply.h		writes it and commits
 *
 * The other files are:
 *
 *	main.c, startup.c	start the process, and wait until it may run the stream
 *	runtime.c			what the fibers share (see runtime.h), and how they catch errors
 *	refresh.c			brings the captures and destinations in line with the catalog
 *	destination.c		reports a destination's progress and events, and restarts it
 *	looks.c				shares the latest look at the source's definitions among the fibers
 *	retry.c				decides how a batch that has failed is tried again
 *	capture_slot.c		notices that a slot is lost, and replaces it
 *	restore_check.c		notices that the source was restored from a backup
 *	failover_check.c	decides whether a destination can go on after a failover of the source
 *	lag.c, clone.c		measure the lag of destinations, and move them for the balancer
 *	withheld_cache.c	remembers withheld tables, for the loader
 *	buffers.c			gives back the memory that large values have taken
 *	*_catalog.c			the statements on the extension's catalog
 *
 * No other folder calls this one.  Other processes start and wake the worker
 * through stream/common, and tell it things by changing the catalog.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_WORKER_WORKER_H
#define TANDEM_STREAM_WORKER_WORKER_H

/* A worker calls this once it has claimed its stream. */
extern void (*stream_worker_started_hook)(int64 stream_id);

extern PGDLLEXPORT void tandem_stream_main(Datum unused);

#endif /* TANDEM_STREAM_WORKER_WORKER_H */

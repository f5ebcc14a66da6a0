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
 *	catalog_watcher.c	keeps the publication up with the source's tables
 *	loader.c			starts a job for tables that a destination lacks
 *	balancer.c			splits destinations off to a copy of the slot, and back
 *
 * A change passes through these files, in this order:
 *
 *	walsender.c			receives the message from the source
 *	pgoutput.c			decodes it
 *	queue.c				holds it until every destination has applied it
 *	batch_reader.c		hands it to a destination, and decides where a batch ends
 *	apply_loop.c		adds it to a batch, has it routed, and has it applied
 *	apply/apply.h		writes it and commits
 *
 * If that fails, retry.c decides how the batch is tried again.
 *
 * No other folder calls this one.  Other processes start and wake the worker
 * through stream/common, and tell it things by changing the catalog.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_WORKER_WORKER_H
#define TANDEM_STREAM_WORKER_WORKER_H

extern PGDLLEXPORT void tandem_stream_main(Datum unused);

#endif /* TANDEM_STREAM_WORKER_WORKER_H */

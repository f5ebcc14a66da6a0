/*-------------------------------------------------------------------------
 * launcher.h
 *	  Start the streams of every database when the server starts.
 *
 * This needs the library in shared_preload_libraries.  Without that, a stream
 * stays down after a restart until somebody calls tandem.resume_stream().
 *
 *	launcher.c			the launcher, and the process that it starts for each database
 *	launcher_catalog.c	find the databases, and the streams in each
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_LAUNCHER_LAUNCHER_H
#define TANDEM_STREAM_LAUNCHER_LAUNCHER_H

/*
 * This is called in each database that has the extension when the server starts, and again when a
 * stream is adopted there.  _PG_init() must set it.
 */
extern void (*database_found_hook)(void);

extern void launcher_register(void);

#endif /* TANDEM_STREAM_LAUNCHER_LAUNCHER_H */

/*-------------------------------------------------------------------------
 * commands.h
 *	  The SQL functions that create, change and wait for streams.
 *
 * A slot or a publication stays on the source whatever becomes of the caller's
 * transaction, and so must the catalog rows that record it.  So most commands come
 * in two halves.  The function tandem_NAME() checks its arguments in the calling
 * backend.  It then has tandem_autonomous_NAME() do the work in an "autonomous
 * transaction", which is a short-lived background process that commits on its own.
 * That half looks the stream up again, changes the catalog, and waits until the
 * stream's worker has seen the change.
 *
 *	options.c			what the first half passes to the second
 *	stream.c			create_stream() and alter_stream()
 *	preflight.c			preflight(purpose => 'stream')
 *	destination.c		add_destination(), pause_stream() and resume_stream()
 *	attach.c			add a destination without a copy
 *	resync.c			resync() and replay_exceptions()
 *	rules.c				on_collision(), on_error() and set_batching()
 *	split.c				split() and merge()
 *	catch_up.c			catch_up()
 *	adopt.c				adopt_stream()
 *	drop.c				drop_destination() and drop_stream()
 *	unfence.c			unfence()
 *	event_trigger.c		react to the user's DDL on a source that has the extension
 *	*_catalog.c			their statements on the extension's catalog
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_COMMANDS_COMMANDS_H
#define TANDEM_STREAM_COMMANDS_COMMANDS_H

#include "stream/common/common.h"

/* A wait for destinations to catch up. */
typedef struct CatchUp CatchUp;

/* attach.c */
extern Preflight *attach_check(const Stream *stream, const char *target);
extern void attach_prepare(const Stream *stream, const DestinationRow *destination,
						   Preflight *preflight);
extern void attach_at(const DestinationRow *destination, Remote *target, XLogRecPtr position);

/* options.c */
extern List *command_options(FunctionCallInfo fcinfo, int target_argument);
extern Stream *command_stream(List *options);
extern int64 command_destination_id(List *options);

/* catch_up.c */
extern CatchUp *catch_up_begin(const Stream *stream, const char *target, bool definitions);
extern void catch_up_advance(CatchUp *wait);
extern void catch_up_wait(CatchUp *wait, int64 timeout_ms);
extern void stream_catch_up(const Stream *stream, const char *target, bool definitions,
							int64 timeout_ms, void (*on_poll)(void *arg), void *arg);

/* drop.c */
extern void destination_drop(const Stream *stream, const char *target);

/* destination.c */
extern void destinations_after_schema_repair(Remote *source, Remote *target);

/* preflight.c */
extern const JobKind stream_preflight_kind;

/* stream.c */
extern void stream_check_new(Preflight *preflight, const Stream *values,
							 const Selection *selection);
extern Stream *stream_record_like(const Stream *values);
extern void stream_set_up(const Stream *stream, Remote *source);

#endif /* TANDEM_STREAM_COMMANDS_COMMANDS_H */

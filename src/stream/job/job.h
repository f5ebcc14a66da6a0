/*-------------------------------------------------------------------------
 * job.h
 *	  The part of a stream that runs in the coordinator of a job.
 *
 * A job between a stream's source and one of its targets needs both nodes to show
 * the same moment, although the source is being written to.  "Alignment" provides
 * that.  It gives the job a snapshot of the source at a known LSN, and either
 * holds the destination at that LSN or loads the destination as of it.
 *
 *	align.c				the hooks through which every job is aligned
 *	align_shapes.c		give the target the shapes of an aligned job's snapshot
 *	key_partners.c		resync together the tables that a target's foreign keys tie
 *	load.c				the copy job that loads a destination's tables
 *	load_restart.c		plan a load anew if the source's definitions have changed
 *	load_shapes.c		record the definitions that a load gives the target
 *	load_baseline.c		note the differences in definitions that a load begins and ends with
 *	approved_columns.c	add newly approved columns to a target before a load
 *	replay.c			the job behind tandem.replay_exceptions()
 *	*_catalog.c			their statements on the extension's catalog
 *
 * stream/common/common.h defines "load", "hold" and "stop LSN".
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_JOB_JOB_H
#define TANDEM_STREAM_JOB_JOB_H

#include "stream/follow/follow.h"

/* Why a load is started.  It is stored by name, as the job's option "purpose". */
typedef enum LoadPurpose
{
	LOAD_ADD,	/* copy all tables to a new destination */
	LOAD_JOIN,	/* load tables that a destination does not follow yet */
	LOAD_RESYNC /* compare and repair all or some tables, and copy those that are missing */
} LoadPurpose;

/* align.c */
extern const JobStreamHooks stream_job_hooks;

/* key_partners.c */
extern void key_partners_unfollow(Remote *target, ApplyProgress *progress, List *shapes,
								  List *published);

/* load.c */
extern const char *const load_purpose_names[];

extern List *load_job_options(const Stream *stream, LoadPurpose purpose, List *tables);
extern List *table_states_for_tables(List *states, List *tables);
extern void table_states_set_routing(List *states, const Routing *routing);

/* approved_columns.c */
extern List *approved_columns_find_tables(const Routing *routing, Remote *source, List *names);
extern void approved_columns_add(const Routing *routing, List *tables);

/* replay.c */
extern const JobKind replay_kind;

#endif /* TANDEM_STREAM_JOB_JOB_H */

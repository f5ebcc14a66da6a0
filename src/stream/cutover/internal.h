/*-------------------------------------------------------------------------
 * internal.h
 *	  The steps that a cutover and a switchover share.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_CUTOVER_INTERNAL_H
#define TANDEM_STREAM_CUTOVER_INTERNAL_H

#include "stream/cutover/share_locks.h"
#include "stream/common/common.h"

/* How long a call waits for the destination to catch up, outside a switchover's pause. */
#define CATCH_UP_MS (5 * 60 * 1000L)

/* The state of one call of tandem.cutover() or tandem.switchover(). */
typedef struct Cutover
{
	const char *verb; /* completes the message "cannot ..." */
	bool is_live;	  /* is the application running, as in a switchover? */
	Stream *stream;
	const char *target;
	DestinationRow *destination;
	bool verify;			 /* are the streamed tables compared? */
	bool accept_definitions; /* is any difference in definitions only a warning? */

	/* The connections, the stream's tables, and a pair for each of those that the target has. */
	Preflight preflight;

	/* Lists of the source's TableInfo.  An unlogged table that the target lacks is in neither. */
	List *streamed;
	List *unstreamed; /* unlogged tables, and the configuration tables of extensions */

	ShareLocks locks; /* only a cutover takes them */
	int64 job_id;	  /* the last compare or repair that we started */
	int job_pid;	  /* its coordinator; zero unless that may be running */
} Cutover;

/* prepare.c */
extern void cutover_find_tables(Cutover *cutover);
extern void cutover_check_target(Cutover *cutover);
extern Selection *cutover_select_tables(Cutover *cutover);
extern void cutover_check_nothing_withheld(Cutover *cutover);
extern void cutover_report_findings(Cutover *cutover);

/* unstreamed.c */
extern void cutover_check_locks(void *arg);
extern void cutover_copy_unstreamed(Cutover *cutover);

/* compare.c */
extern void cutover_verify_streamed(Cutover *cutover);
extern void cutover_repair_unstreamed(Cutover *cutover);

/* definitions.c */
extern void cutover_check_definitions(Cutover *cutover, bool warn);

#endif /* TANDEM_STREAM_CUTOVER_INTERNAL_H */

/*-------------------------------------------------------------------------
 * cutover.h
 *	  What the files of tandem.cutover() share.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_COMMANDS_CUTOVER_H
#define TANDEM_STREAM_COMMANDS_CUTOVER_H

#include "stream/commands/fence.h"
#include "stream/common/common.h"

/* The state of one call of tandem.cutover(). */
typedef struct Cutover
{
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

	Fence fence;
	int64 job_id; /* the last compare or repair that we started */
	int job_pid;  /* its coordinator; zero unless that may be running */
} Cutover;

/* cutover_compare.c */
extern void cutover_verify_streamed(Cutover *cutover);
extern void cutover_repair_unstreamed(Cutover *cutover);

/* cutover_definitions.c */
extern void cutover_check_definitions(Cutover *cutover, bool warn);

#endif /* TANDEM_STREAM_COMMANDS_CUTOVER_H */

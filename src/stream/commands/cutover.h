/*-------------------------------------------------------------------------
 * cutover.h
 *	  What the parts of a cutover share.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_COMMANDS_CUTOVER_H
#define TANDEM_STREAM_COMMANDS_CUTOVER_H

#include "node/preflight.h"
#include "stream/commands/fence.h"
#include "stream/common/common.h"

typedef struct Cutover
{
	Stream *stream;
	const char *target;
	const char *token; /* the destination's */
	bool verify;
	bool owners;
	Preflight sides; /* its pairs are the tables that the target has */

	/* Lists of the source's TableInfo.  An unlogged table that the target lacks is in neither. */
	List *streamed;
	List *unstreamed; /* unlogged tables, and extensions' configuration tables */

	Fence fence;
	int64 job_id; /* of the last compare or repair */
	int job_pid;  /* zero unless that may be running */
} Cutover;

/* cutover_compare.c */
extern void cutover_verify(Cutover *cutover, List *tables);
extern void cutover_repair_unstreamed(Cutover *cutover);

#endif /* TANDEM_STREAM_COMMANDS_CUTOVER_H */

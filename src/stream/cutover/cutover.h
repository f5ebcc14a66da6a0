/*-------------------------------------------------------------------------
 * cutover.h
 *	  Move an application from a stream's source to one of its destinations.
 *
 * A "cutover" is for an application that has been stopped, and a "switchover" for
 * one that is running.  Both take these steps:
 *
 *	prepare.c			find the tables, and check the target
 *	definitions.c		compare the definitions
 *	compare.c			compare the streamed tables, and repair the others
 *	unstreamed.c		copy what no stream carries
 *
 *	cutover.c			tandem.cutover(), with cutover_fence.c and share_locks.c
 *	switchover*.c		tandem.switchover(); see switchover.h
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_CUTOVER_CUTOVER_H
#define TANDEM_STREAM_CUTOVER_CUTOVER_H

/* switchover_settler.c */
extern void switchover_launch_settler_if_needed(int64 stream_id);

#endif /* TANDEM_STREAM_CUTOVER_CUTOVER_H */

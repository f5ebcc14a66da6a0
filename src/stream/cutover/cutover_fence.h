/*-------------------------------------------------------------------------
 * cutover_fence.h
 *	  What a cutover does about fences.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_CUTOVER_CUTOVER_FENCE_H
#define TANDEM_STREAM_CUTOVER_CUTOVER_FENCE_H

#include "stream/cutover/internal.h"

/* The argument "fence" of tandem.cutover(). */
typedef enum FenceWish
{
	FENCE_IF_FITTING,
	FENCE_ALWAYS,
	FENCE_NEVER
} FenceWish;

extern char *cutover_reason_not_to_fence(Cutover *cutover, FenceWish wish);
extern bool cutover_source_is_fenced(Cutover *cutover);
extern void cutover_install_fence(const Cutover *cutover);
extern void cutover_close_fence(const Cutover *cutover);
extern void cutover_remove_fence(const Cutover *cutover);
extern void cutover_open_target(const Cutover *cutover);

#endif /* TANDEM_STREAM_CUTOVER_CUTOVER_FENCE_H */

/*-------------------------------------------------------------------------
 * silence.h
 *	  Tell a connection that has gone silent from one whose node is at work.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_SILENCE_H
#define TANDEM_SILENCE_H

#include "datatype/timestamp.h"

#include "node/remote.h"

typedef struct Silence
{
	TimestampTz heard_at; /* when the connection was last known to be alive */
	bool suspect;		  /* has it looked silent since? */
} Silence;

extern int64 silence_timeout_s(const NodeInfo *node);
extern void silence_reset(Silence *silence);
extern bool silence_check_timeout(Remote *remote, Silence *silence, int events);
extern void remote_terminate_lost_session(Remote *remote, int lost_pid);

#endif /* TANDEM_SILENCE_H */

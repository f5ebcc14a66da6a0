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

extern int64 silence_limit(const NodeInfo *node);
extern void silence_heard(Silence *silence);
extern bool silence_give_up(Remote *remote, Silence *silence, int events);
extern void silence_end_session(Remote *remote, int lost_pid);

#endif /* TANDEM_SILENCE_H */

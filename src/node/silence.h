/*-------------------------------------------------------------------------
 * silence.h
 *	  Tell a connection that has gone silent from one whose node is at work.
 *
 * The waits of remote.h do this by themselves.  This header is for callers that wait on a
 * connection's socket directly.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_SILENCE_H
#define TANDEM_SILENCE_H

#include "datatype/timestamp.h"

#include "node/remote.h"

/* What one wait knows of its connection's silence. */
typedef struct Silence
{
	TimestampTz heard_at; /* when the connection was last known to be alive */
	bool looked_silent;	  /* has a probe found it silent since? */
} Silence;

extern int64 silence_timeout_s(const NodeInfo *node);
extern void silence_reset(Silence *silence);
extern bool silence_check_timeout(Remote *remote, Silence *silence, int events);

#endif /* TANDEM_SILENCE_H */

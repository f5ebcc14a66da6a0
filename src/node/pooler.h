/*-------------------------------------------------------------------------
 * pooler.h
 *	  Refuse a pooler that would hand our session to other clients.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_POOLER_H
#define TANDEM_POOLER_H

#include "node/remote.h"

extern bool pooler_is_evident(const Remote *remote);
extern char *pooler_guard_sql(const Remote *remote);
extern void pooler_require_sessions(Remote *remote, Remote *other);
extern void pooler_leave(Remote *remote);

#endif /* TANDEM_POOLER_H */

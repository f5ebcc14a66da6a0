/*-------------------------------------------------------------------------
 * feeders.h
 *	  Keep each table of a target to the one stream that feeds it.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_FEEDERS_H
#define TANDEM_FEEDERS_H

#include "apply/apply.h"
#include "node/preflight.h"

/* Named, like its ledger, by a destination's token. */
#define FED_TABLE META_SCHEMA ".stream_%s_fed"

extern void feeders_check(Preflight *preflight, List *own_tokens);
extern void feeders_check_loop(Preflight *preflight);
extern List *pairs_streamed(List *pairs);
extern void feeders_enter(const Preflight *preflight, const char *token, const char *stream, const char *publication);
extern List *feeders_others(Remote *target, const char *token, List *names);
extern void feeders_leave(Remote *target, const char *token, List *names);

#endif /* TANDEM_FEEDERS_H */

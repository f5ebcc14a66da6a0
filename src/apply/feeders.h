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

/* The OIDs of the large objects that a destination has been sent. */
#define OBJECTS_TABLE META_SCHEMA ".stream_%s_objects"

/* A table that a destination feeds, by its names on the two nodes. */
typedef struct FedTable
{
	char *source_name;
	char *target_name;
} FedTable;

extern List *feeders_read(Remote *target, const char *token);
extern const char *feeders_target_of(const List *fed, const char *source_name);

extern void feeders_check(Preflight *preflight, List *own_tokens);
extern void feeders_check_loop(Preflight *preflight);
extern List *pairs_streamed(List *pairs);
extern void feeders_enter(const Preflight *preflight, const char *token, const char *stream, const char *publication);
extern List *feeders_others(Remote *target, const char *token, List *names);
extern void feeders_leave(Remote *target, const char *token, List *names);

#endif /* TANDEM_FEEDERS_H */

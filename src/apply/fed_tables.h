/*-------------------------------------------------------------------------
 * fed_tables.h
 *	  Keep each table of a target to the one stream that feeds it.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_APPLY_FED_TABLES_H
#define TANDEM_APPLY_FED_TABLES_H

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

extern List *fed_tables_read(Remote *target, const char *token);
extern const char *fed_tables_target_name(const List *fed, const char *source_name);

extern void fed_tables_check_unclaimed(Preflight *preflight, List *own_tokens);
extern void fed_tables_check_loop(Preflight *preflight);
extern List *streamable_pairs(List *pairs);
extern void fed_tables_add(const Preflight *preflight, const char *token, const char *stream, const char *publication);
extern List *fed_tables_except(Remote *target, const char *token, List *names);
extern void fed_tables_remove(Remote *target, const char *token, List *names);

#endif /* TANDEM_APPLY_FED_TABLES_H */

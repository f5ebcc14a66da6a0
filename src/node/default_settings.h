/*-------------------------------------------------------------------------
 * default_settings.h
 *	  Run the user's SQL under the settings that it has on its node.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_NODE_DEFAULT_SETTINGS_H
#define TANDEM_NODE_DEFAULT_SETTINGS_H

#include "node/table.h"

/*
 * What a statement of ours still needs of the pinned settings.  Text that was printed under them
 * reads the same under any TimeZone, DateStyle and IntervalStyle, so input does not need those.
 */
#define KEEP_NOTHING 0
#define KEEP_INPUT 0x01		   /* it has literals, or takes values, in text or binary form */
#define KEEP_MONEY 0x02		   /* some of that text may be money; see table_keeps_money() */
#define KEEP_NAMES 0x04		   /* it has functions or operators without a schema */
#define KEEP_ROW_SECURITY 0x08 /* a policy could silently hide rows from it */
#define KEEP_OUTPUT 0x10	   /* it tells values apart by their text */
#define KEEP_ALL 0x1F

/* For pinned_settings.c: a query to run before anything is pinned, and what takes its result. */
extern char *own_settings_query(void);
extern void own_settings_note(Remote *remote, const PGresult *result);

extern char *default_settings_sql(const Remote *remote, int keep);
extern char *pinned_settings_sql(const Remote *remote);
extern bool default_settings_differ(const Remote *remote, int keep);
extern bool column_may_hold_money(const TableColumn *column);
extern int table_keeps_money(const TableInfo *table);

extern char *default_settings_expression(const Remote *remote, const char *sql, bool calls_functions);

#endif /* TANDEM_NODE_DEFAULT_SETTINGS_H */

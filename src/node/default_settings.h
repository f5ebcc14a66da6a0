/*-------------------------------------------------------------------------
 * default_settings.h
 *	  Run the user's SQL under the settings that it has on its node.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_NODE_DEFAULT_SETTINGS_H
#define TANDEM_NODE_DEFAULT_SETTINGS_H

#include "node/table.h"

/*
 * These flags say which of the pinned settings a statement of ours still needs while the others
 * are switched to the node's defaults.  Text that was printed under the pinned settings reads
 * the same under any TimeZone, DateStyle and IntervalStyle, so KEEP_INPUT does not cover those.
 */
#define KEEP_NOTHING 0
#define KEEP_INPUT 0x01		   /* it has literals, or takes values, in text or binary form */
#define KEEP_MONEY 0x02		   /* some of that text may be money; see table_keeps_money() */
#define KEEP_NAMES 0x04		   /* it has functions or operators without a schema */
#define KEEP_ROW_SECURITY 0x08 /* a policy could silently hide rows from it */
#define KEEP_OUTPUT 0x10	   /* it tells values apart by their text */
#define KEEP_ALL 0x1F

extern char *default_settings_sql(const Remote *remote, int keep);
extern char *pinned_settings_sql(const Remote *remote);
extern bool default_settings_differ(const Remote *remote, int keep);
extern bool column_may_hold_money(const TableColumn *column);
extern int table_keeps_money(const TableInfo *table);

extern char *default_settings_expression(const Remote *remote, const char *sql,
										 bool calls_functions);

#endif /* TANDEM_NODE_DEFAULT_SETTINGS_H */

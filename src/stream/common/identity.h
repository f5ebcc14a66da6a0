/*-------------------------------------------------------------------------
 * identity.h
 *	  Which tables can be published without harm to the source's writes.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_COMMON_IDENTITY_H
#define TANDEM_STREAM_COMMON_IDENTITY_H

#include "node/table.h"

/* A condition on "pubname".  It also knows the streams that another database runs. */
#define IS_OUR_PUBLICATION_SQL "pubname ~ '^pg_tandem_[0-9a-f]{16}(_inputs)?$'"

/* Both are conditions on the pg_class row "c". */
#define HAS_VIRTUAL_COLUMN_SQL "EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attgenerated = 'v' AND NOT attisdropped)"

/*
 * A deferrable key is no identity, nor is one that has a column which is not sent: a
 * virtual one, or before version 18 any generated one.
 */
#define HAS_IDENTITY_SQL                                                                                  \
	"CASE c.relreplident WHEN 'f' THEN NOT " HAS_VIRTUAL_COLUMN_SQL                                       \
	" ELSE EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisvalid AND indimmediate"           \
	"  AND CASE c.relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END"               \
	"  AND (current_setting('server_version_num')::int >= 180000 OR NOT EXISTS (SELECT FROM pg_attribute" \
	"   WHERE attrelid = c.oid AND attnum = ANY (indkey[0:indnkeyatts - 1]) AND attgenerated <> ''))) END"

/* full_identity.c */
extern char *full_identity_obstacle_sql(int version);
extern char *full_identity_harm_sql(int version, const char *condition);
extern void full_identity_set(Remote *source, const TableInfo *table);
extern bool full_identity_revert(Remote *source, const char *publication);

#endif /* TANDEM_STREAM_COMMON_IDENTITY_H */

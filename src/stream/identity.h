/*-------------------------------------------------------------------------
 * identity.h
 *	  Which tables can be published without harm to the source's writes.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_IDENTITY_H
#define TANDEM_IDENTITY_H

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

#endif /* TANDEM_IDENTITY_H */

/*-------------------------------------------------------------------------
 * types.h
 *	  Notice that a table's types were altered after a snapshot.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_TYPES_H
#define TANDEM_TYPES_H

#include "node/dialect.h"
#include "node/table.h"

/* A FROM item that gives, as "part", the types that the pg_type row "t" is directly made of. */
#define TYPE_PARTS_SQL                                                                      \
	"LATERAL (VALUES (typbasetype), (typelem)"                                              \
	" UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0" \
	" UNION ALL SELECT rngsubtype FROM pg_range r"                                          \
	"  WHERE t.oid IN (rngtypid, " NEWER_COLUMN("r", "rngmultitypid", "0::oid") ")) p(part)"

/*
 * A table's "types version" is an array that describes the enums and composite types in its
 * columns.  Fetch it under the snapshot.  After the rows have been read, pass it to
 * types_find_altered() outside the snapshot.
 */
extern char *types_version_sql(const TableInfo *table);
extern char *types_fetch_version(Remote *remote, const TableInfo *table);
extern char *types_find_altered(Remote *remote, const TableInfo *table, const char *version);

#endif /* TANDEM_TYPES_H */

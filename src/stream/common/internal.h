/*-------------------------------------------------------------------------
 * internal.h
 *	  What the files of stream/common share with each other only.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_COMMON_INTERNAL_H
#define TANDEM_STREAM_COMMON_INTERNAL_H

#include "datatype/timestamp.h"

#include "stream/common/common.h"

/* A FROM and a WHERE clause for the entries "r" and the tables "c" of the publication named $1. */
#define FROM_PUBLISHED_TABLES_SQL                                                     \
	"FROM pg_publication p JOIN pg_publication_rel r ON prpubid = p.oid"              \
	" JOIN pg_class c ON c.oid = prrelid JOIN pg_namespace n ON n.oid = relnamespace" \
	" WHERE pubname = $1"

/*
 * An aggregate of the OIDs "t.oid", as ALTER PUBLICATION takes tables.  A cast to regclass would
 * print the number of one that has just been dropped, and the statement would have a syntax error.
 */
#define TABLE_LIST_SQL                                                             \
	"string_agg((SELECT 'ONLY ' || (SELECT quote_ident(nspname) FROM pg_namespace" \
	" WHERE oid = relnamespace) || '.' || quote_ident(relname) FROM pg_class"      \
	" WHERE oid = t.oid), ', ')"

/* Citus lists in this table all that it keeps in shards, including reference and local tables. */
#define HAS_CITUS_SQL "to_regclass('pg_catalog.pg_dist_partition') IS NOT NULL"

/* This condition holds on a source that would take a stream for a synchronous standby. */
#define SYNCHRONOUS_STANDBY_SQL "current_setting('synchronous_standby_names') ~* '\\*|pg_tandem'"

/* How a stream's rows in pg_publication differ from those that the stream has recorded. */
typedef enum PublicationChange
{
	PUBLICATION_UNCHANGED,
	PUBLICATION_NEW_OWNER,
	PUBLICATION_ALTERED /* or dropped and created again */
} PublicationChange;

/* How a destination's tables were first filled, as far as the records of its jobs still tell. */
typedef enum DestinationOrigin
{
	ORIGIN_COPY,	/* by a copy into tables that were empty, or that it emptied */
	ORIGIN_APPEND,	/* with if_exists => 'append' */
	ORIGIN_NO_COPY, /* with copy => false */
	ORIGIN_PURGED	/* in any of those ways; the job may have been purged */
} DestinationOrigin;

/* Does a target's table have rows that fail the condition of its routers? */
typedef enum RowsOutside
{
	OUTSIDE_NONE,
	OUTSIDE_SOME,
	OUTSIDE_UNKNOWN /* the target cannot evaluate the condition */
} RowsOutside;

/* stream_catalog.c */
extern bool stream_belongs_here(int64 id);
extern int stream_get_worker_pid(int64 id);
extern int64 stream_advance_version(int64 id);
extern bool stream_version_is_pending(int64 id, int64 version);
extern void stream_set_not_ready(int64 id);
extern List *stream_list_nodes_to_probe(int64 id);
extern void stream_mark_as_copy(int64 id);
extern PublicationChange stream_compare_publication_version(int64 id, const char *version,
															const char *accepted);
extern void stream_set_publication_version(int64 id, const char *version, bool replace);

/* destination_catalog.c */
extern List *destination_delete_returning(int64 stream_id, const char *target);
extern List *destination_list_table_names(int64 id);
extern List *destination_list_one_target_per_group(int64 stream_id, const char *target);
extern DestinationOrigin destination_read_origin(int64 id, List **existing);

/* publication.c */
extern const char *publication_check_version(Remote *source, const Stream *stream,
											 char **accept_sql);

/* full_identity.c */
extern char *full_identity_obstacle_sql(int version);
extern void full_identity_set(Remote *source, const TableInfo *table);
extern bool full_identity_revert(Remote *source, const char *publication);

/* routed_rows.c */
extern RowsOutside routed_rows_find_outside(Remote *target, const char *name,
											const TableRouting *routing);
extern bool routed_rows_have_same_keys(Preflight *preflight, const TablePair *pair);

#endif /* TANDEM_STREAM_COMMON_INTERNAL_H */

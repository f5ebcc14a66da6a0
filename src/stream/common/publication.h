/*-------------------------------------------------------------------------
 * publication.h
 *	  What the files that look after a stream's publications share.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_COMMON_PUBLICATION_H
#define TANDEM_STREAM_COMMON_PUBLICATION_H

#include "stream/common/common.h"

/* The entries "r" and the tables "c" of publication $1. */
#define OUR_TABLES "FROM pg_publication p JOIN pg_publication_rel r ON prpubid = p.oid" \
				   " JOIN pg_class c ON c.oid = prrelid JOIN pg_namespace n ON n.oid = relnamespace WHERE pubname = $1"

/* Citus lists here every table that it keeps in shards, its reference and local tables too. */
#define HAS_CITUS_SQL "to_regclass('pg_catalog.pg_dist_partition') IS NOT NULL"

extern const char *publication_check_version(Remote *source, const Stream *stream, char **handed_over);

#endif /* TANDEM_STREAM_COMMON_PUBLICATION_H */

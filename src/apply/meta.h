/*-------------------------------------------------------------------------
 * meta.h
 *	  The format of a destination's records in tandem_meta, and where they may be kept.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_META_H
#define TANDEM_META_H

#include "apply/apply.h"
#include "node/preflight.h"

/*
 * Each destination has a number of its own, since hosts of different versions may write to
 * one target.  stream/common/upgrade.c brings the records of an earlier format up to this one.
 *
 * 1: version 0.1, which wrote no number.
 * 2: it is known which of the destination's tables are shared.
 */
#define APPLY_PROGRESS_FORMAT 2

/* Is there a publication that would send our records to the target's own subscribers? */
#define META_PUBLICATIONS_SQL \
	"SELECT pubname FROM pg_publication WHERE puballtables AND (pubinsert OR pubupdate OR pubdelete)"

/* meta.c */
extern void meta_check_publications(Preflight *preflight);
extern void meta_require_unpublished(Remote *target);

/* progress.c */
extern void apply_progress_set_format(Remote *target, const char *token);

#endif /* TANDEM_META_H */

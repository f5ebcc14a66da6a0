/*-------------------------------------------------------------------------
 * options.h
 *	  The options of a copy job.
 *
 * Besides the arguments of tandem.copy(), a job that loads a destination has these:
 *
 *	stream      the id of the stream
 *	purpose     why the stream loads the tables
 *	some        true if they are only some of the stream's tables
 *	lenient     true, so that a named table which no longer exists is skipped (missing_ok)
 *	level       the tables to resync; see OPTION_RESYNC
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_COPY_OPTIONS_H
#define TANDEM_COPY_OPTIONS_H

#include "copy/copy.h"

/* These are set by one run for the next. */
#define OPTION_MIXED "mixed"	   /* the target holds rows of more than one snapshot */
#define OPTION_COMPLETE "complete" /* only the markers are left to drop */

extern IfExists copy_if_exists(List *options);
extern bool copy_appends(List *options);
extern bool copy_empties(List *options);
extern bool copy_may_delete(List *options);
extern bool copy_skips_large_objects(const Preflight *preflight, List *options);

#endif /* TANDEM_COPY_OPTIONS_H */

/*-------------------------------------------------------------------------
 * append.h
 *	  Record which tables a copy shares with rows that were there before.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_APPEND_H
#define TANDEM_APPEND_H

#include "job/job.h"

extern bool job_appends(const Job *job);
extern List *copy_pairs_maybe_with_rows(Remote *target, List *pairs);
extern void append_note_shared(Job *job);
extern void copy_check_not_appended_to(Job *job);
extern void append_note_emptied(Job *job);

#endif /* TANDEM_APPEND_H */

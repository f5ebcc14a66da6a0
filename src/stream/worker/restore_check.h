/*-------------------------------------------------------------------------
 * restore_check.h
 *	  Tell a source that has restarted from one that was restored from a backup.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_WORKER_RESTORE_CHECK_H
#define TANDEM_STREAM_WORKER_RESTORE_CHECK_H

#include "stream/worker/runtime.h"

extern void restore_check_provide_commit(const ApplyPosition *position);
extern void restore_check_flush_first_commit(Destination *destination);
extern XLogRecPtr restore_check_start_lsn(const Destination *destination,
										  const ApplyPosition *position);
extern bool restore_check_verify(Destination *destination, const ApplyPosition *position,
								 XLogRecPtr from);

#endif /* TANDEM_STREAM_WORKER_RESTORE_CHECK_H */

/*-------------------------------------------------------------------------
 * launcher.h
 *	  The public interface of stream/launcher.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_LAUNCHER_H
#define TANDEM_STREAM_LAUNCHER_H

#include "stream/common/common.h"

#endif /* TANDEM_STREAM_LAUNCHER_H */

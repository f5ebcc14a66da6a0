/*-------------------------------------------------------------------------
 * commands.h
 *	  The public interface of stream/commands.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_COMMANDS_H
#define TANDEM_STREAM_COMMANDS_H

#include "stream/common/common.h"

#endif /* TANDEM_STREAM_COMMANDS_H */

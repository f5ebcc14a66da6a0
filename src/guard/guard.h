/*-------------------------------------------------------------------------
 * guard.h
 *	  The public interface of guard.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_GUARD_H
#define TANDEM_GUARD_H

#include "guard/databases.h"
#include "guard/owners.h"

#endif /* TANDEM_GUARD_H */

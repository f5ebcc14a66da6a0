/*-------------------------------------------------------------------------
 * definitions.h
 *	  The part of a compare job that compares definitions.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_COMPARE_DEFINITIONS_H
#define TANDEM_COMPARE_DEFINITIONS_H

#include "compare/compare.h"

extern void compare_definitions(Job *job);
extern char *compare_repair_schema_call(const Job *job);

#endif /* TANDEM_COMPARE_DEFINITIONS_H */

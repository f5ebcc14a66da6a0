/*-------------------------------------------------------------------------
 * options.c
 *	  Interpret the options of a copy job.
 *
 * These functions take the list of options and not the job, because preflight also runs when there
 * is no job.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/call.h"
#include "copy/options.h"

/* Return what the copy does with a target table that already holds rows. */
IfExists
copy_if_exists(List *options)
{
	return word_index(option_value(options, "if_exists"), if_exists_words);
}

/* Does the copy add its rows to those that the target's tables have? */
bool
copy_appends(List *options)
{
	return copy_if_exists(options) == IF_EXISTS_APPEND;
}

/* Does the copy empty the target's tables before it loads them? */
bool
copy_empties(List *options)
{
	IfExists if_exists = copy_if_exists(options);

	return if_exists == IF_EXISTS_TRUNCATE || if_exists == IF_EXISTS_REPLACE;
}

/* May the copy remove rows from the target, by truncating its tables or by resyncing them? */
bool
copy_may_delete(List *options)
{
	return copy_empties(options) || option_value(options, OPTION_RESYNC) != NULL;
}

/*
 * Does the copy leave large objects alone, even if it is of the whole database?  A routed node gets
 * none, because no router can say to whom an object belongs.  A destination that is resynced gets
 * its large objects at its cutover.
 */
bool
copy_skips_large_objects(const Preflight *preflight, List *options)
{
	return preflight->routing != NULL || option_value(options, OPTION_RESYNC) != NULL;
}

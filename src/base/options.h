/*-------------------------------------------------------------------------
 * options.h
 *	  Lists of named strings, such as the options of a node or of a job.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_OPTIONS_H
#define TANDEM_OPTIONS_H

#include "nodes/pg_list.h"

/* The lists hold DefElem. */
extern List *options_add(List *options, const char *name, const char *value);
extern List *options_add_list(List *options, const char *name, List *strings);
extern char *options_text(List *options);
extern const char *option_value(List *options, const char *keyword);
extern bool option_bool(List *options, const char *name);

#endif /* TANDEM_OPTIONS_H */

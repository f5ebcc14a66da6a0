/*-------------------------------------------------------------------------
 * json.h
 *	  Show the text of a column's value in JSON.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_JSON_H
#define TANDEM_JSON_H

#include "lib/stringinfo.h"

extern void json_append_value(StringInfo json, Oid base_type, const char *value);

#endif /* TANDEM_JSON_H */

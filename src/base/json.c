/*-------------------------------------------------------------------------
 * json.c
 *	  Show the text of a column's value in JSON.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "common/jsonapi.h"
#include "utils/json.h"

#include "base/json.h"
#include "base/text.h"

/*
 * A value is shown as its text, as to_jsonb() would hide some differences and
 * fail on some values.  Only what JSON holds exactly is given its JSON type.
 */
void
json_append_value(StringInfo json, Oid base_type, const char *value)
{
	switch (value != NULL ? base_type : InvalidOid)
	{
		case BOOLOID:
			appendStringInfoString(json, bool_text(*value == 't'));
			return;
		case JSONBOID:
			appendStringInfoString(json, value);
			return;
		case INT2OID:
		case INT4OID:
		case INT8OID:
		case NUMERICOID:
		case FLOAT4OID:
		case FLOAT8OID:
			if (IsValidJsonNumber(value, strlen(value)) && strcmp(value, "-0") != 0)
			{
				appendStringInfoString(json, value);
				return;
			}
			break;
		default:
			break;
	}
	if (value == NULL)
		appendStringInfoString(json, "null");
	else
		escape_json(json, value);
}

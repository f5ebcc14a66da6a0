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
 * Append a column's value, given as its text or as NULL, to a JSON document.  "base_type" is
 * the column's type under any domains.
 *
 * Booleans, jsonb and the numbers that JSON holds exactly get their JSON type.  Everything else
 * becomes a string, because to_jsonb() would hide some differences and fail on some values.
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
			/* NaN and Infinity are not JSON numbers, and jsonb would turn -0 into 0. */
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

/*-------------------------------------------------------------------------
 * text.h
 *	  Write and read the text forms of names, numbers and arrays.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_TEXT_H
#define TANDEM_TEXT_H

#include "lib/stringinfo.h"
#include "nodes/pg_list.h"

/* Names and values in SQL */
extern char *sql_name(const char *name);
extern char *sql_qualified_name(const char *schema, const char *name);
extern char *canonical_name(const char *schema, const char *name);
extern char *sql_literal(const char *value);

/* Single values */
#define bool_text(value) ((value) ? "true" : "false")
extern char *int_text(int64 value);
extern int64 text_to_int(const char *text);
extern char *lsn_text(uint64 lsn);
extern uint64 text_to_lsn(const char *text);
extern char *sqlstate_text(int sqlstate);
extern char *size_text(int64 bytes);
extern char *hex_text(const void *bytes, Size size);
extern void *hex_to_bytes(const char *text, Size *size);
extern char *sanitize_text(const char *text);

/* Lists of strings */
extern char *join_text(const List *strings, const char *separator);
extern bool list_has_text(const List *strings, const char *string);
extern bool text_lists_equal(const List *a, const List *b);

/* Array literals */
extern void array_append_text(StringInfo array, const char *element);
extern char *array_finish(StringInfo array);
extern char *array_of_texts(const List *strings);
extern char *array_of_oids(const List *oids);
extern List *array_parse(const char *array);

#endif /* TANDEM_TEXT_H */

/*-------------------------------------------------------------------------
 * sql_text.h
 *	  Work on SQL that a server has printed.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_SCHEMA_SQL_TEXT_H
#define TANDEM_SCHEMA_SQL_TEXT_H

#include "nodes/pg_list.h"

extern char *sql_quote_name(const char *name);
extern char *sql_reduce_quotes(const char *sql);
extern const char *sql_find_keyword(const char *sql, const char *keyword);
extern char *sql_replace(const char *sql, const char *old, const char *new, bool only_first);
extern char *sql_normal_form(const char *sql);
extern char *sql_exact_form(const char *sql);
extern char *sql_extract_expressions(const char *sql, List **expressions);

#endif /* TANDEM_SCHEMA_SQL_TEXT_H */

/*-------------------------------------------------------------------------
 * call.h
 *	  Help for SQL-callable functions: arguments, result rows, and steps that may fail.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_CALL_H
#define TANDEM_CALL_H

#include "fmgr.h"
#include "nodes/pg_list.h"

/*
 * These take the argument's position and its name.  Bad input raises an error that has the
 * name.
 */
extern void arg_require(FunctionCallInfo fcinfo, int n, const char *name);
extern char *arg_text(FunctionCallInfo fcinfo, int n, const char *name);
extern char *arg_text_or_null(FunctionCallInfo fcinfo, int n);
extern bool arg_bool(FunctionCallInfo fcinfo, int n, const char *name);
extern int arg_int(FunctionCallInfo fcinfo, int n, const char *name, int min, int max);
extern int arg_workers(FunctionCallInfo fcinfo, int n);
extern int arg_word(FunctionCallInfo fcinfo, int n, const char *name, const char *const *words);
extern List *arg_text_list(FunctionCallInfo fcinfo, int n, const char *name);
extern int64 arg_size(FunctionCallInfo fcinfo, int n, const char *name, int64 min, int64 max);
extern int64 arg_milliseconds(FunctionCallInfo fcinfo, int n, const char *name);

extern int word_index(const char *word, const char *const *words);

/* A set-returning function calls the first once, and then the second for each row. */
extern void srf_begin(FunctionCallInfo fcinfo);
extern void srf_add_row(FunctionCallInfo fcinfo, char **values);

extern ErrorData *catch_in_subtransaction(void (*function)(void *arg), void *arg,
										  MemoryContext work);
extern ErrorData *call_in_subtransaction(void (*function)(void *arg), void *arg,
										 MemoryContext work);

#endif /* TANDEM_CALL_H */

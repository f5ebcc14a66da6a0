/*-------------------------------------------------------------------------
 * expression.h
 *	  A user's SQL expression, once the source has checked it.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_ROUTE_EXPRESSION_H
#define TANDEM_ROUTE_EXPRESSION_H

#include "node/table.h"

/* Another table that an expression reads. */
typedef struct ExpressionInput
{
	char *table_name;
	List *columns; /* names of the columns that it reads there */
} ExpressionInput;

/* An expression of the row "r", and what the source has found out about it. */
typedef struct Expression
{
	char *sql;	   /* as the source prints it, in parentheses */
	List *reads;   /* names of the columns of "r" that it reads */
	bool row_only; /* does it depend on those columns alone? */
	bool is_volatile;
	bool whole_row;		   /* does it use "r" as a whole? */
	bool ignores_settings; /* is its value the same under any session's settings? */
	List *inputs;		   /* ExpressionInput */
} Expression;

extern Expression *expression_check(Remote *source, const TableInfo *table, const char *what,
									const char *before, const char *text, const char *after);
extern List *expression_add_inputs(List *inputs, const Expression *expression);

#endif /* TANDEM_ROUTE_EXPRESSION_H */

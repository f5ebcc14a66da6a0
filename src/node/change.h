/*-------------------------------------------------------------------------
 * change.h
 *	  A change to a row, as a source reports it.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_CHANGE_H
#define TANDEM_CHANGE_H

#include "access/xlogdefs.h"
#include "libpq-fe.h"
#include "nodes/pg_list.h"

/* A source table as it was when a change was made. */
typedef struct ChangeTable
{
	Oid oid;
	char *schema;
	char *relname;
	char *name; /* as format('%I.%I') gives it */
	bool full_identity;
	int ncolumns;
	char **columns;
	bool *in_identity;

	/* As they are now. */
	List *self_and_ancestors; /* its name, and those of its ancestors */
	List *checks;			  /* the definitions of what could refuse a row */

	/* The last transaction in which the source described the table so. */
	TransactionId described_in;
} ChangeTable;

#define VALUE_NULL (-1)
#define VALUE_ABSENT (-2) /* unchanged and out of line, or not part of the identity */

typedef struct RowValue
{
	const char *text; /* NULL unless it has one */
	int length;
} RowValue;

#define value_is_known(value) ((value).length != VALUE_ABSENT)
#define values_are_equal(a, b) \
	((a).length == (b).length && ((a).length < 0 || memcmp((a).text, (b).text, (a).length) == 0))

typedef enum ChangeKind
{
	CHANGE_INSERT,
	CHANGE_UPDATE,
	CHANGE_DELETE,
	CHANGE_TRUNCATE
} ChangeKind;

typedef struct Change
{
	ChangeKind kind;

	/* Make it so: an insert replaces a row that is there, and a delete may find none. */
	bool lenient;

	int ntables; /* one, but for a truncate */
	const ChangeTable **tables;

	/* An update that leaves the identity alone has one array for both. */
	RowValue *old_row;
	RowValue *new_row;

	XLogRecPtr lsn;
} Change;

/* The position of a column that the changes of a table do not have. */
#define NOT_SENT (-1)

extern int change_column_position(const ChangeTable *table, const char *column);
extern bool change_identity_covers(const ChangeTable *table, List *columns);
extern Change *change_make(ChangeKind kind, const ChangeTable **table, RowValue *old_row, RowValue *new_row, XLogRecPtr lsn);

/* It points into the result. */
extern RowValue row_value_at(const PGresult *result, int row, int column);

#endif /* TANDEM_CHANGE_H */

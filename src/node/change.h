/*-------------------------------------------------------------------------
 * change.h
 *	  A change to a row, as a source reports it.
 *
 * A stream decodes changes, routers filter and rewrite them, and an applier writes them to a
 * target.  The types are here because all three use them.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_CHANGE_H
#define TANDEM_CHANGE_H

#include "access/xlogdefs.h"
#include "libpq-fe.h"
#include "nodes/pg_list.h"

/* A source table as it was when a change was made.  "The identity" is its replica identity. */
typedef struct ChangeTable
{
	Oid oid;
	char *schema;
	char *relname;
	char *name;			/* as format('%I.%I') gives it */
	bool full_identity; /* does it have REPLICA IDENTITY FULL? */
	int ncolumns;
	char **columns;	   /* the names of the columns that changes have, in their order */
	bool *in_identity; /* for each of them, whether it is part of the identity */
	Oid *types;		   /* its type and that one's modifier; only a decoder sets these two */
	int32 *modifiers;

	/* These come from the source's system catalogs, so they may be newer than the change. */
	List *self_and_ancestors; /* its name, and those of its ancestors */
	List *tree_oids;		  /* their OIDs; NIL if a router has made this description */
	List *checks;			  /* what could refuse a row; see TABLE_CHECKS_SQL */
	char *live_columns;		  /* for each attnum a "t", or an "f" if the column has been dropped */
	int64 columns_version;	  /* changes whenever a column is added, dropped or altered */

	/* The last transaction in which the source sent this description of the table. */
	TransactionId described_in;
} ChangeTable;

/* A RowValue that has no text has one of these for its length. */
#define VALUE_NULL (-1)
#define VALUE_ABSENT (-2) /* unchanged and out of line, or not part of the identity */

/* One column's value in a change.  A row is an array of these, in the order of its ChangeTable. */
typedef struct RowValue
{
	const char *text; /* NULL if the value is null or absent */
	int length;
} RowValue;

#define value_is_known(value) ((value).length != VALUE_ABSENT)
#define values_are_equal(a, b) \
	((a).length == (b).length && ((a).length < 0 || memcmp((a).text, (b).text, (a).length) == 0))

/* The prefix of the logical decoding message by which somebody waits for a stream. */
#define MARKER_PREFIX "pg_tandem"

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

	/*
	 * Is only the outcome wanted?  Then it is no collision if an insert finds a row, which it
	 * replaces, or if a delete finds none.
	 */
	bool lenient;

	int ntables; /* only a truncate may have more than one */
	const ChangeTable **tables;

	/* An update that leaves the identity alone has the same array for both of these. */
	RowValue *old_row;
	RowValue *new_row;

	XLogRecPtr lsn; /* where the change is in the source's WAL */
} Change;

/* The position of a column that the changes of a table do not have. */
#define NOT_SENT (-1)

extern int change_column_position(const ChangeTable *table, const char *column);
extern bool change_identity_covers(const ChangeTable *table, List *columns);
extern Change *change_make(ChangeKind kind, const ChangeTable **table, RowValue *old_row,
						   RowValue *new_row, XLogRecPtr lsn);
extern RowValue row_value_at(const PGresult *result, int row, int column);

#endif /* TANDEM_CHANGE_H */

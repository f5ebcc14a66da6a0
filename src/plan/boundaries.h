/*-------------------------------------------------------------------------
 * boundaries.h
 *	  Keys that cut a table into runs of rows, and the predicates between them.
 *
 * A key is an array with a value for each column of a KeyOrder: text as a
 * pinned connection prints it, or NULL.  Lists of keys are strictly ascending.
 * Only the functions that read or write stored keys use a local transaction,
 * and in a background worker they make their own.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_BOUNDARIES_H
#define TANDEM_BOUNDARIES_H

#include "node/table.h"

#define DEFAULT_BOUNDARY_KEYS 63
#define MAX_BOUNDARY_KEYS 10000

/* In the order of the B-tree strategy numbers. */
typedef enum KeyComparison
{
	KEY_LESS,
	KEY_LESS_EQUAL,
	KEY_EQUAL,
	KEY_GREATER_EQUAL,
	KEY_GREATER,
	KEY_COMPARISONS
} KeyComparison;

typedef struct OrderColumn
{
	char *name;
	char *sql;						  /* the column, as an operand */
	char *type;						  /* under any domains, without a modifier */
	char *collation;				  /* to be spelled out, or NULL */
	char *operators[KEY_COMPARISONS]; /* those of the type's default order */
	bool is_integer;
	bool is_composite;

	/* Clear this if the predicates are also for a table that allows nulls. */
	bool not_null;
} OrderColumn;

/* An order of a table's rows: ascending by each column, nulls last. */
typedef struct KeyOrder
{
	const TableInfo *table;
	int ncolumns;
	OrderColumn columns[INDEX_MAX_KEYS];
} KeyOrder;

typedef enum KeyStyle
{
	/*
	 * Every name is quoted and every collation stated, so the text means the
	 * same on a second server, if its types and collations of those names sort
	 * alike.  That is for the caller to check, "default" above all.
	 */
	KEYS_PORTABLE,
	KEYS_READABLE /* only what this server needs */
} KeyStyle;

/* key_order.c.  "columns" holds names; NIL means the table's key. */
extern KeyOrder *key_order_make(Remote *remote, const TableInfo *table, List *columns, KeyStyle style);
extern char *key_order_names_text(const KeyOrder *order);
extern char *key_array_text(const KeyOrder *order, char *const *key);

/* Without asking the node.  Such an order serves to sample and to store keys, but not for predicates. */
extern KeyOrder *key_order_from_names(const TableInfo *table, List *columns);

/*
 * key_range.c.  The condition for low <= row < high, where a NULL key leaves
 * that end open.  It may be joined to others by AND as it is.
 */
extern char *key_range_predicate(const KeyOrder *order, char *const *low, char *const *high);
extern char *key_value_sql(const OrderColumn *column, const char *value);

/*
 * key_sample.c.  Up to "count" keys that cut the rows which the table's
 * predicate selects into equal runs; fewer where rows are few or equal.  The
 * remote transaction, and the lock on the table, are the caller's.
 */
extern List *boundaries_sample(Remote *remote, const KeyOrder *order, int count);

/* A table that was measured as small is not sampled: one query, which the caller runs, sorts all of it. */
extern bool boundaries_table_is_small(const TableInfo *table);
extern char *boundaries_exact_sql(const KeyOrder *order, int count);
extern List *boundaries_from_result(const KeyOrder *order, const PGresult *result);

/*
 * boundaries.c: the calling role's stored keys, one set for a node and table.
 * None of these waits for another transaction.
 *
 * boundaries_load() needs a remote transaction.  It gives NIL unless the keys
 * are on the same columns, and still valid and ascending on that connection.
 */
extern List *boundaries_stored_columns(const char *node, const TableInfo *table, int *wanted);
extern List *boundaries_load(Remote *remote, const KeyOrder *order);
extern bool boundaries_save(const char *node, const KeyOrder *order, List *keys, int wanted);

#endif /* TANDEM_BOUNDARIES_H */

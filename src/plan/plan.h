/*-------------------------------------------------------------------------
 * plan.h
 *	  Divide the work on a node's tables among workers, by pages or by keys.
 *
 * The planner cuts tables into pieces and orders them, so that all workers finish at about the same
 * time.  A piece is a whole table, or a segment of one, which is a range of its ctids.  A bucket is
 * a series of pieces that one worker takes together.
 *
 * Ranges of ctids only make sense on one server.  Boundary keys cut a table by the values of its
 * columns instead, into runs: ranges of keys that have about the same number of rows.
 *
 *	plan.c				  turns tables into workloads, and pieces into ctid ranges
 *	schedule.c			  cuts workloads into pieces, and groups those into buckets
 *	simulation.c		  predicts when each piece would run
 *	explain.c			  describes a schedule as text
 *	plan_commands.c		  tandem.simulate(), plan() and explain_plan()
 *
 *	key_order.c			  finds out how a node sorts a table by some of its columns
 *	key_sample.c		  chooses boundary keys from a sample of a table
 *	key_range.c			  writes the condition for the rows between two keys
 *	key_cuts.c			  cuts the tables of a node that cannot read a range of pages
 *	boundaries.c		  stores boundary keys, and loads those that are still valid
 *	boundary_commands.c	  tandem.create_boundaries() and predicates()
 *
 *	catalog.c			  the tables that hold durations and boundary keys
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_PLAN_H
#define TANDEM_PLAN_H

#include "node/table.h"

/*
 * Plans
 */

/* A whole table, or a range of its rows. */
typedef struct TablePiece
{
	int table;	  /* index into the list that was planned */
	int bucket;	  /* from 1; an idle worker takes the next bucket */
	int segment;  /* its number among its table's pieces, from 1 */
	int segments; /* how many pieces its table has */
	double share; /* its part of the table's rows, between 0 and 1 */
	double from;  /* where that part begins and ends */
	double to;
	char *predicate; /* on ctid, or on the key; NULL for a whole table */
} TablePiece;

typedef struct PlanOptions
{
	int workers;
	bool build_indexes;		  /* does each table's work include its indexes? */
	const char *history_node; /* the node whose measured durations replace sizes, or NULL */
	List *key_cuts;			  /* from key_cuts_choose(); NIL to cut all tables by ctid */
} PlanOptions;

/* plan.c */
extern List *plan_tables(List *tables, const PlanOptions *options);

/* catalog.c */
extern void durations_save(const char *node, const char *table_name, double seconds);

/*
 * Boundary keys
 *
 * A key is an array of strings, with one for each column of a KeyOrder.  Each is the value's text
 * as a connection with our pinned settings prints it, or NULL.  Lists of keys are strictly
 * ascending.
 */

/* A heap counts as being in key order if pg_stats.correlation is above this. */
#define MIN_CORRELATION "0.95"

#define DEFAULT_BOUNDARY_KEYS 63
#define MAX_BOUNDARY_KEYS 10000

/* The comparison operators, in the order of the B-tree strategy numbers. */
typedef enum KeyComparison
{
	KEY_LESS,
	KEY_LESS_EQUAL,
	KEY_EQUAL,
	KEY_GREATER_EQUAL,
	KEY_GREATER,
	KEY_COMPARISONS /* how many there are */
} KeyComparison;

/* A column of a KeyOrder, with the SQL that is needed to compare it with a value. */
typedef struct OrderColumn
{
	char *name;
	char *sql;						  /* the column, as an operand */
	char *type;						  /* its base type under any domains, without a typmod */
	char *collation;				  /* for a COLLATE clause, or NULL if none is needed */
	char *operators[KEY_COMPARISONS]; /* those of the type's default B-tree operator class */
	bool is_integer;
	bool is_composite;

	/* The caller must clear this if the predicates are also for a table that allows nulls. */
	bool not_null;
} OrderColumn;

/* An order of a table's rows: ascending by each column, with nulls last. */
typedef struct KeyOrder
{
	const TableInfo *table;
	int ncolumns;
	OrderColumn columns[INDEX_MAX_KEYS];
} KeyOrder;

/* Where a table of a node without ranges of pages may be cut.  Without keys, it stays whole. */
typedef struct KeyCuts
{
	KeyOrder *order;
	List *keys;
} KeyCuts;

/* How the predicates of a KeyOrder are written. */
typedef enum KeyStyle
{
	/*
	 * Every name is quoted and every collation is stated.  The text then means the same on a second
	 * server, provided that its types and collations of those names sort alike.  The caller must
	 * check that, above all for the collation "default".
	 */
	KEYS_PORTABLE,

	/* The text has only the quotes and collations that this server needs. */
	KEYS_READABLE
} KeyStyle;

/* key_order.c */
extern KeyOrder *key_order_make(Remote *remote, const TableInfo *table, List *columns,
								KeyStyle style);
extern KeyOrder *key_order_from_names(const TableInfo *table, List *columns);

/* key_range.c */
extern char *key_range_predicate(const KeyOrder *order, char *const *low, char *const *high);
extern char *key_value_sql(const OrderColumn *column, const char *value);

/* key_sample.c */
extern List *boundaries_sample(Remote *remote, const KeyOrder *order, int count);
extern bool boundaries_table_is_small(const TableInfo *table);
extern char *boundaries_exact_sql(const KeyOrder *order, int count);
extern List *boundaries_from_result(const KeyOrder *order, const PGresult *result);

/* key_cuts.c */
extern KeyCuts *key_cuts_find(Remote *remote, const TableInfo *table, int ranges);
extern char *key_cuts_predicate(const KeyCuts *cuts, double from, double to);
extern List *key_cuts_choose(Remote *remote, List *tables, int workers);
extern const char *range_settings_sql(const Remote *remote, const char *range);

/* boundaries.c */
extern List *boundaries_stored_columns(const char *node, const TableInfo *table, int *wanted);
extern List *boundaries_load(Remote *remote, const KeyOrder *order);

/* catalog.c */
extern bool boundaries_save(const char *node, const KeyOrder *order, List *keys, int wanted);

#endif /* TANDEM_PLAN_H */

/*-------------------------------------------------------------------------
 * follow.h
 *	  Carry the source's schema changes to a destination.
 *
 * Nothing is installed on the source, so we never see a statement.  We see that its system catalogs
 * have changed, and only as they are now, while the destination may be anywhere in the past.  So a
 * destination records on its target what it has been given, and a "pass" makes up the difference.
 *
 * An "in-order pass" runs between two batches, and makes the changes that rows may need.  It runs
 * when the destination has applied all that preceded the changes, or earlier if a row needs it.  In
 * that case older rows are still to come, and are translated to the new shape.  Whatever else has
 * changed is left to "background passes", which run beside the batches.
 *
 * Terms:
 *
 *	version		a hash that changes with the definitions of one table.  Under InvalidOid, there is
 *				one for all objects that belong to no table.
 *	look		the versions of all tables at one moment
 *	shape		a table's name and columns, as far as its changes depend on them
 *	window		the time in which a table's changes may be of an older shape than the target's
 *	settled		a table whose last change of definition the destination has passed
 *
 *	look.c				reads the versions
 *	shape.c				reads shapes, and says what a new one does to the rows
 *	column_map.c		translates changes of an older shape
 *	record.c			stores shapes and past definitions in tandem_meta
 *	follower.c			what all passes use, and the first record of a destination
 *	subset.c			chooses the tables that a pass reads
 *	in_order.c			an in-order pass
 *	in_order_commit.c	records what that has done
 *	background.c		a background pass
 *	lookup_index.c		keeps rows easy to find while their key is being replaced
 *	follow_catalog.c	the settings, and the rows of tandem.schema_changes
 *
 * schema/carry.h describes how the statements are planned.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_FOLLOW_FOLLOW_H
#define TANDEM_STREAM_FOLLOW_FOLLOW_H

#include "stream/common/common.h"

typedef struct TableVersion
{
	Oid oid;
	Oid filenode;  /* not a part of the version, since TRUNCATE changes it */
	int64 version; /* never zero */
} TableVersion;

/* A look is one piece of memory, so that it is easy to copy and to free. */
typedef struct Look
{
	Size size;
	XLogRecPtr lsn; /* it shows all that had been committed before this */

	/* It shows the transactions before xmax, but for the "running" ones, which follow "tables". */
	TransactionId xmax;
	int nrunning;

	int ntables;
	TableVersion tables[FLEXIBLE_ARRAY_MEMBER]; /* sorted by OID */
} Look;

/* The signs that a look may be worth taking. */
typedef enum LookHint
{
	HINT_COMMITS,  /* a transaction has ended on the source's server */
	HINT_TABLES,   /* a table has been created, renamed or dropped, or has gained a column */
	HINT_ACTIVITY, /* DDL has run in the last seconds, if only on temporary tables */
	NUM_LOOK_HINTS
} LookHint;

/* What may have happened to a column in its table's window.  The letters are stored. */
typedef enum ColumnHistory
{
	COLUMN_UNCHANGED = 'u',
	COLUMN_ALTERED = 'c', /* it was always there, but perhaps under another name */
	COLUMN_ADDED = 'a',
	COLUMN_DROPPED = 'd' /* and perhaps added before that */
} ColumnHistory;

typedef struct ShapeColumn
{
	char *name;		 /* NULL if it has been dropped */
	bool is_sent;	 /* do the table's changes have it? */
	char generation; /* pg_attribute.attgenerated, or a space */
	int64 xmin;		 /* of its row in pg_attribute */
	Oid type;
	int32 modifier;
	Oid base_type;		 /* the type under a domain */
	Oid default_oid;	 /* of its row in pg_attrdef, which any change of its type replaces */
	char *missing_value; /* see pg_attribute.attmissingval; or NULL */
	ColumnHistory history;
} ShapeColumn;

/* What a destination records of one of the source's tables, or under InvalidOid of all the rest. */
typedef struct Shape
{
	Oid oid;
	int64 version;		   /* the last that a pass has looked at */
	int64 applied;		   /* the last that the target has been given; zero if none */
	bool is_held;		   /* has a statement failed, so that the pass is to be repeated? */
	XLogRecPtr owed_since; /* if valid, changes from here on are left to the background */

	/* Its window lasts up to this LSN. */
	XLogRecPtr until;
	bool was_loosened; /* may it have rows in the window that the target refuses? */

	/*
	 * The rest is as of "applied".  Under InvalidOid, "schema" and "relname" have the Follower's
	 * lineage and settings.
	 */
	char *schema;
	char *relname;
	Oid filenode; /* invalid if it is partitioned */
	bool unlogged;
	int64 links;  /* changes whenever it gets other parents */
	int ncolumns; /* with the dropped ones, so that a column's attnum is its position from 1 */
	ShapeColumn *columns;
} Shape;

/* How the changes of one ChangeTable become changes of a table's applied shape. */
typedef struct ColumnMap
{
	const ChangeTable *table; /* describes the translated changes */
	int *positions;			  /* of each of its columns in the original, or NOT_SENT */
	RowValue *missing;		  /* the value of each that is not sent */
} ColumnMap;

/* A row of tandem.schema_changes. */
typedef struct SchemaChange
{
	const char *object;
	const char *statement; /* may be NULL */
	const char *method;
	const char *status;
	int sqlstate; /* zero if there is no error */
	const char *error;
	Oid table;			  /* on the source, or InvalidOid */
	TimestampTz tried_at; /* for a failure, when the pass began; else zero */
} SchemaChange;

/* One destination, and two connections through which a process follows it. */
typedef struct Follower
{
	Stream *stream;
	DestinationRow *destination;
	char *settings; /* changes with whatever else decides what the target is to get */
	char *lineage;	/* changes if the source's OIDs may have another meaning */
	Remote *source;
	Remote *target;	  /* a writer's */
	Routing *routing; /* NULL to have it loaded */

	/*
	 * Unless NULL, this is called before statements lock some of the target's tables, with their
	 * OIDs.  It is to end a SlowChange that keeps one of them locked.
	 */
	void (*before_locking)(struct Follower *follower, List *tables);

	/* Likewise, when a SlowChange begins on a relation, and with InvalidOid when it has ended. */
	void (*on_slow_change)(struct Follower *follower, Oid relation);

	/* Likewise, whenever the oldest owed_since among the shapes is known anew. */
	void (*on_owed)(struct Follower *follower, XLogRecPtr since);
} Follower;

/* An in-order pass.  The caller sets the first fields, and zeroes the rest. */
typedef struct InOrderPass
{
	XLogRecPtr position;	/* the destination has applied all that was committed before this */
	XLogRecPtr carried_lsn; /* and has been given all shapes from before this, if it is valid */
	const Look *passed;		/* a look from before "position", or NULL */
	const char *snapshot;	/* a job's, which is at "position"; NULL for the present */
	bool after_refusal;		/* has the target refused a batch? */

	bool is_outdated; /* has an earlier pass seen more than "snapshot"?  Then nothing is done. */
	bool has_altered; /* has a table of the target been altered, or been left to a load? */
	List *failures;	  /* a SchemaChange for each that could not be made */
} InOrderPass;

/* look.c */
extern Look *look_take(Remote *source);
extern int64 look_hint(Remote *source, LookHint hint);
extern Look *look_copy(const Look *look, MemoryContext context);
extern const TableVersion *look_find(const Look *look, Oid table);
extern int64 look_version(const Look *look, Oid table);
extern bool look_shows(const Look *look, TransactionId xid);
extern bool looks_are_equal(const Look *a, const Look *b);

/* shape.c.  Lists of shapes are sorted by OID. */
extern Shape *shape_find(List *shapes, Oid table);
extern char *shape_name(const Shape *shape);
extern int64 shape_columns_version(const Shape *shape);

/* column_map.c */
extern bool shape_fits_exactly(const Shape *shape, const ChangeTable *table);
extern bool shape_may_be_mistaken(const Shape *shape, const ChangeTable *table);
extern ColumnMap *column_map_create(const Shape *shape, const ChangeTable *table, bool in_window);
extern ColumnMap *column_map_create_by_name(const Shape *shape, const ChangeTable *table);
extern const Change *column_map_translate(const ColumnMap *map, const Change *change);

/* record.c */
extern List *record_read_shapes(Remote *target, const char *token);
extern void record_filenodes(Remote *target, const char *token, List *shapes);
extern void record_lock(Remote *target);
extern void record_unlock(Remote *target);

/* follower.c */
extern Follower *follower_create(int64 destination_id, Remote *source, Remote *target);
extern bool follower_keeps_premises(const Follower *follower, List *shapes);
extern bool follower_lacks_changes(const Follower *follower, List *shapes, const Look *look);
extern void follower_record_tables(Follower *follower, List *tables);
extern char *shapes_history(List *shapes);
extern void follower_record_history(Remote *target, const char *token, const char *history);
extern void follower_locate_objects(Remote *target, const char *token);
extern void follow_raise_failure(const SchemaChange *failure) __attribute__((noreturn));
extern XLogRecPtr shapes_oldest_owed(List *shapes);

/* in_order.c */
extern void follow_in_order(Follower *follower, InOrderPass *pass);

/* background.c */
extern void follow_in_background(Follower *follower);

/* lookup_index.c */
extern char *lookup_index_sql(Remote *target, const char *token, const Shape *shape,
							  const ChangeTable *table);
extern void lookup_index_create(Follower *follower, Oid table, char *sql, XLogRecPtr carried_lsn);

/* follow_catalog.c */
extern char *follow_read_settings(int64 destination_id);
extern void schema_changes_add_resync(int64 destination_id, const TableState *table);
extern void schema_changes_finish_resyncs(int64 destination_id, List *oids);
extern SchemaChange *schema_changes_find_failure(int64 stream_id, const char *target,
												 bool in_background, TimestampTz since,
												 char **failed_target);

#endif /* TANDEM_STREAM_FOLLOW_FOLLOW_H */

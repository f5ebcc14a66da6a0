/*-------------------------------------------------------------------------
 * schema.h
 *	  Find the definitions in which two nodes differ, and the statements that repair them.
 *
 * Each node's system catalogs are read into objects.  An object is a set of properties, most of
 * which are pieces of SQL as the node prints them.  The two sets are matched, and the properties of
 * each pair are compared.  A plan then says how to get from the target's objects to the source's.
 *
 * Terms:
 *
 *	  part      an object that exists only within another, its parent: a column, an index, a trigger
 *	  origin    what an object inherits from: a table's parent table, or the column, check, key,
 *	            index or trigger of that table which stands behind one of the child's
 *	  heir      the reverse of an origin
 *	  link      the tie of a partition or an inheritance child to its parent table
 *	  ignored   outside the scope of the call, and so neither compared nor changed
 *	  optional  an object of the source that the target may lack, as a copy would leave it out
 *
 * Reading a node:
 *
 *	  object.c          objects, their kinds and their properties
 *	  queries_*.c       the queries on the system catalogs
 *	  read.c            runs those, and builds the objects
 *	  dependencies.c    ties the objects to one another
 *	  sql_text.c        understands just enough of printed SQL
 *	  acl.c             parses access control lists
 *
 * Finding the differences:
 *
 *	  diff.c            schema_diff(), which calls the rest in order
 *	  match.c           pairs the objects, by name or by OID
 *	  scope.c           decides what is ignored and what is optional
 *	  implied.c         removes the differences that routers, streams and versions imply
 *	  properties.c      compares a pair
 *	  reparse.c         has a node parse the SQL that is printed differently
 *	  positions.c       compares the positions of sequences
 *	  describe.c        turns the outcome into rows for users
 *
 * Repairing them:
 *
 *	  plan*.c           write the statements; see plan.h
 *	  repair.c          runs those in one transaction, or writes a script
 *	  commands.c        tandem.compare_schema() and tandem.repair_schema()
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_SCHEMA_SCHEMA_H
#define TANDEM_SCHEMA_SCHEMA_H

#include "node/remote.h"

/* What is compared, and how. */
typedef struct SchemaOptions
{
	/*
	 * Patterns, as for tables_select().  If "tables" is NIL, the scope is the whole database less
	 * the excluded tables.  Otherwise it is those tables, their ancestors, and all but tables
	 * that they need.
	 */
	List *tables;
	List *exclude;
	bool missing_ok; /* may a pattern match no table on either node? */

	bool owners; /* do owners, grants and default privileges count? */

	/*
	 * Is the target an earlier state of the source, with the same OIDs?  Objects are then matched
	 * by OID and attnum, so that one which was renamed is changed, and not missing and extra.
	 */
	bool by_oid;

	/* The routing to the target, if the caller has loaded it; else NULL. */
	struct Routing *routing;

	bool without_positions; /* are the positions of sequences left unread? */
	bool unsent_columns;	/* must the target have the columns that it is not sent? */
	bool for_stream;		/* does the target count as a destination, even if it is none yet? */
} SchemaOptions;

/* The objects of both nodes, matched and compared. */
typedef struct SchemaDiff SchemaDiff;

typedef enum DifferenceKind
{
	DIFFERENCE_MISSING,	  /* only the source has the object */
	DIFFERENCE_EXTRA,	  /* only the target has it */
	DIFFERENCE_CHANGED,	  /* the two define it differently */
	DIFFERENCE_BEHIND,	  /* the target's sequence would give values that the source's has given */
	DIFFERENCE_UNREADABLE /* it could not be read on one of the nodes */
} DifferenceKind;

/* The words for users, by DifferenceKind. */
extern const char *const difference_kind_words[];

/* A row of tandem.compare_schema().  The parts of a missing or extra object have none. */
typedef struct SchemaDifference
{
	DifferenceKind kind;
	char *object_type;		 /* such as "table", "index" or "grant" */
	char *object;			 /* qualified and quoted */
	char *source_definition; /* NULL if the node lacks the object */
	char *target_definition;
	bool is_plain_index; /* is it an index that enforces nothing? */
} SchemaDifference;

/* Which of the target's extra objects a repair drops. */
typedef enum DropPolicy
{
	DROP_NO_EXTRAS,
	DROP_EXTRA_PARTS, /* the parts and children of tables that the source has too, and grants */
	DROP_ALL_EXTRAS
} DropPolicy;

typedef struct PlanSchemaOptions
{
	DropPolicy drop;

	/*
	 * Is this for a copy?  The tables in the scope must then have been emptied when the statements
	 * run, and any of them may be dropped and created again.  A missing object that is not a part
	 * is created only if another statement needs it.  The source's sequences are not set, and its
	 * materialized views are not refreshed.
	 */
	bool for_copy;

	/* Is an enum that gains a label replaced, so that the plan has no label_steps? */
	bool replace_enums;
} PlanSchemaOptions;

/* One statement of a plan. */
typedef struct SchemaStep
{
	char *sql;			  /* without a semicolon */
	char *object;		  /* what it is for, such as "index public.a_idx" */
	const char *failure;  /* if it only checks the rows, what it means when it fails; else NULL */
	bool restores_own;	  /* is it for an object that the source does not define? */
	bool is_refresh;	  /* does it run a materialized view's query? */
	bool calls_functions; /* might it run a user's function on the rows? */
} SchemaStep;

/*
 * The statements that give a target the source's definitions.  They are to be run in the order of
 * the lists, by a writer, with the settings that schema_steps_sql() gives them.
 */
typedef struct SchemaPlan
{
	/*
	 * These add enum labels that later steps may use, and must be committed before those.  They can
	 * be repeated.
	 */
	List *label_steps;

	List *steps; /* for one transaction */

	/* These move sequences forward.  No rollback undoes them, so they come last. */
	List *position_steps;

	List *dropped_tables; /* a TableInfo, with its OID and names, for each that is gone for good */
	List *locked_tables;  /* the OIDs of the target's relations that the steps alter or drop */
	int64 locks;		  /* about how many locks the steps take */
	List *warnings;		  /* a Finding for each difference that the plan has to leave */
} SchemaPlan;

/* commands.c: this is called once tandem.repair_schema() has committed its statements. */
extern void (*schema_repaired_hook)(Remote *source, Remote *target);

/* diff.c */
extern SchemaDiff *schema_diff(Remote *source, Remote *target, const SchemaOptions *options);

/* describe.c */
extern List *schema_differences(const SchemaDiff *diff);

/* plan.c */
extern SchemaPlan *schema_plan(SchemaDiff *diff, const PlanSchemaOptions *options);

/* repair.c */
extern List *schema_steps_sql(const Remote *target, List *steps);

#endif /* TANDEM_SCHEMA_SCHEMA_H */

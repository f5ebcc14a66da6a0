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
 *	  steps.c           runs some of them, each under the settings that it needs
 *	  commands.c        tandem.compare_schema() and tandem.repair_schema()
 *
 * Carrying only what has changed on the source, for a stream:
 *
 *	  past.c, carry*.c  see carry.h
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_SCHEMA_SCHEMA_H
#define TANDEM_SCHEMA_SCHEMA_H

#include "catalog/objectaddress.h"

#include "node/remote.h"

/* The schema of a target in which tables are kept for a while after the source has dropped them. */
#define DROPPED_SCHEMA "tandem_dropped"

/* What is remembered of one of the source's objects and its parts.  See past.c. */
typedef struct PastRecord
{
	Oid catalog; /* these two are the object's address on the source */
	Oid oid;
	char *objects; /* an array of texts */
	char *name;	   /* if it is a relation, an array of its schema and its name; else NULL */
} PastRecord;

/* The source's objects as a target has been given them. */
typedef struct SchemaPast
{
	List *records;		  /* PastRecord */
	bool has_source_oids; /* false if the source has been restored or upgraded since */

	/* Is it the user who changes the target's tables? */
	bool is_followed_by_hand;
} SchemaPast;

/* Some of a node's tables, views, sequences and composite types, by sorted OIDs from pg_class. */
typedef struct NodeSubset
{
	List *relations; /* with all relations that these need, or that any other kind of object does */
	List *focus;	 /* those of them whose dependents are among them too */
} NodeSubset;

/* A relation of either node is in the subset if one that it might be matched with is. */
typedef struct SchemaSubset
{
	NodeSubset source;
	NodeSubset target;
} SchemaSubset;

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

	/* If this is set, the comparison is for schema_carry() or schema_past_changes(). */
	const SchemaPast *past;

	/* Unless NULL, no other relation is read, and "past" must have no record of one. */
	const SchemaSubset *subset;

	/* The routing to the target, if the caller has loaded it; else NULL. */
	struct Routing *routing;

	bool without_positions;	 /* are the positions of sequences left unread? */
	bool unsent_columns;	 /* must the target have the columns that it is not sent? */
	bool new_unsent_columns; /* or only those of them that the past lacks? */
	bool for_stream;		 /* does the target count as a destination, even if it is none yet? */
} SchemaOptions;

struct SchemaObject;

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

	/* Unless NULL, this returns the statement to use in place of DROP TABLE for a table's rows. */
	char *(*drop_table_sql)(const struct SchemaObject *table, const char *keep_for);
	const char *keep_for;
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

	/* These are set only in a plan of schema_carry(), and are zero for the target's own objects. */
	ObjectAddress subject; /* the address that its object has or had on the source */
	Oid table;			   /* likewise for the table that this belongs to, if any */

	ObjectAddress altered; /* the target's object that it is for, or for a part of; or zero */
} SchemaStep;

/* Why a step has failed, or cannot be taken. */
typedef struct StepFailure
{
	const SchemaStep *step; /* its "sql" is NULL if no statement could be written */
	int sqlstate;
	const char *message;
	const char *detail; /* these two may be NULL */
	const char *hint;
	bool needs_consent; /* is it only waiting for the user to allow it? */
} StepFailure;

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

/*
 * What schema_carry() is to plan.  The lists of tables have sorted OIDs of the source, among which
 * InvalidOid stands for all objects that belong to no table.
 */
typedef struct CarryOptions
{
	/*
	 * Is the plan to have only what rows may need, and to run between two batches?  Otherwise it
	 * has the rest, and runs in the background.
	 */
	bool in_order;
	bool shapes_only;		/* is it only to tell whether the target has the tables' shapes? */
	const char *keep_for;	/* unless NULL, tables go to DROPPED_SCHEMA under this token */
	bool drops_early;		/* may those go before they are settled, as their names are needed? */
	bool trust_owners;		/* see carry_trust.c */
	const char *build_name; /* what an index is called while it is being built */

	const struct ApplyProgress *progress; /* tells which of the target's tables hold our rows */

	List *settled;	 /* the target has all rows that were written before their last change */
	List *filled;	 /* the target's rows are the source's, and not waiting for a load */
	List *shared;	 /* they also have other rows on the target */
	List *untouched; /* the plan must leave these alone */
	List *blocked;	 /* likewise for these objects, each a pointer to the "subject" of a step */

	/* The values of these are replaced later, so a conversion need not keep them. */
	List *resynced;
	List *nulled;  /* of those, the ones whose converted columns are set to null */
	List *emptied; /* and the ones that lose their rows */
} CarryOptions;

/* What a plan of schema_carry() does with one of the source's tables. */
typedef enum TableOutcome
{
	TABLE_CARRIED,	/* the target's table gets its present shape */
	TABLE_CREATED,	/* likewise, and it is empty */
	TABLE_HELD,		/* that has to wait */
	TABLE_LEFT_OUT, /* it is outside the scope, is withheld, or is for a load to deal with */
} TableOutcome;

typedef struct CarriedTable
{
	Oid oid;
	Oid target_oid; /* invalid if the target does not have it before the plan has run */
	TableOutcome outcome;
	bool is_mapped;		  /* has it another name on the target? */
	bool takes_name;	  /* is it left out, but given its present name? */
	List *hidden_columns; /* the attnums of those whose values the target must not learn */
} CarriedTable;

/* A query for the target.  If it returns a row after the plan has run, a table needs a resync. */
typedef struct ValueCheck
{
	Oid table;
	char *sql;
} ValueCheck;

/* A change that reads a whole table, and is made by itself after the plan has committed. */
typedef struct SlowChange
{
	char *shown_sql;
	Oid relation;	 /* the target's table or materialized view that it keeps locked */
	char *build_sql; /* if not NULL, this comes first, outside any transaction */
	SchemaStep step;
} SlowChange;

/* The result of schema_carry().  The lists of tables are as in CarryOptions. */
typedef struct CarryPlan
{
	StepFailure *refusal; /* if this is set, nothing else is */
	SchemaPlan *plan;
	List *tables;	  /* a CarriedTable for each of the source's */
	List *unfinished; /* they still have changes to be carried afterwards */

	/* For a plan that is in order */
	List *dropped;		/* the target's have gone the way of the source's */
	List *undropped;	/* the source has dropped these, and the target's have to wait */
	List *rewritten;	/* their values on the target will not be the source's */
	List *loosened;		/* they may have had rows that they would refuse both before and after */
	List *value_checks; /* ValueCheck */

	/* For the background */
	List *slow_changes; /* SlowChange */
	bool has_more;		/* is another plan needed after this one and those? */
} CarryPlan;

/* carry.c */
extern CarryPlan *schema_carry(SchemaDiff *diff, const CarryOptions *options);

/* carry_dropped.c */
extern bool dropped_tables_make_way(Remote *target, const StepFailure *failure);
extern void dropped_tables_expire(Remote *target, const char *token, int64 keep_ms);

/* past.c */
extern List *schema_tables_in_scope(const SchemaDiff *diff);
extern List *schema_past_changes(const SchemaDiff *diff);
extern List *schema_past_locate(Remote *target, List *records);

/* Whoever changes a target's definitions holds this lock there, so that no two plan the same. */
#define DEFINITIONS_LOCK_KEY "hashtext('pg_tandem definitions'), 0"

/* commands.c: this is called once tandem.repair_schema() has committed its statements. */
extern void (*schema_repaired_hook)(Remote *source, Remote *target);

/* diff.c */
extern SchemaDiff *schema_diff(Remote *source, Remote *target, const SchemaOptions *options);

/* scope.c */
extern bool schema_subset_suffices(const SchemaDiff *diff, const CarryPlan *carry);

/* describe.c */
extern List *schema_differences(const SchemaDiff *diff);

/* plan.c */
extern SchemaPlan *schema_plan(SchemaDiff *diff, const PlanSchemaOptions *options);

/* steps.c */
extern List *schema_steps_sql(const Remote *target, List *steps);
extern StepFailure *schema_step_failure(Remote *target, const SchemaStep *step,
										const PGresult *result);
extern StepFailure *schema_steps_run(Remote *target, List *steps);

#endif /* TANDEM_SCHEMA_SCHEMA_H */

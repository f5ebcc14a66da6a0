/*-------------------------------------------------------------------------
 * plan.h
 *	  Write the statements that give a target the source's definitions.
 *
 * We first decide what becomes of each object.  What ALTER cannot change is "replaced": dropped and
 * created again.  Nothing uses CASCADE, so whatever depends on such an object is replaced too.  If
 * that is the target's own or is ignored, it comes back with the definition that it had.
 *
 * No table that holds rows is replaced, and no values are lost with a column:
 *
 *	  - A column whose type is replaced is a text for the time being.
 *	  - A column that has to be in another place is "moved": it is renamed, a new one is added and
 *	    filled from it, and only then is it dropped.
 *	  - A table whose columns must move is cut off from its parent and children meanwhile, because
 *	    PostgreSQL does not let a child's inherited columns be changed.
 *
 * The statements are then written in phases.  As they are, each Work keeps track of the state that
 * its object will be in at that point, including what a statement on a parent does to its children.
 *
 *	  plan.c            schema_plan(), which calls the phases in order
 *	  plan_decide.c     decides what is created, dropped and replaced
 *	  plan_replace.c    works out what else a drop takes with it
 *	  plan_drop.c       the first phase: drops, dependents first
 *	  plan_rename.c     the second: new names
 *	  plan_create.c     the third: creates and redefines, dependencies first, with the help of
 *	                    plan_table.c, plan_column.c, plan_convert.c, plan_type.c and plan_sequence.c
 *	  plan_alter.c      the fourth: the properties that nothing depends on, with plan_grants.c
 *	  plan_step.c       what all of them use
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_SCHEMA_PLAN_H
#define TANDEM_SCHEMA_PLAN_H

#include "schema/diff.h"

typedef enum Visit
{
	VISIT_NOT_BEGUN,
	VISIT_UNDER_WAY,
	VISIT_DONE
} Visit;

/* How a column gets another type. */
typedef enum Conversion
{
	CONVERT_NOT,
	CONVERT_DIRECTLY,
	CONVERT_THROUGH_TEXT /* its present type has to be dropped first */
} Conversion;

/* What becomes of one object.  Both objects of a pair point to the same Work. */
typedef struct Work
{
	SchemaObject *before; /* the target's object, or NULL; it is edited as it is renamed */

	/*
	 * The definition that it ends with: the source's, or "before" if that is left as it is.  NULL
	 * if it is dropped for good.
	 */
	SchemaObject *wanted;

	/* The decisions.  An object that is replaced has both of the first two. */
	bool drop;
	bool create;
	bool drop_last;	  /* may it stay until all else is done? */
	bool unlink;	  /* is a table cut off from its parents, or a sequence from its column? */
	bool untype;	  /* is a typed table cut off from its type? */
	bool keeps_order; /* have we given up on the order of a table's columns? */
	bool drop_expression;
	Conversion conversion;

	/* The first is the target's object that had this one's name, and the second is the reverse. */
	struct Work *predecessor;
	struct Work *successor;

	/* The state at the end of the statements so far */
	bool exists;
	bool is_new;	   /* has a statement created it? */
	bool linked;	   /* is it tied to its origins, or a sequence to its column? */
	Properties state;  /* those properties that ALTER can change */
	const char *maker; /* the first owner of a new object */
	bool counted;	   /* is it in SchemaPlan.locks? */
	Visit dropping;
	Visit creating;

	/* The same for a table */
	bool relinked;	/* has it been tied to its parents after standing by itself? */
	bool clustered; /* has a statement chosen its clustering index? */
	List *adopted;	/* the Work of each extra part of an ancestor that it has been given too */
	List *revoked;	/* the Grants that have been revoked on it, and so on its columns */

	/* For a column */
	char *old_name;				   /* the name under which it waits to be moved */
	const char *inherited_default; /* what it has from a parent or for the old rows, or NULL */

	/* For a sequence: the number of the setting that has its position, or zero */
	int saved;
} Work;

typedef struct Planner
{
	SchemaDiff *diff;
	PlanSchemaOptions options;
	int version; /* of the target */
	SchemaPlan *plan;
	List *works; /* those of the source's objects in their order, and then the target's own */
	int names;	 /* how many temporary names have been used */

	List *default_privileges; /* the target's objects of that kind */
	List *new_labels;		  /* the source's enum labels that have been added */
	List *converted;		  /* the Work of each table whose columns have lost their statistics */
	List *refreshes;		  /* the Work of each materialized view to populate, in order */
} Planner;

/* Return the object by which to name a Work. */
static inline SchemaObject *
work_object(const Work *work)
{
	return work->wanted != NULL ? work->wanted : work->before;
}

/* Is it to get the source's definition? */
static inline bool
work_is_repaired(const Work *work)
{
	return work->wanted != NULL && work->wanted->is_source;
}

static inline bool
work_differs(const Work *work, Property property)
{
	return work_is_repaired(work) && object_differs(work->wanted, property);
}

/* Is it a new object that gets its owner and its grants only from a later plan? */
static inline bool
work_stays_private(const Work *work)
{
	return work->before == NULL && (work->wanted->owed & PROPERTY_BIT(PROP_OWNER)) != 0;
}

/* plan_step.c */
extern SchemaStep *plan_add(Planner *planner, Work *work, const char *format, ...)
	pg_attribute_printf(3, 4);
extern Oid object_source_table(const SchemaObject *object);
extern SchemaStep *plan_step_for(const SchemaObject *object, char *sql);
extern bool object_calls_functions(const SchemaObject *object);
extern void diff_refuse(SchemaDiff *diff, const SchemaObject *object, int sqlstate, const char *why,
						const char *hint) __attribute__((noreturn));
extern void plan_refuse(const Planner *planner, const SchemaObject *object, int sqlstate,
						const char *why, const char *hint) __attribute__((noreturn));
extern void plan_warn(Planner *planner, const SchemaObject *object, const char *why,
					  const char *hint);
extern char *plan_temporary_name(Planner *planner);
extern char *alter_sql(const SchemaObject *object);
extern char *exact_sql(const SchemaObject *object, Property property);
extern char *typed_sql(const SchemaObject *object);
extern void work_mark_created(const Planner *planner, Work *work);
extern void work_mark_done(Work *work, Property property);
extern bool work_link_is_kept(const SchemaObject *object);
extern bool work_will_exist(const Work *work);
extern List *work_parts(const Work *work, SchemaKind kind);

/* plan_decide.c */
extern void plan_decide(Planner *planner);

/* plan_replace.c */
extern void work_remove(Work *work);
extern void plan_take_down(Planner *planner, Work *work);
extern void plan_unlink(Planner *planner, Work *table);
extern void plan_isolate(Planner *planner, Work *table);
extern void plan_convert(Planner *planner, Work *column, Conversion conversion);
extern void plan_replace_foreign_keys(Planner *planner, const SchemaObject *table, bool own);

/* plan_drop.c */
extern void plan_drops(Planner *planner);
extern void plan_last_drops(Planner *planner);

/* plan_rename.c */
extern void plan_renames(Planner *planner, bool of_schemas);

/* plan_create.c */
extern void plan_creations(Planner *planner, bool of_schemas);

/* plan_table.c */
extern void plan_create_table(Planner *planner, Work *table);
extern void plan_alter_table(Planner *planner, Work *table);
extern void plan_link_table(Planner *planner, Work *table);

/* plan_column.c */
extern char *column_definition_sql(Planner *planner, Work *column, bool with_identity);
extern void column_mark_inherited(Planner *planner, Work *column, const Work *origin);
extern void plan_free_not_null_names(Planner *planner, List *columns);
extern void plan_column_constraints(Planner *planner, Work *column);

/* plan_convert.c */
extern char *column_conversion_sql(Planner *planner, Work *column, const char *name);
extern void plan_check_rows(Planner *planner, Work *column, const char *condition,
							const char *failure);
extern bool column_converts_directly(const Work *column);

/* plan_type.c */
extern bool type_can_be_altered(const Planner *planner, const Work *type);
extern void plan_new_labels(Planner *planner);
extern void plan_check_renamed_labels(Planner *planner);
extern void plan_create_type(Planner *planner, Work *type);
extern void plan_alter_type(Planner *planner, Work *type);
extern char *type_to_text_sql(const Planner *planner, const Work *column);

/* plan_sequence.c */
extern void plan_save_position(Planner *planner, Work *sequence);
extern void plan_restore_position(Planner *planner, Work *sequence);
extern void plan_create_sequence(Planner *planner, Work *sequence);
extern void plan_alter_sequence(Planner *planner, Work *sequence);
extern void plan_position(Planner *planner, Work *sequence);

/* plan_alter.c */
extern void plan_alterations(Planner *planner);

/* plan_grants.c */
extern void plan_grants(Planner *planner, Work *work);

#endif /* TANDEM_SCHEMA_PLAN_H */

/*-------------------------------------------------------------------------
 * carry.h
 *	  Give a target what has changed on the source since a remembered past, and nothing else.
 *
 * Three sets of objects take part.  The source's are matched with the past by OID, and the target's
 * with the past by name.  So a rename is a rename, an object that only the past and the target have
 * is "gone", and one that only the target has is its own.
 *
 * As in implied.c, we edit the source's objects into what the target is to have for now, and the
 * ordinary planner writes the statements.
 *
 * Terms:
 *
 *	  pending     an object that has a change to be carried
 *	  owed        a property whose change is left to a later plan
 *	  postponed   a missing or gone object that is created only if another needs it, or dropped only
 *	              if it is in the way
 *	  held        an object that this plan must not touch, although it is in the scope
 *
 *	  past.c             reads and writes the past
 *	  match.c            matches the target's objects with it
 *	  carry.c            schema_carry(), which calls the rest in order
 *	  carry_hold.c       finds what is pending, and holds what cannot be carried now
 *	  carry_leftover.c   gets the copies of tables that have left the stream out of the way
 *	  carry_in_order.c   narrows a plan down to what the rows need
 *	  carry_values.c     works out what the changes do to the values in the tables
 *	  carry_later.c      takes the slow statements out of a plan for the background
 *	  carry_trust.c      refuses what would let a source's role act as the target's user
 *	  carry_dropped.c    keeps dropped tables in the schema tandem_dropped
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_SCHEMA_CARRY_H
#define TANDEM_SCHEMA_CARRY_H

#include "schema/plan.h"

#define ALL_PROPERTIES PG_UINT64_MAX

/* The past does not tell whether these have changed, so any difference in them is carried. */
#define UNRECORDED_PROPERTIES \
	(PROPERTY_BIT(PROP_OWNED_BY) | PROPERTY_BIT(PROP_PARTS) | PROPERTY_BIT(PROP_POPULATED))

/* These bits of "differing" need no statement of their own. */
#define DERIVED_PROPERTIES (PROPERTY_BIT(PROP_DEFAULT) | PROPERTY_BIT(PROP_COLUMN_ORDER))

/* The state of one call of schema_carry(). */
typedef struct Carrier
{
	SchemaDiff *diff;
	const CarryOptions *options;
	CarryPlan *result;
} Carrier;

static inline bool
object_has_changed(const SchemaObject *source, Property property)
{
	return (source->changed & PROPERTY_BIT(property)) != 0;
}

/* Is it an object of the target that the source has dropped? */
static inline bool
object_is_gone(const SchemaObject *object)
{
	return !object->is_source && object->match == NULL && object->past != NULL;
}

/* Is it a plain or partitioned table, whose shape must be in step with its rows? */
static inline bool
object_is_streamed_table(const SchemaObject *object)
{
	return object->kind == KIND_TABLE && object_is(object, "TABLE");
}

/* Is a column of the source neither masked nor left out on its way to the target? */
static inline bool
column_is_sent_as_it_is(const SchemaObject *column)
{
	const TableRouting *routing = column->parent->routing;

	return routing == NULL || (mapping_sends_column(routing->mapping, column->name) &&
							   mapping_find_mask(routing->mapping, column->name) == NULL);
}

/* past.c */
extern void past_attach(SchemaDiff *diff);
extern void past_forget(SchemaObject *source);

/* carry_hold.c */
extern void carry_undo(SchemaObject *source, uint64 properties);
extern void carry_unpair(SchemaObject *source);
extern void carry_disown(SchemaObject *target);
extern void carry_postpone(SchemaObject *object);
extern void carry_hold(SchemaObject *object);
extern bool carry_default_is_unfilled(const Carrier *carrier, const SchemaObject *partition);
extern void carry_find_pending(Carrier *carrier);

/* carry_leftover.c */
extern void carry_displace_leftovers(Carrier *carrier);

/* carry_in_order.c */
extern void carry_narrow_to_rows(Carrier *carrier);

/* carry_values.c */
extern void carry_find_affected_tables(Carrier *carrier);
extern void carry_prepare_values(Carrier *carrier);
extern void carry_check_new_columns(Carrier *carrier);

/* carry_later.c */
extern void carry_hold_unready(Carrier *carrier);
extern void carry_take_out_slow_steps(Carrier *carrier);

/* carry_trust.c */
extern void carry_require_trust(Carrier *carrier);

/* carry_dropped.c */
extern char *carry_keep_dropped_sql(const SchemaObject *table, const char *token);

#endif /* TANDEM_SCHEMA_CARRY_H */

/*-------------------------------------------------------------------------
 * in_order.h
 *	  What the two files of an in-order pass share.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_FOLLOW_IN_ORDER_H
#define TANDEM_STREAM_FOLLOW_IN_ORDER_H

#include "stream/follow/internal.h"

/* The state of one pass. */
typedef struct InOrder
{
	Follower *follower;
	InOrderPass *pass;
	const char *token;
	TimestampTz began;

	/* The destination's records when the pass began. */
	ApplyProgress *progress;
	List *old_shapes;
	bool knows_oids; /* if not, old_shapes is of no use, and objects are matched by name */

	/* The source, under one snapshot. */
	Look *look;
	List *new_shapes;	 /* of the tables that are read and whose versions are not applied */
	XLogRecPtr seen_lsn; /* all that the snapshot shows was committed before this */

	const Subset *subset; /* NULL if all definitions are read */
	bool reads_all;		  /* has one turned out to be too small? */

	CarryOptions options;
	List *rewritten; /* the sorted OIDs of the tables whose shapes show that they need a resync */
} InOrder;

/* Return the shape that the target has of a table, or NULL. */
static inline const Shape *
applied_shape(const InOrder *state, Oid table)
{
	const Shape *shape = state->knows_oids ? shape_find(state->old_shapes, table) : NULL;

	return shape != NULL && shape->applied != 0 ? shape : NULL;
}

/* Has the destination passed the last change of a table, or its drop? */
static inline bool
is_settled(const InOrder *state, Oid table)
{
	const Look *passed = state->pass->passed;

	return state->pass->snapshot != NULL ||
		   (passed != NULL && look_version(passed, table) == look_version(state->look, table));
}

/* in_order_commit.c */
extern void in_order_commit(InOrder *state, const SchemaDiff *diff, const CarryPlan *carry);

#endif /* TANDEM_STREAM_FOLLOW_IN_ORDER_H */

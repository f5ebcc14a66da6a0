/*-------------------------------------------------------------------------
 * check_sequences.c
 *	  Check that the source's sequences can be read, and the target's be set.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "copy/copy.h"
#include "copy/sequences.h"

/* Add an error if the source's position is beyond the end of the target's existing sequence. */
static void
check_range(Preflight *preflight, SequencePair *sequence)
{
	bool ascends = sequence->direction > 0;

	if (ascends ? sequence->max_value <= sequence->target_max
				: sequence->min_value >= sequence->target_min)
		return;
	sequences_read_positions(preflight->source, list_make1(sequence));
	if (ascends ? sequence->value > sequence->target_max : sequence->value < sequence->target_min)
		preflight_add_error(preflight, ERRCODE_NUMERIC_VALUE_OUT_OF_RANGE, sequence->target,
							psprintf("sequence %s on node \"%s\" cannot reach " INT64_FORMAT
									 ", where the source's is",
									 sequence->target, preflight->target->node->name,
									 sequence->value),
							"Widen it there with ALTER SEQUENCE, "
							"or copy with if_exists => 'replace'.");
}

/* Add findings for the sequences of the selection whose positions cannot be copied. */
void
copy_check_sequences(Preflight *preflight)
{
	ListCell *cell;

	foreach(cell, sequences_list(preflight, "{}"))
	{
		SequencePair *sequence = lfirst(cell);

		if (sequence->absent)
			preflight_add_warning(preflight, sequence->name,
								  psprintf("the position of unlogged sequence %s is left out: "
										   "node \"%s\" is a standby",
										   sequence->name, preflight->source->node->name),
								  NULL);
		else if (!sequence->readable)
			preflight_add_error(preflight, ERRCODE_INSUFFICIENT_PRIVILEGE, sequence->name,
								psprintf("sequence %s on node \"%s\" may not be read",
										 sequence->name, preflight->source->node->name),
								"Grant SELECT on it.");
		else if (sequence->target != NULL && !sequence->settable)
			preflight_add_error(preflight, ERRCODE_INSUFFICIENT_PRIVILEGE, sequence->target,
								psprintf("sequence %s on node \"%s\" may not be set",
										 sequence->target, preflight->target->node->name),
								"Grant UPDATE and SELECT on it.");
		else if (sequence->target != NULL)
			check_range(preflight, sequence);
	}
}

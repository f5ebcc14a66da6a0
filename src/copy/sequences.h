/*-------------------------------------------------------------------------
 * sequences.h
 *	  Pair the source's sequences with the target's.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_COPY_SEQUENCES_H
#define TANDEM_COPY_SEQUENCES_H

#include "copy/copy.h"

/*
 * Each sequence with the columns that own it ("owns"), or that take values from it by a default or
 * as an identity ("draws").
 */
#define LINKS_SQL                                                                               \
	"SELECT seqrelid, relid, attnum, bool_or(owns) AS owns, bool_or(draws) AS draws FROM ("     \
	"  SELECT objid, refobjid, refobjsubid, true, deptype = 'i' FROM pg_depend"                 \
	"   WHERE (classid, refclassid) = ('pg_class'::regclass, 'pg_class'::regclass)"             \
	"    AND deptype IN ('a', 'i')"                                                             \
	"  UNION ALL SELECT refobjid, adrelid, adnum, false, true FROM pg_attrdef a JOIN pg_depend" \
	"   ON (classid, objid, refclassid) = (a.tableoid, a.oid, 'pg_class'::regclass)"            \
	" ) l(seqrelid, relid, attnum, owns, draws) JOIN pg_sequence USING (seqrelid)"              \
	" GROUP BY 1, 2, 3"

/* One of the source's sequences, and its counterpart on the target. */
typedef struct SequencePair
{
	char *name;	   /* as of the snapshot */
	char *sql;	   /* the name that it has now, for statements */
	bool readable; /* may the role read it? */
	bool absent;   /* is it unlogged, and the source a standby, so that it has no position? */
	int64 min_value;
	int64 max_value;

	/* The source's last_value and is_called, set by sequences_read_positions(). */
	int64 value;
	bool called;

	/* All that follows is the target's. */
	char *target; /* its name, or NULL if there is none */
	Oid target_oid;
	bool settable; /* may the role read and set it? */
	int direction; /* 1 if it ascends, -1 if it descends */
	int64 target_min;
	int64 target_max;
	bool cycles;
	bool created;	/* did the job create it? */
	bool exclusive; /* is it known to serve only tables that get the source's rows? */

	/* If a cycling pair is set repeatedly, the first time decides, and only that reads rows. */
	bool was_judged;
	bool takes_position;
} SequencePair;

extern void sequences_read_positions(Remote *source, List *sequences);

#endif /* TANDEM_COPY_SEQUENCES_H */

/*-------------------------------------------------------------------------
 * sequences.c
 *	  Give the target's sequences the positions of the source's.
 *
 * Sequences ignore snapshots.  Read after the rows, they are never behind them.  One that is ahead
 * on the target moves back only if all that draws on it holds the source's rows, and then never
 * past a value that one of those has.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "copy/copy.h"
#include "job/job.h"

#define SEQUENCES_PER_QUERY 100

/* Each sequence with the columns that own it or draw on it, by a default or as an identity. */
#define LINKS_SQL                                                                               \
	"SELECT seqrelid, relid, attnum, bool_or(owns) AS owns, bool_or(draws) AS draws FROM ("     \
	"  SELECT objid, refobjid, refobjsubid, true, deptype = 'i' FROM pg_depend"                 \
	"   WHERE (classid, refclassid) = ('pg_class'::regclass, 'pg_class'::regclass)"             \
	"    AND deptype IN ('a', 'i')"                                                             \
	"  UNION ALL SELECT refobjid, adrelid, adnum, false, true FROM pg_attrdef a JOIN pg_depend" \
	"   ON (classid, objid, refclassid) = (a.tableoid, a.oid, 'pg_class'::regclass)"            \
	" ) l(seqrelid, relid, attnum, owns, draws) JOIN pg_sequence USING (seqrelid)"              \
	" GROUP BY 1, 2, 3"

/*
 * The sequences that the tables $1 and their ancestors own or draw on, also through a type or a
 * function; and for a whole database ($2), all that belong to no other table.  Each comes with the
 * column that it serves, as the target may have another name for it.  A sequence that its owner has
 * stopped drawing on serves none.  One that was dropped after the snapshot has no file.
 */
static const char sequences_sql[] =
	"WITH RECURSIVE links AS (" LINKS_SQL "),"
	" ours(oid) AS (SELECT unnest($1::oid[])"
	"  UNION SELECT inhparent FROM ours JOIN pg_inherits ON inhrelid = oid),"
	" used(catalog, oid) AS (SELECT 'pg_class'::regclass::oid, oid FROM ours"
	"  UNION SELECT tableoid, oid FROM pg_attrdef WHERE adrelid IN (TABLE ours)"
	"  UNION SELECT refclassid, refobjid FROM used JOIN pg_depend"
	"  ON (classid, objid) = (catalog, oid)"
	"   WHERE refclassid IN ('pg_class'::regclass, 'pg_type'::regclass, 'pg_proc'::regclass)),"
	" served AS (SELECT DISTINCT ON (seqrelid) seqrelid, relid, attname, owns"
	"  FROM links l JOIN pg_attribute a ON (attrelid, a.attnum) = (relid, l.attnum)"
	"  WHERE relid IN (TABLE ours) AND (draws OR NOT (atthasdef OR attidentity <> ''))"
	"  ORDER BY seqrelid, owns DESC, relid, l.attnum),"
	" others AS (SELECT seqrelid FROM links JOIN pg_class c ON c.oid = relid"
	"  WHERE owns AND relkind IN ('r', 'p') AND relid NOT IN (TABLE ours))"
	" SELECT format('%I.%I', nspname, relname), relid, relid::regclass, attname, owns,"
	"  has_schema_privilege(relnamespace, 'USAGE') AND has_table_privilege(c.oid, 'SELECT'),"
	"  c.oid::regclass, seqmin, seqmax, relpersistence = 'u' AND pg_is_in_recovery()"
	" FROM pg_sequence s JOIN pg_class c ON c.oid = seqrelid JOIN pg_namespace n"
	"  ON n.oid = relnamespace"
	"  LEFT JOIN served USING (seqrelid)"
	" WHERE pg_relation_filenode(c.oid) IS NOT NULL"
	"  AND nspname !~ '^(pg_|information_schema$|tandem_meta$)'"
	"  AND (c.oid IN (SELECT seqrelid FROM links WHERE relid IN (TABLE ours)"
	"    UNION SELECT oid FROM used WHERE catalog = 'pg_class'::regclass)"
	"   OR ($2 AND c.oid NOT IN (TABLE others)))"
	"  AND (c.oid NOT IN (SELECT objid FROM pg_depend WHERE classid = 'pg_class'::regclass AND deptype = 'e')"
	"   OR c.oid IN (SELECT unnest(extconfig) FROM pg_extension WHERE extname NOT IN ('pg_tandem', 'pg_cron')))"
	" ORDER BY nspname, relname";

/*
 * The target's sequence for each of the source's, which have the names $1 and serve the columns $3
 * of the tables $2.  That is the column's if the source's is owned ($4), and else the namesake.
 *
 * It is "exclusive" if it stands for one of the source's, and only the tables $5 draw on it.
 * Unless the target has no others ($6), we cannot tell that of one that a domain or a function
 * uses, or that nothing is known to use.  A body that is a string, and a default that names its
 * sequence as text, record no dependency, so they are searched for the name.  $7 are those that
 * the job created.
 */
static const char counterparts_sql[] =
	"WITH RECURSIVE links AS (" LINKS_SQL "),"
	" wanted AS (SELECT position, owned, to_regclass(name) AS namesake, attrelid, attnum"
	"  FROM unnest($1::text[], $2::text[], $3::name[], $4::bool[])"
	"   WITH ORDINALITY w(name, table_name, column_name, owned, position)"
	"  LEFT JOIN pg_attribute ON (attrelid, attname) = (to_regclass(table_name), column_name)),"
	" found AS (SELECT DISTINCT ON (position) position, CASE WHEN owned"
	"   THEN coalesce(seqrelid, namesake) ELSE coalesce(namesake, seqrelid) END AS oid"
	"  FROM wanted w LEFT JOIN links l ON (relid, l.attnum) = (attrelid, w.attnum)"
	"  ORDER BY position, draws DESC, seqrelid = namesake DESC, seqrelid),"
	" replaced AS (SELECT coalesce(relid, oid) AS oid FROM unnest($5::oid[]) oid"
	"  LEFT JOIN pg_partition_tree(oid) ON true),"
	" bodies(body) AS MATERIALIZED (SELECT lower(prosrc) FROM pg_proc"
	"   WHERE NOT $6 AND oid >= 16384 AND prosrc ~* 'nextval'"
	"  UNION ALL SELECT lower(pg_get_expr(adbin, adrelid) COLLATE \"C\") FROM pg_attrdef"
	"   WHERE NOT $6 AND adbin::text ~ (':funcid ' || 'regclass(text)'::regprocedure::oid || ' ')),"
	" shared AS (SELECT seqrelid FROM links l LEFT JOIN pg_partition_tree(l.relid) t ON true"
	"   WHERE isleaf IS NOT false"
	"    AND NOT EXISTS (SELECT FROM replaced WHERE oid = coalesce(t.relid, l.relid))"
	"  UNION SELECT refobjid FROM pg_depend WHERE NOT $6 AND refclassid = 'pg_class'::regclass"
	"   AND classid <> 'pg_attrdef'::regclass"
	"  UNION SELECT oid FROM found JOIN pg_class USING (oid), bodies"
	"   WHERE strpos(body, lower(relname)) > 0"
	"  UNION SELECT oid FROM found GROUP BY oid HAVING count(*) > 1 AND oid IS NOT NULL)"
	" SELECT seqrelid::regclass, seqrelid,"
	"  has_table_privilege(seqrelid, 'UPDATE') AND has_table_privilege(seqrelid, 'SELECT'),"
	"  sign(seqincrement), seqmin, seqmax, seqcycle, seqrelid IN (SELECT unnest($7::oid[])),"
	"  shared IS NULL AND ($6 OR linked IS NOT NULL)"
	" FROM found LEFT JOIN pg_sequence ON seqrelid = oid"
	"  LEFT JOIN shared s(shared) ON shared = oid"
	"  LEFT JOIN (SELECT DISTINCT seqrelid FROM links) l(linked) ON linked = oid"
	" ORDER BY position";

/*
 * A query for the numbers in the columns that draw on sequence $1, and whether the role may run
 * it.
 */
static const char values_sql[] =
	"SELECT string_agg(format('SELECT %I FROM %s', attname, attrelid::regclass), ' UNION ALL '),"
	"  bool_and(has_schema_privilege(relnamespace, 'USAGE') AND NOT row_security_active(attrelid)"
	"   AND has_column_privilege(attrelid, attnum, 'SELECT'))"
	" FROM pg_attribute JOIN pg_class c ON c.oid = attrelid JOIN pg_type t ON t.oid = atttypid"
	" WHERE relkind IN ('r', 'p') AND NOT relispartition"
	"  AND typoutput = ANY ('{int2out,int4out,int8out,numeric_out}'::regproc[])"
	"  AND ((attrelid, attnum) IN ("
	"    SELECT relid, attnum FROM (" LINKS_SQL ") links WHERE seqrelid = $1::oid)"
	"   OR atttypid IN (SELECT objid FROM pg_depend WHERE classid = 'pg_type'::regclass"
	"    AND (refclassid, refobjid) = ('pg_class'::regclass, $1::oid)))";

/* One of the source's sequences, and its counterpart. */
typedef struct Sequence
{
	char *name;
	char *sql; /* the name that it has now */
	bool readable;
	bool absent; /* is it unlogged, and the source a standby? */
	int64 min_value;
	int64 max_value;

	/* The source's position, once it is read. */
	int64 value;
	bool called;

	/* All that follows is the target's. */
	char *target; /* NULL if there is none */
	Oid target_oid;
	bool settable;
	int direction; /* 1 or -1 */
	int64 target_min;
	int64 target_max;
	bool cycles;
	bool created;
	bool exclusive;
} Sequence;

/*
 * What the target calls a table of the source's.  "renamed" are the pairs that a mapping renames.
 */
static char *
table_on_target(List *renamed, Oid oid, char *name)
{
	ListCell *cell;

	foreach(cell, renamed)
	{
		const TablePair *pair = lfirst(cell);

		if (pair->source->oid == oid)
			return sql_qualified_name(pair->target_schema, pair->target_name);
	}
	return name;
}

/* "columns" are the first four parameters of counterparts_sql. */
static void
find_counterparts(Preflight *preflight, List *sequences, List **columns, const char *created)
{
	List *replaced = list_difference_ptr(preflight->pairs,
										 shared_tables_filter_pairs(preflight->target, preflight->pairs));
	bool alone = preflight->selection->whole && !target_has_other_rows(preflight);
	PGresult *result = remote_query(
		preflight->target, counterparts_sql, 7, array_of_texts(columns[0]), array_of_texts(columns[1]),
		array_of_texts(columns[2]), array_of_texts(columns[3]),
		tables_oid_array(pairs_tables(replaced, true)), bool_text(alone), created);
	ListCell *cell;

	foreach(cell, sequences)
	{
		Sequence *sequence = lfirst(cell);
		int row = foreach_current_index(cell);

		sequence->target = remote_text(result, row, 0);
		sequence->target_oid = remote_int(result, row, 1);
		sequence->settable = remote_bool(result, row, 2);
		sequence->direction = remote_int(result, row, 3);
		sequence->target_min = remote_int(result, row, 4);
		sequence->target_max = remote_int(result, row, 5);
		sequence->cycles = remote_bool(result, row, 6);
		sequence->created = remote_bool(result, row, 7);
		sequence->exclusive = remote_bool(result, row, 8);
	}
}

/*
 * The sequences of the selection.  One whose name the target cannot spell gets a finding instead.
 */
static List *
list_sequences(Preflight *preflight, const char *created)
{
	Selection *selection = preflight->selection;
	PGresult *result = remote_query(
		preflight->source, sequences_sql, 2,
		array_of_oids(list_concat(tables_oids(selection->tables), selection->parents)),
		bool_text(selection->whole));
	List *columns[4] = {NIL};
	List *sequences = NIL;
	List *renamed = NIL;
	ListCell *cell;

	foreach(cell, preflight->pairs)
		if (((TablePair *) lfirst(cell))->target_name != NULL)
			renamed = lappend(renamed, lfirst(cell));
	for (int row = 0; row < PQntuples(result); row++)
	{
		Sequence *sequence = palloc0(sizeof(Sequence));

		sequence->name = remote_text(result, row, 0);
		sequence->readable = remote_bool(result, row, 5);
		sequence->sql = remote_text(result, row, 6);
		sequence->min_value = remote_int(result, row, 7);
		sequence->max_value = remote_int(result, row, 8);
		sequence->absent = remote_bool(result, row, 9);
		if (!preflight_check_encoding(preflight, psprintf("sequence %s", sequence->name),
									  psprintf("%s %s %s", sequence->name,
											   PQgetvalue(result, row, 2),
											   PQgetvalue(result, row, 3))))
			continue;
		sequences = lappend(sequences, sequence);
		columns[0] = lappend(columns[0], sequence->name);
		columns[1] = lappend(columns[1], table_on_target(renamed, remote_int(result, row, 1),
														 remote_text(result, row, 2)));
		columns[2] = lappend(columns[2], remote_text(result, row, 3));
		columns[3] = lappend(columns[3], remote_text(result, row, 4));
	}
	if (sequences != NIL)
		find_counterparts(preflight, sequences, columns, created);
	return sequences;
}

/* Read the source's positions of some sequences. */
static void
read_positions(Remote *source, List *sequences)
{
	bool in_transaction = PQtransactionStatus(source->conn) == PQTRANS_INTRANS;
	List *reads = NIL;
	PGresult *result;
	ListCell *cell;

	foreach(cell, sequences)
		reads = lappend(reads,
						psprintf("SELECT %d, last_value, is_called FROM %s",
								 foreach_current_index(cell), ((Sequence *) lfirst(cell))->sql));

	/* The snapshot's holder would otherwise keep a lock on every sequence. */
	if (in_transaction)
		(void) remote_exec(source, "SAVEPOINT reading");
	result = remote_exec(source, join_text(reads, " UNION ALL "));
	if (in_transaction)
		(void) remote_exec(source, "ROLLBACK TO reading; RELEASE reading");
	for (int row = 0; row < PQntuples(result); row++)
	{
		Sequence *sequence = list_nth(sequences, remote_int(result, row, 0));

		sequence->value = remote_int(result, row, 1);
		sequence->called = remote_bool(result, row, 2);
	}
}

/* A sequence that the target has already may end before the source's position. */
static void
check_range(Preflight *preflight, Sequence *sequence)
{
	bool ascends = sequence->direction > 0;

	if (ascends ? sequence->max_value <= sequence->target_max
				: sequence->min_value >= sequence->target_min)
		return;
	read_positions(preflight->source, list_make1(sequence));
	if (ascends ? sequence->value > sequence->target_max : sequence->value < sequence->target_min)
		preflight_add_error(preflight, ERRCODE_NUMERIC_VALUE_OUT_OF_RANGE, sequence->target,
							psprintf("sequence %s on node \"%s\" cannot reach " INT64_FORMAT
									 ", where the source's is",
									 sequence->target, preflight->target->node->name, sequence->value),
							"Widen it there with ALTER SEQUENCE.");
}

void
copy_check_sequences(Preflight *preflight)
{
	ListCell *cell;

	foreach(cell, list_sequences(preflight, "{}"))
	{
		Sequence *sequence = lfirst(cell);

		if (sequence->absent)
			preflight_add_warning(preflight, sequence->name,
								  psprintf("the position of unlogged sequence %s is left out: node "
										   "\"%s\" is a standby",
										   sequence->name, preflight->source->node->name),
								  NULL);
		else if (!sequence->readable)
			preflight_add_error(preflight, ERRCODE_INSUFFICIENT_PRIVILEGE, sequence->name,
								psprintf("sequence %s on node \"%s\" may not be read", sequence->name,
										 preflight->source->node->name),
								"Grant SELECT on it.");
		else if (sequence->target != NULL && !sequence->settable)
			preflight_add_error(preflight, ERRCODE_INSUFFICIENT_PRIVILEGE, sequence->target,
								psprintf("sequence %s on node \"%s\" may not be set", sequence->target,
										 preflight->target->node->name),
								"Grant UPDATE and SELECT on it.");
		else if (sequence->target != NULL)
			check_range(preflight, sequence);
	}
}

static char *
setval_sql(const Sequence *sequence)
{
	return psprintf("setval(%s, '" INT64_FORMAT "', %s)", sql_literal(sequence->target),
					sequence->value, bool_text(sequence->called));
}

/*
 * A query for the target's values of the sequence; NULL if no column has any, or *readable is
 * false.
 */
static char *
values_in_use(Remote *target, const Sequence *sequence, bool *readable)
{
	PGresult *result = remote_query(target, values_sql, 1, int_text(sequence->target_oid));

	*readable = PQgetisnull(result, 0, 0) || remote_bool(result, 0, 1);
	return *readable ? remote_text(result, 0, 0) : NULL;
}

/* Would the target's sequence, on its way from "last" back to the source's, pass a value in use? */
static bool
passes_value_in_use(Remote *target, const Sequence *sequence, int64 last)
{
	bool readable;
	char *values = values_in_use(target, sequence, &readable);

	if (values == NULL)
		return !readable;
	return PQntuples(remote_exec(target,
								 psprintf("SELECT FROM (%s) v(value) WHERE value %s%s " INT64_FORMAT
										  " AND value %s " INT64_FORMAT " LIMIT 1",
										  values, sequence->direction > 0 ? ">" : "<",
										  sequence->called ? "" : "=", sequence->value,
										  sequence->direction > 0 ? "<=" : ">=", last))) > 0;
}

/*
 * An expression for how far a sequence that cycles gets from a position before it meets a "value".
 */
static char *
room_sql(const Sequence *sequence, int64 position, bool called)
{
	char *length = psprintf("('" INT64_FORMAT "'::numeric - '" INT64_FORMAT "' + 1)",
							sequence->target_max, sequence->target_min);

	return psprintf("min(((%d * (value - '" INT64_FORMAT "'::numeric) - %d) %% %s + %s) %% %s)",
					sequence->direction, position, called ? 1 : 0, length, length, length);
}

/*
 * In a cycle either position is ahead of the other.  So the source's is taken if it has more free
 * values before it than the target's, and the numbers only decide a tie.
 */
static bool
has_more_room(Remote *target, const Sequence *sequence, int64 last, bool called, bool behind)
{
	bool readable;
	char *values = values_in_use(target, sequence, &readable);
	int64 gain = 0;

	if (values != NULL)
		gain = remote_int(
			remote_exec(target, psprintf("SELECT sign(%s - %s)::int FROM (%s) v(value)"
										 " WHERE value BETWEEN " INT64_FORMAT " AND " INT64_FORMAT,
										 room_sql(sequence, sequence->value, sequence->called),
										 room_sql(sequence, last, called), values,
										 sequence->target_min, sequence->target_max)),
			0, 0);
	return gain != 0 ? gain > 0 : behind;
}

/*
 * Is a sequence that is ahead, or that cycles, to be set?  The target's stands at "last" and
 * "called".
 */
static bool
should_set(Remote *target, const Sequence *sequence, TargetRows rows, int64 last, bool called,
		   bool behind)
{
	if (sequence->value < sequence->target_min || sequence->value > sequence->target_max)
		return false;
	if (sequence->created && !called)
		return true;
	if (sequence->cycles)
		return (sequence->exclusive && rows != TARGET_ROWS_APPENDED) ||
			   has_more_room(target, sequence, last, called, behind);
	return (sequence->created || (sequence->exclusive && rows == TARGET_ROWS_EQUAL)) &&
		   !passes_value_in_use(target, sequence, last);
}

/*
 * One statement moves those that are behind, each right after a look at it, as the target's own
 * sessions may be drawing on it.  One that is ours alone is set even if it seems to be in place,
 * which waits for an ALTER SEQUENCE that has not committed.  The few others are then judged one by
 * one.
 */
static void
set_positions(Remote *target, List *sequences, TargetRows rows)
{
	List *moves = NIL;
	List *settings = NIL;
	PGresult *result;
	ListCell *cell;

	foreach(cell, sequences)
	{
		Sequence *sequence = lfirst(cell);
		char *behind = psprintf(
			"(%d * (last_value - '" INT64_FORMAT "'::numeric), is_called) %s (0, %s)",
			sequence->direction, sequence->value,
			sequence->exclusive && rows == TARGET_ROWS_EQUAL ? "<=" : "<", bool_text(sequence->called));

		moves = lappend(moves, psprintf("SELECT %d, last_value, is_called, %s,"
										" CASE WHEN %s AND NOT %s THEN %s END FROM %s",
										foreach_current_index(cell), behind, behind,
										bool_text(sequence->cycles), setval_sql(sequence),
										sequence->target));
	}
	result = remote_exec(target, join_text(moves, " UNION ALL "));
	for (int row = 0; row < PQntuples(result); row++)
	{
		const Sequence *sequence = list_nth(sequences, remote_int(result, row, 0));
		int64 last = remote_int(result, row, 1);
		bool called = remote_bool(result, row, 2);

		if (PQgetisnull(result, row, 4) &&
			(last != sequence->value || called != sequence->called) &&
			should_set(target, sequence, rows, last, called, remote_bool(result, row, 3)))
			settings = lappend(settings, setval_sql(sequence));
	}
	if (settings != NIL)
		(void) remote_exec(target, psprintf("SELECT %s", join_text(settings, ", ")));
}

/* "created" is an array of the OIDs of those that the job made on the target. */
void
copy_sequences(Preflight *preflight, TargetRows rows, const char *created)
{
	List *sequences = list_sequences(preflight, created);
	List *batch = NIL;
	ListCell *cell;

	foreach(cell, sequences)
	{
		Sequence *sequence = lfirst(cell);

		if (sequence->target != NULL && !sequence->absent)
			batch = lappend(batch, sequence);
		else if (!sequence->absent)
			preflight_add_warning(preflight, sequence->name,
								  psprintf("the position of sequence %s is left out: node \"%s\" has no such sequence",
										   sequence->name, preflight->target->node->name),
								  NULL);
		if (batch != NIL &&
			(list_length(batch) == SEQUENCES_PER_QUERY || lnext(sequences, cell) == NULL))
		{
			read_positions(preflight->source, batch);
			set_positions(preflight->target, batch, rows);
			batch = NIL;
		}
	}
}

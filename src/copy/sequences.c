/*-------------------------------------------------------------------------
 * sequences.c
 *	  Bring the target's sequences level with the source's.
 *
 * Sequences ignore snapshots.  Read after the rows, they are never behind them.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "copy/copy.h"

#define SEQUENCES_PER_QUERY 100

/*
 * The sequences that the selected tables own or draw on and, for a whole
 * database, those that no table owns.  One that a column owns comes with that
 * column, as the target may have another name for it.
 */
static const char sequences_sql[] =
	"WITH ours AS (SELECT unnest($1::oid[] || $2::oid[]) AS oid),"
	" used AS (SELECT refobjid AS oid FROM pg_depend d JOIN pg_attrdef a ON (d.classid, d.objid) = (a.tableoid, a.oid)"
	"  WHERE refclassid = 'pg_class'::regclass AND adrelid IN (TABLE ours))"
	" SELECT c.oid::regclass, d.refobjid::regclass, a.attname,"
	"  has_schema_privilege(relnamespace, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')"
	" FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace"
	"  LEFT JOIN pg_depend d ON (d.classid, d.objid, d.refclassid) = (c.tableoid, c.oid, c.tableoid) AND d.deptype IN ('a', 'i')"
	"  LEFT JOIN pg_attribute a ON (a.attrelid, a.attnum) = (d.refobjid, d.refobjsubid)"
	" WHERE relkind = 'S' AND nspname !~ '^(pg_|information_schema$|tandem_meta$)'"
	"  AND (d.refobjid IN (TABLE ours) OR c.oid IN (TABLE used) OR ($3 AND d.refobjid IS NULL))"
	"  AND (c.oid NOT IN (SELECT objid FROM pg_depend WHERE classid = 'pg_class'::regclass AND deptype = 'e')"
	"   OR c.oid IN (SELECT unnest(extconfig) FROM pg_extension WHERE extname NOT IN ('pg_tandem', 'pg_cron')))"
	" ORDER BY nspname, relname";

/* The target's sequence for the source's "name", "owner" and "owner_column". */
#define COUNTERPART                                                                       \
	"coalesce((SELECT pg_get_serial_sequence(owner, attname)::regclass FROM pg_attribute" \
	" WHERE attrelid = to_regclass(owner) AND attname = owner_column), to_regclass(name))"

/* Returns the sequences that the role may not set, or may not read if it has to. */
static const char forbidden_sql[] =
	"SELECT seqrelid::regclass FROM unnest($1::text[], $2::text[], $3::name[]) w(name, owner, owner_column)"
	" JOIN pg_sequence ON seqrelid = " COUNTERPART
	" WHERE NOT has_sequence_privilege(seqrelid, 'UPDATE') OR ($4 AND NOT has_sequence_privilege(seqrelid, 'SELECT, USAGE'))";

/* Returns the sequences that the target lacks. */
static const char level_sql[] =
	"WITH s AS MATERIALIZED (SELECT w.*, " COUNTERPART " AS oid"
	"  FROM unnest($1::text[], $2::text[], $3::name[], $4::bigint[], $5::bool[]) w(name, owner, owner_column, value, called))"
	" SELECT array_agg(name) FILTER (WHERE q.seqrelid IS NULL), count(CASE WHEN q.seqrelid IS NULL THEN NULL"
	"  WHEN NOT $6 THEN setval(s.oid, value, called)"
	"  WHEN coalesce(sign(seqincrement) * (value::numeric - pg_sequence_last_value(s.oid)) > 0, called)"
	"   THEN setval(s.oid, value, called) END)"
	" FROM s LEFT JOIN pg_sequence q ON q.seqrelid = s.oid";

static PGresult *
list_sequences(Preflight *preflight)
{
	Selection *selection = preflight->selection;

	return remote_query(preflight->source, sequences_sql, 3, tables_oid_array(selection->tables),
						array_of_oids(selection->parents), bool_text(selection->whole));
}

static void
check_target_sequences(Preflight *preflight, const PGresult *sequences, bool only_forward)
{
	List *columns[3] = {NIL};
	PGresult *result;

	for (int row = 0; row < PQntuples(sequences); row++)
		if (preflight_check_spelling(preflight, psprintf("sequence %s", PQgetvalue(sequences, row, 0)),
									 psprintf("%s %s %s", PQgetvalue(sequences, row, 0), PQgetvalue(sequences, row, 1),
											  PQgetvalue(sequences, row, 2))))
			for (int i = 0; i < (int) lengthof(columns); i++)
				columns[i] = lappend(columns[i], remote_text(sequences, row, i));

	result = remote_query(preflight->target, forbidden_sql, 4, array_text(columns[0]), array_text(columns[1]),
						  array_text(columns[2]), bool_text(only_forward));
	for (int row = 0; row < PQntuples(result); row++)
		preflight_error(preflight, ERRCODE_INSUFFICIENT_PRIVILEGE, remote_text(result, row, 0),
						psprintf("sequence %s on node \"%s\" may not be set", PQgetvalue(result, row, 0),
								 preflight->target->node->name),
						only_forward ? "Grant UPDATE and SELECT on it." : "Grant UPDATE on it.");
}

void
sequences_check(Preflight *preflight, bool only_forward)
{
	PGresult *sequences = list_sequences(preflight);

	for (int row = 0; row < PQntuples(sequences); row++)
		if (!remote_bool(sequences, row, 3))
			preflight_error(preflight, ERRCODE_INSUFFICIENT_PRIVILEGE, remote_text(sequences, row, 0),
							psprintf("sequence %s on node \"%s\" may not be read", PQgetvalue(sequences, row, 0),
									 preflight->source->node->name),
							"Grant SELECT on it.");
	check_target_sequences(preflight, sequences, only_forward);
}

static void
level_some(Preflight *preflight, const PGresult *sequences, int first, int end, bool only_forward)
{
	List *columns[5] = {NIL};
	List *reads = NIL;
	PGresult *values;
	ListCell *cell;

	for (int row = first; row < end; row++)
		reads = lappend(reads, psprintf("SELECT last_value, is_called, %d FROM %s", row, PQgetvalue(sequences, row, 0)));
	values = remote_exec(preflight->source, psprintf("%s ORDER BY 3", join_text(reads, " UNION ALL ")));
	for (int row = first; row < end; row++)
		for (int i = 0; i < (int) lengthof(columns); i++)
			columns[i] = lappend(columns[i], i < 3 ? remote_text(sequences, row, i) : remote_text(values, row - first, i - 3));

	values = remote_query(preflight->target, level_sql, 6, array_text(columns[0]), array_text(columns[1]),
						  array_text(columns[2]), array_text(columns[3]), array_text(columns[4]), bool_text(only_forward));
	foreach(cell, array_parse(remote_text(values, 0, 0)))
		preflight_warning(preflight, lfirst(cell),
						  psprintf("the position of sequence %s is left out: node \"%s\" has no such sequence",
								   (char *) lfirst(cell), preflight->target->node->name),
						  NULL);
}

/* "only_forward" is for a target with rows of its own, whose sequences may be further on. */
void
sequences_copy(Preflight *preflight, bool only_forward)
{
	PGresult *sequences = list_sequences(preflight);

	for (int first = 0; first < PQntuples(sequences); first += SEQUENCES_PER_QUERY)
		level_some(preflight, sequences, first, Min(first + SEQUENCES_PER_QUERY, PQntuples(sequences)), only_forward);
}

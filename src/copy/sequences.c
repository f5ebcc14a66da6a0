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
 * column, as the target may have another name for it.  One that was dropped after
 * the snapshot has no file.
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
	" WHERE relkind = 'S' AND pg_relation_filenode(c.oid) IS NOT NULL AND nspname !~ '^(pg_|information_schema$|tandem_meta$)'"
	"  AND (d.refobjid IN (TABLE ours) OR c.oid IN (TABLE used) OR ($3 AND d.refobjid IS NULL))"
	"  AND (c.oid NOT IN (SELECT objid FROM pg_depend WHERE classid = 'pg_class'::regclass AND deptype = 'e')"
	"   OR c.oid IN (SELECT unnest(extconfig) FROM pg_extension WHERE extname NOT IN ('pg_tandem', 'pg_cron')))"
	" ORDER BY nspname, relname";

/* The target's sequence for the source's "name", "owner" and "owner_column". */
#define COUNTERPART                                                                       \
	"coalesce((SELECT pg_get_serial_sequence(owner, attname)::regclass FROM pg_attribute" \
	" WHERE attrelid = to_regclass(owner) AND attname = owner_column), to_regclass(name))"

/*
 * For each sequence: the target's, whether it may only move forward, and whether
 * the role may do that.  It may go back if the job created it ($5), or replaces
 * ($6) the rows of every table that draws on it.  Short of a whole database
 * ($7), a domain or the like may lead to tables that we know nothing of.
 */
static const char counterparts_sql[] =
	"WITH s AS MATERIALIZED (SELECT position, " COUNTERPART " AS oid"
	"  FROM unnest($1::text[], $2::text[], $3::name[]) WITH ORDINALITY w(name, owner, owner_column, position)),"
	" users AS (SELECT s.oid, refobjid AS relid FROM s JOIN pg_depend ON (classid, objid, refclassid) ="
	"   ('pg_class'::regclass, s.oid, 'pg_class'::regclass) AND deptype IN ('a', 'i')"
	"  UNION SELECT s.oid, adrelid FROM s JOIN pg_depend ON (refclassid, refobjid) = ('pg_class'::regclass, s.oid)"
	"   LEFT JOIN pg_attrdef a ON (classid, objid) = (a.tableoid, a.oid) WHERE adrelid IS NOT NULL OR NOT $7),"
	" replaced AS (SELECT coalesce(t.relid, w.oid) FROM unnest($4::oid[]) w(oid) LEFT JOIN pg_partition_tree(w.oid) t ON true),"
	" shared AS (SELECT u.oid FROM users u LEFT JOIN pg_partition_tree(u.relid) t ON true"
	"  WHERE isleaf IS NOT false AND (coalesce(t.relid, u.relid) IN (TABLE replaced)) IS NOT true)"
	" SELECT seqrelid::regclass, only_forward, has_sequence_privilege(seqrelid, 'UPDATE')"
	"  AND (NOT only_forward OR has_sequence_privilege(seqrelid, 'SELECT')), sign(seqincrement)"
	" FROM s LEFT JOIN pg_sequence ON seqrelid = s.oid, LATERAL (SELECT s.oid <> ALL ($5::oid[])"
	"  AND (NOT $6 OR s.oid IN (TABLE shared)) AS only_forward) f ORDER BY position";

/* "columns" are the first three of list_sequences(). */
static PGresult *
find_counterparts(Preflight *preflight, List **columns, bool append, const char *created)
{
	return remote_query(preflight->target, counterparts_sql, 7, array_text(columns[0]), array_text(columns[1]),
						array_text(columns[2]), tables_oid_array(pairs_side(preflight->pairs, true)), created,
						bool_text(!append), bool_text(preflight->selection->whole));
}

static PGresult *
list_sequences(Preflight *preflight)
{
	Selection *selection = preflight->selection;

	return remote_query(preflight->source, sequences_sql, 3, tables_oid_array(selection->tables),
						array_of_oids(selection->parents), bool_text(selection->whole));
}

static void
check_target_sequences(Preflight *preflight, const PGresult *sequences, bool append)
{
	List *columns[3] = {NIL};
	PGresult *result;

	for (int row = 0; row < PQntuples(sequences); row++)
		if (preflight_check_spelling(preflight, psprintf("sequence %s", PQgetvalue(sequences, row, 0)),
									 psprintf("%s %s %s", PQgetvalue(sequences, row, 0), PQgetvalue(sequences, row, 1),
											  PQgetvalue(sequences, row, 2))))
			for (int i = 0; i < (int) lengthof(columns); i++)
				columns[i] = lappend(columns[i], remote_text(sequences, row, i));

	result = find_counterparts(preflight, columns, append, "{}");
	for (int row = 0; row < PQntuples(result); row++)
		if (!PQgetisnull(result, row, 0) && !remote_bool(result, row, 2))
			preflight_error(preflight, ERRCODE_INSUFFICIENT_PRIVILEGE, remote_text(result, row, 0),
							psprintf("sequence %s on node \"%s\" may not be set", PQgetvalue(result, row, 0),
									 preflight->target->node->name),
							remote_bool(result, row, 1) ? "Grant UPDATE and SELECT on it." : "Grant UPDATE on it.");
}

void
sequences_check(Preflight *preflight, bool append)
{
	PGresult *sequences = list_sequences(preflight);

	for (int row = 0; row < PQntuples(sequences); row++)
		if (!remote_bool(sequences, row, 3))
			preflight_error(preflight, ERRCODE_INSUFFICIENT_PRIVILEGE, remote_text(sequences, row, 0),
							psprintf("sequence %s on node \"%s\" may not be read", PQgetvalue(sequences, row, 0),
									 preflight->source->node->name),
							"Grant SELECT on it.");
	check_target_sequences(preflight, sequences, append);
}

static void
level_some(Preflight *preflight, const PGresult *sequences, const PGresult *targets, int first, int end)
{
	bool in_transaction = PQtransactionStatus(preflight->source->conn) == PQTRANS_INTRANS;
	List *reads = NIL;
	List *writes = NIL;
	PGresult *values;

	for (int row = first; row < end; row++)
		reads = lappend(reads, psprintf("SELECT last_value, is_called, %d FROM %s", row, PQgetvalue(sequences, row, 0)));

	/* The snapshot's holder would otherwise keep a lock on every sequence. */
	if (in_transaction)
		(void) remote_exec(preflight->source, "SAVEPOINT reading");
	values = remote_exec(preflight->source, psprintf("%s ORDER BY 3", join_text(reads, " UNION ALL ")));
	if (in_transaction)
		(void) remote_exec(preflight->source, "ROLLBACK TO reading; RELEASE reading");

	for (int row = first; row < end; row++)
	{
		const char *target = remote_text(targets, row, 0);
		const char *value = sql_literal(PQgetvalue(values, row - first, 0));
		const char *called = bool_text(remote_bool(values, row - first, 1));
		const char *condition = "";

		if (target == NULL)
		{
			preflight_warning(preflight, remote_text(sequences, row, 0),
							  psprintf("the position of sequence %s is left out: node \"%s\" has no such sequence",
									   PQgetvalue(sequences, row, 0), preflight->target->node->name),
							  NULL);
			continue;
		}

		/* Only the sequence itself shows a position that was set and not yet used. */
		if (remote_bool(targets, row, 1))
			condition = psprintf(" FROM %s WHERE (%d * (last_value - %s::numeric), is_called) < (0, %s)",
								 target, (int) remote_int(targets, row, 3), value, called);
		writes = lappend(writes, psprintf("SELECT setval(%s, %s, %s)%s", sql_literal(target), value, called, condition));
	}
	if (writes != NIL)
		(void) remote_exec(preflight->target, join_text(writes, " UNION ALL "));
}

/* "created" is an array of the OIDs of those that the job made on the target. */
void
sequences_copy(Preflight *preflight, bool append, const char *created)
{
	PGresult *sequences = list_sequences(preflight);
	List *columns[3] = {NIL};
	PGresult *targets;

	for (int row = 0; row < PQntuples(sequences); row++)
		for (int i = 0; i < (int) lengthof(columns); i++)
			columns[i] = lappend(columns[i], remote_text(sequences, row, i));
	targets = find_counterparts(preflight, columns, append, created);

	for (int first = 0; first < PQntuples(sequences); first += SEQUENCES_PER_QUERY)
		level_some(preflight, sequences, targets, first, Min(first + SEQUENCES_PER_QUERY, PQntuples(sequences)));
}

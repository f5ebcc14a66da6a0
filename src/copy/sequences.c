/*-------------------------------------------------------------------------
 * sequences.c
 *	  Find the source's sequences that belong to a copy, and their counterparts on the target.
 *
 * check_sequences.c checks the pairs that are found here, and run_sequences.c sets their positions.
 * A column "uses" a sequence if its default or identity takes values from it; the queries call that
 * "draws".
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/sorted.h"
#include "base/text.h"
#include "copy/sequences.h"
#include "copy/target_tables.h"
#include "job/job.h"

/*
 * The sequences that the tables $1 and their ancestors own or use, also through a type or a
 * function; and for a whole database ($2), all that belong to no other table.
 *
 * Each comes with the column that it serves, because the target may have another name for it.  A
 * sequence that its owner has stopped using serves none.  One that was dropped after the snapshot
 * has no file, and is skipped.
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
	" FROM pg_sequence s JOIN pg_class c ON c.oid = seqrelid"
	"  JOIN pg_namespace n ON n.oid = relnamespace"
	"  LEFT JOIN served USING (seqrelid)"
	" WHERE pg_relation_filenode(c.oid) IS NOT NULL"
	"  AND nspname !~ '^(pg_|information_schema$|tandem_meta$|tandem_dropped$)'"
	"  AND (c.oid IN (SELECT seqrelid FROM links WHERE relid IN (TABLE ours)"
	"    UNION SELECT oid FROM used WHERE catalog = 'pg_class'::regclass)"
	"   OR ($2 AND c.oid NOT IN (TABLE others)))"
	"  AND (c.oid NOT IN (SELECT objid FROM pg_depend"
	"    WHERE classid = 'pg_class'::regclass AND deptype = 'e')"
	"   OR c.oid IN (SELECT unnest(extconfig) FROM pg_extension"
	"    WHERE extname NOT IN ('pg_tandem', 'pg_cron')))"
	" ORDER BY nspname, relname";

/* The columns of sequences_sql.  Those without a comment are as in SequencePair. */
enum
{
	SOURCE_NAME,
	SOURCE_TABLE_OID, /* these three are of the column that it serves, or null */
	SOURCE_TABLE,
	SOURCE_COLUMN,
	SOURCE_OWNED, /* does that column own it? */
	SOURCE_READABLE,
	SOURCE_SQL,
	SOURCE_MIN,
	SOURCE_MAX,
	SOURCE_ABSENT
};

/*
 * The target's sequence for each of the source's, which have the names $1 and serve the columns $3
 * of the tables $2.  If the source's is owned ($4), the column's sequence is preferred, and
 * otherwise the one of the same name.  $7 are the sequences that the job created.
 *
 * A sequence is "exclusive" if it stands for just one of the source's, and only the tables $5 use
 * it.  Unless the target has no other rows ($6), we cannot tell that of one that a domain or a
 * function uses, or that nothing is known to use.  A function body that is a string, and a default
 * that names its sequence as text, record no dependency, so they are searched for the name.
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

/* The first four parameters of counterparts_sql, as parallel lists of strings. */
typedef struct ServedColumns
{
	List *sequences;
	List *tables;
	List *columns;
	List *owned;
} ServedColumns;

/*
 * Return the target's name for the source's table with this OID and name.  "renamed" are the pairs
 * that a mapping gives another name.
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

/* Fill in the target's half of each SequencePair. */
static void
find_counterparts(Preflight *preflight, List *sequences, const ServedColumns *served,
				  const char *created)
{
	List *replaced = list_difference_ptr(
		preflight->pairs, shared_tables_filter_pairs(preflight->target, preflight->pairs));
	bool alone = preflight->selection->whole && !copy_target_has_other_rows(preflight);
	PGresult *result = remote_query(
		preflight->target, counterparts_sql, 7, array_of_texts(served->sequences),
		array_of_texts(served->tables), array_of_texts(served->columns),
		array_of_texts(served->owned), tables_oid_array(pairs_tables(replaced, true)),
		bool_text(alone), created);
	ListCell *cell;

	foreach(cell, sequences)
	{
		SequencePair *sequence = lfirst(cell);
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
 * Return a SequencePair for each sequence of the selection, without its position.  One whose name
 * the target's encoding cannot represent gets a finding instead.  "created" is an array literal of
 * the sequences that the job created on the target.
 */
List *
sequences_list(Preflight *preflight, const char *created)
{
	Selection *selection = preflight->selection;
	PGresult *result = remote_query(
		preflight->source, sequences_sql, 2,
		array_of_oids(list_concat(tables_oids(selection->tables), selection->parents)),
		bool_text(selection->whole));
	ServedColumns served = {NIL};
	List *sequences = NIL;
	List *renamed = NIL;
	ListCell *cell;

	foreach(cell, preflight->pairs)
		if (((TablePair *) lfirst(cell))->target_name != NULL)
			renamed = lappend(renamed, lfirst(cell));
	for (int row = 0; row < PQntuples(result); row++)
	{
		SequencePair *sequence = palloc0(sizeof(SequencePair));

		sequence->name = remote_text(result, row, SOURCE_NAME);
		sequence->readable = remote_bool(result, row, SOURCE_READABLE);
		sequence->sql = remote_text(result, row, SOURCE_SQL);
		sequence->min_value = remote_int(result, row, SOURCE_MIN);
		sequence->max_value = remote_int(result, row, SOURCE_MAX);
		sequence->absent = remote_bool(result, row, SOURCE_ABSENT);
		if (!preflight_check_encoding(preflight, psprintf("sequence %s", sequence->name),
									  psprintf("%s %s %s", sequence->name,
											   PQgetvalue(result, row, SOURCE_TABLE),
											   PQgetvalue(result, row, SOURCE_COLUMN))))
			continue;
		sequences = lappend(sequences, sequence);
		served.sequences = lappend(served.sequences, sequence->name);
		served.tables = lappend(served.tables,
								table_on_target(renamed, remote_int(result, row, SOURCE_TABLE_OID),
												remote_text(result, row, SOURCE_TABLE)));
		served.columns = lappend(served.columns, remote_text(result, row, SOURCE_COLUMN));
		served.owned = lappend(served.owned, remote_text(result, row, SOURCE_OWNED));
	}
	if (sequences != NIL)
		find_counterparts(preflight, sequences, &served, created);
	return sequences;
}

/*
 * Return a SequencePair for each further sequence that belongs to no table, if the selection is not
 * of the whole database.  An application may call nextval() on those itself.  The target's may be
 * another that only has the same name, so they are listed only if moving them forward is safe.
 */
List *
sequences_list_unowned(const Preflight *preflight, List *listed)
{
	Selection selection = *preflight->selection;
	Preflight as_whole = *preflight;
	List *names = NIL;
	List *further = NIL;
	ListCell *cell;

	if (selection.whole)
		return NIL;
	selection.whole = true;
	as_whole.selection = &selection;
	as_whole.findings = NIL;
	foreach(cell, listed)
		names = lappend(names, ((SequencePair *) lfirst(cell))->name);
	names = sorted_texts(names);
	foreach(cell, sequences_list(&as_whole, "{}"))
	{
		SequencePair *sequence = lfirst(cell);

		sequence->exclusive = false;
		if (!sorted_has_text(names, sequence->name) && sequence->readable && sequence->settable &&
			!sequence->cycles && sequence->min_value == sequence->target_min &&
			sequence->max_value == sequence->target_max)
			further = lappend(further, sequence);
	}
	return further;
}

/*
 * Read the source's present position into each SequencePair, with one query.  The list must not be
 * empty.
 */
void
sequences_read_positions(Remote *source, List *sequences)
{
	bool in_transaction = PQtransactionStatus(source->conn) == PQTRANS_INTRANS;
	List *reads = NIL;
	PGresult *result;
	ListCell *cell;

	foreach(cell, sequences)
		reads = lappend(reads, psprintf("SELECT %d, last_value, is_called FROM %s",
										foreach_current_index(cell),
										((SequencePair *) lfirst(cell))->sql));

	/* Without a savepoint, the transaction of the snapshot would keep a lock on each sequence. */
	if (in_transaction)
		(void) remote_exec(source, "SAVEPOINT reading");
	result = remote_exec(source, join_text(reads, " UNION ALL "));
	if (in_transaction)
		(void) remote_exec(source, "ROLLBACK TO reading; RELEASE reading");
	for (int row = 0; row < PQntuples(result); row++)
	{
		SequencePair *sequence = list_nth(sequences, remote_int(result, row, 0));

		sequence->value = remote_int(result, row, 1);
		sequence->called = remote_bool(result, row, 2);
	}
}

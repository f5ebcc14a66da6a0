/*-------------------------------------------------------------------------
 * keys.c
 *	  Keep a load from breaking the keys that the replica role does not check.
 *
 * A foreign key is sure to hold after a load only if it holds on the source, and the tables at both
 * its ends get exactly the source's rows.  Any other is checked once the rows are in, and made NOT
 * VALID if they break it.  A deferrable unique key cannot be, so it is checked before they commit.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_class.h"

#include "base/sorted.h"
#include "base/text.h"
#include "copy/copy.h"
#include "node/deferrable.h"
#include "node/hash_tree.h"

/* The tables that hold the rows of the table "w.oid". */
#define LEAVES_SQL                                        \
	"SELECT w.oid WHERE pg_partition_root(w.oid) IS NULL" \
	" UNION ALL SELECT relid FROM pg_partition_tree(w.oid) WHERE isleaf"

/* One end of a key, "w": the tables with its rows, and the names of its table and columns. */
#define END_SQL                                                                  \
	"SELECT ARRAY(" LEAVES_SQL "), ARRAY[nspname, relname] || ARRAY("            \
	"  SELECT attname FROM unnest(numbers) WITH ORDINALITY a(attnum, place)"     \
	"   JOIN pg_attribute USING (attnum) WHERE attrelid = w.oid ORDER BY place)" \
	" FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = w.oid"

/* The valid foreign keys, each with what it demands, whatever its name and its actions. */
#define KEYS_SQL                                                                      \
	"SELECT k.*, children, parents, concat(own, confmatchtype, referenced) AS demand" \
	" FROM pg_constraint k,"                                                          \
	"  LATERAL (SELECT e.* FROM (SELECT conrelid, conkey) w(oid, numbers),"           \
	"   LATERAL (" END_SQL ") e) c(children, own),"                                   \
	"  LATERAL (SELECT e.* FROM (SELECT confrelid, confkey) w(oid, numbers),"         \
	"   LATERAL (" END_SQL ") e) p(parents, referenced)"                              \
	" WHERE contype = 'f' AND convalidated AND conparentid = 0"

/* The OIDs of those "keys" of which an end is not wholly within the tables $1. */
#define OUTSIDE_SQL                                                                          \
	"SELECT DISTINCT k.oid FROM keys k, unnest(children || parents) leaf WHERE NOT EXISTS (" \
	"  SELECT FROM unnest($1::oid[]) w(oid), LATERAL (" LEAVES_SQL ") l(relid)"              \
	"  WHERE relid = leaf)"

/* The source's keys between the tables $1, less the keys $2. */
static const char source_keys_sql[] =
	"WITH keys AS MATERIALIZED (" KEYS_SQL ")"
	" SELECT demand FROM keys LEFT JOIN (" OUTSIDE_SQL ") outside USING (oid)"
	" WHERE outside.oid IS NULL AND keys.oid NOT IN (SELECT unnest($2::oid[]))";

/*
 * The target's keys from the tables $2 and, if $3, to them.  Each comes with whether its ends are
 * within the tables $1, whether the role may check it, and whether it may make it NOT VALID.
 */
static const char target_keys_sql[] =
	"WITH keys AS MATERIALIZED (" KEYS_SQL "),"
	" written AS MATERIALIZED (SELECT relid FROM unnest($2::oid[]) w(oid),"
	"  LATERAL (" LEAVES_SQL ") l(relid))"
	" SELECT k.oid, demand, outside.oid IS NULL, quote_ident(conname), conrelid::regclass,"
	"  confrelid::regclass, (SELECT bool_and(has_schema_privilege(relnamespace, 'USAGE')"
	"    AND has_table_privilege(oid, 'SELECT') AND NOT row_security_active(oid))"
	"   FROM pg_class WHERE oid IN (conrelid, confrelid)),"
	"  pg_has_role(relowner, 'USAGE') AND has_any_column_privilege(confrelid, 'REFERENCES')"
	" FROM keys k JOIN pg_class c ON c.oid = conrelid"
	"  LEFT JOIN (" OUTSIDE_SQL ") outside ON outside.oid = k.oid"
	" WHERE k.oid IN (SELECT oid FROM keys, unnest(children || CASE WHEN $3 THEN parents END) leaf"
	"  JOIN written ON relid = leaf) ORDER BY conrelid, conname";

/*
 * The query for an orphan under the key $1, which compares as the key does.  The last column of a
 * temporal key is a period, which the parent's rows must cover between them.
 */
static const char orphan_query_sql[] =
	"SELECT format('SELECT FROM %s%s c WHERE num_nonnulls(%s) >= %s"
	" AND NOT EXISTS (SELECT FROM %s%s p WHERE %s%s) LIMIT 1',"
	"  CASE c.relkind WHEN 'r' THEN 'ONLY ' END, conrelid::regclass, columns,"
	"  CASE confmatchtype WHEN 'f' THEN 1 ELSE cardinality(conkey) END,"
	"  CASE p.relkind WHEN 'r' THEN 'ONLY ' END, confrelid::regclass, matches,"
	"  CASE WHEN (to_jsonb(k) ->> 'conperiod')::bool THEN covers END)"
	" FROM pg_constraint k JOIN pg_class c ON c.oid = conrelid JOIN pg_class p"
	"  ON p.oid = confrelid,"
	" LATERAL (SELECT string_agg(format('c.%I', a.attname), ', '),"
	"   string_agg(format('p.%I OPERATOR(%s.%s) c.%I%s', b.attname, oprnamespace::regnamespace,"
	"    oprname, a.attname, ' COLLATE ' || nullif(b.attcollation, 0)::regcollation), ' AND '),"
	"   min(format(' HAVING c.%I <@ range_agg(p.%I)', a.attname, b.attname))"
	"    FILTER (WHERE place = cardinality(conkey))"
	"  FROM unnest(conkey, confkey, conpfeqop) WITH ORDINALITY u(own, referenced, operator, place)"
	"   JOIN pg_attribute a ON (a.attrelid, a.attnum) = (conrelid, own)"
	"   JOIN pg_attribute b ON (b.attrelid, b.attnum) = (confrelid, referenced)"
	"   JOIN pg_operator o ON o.oid = operator) q(columns, matches, covers)"
	" WHERE k.oid = $1::oid";

/*
 * The statements that make the key $1 NOT VALID.  Before 18 only a table's partitions can have
 * that.
 */
static const char invalidating_sql[] =
	"SELECT format('ALTER TABLE %s DROP CONSTRAINT %I;', conrelid::regclass, conname) || ("
	"  SELECT string_agg(format('ALTER TABLE %1$s ADD CONSTRAINT %2$I %3$s NOT VALID;"
	" COMMENT ON CONSTRAINT %2$I ON %1$s IS %4$L;', holder::regclass, conname,"
	"   pg_get_constraintdef(k.oid), obj_description(k.oid, 'pg_constraint')), '')"
	"  FROM (SELECT conrelid WHERE $2"
	"   UNION ALL SELECT relid FROM (" LEAVES_SQL ") l(relid) WHERE NOT $2) h(holder))"
	" FROM pg_constraint k, LATERAL (SELECT conrelid) w(oid) WHERE k.oid = $1::oid";

/* A foreign key of the target's. */
typedef struct DoubtfulKey
{
	Oid oid;
	char *table;
	char *referenced;
	char *label;
	bool readable;
	bool alterable;
} DoubtfulKey;

/* The sorted demands of the source's keys that the rows of these pairs satisfy by themselves. */
static List *
demands_met(Preflight *preflight, List *pairs)
{
	List *broken = NIL;
	List *demands = NIL;
	PGresult *result;
	ListCell *cell;

	foreach(cell, preflight->broken_keys)
		broken = lappend_oid(broken, ((BrokenKey *) lfirst(cell))->constraint);
	result = remote_query(preflight->source, source_keys_sql, 2,
						  tables_oid_array(pairs_side(pairs, false)), array_of_oids(broken));
	for (int row = 0; row < PQntuples(result); row++)
		demands = lappend(demands, remote_text(result, row, 0));
	return sorted_texts(demands);
}

/*
 * The target's valid foreign keys that a load of these tables may break, for keys_verify().  Those
 * that refer to them count only if the load deletes rows.
 */
List *
keys_in_doubt(Preflight *preflight, bool deletes)
{
	List *written = NIL;
	List *alike = NIL;
	List *keys = NIL;
	List *met;
	PGresult *result;
	ListCell *cell;

	foreach(cell, preflight->pairs)
	{
		TablePair *pair = lfirst(cell);

		if (pair->target == NULL || pair->fault != NULL)
			continue;
		written = lappend(written, pair);
		if (pair->target_name == NULL && pair->source->predicate == NULL)
			alike = lappend(alike, pair);
	}
	if (written == NIL || !preflight->target->replica_role)
		return NIL;
	result = remote_query(preflight->target, target_keys_sql, 3,
						  tables_oid_array(pairs_side(alike, true)),
						  tables_oid_array(pairs_side(written, true)), bool_text(deletes));
	if (PQntuples(result) == 0)
		return NIL;

	met = demands_met(preflight, alike);
	for (int row = 0; row < PQntuples(result); row++)
	{
		DoubtfulKey *key;

		if (remote_bool(result, row, 2) && sorted_has_text(met, PQgetvalue(result, row, 1)))
			continue;
		key = palloc(sizeof(DoubtfulKey));
		key->oid = remote_int(result, row, 0);
		key->table = remote_text(result, row, 4);
		key->referenced = remote_text(result, row, 5);
		key->label = psprintf("foreign key %s of table %s on node \"%s\"",
							  PQgetvalue(result, row, 3), key->table,
							  preflight->target->node->name);
		key->readable = remote_bool(result, row, 6);
		key->alterable = remote_bool(result, row, 7);
		keys = lappend(keys, key);
	}
	return keys;
}

/*
 * Refuse a copy that could leave orphans without knowing, or without the means to show it.  When an
 * unrouted stream loads some of its tables it keeps the others level, so no orphan is expected.
 */
void
keys_check(CopyPlan *plan, List *options)
{
	Preflight *preflight = plan->preflight;
	bool of_stream = option_value(options, "stream") != NULL;
	bool trusted = of_stream && preflight->routing == NULL && option_bool(options, "some");
	ListCell *cell;

	foreach(cell, keys_in_doubt(preflight, copy_may_delete(options)))
	{
		DoubtfulKey *key = lfirst(cell);

		if (!key->readable || !(key->alterable || trusted))
			preflight_error(
				preflight, ERRCODE_INSUFFICIENT_PRIVILEGE, key->table,
				psprintf("%s may not hold after the copy, and the role cannot %s", key->label,
						 key->readable ? "make it NOT VALID" : "read its tables to check it"),
				"Make the role a member of the owners of both tables, or drop the key there.");
		else if (!trusted)
			preflight_warning(
				preflight, key->table,
				psprintf(
					"%s is not checked until the rows are in, and some may have no match in %s",
					key->label, key->referenced),
				"It is then made NOT VALID.");
	}
}

/* The text that a query makes for a key, or NULL if the key has been dropped. */
static char *
text_for_key(const PGresult *result)
{
	return PQntuples(result) > 0 ? remote_text(result, 0, 0) : NULL;
}

/* Look for orphans under the keys of keys_in_doubt(), and make those that have one NOT VALID. */
void
keys_verify(Job *job, List *keys)
{
	ListCell *cell;

	foreach(cell, keys)
	{
		DoubtfulKey *key = lfirst(cell);
		Remote *target = job_target(job);
		char *sql = text_for_key(remote_query(target, orphan_query_sql, 1, int_text(key->oid)));

		if (sql == NULL || PQntuples(remote_exec(target, sql)) == 0)
			continue;
		if (!key->alterable)
			ereport(
				ERROR,
				(errcode(ERRCODE_FOREIGN_KEY_VIOLATION), errmsg("%s no longer holds", key->label),
				 errdetail("Rows have no match in %s, and the role cannot make the key NOT VALID.",
						   key->referenced),
				 errhint("Mend those rows, or drop the key, and resume the job.")));
		sql = text_for_key(remote_query(target, invalidating_sql, 2, int_text(key->oid),
										bool_text(target->version >= 180000)));
		if (sql == NULL)
			continue;
		(void) remote_exec(target, sql);
		job_say(
			job, WARNING,
			psprintf("%s is now NOT VALID: rows have no match in %s", key->label, key->referenced),
			"It still checks new rows. Mend the others, and use ALTER TABLE ... "
			"VALIDATE CONSTRAINT.");
	}
}

/*
 * The keys of one pair's table, or of the tree that takes its rows; "all" has those of all pairs.
 */
static List *
deferrable_keys_of(Remote *target, const TablePair *pair, List *all)
{
	const TableInfo *table = pair->tree != NULL ? pair->tree->target : pair->target;
	List *keys = NIL;
	ListCell *cell;

	if (table == NULL || all == NIL)
		return NIL;
	if (table->relkind == RELKIND_PARTITIONED_TABLE)
		return deferrable_keys(target, list_make1_oid(table->oid));
	foreach(cell, all)
		if (((DeferrableKey *) lfirst(cell))->table == table->oid)
			keys = lappend(keys, lfirst(cell));
	return keys;
}

/*
 * For each pair, the statements that must end a transaction that loads its table, or NULL.  They
 * read the table whole.  Loads take turns at them, so that each sees the rows of those before it.
 */
List *
keys_deferrable_checks(Preflight *preflight)
{
	Remote *target = preflight->target;
	List *all = deferrable_keys(target, tables_oids(pairs_side(preflight->pairs, true)));
	List *checks = NIL;
	ListCell *cell;

	foreach(cell, preflight->pairs)
	{
		List *keys = deferrable_keys_of(target, lfirst(cell), all);
		char *check = NULL;

		if (keys != NIL)
			check = psprintf(
				"%s;\nSELECT pg_advisory_xact_lock(hashtext('pg_tandem keys'), 0);\n%s;\n",
				pinned_settings_sql(target), deferrable_keys_check_sql(keys));
		checks = lappend(checks, check);
	}
	return checks;
}

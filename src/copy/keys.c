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

/*
 * The valid foreign keys.  Each comes with what it demands, whatever its name and its actions, and
 * with whether the role may check it, and make it NOT VALID.
 */
static const char keys_sql[] =
	"SELECT k.oid, children, parents, concat(own, confmatchtype, referenced),"
	"  quote_ident(conname), conrelid::regclass, confrelid::regclass,"
	"  (SELECT bool_and(has_schema_privilege(relnamespace, 'USAGE')"
	"    AND has_table_privilege(oid, 'SELECT') AND NOT row_security_active(oid))"
	"   FROM pg_class WHERE oid IN (conrelid, confrelid)),"
	"  (SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = conrelid)"
	"   AND has_any_column_privilege(confrelid, 'REFERENCES')"
	" FROM pg_constraint k,"
	"  LATERAL (SELECT e.* FROM (SELECT conrelid, conkey) w(oid, numbers),"
	"   LATERAL (" END_SQL ") e) c(children, own),"
	"  LATERAL (SELECT e.* FROM (SELECT confrelid, confkey) w(oid, numbers),"
	"   LATERAL (" END_SQL ") e) p(parents, referenced)"
	" WHERE contype = 'f' AND convalidated AND conparentid = 0 ORDER BY conrelid, conname";

enum
{
	KEY_OID,
	KEY_CHILDREN,
	KEY_PARENTS,
	KEY_DEMAND,
	KEY_NAME,
	KEY_TABLE,
	KEY_REFERENCED,
	KEY_READABLE,
	KEY_ALTERABLE
};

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

/* The sorted OIDs of the tables that hold the rows of one side of some pairs. */
static List *
leaves_of(Remote *remote, List *pairs, bool target)
{
	PGresult *result = remote_query(
		remote, "SELECT unnest(ARRAY(" LEAVES_SQL ")) FROM unnest($1::oid[]) w(oid)", 1,
		tables_oid_array(pairs_tables(pairs, target)));
	List *oids = NIL;

	for (int row = 0; row < PQntuples(result); row++)
		oids = lappend_oid(oids, remote_int(result, row, 0));
	return sorted_oids(oids);
}

/* Is any table at one end of a key among the sorted OIDs or, unless "inside", not among them? */
static bool
end_has_table(const PGresult *keys, int row, int end, const List *sorted, bool inside)
{
	ListCell *cell;

	foreach(cell, array_parse(PQgetvalue(keys, row, end)))
		if (sorted_has_oid(sorted, text_to_int(lfirst(cell))) == inside)
			return true;
	return false;
}

static bool
ends_are_within(const PGresult *keys, int row, const List *sorted)
{
	return !end_has_table(keys, row, KEY_CHILDREN, sorted, false) &&
		   !end_has_table(keys, row, KEY_PARENTS, sorted, false);
}

/* The sorted demands of the source's keys that the rows of these pairs satisfy by themselves. */
static List *
demands_met(Preflight *preflight, List *pairs)
{
	PGresult *keys = remote_exec(preflight->source, keys_sql);
	List *leaves = leaves_of(preflight->source, pairs, false);
	List *broken = NIL;
	List *demands = NIL;
	ListCell *cell;

	foreach(cell, preflight->broken_keys)
		broken = lappend_oid(broken, ((BrokenKey *) lfirst(cell))->constraint);
	broken = sorted_oids(broken);
	for (int row = 0; row < PQntuples(keys); row++)
		if (ends_are_within(keys, row, leaves) &&
			!sorted_has_oid(broken, remote_int(keys, row, KEY_OID)))
			demands = lappend(demands, remote_text(keys, row, KEY_DEMAND));
	return sorted_texts(demands);
}

static DoubtfulKey *
read_key(const Remote *target, const PGresult *keys, int row)
{
	DoubtfulKey *key = palloc(sizeof(DoubtfulKey));

	key->oid = remote_int(keys, row, KEY_OID);
	key->table = remote_text(keys, row, KEY_TABLE);
	key->referenced = remote_text(keys, row, KEY_REFERENCED);
	key->label = psprintf("foreign key %s of table %s on node \"%s\"",
						  PQgetvalue(keys, row, KEY_NAME), key->table, target->node->name);
	key->readable = remote_bool(keys, row, KEY_READABLE);
	key->alterable = remote_bool(keys, row, KEY_ALTERABLE);
	return key;
}

/*
 * The target's valid foreign keys that a load of these tables may break, for keys_verify().  Those
 * that refer to them count only if the load deletes rows.
 */
List *
keys_in_doubt(Preflight *preflight, bool deletes)
{
	Remote *target = preflight->target;
	List *written = NIL;
	List *alike = NIL;
	List *doubtful = NIL;
	List *written_leaves;
	List *alike_leaves;
	List *met;
	PGresult *keys;
	ListCell *cell;

	foreach(cell, preflight->pairs)
	{
		TablePair *pair = lfirst(cell);

		if (pair->target == NULL || pair->error != NULL)
			continue;
		written = lappend(written, pair);
		if (pair->target_name == NULL && pair->source->predicate == NULL)
			alike = lappend(alike, pair);
	}
	if (written == NIL || !target->replica_role)
		return NIL;
	keys = remote_exec(target, keys_sql);
	if (PQntuples(keys) == 0)
		return NIL;

	written_leaves = leaves_of(target, written, true);
	alike_leaves = leaves_of(target, alike, true);
	met = demands_met(preflight, alike);
	for (int row = 0; row < PQntuples(keys); row++)
	{
		bool touched = end_has_table(keys, row, KEY_CHILDREN, written_leaves, true) ||
					   (deletes && end_has_table(keys, row, KEY_PARENTS, written_leaves, true));
		bool holds = ends_are_within(keys, row, alike_leaves) &&
					 sorted_has_text(met, PQgetvalue(keys, row, KEY_DEMAND));

		if (touched && !holds)
			doubtful = lappend(doubtful, read_key(target, keys, row));
	}
	return doubtful;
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
			preflight_add_error(
				preflight, ERRCODE_INSUFFICIENT_PRIVILEGE, key->table,
				psprintf("%s may not hold after the copy, and the role cannot %s", key->label,
						 key->readable ? "make it NOT VALID" : "read its tables to check it"),
				"Make the role a member of the owners of both tables, or drop the key there.");
		else if (!trusted)
			preflight_add_warning(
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
		Remote *target = job_target_connection(job);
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
		job_add_message(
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
	List *all = deferrable_keys(target, tables_oids(pairs_tables(preflight->pairs, true)));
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

/*-------------------------------------------------------------------------
 * foreign_keys.c
 *	  Find the target's foreign keys that a load may break.
 *
 * Rows are loaded under the replica role, which does not check foreign keys.  A key is sure to hold
 * afterwards only if it holds on the source, and the tables at both its ends get exactly the
 * source's rows.  We say that any other key is "at risk".  check_foreign_keys.c reports such keys
 * beforehand, and run_foreign_keys.c verifies them once the rows are in.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/sorted.h"
#include "base/text.h"
#include "copy/foreign_keys.h"

/*
 * Describes one end of a key, given as "w": the OIDs of the tables that hold its rows, and an array
 * of the names of its schema, its table and its columns.
 */
#define END_SQL                                                                  \
	"SELECT ARRAY(" LEAVES_SQL "), ARRAY[nspname, relname] || ARRAY("            \
	"  SELECT attname FROM unnest(numbers) WITH ORDINALITY a(attnum, place)"     \
	"   JOIN pg_attribute USING (attnum) WHERE attrelid = w.oid ORDER BY place)" \
	" FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = w.oid"

/* The valid foreign keys of a node, with the columns that are listed below. */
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
	KEY_CHILDREN,  /* the OIDs of the tables that hold the referencing rows */
	KEY_PARENTS,   /* the same for the referenced rows */
	KEY_CONDITION, /* a text for what it requires, whatever its name and its actions */
	KEY_NAME,
	KEY_TABLE,
	KEY_REFERENCED,
	KEY_READABLE, /* may the role read both tables in full, to verify it? */
	KEY_ALTERABLE /* may the role make it NOT VALID? */
};

/*
 * Return the sorted OIDs of the tables that hold the rows of some pairs on one node.  "target" says
 * which node "remote" is.
 */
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

/*
 * Is any table at one end of a key among the sorted OIDs or, if "inside" is false, not among them?
 * "end" is KEY_CHILDREN or KEY_PARENTS.
 */
static bool
end_has_table(const PGresult *keys, int row, int end, const List *sorted, bool inside)
{
	ListCell *cell;

	foreach(cell, array_parse(PQgetvalue(keys, row, end)))
		if (sorted_has_oid(sorted, text_to_int(lfirst(cell))) == inside)
			return true;
	return false;
}

/* Are all tables at both ends of a key among the sorted OIDs? */
static bool
ends_are_within(const PGresult *keys, int row, const List *sorted)
{
	return !end_has_table(keys, row, KEY_CHILDREN, sorted, false) &&
		   !end_has_table(keys, row, KEY_PARENTS, sorted, false);
}

/*
 * Return the sorted conditions (see KEY_CONDITION) of the source's keys that the rows of these
 * pairs satisfy by themselves.  Keys that the routing may break do not count.
 */
static List *
conditions_met(Preflight *preflight, List *pairs)
{
	PGresult *keys = remote_exec(preflight->source, keys_sql);
	List *leaves = leaves_of(preflight->source, pairs, false);
	List *broken = NIL;
	List *conditions = NIL;
	ListCell *cell;

	foreach(cell, preflight->broken_keys)
		broken = lappend_oid(broken, ((BrokenKey *) lfirst(cell))->constraint);
	broken = sorted_oids(broken);
	for (int row = 0; row < PQntuples(keys); row++)
		if (ends_are_within(keys, row, leaves) &&
			!sorted_has_oid(broken, remote_int(keys, row, KEY_OID)))
			conditions = lappend(conditions, remote_text(keys, row, KEY_CONDITION));
	return sorted_texts(conditions);
}

/* Make a KeyAtRisk from a row of keys_sql. */
static KeyAtRisk *
read_key(const Remote *target, const PGresult *keys, int row)
{
	KeyAtRisk *key = palloc(sizeof(KeyAtRisk));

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
 * Return a KeyAtRisk for each valid foreign key of the target that a load of the pairs may break.
 *
 * A key that only refers to a loaded table counts only if the load "deletes" rows.  Without the
 * replica role the target checks its keys itself, and the result is NIL.
 */
List *
foreign_keys_at_risk(Preflight *preflight, bool deletes)
{
	Remote *target = preflight->target;
	List *written = NIL;
	List *identical = NIL;
	List *at_risk = NIL;
	List *written_leaves;
	List *identical_leaves;
	List *met;
	PGresult *keys;
	ListCell *cell;

	/* An "identical" table gets all the rows of the source's table of the same name. */
	foreach(cell, preflight->pairs)
	{
		TablePair *pair = lfirst(cell);

		if (pair->target == NULL || pair->error != NULL)
			continue;
		written = lappend(written, pair);
		if (pair->target_name == NULL && pair->source->predicate == NULL)
			identical = lappend(identical, pair);
	}
	if (written == NIL || !target->replica_role)
		return NIL;
	keys = remote_exec(target, keys_sql);
	if (PQntuples(keys) == 0)
		return NIL;

	written_leaves = leaves_of(target, written, true);
	identical_leaves = leaves_of(target, identical, true);
	met = conditions_met(preflight, identical);
	for (int row = 0; row < PQntuples(keys); row++)
	{
		bool touched = end_has_table(keys, row, KEY_CHILDREN, written_leaves, true) ||
					   (deletes && end_has_table(keys, row, KEY_PARENTS, written_leaves, true));
		bool holds = ends_are_within(keys, row, identical_leaves) &&
					 sorted_has_text(met, PQgetvalue(keys, row, KEY_CONDITION));

		if (touched && !holds)
			at_risk = lappend(at_risk, read_key(target, keys, row));
	}
	return at_risk;
}

/*-------------------------------------------------------------------------
 * run_foreign_keys.c
 *	  Verify, once the rows are in, the foreign keys that the load may have broken.
 *
 * A key with an orphan is made NOT VALID, so that the target never claims a constraint that does
 * not hold.  foreign_keys.c explains which keys are at risk.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "copy/copy.h"
#include "copy/foreign_keys.h"
#include "copy/run.h"
#include "node/dialect.h"

/* clang-format off */

/*
 * Builds the query that looks for an orphan under the key $1, comparing as the key does.  The last
 * column of a temporal key is a period, which the parent's rows must cover between them.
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
	"    oprname, a.attname, ' COLLATE ' || " COLLATION_NAME_SQL("b.attcollation") "),"
	"    ' AND '),"
	"   min(format(' HAVING c.%I <@ range_agg(p.%I)', a.attname, b.attname))"
	"    FILTER (WHERE place = cardinality(conkey))"
	"  FROM unnest(conkey, confkey, conpfeqop) WITH ORDINALITY u(own, referenced, operator, place)"
	"   JOIN pg_attribute a ON (a.attrelid, a.attnum) = (conrelid, own)"
	"   JOIN pg_attribute b ON (b.attrelid, b.attnum) = (confrelid, referenced)"
	"   JOIN pg_operator o ON o.oid = operator) q(columns, matches, covers)"
	" WHERE k.oid = $1::oid";

/* clang-format on */

/*
 * Builds the statements that make the key $1 NOT VALID.  $2 says that the server is 18 or later.
 * Before that, a partitioned table cannot have such a key, and each of its leaves gets one.
 */
static const char invalidating_sql[] =
	"SELECT format('ALTER TABLE %s DROP CONSTRAINT %I;', conrelid::regclass, conname) || ("
	"  SELECT string_agg(format('ALTER TABLE %1$s ADD CONSTRAINT %2$I %3$s NOT VALID;"
	" COMMENT ON CONSTRAINT %2$I ON %1$s IS %4$L;', holder::regclass, conname,"
	"   pg_get_constraintdef(k.oid), obj_description(k.oid, 'pg_constraint')), '')"
	"  FROM (SELECT conrelid WHERE $2"
	"   UNION ALL SELECT relid FROM (" LEAVES_SQL ") l(relid) WHERE NOT $2) h(holder))"
	" FROM pg_constraint k, LATERAL (SELECT conrelid) w(oid) WHERE k.oid = $1::oid";

/* Returns a row if one of the tables with the names $2 holds rows at an end of the key $1. */
static const char key_has_table_sql[] =
	"SELECT FROM pg_constraint k, unnest(ARRAY[conrelid, confrelid]) w(oid),"
	"  LATERAL (" LEAVES_SQL ") l(relid)"
	" WHERE k.oid = $1::oid AND relid IN (SELECT to_regclass(unnest($2::text[]))) LIMIT 1";

/* Return the SQL that one of the queries above has built, or NULL if the key has been dropped. */
static char *
text_for_key(const PGresult *result)
{
	return PQntuples(result) > 0 ? remote_text(result, 0, 0) : NULL;
}

/*
 * Look for orphans under each KeyAtRisk, and make the keys that have one NOT VALID.  Raise an error
 * if the role may not do that.
 */
void
copy_verify_foreign_keys(Job *job, List *keys)
{
	const char *awaited = option_value(job->options, OPTION_AWAITED);
	ListCell *cell;

	foreach(cell, keys)
	{
		KeyAtRisk *key = lfirst(cell);
		Remote *target = job_target_connection(job);
		char *sql = text_for_key(remote_query(target, orphan_query_sql, 1, int_text(key->oid)));

		if (awaited != NULL &&
			PQntuples(remote_query(target, key_has_table_sql, 2, int_text(key->oid), awaited)) > 0)
			continue;
		if (sql == NULL || PQntuples(remote_exec(target, sql)) == 0)
			continue;
		if (!key->alterable)
			ereport(ERROR,
					(errcode(ERRCODE_FOREIGN_KEY_VIOLATION),
					 errmsg("%s no longer holds", key->label),
					 errdetail("Rows have no match in %s, "
							   "and the role cannot make the key NOT VALID.",
							   key->referenced),
					 errhint("Correct those rows, or drop the key, and resume the job.")));
		sql = text_for_key(remote_query(target, invalidating_sql, 2, int_text(key->oid),
										bool_text(target->version >= 180000)));
		if (sql == NULL)
			continue;
		(void) remote_exec(target, sql);
		job_add_message(
			job, WARNING,
			psprintf("%s is now NOT VALID: rows have no match in %s", key->label, key->referenced),
			"It still checks new rows. Correct the others, and use ALTER TABLE ... "
			"VALIDATE CONSTRAINT.");
	}
}

/*-------------------------------------------------------------------------
 * carry_dropped.c
 *	  Keep the tables that the source has dropped for a while, in a schema of the target.
 *
 * A kept table has its rows, its owner and its grants, and nothing that would act on other tables
 * or hold up a later change.  The exception is the types of its columns.  To be rid of those takes
 * a rewrite, so a column becomes a text only once its type is in the way.
 *
 * The table's comment is its only record.  That says when it was dropped, and for which destination
 * it is kept, since streams that keep tables for different times may share a target.
 *
 * The statements are DO blocks that look at the target's catalog as they run, because a plan's
 * earlier statements have changed what we know of it.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "miscadmin.h"

#include "base/text.h"
#include "node/ddl.h"
#include "node/dialect.h"
#include "schema/carry.h"

/* Keeps one session from dropping the schema, or taking a name, that another is about to use. */
#define LOCK_KEY "hashtext('pg_tandem dropped'), 0"

/* How a comment shows a time.  These texts sort as the times do. */
#define TIME_TEXT(time) "to_char((" time ") AT TIME ZONE 'UTC', 'YYYY-MM-DD HH24:MI:SS.MS')"

/* No table is this old, and a much longer time would lead to no valid date. */
#define MAX_KEEP_MS (INT64CONST(1000) * 365 * 24 * 3600 * 1000)

/* The variables of a block: the table, and the names of the columns that are to become texts. */
#define DECLARATIONS                                     \
	"DECLARE kept regclass := %s; texts name[] := %s;\n" \
	" origin text := kept; command text; item record; new_name text; tries bigint;\n"

/* clang-format off */

/* This creates the schema, or checks its owner as meta_check_owner() does. */
static const char open_schema_sql[] =
	"PERFORM pg_advisory_xact_lock(" LOCK_KEY ");\n"
	"IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = '" DROPPED_SCHEMA "') THEN\n"
	" CREATE SCHEMA " DROPPED_SCHEMA ";\n"
	" FOR command IN SELECT format('REVOKE ALL ON SCHEMA %I FROM %s', nspname,\n"
	"   coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC'))\n"
	"  FROM pg_namespace, aclexplode(nspacl)\n"
	"  WHERE nspname = '" DROPPED_SCHEMA "' AND grantee <> nspowner\n"
	" LOOP EXECUTE command; END LOOP;\n"
	"END IF;\n"
	"FOR item IN SELECT nspname, nspowner::regrole FROM pg_namespace\n"
	" WHERE nspname = '" DROPPED_SCHEMA "' AND NOT pg_has_role(nspowner, current_user, 'MEMBER')\n"
	"  AND NOT pg_has_role(nspowner, " DATABASE_OWNER_SQL ", 'MEMBER')\n"
	"  AND (current_setting('is_superuser')::bool OR NOT pg_has_role(nspowner, 'USAGE'))\n"
	"LOOP RAISE object_not_in_prerequisite_state USING\n"
	" MESSAGE = format('schema %s belongs to role %s', item.nspname, item.nspowner),\n"
	" DETAIL = 'That role could take the tables that are kept there. '\n"
	"  || 'The schema must belong to the owner of the database, or to the user of the node.';\n"
	"END LOOP;\n";

/* This cuts the table off from its parents and its type.  A partition loses their triggers. */
static const char detach_sql[] =
	"FOR command IN\n"
	" SELECT format(CASE WHEN relispartition THEN 'ALTER TABLE %2$s DETACH PARTITION %1$s'\n"
	"   ELSE 'ALTER TABLE %s NO INHERIT %s' END, kept, inhparent::regclass)\n"
	"  FROM pg_inherits JOIN pg_class c ON c.oid = inhrelid WHERE inhrelid = kept\n"
	" UNION ALL SELECT format('ALTER TABLE %s NOT OF', kept)\n"
	"  FROM pg_class WHERE oid = kept AND reloftype <> 0\n"
	" UNION ALL SELECT format('ALTER TABLE %s NO FORCE ROW LEVEL SECURITY', kept)\n"
	"  FROM pg_class WHERE oid = kept AND relforcerowsecurity\n"
	" UNION ALL SELECT format('ALTER PUBLICATION %I DROP TABLE ONLY %s', pubname, kept)\n"
	"  FROM pg_publication p JOIN pg_publication_rel ON prpubid = p.oid\n"
	"  WHERE prrelid = kept AND pg_has_role(pubowner, 'USAGE')\n"
	"LOOP EXECUTE command; END LOOP;\n";

/*
 * This drops the table's parts, and converts its columns.  A part that has an address here goes
 * only if it depends on a user's object or on such a column.
 *
 * On 14, the dependencies of a generation expression are recorded for its column, and outlast the
 * expression.  Such a column cannot be converted, so a new one gets its values and its name.
 */
static const char strip_sql[] =
	"FOR command IN WITH converted AS (SELECT attname,\n"
	"  format('CASE WHEN num_nulls(%1$I) = 0 THEN concat(%1$I) END', attname) AS value,\n"
	"  EXISTS (SELECT FROM pg_depend WHERE refobjid NOT IN (attrelid, atttypid, attcollation)\n"
	"   AND (classid, objid, objsubid) = ('pg_class'::regclass, attrelid, attnum)) AS is_stuck\n"
	" FROM pg_attribute WHERE attrelid = kept AND attname = ANY (texts))\n"
	"SELECT statement FROM (\n"
	" SELECT 1, NULL::oid, NULL::oid, 0, format('DROP TRIGGER %I ON %s', tgname, kept)\n"
	"  FROM pg_trigger WHERE tgrelid = kept AND NOT tgisinternal\n"
	" UNION ALL SELECT 1, NULL, NULL, 0, format('DROP RULE %I ON %s', rulename, kept)\n"
	"  FROM pg_rewrite WHERE ev_class = kept\n"
	" UNION ALL SELECT 1, NULL, NULL, 0, format('DROP POLICY %I ON %s', polname, kept)\n"
	"  FROM pg_policy WHERE polrelid = kept\n"
	" UNION ALL SELECT 1, NULL, NULL, 0,\n"
	"   format('DROP STATISTICS %s.%I', stxnamespace::regnamespace, stxname)\n"
	"  FROM pg_statistic_ext WHERE stxrelid = kept\n"
	" UNION ALL SELECT 1, NULL, NULL, 0,\n"
	"   format('ALTER TABLE %s DROP CONSTRAINT %I', kept, conname)\n"
	"  FROM pg_constraint WHERE conrelid = kept AND contype = 'f' AND conparentid = 0\n"
	" UNION ALL SELECT 2, a.*, 0,\n"
	"   format('ALTER TABLE %s DROP CONSTRAINT IF EXISTS %I', kept, conname)\n"
	"  FROM pg_constraint c,\n"
	"   LATERAL (VALUES (c.tableoid, c.oid), ('pg_class'::regclass::oid, conindid)) a\n"
	"  WHERE conrelid = kept AND contype IN ('c', 'p', 'u', 'x')\n"
	" UNION ALL SELECT 3, 'pg_class'::regclass, indexrelid, 0,\n"
	"   format('DROP INDEX IF EXISTS %s', indexrelid::regclass)\n"
	"  FROM pg_index WHERE indrelid = kept\n"
	" UNION ALL SELECT 4, a.*, format('ALTER TABLE %s ALTER %I DROP %s', kept, attname,\n"
	"   CASE attgenerated WHEN '' THEN 'DEFAULT' ELSE 'EXPRESSION IF EXISTS' END)\n"
	"  FROM pg_attrdef d JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum),\n"
	"   LATERAL (SELECT d.tableoid, d.oid, 0 UNION ALL\n"
	"    SELECT 'pg_class'::regclass, adrelid, adnum WHERE attgenerated <> '') a\n"
	"  WHERE adrelid = kept\n"
	" UNION ALL SELECT 5, NULL, NULL, 0, format('ALTER TABLE %s ', kept)\n"
	"   || string_agg(format('ALTER %I TYPE text USING %s', attname, value), ', ')\n"
	"  FROM converted WHERE NOT is_stuck HAVING count(*) > 0\n"
	" UNION ALL SELECT 6, NULL, NULL, 0, format('ALTER TABLE %s ADD pg_tandem_kept text;'\n"
	"   || 'ALTER TABLE %1$s ALTER pg_tandem_kept TYPE text USING %2$s;'\n"
	"   || 'ALTER TABLE %1$s DROP %3$I;'\n"
	"   || 'ALTER TABLE %1$s RENAME pg_tandem_kept TO %3$I', kept, value, attname)\n"
	"  FROM converted WHERE is_stuck\n"
	" ) p(turn, class, part, subid, statement)\n"
	" WHERE class IS NULL OR EXISTS (SELECT FROM pg_depend\n"
	"  WHERE (classid, objid, objsubid) = (class, part, subid) AND refobjid >= 16384\n"
	"   AND refclassid <> 'pg_constraint'::regclass\n"
	"   AND ((refclassid, refobjid) <> ('pg_class'::regclass, kept) OR refobjsubid IN\n"
	"    (SELECT attnum FROM pg_attribute WHERE attrelid = kept AND attname = ANY (texts))))\n"
	" ORDER BY turn\n"
	"LOOP EXECUTE command; END LOOP;\n";

/*
 * This moves the table.  Its indexes, its sequences and its array type go with it, and any of their
 * names may be taken.  So all travel under temporary names, and then get their own or, failing
 * that, one with a number.  Only a rename makes PostgreSQL move an array type's name out of the
 * way.
 *
 * A work table may be dropped thousands of times, so the numbers go on from its OID after 9.
 */
static const char move_sql[] =
	"FOR item IN SELECT oid::regclass AS relation, relname, turn\n"
	" FROM pg_class, generate_series(1, 2) turn\n"
	" WHERE oid = ANY (ARRAY(SELECT kept::oid\n"
	"  UNION SELECT indexrelid FROM pg_index WHERE indrelid = kept\n"
	"  UNION SELECT seqrelid FROM pg_depend JOIN pg_sequence ON seqrelid = objid\n"
	"   WHERE (classid, refclassid, refobjid) = ('pg_class'::regclass, classid, kept)))\n"
	" ORDER BY turn, (oid = kept) = (turn = 1)\n"
	"LOOP\n"
	" new_name := CASE item.turn WHEN 1 THEN 'pg_tandem_kept_' || item.relation::oid\n"
	"  ELSE item.relname::text END;\n"
	" tries := 1;\n"
	" WHILE item.turn = 2 AND (EXISTS (SELECT FROM pg_class\n"
	"   WHERE (relname, relnamespace) = (new_name::name, '" DROPPED_SCHEMA "'::regnamespace))\n"
	"  OR EXISTS (SELECT FROM pg_type WHERE typelem = 0\n"
	"   AND (typname, typnamespace) = (new_name::name, '" DROPPED_SCHEMA "'::regnamespace))\n"
	"  OR EXISTS (SELECT FROM pg_constraint\n"
	"   WHERE (conrelid, conname) = (kept, new_name::name) AND contype = 'c' AND tries > 1))\n"
	" LOOP\n"
	"  tries := CASE tries WHEN 9 THEN kept::oid::bigint ELSE tries + 1 END;\n"
	"  new_name := item.relname;\n"
	"  WHILE octet_length(new_name || '_' || tries) > 63 LOOP\n"
	"   new_name := left(new_name, -1);\n"
	"  END LOOP;\n"
	"  new_name := new_name || '_' || tries;\n"
	" END LOOP;\n"
	" EXECUTE format('ALTER TABLE %s RENAME TO %I', item.relation, new_name);\n"
	" IF item.turn = 1 AND item.relation = kept THEN\n"
	"  EXECUTE format('ALTER TABLE %s SET SCHEMA " DROPPED_SCHEMA "', kept);\n"
	" END IF;\n"
	"END LOOP;\n";

/* This has the destination's token as a literal. */
#define COMMENT_SQL \
	"EXECUTE format('COMMENT ON TABLE %%s IS %%L', kept,\n" \
	" format('Was %%s. Dropped at %%s UTC by destination %%s.', origin,\n" \
	"  " TIME_TEXT("clock_timestamp()") ", %s));\n"

/* A condition: is "c" a kept table that we may change?  It reads no more than the schema holds. */
#define IS_KEPT \
	"c.oid = ANY (ARRAY(SELECT objid FROM pg_depend WHERE classid = 'pg_class'::regclass" \
	"  AND refclassid = 'pg_namespace'::regclass" \
	"  AND refobjid = to_regnamespace('" DROPPED_SCHEMA "')))" \
	" AND relkind = 'r' AND pg_has_role(relowner, 'USAGE')" \
	" AND has_schema_privilege(relnamespace, 'USAGE')"

/*
 * The kept tables that need the object $2 of the system catalog $1, at any depth: each one's name,
 * the columns that need it, and whether the table as a whole does.
 */
static const char in_the_way_sql[] =
	"WITH RECURSIVE kept AS (SELECT c.oid FROM pg_class c WHERE " IS_KEPT "),"
	" users(class, oid, subid) AS (SELECT $1::oid, $2::oid, 0 WHERE EXISTS (TABLE kept)"
	"  UNION SELECT d.* FROM users u, LATERAL ("
	"   SELECT classid, objid, objsubid FROM pg_depend"
	"    WHERE (refclassid, refobjid) = (class, u.oid)"
	"   UNION ALL SELECT 'pg_type'::regclass, reltype, 0 FROM pg_class c"
	"    WHERE (c.tableoid, c.oid) = (class, u.oid) AND reltype <> 0) d)"
	" SELECT oid::regclass, array_remove(array_agg(attname), NULL), bool_or(subid = 0)"
	" FROM users JOIN kept USING (oid) LEFT JOIN pg_attribute ON (attrelid, attnum) = (oid, subid)"
	" WHERE class = 'pg_class'::regclass GROUP BY oid";

/*
 * The tables that have been kept for the destination with the token $1 for $2 milliseconds.  One
 * that the user has given another comment is not among them.
 */
static const char expired_sql[] =
	"SELECT c.oid::regclass FROM pg_class c WHERE " IS_KEPT
	"  AND substring(obj_description(c.oid, 'pg_class')"
	"   FROM ' Dropped at ([-0-9 :.]+) UTC by destination ' || $1 || '[.]$') COLLATE \"C\""
	"   <= " TIME_TEXT("clock_timestamp() - $2::bigint * interval '1 ms'");

/* This returns a row if the schema is empty, and we could both drop it and create it again. */
static const char unused_schema_sql[] =
	"SELECT FROM pg_namespace n WHERE nspname = '" DROPPED_SCHEMA "'"
	" AND pg_has_role(nspowner, 'USAGE') AND has_database_privilege(current_database(), 'CREATE')"
	" AND NOT EXISTS (SELECT FROM pg_depend"
	"  WHERE refclassid = n.tableoid AND refobjid = n.oid AND deptype = 'n')";

/* clang-format on */

/* Return a DO block, in dollar quotes that no name in it can end. */
static char *
block_sql(const char *declarations, const char *statements)
{
	char *code = psprintf("%sBEGIN\n%sEND", declarations, statements);
	char *quote = "$do$";

	for (int n = 1; strstr(code, quote) != NULL; n++)
		quote = psprintf("$do%d$", n);
	return psprintf("DO %s %s %s", quote, code, quote);
}

/*
 * Would a column stand in the way of its own plan, through what it or its type depends on?  The row
 * type of a relation always counts, so that no kept table needs another.
 */
static bool
needs_changing_type(const SchemaObject *user)
{
	ListCell *cell;

	check_stack_depth();
	foreach(cell, user->dependencies)
	{
		const SchemaObject *used = lfirst(cell);

		if (used->kind == KIND_TABLE || used->kind == KIND_VIEW)
			return true;
		if (!object_is_type(used) && used->kind != KIND_EXTENSION && !object_is(used, "COLLATION"))
			continue;
		if (used->work->drop || needs_changing_type(used) ||
			(used->kind == KIND_COMPOSITE && object_differs(used, PROP_PARTS)))
			return true;
	}
	return false;
}

/* Return the statement that takes the place of DROP TABLE, for the destination with a token. */
char *
carry_keep_dropped_sql(const SchemaObject *table, const char *token)
{
	List *texts = NIL;
	ListCell *cell;

	foreach(cell, object_parts(table, KIND_COLUMN))
		if (needs_changing_type(lfirst(cell)))
			texts = lappend(texts, pstrdup(((SchemaObject *) lfirst(cell))->name));
	return block_sql(psprintf(DECLARATIONS, sql_literal(object_sql(table)),
							  sql_literal(array_of_texts(texts))),
					 psprintf("%s%s%s%s" COMMENT_SQL, open_schema_sql, detach_sql, strip_sql,
							  move_sql, sql_literal(token)));
}

/*
 * Run some statements of PL/pgSQL in a transaction of their own, and return whether that has
 * worked.  A failure is caught on the target, since it is no news for the log there.
 */
static bool
try_block(Remote *target, const char *declarations, const char *statements)
{
	char *guarded = psprintf("%sSET LOCAL pg_tandem_script.done = on;\n"
							 "EXCEPTION WHEN OTHERS THEN NULL;\n",
							 statements);
	PGresult *done = remote_exec(
		target, psprintf("%s%s; SELECT WHERE current_setting('pg_tandem_script.done', true) = 'on'",
						 ddl_lock_timeout_sql, block_sql(declarations, guarded)));

	return PQntuples(done) > 0;
}

/* Drop a kept table, unless it is locked or the user has made something that needs it. */
static bool
try_to_drop(Remote *target, const char *table)
{
	return try_block(target, "",
					 psprintf("DROP TABLE %s;\n", table));
}

/* Can a kept table make a statement fail in this way, by its columns or by the values in them? */
static bool
may_be_caused_by_kept_table(int sqlstate)
{
	return sqlstate == ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST ||
		   sqlstate == ERRCODE_FEATURE_NOT_SUPPORTED || sqlstate == ERRCODE_RAISE_EXCEPTION ||
		   ERRCODE_TO_CATEGORY(sqlstate) == ERRCODE_DATA_EXCEPTION ||
		   ERRCODE_TO_CATEGORY(sqlstate) == ERRCODE_INTEGRITY_CONSTRAINT_VIOLATION;
}

/*
 * Make the kept tables do without the object of a step that has failed, and return whether any has
 * changed.  Their columns become texts.  A table goes only if it needs the object as a whole, as it
 * does its access method.  The connection must not be in a transaction.
 */
bool
dropped_tables_make_way(Remote *target, const StepFailure *failure)
{
	const ObjectAddress *object = &failure->step->altered;
	bool has_changed = false;
	PGresult *tables;

	if (failure->step->sql == NULL || !OidIsValid(object->classId) ||
		!may_be_caused_by_kept_table(failure->sqlstate))
		return false;
	tables = remote_query(target, in_the_way_sql, 2, int_text(object->classId),
						  int_text(object->objectId));
	for (int row = 0; row < PQntuples(tables); row++)
	{
		const char *table = PQgetvalue(tables, row, 0);

		if (!remote_bool(tables, row, 2))
			has_changed |= try_block(
				target,
				psprintf(DECLARATIONS, sql_literal(table), sql_literal(PQgetvalue(tables, row, 1))),
				strip_sql);
		else if (failure->sqlstate == ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST)
			has_changed |= try_to_drop(target, table);
	}
	return has_changed;
}

/*
 * Drop the tables that have been kept long enough for the destination with a token, and the schema
 * with the last.  What cannot go now is left to the next call.  The connection must not be in a
 * transaction.
 */
void
dropped_tables_expire(Remote *target, const char *token, int64 keep_ms)
{
	PGresult *tables =
		remote_query(target, expired_sql, 2, token, int_text(Min(keep_ms, MAX_KEEP_MS)));

	for (int row = 0; row < PQntuples(tables); row++)
		(void) try_to_drop(target, PQgetvalue(tables, row, 0));
	if (PQntuples(remote_exec(target, unused_schema_sql)) > 0)
		(void) try_block(target, "",
						 "PERFORM pg_advisory_xact_lock(" LOCK_KEY ");\n"
						 "DROP SCHEMA " DROPPED_SCHEMA ";\n");
}

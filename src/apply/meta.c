/*-------------------------------------------------------------------------
 * meta.c
 *	  The schema tandem_meta, in which jobs and streams keep their records on a target.
 *
 * All of them share the schema.  The first creates it and the last drops it.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "apply/apply_internal.h"
#include "node/dialect.h"

/* Keeps one session from dropping the schema while another is about to use it. */
#define LOCK_SCHEMA_SQL "SELECT pg_advisory_xact_lock(hashtext('pg_tandem schema'), 0);"

/*
 * Raise an error if the schema belongs to a role that we cannot trust.  A schema's owner can swap
 * our tables for its own, whose triggers would run as us.  So it must be a role that can become us
 * anyway, the database's owner, or one whose privileges we were granted.
 */
void
meta_check_owner(Remote *target)
{
	PGresult *untrusted = remote_exec(
		target,
		"SELECT nspowner::regrole FROM pg_namespace WHERE nspname = '" META_SCHEMA "'"
		" AND NOT pg_has_role(nspowner, current_user, 'MEMBER')"
		" AND NOT pg_has_role(nspowner, " DATABASE_OWNER_SQL ", 'MEMBER')"
		" AND (current_setting('is_superuser')::bool OR NOT pg_has_role(nspowner, 'USAGE'))");

	if (PQntuples(untrusted) > 0)
		ereport(ERROR,
				(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				 errmsg("schema %s on node \"%s\" belongs to role %s", META_SCHEMA,
						target->node->name, PQgetvalue(untrusted, 0, 0)),
				 errdetail("That role could change what is recorded there, and act as the node's "
						   "user."),
				 errhint("Give the schema to the database's owner, and grant USAGE and CREATE on "
						 "it to the roles that use it.")));
}

/*
 * Add a finding for each publication FOR ALL TABLES on the target.  It would send our records to
 * its subscribers, which lack those tables and would stop for good.
 */
void
meta_check_publications(Preflight *preflight)
{
	PGresult *names = remote_exec(preflight->target, META_PUBLICATIONS_SQL " ORDER BY 1");

	for (int row = 0; row < PQntuples(names); row++)
		preflight_add_error(
			preflight, ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, remote_text(names, row, 0),
			psprintf("publication \"%s\" on node \"%s\" is FOR ALL TABLES, so the records that "
					 "pg_tandem keeps in schema " META_SCHEMA " would stop its subscribers",
					 PQgetvalue(names, row, 0), preflight->target->node->name),
			"In one transaction, drop that publication and create it again FOR TABLE or "
			"FOR TABLES IN SCHEMA.");
}

/* Make the same check outside a preflight, and raise its finding as an error. */
void
meta_require_unpublished(Remote *target)
{
	Preflight preflight = {.target = target};

	meta_check_publications(&preflight);
	preflight_raise_if_errors(&preflight);
}

/* Run "begin_sql", and then make sure that the schema exists and can be trusted. */
static void
provide_schema(Remote *target, const char *begin_sql)
{
	PGresult *schema =
		remote_exec(target, psprintf("%s" LOCK_SCHEMA_SQL
									 "SELECT FROM pg_namespace WHERE nspname = '" META_SCHEMA "'",
									 begin_sql));

	if (PQntuples(schema) > 0)
		meta_check_owner(target);
	else
	{
		/* Default privileges must not open it to everybody. */
		(void) remote_exec(target, "CREATE SCHEMA " META_SCHEMA ";"
								   " REVOKE ALL ON SCHEMA " META_SCHEMA " FROM PUBLIC");
	}
}

/* Begin a transaction in which the schema exists and can be trusted.  The caller commits it. */
void
meta_begin(Remote *target)
{
	meta_require_unpublished(target);
	provide_schema(target, "BEGIN;");
}

/* The same, in the connection's open transaction, for objects that no publication sends. */
void
meta_provide_schema(Remote *target)
{
	provide_schema(target, "");
}

/*
 * Drop the schema if it is empty and ours, and ignore any error.  We look first, because an attempt
 * that fails would show in the node's log.
 */
void
meta_drop_schema(Remote *target)
{
	PGresult *unused = remote_try(
		target, "BEGIN READ WRITE;" LOCK_SCHEMA_SQL
				"SELECT FROM pg_namespace n WHERE nspname = '" META_SCHEMA "'"
				" AND pg_has_role(nspowner, 'USAGE') AND NOT EXISTS (SELECT FROM pg_depend"
				"  WHERE refclassid = n.tableoid AND refobjid = n.oid AND deptype = 'n')");

	if (PQntuples(unused) > 0)
		(void) remote_try(target, "DROP SCHEMA " META_SCHEMA);
	(void) remote_try(target, "COMMIT");
}

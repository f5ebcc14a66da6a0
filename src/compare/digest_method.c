/*-------------------------------------------------------------------------
 * digest_method.c
 *	  Choose the fastest way of hashing rows that gives the same hashes on both nodes.
 *
 * The nodes may differ in version, encoding or byte order, and either may lack the extension.
 * Instead of reasoning about that, we have both hash the same probe row and compare the results.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "compare/digest.h"

/* A row with a value of each kind.  Two nodes that hash it alike hash any row alike. */
#define PROBE_VALUES                                                                             \
	"-2::int, 4294967297::bigint, 'probe'::text, 1.50::numeric, '{\"a\": [1.0, \"b\"]}'::jsonb," \
	" '2001-02-03 04:05:06.789+00'::timestamptz, '1 mon 2 days 3 s'::interval, 0.1::float8,"     \
	" NULL::text"

/*
 * Return a row for each of our two digest functions that the role may call.  They must belong to
 * the extension, since functions that merely have these names could be anybody's.
 */
static const char digest_functions_sql[] =
	"SELECT FROM pg_extension e"
	" JOIN pg_depend d ON (refclassid, refobjid, deptype) = (e.tableoid, e.oid, 'e')"
	" JOIN pg_proc p ON (p.tableoid, p.oid) = (classid, objid)"
	" WHERE extname = 'pg_tandem' AND proname IN ('digest_sums', 'digest_rows')"
	"  AND has_schema_privilege(pronamespace, 'USAGE')"
	" AND has_function_privilege(p.oid, 'EXECUTE')";

typedef struct ResultPair
{
	PGresult *source;
	PGresult *target;
} ResultPair;

/* Run the same SQL on both nodes at once, and get each one's result with "finish". */
static ResultPair
run_on_both(Remote *source, Remote *target, const char *sql, PGresult *(*finish)(Remote *remote))
{
	ResultPair results;

	remote_send(source, sql);
	remote_send(target, sql);
	results.source = finish(source);
	results.target = finish(target);
	return results;
}

/* Did both nodes succeed, and return the same single value? */
static bool
results_agree(ResultPair results)
{
	return !remote_failed(results.source) && !remote_failed(results.target) &&
		   strcmp(PQgetvalue(results.source, 0, 0), PQgetvalue(results.target, 0, 0)) == 0;
}

/* Do the nodes have the same encoding, and do their built-in hash functions agree? */
static bool
can_use_sql(Remote *source, Remote *target)
{
	char *sql = psprintf("SELECT concat(%s, ' ', hashint4extended(1, 4294967297), ' ',"
						 " uuid_hash_extended(md5('')::uuid, 1), ' ', getdatabaseencoding())",
						 digest_text_hash_sql(DIGEST_SQL, PROBE_VALUES));

	return results_agree(run_on_both(source, target, sql, remote_finish));
}

/* Can both nodes run our C functions, and do those agree? */
static bool
can_use_c(Remote *source, Remote *target)
{
	ResultPair results = run_on_both(source, target, digest_functions_sql, remote_finish);

	if (PQntuples(results.source) != 2 || PQntuples(results.target) != 2)
		return false;

	/* The call may still fail, and that must not abort the transaction that holds the snapshot. */
	results = run_on_both(source, target,
						  psprintf("SAVEPOINT probe; SELECT tandem.digest_sums(%s::text, 0::int)",
								   sql_literal("SELECT " PROBE_VALUES)),
						  remote_try_finish);
	(void) run_on_both(source, target, "ROLLBACK TO probe; RELEASE probe", remote_finish);
	return results_agree(results);
}

/*
 * Return the fastest method on which the nodes agree, but none faster than "fastest".  Both
 * connections must be in transactions.
 *
 * The C method requires that the SQL method would do too, because rows are finally judged by
 * its hash of their text.
 */
DigestMethod
digest_choose_method(Remote *source, Remote *target, DigestMethod fastest)
{
	if (fastest == DIGEST_PORTABLE || !can_use_sql(source, target))
		return DIGEST_PORTABLE;
	if (fastest == DIGEST_SQL || !can_use_c(source, target))
		return DIGEST_SQL;
	return DIGEST_C;
}

/*
 * Choose a job's digest method and store it as an option, which all its compare and repair tasks
 * need.  Both connections of job->preflight must be in transactions.
 */
void
compare_choose_digest(Job *job)
{
	DigestMethod method = digest_choose_method(job->preflight->source, job->preflight->target,
											   DIGEST_C);

	ereport(DEBUG1,
			(errmsg_internal("pg_tandem job %s hashes rows by method \"%s\"", job->id_text,
							 digest_method_words[method])));
	job_set_option(job, "digest", digest_method_words[method]);
}

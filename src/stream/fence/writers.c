/*-------------------------------------------------------------------------
 * writers.c
 *	  Find the transactions that wrote to a fence's tables before it was closed.
 *
 * A statement locks a table before its trigger reads the flag, and keeps that lock until its commit
 * is visible.  So once the flag is closed, all that may still commit a write are among the holders
 * of such locks, even one that has no transaction ID yet.  Later holders can only fail.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "stream/fence/internal.h"

struct FenceWriters
{
	Remote *node;
	const char *token;
	char *transactions; /* an array of their virtual transaction IDs; NULL if there were none */
};

/*
 * A format for the end of a query on the locks "l" that writers have, given the fence's token.  We
 * cannot see a table that a transaction is creating, but that transaction has locked the schema.
 */
#define FROM_WRITE_LOCKS_SQL                                                               \
	" FROM pg_locks l WHERE granted"                                                       \
	" AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"     \
	" AND CASE locktype"                                                                   \
	"  WHEN 'relation' THEN mode ~ 'Exclusive' AND mode <> 'ShareUpdateExclusiveLock'"     \
	"   AND (SELECT true FROM pg_trigger WHERE tgrelid = relation"                         \
	"    AND tgfoid = " FENCE_FUNCTION_SQL " LIMIT 1)"                                     \
	"  WHEN 'object' THEN classid = 'pg_namespace'::regclass AND objid NOT IN (SELECT oid" \
	"   FROM pg_namespace WHERE nspname ~ '^(pg_|(tandem_meta|tandem_dropped)$)') END"

/* Note who is writing to the tables of a fence that has been closed.  "node" must stay open. */
FenceWriters *
fence_find_writers(Remote *node, const char *token)
{
	FenceWriters *writers = palloc(sizeof(FenceWriters));
	char *sql =
		psprintf("SELECT array_agg(DISTINCT virtualtransaction)" FROM_WRITE_LOCKS_SQL, token);

	writers->node = node;
	writers->token = token;
	writers->transactions = remote_text(remote_exec(node, sql), 0, 0);
	return writers;
}

/*
 * Return a sentence that names one of the writers that has not ended, or NULL if all have.
 *
 * PREPARE may pass a transaction's locks on under another virtual ID, and on the way they may show
 * with a local ID of zero.  So any holder of those two kinds counts.
 */
char *
fence_remaining_writer(FenceWriters *writers)
{
	PGresult *result;

	if (writers->transactions == NULL)
		return NULL;
	result = remote_query(
		writers->node,
		psprintf("SELECT relation::regclass, " LOCK_HOLDER_SQL FROM_WRITE_LOCKS_SQL
				 " AND (virtualtransaction = ANY ($1::text[]) OR pid IS NULL"
				 "  OR virtualtransaction ~ '/0$') LIMIT 1",
				 writers->token),
		1, writers->transactions);
	if (PQntuples(result) == 0)
		return NULL;
	if (PQgetisnull(result, 0, 0))
		return psprintf("A definition is being changed by %s.",
						sanitize_text(PQgetvalue(result, 0, 1)));
	return psprintf("Table %s is being written by %s.", PQgetvalue(result, 0, 0),
					sanitize_text(PQgetvalue(result, 0, 1)));
}

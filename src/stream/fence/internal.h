/*-------------------------------------------------------------------------
 * internal.h
 *	  What the files of stream/fence share with each other only.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_FENCE_INTERNAL_H
#define TANDEM_STREAM_FENCE_INTERNAL_H

#include "apply/apply.h"
#include "node/fence_objects.h"
#include "stream/fence/fence.h"

/* A format for the qualified name of a fence's flag and trigger function, given its token. */
#define FENCE_NAME META_SCHEMA "." FENCE_PREFIX "%s"

/* A format for an expression that gives its rules; see triggers.c. */
#define FENCE_RULES FENCE_NAME "_rules()"

/* This ends a query on the flags "c" of a node's fences.  More conditions may follow with AND. */
#define FROM_FLAGS_SQL                                                              \
	" FROM pg_class c WHERE relnamespace = to_regnamespace('" META_SCHEMA "')::oid" \
	" AND relkind = 'S' AND starts_with(relname, '" FENCE_PREFIX "')"

/* A format for the same for one fence, given its token. */
#define FROM_FLAG_SQL FROM_FLAGS_SQL " AND relname = '" FENCE_PREFIX "%s'"

/* A format for the OID of a fence's trigger function, given its token. */
#define FENCE_FUNCTION_SQL                                          \
	"(SELECT oid FROM pg_proc WHERE proname = '" FENCE_PREFIX "%s'" \
	" AND pronamespace = to_regnamespace('" META_SCHEMA "')::oid LIMIT 1)"

/* A condition on a row of pg_class: may the role add triggers to the table, and drop them? */
#define MAY_ALTER_SQL \
	"(pg_has_role(relowner, 'USAGE') AND has_schema_privilege(relnamespace, 'USAGE'))"

/*
 * A format for the statements that drop a table's triggers, as an aggregate over their rows.  DROP
 * TRIGGER would begin with a weaker lock, and we must not wait while we hold one.
 */
#define DROP_TRIGGERS_SQL                               \
	"format('LOCK TABLE ONLY %%s;', tgrelid::regclass)" \
	" || string_agg(format('DROP TRIGGER %%I ON %%s;', tgname, tgrelid::regclass), '')"

/* While this setting is "on", the event triggers of fences do nothing. */
#define FENCING_SETTING "pg_tandem.fencing"

/*
 * This begins a transaction that runs DDL.  The node's own event triggers may write to its tables,
 * so it is admitted by the fences.
 */
#define BEGIN_FENCING_SQL \
	"BEGIN READ WRITE; SET LOCAL " WRITER_SETTING " = on; SET LOCAL " FENCING_SETTING " = on;"

/* For how long we go on trying without progress, if the call would otherwise fail. */
#define FENCE_PATIENCE_MS 10000

/* Statements for some tables, each of which must be locked for its own. */
typedef struct Alteration
{
	const char *query; /* lists what is left to do: a table's OID, and the statements for it */
	bool exclusive;	   /* do they take ACCESS EXCLUSIVE, and not SHARE ROW EXCLUSIVE? */
	int patience_ms;   /* for how long to go on without progress */
	int max_wait_ms;   /* as in a Fence */
} Alteration;

/* One of the fences that a node has. */
typedef struct InstalledFence
{
	char *token;
	char *owner;
	bool is_ours; /* does it belong to the connection's role?  We run no function of another's. */
} InstalledFence;

/* An expression that names the holder of the row "l" of pg_locks, but not its statement. */
#define LOCK_HOLDER_SQL                                                                           \
	"CASE WHEN l.pid IS NULL THEN 'prepared transaction' || coalesce((SELECT ' ' ||"              \
	"   quote_literal(gid) FROM pg_prepared_xacts JOIN pg_locks x ON transactionid = transaction" \
	"  WHERE x.virtualtransaction = l.virtualtransaction LIMIT 1), '')"                           \
	" ELSE 'process ' || l.pid || coalesce((SELECT ' (' || concat_ws(', ', 'role ' || usename,"   \
	"   nullif(application_name, ''), host(client_addr)) || ')'"                                  \
	"  FROM pg_stat_activity a WHERE a.pid = l.pid AND usename IS NOT NULL), '') END"

/* fence.c */
extern void fence_add_triggers(Remote *node, const char *token, int max_wait_ms);

/* functions.c */
extern char *fence_rules_function_sql(const char *token, const char *rules);
extern char *fence_functions_sql(const Fence *fence, const char *rules, const char *login_role);
extern char *fence_event_trigger_sql(const Fence *fence, const char *login_role);

/* triggers.c */
extern char *fence_rules(const Remote *node, const char *token, List *tables, List *exclude);
extern char *fence_selection_sql(const char *token, const char *rules, const char *scope);
extern char *fence_missing_triggers_sql(const char *token, const char *rules, const char *scope);

/* alter_tables.c */
extern char *fence_alter_tables(Remote *node, const Alteration *alteration);

/* flag.c */
extern void fence_reset_flag(Remote *node, const char *token, FenceState state);
extern void fence_flush_commits(Remote *node, const char *token);
extern List *fence_list_installed(Remote *node);

/* fence_catalog.c */
extern void fence_record_insert(const char *node, const Fence *fence);
extern void fence_record_closed(const char *token, const char *node, bool closed);
extern void fence_record_delete(const char *token, const char *node);

#endif /* TANDEM_STREAM_FENCE_INTERNAL_H */

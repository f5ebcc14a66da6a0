/*-------------------------------------------------------------------------
 * dialect.h
 *	  What the oldest nodes lack, and SQL that does without it.
 *
 * The extension needs PostgreSQL 14, but a node may run 12 or 13.  A query for a node is written
 * once for all versions, with the macros below in place of what came later.  Two more things differ
 * before 14.  The elements of an array must have exactly the type of a value that is added to it or
 * removed from it.  And pg_identify_object() fails for an object that has been dropped.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_DIALECT_H
#define TANDEM_DIALECT_H

#include "node/remote.h"

#define OLDEST_NODE_VERSION 120000

/* Is it older than any version that the extension runs on? */
#define remote_is_old(remote) ((remote)->version < 140000)

/* Can it read a range of ctids without scanning the whole table? */
#define remote_scans_page_ranges(remote) ((remote)->version >= 140000)

/* Can pgoutput send logical decoding messages?  If not, it does send every empty transaction. */
#define remote_sends_messages(remote) ((remote)->version >= 140000)

/* Does it have the settings idle_session_timeout and client_connection_check_interval? */
#define remote_watches_sessions(remote) ((remote)->version >= 140000)

/* dialect.c */
extern bool remote_walsender_refuses_scripts(const Remote *remote);
extern bool remote_omits_toasted_keys(const Remote *remote);
extern bool remote_overlooks_publishing(const Remote *remote);
extern char *remote_replica_role_hint(const Remote *remote);

/* clang-format off */

/*
 * A column of a system catalog's row, or "otherwise" on a node that lacks the column.  The name is
 * then resolved in the enclosing query.  This costs far less than to_jsonb() of the row.
 */
#define NEWER_COLUMN(row, column, otherwise) \
	"(SELECT (SELECT " column " FROM (SELECT " row ".*) present)" \
	" FROM (SELECT " otherwise ") absent(" column "))"

/* The name of a collation, as a cast to regcollation would print it; null for an OID of zero. */
#define COLLATION_NAME_SQL(oid) \
	"(SELECT concat(CASE WHEN NOT pg_collation_is_visible(named.oid)" \
	"  THEN named.collnamespace::regnamespace || '.' END, quote_ident(named.collname))" \
	" FROM pg_collation named WHERE named.oid = " oid ")"

/* The role pg_database_owner, or where there is none, the role that would be its member. */
#define DATABASE_OWNER_SQL \
	"(SELECT coalesce(to_regrole('pg_database_owner')::oid, datdba) FROM pg_database" \
	" WHERE datname = current_database())"

/* The xid in a result of the txid functions, which every version has. */
#define XID_SQL(txid) "(" txid " & 4294967295)::text::xid"

/* A FROM item "s" that has the xmax of the present snapshot, and the array xip of what it skips. */
#define SNAPSHOT_SQL \
	"(SELECT " XID_SQL("txid_snapshot_xmax(now)") "," \
	" ARRAY(SELECT " XID_SQL("txid_snapshot_xip(now)") ")" \
	" FROM txid_current_snapshot() now) s(xmax, xip)"

/* clang-format on */

#endif /* TANDEM_DIALECT_H */

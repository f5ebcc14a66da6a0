/*-------------------------------------------------------------------------
 * pgbouncer.h
 *	  Pause and redirect a PgBouncer through its admin console.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_NODE_PGBOUNCER_H
#define TANDEM_NODE_PGBOUNCER_H

#include "node/remote.h"

/* One of the databases that a PgBouncer offers, as SHOW DATABASES has it. */
typedef struct PoolerEntry
{
	char *host; /* a list with commas; empty for the default Unix-domain socket */
	char *port;
	char *database;
	bool is_paused;
} PoolerEntry;

/* All that we know of how a node's database can be reached. */
typedef struct ServerAddress
{
	char *database;
	List *hosts; /* names, numeric addresses and socket directories */
	List *ports;
	List *machine; /* if it runs on this machine, the addresses of that; else NIL */
} ServerAddress;

extern Remote *pgbouncer_connect(const NodeInfo *node);
extern PoolerEntry *pgbouncer_read_entry(Remote *console, const char *name);
extern void pgbouncer_require_admin(Remote *console, const char *name);
extern void pgbouncer_pause(Remote *console, const char *name);
extern void pgbouncer_reload(Remote *console);
extern void pgbouncer_resume(Remote *console, const char *name);

extern ServerAddress *server_address_read(Remote *server);
extern bool pgbouncer_leads_to(Remote *console, const PoolerEntry *entry,
							   const ServerAddress *server, const ServerAddress *other);
extern char *pooler_entry_text(const PoolerEntry *entry);

#endif /* TANDEM_NODE_PGBOUNCER_H */

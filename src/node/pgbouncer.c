/*-------------------------------------------------------------------------
 * pgbouncer.c
 *	  Pause and redirect a PgBouncer through its admin console.
 *
 * The console takes no SQL, so its session gets no settings and its waits are not
 * looked into.  A database stays paused when the session that paused it ends.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "common/ip.h"
#include "libpq/ifaddr.h"

#include "base/text.h"
#include "node/pgbouncer.h"
#include "node/remote_internal.h"

#define CONSOLE_HINT                                                                 \
	"The node must lead to PgBouncer's database \"pgbouncer\", as one of its users " \
	"in admin_users."

/* How well a pooler's entry fits a server. */
typedef enum Fit
{
	FIT_NONE,
	FIT_MACHINE, /* it names the server's machine, though not as we reach the server */
	FIT_EXACT
} Fit;

/* Connect to a node that leads to an admin console. */
Remote *
pgbouncer_connect(const NodeInfo *node)
{
	Remote *console = session_log_in(node, false);

	console->is_console = true;
	return console;
}

/* Run a command that is answered at once, and return its result or its failure. */
static PGresult *
try_command(Remote *console, const char *command)
{
	return probe_try_within(console, command, node_connect_timeout(console->node) * 1000L);
}

/* Return the result of a command, or raise an error if it has failed. */
static PGresult *
require_success(Remote *console, const char *command, PGresult *result)
{
	const char *message = PQresultErrorField(result, PG_DIAG_MESSAGE_PRIMARY);

	if (!remote_failed(result))
		return result;
	if (message == NULL || PQstatus(console->conn) != CONNECTION_OK)
		ereport(ERROR,
				(errcode(ERRCODE_CONNECTION_FAILURE),
				 errmsg("pooler \"%s\" did not answer %s", console->node->name, command),
				 errhint("Check that it is running.")));
	ereport(ERROR,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 errmsg("pooler \"%s\" refused %s: %s", console->node->name, command,
					sanitize_text(message)),
			 errhint(CONSOLE_HINT " Its log may tell more.")));
	pg_unreachable();
}

static PGresult *
run_command(Remote *console, const char *command)
{
	return require_success(console, command, try_command(console, command));
}

/* Return a field by its column's name, since the columns differ between versions. */
static char *
field(const PGresult *result, int row, const char *column)
{
	int number = PQfnumber(result, column);

	return sanitize_text(number >= 0 ? PQgetvalue(result, row, number) : "");
}

/* Return the pooler's entry for the database that its clients call "name", or NULL. */
PoolerEntry *
pgbouncer_read_entry(Remote *console, const char *name)
{
	PGresult *result = run_command(console, "SHOW DATABASES");

	for (int row = 0; row < PQntuples(result); row++)
		if (strcmp(field(result, row, "name"), name) == 0)
		{
			PoolerEntry *entry = palloc(sizeof(PoolerEntry));

			*entry = (PoolerEntry) {.host = field(result, row, "host"),
									.port = field(result, row, "port"),
									.database = field(result, row, "database"),
									.is_paused = text_to_int(field(result, row, "paused")) != 0};
			return entry;
		}
	return NULL;
}

/*
 * Raise an error unless the console's user may give commands, and not only look.  The database must
 * not be paused.  Then RESUME changes nothing, and its error tells which it is.
 */
void
pgbouncer_require_admin(Remote *console, const char *name)
{
	char *command = psprintf("RESUME %s", sql_name(name));
	PGresult *result = try_command(console, command);

	if (strstr(PQresultErrorMessage(result), "admin access needed") != NULL)
		ereport(ERROR,
				(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				 errmsg("user \"%s\" may not pause pooler \"%s\"", PQuser(console->conn),
						console->node->name),
				 errhint(CONSOLE_HINT)));
	if (strstr(PQresultErrorMessage(result), "is not paused") == NULL)
		(void) require_success(console, command, result);
}

/*
 * Have new transactions of a database wait, and return when the running ones have ended.  This has
 * no timeout.
 */
void
pgbouncer_pause(Remote *console, const char *name)
{
	char *command = psprintf("PAUSE %s", sql_name(name));

	(void) require_success(console, command, probe_try_within(console, command, PG_INT32_MAX));
}

/* Have the pooler read its file again.  Older versions report no failure to do so. */
void
pgbouncer_reload(Remote *console)
{
	(void) run_command(console, "RELOAD");
}

/* Let a database go on, if it is paused.  A pooler that has been restarted has forgotten that. */
void
pgbouncer_resume(Remote *console, const char *name)
{
	PoolerEntry *entry = pgbouncer_read_entry(console, name);

	if (entry != NULL && entry->is_paused)
		(void) run_command(console, psprintf("RESUME %s", sql_name(name)));
}

/* Does a host mean the machine of whoever uses it? */
static bool
is_own_machine(const char *host)
{
	return *host == '\0' || *host == '/' || *host == '@' || strcmp(host, "::1") == 0 ||
		   strncmp(host, "127.", strlen("127.")) == 0 || pg_strcasecmp(host, "localhost") == 0;
}

/* Append the text of an IP address to a list.  This is a PgIfAddrCallback, given a List **. */
static void
append_address(struct sockaddr *address, struct sockaddr *netmask, void *list)
{
	int length =
		address->sa_family == AF_INET6 ? sizeof(struct sockaddr_in6) : sizeof(struct sockaddr_in);
	char text[NI_MAXHOST];

	if (getnameinfo(address, length, text, sizeof(text), NULL, 0, NI_NUMERICHOST) == 0)
		*(List **) list = lappend(*(List **) list, pstrdup(text));
}

/* Return how we reach a server, and what it says of itself, which differs behind a NAT. */
ServerAddress *
server_address_read(Remote *server)
{
	PGresult *own = remote_exec(
		server, "SELECT current_database(), host(inet_server_addr()), current_setting('port')");
	ServerAddress *address = palloc0(sizeof(ServerAddress));
	const char *hosts[] = {PQhost(server->conn), PQhostaddr(server->conn), PQgetvalue(own, 0, 1)};

	address->database = remote_text(own, 0, 0);
	for (int i = 0; i < (int) lengthof(hosts); i++)
		if (*hosts[i] != '\0')
			address->hosts = lappend(address->hosts, pstrdup(hosts[i]));
	address->ports = list_make2(pstrdup(PQport(server->conn)), remote_text(own, 0, 2));

	address->machine = list_make1("127.0.0.1");
	(void) pg_foreach_ifaddr(append_address, &address->machine);
	if (!is_own_machine(PQhostaddr(server->conn)) &&
		!list_has_text(address->machine, PQhostaddr(server->conn)))
		address->machine = NIL;
	return address;
}

/* Return the numeric addresses of a host's name, as this machine resolves it. */
static List *
resolve(const char *host)
{
	struct addrinfo hints = {.ai_family = AF_UNSPEC, .ai_socktype = SOCK_STREAM};
	struct addrinfo *found = NULL;
	List *addresses = NIL;

	if (pg_getaddrinfo_all(host, NULL, &hints, &found) != 0)
		return NIL;
	for (struct addrinfo *each = found; each != NULL; each = each->ai_next)
		append_address(each->ai_addr, NULL, &addresses);
	pg_freeaddrinfo_all(hints.ai_family, found);
	return addresses;
}

/* How well does a numeric address or a socket directory, as we would use it, fit a server? */
static Fit
address_fit(const char *address, const ServerAddress *server)
{
	if (list_has_text(server->hosts, address))
		return FIT_EXACT;
	if (is_own_machine(address) ? server->machine != NIL : list_has_text(server->machine, address))
		return FIT_MACHINE;
	return FIT_NONE;
}

/* How well does one host of a pooler's entry fit a server? */
static Fit
host_fit(Remote *console, const char *host, const ServerAddress *server)
{
	Fit best = FIT_NONE;
	ListCell *cell;

	if (is_own_machine(host))
	{
		const char *pooler = PQhostaddr(console->conn);

		if (is_own_machine(pooler) ? server->machine == NIL
								   : address_fit(pooler, server) == FIT_NONE)
			return FIT_NONE;
		return list_has_text(server->hosts, host) ? FIT_EXACT : FIT_MACHINE;
	}
	if (list_has_text(server->hosts, host))
		return FIT_EXACT;
	foreach(cell, resolve(host))
	{
		Fit fit = address_fit(lfirst(cell), server);

		best = Max(best, fit);
	}
	return best;
}

/* A pooler takes turns among an entry's hosts, so the entry fits as well as the worst of them. */
static Fit
entry_fit(Remote *console, const PoolerEntry *entry, const ServerAddress *server)
{
	Fit worst = FIT_EXACT;
	ListCell *cell;

	if (strcmp(entry->database, server->database) != 0 ||
		!list_has_text(server->ports, entry->port))
		return FIT_NONE;
	foreach(cell, conninfo_split_list(entry->host))
	{
		Fit fit = host_fit(console, lfirst(cell), server);

		worst = Min(worst, fit);
	}
	return worst;
}

/*
 * Does an entry lead to a server, and clearly not to another one?  We must tell by the address,
 * since no connection gets through a pooler that is paused.  "entry" may be NULL.
 */
bool
pgbouncer_leads_to(Remote *console, const PoolerEntry *entry, const ServerAddress *server,
				   const ServerAddress *other)
{
	return entry != NULL && entry_fit(console, entry, server) > entry_fit(console, entry, other);
}

/* Return an entry as the pooler's file would have it. */
char *
pooler_entry_text(const PoolerEntry *entry)
{
	return psprintf("%s%s%sport=%s dbname=%s", *entry->host ? "host=" : "", entry->host,
					*entry->host ? " " : "", entry->port, entry->database);
}

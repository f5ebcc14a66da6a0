/*-------------------------------------------------------------------------
 * node.c
 *	  Look up nodes.
 *
 * A node is a foreign server of our wrapper or of postgres_fdw, with the calling
 * role's user mapping, so PostgreSQL's own privileges guard the passwords.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/pg_user_mapping.h"
#include "commands/dbcommands.h"
#include "commands/defrem.h"
#include "libpq-fe.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "postmaster/postmaster.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"
#include "utils/varlena.h"

#include "base/call.h"
#include "base/catalog.h"
#include "base/compat.h"
#include "base/text.h"
#include "node/node_internal.h"

PG_FUNCTION_INFO_V1(tandem_list_nodes);

/* Return libpq's description of a connection option, or NULL if it has no such option. */
static const PQconninfoOption *
find_libpq_option(const char *keyword)
{
	static PQconninfoOption *known = NULL;

	if (known == NULL && (known = PQconninfoParse("", NULL)) == NULL)
		ereport(ERROR, (errcode(ERRCODE_OUT_OF_MEMORY), errmsg("out of memory")));
	for (const PQconninfoOption *option = known; option->keyword != NULL; option++)
		if (strcmp(option->keyword, keyword) == 0)
			return option;
	return NULL;
}

/*
 * Is this one of libpq's options that a node may have?  Those that libpq marks as debug
 * options, such as "replication", do not count.  Nor does client_encoding, which we must set
 * ourselves.
 */
bool
libpq_option_exists(const char *keyword)
{
	const PQconninfoOption *option = find_libpq_option(keyword);

	return option != NULL && strchr(option->dispchar, 'D') == NULL &&
		   strcmp(keyword, "client_encoding") != 0;
}

/* Does libpq say that this option's value must be hidden, as a password must? */
bool
libpq_option_is_secret(const char *keyword)
{
	const PQconninfoOption *option = find_libpq_option(keyword);

	return option != NULL && strchr(option->dispchar, '*') != NULL;
}

/* Append an option to a connection string, with quotes where its value needs them. */
void
conninfo_append(StringInfo conninfo, const char *keyword, const char *value)
{
	bool quote = *value == '\0' || strpbrk(value, " \t\r\n\f\v'\\") != NULL;

	appendStringInfo(conninfo, "%s%s=%s", conninfo->len > 0 ? " " : "", keyword, quote ? "'" : "");
	for (; *value; value++)
	{
		if (*value == '\'' || *value == '\\')
			appendStringInfoChar(conninfo, '\\');
		appendStringInfoChar(conninfo, *value);
	}
	if (quote)
		appendStringInfoChar(conninfo, '\'');
}

/* Return the name of the foreign server that holds a node's options for the calling role. */
char *
node_server_name(const char *name)
{
	char *server;

	if (strcmp(name, LOCAL_NODE) != 0)
		return pstrdup(name);
	server = psprintf(LOCAL_SERVER_PREFIX "%s", GetUserNameFromId(GetUserId(), false));
	server[pg_mbcliplen(server, strlen(server), NAMEDATALEN - 1)] = '\0';
	return server;
}

/* Is this the name of the local node, or of one of the servers that hold its options? */
bool
node_name_is_reserved(const char *name)
{
	return strcmp(name, LOCAL_NODE) == 0 ||
		   strncmp(name, LOCAL_SERVER_PREFIX, strlen(LOCAL_SERVER_PREFIX)) == 0;
}

/* Was a connection string given for a name?  It may have a password, so no message may quote it. */
bool
node_name_looks_like_conninfo(const char *name)
{
	return strchr(name, '=') != NULL || strstr(name, "://") != NULL;
}

static bool
server_has_wrapper(const ForeignServer *server, const char *wrapper)
{
	return strcmp(GetForeignDataWrapper(server->fdwid)->fdwname, wrapper) == 0;
}

/* Is this a server of our own wrapper, and not one of postgres_fdw? */
bool
server_is_ours(const ForeignServer *server)
{
	return server_has_wrapper(server, WRAPPER_NAME);
}

/*
 * Return a node's foreign server.  If there is none, this raises an error, or returns NULL with
 * "missing_ok".  The local node has none until alter_node() gives it options.  Privileges are
 * not checked.
 */
ForeignServer *
node_server(const char *name, bool missing_ok)
{
	ForeignServer *server = NULL;

	if (strlen(name) < NAMEDATALEN)
		server = GetForeignServerByName(node_server_name(name), true);

	/* Another role could create a server of that name, and so redirect this role's "local". */
	if (server != NULL && strcmp(name, LOCAL_NODE) == 0 && server->owner != GetUserId())
		server = NULL;
	if (server != NULL && !server_is_ours(server) && !server_has_wrapper(server, "postgres_fdw"))
		server = NULL;

	if (server == NULL && !missing_ok)
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_OBJECT),
				 errmsg("node \"%s\" does not exist",
						node_name_looks_like_conninfo(name) ? "..." : name),
				 errhint("Register it with tandem.add_node(name, conninfo), and pass the name. "
						 "The view tandem.nodes lists the nodes.")));
	return server;
}

/* Did the current transaction write this row?  Then background workers cannot see it yet. */
static bool
changed_in_this_xact(HeapTuple tuple)
{
	return TransactionIdIsCurrentTransactionId(HeapTupleHeaderGetXmin(tuple->t_data));
}

static void
add_option(NodeInfo *node, const char *keyword, const char *value)
{
	node->options = options_add(node->options, keyword, value);
}

/*
 * Add the options of a foreign server or a user mapping to the node.  Those that are neither
 * ours nor libpq's, such as postgres_fdw's fetch_size, are ignored.
 */
static void
add_stored_options(NodeInfo *node, List *options)
{
	ListCell *cell;

	foreach(cell, options)
	{
		DefElem *option = lfirst(cell);

		if (strcmp(option->defname, "external_id") == 0)
			node->external_id = defGetString(option);
		else if (strcmp(option->defname, "node_group") == 0)
			node->node_group = defGetString(option);
		else if (strcmp(option->defname, "password_required") == 0)
			node->password_required &= defGetBoolean(option);
		else if (libpq_option_exists(option->defname))
			node->options = lappend(node->options, option);
	}
}

/*
 * Add the options of a server, and of its user mapping for the calling role or else for PUBLIC.
 * Returns false if there is no such mapping.
 */
static bool
add_server_options(NodeInfo *node, const ForeignServer *server)
{
	HeapTuple tuple = SearchSysCache1(FOREIGNSERVEROID, ObjectIdGetDatum(server->serverid));

	if (!HeapTupleIsValid(tuple))
		elog(ERROR, "cache lookup failed for foreign server %u", server->serverid);
	node->uncommitted = changed_in_this_xact(tuple);
	ReleaseSysCache(tuple);
	add_stored_options(node, server->options);

	tuple = SearchSysCache2(USERMAPPINGUSERSERVER, ObjectIdGetDatum(GetUserId()),
							ObjectIdGetDatum(server->serverid));
	if (!HeapTupleIsValid(tuple))
		tuple = SearchSysCache2(USERMAPPINGUSERSERVER, ObjectIdGetDatum(InvalidOid),
								ObjectIdGetDatum(server->serverid));
	if (!HeapTupleIsValid(tuple))
		return false;
	node->uncommitted |= changed_in_this_xact(tuple);
	ReleaseSysCache(tuple);
	add_stored_options(node, GetUserMapping(GetUserId(), server->serverid)->options);
	return true;
}

/* Return where this server listens: its first socket directory, or else its first address. */
static const char *
local_host(void)
{
	List *hosts = NIL;

	(void) SplitDirectoriesString(pstrdup(Unix_socket_directories), ',', &hosts);
	if (hosts != NIL)
		return linitial(hosts);
	(void) SplitGUCList(pstrdup(ListenAddresses), ',', &hosts);
	if (hosts == NIL || strcmp(linitial(hosts), "*") == 0)
		return "localhost";
	return linitial(hosts);
}

/* Make a node that has no options yet. */
static NodeInfo *
make_node(const char *name)
{
	NodeInfo *node = palloc0(sizeof(NodeInfo));

	node->name = pstrdup(name);
	node->external_id = node->name;
	node->password_required = !superuser();
	return node;
}

/*
 * Look up a node for the calling role, or raise an error if there is none or the role may not
 * use it.  The caller must be in a transaction.
 *
 * Options are added in rising order of precedence, since the last value counts: our defaults,
 * the server's, the user mapping's, and what is fixed for the local node.
 */
NodeInfo *
node_lookup(const char *name)
{
	bool is_local = strcmp(name, LOCAL_NODE) == 0;
	ForeignServer *server = node_server(name, is_local);
	NodeInfo *node = make_node(name);

	/* A peer that went silent is noticed in about a minute.  A node may override these. */
	add_option(node, "connect_timeout", int_text(DEFAULT_CONNECT_TIMEOUT_S));
	add_option(node, "keepalives", "1");
	add_option(node, "keepalives_idle", "30");
	add_option(node, "keepalives_interval", "10");
	add_option(node, "keepalives_count", "3");

	if (is_local)
		add_option(node, "host", local_host());
	if (server != NULL)
	{
		if (pg_foreign_server_aclcheck(server->serverid, GetUserId(), ACL_USAGE) != ACLCHECK_OK)
			ereport(ERROR,
					(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
					 errmsg("permission denied for node \"%s\"", name),
					 errdetail("The node belongs to another role."),
					 errhint("Add a node of your own, or have USAGE granted "
							 "on the foreign server.")));
		if (!add_server_options(node, server) && !is_local)
			ereport(ERROR,
					(errcode(ERRCODE_UNDEFINED_OBJECT),
					 errmsg("role \"%s\" has no user mapping for node \"%s\"",
							GetUserNameFromId(GetUserId(), false), name),
					 errhint("Use CREATE USER MAPPING to give it a user name "
							 "and password there.")));
	}
	if (is_local)
	{
		add_option(node, "port", int_text(PostPortNumber));
		add_option(node, "dbname", get_database_name(MyDatabaseId));
	}

	/* libpq would default to the operating system account of the server. */
	if (option_value(node->options, "user") == NULL &&
		option_value(node->options, "service") == NULL)
		add_option(node, "user", GetUserNameFromId(GetUserId(), false));

	/* libpq would also present that account's certificate, unless we name a file that is absent. */
	if (node->password_required && option_value(node->options, "sslcert") == NULL &&
		option_value(node->options, "service") == NULL)
		add_option(node, "sslcert", DEVNULL "/none");
	return node;
}

/*
 * Like node_lookup(), but this starts a transaction if there is none.  A background worker calls
 * it each time that it connects, and so sees what alter_node() has changed.
 */
NodeInfo *
node_lookup_in_xact(const char *name)
{
	NodeInfo *node;

	catalog_begin();
	node = node_lookup(name);
	catalog_commit();
	return node;
}

/* Add a node to the result of tandem_list_nodes(), without its secrets. */
static void
add_node_row(FunctionCallInfo fcinfo, const char *name, const ForeignServer *server)
{
	NodeInfo *node = make_node(name);
	StringInfoData conninfo;
	ListCell *cell;

	(void) add_server_options(node, server);
	initStringInfo(&conninfo);
	foreach(cell, node->options)
	{
		DefElem *option = lfirst(cell);

		if (!libpq_option_is_secret(option->defname))
			conninfo_append(&conninfo, option->defname, defGetString(option));
	}
	srf_add_row(fcinfo,
				(char *[]) {node->name, conninfo.data, node->external_id, node->node_group});
}

/* SQL function behind the view "nodes": list the nodes that the calling role may use. */
Datum
tandem_list_nodes(PG_FUNCTION_ARGS)
{
	Relation catalog = table_open(ForeignServerRelationId, AccessShareLock);
	SysScanDesc scan = systable_beginscan(catalog, InvalidOid, false, NULL, 0, NULL);
	ForeignServer *local = node_server(LOCAL_NODE, true);
	HeapTuple tuple;

	srf_begin(fcinfo);
	if (local != NULL)
		add_node_row(fcinfo, LOCAL_NODE, local);
	while (HeapTupleIsValid(tuple = systable_getnext(scan)))
	{
		const char *name = NameStr(((Form_pg_foreign_server) GETSTRUCT(tuple))->srvname);
		ForeignServer *server;

		if (node_name_is_reserved(name))
			continue;
		server = node_server(name, true);
		if (server != NULL &&
			pg_foreign_server_aclcheck(server->serverid, GetUserId(), ACL_USAGE) == ACLCHECK_OK)
			add_node_row(fcinfo, name, server);
	}
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return (Datum) 0;
}

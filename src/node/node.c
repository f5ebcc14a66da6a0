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
#include "base/compat.h"
#include "base/text.h"
#include "node/node.h"

PG_FUNCTION_INFO_V1(tandem_list_nodes);

static const PQconninfoOption *
libpq_option(const char *keyword)
{
	static PQconninfoOption *known = NULL;

	if (known == NULL && (known = PQconninfoParse("", NULL)) == NULL)
		ereport(ERROR, (errcode(ERRCODE_OUT_OF_MEMORY), errmsg("out of memory")));
	for (const PQconninfoOption *option = known; option->keyword != NULL; option++)
		if (strcmp(option->keyword, keyword) == 0)
			return option;
	return NULL;
}

/* Is this an option that a node may have?  Some we must set ourselves. */
bool
libpq_option_exists(const char *keyword)
{
	const PQconninfoOption *option = libpq_option(keyword);

	return option != NULL && strchr(option->dispchar, 'D') == NULL &&
		   strcmp(keyword, "client_encoding") != 0;
}

bool
libpq_option_is_secret(const char *keyword)
{
	const PQconninfoOption *option = libpq_option(keyword);

	return option != NULL && strchr(option->dispchar, '*') != NULL;
}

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

static bool
server_has_wrapper(const ForeignServer *server, const char *wrapper)
{
	return strcmp(GetForeignDataWrapper(server->fdwid)->fdwname, wrapper) == 0;
}

bool
server_is_ours(const ForeignServer *server)
{
	return server_has_wrapper(server, WRAPPER_NAME);
}

ForeignServer *
node_server(const char *name, bool missing_ok)
{
	ForeignServer *server = NULL;

	if (strlen(name) < NAMEDATALEN)
		server = GetForeignServerByName(node_server_name(name), true);

	/* Whoever takes the name first must not get to say where "local" is. */
	if (server != NULL && strcmp(name, LOCAL_NODE) == 0 && server->owner != GetUserId())
		server = NULL;
	if (server != NULL && !server_is_ours(server) && !server_has_wrapper(server, "postgres_fdw"))
		server = NULL;

	if (server == NULL && !missing_ok)
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_OBJECT),
				 errmsg("node \"%s\" does not exist", strchr(name, '=') || strstr(name, "://") ? "..." : name),
				 errhint("Register it with tandem.add_node(name, conninfo), and pass the name. The view tandem.nodes lists the nodes.")));
	return server;
}

static bool
changed_by_us(HeapTuple tuple)
{
	return TransactionIdIsCurrentTransactionId(HeapTupleHeaderGetXmin(tuple->t_data));
}

static void
add_option(NodeInfo *node, const char *keyword, const char *value)
{
	node->options = options_add(node->options, keyword, value);
}

static void
take_options(NodeInfo *node, List *options)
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

/* Add what the catalogs hold.  Returns false if the role has no user mapping. */
static bool
take_server(NodeInfo *node, const ForeignServer *server)
{
	HeapTuple tuple = SearchSysCache1(FOREIGNSERVEROID, ObjectIdGetDatum(server->serverid));

	if (!HeapTupleIsValid(tuple))
		elog(ERROR, "cache lookup failed for foreign server %u", server->serverid);
	node->uncommitted = changed_by_us(tuple);
	ReleaseSysCache(tuple);
	take_options(node, server->options);

	tuple = SearchSysCache2(USERMAPPINGUSERSERVER, ObjectIdGetDatum(GetUserId()),
							ObjectIdGetDatum(server->serverid));
	if (!HeapTupleIsValid(tuple))
		tuple = SearchSysCache2(USERMAPPINGUSERSERVER, ObjectIdGetDatum(InvalidOid),
								ObjectIdGetDatum(server->serverid));
	if (!HeapTupleIsValid(tuple))
		return false;
	node->uncommitted |= changed_by_us(tuple);
	ReleaseSysCache(tuple);
	take_options(node, GetUserMapping(GetUserId(), server->serverid)->options);
	return true;
}

/* Where this server listens: its first socket directory, else its first address. */
static const char *
own_host(void)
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

static NodeInfo *
make_node(const char *name)
{
	NodeInfo *node = palloc0(sizeof(NodeInfo));

	node->name = pstrdup(name);
	node->external_id = node->name;
	node->password_required = !superuser();
	return node;
}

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
		add_option(node, "host", own_host());
	if (server != NULL)
	{
		if (pg_foreign_server_aclcheck(server->serverid, GetUserId(), ACL_USAGE) != ACLCHECK_OK)
			ereport(ERROR,
					(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
					 errmsg("permission denied for node \"%s\"", name),
					 errdetail("The node belongs to another role."),
					 errhint("Add a node of your own, or have USAGE granted on the foreign server.")));
		if (!take_server(node, server) && !is_local)
			ereport(ERROR,
					(errcode(ERRCODE_UNDEFINED_OBJECT),
					 errmsg("role \"%s\" has no user mapping for node \"%s\"",
							GetUserNameFromId(GetUserId(), false), name),
					 errhint("Use CREATE USER MAPPING to give it a user name and password there.")));
	}
	if (is_local)
	{
		add_option(node, "port", int_text(PostPortNumber));
		add_option(node, "dbname", get_database_name(MyDatabaseId));
	}

	/* libpq would default to the operating system account of the server. */
	if (option_value(node->options, "user") == NULL && option_value(node->options, "service") == NULL)
		add_option(node, "user", GetUserNameFromId(GetUserId(), false));

	/* It would show that account's certificate too, but passes over a file that is not there. */
	if (node->password_required && option_value(node->options, "sslcert") == NULL && option_value(node->options, "service") == NULL)
		add_option(node, "sslcert", DEVNULL "/none");
	return node;
}

static void
list_node(FunctionCallInfo fcinfo, const char *name, const ForeignServer *server)
{
	NodeInfo *node = make_node(name);
	StringInfoData conninfo;
	ListCell *cell;

	(void) take_server(node, server);
	initStringInfo(&conninfo);
	foreach(cell, node->options)
	{
		DefElem *option = lfirst(cell);

		if (!libpq_option_is_secret(option->defname))
			conninfo_append(&conninfo, option->defname, defGetString(option));
	}
	srf_add_row(fcinfo, (char *[]) {node->name, conninfo.data, node->external_id, node->node_group});
}

/* The rows of the view "nodes": those that the calling role may use. */
Datum
tandem_list_nodes(PG_FUNCTION_ARGS)
{
	Relation catalog = table_open(ForeignServerRelationId, AccessShareLock);
	SysScanDesc scan = systable_beginscan(catalog, InvalidOid, false, NULL, 0, NULL);
	ForeignServer *local = node_server(LOCAL_NODE, true);
	HeapTuple tuple;

	srf_begin(fcinfo);
	if (local != NULL)
		list_node(fcinfo, LOCAL_NODE, local);
	while (HeapTupleIsValid(tuple = systable_getnext(scan)))
	{
		const char *name = NameStr(((Form_pg_foreign_server) GETSTRUCT(tuple))->srvname);
		ForeignServer *server;

		if (strcmp(name, LOCAL_NODE) == 0 || strncmp(name, LOCAL_SERVER_PREFIX, strlen(LOCAL_SERVER_PREFIX)) == 0)
			continue;
		server = node_server(name, true);
		if (server != NULL && pg_foreign_server_aclcheck(server->serverid, GetUserId(), ACL_USAGE) == ACLCHECK_OK)
			list_node(fcinfo, name, server);
	}
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return (Datum) 0;
}

/*-------------------------------------------------------------------------
 * node_commands.c
 *	  Add, alter and drop nodes, and validate their options.
 *
 * The system catalogs are changed through parse nodes and not through SQL text, so that no
 * password reaches an error context, the log or pg_stat_statements.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/reloptions.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/dependency.h"
#include "catalog/pg_user_mapping.h"
#include "commands/dbcommands.h"
#include "commands/defrem.h"
#include "libpq-fe.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "tcop/utility.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/syscache.h"

#include "base/call.h"
#include "base/compat.h"
#include "node/node_internal.h"

PG_FUNCTION_INFO_V1(tandem_validate_options);
PG_FUNCTION_INFO_V1(tandem_add_node);
PG_FUNCTION_INFO_V1(tandem_alter_node);
PG_FUNCTION_INFO_V1(tandem_drop_node);

/* These are a server's options besides libpq's, in the order of add_node()'s last arguments. */
static const char *const node_options[] = {"external_id", "node_group", NULL};

/* These belong in a user mapping, as do all of libpq's secret options. */
static const char *const mapping_options[] = {"user", "password_required", "sslcert", "sslkey",
											  NULL};

/* These reach the files or the identity of the server's operating system account. */
static const char *const superuser_options[] = {
	"passfile", "service", "servicefile", "sslcert", "sslkey", "sslrootcert", "sslcrl", "sslcrldir",
	"sslkeylogfile", "gssdelegation", "oauth_issuer", "password_required", NULL};

/* The NodeUsageCallbacks that have been registered. */
static List *usage_callbacks = NIL;

void (*node_drop_hook)(const char *name) = NULL;

/* Have drop_node() ask a callback whether a node is in use.  Call this while the library loads. */
void
node_register_usage_callback(NodeUsageCallback callback)
{
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

	usage_callbacks = lappend(usage_callbacks, (void *) callback);
	MemoryContextSwitchTo(caller);
}

/* Does the option belong in the user mapping, and not in the server, which everybody can read? */
static bool
belongs_in_mapping(const char *keyword)
{
	return word_index(keyword, mapping_options) >= 0 || libpq_option_is_secret(keyword);
}

/*
 * Raise an error unless the calling role may set this option on an object of this system
 * catalog.
 */
static void
validate_option(DefElem *option, Oid catalog)
{
	const char *keyword = option->defname;
	bool valid;

	if (catalog == UserMappingRelationId)
		valid = belongs_in_mapping(keyword);
	else
		valid = catalog == ForeignServerRelationId && !belongs_in_mapping(keyword) &&
				(libpq_option_exists(keyword) || word_index(keyword, node_options) >= 0);
	if (!valid)
		ereport(ERROR,
				(errcode(ERRCODE_FDW_INVALID_OPTION_NAME),
				 errmsg("option \"%s\" is not valid here", keyword),
				 errhint("A server takes libpq's options, \"external_id\" and \"node_group\"; "
						 "a user mapping takes the user name and credentials.")));

	/* These two values are harmless, so anybody may set them. */
	if (strcmp(keyword, "password_required") == 0 && defGetBoolean(option))
		return;
	if (strcmp(keyword, "sslrootcert") == 0 && strcmp(defGetString(option), "system") == 0)
		return;
	if (word_index(keyword, superuser_options) >= 0 && !superuser())
		ereport(ERROR,
				(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				 errmsg("permission denied to set option \"%s\" of a node", keyword),
				 errdetail("It would use the files or the identity of the database server."),
				 errhint("Connect with a password, or have a superuser set the option.")));
}

/* SQL function: the validator of our foreign-data wrapper. */
Datum
tandem_validate_options(PG_FUNCTION_ARGS)
{
	ListCell *cell;

	foreach(cell, untransformRelOptions(PG_GETARG_DATUM(0)))
		validate_option(lfirst(cell), PG_GETARG_OID(1));
	PG_RETURN_VOID();
}

/*
 * Raise an error for a URI whose password seems to have an "@" or a "/" that is not
 * percent-encoded.  libpq would take part of that password for the host, port or database,
 * which the views show.
 */
static void
refuse_unescaped_password(const char *name, const char *conninfo)
{
	const char *rest = strstr(conninfo, "://");
	const char *at;

	if (rest == NULL || (int) strcspn(conninfo, "=") < rest - conninfo)
		return;
	rest += strlen("://");
	at = strchr(rest, '@');
	if (at == NULL)
		return;

	/* The first "@" may end the user's part, and any may be in a parameter's value. */
	if (at < rest + strcspn(rest, "/"))
		at = strchr(at + 1, '@');
	if (at != NULL && at < rest + strcspn(rest, "?"))
		ereport(ERROR,
				(errcode(ERRCODE_SYNTAX_ERROR),
				 errmsg("invalid connection string for node \"%s\"", name),
				 errdetail("The URI has an \"@\" in its host or its database."),
				 errhint("Within a password or a name, write \"@\" as %%40 and \"/\" as %%2F.")));
}

/* Parse a connection string, and divide its options between the server and the user mapping. */
static void
parse_conninfo(const char *name, const char *conninfo, List **server, List **mapping)
{
	PQconninfoOption *options;

	refuse_unescaped_password(name, conninfo);

	/* libpq's message may quote the password, so it is not passed on. */
	options = PQconninfoParse(conninfo, NULL);
	if (options == NULL)
		ereport(ERROR,
				(errcode(ERRCODE_SYNTAX_ERROR),
				 errmsg("invalid connection string for node \"%s\"", name),
				 errdetail("It has an unknown keyword, a missing \"=\", an open quote "
						   "or a malformed URI."),
				 errhint("Write 'host=db2 dbname=shop user=admin password=...' "
						 "or 'postgresql://admin@db2/shop'.")));

	for (PQconninfoOption *option = options; option->keyword != NULL; option++)
	{
		List **list = belongs_in_mapping(option->keyword) ? mapping : server;

		if (option->val != NULL && strcmp(option->keyword, "client_encoding") != 0)
			*list = options_add(*list, option->keyword, option->val);
	}
	PQconninfoFree(options);

	if (strcmp(name, LOCAL_NODE) == 0)
	{
		const char *dbname = option_value(*server, "dbname");

		if (dbname != NULL && strcmp(dbname, get_database_name(MyDatabaseId)) != 0)
			ereport(ERROR,
					(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
					 errmsg("node \"%s\" cannot be database \"%s\"", name, dbname),
					 errdetail("It is always the database that holds the extension."),
					 errhint("Use tandem.add_node() for another database.")));
	}
	else if (*server == NIL && *mapping == NIL)
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				 errmsg("the connection string for node \"%s\" is empty", name),
				 errhint("Name at least the database, as in 'dbname=shop'.")));
}

static RoleSpec *
current_role_spec(void)
{
	RoleSpec *role = makeNode(RoleSpec);

	role->roletype = ROLESPEC_CURRENT_USER;
	role->location = -1;
	return role;
}

/* Create the foreign server for a node, without options. */
static void
create_server(const char *name)
{
	CreateForeignServerStmt *statement = makeNode(CreateForeignServerStmt);

	statement->servername = node_server_name(name);
	statement->fdwname = pstrdup(WRAPPER_NAME);
	CreateForeignServer(statement);
	CommandCounterIncrement();
}

/* Drop an object on which nothing depends.  This does not check privileges. */
static void
drop_object(Oid catalog, Oid oid)
{
	ObjectAddress object;

	ObjectAddressSet(object, catalog, oid);
	performDeletion(&object, DROP_RESTRICT, 0);
	CommandCounterIncrement();
}

/*
 * Give the calling role a new user mapping for the server.  With "merge", it keeps those
 * options of the old mapping that are not given anew.
 */
static void
replace_mapping(const ForeignServer *server, List *options, bool merge)
{
	CreateUserMappingStmt *statement = makeNode(CreateUserMappingStmt);
	Oid old = GetSysCacheOid2(USERMAPPINGUSERSERVER, Anum_pg_user_mapping_oid,
							  ObjectIdGetDatum(GetUserId()), ObjectIdGetDatum(server->serverid));
	ListCell *cell;

	if (OidIsValid(old) && merge)
		foreach(cell, GetUserMapping(GetUserId(), server->serverid)->options)
			if (option_value(options, lfirst_node(DefElem, cell)->defname) == NULL)
				options = lappend(options, lfirst(cell));
	if (OidIsValid(old))
		drop_object(UserMappingRelationId, old);
	statement->user = current_role_spec();
	statement->servername = server->servername;
	statement->options = options;
	CreateUserMapping(statement);
	CommandCounterIncrement();
}

/* Do the options say where the node is? */
static bool
names_a_database(List *options)
{
	return option_value(options, "host") != NULL || option_value(options, "hostaddr") != NULL ||
		   option_value(options, "dbname") != NULL || option_value(options, "service") != NULL;
}

/*
 * Store the arguments that add_node() and alter_node() share.  A connection string that says
 * where the node is replaces the old one whole, with its credentials.  Any other changes only
 * the options that it has.
 */
static void
apply_node_arguments(FunctionCallInfo fcinfo, const char *name, const ForeignServer *server,
					 bool is_new)
{
	AlterForeignServerStmt *statement = makeNode(AlterForeignServerStmt);
	char *conninfo = arg_text_or_null(fcinfo, 1);
	List *added = NIL;
	List *mapping = NIL;
	bool replace;
	ListCell *cell;

	if (conninfo != NULL)
		parse_conninfo(name, conninfo, &added, &mapping);
	replace = is_new || names_a_database(added);
	for (int i = 0; node_options[i] != NULL; i++)
		if (!PG_ARGISNULL(2 + i))
			added = options_add(added, node_options[i], arg_text_or_null(fcinfo, 2 + i));

	foreach(cell, server->options)
	{
		char *keyword = lfirst_node(DefElem, cell)->defname;

		if (option_value(added, keyword) != NULL || (replace && libpq_option_exists(keyword)))
			statement->options = lappend(
				statement->options, makeDefElemExtended(NULL, keyword, NULL, DEFELEM_DROP, -1));
	}
	statement->servername = server->servername;
	statement->options = list_concat(statement->options, added);
	AlterForeignServer(statement);
	CommandCounterIncrement();

	if (replace || mapping != NIL)
		replace_mapping(server, mapping, !replace);
}

/* Raise an error unless a new node may have this name. */
static void
check_new_name(const char *name)
{
	if (node_name_looks_like_conninfo(name))
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_NAME),
				 errmsg("the name of a node must not look like a connection string"),
				 errhint("The name comes first: tandem.add_node(name, conninfo).")));
	if (*name == '\0' || strlen(name) >= NAMEDATALEN)
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_NAME),
				 errmsg("invalid node name \"%s\"", name),
				 errhint("Choose a name of 1 to %d bytes.", NAMEDATALEN - 1)));
	if (node_name_is_reserved(name))
		ereport(ERROR,
				(errcode(ERRCODE_RESERVED_NAME),
				 errmsg("node name \"%s\" is reserved", name),
				 errdetail("Node \"%s\" is the database that holds the extension.", LOCAL_NODE),
				 errhint("Choose another name, or use tandem.alter_node() "
						 "to give it a password.")));
	if (GetForeignServerByName(name, true) != NULL)
		ereport(ERROR,
				(errcode(ERRCODE_DUPLICATE_OBJECT),
				 errmsg("node \"%s\" already exists", name),
				 errdetail("Nodes share their names with foreign servers."),
				 errhint("Use tandem.alter_node() to change it.")));
}

/* Return a node's server, or raise an error unless the calling role may alter or drop it here. */
static ForeignServer *
server_to_change(const char *name)
{
	ForeignServer *server = node_server(name, false);

	if (!server_is_ours(server))
		ereport(ERROR,
				(errcode(ERRCODE_WRONG_OBJECT_TYPE),
				 errmsg("node \"%s\" is a server of postgres_fdw", name),
				 errhint("Use ALTER SERVER or DROP SERVER.")));
	if (!pg_foreign_server_ownercheck(server->serverid, GetUserId()))
		ereport(ERROR,
				(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				 errmsg("must be owner of node \"%s\"", name),
				 errhint("It belongs to role \"%s\".", GetUserNameFromId(server->owner, false))));
	return server;
}

/* SQL function add_node(name, conninfo, external_id, node_group). */
Datum
tandem_add_node(PG_FUNCTION_ARGS)
{
	char *name = arg_text(fcinfo, 0, "name");

	PreventCommandIfReadOnly("tandem.add_node()");
	arg_require(fcinfo, 1, "conninfo");
	check_new_name(name);
	create_server(name);
	apply_node_arguments(fcinfo, name, node_server(name, false), true);
	PG_RETURN_VOID();
}

/* SQL function alter_node(name, conninfo, external_id, node_group). */
Datum
tandem_alter_node(PG_FUNCTION_ARGS)
{
	char *name = arg_text(fcinfo, 0, "name");

	PreventCommandIfReadOnly("tandem.alter_node()");
	if (strcmp(name, LOCAL_NODE) == 0 && node_server(name, true) == NULL)
		create_server(name);
	apply_node_arguments(fcinfo, name, server_to_change(name), false);
	PG_RETURN_VOID();
}

/* Return the OIDs of a server's user mappings, for all roles. */
static List *
server_user_mappings(Oid server)
{
	Relation catalog = table_open(UserMappingRelationId, AccessShareLock);
	SysScanDesc scan = systable_beginscan(catalog, InvalidOid, false, NULL, 0, NULL);
	List *mappings = NIL;
	HeapTuple tuple;

	while (HeapTupleIsValid(tuple = systable_getnext(scan)))
	{
		Form_pg_user_mapping mapping = (Form_pg_user_mapping) GETSTRUCT(tuple);

		if (mapping->umserver == server)
			mappings = lappend_oid(mappings, mapping->oid);
	}
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return mappings;
}

/*
 * SQL function drop_node(name).  For the local node, this only drops the calling role's
 * options.
 */
Datum
tandem_drop_node(PG_FUNCTION_ARGS)
{
	char *name = arg_text(fcinfo, 0, "name");
	ForeignServer *server;
	ListCell *cell;

	PreventCommandIfReadOnly("tandem.drop_node()");
	if (strcmp(name, LOCAL_NODE) == 0 && node_server(name, true) == NULL)
		ereport(ERROR,
				(errcode(ERRCODE_RESERVED_NAME),
				 errmsg("cannot drop node \"%s\"", name),
				 errdetail("It is the database that holds the extension."),
				 errhint("Dropping it only forgets what tandem.alter_node() set.")));
	server = server_to_change(name);

	foreach(cell, usage_callbacks)
	{
		char *user = ((NodeUsageCallback) lfirst(cell))(name);

		if (user != NULL)
			ereport(ERROR,
					(errcode(ERRCODE_OBJECT_IN_USE),
					 errmsg("cannot drop node \"%s\"", name),
					 errdetail("It is in use by %s.", user),
					 errhint("Wait for that to end, or stop it first.")));
	}
	node_drop_hook(name);
	foreach(cell, server_user_mappings(server->serverid))
		drop_object(UserMappingRelationId, lfirst_oid(cell));
	drop_object(ForeignServerRelationId, server->serverid);
	PG_RETURN_VOID();
}

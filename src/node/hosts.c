/*-------------------------------------------------------------------------
 * hosts.c
 *	  Narrow down the hosts that a node's connection string lists.
 *
 * An endpoint is one host, address and port, written as an array literal of those three.
 *
 * libpq goes on to the next host when one refuses the connection.  Only its blocking calls do
 * so when one is silent, so we then have to start again without that host.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/call.h"
#include "base/text.h"
#include "node/remote_internal.h"

/* The parts of an endpoint, in the order of endpoint_keywords. */
enum
{
	HOST,
	HOSTADDR,
	PORT,
	ENDPOINT_PARTS
};

static const char *const endpoint_keywords[] = {"host", "hostaddr", "port", NULL};

/* Return the endpoint that a connection leads to, or that it is trying. */
char *
connection_endpoint(const PGconn *conn)
{
	char *parts[] = {PQhost(conn), PQhostaddr(conn), PQport(conn)};
	StringInfoData endpoint;

	initStringInfo(&endpoint);
	for (int part = 0; part < ENDPOINT_PARTS; part++)
		array_append_text(&endpoint, parts[part] != NULL ? parts[part] : "");
	return array_finish(&endpoint);
}

/* Return a copy of the node whose host, hostaddr and port are the three strings of "values". */
static NodeInfo *
node_with_hosts(const NodeInfo *node, List *values)
{
	NodeInfo *copy = palloc(sizeof(NodeInfo));
	ListCell *cell;

	*copy = *node;
	copy->options = NIL;
	foreach(cell, node->options)
		if (word_index(lfirst_node(DefElem, cell)->defname, endpoint_keywords) < 0)
			copy->options = lappend(copy->options, lfirst(cell));
	for (int part = 0; part < ENDPOINT_PARTS; part++)
		copy->options = options_add(copy->options, endpoint_keywords[part], list_nth(values, part));
	return copy;
}

/*
 * Return a copy of the node that leads only to the given endpoint, whatever other hosts it
 * lists and whatever its name resolves to.  This is how further connections reach the same
 * server as an earlier one.
 */
NodeInfo *
node_at_endpoint(const NodeInfo *node, const char *endpoint)
{
	return node_with_hosts(node, array_parse(endpoint));
}

/*
 * Split one of libpq's lists at its commas.  An item may be empty, which stands for the
 * default.  So the result has at least one item, even for NULL.
 */
List *
conninfo_split_list(const char *list)
{
	List *items = NIL;

	for (const char *item = list != NULL ? list : "";; item++)
	{
		size_t length = strcspn(item, ",");

		items = lappend(items, pnstrdup(item, length));
		item += length;
		if (*item == '\0')
			return items;
	}
}

/*
 * Return a copy of the node without the host that the connection is trying.  Returns NULL if
 * that leaves no host, or if the host is not found in the lists.
 */
NodeInfo *
node_without_host(const NodeInfo *node, PGconn *conn)
{
	List *tried = array_parse(connection_endpoint(conn));
	PQconninfoOption *options = PQconninfo(conn);
	List *lists[ENDPOINT_PARTS] = {NIL};
	List *kept[ENDPOINT_PARTS] = {NIL};
	int count;

	if (options == NULL)
		return NULL;
	for (PQconninfoOption *option = options; option->keyword != NULL; option++)
		if (word_index(option->keyword, endpoint_keywords) >= 0)
			lists[word_index(option->keyword, endpoint_keywords)] =
				conninfo_split_list(option->val);
	PQconninfoFree(options);

	/* libpq has seen to it that each list has an item for every host, or one for all. */
	count = Max(list_length(lists[HOST]), list_length(lists[HOSTADDR]));
	for (int i = 0; i < count; i++)
	{
		char *items[ENDPOINT_PARTS];
		bool is_tried = true;

		for (int part = 0; part < ENDPOINT_PARTS; part++)
		{
			items[part] = list_nth(lists[part], Min(i, list_length(lists[part]) - 1));
			is_tried &= *items[part] == '\0' || strcmp(items[part], list_nth(tried, part)) == 0;
		}
		for (int part = 0; part < ENDPOINT_PARTS && !is_tried; part++)
			kept[part] = lappend(kept[part], items[part]);
	}
	if (kept[HOST] == NIL || list_length(kept[HOST]) == count)
		return NULL;
	return node_with_hosts(node,
						   list_make3(join_text(kept[HOST], ","), join_text(kept[HOSTADDR], ","),
									  join_text(kept[PORT], ",")));
}

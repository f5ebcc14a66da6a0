/*-------------------------------------------------------------------------
 * hosts.c
 *	  Narrow down the hosts that a node's connection string lists.
 *
 * libpq goes on to the next host when one refuses.  Only its blocking calls do
 * so when one is silent, so we start again without that host.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/call.h"
#include "base/text.h"
#include "node/remote.h"

enum
{
	HOST,
	HOSTADDR,
	PORT,
	PLACE_PARTS
};

static const char *const place_keywords[] = {"host", "hostaddr", "port", NULL};

/* Where a connection leads, or is trying to, for node_at_endpoint(). */
char *
connection_place(const PGconn *conn)
{
	char *parts[] = {PQhost(conn), PQhostaddr(conn), PQport(conn)};
	StringInfoData place;

	initStringInfo(&place);
	for (int part = 0; part < PLACE_PARTS; part++)
		array_append_text(&place, parts[part] != NULL ? parts[part] : "");
	return array_finish(&place);
}

static NodeInfo *
node_with_hosts(const NodeInfo *node, List *values)
{
	NodeInfo *copy = palloc(sizeof(NodeInfo));
	ListCell *cell;

	*copy = *node;
	copy->options = NIL;
	foreach(cell, node->options)
		if (word_index(lfirst_node(DefElem, cell)->defname, place_keywords) < 0)
			copy->options = lappend(copy->options, lfirst(cell));
	for (int part = 0; part < PLACE_PARTS; part++)
		copy->options = options_add(copy->options, place_keywords[part], list_nth(values, part));
	return copy;
}

/* The node at one place only, whatever else it lists or its name resolves to. */
NodeInfo *
node_at_endpoint(const NodeInfo *node, const char *place)
{
	return node_with_hosts(node, array_parse(place));
}

/* An item may be empty, which stands for the default. */
static List *
split_items(const char *list)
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

/* The node without the host that a connection is trying; NULL if that leaves none. */
NodeInfo *
node_without_host(const NodeInfo *node, PGconn *conn)
{
	List *tried = array_parse(connection_place(conn));
	PQconninfoOption *options = PQconninfo(conn);
	List *lists[PLACE_PARTS] = {NIL};
	List *kept[PLACE_PARTS] = {NIL};
	int count;

	if (options == NULL)
		return NULL;
	for (PQconninfoOption *option = options; option->keyword != NULL; option++)
		if (word_index(option->keyword, place_keywords) >= 0)
			lists[word_index(option->keyword, place_keywords)] = split_items(option->val);
	PQconninfoFree(options);

	/* libpq has seen to it that each list has an item for every host, or one for all. */
	count = Max(list_length(lists[HOST]), list_length(lists[HOSTADDR]));
	for (int i = 0; i < count; i++)
	{
		char *items[PLACE_PARTS];
		bool is_tried = true;

		for (int part = 0; part < PLACE_PARTS; part++)
		{
			items[part] = list_nth(lists[part], Min(i, list_length(lists[part]) - 1));
			is_tried &= *items[part] == '\0' || strcmp(items[part], list_nth(tried, part)) == 0;
		}
		for (int part = 0; part < PLACE_PARTS && !is_tried; part++)
			kept[part] = lappend(kept[part], items[part]);
	}
	if (kept[HOST] == NIL || list_length(kept[HOST]) == count)
		return NULL;
	return node_with_hosts(node, list_make3(join_text(kept[HOST], ","), join_text(kept[HOSTADDR], ","), join_text(kept[PORT], ",")));
}

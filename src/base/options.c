/*-------------------------------------------------------------------------
 * options.c
 *	  Lists of named texts: the options of a node, a job or an errand.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "commands/defrem.h"
#include "nodes/makefuncs.h"

#include "base/options.h"
#include "base/text.h"

List *
options_add(List *options, const char *name, const char *value)
{
	return lappend(options, makeDefElem(pstrdup(name), (Node *) makeString(pstrdup(value)), -1));
}

/* Read it back with array_parse(). */
List *
options_add_list(List *options, const char *name, List *strings)
{
	return strings == NIL ? options : options_add(options, name, array_of_texts(strings));
}

/* An array of each name and its value. */
char *
options_text(List *options)
{
	StringInfoData pairs;
	ListCell *cell;

	initStringInfo(&pairs);
	foreach(cell, options)
	{
		array_append_text(&pairs, lfirst_node(DefElem, cell)->defname);
		array_append_text(&pairs, defGetString(lfirst(cell)));
	}
	return array_finish(&pairs);
}

/* As in libpq, the last of several values counts. */
const char *
option_value(List *options, const char *keyword)
{
	const char *value = NULL;
	ListCell *cell;

	foreach(cell, options)
		if (strcmp(lfirst_node(DefElem, cell)->defname, keyword) == 0)
			value = defGetString(lfirst(cell));
	return value;
}

bool
option_bool(List *options, const char *name)
{
	const char *value = option_value(options, name);

	return value != NULL && strcmp(value, "true") == 0;
}

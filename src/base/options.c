/*-------------------------------------------------------------------------
 * options.c
 *	  Lists of named strings, such as the options of a node or of a job.
 *
 * An option is a DefElem with a String value, as in the options of a foreign server.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "commands/defrem.h"
#include "nodes/makefuncs.h"

#include "base/options.h"
#include "base/text.h"

/* Append an option, and return the list.  The name and the value are copied. */
List *
options_add(List *options, const char *name, const char *value)
{
	return lappend(options, makeDefElem(pstrdup(name), (Node *) makeString(pstrdup(value)), -1));
}

/*
 * Append an option whose value is a list of strings, unless that list is empty.  Read it back
 * with array_parse(option_value(...)).
 */
List *
options_add_list(List *options, const char *name, List *strings)
{
	return strings == NIL ? options : options_add(options, name, array_of_texts(strings));
}

/* Return the options as an array literal in which each name is followed by its value. */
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

/*
 * Return an option's value, or NULL if it is not there.  As in libpq, the last of several
 * counts.
 */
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

/* Is the option there, with the value "true"? */
bool
option_bool(List *options, const char *name)
{
	const char *value = option_value(options, name);

	return value != NULL && strcmp(value, "true") == 0;
}

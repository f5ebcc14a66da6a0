/*-------------------------------------------------------------------------
 * cutover_fence.c
 *	  What a cutover does about fences.
 *
 * A fence stays on its node whatever becomes of the caller's transaction, and so must its record.
 * So each step that changes one runs in an autonomous transaction, on a connection of its own.
 *
 * The source's fence has the destination's token.  A cutover that is repeated after a crash
 * therefore finds the fence of the first attempt.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "stream/commands/commands.h"
#include "stream/cutover/cutover_fence.h"
#include "stream/fence/fence.h"

PGDLLEXPORT void tandem_autonomous_install_fence(List *options);
PGDLLEXPORT void tandem_autonomous_close_fence(List *options);
PGDLLEXPORT void tandem_autonomous_remove_fence(List *options);
PGDLLEXPORT void tandem_autonomous_release_tables(List *options);

/*
 * Return a sentence that says why the source should be left without a fence, or NULL if it is to
 * get one.  If the user insists on one that cannot be made, this raises an error.
 */
char *
cutover_reason_not_to_fence(Cutover *cutover, FenceWish wish)
{
	const Stream *stream = cutover->stream;
	Fence fence = {.token = cutover->destination->token,
				   .tables = stream->tables,
				   .exclude = stream->exclude};
	Preflight findings = {0};
	const Finding *first;

	Assert(wish != FENCE_NEVER);
	if (wish == FENCE_IF_FITTING && cutover->preflight.routing != NULL)
		return psprintf("Routers or mappings decide what node \"%s\" gets.", cutover->target);
	if (wish == FENCE_IF_FITTING && list_length(destination_list(stream->id, NULL)) > 1)
		return pstrdup("The stream has other destinations.");

	fence_check(&findings, cutover->preflight.source, &fence);
	if (wish == FENCE_ALWAYS)
		preflight_raise_if_errors(&findings);
	if (findings.findings == NIL)
		return NULL;
	first = linitial(findings.findings);
	return error_sentence(psprintf("It could not be: %s", first->problem), NULL, first->hint);
}

/* Has an earlier attempt at this cutover closed the source's fence? */
bool
cutover_source_is_fenced(Cutover *cutover)
{
	return fence_read_state(cutover->preflight.source, cutover->destination->token) == FENCE_CLOSED;
}

static List *
source_options(const Cutover *cutover)
{
	return options_add(options_add(NIL, "node", cutover->stream->source), "token",
					   cutover->destination->token);
}

static Remote *
connect_to_node(List *options)
{
	return remote_connect_writer(node_lookup_in_xact(option_value(options, "node")));
}

/* Add patterns to some options, with the search path in which the source looks them up. */
static List *
add_patterns(List *options, const Cutover *cutover, List *tables, List *exclude)
{
	options = options_add(options, "tables", array_of_texts(tables));
	options = options_add(options, "exclude", array_of_texts(exclude));
	return options_add(options, "schemas", cutover->preflight.source->default_schemas);
}

/* Give the source its fence, open.  Nobody may hold a SHARE lock on its tables. */
void
cutover_install_fence(const Cutover *cutover)
{
	const Stream *stream = cutover->stream;
	List *options = add_patterns(source_options(cutover), cutover, stream->tables, stream->exclude);

	options = options_add(options_add(options, "stream", stream->name), "target", cutover->target);
	autonomous_run("tandem_autonomous_install_fence", options);
}

void
tandem_autonomous_install_fence(List *options)
{
	Remote *source = connect_to_node(options);
	Fence fence = {.token = option_value(options, "token"),
				   .stream = option_value(options, "stream"),
				   .moved_to = option_value(options, "target"),
				   .tables = array_parse(option_value(options, "tables")),
				   .exclude = array_parse(option_value(options, "exclude"))};

	source->default_schemas = pstrdup(option_value(options, "schemas"));
	fence_install(source, &fence, FENCE_OPEN);
}

/* Close the source's fence, and raise an error unless it is whole.  This locks no table. */
void
cutover_close_fence(const Cutover *cutover)
{
	autonomous_run("tandem_autonomous_close_fence", source_options(cutover));
}

void
tandem_autonomous_close_fence(List *options)
{
	Remote *source = connect_to_node(options);
	const char *token = option_value(options, "token");

	if (fence_read_state(source, token) != FENCE_CLOSED)
		fence_close(source, token);
	fence_require_whole(source, token);
}

void
cutover_remove_fence(const Cutover *cutover)
{
	autonomous_run("tandem_autonomous_remove_fence", source_options(cutover));
}

void
tandem_autonomous_remove_fence(List *options)
{
	fence_remove(connect_to_node(options), option_value(options, "token"));
}

/* Take the stream's tables out of the target's fences, if it has any. */
void
cutover_open_target(const Cutover *cutover)
{
	List *tables = cutover->stream->tables;
	List *exclude = cutover->stream->exclude;
	List *options = options_add(NIL, "node", cutover->target);
	ListCell *cell;

	if (!fence_exists(cutover->preflight.target))
		return;

	/* Mappings may give the tables other names there. */
	if (cutover->preflight.routing != NULL)
	{
		tables = exclude = NIL;
		foreach(cell, cutover->preflight.pairs)
			tables = lappend(tables, ((TablePair *) lfirst(cell))->target->sql);
		if (tables == NIL)
			return;
	}
	autonomous_run("tandem_autonomous_release_tables",
				   add_patterns(options, cutover, tables, exclude));
}

void
tandem_autonomous_release_tables(List *options)
{
	Remote *target = connect_to_node(options);

	target->default_schemas = pstrdup(option_value(options, "schemas"));
	fence_release_tables(target, array_parse(option_value(options, "tables")),
						 array_parse(option_value(options, "exclude")));
}

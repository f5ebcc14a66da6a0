/*-------------------------------------------------------------------------
 * diff.h
 *	  The steps by which two nodes' objects are compared.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_SCHEMA_DIFF_H
#define TANDEM_SCHEMA_DIFF_H

#include "node/table.h"
#include "route/route.h"
#include "schema/read.h"

struct SchemaDiff
{
	SchemaOptions options;
	NodeSchema *source;
	NodeSchema *target;
	SchemaReader source_reader;
	SchemaReader target_reader;

	/* What the patterns match on each node, if there are any */
	SelectedOids source_tables;
	SelectedOids target_tables;

	Routing *routing;			 /* NULL if the target gets everything */
	List *mapped_names;			 /* the source's own names of the tables that mappings rename */
	List *withheld;				 /* a WithheldItem for each such table or column in the scope */
	NodeSchema *past;			 /* NULL unless the options have one */
	List *past_roots;			 /* the first object of each of its records */
	bool is_planned;			 /* has schema_plan() been called? */
	const SchemaObject *refused; /* what diff_refuse() has raised an error for */
	bool streaming;				 /* is the target a destination of a stream from the source? */
};

/* Is one node older than this version, and the other not? */
static inline bool
diff_spans_version(const SchemaDiff *diff, int version)
{
	return (diff->source->remote->version < version) != (diff->target->remote->version < version);
}

/* Does the other node lack this object, and does that count? */
static inline bool
object_is_one_sided(const SchemaObject *object)
{
	return object->match == NULL && !object->ignored && !object->optional && !object->postponed;
}

/* match.c */
extern void match_objects(SchemaDiff *diff);
extern void match_with_past(NodeSchema *node, NodeSchema *past, bool by_oid);
extern void match_pair(SchemaDiff *diff, SchemaObject *source, SchemaObject *target);

/* scope.c */
extern void scope_set_ignored(SchemaObject *object, bool ignored);
extern void scope_select_tables(SchemaDiff *diff);
extern void scope_complete(SchemaDiff *diff);

/* implied.c */
extern void implied_rename_mapped_tables(SchemaDiff *diff);
extern void implied_forget_origins(SchemaObject *object);
extern void implied_apply(SchemaDiff *diff);

/* properties.c */
extern void properties_compare_all(SchemaDiff *diff);
extern void properties_fold_defaults(SchemaDiff *diff);
extern bool property_texts_agree(Property property, const char *a, const char *b);
extern bool table_order_counts(const SchemaObject *table);
extern bool not_null_names_agree(const SchemaObject *column, const char *a, const char *b);

/* reparse.c */
extern void reparse_differences(SchemaDiff *diff);

/* positions.c */
extern void positions_compare(SchemaDiff *diff);
extern int64 sequence_parameter(const SchemaObject *sequence, const char *keyword);

#endif /* TANDEM_SCHEMA_DIFF_H */

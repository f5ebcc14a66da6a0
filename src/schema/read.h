/*-------------------------------------------------------------------------
 * read.h
 *	  Read a node's objects.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_SCHEMA_READ_H
#define TANDEM_SCHEMA_READ_H

#include "schema/object.h"

/* The state of reading one node.  Set "node", with its "remote", and perhaps "subset". */
typedef struct SchemaReader
{
	NodeSchema *node;
	const NodeSubset *subset; /* NULL to read all relations */
	bool nested;			  /* was the connection in a transaction already? */
	int slices;				  /* how many statements share the work of a query that keeps locks */

	/* The last error that another attempt may not meet, or NULL. */
	PGresult *failure;
} SchemaReader;

/* read.c.  Call these in this order.  Each step is split so that two nodes can work at once. */
extern void reader_send_begin(SchemaReader *reader);
extern void reader_receive_begin(SchemaReader *reader);
extern void reader_send_queries(SchemaReader *reader);
extern void readers_receive_objects(SchemaReader *first, SchemaReader *second);
extern void reader_end(SchemaReader *reader);

/* These are for further statements of an attempt.  reader_end() must follow the first. */
extern char *reader_begin_sql(SchemaReader *reader, const char *modes);
extern bool reader_accepts(SchemaReader *reader, PGresult *result);

/* dependencies.c */
extern const char dependencies_sql[];
extern void dependencies_add(NodeSchema *node, const PGresult *result);
extern void origins_add(SchemaObject *heir, SchemaObject *origin);
extern void origins_find_by_name(NodeSchema *node);

#endif /* TANDEM_SCHEMA_READ_H */

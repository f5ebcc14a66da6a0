/*-------------------------------------------------------------------------
 * event_trigger_catalog.h
 *	  What the event triggers of streams need to know about the current database.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_COMMANDS_EVENT_TRIGGER_CATALOG_H
#define TANDEM_STREAM_COMMANDS_EVENT_TRIGGER_CATALOG_H

#include "nodes/pg_list.h"

/* A table in a stream's publication whose replica identity would make its updates fail. */
typedef struct PublishedTable
{
	Oid oid;
	char *name; /* qualified and quoted */

	/* These are set only by published_tables_with_identity_conflict(). */
	char *other_publication; /* the one that conflicts with its full identity */
	char *revert_sql;		 /* makes a key its identity */
} PublishedTable;

extern bool published_table_uses_index(Oid index, char **index_name, char **table_name);
extern List *published_tables_without_identity(Oid root);
extern List *published_tables_with_identity_conflict(Oid root);
extern List *published_table_entries(Oid table);
extern bool publication_has_walsender(const char *name);
extern char *publication_find_without_generated_columns(void);

#endif /* TANDEM_STREAM_COMMANDS_EVENT_TRIGGER_CATALOG_H */

/*-------------------------------------------------------------------------
 * dump.h
 *	  The source's schema, as pg_dump sees it: one entry per object.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_DUMP_H
#define TANDEM_DUMP_H

#include "lib/stringinfo.h"

#include "node/remote.h"

/* How a grant that was passed on begins. */
#define SET_GRANTOR "SET LOCAL ROLE "

typedef struct DumpEntry
{
	/* From the script. */
	int id;
	Oid catalog; /* zero for what is no object: a comment, a grant, an attachment */
	Oid oid;
	List *dependency_ids;
	char *heading; /* "Name: ...; Type: ...; Schema: ...; Owner: ...", only for show */
	bool after_data;
	List *statements;	 /* without their semicolons */
	char *tablespace;	 /* the settings that the statements expect, as SQL */
	char *access_method; /* NULL if there was none yet */

	/* From the source's catalogs; see schema.c. */
	List *dependencies;		 /* DumpEntry */
	struct DumpEntry *owner; /* the table, view or domain that it is part of */
	Oid owner_oid;
	char *identity; /* for messages; NULL if the object has been dropped since */
	char *sql;		/* the same for statements, with every name quoted */
	char *schema;	/* as in "identity"; NULL if it is in none */
	char kind;		/* relkind, contype, or zero */
	bool populated;
	char *validation;  /* for a foreign key that can be added NOT VALID first */
	bool needs_hidden; /* does it depend on a table that was not dumped? */

	/* What is decided about it. */
	bool exists;	/* on the target */
	Oid target_oid; /* if it exists */
	bool adopted;	/* an empty schema there, which gets the source's owner, grants and comment */
	bool needed;	/* by a selected table */
	bool left_out;
	bool wanted;
	bool create;
	struct TableWork *work; /* of a table whose rows are copied */
	bool scheduled;			/* is it part of a task already? */
} DumpEntry;

/* dump.c */
extern char *dump_obstacle(Remote *source, Remote *target);
extern List *dump_schema(Remote *source, const char *snapshot, List *hidden_tables, bool owners);

/* dump_script.c */
extern List *script_parse(const char *script, bool after_data);
extern char *names_for_show(const char *sql);
extern void entry_append_sql(StringInfo sql, const DumpEntry *entry, List *statements);
extern bool entry_is_index(const DumpEntry *entry);
extern List *entry_grantors(const DumpEntry *entry);
extern bool entry_starts_with(const DumpEntry *entry, const char *words);
extern char *entry_owner_role(const DumpEntry *entry);
extern char *entry_label(const DumpEntry *entry);

#endif /* TANDEM_DUMP_H */

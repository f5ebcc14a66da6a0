/*-------------------------------------------------------------------------
 * dump.h
 *	  The source's schema as pg_dump sees it: a list of entries.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_COPY_DUMP_H
#define TANDEM_COPY_DUMP_H

#include "lib/stringinfo.h"

#include "node/remote.h"

/* A grant that was passed on is made in its grantor's name, by statements that begin with this. */
#define SET_GRANTOR "SET LOCAL ROLE "

/* The "kind" of an identity column's sequence, which unlike others cannot exist alone. */
#define KIND_IDENTITY_SEQUENCE 'N'

/* One item of the dump's table of contents.  An entry with a "catalog" is called an object. */
typedef struct DumpEntry
{
	/* From the script; see dump_script.c. */
	int id;				  /* the dump id */
	Oid catalog;		  /* its system catalog; zero for a comment, a grant or an attachment */
	Oid oid;			  /* on the source */
	List *dependency_ids; /* dump ids */
	char *heading;		  /* "Name: ...; Type: ...; Schema: ...; Owner: ..." */
	bool after_data;	  /* is it in the post-data section? */
	List *statements;	  /* without their semicolons */
	char *tablespace;	  /* the default_tablespace that the statements expect, as SQL */
	char *access_method;  /* likewise default_table_access_method; NULL if none was set yet */

	/* From the source's system catalogs; see plan_dump.c. */
	List *dependencies;		 /* DumpEntry */
	struct DumpEntry *owner; /* the table, view or domain that it is part of (not a role) */
	Oid owner_oid;			 /* the same, set even if that has no entry */
	char *identity;			 /* its name for messages; NULL if it has been dropped since */
	char *sql;				 /* the same for statements, with every name quoted */
	char *schema;			 /* quoted as in "identity"; NULL if it is in none */
	char kind;				 /* relkind, contype, KIND_IDENTITY_SEQUENCE, or zero */
	bool populated;			 /* relispopulated */
	char *validation;		 /* VALIDATE CONSTRAINT, if it can be added NOT VALID first */
	bool needs_hidden;		 /* does it depend on a table that was hidden from pg_dump? */

	/* From the target's. */
	bool exists;
	Oid target_oid; /* if it exists */
	bool adopted;	/* an empty schema there, which gets the source's owner, grants and comment */

	/* What is decided about it; see plan_choose.c. */
	bool needed;   /* is it a selected table, or does something wanted depend on it? */
	bool wanted;   /* is it within the scope of the copy? */
	bool left_out; /* must it not be copied, even if it is wanted? */
	bool create;   /* are its statements to be run? */

	/* Used while the tasks are made. */
	struct TableWork *work; /* of a table whose rows are copied; see plan_table_work.c */
	bool scheduled;			/* is it part of a task already? */
} DumpEntry;

/* dump.c */
extern char *dump_unusable_reason(Remote *source, Remote *target);
extern List *dump_schema(Remote *source, const char *snapshot, List *hidden_tables, bool owners);

/* dump_script.c */
extern List *script_parse(const char *script, bool after_data);
extern char *strip_needless_quotes(const char *sql);
extern bool entry_is_table(const DumpEntry *entry);
extern bool entry_is_foreign_key(const DumpEntry *entry);
extern bool entry_is_index(const DumpEntry *entry);
extern bool entry_attaches_partition(const DumpEntry *entry);
extern bool entry_needs_post_data(const DumpEntry *entry);
extern void entry_append_sql(StringInfo sql, const DumpEntry *entry, List *statements);
extern void entry_schedule(StringInfo sql, DumpEntry *entry, List *statements);
extern List *entry_grantors(const DumpEntry *entry);
extern bool entry_starts_with(const DumpEntry *entry, const char *words);
extern char *entry_owner_role(const DumpEntry *entry);
extern char *entry_label(const DumpEntry *entry);

#endif /* TANDEM_COPY_DUMP_H */

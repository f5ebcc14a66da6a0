/*-------------------------------------------------------------------------
 * withheld.h
 *	  What a group of nodes is not sent until the user decides.  Private to this folder.
 *
 * The extension's catalog has records of which tables and columns a group has been allowed, and of
 * which columns each router and mapping was made for, by OID and attnum.  What is withheld is not
 * recorded.  It is worked out from those records and the source's schema whenever a routing is
 * loaded, so nothing can leak merely because nobody has noticed it yet.
 *
 *   known_tables.c       Loads a group's records.
 *   withheld.c           Decides what is withheld, as a TableDecision for each table.
 *   bindings.c           Checks that the names in definitions still mean the same columns.
 *   approvals.c          Changes the records, and saves them.
 *   groups.c             Does that under a lock, on each occasion that calls for it.
 *   approve_commands.c   tandem.approve(), tandem.set_group() and the view tandem.withheld.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_ROUTE_WITHHELD_H
#define TANDEM_ROUTE_WITHHELD_H

#include "utils/hsearch.h"

#include "route/routing.h"

/* The "definition" of a record that says what the group may have of a table. */
#define APPROVAL_RECORD 0

/*
 * A record: a row of tandem.known_table.  There are three sorts.  An approval says that the group
 * may have a table, and which of its columns.  A binding has the columns that a table had when a
 * definition was made for it.  An input record is the binding of another table that a definition
 * reads.
 */
typedef struct KnownTable
{
	int64 id;		  /* zero until it is saved */
	int64 definition; /* APPROVAL_RECORD, a router's id, or the negative of a mapping's */
	Oid oid;		  /* InvalidOid if it is for whichever table has its name */
	char *name;

	/* As in SourceTable, and also NULL where a column is not approved.  NIL if never seen. */
	List *columns;

	List *inputs;	  /* the columns that the definition reads; NIL but in an input record */
	bool had_router;  /* has the table had a router since it was last approved? */
	bool had_mask;	  /* likewise, a mask or an excluded column */
	int revision;	  /* how often withheld columns were approved; part of the signature */
	bool is_gone;	  /* was the table missing when the records were last saved? */
	bool has_expired; /* has it been missing for so long that the record can go? */
	bool changed;	  /* must approvals_save() write the row? */
	bool removed;	  /* must it delete the row? */
} KnownTable;

/* Whether one of the source's tables, and which of its columns, the group may be sent. */
typedef struct TableDecision
{
	Oid oid; /* hash key */
	const SourceTable *table;
	List *own_records;	 /* the KnownTables with its OID */
	List *named_records; /* the other KnownTables with its name, oldest first */
	bool visited;		 /* has decide_table() begun on it? */

	KnownTable *approval; /* NULL if it has none of its own */
	bool is_known;		  /* false if the table is new to the group */
	List *columns;		  /* the approved columns, as in KnownTable */
	bool has_router;
	bool has_mask;	 /* an excluded column counts as a mask */
	bool had_router; /* now, or at any time since it was last approved */
	bool had_mask;

	const char *reason;			/* why the whole table is withheld; NULL if it is not */
	const char *hint;			/* tells the user how to release it */
	const char *broken_binding; /* why a definition no longer fits its columns, or NULL */
	bool rows_undecided;		/* is it unknown which of its rows a node gets? */
	List *withheld_columns;		/* names */
	List *renamed_columns;		/* likewise, of those that a mapping sends under older names */
} TableDecision;

/* Flags that say how much an approval releases. */
#define APPROVE_NEW 0x01	 /* a new table, unless an earlier table had its name */
#define APPROVE_TABLE 0x02	 /* any table, even one that has lost its routers or masks */
#define APPROVE_COLUMNS 0x04 /* a table's withheld columns */

/*
 * Return the decision on a table.  It is NULL if the routing's schema has no such table, or if the
 * routing is that of every group.
 */
static inline TableDecision *
decision_by_oid(const Routing *routing, Oid oid)
{
	if (routing->decisions == NULL)
		return NULL;
	return hash_search(routing->decisions, &oid, HASH_FIND, NULL);
}

/* The same, by the table's name. */
static inline TableDecision *
decision_by_name(const Routing *routing, const char *table)
{
	SourceTable *found = source_table_by_name(routing->schema, table);

	return found != NULL ? decision_by_oid(routing, found->oid) : NULL;
}

/* known_tables.c */
extern void known_tables_load(Routing *routing);
extern KnownTable *known_table_add(Routing *routing, int64 definition, const SourceTable *table);
extern KnownTable *known_table_find(List *records, int64 definition);

/* withheld.c */
extern void withheld_decide_all(Routing *routing);

/* bindings.c */
extern void bindings_check_inputs(Routing *routing);
extern const char *bindings_check(const Routing *routing, const TableDecision *decision);
extern bool bindings_send_column(const Routing *routing, const TableDecision *decision,
								 const char *column);
extern int bindings_count_shifts(const Routing *routing, const TableDecision *decision);
extern void bindings_update(Routing *routing);

/* approvals.c */
extern void approvals_grant(Routing *routing, List *oids, int approvals);
extern void approvals_grant_all(Routing *routing);
extern void approvals_save(Routing *routing);

/* groups.c */
extern Remote *group_connect_source(FunctionCallInfo fcinfo, int source_argument);
extern Routing *group_begin_change(Remote *source, const char *group);
extern Routing *group_reload(const Routing *routing);
extern void group_end_change(Routing *routing);
extern void group_record_inputs(const Routing *routing, int64 definition, List *inputs);
extern void groups_prepare_removal(const char *source);
extern void groups_record_schema(Remote *source);
extern void group_record_sending(const Routing *routing);
extern List *group_tables_named_exactly(Remote *source, List *patterns);

#endif /* TANDEM_ROUTE_WITHHELD_H */

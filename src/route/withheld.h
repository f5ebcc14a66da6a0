/*-------------------------------------------------------------------------
 * withheld.h
 *	  What a group of nodes is not sent until somebody decides.
 *
 * The extension's tables record which of the source's tables and columns a group has
 * been allowed, and which columns each router and mapping was made for, by OID and
 * attnum.  What is withheld is not recorded.  It is worked out from those records and
 * the source's catalog whenever routing is loaded, so nothing goes out for want of
 * having been noticed.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_WITHHELD_H
#define TANDEM_WITHHELD_H

#include "route/route.h"

/* The "definition" of the record that says what the group may have of a table. */
#define APPROVAL 0

/* A row of tandem.known_table. */
typedef struct KnownTable
{
	char *id;		  /* NULL until it is saved */
	int64 definition; /* APPROVAL, a router's id, or the negative of a mapping's */
	Oid oid;		  /* invalid if it is for whichever table has its name */
	char *name;
	List *columns; /* as in CatalogTable, and NULL where not approved; NIL if never seen */
	List *inputs;  /* of another table than its own, the columns that the definition reads */
	bool had_router;
	bool had_mask;
	int revision;	  /* how often columns were approved */
	bool is_gone;	  /* was the table missing when we last looked? */
	bool has_expired; /* ... and has been for so long that the record can go? */
	bool changed;
	bool removed;
} KnownTable;

/* What one of the source's tables is to the group. */
typedef struct Admission
{
	Oid oid;
	const CatalogTable *table;
	List *own_records;	 /* KnownTable, with its OID */
	List *named_records; /* the others with its name, oldest first */
	bool judged;

	KnownTable *approval; /* or NULL */
	bool is_known;		  /* has it been approved, routed or mapped? */
	List *columns;		  /* as in KnownTable */
	bool has_router;
	bool has_mask;
	bool had_router; /* since it was last approved */
	bool had_mask;

	const char *reason;		/* why it is withheld, or NULL */
	const char *hint;		/* what ends that */
	const char *moved;		/* why a definition no longer has its columns, or NULL */
	bool rows_undecided;	/* is it unknown which of its rows a node gets? */
	List *withheld_columns; /* names */
} Admission;

/* A row of the view "withheld". */
typedef struct WithheldItem
{
	const char *table_name;
	const char *column; /* NULL for the whole table */
	const char *reason;
	const char *hint;
} WithheldItem;

/* How much a decision lets go. */
typedef enum Approval
{
	APPROVE_NEW = 0x01,		/* a table, unless an earlier one had its name */
	APPROVE_TABLE = 0x02,	/* any table, also one that has lost its routers or masks */
	APPROVE_COLUMNS = 0x04, /* its withheld columns */
} Approval;

/* withheld.c */
extern void admissions_judge(Routing *routing);
extern Admission *admission_of(const Routing *routing, Oid oid);
extern Admission *admission_named(const Routing *routing, const char *table);
extern List *routing_tables_with_approved_columns(const Routing *routing, List *names);
extern List *withheld_list(const Routing *routing, List *names);
extern char *withheld_message(const Routing *routing, const WithheldItem *withheld);
extern void withheld_warn(const Routing *routing, List *withheld);

/* known.c */
extern void known_load(Routing *routing);
extern KnownTable *known_add(Routing *routing, int64 definition, const CatalogTable *table);
extern KnownTable *known_find(List *records, int64 definition);
extern void known_approve(Routing *routing, List *oids, int approvals);
extern void known_approve_all(Routing *routing);
extern void known_save(Routing *routing);

/* bindings.c */
extern void bindings_check_inputs(Routing *routing);
extern const char *bindings_check(const Routing *routing, const Admission *admission);
extern int bindings_count_shifts(const Routing *routing, const Admission *admission);
extern void bindings_update(Routing *routing);

/* groups.c */
extern Routing *group_begin_change(Remote *source, const char *group);
extern Routing *group_reread(const Routing *routing);
extern void group_end_change(Routing *routing);
extern void group_note_inputs(const Routing *routing, int64 definition, List *inputs);
extern void groups_keep_definitions(const char *source);
extern void groups_note_catalog(Remote *source);
extern void group_note_sent(const Routing *routing);
extern void routing_approve_named_tables(Remote *source, const NodeInfo *node, List *patterns);
extern List *tables_named_exactly(Remote *source, List *patterns);

/* For a group of version 0.1, returns the names of the tables that its nodes have been sent. */
extern List *(*routing_sent_tables_hook)(const char *source, const char *group);

#endif /* TANDEM_WITHHELD_H */

/*-------------------------------------------------------------------------
 * plan_dump.c
 *	  Dump the source's schema into the plan, and find out what each entry is.
 *
 * The script tells little more than an entry's OID and statements.  The source's system catalogs
 * add its name, its kind and the table that it belongs to, and the target's whether it exists
 * there.  Entries are told apart by their OIDs, never by the names in their headings.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_class.h"
#include "catalog/pg_event_trigger.h"
#include "catalog/pg_trigger.h"
#include "catalog/pg_type.h"
#include "utils/hsearch.h"

#include "base/sorted.h"
#include "base/text.h"
#include "copy/plan.h"
#include "node/fence_objects.h"
#include "node/snapshot.h"

/* plan->by_oid has each entry under its dump id, and each object under its OID too. */
typedef struct EntryKey
{
	Oid catalog; /* InvalidOid if "oid" is a dump id */
	Oid oid;
} EntryKey;

typedef struct EntrySlot
{
	EntryKey key;
	DumpEntry *entry;
} EntrySlot;

/*
 * The tables to hide from pg_dump, which locks every table that it describes.  A table that is not
 * among the selected ones, $1 and $2, must not stop the copy by being unreadable or locked.  With
 * $3, neither must one of the newest by being dropped, as work tables are.  Its sequences are
 * hidden too, or pg_dump would describe it for their sake.
 */
static const char hidden_sql[] =
	"WITH others AS (SELECT c.oid, relnamespace, relhassubclass,"
	"   CASE WHEN $3::bool AND row_number() OVER (ORDER BY c.oid DESC) <= 100"
	"    THEN " TABLE_IS_UNNEEDED_SQL " END AS is_unneeded"
	"  FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace"
	"  WHERE relkind IN ('r', 'p') AND nspname !~ '^(pg_|information_schema$)'"
	"   AND c.oid NOT IN (SELECT unnest($1::oid[] || $2::oid[]))"
	"   AND c.oid NOT IN (SELECT objid FROM pg_depend WHERE classid = 'pg_class'::regclass"
	"    AND deptype = 'e'))"
	" SELECT c.oid, nspname, relname FROM (SELECT oid FROM others WHERE is_unneeded"
	"   OR NOT has_schema_privilege(relnamespace, 'USAGE')"
	"   OR NOT has_table_privilege(oid, 'SELECT')"
	"   OR (NOT relhassubclass AND oid IN (SELECT relation FROM pg_locks"
	"    WHERE mode = 'AccessExclusiveLock'"
	"    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())))"
	"  UNION SELECT seqrelid FROM others o JOIN pg_depend ON refobjid = o.oid"
	"   JOIN pg_sequence ON seqrelid = objid"
	"  WHERE is_unneeded AND classid = 'pg_class'::regclass AND refclassid = classid) hidden"
	" JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = relnamespace";

/*
 * Facts about the objects with the system catalogs $1 and the OIDs $2, in the columns that are
 * listed below.  $3 are the hidden tables.  A relation is named as of the snapshot, as in the dump,
 * whereas pg_identify_object() would give its present name.
 */
static const char facts_sql[] =
	"SELECT coalesce(quote_ident(nspname) || '.' || quote_ident(c.relname), o.identity),"
	"  CASE w.catalog"
	"   WHEN 'pg_class'::regclass"
	"    THEN coalesce((SELECT indrelid FROM pg_index WHERE indexrelid = w.oid), s.refobjid)"
	"   WHEN 'pg_constraint'::regclass THEN coalesce(nullif(k.conrelid, 0), k.contypid)"
	"   WHEN 'pg_trigger'::regclass THEN (SELECT tgrelid FROM pg_trigger WHERE oid = w.oid)"
	"   WHEN 'pg_rewrite'::regclass THEN (SELECT ev_class FROM pg_rewrite WHERE oid = w.oid)"
	"   WHEN 'pg_policy'::regclass THEN (SELECT polrelid FROM pg_policy WHERE oid = w.oid)"
	"   WHEN 'pg_attrdef'::regclass THEN (SELECT adrelid FROM pg_attrdef WHERE oid = w.oid)"
	"   WHEN 'pg_statistic_ext'::regclass"
	"    THEN (SELECT stxrelid FROM pg_statistic_ext WHERE oid = w.oid) END,"
	"  CASE WHEN s.deptype = 'i' THEN 'N' ELSE coalesce(c.relkind, k.contype) END,"
	"  c.relispopulated, k.conrelid = 0,"
	"  CASE WHEN k.contype = 'f' AND k.convalidated"
	"    AND (SELECT bool_and(relkind = 'r') FROM pg_class WHERE oid IN (k.conrelid, k.confrelid))"
	"   THEN format('ALTER TABLE ONLY %s VALIDATE CONSTRAINT %I',"
	"    k.conrelid::regclass, k.conname) END,"
	"  (w.catalog, w.oid) IN ("
	"   SELECT CASE WHEN r.rulename = '_RETURN' THEN refclassid ELSE classid END,"
	"    CASE WHEN r.rulename = '_RETURN' THEN r.ev_class ELSE objid END"
	"   FROM pg_depend LEFT JOIN pg_rewrite r ON classid = r.tableoid AND objid = r.oid"
	"   WHERE refclassid = 'pg_class'::regclass AND refobjid = ANY ($3::oid[])), o.schema"
	" FROM unnest($1::oid[], $2::oid[]) WITH ORDINALITY w(catalog, oid, position)"
	"  CROSS JOIN pg_identify_object(w.catalog, w.oid, 0) o"
	"  LEFT JOIN pg_class c ON (c.tableoid, c.oid) = (w.catalog, w.oid)"
	"  LEFT JOIN pg_namespace n ON n.oid = c.relnamespace"
	"  LEFT JOIN pg_constraint k ON (k.tableoid, k.oid) = (w.catalog, w.oid)"
	"  LEFT JOIN LATERAL (SELECT refobjid, deptype FROM pg_depend"
	"   WHERE c.relkind = 'S' AND classid = w.catalog AND objid = w.oid"
	"    AND refclassid = w.catalog AND deptype IN ('a', 'i') LIMIT 1) s ON true"
	" ORDER BY w.position";

/* The columns of facts_sql.  See the fields of DumpEntry. */
enum
{
	FACT_NAME,
	FACT_OWNER_OID,
	FACT_KIND,
	FACT_POPULATED,
	FACT_OWNER_IS_DOMAIN,
	FACT_VALIDATION,
	FACT_NEEDS_HIDDEN,
	FACT_SCHEMA
};

/*
 * The column "identity" as all versions spell it, although they differ on which words are keywords.
 */
#define COMPARABLE_IDENTITY                                                   \
	"replace(regexp_replace(identity, '\"([a-z_][a-z0-9_]*)\"', '\\1', 'g')," \
	" 'pg_catalog.json', 'json')"

/*
 * Those of the objects with the system catalogs $1 and the identities $2 that the query %s lists
 * too: the position of each, its OID, and whether it is an empty schema that a user created.
 */
#define EXISTING_SQL                                                                            \
	"WITH there AS MATERIALIZED (SELECT catalog, oid, " COMPARABLE_IDENTITY " AS name"          \
	"  FROM (%s) o(catalog, oid), pg_identify_object(catalog, oid, 0) i(t, s, n, identity)),"   \
	" wanted AS MATERIALIZED (SELECT catalog, position, " COMPARABLE_IDENTITY " AS name"        \
	"  FROM unnest($1::oid[], $2::text[]) WITH ORDINALITY w(catalog, identity, position))"      \
	" SELECT position, oid, CASE WHEN catalog = 'pg_namespace'::regclass AND oid >= 16384 THEN" \
	"  NOT EXISTS (SELECT FROM pg_depend WHERE (refclassid, refobjid) = (catalog, oid)) END"    \
	" FROM wanted JOIN there USING (catalog, name)"

#define PUBLIC_COMMENT "COMMENT ON SCHEMA \"public\" IS "
#define FIND_PUBLIC_SQL \
	"SELECT FROM pg_namespace WHERE nspname = 'public' AND obj_description(oid, 'pg_namespace') "

/*
 * Run a query on the source that prints SQL for the target, with every name quoted.  A plain name
 * of the source's may be a keyword on a newer target.  The source must be in a transaction.
 */
PGresult *
copy_query_quoting_all(Remote *source, const char *sql, int nparams, const char *const *params)
{
	PGresult *result;

	(void) remote_exec(source, "SET LOCAL quote_all_identifiers = on");
	result = remote_query_array(source, sql, nparams, params);
	(void) remote_exec(source, "SET LOCAL quote_all_identifiers = off");
	return result;
}

/*
 * Return the entry of one of the source's objects, or NULL if it was not dumped or the plan has no
 * dump.  If "catalog" is InvalidOid, "oid" is taken as a dump id.
 */
DumpEntry *
copy_plan_entry(const CopyPlan *plan, Oid catalog, Oid oid)
{
	EntryKey key = {catalog, oid};
	EntrySlot *slot = plan->by_oid ? hash_search(plan->by_oid, &key, HASH_FIND, NULL) : NULL;

	return slot != NULL ? slot->entry : NULL;
}

/*
 * Return the system catalogs and the OIDs of the objects that are to be created, as two parallel
 * array literals.
 */
void
copy_plan_created_objects(const CopyPlan *plan, char **catalog_array, char **oid_array)
{
	List *catalogs = NIL;
	List *oids = NIL;
	ListCell *cell;

	foreach(cell, plan->entries)
	{
		DumpEntry *entry = lfirst(cell);

		if (entry->create && OidIsValid(entry->catalog) && !entry->adopted)
		{
			catalogs = lappend_oid(catalogs, entry->catalog);
			oids = lappend_oid(oids, entry->oid);
		}
	}
	*catalog_array = array_of_oids(catalogs);
	*oid_array = array_of_oids(oids);
}

/* Enter an entry in plan->by_oid under one key. */
static void
index_entry(CopyPlan *plan, Oid catalog, Oid oid, DumpEntry *entry)
{
	EntryKey key = {catalog, oid};

	((EntrySlot *) hash_search(plan->by_oid, &key, HASH_ENTER, NULL))->entry = entry;
}

/* Remove the entries for the triggers of the source's fences, whose functions are not dumped. */
static void
remove_fence_entries(CopyPlan *plan)
{
	PGresult *result = remote_exec(
		plan->preflight->source,
		"SELECT oid FROM pg_trigger WHERE " IS_FENCE_TRIGGER_SQL
		" UNION SELECT oid FROM pg_event_trigger WHERE " IS_FENCE_EVENT_TRIGGER_SQL " ORDER BY 1");
	List *oids = NIL;
	ListCell *cell;

	for (int row = 0; row < PQntuples(result); row++)
		oids = lappend_oid(oids, remote_int(result, row, 0));
	foreach(cell, plan->entries)
	{
		DumpEntry *entry = lfirst(cell);

		if ((entry->catalog == TriggerRelationId || entry->catalog == EventTriggerRelationId) &&
			sorted_has_oid(oids, entry->oid) && strstr(entry->heading, FENCE_PREFIX) != NULL)
			plan->entries = foreach_delete_current(plan->entries, cell);
	}
}

/*
 * Build plan->by_oid, resolve the entries' dependencies, and return the entries that are objects.
 */
static List *
link_entries(CopyPlan *plan)
{
	HASHCTL control = {.keysize = sizeof(EntryKey),
					   .entrysize = sizeof(EntrySlot),
					   .hcxt = CurrentMemoryContext};
	List *objects = NIL;
	ListCell *cell;
	ListCell *id;

	plan->by_oid = hash_create("pg_tandem dump entries", 1024, &control,
							   HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	foreach(cell, plan->entries)
	{
		DumpEntry *entry = lfirst(cell);

		index_entry(plan, InvalidOid, entry->id, entry);
		if (OidIsValid(entry->catalog))
		{
			index_entry(plan, entry->catalog, entry->oid, entry);
			objects = lappend(objects, entry);
		}
	}
	foreach(cell, plan->entries)
	{
		DumpEntry *entry = lfirst(cell);

		foreach(id, entry->dependency_ids)
		{
			DumpEntry *dependency = copy_plan_entry(plan, InvalidOid, lfirst_int(id));

			if (dependency != NULL && dependency != entry)
				entry->dependencies = lappend(entry->dependencies, dependency);
		}
	}
	return objects;
}

/* Fill in the objects' entries from facts_sql.  "catalogs" and "hidden" are its $1 and $3. */
static void
read_facts(CopyPlan *plan, List *objects, const char *catalogs, const char *hidden)
{
	StringInfoData oids;
	PGresult *result;
	ListCell *cell;

	initStringInfo(&oids);
	foreach(cell, objects)
		array_append_text(&oids, int_text(((DumpEntry *) lfirst(cell))->oid));
	result = copy_query_quoting_all(plan->preflight->source, facts_sql, 3,
									(const char *[]) {catalogs, array_finish(&oids), hidden});

	foreach(cell, objects)
	{
		DumpEntry *entry = lfirst(cell);
		int row = foreach_current_index(cell);
		bool of_domain = remote_bool(result, row, FACT_OWNER_IS_DOMAIN);

		entry->sql = remote_text(result, row, FACT_NAME);
		entry->identity = strip_needless_quotes(entry->sql);
		entry->schema = strip_needless_quotes(remote_text(result, row, FACT_SCHEMA));
		entry->owner_oid = remote_int(result, row, FACT_OWNER_OID);
		entry->kind = *PQgetvalue(result, row, FACT_KIND);
		entry->populated = remote_bool(result, row, FACT_POPULATED);
		entry->owner = copy_plan_entry(plan, of_domain ? TypeRelationId : RelationRelationId,
									   entry->owner_oid);
		entry->validation = remote_text(result, row, FACT_VALIDATION);
		entry->needs_hidden = remote_bool(result, row, FACT_NEEDS_HIDDEN);
	}
}

/*
 * Move the dependency on the owning table from each serial column's sequence to its OWNED BY.
 * pg_dump makes the sequence itself depend on the table, but it can serve other tables without that
 * one.
 */
static void
move_sequence_dependencies(CopyPlan *plan)
{
	ListCell *cell;

	foreach(cell, plan->entries)
	{
		DumpEntry *entry = lfirst(cell);
		DumpEntry *first = entry->dependencies != NIL ? linitial(entry->dependencies) : NULL;

		if (entry->catalog == RelationRelationId && entry->kind == RELKIND_SEQUENCE)
			entry->dependencies = list_delete_ptr(entry->dependencies, entry->owner);
		else if (!OidIsValid(entry->catalog) && entry_starts_with(entry, "ALTER SEQUENCE ") &&
				 first != NULL && first->owner != NULL)
			entry->dependencies = lappend(entry->dependencies, first->owner);
	}
}

/*
 * Builds the query for EXISTING_SQL.  It lists the objects in those of the system catalogs $1 that
 * the role may read.  Built-in objects are skipped, except for schemas and extensions.
 */
static const char candidates_sql[] =
	"SELECT string_agg(format('SELECT tableoid, oid FROM %s WHERE oid >= %s', oid::regclass,"
	"  CASE WHEN relname IN ('pg_namespace', 'pg_extension') THEN 0 ELSE 16384 END), ' UNION ALL ')"
	" FROM pg_class WHERE oid IN (SELECT unnest($1::oid[])) AND has_table_privilege(oid, 'SELECT')";

/*
 * Mark the objects that exist on the target, which is so if one in the same system catalog has the
 * same identity.  In a copy of the whole database, an empty schema there is adopted: its entry
 * loses the CREATE, and keeps the rest.
 */
static void
find_existing(CopyPlan *plan, List *objects, const char *catalogs)
{
	Remote *target = plan->preflight->target;
	StringInfoData identities;
	PGresult *result;
	ListCell *cell;

	if (objects == NIL)
		return;
	initStringInfo(&identities);
	foreach(cell, objects)
	{
		const char *identity = ((DumpEntry *) lfirst(cell))->identity;

		array_append_text(&identities, remote_can_encode(target, identity) ? identity : NULL);
	}

	result = remote_query(target, candidates_sql, 1, catalogs);
	if (PQgetisnull(result, 0, 0))
		return;
	result = remote_query(target, psprintf(EXISTING_SQL, PQgetvalue(result, 0, 0)),
						  2, catalogs, array_finish(&identities));
	for (int row = 0; row < PQntuples(result); row++)
	{
		DumpEntry *entry = list_nth(objects, remote_int(result, row, 0) - 1);

		entry->exists = true;
		entry->target_oid = remote_int(result, row, 1);
		entry->adopted = remote_bool(result, row, 2) && plan->preflight->selection->whole &&
						 entry_starts_with(entry, "CREATE ");
		if (entry->adopted)
			entry->statements = list_delete_first(entry->statements);
	}
}

/*
 * Treat the comment on schema "public" as pg_dump normally would.
 *
 * From 15 on, pg_dump omits that comment if it is the one from initdb, and dumps its removal if
 * there is none.  But it does not recognize the schema when it quotes all names.
 */
static void
correct_comment_on_public(CopyPlan *plan)
{
	Preflight *preflight = plan->preflight;
	DumpEntry *removal;
	ListCell *cell;

	foreach(cell, plan->entries)
		if (entry_starts_with(lfirst(cell), PUBLIC_COMMENT "'standard public schema'"))
			((DumpEntry *) lfirst(cell))->left_out = true;
	if (!preflight->selection->whole || preflight->source->version < 150000 ||
		PQntuples(remote_exec(preflight->source, FIND_PUBLIC_SQL "IS NULL")) == 0 ||
		PQntuples(remote_exec(preflight->target, FIND_PUBLIC_SQL "IS NOT NULL")) == 0)
		return;
	removal = palloc0(sizeof(DumpEntry));
	removal->heading = "Name: SCHEMA public; Type: COMMENT; Schema: -; Owner: -";
	removal->after_data = true;
	removal->statements = list_make1(PUBLIC_COMMENT "NULL");
	removal->tablespace = "''";
	plan->entries = lappend(plan->entries, removal);
}

/*
 * Fill in plan->entries and plan->by_oid.  The source's connection must be in the transaction that
 * holds the snapshot.
 */
void
copy_plan_read_schema(CopyPlan *plan)
{
	Preflight *preflight = plan->preflight;
	PGresult *hidden = remote_query(preflight->source, hidden_sql, 3,
									tables_oid_array(preflight->selection->tables),
									array_of_oids(preflight->selection->parents),
									bool_text(option_value(plan->options, "stream") != NULL));
	List *hidden_oids = NIL;
	List *hidden_names = NIL;
	List *catalogs = NIL;
	List *objects;
	ListCell *cell;

	for (int row = 0; row < PQntuples(hidden); row++)
	{
		hidden_oids = lappend_oid(hidden_oids, remote_int(hidden, row, 0));
		hidden_names = lappend(hidden_names, sql_qualified_name(PQgetvalue(hidden, row, 1),
																PQgetvalue(hidden, row, 2)));
	}
	plan->entries = dump_schema(preflight->source, preflight->snapshot, hidden_names, plan->owners);
	if (snapshot_is_unshared(preflight->snapshot))
		snapshot_check_definitions(preflight->source, preflight->selection);

	remove_fence_entries(plan);
	objects = link_entries(plan);
	foreach(cell, objects)
		catalogs = lappend_oid(catalogs, ((DumpEntry *) lfirst(cell))->catalog);
	read_facts(plan, objects, array_of_oids(catalogs), array_of_oids(hidden_oids));
	move_sequence_dependencies(plan);
}

/* Note in the plan's entries what the target has already. */
void
copy_plan_find_existing(CopyPlan *plan)
{
	List *objects = NIL;
	List *catalogs = NIL;
	ListCell *cell;

	foreach(cell, plan->entries)
	{
		DumpEntry *entry = lfirst(cell);

		if (!OidIsValid(entry->catalog))
			continue;
		objects = lappend(objects, entry);
		catalogs = lappend_oid(catalogs, entry->catalog);
	}
	find_existing(plan, objects, array_of_oids(catalogs));
	correct_comment_on_public(plan);
}

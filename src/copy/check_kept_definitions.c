/*-------------------------------------------------------------------------
 * check_kept_definitions.c
 *	  Warn of what the target's existing objects lack, compared with the source's.
 *
 * Without if_exists => 'replace', a copy alters no object that the target has already, so that
 * object gets none of the source's indexes, triggers or grants.  Both nodes describe their objects
 * by lists of labels, and the labels that only the source has are reported.
 *
 * This is not schema_diff(), which reads both nodes' whole catalogs however few tables are copied,
 * and would count a key or an index that only has another name.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_namespace.h"

#include "base/text.h"
#include "copy/check.h"
#include "node/fence_objects.h"

/*
 * The parts of the tables $1, including their grants if $2.  Each row has the table's position in
 * $1, a label, and for constraints and indexes a definition that leaves out the name.
 */
#define PARTS_SQL                                                                                \
	"SELECT position, label, definition"                                                         \
	" FROM unnest($1::oid[]) WITH ORDINALITY w(relid, position), LATERAL ("                      \
	" SELECT format('constraint %I', conname), pg_get_constraintdef(oid) FROM pg_constraint"     \
	"  WHERE conrelid = relid AND contype IN ('p', 'u', 'x', 'f', 'c')"                          \
	" UNION ALL SELECT format('index %I', relname),"                                             \
	"   indisunique || substring(pg_get_indexdef(indexrelid) FROM ' USING .*')"                  \
	"  FROM pg_index JOIN pg_class c ON c.oid = indexrelid"                                      \
	"  WHERE indrelid = relid AND NOT EXISTS ("                                                  \
	"   SELECT FROM pg_constraint"                                                               \
	"   WHERE conrelid = relid AND conindid = indexrelid AND contype <> 'f')"                    \
	" UNION ALL SELECT format('trigger %I', tgname), NULL FROM pg_trigger"                       \
	"  WHERE tgrelid = relid AND NOT tgisinternal AND NOT " IS_FENCE_TRIGGER_SQL                 \
	" UNION ALL SELECT format('policy %I', polname), NULL FROM pg_policy WHERE polrelid = relid" \
	" UNION ALL SELECT format('rule %I', rulename), NULL FROM pg_rewrite WHERE ev_class = relid" \
	" UNION ALL SELECT format('statistics %I', stxname), NULL FROM pg_statistic_ext"             \
	"  WHERE stxrelid = relid"                                                                   \
	" UNION ALL SELECT format('the default of %I', attname), NULL FROM pg_attribute"             \
	"  WHERE attrelid = relid AND (atthasdef OR attidentity <> '') AND NOT attisdropped"         \
	" UNION ALL SELECT 'row security', NULL FROM pg_class WHERE oid = relid AND relrowsecurity"  \
	" UNION ALL SELECT 'forced row security', NULL FROM pg_class"                                \
	"  WHERE oid = relid AND relforcerowsecurity"                                                \
	" UNION ALL SELECT DISTINCT format('%s for %s', privilege_type,"                             \
	"   coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC')), NULL"                            \
	"  FROM pg_class, aclexplode(relacl) WHERE oid = relid AND grantee <> relowner AND $2"       \
	" UNION ALL SELECT DISTINCT format('%s (%I) for %s', privilege_type, attname,"               \
	"   coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC')), NULL"                            \
	"  FROM pg_attribute, aclexplode(attacl) WHERE attrelid = relid AND NOT attisdropped AND $2" \
	") p(label, definition)"

/*
 * A label for each fact that decides who may use the objects with the system catalogs $1 and the
 * OIDs $2.  If $3, ownership by a superuser or by pg_database_owner is left out.  So is CREATE for
 * PUBLIC on schema "public", whose default differs between versions.  Plain tables are covered by
 * PARTS_SQL instead.
 */
static const char privileges_sql[] =
	"SELECT DISTINCT position, label FROM unnest($1::oid[], $2::oid[]) WITH ORDINALITY"
	"  w(catalog, oid, position) JOIN ("
	"  SELECT tableoid, oid, nspowner, nspacl, 'n'::\"char\", nspname = 'public' FROM pg_namespace"
	"  UNION ALL SELECT tableoid, oid, relowner, relacl,"
	"   CASE relkind WHEN 'S' THEN 's' ELSE 'r' END::\"char\", false FROM pg_class"
	"   WHERE relkind IN ('S', 'v', 'm', 'f', 'p')"
	"  UNION ALL SELECT tableoid, oid, proowner, proacl, 'f', false FROM pg_proc"
	"  UNION ALL SELECT tableoid, oid, typowner, typacl, 'T', false FROM pg_type"
	"  UNION ALL SELECT tableoid, oid, fdwowner, fdwacl, 'F', false FROM pg_foreign_data_wrapper"
	"  UNION ALL SELECT tableoid, oid, srvowner, srvacl, 'S', false FROM pg_foreign_server"
	" ) o(catalog, oid, owner, acl, kind, is_public) USING (catalog, oid), LATERAL ("
	"  SELECT format('%s for %s', privilege_type,"
	"    coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC'))"
	"   FROM aclexplode(coalesce(acl, acldefault(kind, owner)))"
	"   WHERE grantee <> owner AND NOT (is_public AND grantee = 0 AND privilege_type = 'CREATE')"
	"  UNION ALL SELECT format('the revocation of %s from PUBLIC', privilege_type)"
	"   FROM aclexplode(acldefault(kind, owner)) WHERE grantee = 0 AND acl IS NOT NULL"
	"    AND NOT EXISTS (SELECT FROM aclexplode(acl) WHERE grantee = 0)"
	"  UNION ALL SELECT format('ownership by %I', rolname) FROM pg_roles r"
	"   WHERE r.oid = owner AND (NOT $3 OR (NOT rolsuper AND rolname <> 'pg_database_owner'))"
	" ) l(label) ORDER BY 1, 2";

/* Objects that both nodes have, in parallel lists. */
typedef struct Namesakes
{
	List *labels;	/* for messages */
	List *catalogs; /* the OID of each object's system catalog */
	List *source_oids;
	List *target_oids;
} Namesakes;

/*
 * Is a label or a definition among those of the other node?  Double quotes are ignored, because
 * versions differ in which names they quote.
 */
static bool
labels_include(const List *labels, const char *label)
{
	ListCell *cell;

	foreach(cell, labels)
	{
		const char *ours = label;
		const char *theirs = lfirst(cell);

		do
		{
			ours += strspn(ours, "\"");
			theirs += strspn(theirs, "\"");
			if (*ours == '\0' && *theirs == '\0')
				return true;
		} while (*ours++ == *theirs++);
	}
	return false;
}

/*
 * Add a warning for each of the "existing" pairs whose target table lacks parts of the source's,
 * such as constraints, indexes, triggers and, if "grants" is set, privileges.
 */
void
copy_check_lacking_parts(Preflight *preflight, List *existing, bool grants)
{
	PGresult *ours = remote_query(preflight->source, PARTS_SQL " ORDER BY 1, 2", 2,
								  tables_oid_array(pairs_tables(existing, false)),
								  bool_text(grants));
	PGresult *theirs = remote_query(preflight->target, PARTS_SQL " ORDER BY 1", 2,
									tables_oid_array(pairs_tables(existing, true)),
									bool_text(grants));
	int row = 0;
	int other = 0;

	for (int position = 1; position <= list_length(existing); position++)
	{
		const char *name = ((TablePair *) list_nth(existing, position - 1))->target->name;
		List *known = NIL;
		List *lacking = NIL;

		/* A part counts as present if the target has one of that name, or of that definition. */
		for (; other < PQntuples(theirs) && remote_int(theirs, other, 0) == position; other++)
			known = lappend(lappend(known, PQgetvalue(theirs, other, 1)),
							PQgetvalue(theirs, other, 2));
		for (; row < PQntuples(ours) && remote_int(ours, row, 0) == position; row++)
			if (!labels_include(known, PQgetvalue(ours, row, 1)) &&
				(PQgetisnull(ours, row, 2) || !labels_include(known, PQgetvalue(ours, row, 2))))
				lacking = lappend(lacking, PQgetvalue(ours, row, 1));
		if (lacking != NIL)
			preflight_add_warning(preflight, name,
								  psprintf("table %s on node \"%s\" keeps its definition, "
										   "which lacks %s",
										   name, preflight->target->node->name,
										   join_text(lacking, ", ")),
								  "Add them there, or copy with if_exists => 'replace'.");
	}
}

static void
add_namesake(Namesakes *namesakes, char *label, Oid catalog, Oid source_oid, Oid target_oid)
{
	namesakes->labels = lappend(namesakes->labels, label);
	namesakes->catalogs = lappend_oid(namesakes->catalogs, catalog);
	namesakes->source_oids = lappend_oid(namesakes->source_oids, source_oid);
	namesakes->target_oids = lappend_oid(namesakes->target_oids, target_oid);
}

/*
 * Add the schemas of the selected tables.  This is for a copy without a dump, in which the target
 * has all the tables, and their schemas are the only other objects that we know of.
 */
static void
add_schemas_of_tables(Preflight *preflight, Namesakes *namesakes)
{
	PGresult *ours = remote_query(preflight->source,
								  "SELECT array_agg(oid), array_agg(nspname) FROM pg_namespace"
								  " WHERE oid IN (SELECT relnamespace"
								  "  FROM unnest($1::oid[]) oid JOIN pg_class USING (oid))",
								  1, tables_oid_array(preflight->selection->tables));
	PGresult *both = remote_query(preflight->target,
								  "SELECT format('schema %I', nspname), ours, oid FROM pg_namespace"
								  " JOIN unnest($1::oid[], $2::name[]) w(ours, nspname)"
								  "  USING (nspname)",
								  2, remote_text(ours, 0, 0), remote_text(ours, 0, 1));

	for (int row = 0; row < PQntuples(both); row++)
		add_namesake(namesakes, remote_text(both, row, 0), NamespaceRelationId,
					 remote_int(both, row, 1), remote_int(both, row, 2));
}

/*
 * Add a warning for each wanted object that the target has already, and that lacks the source's
 * owner or some of its grants.  Schemas that the copy gives those to are skipped.
 */
void
copy_check_lacking_privileges(CopyPlan *plan)
{
	Preflight *preflight = plan->preflight;
	Namesakes namesakes = {NIL};
	PGresult *ours;
	PGresult *theirs;
	ListCell *cell;
	int row = 0;
	int other = 0;

	if (plan->entries == NIL)
		add_schemas_of_tables(preflight, &namesakes);
	foreach(cell, plan->entries)
	{
		DumpEntry *entry = lfirst(cell);

		if (entry->exists && entry->wanted && !entry->left_out && !entry->create &&
			!entry->adopted &&
			!(entry->catalog == NamespaceRelationId && entry->oid == PG_PUBLIC_NAMESPACE &&
			  preflight->selection->whole))
			add_namesake(&namesakes, entry_label(entry), entry->catalog, entry->oid,
						 entry->target_oid);
	}
	if (namesakes.labels == NIL)
		return;

	ours = remote_query(preflight->source, privileges_sql, 3, array_of_oids(namesakes.catalogs),
						array_of_oids(namesakes.source_oids), "true");
	theirs = remote_query(preflight->target, privileges_sql, 3, array_of_oids(namesakes.catalogs),
						  array_of_oids(namesakes.target_oids), "false");
	foreach(cell, namesakes.labels)
	{
		int position = foreach_current_index(cell) + 1;
		List *known = NIL;
		List *lacking = NIL;

		for (; other < PQntuples(theirs) && remote_int(theirs, other, 0) == position; other++)
			known = lappend(known, PQgetvalue(theirs, other, 1));
		for (; row < PQntuples(ours) && remote_int(ours, row, 0) == position; row++)
			if (!labels_include(known, PQgetvalue(ours, row, 1)))
				lacking = lappend(lacking, PQgetvalue(ours, row, 1));
		if (lacking != NIL)
			preflight_add_warning(preflight, lfirst(cell),
								  psprintf("%s on node \"%s\" keeps its privileges, which lack %s",
										   (char *) lfirst(cell), preflight->target->node->name,
										   join_text(lacking, ", ")),
								  "Change them there, or copy the whole database with "
								  "if_exists => 'replace'.");
	}
}

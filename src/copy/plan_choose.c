/*-------------------------------------------------------------------------
 * plan_choose.c
 *	  Decide which entries of the dump to create on the target.
 *
 * A copy of the whole database wants all that is not left out.  A copy of some tables wants those,
 * what they need, and their parts.  Of what is wanted, it creates what the target lacks; a table
 * that exists there keeps its definition.
 *
 * Several steps repeat until nothing changes, because an entry may come before one that decides
 * about it.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_attrdef.h"
#include "catalog/pg_class.h"
#include "catalog/pg_extension.h"
#include "catalog/pg_foreign_server.h"
#include "catalog/pg_namespace.h"
#include "catalog/pg_rewrite.h"
#include "miscadmin.h"

#include "base/sorted.h"
#include "base/text.h"
#include "copy/plan.h"

/* Is it an index, a comment or the like, which exists only as part of another object? */
static bool
entry_is_part(const DumpEntry *entry)
{
	return !OidIsValid(entry->catalog) || OidIsValid(entry->owner_oid);
}

/*
 * Is it the rule that gives a view its query?  To break a cycle of dependencies, pg_dump first
 * creates a view of nulls, and replaces it later.
 */
static bool
is_view_rule(const DumpEntry *entry)
{
	return entry->catalog == RewriteRelationId && entry->owner != NULL &&
		   entry_starts_with(entry, "CREATE OR REPLACE VIEW ");
}

/* Add a warning that the object with this label is not copied.  "hint" may be NULL. */
static void
report_left_out(CopyPlan *plan, const char *label, const char *why, const char *hint)
{
	preflight_add_warning(plan->preflight, label, psprintf("%s is left out: %s", label, why), hint);
}

/* Mark an entry, and all that it depends on, as needed and wanted.  "entry" may be NULL. */
static void
mark_needed(DumpEntry *entry)
{
	ListCell *cell;

	check_stack_depth();
	if (entry == NULL || entry->needed)
		return;
	entry->needed = entry->wanted = true;
	foreach(cell, entry->dependencies)
		mark_needed(lfirst(cell));
}

/*
 * Does the entry depend, however indirectly, on something that is left out, or on a table that is
 * not going to be there?  Callers pass zero for "depth", which guards against cycles.
 */
static bool
lacks_table(const DumpEntry *entry, int depth)
{
	ListCell *cell;

	if (entry->left_out || (entry_is_table(entry) && !entry->wanted && !entry->exists))
		return true;
	if (entry->wanted || entry->exists || depth > 32)
		return false;
	foreach(cell, entry->dependencies)
		if (lacks_table(lfirst(cell), depth + 1))
			return true;
	return false;
}

/*
 * Is it a grant or a comment on the object of this kind and name?  The heading has the name in
 * quotes if the dump quotes all names.
 */
static bool
is_about(const DumpEntry *entry, const char *kind, const char *name)
{
	return strstr(entry->heading, psprintf("Name: %s %s; Type: ", kind, name)) != NULL ||
		   strstr(entry->heading, psprintf("Name: %s \"%s\"; Type: ", kind, name)) != NULL;
}

/*
 * Is it a grant or a comment on the given schema, on something in it, or on the foreign-data
 * wrapper of that name?  This goes by the heading, because it is asked about an extension's
 * members, which have no entries for others to depend on.
 */
static bool
belongs_to_schema(const DumpEntry *entry, const char *schema)
{
	return entry_is_part(entry) && entry->owner == NULL &&
		   (strstr(entry->heading, psprintf("; Schema: %s; Owner: ", schema)) != NULL ||
			is_about(entry, "SCHEMA", schema) || is_about(entry, "FOREIGN DATA WRAPPER", schema));
}

/* Leave out an extension, and the grants and comments on its members in "schema". */
static void
leave_out_extension(CopyPlan *plan, DumpEntry *extension, const char *schema)
{
	ListCell *cell;

	extension->left_out = true;
	foreach(cell, plan->entries)
		if (belongs_to_schema(lfirst(cell), schema))
			((DumpEntry *) lfirst(cell))->left_out = true;
}

/* Leave out what is never copied: pg_tandem itself, pg_cron, and user mappings. */
static void
leave_out_always(CopyPlan *plan)
{
	bool whole = plan->preflight->selection->whole;
	ListCell *cell;

	foreach(cell, plan->entries)
	{
		DumpEntry *entry = lfirst(cell);
		const char *extension = entry->catalog == ExtensionRelationId && entry->identity
									? entry->identity
									: "";

		if (strcmp(extension, "pg_tandem") == 0)
		{
			leave_out_extension(plan, entry, "tandem");
			plan->left_out_self = whole;
		}
		else if (strcmp(extension, "pg_cron") == 0)
		{
			leave_out_extension(plan, entry, "cron");
			if (whole)
				report_left_out(plan, "extension pg_cron", "its jobs must not run twice",
								"Create it and schedule the jobs when the target takes over.");
		}
		else if (entry_starts_with(entry, "CREATE USER MAPPING "))
			entry->left_out = true;
	}
}

/*
 * Add a warning for each publication, subscription and user mapping of the source, except
 * pg_tandem's own.  These are never in the dump, or never taken from it.
 */
static void
report_connections(CopyPlan *plan)
{
	PGresult *result = remote_exec(
		plan->preflight->source,
		"SELECT format('publication %I', pubname) FROM pg_publication"
		" WHERE pubname !~ '^pg_tandem_[0-9a-f]{16}(_inputs)?$'"
		" UNION ALL SELECT format('subscription %I', subname) FROM pg_subscription"
		"  WHERE subdbid = (SELECT oid FROM pg_database WHERE datname = current_database())"
		" UNION ALL SELECT format('user mapping for %I on server %I', usename, m.srvname)"
		"  FROM pg_user_mappings m"
		"  JOIN pg_foreign_server s ON s.oid = srvid"
		"  JOIN pg_foreign_data_wrapper w ON w.oid = srvfdw"
		"  WHERE fdwname <> '" WRAPPER_NAME "'");

	for (int row = 0; row < PQntuples(result); row++)
		report_left_out(plan, remote_text(result, row, 0), "it ties the database to another",
						"Create it on the target if it is wanted there.");
}

/*
 * Add a warning for each foreign partition or child of the selected tables that the target will
 * lack.  Selecting a table selects all below it, except those whose rows are on another server.
 */
static void
report_foreign_children(CopyPlan *plan, List *selected)
{
	PGresult *result = remote_query(plan->preflight->source,
									"SELECT DISTINCT inhrelid FROM pg_inherits"
									" JOIN pg_foreign_table ON ftrelid = inhrelid"
									" WHERE inhparent IN (SELECT unnest($1::oid[])) ORDER BY 1",
									1, array_of_oids(selected));

	for (int row = 0; row < PQntuples(result); row++)
	{
		DumpEntry *entry = copy_plan_entry(plan, RelationRelationId, remote_int(result, row, 0));

		if (entry != NULL && !entry->exists && !entry->create)
			report_left_out(plan, entry_label(entry), "its rows are on another server",
							"Create it on the target, for its parent to show them there.");
	}
}

/*
 * Leave out all that depends on something which is left out or hidden.  A table that the target has
 * already satisfies a dependency, even if it is left out.
 */
static void
propagate_left_out(CopyPlan *plan)
{
	for (bool changed = true; changed;)
	{
		ListCell *cell;
		ListCell *dependency;

		changed = false;
		foreach(cell, plan->entries)
		{
			DumpEntry *entry = lfirst(cell);
			bool with_owner = !entry->needed && entry->owner != NULL && entry->owner->left_out;
			bool out = with_owner || entry->needs_hidden;

			if (entry->left_out)
				continue;
			foreach(dependency, entry->dependencies)
			{
				DumpEntry *other = lfirst(dependency);

				out |= other->left_out && !(entry_is_table(other) && other->exists);
			}
			if (!out)
				continue;
			entry->left_out = changed = true;

			/* Without its rule, a view would be created as one of nulls. */
			if (is_view_rule(entry) && !with_owner && !entry->owner->needed)
			{
				entry = entry->owner;
				entry->left_out = true;
			}
			if (OidIsValid(entry->catalog) && entry->catalog != ForeignServerRelationId &&
				!with_owner &&
				(plan->preflight->selection->whole ||
				 (entry->owner != NULL && entry->owner->wanted)))
				report_left_out(plan, entry_label(entry),
								"it depends on something that is not copied", NULL);
		}
	}
}

/*
 * For a copy of some tables, also want the parts of what is wanted, as long as they bring in no
 * other table.
 */
static void
want_parts(CopyPlan *plan)
{
	for (bool changed = true; changed;)
	{
		ListCell *cell;
		ListCell *dependency;

		changed = false;
		foreach(cell, plan->entries)
		{
			DumpEntry *entry = lfirst(cell);
			bool take = entry->owner != NULL
							? entry->owner->wanted
							: !OidIsValid(entry->catalog) && entry->dependencies != NIL;

			if (entry->wanted || entry->left_out || !take)
				continue;
			foreach(dependency, entry->dependencies)
				take &= entry->owner != NULL ? !lacks_table(lfirst(dependency), 0)
											 : ((DumpEntry *) lfirst(dependency))->wanted;
			if (!take)
				continue;
			changed = entry->wanted = true;
			foreach(dependency, entry->dependencies)
			{
				DumpEntry *other = lfirst(dependency);

				/* A table that is merely referred to stays as it is. */
				if (!entry_is_table(other) &&
					(other->owner == NULL || !entry_is_table(other->owner) ||
					 other->kind == RELKIND_SEQUENCE))
					mark_needed(other);
			}
		}
	}
}

/*
 * Will an entry's dependency be on the target?  A part of an existing table, such as a key, may
 * have another name there, so an object may assume that it is.
 */
static bool
will_exist(const DumpEntry *dependency, const DumpEntry *entry)
{
	return dependency->create || dependency->exists ||
		   (OidIsValid(entry->catalog) && dependency->owner != NULL && dependency->owner->exists);
}

/* Is the entry to be created, given what has been decided about the others so far? */
static bool
should_create(const CopyPlan *plan, const DumpEntry *entry)
{
	bool any_created = entry->dependencies == NIL;
	ListCell *cell;

	if (!entry->wanted || entry->left_out || entry->statements == NIL)
		return false;

	/*
	 * Schema "public" always exists.  Its entry, like that of an adopted schema, only sets the
	 * owner.
	 */
	if (entry->catalog == NamespaceRelationId && !entry_starts_with(entry, "CREATE "))
		return plan->preflight->selection->whole;
	if (entry->exists)
		return false;

	/* A part comes only with its owner, but a sequence can do without a missing one. */
	if (entry->owner != NULL && !entry->owner->create)
		return entry->kind == RELKIND_SEQUENCE && !entry->owner->exists;
	if (!entry_is_part(entry))
		return true;

	/* A part needs all its dependencies, and at least one of them must be new. */
	foreach(cell, entry->dependencies)
	{
		DumpEntry *dependency = lfirst(cell);

		any_created |= dependency->create || (dependency->oid == PG_PUBLIC_NAMESPACE &&
											  plan->preflight->selection->whole);
		if (!will_exist(dependency, entry))
			return false;
	}
	return any_created;
}

/* Set "create" in each entry that is to be created. */
static void
decide_creation(CopyPlan *plan)
{
	for (bool changed = true; changed;)
	{
		ListCell *cell;
		ListCell *dependency;

		changed = false;
		foreach(cell, plan->entries)
		{
			DumpEntry *entry = lfirst(cell);

			if (!entry->create && should_create(plan, entry))
				entry->create = changed = true;

			/*
			 * A new table or default may use the sequence of a table that the target has without
			 * that sequence.
			 */
			if (entry->create || (entry->owner != NULL && entry->owner->create))
				foreach(dependency, entry->dependencies)
				{
					DumpEntry *other = lfirst(dependency);

					if (other->catalog == RelationRelationId && other->kind == RELKIND_SEQUENCE &&
						!other->exists && !other->create && !other->left_out)
						other->create = changed = true;
				}
		}
	}
}

/*
 * Add warnings for the parts that are not created, and for tables that are created only because
 * others need them.  "selected" has the sorted OIDs of the selected tables.  What an existing plain
 * table lacks is reported by check_kept_definitions.c, which needs no dump.
 */
static void
report_outcome(CopyPlan *plan, const List *selected)
{
	ListCell *cell;

	foreach(cell, plan->entries)
	{
		DumpEntry *entry = lfirst(cell);

		if (entry->owner != NULL && entry->owner->create && !entry->create && entry->exists)
			report_left_out(plan, entry_label(entry), "the target has one of that name", NULL);
		else if (entry->owner != NULL && entry->owner->create && !entry->create && !entry->left_out)
			report_left_out(plan, entry_label(entry), "it depends on something that is not copied",
							entry_is_foreign_key(entry)
								? "Copy the referenced table too, or add the constraint later."
								: NULL);
		else if (entry->owner != NULL && entry->owner->exists &&
				 entry->owner->kind != RELKIND_RELATION && entry->wanted && !entry->exists &&
				 !entry->create && !entry->left_out && entry->statements != NIL)
			report_left_out(plan, entry_label(entry),
							psprintf("%s exists, and keeps its definition",
									 entry_label(entry->owner)),
							"Add it on the target, or copy with if_exists => 'replace'.");
		else if (entry->create && entry_is_table(entry) && entry->kind == RELKIND_RELATION &&
				 !sorted_has_oid(selected, entry->oid))
			preflight_add_warning(plan->preflight, entry->identity,
								  psprintf("table %s is created without its rows: "
										   "a selected table needs it",
										   entry->identity),
								  "Select it too, to have its rows.");
	}
}

/*
 * For a copy of the whole database, want every entry, but leave out the excluded tables that no
 * selected one needs.
 */
static void
want_all(CopyPlan *plan)
{
	ListCell *cell;

	/* A default's sequence is needed even if the table that owns it is excluded. */
	foreach(cell, plan->entries)
	{
		DumpEntry *entry = lfirst(cell);

		if (entry->catalog == AttrDefaultRelationId && entry->owner != NULL && entry->owner->needed)
			mark_needed(entry);
	}
	foreach(cell, plan->preflight->selection->excluded)
	{
		DumpEntry *entry = copy_plan_entry(plan, RelationRelationId, lfirst_oid(cell));

		if (entry != NULL && !entry->needed)
			entry->left_out = true;
	}
	foreach(cell, plan->entries)
		((DumpEntry *) lfirst(cell))->wanted = true;
}

/* Set the decisions in all of the plan's entries, and add warnings for what is left out. */
void
copy_plan_choose_entries(CopyPlan *plan)
{
	Selection *selection = plan->preflight->selection;
	List *oids = list_copy(selection->parents);
	ListCell *cell;

	/* A table that is mapped to another name on the target is not created under its own. */
	foreach(cell, plan->preflight->pairs)
	{
		TablePair *pair = lfirst(cell);
		List **list = pair->target_name != NULL ? &selection->excluded : &oids;

		*list = lappend_oid(*list, pair->source->oid);
	}
	foreach(cell, oids)
		mark_needed(copy_plan_entry(plan, RelationRelationId, lfirst_oid(cell)));
	leave_out_always(plan);

	if (selection->whole)
	{
		want_all(plan);
		report_connections(plan);
	}
	propagate_left_out(plan);
	if (!selection->whole)
		want_parts(plan);
	decide_creation(plan);
	report_outcome(plan, sorted_oids(oids));
	if (!selection->whole)
		report_foreign_children(plan, oids);
}

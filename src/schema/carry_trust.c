/*-------------------------------------------------------------------------
 * carry_trust.c
 *	  Make a change wait if it would act in our sessions on the target, or with their privileges.
 *
 * Nobody looks at a change before it is followed.  A check's function runs as whoever writes the
 * row, under the replica role too.  So if our user on the target is a superuser, any role that owns
 * a table on the source could become one.  Such a change waits until the stream has trust_owners.
 *
 * Without the replica role, ordinary triggers, rules and the actions of foreign keys fire for our
 * writes, although their effects are streamed as well.  A new one of those waits too.  So does row
 * security that would keep us from writing.
 *
 * We look at the objects as the plan leaves them.  What the target has already is the user's
 * choice.
 *
 * Terms:
 *
 *	  lesser role   one that is no superuser on the target
 *	  author        the role that owns an object on the source, and so decides what it says
 *	  hook          an object whose expressions or functions our sessions may run
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_constraint.h"
#include "miscadmin.h"

#include "base/sorted.h"
#include "base/text.h"
#include "schema/carry.h"
#include "schema/sql_text.h"

/* These say what an object runs, and when. */
#define CODE_PROPERTIES                                                                       \
	(PROPERTY_BIT(PROP_DEFINITION) | PROPERTY_BIT(PROP_TYPE) | PROPERTY_BIT(PROP_GENERATED) | \
	 PROPERTY_BIT(PROP_PARTITION_KEY) | PROPERTY_BIT(PROP_ENABLED) | PROPERTY_BIT(PROP_OPTIONS))

#define SUPERUSERS_SQL "ARRAY(SELECT rolname FROM pg_roles WHERE rolsuper)"

/*
 * What we ask the source: its superusers, its untrusted languages, and the functions that do more
 * for a superuser than compute a value.  Those have effects, run SQL text, read the server's state,
 * or are closed to other roles.
 */
static const char source_facts_sql[] =
	"SELECT " SUPERUSERS_SQL ", ARRAY(SELECT lanname FROM pg_language WHERE NOT lanpltrusted),"
	" ARRAY(SELECT DISTINCT proname FROM pg_proc"
	"  WHERE NOT has_function_privilege('public', oid, 'EXECUTE')"
	"   OR ((provolatile = 'v'"
	"     OR (provolatile = 's' AND proname ~ '^pg_|_to_xml|^current_setting$'))"
	"    AND prorettype <> 'trigger'::regtype AND NOT (prolang IN (12, 13) AND proname ~"
	"     '^(clock_timestamp|timeofday|random.*|gen_random_.*|uuidv.|uuid_generate_.*"
	"|pg_typeof|pg_column_size)$')))";

typedef struct Trust
{
	Carrier *carrier;
	List *superusers; /* the target's, sorted */
	List *authors;	  /* the roles whose code is trusted, sorted */
	List *untrusted_languages;
	List *powerful_functions; /* names */
	List *callables;		  /* the Work of each routine and view that the target will have */
} Trust;

/* The outcome of following what some objects run. */
typedef struct Reach
{
	List *reached; /* Work */
	List *named;   /* those of them that the body of a routine has the name of */
	bool skips_used_types;
} Reach;

/* Does the plan create an object, or give it other code?  To put it back as it was is neither. */
static bool
gets_new_code(const Work *work)
{
	const SchemaObject *source = work->wanted;

	if (!work->exists || !work_is_repaired(work))
		return false;
	return work->before == NULL ||
		   ((source->differing | (work->create ? source->changed : 0)) & CODE_PROPERTIES) != 0;
}

/* Return the object of either node that has the code which the target ends with. */
static const SchemaObject *
final_object(const Work *work)
{
	return work->before == NULL || gets_new_code(work) ? work->wanted : work->before;
}

/* Return the source's object for one of either node, or NULL. */
static const SchemaObject *
on_source(const SchemaObject *object)
{
	return object->is_source ? object : object->match;
}

/* Return the role that ends up owning an object on the target, or the one that it is a part of. */
static const char *
final_owner(const SchemaObject *object)
{
	return property_get(&object_root(object)->work->state, PROP_OWNER);
}

/* Return the author of an object if that is not trusted, and otherwise NULL. */
static const char *
lesser_author(const Trust *trust, const SchemaObject *object)
{
	const SchemaObject *source = on_source(object_root(object));
	const char *author = source != NULL ? object_get(source->seen, PROP_OWNER) : NULL;

	return author != NULL && !sorted_has_text(trust->authors, author) ? author : NULL;
}

/* Return a lesser role that decides what an object says, on either node, or NULL. */
static const char *
lesser_controller(const Trust *trust, const SchemaObject *object)
{
	const char *owner = final_owner(object);

	if (owner != NULL && !sorted_has_text(trust->superusers, owner))
		return owner;
	return lesser_author(trust, object);
}

static bool
is_callable(const SchemaObject *object)
{
	return object->kind == KIND_ROUTINE || object->kind == KIND_VIEW;
}

static bool
is_name_character(char c)
{
	return isalnum((unsigned char) c) || c == '_' || IS_HIGHBIT_SET(c);
}

/*
 * Might some SQL refer to a function, or else to a relation, of this name?  Literals and comments
 * count too, so that no way of quoting hides a call.
 */
static bool
mentions(const char *sql, const char *name, bool is_function)
{
	size_t length = strlen(name);

	for (const char *c = sql; *c != '\0'; c++)
	{
		const char *end = c + length;

		if ((c > sql && is_name_character(c[-1])) || pg_strncasecmp(c, name, length) != 0 ||
			is_name_character(*end))
			continue;
		if (!is_function || end[strspn(end, "\" \t\r\n")] == '(' ||
			(c > sql && c[-1] == '.') || (c > sql + 1 && strncmp(c - 2, ".\"", 2) == 0))
			return true;
	}
	return false;
}

/* Might we leave a column's value to its default, as we write a row or add the column? */
static bool
may_evaluate_default(const Trust *trust, const SchemaObject *column)
{
	const SchemaObject *source = on_source(column);
	const SchemaObject *table = column->parent;

	if (!object_is_streamed_table(table))
		return false;
	return source == NULL || (column->work->create && table->work->before != NULL) ||
		   sorted_has_oid(trust->carrier->options->shared, object_source_table(table)) ||
		   (source->parent->routing != NULL &&
			!mapping_sends_column(source->parent->routing->mapping, source->name));
}

/* Is an object a hook?  A superuser's session always has the replica role. */
static bool
is_hook(const Trust *trust, const SchemaObject *object)
{
	const char *enabled = object_get(object, PROP_ENABLED);

	switch (object->kind)
	{
		case KIND_CONSTRAINT:
			return !object_is_constraint(object, CONSTRAINT_FOREIGN);
		case KIND_DEFAULT:
			return object->parent->kind == KIND_DOMAIN ||
				   may_evaluate_default(trust, object->parent);
		case KIND_TRIGGER:
		case KIND_RULE:
			return enabled != NULL && strcmp(enabled, "DISABLE") != 0;
		case KIND_TABLE:
			return table_is_partitioned(object);
		case KIND_VIEW:
			/* Its query is run as its owner. */
			return object_is(object, "MATERIALIZED VIEW") &&
				   sorted_has_text(trust->superusers, final_owner(object));
		case KIND_OTHER:
			return object_is(object, "CAST") || strncmp(object->keyword, "OPERATOR", 8) == 0;
		case KIND_STATISTICS: /* the planner folds the constant calls in its expressions */
		case KIND_COLUMN:
		case KIND_INDEX:
		case KIND_TYPE:
		case KIND_EVENT_TRIGGER:
			return true;
		default:
			return false;
	}
}

/* Return the SQL in which a hook has its calls, or NULL. */
static const char *
code_of(const SchemaObject *object)
{
	return object_get(object, object->kind == KIND_COLUMN  ? PROP_GENERATED
							  : object->kind == KIND_TABLE ? PROP_PARTITION_KEY
														   : PROP_DEFINITION);
}

/* Is a source's part only the copy of one that the parent of its table has on the target? */
static bool
is_inherited_as_it_is(const SchemaObject *part)
{
	ListCell *cell;

	foreach(cell, part->kind != KIND_TABLE ? part->origins : NIL)
	{
		const SchemaObject *origin = lfirst(cell);

		/* From 16 on, a child's column can have a generation expression of its own. */
		if (origin->match != NULL && ((origin->differing | origin->owed) & CODE_PROPERTIES) == 0 &&
			texts_equal(object_get(part, PROP_ENABLED), object_get(origin->match, PROP_ENABLED)) &&
			texts_equal(object_get(part, PROP_GENERATED), object_get(origin, PROP_GENERATED)))
			return true;
	}
	return false;
}

/* Has a column of the target a type already, so that we run its checks anyway? */
static bool
type_is_in_use(const Work *type)
{
	ListCell *cell;

	foreach(cell, type->before != NULL ? type->before->dependents : NIL)
		if (((SchemaObject *) lfirst(cell))->kind == KIND_COLUMN &&
			((SchemaObject *) lfirst(cell))->match != NULL)
			return true;
	return false;
}

static void reach_from(const Trust *trust, Reach *reach, const SchemaObject *object);

/* Add an object to those that are reached, and all that it runs. */
static void
reach_object(const Trust *trust, Reach *reach, Work *work)
{
	if (!work->exists || list_member_ptr(reach->reached, work))
		return;
	reach->reached = lappend(reach->reached, work);
	reach_from(trust, reach, final_object(work));
}

/* No catalog says what the body of a routine uses, so add all that it has the name of. */
static void
reach_by_names(const Trust *trust, Reach *reach, const SchemaObject *routine)
{
	const char *body = sql_find_keyword(object_get(routine, PROP_DEFINITION), "LANGUAGE");
	ListCell *cell;

	foreach(cell, body != NULL ? trust->callables : NIL)
	{
		Work *work = lfirst(cell);

		if (!mentions(body, work->wanted->name, work->wanted->kind == KIND_ROUTINE))
			continue;
		reach->named = list_append_unique_ptr(reach->named, work);
		reach_object(trust, reach, work);
	}
}

/* Add all that an object runs, at any depth. */
static void
reach_from(const Trust *trust, Reach *reach, const SchemaObject *object)
{
	const SchemaObject *user = object;
	ListCell *cell;

	check_stack_depth();
	CHECK_FOR_INTERRUPTS();

	/* The dependencies of a domain's default are recorded for the domain. */
	if (object->kind == KIND_DEFAULT && object->parent->kind == KIND_DOMAIN)
		user = object->parent;
	foreach(cell, user->dependencies)
	{
		const SchemaObject *used = lfirst(cell);

		if (used->kind == KIND_ATTRIBUTE)
			used = used->parent;
		if (is_callable(used) || used->kind == KIND_OTHER ||
			(object_is_type(used) && !(reach->skips_used_types && type_is_in_use(used->work))))
			reach_object(trust, reach, used->work);
	}
	foreach(cell, object->kind == KIND_DOMAIN ? object->parts : NIL)
		reach_object(trust, reach, ((SchemaObject *) lfirst(cell))->work);
	if (object->kind == KIND_ROUTINE)
		reach_by_names(trust, reach, object);
}

/* Make a change wait for trust_owners.  "why" is a sentence. */
static void
refuse(const Trust *trust, const SchemaObject *object, const char *why)
{
	diff_refuse(trust->carrier->diff, object, ERRCODE_INSUFFICIENT_PRIVILEGE, why,
				"If you trust the roles that own the source's objects, call "
				"tandem.alter_stream(trust_owners => true). Or make the change on the target.");
}

/* Refuse the change of one object if it lets a lesser role decide what another runs as us. */
static void
require_trusted_controller(const Trust *trust, const SchemaObject *changed, const SchemaObject *run)
{
	const char *role = lesser_controller(trust, run);

	if (role != NULL)
		refuse(trust, changed,
			   psprintf("The target's user is a superuser, and would run %s, "
						"which role %s controls.",
						object_label(run), sql_quote_name(role)));
}

/* Refuse a change by which we would run a lesser role's routine or view, at any depth. */
static void
require_trusted_calls(const Trust *trust, const SchemaObject *object)
{
	Reach reach = {.skips_used_types = true};
	ListCell *cell;

	reach_from(trust, &reach, object);
	foreach(cell, reach.reached)
		if (is_callable(final_object(lfirst(cell))))
			require_trusted_controller(trust, object, final_object(lfirst(cell)));
}

/* Is it a default that only takes the next value of a sequence which has the same author? */
static bool
is_serial_default(const Trust *trust, const SchemaObject *hook)
{
	ListCell *cell;

	foreach(cell, hook->kind == KIND_DEFAULT ? hook->dependencies : NIL)
	{
		const SchemaObject *used = lfirst(cell);
		char *call = psprintf("nextval(%s::regclass)", sql_literal(object_sql(used)));

		if (used->kind == KIND_SEQUENCE && strcmp(code_of(hook), call) == 0)
			return texts_equal(lesser_author(trust, used), lesser_author(trust, hook));
	}
	return false;
}

/* A cast has no owner.  Any role may have made it, unless both of its types are built in. */
static bool
is_cast_of_user_type(const SchemaObject *hook)
{
	ListCell *cell;

	foreach(cell, object_is(hook, "CAST") ? hook->dependencies : NIL)
		if (((SchemaObject *) lfirst(cell))->kind != KIND_ROUTINE)
			return true;
	return false;
}

/* Refuse a hook that is new or redefined, if a lesser role has a say in what it runs. */
static void
check_hook(const Trust *trust, const SchemaObject *hook)
{
	const char *code = code_of(hook);
	ListCell *cell;

	require_trusted_calls(trust, hook);

	/* A rule is made of statements, and a trigger's arguments can be. */
	if (hook->kind == KIND_RULE || hook->kind == KIND_TRIGGER)
		require_trusted_controller(trust, hook, hook);

	if (code == NULL || is_serial_default(trust, hook) ||
		(lesser_author(trust, hook) == NULL && !is_cast_of_user_type(hook)))
		return;
	foreach(cell, trust->powerful_functions)
		if (mentions(code, lfirst(cell), true))
			refuse(trust, hook,
				   psprintf("The target's user is a superuser, and would run function %s() with "
							"arguments that a lesser role has chosen.",
							sql_quote_name(lfirst(cell))));
}

/* Does an object act with the privileges of its owner, whoever uses it? */
static bool
acts_as_owner(const SchemaObject *object)
{
	if (object->kind == KIND_ROUTINE)
		return sql_find_keyword(object_get(object, PROP_DEFINITION), "DEFINER") != NULL;
	return object->kind == KIND_RULE || object->kind == KIND_VIEW;
}

/* Is a routine written in a language that only superusers may use? */
static bool
has_untrusted_language(const Trust *trust, const SchemaObject *routine)
{
	const char *clause = sql_find_keyword(object_get(routine, PROP_DEFINITION), "LANGUAGE");
	ListCell *cell;

	foreach(cell, clause != NULL ? trust->untrusted_languages : NIL)
	{
		char *wanted = psprintf("LANGUAGE %s\n", sql_quote_name(lfirst(cell)));

		if (strncmp(clause, wanted, strlen(wanted)) == 0)
			return true;
	}
	return false;
}

/* Does the plan give another owner to an object that the target has? */
static bool
gets_new_owner(const Work *work)
{
	return work->before != NULL && work->before->parent == NULL &&
		   !texts_equal(object_get(work->before, PROP_OWNER), final_owner(work->before));
}

/* Refuse a change that lends a superuser's privileges to a lesser role, whoever calls it. */
static void
check_privileges(const Trust *trust, const Work *work)
{
	const SchemaObject *object = final_object(work);
	const char *role;

	if (gets_new_code(work) && acts_as_owner(object) &&
		(role = lesser_author(trust, object)) != NULL &&
		sorted_has_text(trust->superusers, final_owner(object)))
		refuse(trust, work->wanted,
			   psprintf("It belongs to role %s, and on the target would act as superuser %s.",
						sql_quote_name(role), sql_quote_name(final_owner(object))));
	if (object->kind == KIND_ROUTINE && (gets_new_code(work) || gets_new_owner(work)) &&
		has_untrusted_language(trust, object) && (role = lesser_controller(trust, object)) != NULL)
		refuse(trust, work->wanted,
			   psprintf("It is written in an untrusted language, and role %s is no superuser "
						"on the target.",
						sql_quote_name(role)));
}

/* Refuse the changes of routines and views that the target's hooks run, old ones included. */
static void
check_callables(const Trust *trust, List *changed)
{
	const SchemaDiff *diff = trust->carrier->diff;
	Reach reach = {NIL};
	ListCell *cell;

	foreach(cell, changed != NIL ? list_concat_copy(diff->source->objects, diff->target->objects)
								 : NIL)
	{
		const SchemaObject *object = lfirst(cell);
		const SchemaObject *root = object_root(object);

		if (object->work->exists && object == final_object(object->work) &&
			(root->kind != KIND_TABLE || on_source(root) != NULL) && is_hook(trust, object))
			reach_from(trust, &reach, object);
	}
	foreach(cell, changed)
	{
		const Work *work = lfirst(cell);

		if (!list_member_ptr(reach.reached, work))
			continue;
		if (gets_new_code(work) || gets_new_owner(work) || list_member_ptr(reach.named, work))
			require_trusted_controller(trust, work->wanted, work->wanted);
		if (gets_new_code(work))
			require_trusted_calls(trust, work->wanted);
	}
}

/* Ask the nodes whom and what we can trust. */
static Trust *
read_trust(Carrier *carrier)
{
	const SchemaDiff *diff = carrier->diff;
	Trust *trust = palloc0(sizeof(Trust));
	PGresult *target = remote_exec(diff->target->remote, "SELECT " SUPERUSERS_SQL);
	PGresult *source = remote_exec(diff->source->remote, source_facts_sql);
	ListCell *cell;

	trust->carrier = carrier;
	trust->authors = trust->superusers = sorted_texts(array_parse(PQgetvalue(target, 0, 0)));

	/* If owners are not carried, the roles of the two nodes need have nothing in common. */
	if (!diff->options.owners)
		trust->authors =
			sorted_texts(list_concat(array_parse(PQgetvalue(source, 0, 0)), trust->superusers));
	trust->untrusted_languages = array_parse(PQgetvalue(source, 0, 1));
	trust->powerful_functions = array_parse(PQgetvalue(source, 0, 2));
	foreach(cell, list_concat_copy(diff->source->objects, diff->target->objects))
	{
		const SchemaObject *object = lfirst(cell);

		if (is_callable(object) && object->work->exists && object == object->work->wanted)
			trust->callables = lappend(trust->callables, object->work);
	}
	return trust;
}

/* Refuse the first change that would give a lesser role a superuser's power. */
static void
require_no_new_power(Carrier *carrier, List *changed)
{
	const Trust *trust = read_trust(carrier);
	List *callables = NIL;
	ListCell *cell;

	/* Hooks come first, so that it is a new check that waits, and not its new function. */
	foreach(cell, changed)
	{
		Work *work = lfirst(cell);
		const SchemaObject *object = work->wanted;

		if ((gets_new_code(work) || !work->exists) && is_hook(trust, object) &&
			!is_inherited_as_it_is(object))
			check_hook(trust, object);
		if (work->exists)
			check_privileges(trust, work);
		if (is_callable(object))
			callables = lappend(callables, work);
	}
	check_callables(trust, callables);
}

/* Would a source's object fire for a session's writes only if that lacks the replica role? */
static bool
fires_on_origin(const SchemaObject *object)
{
	const char *definition = object_get(object, PROP_DEFINITION);

	if (!object_is_streamed_table(object_root(object)) || object_has(object, PROP_ENABLED))
		return false;
	if (object_is_constraint(object, CONSTRAINT_FOREIGN))
		return sql_find_keyword(definition, "CASCADE") != NULL ||
			   sql_find_keyword(definition, "SET") != NULL;
	return object->kind == KIND_TRIGGER || object->kind == KIND_RULE;
}

/* Refuse the first change that would repeat on the target what it has done on the source. */
static void
require_no_double_effects(Carrier *carrier, List *changed)
{
	ListCell *cell;

	foreach(cell, changed)
	{
		const Work *work = lfirst(cell);

		if (gets_new_code(work) && fires_on_origin(work->wanted) &&
			!is_inherited_as_it_is(work->wanted))
			diff_refuse(carrier->diff, work->wanted, ERRCODE_INSUFFICIENT_PRIVILEGE,
						"It would act on the stream's own changes, and so have its effects twice.",
						"Let the target's user set session_replication_role. Or make the change on "
						"the target.");
	}
}

/* Do a table's policies apply to its owner? */
static bool
binds_owner(const SchemaObject *table)
{
	return table != NULL && object_has(table, PROP_ROW_SECURITY) &&
		   object_has(table, PROP_FORCE_ROW_SECURITY);
}

/* Refuse the first change that would subject our user to a table's policies. */
static void
require_no_lockout(Carrier *carrier)
{
	Remote *target = carrier->diff->target->remote;
	ListCell *cell;

	foreach(cell, carrier->diff->source->objects)
	{
		const SchemaObject *table = lfirst(cell);

		if (!table_holds_rows(table) || table->ignored || !table->work->exists ||
			!binds_owner(table) || binds_owner(table->match))
			continue;
		if (PQntuples(remote_exec(target, "SELECT FROM pg_roles"
										  " WHERE rolname = current_user AND rolbypassrls")) > 0)
			return;
		diff_refuse(carrier->diff, table, ERRCODE_INSUFFICIENT_PRIVILEGE,
					"Its row security would then keep the stream from writing to it.",
					"Give the target's user BYPASSRLS.");
	}
}

/* Return the Work of all that gets new code, and of each callable with a new name or owner. */
static List *
list_changed(const Carrier *carrier)
{
	List *changed = NIL;
	ListCell *cell;

	foreach(cell, carrier->diff->source->objects)
	{
		const SchemaObject *object = lfirst(cell);
		Work *work = object->work;

		if (gets_new_code(work) || (is_callable(object) && work->exists && work_is_repaired(work) &&
									(gets_new_owner(work) || work_differs(work, PROP_NAME))))
			changed = lappend(changed, work);
	}

	/* The indexes that are built afterwards do not exist as far as the plan is concerned. */
	foreach(cell, carrier->result->slow_changes)
	{
		const SlowChange *change = lfirst(cell);
		const ObjectAddress *address = &change->step.subject;

		if (change->build_sql != NULL)
			changed = lappend(
				changed,
				object_find(carrier->diff->source, address->classId, address->objectId, 0)->work);
	}
	return changed;
}

/*
 * Refuse the first of a plan's changes that has to wait for the user's consent.  The SQLSTATE of
 * such a refusal, and of no other, is ERRCODE_INSUFFICIENT_PRIVILEGE.
 */
void
carry_require_trust(Carrier *carrier)
{
	const NodeSchema *target = carrier->diff->target;
	List *changed = list_changed(carrier);

	if (changed != NIL && target->is_superuser && !carrier->options->trust_owners)
		require_no_new_power(carrier, changed);
	if (!target->remote->replica_role)
		require_no_double_effects(carrier, changed);
	if (!target->is_superuser)
		require_no_lockout(carrier);
}

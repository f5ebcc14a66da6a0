/*-------------------------------------------------------------------------
 * describe.c
 *	  Work out how the changes of a source table are written to the target's table.
 *
 * A value's text is cast to its column's type without any domain or modifier, and
 * then assigned.  A cast to varchar(5) would cut short a value that assignment
 * refuses.
 *
 * In a set, the text is not a literal but a value of a string type.  If the target
 * has a cast from that type to the column's, the cast would be used in place of
 * the type's input function.  So each column gets a string type that has no such
 * cast, or only a trivial one.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_class.h"
#include "catalog/pg_type.h"
#include "utils/varlena.h"

#include "apply/apply_internal.h"
#include "base/text.h"

/* The parameters are the target's table, and whether the session has the replica role. */
static const char properties_sql[] =
	"WITH RECURSIVE layers(attnum, type) AS ("
	"  SELECT attnum, atttypid FROM pg_attribute"
	"   WHERE attrelid = $1::oid AND attnum > 0 AND NOT attisdropped"
	"  UNION ALL SELECT attnum, typbasetype"
	"   FROM layers JOIN pg_type t ON t.oid = type AND typtype = 'd'),"
	" tree AS (SELECT $1::oid AS oid UNION SELECT relid FROM pg_partition_tree($1::oid)),"
	" active AS (SELECT ARRAY['A', CASE WHEN $2::bool THEN 'R' ELSE 'O' END]::\"char\"[] AS states)"
	" SELECT ARRAY(SELECT format_type(type, -1)"
	"   FROM layers JOIN pg_type t ON t.oid = type AND typtype <> 'd' ORDER BY attnum),"
	"  ARRAY(SELECT (SELECT string_type FROM unnest('{text,varchar,bpchar}'::text[]) string_type"
	"    WHERE NOT EXISTS (SELECT FROM pg_cast"
	"     WHERE (castsource, casttarget) = (string_type::regtype, type) AND castsource <> type"
	"      AND castmethod <> 'i' AND NOT (typcategory = 'S' AND castmethod = 'b')"
	"      AND type NOT IN ('name'::regtype, '\"char\"'::regtype, 'xml'::regtype)) LIMIT 1)"
	"   FROM layers JOIN pg_type t ON t.oid = type AND typtype <> 'd' ORDER BY attnum),"
	"  ARRAY(SELECT attname FROM pg_attribute"
	"   WHERE attrelid = $1::oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum),"
	"  row_security_active($1::oid),"
	"  EXISTS (SELECT FROM pg_constraint"
	"   WHERE conrelid IN (TABLE tree) AND condeferrable AND contype <> 'f'),"
	"  EXISTS (SELECT FROM pg_trigger WHERE tgrelid IN (TABLE tree) AND tgenabled = ANY (states)"
	"   AND NOT " IS_FENCE_TRIGGER_SQL "),"
	"  EXISTS (SELECT FROM pg_rewrite WHERE ev_class = $1::oid AND ev_enabled = ANY (states)),"
	"  (SELECT count(*) FROM pg_index"
	"   WHERE indrelid = $1::oid AND (indisunique OR indisexclusion)),"
	"  " TABLE_CHECKS_SQL ", " TABLE_VERSION_SQL("$1::oid") " FROM active";

/* The columns of that query.  The first three are arrays, in the order of the table's columns. */
enum
{
	FIELD_TYPES,
	FIELD_STRING_TYPES,
	FIELD_NAMES,
	FIELD_HAS_POLICIES,
	FIELD_HAS_DEFERRABLE,
	FIELD_HAS_TRIGGERS, /* foreign keys act through triggers, so they count too */
	FIELD_HAS_RULES,
	FIELD_UNIQUE_INDEXES,
	FIELD_CHECKS,
	FIELD_VERSION
};

/*
 * The target lacks a table, or a column of it if that is not NULL.  If the source has dropped that
 * too, the changes are older than both nodes' definitions, so our caller may give the table up.
 */
static void
report_if_outdated(Applier *applier, const ApplyTable *table, const char *column)
{
	const ApplyOptions *options = &applier->options;
	Remote *source = shared_remote_acquire(options->source);
	PGresult *found = remote_query(source,
								   "SELECT FROM pg_attribute WHERE attrelid = $1::oid"
								   " AND coalesce(attname = $2::name, true) LIMIT 1",
								   2, int_text(table->state->source_oid), column);

	shared_remote_release(options->source);
	if (PQntuples(found) == 0)
		options->on_outdated_table(options->arg, table->state,
								   column != NULL ? table->target : NULL);
}

/* Find the target's table that takes the changes, or raise an error. */
static TableInfo *
find_target_table(Applier *applier, const ApplyTable *table)
{
	const ChangeTable *source = table->source;
	TableInfo wanted = {.schema = source->schema, .relname = source->relname};
	TableInfo *found;
	List *parts;

	/* The table may have had another name when the change was made. */
	if (strcmp(source->name, table->state->name) != 0 &&
		SplitIdentifierString(pstrdup(table->state->name), '.', &parts))
		wanted = (TableInfo) {.schema = linitial(parts), .relname = llast(parts)};

	found = linitial(tables_describe_by_name(applier->target, list_make1(&wanted)));
	if (found == NULL)
		report_if_outdated(applier, table, NULL);
	if (found == NULL ||
		(found->relkind != RELKIND_RELATION && found->relkind != RELKIND_PARTITIONED_TABLE))
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_TABLE),
				 errmsg("table %s does not exist on node \"%s\"", source->name,
						applier->target->node->name),
				 errhint("Use tandem.resync() to copy it again, or tandem.alter_stream() to drop "
						 "it from the stream.")));
	return hash_tree_write_target(applier, source, found);
}

/*
 * Run properties_sql.  A catalog function whose object is dropped while it runs fails with an
 * internal error, which is made a retryable one here.
 */
static PGresult *
read_properties(Remote *target, const TableInfo *table)
{
	PGresult *result;

	remote_send_query(target, properties_sql, 2,
					  (const char *[]) {int_text(table->oid), bool_text(target->replica_role)});
	result = remote_try_finish(target);
	if (remote_sqlstate(result) == ERRCODE_INTERNAL_ERROR)
	{
		char *message = sanitize_text(PQresultErrorField(result, PG_DIAG_MESSAGE_PRIMARY));

		ereport(ERROR,
				(errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
				 errmsg("table %s is being altered", table->name),
				 errdetail_internal("%s", message)));
	}
	if (remote_failed(result))
		remote_raise(target, result);
	return result;
}

/* Find the target's column for each column of the changes, by name. */
static void
map_columns(Applier *applier, ApplyTable *table, const PGresult *properties)
{
	const ChangeTable *source = table->source;
	List *names = array_parse(PQgetvalue(properties, 0, FIELD_NAMES));
	List *types = array_parse(PQgetvalue(properties, 0, FIELD_TYPES));
	List *string_types = array_parse(PQgetvalue(properties, 0, FIELD_STRING_TYPES));

	/* The table's description and its properties were read under different snapshots. */
	if (!text_lists_equal(names, column_names(table_all_columns(table->target))))
		ereport(ERROR,
				(errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
				 errmsg("table %s is being altered", source->name)));

	table->columns = palloc(source->ncolumns * sizeof(TableColumn *));
	table->types = palloc(source->ncolumns * sizeof(char *));
	table->string_types = palloc(source->ncolumns * sizeof(char *));
	table->takes_sets = true;
	for (int i = 0; i < source->ncolumns; i++)
	{
		const TableColumn *column = table_column(table->target, source->columns[i]);

		if (column == NULL)
		{
			report_if_outdated(applier, table, source->columns[i]);
			ereport(ERROR,
					(errcode(ERRCODE_UNDEFINED_COLUMN),
					 errmsg("table %s on node \"%s\" has no column %s", source->name,
							applier->target->node->name, sql_name(source->columns[i])),
					 errhint("If it was renamed there, give it its name back and call "
							 "tandem.resume_stream(). Otherwise call tandem.repair_schema(), "
							 "and then tandem.resync() for the table.")));
		}
		table->columns[i] = column;
		table->types[i] = list_nth(types, column - table->target->columns);
		table->string_types[i] = list_nth(string_types, column - table->target->columns);
		table->takes_sets &= table->string_types[i] != NULL;
		table->has_identity_column |= column->identity_always;
	}
}

/* Return a match on some columns by their equality operators.  It is empty if changes lack one. */
static RowMatch
match_by_operators(Applier *applier, const ApplyTable *table, List *names)
{
	RowMatch match = {.ncolumns = list_length(names),
					  .columns = palloc(list_length(names) * sizeof(int))};

	for (int n = 0; n < match.ncolumns; n++)
	{
		match.columns[n] = change_column_position(table->source, list_nth(names, n));
		if (match.columns[n] == NOT_SENT)
			return (RowMatch) {0};
	}
	if (names != NIL)
		match.order = key_order_make(applier->target, table->target, names, KEYS_PORTABLE);
	return match;
}

/*
 * Decide how rows are found.  The target's key is used if the source's replica identity covers it.
 * Otherwise it is the identity's columns, and with a full identity their text, as not every type
 * has an equality operator.
 */
static void
choose_matches(Applier *applier, ApplyTable *table)
{
	const ChangeTable *source = table->source;
	List *names = table->target->key_deferrable ? NIL : table_key_names(table->target);
	bool covered;

	table->key = match_by_operators(applier, table, names);
	covered = table->key.unique = table->key.ncolumns > 0;
	for (int n = 0; n < table->key.ncolumns; n++)
		covered &= source->in_identity[table->key.columns[n]];

	if (covered)
		table->identity = table->key;
	else if (source->full_identity)
	{
		table->identity = (RowMatch) {.ncolumns = source->ncolumns,
									  .columns = palloc(source->ncolumns * sizeof(int))};
		for (int i = 0; i < source->ncolumns; i++)
			table->identity.columns[i] = i;
	}
	else
	{
		names = NIL;
		for (int i = 0; i < source->ncolumns; i++)
			if (source->in_identity[i])
				names = lappend(names, source->columns[i]);
		table->identity = match_by_operators(applier, table, names);
	}
}

/* Could one of the target's checks refuse a row that the source accepted? */
static bool
target_is_stricter(const ApplyTable *table, List *checks)
{
	ListCell *cell;

	foreach(cell, checks)
		if (lfirst(cell) == NULL || !list_has_text(table->source->checks, lfirst(cell)))
			return true;
	return false;
}

/*
 * Should our statements parse money themselves?  That lets the table's triggers see the target's
 * own lc_monetary.  It is not possible if money may be inside another value, such as an array.
 */
static bool
should_convert_money(const Remote *target, const ApplyTable *table)
{
	for (int i = 0; i < table->source->ncolumns; i++)
		if (table->columns[i]->base_type != MONEYOID && column_may_hold_money(table->columns[i]))
			return false;
	return default_settings_differ(target, KEEP_MONEY);
}

/*
 * Fill in an ApplyTable whose "source" and "state" are set, in the current memory context.  This
 * queries the target, whose settings must be pinned.  It raises an error if the target lacks the
 * table or one of its columns.
 */
void
apply_table_describe(Applier *applier, ApplyTable *table)
{
	PGresult *properties;

	table->target = find_target_table(applier, table);
	properties = read_properties(applier->target, table->target);
	map_columns(applier, table, properties);
	choose_matches(applier, table);

	table->version = remote_text(properties, 0, FIELD_VERSION);
	table->converts_money = should_convert_money(applier->target, table);
	table->kept_settings = KEEP_INPUT |
						   (table->converts_money ? 0 : table_keeps_money(table->target)) |
						   (table->identity.order == NULL ? KEEP_OUTPUT : 0);
	if (remote_bool(properties, 0, FIELD_HAS_POLICIES))
		table->kept_settings |= KEEP_ROW_SECURITY;
	if (remote_bool(properties, 0, FIELD_HAS_DEFERRABLE))
		table->deferrable_keys = deferrable_keys(applier->target,
												 list_make1_oid(table->target->oid));
	table->has_rules = remote_bool(properties, 0, FIELD_HAS_RULES);
	table->fires_triggers = table->has_rules || remote_bool(properties, 0, FIELD_HAS_TRIGGERS);

	/*
	 * Collapsing reorders the rows and leaves out their intermediate versions.  A second unique
	 * index could refuse the new order, and a trigger or a stricter check must see every version.
	 */
	table->collapsible =
		table->identity.unique && remote_int(properties, 0, FIELD_UNIQUE_INDEXES) == 1 &&
		!table->fires_triggers && table->target->relkind == RELKIND_RELATION &&
		!target_is_stricter(table, array_parse(PQgetvalue(properties, 0, FIELD_CHECKS)));
}

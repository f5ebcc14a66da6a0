/*-------------------------------------------------------------------------
 * describe.c
 *	  Work out how the changes of a source table are written to the target's.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_class.h"
#include "catalog/pg_type.h"
#include "utils/varlena.h"

#include "apply/applier.h"
#include "apply/hash_trees.h"
#include "base/text.h"

/*
 * Text is cast to a column's type without its domain or modifier, and then assigned: a cast
 * to varchar(5) would cut a value that assignment refuses.  Foreign keys act through triggers.
 *
 * In a set the text is a value, which any cast that exists would take in place of the type's
 * input function.  So it goes by a string type that has no cast to it, or only a trivial one.
 */
static const char facts_sql[] =
	"WITH RECURSIVE layers(attnum, type) AS ("
	"  SELECT attnum, atttypid FROM pg_attribute WHERE attrelid = $1::oid AND attnum > 0 AND NOT attisdropped"
	"  UNION ALL SELECT attnum, typbasetype FROM layers JOIN pg_type t ON t.oid = type AND typtype = 'd'),"
	" tree AS (SELECT $1::oid AS oid UNION SELECT relid FROM pg_partition_tree($1::oid)),"
	" active AS (SELECT ARRAY['A', CASE WHEN $2::bool THEN 'R' ELSE 'O' END]::\"char\"[] AS states)"
	" SELECT ARRAY(SELECT format_type(type, -1) FROM layers JOIN pg_type t ON t.oid = type AND typtype <> 'd' ORDER BY attnum),"
	"  ARRAY(SELECT (SELECT carrier FROM unnest('{text,varchar,bpchar}'::text[]) carrier"
	"    WHERE NOT EXISTS (SELECT FROM pg_cast"
	"     WHERE (castsource, casttarget) = (carrier::regtype, type) AND castsource <> type"
	"      AND castmethod <> 'i' AND NOT (typcategory = 'S' AND castmethod = 'b')"
	"      AND type NOT IN ('name'::regtype, '\"char\"'::regtype, 'xml'::regtype)) LIMIT 1)"
	"   FROM layers JOIN pg_type t ON t.oid = type AND typtype <> 'd' ORDER BY attnum),"
	"  ARRAY(SELECT attname FROM pg_attribute"
	"   WHERE attrelid = $1::oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum),"
	"  row_security_active($1::oid),"
	"  EXISTS (SELECT FROM pg_constraint"
	"   WHERE conrelid IN (TABLE tree) AND condeferrable AND contype <> 'f'),"
	"  EXISTS (SELECT FROM pg_trigger WHERE tgrelid IN (TABLE tree) AND tgenabled = ANY (states)),"
	"  EXISTS (SELECT FROM pg_rewrite WHERE ev_class = $1::oid AND ev_enabled = ANY (states)),"
	"  (SELECT count(*) FROM pg_index WHERE indrelid = $1::oid AND (indisunique OR indisexclusion)),"
	"  " TABLE_CHECKS_SQL ", " TABLE_VERSION_SQL("$1::oid") " FROM active";

enum
{
	FIELD_TYPES,
	FIELD_CARRIERS,
	FIELD_NAMES,
	FIELD_HAS_POLICIES,
	FIELD_HAS_DEFERRABLE,
	FIELD_HAS_TRIGGERS,
	FIELD_HAS_RULES,
	FIELD_UNIQUE_INDEXES,
	FIELD_CHECKS,
	FIELD_VERSION
};

static void
find_target(Applier *applier, ApplyTable *table)
{
	const ChangeTable *source = table->source;
	TableInfo named = {.schema = source->schema, .relname = source->relname};
	List *parts;

	if (strcmp(source->name, table->member->name) != 0 && SplitIdentifierString(pstrdup(table->member->name), '.', &parts))
		named = (TableInfo) {.schema = linitial(parts), .relname = llast(parts)};
	table->target = linitial(tables_describe_by_name(applier->target, list_make1(&named)));
	if (table->target == NULL || (table->target->relkind != RELKIND_RELATION && table->target->relkind != RELKIND_PARTITIONED_TABLE))
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_TABLE),
				 errmsg("table %s does not exist on node \"%s\"", source->name, applier->target->node->name),
				 errhint("Use tandem.resync() to copy it again, or tandem.alter_stream() to drop it from the stream.")));
	table->target = applier_written_table(applier, source, table->target);
}

static void
match_columns(Applier *applier, ApplyTable *table, const PGresult *facts)
{
	const ChangeTable *source = table->source;
	List *names = array_parse(PQgetvalue(facts, 0, FIELD_NAMES));
	List *types = array_parse(PQgetvalue(facts, 0, FIELD_TYPES));
	List *carriers = array_parse(PQgetvalue(facts, 0, FIELD_CARRIERS));

	if (!text_lists_equal(names, column_names(table_all_columns(table->target))))
		ereport(ERROR, (errcode(ERRCODE_T_R_SERIALIZATION_FAILURE), errmsg("table %s is being altered", source->name)));
	table->columns = palloc(source->ncolumns * sizeof(TableColumn *));
	table->types = palloc(source->ncolumns * sizeof(char *));
	table->carriers = palloc(source->ncolumns * sizeof(char *));
	table->takes_sets = true;
	for (int i = 0; i < source->ncolumns; i++)
	{
		const TableColumn *column = table_column(table->target, source->columns[i]);

		if (column == NULL)
			ereport(ERROR,
					(errcode(ERRCODE_UNDEFINED_COLUMN),
					 errmsg("table %s on node \"%s\" has no column %s", source->name, applier->target->node->name,
							sql_name(source->columns[i])),
					 errhint("Add the column there as the source has it, and call tandem.resume_stream().")));
		table->columns[i] = column;
		table->types[i] = list_nth(types, column - table->target->columns);
		table->carriers[i] = list_nth(carriers, column - table->target->columns);
		table->takes_sets &= table->carriers[i] != NULL;
		table->has_identity_column |= column->identity_always;
	}
}

static Match
match_by_operators(Applier *applier, const ApplyTable *table, List *names)
{
	Match match = {.ncolumns = list_length(names), .columns = palloc(list_length(names) * sizeof(int))};

	for (int n = 0; n < match.ncolumns; n++)
		if ((match.columns[n] = change_column_position(table->source, list_nth(names, n))) == NOT_SENT)
			return (Match) {0};
	if (names != NIL)
		match.order = key_order_make(applier->target, table->target, names, KEYS_PORTABLE);
	return match;
}

/* By the target's key where the replica identity covers it, else by the identity. */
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
		table->identity = (Match) {.ncolumns = source->ncolumns, .columns = palloc(source->ncolumns * sizeof(int))};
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

/* Could the target refuse a row that the source took?  Then it must see every version of each. */
static bool
is_stricter(const ApplyTable *table, List *checks)
{
	ListCell *cell;

	foreach(cell, checks)
		if (lfirst(cell) == NULL || !list_has_text(table->source->checks, lfirst(cell)))
			return true;
	return false;
}

/* Has the target a monetary locale of its own, and can no money be inside another value? */
static bool
can_convert_money(const Remote *target, const ApplyTable *table)
{
	for (int i = 0; i < table->source->ncolumns; i++)
		if (table->columns[i]->base_type != MONEYOID && column_may_hold_money(table->columns[i]))
			return false;
	return default_settings_differ(target, KEEP_MONEY);
}

/* A catalog function that finds an object gone half-way fails with an internal error. */
static PGresult *
read_facts(Remote *target, const TableInfo *table)
{
	PGresult *facts;

	remote_send_query(target, facts_sql, 2,
					  (const char *[]) {int_text(table->oid), bool_text(target->replica_role)});
	facts = remote_try_finish(target);
	if (remote_sqlstate(facts) == ERRCODE_INTERNAL_ERROR)
		ereport(ERROR,
				(errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
				 errmsg("table %s is being altered", table->name),
				 errdetail_internal("%s",
									sanitize_text(PQresultErrorField(facts, PG_DIAG_MESSAGE_PRIMARY)))));
	if (remote_failed(facts))
		remote_raise(target, facts);
	return facts;
}

void
apply_table_describe(Applier *applier, ApplyTable *table)
{
	PGresult *facts;

	find_target(applier, table);
	facts = read_facts(applier->target, table->target);
	match_columns(applier, table, facts);
	choose_matches(applier, table);

	table->version = remote_text(facts, 0, FIELD_VERSION);
	table->converts_money = can_convert_money(applier->target, table);
	table->keeps = KEEP_INPUT | (table->converts_money ? 0 : table_keeps_money(table->target)) |
				   (remote_bool(facts, 0, FIELD_HAS_POLICIES) ? KEEP_ROW_SECURITY : 0) |
				   (table->identity.order == NULL ? KEEP_OUTPUT : 0);
	if (remote_bool(facts, 0, FIELD_HAS_DEFERRABLE))
		table->deferrable_keys = deferrable_keys(applier->target,
												 list_make1_oid(table->target->oid));
	table->has_rules = remote_bool(facts, 0, FIELD_HAS_RULES);
	table->watched = table->has_rules || remote_bool(facts, 0, FIELD_HAS_TRIGGERS);
	table->collapsible = table->identity.unique && remote_int(facts, 0, FIELD_UNIQUE_INDEXES) == 1 && !table->watched &&
						 table->target->relkind == RELKIND_RELATION && !is_stricter(table, array_parse(PQgetvalue(facts, 0, FIELD_CHECKS)));
}

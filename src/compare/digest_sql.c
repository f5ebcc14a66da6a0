/*-------------------------------------------------------------------------
 * digest_sql.c
 *	  The queries that have a node hash its rows.
 *
 * Rows that print differently must hash differently.  The converse is only needed
 * of tables without a key, whose rows have no identity but their hash.  With a
 * key, a row whose hash differs is looked up and judged by its text.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "common/hashfn.h"
#include "port/pg_bswap.h"

#include "base/call.h"
#include "base/text.h"
#include "compare/compare.h"

const char *const digest_words[] = {"c", "sql", "portable", NULL};
const char *const mode_words[] = {"rows", "keys", "count", NULL};

#define TEXT_HASH "hashtextextended(%s COLLATE \"C\", %s)"

/* The types that are hashed without printing them. */
typedef struct TypeRule
{
	Oid type;
	Oid family;		 /* types of one family hash equal values alike */
	bool canonical;	 /* is each value stored in one way only? */
	const char *sql; /* from a value and a seed to a hash, or NULL to print it */
} TypeRule;

/* hashint8 and its kin fold 64 bits into 32, so those values go in as the seed, or as bytes. */
#define AS_INTEGER "hashint4extended(0, %s::bigint # %s)"
#define AS_SENT(function) "hashtextextended(encode(" function "(%s), 'hex') COLLATE \"C\", %s)"
#define AS_TEXT "hashtextextended(%s::text COLLATE \"C\", %s)"

static const TypeRule type_rules[] = {
	{INT2OID, INT8OID, true, AS_INTEGER},
	{INT4OID, INT8OID, true, AS_INTEGER},
	{INT8OID, INT8OID, true, AS_INTEGER},
	{BOOLOID, BOOLOID, true, "hashint4extended(%s::boolean::int, %s)"},
	{UUIDOID, UUIDOID, true, "uuid_hash_extended(%s, %s)"},
	{TEXTOID, TEXTOID, true, AS_TEXT},
	{VARCHAROID, TEXTOID, true, AS_TEXT},
	{BPCHAROID, BPCHAROID, true, NULL}, /* a cast to text would drop its spaces */
	{BYTEAOID, BYTEAOID, true, AS_SENT("")},
	{DATEOID, DATEOID, true, AS_SENT("date_send")},
	{TIMEOID, TIMEOID, true, AS_SENT("time_send")},
	{TIMESTAMPOID, TIMESTAMPOID, true, AS_SENT("timestamp_send")},
	{TIMESTAMPTZOID, TIMESTAMPTZOID, true, AS_SENT("timestamptz_send")},
	{INTERVALOID, INTERVALOID, true, AS_SENT("interval_send")},
	{MONEYOID, MONEYOID, true, AS_SENT("cash_send")},
	{FLOAT4OID, FLOAT4OID, true, AS_TEXT},
	{FLOAT8OID, FLOAT8OID, true, AS_TEXT},
	{JSONOID, JSONOID, true, AS_TEXT},
	{NUMERICOID, NUMERICOID, false, AS_TEXT},
	{JSONBOID, JSONBOID, false, AS_TEXT}};

/* A row with a value of each kind.  Two nodes that hash it alike hash any row alike. */
#define PROBE_VALUES "-2::int, 4294967297::bigint, 'probe'::text, 1.50::numeric, '{\"a\": [1.0, \"b\"]}'::jsonb," \
					 " '2001-02-03 04:05:06.789+00'::timestamptz, '1 mon 2 days 3 s'::interval, 0.1::float8, NULL::text"

static const TypeRule *
type_rule(const TableColumn *column)
{
	for (int i = 0; i < (int) lengthof(type_rules); i++)
		if (type_rules[i].type == column->base_type)
			return &type_rules[i];
	return NULL;
}

/* The rule that holds for a column on both nodes, or NULL. */
static const TypeRule *
common_rule(const Comparison *comparison, const TableColumn *column)
{
	const TableColumn *other = table_column(comparison->pair->target, column->name);
	const TypeRule *ours = type_rule(column);
	const TypeRule *theirs = type_rule(other);

	/* The same bytes may be infinity on one node, and a finite interval on the other. */
	if (column->base_type == INTERVALOID && other->base_type == INTERVALOID &&
		strcmp(column->binary, other->binary) != 0)
		return NULL;
	return ours != NULL && theirs != NULL && ours->family == theirs->family ? ours : NULL;
}

/* What the type's output function gives.  A cast to text may give something else. */
static char *
printed(const TableColumn *column)
{
	return psprintf("CASE num_nulls(%s) WHEN 0 THEN concat(%s) END", column->sql, column->sql);
}

/* The select list for tandem.digest_sums() and tandem.digest_rows(). */
static List *
native_values(const Comparison *comparison)
{
	List *values = NIL;
	ListCell *cell;

	foreach(cell, comparison->columns)
	{
		TableColumn *column = lfirst(cell);
		const TypeRule *rule = common_rule(comparison, column);

		values = lappend(values, rule != NULL && (rule->canonical || comparison->keyed) ? column->sql : printed(column));
	}
	return values;
}

/* The hashes of some columns, each with a seed of its own, combined in a balanced tree. */
static char *
columns_hash(const Comparison *comparison, int first, int count)
{
	const TableColumn *column;
	const TypeRule *rule;
	char *seed;

	if (count == 0)
		return "1";
	if (count > 1)
		return psprintf("(%s # %s)", columns_hash(comparison, first, count / 2),
						columns_hash(comparison, first + count / 2, count - count / 2));

	column = list_nth(comparison->columns, first);
	rule = common_rule(comparison, column);
	if (rule != NULL && rule->sql != NULL && strcmp(rule->sql, AS_TEXT) == 0 &&
		(column->has_text_cast || table_column(comparison->pair->target, column->name)->has_text_cast))
		rule = NULL;
	seed = int_text((int64) ((first + 1) * UINT64CONST(0x9E3779B97F4A7C15) >> 1));
	return psprintf("coalesce(%s, %s)",
					rule != NULL && rule->sql != NULL ? psprintf(rule->sql, column->sql, seed)
													  : psprintf(TEXT_HASH, printed(column), seed),
					seed);
}

static char *
text_hash(DigestMethod method, const char *values)
{
	char *text = psprintf("ROW(%s)::text", values);

	if (method != DIGEST_PORTABLE)
		return psprintf(TEXT_HASH, text, "0");
	return psprintf("('x' || encode(substr(sha256(convert_to(%s, 'UTF8')), 1, 8), 'hex'))::bit(64)::bigint", text);
}

/* A hash of the row's text, which is what finally decides whether two rows are equal. */
char *
digest_text_hash(const Comparison *comparison)
{
	return text_hash(comparison->method, column_list_sql(comparison->columns));
}

/* Without the last mixing, values that trade rows could cancel in a sum. */
static char *
row_hash(const Comparison *comparison)
{
	if (comparison->method == DIGEST_PORTABLE)
		return digest_text_hash(comparison);
	return psprintf("hashint4extended(1, %s)", columns_hash(comparison, 0, list_length(comparison->columns)));
}

static char *
select_sql(const char *values, const TableInfo *table, const char *range)
{
	return psprintf("SELECT %s FROM %s%s", values, table_from_sql(table), table_where_sql(table, range));
}

/* Pass the result to digest_add_sums().  OFFSET 0 keeps the hash from being computed twice. */
char *
digest_sums_sql(const Comparison *comparison, const TableInfo *table, const char *range, int bits)
{
	if (comparison->mode == MODE_COUNT)
		return select_sql("0, 0, count(*)", table, range);
	if (comparison->method == DIGEST_C)
		return psprintf("SELECT tandem.digest_sums(%s, %d)",
						sql_literal(select_sql(join_text(native_values(comparison), ", "), table, range)), bits);
	return psprintf("SET LOCAL work_mem = '32MB'; SET LOCAL enable_sort = off;"
					"SELECT hash & %d, sum(hash), count(*) FROM (%s OFFSET 0) r(hash) GROUP BY 1",
					(1 << bits) - 1, select_sql(row_hash(comparison), table, range));
}

/* A decimal number of any length, modulo 2^64. */
static uint64
wrapped_number(const char *text)
{
	uint64 value = 0;

	for (const char *digit = text + (*text == '-'); *digit != '\0'; digit++)
		value = value * 10 + (*digit - '0');
	return *text == '-' ? -value : value;
}

/* Add a node's sums to ours, or subtract them, and return its count of rows. */
int64
digest_add_sums(const Comparison *comparison, const PGresult *result, uint64 *sums, int bits, int sign)
{
	uint64 groups = UINT64CONST(1) << bits;
	int64 count = 0;

	if (comparison->method == DIGEST_C && comparison->mode != MODE_COUNT)
	{
		Size size;
		uint64 *numbers = hex_to_bytes(PQgetvalue(result, 0, 0), &size);

		if (size != (1 + groups) * sizeof(uint64))
			elog(ERROR, "a digest has %zu bytes", size);
		for (uint64 i = 0; i < groups; i++)
			sums[i] += sign * pg_ntoh64(numbers[1 + i]);
		return (int64) pg_ntoh64(numbers[0]);
	}
	for (int row = 0; row < PQntuples(result); row++)
	{
		sums[hash_group(remote_int(result, row, 0), groups)] += sign * wrapped_number(PQgetvalue(result, row, 1));
		count += remote_int(result, row, 2);
	}
	return count;
}

GroupSet *
group_set_make(uint64 groups)
{
	GroupSet *set = palloc(sizeof(GroupSet));

	*set = (GroupSet) {groups, palloc0(groups / 8)};
	return set;
}

/* A query for (hash, relation, place) of the rows in some groups. */
char *
digest_rows_sql(const Comparison *comparison, const TableInfo *table, const char *range, const GroupSet *set)
{
	char *bitmap = psprintf("decode('%s', 'hex')", hex_text(set->bits, set->groups / 8));

	if (comparison->method == DIGEST_C)
		return psprintf("SELECT * FROM tandem.digest_rows(%s, %s)",
						sql_literal(select_sql(join_text(lappend(native_values(comparison), "tableoid, ctid"), ", "), table, range)),
						bitmap);
	return psprintf("SELECT * FROM (%s OFFSET 0) r(hash, relation, place) WHERE get_bit(%s, hash & " UINT64_FORMAT ") = 1",
					select_sql(psprintf("%s, tableoid, ctid", row_hash(comparison)), table, range), bitmap, set->groups - 1);
}

/* Have both nodes run the same at once, and return the two results. */
static List *
ask_both(Remote *source, Remote *target, const char *sql, PGresult *(*finish)(Remote *remote))
{
	PGresult *ours;

	remote_send(source, sql);
	remote_send(target, sql);
	ours = finish(source);
	return list_make2(ours, finish(target));
}

/* Can both nodes use the method, and do they make the same of the probe row?  They must be in transactions. */
static bool
nodes_agree(Remote *source, Remote *target, DigestMethod method)
{
	List *results;

	if (method == DIGEST_SQL)
		results = ask_both(source, target,
						   psprintf("SELECT concat(%s, ' ', hashint4extended(1, 4294967297), ' ',"
									" uuid_hash_extended(md5('')::uuid, 1), ' ', getdatabaseencoding())",
									text_hash(method, PROBE_VALUES)),
						   remote_finish);
	else
	{
		/* Functions that merely have these names could be anybody's. */
		results = ask_both(source, target,
						   "SELECT FROM pg_extension e JOIN pg_depend d ON (refclassid, refobjid, deptype) = (e.tableoid, e.oid, 'e')"
						   " JOIN pg_proc p ON (p.tableoid, p.oid) = (classid, objid)"
						   " WHERE extname = 'pg_tandem' AND proname IN ('digest_sums', 'digest_rows')"
						   "  AND has_schema_privilege(pronamespace, 'USAGE') AND has_function_privilege(p.oid, 'EXECUTE')",
						   remote_finish);
		if (PQntuples(linitial(results)) != 2 || PQntuples(lsecond(results)) != 2)
			return false;
		results = ask_both(source, target,
						   psprintf("SAVEPOINT probe; SELECT tandem.digest_sums(%s::text, 0::int)", sql_literal("SELECT " PROBE_VALUES)),
						   remote_try_finish);
		(void) ask_both(source, target, "ROLLBACK TO probe; RELEASE probe", remote_finish);
	}
	return !remote_failed(linitial(results)) && !remote_failed(lsecond(results)) &&
		   strcmp(PQgetvalue(linitial(results), 0, 0), PQgetvalue(lsecond(results), 0, 0)) == 0;
}

/* The fastest method on which the nodes agree, but none faster than "best". */
DigestMethod
digest_choose(Remote *source, Remote *target, DigestMethod best)
{
	DigestMethod chosen = DIGEST_PORTABLE;

	while (chosen > best && nodes_agree(source, target, chosen - 1))
		chosen--;
	return chosen;
}

/* A job without the options compares whole rows. */
Comparison *
comparison_make(const TablePair *pair, List *options)
{
	Comparison *comparison = palloc0(sizeof(Comparison));
	const char *mode = option_value(options, "mode");
	TableInfo *table = pair->source;

	/* A job that levels tables has not been through compare_check_pairs(). */
	for (int i = 0; i < table->ncolumns; i++)
		if (table_column(pair->target, table->columns[i].name) == NULL)
			ereport(ERROR,
					(errcode(ERRCODE_UNDEFINED_COLUMN),
					 errmsg("table %s on the target has no column %s", pair->target->name,
							table->columns[i].sql),
					 errhint("Add the column there as the source has it.")));
	comparison->pair = pair;
	comparison->mode = mode != NULL ? word_index(mode, mode_words) : MODE_ROWS;
	comparison->method = word_index(option_value(options, "digest"), digest_words);
	comparison->keyed = comparison->mode != MODE_COUNT && compare_keys_match(pair);
	comparison->columns = comparison->keyed && comparison->mode == MODE_KEYS ? table_key_columns(table) : table_all_columns(table);
	return comparison;
}

/* A number that changes when stored keys or row hashes would no longer mean the same. */
int64
comparison_shape(const Comparison *comparison)
{
	char *shape;

	if (comparison->keyed)
		shape = column_list_sql(table_key_columns(comparison->pair->source));
	else
		shape = comparison->method == DIGEST_C ? psprintf("C %s", join_text(native_values(comparison), ", ")) : row_hash(comparison);
	return (int64) hash_bytes_extended((unsigned char *) shape, strlen(shape), 0);
}

/* Choose a job's digest method.  Both connections of job->preflight must be in transactions. */
void
compare_choose_digest(Job *job)
{
	DigestMethod method = digest_choose(job->preflight->source, job->preflight->target, DIGEST_C);

	job_set_option(job, "digest", digest_words[method]);
}

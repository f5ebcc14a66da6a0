/*-------------------------------------------------------------------------
 * digest_sql.c
 *	  Build the queries that have a node hash its rows, and read their results.
 *
 * Two values count as equal if they print alike.  Printing is slow, so the types that are known
 * to allow it are hashed in some more direct way.
 *
 * Rows that print differently must hash differently, except by chance.  The converse is needed only
 * of tables without a key, whose rows have no identity but their hash.  With a key, a row whose
 * hash differs is looked up and judged by a hash of its text, so a false alarm only costs time.
 *
 * The text of these expressions goes into digest_shape(), which is stored.  A change to it keeps
 * earlier compares of tables without a key from being repaired.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "common/hashfn.h"
#include "port/pg_bswap.h"

#include "base/text.h"
#include "compare/digest.h"

/* How to hash a type without calling its output function. */
typedef struct TypeRule
{
	Oid type;
	Oid family;		 /* types of one family hash equal values alike */
	bool canonical;	 /* are values that print alike always stored alike? */
	const char *sql; /* for DIGEST_SQL: a format as below, or NULL to print the value */
} TypeRule;

/*
 * Formats that make a 64-bit hash out of a value and a seed.
 *
 * hashint8() and the functions built on it fold 64 bits into 32 before they hash, so different
 * values would collide.  Integers therefore go in as the seed, and other such types as the bytes
 * of their binary form.
 */
#define AS_INTEGER "hashint4extended(0, %s::bigint # %s)"
#define AS_SENT(function) "hashtextextended(encode(" function "(%s), 'hex') COLLATE \"C\", %s)"
#define AS_TEXT "hashtextextended(%s::text COLLATE \"C\", %s)"
#define TEXT_HASH "hashtextextended(%s COLLATE \"C\", %s)"

static const TypeRule type_rules[] = {
	{INT2OID, INT8OID, true, AS_INTEGER},
	{INT4OID, INT8OID, true, AS_INTEGER},
	{INT8OID, INT8OID, true, AS_INTEGER},
	{BOOLOID, BOOLOID, true, "hashint4extended(%s::boolean::int, %s)"},
	{UUIDOID, UUIDOID, true, "uuid_hash_extended(%s, %s)"},
	{TEXTOID, TEXTOID, true, AS_TEXT},
	{VARCHAROID, TEXTOID, true, AS_TEXT},
	{BPCHAROID, BPCHAROID, true, NULL}, /* a cast to text would drop its trailing spaces */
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

/* Return the rule for a column's type, or NULL if there is none. */
static const TypeRule *
find_type_rule(const TableColumn *column)
{
	for (int i = 0; i < (int) lengthof(type_rules); i++)
		if (type_rules[i].type == column->base_type)
			return &type_rules[i];
	return NULL;
}

/* Return the rule that holds for a source's column on both nodes, or NULL if it must be printed. */
static const TypeRule *
find_common_rule(const Comparison *comparison, const TableColumn *source)
{
	const TableColumn *target = table_column(comparison->pair->target, source->name);
	const TypeRule *source_rule = find_type_rule(source);
	const TypeRule *target_rule = find_type_rule(target);

	/* The same bytes may be infinity on one node, and a finite interval on an older one. */
	if (source->base_type == INTERVALOID && target->base_type == INTERVALOID &&
		strcmp(source->binary, target->binary) != 0)
		return NULL;
	if (source_rule == NULL || target_rule == NULL || source_rule->family != target_rule->family)
		return NULL;
	return source_rule;
}

/*
 * Return an expression for what the column's output function gives, or null for a null value.
 * A cast to text may give something else, while concat() always calls the output function.
 */
static char *
printed_value_sql(const TableColumn *column)
{
	return psprintf("CASE num_nulls(%s) WHEN 0 THEN concat(%s) END", column->sql, column->sql);
}

/*
 * Return the select list of a query for tandem.digest_sums() or tandem.digest_rows(), as a List.
 * They hash values as they are stored, so a column is printed first unless that is safe.
 */
static List *
native_select_list(const Comparison *comparison)
{
	List *values = NIL;
	ListCell *cell;

	foreach(cell, comparison->columns)
	{
		TableColumn *column = lfirst(cell);
		const TypeRule *rule = find_common_rule(comparison, column);
		bool as_stored = rule != NULL && (rule->canonical || comparison->keyed);

		values = lappend(values, as_stored ? column->sql : printed_value_sql(column));
	}
	return values;
}

/*
 * Return an expression for the hash of the n'th compared column, which is never null.  Each
 * column has a seed of its own, so that a row whose values have changed places hashes otherwise.
 */
static char *
column_hash_sql(const Comparison *comparison, int n)
{
	const TableColumn *column = list_nth(comparison->columns, n);
	const TypeRule *rule = find_common_rule(comparison, column);
	const char *format = rule != NULL ? rule->sql : NULL;
	char *seed = int_text((int64) ((n + 1) * UINT64CONST(0x9E3779B97F4A7C15) >> 1));

	/* A user's own cast to text could give the same text for different values. */
	if (format != NULL && strcmp(format, AS_TEXT) == 0 &&
		(column->has_text_cast ||
		 table_column(comparison->pair->target, column->name)->has_text_cast))
		format = NULL;
	return psprintf("coalesce(%s, %s)",
					format != NULL ? psprintf(format, column->sql, seed)
								   : psprintf(TEXT_HASH, printed_value_sql(column), seed),
					seed);
}

/*
 * Return an expression for the XOR of the hashes of "count" columns.  It is a balanced tree, so
 * that a wide table does not make it deep.
 */
static char *
columns_hash_sql(const Comparison *comparison, int first, int count)
{
	if (count == 0)
		return "1";
	if (count == 1)
		return column_hash_sql(comparison, first);
	return psprintf("(%s # %s)", columns_hash_sql(comparison, first, count / 2),
					columns_hash_sql(comparison, first + count / 2, count - count / 2));
}

/*
 * Return an expression for a 64-bit hash of the text of a row with these values.  This is the
 * hash that finally decides whether two rows with the same key are equal.
 */
char *
digest_text_hash_sql(DigestMethod method, const char *values)
{
	char *text = psprintf("ROW(%s)::text", values);

	if (method != DIGEST_PORTABLE)
		return psprintf(TEXT_HASH, text, "0");
	return psprintf("('x' || encode(substr(sha256(convert_to(%s, 'UTF8')), 1, 8), 'hex'))"
					"::bit(64)::bigint",
					text);
}

/* Return an expression for a row's hash, under one of the two methods other than DIGEST_C. */
static char *
row_hash_sql(const Comparison *comparison)
{
	if (comparison->method == DIGEST_PORTABLE)
		return digest_text_hash_sql(comparison->method, column_list_sql(comparison->columns));

	/* Hash once more.  Otherwise a sum might not change when two rows exchange a value. */
	return psprintf("hashint4extended(1, %s)",
					columns_hash_sql(comparison, 0, list_length(comparison->columns)));
}

/* Return a query for some values of the table's rows in a range, or of all if that is NULL. */
static char *
select_sql(const char *values, const TableInfo *table, const char *range)
{
	return psprintf("SELECT %s FROM %s%s", values, table_from_sql(table),
					table_where_sql(table, range));
}

/*
 * Return the SQL for the digest of a range of one node's table, in 2^group_bits groups.  "range"
 * is a condition, or NULL for all rows.  Run it in a transaction, as it may use SET LOCAL, and
 * pass its result to digest_add_sums().
 */
char *
digest_sums_sql(const Comparison *comparison, const TableInfo *table, const char *range,
				int group_bits)
{
	if (comparison->mode == COMPARE_COUNT)
		return select_sql("0, 0, count(*)", table, range);
	if (comparison->method == DIGEST_C)
	{
		char *query = select_sql(join_text(native_select_list(comparison), ", "), table, range);

		return psprintf("SELECT tandem.digest_sums(%s, %d)", sql_literal(query), group_bits);
	}

	/* The settings ask for a hash aggregate in memory.  OFFSET 0 has each hash computed once. */
	return psprintf("SET LOCAL work_mem = '32MB'; SET LOCAL enable_sort = off;"
					"SELECT hash & %d, sum(hash), count(*) FROM (%s OFFSET 0) r(hash) GROUP BY 1",
					(1 << group_bits) - 1, select_sql(row_hash_sql(comparison), table, range));
}

/* Parse a decimal integer of any length, modulo 2^64. */
static uint64
parse_modulo_64(const char *text)
{
	uint64 value = 0;

	for (const char *digit = text + (*text == '-'); *digit != '\0'; digit++)
		value = value * 10 + (*digit - '0');
	return *text == '-' ? -value : value;
}

/*
 * Add the sums in a result of digest_sums_sql() to the 2^group_bits elements of "sums", or
 * subtract them if "sign" is -1.  All sums wrap around.  Return the node's count of rows.
 */
int64
digest_add_sums(const Comparison *comparison, const PGresult *result, uint64 *sums, int group_bits,
				int sign)
{
	uint64 ngroups = UINT64CONST(1) << group_bits;
	int64 count = 0;

	if (comparison->method == DIGEST_C && comparison->mode != COMPARE_COUNT)
	{
		Size size;
		uint64 *numbers = hex_to_bytes(PQgetvalue(result, 0, 0), &size);

		if (size != (1 + ngroups) * sizeof(uint64))
			elog(ERROR, "a digest has %zu bytes", size);
		for (uint64 i = 0; i < ngroups; i++)
			sums[i] += sign * pg_ntoh64(numbers[1 + i]);
		return (int64) pg_ntoh64(numbers[0]);
	}

	/* The other queries return (group, sum, count) for each group that has rows. */
	for (int row = 0; row < PQntuples(result); row++)
	{
		uint64 group = hash_group(remote_int(result, row, 0), ngroups);

		sums[group] += sign * parse_modulo_64(PQgetvalue(result, row, 1));
		count += remote_int(result, row, 2);
	}
	return count;
}

/*
 * Return a query for (hash, relation, place) of the rows in a range that are in some hash groups.
 * The last two columns are the row's tableoid and ctid.  "range" may be NULL for all rows.
 */
char *
digest_rows_sql(const Comparison *comparison, const TableInfo *table, const char *range,
				const GroupSet *groups)
{
	char *bitmap = psprintf("decode('%s', 'hex')", hex_text(groups->bits, groups->ngroups / 8));
	char *values;

	if (comparison->method == DIGEST_C)
	{
		values = join_text(lappend(native_select_list(comparison), "tableoid, ctid"), ", ");
		return psprintf("SELECT * FROM tandem.digest_rows(%s, %s)",
						sql_literal(select_sql(values, table, range)), bitmap);
	}
	values = psprintf("%s, tableoid, ctid", row_hash_sql(comparison));
	return psprintf("SELECT * FROM (%s OFFSET 0) r(hash, relation, place)"
					" WHERE get_bit(%s, (hash & " UINT64_FORMAT ")::int) = 1",
					select_sql(values, table, range), bitmap, groups->ngroups - 1);
}

/*
 * Return the "shape" of a comparison: a hash of what gives its candidates' identities their
 * meaning.  That is the key's columns or, without a key, the way in which rows are hashed.  It is
 * stored with the candidates, so that a later repair can tell whether they still apply.
 */
int64
digest_shape(const Comparison *comparison)
{
	char *shape;

	if (comparison->keyed)
		shape = column_list_sql(table_key_columns(comparison->pair->source));
	else if (comparison->method == DIGEST_C)
		shape = psprintf("C %s", join_text(native_select_list(comparison), ", "));
	else
		shape = row_hash_sql(comparison);
	return (int64) hash_bytes_extended((unsigned char *) shape, strlen(shape), 0);
}

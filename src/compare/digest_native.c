/*-------------------------------------------------------------------------
 * digest_native.c
 *	  Hash the rows of a query with XXH3, on a node that has the extension.
 *
 * The query runs through the executor as the calling role, so privileges, row
 * security and snapshots apply as ever.  Values are hashed as they are stored,
 * once decompressed; it is for the caller to pass as text those whose stored form
 * is not the same everywhere.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <math.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "catalog/pg_type.h"
#include "executor/spi.h"
#include "funcapi.h"
#include "port/pg_bswap.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/tuplestore.h"

#include "base/call.h"
#include "base/compat.h"
#include "compare/digest.h"

PG_FUNCTION_INFO_V1(tandem_digest_sums);
PG_FUNCTION_INFO_V1(tandem_digest_rows);

/* A longer value enters its row's image as a hash of its own. */
#define MAX_INLINE_BYTES 256

/* A column's image starts with its length, or one of these. */
#define TAG_NULL (-1)
#define TAG_HASHED (-2)

typedef struct Hasher
{
	DestReceiver receiver;
	MemoryContext scratch;
	int ncolumns;
	int16 *lengths; /* typlen */
	Oid *types;		/* of those that are passed by value; else InvalidOid */
	char *image;

	/* Either the sums ... */
	uint64 count;
	uint64 groups;
	uint64 *sums;

	/* ... or the rows of some groups. */
	GroupSet wanted;
	ReturnSetInfo *result;
} Hasher;

/* Integers of any width hash alike, and so do all NaNs, as they print alike. */
static inline int64
scalar_image(Datum value, int16 length, Oid type)
{
	if ((type == FLOAT8OID && isnan(DatumGetFloat8(value))) || (type == FLOAT4OID && isnan(DatumGetFloat4(value))))
		return -1;
	switch (length)
	{
		case 1:
			return DatumGetUInt8(value);
		case 2:
			return DatumGetInt16(value);
		case 4:
			return DatumGetInt32(value);
		default:
			return DatumGetInt64(value);
	}
}

static inline char *
put_tagged(char *image, int16 tag, const void *bytes, size_t length)
{
	memcpy(image, &tag, sizeof(tag));
	memcpy(image + sizeof(tag), bytes, length);
	return image + sizeof(tag) + length;
}

static inline char *
put_bytes(char *image, const char *bytes, size_t length)
{
	XXH128_hash_t hash;

	if (length <= MAX_INLINE_BYTES)
		return put_tagged(image, (int16) length, bytes, length);
	hash = XXH3_128bits(bytes, length);
	return put_tagged(image, TAG_HASHED, &hash, sizeof(hash));
}

static char *
put_toasted(Hasher *hasher, char *image, Datum value)
{
	MemoryContext caller = MemoryContextSwitchTo(hasher->scratch);
	struct varlena *plain = PG_DETOAST_DATUM_PACKED(value);

	image = put_bytes(image, VARDATA_ANY(plain), VARSIZE_ANY_EXHDR(plain));
	MemoryContextSwitchTo(caller);
	MemoryContextReset(hasher->scratch);
	return image;
}

static inline uint64
hash_row(Hasher *hasher, TupleTableSlot *slot)
{
	char *image = hasher->image;

	slot_getallattrs(slot);
	for (int i = 0; i < hasher->ncolumns; i++)
	{
		Datum value = slot->tts_values[i];
		int16 length = hasher->lengths[i];

		if (slot->tts_isnull[i])
			image = put_tagged(image, TAG_NULL, "", 0);
		else if (hasher->types[i] != InvalidOid)
		{
			int64 scalar = scalar_image(value, length, hasher->types[i]);

			image = put_tagged(image, sizeof(scalar), &scalar, sizeof(scalar));
		}
		else if (length > 0)
			image = put_bytes(image, DatumGetPointer(value), length);
		else if (VARATT_IS_EXTERNAL(DatumGetPointer(value)) || VARATT_IS_COMPRESSED(DatumGetPointer(value)))
			image = put_toasted(hasher, image, value);
		else
			image = put_bytes(image, VARDATA_ANY(DatumGetPointer(value)), VARSIZE_ANY_EXHDR(DatumGetPointer(value)));
	}
	return XXH3_64bits(hasher->image, image - hasher->image);
}

static bool
receive_for_sums(TupleTableSlot *slot, DestReceiver *self)
{
	Hasher *hasher = (Hasher *) self;
	uint64 hash = hash_row(hasher, slot);

	hasher->count++;
	hasher->sums[hash_group(hash, hasher->groups)] += hash;
	return true;
}

static bool
receive_for_rows(TupleTableSlot *slot, DestReceiver *self)
{
	Hasher *hasher = (Hasher *) self;
	uint64 hash = hash_row(hasher, slot);
	int n = hasher->ncolumns;

	if (group_set_has(&hasher->wanted, hash))
		tuplestore_putvalues(hasher->result->setResult, hasher->result->setDesc,
							 (Datum[]) {Int64GetDatum(hash), slot->tts_values[n], slot->tts_values[n + 1]},
							 (bool[]) {false, slot->tts_isnull[n], slot->tts_isnull[n + 1]});
	return true;
}

static void
refuse_query(const char *detail)
{
	ereport(ERROR,
			(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			 errmsg("invalid request for a digest"),
			 errdetail_internal("%s", detail),
			 errhint("This function is for tandem.compare() to call.")));
}

static void
start_receiving(DestReceiver *self, int operation, TupleDesc columns)
{
	Hasher *hasher = (Hasher *) self;
	int n = hasher->result != NULL ? columns->natts - 2 : columns->natts;

	if (hasher->result != NULL &&
		(n < 0 || TupleDescAttr(columns, n)->atttypid != OIDOID || TupleDescAttr(columns, n + 1)->atttypid != TIDOID))
		refuse_query("The query must end with the columns tableoid and ctid.");

	hasher->ncolumns = n;
	hasher->lengths = palloc(n * sizeof(int16));
	hasher->types = palloc(n * sizeof(Oid));
	hasher->image = palloc(n * (sizeof(int16) + MAX_INLINE_BYTES));
	for (int i = 0; i < n; i++)
	{
		Form_pg_attribute column = TupleDescAttr(columns, i);

		if (column->attlen < -1)
			refuse_query("A column is of a pseudo-type.");
		hasher->lengths[i] = column->attlen;
		hasher->types[i] = column->attbyval ? getBaseType(column->atttypid) : InvalidOid;
	}
}

static void
do_nothing(DestReceiver *self)
{
}

static void
run_query(Hasher *hasher, text *query, bool (*receive)(TupleTableSlot *, DestReceiver *))
{
	SPIExecuteOptions options = {.read_only = true, .dest = &hasher->receiver};
	int status;

	hasher->receiver = (DestReceiver) {receive, start_receiving, do_nothing, do_nothing, DestNone};
	hasher->scratch = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem digest", ALLOCSET_DEFAULT_SIZES);

	SPI_connect();
	status = SPI_execute_extended(text_to_cstring(query), &options);
	if (status < 0 || hasher->image == NULL)
		refuse_query("The query must be a SELECT.");
	SPI_finish();
	MemoryContextDelete(hasher->scratch);
}

/* The result is the count and then the sums, each in eight bytes, highest first. */
Datum
tandem_digest_sums(PG_FUNCTION_ARGS)
{
	Hasher hasher = {.groups = UINT64CONST(1) << arg_int(fcinfo, 1, "bits", 0, MAX_GROUP_BITS)};
	Size size = (1 + hasher.groups) * sizeof(uint64);
	uint64 *numbers = palloc0(size);
	bytea *result = palloc(VARHDRSZ + size);

	hasher.sums = numbers + 1;
	run_query(&hasher, PG_GETARG_TEXT_PP(0), receive_for_sums);
	numbers[0] = hasher.count;
	for (uint64 i = 0; i <= hasher.groups; i++)
		numbers[i] = pg_hton64(numbers[i]);
	SET_VARSIZE(result, VARHDRSZ + size);
	memcpy(VARDATA(result), numbers, size);
	PG_RETURN_BYTEA_P(result);
}

Datum
tandem_digest_rows(PG_FUNCTION_ARGS)
{
	bytea *groups = PG_GETARG_BYTEA_PP(1);
	uint64 size = VARSIZE_ANY_EXHDR(groups);
	Hasher hasher = {.wanted = {size * 8, (uint8 *) VARDATA_ANY(groups)}};

	if (size == 0 || (size & (size - 1)) != 0)
		refuse_query("The number of groups must be a power of two.");
	result_begin(fcinfo);
	hasher.result = (ReturnSetInfo *) fcinfo->resultinfo;
	run_query(&hasher, PG_GETARG_TEXT_PP(0), receive_for_rows);
	return (Datum) 0;
}

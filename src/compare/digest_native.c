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

#include "access/tableam.h"
#include "catalog/pg_type.h"
#include "executor/spi.h"
#include "funcapi.h"
#include "port/pg_bswap.h"
#include "tcop/pquery.h"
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

/*
 * Rows are hashed a few at a time.  Reading an image that was only just written
 * stalls the processor, and so does each lone visit to the sums.
 */
#define PENDING_ROWS 64
#define PENDING_BYTES 8192

/* Integers of any width hash alike, and so do all NaNs, as they print alike. */
typedef enum Form
{
	FORM_INT1,
	FORM_INT2,
	FORM_INT4,
	FORM_INT8,
	FORM_FLOAT4,
	FORM_FLOAT8,
	FORM_FIXED,
	FORM_VARIABLE
} Form;

typedef struct Column
{
	Form form;
	int length;
} Column;

typedef struct PendingRow
{
	char *end; /* of its image */
	uint64 hash;
	Oid relation;
	ItemPointerData place;
} PendingRow;

typedef struct Hasher
{
	DestReceiver receiver;
	MemoryContext scratch;
	int ncolumns;
	Column *columns;

	char *images;
	int npending;
	PendingRow pending[PENDING_ROWS];

	/* Either the sums ... */
	uint64 count;
	uint64 groups;
	uint64 *sums;

	/* ... or the rows of some groups. */
	GroupSet wanted;
	ReturnSetInfo *result;
} Hasher;

static void
refuse_query(const char *detail)
{
	ereport(ERROR,
			(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			 errmsg("invalid request for a digest"),
			 errdetail_internal("%s", detail),
			 errhint("This function is for tandem.compare() to call.")));
}

static inline char *
put_tagged(char *image, int16 tag, const void *bytes, size_t length)
{
	memcpy(image, &tag, sizeof(tag));
	memcpy(image + sizeof(tag), bytes, length);
	return image + sizeof(tag) + length;
}

/* Left to inline a memcpy that it knows to be short, GCC picks a slow instruction. */
static void *(*volatile const copy_bytes)(void *, const void *, size_t) = memcpy;

static inline char *
put_bytes(char *image, const char *bytes, size_t length)
{
	XXH128_hash_t hash;

	if (length <= MAX_INLINE_BYTES)
		return (char *) copy_bytes(put_tagged(image, (int16) length, "", 0), bytes, length) + length;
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

static inline char *
put_number(char *image, int64 number)
{
	return put_tagged(image, sizeof(number), &number, sizeof(number));
}

static inline char *
put_value(Hasher *hasher, char *image, const Column *column, Datum value)
{
	switch (column->form)
	{
		case FORM_INT1:
			return put_number(image, DatumGetUInt8(value));
		case FORM_INT2:
			return put_number(image, DatumGetInt16(value));
		case FORM_INT4:
			return put_number(image, DatumGetInt32(value));
		case FORM_INT8:
			return put_number(image, DatumGetInt64(value));
		case FORM_FLOAT4:
			return put_number(image, isnan(DatumGetFloat4(value)) ? -1 : DatumGetInt32(value));
		case FORM_FLOAT8:
			return put_number(image, isnan(DatumGetFloat8(value)) ? -1 : DatumGetInt64(value));
		case FORM_FIXED:
			return put_bytes(image, DatumGetPointer(value), column->length);
		case FORM_VARIABLE:
			break;
	}
	if (VARATT_IS_EXTERNAL(DatumGetPointer(value)) || VARATT_IS_COMPRESSED(DatumGetPointer(value)))
		return put_toasted(hasher, image, value);
	return put_bytes(image, VARDATA_ANY(DatumGetPointer(value)), VARSIZE_ANY_EXHDR(DatumGetPointer(value)));
}

static void
hash_pending(Hasher *hasher)
{
	PendingRow *end = hasher->pending + hasher->npending;
	char *image = hasher->images;

	for (PendingRow *row = hasher->pending; row < end; image = row++->end)
		row->hash = XXH3_64bits(image, row->end - image);
	for (PendingRow *row = hasher->pending; row < end; row++)
	{
		if (hasher->result == NULL)
			hasher->sums[hash_group(row->hash, hasher->groups)] += row->hash;
		else if (group_set_has(&hasher->wanted, row->hash))
			tuplestore_putvalues(hasher->result->setResult, hasher->result->setDesc,
								 (Datum[]) {Int64GetDatum(row->hash), ObjectIdGetDatum(row->relation), PointerGetDatum(&row->place)},
								 (bool[]) {false, false, false});
	}
	hasher->count += hasher->npending;
	hasher->npending = 0;
}

static bool
receive_row(TupleTableSlot *slot, DestReceiver *self)
{
	Hasher *hasher = (Hasher *) self;
	PendingRow *row = &hasher->pending[hasher->npending++];
	char *image = row == hasher->pending ? hasher->images : row[-1].end;
	const Column *columns = hasher->columns;
	const Datum *values = slot->tts_values;
	const bool *nulls = slot->tts_isnull;
	int n = hasher->ncolumns;

	slot_getallattrs(slot);
	for (int i = 0; i < n; i++)
		image = nulls[i] ? put_tagged(image, TAG_NULL, "", 0) : put_value(hasher, image, &columns[i], values[i]);
	row->end = image;
	if (hasher->result != NULL)
	{
		if (nulls[n] || nulls[n + 1])
			refuse_query("A row's tableoid or ctid is null.");
		row->relation = DatumGetObjectId(values[n]);
		row->place = *(ItemPointer) DatumGetPointer(values[n + 1]);
	}
	if (hasher->npending == PENDING_ROWS || image - hasher->images >= PENDING_BYTES)
		hash_pending(hasher);
	return true;
}

static Form
form_of(Form_pg_attribute column)
{
	Oid type = getBaseType(column->atttypid);

	if (column->attlen < -1)
		refuse_query("A column is of a pseudo-type.");
	if (!column->attbyval)
		return column->attlen > 0 ? FORM_FIXED : FORM_VARIABLE;
	switch (column->attlen)
	{
		case 1:
			return FORM_INT1;
		case 2:
			return FORM_INT2;
		case 4:
			return type == FLOAT4OID ? FORM_FLOAT4 : FORM_INT4;
		default:
			return type == FLOAT8OID ? FORM_FLOAT8 : FORM_INT8;
	}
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
	hasher->columns = palloc(n * sizeof(Column));
	hasher->images = palloc(PENDING_BYTES + n * (sizeof(int16) + MAX_INLINE_BYTES));
	for (int i = 0; i < n; i++)
		hasher->columns[i] = (Column) {form_of(TupleDescAttr(columns, i)), TupleDescAttr(columns, i)->attlen};
}

static void
finish_receiving(DestReceiver *self)
{
	hash_pending((Hasher *) self);
}

static void
do_nothing(DestReceiver *self)
{
}

/*
 * Unlike a sequential scan, one of a range of pages would pass a large table
 * through all of shared_buffers, which is slower and evicts everybody's pages.
 * The executor goes on with a scan that it finds begun.
 */
static void
scan_through_ring(Portal portal)
{
	ScanState *scan = (ScanState *) portal->queryDesc->planstate;
	ResourceOwner caller = CurrentResourceOwner;
	Relation table;

	if (!IsA(scan, TidRangeScanState) || scan->ss_currentScanDesc != NULL)
		return;
	table = scan->ss_currentRelation;
	CurrentResourceOwner = portal->resowner;
	scan->ss_currentScanDesc = table->rd_tableam->scan_begin(table, scan->ps.state->es_snapshot, 0, NULL, NULL,
															 SO_TYPE_TIDRANGESCAN | SO_ALLOW_PAGEMODE | SO_ALLOW_STRAT);
	CurrentResourceOwner = caller;
}

static void
run_query(Hasher *hasher, text *query)
{
	SPIParseOpenOptions options = {.cursorOptions = CURSOR_OPT_NO_SCROLL, .read_only = true};
	Portal portal;

	hasher->receiver = (DestReceiver) {receive_row, start_receiving, finish_receiving, do_nothing, DestNone};
	hasher->scratch = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem digest", ALLOCSET_DEFAULT_SIZES);

	SPI_connect();
	portal = SPI_cursor_parse_open(NULL, text_to_cstring(query), &options);
	if (portal->strategy != PORTAL_ONE_SELECT)
		refuse_query("The query must be a SELECT.");
	scan_through_ring(portal);
	(void) PortalRunFetch(portal, FETCH_FORWARD, FETCH_ALL, &hasher->receiver);
	SPI_cursor_close(portal);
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
	run_query(&hasher, PG_GETARG_TEXT_PP(0));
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
	srf_begin(fcinfo);
	hasher.result = (ReturnSetInfo *) fcinfo->resultinfo;
	run_query(&hasher, PG_GETARG_TEXT_PP(0));
	return (Datum) 0;
}

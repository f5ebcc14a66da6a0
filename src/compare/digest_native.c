/*-------------------------------------------------------------------------
 * digest_native.c
 *	  Hash the rows of a query with XXH3, on a node that has the extension.
 *
 * These functions run on the nodes that are compared, called by the queries of digest_sql.c.
 * The query that they are given runs through the executor as the calling role, so privileges, row
 * security and snapshots apply as usual.  A DestReceiver writes each row's values one after
 * another into a buffer.  Those bytes are the row's "image", and its hash is the hash of that.
 *
 * Values are hashed as they are stored, once decompressed.  It is for the caller to pass as text
 * those whose stored form is not the same everywhere.  Two nodes may have different versions of
 * the extension, and a repair looks for stored hashes, so the layout of an image must not change.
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

/* A value that is longer than this goes into the image as a 128-bit hash of its bytes. */
#define MAX_INLINE_BYTES 256

/* In an image, each value starts with an int16 tag: its length in bytes, or one of these. */
#define TAG_NULL (-1)
#define TAG_HASHED (-2)

/*
 * Images are collected until there are this many rows or bytes, and are then hashed together.
 * Reading an image that was only just written would stall the processor, and so would updating
 * the sums for one row at a time.
 */
#define PENDING_ROWS 64
#define PENDING_BYTES 8192

/* How the values of a column are written to an image. */
typedef enum ColumnForm
{
	FORM_INT1,
	FORM_INT2,
	FORM_INT4,
	FORM_INT8,
	FORM_FLOAT4,
	FORM_FLOAT8,
	FORM_FIXED,	  /* of fixed length, passed by reference */
	FORM_VARIABLE /* a varlena */
} ColumnForm;

typedef struct HashedColumn
{
	ColumnForm form;
	int length; /* for FORM_FIXED */
} HashedColumn;

/* A row whose image is written, but not yet hashed. */
typedef struct PendingRow
{
	char *end; /* of its image, which begins where that of the row before it ends */
	uint64 hash;
	Oid tableoid; /* these two are set only for tandem.digest_rows() */
	ItemPointerData ctid;
} PendingRow;

/* The DestReceiver that hashes the rows of a query. */
typedef struct Hasher
{
	DestReceiver receiver; /* must be first */
	MemoryContext detoast_context;
	int ncolumns; /* that are hashed */
	HashedColumn *columns;

	char *images; /* of the pending rows */
	int npending;
	PendingRow pending[PENDING_ROWS];

	/* What tandem.digest_sums() returns. */
	uint64 count;
	uint64 ngroups;
	uint64 *sums;

	/* For tandem.digest_rows(); "result" is NULL for the other function. */
	GroupSet wanted;
	ReturnSetInfo *result;
} Hasher;

/* Reject a call that a compare would not have made.  "detail" says what is wrong with it. */
static void
raise_bad_request(const char *detail)
{
	ereport(ERROR,
			(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			 errmsg("invalid request for a digest"),
			 errdetail_internal("%s", detail),
			 errhint("This function is for tandem.compare() to call.")));
}

/* Write a tag and some bytes.  Like all put_*() functions, return the new end of the image. */
static inline char *
put_tagged(char *image, int16 tag, const void *bytes, size_t length)
{
	memcpy(image, &tag, sizeof(tag));
	memcpy(image + sizeof(tag), bytes, length);
	return image + sizeof(tag) + length;
}

/*
 * This is memcpy(), behind a pointer that the compiler cannot see through.  If GCC may inline a
 * copy that it knows to be short, it picks a slow instruction.
 */
static void *(*volatile const copy_bytes)(void *, const void *, size_t) = memcpy;

/* Write the bytes of a value, or their hash if there are many. */
static inline char *
put_bytes(char *image, const char *bytes, size_t length)
{
	XXH128_hash_t hash;

	if (length <= MAX_INLINE_BYTES)
	{
		image = put_tagged(image, (int16) length, "", 0);
		return (char *) copy_bytes(image, bytes, length) + length;
	}
	hash = XXH3_128bits(bytes, length);
	return put_tagged(image, TAG_HASHED, &hash, sizeof(hash));
}

/* Write a value that is compressed or stored out of line, just as if it were neither. */
static char *
put_toasted(Hasher *hasher, char *image, Datum value)
{
	MemoryContext caller = MemoryContextSwitchTo(hasher->detoast_context);
	struct varlena *plain = PG_DETOAST_DATUM_PACKED(value);

	image = put_bytes(image, VARDATA_ANY(plain), VARSIZE_ANY_EXHDR(plain));
	MemoryContextSwitchTo(caller);
	MemoryContextReset(hasher->detoast_context);
	return image;
}

/* Write a value that is passed by value, always in eight bytes. */
static inline char *
put_number(char *image, int64 number)
{
	return put_tagged(image, sizeof(number), &number, sizeof(number));
}

/*
 * Write a value that is not null.  Integers of any width give the same bytes, and so do all NaNs,
 * because they print alike.
 */
static inline char *
put_value(Hasher *hasher, char *image, const HashedColumn *column, Datum value)
{
	Pointer varlena;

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
	varlena = DatumGetPointer(value);
	if (VARATT_IS_EXTERNAL(varlena) || VARATT_IS_COMPRESSED(varlena))
		return put_toasted(hasher, image, value);
	return put_bytes(image, VARDATA_ANY(varlena), VARSIZE_ANY_EXHDR(varlena));
}

/* Hash the pending rows, and add each to its group's sum, or return it if its group is wanted. */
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
			hasher->sums[hash_group(row->hash, hasher->ngroups)] += row->hash;
		else if (group_set_has(&hasher->wanted, row->hash))
		{
			Datum values[] = {Int64GetDatum(row->hash), ObjectIdGetDatum(row->tableoid),
							  PointerGetDatum(&row->ctid)};
			bool nulls[] = {false, false, false};

			tuplestore_putvalues(hasher->result->setResult, hasher->result->setDesc, values, nulls);
		}
	}
	hasher->count += hasher->npending;
	hasher->npending = 0;
}

/* The receiveSlot callback: write the row's image, and hash the pending rows if enough wait. */
static bool
receive_row(TupleTableSlot *slot, DestReceiver *self)
{
	Hasher *hasher = (Hasher *) self;
	PendingRow *row = &hasher->pending[hasher->npending++];
	char *image = row == hasher->pending ? hasher->images : row[-1].end;
	const HashedColumn *columns = hasher->columns;
	const Datum *values = slot->tts_values;
	const bool *nulls = slot->tts_isnull;
	int n = hasher->ncolumns;

	slot_getallattrs(slot);
	for (int i = 0; i < n; i++)
	{
		if (nulls[i])
			image = put_tagged(image, TAG_NULL, "", 0);
		else
			image = put_value(hasher, image, &columns[i], values[i]);
	}
	row->end = image;
	if (hasher->result != NULL)
	{
		if (nulls[n] || nulls[n + 1])
			raise_bad_request("A row's tableoid or ctid is null.");
		row->tableoid = DatumGetObjectId(values[n]);
		row->ctid = *(ItemPointer) DatumGetPointer(values[n + 1]);
	}
	if (hasher->npending == PENDING_ROWS || image - hasher->images >= PENDING_BYTES)
		hash_pending(hasher);
	return true;
}

/* Decide how a result column is written to an image. */
static ColumnForm
choose_form(Form_pg_attribute column)
{
	Oid type = getBaseType(column->atttypid);

	if (column->attlen < -1)
		raise_bad_request("A column is of a pseudo-type.");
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

/* The rStartup callback: check the query's columns, and prepare for its rows. */
static void
start_receiving(DestReceiver *self, int operation, TupleDesc columns)
{
	Hasher *hasher = (Hasher *) self;
	int n = hasher->result != NULL ? columns->natts - 2 : columns->natts;

	if (hasher->result != NULL &&
		(n < 0 || TupleDescAttr(columns, n)->atttypid != OIDOID ||
		 TupleDescAttr(columns, n + 1)->atttypid != TIDOID))
		raise_bad_request("The query must end with the columns tableoid and ctid.");

	hasher->ncolumns = n;
	hasher->columns = palloc(n * sizeof(HashedColumn));

	/* A row may begin just short of PENDING_BYTES, so leave room for the longest image beyond. */
	hasher->images = palloc(PENDING_BYTES + n * (sizeof(int16) + MAX_INLINE_BYTES));
	for (int i = 0; i < n; i++)
	{
		hasher->columns[i].form = choose_form(TupleDescAttr(columns, i));
		hasher->columns[i].length = TupleDescAttr(columns, i)->attlen;
	}
}

/* The rShutdown callback: hash the rows that are still pending. */
static void
finish_receiving(DestReceiver *self)
{
	hash_pending((Hasher *) self);
}

/* The rDestroy callback.  A Hasher is on its caller's stack, so there is nothing to free. */
static void
destroy_receiver(DestReceiver *self)
{
}

/*
 * If the portal's plan is a TID range scan, have it read through a ring of buffers.
 *
 * A sequential scan does that by itself.  A TID range scan would pass a large table through all
 * of shared_buffers, which is slower and evicts everybody's pages.  So we begin the scan here,
 * with SO_ALLOW_STRAT, and the executor goes on with a scan that it finds already begun.
 */
static void
use_buffer_ring(Portal portal)
{
	ScanState *scan = (ScanState *) portal->queryDesc->planstate;
	ResourceOwner caller = CurrentResourceOwner;
	uint32 flags = SO_TYPE_TIDRANGESCAN | SO_ALLOW_PAGEMODE | SO_ALLOW_STRAT;
	Relation table;

	if (!IsA(scan, TidRangeScanState) || scan->ss_currentScanDesc != NULL)
		return;
	table = scan->ss_currentRelation;
	CurrentResourceOwner = portal->resowner;
	scan->ss_currentScanDesc = table->rd_tableam->scan_begin(table, scan->ps.state->es_snapshot,
															 0, NULL, NULL, flags);
	CurrentResourceOwner = caller;
}

/* Run a SELECT to its end, and pass its rows to the hasher.  Any other statement is refused. */
static void
run_query(Hasher *hasher, text *query)
{
	SPIParseOpenOptions options = {.cursorOptions = CURSOR_OPT_NO_SCROLL, .read_only = true};
	Portal portal;

	hasher->receiver = (DestReceiver) {.receiveSlot = receive_row,
									   .rStartup = start_receiving,
									   .rShutdown = finish_receiving,
									   .rDestroy = destroy_receiver,
									   .mydest = DestNone};
	hasher->detoast_context = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem digest",
													ALLOCSET_DEFAULT_SIZES);

	SPI_connect();
	portal = SPI_cursor_parse_open(NULL, text_to_cstring(query), &options);
	if (portal->strategy != PORTAL_ONE_SELECT)
		raise_bad_request("The query must be a SELECT.");
	use_buffer_ring(portal);
	(void) PortalRunFetch(portal, FETCH_FORWARD, FETCH_ALL, &hasher->receiver);
	SPI_cursor_close(portal);
	SPI_finish();
	MemoryContextDelete(hasher->detoast_context);
}

/*
 * tandem.digest_sums(query, bits): return the digest of a query's rows, in 2^bits hash groups.
 * It is their count and then each group's sum, all as 64-bit numbers in network byte order.
 */
Datum
tandem_digest_sums(PG_FUNCTION_ARGS)
{
	Hasher hasher = {.ngroups = UINT64CONST(1) << arg_int(fcinfo, 1, "bits", 0, MAX_GROUP_BITS)};
	Size size = (1 + hasher.ngroups) * sizeof(uint64);
	uint64 *numbers = palloc0(size);
	bytea *result = palloc(VARHDRSZ + size);

	hasher.sums = numbers + 1;
	run_query(&hasher, PG_GETARG_TEXT_PP(0));
	numbers[0] = hasher.count;
	for (uint64 i = 0; i <= hasher.ngroups; i++)
		numbers[i] = pg_hton64(numbers[i]);
	SET_VARSIZE(result, VARHDRSZ + size);
	memcpy(VARDATA(result), numbers, size);
	PG_RETURN_BYTEA_P(result);
}

/*
 * tandem.digest_rows(query, groups): return the hash, tableoid and ctid of each of a query's rows
 * whose hash group is in the bitmap.  The query's last two columns must be tableoid and ctid, and
 * are not hashed.
 */
Datum
tandem_digest_rows(PG_FUNCTION_ARGS)
{
	bytea *groups = PG_GETARG_BYTEA_PP(1);
	uint64 size = VARSIZE_ANY_EXHDR(groups);
	Hasher hasher = {.wanted = {size * 8, (uint8 *) VARDATA_ANY(groups)}};

	if (size == 0 || (size & (size - 1)) != 0)
		raise_bad_request("The number of groups must be a power of two.");
	srf_begin(fcinfo);
	hasher.result = (ReturnSetInfo *) fcinfo->resultinfo;
	run_query(&hasher, PG_GETARG_TEXT_PP(0));
	return (Datum) 0;
}

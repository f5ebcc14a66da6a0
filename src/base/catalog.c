/*-------------------------------------------------------------------------
 * catalog.c
 *	  Run statements on the extension's catalog.
 *
 * Users have no privileges on the catalog's tables, so statements run as the owner of the
 * schema.  They run under fixed settings, so that nothing that the user has set can change
 * their meaning.  It is for the caller to restrict them to the rows of the calling role.
 *
 * Each statement takes a new snapshot, whatever the isolation level, because jobs commit on
 * their own and a caller must see that.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_collation.h"
#include "catalog/pg_namespace.h"
#include "catalog/pg_type.h"
#include "executor/spi_priv.h"
#include "miscadmin.h"
#include "parser/parse_coerce.h"
#include "utils/builtins.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "base/catalog.h"
#include "base/compat.h"
#include "base/text.h"
#include "base/version.h"

#define MAX_PARAMS 20

struct CatalogRow
{
	int ncolumns;
	char **names;  /* shared by the rows of a result */
	char **values; /* as text; NULL for null */
};

/* An entry of kept_plans.  Plans are kept for the life of the process. */
typedef struct KeptPlan
{
	const char *sql; /* hash key: the statement's address, not its text */
	SPIPlanPtr plan;
} KeptPlan;

static HTAB *kept_plans = NULL;

/* Return the OID of the calling role, as a parameter to compare with an "owner" column. */
char *
catalog_owner(void)
{
	return int_text(GetUserId());
}

/* Return the role that owns the schema "tandem", and with it the catalog. */
static Oid
schema_owner(void)
{
	HeapTuple tuple = SearchSysCache1(NAMESPACENAME, CStringGetDatum("tandem"));
	Oid owner;

	if (!HeapTupleIsValid(tuple))
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_SCHEMA),
				 errmsg("schema \"tandem\" does not exist"),
				 errhint("Run CREATE EXTENSION pg_tandem and commit it.")));
	owner = ((Form_pg_namespace) GETSTRUCT(tuple))->nspowner;
	ReleaseSysCache(tuple);
	return owner;
}

/* This parser hook gives every parameter the type text. */
static Node *
make_text_param(ParseState *state, ParamRef *reference)
{
	Param *param = makeNode(Param);

	param->paramkind = PARAM_EXTERN;
	param->paramid = reference->number;
	param->paramtype = TEXTOID;
	param->paramtypmod = -1;
	param->paramcollid = DEFAULT_COLLATION_OID;
	param->location = reference->location;
	return (Node *) param;
}

/*
 * This parser hook makes a cast of a parameter, as in $1::bigint, call the type's input
 * function.  Otherwise a cast from text that a user has defined would run, as the owner of the
 * schema.
 */
static Node *
coerce_param_by_input(ParseState *state, Param *param, Oid type, int32 typmod, int location)
{
	CoerceViaIO *coercion;

	if (param->paramkind != PARAM_EXTERN || TypeCategory(type) == TYPCATEGORY_STRING)
		return NULL;
	coercion = makeNode(CoerceViaIO);
	coercion->arg = (Expr *) param;
	coercion->resulttype = type;
	coercion->coerceformat = COERCE_EXPLICIT_CAST;
	coercion->location = location;
	return (Node *) coercion;
}

static void
set_parser_hooks(ParseState *state, void *arg)
{
	state->p_paramref_hook = make_text_param;
	state->p_coerce_param_hook = coerce_param_by_input;
}

/* Return the plan for a statement, preparing it on first use.  SPI must be connected. */
static SPIPlanPtr
get_kept_plan(const char *sql, int nparams)
{
	KeptPlan *kept;
	SPIPlanPtr plan;
	static Oid types[MAX_PARAMS];

	if (kept_plans == NULL)
	{
		HASHCTL control = {.keysize = sizeof(char *), .entrysize = sizeof(KeptPlan)};

		kept_plans = hash_create("pg_tandem plans", 32, &control, HASH_ELEM | HASH_BLOBS);
	}
	kept = hash_search(kept_plans, &sql, HASH_FIND, NULL);
	if (kept != NULL)
		return kept->plan;

	for (int i = 0; i < nparams; i++)
		types[i] = TEXTOID;
	plan = SPI_prepare_params(sql, set_parser_hooks, NULL, 0);
	if (plan == NULL || SPI_keepplan(plan) != 0)
		elog(ERROR, "could not prepare \"%s\": %s", sql, SPI_result_code_string(SPI_result));

	/* SPI_execute_snapshot() takes its values as for a plan that was prepared without hooks. */
	plan->nargs = nparams;
	plan->argtypes = types;
	kept = hash_search(kept_plans, &sql, HASH_ENTER, NULL);
	kept->plan = plan;
	return plan;
}

/* Copy the result of the last SPI statement, as text, into the given memory context. */
static CatalogResult *
copy_result(MemoryContext context)
{
	MemoryContext spi = MemoryContextSwitchTo(context);
	CatalogResult *result = palloc0(sizeof(CatalogResult));

	result->processed = SPI_processed;
	if (SPI_tuptable != NULL)
	{
		TupleDesc columns = SPI_tuptable->tupdesc;
		char **names = palloc(columns->natts * sizeof(char *));

		for (int column = 0; column < columns->natts; column++)
			names[column] = SPI_fname(columns, column + 1);
		result->count = SPI_tuptable->numvals;
		for (int i = 0; i < result->count; i++)
		{
			CatalogRow *row = palloc(sizeof(CatalogRow));

			row->ncolumns = columns->natts;
			row->names = names;
			row->values = palloc(columns->natts * sizeof(char *));
			for (int column = 0; column < columns->natts; column++)
				row->values[column] = SPI_getvalue(SPI_tuptable->vals[i], columns, column + 1);
			result->rows = lappend(result->rows, row);
		}
	}
	MemoryContextSwitchTo(spi);
	return result;
}

/* Change a setting until the current GUC nest level ends. */
static void
pin_setting(const char *name, const char *value)
{
	(void) set_config_option(name, value, PGC_USERSET, PGC_S_SESSION, GUC_ACTION_SAVE, true, 0,
							 false);
}

/* Do the work of catalog_query() and catalog_query_any_version(). */
static CatalogResult *
run_query(bool any_version, const char *sql, int nparams, va_list params)
{
	MemoryContext caller = CurrentMemoryContext;
	Datum values[MAX_PARAMS];
	char nulls[MAX_PARAMS];
	Oid role;
	int security;
	int nest_level;
	int status;
	SPIPlanPtr plan;
	Snapshot snapshot;
	CatalogResult *result;

	Assert(nparams <= MAX_PARAMS);
	catalog_begin();
	if (!any_version)
		version_require();

	/* After an error, the abort of the transaction undoes all of this. */
	GetUserIdAndSecContext(&role, &security);
	SetUserIdAndSecContext(schema_owner(), security | SECURITY_LOCAL_USERID_CHANGE);
	nest_level = NewGUCNestLevel();
	pin_setting("search_path", "pg_catalog, pg_temp");
	pin_setting("DateStyle", "ISO");
	pin_setting("IntervalStyle", "postgres");
	pin_setting("extra_float_digits", "3");
	pin_setting("array_nulls", "on");
	pin_setting("standard_conforming_strings", "on");
	pin_setting("quote_all_identifiers", "off");
	pin_setting("jit", "off");

	/* A sequential scan suits an empty table, but its plan would be kept while the table grows. */
	pin_setting("enable_seqscan", "off");
	PushActiveSnapshot(GetTransactionSnapshot());
	SPI_connect();

	for (int i = 0; i < nparams; i++)
	{
		const char *param = va_arg(params, const char *);

		values[i] = param == NULL ? (Datum) 0 : CStringGetTextDatum(param);
		nulls[i] = param == NULL ? 'n' : ' ';
	}

	plan = get_kept_plan(sql, nparams);
	snapshot = RegisterSnapshot(GetLatestSnapshot());
	status = SPI_execute_snapshot(plan, values, nulls, snapshot, InvalidSnapshot, false, true, 0);
	UnregisterSnapshot(snapshot);
	if (status < 0)
		elog(ERROR, "could not run \"%s\": %s", sql, SPI_result_code_string(status));
	result = copy_result(caller);

	SPI_finish();
	PopActiveSnapshot();
	AtEOXact_GUC(true, nest_level);
	SetUserIdAndSecContext(role, security);
	catalog_commit();
	MemoryContextSwitchTo(caller);
	return result;
}

/*
 * Run one statement, and return its result in the current memory context.  Outside a
 * transaction, it gets one of its own.  It raises an error if the extension's version is not
 * the library's.
 *
 * The statement must be a string constant, because its plan is kept and found by its address.
 * The parameters are C strings or NULL, and have the type text, so write $1::bigint for a
 * number.
 */
CatalogResult *
catalog_query(const char *sql, int nparams, ...)
{
	va_list params;
	CatalogResult *result;

	va_start(params, nparams);
	result = run_query(false, sql, nparams, params);
	va_end(params);
	return result;
}

/*
 * Like catalog_query(), but without the check of the version, for what must work before ALTER
 * EXTENSION UPDATE.  The statement may use only the system catalogs and what every released
 * version has.
 */
CatalogResult *
catalog_query_any_version(const char *sql, int nparams, ...)
{
	va_list params;
	CatalogResult *result;

	va_start(params, nparams);
	result = run_query(true, sql, nparams, params);
	va_end(params);
	return result;
}

/* Return the first row of a result, or NULL if it has none. */
const CatalogRow *
catalog_first_row(const CatalogResult *result)
{
	return result->rows != NIL ? linitial(result->rows) : NULL;
}

/*
 * Return the first row of a query for an object that existed a moment ago, or raise an error if
 * there is none.  "what" is the object's kind, such as "job".
 */
const CatalogRow *
catalog_require_row(const CatalogResult *result, const char *what)
{
	if (result->rows == NIL)
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_OBJECT),
				 errmsg("the %s was just removed by another session", what)));
	return linitial(result->rows);
}

/*
 * Return the text of the first column that has this name, or NULL for a null.  It points into
 * the result.  A name that the result lacks is a programming error.
 */
char *
row_text(const CatalogRow *row, const char *column)
{
	for (int i = 0; i < row->ncolumns; i++)
		if (strcmp(row->names[i], column) == 0)
			return row->values[i];
	elog(ERROR, "catalog query has no column \"%s\"", column);
	pg_unreachable();
}

bool
row_is_null(const CatalogRow *row, const char *column)
{
	return row_text(row, column) == NULL;
}

/* Return the elements of a one-dimensional array as strings. */
List *
row_text_list(const CatalogRow *row, const char *column)
{
	return array_parse(row_text(row, column));
}

bool
row_bool(const CatalogRow *row, const char *column)
{
	const char *text = row_text(row, column);

	return text != NULL && *text == 't';
}

int64
row_int64(const CatalogRow *row, const char *column)
{
	return text_to_int(row_text(row, column));
}

Oid
row_oid(const CatalogRow *row, const char *column)
{
	return (Oid) row_int64(row, column);
}

double
row_double(const CatalogRow *row, const char *column)
{
	const char *text = row_text(row, column);

	return text != NULL ? strtod(text, NULL) : 0;
}

XLogRecPtr
row_lsn(const CatalogRow *row, const char *column)
{
	return text_to_lsn(row_text(row, column));
}

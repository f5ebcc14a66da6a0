/*-------------------------------------------------------------------------
 * driver.c
 *	  Run libFuzzer inside a backend, so that the parsers call the real server.
 *
 * AddressSanitizer cannot see the end of a chunk of a memory context, so the
 * linker sends the parsers' allocations here (see tools/fuzz).
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "fmgr.h"
#include "mb/pg_wchar.h"
#include "utils/builtins.h"
#include "utils/memutils.h"
#include "utils/varlena.h"

#include "fuzz.h"

PG_MODULE_MAGIC;

typedef struct Target
{
	const char *name;
	void (*run)(const char *input, int size);
	bool takes_text; /* which the server has verified before a parser sees it */
} Target;

static const Target targets[] = {{"pgoutput", fuzz_pgoutput, false},
								 {"pattern", fuzz_pattern, true},
								 {"placeholders", fuzz_placeholders, true},
								 {"array", fuzz_array, true},
								 {"script", fuzz_script, true}};

static const Target *target;
static MemoryContext input_context;
static List *allocations;

extern int LLVMFuzzerRunDriver(int *argc, char ***argv,
							   int (*callback)(const uint8 *data, size_t size));
extern void *__wrap_palloc(Size size);
extern void *__wrap_palloc0(Size size);
extern char *__wrap_pnstrdup(const char *text, Size length);
extern void __wrap_pfree(void *pointer);

void
fuzz_fail(const char *condition)
{
	fprintf(stderr, "not true: %s\n", condition);
	abort();
}

/* Exactly so many bytes, until the next input. */
void *
fuzz_alloc(Size size)
{
	MemoryContext caller = MemoryContextSwitchTo(input_context);

	require(AllocSizeIsValid(size));
	allocations = lappend(allocations, malloc(size));
	MemoryContextSwitchTo(caller);
	return llast(allocations);
}

void *
__wrap_palloc(Size size)
{
	return fuzz_alloc(size);
}

void *
__wrap_palloc0(Size size)
{
	return memset(fuzz_alloc(size), 0, size);
}

char *
__wrap_pnstrdup(const char *text, Size length)
{
	require(AllocSizeIsValid(length));
	length = strnlen(text, length);
	return memcpy(__wrap_palloc0(length + 1), text, length);
}

void
__wrap_pfree(void *pointer)
{
}

static void
run_target(const uint8 *data, size_t size)
{
	PG_TRY();
	{
		target->run(memcpy(__wrap_palloc0(size + 1), data, size), size);
	}
	PG_CATCH();
	{
		if (geterrcode() == ERRCODE_INTERNAL_ERROR || geterrcode() == ERRCODE_OUT_OF_MEMORY)
		{
			EmitErrorReport();
			abort();
		}
		FlushErrorState();
	}
	PG_END_TRY();
}

static int
try_input(const uint8 *data, size_t size)
{
	ListCell *cell;

	if (target->takes_text && !pg_verifymbstr((const char *) data, size, true))
		return 0;
	MemoryContextSwitchTo(input_context);
	run_target(data, size);
	MemoryContextSwitchTo(TopMemoryContext);
	foreach(cell, allocations)
		free(lfirst(cell));
	allocations = NIL;
	MemoryContextReset(input_context);
	return 0;
}

/* Takes a target's name and libFuzzer's arguments, between commas.  libFuzzer ends the process. */
PG_FUNCTION_INFO_V1(fuzz);
Datum
fuzz(PG_FUNCTION_ARGS)
{
	List *words;
	char **argv;
	int argc;

	if (!SplitDirectoriesString(text_to_cstring(PG_GETARG_TEXT_PP(0)), ',', &words) || words == NIL)
		elog(ERROR, "invalid arguments");
	argv = MemoryContextAllocZero(TopMemoryContext, (list_length(words) + 1) * sizeof(char *));
	for (argc = 0; argc < list_length(words); argc++)
		argv[argc] = list_nth(words, argc);
	for (int i = 0; i < (int) lengthof(targets); i++)
		if (strcmp(targets[i].name, argv[0]) == 0)
			target = &targets[i];
	if (target == NULL)
		elog(ERROR, "there is no target \"%s\"", argv[0]);

	input_context = AllocSetContextCreate(TopMemoryContext, "fuzzer's input",
										  ALLOCSET_DEFAULT_SIZES);
	PG_RETURN_INT32(LLVMFuzzerRunDriver(&argc, &argv, try_input));
}

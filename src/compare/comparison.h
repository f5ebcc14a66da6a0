/*-------------------------------------------------------------------------
 * comparison.h
 *	  How one pair of tables is compared.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_COMPARE_COMPARISON_H
#define TANDEM_COMPARE_COMPARISON_H

#include "compare/compare.h"

/* How rows are hashed, from the fastest way to the slowest.  The job option "digest" names one. */
typedef enum DigestMethod
{
	DIGEST_C,		/* XXH3 over the datums; both nodes have the extension */
	DIGEST_SQL,		/* PostgreSQL's built-in hash functions */
	DIGEST_PORTABLE /* SHA-256 of UTF-8 text, for different encodings or byte orders */
} DigestMethod;

/* What is compared.  The job option "mode" names one. */
typedef enum CompareMode
{
	COMPARE_ROWS, /* every column */
	COMPARE_KEYS, /* which keys exist; a table without a key is compared by whole rows */
	COMPARE_COUNT /* the number of rows */
} CompareMode;

typedef struct Comparison
{
	const TablePair *pair;
	CompareMode mode;
	DigestMethod method;
	bool keyed;	   /* are rows matched by key?  If not, each table is a multiset of rows. */
	List *columns; /* the source's TableColumn for each column that is hashed */
} Comparison;

/* The values of the two options, in the order of the enums. */
extern const char *const digest_method_words[];
extern const char *const compare_mode_words[];

extern CompareMode compare_mode_option(List *options);
extern DigestMethod digest_method_option(List *options);
extern Comparison *comparison_make(const TablePair *pair, List *options);
extern bool comparison_reads_toast(const Comparison *comparison);
extern Slicer *comparison_slicer(const Comparison *comparison, Remote *source, const char *range,
								 int64 range_bytes);

#endif /* TANDEM_COMPARE_COMPARISON_H */

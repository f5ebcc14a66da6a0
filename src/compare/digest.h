/*-------------------------------------------------------------------------
 * digest.h
 *	  Hash rows on the node that holds them.
 *
 * A row's hash has 64 bits, and its lowest bits are the row's group.  Two sets of
 * rows are taken as equal if their counts and their sums by group are.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_DIGEST_H
#define TANDEM_DIGEST_H

#include "node/preflight.h"

/* At least one byte of groups, and few enough for a node to sum in memory. */
#define MIN_GROUP_BITS 3
#define MAX_GROUP_BITS 16

#define hash_group(hash, groups) ((uint64) (hash) & ((groups) -1))

typedef enum DigestMethod
{
	DIGEST_C,		/* XXH3 over the datums; both nodes have the extension */
	DIGEST_SQL,		/* built-in hash functions */
	DIGEST_PORTABLE /* SHA-256 of UTF-8 text, for unlike encodings or byte orders */
} DigestMethod;

typedef enum CompareMode
{
	MODE_ROWS,
	MODE_KEYS,
	MODE_COUNT
} CompareMode;

/* How one pair of tables is compared. */
typedef struct Comparison
{
	const TablePair *pair;
	CompareMode mode;
	DigestMethod method;
	bool keyed;	   /* else the rows are a multiset */
	List *columns; /* the source's TableColumn for each that is hashed */
} Comparison;

/* A set of groups, as a bitmap whose size is a power of two. */
typedef struct GroupSet
{
	uint64 groups;
	uint8 *bits;
} GroupSet;

#define group_set_has(set, hash) \
	((set)->bits[hash_group(hash, (set)->groups) / 8] >> (hash_group(hash, (set)->groups) % 8) & 1)
#define group_set_add(set, hash) \
	((set)->bits[hash_group(hash, (set)->groups) / 8] |= 1 << (hash_group(hash, (set)->groups) % 8))

/* digest_sql.c */
extern const char *const digest_words[];
extern const char *const mode_words[];

extern GroupSet *group_set_make(uint64 groups);
extern DigestMethod digest_choose(Remote *source, Remote *target, DigestMethod best);
extern Comparison *comparison_make(const TablePair *pair, List *options);
extern int64 comparison_shape(const Comparison *comparison);
extern char *digest_text_hash(const Comparison *comparison);
extern char *digest_sums_sql(const Comparison *comparison, const TableInfo *table, const char *range, int bits);
extern int64 digest_add_sums(const Comparison *comparison, const PGresult *result, uint64 *sums, int bits, int sign);
extern char *digest_rows_sql(const Comparison *comparison, const TableInfo *table, const char *range, const GroupSet *set);

#endif /* TANDEM_DIGEST_H */

/*-------------------------------------------------------------------------
 * digest.h
 *	  Hash rows on the node that holds them.
 *
 * A row's hash has 64 bits, of which the lowest few are its hash group.  Two sets of rows are
 * taken as equal if they have the same count and, in each group, the same sum of hashes.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_COMPARE_DIGEST_H
#define TANDEM_COMPARE_DIGEST_H

#include "compare/comparison.h"

/*
 * The limits on how many bits of a hash give its group.  There must be enough groups to fill a
 * byte of a GroupSet, and few enough for a node to keep their sums in memory.
 */
#define MIN_GROUP_BITS 3
#define MAX_GROUP_BITS 16

/* A set of hash groups. */
typedef struct GroupSet
{
	uint64 ngroups; /* how many groups exist; a power of two, and at least 8 */
	uint8 *bits;	/* a bit for each, in the order of get_bit() */
} GroupSet;

/* Return the group of a hash, where "ngroups" is a power of two. */
static inline uint64
hash_group(uint64 hash, uint64 ngroups)
{
	return hash & (ngroups - 1);
}

/* Return a new, empty set. */
static inline GroupSet *
group_set_make(uint64 ngroups)
{
	GroupSet *set = palloc(sizeof(GroupSet));

	*set = (GroupSet) {ngroups, palloc0(ngroups / 8)};
	return set;
}

/* Is the group of this hash in the set? */
static inline bool
group_set_has(const GroupSet *set, uint64 hash)
{
	uint64 group = hash_group(hash, set->ngroups);

	return (set->bits[group / 8] >> (group % 8)) & 1;
}

/* Add the group of this hash to the set.  A group's number will do for a hash. */
static inline void
group_set_add(GroupSet *set, uint64 hash)
{
	uint64 group = hash_group(hash, set->ngroups);

	set->bits[group / 8] |= 1 << (group % 8);
}

/* digest_method.c */
extern DigestMethod digest_choose_method(Remote *source, Remote *target, DigestMethod fastest);

/* digest_sql.c */
extern char *digest_text_hash_sql(DigestMethod method, const char *values);
extern char *digest_sums_sql(const Comparison *comparison, const TableInfo *table,
							 const char *range, int group_bits);
extern int64 digest_add_sums(const Comparison *comparison, const PGresult *result, uint64 *sums,
							 int group_bits, int sign);
extern char *digest_rows_sql(const Comparison *comparison, const TableInfo *table,
							 const char *range, const GroupSet *groups);
extern int64 digest_shape(const Comparison *comparison);

#endif /* TANDEM_COMPARE_DIGEST_H */

/*-------------------------------------------------------------------------
 * pattern.h
 *	  Table patterns, as psql's \dt takes them.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_PATTERN_H
#define TANDEM_PATTERN_H

/* One side of the dot: a plain name, or a regular expression if it has wildcards. */
typedef struct PatternPart
{
	char *literal;
	text *regex;
} PatternPart;

typedef struct Pattern
{
	bool qualified;
	PatternPart schema;
	PatternPart name;
} Pattern;

extern Pattern *pattern_parse(const char *text, bool wildcards);
extern bool pattern_part_matches(const PatternPart *part, const char *name);

#endif /* TANDEM_PATTERN_H */

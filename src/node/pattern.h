/*-------------------------------------------------------------------------
 * pattern.h
 *	  Parse and match table patterns, as psql's \dt takes them.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_PATTERN_H
#define TANDEM_PATTERN_H

/* One side of a pattern's dot.  Exactly one of the fields is set. */
typedef struct PatternPart
{
	char *literal; /* the name, if the part has no wildcards */
	text *regex;   /* otherwise, a regular expression for the whole name */
} PatternPart;

typedef struct Pattern
{
	bool qualified; /* does it have a schema?  If not, that field is unused. */
	PatternPart schema;
	PatternPart name;
} Pattern;

extern Pattern *pattern_parse(const char *text, bool wildcards);
extern bool pattern_part_matches(const PatternPart *part, const char *name);

#endif /* TANDEM_PATTERN_H */

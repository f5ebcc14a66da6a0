/*-------------------------------------------------------------------------
 * fuzz.h
 *	  What the fuzzer's targets share.
 *
 * A target may refuse its input by an error with an SQLSTATE.  Any other way of
 * failing is a finding.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_FUZZ_H
#define TANDEM_FUZZ_H

#define require(condition) ((condition) ? (void) 0 : fuzz_fail(#condition))

extern void fuzz_fail(const char *condition) __attribute__((noreturn));
extern void *fuzz_alloc(Size size);

/* The input has a terminator after "size" bytes. */
extern void fuzz_pgoutput(const char *input, int size);
extern void fuzz_pattern(const char *input, int size);
extern void fuzz_placeholders(const char *input, int size);
extern void fuzz_array(const char *input, int size);
extern void fuzz_script(const char *input, int size);

#endif /* TANDEM_FUZZ_H */

/*-------------------------------------------------------------------------
 * redact.h
 *	  Make a statement safe to log, by taking out its constants.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_BASE_REDACT_H
#define TANDEM_BASE_REDACT_H

/* sql_redact() looks at no more than this many bytes of a statement. */
#define REDACT_MAX_BYTES 1000

extern char *sql_redact(const char *sql);

#endif /* TANDEM_BASE_REDACT_H */

/*-------------------------------------------------------------------------
 * logging.h
 *	  Report errors that were caught, in the server log and in the extension's views.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_BASE_LOGGING_H
#define TANDEM_BASE_LOGGING_H

extern void log_caught_error(const ErrorData *error, const char *format, ...)
	pg_attribute_printf(2, 3);
extern void log_recurring_error(const ErrorData *error, const char *subject);
extern char *error_sentence(const char *message, const char *detail, const char *hint);

#endif /* TANDEM_BASE_LOGGING_H */

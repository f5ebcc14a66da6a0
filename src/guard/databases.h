/*-------------------------------------------------------------------------
 * databases.h
 *	  Refuse to drop a database that has streams.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_DATABASES_H
#define TANDEM_DATABASES_H

/* For _PG_init(). */
extern void databases_install_guard(void);

#endif /* TANDEM_DATABASES_H */

/*-------------------------------------------------------------------------
 * settings.h
 *	  The extension's configuration parameters.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_SETTINGS_H
#define TANDEM_SETTINGS_H

/* The most workers that a plan or a job may be asked to use. */
#define MAX_WORKERS 1024

/* The values of tandem.workers and tandem.bindir. */
extern int tandem_workers;
extern char *tandem_bindir;

extern void settings_define(void);

#endif /* TANDEM_SETTINGS_H */

/*-------------------------------------------------------------------------
 * version.h
 *	  Check that the library and the extension's SQL objects are of one version.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_VERSION_H
#define TANDEM_VERSION_H

/* The control file's default_version. */
#define TANDEM_VERSION "0.2"

extern bool version_is_current(void);
extern void version_require(void);
extern void version_wait_for_update(void);

/*
 * What outlives a process carries a format number: a job in its options, and a
 * destination on its target.  A record without one is of version 0.1.
 */
#define FORMAT_OF_0_1 1

extern void version_require_format(int64 found, int supported, const char *what);

#endif /* TANDEM_VERSION_H */

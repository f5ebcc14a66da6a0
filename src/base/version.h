/*-------------------------------------------------------------------------
 * version.h
 *	  Check that the library and the extension's SQL objects are of one version.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_VERSION_H
#define TANDEM_VERSION_H

/* This must equal the control file's default_version. */
#define TANDEM_VERSION "0.2"

extern bool version_is_current(void);
extern void version_require(void);
extern void version_wait_for_update(void);

/*
 * Records that outlive a process carry a format number: a job in its options, and a destination
 * on its target.  A record that has none was written by version 0.1, and has this format.
 */
#define FORMAT_OF_0_1 1

extern void version_require_format(int64 found, int supported, const char *what);

#endif /* TANDEM_VERSION_H */

/*-------------------------------------------------------------------------
 * guard.h
 *	  Keep DDL from leaving replication slots or the extension's rows behind.
 *
 *	drops.c		  an event trigger for DROP EXTENSION, DROP OWNED, DROP SERVER and renames
 *	databases.c	  a utility hook for DROP DATABASE
 *	owners.c	  dependencies that hold up DROP ROLE while the role owns rows
 *	catalog.c	  the statements that these need
 *
 * No other folder uses this one.  _PG_init() installs the two functions below.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_GUARD_H
#define TANDEM_GUARD_H

/* databases.c */
extern void guard_install_drop_database_hook(void);

/* owners.c */
extern void guard_restore_owner_dependencies(void);

#endif /* TANDEM_GUARD_H */

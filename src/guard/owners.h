/*-------------------------------------------------------------------------
 * owners.h
 *	  Keep the extension's rows from outliving the roles that own them.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_OWNERS_H
#define TANDEM_OWNERS_H

/* For DROP OWNED: delete the role's rows, or raise an error if it has anything at work. */
extern void owner_release(Oid role);

/* pg_upgrade keeps the rows but not the dependencies.  This makes any that are missing. */
extern void owners_restore(void);

#endif /* TANDEM_OWNERS_H */

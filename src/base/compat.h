/*-------------------------------------------------------------------------
 * compat.h
 *	  Hide the differences between the supported PostgreSQL versions, 14 to 18.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_COMPAT_H
#define TANDEM_COMPAT_H

#include "access/htup_details.h"
#include "catalog/pg_foreign_server.h"
#include "utils/acl.h"
#include "utils/guc.h"

#if PG_VERSION_NUM < 140000
#error "pg_tandem needs PostgreSQL 14 or later"
#endif

/* PostgreSQL 15 renamed this. */
#if PG_VERSION_NUM < 150000
#define MarkGUCPrefixReserved(prefix) EmitWarningsOnPlaceholders(prefix)
#endif

/* Create a WaitEventSet that lasts until it is freed, whatever becomes of the transaction. */
#if PG_VERSION_NUM >= 170000
#define CreateSessionWaitEventSet(size) CreateWaitEventSet(NULL, size)
#else
#define CreateSessionWaitEventSet(size) CreateWaitEventSet(TopMemoryContext, size)
#endif

/* PostgreSQL 16 moved the varlena macros to their own header, and merged the privilege checks. */
#if PG_VERSION_NUM >= 160000
#include "varatt.h"
#define pg_foreign_server_aclcheck(server, role, mode) \
	object_aclcheck(ForeignServerRelationId, server, role, mode)
#define pg_foreign_server_ownercheck(server, role) \
	object_ownercheck(ForeignServerRelationId, server, role)
#endif

#endif /* TANDEM_COMPAT_H */

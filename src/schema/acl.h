/*-------------------------------------------------------------------------
 * acl.h
 *	  Access control lists, in a form that can be compared between nodes.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_SCHEMA_ACL_H
#define TANDEM_SCHEMA_ACL_H

#include "schema/diff.h"

/*
 * An item of an ACL.  A role is NULL if it is the object's owner, so that another owner makes no
 * difference to the list.  PUBLIC is an empty string.
 */
typedef struct Grant
{
	const char *grantee;
	const char *grantor;
	uint32 privileges;
	uint32 options; /* the privileges that the grantee may pass on */
} Grant;

/* The lists hold Grant. */
extern List *acl_parse(const SchemaDiff *diff, const SchemaObject *object, const char *acl,
					   const char *owner);
extern const char *acl_owner(const SchemaObject *object);
extern List *acl_of(const SchemaDiff *diff, const SchemaObject *object, Property property);
extern bool acl_texts_equal(const SchemaObject *a, const SchemaObject *b);
extern Grant *acl_find(List *acl, const Grant *like);
extern List *acl_add(List *acl, const Grant *grant);
extern List *acl_subtract(List *acl, List *other);
extern char *grant_role_sql(const char *role, const char *owner);
extern char *privileges_sql(uint32 privileges, const char *column);

#endif /* TANDEM_SCHEMA_ACL_H */

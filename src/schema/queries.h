/*-------------------------------------------------------------------------
 * queries.h
 *	  The queries that read objects from a node's system catalogs.
 *
 * A query returns a row for each object.  Its columns are known by their names, and any but "oid"
 * may be left out:
 *
 *	  catalog, oid, subid                    its address
 *	  parent_catalog, parent, parent_subid   its parent's; it is skipped if that was not read
 *	  keyword, schema, name, arguments,
 *	  position, version                      see struct SchemaObject
 *	  origins                                an array of OIDs in its own catalog
 *
 * Every other column is a property, named as in property_info.  The queries run on 12 to 18 alike,
 * under quote_all_identifiers.  The main row of each is called "x".
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_SCHEMA_QUERIES_H
#define TANDEM_SCHEMA_QUERIES_H

#include "node/dialect.h"
#include "schema/object.h"

typedef struct ObjectQuery
{
	SchemaKind kind;
	Oid catalog; /* these three count unless the query has such a column */
	Oid parent_catalog;
	const char *keyword;

	/*
	 * Does printing a row keep relations locked until the transaction ends?  If so, "sql" must end
	 * with a WHERE clause, to which more can be added.
	 */
	bool keeps_locks;
	const char *sql;
} ObjectQuery;

/* These are run in this order, so that parents come first.  Each ends with a NULL "sql". */
extern const ObjectQuery type_queries[];
extern const ObjectQuery other_queries[];
extern const ObjectQuery relation_queries[];

/* This setting has the OIDs of the relations that are locked, and of all that depends on them. */
#define LOCKED_SETTING "pg_tandem_script.locked"

/*
 * The SQL that a function prints for the object with an OID, or an empty string if that would wait
 * for a lock.  The functions ignore the snapshot, so it is also empty if the object is gone.
 */
#define PRINTED(oid, call)                                                              \
	"coalesce(CASE WHEN " oid " NOT IN (SELECT unnest(current_setting('" LOCKED_SETTING \
	"')::oid[])) THEN " call " END, '')"

/*
 * This follows the OID of a relation.  If only a subset is read, read.c replaces it by a condition
 * that holds for those relations and for zero.
 */
#define IS_IN_SUBSET " IS NOT NULL /* subset */"

#define IS_USER_SCHEMA "nspname !~ '^(pg_|(information_schema|tandem_meta|tandem_dropped)$)'"

/* This follows "FROM catalog x", and keeps the rows that are in users' schemas. */
#define JOIN_SCHEMA(column) " JOIN pg_namespace n ON n.oid = " column " AND " IS_USER_SCHEMA

/* A condition on "x": was it created by itself, and not by an extension or for another object? */
#define IS_STANDALONE(catalog)                                                          \
	"x.oid NOT IN (SELECT objid FROM pg_depend WHERE classid = '" catalog "'::regclass" \
	" AND deptype IN ('e', 'i'))"

/* A condition on "x": is it no extension's? */
#define IS_NO_MEMBER(catalog)                                                           \
	"x.oid NOT IN (SELECT objid FROM pg_depend WHERE classid = '" catalog "'::regclass" \
	" AND deptype = 'e')"

#define OWNER_COLUMN(owner) "pg_get_userbyid(" owner ") AS owner"

/* "type" is the letter by which acldefault() knows the kind of object. */
#define OWNER_AND_ACL_COLUMNS(owner, acl, type)                      \
	OWNER_COLUMN(owner)                                              \
	", coalesce(" acl ", acldefault('" type "', " owner ")) AS acl," \
	" acldefault('" type "', " owner ") AS initial_acl"

/* The column "version", from values that do not change when something is renamed. */
#define VERSION_COLUMN(values) "hashtextextended(concat_ws(' ', " values "), 0) AS version"

/* The qualified name of an object, or null.  "prefix" is that of the catalog's column names. */
#define NAME_OF(catalog, prefix, oid)                                                              \
	"(SELECT format('%s.%I', o." prefix "namespace::regnamespace, o." prefix "name) FROM " catalog \
	" o WHERE o.oid = " oid ")"
#define FUNCTION_NAME(oid) NAME_OF("pg_proc", "pro", oid)

/* An operator in the syntax OPERATOR(schema.name), or null. */
#define OPERATOR_NAME(oid)                                                       \
	"(SELECT format('OPERATOR(%s.%s)', o.oprnamespace::regnamespace, o.oprname)" \
	" FROM pg_operator o WHERE o.oid = " oid ")"

/* The property "enabled", from a column such as tgenabled. */
#define ENABLED_COLUMN(column)                                               \
	"CASE " column " WHEN 'D' THEN 'DISABLE' WHEN 'R' THEN 'ENABLE REPLICA'" \
	" WHEN 'A' THEN 'ENABLE ALWAYS' END AS enabled"

#endif /* TANDEM_SCHEMA_QUERIES_H */

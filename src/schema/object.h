/*-------------------------------------------------------------------------
 * object.h
 *	  The objects of a node's schema, and their properties.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_SCHEMA_OBJECT_H
#define TANDEM_SCHEMA_OBJECT_H

#include "catalog/objectaddress.h"

#include "schema/schema.h"

/*
 * Objects of one kind are compared and repaired alike.  An object's keyword tells more.  The values
 * are stored by past.c, so a new kind goes at the end.
 */
typedef enum SchemaKind
{
	KIND_SCHEMA,
	KIND_EXTENSION,
	KIND_MEMBER, /* stands for the privileges on an extension's object, if those were changed */
	KIND_ENUM,
	KIND_ENUM_LABEL,
	KIND_DOMAIN,
	KIND_COMPOSITE,
	KIND_TYPE, /* a range, base or shell type */
	KIND_ROUTINE,
	KIND_OTHER, /* a collation, cast, operator, foreign server or the like */
	KIND_TABLE, /* plain, partitioned or foreign */
	KIND_VIEW,	/* plain or materialized */
	KIND_COLUMN,
	KIND_ATTRIBUTE, /* a column of a view or of a composite type */
	KIND_SEQUENCE,	/* a part of its column if that is an identity column */
	KIND_DEFAULT,	/* a part of a column or a domain */
	KIND_CONSTRAINT,
	KIND_INDEX, /* a part of its constraint, if it has one */
	KIND_STATISTICS,
	KIND_TRIGGER,
	KIND_RULE,
	KIND_POLICY,
	KIND_EVENT_TRIGGER,
	KIND_SECURITY_LABEL,
	KIND_DEFAULT_PRIVILEGES
} SchemaKind;

/*
 * A property has a text, or is absent.  One that is only true or false has the text "t" if it is
 * true.  The order is that in which they are shown.
 */
typedef enum Property
{
	/* These have no text.  They are only bits of SchemaObject.differing. */
	PROP_NAME,	  /* the name or the schema */
	PROP_ORIGINS, /* what it inherits from */
	PROP_OWNED_BY,
	PROP_PARTS,	  /* the labels of an enum, or the attributes of a composite type */
	PROP_DEFAULT, /* the part of KIND_DEFAULT */
	PROP_COLUMN_ORDER,
	PROP_BEHIND,

	/* These are compared. */
	PROP_UNIQUE,
	PROP_TYPE,
	PROP_COLLATION,
	PROP_DEFINITION,
	PROP_CLAUSES, /* an array of further clauses, each for an ALTER statement */
	PROP_USING,
	PROP_WITH_CHECK,
	PROP_GENERATED,
	PROP_GENERATION, /* STORED or VIRTUAL */
	PROP_IDENTITY,
	PROP_NOT_NULL_NAME,
	PROP_NOT_NULL,
	PROP_INVALID,
	PROP_ALSO_LOCAL, /* was an inherited column or check also declared for its own table? */
	PROP_BOUND,
	PROP_PARTITION_KEY,
	PROP_OF_TYPE,
	PROP_UNLOGGED,
	PROP_ACCESS_METHOD,
	PROP_OPTIONS, /* these two are arrays of "name=value" */
	PROP_FDW_OPTIONS,
	PROP_ROW_SECURITY,
	PROP_FORCE_ROW_SECURITY,
	PROP_REPLICA_IDENTITY,
	PROP_IS_REPLICA_IDENTITY,
	PROP_CLUSTERED,
	PROP_ENABLED, /* absent if it fires as a new trigger does */
	PROP_STATISTICS,
	PROP_STORAGE,
	PROP_COMPRESSION,
	PROP_EXTENSION_SCHEMA,
	PROP_EXTENSION_VERSION,
	PROP_OWNER,
	PROP_COMMENT,

	/* These are not, or not in that way. */
	PROP_ACL,
	PROP_INITIAL_ACL,	  /* what a new object of the same owner has */
	PROP_INITIAL_OWNER,	  /* does a schema have the owner that initdb gives to "public"? */
	PROP_DEFAULT_VERSION, /* of an extension, on its node */
	PROP_DEFAULT_COMMENT, /* likewise */
	PROP_PLAIN_TYPE,	  /* a column's type without domains and modifiers */
	PROP_TYPE_CATEGORY,
	PROP_TYPE_STORAGE,		/* the storage of a column's type, if the column has another */
	PROP_INHERITED,			/* has a column or a check come from a parent table? */
	PROP_NOT_NULL_IS_LOCAL, /* from 18 on, was a column's NOT NULL declared for its own table? */
	PROP_CONSTRAINT_TYPE,
	PROP_SIGNATURE, /* what CREATE OR REPLACE cannot change in a routine */
	PROP_POPULATED,
	PROP_MANUAL,   /* is the definition only a description, from which we cannot create it? */
	PROP_OWN_NAME, /* the qualified name of a sequence, which no mapping changes */
	PROP_MAY_READ_POSITION,
	PROP_HAS_NO_POSITION, /* is it an unlogged sequence on a standby? */
	PROP_LAST_VALUE,
	PROP_IS_CALLED,
	PROP_MISSING_VALUE, /* what a column has in the rows that were there before it */

	NUM_PROPERTIES
} Property;

#define FIRST_COMPARED_PROPERTY PROP_UNIQUE
#define LAST_COMPARED_PROPERTY PROP_COMMENT
#define PROPERTY_BIT(property) (UINT64CONST(1) << (property))

typedef enum PropertyForm
{
	FORM_TEXT, /* compared byte by byte */
	FORM_SQL,  /* printed SQL, which may have the names of other objects */
	FORM_SET,  /* an array whose order does not matter */
	FORM_FLAG
} PropertyForm;

/* How a property is read and shown.  For many, what is shown is also a clause of ALTER. */
typedef struct PropertyInfo
{
	const char *column; /* its name in the results of the queries */
	PropertyForm form;
	const char *prefix; /* these two are put around the text, unless they are NULL */
	const char *suffix;
	const char *absent; /* says that it is absent, or is NULL */
} PropertyInfo;

extern const PropertyInfo property_info[NUM_PROPERTIES];

/* Most objects have few properties, so only those that are present are stored. */
typedef struct Properties
{
	int count;
	struct PropertyValue *values;
} Properties;

/* An object of one node.  The lists hold objects of the same node. */
typedef struct SchemaObject
{
	SchemaKind kind;
	ObjectAddress address;
	const char *keyword; /* as in DROP, such as "MATERIALIZED VIEW" */

	/* Each of these may be NULL.  The first two are not quoted. */
	const char *schema;
	const char *name;
	const char *arguments; /* the SQL that follows the name, such as a routine's argument types */

	int position; /* among its parent's columns, attributes or labels, from 1 */

	/*
	 * Changes if its properties of FORM_SQL are altered, but not if they are only printed
	 * differently because something was renamed.  Zero if we cannot tell.
	 */
	int64 version;

	Properties properties;
	bool unreadable; /* was a relation locked or dropped, so that its SQL could not be printed? */
	bool in_partition_key;
	bool published; /* does a publication name the table or the column? */

	struct SchemaObject *parent;
	List *parts; /* by kind, and then by position or name */
	List *origins;
	List *heirs;
	List *dependencies; /* what it needs, apart from its parent and its origins */
	List *dependents;

	/* The outcome of the comparison.  "ignored" and "differing" are the same in both of a pair. */
	struct SchemaObject *match;
	bool is_source;
	bool ignored;
	bool optional;
	uint64 differing;

	/* These are for the source's objects; see implied.c. */
	struct TableRouting *routing; /* of a table, if the target is routed */
	char *routed_name;			  /* the name by which the routing knows such a table */
	bool mapped;				  /* is it a table that a mapping gives another name? */
	bool withheld;				  /* is it a table that is ignored only because it is withheld? */
	bool keeps_owner;			  /* is the owner of its match as good as its own? */

	/* These are for a comparison with a past; see carry.h. */
	struct SchemaObject *past;	  /* its remembered self; for one of the past, the target's */
	struct SchemaObject *seen;	  /* what is to be remembered of it now */
	ObjectAddress target_address; /* for one of the past, where the target had it, if we know */
	uint64 changed;				  /* the properties that are not as remembered */
	uint64 owed;
	bool pending;
	bool postponed;
	bool held;
	bool discards_values;	   /* may a table lose its rows, or a converted column its values? */
	const char *initial_value; /* what a new column is to have in the rows that are there */
	bool starts_null;		   /* is that null, whatever the default of its domain? */

	struct Work *work; /* see plan.h */
} SchemaObject;

/* An entry of NodeSchema.by_address. */
typedef struct AddressEntry
{
	ObjectAddress address;
	SchemaObject *object;
} AddressEntry;

/* All that was read from one node. */
typedef struct NodeSchema
{
	Remote *remote;
	List *objects; /* every object, each after its parent */
	struct HTAB *by_address;

	/* The session that did the reading */
	char *user;
	bool is_superuser;
	bool may_create_temporary;
} NodeSchema;

/* Properties */
extern const char *property_get(const Properties *properties, Property property);
extern void property_set(Properties *properties, Property property, const char *text);
extern Properties properties_copy(const Properties *properties);
extern char *property_clause(Property property, const char *text);
extern char *option_list_sql(List *options, bool is_fdw);
extern bool texts_equal(const char *a, const char *b);

static inline const char *
object_get(const SchemaObject *object, Property property)
{
	return property_get(&object->properties, property);
}

static inline bool
object_has(const SchemaObject *object, Property property)
{
	return object_get(object, property) != NULL;
}

static inline bool
object_differs(const SchemaObject *object, Property property)
{
	return (object->differing & PROPERTY_BIT(property)) != 0;
}

/* Kinds */
extern bool object_is(const SchemaObject *object, const char *keyword);
extern bool object_is_constraint(const SchemaObject *object, char type);
extern bool object_is_type(const SchemaObject *object);
extern bool object_is_implicit(const SchemaObject *object);
extern bool object_is_only_privileges(const SchemaObject *object);
extern bool table_is_partitioned(const SchemaObject *table);
extern bool table_holds_rows(const SchemaObject *table);

/* Relatives */
extern SchemaObject *object_find(const NodeSchema *node, Oid catalog, Oid oid, int subid);
extern SchemaObject *object_root(const SchemaObject *object);
extern List *object_parts(const SchemaObject *object, SchemaKind kind);
extern SchemaObject *object_part(const SchemaObject *object, SchemaKind kind);
extern SchemaObject *sequence_owning_column(const SchemaObject *sequence);
extern SchemaObject *column_owned_sequence(const SchemaObject *column);

/* Names */
extern char *object_sql(const SchemaObject *object);
extern char *object_designation(const SchemaObject *object);
extern char *object_type_word(const SchemaObject *object);
extern char *object_label(const SchemaObject *object);
extern int object_name_cmp(const ListCell *a, const ListCell *b);

#endif /* TANDEM_SCHEMA_OBJECT_H */

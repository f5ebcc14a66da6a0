/*-------------------------------------------------------------------------
 * published_catalog.c
 *	  Notice a publication that includes the extension's catalog.
 *
 * FOR ALL TABLES includes it, and so does FOR TABLES IN SCHEMA tandem.  A subscriber does not
 * have those tables, and would stop for good at our first write to them.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/catalog.h"
#include "base/published_catalog.h"

/* Return the name of a publication that includes one of the catalog's tables, or NULL. */
char *
catalog_publication(void)
{
	CatalogResult *result = catalog_query_any_version(
		"SELECT pubname FROM pg_publication WHERE puballtables"
#if PG_VERSION_NUM >= 150000
		" OR oid IN (SELECT pnpubid FROM pg_publication_namespace"
		"  WHERE pnnspid = 'tandem'::regnamespace)"
#endif
		" OR oid IN (SELECT prpubid FROM pg_publication_rel WHERE prrelid = ANY (ARRAY("
		"  SELECT unnest(extconfig) FROM pg_extension WHERE extname = 'pg_tandem'"
		"  UNION ALL SELECT to_regclass('tandem.routed_relation')::oid)))"
		" ORDER BY 1 LIMIT 1",
		0);
	const CatalogRow *row = catalog_first_row(result);

	return row != NULL ? row_text(row, "pubname") : NULL;
}

/*
 * Raise an error if the catalog is published.  Calls that would write to it call this first.
 * Dropping a stream does not, as that must stay possible.
 */
void
catalog_refuse_published(void)
{
	char *publication = catalog_publication();

	if (publication != NULL)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("publication \"%s\" includes the tables of pg_tandem", publication),
				 errdetail("Writing to them would stop its subscribers."),
				 errhint(PUBLISHED_CATALOG_HINT)));
}

/*-------------------------------------------------------------------------
 * published_catalog.c
 *	  Notice a publication that has the extension's own tables.
 *
 * FOR ALL TABLES takes them in, and so does FOR TABLES IN SCHEMA tandem.  A
 * subscriber does not have them, and stops for good at our first write.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/published_catalog.h"
#include "base/catalog.h"
#include "base/version.h"

/* Return the name of a publication that has one of our tables, or NULL. */
char *
catalog_publication(void)
{
	CatalogResult *rows = catalog_query_any_version(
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

	return rows->count > 0 ? rows->values[0][0] : NULL;
}

/* A call that would write to our tables calls this first.  Dropping a stream does not. */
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

/*-------------------------------------------------------------------------
 * published_catalog.h
 *	  Notice a publication that includes the extension's catalog.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_BASE_PUBLISHED_CATALOG_H
#define TANDEM_BASE_PUBLISHED_CATALOG_H

#define PUBLISHED_CATALOG_HINT                                                          \
	"Have the publication list its tables or schemas, or install pg_tandem in another " \
	"database of this server and add this one as a node."

extern char *catalog_publication(void);
extern void catalog_refuse_published(void);

#endif /* TANDEM_BASE_PUBLISHED_CATALOG_H */

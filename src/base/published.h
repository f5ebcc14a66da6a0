/*-------------------------------------------------------------------------
 * published.h
 *	  Notice a publication that has the extension's own tables.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_PUBLISHED_H
#define TANDEM_PUBLISHED_H

#define PUBLISHED_STORE_HINT                                                            \
	"Have the publication list its tables or schemas, or install pg_tandem in another " \
	"database of this server and add this one as a node."

extern char *store_publication(void);
extern void store_refuse_published(void);

#endif /* TANDEM_PUBLISHED_H */

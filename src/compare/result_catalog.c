/*-------------------------------------------------------------------------
 * result_catalog.c
 *	  Read the outcome of a compare: its verdict, its summary and the rows of its report.
 *
 * The verdict itself is worked out in one place, the view tandem.comparisons in compare.sql.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/catalog.h"
#include "base/text.h"
#include "compare/compare.h"

/*
 * Return the verdict of a compare that was meant to cover "ntables" tables.  If it selected
 * fewer on the source, it does not count as equal.  It is an error if the job has been removed.
 */
CompareVerdict
compare_get_verdict(int64 job_id, int ntables)
{
	CatalogResult *result = catalog_query(
		"SELECT coalesce(equal AND (j.options ->> '" OPTION_SELECTED_TABLES "')::int >= $2::int,"
		"   false) AS all_equal,"
		"  equal IS FALSE AS differs,"
		"  CASE WHEN c.state <> 'done'"
		"  THEN format('Compare job %s ended as \"%s\"%s.', job_id, c.state, ': ' || j.error)"
		"  ELSE format('Compare job %s found %s rows missing, %s extra and %s changed"
		" in %s of %s tables%s.', job_id, missing, extra, changed, differing, $2, '; ' || failure)"
		"  END AS description"
		" FROM tandem.comparisons c JOIN tandem.job j USING (job_id), LATERAL ("
		"  SELECT count(*) FILTER (WHERE t.missing + t.extra + t.changed > 0), min(t.error)"
		"  FROM tandem.job_table t WHERE t.job_id = c.job_id) t(differing, failure)"
		" WHERE job_id = $1::bigint",
		2, int_text(job_id), int_text(ntables));
	const CatalogRow *row = catalog_require_row(result, "job");

	return (CompareVerdict) {.equal = row_bool(row, "all_equal"),
							 .differs = row_bool(row, "differs"),
							 .description = row_text(row, "description")};
}

/* Return the names of the tables in which a compare found rows that only the target has. */
List *
compare_tables_with_extra_rows(int64 job_id)
{
	CatalogResult *result = catalog_query("SELECT ARRAY(SELECT table_name FROM tandem.job_table"
										  " WHERE job_id = $1::bigint AND extra > 0) AS names",
										  1, int_text(job_id));

	return row_text_list(catalog_first_row(result), "names");
}

/* Return the names of the tables that a compare could not compare. */
List *
compare_failed_tables(int64 job_id)
{
	CatalogResult *result = catalog_query(
		"SELECT ARRAY(SELECT table_name FROM tandem.job_table"
		" WHERE job_id = $1::bigint AND error IS NOT NULL) AS names",
		1, int_text(job_id));

	return row_text_list(catalog_first_row(result), "names");
}

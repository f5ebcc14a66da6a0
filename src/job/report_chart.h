/*-------------------------------------------------------------------------
 * report_chart.h
 *	  The charts of a job's report.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_REPORT_CHART_H
#define TANDEM_REPORT_CHART_H

#include "lib/stringinfo.h"

extern void report_add_charts(StringInfo page, const char *job_id, double elapsed);

#endif /* TANDEM_REPORT_CHART_H */

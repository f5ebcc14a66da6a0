/*-------------------------------------------------------------------------
 * repair.h
 *	  Carry out a repair of definitions, or write its script.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_SCHEMA_REPAIR_H
#define TANDEM_SCHEMA_REPAIR_H

#include "node/preflight.h"
#include "schema/schema.h"

typedef struct SchemaRepair
{
	Preflight nodes; /* only the connections and the findings are used */
	SchemaOptions compare;
	PlanSchemaOptions plan;
	SchemaDiff *diff; /* the last comparison that the repair has made */
} SchemaRepair;

/* steps.c */
extern List *steps_statements(List *steps);

/* repair.c.  Both return a list of statements, each with its semicolon. */
extern List *schema_repair_run(SchemaRepair *repair);
extern List *schema_repair_script(SchemaRepair *repair);

#endif /* TANDEM_SCHEMA_REPAIR_H */

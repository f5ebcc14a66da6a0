#include "postgres.h"

#include "schema/carry.h"

char *
carry_keep_dropped_sql(const SchemaObject *table)
{
	return psprintf("DROP TABLE %s", object_sql(table));
}

bool
dropped_tables_make_way(Remote *target, const StepFailure *failure)
{
	return false;
}

void
dropped_tables_expire(Remote *target, int64 keep_ms)
{
}

/*-------------------------------------------------------------------------
 * owners.c
 *	  Keep the extension's rows from outliving the roles that own them.
 *
 * DROP ROLE fires no trigger and may be run in any database, so only an entry in pg_shdepend can
 * stop it.  A table's "owner" column therefore gets a dependency on each role that it has named, as
 * if that role had a privilege on the column.  We do not really grant one, because updating the ACL
 * would make one writer wait for another.  DROP OWNED removes the rows and the dependency.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/dependency.h"
#include "catalog/pg_authid.h"
#include "catalog/pg_shdepend.h"
#include "commands/trigger.h"
#include "executor/spi.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/syscache.h"

#include "base/catalog.h"
#include "base/text.h"
#include "base/version.h"
#include "guard/internal.h"

PG_FUNCTION_INFO_V1(tandem_note_owner);

/* Does pg_shdepend have an entry from a table's column to a role? */
static bool
has_dependency(Oid table, int column, Oid role)
{
	Relation shdepend = table_open(SharedDependRelationId, AccessShareLock);
	ScanKeyData keys[4];
	SysScanDesc scan;
	HeapTuple tuple;
	bool found = false;

	ScanKeyInit(&keys[0], Anum_pg_shdepend_dbid, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(MyDatabaseId));
	ScanKeyInit(&keys[1], Anum_pg_shdepend_classid, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(RelationRelationId));
	ScanKeyInit(&keys[2], Anum_pg_shdepend_objid, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(table));
	ScanKeyInit(&keys[3], Anum_pg_shdepend_objsubid, BTEqualStrategyNumber, F_INT4EQ,
				Int32GetDatum(column));
	scan = systable_beginscan(shdepend, SharedDependDependerIndexId, true, NULL, lengthof(keys),
							  keys);
	while (!found && HeapTupleIsValid(tuple = systable_getnext(scan)))
		found = ((Form_pg_shdepend) GETSTRUCT(tuple))->refobjid == role;
	systable_endscan(scan);
	table_close(shdepend, AccessShareLock);
	return found;
}

/* Add or remove the entry in pg_shdepend from a table's column to a role. */
static void
set_dependency(Oid table, int column, Oid role, bool depends)
{
	Oid *roles = palloc(sizeof(Oid)); /* updateAclDependencies() frees this */

	*roles = role;
	if (depends)
		updateAclDependencies(RelationRelationId, table, column, InvalidOid, 0, NULL, 1, roles);
	else
		updateAclDependencies(RelationRelationId, table, column, InvalidOid, 1, roles, 0, NULL);
	CommandCounterIncrement();
}

/*
 * Make a table's column depend on a role, unless it already does.  The lock on the role, which is
 * held until commit, conflicts with that of guard_drop_owned() but not with other writers.
 */
static void
ensure_dependency(Oid table, int column, Oid role)
{
	LockDatabaseObject(AuthIdRelationId, role, 0, RowExclusiveLock);
	if (!has_dependency(table, column, role))
		set_dependency(table, column, role, true);
}

/* Return the distinct roles in a table's "owner" column, as an OID list. */
static List *
scan_owners(Relation table, int column)
{
	SysScanDesc scan = systable_beginscan(table, InvalidOid, false, NULL, 0, NULL);
	List *roles = NIL;
	HeapTuple tuple;
	bool is_null;

	while (HeapTupleIsValid(tuple = systable_getnext(scan)))
		roles = list_append_unique_oid(
			roles, DatumGetObjectId(heap_getattr(tuple, column, table->rd_att, &is_null)));
	systable_endscan(scan);
	return roles;
}

/*
 * Add the dependency for each existing role that owns a row, where it is missing.  pg_upgrade keeps
 * our rows, but not their entries in pg_shdepend.
 */
void
guard_restore_owner_dependencies(void)
{
	List *columns;
	ListCell *cell;

	catalog_begin();
	columns = guard_list_owner_columns();
	foreach(cell, columns)
	{
		const OwnerColumn *column = lfirst(cell);
		Relation table = table_open(column->table, AccessShareLock);
		List *roles = scan_owners(table, column->attnum);
		ListCell *role;

		foreach(role, roles)
			if (SearchSysCacheExists1(AUTHOID, ObjectIdGetDatum(lfirst_oid(role))))
				ensure_dependency(column->table, column->attnum, lfirst_oid(role));
		table_close(table, AccessShareLock);
	}
	catalog_commit();
}

/*
 * tandem.note_owner(): the row trigger that privileges.sql puts on each table with an "owner"
 * column.  It makes that column depend on the role in the new row.
 */
Datum
tandem_note_owner(PG_FUNCTION_ARGS)
{
	TriggerData *trigger = (TriggerData *) fcinfo->context;
	TupleDesc columns;
	HeapTuple row;
	int column;
	bool is_null;
	Oid role;

	if (!CALLED_AS_TRIGGER(fcinfo) || !TRIGGER_FIRED_FOR_ROW(trigger->tg_event))
		elog(ERROR, "not called as a row trigger");

	/*
	 * Any role that may use the extension can execute this function, and so could attach it to a
	 * table of its own.
	 */
	if (RelationGetNamespace(trigger->tg_relation) != get_func_namespace(fcinfo->flinfo->fn_oid))
		ereport(ERROR,
				(errcode(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED),
				 errmsg("tandem.note_owner() is only for the tables of pg_tandem"),
				 errhint("Drop trigger \"%s\".", trigger->tg_trigger->tgname)));

	columns = RelationGetDescr(trigger->tg_relation);
	column = SPI_fnumber(columns, "owner");
	row = TRIGGER_FIRED_BY_UPDATE(trigger->tg_event) ? trigger->tg_newtuple : trigger->tg_trigtuple;
	role = DatumGetObjectId(SPI_getbinval(row, columns, column, &is_null));

	ensure_dependency(RelationGetRelid(trigger->tg_relation), column, role);
	return PointerGetDatum(NULL);
}

/*
 * Raise an error if a role has a stream or a running job.  A stream that came with a copy of the
 * database does not count, because it has no slot of its own to leave behind.
 */
static void
check_role_is_idle(Oid role)
{
	const char *name = GetUserNameFromId(role, false);
	GuardedStream *stream = guard_find_stream_of_role(role);
	int64 job_id = guard_find_running_job_of_role(role);

	if (stream != NULL)
		ereport(ERROR,
				(errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
				 errmsg("cannot drop what role \"%s\" owns while it has streams", name),
				 errdetail("The slot of stream \"%s\" would stay, and fill its source's disk.",
						   stream->name),
				 errhint("Use SET ROLE and tandem.drop_stream() first.")));
	if (job_id != 0)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_IN_USE),
				 errmsg("cannot drop what role \"%s\" owns while its job %s is running",
						name, int_text(job_id)),
				 errhint("Wait for it, or use tandem.cancel().")));
}

/*
 * For DROP OWNED, delete a role's rows and the dependencies on it.  Raises an error if the role has
 * a stream or a running job.
 */
void
guard_drop_owned(Oid role)
{
	List *columns;
	ListCell *cell;

	/*
	 * Wait for any transaction that is adding a row for the role.  It may have found the dependency
	 * in place, and its row would be left without one.
	 */
	LockDatabaseObject(AuthIdRelationId, role, 0, ShareRowExclusiveLock);
	check_role_is_idle(role);

	/* Until ALTER EXTENSION UPDATE has been run the rows stay, and go on holding up DROP ROLE. */
	if (!version_is_current())
		return;
	guard_delete_rows_of_role(role);

	columns = guard_list_owner_columns();
	foreach(cell, columns)
	{
		const OwnerColumn *column = lfirst(cell);

		set_dependency(column->table, column->attnum, role, false);
	}
}

/*-------------------------------------------------------------------------
 * owners.c
 *	  Keep the extension's rows from outliving the roles that own them.
 *
 * DROP ROLE fires no trigger, and may be run in any database; only pg_shdepend can
 * stop it.  So a table's "owner" column depends on each role that it has named, as
 * if that had a privilege on it.  A real grant would make one writer wait for
 * another.  DROP OWNED removes the rows and the dependency.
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
#include "guard/owners.h"

PG_FUNCTION_INFO_V1(tandem_note_owner);

static bool
depends_on(Oid table, int column, Oid role)
{
	Relation catalog = table_open(SharedDependRelationId, AccessShareLock);
	ScanKeyData keys[4];
	SysScanDesc scan;
	HeapTuple tuple;
	bool found = false;

	ScanKeyInit(&keys[0], Anum_pg_shdepend_dbid, BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(MyDatabaseId));
	ScanKeyInit(&keys[1], Anum_pg_shdepend_classid, BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(RelationRelationId));
	ScanKeyInit(&keys[2], Anum_pg_shdepend_objid, BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(table));
	ScanKeyInit(&keys[3], Anum_pg_shdepend_objsubid, BTEqualStrategyNumber, F_INT4EQ, Int32GetDatum(column));
	scan = systable_beginscan(catalog, SharedDependDependerIndexId, true, NULL, lengthof(keys), keys);
	while (!found && HeapTupleIsValid(tuple = systable_getnext(scan)))
		found = ((Form_pg_shdepend) GETSTRUCT(tuple))->refobjid == role;
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return found;
}

static void
set_dependency(Oid table, int column, Oid role, bool depends)
{
	Oid *roles = palloc(sizeof(Oid)); /* freed by the callee */

	*roles = role;
	if (depends)
		updateAclDependencies(RelationRelationId, table, column, InvalidOid, 0, NULL, 1, roles);
	else
		updateAclDependencies(RelationRelationId, table, column, InvalidOid, 1, roles, 0, NULL);
	CommandCounterIncrement();
}

static void
note_owner(Oid table, int column, Oid role)
{
	LockDatabaseObject(AuthIdRelationId, role, 0, RowExclusiveLock);
	if (!depends_on(table, column, role))
		set_dependency(table, column, role, true);
}

/* Return the OID of each table that has owners, and the number of that column. */
static CatalogResult *
owner_columns(void)
{
	return catalog_query_any_version(
		"SELECT attrelid, attnum FROM pg_trigger JOIN pg_attribute"
		"  ON (attrelid, attname) = (tgrelid, 'owner') JOIN pg_class c ON c.oid = tgrelid"
		" WHERE relnamespace = 'tandem'::regnamespace AND tgname = 'note_owner'",
		0);
}

void
owners_restore(void)
{
	CatalogResult *columns;

	catalog_begin();
	columns = owner_columns();
	for (int row = 0; row < columns->count; row++)
	{
		Relation table = table_open(text_to_int(columns->values[row][0]), AccessShareLock);
		SysScanDesc scan = systable_beginscan(table, InvalidOid, false, NULL, 0, NULL);
		int column = text_to_int(columns->values[row][1]);
		List *roles = NIL;
		HeapTuple tuple;
		ListCell *cell;
		bool is_null;

		while (HeapTupleIsValid(tuple = systable_getnext(scan)))
			roles = list_append_unique_oid(
				roles, DatumGetObjectId(heap_getattr(tuple, column, table->rd_att, &is_null)));
		systable_endscan(scan);
		foreach(cell, roles)
			if (SearchSysCacheExists1(AUTHOID, ObjectIdGetDatum(lfirst_oid(cell))))
				note_owner(RelationGetRelid(table), column, lfirst_oid(cell));
		table_close(table, AccessShareLock);
	}
	catalog_commit();
}

Datum
tandem_note_owner(PG_FUNCTION_ARGS)
{
	TriggerData *trigger = (TriggerData *) fcinfo->context;
	TupleDesc columns;
	int column;
	bool is_null;
	Oid role;

	if (!CALLED_AS_TRIGGER(fcinfo) || !TRIGGER_FIRED_FOR_ROW(trigger->tg_event))
		elog(ERROR, "not called as a row trigger");

	/* An admitted role may execute this function, and so attach it to a table of its own. */
	if (RelationGetNamespace(trigger->tg_relation) != get_func_namespace(fcinfo->flinfo->fn_oid))
		ereport(ERROR,
				(errcode(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED),
				 errmsg("tandem.note_owner() is only for the tables of pg_tandem"),
				 errhint("Drop trigger \"%s\".", trigger->tg_trigger->tgname)));

	columns = RelationGetDescr(trigger->tg_relation);
	column = SPI_fnumber(columns, "owner");
	role = DatumGetObjectId(SPI_getbinval(TRIGGER_FIRED_BY_UPDATE(trigger->tg_event) ? trigger->tg_newtuple : trigger->tg_trigtuple,
										  columns, column, &is_null));

	note_owner(RelationGetRelid(trigger->tg_relation), column, role);
	return PointerGetDatum(NULL);
}

/* The streams of a restored dump have nothing to leave behind. */
static void
refuse_if_at_work(Oid role)
{
	const char *name = GetUserNameFromId(role, false);
	CatalogResult *streams = catalog_query_any_version(
		"SELECT name FROM tandem.stream WHERE owner = $1::oid AND home = (TABLE tandem.home)"
		" ORDER BY 1 LIMIT 1",
		1, int_text(role));
	CatalogResult *jobs = catalog_query_any_version(
		"SELECT job_id FROM tandem.job WHERE owner = $1::oid"
		" AND tandem.job_state(job_id, state) = 'running' LIMIT 1",
		1, int_text(role));

	if (streams->count > 0)
		ereport(ERROR,
				(errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
				 errmsg("cannot drop what role \"%s\" owns while it has streams", name),
				 errdetail("The slot of stream \"%s\" would stay, and fill its source's disk.", streams->values[0][0]),
				 errhint("Use SET ROLE and tandem.drop_stream() first.")));
	if (jobs->count > 0)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_IN_USE),
				 errmsg("cannot drop what role \"%s\" owns while its job %s is running", name, jobs->values[0][0]),
				 errhint("Wait for it, or use tandem.cancel().")));
}

void
owner_release(Oid role)
{
	CatalogResult *columns;

	/* This outwaits whoever is adding a row for the role, and has found the dependency there. */
	LockDatabaseObject(AuthIdRelationId, role, 0, ShareRowExclusiveLock);
	refuse_if_at_work(role);

	/* Until the extension is updated the rows stay, and go on holding up DROP ROLE. */
	if (!version_is_current())
		return;
	(void) catalog_query("WITH destinations AS (DELETE FROM tandem.destination d USING tandem.stream s"
						 "   WHERE d.stream_id = s.stream_id AND owner = $1::oid),"
						 " jobs AS (DELETE FROM tandem.job WHERE owner = $1::oid),"
						 " routers AS (DELETE FROM tandem.router WHERE owner = $1::oid),"
						 " mappings AS (DELETE FROM tandem.mapping WHERE owner = $1::oid),"
						 " relations AS (DELETE FROM tandem.routed_relation WHERE owner = $1::oid),"
						 " groups AS (DELETE FROM tandem.route_group WHERE owner = $1::oid),"
						 " boundaries AS (DELETE FROM tandem.boundary_sets WHERE owner = $1::oid),"
						 " durations AS (DELETE FROM tandem.durations WHERE owner = $1::oid)"
						 " DELETE FROM tandem.stream WHERE owner = $1::oid",
						 1, int_text(role));

	columns = owner_columns();
	for (int row = 0; row < columns->count; row++)
		set_dependency(text_to_int(columns->values[row][0]), text_to_int(columns->values[row][1]), role, false);
}

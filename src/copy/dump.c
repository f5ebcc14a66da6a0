/*-------------------------------------------------------------------------
 * dump.c
 *	  Have pg_dump and pg_restore write out the source's schema.
 *
 * pg_restore only turns the archive into a script.  We run the statements ourselves, so that each
 * is part of a task: in order or in parallel, counted once, and interruptible.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/fd.h"

#include "base/call.h"
#include "base/settings.h"
#include "base/text.h"
#include "copy/dump.h"
#include "copy/dump_program.h"
#include "node/blockers.h"
#include "node/dialect.h"
#include "node/snapshot.h"

/* How long pg_dump waits for the lock of a table, in milliseconds. */
#define LOCK_TIMEOUT "2000"

#define PROGRAM_ATTEMPTS 2

/* The pid of the session that holds the snapshot tells one pg_dump from another. */
#define DUMP_APPLICATION_NAME "pg_tandem dump for process %d"

/*
 * Settings that pg_dump does not pin by itself, although they affect how column defaults and
 * partition bounds are printed.  A pooler refuses or ignores such options, so a dump must be usable
 * without them; see dump_script.c, and check_money() in check_schema.c.
 */
#define PINNED_OPTIONS                                                                       \
	"-c standard_conforming_strings=on -c lc_monetary=C -c TimeZone=UTC -c bytea_output=hex" \
	" -c statement_timeout=0 -c jit=off -c default_transaction_isolation=read\\ committed"

/* A temporary file that is closed, and so removed, with a memory context. */
typedef struct ScratchFile
{
	File file;
	MemoryContextCallback release;
} ScratchFile;

/* Return the path of a program in tandem.bindir or, if that is not set, beside the server's own. */
static char *
program_path(const char *name)
{
	char *directory = pstrdup(*tandem_bindir ? tandem_bindir : my_exec_path);

	if (*tandem_bindir == '\0')
		get_parent_directory(directory);
	return psprintf("%s/%s", directory, name);
}

/*
 * Return a message that says why pg_dump cannot copy a schema between these nodes, or NULL if it
 * can.  Its major version must lie between the source's and the target's, and be 14 or later.
 */
char *
dump_unusable_reason(Remote *source, Remote *target)
{
	List *arguments = list_make2(program_path("pg_dump"), "--version");
	ProgramResult *result = program_run(arguments, NIL, NULL, NULL);
	const char *version = strstr(result->output.data, ") ");
	int major;

	if (!result->succeeded || version == NULL)
		return psprintf("pg_dump cannot be used: %s", sanitize_text(pchomp(result->errors.data)));
	major = text_to_int(version + 2);
	if (Max(source->version / 10000, 14) <= major && major <= target->version / 10000)
		return NULL;
	return psprintf("pg_dump %d cannot take a schema from PostgreSQL %d to PostgreSQL %d",
					major, source->version / 10000, target->version / 10000);
}

static void
close_scratch_file(void *scratch)
{
	FileClose(((ScratchFile *) scratch)->file);
}

/*
 * Create a private file with the given content, and return its path.  The file goes away with the
 * current memory context, or after a crash.
 */
static char *
create_scratch_file(const char *content)
{
	ScratchFile *scratch = palloc(sizeof(ScratchFile));
	char *path;
	FILE *stream;

	scratch->file = OpenTemporaryFile(true);
	scratch->release = (MemoryContextCallback) {.func = close_scratch_file, .arg = scratch};
	MemoryContextRegisterResetCallback(CurrentMemoryContext, &scratch->release);
	path = pstrdup(FilePathName(scratch->file));

	stream = fopen(path, "w");
	if (stream == NULL || (fputs(content, stream) < 0) + (fclose(stream) != 0) > 0)
		ereport(ERROR,
				(errcode_for_file_access(),
				 errmsg("could not write to file \"%s\": %m", path)));
	return path;
}

/*
 * Return a connection string that leads pg_dump to the very server that holds the snapshot.
 *
 * Anyone can read a command line, so secrets are passed in the environment or in a private service
 * file.  The variables for that are added to *environment.
 */
static char *
conninfo_for_program(Remote *source, List **environment)
{
	/* These options are set below, or must not be passed on. */
	static const char *const replaced[] = {
		"host", "hostaddr", "port", "options", "service", "servicefile",
		"application_name", "client_encoding", NULL};
	PQconninfoOption *options = PQconninfo(source->conn);
	const char *own_options = PQoptions(source->conn) != NULL ? PQoptions(source->conn) : "";
	StringInfoData conninfo;
	StringInfoData secrets;

	initStringInfo(&conninfo);
	initStringInfo(&secrets);
	for (PQconninfoOption *option = options; option != NULL && option->keyword != NULL; option++)
	{
		const char *keyword = option->keyword;

		/* The program's libpq may be older, so pass on only what the node itself sets. */
		if (option->val == NULL || *option->val == '\0' || word_index(keyword, replaced) >= 0 ||
			(option_value(source->node->options, keyword) == NULL &&
			 option_value(source->node->options, "service") == NULL))
			continue;
		if (strcmp(keyword, "password") == 0)
			*environment = lappend(*environment, psprintf("PGPASSWORD=%s", option->val));
		else if (!libpq_option_is_secret(keyword))
			conninfo_append(&conninfo, keyword, option->val);
		else if (strpbrk(option->val, "\r\n") == NULL)
			appendStringInfo(&secrets, "%s=%s\n", keyword, option->val);
	}
	PQconninfoFree(options);

	conninfo_append(&conninfo, "host", PQhost(source->conn));
	conninfo_append(&conninfo, "hostaddr", PQhostaddr(source->conn));
	conninfo_append(&conninfo, "port", PQport(source->conn));
	conninfo_append(&conninfo, "application_name", psprintf(DUMP_APPLICATION_NAME, source->pid));
	if (!source->is_pooled)
		own_options = psprintf("%s " PINNED_OPTIONS "%s", own_options,
							   remote_watches_sessions(source) ? " -c idle_session_timeout=0" : "");
	conninfo_append(&conninfo, "options", own_options);
	if (secrets.len > 0)
	{
		char *service_file = create_scratch_file(psprintf("[node]\n%s", secrets.data));

		conninfo_append(&conninfo, "service", "node");
		*environment = lappend(*environment, psprintf("PGSERVICEFILE=%s", service_file));
	}
	return conninfo.data;
}

/* Returns a row if a relation of the snapshot has since been dropped or renamed. */
static const char vanished_relations_sql[] =
	"SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace"
	" WHERE relpersistence <> 't' AND CASE WHEN c.xmax = 0 THEN false"
	"  WHEN pg_table_is_visible(c.oid) IS NULL THEN true"
	"  ELSE (pg_identify_object_as_address(c.tableoid, c.oid, 0)).object_names"
	"   IS DISTINCT FROM ARRAY[nspname, relname]::text[] END LIMIT 1";

/*
 * After a program has failed with these messages, raise a more telling error if the source is the
 * cause: a table is locked or has gone, the snapshot's session is gone, or the node takes no
 * connections.
 */
static void
raise_if_source_at_fault(Remote *source, const char *errors)
{
	char *blocker = strstr(errors, "LOCK TABLE") ? blockers_describe_exclusive_lock(source, NULL)
												 : NULL;

	if (blocker != NULL)
		ereport(ERROR,
				(errcode(ERRCODE_LOCK_NOT_AVAILABLE),
				 errmsg("could not read the schema of node \"%s\"", source->node->name),
				 errdetail_internal("%s", blocker),
				 errhint("Try again when that transaction has ended. "
						 "If it is the calling one, COMMIT first.")));

	/* This also fails if the snapshot is no longer there. */
	if (PQntuples(remote_exec(source, vanished_relations_sql)) > 0)
		ereport(ERROR,
				(errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
				 errmsg("the schema of node \"%s\" changed after the snapshot was taken",
						source->node->name),
				 errdetail_internal("%s", errors),
				 errhint("Try again.")));
	remote_close(remote_connect(source->node));
}

/*
 * Run pg_dump or pg_restore and return its output, or raise an error.  Only its messages would show
 * that it was killed or cut off, so any failure gets a second attempt.
 */
static char *
run_dump_program(Remote *source, List *arguments, List *environment, ProgramWatcher watcher)
{
	const char *program = last_dir_separator(linitial(arguments)) + 1;
	const char *errors = NULL;

	for (int attempt = 0; attempt < PROGRAM_ATTEMPTS; attempt++)
	{
		ProgramResult *result = program_run(arguments, environment, watcher, source);

		if (result->succeeded)
			return result->output.data;
		errors = sanitize_text(pchomp(result->errors.data));
		raise_if_source_at_fault(source, errors);
		if (attempt + 1 < PROGRAM_ATTEMPTS)
			ereport(LOG_SERVER_ONLY,
					(errmsg("pg_tandem will run %s again for node \"%s\"",
							program, source->node->name),
					 errdetail_internal("%s", errors)));
	}
	ereport(ERROR,
			(errcode(ERRCODE_EXTERNAL_ROUTINE_EXCEPTION),
			 errmsg("%s could not read the schema of node \"%s\"", program, source->node->name),
			 errdetail_internal("%s", errors),
			 errhint("Remove the cause, or create the tables on the target and name them "
					 "in \"tables\".")));
	pg_unreachable();
}

/* Return the entries of the archive's pre-data or post-data section. */
static List *
read_section(Remote *source, char *archive, bool after_data, bool owners)
{
	/* --verbose adds each entry's id, OID and dependencies to its heading. */
	List *arguments = list_make5(program_path("pg_restore"), "--verbose", "--file=-",
								 after_data ? "--section=post-data" : "--section=pre-data",
								 archive);

	if (!owners)
		arguments = list_insert_nth(arguments, 1, "--no-owner");
	return script_parse(run_dump_program(source, arguments, NIL, NULL), after_data);
}

/*
 * Check, while pg_dump runs, whether it waits for a lock that will never be released.  LOCK_TIMEOUT
 * only covers tables; for the lock of a view, say, pg_dump would wait for ever.
 */
static void
watch_dump(void *source)
{
	char *pid_sql = psprintf("(SELECT min(pid) FROM pg_stat_activity"
							 " WHERE application_name = '" DUMP_APPLICATION_NAME "')",
							 ((Remote *) source)->pid);

	(void) blockers_report_for_pid(source, pid_sql);
	pfree(pid_sql);
}

/*
 * Dump the schema of the whole source database, and return its entries in an order in which they
 * can be restored.
 *
 * pg_dump imports "snapshot" if it can be shared.  "hidden_tables" are the quoted names of tables
 * to leave out.  Unless "owners" is set, so are ownership and grants.
 */
List *
dump_schema(Remote *source, const char *snapshot, List *hidden_tables, bool owners)
{
	/* Even with --schema-only, pg_dump would read extensions' sequences, which the role may not. */
	static const char *const flags[] = {"--format=custom",
										"--compress=0",
										"--schema-only",
										"--exclude-table-data=*.*",
										"--no-password",
										"--no-sync",
										"--no-publications",
										"--no-subscriptions",
										"--exclude-schema=tandem_meta",
										"--exclude-schema=tandem_dropped",
										("--lock-wait-timeout=" LOCK_TIMEOUT)};
	char *archive = create_scratch_file("");
	List *environment = NIL;
	List *arguments = list_make4(
		program_path("pg_dump"),
		psprintf("--dbname=%s", conninfo_for_program(source, &environment)),
		psprintf("--encoding=%s", PQparameterStatus(source->conn, "client_encoding")),
		psprintf("--file=%s", archive));
	List *entries;
	ListCell *cell;

	for (int i = 0; i < (int) lengthof(flags); i++)
		arguments = lappend(arguments, pstrdup(flags[i]));

	/* A plain name of the source's may be a keyword on a newer target. */
	arguments = lappend(arguments, "--quote-all-identifiers");
	if (!snapshot_is_unshared(snapshot))
		arguments = lappend(arguments, psprintf("--snapshot=%s", snapshot));
	if (!owners)
		arguments = lappend(arguments, "--no-privileges");
	foreach(cell, hidden_tables)
		arguments = lappend(arguments, psprintf("--exclude-table=%s", (char *) lfirst(cell)));

	(void) run_dump_program(source, arguments, environment, watch_dump);
	entries = read_section(source, archive, false, owners);
	return list_concat(entries, read_section(source, archive, true, owners));
}

# shellcheck shell=bash
#
# Copy the shop to an empty database of another cluster.  Each contender ends
# with the rows, the indexes and the planner's statistics in place.

want_program pgcopydb
install_missing

start_cluster source
start_cluster target "max_worker_processes = $((WORKERS + 8))"
generate_shop source "$SIZE_MB"

shop=$(conninfo source shop)
new=$(conninfo target new)
scratch=${sandbox:?}/scratch

# The new control database has no durations of earlier copies to plan by.
prepare()
{
	rm -rf "$scratch"
	fresh_database target new
	make_control target "$shop" "$new"
	sql "$shop" -c CHECKPOINT
	sql "$new" -c CHECKPOINT
	sync --file-system "$sandbox"
}

run_pg_tandem()
{
	sql "$(conninfo target control)" -c "SELECT * FROM tandem.copy('new', source => 'shop', workers => $WORKERS)"
}

run_pg_dump()
{
	pg_dump -Fd -j "$WORKERS" -Z0 --no-sync -f "$scratch" -d "$shop" &&
		pg_restore -j "$WORKERS" --exit-on-error -d "$new" "$scratch" &&
		vacuumdb -j "$WORKERS" --analyze-only --quiet -d "$new"
}

# Unless told to, pgcopydb leaves the large table to one worker.
run_pgcopydb()
{
	pgcopydb clone --dir "$scratch" --table-jobs "$WORKERS" --index-jobs "$WORKERS" \
		--split-tables-larger-than "$((SIZE_MB * 1024 / 4 / WORKERS)) kB" \
		--source "postgres://postgres@/shop?host=$sandbox/source" \
		--target "postgres://postgres@/new?host=$sandbox/target"
}

# Prints each table's count, sum of row hashes and number of columns with
# statistics, and then the definitions.
fingerprint()
{
	sql "$1" <<-'END'
		SELECT format($$SELECT %1$L, count(*), sum(hashtextextended(t::text, 0)),
		                       (SELECT count(*) FROM pg_statistic WHERE starelid = %1$L::regclass)
		                  FROM %1$I t$$, tablename)
		  FROM pg_tables WHERE schemaname = 'public' ORDER BY tablename
		\gexec
	END
	pg_dump --schema-only --exclude-schema=tandem_meta -d "$1" | grep -vE '^(--|\\|$)'
}

verify()
{
	fingerprint "$new" | diff "$sandbox/fingerprint" - | head -n 20 >&2
}

fingerprint "$shop" >"$sandbox/fingerprint"
echo
race pg_tandem pg_dump pgcopydb
watch_memory pg_tandem target

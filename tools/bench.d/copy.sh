# shellcheck shell=bash
#
# Copy a database to an empty one of another cluster.  Each contender ends
# with the rows, the indexes and the planner's statistics in place.  COPIES
# chooses among:
#
#   shop     the shop of SIZE_MB
#   tables   SMALL_TABLES tables of 20 rows

read -ra copies <<<"${COPIES:-shop tables}"
for copy in "${copies[@]}"; do
	[[ $copy =~ ^(shop|tables)$ ]] ||
		die "there is no copy \"$copy\"" "The copies are: shop tables."
done
require_count SMALL_TABLES "${SMALL_TABLES:=2000}" 4000

want_program pgcopydb
install_missing

start_cluster source
start_cluster target "max_worker_processes = $((WORKERS + 8))"
start_links source target

shop=$(conninfo source shop)
new=$(conninfo target new)
far_shop=$(link_conninfo source shop)
far_new=$(link_conninfo target new)
scratch=${sandbox:?}/scratch

# The new control database has no durations of earlier copies to plan by.
prepare()
{
	rm -rf "$scratch"
	fresh_database target new
	make_control target "$far_shop" "$far_new"
	sql "$shop" -c CHECKPOINT
	sql "$new" -c CHECKPOINT
	sync --file-system "$sandbox"
}

run_pg_tandem()
{
	sql "$(conninfo target control)" \
		-c "SELECT * FROM tandem.copy('new', source => 'shop', workers => $WORKERS)"
}

run_pg_dump()
{
	pg_dump -Fd -j "$WORKERS" -Z0 --no-sync -f "$scratch" -d "$far_shop" &&
		pg_restore -j "$WORKERS" --exit-on-error -d "$far_new" "$scratch" &&
		vacuumdb -j "$WORKERS" --analyze-only --quiet -d "$far_new"
}

# Unless told to, pgcopydb leaves the large table to one worker.
run_pgcopydb()
{
	pgcopydb clone --dir "$scratch" --table-jobs "$WORKERS" --index-jobs "$WORKERS" \
		--split-tables-larger-than "$((SIZE_MB * 1024 / 4 / WORKERS)) kB" \
		--source "postgres://postgres@/shop?host=$(link_host source)" \
		--target "postgres://postgres@/new?host=$(link_host target)"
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

for copy in "${copies[@]}"; do
	printf -- '-- %s\n\n' "$copy"
	if [[ $copy == shop ]]; then
		generate_shop source "$SIZE_MB"
	else
		echo "Generating $SMALL_TABLES tables ..."
		generate_tables source "$SMALL_TABLES" tables
		vacuumdb --analyze --quiet -d "$shop"
	fi
	fingerprint "$shop" >"$sandbox/fingerprint"
	rm -f "$sandbox"/*.times
	echo
	race pg_tandem pg_dump pgcopydb
	watch_memory pg_tandem target
	echo
done

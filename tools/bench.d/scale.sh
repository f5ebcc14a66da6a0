# shellcheck shell=bash
#
# The same work at one size and at FACTOR times that.  SCALES chooses among:
#
#   tables       TABLES small tables: copy, compare, and a stream from start to cutover
#   partitions   the same with the partitions of one table; only on request
#   rows         the shop of SIZE_MB: copy and compare

read -ra scales <<<"${SCALES:-tables rows}"
for scale in "${scales[@]}"; do
	[[ $scale =~ ^(tables|partitions|rows)$ ]] ||
		die "there is no scale \"$scale\"" "The scales are: tables partitions rows."
done
require_count TABLES "${TABLES:=1000}" 100000
require_count FACTOR "${FACTOR:=10}" 100

# A stock server has too few locks for 10,000 tables.
locks="max_locks_per_transaction = $((64 + TABLES * FACTOR / 20))"
start_cluster source "wal_level = logical" "$locks"
start_cluster target "max_worker_processes = $((WORKERS + 8))" "$locks"

shop=$(conninfo source shop)
new=$(conninfo target new)
control=$(conninfo target control)
postmasters=("$(head -n 1 "${sandbox:?}/source/data/postmaster.pid")"
	"$(head -n 1 "$sandbox/target/data/postmaster.pid")")

# server_files NAME: prints that file of /proc for every process of both servers.
server_files()
{
	local postmaster pid

	for postmaster in "${postmasters[@]}"; do
		for pid in "$postmaster" $(<"/proc/$postmaster/task/$postmaster/children"); do
			echo "/proc/$pid/$1"
		done
	done
}

# A process that has ended counts with its parent, as pg_dump does with the coordinator.
processor_ticks()
{
	{ server_files stat | xargs cat 2>/dev/null || true; } |
		awk '{ sum += $14 + $15 + $16 + $17 } END { print sum }'
}

# Prints the kind and the private kilobytes of each of the extension's processes, over and over.
sample_memory()
{
	local file title

	while [[ -e $sandbox/sampling ]]; do
		for file in $(server_files cmdline); do
			{ IFS= read -rd '' title <"$file"; } 2>/dev/null || continue
			if [[ $title =~ pg_tandem\ (coordinator|worker|capture) ]]; then
				awk -v kind="${BASH_REMATCH[1]}" '$1 == "RssAnon:" { print kind, $2 }' \
					"${file%/*}/status" 2>/dev/null || true
			fi
		done
		sleep 0.2
	done
}

# step NAME COMMAND...: prints a line of results, with the growth since the last step of that name.
step()
{
	local start=${EPOCHREALTIME/[.,]/} ticks sampler smaller=0

	ticks=$(processor_ticks)
	touch "$sandbox/sampling"
	sample_memory >"$sandbox/memory" &
	sampler=$!
	quietly "${@:2}" || die "$1 failed"
	microseconds=$((${EPOCHREALTIME/[.,]/} - start))
	ticks=$(($(processor_ticks) - ticks))
	rm "$sandbox/sampling"
	wait "$sampler"

	[[ ! -e $sandbox/$1.ticks ]] || smaller=$(<"$sandbox/$1.ticks")
	echo "$ticks" >"$sandbox/$1.ticks"
	LC_ALL=C awk -v name="$1" -v wall="$microseconds" -v ticks="$ticks" -v smaller="$smaller" \
		-v hertz="$(getconf CLK_TCK)" '
		function megabytes(kind) {
		    return kind in peak ? sprintf("%.1f MB", peak[kind] / 1024) : "-" }
		$2 > peak[$1] { peak[$1] = $2 }
		END {
			printf "%-16s %7.1f s %7.1f s %6s %11s %11s %11s\n", name, wall / 1e6, ticks / hertz,
				smaller ? sprintf("%.1fx", ticks / smaller) : "", megabytes("coordinator"),
				    megabytes("worker"), megabytes("capture")
		}' "$sandbox/memory"
}

# call EXPRESSION [EXPECTED]
call()
{
	local found

	found=$(sql "$control" -c "SELECT $1")
	echo "found $found, expected ${2:-nothing}"
	[[ $found == "${2:-}" ]]
}

verify()
{
	fingerprint "$shop" >"$sandbox/fingerprint"
	fingerprint "$new" | diff "$sandbox/fingerprint" - | head -n 20 >&2 ||
		die "$1 gave a wrong result"
}

# Each table gets an update and a delete, in a transaction of its own.
change_tables()
{
	sql "$shop" -c 'SET synchronous_commit = off' -f - -c 'RESET ALL' \
		-c 'SELECT pg_current_xact_id()' <<-SQL
		SELECT format('UPDATE %1\$I SET total = total + 1 WHERE id %% 20 = 1;
		    DELETE FROM %1\$I WHERE id %% 20 = 2', relname)
		  FROM pg_class WHERE relkind = 'r' AND relname ^@ 'orders_' \\gexec
	SQL
	call "tandem.catch_up('bench', timeout => '1 h')"
}

copy_and_compare()
{
	fresh_database target new
	make_control target "$shop" "$new"
	quietly sql "$shop" -c ANALYZE -c CHECKPOINT
	printf '%-16s %9s %9s %6s %11s %11s %11s\n' '' wall processor growth coordinator worker stream
	step copy call "state FROM tandem.copy('new', source => 'shop', workers => $WORKERS)" 'done'
	verify copy
	step compare call "equal FROM tandem.compare('new', source => 'shop', workers => $WORKERS)" t
	step report call "bool_and(tandem.report(job_id) ~ '</html>') FROM tandem.jobs" t
}

stream()
{
	fresh_database target new
	step create_stream call "tandem.create_stream('bench', source => 'shop')"
	step add_destination call "tandem.add_destination('bench', 'new', workers => $WORKERS)"
	step changes change_tables
	verify changes
	step catch_up call "tandem.catch_up('bench')"
	step 'idle for 10 s' sleep 10
	step cutover call "tandem.cutover('bench', 'new')"
	verify cutover
	step drop_stream call "tandem.drop_stream('bench')"
}

for scale in "${scales[@]}"; do
	rm -f "$sandbox"/*.ticks
	for times in 1 "$FACTOR"; do
		if [[ $scale == rows ]]; then
			printf '\n-- '
			generate_shop source $((SIZE_MB * times))
			copy_and_compare
		else
			printf '\n-- %s %s\n' $((TABLES * times)) "$scale"
			generate_tables source $((TABLES * times)) "$scale"
			copy_and_compare
			stream
		fi
	done
done

# shellcheck shell=bash
#
# A stream of TABLES times FACTOR tables: what it costs while its source is idle, and how soon a
# schema change is on the target.

require_count TABLES "${TABLES:=1000}" 100000
require_count FACTOR "${FACTOR:=10}" 100
require_count IDLE_SECONDS "${IDLE_SECONDS:=60}" 3600

count=$((TABLES * FACTOR))
((count >= 2 * ROUNDS)) || die "each round needs two tables" "Raise TABLES."

# Without autovacuum, all that the source does is for the stream, and its statistics are stale.
settings=("max_locks_per_transaction = $((64 + count / 20))" "autovacuum = off")
start_cluster source "wal_level = logical" "${settings[@]}"
start_cluster target "max_worker_processes = $((WORKERS + 8))" "${settings[@]}"

shop=$(conninfo source shop)
new=$(conninfo target new)
control=$(conninfo target control)

# Prints the clock ticks of the source's processes, with those that have ended, and of the worker.
processor_ticks()
{
	local postmaster pid

	postmaster=$(head -n 1 "${sandbox:?}/source/data/postmaster.pid")
	for pid in "$postmaster" $(<"/proc/$postmaster/task/$postmaster/children"); do
		cat "/proc/$pid/stat" 2>/dev/null || true
	done | awk '{ sum += $14 + $15 + $16 + $17 } END { printf "%d ", sum }'
	awk '{ print $14 + $15 }' "/proc/$worker/stat"
}

measure_idle()
{
	local before

	before=$(processor_ticks)
	sleep "$IDLE_SECONDS"
	echo "$before $(processor_ticks)" |
		LC_ALL=C awk -v ticks="$((IDLE_SECONDS * $(getconf CLK_TCK)))" '{
			source = 100 * ($3 - $1) / ticks
			worker = 100 * ($4 - $2) / ticks
			printf "Idle: %.2f%% of a core (source %.2f%%, worker %.2f%%)\n",
			    source + worker, source, worker }'
}

# Prints the worker's private kilobytes, over and over.
sample_memory()
{
	while [[ -e $sandbox/sampling ]]; do
		awk '$1 == "RssAnon:" { print $2 }' "/proc/$worker/status"
		sleep 0.1
	done
}

# with_memory WHAT COMMAND...
with_memory()
{
	local sampler

	touch "$sandbox/sampling"
	sample_memory >"$sandbox/memory" &
	sampler=$!
	"${@:2}"
	rm "$sandbox/sampling"
	wait "$sampler"
	echo "Peak private memory (RssAnon) of the worker $1:" \
		"$(($(sort -n "$sandbox/memory" | tail -n 1) / 1024)) MB"
}

# time_change NAME STATEMENTS QUERY: runs the statements on the source, and waits until the query
# returns a row on the target.
time_change()
{
	local start=${EPOCHREALTIME/[.,]/} microseconds

	sql "$shop" -c "$2"
	sql "$new" -c "SET statement_timeout = '2 min'" -c "DO \$\$ BEGIN
	    WHILE NOT EXISTS ($3) LOOP COMMIT; PERFORM pg_sleep(0.01); END LOOP; END \$\$" ||
		die "$1 did not reach the target"
	microseconds=$((${EPOCHREALTIME/[.,]/} - start))
	printf '%-24s %4d.%02d s' "$1" $((microseconds / 1000000)) $((microseconds / 10000 % 100))
}

# verify TABLE
verify()
{
	local rows="SELECT to_jsonb(t) FROM $1 t ORDER BY id"

	[[ $(sql "$shop" -c "$rows") == "$(sql "$new" -c "$rows")" ]] || die "$1 differs"
	echo ", verified"
}

# The pauses are of random length, so that a change can come at any moment between two polls.
add_columns()
{
	local round table add

	for ((round = 1; round <= ROUNDS; round++)); do
		table=orders_$((2 * round - 1))
		add="ADD added int DEFAULT $round"
		sleep "4.$((RANDOM % 10))"
		time_change "round $round  column" "ALTER TABLE $table $add" \
			"SELECT FROM $table t WHERE to_jsonb(t) ? 'added'"
		verify "$table"

		table=orders_$((2 * round))
		sleep "4.$((RANDOM % 10))"
		time_change "round $round  column and row" \
			"ALTER TABLE $table $add; INSERT INTO $table (id, added) VALUES (0, 0)" \
			"SELECT FROM $table WHERE id = 0"
		verify "$table"
	done
}

# A change that belongs to no table has all definitions read.
add_function()
{
	time_change function 'CREATE FUNCTION answer() RETURNS int LANGUAGE sql RETURN 42' \
		"SELECT FROM pg_proc WHERE proname = 'answer'"
	[[ $(sql "$new" -c 'SELECT answer()') == 42 ]] || die "the function differs"
	echo ", verified"
}

echo "Streaming $count tables ..."
generate_tables source "$count" tables
fresh_database target new
make_control target "$shop" "$new"
quietly sql "$control" -c "SELECT tandem.create_stream('bench', source => 'shop')" \
	-c "SELECT tandem.add_destination('bench', 'new', workers => $WORKERS)" \
	-c "SELECT tandem.catch_up('bench')" -c CHECKPOINT
sql "$shop" -c CHECKPOINT
worker=$(sql "$control" \
	-c "SELECT pid FROM pg_stat_activity WHERE backend_type = 'pg_tandem capture'")
sleep 5

measure_idle
with_memory 'for the columns' add_columns
with_memory 'for the function' add_function

# shellcheck shell=bash
#
# Run jobs with a max_rate of RATE_MB a second, on tables that take RATE_SECONDS
# at that rate, and fail unless each stays within 20% of it.  The kernel says
# what the job's sessions have read on the source, whose buffers hold no table.
# RATES chooses among:
#
#   copy       a copy
#   compare    a compare with that copy
#   routed     a copy of one row in a hundred
#   load       the load of a stream's destination
#   unlimited  a copy without a max_rate, beside one whose rate is never reached

read -ra parts <<<"${RATES:-copy compare routed load unlimited}"
for part in "${parts[@]}"; do
	[[ $part =~ ^(copy|compare|routed|load|unlimited)$ ]] ||
		die "there is no part \"$part\"" "The parts are: copy compare routed load unlimited."
done
require_count RATE_MB "${RATE_MB:=10}" 10000
require_count RATE_SECONDS "${RATE_SECONDS:=20}" 3600

start_cluster source "wal_level = logical" "shared_buffers = 4MB" "autovacuum = off"
start_cluster target "max_worker_processes = $((WORKERS + 8))"

shop=$(conninfo source shop)
new=$(conninfo target new)
control=$(conninfo target control)
samples=${sandbox:?}/samples
options="workers => $WORKERS, max_rate => '$RATE_MB MB'"

echo "Generating $((RATE_MB * RATE_SECONDS)) MB ..."
fresh_database source shop

# A row takes 125 bytes.  The two tables have four fifths and one fifth of them.
sql "$shop" -v "rows=$((RATE_MB * RATE_SECONDS * 1024 * 1024 / 125))" <<-'END'
	CREATE TABLE orders AS
	    SELECT n AS id, timestamptz '2020-01-01' + n * interval '1 s' AS placed_at,
	           repeat(md5(n::text), 2) AS note, n % 100 AS store
	      FROM generate_series(1, :rows::bigint * 4 / 5) n;
	CREATE TABLE returns AS SELECT * FROM orders LIMIT :rows / 5;
	ALTER TABLE orders ADD PRIMARY KEY (id);
	ALTER TABLE returns ADD PRIMARY KEY (id);
	VACUUM (FREEZE, ANALYZE);
END

prepare()
{
	fresh_database target new
	make_control target "$shop" "$new"
	sql "$shop" -c CHECKPOINT
}

# fingerprint CONNINFO CONDITION
fingerprint()
{
	sql "$1" -c "SELECT count(*), sum(hashtextextended(t::text, 0))
	    FROM (TABLE orders UNION ALL TABLE returns) t WHERE $2"
}

# verify [CONDITION]: does the target have exactly those rows of the source?
verify()
{
	[[ $(fingerprint "$shop" "${1:-true}") == "$(fingerprint "$new" true)" ]]
}

# Prints a line of the time, and of "/proc/PID/io:rchar: BYTES" for each process
# that reads for a job.
sample()
{
	local files read

	mapfile -t files < <(sql "$shop" -c "SELECT '/proc/' || pid || '/io' FROM pg_stat_activity
	    WHERE application_name ^@ 'pg_tandem job' OR backend_type = 'io worker'")
	read=$(run_as_server grep -s rchar /dev/null "${files[@]}") || true
	echo "${EPOCHREALTIME/,/.} ${read//$'\n'/ }"
}

# measure NAME SQL
#
# The rate is that between a tenth and nine tenths of the bytes, which leaves out
# the time for the schema and the indexes.
measure()
{
	local run

	sample >"$samples"
	quietly sql "$control" -c "$2" &
	run=$!
	while kill -0 "$run" 2>/dev/null; do
		sleep 0.2
		sample >>"$samples"
	done
	wait "$run" || die "$1 failed"

	LC_ALL=C awk -v name="$1" -v limit="$RATE_MB" '
		{
			time[NR] = $1
			read[NR] = read[NR - 1]
			for (i = 2; i < NF; i += 2) {
				if (NR > 1) read[NR] += ($(i + 1) - earlier[$i]) / 2 ^ 20
				earlier[$i] = $(i + 1)
			}
		}
		END {
			for (first = 1; read[first] < read[NR] * 0.1; first++);
			for (last = first; read[last] < read[NR] * 0.9; last++);
			if (last == first) exit 1
			rate = (read[last] - read[first]) / (time[last] - time[first])
			for (from = to = 1; to <= NR; to++) {
				while (time[to] - time[from] > 5) from++
				if (read[to] - read[from] > most) most = read[to] - read[from]
			}
			printf "%-8s %6.0f MB %7.1f s %7.2f MB/s %6.0f%% %11.0f%%\n", name, read[NR],
			    time[NR] - time[1], rate, 100 * rate / limit, 100 * most / 5 / limit
			exit rate < 0.8 * limit || rate > 1.2 * limit
		}' "$samples" || die "$1 was not within 20% of its max_rate"
}

run_unlimited()
{
	sql "$control" -c "SELECT tandem.copy('new', source => 'shop', workers => $WORKERS)"
}

run_at_1_TB()
{
	sql "$control" \
		-c "SELECT tandem.copy('new', source => 'shop', workers => $WORKERS, max_rate => '1 TB')"
}

printf '\n%-8s %9s %9s %12s %7s %12s\n' '' read call rate 'of max' 'busiest 5 s'
for part in "${parts[@]}"; do
	prepare
	case $part in
	copy)
		measure copy "SELECT tandem.copy('new', source => 'shop', $options)"
		verify
		;;
	compare)
		quietly run_unlimited
		measure compare \
			"SELECT tandem.compare('new', source => 'shop', fail_on_difference => true, $options)"
		;;
	routed)
		quietly sql "$control" -c "SELECT tandem.alter_node('new', node_group => 'few')" \
			-c "SELECT tandem.route_by_filter('few', '{orders, returns}', 'store = 1', 'shop')"
		measure routed "SELECT tandem.copy('new', source => 'shop', $options)"
		verify 'store = 1'
		;;
	load)
		quietly sql "$control" -c "SELECT tandem.create_stream('s', source => 'shop')"
		measure load "SELECT tandem.add_destination('s', 'new', $options)"
		quietly sql "$control" -c "SELECT tandem.drop_stream('s')"
		verify
		;;
	unlimited)
		echo
		race unlimited at_1_TB
		;;
	esac || die "$part gave a wrong result"
done

# shellcheck shell=bash
#
# Time several ways of doing one job.  A benchmark defines, for each contender
# NAME, a function run_NAME, and two functions that are not timed: prepare,
# called before each run, and verify, called after it.

# attempt NAME: runs a contender, and sets microseconds to the time it took.
attempt()
{
	local start=${EPOCHREALTIME/[.,]/}

	quietly "run_$1" || die "$1 failed"
	microseconds=$((${EPOCHREALTIME/[.,]/} - start))
}

# race OURS PEER...
#
# The order rotates from round to round, so that no contender always finds the
# machine as the same other one left it.
race()
{
	local contenders=("$@") round turn name

	for ((round = 0; round < ROUNDS; round++)); do
		for ((turn = 0; turn < $#; turn++)); do
			name=${contenders[(round + turn) % $#]}
			prepare
			attempt "$name"
			verify || die "$name gave a wrong result"
			echo "$microseconds" >>"${sandbox:?}/$name.times"
			printf 'round %d  %-10s %4d.%02d s, verified\n' \
				$((round + 1)) "$name" $((microseconds / 1000000)) $((microseconds / 10000 % 100))
		done
	done

	echo
	for name; do
		echo "$name $(sort -n "$sandbox/$name.times" | xargs)"
	done | LC_ALL=C awk '
		NR == 1 { printf "%-10s %9s %9s %9s %7s\n", "", "median", "fastest", "slowest", "ratio" }
		{
			median = ($(int(NF / 2) + 1) + $(int((NF + 1) / 2) + 1)) / 2
			if (NR == 1) { us = $1; ours = median }
			else if (NR == 2 || median < best) { peer = $1; best = median }
			printf "%-10s %7.2f s %7.2f s %7.2f s %7.2f\n",
			    $1, median / 1e6, $2 / 1e6, $NF / 1e6, median / ours
		}
		END { printf "\n%s is %.2f times as fast as the fastest peer, %s.\n",
		    us, best / ours, peer }'
}

# watch_memory NAME CLUSTER
#
# Reports the most private memory that any of the extension's processes in the
# cluster held.  Sampling takes processor time, so this run is not timed.
watch_memory()
{
	local run pid kind kilobytes
	local -A peak=()

	prepare
	attempt "$1" &
	run=$!
	while kill -0 "$run" 2>/dev/null; do
		while IFS='|' read -r pid kind; do
			kilobytes=$(awk '$1 == "RssAnon:" { print $2 }' "/proc/$pid/status" 2>/dev/null) ||
				continue
			((${kilobytes:-0} <= ${peak[$kind]:-0})) || peak[$kind]=$kilobytes
		done < <(sql "$(conninfo "$2")" -c "SELECT pid, backend_type FROM pg_stat_activity
		    WHERE backend_type ^@ 'pg_tandem'")
		sleep 0.02
	done
	wait "$run"
	verify || die "$1 gave a wrong result"

	((${#peak[@]} > 0)) || die "no process of pg_tandem was seen" "Use a larger SIZE_MB."
	for kind in "${!peak[@]}"; do
		echo "Peak private memory (RssAnon) of a $kind:" \
			"$((peak[$kind] / 1024)).$((peak[$kind] * 10 / 1024 % 10)) MB"
	done | sort
}

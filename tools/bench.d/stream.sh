# shellcheck shell=bash
#
# A stream beside a native subscription, each with its defaults, into its own
# database of another cluster.  WORKLOADS chooses among:
#
#   pgbench, inserts, updates   drain the same backlog of CHANGES changes
#   latency                     from an insert to its being seen, at 50 a second
#   memory                      one transaction of TRANSACTION_MB; only on request

read -ra workloads <<<"${WORKLOADS:-pgbench inserts updates latency}"
for workload in "${workloads[@]}"; do
	[[ $workload =~ ^(pgbench|inserts|updates|latency|memory)$ ]] ||
		die "there is no workload \"$workload\"" \
			"The workloads are: pgbench inserts updates latency memory."
done
require_count CHANGES "${CHANGES:=200000}" 100000000
require_count TRANSACTION_MB "${TRANSACTION_MB:=1024}" 100000

start_cluster source "wal_level = logical"
# Or a subscription that is enabled would be timed while it waits for its worker.
start_cluster target "wal_retrieve_retry_interval = 10ms"
start_links source target

shop=$(conninfo source shop)
control=$(conninfo target control)
declare -A database=([pg_tandem]=$(conninfo target new) [native]=$(conninfo target native))

# Gives the source and both targets the same tables and rows.
load_tables()
{
	local each

	fresh_database source shop
	fresh_database target new
	fresh_database target native
	for each in "$shop" "${database[@]}"; do
		[[ $workload != pgbench ]] || quietly pgbench -i -I dtGvp -s 2 "$each"
		sql "$each" <<-SQL
			CREATE TABLE marks (id int PRIMARY KEY, sent_at timestamptz DEFAULT clock_timestamp());
			CREATE TABLE orders (id bigint PRIMARY KEY, customer int, placed_at timestamptz,
			    total numeric, note text);
			CREATE PROCEDURE add_orders(count bigint, width int) LANGUAGE sql AS \$\$
			    INSERT INTO orders SELECT n, n % 1000,
			        timestamptz '2020-01-01 00:00+00' + n * interval '37.25 s',
			           round(n * 7919 % 100000 / 100.0, 2), repeat(md5(n::text), width)
			      FROM (SELECT coalesce(max(id), 0) FROM orders) o(last),
			          generate_series(last + 1, last + count) n
			\$\$;
			CALL add_orders(CASE '$workload' WHEN 'updates' THEN $CHANGES ELSE 0 END, 1);
			VACUUM ANALYZE orders;
		SQL
	done
	make_control target "$(link_conninfo source shop)" "$(link_conninfo target new)"
	sql "$shop" -c 'CREATE PUBLICATION native FOR ALL TABLES'
	mark=0
}

# Both contenders get new slots, so that neither decodes an earlier round again.
subscribe()
{
	quietly sql "$control" \
		-c "SELECT tandem.create_stream('bench', source => 'shop', full_identity => true)" \
		-c "SELECT tandem.add_destination('bench', 'new', copy => false)" \
		-c "SELECT tandem.pause_stream('bench')"
	quietly sql "${database[native]}" \
		-c "CREATE SUBSCRIPTION native CONNECTION '$(link_conninfo source shop)'
		    PUBLICATION native WITH (copy_data = false, enabled = false)"
}

unsubscribe()
{
	quietly sql "$control" -c "SELECT tandem.drop_stream('bench')"
	quietly sql "${database[native]}" -c 'DROP SUBSCRIPTION native'
}

write_pgbench()
{
	pgbench_backlog "$CHANGES" "$mark"
}

write_inserts()
{
	echo "SELECT 'CALL add_orders(' || least(10000, $CHANGES - n) || ', 1)'
	    FROM generate_series(0, $CHANGES - 1, 10000) n \\gexec"
}

write_updates()
{
	echo "SELECT format('UPDATE orders SET total = total + 1 WHERE id BETWEEN %s AND %s',
	    n, n + 9999)
	        FROM generate_series(1, $CHANGES, 10000) n \\gexec"
}

# A row has about a kilobyte.
write_memory()
{
	echo "CALL add_orders($TRANSACTION_MB * 1024, 31);"
}

# The first contender of a round finds no backlog, and has one written for both.
prepare()
{
	if ((runs++ % 2 == 0)); then
		((mark++ == 0)) || unsubscribe
		subscribe
		"write_$workload" | sql "$shop" -c 'SET synchronous_commit = off' -f - -c 'RESET ALL' \
			-c "INSERT INTO marks VALUES ($mark)"
		fingerprint "$shop" >"${sandbox:?}/fingerprint"
	fi
	sql "$shop" -c CHECKPOINT
	sql "$control" -c CHECKPOINT
}

start_pg_tandem()
{
	sql "$control" -c "SELECT tandem.resume_stream('bench')"
}

start_native()
{
	sql "${database[native]}" -c 'ALTER SUBSCRIPTION native ENABLE'
}

drain()
{
	"start_$1" && await_mark "${database[$1]}" "$mark"
}

run_pg_tandem()
{
	drain pg_tandem
}

run_native()
{
	drain native
}

# Prints the processor time of each process of the contender that has just run.
processor_times()
{
	local pid kind

	{
		sql "$shop" -c "SELECT active_pid, 'walsender' FROM pg_replication_slots
		    WHERE slot_name ^@ '$1' AND active"
		[[ $1 == native ]] || sql "$control" -c "SELECT pid, 'worker' FROM tandem.streams"
		sql "${database[$1]}" -c "SELECT pid, 'target' FROM pg_stat_activity
		    WHERE datname = current_database()
		                             AND (application_name ^@ 'pg_tandem'
		                                 OR backend_type ^@ 'logical')"
	} | while IFS='|' read -r pid kind; do
		LC_ALL=C awk -v kind="$kind" -v ticks="$(getconf CLK_TCK)" \
			'{ printf "  %s %.2f s", kind, ($14 + $15) / ticks }' \
			"/proc/$pid/stat" 2>/dev/null || true
	done
}

# race() and measure_latency() have the contender in "name".
verify()
{
	local contender=${name:-pg_tandem}

	printf '%-10s CPU:%s\n' "$contender" "$(processor_times "$contender")" >>"$sandbox/processor"
	fingerprint "${database[$contender]}" | diff "$sandbox/fingerprint" - >&2
}

# The target is looked at every millisecond.  The time includes the source's commit.
measure_latency()
{
	local name=$1 watcher

	mark=$((mark + 1))
	sql "$shop" -c "INSERT INTO marks VALUES ($mark)"
	quietly drain "$name"
	sql "${database[$name]}" >"$sandbox/latency" <<-SQL &
		SET statement_timeout = '5 min';
		CREATE TEMPORARY TABLE seen (ms numeric);
		DO \$\$ BEGIN FOR n IN $mark + 1 .. $mark + 250 LOOP
		    LOOP
		        INSERT INTO seen SELECT 1000 * extract(epoch FROM clock_timestamp() - sent_at)
		            FROM marks WHERE id = n;
		        EXIT WHEN FOUND;
		        PERFORM pg_sleep(0.001);
		    END LOOP;
		END LOOP; END \$\$;
		SELECT format('%-10s median %s ms, 95th percentile %s ms', '$name',
		    round(percentile_disc(0.5) WITHIN GROUP (ORDER BY ms), 1),
		              round(percentile_disc(0.95) WITHIN GROUP (ORDER BY ms), 1)) FROM seen;
	SQL
	watcher=$!
	sql "$shop" >/dev/null <<<"SELECT 'SELECT pg_sleep(0.02)',
	    'INSERT INTO marks VALUES (' || $mark + n || ')'
	    FROM generate_series(1, 250) n \\gexec"
	wait "$watcher"
	mark=$((mark + 250))
	fingerprint "$shop" >"$sandbox/fingerprint"
	verify || die "$name gave a wrong result"
	echo "$(<"$sandbox/latency"), verified"
}

for workload in "${workloads[@]}"; do
	printf '\n-- %s\n\n' "$workload"
	rm -f "$sandbox"/*.times "$sandbox/processor"
	runs=0
	load_tables
	case $workload in
		latency)
			subscribe
			measure_latency pg_tandem
			quietly sql "$control" -c "SELECT tandem.pause_stream('bench')"
			measure_latency native
			;;
		memory)
			watch_memory pg_tandem target
			;;
		*)
			race pg_tandem native
			echo
			sort -s -k 1,1 "$sandbox/processor"
			;;
	esac
	unsubscribe
done

# shellcheck shell=bash
#
# Time a stream with four destinations beside four native subscriptions, which
# drain the same backlog of CHANGES changes.  Then measure the lag of three
# destinations while the fourth is blocked.

require_count CHANGES "${CHANGES:=200000}" 100000000

start_cluster source "wal_level = logical"
start_cluster target "wal_retrieve_retry_interval = 10ms" \
	"max_worker_processes = 16" "max_logical_replication_workers = 8"

shop=$(conninfo source shop)
control=$(conninfo target control)
copies=(1 2 3 4)
mark=0
runs=0

create_tables()
{
	quietly pgbench -i -I dtGvp -s 2 "$1"
	sql "$1" \
		-c 'CREATE TABLE marks (id int PRIMARY KEY, sent_at timestamptz DEFAULT clock_timestamp())'
}

fresh_database source shop
create_tables "$shop"
for each in {pg_tandem,native}_{1..4}; do
	fresh_database target "$each"
	create_tables "$(conninfo target "$each")"
done
make_control target "$shop" "$(conninfo target pg_tandem_1)"
sql "$shop" -c 'CREATE PUBLICATION native FOR ALL TABLES'
for n in "${copies[@]}"; do
	quietly sql "$control" \
		-c "SELECT tandem.add_node('new_$n', '$(conninfo target "pg_tandem_$n")')"
done

# Both contenders get new slots, so that neither decodes an earlier round again.
subscribe()
{
	local n

	quietly sql "$control" \
		-c "SELECT tandem.create_stream('bench', source => 'shop', full_identity => true)"
	for n in "${copies[@]}"; do
		quietly sql "$control" -c "SELECT tandem.add_destination('bench', 'new_$n', copy => false)"
		quietly sql "$(conninfo target "native_$n")" \
			-c "CREATE SUBSCRIPTION native_$n CONNECTION '$shop' PUBLICATION native
			    WITH (copy_data = false, enabled = false)"
	done
	quietly sql "$control" -c "SELECT tandem.pause_stream('bench')"
}

drop_subscriptions()
{
	local n

	for n in "${copies[@]}"; do
		quietly sql "$(conninfo target "native_$n")" -c "DROP SUBSCRIPTION native_$n"
	done
}

# The first contender of a round finds no backlog, and has one written for both.
prepare()
{
	if ((runs++ % 2 == 0)); then
		if ((mark++ > 0)); then
			quietly sql "$control" -c "SELECT tandem.drop_stream('bench')"
			drop_subscriptions
		fi
		subscribe
		pgbench_backlog "$CHANGES" "$mark" |
			sql "$shop" -c 'SET synchronous_commit = off' -f - -c 'RESET ALL' \
				-c "INSERT INTO marks VALUES ($mark)"
		fingerprint "$shop" >"${sandbox:?}/fingerprint"
	fi
	sql "$shop" -c CHECKPOINT
	sql "$control" -c CHECKPOINT
}

await_marks()
{
	local n

	for n in "${copies[@]}"; do
		await_mark "$(conninfo target "$1_$n")" "$mark" || return
	done
}

run_pg_tandem()
{
	sql "$control" -c "SELECT tandem.resume_stream('bench')" && await_marks pg_tandem
}

run_native()
{
	local n

	for n in "${copies[@]}"; do
		sql "$(conninfo target "native_$n")" -c "ALTER SUBSCRIPTION native_$n ENABLE" || return
	done
	await_marks native
}

# race() has the contender in "name".  A walsender was started by the run that it served.
verify()
{
	local contender=${name:-pg_tandem} pid n

	sql "$shop" -c "SELECT active_pid FROM pg_replication_slots
	                 WHERE slot_name ^@ '$contender' AND active" |
		while read -r pid; do cat "/proc/$pid/stat"; done |
		LC_ALL=C awk -v name="$contender" -v ticks="$(getconf CLK_TCK)" \
			'{ used += $14 + $15 }
			END { printf "%-10s CPU of the source: %.2f s, walsenders: %d\n",
				name, used / ticks, NR }' \
				>>"$sandbox/processor"
	for n in "${copies[@]}"; do
		fingerprint "$(conninfo target "${contender}_$n")" |
			diff "$sandbox/fingerprint" - >&2 || return
	done
}

race pg_tandem native
echo
sort -s -k 1,1 "$sandbox/processor"
drop_subscriptions

# A lock freezes the fourth.  The log that the four share is small, so that it fills.
printf '\n-- One destination blocked, with split_after 3 s\n\n'
quietly sql "$control" -c "SELECT tandem.alter_stream('bench', split_after => '3 s')" \
	-c "SELECT tandem.set_batching('bench', max_bytes => '1MB')"
sql "$(conninfo target pg_tandem_4)" -c 'BEGIN' -c 'LOCK pgbench_accounts' \
	-c 'SELECT pg_sleep(11)' -c 'COMMIT' >/dev/null &
blocker=$!
sql "$shop" >/dev/null <<-SQL &
	SELECT 'SELECT pg_sleep(0.05)',
	    'UPDATE pgbench_accounts SET abalance = abalance + 1 WHERE aid <= 500',
	    'INSERT INTO marks VALUES (' || $mark + n || ')'
	  FROM generate_series(1, 200) n \\gexec
SQL
sql "$(conninfo target pg_tandem_1)" <<-SQL
	SET statement_timeout = '5 min';
	CREATE TEMPORARY TABLE seen (lag interval);
	DO \$\$ BEGIN FOR n IN $mark + 1 .. $mark + 200 LOOP
	    LOOP
	        INSERT INTO seen SELECT clock_timestamp() - sent_at FROM marks WHERE id = n;
	        EXIT WHEN FOUND;
	        PERFORM pg_sleep(0.005);
	    END LOOP;
	END LOOP; END \$\$;
	SELECT format('The greatest lag of another was %s s.',
	    round(extract(epoch FROM max(lag)), 2)) FROM seen;
SQL
wait "$blocker" $!
quietly sql "$control" -c "SELECT tandem.catch_up('bench')"
fingerprint "$shop" >"$sandbox/fingerprint"
verify || die "pg_tandem gave a wrong result"
echo "Splits: $(sql "$control" -c "SELECT count(*) FROM tandem.split_merge
    WHERE action = 'split' AND status = 'done'"), verified"
quietly sql "$control" -c "SELECT tandem.drop_stream('bench')"

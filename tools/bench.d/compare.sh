# shellcheck shell=bash
#
# Compare one table of ROWS rows between two clusters, by a serial key and by a
# uuid key.  The peer is a checksum that both sides compute at once.  Rechecks
# are made, but without their delay, which would only measure sleep.

require_count ROWS "${ROWS:=3000000}" 1000000000
((ROWS >= 3000)) || die "ROWS is too small for 1,000 scattered differences" "Use at least 3000."

start_cluster source "max_worker_processes = $((WORKERS + 8))"
start_cluster target
start_links source target
shop=$(conninfo source shop)
source=${DELAY_MS:+far}

# load CLUSTER DATABASE KEY: KEY is an expression of the row's number n.
load()
{
	fresh_database "$1" "$2"
	sql "$(conninfo "$1" "$2")" <<-END
		CREATE EXTENSION pg_tandem;
		CREATE TABLE orders AS
		SELECT $3 AS id, n::int AS number,
		       timestamptz '2020-01-01 00:00+00' + n * interval '37.25 s' AS placed_at,
		       round(n * 7919 % 100000 / 100.0, 2) AS total, n % 11 = 0 AS gift,
		       'Leave it at ' || md5(n::text) AS note
		  FROM generate_series(1, $ROWS::bigint) n;
		ALTER TABLE orders ADD PRIMARY KEY (id);
		VACUUM (FREEZE, ANALYZE) orders;
	END
}

prepare()
{
	sql "$shop" -c CHECKPOINT
	sql "$(conninfo target)" -c CHECKPOINT
}

# compare NODE EXPECTED: fails unless it finds equal|missing|extra|changed.
compare()
{
	local found

	found=$(sql "$shop" -c "SELECT equal, missing, extra, changed
	                          FROM tandem.compare('$1', source => '${source:-local}',
	                              workers => $WORKERS, recheck_delay => '0')")
	echo "found $found, expected $2"
	[[ $found == "$2" ]]
}

# Each run checks its own result.
verify() { :; }

run_both_sides() { compare same 't|0|0|0'; }
run_one_side() { compare same 't|0|0|0'; }
run_equal() { compare same 't|0|0|0'; }
run_scattered() { compare drifted 'f|250|250|500'; }
run_all_differ() { compare drifted "f|250|250|$((ROWS - 250))"; }

run_checksum()
{
	local query='SELECT sum(hashtext(t::text)) FROM orders t' theirs ours

	sql "$(link_conninfo target same)" -c "$query" >"${sandbox:?}/checksum" &
	theirs=$!
	ours=$(sql "$(link_conninfo source shop)" -c "$query") &&
		wait "$theirs" && [[ $ours == "$(<"$sandbox/checksum")" ]]
}

# contest TITLE OURS PEER
contest()
{
	printf '\n-- %s\n\n' "$1"
	rm -f "$sandbox"/*.times
	race "${@:2}"
}

# measure NAME KEY
measure()
{
	local step=$((ROWS / 1000))

	printf '\nGenerating %s rows with a %s key ...\n' "$ROWS" "$1"
	load source shop "$2"
	load target same "$2"
	load target drifted "$2"
	sql "$shop" >/dev/null <<-END
		SELECT tandem.add_node('same', '$(link_conninfo target same)'),
		    tandem.add_node('drifted', '$(link_conninfo target drifted)'),
		       tandem.add_node('far', '$(link_conninfo source shop)');
	END
	sql "$(conninfo target drifted)" <<-END
		CREATE TEMPORARY VIEW chosen AS SELECT * FROM orders
		    WHERE number % $step = 0 AND number <= $step * 1000;
		UPDATE chosen SET total = total + 1 WHERE number / $step % 4 < 2;
		DELETE FROM chosen WHERE number / $step % 4 = 2;
		INSERT INTO orders SELECT $2, -1 FROM generate_series($ROWS::bigint + 1, $ROWS + 250) n;
		VACUUM orders;
	END

	contest "$1 key, the extension on both sides" both_sides checksum
	contest "$1 key, equal against 1,000 scattered differences, with recheck_delay => '0'" \
		equal scattered
	sql "$(conninfo target same)" -c 'DROP EXTENSION pg_tandem'
	contest "$1 key, the extension on one side" one_side checksum
}

measure serial n
measure uuid 'md5(n::text)::uuid'

printf '\n-- uuid key, memory with equal tables\n\n'
watch_memory one_side source
printf '\n-- uuid key, memory when every row differs\n\n'
sql "$(conninfo target drifted)" -c "UPDATE orders SET gift = NOT gift" -c 'VACUUM orders'
watch_memory all_differ source

# shellcheck shell=bash
#
# The longest that a client waits while pgbench, which runs through PgBouncer, is switched to
# another cluster and back.  SWITCHOVERS chooses among:
#
#   base     ACCOUNTS accounts, and one table of entries
#   rows     FACTOR times as many accounts
#   tables   ACCOUNTS accounts, and TABLES tables of entries

read -ra cases <<<"${SWITCHOVERS:-base rows tables}"
for name in "${cases[@]}"; do
	[[ $name =~ ^(base|rows|tables)$ ]] ||
		die "there is no switchover \"$name\"" "The switchovers are: base rows tables."
done
require_count ACCOUNTS "${ACCOUNTS:=500000}" 20000000
require_count FACTOR "${FACTOR:=10}" 100
require_count TABLES "${TABLES:=1000}" 4000
require_count RATE "${RATE:=200}" 100000

want_pooler
install_missing

for side in shop new; do
	start_cluster "$side" "wal_level = logical" "max_worker_processes = $((WORKERS + 8))"
done
start_pooler shop shop
control=$(conninfo new control)

# Each transaction leaves an entry that says which it was.
cat >"${sandbox:?}/load.sql" <<-'END'
	\set n :n + 1
	\set account random(1, :accounts)
	\set table random(1, :tables)
	\set amount random(1, 5000)
	BEGIN;
	UPDATE account SET balance = balance + :amount WHERE id = :account;
	INSERT INTO entry_:table (run, client, n, amount) VALUES (:run, :client_id, :n, :amount);
	COMMIT;
END

# on NODE [PSQL_ARGUMENT]...: each node is the database "shop" of the cluster of its name.
on()
{
	sql "$(conninfo "$1" shop)" "${@:2}"
}

prepare()
{
	fresh_database shop shop
	fresh_database new shop
	on shop <<-SQL
		SET synchronous_commit = off;
		CREATE TABLE account AS
		SELECT n AS id, 0::bigint AS balance, repeat(md5(n::text), 2) AS note
		  FROM generate_series(1, $accounts) n;
		ALTER TABLE account ADD PRIMARY KEY (id);
		SELECT format('CREATE TABLE entry_%s (id serial PRIMARY KEY, run int, client int, n int,
		               amount int)', t) FROM generate_series(1, $tables) t \\gexec
		VACUUM (FREEZE, ANALYZE);
	SQL
	make_control new "$(conninfo shop shop)" "$(conninfo new shop)"
	quietly sql "$control" -c "ALTER DATABASE control SET tandem.workers = $WORKERS" \
		-c "SELECT tandem.add_node('pooler', '$(conninfo pooler pgbouncer)')" \
		-c "SELECT tandem.create_stream('bench', source => 'shop')" \
		-c "SELECT tandem.add_destination('bench', 'new', workers => $WORKERS)"
	on new -c 'VACUUM (FREEZE)' -c CHECKPOINT
	on shop -c CHECKPOINT
	sync --file-system "$sandbox"
	stream=bench
	run=0
	: >"$sandbox/acknowledged"
}

# Prints a node's entries, the money that those do not account for, and a checksum of the accounts.
list_contents()
{
	local entries

	entries=$(seq -s ' UNION ALL ' -f 'TABLE entry_%.0f' "$tables")
	on "$1" <<-SQL
		SELECT run, client, n FROM ($entries) e ORDER BY 1, 2, 3;
		SELECT sum(balance) - (SELECT sum(amount) FROM ($entries) e), sum(hashtext(a::text))
		    FROM account a;
	SQL
}

# verify FROM TO: both nodes must have each acknowledged transaction once, and nothing else.
verify()
{
	local lister

	awk -v run="$run" '{ print run "|" $1 "|" ++count[$1] }' "$sandbox"/latencies.* |
		sort -t '|' -k 2,2n -k 3,3n >>"$sandbox/acknowledged"
	quietly sql "$control" -c "SELECT tandem.catch_up('$stream')"
	list_contents "$1" >"$sandbox/left" &
	lister=$!
	list_contents "$2" >"$sandbox/reached"
	wait "$lister"
	head -n -1 "$sandbox/reached" | cmp -s - "$sandbox/acknowledged" ||
		die "node $2 does not have each acknowledged transaction once"
	[[ $(tail -n 1 "$sandbox/reached") == '0|'* ]] || die "the balances on node $2 do not add up"
	cmp -s "$sandbox/left" "$sandbox/reached" || die "the nodes differ"
	[[ $(on "$1" -v VERBOSITY=sqlstate -c 'DELETE FROM account' 2>&1) == *25006 ]] ||
		die "node $1 still takes writes"
}

# longest_between START END: prints the microseconds of the longest transaction that ran at some
# time between those moments.  The log counts from when a transaction was due, and its last field is
# how much later it began.
longest_between()
{
	awk -v start="$1" -v end="$2" '
		{ ended = $5 * 1e6 + $6; took = $3 - $7 }
		ended >= start && ended - took <= end && took > longest { longest = took }
		END { if (!longest) exit 1; print longest }' "$sandbox"/latencies.* ||
		die "pgbench ran no transaction"
}

# switch_over LABEL FROM TO: the first second of the load is not counted, as its clients connect
# then.  The second after the call is, as the pooler's connections are new.
switch_over()
{
	local start end result pause longest quiet

	rm -f "$sandbox"/latencies.*
	start_pgbench -c 4 -R "$RATE" -D n=0 -D "run=$((++run))" -D "accounts=$accounts" \
		-D "tables=$tables" -f "$sandbox/load.sql" -l --log-prefix="$sandbox/latencies"
	point_pooler "$3" shop
	sleep 6
	start=${EPOCHREALTIME/[.,]/}
	result=$(sql "$control" -c 'SET client_min_messages = warning' \
		-c "SELECT round(extract(epoch FROM pause) * 1e6), reverse_stream
		      FROM tandem.switchover('$stream', '$3', pooler => 'pooler')")
	end=${EPOCHREALTIME/[.,]/}
	sleep 1
	stop_pgbench

	IFS='|' read -r pause stream <<<"$result"
	verify "$2" "$3"
	longest=$(longest_between "$start" $((end + 1000000)))
	quiet=$(longest_between $((start - 5000000)) "$start")
	echo "$longest $quiet $pause $((end - start))" >>"$sandbox/$name.times"
	printf '%-14s longest %4d ms, without a switchover %3d ms, ' \
		"$1" $((longest / 1000)) $((quiet / 1000))
	printf 'pause %4d ms, call %5d ms, verified\n' $((pause / 1000)) $(((end - start) / 1000))
}

# summarize CASE FIELD: prints the median and the largest of a field of the times, in milliseconds.
summarize()
{
	cut -d ' ' -f "$2" "$sandbox/$1.times" | sort -n | LC_ALL=C awk '
		{ ms[NR] = $1 / 1000 }
		END { printf "%.0f (%.0f)", (ms[int((NR + 1) / 2)] + ms[int(NR / 2) + 1]) / 2, ms[NR] }'
}

for name in "${cases[@]}"; do
	accounts=$ACCOUNTS
	tables=1
	[[ $name != rows ]] || accounts=$((ACCOUNTS * FACTOR))
	[[ $name != tables ]] || tables=$TABLES
	echo "$name: $accounts accounts, $((tables + 1)) tables, $RATE transactions a second"
	prepare
	for ((round = 1; round <= ROUNDS; round++)); do
		switch_over "round $round there" shop new
		switch_over "round $round back" new shop
	done
	quietly sql "$control" -c "SELECT tandem.drop_stream('$stream')"
	echo
done

row='%-8s %20s %22s %14s %16s\n'
echo "Milliseconds, as the median and the worst of $((2 * ROUNDS)) switchovers:"
# shellcheck disable=SC2059
{
	printf "$row" '' 'longest transaction' 'without a switchover' pause call
	for name in "${cases[@]}"; do
		printf "$row" "$name" "$(summarize "$name" 1)" "$(summarize "$name" 2)" \
			"$(summarize "$name" 3)" "$(summarize "$name" 4)"
	done
}

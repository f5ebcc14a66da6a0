# shellcheck shell=bash
#
# Compare the definitions of TABLES tables, and of FACTOR times as many, between two clusters.  The
# peer is pg_dump --schema-only on each, one after the other and both at once.

require_count TABLES "${TABLES:=1000}" 100000
require_count FACTOR "${FACTOR:=10}" 100

# pg_dump locks every table.
locks="max_locks_per_transaction = $((64 + TABLES * FACTOR / 40))"
start_cluster source "$locks" "autovacuum = off"
start_cluster target "$locks" "autovacuum = off"
make_control target "$(conninfo source shop)" "$(conninfo target shop)"
control=$(conninfo target control)
compare_sql="SELECT string_agg(kind || ' ' || object, ', ')
               FROM tandem.compare_schema('new', source => 'shop')"

# generate CLUSTER COUNT
generate()
{
	fresh_database "$1" shop
	sql "$(conninfo "$1" shop)" -c 'SET synchronous_commit = off' -f - <<-SQL
		SELECT format('CREATE TABLE orders_%1\$s (id bigserial PRIMARY KEY,
		                   placed_at timestamptz NOT NULL DEFAULT now(),
		                   total numeric(10,2) CHECK (total >= 0), state varchar(10), note text);
		               CREATE INDEX ON orders_%1\$s (placed_at);
		               GRANT SELECT ON orders_%1\$s TO pg_monitor', t)
		  FROM generate_series(1, $2) t \\gexec
	SQL
}

prepare() { :; }

# Each run checks its own result.
verify() { :; }

run_tandem()
{
	local found

	found=$(sql "$control" -c "$compare_sql")
	echo "found $found"
	[[ $found == 'missing public.orders_1_placed_at_idx' ]]
}

dump()
{
	pg_dump --schema-only --file="${sandbox:?}/$1.sql" --dbname="$(conninfo "$1" shop)"
}

run_in_turn() { dump source && dump target; }

run_at_once()
{
	dump source &
	dump target && wait $!
}

# Prints the round trips to the target, which are the lines of its log that begin a statement.
count_round_trips()
{
	local before

	sql "$control" -c "ALTER DATABASE shop SET log_statement = 'all'"
	before=$(wc -l <"$sandbox/target/log")
	quietly run_tandem
	tail -n "+$((before + 1))" "$sandbox/target/log" | grep -cE 'LOG:  (statement|execute)'
}

# Prints by how many megabytes the call raises the peak memory of its backend.
measure_memory()
{
	local peak="SELECT substring(pg_read_file('/proc/self/status', 0, 4096)
	                             FROM 'VmHWM:\s*(\d+)')::int / 1024"

	sql "$control" -c "$peak" -c "$compare_sql" -c "$peak" |
		awk 'NR == 1 { before = $1 } END { print $1 - before }'
}

for count in "$TABLES" $((TABLES * FACTOR)); do
	printf '\n-- %s tables\n\n' "$count"
	generate source "$count" &
	generate target "$count"
	wait $!
	sql "$(conninfo target shop)" -c 'DROP INDEX orders_1_placed_at_idx'
	rm -f "$sandbox"/*.times
	race tandem in_turn at_once
	echo "Memory of the calling backend: $(measure_memory) MB"
	echo "Round trips to the target: $(count_round_trips)"
done

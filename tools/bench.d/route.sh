# shellcheck shell=bash
#
# What routers cost a stream, which drains a backlog into another cluster.
# ROUTERS chooses among:
#
#   column   CHANGES changes, with and without a router that lets them all pass
#   query    one transaction of ROUTED_ROWS rows, beside a query for each row
#   lookup   the memory that as many rows, and moves, take with LOOKUP_ROWS lookup rows

read -ra routers <<<"${ROUTERS:-column query lookup}"
for router in "${routers[@]}"; do
	[[ $router =~ ^(column|query|lookup)$ ]] ||
		die "there is no benchmark of the router \"$router\"" \
			"The routers are: column query lookup."
done
require_count CHANGES "${CHANGES:=200000}" 100000000
require_count ROUTED_ROWS "${ROUTED_ROWS:=100000}" 100000000
require_count LOOKUP_ROWS "${LOOKUP_ROWS:=5000000}" 500000000

start_cluster source "wal_level = logical" "shared_preload_libraries = pg_stat_statements"
start_cluster target
sql "$(conninfo source)" -c 'CREATE EXTENSION pg_stat_statements'

shop=$(conninfo source shop)
new=$(conninfo target new)
control=$(conninfo target control)

# The routing column is in the key, so that no contender needs a wider replica identity.
load_tables()
{
	local each

	fresh_database source shop
	fresh_database target new
	for each in "$shop" "$new"; do
		sql "$each" <<-'SQL'
			CREATE TABLE marks (id int PRIMARY KEY);
			CREATE TABLE orders (id bigint, store int, customer int, placed_at timestamptz,
			    total numeric, note text,
			                     PRIMARY KEY (id, store));
		SQL
	done
	sql "$shop" <<-SQL
		CREATE TABLE customers AS SELECT id, 1 + id % 2 AS store
		    FROM generate_series(0, $customers - 1) id;
		ALTER TABLE customers ADD PRIMARY KEY (id);
		VACUUM ANALYZE customers;
		CREATE PROCEDURE add_orders(first bigint, last bigint) LANGUAGE sql AS \$\$
		    INSERT INTO orders SELECT n, 1, n * 7919 % $customers,
		        timestamptz '2020-01-01 00:00+00' + n * interval '37.25 s',
		           round(n * 7919 % 100000 / 100.0, 2), md5(n::text)
		      FROM generate_series(first, last) n
		\$\$;
	SQL
	[[ $router != lookup ]] || sql "$shop" -c 'CREATE INDEX ON orders (customer)'
	make_control target "$shop" "$new"
	quietly sql "$control" \
		-c "SELECT tandem.alter_node('new', external_id => '1', node_group => 'stores')"
}

route_column()
{
	echo "SELECT tandem.route_by_column('stores', '{orders}', 'store', source => 'shop');"
}

route_query()
{
	echo "SELECT tandem.route_by_query('stores', '{orders}',
	    'SELECT store FROM customers WHERE id = r.customer', source => 'shop');"
}

route_lookup()
{
	echo "SELECT tandem.route_by_lookup('stores', '{orders}', 'customer',
	    'customers', 'id', 'store', source => 'shop');"
}

# Half are inserts and half are updates, in transactions of 10,000.
write_column()
{
	cat <<-SQL
		SELECT format('CALL add_orders(%s, %s)', n, least(n + 9999, $CHANGES / 2))
		    FROM generate_series(1, $CHANGES / 2, 10000) n \\gexec
		SELECT format('UPDATE orders SET total = total + 1 WHERE id BETWEEN %s AND %s', n, n + 9999)
		  FROM generate_series(1, $CHANGES / 2, 10000) n \\gexec
	SQL
}

write_query()
{
	echo "CALL add_orders(1, $ROUTED_ROWS);"
}

# The customers of a tenth of the orders then change stores.
write_lookup()
{
	write_query
	echo "UPDATE customers SET store = 3 - store
	    WHERE id IN (SELECT customer FROM orders WHERE id <= $ROUTED_ROWS / 10);"
}

# race() has the contender in "name".  Each run has a new stream and a backlog of its own.
prepare()
{
	local each

	if [[ ${name-} == per_row ]]; then
		sql "$shop" -c "SELECT 'PREPARE route AS SELECT store FROM customers WHERE id = \$1;'" \
			-c "SELECT format('EXECUTE route(%s);', customer) FROM orders ORDER BY id" \
				>"${sandbox:?}/per_row.sql"
		return
	fi

	unsubscribe
	for each in "$shop" "$new"; do
		sql "$each" -c 'TRUNCATE orders, marks'
	done
	[[ ${name-} == unrouted ]] || "route_$router" | quietly sql "$control"
	quietly sql "$control" \
		-c "SELECT tandem.create_stream('bench', '{orders,marks}', source => 'shop')" \
		-c "SELECT tandem.add_destination('bench', 'new', copy => false)" \
		-c "SELECT tandem.pause_stream('bench')"
	"write_$router" | sql "$shop" -c 'SET synchronous_commit = off' -f - -c 'RESET ALL' \
		-c 'ANALYZE orders' -c 'INSERT INTO marks VALUES (1)'
	sql "$control" -c CHECKPOINT
	quietly sql "$(conninfo source)" -c CHECKPOINT -c 'SELECT pg_stat_statements_reset()'
}

unsubscribe()
{
	quietly sql "$control" -c 'SELECT tandem.drop_stream(stream) FROM tandem.streams' \
		-c 'SELECT tandem.drop_router(router_id) FROM tandem.routers'
}

run_routed()
{
	sql "$control" -c "SELECT tandem.resume_stream('bench')" && await_mark "$new" 1
}

run_unrouted()
{
	run_routed
}

# Only asks where each row goes, by a prepared statement: it neither decodes nor writes the rows.
run_per_row()
{
	sql "$shop" -f "$sandbox/per_row.sql" -o "$sandbox/per_row.out"
}

verify()
{
	local fingerprint='SELECT count(*), sum(hashtextextended(o::text, 0)) FROM orders o'
	local selected='WHERE customer IN (SELECT id FROM customers WHERE store = 1)'

	if [[ ${name-} == per_row ]]; then
		sql "$shop" \
			-c 'SELECT c.store FROM orders o JOIN customers c ON c.id = customer ORDER BY o.id' |
			cmp - "$sandbox/per_row.out" >&2
		return
	fi

	sql "$(conninfo source)" >>"$sandbox/statements" <<-'SQL'
		SELECT format('The source ran %s statements for the stream: '
		              '%s queries of rows, %s fetches from them, and %s others.',
		              sum(calls), sum(calls) FILTER (WHERE kind = 'DECLARE'),
		                  sum(calls) FILTER (WHERE kind = 'FETCH'),
		              sum(calls) FILTER (WHERE kind IS NULL))
		  FROM pg_stat_statements JOIN pg_database d ON d.oid = dbid,
		      substring(query FROM '^(DECLARE|FETCH)') kind
		 WHERE datname = 'shop'
	SQL
	[[ $router != column ]] || selected=
	diff <(sql "$shop" -c "$fingerprint $selected") <(sql "$new" -c "$fingerprint") >&2
}

for router in "${routers[@]}"; do
	printf '\n-- %s\n\n' "$router"
	rm -f "$sandbox"/*.times "$sandbox/statements"
	customers=1000
	[[ $router != lookup ]] || customers=$LOOKUP_ROWS
	load_tables
	case $router in
		column)
			race routed unrouted
			;;
		query)
			race routed per_row
			echo
			cat "$sandbox/statements"
			;;
		lookup)
			watch_memory routed target
			echo "With $LOOKUP_ROWS lookup rows, verified."
			;;
	esac
	unsubscribe
done

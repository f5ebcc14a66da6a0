# shellcheck shell=bash

source_is_generated || return 0

heading "A live migration"
fresh_database target live
ask "SELECT tandem.add_node('live', '$(conninfo target live)')" >/dev/null
sql "$(conninfo source shop)" -c 'CREATE SEQUENCE order_numbers START 1000000000000'
cat >"${sandbox:?}/application.sql" <<-'END'
	\set id random(1, 1000)
	BEGIN;
	INSERT INTO orders (id, customer_id, placed_at, total)
	    VALUES (nextval('order_numbers'), :id, now(), 9.99);
	UPDATE orders SET total = total + 1 WHERE id = :id;
	COMMIT;
END
pgbench -n -c 2 -R 200 -T 3600 -f "$sandbox/application.sql" "$(conninfo source shop)" &>/dev/null &
application=$!
printf '%s %s\n\n' 'An application now takes 200 orders a second.' \
	'Another empty database is the node "live".'

show "SELECT tandem.create_stream('move', source => 'shop')" -t
show "SELECT tandem.add_destination('move', 'live')" -t
show "SELECT tandem.catch_up('move')" -t
show "SELECT target, state, lag, inserts, updates, error FROM tandem.destinations"

cat >"$sandbox/migration.sql" <<-'END'
	ALTER TABLE orders ADD status text NOT NULL DEFAULT 'placed';
	ALTER TABLE orders RENAME note TO delivery_note;
	CREATE INDEX CONCURRENTLY orders_status_idx ON orders (status, placed_at);
END
printf '%s\n\n' "The team deploys a migration to the source, and tells the stream nothing:"
sql "$(conninfo source shop)" --echo-queries -f "$sandbox/migration.sql"
echo
show "SELECT tandem.catch_up('move')" -t
show "SELECT method, status, statement FROM tandem.schema_changes"

echo "Rows and definitions compare as equal while the application writes:"
show "SELECT * FROM tandem.compare('live', source => 'shop', definitions => true)"
[[ $(ask "SELECT equal FROM tandem.comparisons ORDER BY job_id DESC LIMIT 1") == t ]] ||
	die "the destination differs from its source"

echo "A cutover is refused for as long as it does:"
if show "SELECT tandem.cutover('move', 'live')" -t 2>&1; then
	die "the cutover did not notice the application"
fi

kill "$application" || die "a statement of the application failed"
wait "$application" || true
printf '\n%s\n' "The application is stopped."
show "SELECT tandem.cutover('move', 'live')" -t
show "SELECT tandem.drop_stream('move')" -t

last_order="SELECT format('%s orders, and the sequence at %s', count(*),
    (SELECT last_value FROM order_numbers)) FROM orders"
on_source=$(sql "$(conninfo source shop)" -c "$last_order")
[[ $(sql "$(conninfo target live)" -c "$last_order") == "$on_source" ]] ||
	die "the cutover left the databases different"
echo "Both databases have $on_source. The application can start on the new one."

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
start_pooler source shop
ask "SELECT tandem.add_node('pooler', '$(conninfo pooler pgbouncer)')" >/dev/null
start_pgbench -c 2 -R 200 -f "$sandbox/application.sql" -l --log-prefix="$sandbox/acknowledged"
printf '%s\n' 'An application now takes 200 orders a second, through PgBouncer.' \
	'The node "pooler" is its admin console, and another empty database is the node "live".' ''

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

# switch_over STREAM NODE CLUSTER: the node's database has the node's name.
switch_over()
{
	point_pooler "$3" "$2"
	printf '%s\n' "PgBouncer's file is edited, but not reloaded:" "$(pooler_entry "$3" "$2")" ''
	show "SELECT * FROM tandem.switchover('$1', '$2',
    pooler => 'pooler', pooler_database => 'shop')"
}

heading "The switchover"
switch_over move live target

echo "The application is on \"live\". A straggler that still writes to the old database is refused:"
if sql "$(conninfo source shop)" -e -c 'DELETE FROM orders WHERE id = 1;' 2>&1; then
	die "the old database still takes writes"
fi

printf '\n%s\n\n' "The next migration goes through PgBouncer, and reaches the old database too:"
sql "$(conninfo pooler shop)" -e -c 'ALTER TABLE orders ADD gift_wrap boolean;'
echo
show "SELECT tandem.catch_up('move_reverse')" -t
show "SELECT stream, target, status, statement FROM tandem.schema_changes"

heading "The way back"
switch_over move_reverse shop source
stop_pgbench
ask "SELECT tandem.catch_up('move')" >/dev/null

acknowledged=$(cat "$sandbox"/acknowledged.* | wc -l)
new_orders='SELECT count(*) FROM orders WHERE id >= 1000000000000 AND gift_wrap IS NULL'
for database in "$(conninfo source shop)" "$(conninfo target live)"; do
	[[ $(sql "$database" -c "$new_orders") == "$acknowledged" ]] ||
		die "a database does not have the $acknowledged orders that were acknowledged"
done
printf '%s\n' "The application is stopped. It saw no error, and placed $acknowledged orders." \
	'Both databases have them all.' ''
show "SELECT tandem.drop_stream('move')" -t
show "SELECT tandem.unfence('live')" -t

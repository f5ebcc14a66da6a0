# shellcheck shell=bash

source_is_generated || return 0

heading "A head office and two stores"
fresh_database source office
office=$(conninfo source office)
sql "$office" <<-'END'
	CREATE TABLE customer (id int PRIMARY KEY, store_id int NOT NULL, name text, email text);
	CREATE TABLE rental (id int PRIMARY KEY, customer_id int NOT NULL REFERENCES customer,
	    film text);
	CREATE INDEX ON rental (customer_id);
	INSERT INTO customer VALUES (1, 1, 'Ann', 'ann@example.com'),
	    (2, 1, 'Bo', 'bo@example.com'), (3, 2, 'Cy', 'cy@example.com');
	INSERT INTO rental VALUES (1, 1, 'Metropolis'), (2, 2, 'Nosferatu'),
	    (3, 2, 'Sunrise'), (4, 3, 'The General');
END
ask "SELECT tandem.add_node('office', '$office')" >/dev/null
for store in 1 2; do
	fresh_database target "store$store"
	ask "SELECT tandem.add_node('store$store', '$(conninfo target "store$store")',
	    '$store', 'stores')" >/dev/null
done
printf '%s %s\n\n' 'The node "office" has customers and their rentals.' \
	'"store1" and "store2" are empty, in the group "stores", with the ids 1 and 2.'

# Prints what each store holds, which must be what a plain query selects at the office.
show_stores()
{
	local rows="SELECT format('  %-4s %-9s %s', name, email, string_agg(film, ', ' ORDER BY film))
	              FROM customer c FULL JOIN rental ON customer_id = c.id
	                  GROUP BY name, email ORDER BY name"
	local store held own

	for store in 1 2; do
		held=$(sql "$(conninfo target "store$store")" -c "$rows")
		printf '%s\n' "store$store:" "$held"
		own="customer AS (SELECT id, name, left(md5(email), 8) AS email FROM customer
		                   WHERE store_id = $store),
		     rental AS (SELECT * FROM rental WHERE customer_id IN (SELECT id FROM customer))"
		[[ $held == "$(sql "$office" -c "WITH $own $rows")" ]] ||
			die "store $store does not hold its own rows"
	done
}

show "SELECT tandem.route_by_column('stores', '{customer}', 'store_id', source => 'office'),
          tandem.route_by_parent('stores', '{rental}', 'customer', source => 'office'),
          tandem.map_table('stores', 'customer',
              expressions => '{\"email\": \"left(md5(email), 8)\"}',
              source => 'office')" -o /dev/null
show "SELECT tandem.create_stream('stores', source => 'office', full_identity => true)" -o /dev/null
show "SELECT tandem.add_destination('stores', 'store1')" -o /dev/null
show "SELECT tandem.add_destination('stores', 'store2')" -o /dev/null
echo
show_stores

printf '\n%s\n' "At the office, a customer changes stores. The rentals go along:"
sql "$office" -e -c "UPDATE customer SET store_id = 2 WHERE name = 'Bo';"
show "SELECT tandem.catch_up('stores')" -o /dev/null
echo
show_stores
ask "SELECT tandem.drop_stream('stores')" >/dev/null
